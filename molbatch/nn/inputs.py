"""What an architecture is given: named tuples of plain tensors, in the model's dtype."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from molbatch.nn.electrostatics.planning import Plan
from molbatch.nn.fields import Fields
from molbatch.ragged import offsets_of, segment_sum


class PackedInputs(NamedTuple):
    """B molecules end to end: n atoms, and P pairs within the cutoff, each in both directions.

    Attributes:
        species: [n] place of each atom's element in `model.elements`.
        positions: [n, 3] in Å; NaN for a model that has no cutoff and does not require them.
        i: [P] the atom that receives, sorted.
        j: [P] the atom that sends.
        vectors: [P, 3] from i to j or to its periodic image, in Å.
        batch: [n] molecule of each atom.
        charge: [B] total charge in e; 0 where the data has none.
        multiplicity: [B] 2S + 1; 1 where the data has none.
    """

    species: Tensor
    positions: Tensor
    i: Tensor
    j: Tensor
    vectors: Tensor
    batch: Tensor
    charge: Tensor
    multiplicity: Tensor


class PaddedInputs(NamedTuple):
    """B molecules with room for N atoms each, and for K neighbours of each atom.

    The padding holds harmless values, but only the masks say what is real: `check_model` fills it
    with garbage.

    Attributes:
        species: [B, N] place of each atom's element in `model.elements`; 0 in the padding.
        positions: [B, N, 3] in Å; 0 in the padding.
        mask: [B, N] true for real atoms.
        j: [B, N, K] each atom's neighbours, counted within the molecule; 0 in the padding.
        vectors: [B, N, K, 3] from each atom to its neighbours; one cutoff long in the padding.
        pair_mask: [B, N, K] true for real neighbours.
        charge: [B] total charge in e; 0 where the data has none.
        multiplicity: [B] 2S + 1; 1 where the data has none.
    """

    species: Tensor
    positions: Tensor
    mask: Tensor
    j: Tensor
    vectors: Tensor
    pair_mask: Tensor
    charge: Tensor
    multiplicity: Tensor


class Padding(NamedTuple):
    """Where packed rows go in the padded form. Finding that reads values; using it reads none.

    Attributes:
        near: [Q] places of the pairs within the cutoff, sorted by receiver.
        j: [Q] their senders, counted within the molecule.
        atom_slots: [n] each atom's place in the flat [B * N].
        pair_slots: [Q] each pair's place in the flat [B * N * K].
        mask: [B, N] true for real atoms.
        pair_mask: [B, N, K] true for real neighbours.
    """

    near: Tensor
    j: Tensor
    atom_slots: Tensor
    pair_slots: Tensor
    mask: Tensor
    pair_mask: Tensor


class Structures(NamedTuple):
    """The inputs of an architecture, and what targets, terms and derivatives need besides.

    Attributes:
        inputs: In the model's dtype, with all pairs that the architecture or a term needs.
        positions: [n, 3] as they were given.
        cell: [B, 3, 3], which is zero for a molecule; or None if no structure is periodic.
        periodic: [B] whether any axis is periodic, or None as for `cell`.
        real: [B] false for filler molecules, or None if there are none.
        near: The places of the pairs within the architecture's cutoff, or None if all are.
        padding: For the padded form, if it has been planned already.
        fields: What the architecture requires, in its form; or None if it requires nothing.
        sources: [n] place of each atom's source in `model.fidelities`, or None if there is one.
        coulomb: How the sums of the electrostatics are taken, or None for a model without.
    """

    inputs: PackedInputs
    positions: Tensor
    cell: Tensor | None
    periodic: Tensor | None
    real: Tensor | None
    near: Tensor | None = None
    padding: Padding | None = None
    fields: Fields | None = None
    sources: Tensor | None = None
    coulomb: Plan | None = None

    def architecture_inputs(self) -> PackedInputs:
        """Return the inputs with just the pairs within the architecture's own cutoff."""
        return self.inputs if self.near is None else select_pairs(self.inputs, self.near)

    def sum(self, rows: Tensor) -> Tensor:
        """Return each molecule's [B, ...] sum of its atoms' [n, ...] rows."""
        return segment_sum(rows, self.inputs.batch, self.inputs.charge.shape[0])

    def counts(self) -> Tensor:
        """Return each molecule's [B] number of atoms, but at least 1, to divide by."""
        return self.sum(torch.ones_like(self.inputs.batch)).clamp(min=1)


