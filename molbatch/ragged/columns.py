"""Columns: the flat values of one field, as a tensor or, for text, a NumPy array of objects."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from molbatch.errors import MolbatchError, OutOfRangeError
from molbatch.keys import Key
from molbatch.ragged.meta import show_key

Column = Tensor | np.ndarray

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def text_column(values: Sequence[Any]) -> np.ndarray:
    """One object an entry, even where the entries are lists of one length."""
    return np.fromiter(values, dtype=object, count=len(values))


def as_value(value: Any) -> Any:
    """Numbers as a tensor (Python's floats as float64), and anything else as it is."""
    if isinstance(value, Tensor | str) or value is None:
        return value
    if not isinstance(value, np.ndarray | np.generic | int | float | complex | list | tuple):
        return value
    if isinstance(value, list | tuple) and value and all(isinstance(v, Tensor) for v in value):
        return torch.stack(value) if len({v.shape for v in value}) == 1 else value
    try:
        array = np.array(value, order="C")
    except ValueError:
        return value
    if array.dtype.kind in "biufc":
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def is_integer(column: Column) -> bool:
    return isinstance(column, Tensor) and not (
        column.is_floating_point() or column.is_complex() or column.dtype == torch.bool
    )


def blank_value(key: Key, like: Tensor) -> float:
    """What an absent field reads as. No cell means a zero cell."""
    inexact = like.is_floating_point() or like.is_complex()
    return torch.nan if inexact and key != ("cell",) else 0


def stays_absent(key: Key, value: Any) -> bool:
    """Whether a value for a molecule that lacked a field is just the blank that it read as.

    An integer's 0 is not: assigning it is how a user fills it in.
    """
    if not isinstance(value, Tensor):
        return all(row is None for row in value) if isinstance(value, list) else value is None
    if key == ("cell",):
        return not value.any()
    return (value.is_floating_point() or value.is_complex()) and bool(value.isnan().all())


def blank_rows(key: Key, like: Column, rows: int) -> Any:
    if isinstance(like, Tensor):
        return like.new_full((rows, *like.shape[1:]), blank_value(key, like))
    return np.full(rows, None, dtype=object)


def as_signed(tensor: Tensor) -> Tensor:
    """The same bits in a dtype that torch can index: it has few kernels for wide unsigned ones."""
    return tensor.view(_SIGNED[tensor.dtype]) if tensor.dtype in _SIGNED else tensor


def take_rows(column: Column, rows: Tensor) -> Any:
    if not isinstance(column, Tensor):
        return column[rows.cpu().numpy()]
    if column.dtype in _SIGNED:
        return as_signed(column).index_select(0, rows).view(column.dtype)
    return column.index_select(0, rows)


def in_common_dtype(key: Key, parts: Sequence[Tensor]) -> Sequence[Tensor]:
    """The tensors in one dtype that holds all their values."""
    dtypes = {part.dtype for part in parts}
    if len(dtypes) == 1:
        return parts
    # An empty list has no dtype worth the name: NumPy calls it float64.
    dtypes = {part.dtype for part in parts if part.numel()} or dtypes
    try:
        dtype = reduce(torch.promote_types, dtypes)
    except RuntimeError as error:
        raise MolbatchError(
            f"The field {show_key(key)} mixes the dtypes {sorted(map(str, dtypes))}. "
            "Cast it to one of them."
        ) from error
    if dtype.is_floating_point and not all(other.is_floating_point for other in dtypes):
        dtype = torch.float64
    return [part.to(dtype) for part in parts]


def offsets_of(counts: Tensor) -> Tensor:
    """[B + 1] row offsets from [B] row counts."""
    return torch.constant_pad_nd(counts.cumsum(0), (1, 0))


def segment_sum(rows: Tensor, ids: Tensor, size: int) -> Tensor:
    """Return the [size, ...] sums of the [n, ...] rows that share each of the [n] ids."""
    return rows.new_zeros(size, *rows.shape[1:]).index_add(0, ids, rows)


def along_rows(per_row: Tensor, like: Tensor) -> Tensor:
    """`per_row`, shaped to broadcast over the trailing dimensions of `like`."""
    return per_row.reshape(*per_row.shape, *[1] * (like.ndim - per_row.ndim))


def as_positions(index: Any, length: int, what: str = "molecules") -> Tensor:
    """An integer, slice, list, tensor or boolean mask as [n] positions in `range(length)`."""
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


def is_scalar_index(index: Any) -> bool:
    """Whether an index picks one molecule and not a batch of them."""
    if isinstance(index, Tensor | np.ndarray):
        return index.ndim == 0
    return isinstance(index, int | np.integer)
