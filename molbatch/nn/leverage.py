"""How far an atom's last features lie from those in training, and the force error that implies."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from molbatch.nn.potential import Potential

# The module's name in a model, and so the prefix of its tensors in model files.
LEVERAGE = "_leverage"


class Leverage(nn.Module):
    """This holds the spread of each element's features over the training atoms.

    An atom's leverage, 1/N + (φ − μ)ᵀ S⁻¹ (φ − μ), is the variance that a linear last layer leaves
    in its prediction. Here N atoms of its element had features φ with the mean μ and the scatter
    matrix S. A calibrated power of it, times a scale, is the expected error of the atom's force.

    Attributes:
        counts: [E] N.
        means: [E, F] μ.
        whitening: [E, F, F] a matrix W with W Wᵀ = S⁻¹.
        scales: [E] in eV/Å.
        power: It is 1/2 for a linear model. A network's errors grow faster.
        weight_sizes: The `measure_weights` of the model when this was fitted.
    """

    counts: Tensor
    means: Tensor
    whitening: Tensor
    scales: Tensor
    power: Tensor
    weight_sizes: Tensor

    def __init__(self, model: Potential, features: int) -> None:
        super().__init__()
        elements = len(model.elements)
        self.register_buffer("counts", torch.zeros(elements, dtype=torch.long))
        self.register_buffer("means", torch.zeros(elements, features))
        self.register_buffer("whitening", torch.zeros(elements, features, features))
        self.register_buffer("scales", torch.ones(elements))
        self.register_buffer("power", torch.tensor(0.5))
        self.register_buffer("weight_sizes", measure_weights(model))

    def whiten(self, features: Tensor, species: Tensor) -> Tensor:
        """Return [n, F] features in coordinates whose squared length is their leverage less 1/N."""
        whitened = features - self.means[species]
        for element in species.unique().tolist():
            rows = species == element
            whitened[rows] = whitened[rows] @ self.whitening[element]
        return whitened

    def forward(self, features: Tensor, species: Tensor) -> Tensor:
        """Return [n] expected force errors in eV/Å, infinite for an element that had no atom."""
        leverage = self.whiten(features, species).square().sum(1) + 1 / self.counts[species]
        return self.scales[species] * leverage**self.power


def measure_weights(model: Potential) -> Tensor:
    """Return the length of each of a model's weight tensors, which any training changes."""
    return torch.stack([weights.detach().norm() for weights in model.parameters()])


def leverage_of(model: Potential) -> Leverage | None:
    """Return what `fit_uncertainty` gave a model, or None."""
    leverage = model._modules.get(LEVERAGE)
    return leverage if isinstance(leverage, Leverage) else None


def set_leverage(model: Potential, features: int | None) -> None:
    """Give a model a blank leverage for so many features, or with None take its own away."""
    model._modules.pop(LEVERAGE, None)
    if features is not None:
        with torch.inference_mode(False):
            leverage = Leverage(model, features).to(model.device, model.dtype)
        model.add_module(LEVERAGE, leverage.train(model.training))
