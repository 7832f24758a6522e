"""A batch's positions and cells, checked so that a search neither hangs nor misleads."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.geometry.cells import THINNEST_CELL, Lattices, lattices_of
from molbatch.geometry.structures import structure_error
from molbatch.keys import POSITIONS
from molbatch.ragged import Batch

# A cell that puts more atoms than this within an atom's reach is a mistake of units.
MOST_NEIGHBORS = 5e6


def checked_positions(batch: Batch) -> Tensor:
    """[n, 3] finite positions, detached, in float64 on the device that will search them."""
    positions = batch.column(POSITIONS).detach()
    if positions.shape[1:] != (3,) or not positions.is_floating_point():
        raise MolbatchError(
            f"{POSITIONS} must hold three floats an atom, not {positions.dtype} rows of shape "
            f"{list(positions.shape[1:])}."
        )
    if positions.device.type == "mps":  # It has no float64.
        positions = positions.cpu()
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


def checked_lattices(batch: Batch, positions: Tensor, cutoff: float) -> Lattices | None:
    """The lattices, or None if no structure is periodic."""
    cell = None
    if ("cell",) in batch.fields:
        cell = np.ascontiguousarray(batch.column("cell").detach().cpu().double().numpy())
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
    if ("pbc",) not in batch.fields:
        return None
    pbc = batch.column("pbc").cpu().numpy()
    if pbc.shape[1:] not in ((), (3,)) or pbc.dtype.kind == "f":
        raise MolbatchError(
            f"'pbc' must be three booleans, not {pbc.dtype} of shape {list(pbc.shape[1:])}."
        )
    if not pbc.any():
        return None
    pbc = pbc.reshape(batch.size, -1) != np.zeros(3)
    lattices = lattices_of(np.zeros((batch.size, 3, 3)) if cell is None else cell, pbc)
    _check_spacing(batch, lattices, pbc, cutoff)
    _check_shifts_fit(batch, lattices, positions, cutoff)
    return lattices


def _check_spacing(batch: Batch, lattices: Lattices, pbc: np.ndarray, cutoff: float) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        planes_per_length = np.sqrt(np.square(lattices.dual).sum(2))
        images = np.maximum(2 * cutoff * planes_per_length, 1).prod(1)
        crowded = (images > 1000) & (images * batch.counts().cpu().numpy() > MOST_NEIGHBORS)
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


def largest_shifts(lattices: Lattices, span: float | np.ndarray) -> np.ndarray:
    """[B, 3] bound on the shifts that a vector no longer than `span` (one, or [B]) amounts to."""
    dual_of_cell = lattices.steps.transpose(0, 2, 1) @ lattices.dual
    return np.sqrt(np.square(dual_of_cell).sum(2)) * np.reshape(span, (-1, 1))


def extents(batch: Batch, positions: Tensor) -> np.ndarray:
    """[B] distance from the origin to each structure's furthest atom."""
    ids = batch.batch_ids().to(positions.device)
    furthest = positions.new_zeros(batch.size).scatter_reduce(0, ids, positions.norm(dim=1), "amax")
    return furthest.cpu().numpy()


def _check_shifts_fit(batch: Batch, lattices: Lattices, positions: Tensor, cutoff: float) -> None:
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
