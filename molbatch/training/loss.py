"""The loss: for each target, a weighted mean of the errors over all training frames or atoms."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.nn.targets import ENERGY_AND_DERIVATIVES, Target
from molbatch.ragged import Batch, show_key
from molbatch.training.frames import group_names, name_frames
from molbatch.training.settings import TrainSettings


@dataclass(frozen=True)
class RowWeights:
    """How much each target counts, and each of its frames or atoms, as the settings say."""

    settings: TrainSettings

    def __call__(self, target: Target, batch: Batch) -> Tensor:
        """Return each row's weight. It is zero without the label, and one without a weight."""
        settings, weights = self.settings, target.is_labelled(batch).double()
        if settings.frame_weight_key:
            weights = weights * _read_weights(batch, (settings.frame_weight_key,))
        if settings.group_weights and settings.group_by:
            names = group_names(batch, settings.group_by)
            weights = weights * weights.new_tensor(
                [settings.group_weights.get(n, 1) for n in names]
            )
        weights = target.to_rows(batch, weights)
        if settings.atom_weight_key and target.per_atom:
            weights = weights * _read_weights(batch, ("atoms", settings.atom_weight_key))
        return weights

    def keys(self) -> list[Key]:
        """Return the fields that weights are read from."""
        settings, keys = self.settings, list[Key]()
        if settings.frame_weight_key:
            keys.append((settings.frame_weight_key,))
        if settings.atom_weight_key:
            keys.append(("atoms", settings.atom_weight_key))
        if settings.group_weights and settings.group_by:
            keys.append((settings.group_by,))
        return keys

    def of_target(self, target: Target) -> float:
        """Return the weight of a target's whole term."""
        if target in ENERGY_AND_DERIVATIVES:
            return getattr(self.settings, f"{target.name}_weight")
        return (self.settings.target_weights or {}).get(target.name, 1.0)

    def total(self, target: Target, batch: Batch) -> float:
        """Return the sum of a batch's row weights, and refuse any that is not a valid weight."""
        if not self.of_target(target):
            return 0.0
        weights = self(target, batch)
        if (wrong := ~(weights.isfinite() & (weights >= 0))).any():
            raise MolbatchError(
                f"A weight in {' or '.join(map(show_key, self.keys()))} is negative or not finite "
                f"in {name_frames(batch, target.to_frames(batch, wrong))}. Correct it."
            )
        return float(weights.sum())


@dataclass
class Loss:
    """Errors of extensive targets count per atom, and those of further ones against their spread.

    A batch's sums are divided by constants of the whole training set, not by its own counts. So
    an atom weighs the same in any batch, and the ranks' gradients need only be added.

    Attributes:
        totals: Each trained target's sum of row weights over the training set.
        spreads: What each target's errors are divided by, by its name; 1 if it has no entry.
    """

    weights: RowWeights
    totals: dict[Target, float]
    spreads: dict[str, float] = field(default_factory=dict)

    @property
    def targets(self) -> list[Target]:
        return list(self.totals)

    @property
    def keys(self) -> list[Key]:
        """The keys of the labels and weights that the loss reads."""
        return [*(target.key for target in self.totals), *self.weights.keys()]

    def __call__(self, predicted: Batch, batch: Batch) -> Tensor:
        """Return this batch's part of the loss. The parts of one epoch add up to the whole."""
        parts = [
            self.rows(target, predicted, batch).sum() * (self.weights.of_target(target) / total)
            for target, total in self.totals.items()
        ]
        return sum(parts[1:], parts[0])

    def rows(self, target: Target, predicted: Batch, batch: Batch) -> Tensor:
        """Return the [rows] weighted penalty of each frame or atom."""
        errors = target.intensive(target.errors(predicted, batch), batch)
        if target.name in self.spreads:
            errors = errors / self.spreads[target.name]
        penalties = target.penalty(errors, squared=self.weights.settings.loss == "squared")
        return penalties * self.weights(target, batch) if self.weights.keys() else penalties

    def non_finite_frames(self, predicted: Batch, batch: Batch) -> Tensor:
        """Return [B] whether each frame has a loss that is not a number."""
        faults = [
            target.to_frames(batch, ~self.rows(target, predicted, batch).isfinite())
            for target in self.totals
        ]
        return torch.stack(faults).any(0)


def _read_weights(batch: Batch, key: Key) -> Tensor:
    weights = batch.column_or(key, torch.ones((), dtype=torch.float64, device=batch.device))
    if weights.ndim and weights.numel() != len(weights):
        raise MolbatchError(f"The weights in {show_key(key)} must be one number each.")
    return weights.flatten()
