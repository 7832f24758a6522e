"""What a relaxation varies: the positions, or those and a strain of the cell."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from molbatch.geometry.structures import structure_error
from molbatch.keys import CELL, PBC, POSITIONS
from molbatch.ragged import Batch, offsets_of
from molbatch.simulation.optimizers import ROWS, X
from molbatch.simulation.surface import Answer, longest

FREE = ("atoms", "free")
# In Å³ an atom; diamond has 5.7. A cell that shrinks below it would soon fill memory with pairs.
_LEAST_VOLUME = 1.0
# A slab's or a wire's volume is mostly vacuum, so it is measured against the first one instead.
_LEAST_FRACTION = 0.1


class Slope(NamedTuple):
    """[B] value to minimise, its [rows, 3] gradient, and the [B] force to compare with fmax."""

    value: Tensor
    gradient: Tensor
    max_force: Tensor


class Positions:
    """One row an atom."""

    def admit(self, batch: Batch) -> Batch:
        return batch.with_fields(
            {X: batch.column(POSITIONS)}, offsets={ROWS: batch.offsets["atoms"]}
        )

    def placed(self, batch: Batch) -> Batch:
        """The batch with the geometry that its rows stand for."""
        return batch.with_fields({POSITIONS: batch.column(X)})

    def usable(self, batch: Batch) -> Tensor | None:
        return None

    def slope(self, batch: Batch, answer: Answer) -> Slope:
        gradient = -answer.forces * batch.column(FREE).unsqueeze(1)
        return Slope(answer.energy, gradient, longest(batch, gradient))


class PositionsAndCell(Positions):
    """One row an atom for its position before straining, then three for a symmetric strain.

    Only the directions that the periodic axes span are strained, so a molecule has no strain.
    """

    def __init__(self, inputs: Batch, pressure: float) -> None:
        self.pressure = pressure
        flat = _periodic_axes(inputs).any(1) & (_volumes(inputs) < 1e-9)
        if flat.any():
            raise structure_error(
                inputs,
                int(flat.nonzero()[0]),
                "is periodic, but its cell has no volume and so no stress. Give it three "
                "independent cell vectors, or relax it with a fixed cell.",
            )

    def admit(self, batch: Batch) -> Batch:
        counts, ids = batch.counts(), batch.batch_ids()
        offsets = offsets_of(counts + 3)
        is_atom = ids.new_zeros(len(ids) + 3 * batch.size, dtype=torch.bool)
        is_atom[torch.arange(len(ids), device=ids.device) + 3 * ids] = True
        x = batch.column(POSITIONS).new_zeros(len(is_atom), 3)
        x[is_atom] = batch.column(POSITIONS)
        axes = (batch.column(CELL) * _periodic_axes(batch).unsqueeze(2)).nan_to_num(0, 0, 0)
        fields = {
            X: x,
            (ROWS, "is_atom"): is_atom,
            ("first_cell",): batch.column(CELL),
            ("span",): torch.linalg.pinv(axes) @ axes,
            # In Å. It makes a cell of any size about as stiff as one atom.
            ("length",): 2 * counts.clamp(min=1).double().sqrt().view(-1, 1, 1),
        }
        return batch.with_fields(fields, offsets={ROWS: offsets})

    def placed(self, batch: Batch) -> Batch:
        deformation = self._deformation(batch)
        unstrained = batch.column(X)[batch.column((ROWS, "is_atom"))]
        positions = (unstrained.unsqueeze(1) @ deformation[batch.batch_ids()]).squeeze(1)
        cell = batch.column("first_cell") @ deformation
        return batch.with_fields({POSITIONS: positions, CELL: cell})

    def usable(self, batch: Batch) -> Tensor:
        return torch.where(
            _periodic_axes(batch).all(1),
            _volumes(batch) > _LEAST_VOLUME * batch.counts(),
            torch.linalg.det(self._deformation(batch)) > _LEAST_FRACTION,
        )

    def slope(self, batch: Batch, answer: Answer) -> Slope:
        _, on_atoms, max_force = super().slope(batch, answer)
        deformation, span = self._deformation(batch), batch.column("span")
        periodic = _periodic_axes(batch).any(1)
        volume = torch.where(periodic, _volumes(batch), 0)
        stress = torch.where(periodic.view(-1, 1, 1), answer.stress, 0)
        virial = span @ (stress + self.pressure * span) @ span * volume.view(-1, 1, 1)
        on_strain = torch.linalg.solve_ex(deformation, virial).result
        is_atom = batch.column((ROWS, "is_atom"))
        gradient = torch.empty_like(batch.column(X))
        gradient[is_atom] = (deformation[batch.batch_ids()] @ on_atoms.unsqueeze(2)).squeeze(2)
        gradient[~is_atom] = ((on_strain + on_strain.mT) / (2 * batch.column("length"))).flatten(
            0, 1
        )
        on_cell = virial.norm(dim=2).amax(1) / batch.counts().clamp(min=1)
        return Slope(answer.energy + self.pressure * volume, gradient, max_force.maximum(on_cell))

    def _deformation(self, batch: Batch) -> Tensor:
        strain = batch.column(X)[~batch.column((ROWS, "is_atom"))].view(-1, 3, 3)
        return strain / batch.column("length") + torch.eye(3, device=strain.device)


def _periodic_axes(batch: Batch) -> Tensor:
    pbc = batch.column(PBC).bool()
    return (pbc.unsqueeze(1) if pbc.ndim == 1 else pbc).expand(-1, 3)


def _volumes(batch: Batch) -> Tensor:
    return torch.linalg.det(batch.column(CELL)).abs()
