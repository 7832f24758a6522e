"""Cells are checked and reduced here for the neighbour searches. Cell vectors are rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.geometry.structures import structure_error
from molbatch.jit import kernel, subroutine
from molbatch.keys import CELL, PBC, POSITIONS
from molbatch.ragged import Batch

# No material's lattice planes are closer than this, in Å.
THINNEST_CELL = 0.01
# A cell that puts more atoms than this within an atom's reach is a mistake of units.
MOST_NEIGHBORS = 5e6
# Wrapping rounds the positions. Pairs this near the cutoff, relative to the size of the
# coordinates, are decided from the positions as given.
ROUNDING = 1e-12


class Lattices(NamedTuple):
    """These are the lattices in short, nearly orthogonal bases, which need the fewest images.

    All are [B, 3, 3] float64. The rows of `steps` and `dual` for open axes are zero.

    Attributes:
        cell: The cell as given.
        steps: Whole numbers such that the short basis is `steps @ cell`.
        dual: `dual @ position` is in fractions of the short basis. A row's length is one over
            the spacing of that axis's lattice planes, and is not finite for a collapsed cell.
    """

    cell: np.ndarray
    steps: np.ndarray
    dual: np.ndarray


def read_lattices(batch: Batch, positions: Tensor, cutoff: float) -> Lattices | None:
    """Return a batch's lattices, or None if no structure is periodic.

    Cells on which a search would hang or mislead are refused. `positions` is [n, 3] float64.
    """
    cell = None
    if CELL in batch.fields:
        cell = np.ascontiguousarray(batch.column(CELL).detach().cpu().double().numpy())
        if cell.shape[1:] != (3, 3):
            raise MolbatchError(
                f"'cell' must be 3×3 with the cell vectors in rows, not {list(cell.shape[1:])}."
            )
        if not np.isfinite(cell).all():
            structure = int(np.isfinite(cell).all((1, 2)).argmin())
            advice = "It must be finite; a structure without a cell has zeros."
            raise structure_error(
                batch, structure, f"has the cell {cell[structure].tolist()}. {advice}"
            )
    if PBC not in batch.fields:
        return None
    pbc = batch.column(PBC).cpu().numpy()
    if pbc.shape[1:] not in ((), (3,)) or pbc.dtype.kind == "f":
        raise MolbatchError(
            f"'pbc' must be three booleans, not {pbc.dtype} of shape {list(pbc.shape[1:])}."
        )
    if not pbc.any():
        return None
    pbc = pbc.reshape(batch.size, -1) != np.zeros(3)
    cell = np.zeros((batch.size, 3, 3)) if cell is None else cell
    lattices = Lattices(cell, np.zeros_like(cell), np.zeros_like(cell))
    _fill_lattices(cell, pbc, lattices.steps, lattices.dual)
    _check_spacing(batch, lattices, pbc, cutoff)
    _check_shifts_fit(batch, lattices, positions, cutoff)
    return lattices


def largest_shifts(lattices: Lattices, span: float | np.ndarray) -> np.ndarray:
    """Return a [B, 3] bound on the shifts of a vector up to `span` Å long (one length, or [B])."""
    dual_of_cell = lattices.steps.transpose(0, 2, 1) @ lattices.dual
    return np.sqrt(np.square(dual_of_cell).sum(2)) * np.reshape(span, (-1, 1))


def extents(batch: Batch, positions: Tensor) -> np.ndarray:
    """Return the [B] distance in Å from the origin to each structure's furthest atom."""
    ids = batch.batch_ids().to(positions.device)
    furthest = positions.new_zeros(batch.size).scatter_reduce(0, ids, positions.norm(dim=1), "amax")
    return furthest.cpu().numpy()


