"""These functions find neighbour lists, and the vectors between neighbours."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Collection
from typing import Any, overload

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from molbatch.checks import check_positive
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.geometry import search_cpu, search_torch
from molbatch.geometry.cells import Lattices, extents, largest_shifts, read_lattices
from molbatch.geometry.structures import structure_error
from molbatch.keys import CELL, PAIR_I, PAIR_J, PAIR_KEYS, PAIR_SHIFT, POSITIONS, Key
from molbatch.ragged import (
    Batch,
    LazyStack,
    MoleculeList,
    Molecules,
    SameLayout,
    like,
    pack,
    show_key,
)
from molbatch.ragged.layouts import Gatherable

# The CPU search takes these when no structure is periodic.
_NO_LATTICES = Lattices(*np.zeros((3, 0, 3, 3)))


@overload
def neighbors(x: Gatherable, cutoff: float) -> Batch: ...
@overload
def neighbors(x: MoleculeList, cutoff: float) -> LazyStack: ...
@overload
def neighbors(x: dict[str, Any], cutoff: float) -> TensorDict: ...
@overload
def neighbors(x: SameLayout, cutoff: float) -> SameLayout: ...
def neighbors(x: Any, cutoff: float) -> Molecules:
    """Return `x` in its layout with the level "pairs": directed pairs closer than `cutoff` Å.

    Pairs hold "i" (sorted), "j" and "shift" [3], whole numbers in the dtype of the positions, with
    `vector = positions[j] - positions[i] + shift @ cell`. An atom pairs with its own periodic
    images and never with itself.

    Pairs that `x` already has are replaced. A warning names what goes with them: their further
    fields, and levels such as "triplets" that point into them. `x` is unchanged.
    """
    cutoff = check_cutoff(cutoff)
    batch = clear_level(pack(x), "pairs", PAIR_KEYS)
    if _has_no_atoms(batch):
        none = torch.zeros(batch.size + 1, dtype=torch.long, device=batch.device)
        i, j, shift, offsets = none[:0], none[:0], none.new_zeros(0, 3, dtype=torch.float64), none
        batch = batch.with_fields({}, offsets={"atoms": batch.offsets.get("atoms", none)})
    else:
        positions = _read_positions(batch)
        find = find_with_kernel if positions.is_cpu else find_with_torch
        i, j, shift, offsets = (part.to(batch.device) for part in find(batch, positions, cutoff))
    paired = batch.with_fields(
        {PAIR_I: i, PAIR_J: j, PAIR_SHIFT: shift},
        offsets={"pairs": offsets},
        meta=dataclasses.replace(batch.meta, cutoff=cutoff),
    )
    return like(paired, x)


def clear_level(batch: Batch, level: str, renewed: Collection[Key]) -> Batch:
    """Drop a level that is about to get new rows, and warn of all that will not be `renewed`."""
    if level not in batch.offsets and level not in batch:
        return batch
    if lost := ", ".join(map(show_key, find_attached(batch, level, renewed))):
        warnings.warn(
            f"The new {level} replace the old ones, so the result leaves out {lost}. Compute that "
            f"again for the new {level}. To avoid this warning, exclude it first.",
            MolbatchWarning,
            stacklevel=3,
        )
    return batch.without([level])


def find_attached(batch: Batch, level: str, standard: Collection[Key]) -> list[Key]:
    """Return a level's fields besides the `standard` ones, and all that points into the level."""
    further = [key for key in batch.fields if key[0] == level and key not in standard]
    pointing = [key for key in batch.meta.dependents([(level,)]) if key in batch]
    return further + [key for key in pointing if key[0] != level]


