"""Filler molecules bring every batch to the same shapes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import (
    DATASET_INDEX,
    FILLER,
    GEOMETRY_KEYS,
    NUMBERS,
    PAIR_J,
    PAIR_SHIFT,
    POSITIONS,
    Key,
)
from molbatch.ragged import Batch, Column, Meta, blank_rows, offsets_of
from molbatch.ragged.columns import along_rows
from molbatch.ragged.meta import MATRICES
from molbatch.ragged.padded import to_padded

# Filler atoms are at least this far apart, in Å, in case a model builds pairs of its own.
SPACING = 20.0
_HELD_BY_FILLER = (NUMBERS, *GEOMETRY_KEYS, PAIR_SHIFT, DATASET_INDEX)


class Capacity(NamedTuple):
    """The fixed shapes. A level's `rows` are a molecule's if padded, and else the batch's."""

    molecules: int
    rows: dict[str, int]
    padded: bool


def capacity_of(
    counts: Mapping[str, np.ndarray],
    molecules: int,
    limits: Mapping[str, int],
    padded: bool,
    meta: Meta,
) -> Capacity:
    """Return shapes that hold any batch within the budgets, whatever the shuffle.

    Args:
        counts: The [N] rows of each molecule, by level.
        molecules: The most real molecules in a batch.
        limits: The most real rows in a batch, for the levels that have a budget.
        padded: Whether the shapes are for the padded layout.
        meta: The declarations of the levels.
    """
    molecules = min(molecules, len(counts["atoms"]))
    for level, limit in limits.items():
        molecules = min(molecules, int((np.sort(counts[level]).cumsum() <= limit).sum()))
    if padded:
        widths = {level: int(rows.max(initial=0)) for level, rows in counts.items()}
        as_atoms = {
            level: padded_width(counts)
            for level in counts
            if level == "atoms" or meta.is_square(level)
        }
        return Capacity(molecules, widths | as_atoms, True)
    totals = {}
    for level, rows in counts.items():
        totals[level] = int(np.sort(rows)[len(rows) - molecules :].sum())
        for other, limit in limits.items():
            if not rows[counts[other] == 0].any():
                densest = (rows / np.maximum(counts[other], 1)).max(initial=0)
                totals[level] = min(totals[level], math.ceil(limit * densest))
    totals = {level: total + _least_filler(meta, level) for level, total in totals.items()}
    return Capacity(molecules + 1, totals, False)


def _least_filler(meta: Meta, level: str) -> int:
    """Return the rows that packed filler always has in a level, for its indices to point at."""
    return 2 if level == "atoms" else int(level in dict(meta.row_indices).values())


def refuse_matrices(batch: Batch) -> None:
    """Refuse matrices in packed batches of fixed shapes, where filler would need n² spare rows."""
    if batch.meta.square and MATRICES in batch.offsets:
        raise MolbatchError(
            f"Packed batches of fixed shapes cannot hold the level {MATRICES!r}, which has n² rows "
            'for n atoms. Use layout="padded", or leave it out with fields=.'
        )


def padded_width(counts: Mapping[str, np.ndarray]) -> int:
    """Return the fixed width of "atoms", with a spare slot for padded pairs to point at."""
    return int(counts["atoms"].max(initial=1)) + ("pairs" in counts)


