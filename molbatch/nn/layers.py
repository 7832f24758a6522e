"""The layers that architectures share."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from molbatch.nn.inputs import PackedInputs, PaddedInputs
from molbatch.nn.outputs import correction_name
from molbatch.nn.potential import Potential


def dense(inputs: int, outputs: int, gain: float = 1.0, bias: bool = True) -> nn.Linear:
    """Return a linear layer that starts by multiplying the size of its input by `gain`."""
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.normal_(layer.weight, std=gain / math.sqrt(inputs))
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def cosine_cutoff(distances: Tensor, cutoff: float) -> Tensor:
    """Return Behler and Parrinello's envelope (2007), which falls smoothly to 0 at the cutoff."""
    return 0.5 * torch.cos(distances.clamp(max=cutoff) * (math.pi / cutoff)) + 0.5


class AtomEmbedding(nn.Module):
    """Each atom's first features: its element's, plus its molecule's charge and multiplicity.

    Gives [n, F] for packed inputs and [B, N, F] for padded ones. A neutral singlet adds nothing.
    """

    def __init__(self, model: Potential, features: int) -> None:
        super().__init__()
        self.elements = nn.Embedding(len(model.elements), features)
        self.state = None
        if model.uses_charge or model.uses_multiplicity:
            self.state = nn.Sequential(
                dense(2, features, bias=False), nn.SiLU(), dense(features, features, bias=False)
            )

    def forward(self, inputs: PackedInputs | PaddedInputs) -> Tensor:
        features = self.elements(inputs.species)
        if self.state is None:
            return features
        state = self.state(torch.stack([inputs.charge, inputs.multiplicity - 1], dim=1))
        if isinstance(inputs, PaddedInputs):
            return features + state.unsqueeze(1)
        return features + state.index_select(0, inputs.batch)


class Readout(nn.Module):
    """A small network for each of a model's targets, from [..., F] features to [...] values.

    Each source of labels after the first has one more, which starts at zero and corrects it.
    """

    def __init__(
        self, model: Potential, features: int, activation: type[nn.Module] = nn.SiLU
    ) -> None:
        super().__init__()
        hidden = max(features // 2, 1)
        self.names = list(model.targets)

        def make_heads(gain: float) -> nn.ModuleList:
            # No last bias: a loss on forces alone would leave it without a gradient.
            return nn.ModuleList(
                nn.Sequential(dense(features, hidden), activation(), dense(hidden, 1, gain, False))
                for _ in self.names
            )

        self.heads = make_heads(0.5)
        if len(model.fidelities) > 1:
            self.corrections = nn.ModuleList(make_heads(0.0) for _ in model.fidelities[1:])

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        heads = dict(zip(self.names, self.heads, strict=True))
        for source, further in enumerate(getattr(self, "corrections", ()), 1):
            names = (correction_name(name, source) for name in self.names)
            heads |= zip(names, further, strict=True)
        return {name: head(features).squeeze(-1) for name, head in heads.items()}
