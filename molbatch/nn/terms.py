"""Energies that a model adds to those that it learns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, ClassVar

import torch
from ase import units
from ase.data import covalent_radii
from torch import Tensor, nn

from molbatch.nn.charges import CHARGES
from molbatch.nn.electrostatics.ewald import find_potentials
from molbatch.nn.electrostatics.planning import WIDTHS
from molbatch.nn.inputs import PackedInputs, Structures
from molbatch.ragged import segment_sum

if TYPE_CHECKING:
    from molbatch.nn.potential import Potential


ELECTRONEGATIVITY = "electronegativity"
_COULOMB = units.Hartree * units.Bohr
_SCREENING_LENGTH = 0.46850
_SCREENING = ((0.18175, 3.19980), (0.50986, 0.94229), (0.28022, 0.40290), (0.02817, 0.20162))


class Term(nn.Module):
    """An added energy, which a model holds in `terms`. Forces and stress follow from it.

    Attributes:
        name: What model files call it.
        cutoff: It gets all pairs closer than this, in Å, and must ignore any that are further.
            It may exceed the architecture's cutoff.
        reads: The architecture's [n] outputs that it needs, besides the targets.
        settings: JSON values that decide its answers. A model file keeps them, and does not load
            into a model whose term has others.
    """

    name: ClassVar[str]
    reads: ClassVar[tuple[str, ...]] = ()
    settings: Mapping[str, object] = MappingProxyType({})

    def __init__(self, cutoff: float, **settings: object) -> None:
        super().__init__()
        self.cutoff, self.settings = cutoff, settings

    def energies(self, structures: Structures, outputs: Mapping[str, Tensor]) -> Tensor:
        """Return [n] energies in eV, from the structures and the architecture's unscaled outputs.

        Take geometry from `structures.inputs` and `structures.cell`, which derivatives follow.
        """
        raise NotImplementedError


def reach_of(model: Potential) -> float:
    """Return the distance in Å up to which a model's architecture or terms need pairs, or 0."""
    cutoffs = [term.cutoff for term in model.terms if isinstance(term, Term)]
    return max([model.cutoff or 0.0, *cutoffs])


def has_electrostatics(model: Potential) -> bool:
    """Return whether a model has the Coulomb energy among its terms."""
    return any(isinstance(term, Coulomb) for term in model.terms)


class Coulomb(Term):
    """The electrostatic energy of the model's charges, at any distance. It needs no pairs.

    Attributes:
        halo: The learnt shares of the wider Gaussians in a charge. They let the interaction leave
            Coulomb's law out to about 12 Å, as that of real ions does.
    """

    name = "Coulomb"
    reads = (ELECTRONEGATIVITY,)

    def __init__(self) -> None:
        super().__init__(0.0)
        self.halo = nn.Parameter(torch.zeros(len(WIDTHS) - 1))

    def energies(self, structures: Structures, outputs: Mapping[str, Tensor]) -> Tensor:
        assert structures.coulomb is not None
        charges, own = outputs[CHARGES], structures.inputs.positions
        # These have the input's precision, which may be finer, and the derivatives of the copy.
        positions = structures.positions.detach().double() + (own - own.detach())
        blend = torch.cat([1 - self.halo.sum(0, keepdim=True), self.halo])
        potentials = find_potentials(structures.coulomb, charges, positions, structures.cell, blend)
        return _COULOMB / 2 * charges * potentials


class ZBL(Term):
    """The screened repulsion of nuclei (Ziegler, Biersack and Littmark, 1985).

    It is switched off smoothly at the sum of the covalent radii, which leaves bonds to the model.
    """

    name = "ZBL"
    numbers: Tensor
    picometres: Tensor

    def __init__(self, elements: Sequence[int], cutoff: float) -> None:
        super().__init__(cutoff)
        # Whole numbers, so that no cast of the model rounds them.
        radii = [round(100 * covalent_radii[number]) for number in elements]
        self.register_buffer("numbers", torch.tensor(elements), persistent=False)
        self.register_buffer("picometres", torch.tensor(radii), persistent=False)

    def energies(self, structures: Structures, outputs: Mapping[str, Tensor]) -> Tensor:
        return self(structures.inputs)

    def forward(self, inputs: PackedInputs) -> Tensor:
        """Return [n] energies in eV. Each atom of a pair takes half of its energy."""
        distances = inputs.vectors.norm(dim=1)
        first, second = inputs.species[inputs.i], inputs.species[inputs.j]
        numbers, radii = self.numbers.to(distances.dtype), self.picometres.to(distances.dtype) / 100
        powers = numbers**0.23
        reduced = distances * (powers[first] + powers[second]) / _SCREENING_LENGTH
        screening = sum(weight * torch.exp(-rate * reduced) for weight, rate in _SCREENING)
        x = (distances / (radii[first] + radii[second]).clamp(max=self.cutoff)).clamp(max=1.0)
        # Gasteiger et al.'s envelope (arXiv:2003.03123): two derivatives vanish at its end.
        envelope = 1 - x**6 * (28 - x * (48 - 21 * x))
        halves = _COULOMB / 2 * numbers[first] * numbers[second] * screening * envelope / distances
        return segment_sum(halves, inputs.i, inputs.species.shape[0])
