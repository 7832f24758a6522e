"""A model's energy surface, on which one bad structure does not stop the others."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from molbatch.errors import MolbatchError, StructureError
from molbatch.io.completeness import require_complete
from molbatch.keys import ENERGY, FORCES, PAIR_KEYS, PBC, POSITIONS, STRESS, Key
from molbatch.nn.committee import Committee, Models
from molbatch.nn.prediction import atom_budget, warn_of_unread_state
from molbatch.nn.preparation import INPUT_KEYS, prepare
from molbatch.ragged import Batch, Column

INDEX = ("index",)


class Answer(NamedTuple):
    """In float64. Stress is NaN where there is none; nothing counts where `sound` [B] is false."""

    energy: Tensor
    forces: Tensor
    stress: Tensor
    sound: Tensor

    def fields(self) -> dict[Key, Column]:
        return {ENERGY: self.energy, FORCES: self.forces, STRESS: self.stress}


class Surface:
    """The energy of a model, or the mean of several, and how many atoms to give it at once."""

    def __init__(self, model: Models, max_atoms: int | None) -> None:
        self.committee = Committee(model)
        if "energy" not in self.committee.targets:
            raise MolbatchError(
                f"The model predicts {list(self.committee.targets)} and no energy, so it has no "
                "forces. Use a model that was trained on energies or forces."
            )
        self.device = self.committee.members[0].device
        self.max_atoms = atom_budget(self.committee, max_atoms)

    def inputs(self, source: Batch) -> Batch:
        """What the model reads, in float64 on its device, and each structure's "index".

        What the model can never take, such as an unknown element, is refused before any work.
        """
        require_complete(source)
        warn_of_unread_state(source)
        if ("filler",) in source.fields and source.column("filler").any():
            raise MolbatchError("The batch has filler molecules. Select the real ones first.")
        inputs = source.only(INPUT_KEYS).without(["dataset_index", "filler"]).detach()
        inputs = inputs.to(self.device, torch.float64)
        # With no pairs to look at, the model checks all but the geometry.
        none = torch.zeros(0, dtype=torch.long, device=self.device)
        pairs: dict[Key, Column] = dict.fromkeys(PAIR_KEYS[:2], none)
        pairs[PAIR_KEYS[2]] = none.new_zeros(0, 3)
        for member in self.committee.members:
            meta = replace(inputs.meta, cutoff=member.cutoff)
            prepare(member, inputs.with_fields(pairs, meta=meta).to(member.device), True)
        index = torch.arange(source.size, device=self.device)
        return inputs.without(["name"]).with_fields({INDEX: index})

    def __call__(self, batch: Batch, usable: Tensor | None = None) -> Answer:
        """The model's answer for each structure, or for those in the [B] mask `usable`."""
        periodic = PBC in batch.fields and bool(batch.column(PBC).any())
        usable = None if usable is None or usable.all() else usable.clone()
        while True:
            places = None if usable is None else chosen(usable)
            try:
                out = self.committee(
                    batch if places is None else batch.take(places), True, periodic
                )
                break
            except StructureError as error:
                if usable is None:
                    usable = torch.ones(batch.size, dtype=torch.bool, device=self.device)
                usable[error.position if places is None else places[error.position]] = False
        energy, forces = out.column(ENERGY), out.column(FORCES).double()
        stress = out.column(STRESS) if periodic else energy.new_full((out.size, 3, 3), torch.nan)
        if usable is not None:
            energy, stress = _spread(energy, usable), _spread(stress, usable)
            forces = _spread(forces, usable[batch.batch_ids()])
        sound = energy.index_add(0, batch.batch_ids(), forces.sum(1)).isfinite()
        return Answer(energy, forces, stress, sound)

    def unknown(self, batch: Batch) -> dict[Key, Column]:
        """The fields of an answer that has not been asked for yet."""
        positions = batch.column(POSITIONS)
        shapes = {ENERGY: (batch.size,), FORCES: positions.shape, STRESS: (batch.size, 3, 3)}
        return {key: positions.new_full(shape, torch.nan) for key, shape in shapes.items()}


def _spread(values: Tensor, held: Tensor) -> Tensor:
    rows = values.new_full((len(held), *values.shape[1:]), torch.nan)
    rows[held] = values
    return rows


def sums(batch: Batch, rows: Tensor, level: str = "atoms") -> Tensor:
    """[B, ...] sums of each molecule's rows."""
    return rows.new_zeros(batch.size, *rows.shape[1:]).index_add_(0, batch.batch_ids(level), rows)


def longest(batch: Batch, vectors: Tensor, level: str = "atoms") -> Tensor:
    """[B] length of the longest of each molecule's [n, 3] vectors."""
    lengths = vectors.new_zeros(batch.size)
    return lengths.scatter_reduce_(0, batch.batch_ids(level), vectors.norm(dim=1), "amax")


def chosen(mask: Tensor) -> Tensor:
    return mask.nonzero().squeeze(1)
