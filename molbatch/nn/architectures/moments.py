"""Many-body messages from the angular moments of each atom's neighbours.

Messages couple a sender's features with the direction to it, as in NequIP (Batzner et al.,
arXiv:2101.03164). Products of their sums give higher body order, as in moment tensor potentials
(Shapeev, arXiv:1512.06054) and MACE (Batatia et al., arXiv:2206.07697). They are taken as products
of functions on the sphere, as in the Gaunt tensor product (Luo et al., arXiv:2401.10216).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from itertools import chain
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.nn import functional

from molbatch.checks import check_whole
from molbatch.geometry.neighbors import check_cutoff
from molbatch.nn.equivariant import (
    BoundedProducts,
    Convolution,
    DampedBasis,
    Gate,
    PairBasis,
    Products,
)
from molbatch.nn.fusion.recording import Traced, run_recorded
from molbatch.nn.fusion.tapes import ATOMS, PAIRS, WEIGHTS
from molbatch.nn.harmonics import MAX_DEGREE, degrees_up_to, to_symmetric_tensor
from molbatch.nn.inputs import PackedInputs
from molbatch.nn.layers import AtomEmbedding, Readout
from molbatch.nn.operations import Pairs
from molbatch.nn.pointwise import SiLU, add_ends, pair_silu, scale_rows, silu
from molbatch.nn.potential import CommonSettings, Potential
from molbatch.nn.targets import KINDS

# The highest degree between layers, and of the moments after the first.
PASSED_DEGREE = 2
RADIAL_HIDDEN, RADIAL_FEATURES = 64, 32
# No target can have this name.
_FEATURES = "atoms"


class Moments(Potential):
    """Multiplies moments up to degree 3 to third order, and passes degrees up to 2 between layers.

    Args:
        elements: Atomic numbers or symbols.
        cutoff: In Å.
        features: Channels of each moment. Atoms have twice as many scalar features.
        layers: Rounds of message and update.
        radial: Radial basis functions.
        revision: 2 is the quicker and more accurate, and is what `mb.train` builds. 1 is the
            default here, so that weights saved from a `state_dict` fit.
        **common: As for `Potential`: targets, charge, multiplicity, zbl and so on.
    """

    built_in_name = "moments"
    _has_tape = True

    def __init__(
        self,
        elements: Iterable[int | str],
        cutoff: float = 5.0,
        features: int = 32,
        layers: int = 2,
        radial: int = 8,
        *,
        revision: int = 1,
        **common: Unpack[CommonSettings],
    ) -> None:
        super().__init__(elements, check_cutoff(cutoff), **common)
        features, layers = check_whole("features", features), check_whole("layers", layers)
        radial = check_whole("radial", radial)
        self.radial, is_first = radial, check_whole("revision", revision, below=3) == 1
        self._basis = (PairBasis if is_first else DampedBasis)(radial)
        self.dipoles = [name for name, kind in self.targets.items() if kind == "dipole"]
        self.embedding = AtomEmbedding(self, 2 * features)
        self.sender = _draw_weights(2 * features, features)
        self.radial_network = (RadialNetwork if is_first else RadialLayer)(
            len(self.elements), radial
        )
        shapes = {name: KINDS[kind].output_shape for name, kind in self.targets.items()}
        last = max(bool(self.dipoles), *map(len, shapes.values()), 0)
        degrees = [0, *[PASSED_DEGREE] * (layers - 1), int(last)]
        self.blocks = nn.ModuleList(
            Block(features, degrees[k], degrees[k + 1], revision) for k in range(layers)
        )
        self.readout = Readout(self, 2 * features, SiLU)
        self.dipole_weights = nn.ParameterList(
            _draw_weights(features, 1, gain=0.3) for _ in self.dipoles
        )
        self.blocks[-1].adds_to_input = False  # type: ignore[assignment]
        if shaped := {name: shape for name, shape in shapes.items() if shape}:
            self.equivariant_readout = EquivariantReadout(shaped, features)

    @classmethod
    def training_defaults(cls, minutes: float | None) -> dict[str, float]:
        return {"revision": 2, "learning_rate": 5e-3}

    def per_atom(self, inputs: PackedInputs) -> dict[str, Tensor]:
        pairs = Pairs.of(inputs, self.cutoff)
        elements = self.radial_network.elements.index_select(0, inputs.species)
        scale = (2 * self.average_neighbors.rsqrt()).to(elements.dtype).view(1, 1)
        arguments = {
            PAIRS: [pairs.scaled_vectors],
            ATOMS: [self.embedding(inputs), elements],
            WEIGHTS: [scale],
        }
        network, outputs = functools.partial(self._pass_messages, pairs), None
        if pairs.half is not None and pairs.backend == "loops":
            outputs = run_recorded(self, self._network_parts(), network, pairs.half, arguments)
        outputs = outputs or network(*chain(*arguments.values()))
        features = outputs.pop(_FEATURES, scale)
        for name, weights in zip(self.dipoles, self.dipole_weights, strict=True):
            outputs[f"{name}_vectors"] = (features[1:4] @ weights).squeeze(2).T
        if "equivariant_readout" in self._modules:
            outputs |= self.equivariant_readout(outputs, features)
        return outputs

    def _network_parts(self) -> list[nn.Module]:
        return [self._basis, self.radial_network, self.blocks, self.readout]

    def _energy_parts(self) -> list[nn.Module] | None:
        is_own = type(self).per_atom is Moments.per_atom and "per_atom" not in vars(self)
        if not is_own or self.requires or getattr(self.embedding, "state", True) is not None:
            return None
        return [*self._network_parts(), self.embedding]

    def _trace_energies(self, vectors: Tensor, one_hot: Tensor, filter_scale: Tensor) -> Tensor:
        tables = self.embedding.elements.weight, self.radial_network.elements
        scalars, elements = (one_hot @ table for table in tables)
        return self._pass_messages(None, vectors, scalars, elements, filter_scale)["energy"]

    def _pass_messages(
        self,
        pairs: Pairs | None,
        vectors: Tensor,
        scalars: Tensor,
        elements: Tensor,
        scale: Tensor,
    ) -> dict[str, Tensor]:
        """Return the scalar outputs, and the last features if any target is made from them."""
        features = (scalars @ self.sender).unsqueeze(0)
        angular, bessel, envelope = self._basis(vectors)
        radial = self.radial_network(bessel, elements, envelope @ scale, pairs)
        for block in self.blocks:
            scalars, features = block(scalars, features, radial, angular, pairs)
        return self.readout(scalars) | ({_FEATURES: features} if block.passed else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_basis" in self._modules:
            return
        # A pickle from the first release has the same weights, but older operations.
        self._basis = PairBasis(self.radial)
        for block in state["_modules"]["blocks"]:
            sent, degree = block.convolution.sent, block.convolution.summed
            block.convolution = Convolution(sent, degree)
            block.products, block.gate = Products(degree, block.passed), Gate(block.passed or 1)
            block.register_buffer("degrees", block.ranks, persistent=False)
        self.to(self.device)


class EquivariantReadout(nn.Module):
    """Turns the scalar outputs of some targets into [n, 3] vectors or [n, 3, 3] tensors.

    A vector is a mixture of the features of degree 1, which the scalar stretches. A tensor is the
    scalar times the identity, plus a mixture of the features of degree 2, plus an outer product of
    two vectors, which gives it an antisymmetric part.
    """

    def __init__(self, shapes: dict[str, tuple[int, ...]], channels: int) -> None:
        super().__init__()
        self.shapes = shapes
        self.weights = nn.ParameterList(
            _draw_weights(channels, 1 if len(shape) == 1 else 3, gain=0.3)
            for shape in shapes.values()
        )

    def forward(self, scalars: dict[str, Tensor], features: Tensor) -> dict[str, Tensor]:
        outputs = {}
        for (name, shape), weights in zip(self.shapes.items(), self.weights, strict=True):
            mixed, scalar = (features @ weights).permute(2, 1, 0), scalars[name].unsqueeze(1)
            if len(shape) == 1:
                outputs[name] = mixed[0, :, 1:4] * (1 + scalar)
                continue
            outer = mixed[1, :, 1:4].unsqueeze(2) * mixed[2, :, 1:4].unsqueeze(1)
            outputs[name] = outer + to_symmetric_tensor(scalar[:, 0], mixed[0, :, 4:9])
        return outputs


class RadialNetwork(nn.Module):
    """Gives [P, RADIAL_FEATURES] functions of a pair's distance and elements, for all layers."""

    def __init__(self, elements: int, bessel: int) -> None:
        super().__init__()
        self.first = _draw_weights(bessel, RADIAL_HIDDEN)
        self.elements = nn.Parameter(torch.randn(elements, RADIAL_HIDDEN) * 0.2)
        self.second = _draw_weights(RADIAL_HIDDEN, RADIAL_FEATURES, gain=1.5)
        self.bias = nn.Parameter(torch.zeros(RADIAL_FEATURES))

    def forward(
        self, bessel: Tensor, elements: Tensor, envelope: Tensor, pairs: Pairs | None
    ) -> Tensor:
        """Return the functions, from the Bessel basis and each atom's row of `elements`."""
        hidden = silu(torch.addmm(add_ends(elements, pairs), bessel, self.first))
        return scale_rows(torch.addmm(self.bias, hidden, self.second), envelope)


