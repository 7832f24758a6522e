"""What a simulation may move: the free atoms and, in a relaxation, the cell's strain."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.geometry.structures import cell_volumes, is_periodic, periodic_axes, structure_error
from molbatch.keys import CELL, FIXED, FIXED_AXES, HELD_LEVELS, POSITIONS, Key
from molbatch.ragged import Batch, offsets_of
from molbatch.simulation.optimizers import ROWS, X
from molbatch.simulation.surface import COLLAPSED_VOLUME, Prediction, max_norm

# A slab's or a wire's volume is mostly vacuum, so it is measured against the first one instead.
_LEAST_FRACTION = 0.1


def fixed_coordinates(batch: Batch) -> Tensor:
    """Return the [n, 3] mask of the coordinates that "fixed" or "fixed_axes" holds in place."""
    return _read_mask(batch, FIXED, ()).unsqueeze(1) | _read_mask(batch, FIXED_AXES, (3,))


def has_held_coordinates(batch: Batch) -> Tensor:
    """Return [B] whether each structure holds a distance, an angle or a dihedral."""
    holds = torch.zeros(batch.size, dtype=torch.bool, device=batch.device)
    for level in HELD_LEVELS.values():
        if level in batch.offsets:
            holds = holds | (batch.counts(level) > 0)
        elif level in batch:
            raise MolbatchError(
                f"{level!r} must be a level. Use mb.stack(..., levels=[{level!r}])."
            )
    return holds


def _read_mask(batch: Batch, key: Key, shape: tuple[int, ...]) -> Tensor:
    """Return an [n, *shape] field of truth values, which are false where it is absent."""
    false = torch.zeros(batch.rows(), *shape, dtype=torch.bool, device=batch.device)
    if key not in batch.fields:
        if key[1:] in batch.fields:
            raise MolbatchError(f"{key[1]!r} has one value a molecule. Set {key} instead.")
        return false
    mask = batch.column(key)
    if mask.shape != false.shape or mask.is_floating_point() or ((mask != 0) & (mask != 1)).any():
        raise MolbatchError(
            f"{key} must be true or false for each atom{' and axis' * len(shape)}, not "
            f"{mask.dtype} of shape {list(mask.shape)}."
        )
    return (mask != 0) & batch.present(key)[batch.batch_ids()].view(-1, *[1] * len(shape))


class Objective(NamedTuple):
    """The function that a relaxation minimises, at one point.

    Attributes:
        value: [B] energy or enthalpy, in eV.
        gradient: [rows, 3] with respect to the optimizer's variables, in eV/Å.
        max_force: [B] to compare with fmax, in eV/Å.
    """

    value: Tensor
    gradient: Tensor
    max_force: Tensor


class FixedCell:
    """The optimizer's variables are the positions, one row an atom."""

    def admit(self, batch: Batch) -> Batch:
        """Add the variables that stand for the batch's geometry."""
        return batch.with_fields(
            {X: batch.column(POSITIONS)}, offsets={ROWS: batch.offsets["atoms"]}
        )

    def update_geometry(self, batch: Batch) -> Batch:
        """Return the batch with the geometry that its variables stand for."""
        return batch.with_fields({POSITIONS: batch.column(X)})

    def atom_rows(self, batch: Batch) -> Tensor:
        """Return each atom's [n] row among the variables."""
        return torch.arange(batch.rows(), device=batch.device)

    def deformation(self, batch: Batch) -> Tensor:
        """Return the [B, 3, 3] matrices that take the first cell to the current one."""
        return torch.eye(3, dtype=torch.float64, device=batch.device).expand(batch.size, 3, 3)

    def is_usable(self, batch: Batch) -> Tensor | None:
        """Return [B] whether each structure is safe to give to a model, or None if all are."""
        return None

    def objective(self, batch: Batch, prediction: Prediction) -> Objective:
        gradient = -prediction.forces * ~batch.column(FIXED_AXES)
        return Objective(prediction.energy, gradient, max_norm(batch, gradient))


