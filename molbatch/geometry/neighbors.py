"""Neighbour lists, and the vectors between neighbours."""

from __future__ import annotations

import dataclasses
import math
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.geometry import search_cpu, search_torch
from molbatch.geometry.cells import Lattices
from molbatch.geometry.search_inputs import (
    checked_lattices,
    checked_positions,
    extents,
    largest_shifts,
)
from molbatch.keys import POSITIONS
from molbatch.ragged import Batch, like, pack

_OPEN = Lattices(*np.zeros((3, 0, 3, 3)))


def neighbors(x: Any, cutoff: float) -> Any:
    """`x` in its own layout with the level "pairs": every directed pair closer than `cutoff` Å.

    Pairs hold "i" (sorted), "j" and "shift" [3], whole numbers in the dtype of the positions, with
    `vector = positions[j] - positions[i] + shift @ cell`. An atom pairs with its own periodic
    images and never with itself. Pairs that `x` already has are replaced; `x` is unchanged.
    """
    cutoff = checked_cutoff(cutoff)
    batch = pack(x)
    if "pairs" in batch.offsets or "pairs" in batch:
        batch = batch.without(["pairs"])
    if _has_no_atoms(batch):
        none = torch.zeros(batch.size + 1, dtype=torch.long, device=batch.device)
        i, j, shift, offsets = none[:0], none[:0], none.new_zeros(0, 3, dtype=torch.float64), none
        batch = batch.with_fields({}, offsets={"atoms": batch.offsets.get("atoms", none)})
    else:
        positions = checked_positions(batch)
        find = find_with_kernel if positions.is_cpu else find_with_torch
        i, j, shift, offsets = (part.to(batch.device) for part in find(batch, positions, cutoff))
    paired = batch.with_fields(
        {("pairs", "i"): i, ("pairs", "j"): j, ("pairs", "shift"): shift},
        offsets={"pairs": offsets},
        meta=dataclasses.replace(batch.meta, cutoff=cutoff),
    )
    return like(paired, x)


def pair_vectors(
    batch: Batch, positions: Tensor | None = None, cell: Tensor | None = None
) -> Tensor:
    """[P, 3] vectors from atom i to atom j of a packed batch's pairs, in Å. Differentiable.

    Args:
        batch: A packed batch with pairs.
        positions: [n, 3] to use in place of the batch's, such as ones that require a gradient.
        cell: [B, 3, 3] likewise.
    """
    batch = pack(batch)
    batch.level_offsets("pairs")
    shapes = {"positions": (positions, (batch.rows(), 3)), "cell": (cell, (batch.size, 3, 3))}
    for name, (given, shape) in shapes.items():
        if given is not None and given.shape != shape:
            raise MolbatchError(
                f"{name} must have the packed batch's shape {list(shape)}, not {list(given.shape)}."
            )
    positions = batch.column(POSITIONS) if positions is None else positions
    i, j = batch.column(("pairs", "i")).long(), batch.column(("pairs", "j")).long()
    vectors = positions.index_select(0, j) - positions.index_select(0, i)
    if cell is None and ("cell",) in batch.fields:
        cell = batch.column("cell")
    if cell is None or ("pairs", "shift") not in batch.fields:
        return vectors
    cells = cell.to(vectors.dtype).index_select(0, batch.batch_ids("pairs"))
    # Not a matrix product, which autocast and TF32 would round.
    shift = batch.column(("pairs", "shift")).to(vectors.dtype)
    return vectors + (shift.unsqueeze(2) * cells).sum(1)


def count_pairs(batch: Batch, cutoff: float, rounding: float = 0.0) -> Tensor:
    """[B] pairs that `neighbors` would give each structure, without building them.

    With `rounding`, the counts are upper bounds that still hold after the structures are rotated
    or centred, and their coordinates are rounded with that relative error.
    """
    cutoff = checked_cutoff(cutoff)
    if _has_no_atoms(batch):
        return torch.zeros(batch.size, dtype=torch.long)
    positions = checked_positions(batch).cpu()
    lattices = checked_lattices(batch, positions, cutoff)
    cutoffs = np.full(batch.size, cutoff)
    if rounding:
        span = 2 * extents(batch, positions) + cutoff
        cutoffs += 2 * rounding * span
        if lattices is not None:
            steps = largest_shifts(lattices, span) * np.linalg.norm(lattices.cell, axis=2)
            cutoffs += rounding * steps.sum(1)
    offsets = _atom_offsets(batch)
    bounds = search_cpu.search(positions.numpy(), offsets, cutoffs, *(lattices or _OPEN), False)[0]
    return torch.from_numpy(np.diff(bounds[offsets]))


def checked_cutoff(cutoff: Any) -> float:
    if isinstance(cutoff, Tensor) and cutoff.ndim == 0:
        cutoff = cutoff.item()
    if isinstance(cutoff, bool) or not isinstance(cutoff, Real) or not 0 < float(cutoff) < math.inf:
        raise MolbatchError(f"The cutoff must be a positive, finite length in Å, not {cutoff!r}.")
    return float(cutoff)


def find_with_kernel(batch: Batch, positions: Tensor, cutoff: float) -> tuple[Tensor, ...]:
    """i, j, shift and the pairs' offsets, from the result of `checked_positions`."""
    lattices = checked_lattices(batch, positions, cutoff)
    dtype, offsets = batch.column(POSITIONS).dtype, _atom_offsets(batch)
    bounds, starts, hits, points = search_cpu.search(
        positions.numpy(), offsets, np.full(batch.size, cutoff), *(lattices or _OPEN), True
    )
    i, j = np.empty(bounds[-1], np.int64), np.empty(bounds[-1], np.int64)
    shift = np.zeros((len(i), 3), np.float64 if dtype == torch.float64 else np.float32)
    search_cpu.write_pairs(bounds, starts, hits, points, i, j, shift if lattices else shift[:0])
    found = [torch.from_numpy(part) for part in (i, j, shift, bounds[offsets])]
    return found[0], found[1], found[2].to(dtype), found[3]


def find_with_torch(batch: Batch, positions: Tensor, cutoff: float) -> tuple[Tensor, ...]:
    """The same as `find_with_kernel`, on the device of the positions."""
    lattices = checked_lattices(batch, positions, cutoff)
    offsets = batch.offsets["atoms"].contiguous()
    i, j, shift = search_torch.search(positions, offsets, cutoff, lattices)
    return i, j, shift.to(batch.column(POSITIONS).dtype), torch.searchsorted(i, offsets)


def _atom_offsets(batch: Batch) -> np.ndarray:
    return np.ascontiguousarray(batch.offsets["atoms"].cpu().numpy(), dtype=np.int64)


def _has_no_atoms(batch: Batch) -> bool:
    return POSITIONS not in batch.fields and (
        batch.size == 0 or ("atoms" in batch.offsets and batch.rows() == 0)
    )
