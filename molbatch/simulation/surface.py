"""A model's potential energy surface, on which one bad structure does not stop the others."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from molbatch.errors import MolbatchError, StructureError
from molbatch.geometry.structures import periodic_axes
from molbatch.keys import (
    DATASET_INDEX,
    ENERGY,
    FILLER,
    FORCES,
    NAME,
    PAIR_I,
    PAIR_J,
    PAIR_SHIFT,
    POSITIONS,
    STRESS,
    Key,
)
from molbatch.nn.committee import Committee, Models, eval_mode
from molbatch.nn.prediction import atom_budget, warn_of_unread_state
from molbatch.nn.preparation import prepare, require_atoms
from molbatch.nn.terms import reach_of
from molbatch.ragged import Batch, Column, max_by_molecule

FAILED: Key = ("failed",)
MAX_FORCE: Key = ("max_force",)


class Prediction(NamedTuple):
    """A prediction holds what a model gives for a batch, in float64.

    Attributes:
        energy: [B] in eV.
        forces: [n, 3] in eV/Å.
        stress: [B, 3, 3] in eV/Å³, and NaN for a structure that has none.
        finite: [B] whether the energy and the forces are finite. If not, the rest means nothing.
    """

    energy: Tensor
    forces: Tensor
    stress: Tensor
    finite: Tensor

    @classmethod
    def blank(cls, batch: Batch) -> Prediction:
        """Return NaN in the shapes of a prediction for `batch`."""
        forces = torch.full_like(batch.column(POSITIONS), torch.nan)
        energy = forces.new_full((batch.size,), torch.nan)
        return cls(
            energy, forces, forces.new_full((batch.size, 3, 3), torch.nan), energy.isfinite()
        )

    def fields(self) -> dict[Key, Column]:
        return {ENERGY: self.energy, FORCES: self.forces, STRESS: self.stress}


class Surface:
    """A surface gives a model's energy and its derivatives, or the mean of several models'.

    Attributes:
        targets: The names of all that the model predicts.
        required: The fields and levels that it requires, which stay as the atoms move.
        device: Where the simulation's state lives.
        max_atoms: The most atoms to compute at once.
    """

    def __init__(self, model: Models, max_atoms: int | None) -> None:
        self._committee = Committee(model)
        self.targets = list(self._committee.targets)
        if "energy" not in self.targets:
            raise MolbatchError(
                f"The model predicts {self.targets} and no energy, so it has no forces. Use a "
                "model that was trained on energies or forces."
            )
        if not all(member._has_forces for member in self._committee.members):
            raise MolbatchError("The model reads no positions, so it has no forces. Use another.")
        self.required = [key for m in self._committee.members for key in m._further_keys(())]
        self.device = self._committee.members[0].device
        self.max_atoms = atom_budget(self._committee, max_atoms)

    def select_inputs(self, source: Batch) -> Batch:
        """Return the fields that the model reads, in float64 on its device.

        Their "dataset_index" is each structure's place in `source`. What the model can never
        take, such as an unknown element, is refused here, before any work.
        """
        inputs = self._committee.select_inputs(source.without([DATASET_INDEX]))
        warn_of_unread_state(source)
        if FILLER in source.fields and source.column(FILLER).any():
            raise MolbatchError("The batch has filler molecules. Select the real ones first.")
        require_atoms(source.fields)
        inputs = inputs.without([FILLER, "pairs"]).detach()
        inputs = inputs.to(self.device, torch.float64)
        index = torch.arange(source.size, device=self.device)
        # With no pairs to look at, the model checks all but the geometry.
        no_pairs = {PAIR_I: index[:0], PAIR_J: index[:0], PAIR_SHIFT: index.new_zeros(0, 3)}
        for member in self._committee.members:
            meta = replace(inputs.meta, cutoff=reach_of(member))
            prepare(member, inputs.with_fields(no_pairs, meta=meta).to(member.device), True)
        return inputs.without([NAME]).with_fields({DATASET_INDEX: index})

    def predict(self, batch: Batch, usable: Tensor | None = None) -> Prediction:
        """Predict every structure, or those in the [B] mask `usable`.

        The others get NaN, as does any structure that the model refuses.
        """
        periodic = bool(periodic_axes(batch).any())
        usable = None if usable is None or usable.all() else usable.clone()
        while True:
            places = None if usable is None else true_indices(usable)
            try:
                part = batch if places is None else batch.take(places)
                out = self._committee(part, True, periodic)
                break
            except StructureError as error:
                if usable is None:
                    usable = torch.ones(batch.size, dtype=torch.bool, device=self.device)
                usable[error.position if places is None else places[error.position]] = False
        energy, forces = out.column(ENERGY), out.column(FORCES).double()
        stress = out.column(STRESS) if periodic else energy.new_full((out.size, 3, 3), torch.nan)
        if usable is not None:
            energy, stress = _fill_gaps(energy, usable), _fill_gaps(stress, usable)
            forces = _fill_gaps(forces, usable[batch.batch_ids()])
        finite = energy.index_add(0, batch.batch_ids(), forces.sum(1)).isfinite()
        return Prediction(energy, forces, stress, finite)

    def differentiable_forces(self, batch: Batch) -> Tensor:
        """Return [n, 3] forces that keep their graph. Here a bad structure is an error."""
        forces = []
        for member in self._committee.members:
            with eval_mode(member):
                out = member(batch.to(member.device), forces=True, stress=False)
            forces.append(out.column(FORCES).to(batch.device))
        return torch.stack(forces).mean(0)


def max_norm(batch: Batch, vectors: Tensor, level: str = "atoms") -> Tensor:
    """Return the [B] length of the longest of each structure's [n, 3] vectors."""
    return max_by_molecule(batch, vectors.norm(dim=1), level)


def true_indices(mask: Tensor) -> Tensor:
    """Return the positions at which a 1-D mask is true."""
    return mask.nonzero().squeeze(1)


def _fill_gaps(values: Tensor, mask: Tensor) -> Tensor:
    """Return rows that hold `values` where `mask` is true, and NaN elsewhere."""
    rows = values.new_full((len(mask), *values.shape[1:]), torch.nan)
    rows[mask] = values
    return rows
