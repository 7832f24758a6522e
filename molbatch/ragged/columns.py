"""A column holds one field's flat values, as a tensor or, for text, a NumPy array of objects."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import reduce
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias, overload

import numpy as np
import torch
from torch import Tensor

from molbatch.errors import MolbatchError, OutOfRangeError
from molbatch.keys import CELL, Key
from molbatch.ragged.meta import show_key
from molbatch.ragged.tensordicts import flat_text

Column: TypeAlias = Tensor | np.ndarray

Indices: TypeAlias = (
    slice | EllipsisType | range | list[Any] | tuple[int, ...] | Tensor | np.ndarray
)
"""Several molecules or rows, given as a slice, as positions or as a boolean mask."""

Device: TypeAlias = torch.device | str | int

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def text_column(values: Sequence[Any]) -> np.ndarray:
    """Return a column with one object an entry, even where the entries are equally long lists."""
    return np.fromiter(values, dtype=object, count=len(values))


def entry_as_column(entry: Any, dims: int, rows: int) -> Column:
    """Return a tensordict's entry as a column, with its `dims` batch dimensions as `rows` rows."""
    if not isinstance(entry, Tensor):
        return text_column(flat_text(entry, dims))
    return entry if dims == 1 else entry.reshape(rows, *entry.shape[dims:])


def as_value(value: object) -> Any:
    """Return numbers as a tensor (Python's floats as float64), and anything else as it is."""
    if isinstance(value, Tensor | str) or value is None:
        return value
    if not isinstance(value, np.ndarray | np.generic | int | float | complex | list | tuple):
        return value
    if isinstance(value, list | tuple) and value and all(isinstance(v, Tensor) for v in value):
        return torch.stack(list(value)) if len({v.shape for v in value}) == 1 else value
    try:
        array = np.array(value, order="C")
    except ValueError:
        return value
    if array.dtype.kind in "biufc":
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def is_integer(column: Column) -> bool:
    """Return whether a column holds integers, which booleans are not."""
    return isinstance(column, Tensor) and not (is_inexact(column) or column.dtype == torch.bool)


def is_inexact(tensor: Tensor) -> bool:
    """Return whether a tensor holds floats or complex numbers, and so can hold NaN."""
    return tensor.is_floating_point() or tensor.is_complex()


def blank_value(key: Key, like: Tensor) -> float:
    """Return what an absent entry reads as: NaN, or 0 for integers, masks and the cell."""
    return torch.nan if is_inexact(like) and key != CELL else 0


def stays_absent(key: Key, value: object, before: object = None) -> bool:
    """Return whether a value for a molecule that lacked a field is just the blank it read as.

    An integer's 0 is not: assigning it is how a user fills it in. But where the field `before`
    held integers or booleans, a float's 0 is what a cast has made of the blank.
    """
    if not isinstance(value, Tensor):
        return all(row is None for row in value) if isinstance(value, list) else value is None
    was_cast = isinstance(before, Tensor) and is_inexact(value) and not is_inexact(before)
    if (key == CELL or was_cast) and not value.any():
        return True
    return key != CELL and is_inexact(value) and bool(value.isnan().all())


@overload
def blank_rows(key: Key, like: Tensor, rows: int) -> Tensor: ...
@overload
def blank_rows(key: Key, like: np.ndarray | None, rows: int) -> np.ndarray: ...
def blank_rows(key: Key, like: Column | None, rows: int) -> Column:
    """Return [rows, ...] absent entries with the dtype and row shape of `like`, or else as text."""
    if isinstance(like, Tensor):
        return like.new_full((rows, *like.shape[1:]), blank_value(key, like))
    return np.full(rows, None, dtype=object)


def as_signed(tensor: Tensor) -> Tensor:
    """View wide unsigned integers as signed ones, since torch has few kernels for them."""
    return tensor.view(_SIGNED[tensor.dtype]) if tensor.dtype in _SIGNED else tensor


@overload
def take_rows(column: Tensor, rows: Tensor) -> Tensor: ...
@overload
def take_rows(column: np.ndarray, rows: Tensor) -> np.ndarray: ...
def take_rows(column: Column, rows: Tensor) -> Column:
    """Copy the rows at [n] positions into a new column."""
    if not isinstance(column, Tensor):
        return column[rows.cpu().numpy()]
    if column.dtype in _SIGNED:
        return as_signed(column).index_select(0, rows).view(column.dtype)
    return column.index_select(0, rows)


def promote_dtypes(dtypes: Collection[torch.dtype]) -> torch.dtype | None:
    """Return a dtype that holds the values of all these, or None if torch has none.

    Integers among floats give float64, because torch's choice of float32 would round them.
    """
    try:
        dtype = reduce(torch.promote_types, dtypes)
    except RuntimeError:
        return None
    mixed = dtype.is_floating_point and not all(other.is_floating_point for other in dtypes)
    return torch.float64 if mixed else dtype