def add_filler(batch: Batch, capacity: Capacity, element: int) -> Batch:
    """Return the batch followed by filler molecules, which hold geometry and nothing else.

    Packed, the first filler molecule takes all spare rows. Padded, each has one atom.
    `element` is for the filler of a batch that has no atoms of its own.
    """
    _require_room(batch, capacity)
    spare = capacity.molecules - batch.size
    offsets, extra = {}, {}
    for level in batch.offsets:
        counts = torch.full((spare,), int(capacity.padded and level == "atoms"))
        if not capacity.padded:
            counts[0] = capacity.rows[level] - batch.rows(level)
        offsets[level] = offsets_of(torch.cat([batch.counts(level), counts]))
        extra[level] = int(counts.sum())
    fields: dict[Key, Column] = {}
    held = {*_HELD_BY_FILLER, *((level,) for level in offsets if not batch.meta.is_square(level))}
    for key, column in batch.fields.items():
        rows = _filler_rows(batch, key, extra.get(key[0], spare), element)
        if (
            isinstance(rows, Tensor)
            and key[0] in offsets
            and (target := batch.meta.index_level(key))
        ):
            # Indices point at their molecule's first row, but pairs go from that to the second.
            firsts = offsets[target][batch.size : -1].repeat_interleave(
                offsets[key[0]][batch.size :].diff()
            )
            second = target == "atoms" and key[-1] != "i" and not capacity.padded
            # The rows are new, so the dtype may need widening.
            rows = along_rows(firsts + second, rows).expand_as(rows)
            # The one atom of padded filler has no rows of another level to point at.
            if not (capacity.padded and key[0] == "atoms" != target):
                held.add(key)
        join = torch.cat if isinstance(column, Tensor) else np.concatenate
        fields[key] = join([column, rows])  # type: ignore[list-item]
    filler = torch.arange(capacity.molecules) >= batch.size
    presence = {
        key: torch.cat([batch.present(key), torch.full((spare,), key in held)])
        for key in (*batch.fields, *((level,) for level in offsets))
        if key not in held or key in batch.presence
    }
    return Batch(capacity.molecules, {**fields, FILLER: filler}, offsets, presence, batch.meta)


def pad_to_capacity(batch: Batch, capacity: Capacity) -> TensorDict:
    """Pad a batch that has its filler, so that even masked pairs are longer than the cutoff."""
    padded = to_padded(batch, {level: capacity.rows[level] for level in batch.offsets})
    if PAIR_J in batch.fields and POSITIONS in batch.fields:
        positions = padded[POSITIONS]
        positions[:, -1] = positions[:, 0] + _spacing(batch)
        padded[PAIR_J].masked_fill_(~padded["pairs", "mask"], positions.shape[1] - 1)
    return padded


def _spacing(batch: Batch) -> float:
    return max(SPACING, 2 * (batch.meta.cutoff or 0))


def _filler_rows(batch: Batch, key: Key, rows: int, element: int) -> Column:
    column = batch.fields[key]
    if not isinstance(column, Tensor):
        return blank_rows(key, column, rows)
    shape = (rows, *column.shape[1:])
    if key == POSITIONS:
        side, places = math.ceil(rows ** (1 / 3)) + 1, torch.arange(rows)
        grid = torch.stack([places % side, places // side % side, places // side**2], 1)
        return grid.to(column.dtype) * _spacing(batch)
    if key == NUMBERS:
        return column.new_full(shape, int(column[0]) if len(column) else element)
    if key in (DATASET_INDEX, PAIR_SHIFT):
        return column.new_full(shape, -1 if key == DATASET_INDEX else 0)
    return blank_rows(key, column, rows)


def _require_room(batch: Batch, capacity: Capacity) -> None:
    if FILLER in batch.fields:
        raise MolbatchError(
            "fixed_shapes adds the field 'filler', which the data already has. Leave it out "
            "with fields=."
        )
    outgrown = ["molecules"] if batch.size + (not capacity.padded) > capacity.molecules else []
    if not capacity.padded:
        refuse_matrices(batch)
    for level in batch.offsets:
        if capacity.padded:
            counts = batch.counts("atoms" if batch.meta.is_square(level) else level)
            needed = int(counts.max()) if batch.size else 0
            needed += level == "atoms" and "pairs" in batch.offsets
        else:
            needed = batch.rows(level) + _least_filler(batch.meta, level)
        if needed > capacity.rows.get(level, -1):
            outgrown.append(level)
    if outgrown:
        raise MolbatchError(
            f"A transform gave a batch more {outgrown[0]} than its fixed shapes hold. Apply that "
            "transform to the data beforehand, or turn fixed_shapes off."
        )
