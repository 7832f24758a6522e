"""What a model has seen in training, and what takes the network's place outside that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from ase.data import covalent_radii
from torch import Tensor, nn

from molbatch.nn.fusion import Operand, choose_backend
from molbatch.nn.inputs import PackedInputs
from molbatch.nn.operations import Operation, Pairs
from molbatch.ragged import segment_sum

if TYPE_CHECKING:
    from molbatch.nn.potential import Potential

# The module's name in a model, and so the prefix of its tensors in model files.
DOMAIN = "_domain"
# Without data on two elements, their wall starts at this share of their covalent radii. The
# shortest bonds, such as those of metal oxides, are at 0.7.
UNSEEN_START = 0.6
# In Å. Atoms that are closer than this have fallen into a hole in a model, or are a faulty frame's.
FUSED = 0.3
# An atom counts as in company out to at most this share of the cutoff.
LONGEST_USUAL = 0.8
# That of diamond. Below it a model of small molecules may try a liquid, which has a third of it.
_DENSE_PACKING = 0.3
# Model files keep their answers only while these stay. All are in eV.
_PAIR_WALL, _PACKING_WALL, _FADED_BY, _LARGEST_TRUSTED = 150.0, 30.0, 8.0, 10.0


class Surroundings(NamedTuple):
    """Three [n] sums over each atom's neighbours.

    Attributes:
        repulsion: The atom's half of its pairs' walls, in eV.
        packing: The share of the space around it that the neighbours' covalent spheres fill.
        company: 0 for an atom without neighbours, and 1 or more for one like those in training.
    """

    repulsion: Tensor
    packing: Tensor
    company: Tensor


class Domain(nn.Module):
    """The structures that training saw. A model gets one when it is first fitted to data.

    Attributes:
        shortest: [E, E] the shortest distance between two elements in Å, or else the cutoff.
        starts: [E, E] the distance in Å below which a pair is unfamiliar, and any wall rises.
        loneliest: [E] the longest distance in Å from an atom to its nearest neighbour, up to the
            cutoff; or 0 for an element that training lacked.
        packing_start: The packing above which an atom is unfamiliar, and any wall rises.
        stiffness: What the wall is multiplied by, so that it rises above the training labels.
        open_compositions: [E, E] projects the counts of elements onto those combinations whose
            reference energy the training frames left open.
        states: [2, 2] the lowest and then the highest total charge and multiplicity.
        saw_stress: Whether stress was fitted.
        has_wall: Whether a wall takes over from the network at `starts` and `packing_start`.
        has_lone_atoms: Whether a neutral atom without neighbours has just its reference energy.
    """

    shortest: Tensor
    starts: Tensor
    loneliest: Tensor
    packing_start: Tensor
    stiffness: Tensor
    open_compositions: Tensor
    states: Tensor
    saw_stress: Tensor
    has_wall: Tensor
    has_lone_atoms: Tensor
    radii: Tensor

    def __init__(self, elements: Sequence[int], cutoff: float) -> None:
        super().__init__()
        self.cutoff, self.sums, self.fading = cutoff, NeighborSums(), Fading()
        radii = torch.tensor(covalent_radii[list(elements)], dtype=torch.float32)
        starts = (UNSEEN_START * (radii + radii.unsqueeze(1))).clamp(max=0.9 * cutoff)
        self.register_buffer("radii", radii, persistent=False)
        self.register_buffer("shortest", torch.full_like(starts, cutoff))
        self.register_buffer("starts", starts)
        self.register_buffer("loneliest", torch.zeros_like(radii))
        self.register_buffer("packing_start", torch.tensor(_DENSE_PACKING))
        self.register_buffer("stiffness", torch.tensor(1.0))
        self.register_buffer("open_compositions", torch.zeros_like(starts))
        self.register_buffer("states", torch.tensor([[torch.inf] * 2, [-torch.inf] * 2]))
        for name in ("saw_stress", "has_wall", "has_lone_atoms"):
            self.register_buffer(name, torch.tensor(False))

    @property
    def fading_settings(self) -> tuple[Tensor, ...]:
        """What `Fading` takes after each atom's charge."""
        return self.packing_start, self.stiffness, self.has_wall, self.has_lone_atoms

    def has_met(self) -> Tensor:
        """Return [E, E] whether two elements were ever within the cutoff of each other."""
        return self.shortest < self.cutoff - 1e-5

    def surroundings(self, inputs: PackedInputs) -> Surroundings:
        """Return the sums for each atom. Pairs beyond the cutoff add nothing."""
        return Surroundings(*self._sum_neighbors(inputs).unbind(1))

    def confine(
        self, energies: Tensor, shifts: Tensor, inputs: PackedInputs, charges: Tensor
    ) -> Tensor:
        """Return the network's [n] energies in eV, with the wall and the limit of lone atoms.

        Args:
            energies: The scaled outputs, to which references and shifts are yet to be added.
            shifts: [n] those shifts, which a lone atom must not get.
            charges: [n] in e. An ion alone has an energy of its own.
        """
        sums = self._sum_neighbors(inputs)
        # A CPU can look for free, and then spares the derivatives of what changes nothing.
        if choose_backend(sums) == "loops":
            repulsion, packing, company = sums.detach().numpy().T
            is_walled = repulsion.any() or (packing > self.packing_start.item()).any()
            if not ((is_walled and self.has_wall) or ((company < 1).any() and self.has_lone_atoms)):
                return energies
        columns = torch.stack(torch.broadcast_tensors(charges, *self.fading_settings), 1)
        kept, alone = self.fading(energies.unsqueeze(1), sums, columns)
        return kept.squeeze(1).double().addcmul(alone.squeeze(1), shifts, value=-1)

    def _sum_neighbors(self, inputs: PackedInputs) -> Tensor:
        pairs, species = Pairs.of(inputs, self.cutoff), inputs.species
        starts = self.starts[species[pairs.i], species[pairs.j]].unsqueeze(1) / self.cutoff
        by_atom = torch.stack([self.radii, self.loneliest], 1).index_select(0, species)
        return self.sums(pairs.scaled_vectors, starts, by_atom / self.cutoff, pairs=pairs)[0]


