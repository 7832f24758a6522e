"""The layers that architectures share."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from molbatch.nn.charges import charges_of
from molbatch.nn.inputs import PackedInputs, PaddedInputs
from molbatch.nn.outputs import correction_name
from molbatch.nn.potential import Potential
from molbatch.nn.terms import ELECTRONEGATIVITY, has_electrostatics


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
        if model.uses_charge or model.uses_multiplicity or charges_of(model):
            self.state = nn.Sequential(
                dense(2, features, bias=False), nn.SiLU(), dense(features, features, bias=False)
            )

    def forward(self, inputs: PackedInputs | PaddedInputs) -> Tensor:
        features = self.elements(inputs.species)
        if self.state is None:
            return features
        if inputs.charge.ndim > 1:  # With local charges, a built-in model gets each atom's share.
            return features + self.state(torch.cat([inputs.charge, inputs.multiplicity - 1], -1))
        state = self.state(torch.stack([inputs.charge, inputs.multiplicity - 1], dim=1))
        if isinstance(inputs, PaddedInputs):
            return features + state.unsqueeze(1)
        return features + state.index_select(0, inputs.batch)


class Readout(nn.Module):
    """A small network for each of a model's targets, from [..., F] features to [...] values.

    Each source of labels after the first has one more, which starts at zero and corrects it.
    With electrostatics, another gives each atom's "electronegativity".
    """

    def __init__(
        self, model: Potential, features: int, activation: type[nn.Module] = nn.SiLU
    ) -> None:
        super().__init__()
        hidden = max(features // 2, 1)
        self.names = list(model.targets)

        def make_head(gain: float) -> nn.Module:
            # No last bias: a loss on forces alone would leave it without a gradient.
            layers = dense(features, hidden), activation(), dense(hidden, 1, gain, False)
            return nn.Sequential(*layers)

        def make_heads(gain: float) -> nn.ModuleList:
            return nn.ModuleList(make_head(gain) for _ in self.names)

        self.heads = make_heads(0.5)
        if len(model.fidelities) > 1:
            self.corrections = nn.ModuleList(make_heads(0.0) for _ in model.fidelities[1:])
        if has_electrostatics(model):
            self.electronegativity = make_head(0.0)

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        heads = dict(zip(self.names, self.heads, strict=True))
        for source, further in enumerate(getattr(self, "corrections", ()), 1):
            names = (correction_name(name, source) for name in self.names)
            heads |= zip(names, further, strict=True)
        if hasattr(self, "electronegativity"):
            heads.setdefault(ELECTRONEGATIVITY, self.electronegativity)
        return {name: head(features).squeeze(-1) for name, head in heads.items()}