def _check_spacing(batch: Batch, lattices: Lattices, pbc: np.ndarray, cutoff: float) -> None:
    """Refuse cells whose lattice planes are so close that the images would fill the memory."""
    with np.errstate(over="ignore", invalid="ignore"):
        planes_per_length = np.sqrt(np.square(lattices.dual).sum(2))
        images = np.maximum(2 * cutoff * planes_per_length, 1).prod(1)
        if (crowded := images > 1000).any():
            crowded &= images * batch.counts().cpu().numpy() > MOST_NEIGHBORS
    collapsed = ~(planes_per_length <= 1 / THINNEST_CELL).all(1)
    for structure in np.flatnonzero(collapsed | crowded)[:1].tolist():
        cell = f"{lattices.cell[structure].tolist()} with pbc {pbc[structure].tolist()}"
        if collapsed[structure]:
            fault = (
                f"has a collapsed cell: {cell}. Give each periodic axis a vector independent of "
                "the others, in Å, or set pbc false for that axis."
            )
        else:
            fault = (
                f"has a collapsed cell for a cutoff of {cutoff} Å: {cell} gives each atom "
                "millions of neighbours. Check that both are in Å."
            )
        raise structure_error(batch, structure, fault)


def _check_shifts_fit(batch: Batch, lattices: Lattices, positions: Tensor, cutoff: float) -> None:
    """Refuse atoms so many cells away that the positions' dtype cannot count them exactly."""
    dtype = batch.column(POSITIONS).dtype
    limit = min(2 / torch.finfo(dtype).eps, 2.0**36)
    overall = 3.5 * float(positions.abs().max()) if len(positions) else 0.0
    if largest_shifts(lattices, overall + cutoff).max() < limit:
        return
    too_far = largest_shifts(lattices, 2 * extents(batch, positions) + cutoff).max(1) >= limit
    if too_far.any():
        raise structure_error(
            batch,
            int(too_far.argmax()),
            f"has atoms too many cells from the origin to count in {dtype}. Wrap them into the "
            "cell, or use a wider dtype.",
        )


@subroutine
def _dot(rows: np.ndarray, a: int, b: int) -> float:
    return rows[a, 0] * rows[b, 0] + rows[a, 1] * rows[b, 1] + rows[a, 2] * rows[b, 2]


@subroutine
def _subtract(rows: np.ndarray, a: int, b: int, times: float) -> None:
    for x in range(3):
        rows[a, x] -= times * rows[b, x]


@kernel
def _fill_lattices(cell: np.ndarray, pbc: np.ndarray, steps: np.ndarray, dual: np.ndarray) -> None:
    """Fill the zeroed `steps` and `dual` of `Lattices` from finite cells and [B, 3] `pbc`."""
    basis, normal = np.empty((3, 3)), np.empty((3, 3))
    for s in range(len(cell)):
        for a in range(3):
            steps[s, a, a] = 1.0 if pbc[s, a] else 0.0
            for x in range(3):
                basis[a, x] = cell[s, a, x] if pbc[s, a] else 0.0
        # Gauss's reduction, a pair of vectors at a time. Stopping early only costs images.
        for _ in range(64):
            shortened = False
            for a in range(3):
                for b in range(3):
                    if a != b and _dot(basis, b, b) >= THINNEST_CELL**2:
                        overlap = _dot(basis, a, b) / _dot(basis, b, b)
                        if abs(overlap) > 0.501:
                            _subtract(basis, a, b, np.rint(overlap))
                            _subtract(steps[s], a, b, np.rint(overlap))
                            shortened = True
            if not shortened:
                break
        # A dual vector is the part of its basis vector normal to the others, over its square.
        for a in range(3):
            if pbc[s, a]:
                b, c = (a + 1) % 3, (a + 2) % 3
                for row in range(3):
                    for x in range(3):
                        normal[row, x] = basis[row, x]
                for row, other in ((c, b), (a, b), (a, c)):
                    if _dot(normal, other, other) > 0:
                        times = _dot(normal, row, other) / _dot(normal, other, other)
                        _subtract(normal, row, other, times)
                for x in range(3):
                    dual[s, a, x] = normal[a, x] / _dot(normal, a, a)
