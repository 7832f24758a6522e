"""These functions tell the layouts apart, convert them, and read any of them in one way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged.batch import Batch, layout_error, pack_replacement
from molbatch.ragged.collation import collate_columns, split_molecules
from molbatch.ragged.columns import text_column
from molbatch.ragged.jagged import as_jagged
from molbatch.ragged.matrices import as_square
from molbatch.ragged.meta import MATRICES, NO_META, RESERVED_KEY, KeyLike, Meta, as_key
from molbatch.ragged.molecule import as_molecule, copy_plain_molecules
from molbatch.ragged.nested import from_nested, to_nested
from molbatch.ragged.packed import as_rows, check_values
from molbatch.ragged.padded import (
    PadValue,
    choose_widths,
    from_padded,
    level_mask,
    masks_of,
    pad_rows,
    refill,
    to_padded,
    widths_of,
)
from molbatch.ragged.tensordicts import DenseBatch, batch_dims, inner_stacks, is_group


class Gatherable(ABC):
    """The base of `Dataset`, which the functions on molecules take as one packed batch."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def gather(self, positions: Tensor) -> Batch: ...


Molecules: TypeAlias = Batch | TensorDictBase
"""Molecules in any layout, or a single one."""

MoleculeList: TypeAlias = list[Any] | tuple[Any, ...]
"""Separate TensorDicts or dicts, which count as the lazy layout."""

MoleculesLike: TypeAlias = Molecules | Gatherable | MoleculeList | Mapping[str, Any]
"""What the functions on molecules take: any layout, a dataset, a list, or one as a dict."""

SameLayout = TypeVar("SameLayout", bound=Molecules)
"""For a function whose result has the layout of its argument."""

Layout = Literal["lazy", "nested", "padded", "packed", "molecule"]


def layout_of(x: object) -> Layout:
    """Return the name of the layout that `x` is in. A list is lazy, and a dataset packed."""
    if isinstance(x, Batch | Gatherable):
        return "packed"
    if isinstance(x, LazyStackedTensorDict | list | tuple):
        return "lazy"
    if isinstance(x, TensorDictBase):
        if _is_partly_lazy(x):
            return "lazy"
        # Only a row cut from a padded batch is a single molecule with masks.
        if (x.batch_dims or is_group(x.get(RESERVED_KEY, None))) and masks_of(x):
            return "padded"
        return "nested" if x.batch_dims else "molecule"
    if isinstance(x, Mapping):
        return "molecule"
    raise layout_error(x)


def _is_partly_lazy(x: Any) -> bool:
    """Return whether tensordict has stacked some groups of these molecules lazily."""
    return type(x) is not DenseBatch and bool(batch_dims(x) and inner_stacks(x))


def pack(x: MoleculesLike) -> Batch:
    """Return any layout as a `Batch`, with rows end to end and indices counted within it."""
    if isinstance(x, Batch):
        return x
    if isinstance(x, Gatherable):
        return x.gather(torch.arange(len(x)))
    layout = layout_of(x)
    if layout == "padded":
        return from_padded(x)
    if layout == "nested":
        return from_nested(x)
    if not isinstance(x, LazyStackedTensorDict):
        return _collate(copy_molecules(x))
    molecules, fields = unbind(x), getattr(x, "fields_if_empty", None)
    return _collate(molecules) if molecules or fields is None else fields.with_fields({})


def _collate(molecules: Sequence[TensorDict]) -> Batch:
    local = Batch(len(molecules), *collate_columns(molecules))
    check_values(local)
    return local.with_batch_indices()


def densify(x: MoleculesLike) -> TensorDict:
    """Return any layout as a TensorDict of jagged [B, j, ...] tensors, with one `j` a level."""
    return to_nested(pack(x))


