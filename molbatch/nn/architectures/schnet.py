"""SchNet: Schütt et al., "SchNet: a deep learning architecture for molecules and materials",
arXiv:1712.06113, with a cosine cutoff on the filters."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Literal, Unpack

import torch
from torch import Tensor, nn

from molbatch.checks import check_whole
from molbatch.errors import MolbatchError
from molbatch.geometry.neighbors import check_cutoff
from molbatch.nn.inputs import PackedInputs, PaddedInputs
from molbatch.nn.layers import AtomEmbedding, Readout, cosine_cutoff, dense
from molbatch.nn.operations import Pairs, sum_scalars
from molbatch.nn.potential import CommonSettings, Potential

Convolution = Callable[[Tensor, Tensor], Tensor]


class SchNet(Potential):
    """Continuous-filter convolutions of scalar features.

    Args:
        elements: Atomic numbers or symbols.
        cutoff: In Å.
        features: Features an atom, and filters a pair.
        layers: Interaction blocks.
        radial: Gaussians between 0 and the cutoff.
        form: "packed" or "padded". Both have the same weights and give the same answers, so
            `model.form` may be changed at any time.
        **common: As for `Potential`: targets, charge, multiplicity, zbl and so on.
    """

    built_in_name = "schnet"

    def __init__(
        self,
        elements: Iterable[int | str],
        cutoff: float = 5.0,
        features: int = 128,
        layers: int = 3,
        radial: int = 25,
        form: Literal["packed", "padded"] = "packed",
        **common: Unpack[CommonSettings],
    ) -> None:
        super().__init__(elements, check_cutoff(cutoff), **common)
        features, layers = check_whole("features", features), check_whole("layers", layers)
        radial = check_whole("radial", radial)
        if form not in ("packed", "padded"):
            raise MolbatchError(f"The form must be 'packed' or 'padded', not {form!r}.")
        self.form, self.radial = form, radial
        self.embedding = AtomEmbedding(self, features)
        self.interactions = nn.ModuleList(Interaction(features, radial) for _ in range(layers))
        self.readout = Readout(self, features, ShiftedSoftplus)

    @classmethod
    def training_defaults(cls, minutes: float | None) -> dict[str, float]:
        return {"features": 64}

    def per_atom(self, inputs: PackedInputs | PaddedInputs) -> dict[str, Tensor]:
        distances, convolve = (
            _padded_convolution(inputs)
            if isinstance(inputs, PaddedInputs)
            else _packed_convolution(inputs, self.cutoff)
        )
        r = distances.unsqueeze(-1)
        spacing = self.cutoff / max(self.radial - 1, 1)
        centres = torch.arange(self.radial, dtype=r.dtype, device=r.device)
        # The far tails would be denormal numbers, which are very slow on a CPU.
        gaussians = torch.exp(-0.5 * (r / spacing - centres).square().clamp(max=70.0))
        envelope = cosine_cutoff(r, self.cutoff) * self.average_neighbors.rsqrt()
        features = self.embedding(inputs)
        for interaction in self.interactions:
            features = features + interaction(features, gaussians, envelope, convolve)
        return self.readout(features)


def _packed_convolution(inputs: PackedInputs, cutoff: float) -> tuple[Tensor, Convolution]:
    pairs = Pairs.of(inputs, cutoff)
    return pairs.distances, lambda filters, x: sum_scalars(filters, x, pairs=pairs)[0]


def _padded_convolution(inputs: PaddedInputs) -> tuple[Tensor, Convolution]:
    size, width, _ = inputs.j.shape
    starts = torch.arange(size, device=inputs.j.device) * width
    senders = (inputs.j + starts[:, None, None]).flatten()

    def convolve(filters: Tensor, features: Tensor) -> Tensor:
        sent = features.flatten(0, 1).index_select(0, senders).view_as(filters)
        return (filters * sent * inputs.pair_mask.unsqueeze(3)).sum(2)

    return inputs.vectors.norm(dim=3), convolve


class ShiftedSoftplus(nn.Module):
    """Computes ln(eˣ/2 + 1/2), which is 0 at 0."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.softplus(x) - math.log(2)


class Interaction(nn.Module):
    def __init__(self, features: int, radial: int) -> None:
        super().__init__()
        self.sender = dense(features, features, bias=False)
        self.filters = nn.Sequential(
            dense(radial, features, gain=math.sqrt(radial) / 2),
            ShiftedSoftplus(),
            dense(features, features, gain=2.0),
        )
        self.receiver = nn.Sequential(
            dense(features, features), ShiftedSoftplus(), dense(features, features)
        )

    def forward(
        self, features: Tensor, gaussians: Tensor, envelope: Tensor, convolve: Convolution
    ) -> Tensor:
        return self.receiver(convolve(self.filters(gaussians) * envelope, self.sender(features)))
