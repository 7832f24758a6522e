"""Where a structure's charge sits: on its ions, and along its bonds.

As in PhysNet (Unke and Meuwly, arXiv:1902.08408) and SpookyNet (Unke et al., arXiv:2105.00304),
the charges are learnt and sum to the total charge. Those models share out what is missing from
the total among all atoms, which moves charge between molecules however far apart they are. Here
each molecule keeps its own, since charge only flows between neighbours.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from ase.data import covalent_radii
from torch import Tensor, nn
from torch.nn.functional import silu, softplus, softshrink

from molbatch.nn.inputs import PackedInputs
from molbatch.nn.operations import Pairs, sum_scalars
from molbatch.ragged import segment_sum

if TYPE_CHECKING:
    from molbatch.nn.potential import Potential

# The module's name in a model, and so the prefix of its weights in model files.
CHARGES = "_charges"
# The metals of the first two groups form ions of these charges, and no bonds.
CATIONS = dict.fromkeys([3, 11, 19, 37, 55, 87], 1) | dict.fromkeys([12, 20, 38, 56, 88], 2)
# Pauling's electronegativities. Energies cannot tell charges from their opposites, so these do.
PAULING = {1: 2.2, 6: 2.55, 7: 3.04, 8: 3.44, 9: 3.98, 16: 2.58, 17: 3.16, 35: 2.96, 53: 2.66}
# Model files rely on the rest. The first three are in Å beyond the sum of two covalent radii.
_WHOLE_BOND, _NO_BOND, _NO_FLOW = 0.25, 0.65, 2.0
_FEATURES, _ROUNDS, _DEAD_ZONE = 32, 3, 0.3


class FormalCharges(nn.Module):
    """A small network on the graph of bonds, which tells ions from neutral molecules.

    It is fitted before training and then stays as it is. It starts by giving zero for all atoms.
    """

    def __init__(self, elements: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(elements, _FEATURES)
        self.rounds = nn.ModuleList(nn.Linear(2 * _FEATURES, _FEATURES) for _ in range(_ROUNDS))
        self.readout = nn.Parameter(torch.zeros(_FEATURES))
        self.requires_grad_(False)

    def forward(
        self, species: Tensor, sum_bonded: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the [n] charges in e, the [n] outputs that they come from, and [n, F] features."""
        features = self.embedding(species)
        for layer in self.rounds:
            features = silu(layer(torch.cat([features, sum_bonded(features)], 1)))
        outputs = features @ self.readout
        # Small outputs give exactly zero, so that a neutral molecule has no charge at all.
        beyond = softshrink(outputs, _DEAD_ZONE)
        return beyond**3 / (beyond.square() + _DEAD_ZONE**2), outputs, features


class Charges(nn.Module):
    """Places a structure's charge and unpaired electrons on its atoms.

    Attributes:
        electronegativity: [E] each element's, in e, to which the architecture adds.
    """

    radii: Tensor

    def __init__(self, elements: Sequence[int], cutoff: float) -> None:
        super().__init__()
        self.cutoff, self.formal = cutoff, FormalCharges(len(elements))
        self.softness = nn.Parameter(torch.zeros(_FEATURES, 2))
        # This scale gives water about the charges of classical force fields.
        pauling = [0.4 * PAULING.get(number, 2.0) for number in elements]
        self.electronegativity = nn.Parameter(torch.tensor(pauling))
        radii = [0.0 if number in CATIONS else covalent_radii[number] for number in elements]
        self.register_buffer("radii", torch.tensor(radii, dtype=torch.float32), persistent=False)

    def bond_orders(self, species: Tensor, i: Tensor, j: Tensor, distances: Tensor) -> Tensor:
        """Return [P] numbers that are 1 for a bond, and fall smoothly to 0 as it breaks."""
        broken = self.reach(species, i, j, _NO_BOND)
        x = ((broken - distances) / (_NO_BOND - _WHOLE_BOND)).clamp(0, 1)
        return x**3 * (10 + x * (6 * x - 15))

    def forward(self, inputs: PackedInputs) -> LocalCharges:
        pairs = Pairs.of(inputs, self.cutoff)
        bonds = self.bond_orders(inputs.species, pairs.i, pairs.j, pairs.distances)
        formal, _, features = self.formal(inputs.species, lambda x: _sum_weighted(bonds, x, pairs))
        totals = torch.stack([inputs.charge, inputs.multiplicity - 1], 1)
        # A CPU can look for free. With nothing to place, the derivatives of all this are zero.
        if pairs.backend == "loops" and not (formal.any() or totals.any()):
            formal, features = formal.detach(), features.detach()
        # What the formal charges leave of the total goes to the ions, if there are any.
        for_charge, for_spin = (softplus(features @ self.softness) + 1e-3).unbind(1)
        weights = torch.stack([for_charge * (formal.square() + 1e-5), for_spin], 1)
        placed = torch.stack([formal, torch.zeros_like(formal)], 1)
        sums = segment_sum(torch.cat([placed, weights], 1), inputs.batch, inputs.charge.shape[0])
        missing, whole = totals - sums[:, :2], sums[:, 2:]
        shares = placed + missing[inputs.batch] * (weights / whole[inputs.batch])
        return LocalCharges(self, inputs.species, pairs, shares)

    def reach(self, species: Tensor, i: Tensor, j: Tensor, beyond: float) -> Tensor:
        """Return the [P] distances in Å that are this far beyond each pair's covalent radii."""
        radii = self.radii.index_select(0, species)
        return (radii.index_select(0, i) + radii.index_select(0, j) + beyond).clamp(max=self.cutoff)


class LocalCharges:
    """The charges of one batch.

    Attributes:
        shares: [n, 2] each atom's share of its structure's charge and of its unpaired electrons.
    """

    def __init__(self, placer: Charges, species: Tensor, pairs: Pairs, shares: Tensor) -> None:
        self._placer, self._species, self._pairs, self.shares = placer, species, pairs, shares

    def polarize(self, outputs: Tensor) -> Tensor:
        """Return the [n] charges in e, given the architecture's [n] electronegativities."""
        pulls = self._placer.electronegativity.index_select(0, self._species) + 0.3 * outputs
        return self.shares[:, 0] + self.flow(pulls)

    def flow(self, pulls: Tensor) -> Tensor:
        """Return the [n] charges in e that arise as atoms pull electrons from their neighbours."""
        pairs = self._pairs
        reach = self._placer.reach(self._species, pairs.i, pairs.j, _NO_FLOW)
        weights = (1 - (pairs.distances / reach).square()).relu() ** 4
        sums = _sum_weighted(weights, torch.stack([pulls, torch.ones_like(pulls)], 1), pairs)
        return sums[:, 0] - pulls * sums[:, 1]


def charges_of(model: Potential) -> Charges | None:
    """Return the part of a model that places its charges, or None if it has none."""
    charges = model._modules.get(CHARGES)
    return charges if isinstance(charges, Charges) else None


def _sum_weighted(weights: Tensor, features: Tensor, pairs: Pairs) -> Tensor:
    """Return the sum over each atom's neighbours of their [n, F] features times [P] weights."""
    return sum_scalars(weights.unsqueeze(1).expand(-1, features.shape[1]), features, pairs=pairs)[0]