def pad(
    x: MoleculesLike,
    value: PadValue = 0,
    to: int | Mapping[str, int] | None = None,
    multiple_of: int | Mapping[str, int] = 1,
    out: TensorDict | None = None,
) -> TensorDict:
    """Return any layout as a TensorDict of [B, N, ...]. Each level gains "mask" and "batch".

    Args:
        x: Molecules in any layout.
        value: What fills the padding of float fields, or a value for each key. All else gets 0.
        to: Exact widths by level; a bare number is that of "atoms". Too small is an error.
        multiple_of: Rounds up the widths that `to` leaves open: all of them, or by level.
        out: An earlier result with the same fields and B, to refill in place at its widths.
    """
    batch = pack(x)
    if out is None:
        return to_padded(batch, choose_widths(batch, {} if to is None else to, multiple_of), value)
    if layout_of(out) != "padded" and batch.offsets:
        raise MolbatchError(f"`out` must be an earlier result of mb.pad, not {layout_of(out)}.")
    if out.is_locked:
        raise MolbatchError("`out` is locked. Call unlock_() before refilling it.")
    widths = widths_of(out)
    asked = to if isinstance(to, Mapping) else {} if to is None else {"atoms": to}
    if any(widths.get(level) != width for level, width in asked.items()):
        raise MolbatchError(f"`to` asks for {dict(asked)}, but `out` has {widths}. Drop `to`.")
    refill(out, batch, value)
    return out


def unbind(x: MoleculesLike) -> list[TensorDict]:
    """Return the molecules of any layout in row order, each with only the fields that it holds."""
    if isinstance(x, LazyStackedTensorDict) or _is_partly_lazy(x):
        return grid_of(x).ravel().tolist()
    return copy_molecules(x) if layout_of(x) in ("lazy", "molecule") else split_molecules(pack(x))


def grid_of(stack: TensorDictBase) -> np.ndarray:
    """Return the molecules of a tensordict as an object array with its batch shape."""
    if not isinstance(stack, LazyStackedTensorDict):
        if stack.batch_dims == 0:
            return text_column([stack]).reshape(())
        if _is_partly_lazy(stack):
            return grid_of(LazyStackedTensorDict(*stack.unbind(0)))
        return text_column(unbind(stack)).reshape(tuple(stack.batch_size))
    if not stack.tensordicts:
        return np.empty(tuple(stack.batch_size), dtype=object)
    if stack.batch_dims == 1:
        return text_column(stack.tensordicts)
    return np.stack([grid_of(member) for member in stack.tensordicts], stack.stack_dim)


def entries_of(stack: TensorDictBase, key: Key) -> list[Any]:
    """Return each molecule's entry for a key, or None, in row order."""
    entries = list(grid_of(stack).flat)
    for name in key:
        entries = [entry.get(name, None) if is_group(entry) else None for entry in entries]
    return entries


def copy_molecules(x: MoleculesLike) -> list[TensorDict]:
    """Return the molecules of any layout as new tensordicts that nothing else refers to."""
    if isinstance(x, list | tuple):
        return copy_plain_molecules(x) or [_copy_molecule(item, n) for n, item in enumerate(x)]
    if layout_of(x) == "molecule":
        return [as_molecule(x, 0)]
    return copy_molecules(unbind(x)) if layout_of(x) == "lazy" else unbind(x)


def _copy_molecule(item: Any, position: int) -> TensorDict:
    if isinstance(item, Batch) or batch_dims(item):
        raise MolbatchError(
            f"Item {position} is a batch, not one molecule. Join batches with mb.cat."
        )
    if isinstance(item, TensorDictBase) and layout_of(item) == "padded":
        return unbind(item)[0]
    return as_molecule(item, position)


def molecules_to_assign(
    value: MoleculesLike, places: int, meta: Meta, keys: Container[Key]
) -> list[TensorDict]:
    """Return a molecule for each of `places` positions. A single one goes to all of them.

    They take on the levels and indices in `meta`. It and `keys` are those of the batch they join.
    """
    molecules = copy_molecules([value] * places if layout_of(value) == "molecule" else value)
    if len(molecules) != places:
        raise MolbatchError(
            f"Cannot assign {len(molecules)} molecules to {places} places. Give one for each."
        )
    for molecule in molecules:
        flat = [] if "atoms" in molecule else [n for n in molecule.keys() if ("atoms", n) in keys]
        if flat:
            raise MolbatchError(
                f"The batch has {flat} in 'atoms', but a new molecule has no such level. Assign "
                f"mb.stack(molecules, per_atom={flat})."
            )
    if (declared := meta.structure()) == NO_META:
        return molecules
    return [as_molecule(one, position, (), declared) for position, one in enumerate(molecules)]