def common_dtype(key: Key, parts: Sequence[Tensor]) -> torch.dtype:
    """Return the dtype in which the parts of a field are joined."""
    # Empty parts have no say, since NumPy calls an empty list float64.
    dtypes = {part.dtype for part in parts if part.numel()} or {part.dtype for part in parts}
    if (dtype := promote_dtypes(dtypes)) is None:
        raise MolbatchError(
            f"The field {show_key(key)} mixes the dtypes {sorted(map(str, dtypes))}. "
            "Cast it to one of them."
        )
    return dtype


def to_common_dtype(key: Key, parts: list[Tensor]) -> list[Tensor]:
    """Cast the parts of a field to the dtype in which they are joined."""
    if len({part.dtype for part in parts}) == 1:
        return parts
    dtype = common_dtype(key, parts)
    return [part.to(dtype) for part in parts]


def offsets_of(counts: Tensor) -> Tensor:
    """Return the [B + 1] row offsets for [B] row counts."""
    return torch.constant_pad_nd(counts.cumsum(0), (1, 0))


def segment_sum(rows: Tensor, ids: Tensor, size: int) -> Tensor:
    """Return the [size, ...] sums of the [n, ...] rows that share each of the [n] ids."""
    return rows.new_zeros(size, *rows.shape[1:]).index_add(0, ids, rows)


def along_rows(per_row: Tensor, like: Tensor) -> Tensor:
    """Reshape `per_row` to broadcast over the trailing dimensions of `like`."""
    return per_row.reshape(*per_row.shape, *[1] * (like.ndim - per_row.ndim))


def as_positions(index: object, length: int, what: str = "molecules") -> Tensor:
    """Return the [n] positions in `range(length)` that an integer, slice, list or mask picks."""
    if index is Ellipsis:
        index = slice(None)
    if isinstance(index, slice):
        try:
            span = range(length)[index]
        except (TypeError, ValueError) as error:
            raise MolbatchError(f"Cannot select {what} with {index!r}: {error}.") from None
        return torch.arange(span.start, span.stop, span.step) if span else torch.arange(0)
    positions = as_value(list(index) if isinstance(index, range) else index)
    if isinstance(positions, Tensor) and positions.dtype == torch.bool:
        if positions.shape != (length,):
            raise OutOfRangeError(
                f"A mask of shape {list(positions.shape)} cannot select from {length} {what}. "
                "Give it one entry for each."
            )
        return positions.nonzero().squeeze(1)
    if isinstance(positions, Tensor) and positions.shape == (0,):
        return positions.long()
    if not isinstance(positions, Tensor) or positions.ndim > 1 or not is_integer(positions):
        raise MolbatchError(
            f"Cannot select {what} with {index!r}. Use an integer, a slice, a flat list or "
            "tensor of integers, or a boolean mask."
        )
    positions = positions.long().reshape(-1)
    low, high = (int(bound) for bound in positions.aminmax())
    if low < -length or high >= length:
        wrong = low if low < -length else high
        raise OutOfRangeError(f"The index {wrong} is out of range for {length} {what}.")
    return positions % length if low < 0 else positions


def is_scalar_index(index: object) -> bool:
    """Return whether an index picks one molecule and not a batch of them."""
    if isinstance(index, Tensor | np.ndarray):
        return index.ndim == 0
    return isinstance(index, int | np.integer)


class Cast(NamedTuple):
    """A cast moves tensors to a device, and sets the dtype of the cell and the floats of levels."""

    device: Device | None
    dtype: torch.dtype | None
    non_blocking: bool

    @classmethod
    def of(cls, device: Any, dtype: Any, non_blocking: bool) -> Cast:
        """Check the arguments of a `to`, whose device and dtype may come in either order."""
        if isinstance(device, torch.dtype):
            device, dtype = dtype, device
        if dtype is not None and not getattr(dtype, "is_floating_point", False):
            raise MolbatchError(
                f"Cannot cast molecules to {dtype!r}. Use a float dtype such as torch.float32."
            )
        try:
            device = torch.device(device) if isinstance(device, str) else device
        except RuntimeError:
            raise MolbatchError(f"{device!r} is not a device, such as 'cpu' or 'cuda'.") from None
        return cls(device, dtype, non_blocking)

    def move(self, tensor: Tensor) -> Tensor:
        """Move a tensor to the device, if there is one."""
        if self.device is None:
            return tensor
        return tensor.to(self.device, non_blocking=self.non_blocking)

    def convert(self, key: Key, tensor: Tensor, in_level: bool) -> Tensor:
        """Give a field's tensor the dtype, if it is one that may be cast."""
        if self.dtype and tensor.is_floating_point() and (in_level or key == CELL):
            return tensor.to(self.dtype)
        return tensor
