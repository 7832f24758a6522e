"""Relaxing on the surface on which the held coordinates have their values."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from molbatch.geometry.structures import cell_volumes
from molbatch.keys import DATASET_INDEX, FIXED_AXES, POSITIONS
from molbatch.ragged import Batch
from molbatch.simulation.constraints import FixedCell, FreeCell, Objective
from molbatch.simulation.held import HELD, TARGET, Chains, as_array, check_reachable, on_atoms
from molbatch.simulation.optimizers import X
from molbatch.simulation.placing import place_fragments
from molbatch.simulation.surface import FAILED, Prediction, true_indices

_MET = ("met",)
# In Å or radians. A coordinate is driven this far before the other atoms are left to follow.
_STRIDE = 0.25


class Holding(FixedCell):
    """The variables are those of `free`, with each step taken back to the held values.

    The gradient is the Lagrangian's, so it has no part that would change a held coordinate.
    """

    def __init__(self, free: FixedCell) -> None:
        self.free = free

    def admit(self, batch: Batch) -> Batch:
        return self.update_geometry(self.free.admit(batch))

    def update_geometry(self, batch: Batch) -> Batch:
        batch = self.free.update_geometry(batch)
        chains = Chains.of(batch)
        step, unmet = chains.meet(as_array(batch.column(POSITIONS)), _freedom(self.free, batch))
        met = torch.from_numpy(~chains.any_in_structure(unmet, batch.size)).to(batch.device)
        rows = self.free.atom_rows(batch)
        x = batch.column(X).index_add(0, rows, torch.from_numpy(step).to(batch.device))
        return self.free.update_geometry(batch.with_fields({X: x, _MET: met}))

    def is_usable(self, batch: Batch) -> Tensor:
        usable = self.free.is_usable(batch)
        return batch.column(_MET) if usable is None else usable & batch.column(_MET)

    def objective(self, batch: Batch, prediction: Prediction) -> Objective:
        chains, positions = Chains.of(batch), as_array(batch.column(POSITIONS))
        gradients, freedom = chains.errors(positions)[1], _freedom(self.free, batch)
        forces, at = as_array(prediction.forces).copy(), freedom[chains.atoms]
        moves = at.mT @ (at @ forces[chains.atoms, :, None])
        changes = np.nan_to_num((on_atoms(gradients) * moves[..., 0]).sum((1, 2)), False, 0, 0, 0)
        pulls = chains.solve(gradients, freedom, changes)[0][:, None, None] * gradients
        np.subtract.at(forces, chains.atoms, on_atoms(pulls))
        prediction = prediction._replace(forces=torch.from_numpy(forces).to(batch.device))
        if isinstance(self.free, FreeCell):
            virials = torch.from_numpy(chains.links(positions).mT @ pulls).to(batch.device)
            volumes = cell_volumes(batch).view(-1, 1, 1)
            ids = batch.batch_ids(HELD)
            stress = prediction.stress.index_add(0, ids, virials / volumes[ids])
            prediction = prediction._replace(stress=stress)
        return self.free.objective(batch, prediction)


def approach_targets(batch: Batch, source: Batch, settle: Callable[[Batch], Batch]) -> Batch:
    """Return a batch whose held coordinates are all near their targets.

    Those that no rigid move can meet are driven there in strides, so that bonds are not torn.

    Args:
        source: As for `place_fragments`.
        settle: Relaxes a batch roughly, and returns it in the same order.
    """
    batch = place_fragments(batch, source)
    check_reachable(batch, _freedom(FixedCell(), batch))
    chains = Chains.of(batch)
    errors = np.nan_to_num(chains.errors(as_array(batch.column(POSITIONS)))[0])
    strides = np.ones(batch.size)
    np.maximum.at(strides, chains.structures, np.ceil(abs(errors) / _STRIDE))
    for stride in range(1, int(strides.max())):
        targets = chains.targets + errors * (1 - stride / strides[chains.structures])
        on_the_way = batch.with_fields({TARGET: torch.from_numpy(targets).to(batch.device)})
        driven = torch.from_numpy(np.flatnonzero(strides > stride)).to(batch.device)
        places = torch.arange(len(driven), device=batch.device)
        ends = settle(on_the_way.take(driven).with_fields({DATASET_INDEX: places}))
        sound = true_indices(~ends.column(FAILED))
        moved = torch.zeros(batch.size, dtype=torch.bool, device=batch.device)
        rows = true_indices(moved.index_fill(0, driven[sound], True)[batch.batch_ids()])
        positions = batch.column(POSITIONS).index_copy(0, rows, ends.take(sound).column(POSITIONS))
        batch = batch.with_fields({POSITIONS: positions})
    return batch


def _freedom(variables: FixedCell, batch: Batch) -> np.ndarray:
    """Return the [n, 3, 3] matrices that `Chains.solve` takes."""
    stretch = variables.deformation(batch)[batch.batch_ids()]
    return as_array(stretch * ~batch.column(FIXED_AXES).unsqueeze(2))