class Fading(Operation):
    """Gives [n, 1] energies with the wall, and [n, 1] how far each atom counts as alone.

    It takes the network's [n, 1] energies, [n, 3] `Surroundings`, and [n, 5] settings: each atom's
    charge, and the domain's `packing_start`, `stiffness`, `has_wall` and `has_lone_atoms`.
    """

    has_loops = False

    def __init__(self) -> None:
        super().__init__([Operand(), Operand(3), Operand(5)], [Operand(), Operand()])

    def plain(self, *inputs: Tensor) -> list[Tensor]:
        return [value for (value,) in self.formula(*(rows.split(1, dim=1) for rows in inputs))]

    def formula(self, energy: Any, sums: Any, settings: Any) -> list[Any]:
        repulsion, packing, company = sums
        charge, packing_start, stiffness, has_wall, has_lone = settings
        squeezed = (packing * packing_start.reciprocal() - 1).relu()
        wall = (repulsion + _PACKING_WALL * squeezed * squeezed * squeezed) * has_wall
        apart = (1 - company - 4 * charge * charge).relu()
        alone = apart * apart * apart * has_lone
        # However wild the network is behind the wall, its part falls as the wall rises.
        height = wall * (1 / _FADED_BY)
        size = energy[0] * (stiffness * _LARGEST_TRUSTED).reciprocal()
        faded = energy[0] * (1 + height * height * (1 + size * size)).rsqrt()
        return [[faded * (1 - alone) + wall * stiffness], [alone]]


class NeighborSums(Operation):
    """Gives [n, 3] `Surroundings`, from lengths in units of the cutoff.

    It takes [P, 3] vectors, the [P, 1] starts of their walls, and [n, 2] each atom's covalent
    radius and `loneliest`, the distance at which a neighbour counts as one.
    """

    def __init__(self) -> None:
        inputs = [Operand(3, shared=True), Operand(shared=True), Operand(2, on_atoms=True)]
        super().__init__(inputs, [Operand(3, on_atoms=True)])

    def plain(self, vectors: Tensor, starts: Tensor, atoms: Tensor, pairs: Pairs) -> list[Tensor]:
        own, other = (atoms.index_select(0, end).unbind(1) for end in (pairs.i, pairs.j))
        parts = self._parts(vectors.square().sum(1), starts[:, 0], own, other)
        return [segment_sum(torch.stack(parts, 1), pairs.i, atoms.shape[0])]

    def formula(self, vector: Any, start: Any, atoms: Any) -> list[Any]:
        square = sum(part * part for part in vector)
        return [[self._parts(square, start[0], *ends) for ends in (atoms, reversed(atoms))]]

    @staticmethod
    def _parts(square: Any, start: Any, own: Any, other: Any) -> list[Any]:
        inverse, room = square.rsqrt(), (1 - square).relu()
        usual = own[1] - (own[1] - LONGEST_USUAL).relu()
        inside = (start * inverse - 1).relu()
        near = (1 - square * inverse).relu() * (1 - usual).reciprocal()
        # The weight (1 - t²)² of a neighbour has the integral 8/35 over the unit ball's volume.
        share, cube = other[0] * other[0] * other[0] * (35 / 8), near * near * near
        return [inside * inside * inside * (_PAIR_WALL / 2), room * room * share, cube * cube]


def domain_of(model: Potential) -> Domain | None:
    """Return a model's domain, or None if it is untrained or is from the first release."""
    domain = model._modules.get(DOMAIN)
    return domain if isinstance(domain, Domain) else None


def set_domain(model: Potential, present: bool) -> None:
    """Give a model a blank domain unless it has one, or take its domain away."""
    if not present:
        model._modules.pop(DOMAIN, None)
    elif DOMAIN not in model._modules:
        with torch.inference_mode(False):
            domain = Domain(model.elements, model.cutoff).to(model.device, model.dtype)
        model.add_module(DOMAIN, domain.train(model.training))
