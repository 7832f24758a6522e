"""The loss: for each target, a weighted mean of the errors over all training frames or atoms."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import DATASET_INDEX, Key
from molbatch.nn.fields import show_gaps
from molbatch.nn.targets import ENERGY_AND_DERIVATIVES, Target
from molbatch.ragged import Batch, Layout, as_layout, show_key
from molbatch.ragged.columns import along_rows
from molbatch.training.frames import group_names, name_frames
from molbatch.training.settings import TrainSettings

LossFunction: TypeAlias = Callable[[Any, Any], Tensor | Mapping[str, Tensor]]
"""A function of the predictions and the batch, both in the layout asked for."""


@dataclass(frozen=True)
class RowWeights:
    """How much each target counts, and each of its frames or atoms, as the settings say."""

    settings: TrainSettings

    def __call__(self, target: Target, batch: Batch) -> Tensor:
        """Return each row's weight. It is zero without the label, and one without a weight."""
        if (known := _weights_key(target)) in batch.fields:
            return batch.column(known)
        weights = target.to_rows(batch, target.is_labelled(batch) * self.of_frames(batch))
        if self.settings.atom_weight_key and target.per_atom:
            weights = weights * _read_weights(batch, ("atoms", self.settings.atom_weight_key))
        return weights

    def of_frames(self, batch: Batch) -> Tensor:
        """Return [B] each frame's own weight times that of its group."""
        settings = self.settings
        weights = torch.ones(batch.size, dtype=torch.float64, device=batch.device)
        if settings.frame_weight_key:
            weights = weights * _read_weights(batch, (settings.frame_weight_key,))
        if settings.group_weights and settings.group_by:
            names = group_names(batch, settings.group_by)
            weights = weights * weights.new_tensor(
                [settings.group_weights.get(n, 1) for n in names]
            )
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
            weight = getattr(self.settings, f"{target.name}_weight")
            return 1.0 if weight is None else weight  # It is chosen once the references are known.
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
    def names(self) -> list[str]:
        """The names of the terms."""
        return [target.name for target in self.totals]

    def keys(self, available: list[Key]) -> list[Key]:
        """Return the keys of the labels and weights that the loss reads."""
        return [*(target.key for target in self.totals), *self.weights.keys()]

    def with_weights(self, batch: Batch) -> Batch:
        """Return a batch that holds its rows' weights, since finding them reads values."""
        targets = self.totals if self.weights.keys() else ()
        return batch.with_fields({_weights_key(t): self.weights(t, batch) for t in targets})

    def step_terms(self, predicted: Batch, batch: Batch, steps: int, ranks: int) -> Tensor:
        """Return a batch's [terms], whose sum over the ranks is an estimate of the whole loss."""
        parts = [
            self.rows(target, predicted, batch).sum() * (self.weights.of_target(target) / total)
            for target, total in self.totals.items()
        ]
        return torch.stack(parts) * steps

    def sums(self, predicted: Batch, batch: Batch) -> Tensor:
        """Return [terms, 2] sums for a part of the held-out frames, whose ratio is each term."""
        sums = torch.zeros(len(self.totals), 2, dtype=torch.float64, device=batch.device)
        for term, target in zip(sums, self.totals, strict=True):
            if target.key in batch.fields and target.key in predicted.fields:
                term[0] = self.rows(target, predicted, batch).sum() * self.weights.of_target(target)
                term[1] = self.weights(target, batch).sum()
        return sums

    def rows(self, target: Target, predicted: Batch, batch: Batch) -> Tensor:
        """Return the [rows] weighted penalty of each frame or atom."""
        squared = self.weights.settings.loss == "squared"
        if self.weights.settings.atom_weight_key and target.per_atom:
            # An atom of weight zero may have any label, and zero times NaN is NaN.
            labels, counted = batch.column(target.key), self.weights(target, batch) != 0
            labels = labels.where(along_rows(counted, labels), 0)
            batch = batch.with_fields({target.key: labels}, presence=batch.presence)
        penalties = target.penalty(predicted, batch, self.spreads.get(target.name), squared)
        return penalties * self.weights(target, batch) if self.weights.keys() else penalties

    def non_finite_frames(self, predicted: Batch, batch: Batch) -> Tensor:
        """Return [B] whether each frame has a loss that is not a number."""
        faults = [
            target.to_frames(batch, ~self.rows(target, predicted, batch).isfinite())
            for target in self.totals
        ]
        return torch.stack([*faults, torch.zeros_like(batch.counts(), dtype=torch.bool)]).any(0)


@dataclass(kw_only=True)
class OwnLoss(Loss):
    """A user's function of the predictions and the batch, which gives a mean over that batch.

    Attributes:
        layout: The layout in which it gets both.
    """

    function: LossFunction
    layout: Layout
    _names: list[str] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return self._names

    def keys(self, available: list[Key]) -> list[Key]:
        return [key for key in available if key[0] not in ("pairs", DATASET_INDEX[0])]

    def step_terms(self, predicted: Batch, batch: Batch, steps: int, ranks: int) -> Tensor:
        return self.compute(predicted, batch) / ranks

    def sums(self, predicted: Batch, batch: Batch) -> Tensor:
        terms = self.compute(predicted, batch)
        return torch.stack([terms, torch.ones_like(terms)], 1) * batch.size

    def compute(self, predicted: Batch, batch: Batch) -> Tensor:
        """Return the function's [terms]. Its first call fixes their names."""
        zero = torch.zeros((), dtype=torch.float64, device=batch.device)
        if not batch.size:  # A rank's share of the last step may be empty.
            return zero.expand(len(self._names))
        batch = show_gaps(batch, [target.key for target in self.totals if target.is_class])
        result = self.function(as_layout(predicted, self.layout), as_layout(batch, self.layout))
        terms = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if not terms or not all(isinstance(t, Tensor) and t.numel() == 1 for t in terms.values()):
            raise MolbatchError(
                "loss= must return a tensor of one number, or a dict of such terms by name. Take "
                "the mean over the batch."
            )
        self._names = self._names or list(terms)
        if unknown := terms.keys() - set(self._names):
            raise MolbatchError(
                f"loss= returned the term {min(unknown)!r} for some batches only. Return it for "
                "all, as zero where it does not apply."
            )
        return torch.stack([terms.get(name, zero).reshape(()).double() for name in self._names])


def _weights_key(target: Target) -> Key:
    return (*target.key[:-1], f"weights of {target.name} in the loss")


def _read_weights(batch: Batch, key: Key) -> Tensor:
    weights = batch.column_or(key, torch.ones((), dtype=torch.float64, device=batch.device))
    if weights.ndim and weights.numel() != len(weights):
        raise MolbatchError(f"The weights in {show_key(key)} must be one number each.")
    return weights.flatten()
