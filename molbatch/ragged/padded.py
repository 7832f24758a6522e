"""The padded layout: every level as [B, N, ...], with a mask and batch ids."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict, TensorDictBase
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged.batch import Batch
from molbatch.ragged.columns import Column, along_rows, as_signed, offsets_of, take_rows
from molbatch.ragged.dense import finish_packing, molecule_column, naming_levels
from molbatch.ragged.meta import (
    RESERVED_IN_LEVELS,
    RESERVED_KEY,
    STANDARD_LEVELS,
    as_key,
    missing_field,
    show_key,
)
from molbatch.ragged.rows import select_rows
from molbatch.ragged.trees import (
    build_tree,
    is_group,
    leaves_of,
    read_meta,
    reserved_entry,
    text_entry,
    text_stack,
)
from molbatch.ragged.validation import require_mask

PadValue = float | Mapping[Any, float]


def masks_of(tree: TensorDictBase) -> dict[str, Tensor]:
    """The mask of each level. A tensordict that has any is padded."""
    levels = (*STANDARD_LEVELS, *read_meta(tree.get(RESERVED_KEY, None)).levels)
    masks = {}
    for name, group in tree.items():
        if is_group(group) and (name in levels or group.batch_dims > tree.batch_dims):
            mask = group.get("mask", None)
            if isinstance(mask, Tensor) and not mask.is_nested:
                masks[name] = mask
    return masks


def widths_of(padded: TensorDictBase) -> dict[str, int]:
    return {level: mask.shape[-1] for level, mask in masks_of(padded).items()}


def choose_widths(
    batch: Batch, to: int | Mapping[str, int], multiple_of: int | Mapping[str, int]
) -> dict[str, int]:
    """Each level's width: the one asked for, or its largest count rounded up."""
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
        step = steps.get(level, 1)
        if not isinstance(step, int | np.integer) or step < 1:
            raise MolbatchError(f"multiple_of must be a whole number from 1 up, not {step!r}.")
        counts = batch.counts(level)
        most = int(counts.max()) if batch.size else 0
        widths[level] = width = exact.get(level, -(-most // step) * step)
        if not isinstance(width, int | np.integer) or width < 0:
            raise MolbatchError(f"The width of {level!r} must be a whole number, not {width!r}.")
        if width < most:
            raise MolbatchError(
                f"Molecule {int(counts.argmax())} has {most} rows in {level!r}, which do not fit "
                f"a width of {width}. Pad to at least {most}."
            )
    return widths


def level_mask(batch: Batch, level: str, width: int) -> Tensor:
    """[B, width] true for the real rows."""
    return torch.arange(width, device=batch.device) < batch.counts(level).unsqueeze(1)


def slots_of(batch: Batch, level: str, width: int) -> Tensor:
    """[sum n] place of each row in the flattened [B, width] grid."""
    device = batch.device
    gaps = torch.arange(batch.size, device=device) * width - batch.level_offsets(level)[:-1]
    ids = batch.batch_ids(level)
    return torch.arange(ids.shape[0], device=device) + gaps.index_select(0, ids)


def pad_rows(rows: Tensor, slots: Tensor, size: int, width: int, fill: float = 0) -> Tensor:
    """[sum n, ...] rows scattered into a new [size, width, ...] tensor."""
    return write_rows(rows.new_full((size, width, *rows.shape[1:]), fill), slots, rows)


def write_rows(grid: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
    """Write [sum n, ...] rows into a [B, N, ...] grid, in place."""
    cells = as_signed(grid).view(grid.shape[0] * grid.shape[1], *rows.shape[1:])
    # Of the ways to place rows, this is the quickest on a CPU.
    targets = slots if rows.ndim == 1 else along_rows(slots, rows).expand_as(rows)
    cells.scatter_(0, targets, as_signed(rows))
    return grid


def to_padded(batch: Batch, widths: Mapping[str, int], value: PadValue = 0) -> TensorDict:
    size = batch.size
    fills = fill_values(batch, value)
    slots = {level: slots_of(batch, level, width) for level, width in widths.items()}
    top: dict[Key, Any] = {}
    levels: dict[str, dict[Key, Any]] = {level: {} for level in widths}
    for key, column in batch.with_local_indices().fields.items():
        level = key[0]
        if level not in levels:
            # A copy, since the result may be refilled as `out=`.
            top[key] = column.clone() if isinstance(column, Tensor) else text_stack(column)
        elif isinstance(column, Tensor):
            fill = fills.get(key, 0)
            levels[level][key[1:]] = pad_rows(column, slots[level], size, widths[level], fill)
        else:
            levels[level][key[1:]] = pad_text(column, slots[level], size, widths[level])
    for level, fields in levels.items():
        top[level,] = _level_tree(batch, level, widths[level], fields)
    top[RESERVED_KEY,] = reserved_entry(naming_levels(batch), {"present": batch.presence}, size)
    return build_tree(top, [size])


def _level_tree(batch: Batch, level: str, width: int, fields: dict[Key, Any]) -> TensorDict:
    ids = torch.arange(batch.size, device=batch.device).unsqueeze(1).expand(-1, width)
    extras: dict[Key, Any] = {
        ("mask",): level_mask(batch, level, width),
        ("batch",): ids.contiguous(),
    }
    return build_tree({**fields, **extras}, [batch.size, width])


def pad_text(column: np.ndarray, slots: Tensor, size: int, width: int) -> Any:
    if size * width == 0:
        return text_entry(None, [size, width])
    grid = np.full(size * width, None, dtype=object)
    grid[slots.cpu().numpy()] = column
    return NonTensorStack(*(text_stack(row) for row in grid.reshape(size, width)))


def fill_values(batch: Batch, value: PadValue) -> dict[Key, float]:
    in_levels = {key: column for key, column in batch.fields.items() if key[0] in batch.offsets}
    for fill in value.values() if isinstance(value, Mapping) else [value]:
        if not isinstance(fill, Number | np.bool_ | Tensor):
            raise MolbatchError(f"Cannot pad with {fill!r}. Give a number, or one for each key.")
    if not isinstance(value, Mapping):
        return {
            key: value
            for key, column in in_levels.items()
            if isinstance(column, Tensor) and (column.is_floating_point() or column.is_complex())
        }
    fills = {as_key(key): fill for key, fill in value.items()}
    for key, fill in fills.items():
        if key not in in_levels:
            raise missing_field(key, in_levels)
        column = batch.column(key)
        if batch.meta.is_index(key) and fill != 0:
            raise MolbatchError(
                f"{show_key(key)} holds atom indices, which pad with 0 so that gathering with "
                "them stays valid. Leave it out of value=, and use the level's mask."
            )
        if not (column.is_floating_point() or column.is_complex() or _holds(column.dtype, fill)):
            raise MolbatchError(
                f"{show_key(key)} is {column.dtype}, which cannot hold the padding value {fill}. "
                "Choose one that it can."
            )
    return fills


def _holds(dtype: torch.dtype, fill: float) -> bool:
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low <= fill <= high and fill == int(fill)


def from_padded(padded: TensorDictBase) -> Batch:
    reserved = padded.get(RESERVED_KEY, None)
    meta = read_meta(reserved)
    dims, size = padded.batch_dims, padded.batch_size.numel()
    masks = {}
    for level, mask in masks_of(padded).items():
        require_mask((level, "mask"), mask)
        masks[level] = mask.reshape(size, mask.shape[-1])
    # Atoms that a user has masked out keep their numbers until the indices are renumbered.
    kept_atoms = None
    if "atoms" in masks and _has_holes(masks["atoms"]):
        reach = masks["atoms"].flip(1).cumsum(1).flip(1) > 0
        kept_atoms, masks["atoms"] = masks["atoms"][reach], reach
    if "pairs" in masks and meta.cutoff is not None and _has_holes(masks["pairs"]):
        meta = dataclasses.replace(meta, cutoff=None)
    slots = {level: mask.flatten().nonzero().squeeze(1) for level, mask in masks.items()}
    fields: dict[Key, Column] = {}
    for key, value in leaves_of(padded).items():
        if key[0] not in masks:
            if len(key) > 1 and key[0] in (*STANDARD_LEVELS, *meta.levels):
                raise MolbatchError(
                    f"The level {key[0]!r} has no mask, so its padding cannot be told from its "
                    f"rows. Keep {(key[0], 'mask')} with it."
                )
            # A copy, since `padded` may be refilled as `out=`.
            column = molecule_column(value, dims, size)
            fields[key] = column.clone() if isinstance(column, Tensor) else column
        elif len(key) > 2 or key[1] not in RESERVED_IN_LEVELS:
            cells = molecule_column(value, dims + 1, masks[key[0]].numel())
            fields[key] = take_rows(cells, slots[key[0]])
    offsets = {level: offsets_of(mask.sum(1)) for level, mask in masks.items()}
    batch = finish_packing(Batch(size, fields, offsets, meta=meta), reserved)
    return batch if kept_atoms is None else select_rows(batch, "atoms", kept_atoms)


def _has_holes(mask: Tensor) -> bool:
    return bool((mask[:, 1:] & ~mask[:, :-1]).any())
