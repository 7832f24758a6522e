"""Screened repulsion of nuclei (Ziegler, Biersack and Littmark, 1985), as a term that adds."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from ase import units
from ase.data import covalent_radii
from torch import Tensor, nn

from molbatch.nn.inputs import PackedInputs

_COULOMB = units.Hartree * units.Bohr
_SCREENING_LENGTH = 0.46850
_SCREENING = ((0.18175, 3.19980), (0.50986, 0.94229), (0.28022, 0.40290), (0.02817, 0.20162))


class ZBL(nn.Module):
    """Switched off smoothly at the sum of the covalent radii, leaving bonds to the model."""

    numbers: Tensor
    picometres: Tensor

    def __init__(self, elements: Sequence[int], cutoff: float) -> None:
        super().__init__()
        self.cutoff = cutoff
        # Whole numbers, so that no cast of the model rounds them.
        radii = [round(100 * covalent_radii[number]) for number in elements]
        self.register_buffer("numbers", torch.tensor(elements), persistent=False)
        self.register_buffer("picometres", torch.tensor(radii), persistent=False)

    def forward(self, inputs: PackedInputs) -> Tensor:
        """[n] energies in eV; each atom of a pair takes half."""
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
        return halves.new_zeros(inputs.species.shape[0]).index_add(0, inputs.i, halves)
