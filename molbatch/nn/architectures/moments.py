"""Many-body messages from the angular moments of each atom's neighbours.

Messages couple a sender's features with the direction to it, as in NequIP (Batzner et al.,
arXiv:2101.03164). Products of their sums give higher body order, as in moment tensor potentials
(Shapeev, arXiv:1512.06054) and MACE (Batatia et al., arXiv:2206.07697). They are taken as products
of functions on the sphere, as in the Gaunt tensor product (Luo et al., arXiv:2401.10216).
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from molbatch.nn.equivariant import Convolution, Products, expand, gate
from molbatch.nn.harmonics import HIGHEST_RANK, ranks_up_to
from molbatch.nn.inputs import PackedInputs
from molbatch.nn.layers import AtomEmbedding, Readout, require_counts
from molbatch.nn.pairs import Pairs
from molbatch.nn.potential import Potential

# The highest rank between layers, and of the moments after the first.
PASSED_RANK = 2
RADIAL_HIDDEN, RADIAL_FEATURES = 64, 32


class Moments(Potential):
    """Moments up to rank 3, multiplied up to third order, with ranks up to 2 passed between layers.

    Args:
        elements: Atomic numbers or symbols.
        cutoff: In Å.
        features: Channels of each moment. Atoms have twice as many scalar features.
        layers: Rounds of message and update.
        radial: Radial basis functions.
        **common: As for `Potential`: targets, charge, multiplicity, zbl and so on.
    """

    def __init__(
        self,
        elements: Iterable[int | str],
        cutoff: float = 5.0,
        features: int = 32,
        layers: int = 2,
        radial: int = 8,
        **common: Any,
    ) -> None:
        super().__init__(elements, cutoff, **common)
        require_counts(features=features, layers=layers, radial=radial)
        self.radial = radial
        self.dipoles = [name for name, kind in self.targets.items() if kind == "dipole"]
        self.embedding = AtomEmbedding(self, 2 * features)
        self.sender = _weights(2 * features, features)
        self.radial_network = RadialNetwork(len(self.elements), radial)
        ranks = [0, *[PASSED_RANK] * (layers - 1), 1 if self.dipoles else 0]
        self.blocks = nn.ModuleList(Block(features, *ranks[k : k + 2]) for k in range(layers))
        self.readout = Readout(self, 2 * features)
        self.dipole_weights = nn.ParameterList(
            _weights(features, 1, gain=0.3) for _ in self.dipoles
        )

    def per_atom(self, inputs: PackedInputs) -> dict[str, Tensor]:
        pairs = Pairs(inputs)
        directions, waves, envelope = expand(pairs, self.cutoff, self.radial)
        radial = self.radial_network(waves, inputs.species, pairs)
        radial = radial * (envelope * (2 * self.average_neighbors.rsqrt()))
        scalars = self.embedding(inputs)
        features = (scalars @ self.sender).unsqueeze(0)
        for block in self.blocks:
            scalars, features = block(scalars, features, radial, directions, pairs)
        outputs = self.readout(scalars)
        for name, weights in zip(self.dipoles, self.dipole_weights, strict=True):
            outputs[f"{name}_vectors"] = (features[1:4] @ weights).squeeze(2).T
        return outputs


class RadialNetwork(nn.Module):
    """[P, RADIAL_FEATURES] functions of a pair's distance and two elements, for all layers."""

    def __init__(self, elements: int, waves: int) -> None:
        super().__init__()
        self.first = _weights(waves, RADIAL_HIDDEN)
        self.elements = nn.Parameter(torch.randn(elements, RADIAL_HIDDEN) * 0.2)
        self.second = _weights(RADIAL_HIDDEN, RADIAL_FEATURES, gain=1.5)
        self.bias = nn.Parameter(torch.zeros(RADIAL_FEATURES))

    def forward(self, waves: Tensor, species: Tensor, pairs: Pairs) -> Tensor:
        by_atom = self.elements.index_select(0, species)
        by_pair = by_atom.index_select(0, pairs.i) + by_atom.index_select(0, pairs.j)
        return torch.addmm(self.bias, silu(torch.addmm(by_pair, waves, self.first)), self.second)


class Block(nn.Module):
    """One layer, on [n, 2C] scalars and on [M, n, C] features up to the ranks given."""

    ranks: Tensor

    def __init__(self, channels: int, received: int, passed: int) -> None:
        super().__init__()
        rank, width = PASSED_RANK if received else HIGHEST_RANK, 2 * channels
        self.passed = passed
        self.convolution, self.products = Convolution(received, rank), Products(rank, passed)
        paths = self.convolution.paths
        gain = 1.5 * math.sqrt((rank + 1) / paths)
        self.filters = _weights(RADIAL_FEATURES, paths * channels, gain=gain)
        self.mix = _weights(rank + 1, channels, width, gain=0.5)
        self.from_invariants = _weights(self.products.invariants * channels, width)
        self.from_scalars = _weights(width, width, gain=0.5)
        self.bias = nn.Parameter(torch.zeros(width))
        self.to_scalars = _weights(width, width, gain=0.7)
        if passed:
            self.to_gates = _weights(width, (1 + 2 * passed) * channels, gain=0.7)
            self.gate_bias = nn.Parameter(torch.zeros((1 + 2 * passed) * channels))
            self.to_features = _weights(passed + 1, channels, channels)
        self.register_buffer("ranks", torch.tensor(ranks_up_to(rank)), persistent=False)

    def forward(
        self, scalars: Tensor, features: Tensor, radial: Tensor, directions: Tensor, pairs: Pairs
    ) -> tuple[Tensor, Tensor]:
        fused = pairs.half is not None
        moments = self.convolution(features, radial @ self.filters, directions, pairs)
        invariants, *tensors = self.products(self._by_rank(moments, self.mix), fused)
        hidden = torch.addmm(self.bias, scalars, self.from_scalars)
        hidden = silu(torch.addmm(hidden, invariants, self.from_invariants))
        scalars = torch.addmm(scalars, hidden, self.to_scalars)
        if not self.passed:
            return scalars, features
        gates = torch.addmm(self.gate_bias, scalars, self.to_gates)
        new = self._by_rank(gate(gates, tensors[0], self.passed, fused), self.to_features)
        return scalars, new + features if len(new) == len(features) else new

    def _by_rank(self, features: Tensor, weights: Tensor) -> Tensor:
        """Mix the channels, with one matrix for all members of a rank."""
        return torch.bmm(features, weights.index_select(0, self.ranks[: len(features)]))


def _weights(*shape: int, gain: float = 1.0) -> nn.Parameter:
    """[..., inputs, outputs]. On small batches, a Linear's transposes would take time."""
    return nn.Parameter(torch.randn(shape) * (gain / math.sqrt(shape[-2])))