def select_pairs(inputs: PackedInputs, places: Tensor) -> PackedInputs:
    """Return the inputs with just the pairs at these places."""
    return inputs._replace(i=inputs.i[places], j=inputs.j[places], vectors=inputs.vectors[places])


def plan_padding(inputs: PackedInputs, cutoff: float, spare: int = 0) -> Padding:
    """Make room for the largest molecule and the most neighbours, and `spare` more of each."""
    size, atoms = inputs.charge.shape[0], inputs.species.shape[0]
    # Filler pairs sit at the cutoff, and could be thousands on one atom.
    near = (inputs.vectors.detach().norm(dim=1) < cutoff).nonzero().squeeze(1)
    near = near[inputs.i[near].argsort(stable=True)]
    i, j = inputs.i[near], inputs.j[near]
    local, width = _places_in_groups(inputs.batch, size)
    rank, depth = _places_in_groups(i, atoms)
    width, depth = width + spare, depth + spare
    atom_slots = inputs.batch * width + local
    pair_slots = atom_slots[i] * depth + rank

    def mask_of(slots: Tensor, *shape: int) -> Tensor:
        mask = slots.new_zeros(shape, dtype=torch.bool)
        mask.view(-1).index_fill_(0, slots, True)
        return mask

    masks = mask_of(atom_slots, size, width), mask_of(pair_slots, size, width, depth)
    return Padding(near, local[j], atom_slots, pair_slots, *masks)


def pad_inputs(
    inputs: PackedInputs, cutoff: float, spare: int = 0, padding: Padding | None = None
) -> tuple[PaddedInputs, Tensor]:
    """Return the padded form, `spare` wider than needed, and each atom's place in [B * N]."""
    plan = padding or plan_padding(inputs, cutoff, spare)
    size, width, depth = plan.pair_mask.shape

    def by_atom(rows: Tensor) -> Tensor:
        grid = rows.new_zeros(size * width, *rows.shape[1:])
        return grid.index_copy(0, plan.atom_slots, rows).view(size, width, *rows.shape[1:])

    def by_pair(rows: Tensor, fill: Tensor) -> Tensor:
        grid = fill.expand(size * width * depth, *rows.shape[1:])
        grid = grid.index_copy(0, plan.pair_slots, rows)
        return grid.reshape(size, width, depth, *rows.shape[1:])

    at_cutoff = torch.nn.functional.pad(inputs.vectors.new_full((1,), cutoff), (0, 2))
    padded = PaddedInputs(
        species=by_atom(inputs.species),
        positions=by_atom(inputs.positions),
        mask=plan.mask,
        j=by_pair(plan.j, plan.j.new_zeros(())),
        vectors=by_pair(inputs.vectors.index_select(0, plan.near), at_cutoff),
        pair_mask=plan.pair_mask,
        charge=inputs.charge,
        multiplicity=inputs.multiplicity,
    )
    return padded, plan.atom_slots


def _places_in_groups(sorted_ids: Tensor, groups: int) -> tuple[Tensor, int]:
    """Return each row's place within its group, and the largest group's size (at least 1)."""
    counts = torch.bincount(sorted_ids, minlength=groups)
    rows = torch.arange(sorted_ids.shape[0], device=sorted_ids.device)
    return rows - offsets_of(counts)[sorted_ids], max(int(counts.max()) if groups else 0, 1)