def pair_vectors(
    batch: Batch, positions: Tensor | None = None, cell: Tensor | None = None
) -> Tensor:
    """Return the differentiable [P, 3] vectors in Å from atom i to atom j of each pair.

    Args:
        batch: A packed batch with pairs.
        positions: [n, 3] to use in place of the batch's, such as ones that require a gradient.
        cell: [B, 3, 3] to use in place of the batch's.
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
    i, j = batch.column(PAIR_I).long(), batch.column(PAIR_J).long()
    vectors = positions.index_select(0, j) - positions.index_select(0, i)
    if cell is None and CELL in batch.fields:
        cell = batch.column(CELL)
    if cell is None or PAIR_SHIFT not in batch.fields:
        return vectors
    cells = cell.to(vectors.dtype).index_select(0, batch.batch_ids("pairs"))
    # This avoids a matrix product, which autocast and TF32 would round.
    shift = batch.column(PAIR_SHIFT).to(vectors.dtype)
    return vectors + (shift.unsqueeze(2) * cells).sum(1)


def count_pairs(batch: Batch, cutoff: float, rounding: float = 0.0) -> Tensor:
    """Return the [B] number of pairs that `neighbors` would find, without building them.

    With `rounding`, the counts are upper bounds that still hold after the structures are rotated
    or centred, and their coordinates are rounded with that relative error.
    """
    cutoff = check_cutoff(cutoff)
    if _has_no_atoms(batch):
        return torch.zeros(batch.size, dtype=torch.long)
    positions = _read_positions(batch).cpu()
    lattices = read_lattices(batch, positions, cutoff)
    cutoffs = np.full(batch.size, cutoff)
    if rounding:
        span = 2 * extents(batch, positions) + cutoff
        cutoffs += 2 * rounding * span
        if lattices is not None:
            steps = largest_shifts(lattices, span) * np.linalg.norm(lattices.cell, axis=2)
            cutoffs += rounding * steps.sum(1)
    offsets = _atom_offsets(batch)
    bounds = search_cpu.search(
        positions.numpy(), offsets, cutoffs, *(lattices or _NO_LATTICES), False
    )[0]
    return torch.from_numpy(np.diff(bounds[offsets]))


def check_cutoff(cutoff: object) -> float:
    """Return a cutoff in Å as a float, if it is positive and finite."""
    return check_positive("The cutoff in Å", cutoff)


def _read_positions(batch: Batch) -> Tensor:
    """Return finite [n, 3] positions, detached and in float64, on the device that searches."""
    positions = batch.column(POSITIONS).detach()
    if positions.shape[1:] != (3,) or not positions.is_floating_point():
        raise MolbatchError(
            f"{POSITIONS} must hold three floats an atom, not {positions.dtype} rows of shape "
            f"{list(positions.shape[1:])}."
        )
    positions = positions.double().contiguous()
    finite = np.isfinite(positions.numpy()) if positions.is_cpu else positions.isfinite()
    if not finite.all():
        atom = int(torch.as_tensor(~finite).any(1).nonzero()[0])
        structure = int(batch.batch_ids()[atom])
        if not batch.present(POSITIONS)[structure]:
            raise structure_error(
                batch, structure, "has no positions. Give it some, or leave it out."
            )
        raise structure_error(
            batch,
            structure,
            f"has its atom {atom - int(batch.offsets['atoms'][structure])} at "
            f"{positions[atom].tolist()}. Positions must be finite: mend it or leave it out.",
        )
    return positions


def find_with_kernel(batch: Batch, positions: Tensor, cutoff: float) -> tuple[Tensor, ...]:
    """Return [P] i, [P] j, [P, 3] shift and the [B + 1] offsets of the pairs, found on the CPU."""
    lattices = read_lattices(batch, positions, cutoff)
    dtype, offsets = batch.column(POSITIONS).dtype, _atom_offsets(batch)
    bounds, starts, hits, points = search_cpu.search(
        positions.numpy(), offsets, np.full(batch.size, cutoff), *(lattices or _NO_LATTICES), True
    )
    i, j = np.empty(bounds[-1], np.int64), np.empty(bounds[-1], np.int64)
    shift = np.zeros((len(i), 3), np.float64 if dtype == torch.float64 else np.float32)
    search_cpu.write_pairs(bounds, starts, hits, points, i, j, shift if lattices else shift[:0])
    found = [torch.from_numpy(part) for part in (i, j, shift, bounds[offsets])]
    return found[0], found[1], found[2].to(dtype), found[3]


def find_with_torch(batch: Batch, positions: Tensor, cutoff: float) -> tuple[Tensor, ...]:
    """Return the same as `find_with_kernel`, found on the device of the positions."""
    lattices = read_lattices(batch, positions, cutoff)
    offsets = batch.offsets["atoms"].contiguous()
    i, j, shift = search_torch.search(positions, offsets, cutoff, lattices)
    return i, j, shift.to(batch.column(POSITIONS).dtype), torch.searchsorted(i, offsets)


def _atom_offsets(batch: Batch) -> np.ndarray:
    return np.ascontiguousarray(batch.offsets["atoms"].cpu().numpy(), dtype=np.int64)


def _has_no_atoms(batch: Batch) -> bool:
    return POSITIONS not in batch.fields and (
        batch.size == 0 or ("atoms" in batch.offsets and batch.rows() == 0)
    )
