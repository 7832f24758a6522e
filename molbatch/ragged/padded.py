"""The padded layout holds every level as [B, N, ...], with a mask and batch ids."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from molbatch.checks import check_whole
from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged.batch import Batch
from molbatch.ragged.columns import (
    Cast,
    Column,
    along_rows,
    as_signed,
    entry_as_column,
    is_inexact,
    offsets_of,
    take_rows,
)
from molbatch.ragged.jagged import has_jagged_views
from molbatch.ragged.matrices import entry_atoms, square_mask
from molbatch.ragged.meta import (
    MATRICES,
    RESERVED_IN_LEVELS,
    RESERVED_KEY,
    STANDARD_LEVELS,
    Meta,
    as_key,
    is_reserved_in_level,
    missing_field,
    show_key,
)
from molbatch.ragged.packed import blank_field, check_mask, restore_presence, select_rows
from molbatch.ragged.tensordicts import (
    build_tree,
    copy_tree,
    is_group,
    leaves_of,
    meta_of,
    nested_text,
    new_dense,
    put_entry,
    read_extras,
    read_meta,
    reserved_entry,
    text_entry,
    text_stack,
)

PadValue: TypeAlias = float | Mapping[Any, float]
"""What fills the padding: one number for all float fields, or a number for each key."""

# Nested to padded and back must end on the same offsets object, or torch would not combine the two.
# Equal offsets are shared only on the CPU, and only if molbatch made the jagged tensors.
_SOURCES = WeakIdKeyDictionary()


def masks_of(tree: TensorDictBase) -> dict[str, Tensor]:
    """Return the [B, N] mask of each level. A tensordict that has any is padded."""
    levels = (*STANDARD_LEVELS, *meta_of(tree).levels)
    masks = {}
    for name, group in tree.items():
        if is_group(group) and (name in levels or group.batch_dims > tree.batch_dims):
            mask = group.get("mask", None)
            if isinstance(mask, Tensor) and not mask.is_nested:
                masks[name] = mask
    return masks


def widths_of(padded: TensorDictBase) -> dict[str, int]:
    """Return the width N of each level."""
    return {level: mask.shape[-1] for level, mask in masks_of(padded).items()}


def choose_widths(
    batch: Batch, to: int | Mapping[str, int], multiple_of: int | Mapping[str, int]
) -> dict[str, int]:
    """Return each level's width, which is the one asked for or its largest count rounded up."""
    exact = to if isinstance(to, Mapping) else {"atoms": to}
    steps = (
        multiple_of
        if isinstance(multiple_of, Mapping)
        else dict.fromkeys(batch.offsets, multiple_of)
    )
    for level in (*exact, *steps):
        batch.level_offsets(level)
    widths = {}
    for level in batch.offsets:
        if batch.meta.is_square(level):
            continue
        step = check_whole("multiple_of", steps.get(level, 1))
        counts = batch.counts(level)
        most = int(counts.max()) if batch.size else 0
        width = -(-most // step) * step
        if level in exact:
            width = check_whole(f"The width of {level!r}", exact[level], least=0)
        widths[level] = width
        if width < most:
            raise MolbatchError(
                f"Molecule {int(counts.argmax())} has {most} rows in {level!r}, which do not fit "
                f"a width of {width}. Pad to at least {most}."
            )
    if batch.meta.square and MATRICES in batch.offsets:
        if exact.get(MATRICES, widths["atoms"]) != widths["atoms"]:
            raise MolbatchError("Matrices are as wide as the atoms. Give just the atoms' width.")
        widths[MATRICES] = widths["atoms"]
    return widths


def level_mask(batch: Batch, level: str, width: int) -> Tensor:
    """Return a [B, width] mask of the real rows, or a [B, width, width] one for matrices."""
    if batch.meta.is_square(level):
        return square_mask(level_mask(batch, "atoms", width), batch.counts(level) > 0)
    return torch.arange(width, device=batch.device) < batch.counts(level).unsqueeze(1)


def _slots_of(batch: Batch, level: str, width: int) -> Tensor:
    """Return the [sum n] place of each row in the level's flattened grid."""
    if batch.meta.is_square(level):
        row, column = entry_atoms(batch)
        return (batch.batch_ids(level) * width + row) * width + column
    device = batch.device
    gaps = torch.arange(batch.size, device=device) * width - batch.level_offsets(level)[:-1]
    ids = batch.batch_ids(level)
    return torch.arange(ids.shape[0], device=device) + gaps.index_select(0, ids)


def pad_rows(rows: Tensor, slots: Tensor, shape: Sequence[int], fill: float = 0) -> Tensor:
    """Scatter [sum n, ...] rows to their slots in a new [*shape, ...] tensor."""
    return _write_rows(rows.new_full((*shape, *rows.shape[1:]), fill), slots, rows)


def _grid_shape(batch: Batch, level: str, width: int) -> list[int]:
    return [batch.size, *[width] * (1 + batch.meta.is_square(level))]


def _write_rows(grid: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
    """Write [sum n, ...] rows into a level's grid, in place."""
    cells = as_signed(grid).view(grid.shape[: grid.ndim - rows.ndim + 1].numel(), *rows.shape[1:])
    # Of the ways to place rows, this is the quickest on a CPU.
    targets = slots if rows.ndim == 1 else along_rows(slots, rows).expand_as(rows)
    cells.scatter_(0, targets, as_signed(rows))
    return grid


def to_padded(batch: Batch, widths: Mapping[str, int], value: PadValue = 0) -> TensorDict:
    """Return a packed batch in the padded layout, at widths that its rows fit."""
    size = batch.size
    fills = _fill_values(batch, value)
    slots = {level: _slots_of(batch, level, width) for level, width in widths.items()}
    top: dict[Key, Any] = {}
    levels: dict[str, dict[Key, Any]] = {level: {} for level in widths}
    for key, column in batch.with_local_indices().fields.items():
        level = key[0]
        if level not in levels:
            # It is copied, since the result may be refilled as `out=`.
            top[key] = column.clone() if isinstance(column, Tensor) else text_stack(column)
        elif isinstance(column, Tensor):
            shape = _grid_shape(batch, level, widths[level])
            levels[level][key[1:]] = pad_rows(column, slots[level], shape, fills.get(key, 0))
        else:
            levels[level][key[1:]] = _pad_text(column, slots[level], size, widths[level])
    for level, fields in levels.items():
        top[level,] = _build_level(batch, level, widths[level], fields)
    present = {key: held.clone() for key, held in batch.presence.items()}
    top[RESERVED_KEY,] = reserved_entry(batch, present=present)
    return new_dense(top, [size])


def move_padded(padded: TensorDictBase, cast: Cast) -> TensorDict:
    """Return a new padded batch with its tensors moved and cast, and its padding kept."""
    levels = masks_of(padded)

    def move(key: Key, tensor: Tensor) -> Tensor:
        return cast.convert(key, cast.move(tensor), key[0] in levels)

    entries = {(name,): copy_tree(entry, move, (name,)) for name, entry in padded.items()}
    return new_dense(entries, padded.batch_size)


def molecule_ids(mask: Tensor, dims: int = 1) -> Tensor:
    """Return the molecule of each place in a mask with `dims` batch dimensions, in row order."""
    ids = torch.arange(mask.shape[:dims].numel(), device=mask.device).view(mask.shape[:dims])
    return along_rows(ids, mask).expand_as(mask).contiguous()


def _build_level(batch: Batch, level: str, width: int, fields: dict[Key, Any]) -> TensorDict:
    mask = level_mask(batch, level, width)
    is_eager = not mask.is_inference() and not torch.compiler.is_compiling()
    if is_eager and (not mask.is_cpu or has_jagged_views(batch.offsets[level])):
        _SOURCES[mask] = mask._version, batch.offsets[level]
    return build_tree({**fields, ("mask",): mask, ("batch",): molecule_ids(mask)}, mask.shape)


def _offsets_of_mask(mask: Tensor) -> Tensor:
    """Return a mask's offsets: if it is unchanged, the very ones that it was made from."""
    version, offsets = _SOURCES.get(mask, (None, None))
    if offsets is not None and version == mask._version and not mask.is_cpu:
        return offsets
    counted = offsets_of(mask.flatten(1).sum(1))  # NumPy can change a mask behind torch's back.
    return offsets if offsets is not None and mask.is_cpu and offsets.equal(counted) else counted


def _pad_text(column: np.ndarray, slots: Tensor, size: int, width: int) -> TensorDictBase:
    if size * width == 0:
        return text_entry(None, [size, width])
    grid = np.full(size * width, None, dtype=object)
    grid[slots.cpu().numpy()] = column
    return nested_text(grid.reshape(size, width), 2)


def _fill_values(batch: Batch, value: PadValue) -> dict[Key, float]:
    """Check the padding value, and return it for each field that it applies to."""
    in_levels = {key: column for key, column in batch.fields.items() if key[0] in batch.offsets}
    for fill in value.values() if isinstance(value, Mapping) else [value]:
        if not isinstance(fill, Number | np.bool_ | Tensor):
            raise MolbatchError(f"Cannot pad with {fill!r}. Give a number, or one for each key.")
    if not isinstance(value, Mapping):
        return {
            key: value
            for key, column in in_levels.items()
            if isinstance(column, Tensor) and is_inexact(column)
        }
    fills = {as_key(key): fill for key, fill in value.items()}
    for key, fill in fills.items():
        if key not in in_levels:
            raise missing_field(key, in_levels)
        column = batch.column(key)
        if batch.meta.is_index(key) and fill != 0:
            raise MolbatchError(
                f"{show_key(key)} holds indices, which pad with 0 so that gathering with "
                "them stays valid. Leave it out of value=, and use the level's mask."
            )
        if not (is_inexact(column) or can_hold(column.dtype, fill)):
            raise MolbatchError(
                f"{show_key(key)} is {column.dtype}, which cannot hold the padding value {fill}. "
                "Choose one that it can."
            )
    return fills


def can_hold(dtype: torch.dtype, fill: float) -> bool:
    """Return whether an integer or boolean dtype holds a number exactly."""
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low <= fill <= high and fill == int(fill)


def from_padded(padded: TensorDictBase) -> Batch:
    """Pack a padded batch, leaving out the rows that its masks hide."""
    reserved = padded.get(RESERVED_KEY, None)
    meta = read_meta(reserved)
    dims, size = padded.batch_dims, padded.batch_size.numel()
    masks = {}
    for level, mask in masks_of(padded).items():
        check_mask((level, "mask"), mask)
        masks[level] = mask if dims == 1 else mask.reshape(size, *mask.shape[dims:])
    if "pairs" in masks and meta.cutoff is not None and _has_holes(masks["pairs"]):
        meta = meta.without_cutoff()
    # Rows that a user has masked out keep their numbers until the indices are renumbered.
    kept = {}
    for level in meta.targets_of(dict(meta.row_indices)) & masks.keys():
        if _has_holes(masks[level]):
            reach = masks[level].flip(1).cumsum(1).flip(1) > 0
            kept[level], masks[level] = masks[level][reach], reach
    if meta.square and masks.keys() >= {MATRICES, "atoms"}:
        masks[MATRICES] = square_mask(masks["atoms"], masks[MATRICES].flatten(1).any(1))

    slots = {level: mask.flatten().nonzero().squeeze(1) for level, mask in masks.items()}
    fields: dict[Key, Column] = {}
    for key, value in _padded_leaves(padded).items():
        if key[0] not in masks:
            if len(key) > 1 and key[0] in (*STANDARD_LEVELS, *meta.levels):
                raise MolbatchError(
                    f"The level {key[0]!r} has no mask, so its padding cannot be told from its "
                    f"rows. Keep {(key[0], 'mask')} with it."
                )
            # It is copied, since `padded` may be refilled as `out=`.
            column = entry_as_column(value, dims, size)
            fields[key] = column.clone() if isinstance(column, Tensor) else column
        elif not is_reserved_in_level(key):
            cells = entry_as_column(value, dims + masks[key[0]].ndim - 1, masks[key[0]].numel())
            fields[key] = take_rows(cells, slots[key[0]])
    offsets = {level: _offsets_of_mask(mask) for level, mask in masks.items()}
    local = Batch(size, fields, offsets, meta=meta)
    batch = restore_presence(local, read_extras(reserved, "present"))
    return select_rows(batch, kept) if kept else batch


def _padded_leaves(padded: TensorDictBase) -> dict[Key, Any]:
    """Return the entries by key path, without the copy of a mask that `mask_key=` asked for."""
    copies = read_extras(padded.get(RESERVED_KEY, None), "mask_key")
    return {key: value for key, value in leaves_of(padded).items() if key not in copies}


def _has_holes(mask: Tensor) -> bool:
    return bool((mask[:, 1:] & ~mask[:, :-1]).any())


def refill(out: TensorDictBase, batch: Batch, value: PadValue) -> None:
    """Write a batch into `out`, at its widths. On an error, nothing is written."""
    widths, buffers = widths_of(out), _padded_leaves(out)
    masks = {level: buffers[level, "mask"] for level in widths}
    for level in widths:
        for name in RESERVED_IN_LEVELS:
            buffers.pop((level, name), None)
    local = _add_absent_fields(batch, buffers, widths, meta_of(out)).with_local_indices()
    _check_buffers(buffers, local, choose_widths(local, widths, 1))
    fills = _fill_values(local, value)
    slots = {level: _slots_of(local, level, width) for level, width in widths.items()}
    for key, column in local.fields.items():
        level = key[0]
        if not isinstance(column, Tensor) and level in widths:
            put_entry(out, key, _pad_text(column, slots[level], local.size, widths[level]))
        elif not isinstance(column, Tensor):
            put_entry(out, key, text_stack(column))
        elif level in widths:
            # Without detaching, each refill would keep the autograd graph of the last.
            grid = buffers[key].detach_().fill_(fills.get(key, 0))
            _write_rows(grid, slots[level], column)
        else:
            buffers[key].detach_().copy_(column)
    for level, width in widths.items():
        masks[level].copy_(level_mask(local, level, width))
    copies = read_extras(out.get(RESERVED_KEY, None), "mask_key")
    put_entry(out, (RESERVED_KEY,), reserved_entry(local, mask_key=copies))


def _add_absent_fields(
    batch: Batch, buffers: dict[Key, Any], widths: dict[str, int], meta: Meta
) -> Batch:
    """Return the batch with the fields and levels that only the buffers have, as absent."""
    no_rows = torch.zeros(batch.size + 1, dtype=torch.long, device=batch.device)
    offsets = {level: no_rows for level in widths if level not in batch.offsets}
    declared = batch.meta.declare_square() if meta.square and MATRICES in offsets else None
    batch, fields = batch.with_fields({}, offsets=offsets, meta=declared), {}
    for key, buffer in buffers.items():
        if key not in batch.fields:
            in_level = key[0] in widths
            axes = in_level + (in_level and meta.is_square(key[0]))
            like = buffer.flatten(0, axes) if isinstance(buffer, Tensor) else None
            fields[key] = blank_field(batch, key, like, in_level)
    nobody = no_rows[1:].bool()
    absent = dict.fromkeys([*fields, *((level,) for level in offsets)], nobody)
    return batch.with_fields(fields, presence=absent)


def _check_buffers(buffers: dict[Key, Any], batch: Batch, widths: dict[str, int]) -> None:
    for key, column in batch.fields.items():
        grid = _grid_shape(batch, key[0], widths[key[0]]) if key[0] in widths else [batch.size]
        shape = [*grid, *column.shape[1:]]
        needed = _describe(column, shape)
        found = _describe(buffers[key], buffers[key].shape) if key in buffers else "nothing"
        if found != needed:
            raise MolbatchError(
                f"The field {show_key(key)} needs {needed}, but `out` has {found}. Make `out` with "
                "mb.pad from a batch with all the fields and as many molecules."
            )


def _describe(values: object, shape: Sequence[int]) -> str:
    kind = f"{values.dtype} on {values.device}" if isinstance(values, Tensor) else "text"
    return f"{list(shape)} of {kind}"
