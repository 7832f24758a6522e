"""PaiNN: Schütt, Unke and Gastegger, "Equivariant message passing for the prediction of tensorial
properties and molecular spectra", arXiv:2102.03150."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Unpack

import torch
from torch import Tensor, nn

from molbatch.checks import check_whole
from molbatch.geometry.neighbors import check_cutoff
from molbatch.nn.inputs import PackedInputs
from molbatch.nn.layers import AtomEmbedding, Readout, cosine_cutoff, dense
from molbatch.nn.operations import Pairs, sum_directed, sum_scalars, sum_vectors
from molbatch.nn.potential import CommonSettings, Potential

# Rounds off the tip of the norm, where symmetric sites such as methane's carbon sit.
_NORM_FLOOR = 1e-2


class PaiNN(Potential):
    """Message passing on scalar [n, F] and vector [n, 3, F] features.

    Args:
        elements: Atomic numbers or symbols.
        cutoff: In Å.
        features: F.
        layers: Rounds of message and update.
        radial: Radial basis functions.
        **common: As for `Potential`: targets, charge, multiplicity, zbl and so on.
    """

    built_in_name = "painn"

    def __init__(
        self,
        elements: Iterable[int | str],
        cutoff: float = 5.0,
        features: int = 128,
        layers: int = 3,
        radial: int = 20,
        **common: Unpack[CommonSettings],
    ) -> None:
        super().__init__(elements, check_cutoff(cutoff), **common)
        features, layers = check_whole("features", features), check_whole("layers", layers)
        radial = check_whole("radial", radial)
        self.radial = radial
        self.dipoles = [name for name, kind in self.targets.items() if kind == "dipole"]
        self.embedding = AtomEmbedding(self, features)
        self.messages = nn.ModuleList(
            Message(features, radial + 1, first=layer == 0) for layer in range(layers)
        )
        self.updates = nn.ModuleList(
            Update(features, last=layer == layers - 1 and not self.dipoles)
            for layer in range(layers)
        )
        self.readout = Readout(self, features)
        self.dipole_gates = nn.ModuleList(dense(features, features, 0.1) for _ in self.dipoles)

    @classmethod
    def training_defaults(cls, minutes: float | None) -> dict[str, float]:
        return {"features": 64, "radial": 7}

    def per_atom(self, inputs: PackedInputs) -> dict[str, Tensor]:
        pairs = Pairs.of(inputs, self.cutoff)
        basis = self._basis(pairs.distances)
        scalars, vectors = self.embedding(inputs), None
        for message, update in zip(self.messages, self.updates, strict=True):
            scalars, vectors = update(*message(scalars, vectors, pairs, basis))
        outputs = self.readout(scalars)
        for name, gate in zip(self.dipoles, self.dipole_gates, strict=True):
            outputs[f"{name}_vectors"] = (vectors * gate(scalars).unsqueeze(1)).mean(2)
        return outputs

    def _basis(self, distances: Tensor) -> Tensor:
        """Return the [P, radial + 1] functions sin(nπr/c)/r, and a constant for the filters' bias.

        The cutoff and the normalisation are applied here, where the rows are still short.
        """
        r = distances.unsqueeze(1)
        orders = torch.arange(1, self.radial + 1, dtype=r.dtype, device=r.device)
        envelope = cosine_cutoff(r, self.cutoff) * self.average_neighbors.rsqrt()
        bessel = torch.sin(r * (orders * (math.pi / self.cutoff)))
        return torch.cat([bessel * (envelope * (self.cutoff / 2) / r), envelope], dim=1)


class Message(nn.Module):
    """The message block of the paper's equations 7 and 8. The first has no vectors to pass on."""

    def __init__(self, features: int, radial: int, first: bool) -> None:
        super().__init__()
        self.parts = 2 if first else 3
        self.sender = nn.Sequential(
            dense(features, features), nn.SiLU(), dense(features, self.parts * features)
        )
        # Higher frequencies start small, so that the first forces are smooth. A layer is polynomial
        # in its messages, so they start at half size: larger ones blow up in dense clusters.
        sizes = nn.functional.normalize(
            torch.cat([1 / torch.arange(1, radial), torch.ones(1)]), dim=0
        )
        # [radial, F], and not a Linear's [F, radial], whose gradient takes twice as long on a CPU.
        self.filters = nn.ParameterList(
            torch.randn(radial, features) * sizes.unsqueeze(1) / 2 for _ in range(self.parts)
        )

    def forward(
        self, scalars: Tensor, vectors: Tensor | None, pairs: Pairs, basis: Tensor
    ) -> tuple[Tensor, Tensor]:
        sent = self.sender(scalars).chunk(self.parts, dim=1)
        scalars = scalars + sum_scalars(basis @ self.filters[0], sent[0], pairs=pairs)[0]
        (new,) = sum_directed(basis @ self.filters[1], pairs.directions, sent[1], pairs=pairs)
        new = new.unflatten(1, (3, -1))
        if vectors is None:
            return scalars, new
        gated = (vectors * sent[2].unsqueeze(1)).flatten(1)
        (passed,) = sum_vectors(basis @ self.filters[2], gated, pairs=pairs)
        return scalars, vectors + new + passed.view_as(vectors)


class Update(nn.Module):
    """The update block of the paper's equations 9 and 10. The last leaves the vectors alone."""

    def __init__(self, features: int, last: bool) -> None:
        super().__init__()
        self.parts = 2 if last else 3
        self.u = dense(features, features, bias=False)
        self.v = dense(features, features, bias=False)
        self.gates = nn.Sequential(
            dense(2 * features, features), nn.SiLU(), dense(features, self.parts * features, 0.5)
        )

    def forward(self, scalars: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        u, v = self.u(vectors), self.v(vectors)
        norms = ((v * v).sum(1) + _NORM_FLOOR).sqrt()
        gates = self.gates(torch.cat([scalars, norms], dim=1)).chunk(self.parts, dim=1)
        scalars = scalars + gates[0] + gates[1] * (u * v).sum(1)
        return scalars, vectors + gates[2].unsqueeze(1) * u if self.parts == 3 else vectors
