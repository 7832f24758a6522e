"""Stacking, selecting, joining, moving and comparing molecules in any layout."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged.batch import Batch
from molbatch.ragged.columns import (
    Column,
    blank_rows,
    in_common_dtype,
    is_scalar_index,
    offsets_of,
    text_column,
)
from molbatch.ragged.layouts import (
    layout_of,
    like,
    molecules_to_assign,
    own_molecules,
    pack,
    to_lazy,
    unbind,
)
from molbatch.ragged.lazy import (
    LazyStack,
    copy_structure,
    from_grid,
    grid_of,
    hold,
    move_lazy,
    move_molecule,
)
from molbatch.ragged.meta import (
    STANDARD_LEVELS,
    KeyLike,
    Meta,
    as_keys,
    merge_meta,
    missing_field,
    show_key,
)
from molbatch.ragged.molecules import as_molecule, collate, sharing_structure
from molbatch.ragged.padded import masks_of
from molbatch.ragged.rows import select_rows
from molbatch.ragged.trees import Cast, is_group, leaves_of, plain_text
from molbatch.ragged.values import rows_of


def stack(
    molecules: Any,
    dim: int = 0,
    *,
    out: LazyStackedTensorDict | None = None,
    per_atom: Iterable[KeyLike] = (),
    levels: Iterable[str] = (),
    indices: Iterable[KeyLike] = (),
) -> LazyStackedTensorDict:
    """Molecules, or equally long stacks of them, as one lazy stack. See `mb.stack`."""
    moved, index_keys, named_levels = as_keys(per_atom), as_keys(indices), as_keys(levels)
    level_names = [key[0] for key in (*named_levels, *index_keys)]
    declared = Meta(frozenset(level_names).difference(STANDARD_LEVELS), frozenset(index_keys))
    grid = _stacked_grid(molecules, dim)
    members = [as_molecule(one, n, moved, declared) for n, one in enumerate(grid.flat)]
    if members and (moved or level_names):
        wanted = [key if key[0] == "atoms" else ("atoms", *key) for key in moved]
        _require_keys(members, [*wanted, *index_keys, *((name,) for name in level_names)])
        _require_levels(members, as_keys(level_names) + named_levels, index_keys)
    grid = text_column(sharing_structure(members)).reshape(grid.shape)
    if out is None:
        is_layout = isinstance(molecules, Batch | TensorDictBase)
        return from_grid(grid, pack(molecules) if is_layout and not members else None)
    if not isinstance(out, LazyStackedTensorDict) or tuple(out.batch_size) != grid.shape:
        shape = list(getattr(out, "batch_size", ()))
        raise MolbatchError(
            f"`out` must be a lazy stack of batch size {list(grid.shape)}, not a "
            f"{type(out).__name__} of {shape}."
        )
    hold(out, grid)
    return out


def _stacked_grid(molecules: Any, dim: int) -> np.ndarray:
    if isinstance(molecules, Batch | TensorDictBase | Mapping):
        grid = np.atleast_1d(_grid_of_item(molecules))
    elif isinstance(molecules, str) or not isinstance(molecules, Iterable):
        raise MolbatchError(
            f"mb.stack takes a list of molecules, not a {type(molecules).__name__}. "
            "For a file, use mb.read."
        )
    else:
        parts = [_grid_of_item(item) for item in molecules]
        for position, part in enumerate(parts):
            if part.shape != parts[0].shape:
                raise MolbatchError(
                    f"Item 0 has batch size {list(parts[0].shape)} and item {position} has "
                    f"{list(part.shape)}, so they cannot be stacked. mb.cat joins them end to end."
                )
        grid = np.stack(parts) if parts else text_column([])
    if not -grid.ndim <= dim < grid.ndim:
        raise MolbatchError(f"dim={dim} is out of range for a stack with {grid.ndim} dimensions.")
    return np.moveaxis(grid, 0, dim)


def _grid_of_item(item: Any) -> np.ndarray:
    if isinstance(item, Batch | list | tuple):
        return text_column(list(item)) if isinstance(item, Batch) else _stacked_grid(item, 0)
    if isinstance(item, TensorDictBase):
        if layout_of(item) != "padded" or item.batch_dims:
            return grid_of(item)
        item = unbind(item)[0]
    return text_column([item]).reshape(())


def _require_keys(molecules: Sequence[TensorDictBase], keys: Sequence[Key]) -> None:
    for key in keys:
        if not any(key in molecule.keys(include_nested=True) for molecule in molecules):
            raise missing_field(key, {k: None for one in molecules for k in leaves_of(one)})


def _require_levels(molecules: Sequence[Any], levels: list[Key], indices: list[Key]) -> None:
    for key in (*levels, *indices):
        entry = next((one[key] for one in molecules if key in one.keys(True)), None)
        if key in levels and (len(key) > 1 or not is_group(entry)):
            raise MolbatchError(
                f"{show_key(key)} cannot be a level, which is a top-level group of fields. Put "
                "the fields in one, or use per_atom=[...]."
            )
        if key in indices and is_group(entry):
            raise MolbatchError(
                f"{show_key(key)} is a group. Name its fields, as in indices=[('pairs', 'first')]."
            )


def select(x: Any, index: Any, level: str | None = None) -> Any:
    """Some molecules, or with `level` some rows, in the layout of `x`, with indices renumbered.

    Args:
        x: Molecules in any layout.
        index: An integer (which gives one molecule), slice, list, tensor or boolean mask. With
            `level`, a boolean for each row: [sum n], or laid out like a field of `x`.
        level: The level to select rows from. Rows of other levels that touch a dropped atom go too.
    """
    if level is not None:
        batch = pack(x)
        keep = rows_of(x, batch, index, level)
        if keep.dtype != torch.bool or keep.ndim != 1:
            raise MolbatchError(
                f"Selecting from {level!r} needs one boolean for each row, such as "
                f'x["atoms", "numbers"] != 1, not {keep.dtype} {list(keep.shape)}.'
            )
        return like(select_rows(batch, level, keep), x)
    layout = layout_of(x)
    if layout == "lazy":
        return (x if isinstance(x, LazyStack) else stack(x))[index]
    chosen = pack(x)[index]
    if is_scalar_index(index):
        return chosen
    return to_lazy(chosen) if layout == "molecule" else like(chosen, x)


def cat(parts: Iterable[Any]) -> Any:
    """Batches joined end to end, in the layout of the first. A single molecule counts as lazy."""
    parts = [parts] if isinstance(parts, Batch | TensorDictBase) else list(parts)
    if not parts:
        raise MolbatchError("mb.cat needs at least one batch. For no molecules, use mb.stack([]).")
    layout = layout_of(parts[0])
    if layout in ("lazy", "molecule"):
        grids = [np.atleast_1d(_grid_of_item(part)) for part in parts]
        if len({grid.shape[1:] for grid in grids}) > 1:
            grids = [grid.ravel() for grid in grids]
        grid = np.concatenate(grids)
        if grid.size == 0:
            return to_lazy(join([pack(part) for part in parts]))
        members = sharing_structure(own_molecules(grid.ravel().tolist()))
        return from_grid(text_column(members).reshape(grid.shape))
    return like(join([pack(part) for part in parts]), parts[0])


def join(batches: Sequence[Batch]) -> Batch:
    """Packed batches as one, in new memory. A field that only some hold is absent in the rest."""
    batches = [batch.with_local_indices() for batch in batches]
    filled = [batch for batch in batches if batch.size] or batches
    holders = [batch for batch in filled if batch.fields or batch.offsets] or filled
    device = holders[0].device
    if other := next((batch.device for batch in holders if batch.device != device), None):
        raise MolbatchError(f"Cannot join batches on {device} and {other}. Move them with mb.to.")
    levels = list(dict.fromkeys(level for batch in filled for level in batch.offsets))
    keys = list(dict.fromkeys(key for batch in filled for key in batch.fields))
    _require_one_structure(filled, levels, keys)
    offsets = {}
    for level in levels:
        none = [torch.zeros(batch.size, dtype=torch.long, device=device) for batch in filled]
        rows = [
            b.counts(level) if level in b.offsets else n for b, n in zip(filled, none, strict=True)
        ]
        offsets[level] = offsets_of(torch.cat(rows))
    fields = {key: _joined_column(filled, key, key[0] in offsets) for key in keys}
    presence = {
        key: torch.cat([batch.present(key).to(device) for batch in filled])
        for key in (*keys, *((level,) for level in levels))
        if any(key in batch.presence or not _holds(batch, key) for batch in filled)
    }
    meta = merge_meta(batch.meta for batch in filled)
    size = sum(batch.size for batch in filled)
    # Indices that one batch declared and another did not are still local in both.
    return Batch(size, fields, offsets, presence, meta).with_batch_indices()


def _holds(batch: Batch, key: Key) -> bool:
    return key in batch.fields or (len(key) == 1 and key[0] in batch.offsets)


def _require_one_structure(batches: Sequence[Batch], levels: list[str], keys: list[Key]) -> None:
    known = set(keys)
    clashes = [key[:end] for key in keys for end in range(1, len(key)) if key[:end] in known]
    for batch in batches:
        clashes += [k[:1] for k in batch.fields if k[0] in levels and k[0] not in batch.offsets]
    if clashes:
        raise MolbatchError(
            f"{show_key(clashes[0])} is a level or group in one batch and something else in "
            "another. Rename one of the two."
        )


def _joined_column(batches: Sequence[Batch], key: Key, in_level: bool) -> Column:
    def rows(batch: Batch) -> int:
        if not in_level:
            return batch.size
        return batch.rows(key[0]) if key[0] in batch.offsets else 0

    held = {n: batch.fields[key] for n, batch in enumerate(batches) if key in batch.fields}
    if len({(isinstance(column, Tensor), column.shape[1:]) for column in held.values()}) > 1:
        # A column with no values in it has no say in the result.
        held = {
            n: column for n, column in held.items() if batches[n].present(key).any() and len(column)
        } or dict([held.popitem()])
    kinds = {
        str(list(column.shape[1:])) if isinstance(column, Tensor) else "text"
        for column in held.values()
    }
    if len(kinds) > 1:
        raise MolbatchError(
            f"The field {show_key(key)} has entries of different kinds or shapes "
            f"({', '.join(sorted(kinds))}), so the batches cannot be joined. Rename or drop it "
            "in some, or give it a level."
        )
    if kinds != {"text"}:
        held = dict(zip(held, in_common_dtype(key, list(held.values())), strict=True))  # type: ignore[arg-type]
    like = next(iter(held.values()))
    parts: list[Any] = []
    for position, batch in enumerate(batches):
        part = held.get(position)
        if part is None:
            part = blank_rows(key, like, rows(batch))
        elif key in batch.presence and part.dtype != batch.fields[key].dtype:
            # Absent integers were 0; as floats they must be NaN.
            absent = ~batch.presence[key]
            part[absent[batch.batch_ids(key[0])] if in_level else absent] = blank_rows(key, like, 1)
        parts.append(part)
    return np.concatenate(parts) if kinds == {"text"} else torch.cat(parts)


def with_members(batch: Batch, positions: Tensor, value: Any) -> Batch:
    """A new batch in which the molecules at `positions` are replaced whole."""
    fits = layout_of(value) == "packed" and len(value) == len(positions)
    new = (
        value
        if fits
        else collate(molecules_to_assign(value, len(positions), batch.meta, batch.fields))
    )
    # The last of repeated positions wins, as in a Python loop.
    order = np.arange(batch.size)
    order[positions.cpu().numpy()] = batch.size + np.arange(new.size)
    staying = np.flatnonzero(order < batch.size)
    order[order >= batch.size] -= batch.size - len(staying)
    order[staying] = np.arange(len(staying))
    kept = batch.take(torch.as_tensor(staying, device=batch.device))
    joined = join([kept, new.to(batch.device)])
    result = joined.take(torch.as_tensor(order, device=batch.device))
    return result.without([key for key, held in result.presence.items() if not held.any()])


def to(x: Any, device: Any = None, dtype: Any = None, non_blocking: bool = False) -> Any:
    """Move every tensor, keeping the layout.

    `dtype` casts only the floats of levels, and the cell. Integers and masks keep their types,
    and energies and other per-molecule floats their precision.
    """
    cast = Cast.of(device, dtype, non_blocking)
    layout = layout_of(x)
    if layout == "molecule":
        return move_molecule(as_molecule(x, 0), cast)
    if layout == "lazy":
        return move_lazy(x if isinstance(x, LazyStackedTensorDict) else stack(x), cast)
    if layout == "padded":
        levels = masks_of(x)
        return copy_structure(x, lambda k, v: cast.convert(k, cast.move(v), k[0] in levels))
    return like(pack(x).to(*cast), x)


def equal(x: Any, y: Any) -> bool:
    """Whether two batches, in any layouts, hold the same molecules in the same order.

    The keys that each molecule holds must match, with their dtypes, shapes and values. NaN equals
    NaN. Padding, devices and declarations are not compared.
    """
    left, right = unbind(x), unbind(y)
    return len(left) == len(right) and all(map(_same_molecule, left, right))


def _same_molecule(left: TensorDictBase, right: TensorDictBase) -> bool:
    ours, theirs = leaves_of(left), leaves_of(right)
    return ours.keys() == theirs.keys() and all(_same_value(ours[k], theirs[k]) for k in ours)


def _same_value(left: Any, right: Any) -> bool:
    if isinstance(left, Tensor) != isinstance(right, Tensor):
        return False
    if not isinstance(left, Tensor):
        return bool(plain_text(left) == plain_text(right))
    if left.dtype != right.dtype or left.shape != right.shape:
        return False
    right = right.to(left.device)
    return torch.equal(left, right) or bool(
        ((left == right) | (left.isnan() & right.isnan())).all()
    )