@pack_replacement.register(Batch | Gatherable | TensorDictBase | Mapping | list | tuple)
def _pack_replacement(value: MoleculesLike, places: int, batch: Batch) -> Batch:
    if isinstance(value, Batch) and value.size == places:
        return value
    return _collate(molecules_to_assign(value, places, batch.meta, batch.fields))


def _pack_offsets(x: Any, level: str) -> Batch:
    """Pack just enough of `x` to count a level's rows, so other fields need not be dense."""
    if not isinstance(x, LazyStackedTensorDict) or level not in _top_names(x) - {MATRICES}:
        return pack(x)
    groups = entries_of(x, (level,))
    if not all(group is None or batch_dims(group) for group in groups):
        return pack(x)
    held = [value for group in groups if group is not None for value in group.values()]
    device = next((value.device for value in held if isinstance(value, Tensor)), None)
    offsets = np.cumsum([0, *(0 if group is None else len(group) for group in groups)])
    return Batch(len(groups), {}, {level: torch.as_tensor(offsets, device=device)})


def _top_names(stack: LazyStackedTensorDict) -> set[str]:
    return {name for molecule in grid_of(stack).flat for name in molecule.keys()}


def counts(x: MoleculesLike, level: str = "atoms") -> Tensor:
    """Return the [B] number of rows that each molecule has in a level."""
    return _pack_offsets(x, level).counts(level)


def batch_ids(x: MoleculesLike, level: str = "atoms") -> Tensor:
    """Return the [sum n] molecule of each row of a level, in packed order."""
    return _pack_offsets(x, level).batch_ids(level)


def mask(x: MoleculesLike, level: str = "atoms") -> Tensor:
    """Return [B, N], true for a level's real rows, or [B, N, N] for the level "matrices".

    N is a padded width, or else the most rows.
    """
    if layout_of(x) == "padded" and (real := masks_of(x).get(level)) is not None:
        grid: Any = x
        return real.bool().reshape(grid.batch_size.numel(), *real.shape[grid.batch_dims :])
    batch = _pack_offsets(x, level)
    counts = batch.counts("atoms" if batch.meta.is_square(level) else level)
    return level_mask(batch, level, int(counts.max()) if batch.size else 0)


def present(x: MoleculesLike, key: KeyLike) -> Tensor:
    """Return [B] whether each molecule holds a field."""
    if not isinstance(x, LazyStackedTensorDict):
        return pack(x).present(key)
    entries = entries_of(x, as_key(key))
    device = next((entry.device for entry in entries if isinstance(entry, Tensor)), None)
    return torch.tensor([entry is not None for entry in entries], dtype=torch.bool, device=device)


def rows_of(x: Any, batch: Batch, value: Any, level: str) -> Tensor:
    """Return the [sum n, ...] rows of a value that is packed, or laid out like a field of `x`.

    Args:
        x: Molecules in any layout.
        batch: The same molecules, packed.
        value: A list of [n, ...], or a jagged, [B, N, ...] (for padded) or [sum n, ...] tensor.
        level: The level that the value belongs to.
    """
    if layout_of(x) == "molecule" and batch.meta.is_square(level):
        return as_rows(batch, [value], level)
    if layout_of(x) != "padded":
        return as_rows(batch, value, level, batch_dims(x))
    real = mask(x, level)
    return as_rows(batch, value, level, x.batch_dims, real.reshape(*x.batch_size, *real.shape[1:]))


def field_like(x: Any, batch: Batch, rows: Tensor, level: str) -> Any:
    """Lay [sum n, ...] rows out like a field of `x`: as a list, jagged, padded with 0, or flat."""
    layout = "nested" if isinstance(x, Tensor) else layout_of(x)
    square = batch.meta.is_square(level)
    if layout == "molecule" and square:
        return as_square(rows)
    if layout == "lazy":
        pieces = rows.split(batch.counts(level).tolist()) if batch.size else []
        grid = text_column([as_square(piece) for piece in pieces] if square else pieces)
        return grid.reshape(tuple(getattr(x, "batch_size", [-1]))).tolist()
    if layout == "nested":
        return as_jagged(rows, batch.level_offsets(level))
    if layout == "padded":
        real = mask(x, level)
        return pad_rows(rows, real.flatten().nonzero().squeeze(1), (*x.batch_size, *real.shape[1:]))
    return rows
