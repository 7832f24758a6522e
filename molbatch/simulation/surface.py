"""A model's potential energy surface, on which one bad structure does not stop the others."""

from __future__ import annotations

import copy
import functools
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.geometry.triplets import TRIPLETS
from molbatch.keys import (
    CELL,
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
from molbatch.nn.architectures import ARCHITECTURES
from molbatch.nn.committee import Committee, Models
from molbatch.nn.memory_budget import MemoryBudget
from molbatch.nn.outputs import OF_CHARGES, Compute
from molbatch.nn.potential import Potential
from molbatch.nn.prediction import warn_of_unread_state
from molbatch.nn.preparation import prepare, require_atoms
from molbatch.nn.targets import ENERGY_AND_DERIVATIVES, targets_of
from molbatch.nn.terms import Term, has_electrostatics, reach_of
from molbatch.nn.uncertainty import has_uncertainty
from molbatch.ragged import Batch, as_keys, max_by_molecule

FAILED: Key = ("failed",)
MAX_FORCE: Key = ("max_force",)
# In Å³ an atom; diamond has 5.7. A cell that shrinks below it would soon fill memory with pairs.
COLLAPSED_VOLUME = 1.0

# What `compile=True` made lasts as long as the user's model, so that a further call reuses it.
_COMPILED: WeakKeyDictionary[Potential, Compute] = WeakKeyDictionary()


class Prediction(NamedTuple):
    """A prediction holds what a model gives for a batch, in float64.

    Attributes:
        energy: [B] in eV.
        forces: [n, 3] in eV/Å.
        stress: [B, 3, 3] in eV/Å³, and NaN for a structure that has none.
        finite: [B] whether the energy and the forces are finite. If not, the rest means nothing.
        fused: [B] whether two atoms overlap.
    """

    energy: Tensor
    forces: Tensor
    stress: Tensor
    finite: Tensor
    fused: Tensor

    @classmethod
    def blank(cls, batch: Batch) -> Prediction:
        """Return NaN in the shapes of a prediction for `batch`."""
        forces = torch.full_like(batch.column(POSITIONS), torch.nan)
        energy = forces.new_full((batch.size,), torch.nan)
        stress, false = forces.new_full((batch.size, 3, 3), torch.nan), energy.isfinite()
        return cls(energy, forces, stress, false, false.clone())

    def spread(self, batch: Batch, held: Tensor) -> Prediction:
        """Return these for the structures of `batch` in the [B] mask `held`, and NaN for others."""
        whole = self.blank(batch)
        for name, rows, values in zip(self._fields, whole, self, strict=True):
            rows[held[batch.batch_ids()] if name == "forces" else held] = values
        return whole

    def fields(self) -> dict[Key, Tensor]:
        return {ENERGY: self.energy, FORCES: self.forces, STRESS: self.stress}


class Surface:
    """A surface gives a model's energy and its derivatives, or the mean of several models'.

    Attributes:
        targets: The names of all that the model predicts.
        further_keys: The fields that it predicts besides the energy and its derivatives.
        required: The fields and levels that it requires, which stay as the atoms move.
        device: Where the simulation's state lives.
        budget: How many structures to compute at once.
        is_direct: Whether a step may skip the models' `forward`, and so their checks.
        runs_ahead: Whether steps of dynamics run ahead of their check, on lists of fixed length.
        graph_owner: The user's model with which graphs of whole steps are kept, if there are any.
    """

    def __init__(self, model: Models, max_atoms: int | None) -> None:
        self.committee = Committee(model)
        self.targets = list(self.committee.targets)
        if "energy" not in self.targets:
            raise MolbatchError(
                f"The model predicts {self.targets} and no energy, so it has no forces. Use a "
                "model that was trained on energies or forces."
            )
        if not all(member._has_forces for member in self.committee.members):
            raise MolbatchError("The model reads no positions, so it has no forces. Use another.")
        self.required = [key for m in self.committee.members for key in m._further_keys(())]
        self.device = self.committee.members[0].device
        members = self.committee.members
        further = [t for t in targets_of(members[0]) if t not in ENERGY_AND_DERIVATIVES]
        further += OF_CHARGES if all(map(has_electrostatics, members)) else ()
        self.further_keys = list(dict.fromkeys(target.key for target in further))
        self.budget = MemoryBudget(members, max_atoms)
        self.is_direct = all(_is_plain(m) and m.device == self.device for m in members)
        self._takes_far_pairs = self.is_direct and all(map(_ignores_far_pairs, members))
        # A CPU waits for nothing, and would only pay for the spare pairs.
        self.runs_ahead = self._takes_far_pairs and self.device.type != "cpu"
        self.graph_owner: Potential | None = None

    @functools.cached_property
    def has_uncertainty(self) -> bool:
        """This is true if every model has an uncertainty that fits its weights."""
        return has_uncertainty(self.committee.members)

    def compile(self, whole_steps: bool) -> None:
        """Compile shallow copies of the models, or `whole_steps` if the models allow that."""
        given = self.committee.members
        self.committee.members = members = [copy.copy(member) for member in given]
        for member, original in zip(members, given, strict=True):
            member.compile()
            if member._compiled:
                kept = _COMPILED.setdefault(original, member._compiled)
                member._compiled = original._compiled or kept
        if whole_steps and self._takes_far_pairs and all(m._compiled for m in members):
            self.runs_ahead, self.graph_owner = True, given[0]
            for member in members:
                member.compile(disable=True)

    def select_inputs(self, source: Batch) -> Batch:
        """Return the fields that the model reads, in float64 on its device.

        Their "dataset_index" is each structure's place in `source`. What the model can never
        take, such as an unknown element, is refused here, before any work.
        """
        inputs = self.committee.select_inputs(source.without([DATASET_INDEX]))
        warn_of_unread_state(source)
        if FILLER in source.fields and source.column(FILLER).any():
            raise MolbatchError("The batch has filler molecules. Select the real ones first.")
        require_atoms(source.fields)
        inputs = inputs.without([FILLER, "pairs"]).detach()
        inputs = inputs.to(self.device, torch.float64)
        index = torch.arange(source.size, device=self.device)
        # With no pairs to look at, the model checks all but the geometry.
        no_pairs = {PAIR_I: index[:0], PAIR_J: index[:0], PAIR_SHIFT: index.new_zeros(0, 3)}
        for member in self.committee.members:
            meta = replace(inputs.meta, cutoff=reach_of(member))
            prepare(member, inputs.with_fields(no_pairs, meta=meta).to(member.device), True)
        return inputs.without([NAME]).with_fields({DATASET_INDEX: index})

    def check_ends(self, inputs: Batch, ends: Batch) -> None:
        """Show the lookout where structures have ended, since it sees only some of their steps."""
        lookout = self.committee.lookout
        moved = inputs.with_fields(ends.only([POSITIONS, CELL]).fields)
        for member in self.committee.members:
            if self.is_direct and lookout.limits(member) is not None:
                with lookout.watching():
                    for part in self.budget.split(moved.take(true_indices(~ends.column(FAILED)))):
                        prepare(member, part, trust_pairs=False, checks=False)


def max_norm(batch: Batch, vectors: Tensor, level: str = "atoms") -> Tensor:
    """Return the [B] length of the longest of each structure's [n, 3] vectors."""
    return max_by_molecule(batch, vectors.norm(dim=1), level)


def true_indices(mask: Tensor) -> Tensor:
    """Return the positions at which a 1-D mask is true."""
    return mask.nonzero().squeeze(1)


def _is_plain(model: Potential) -> bool:
    """Return whether a call of a model is `prepare` and `compute`, and only its pairs change."""
    return not (
        getattr(model.forward, "__func__", None) is not Potential.forward
        or model._forward_hooks
        or model._forward_pre_hooks
        or model._holds_module
        or any(key[0] == TRIPLETS for key in as_keys(model.requires))
    )


def _ignores_far_pairs(model: Potential) -> bool:
    """Return whether pairs beyond the cutoff add exactly nothing. A user's code may count them."""
    is_built_in = type(model) in ARCHITECTURES.values() and "per_atom" not in vars(model)
    has_only_pairs = model.form == "packed" and model.cutoff is not None and not model.requires
    return is_built_in and has_only_pairs and all(isinstance(term, Term) for term in model.terms)