class RadialLayer(nn.Module):
    """A `RadialNetwork` without its second matrix, which the filters' own can stand for."""

    def __init__(self, elements: int, bessel: int) -> None:
        super().__init__()
        self.first = _draw_weights(bessel, RADIAL_FEATURES)
        self.elements = nn.Parameter(torch.randn(elements, RADIAL_FEATURES) * 0.2)

    def forward(
        self, bessel: Tensor, elements: Tensor, envelope: Tensor, pairs: Pairs | None
    ) -> Tensor:
        return pair_silu(bessel @ self.first, elements, envelope, pairs)


class Block(nn.Module):
    """One layer, on [n, 2C] scalars and on [M, n, C] features up to the degrees given."""

    degrees: Tensor
    # The last block does not, so that a tensor added in fine-tuning leaves a dipole as it was.
    adds_to_input = True

    def __init__(self, channels: int, received: int, passed: int, revision: int) -> None:
        super().__init__()
        degree, width = PASSED_DEGREE if received else MAX_DEGREE, 2 * channels
        self.passed = passed
        self.convolution = Convolution(received, degree)
        # An unbounded mean of features would grow by a factor in each layer, on unfamiliar atoms.
        self.products = (BoundedProducts if received and revision > 1 else Products)(degree, passed)
        paths = len(self.convolution.paths)
        gain = 1.5 * math.sqrt((degree + 1) / paths)
        self.filters = _draw_weights(RADIAL_FEATURES, paths * channels, gain=gain)
        if revision > 1:
            # With a matrix for each path, SOAP has no side of several hundred to decompose.
            by_path = 1.5 * self.filters.detach().T.reshape(paths, channels, RADIAL_FEATURES)
            self.filters = nn.Parameter(by_path.contiguous())
            if received:
                self.mix_own = _draw_weights(degree + 1, channels, width, gain=0.3)
        self.mix = _draw_weights(degree + 1, channels, width, gain=0.5)
        self.from_invariants = _draw_weights(self.products.invariants * channels, width)
        self.from_scalars = _draw_weights(width, width, gain=0.5)
        self.bias = nn.Parameter(torch.zeros(width))
        self.to_scalars = _draw_weights(width, width, gain=0.7)
        if passed:
            self.gate = Gate(passed)
            self.to_gates = _draw_weights(width, (1 + 2 * passed) * channels, gain=0.7)
            self.gate_bias = nn.Parameter(torch.zeros((1 + 2 * passed) * channels))
            self.to_features = _draw_weights(passed + 1, channels, channels)
        self.register_buffer("degrees", torch.tensor(degrees_up_to(degree)), persistent=False)

    def forward(
        self,
        scalars: Tensor,
        features: Tensor,
        radial: Tensor,
        angular: Tensor,
        pairs: Pairs | None,
    ) -> tuple[Tensor, Tensor]:
        (moments,) = self.convolution(self._make_filters(radial), angular, features, pairs=pairs)
        mixed = self._per_degree(moments, self.mix)
        if "mix_own" in self._parameters:
            mixed = mixed + self._per_degree(features, self.mix_own)
        invariants, *tensors = self.products(mixed)
        hidden = torch.addmm(self.bias, scalars, self.from_scalars)
        hidden = silu(torch.addmm(hidden, invariants, self.from_invariants))
        scalars = torch.addmm(scalars, hidden, self.to_scalars)
        if not self.passed:
            return scalars, features
        gates = torch.addmm(self.gate_bias, scalars, self.to_gates)
        new = self._per_degree(self.gate(gates, *tensors)[0], self.to_features)
        return scalars, new + features if self.adds_to_input and len(new) == len(features) else new

    def _make_filters(self, radial: Tensor) -> Tensor:
        if self.filters.ndim == 2:
            return radial @ self.filters
        is_traced = isinstance(radial, Traced)  # A tape takes a stack as one tall matrix.
        return functional.linear(radial, self.filters if is_traced else self.filters.flatten(0, 1))

    def _per_degree(self, features: Tensor, weights: Tensor) -> Tensor:
        """Mix the channels, with one matrix for all components of a degree."""
        if isinstance(features, Traced):
            return features.multiply(weights, matrices=degrees_up_to(MAX_DEGREE)[: len(features)])
        return torch.bmm(features, weights.index_select(0, self.degrees[: len(features)]))


def _draw_weights(*shape: int, gain: float = 1.0) -> nn.Parameter:
    """Return [..., inputs, outputs] weights. A Linear's transposes would slow small batches."""
    return nn.Parameter(torch.randn(shape) * (gain / math.sqrt(shape[-2])))
