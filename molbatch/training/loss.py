"""The loss: for each label, a weighted mean of the errors over all training frames or atoms."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged import Batch, show_key
from molbatch.training.labels import Label
from molbatch.training.metrics import group_names
from molbatch.training.settings import TrainSettings


@dataclass
class Loss:
    """Errors of summed targets count per atom; those of further targets, against their spread.

    A batch's sums are divided by constants of the whole training set, not by its own counts. So
    an atom weighs the same in any batch, and the ranks' gradients need only be added.

    Attributes:
        weights: The weight of each label's term.
        spreads: What each label's errors are divided by; 1 if it has no entry.
        totals: Each label's sum of row weights over the training set.
    """

    settings: TrainSettings
    weights: dict[Label, float]
    spreads: dict[Label, float] = field(default_factory=dict)
    totals: dict[Label, float] = field(default_factory=dict)

    @property
    def labels(self) -> list[Label]:
        return list(self.weights)

    def __call__(self, predicted: Batch, batch: Batch) -> Tensor:
        """[] this batch's part of the loss: the parts of one epoch add up to the whole."""
        parts = [
            self.rows(label, predicted, batch).sum() * (weight / self.totals[label])
            for label, weight in self.weights.items()
        ]
        return sum(parts[1:], parts[0])

    def rows(self, label: Label, predicted: Batch, batch: Batch) -> Tensor:
        """[rows] weighted penalty of each frame or atom."""
        errors = label.errors(predicted, batch)
        if label.kind == "sum":
            errors = errors / batch.counts().clamp(min=1).unsqueeze(1)
        if label in self.spreads:
            errors = errors / self.spreads[label]
        penalties = errors.norm(dim=1) if self.settings.loss == "norm" else errors.square().sum(1)
        return penalties * self.row_weights(label, batch) if self.weight_keys() else penalties

    def row_weights(self, label: Label, batch: Batch) -> Tensor:
        """[rows] weight of each frame or atom; zero without the label, one without a weight."""
        settings, weights = self.settings, label.frames(batch).double()
        if settings.frame_weight_key:
            weights = weights * _weights_in(batch, (settings.frame_weight_key,))
        if settings.group_weights and settings.group_by:
            names = group_names(batch, settings.group_by)
            weights = weights * weights.new_tensor(
                [settings.group_weights.get(n, 1) for n in names]
            )
        weights = label.spread(batch, weights)
        if settings.atom_weight_key and label.per_atom:
            weights = weights * _weights_in(batch, ("atoms", settings.atom_weight_key))
        return weights

    def weight_keys(self) -> list[Key]:
        """The fields that weights are read from."""
        settings, keys = self.settings, list[Key]()
        if settings.frame_weight_key:
            keys.append((settings.frame_weight_key,))
        if settings.atom_weight_key:
            keys.append(("atoms", settings.atom_weight_key))
        if settings.group_weights and settings.group_by:
            keys.append((settings.group_by,))
        return keys

    def non_finite_frames(self, predicted: Batch, batch: Batch) -> Tensor:
        """[B] which frames have a loss that is not a number."""
        faults = [
            label.frames_with(batch, ~self.rows(label, predicted, batch).isfinite())
            for label in self.weights
        ]
        return torch.stack(faults).any(0)


def _weights_in(batch: Batch, key: Key) -> Tensor | float:
    if key not in batch.fields:
        return 1.0
    values, held = batch.column(key).double(), batch.present(key)
    if values.numel() != len(values):
        raise MolbatchError(f"The weights in {show_key(key)} must be one number each.")
    return torch.where(held[batch.batch_ids()] if key[0] == "atoms" else held, values.flatten(), 1)