class FreeCell(FixedCell):
    """The variables are a row for each atom's unstrained position, then three for the strain.

    The strain is symmetric, and acts only on the directions that the periodic axes span. So a
    molecule has none. `pressure` is in eV/Å³.
    """

    def __init__(self, inputs: Batch, pressure: float) -> None:
        self.pressure = pressure
        flat = is_periodic(inputs) & (cell_volumes(inputs) < 1e-9)
        if flat.any():
            raise structure_error(
                inputs,
                int(flat.nonzero()[0]),
                "is periodic, but its cell has no volume and so no stress. Give it three "
                "independent cell vectors, or relax it with a fixed cell.",
            )

    def admit(self, batch: Batch) -> Batch:
        counts = batch.counts()
        x = batch.column(POSITIONS).new_zeros(batch.rows() + 3 * batch.size, 3)
        x[self.atom_rows(batch)] = batch.column(POSITIONS)
        axes = (batch.column(CELL) * periodic_axes(batch).unsqueeze(2)).nan_to_num(0, 0, 0)
        fields = {
            X: x,
            ("first_cell",): batch.column(CELL),
            ("span",): torch.linalg.pinv(axes) @ axes,
            # In Å. It makes a cell of any size about as stiff as one atom.
            ("length",): 2 * counts.clamp(min=1).double().sqrt().view(-1, 1, 1),
        }
        return batch.with_fields(fields, offsets={ROWS: offsets_of(counts + 3)})

    def update_geometry(self, batch: Batch) -> Batch:
        deformation = self.deformation(batch)
        unstrained = batch.column(X)[self.atom_rows(batch)]
        positions = (unstrained.unsqueeze(1) @ deformation[batch.batch_ids()]).squeeze(1)
        cell = batch.column("first_cell") @ deformation
        return batch.with_fields({POSITIONS: positions, CELL: cell})

    def is_usable(self, batch: Batch) -> Tensor:
        return torch.where(
            periodic_axes(batch).all(1),
            cell_volumes(batch) > COLLAPSED_VOLUME * batch.counts(),
            torch.linalg.det(self.deformation(batch)) > _LEAST_FRACTION,
        )

    def objective(self, batch: Batch, prediction: Prediction) -> Objective:
        deformation, span = self.deformation(batch), batch.column("span")
        periodic = is_periodic(batch)
        volume = torch.where(periodic, cell_volumes(batch), 0)
        stress = torch.where(periodic.view(-1, 1, 1), prediction.stress, 0)
        virial = span @ (stress + self.pressure * span) @ span * volume.view(-1, 1, 1)
        on_strain = torch.linalg.solve_ex(deformation, virial).result
        gradient = torch.empty_like(batch.column(X))
        # It is the unstrained coordinates that are fixed, so they follow the cell.
        fixed, stretch = batch.column(FIXED_AXES), deformation[batch.batch_ids()]
        unstrained = -(stretch @ prediction.forces.unsqueeze(2)).squeeze(2) * ~fixed
        on_atoms = torch.where(fixed.any(1, keepdim=True), unstrained, prediction.forces)
        max_force = max_norm(batch, on_atoms)
        gradient[self.atom_rows(batch)] = unstrained
        symmetric = (on_strain + on_strain.mT) / (2 * batch.column("length"))
        gradient[_strain_rows(batch)] = symmetric
        on_cell = virial.norm(dim=2).amax(1) / batch.counts().clamp(min=1)
        enthalpy = prediction.energy + self.pressure * volume
        return Objective(enthalpy, gradient, max_force.maximum(on_cell))

    def atom_rows(self, batch: Batch) -> Tensor:
        # A mask would make a GPU wait.
        return super().atom_rows(batch) + 3 * batch.batch_ids()

    def deformation(self, batch: Batch) -> Tensor:
        strain = batch.column(X)[_strain_rows(batch)]
        return strain / batch.column("length") + torch.eye(3, device=strain.device)


def _strain_rows(batch: Batch) -> Tensor:
    """Return the [B, 3] rows of each structure's strain, which are its last."""
    return batch.offsets[ROWS][1:, None] + torch.arange(-3, 0, device=batch.device)
