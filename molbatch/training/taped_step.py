"""A training step on a force tape, from frames that were prepared once.

It gives the gradient that `Loss.step_terms` and autograd give, with a dozen NumPy operations in
place of some three hundred of torch's. Those would leave all cores but one idle for half the step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from molbatch.data.dataset import Dataset
from molbatch.data.loader import Loader
from molbatch.keys import Key
from molbatch.nn import Potential
from molbatch.nn.force_tape import AtomValues, ForceTape, Geometry
from molbatch.nn.preparation import prepare
from molbatch.nn.targets import ENERGY_TARGET, FORCES_TARGET, Target
from molbatch.ragged import Batch
from molbatch.training.loss import Loss, OwnLoss
from molbatch.training.soap import Soap
from molbatch.training.step_loader import takes_prepared
from molbatch.training.survey import Survey

# Each takes 14 bytes. A larger set has larger batches, which hide more of torch's overhead.
MOST_PAIRS = 30_000_000
_ATOMS_AT_ONCE = 5000


class Frames(NamedTuple):
    """One step's frames: their [B] places in the training part, and how to load them whole."""

    places: np.ndarray
    load: Callable[[], Batch]


class FrameLoader(Loader[Any]):
    """Yields the `Frames` of each step, and reads nothing."""

    def _load(self, data: Dataset, places: np.ndarray, keys: list[Key] | None, *_: Any) -> Any:
        frames = Frames(places, lambda: self._builder.build(data, places, keys, int))
        return lambda: frames


class _Term(NamedTuple):
    """A target's error in a row is `value * factor - label`, where the value is from the tape.

    Attributes:
        labels: [rows, components].
        factors: [rows, 1], which like the label is zero in a row that does not count.
        weights: [rows, 1] each row's share of the loss.
    """

    labels: np.ndarray
    factors: np.ndarray
    weights: np.ndarray


class TapedStep:
    """Holds the training frames' geometry and labels end to end, and finds a step's gradient."""

    def __init__(
        self, tape: ForceTape, model: Potential, loss: Loss, optimizer: Soap, batches: Loader[Batch]
    ) -> None:
        self._tape, self._loss = tape, loss
        sizes = [parameter.numel() for parameter in optimizer.parameters]
        pieces = zip(optimizer.parameters, optimizer.gradient.split(sizes), strict=True)
        self._places = {id(parameter): piece.data_ptr() for parameter, piece in pieces}
        geometries, counts, terms = [], [], []
        for batch in batches:
            structures = prepare(model, batch, trust_pairs=True)
            species, i, j, vectors = Geometry.of(structures.inputs, model.cutoff)
            owners = batch.batch_ids().numpy()[i]
            first = batch.level_offsets("atoms").numpy()[owners]
            geometries.append((species, i - first, j - first, vectors))
            counts.append((batch.counts().numpy(), np.bincount(owners, minlength=batch.size)))
            references = structures.sum(model.scaling.offsets(0, structures.inputs.species))
            terms.append(
                [self._read_term(t, batch, references, structures.cell) for t in loss.targets]
            )
        self._geometry = Geometry(*_join(geometries))
        self._atoms, self._pairs = ((n.cumsum() - n, n) for n in _join(counts))
        self._terms = [_Term(*_join(list(alike))) for alike in zip(*terms, strict=True)]

    @classmethod
    def of(
        cls, model: Potential, loss: Loss, optimizer: Soap, part: Survey, fields: list[Key]
    ) -> TapedStep | None:
        """Return the step for a run, or None if the run needs autograd or the frames are many."""
        if isinstance(loss, OwnLoss) or FORCES_TARGET not in loss.targets:
            return None
        if not takes_prepared(model) or model._forward_hooks or model._compiled:
            return None
        if part.atoms * float(model.average_neighbors) > MOST_PAIRS:
            return None
        if (tape := ForceTape.of(model)) is None:
            return None
        largest = max(_ATOMS_AT_ONCE, int(part.frames.counts().max()))
        batches = Loader(
            part.frames, max_atoms=largest, cutoff=model.cutoff, fields=fields, with_index=True,
            rank=0, world_size=1,
        )  # fmt: skip
        return cls(tape, model, loss, optimizer, batches)

    @np.errstate(all="ignore")  # The loop names the frames whose loss is not finite.
    def find_gradient(self, places: np.ndarray, steps: int) -> Tensor:
        """Write the optimiser's gradient for some frames, and return the [terms] of their loss.

        Args:
            steps: Those of an epoch.
        """
        (atoms, owners, ends), (pairs, pair_owners, _) = (
            _find_rows(starts.take(places), counts.take(places))
            for starts, counts in (self._atoms, self._pairs)
        )
        whole, first = self._geometry, ends.take(pair_owners)
        i, j = whole.i.take(pairs) + first, whole.j.take(pairs) + first
        geometry = Geometry(whole.species.take(atoms), i, j, whole.vectors.take(pairs, 0))
        found, backward = self._tape.evaluate_for_training(geometry)

        def sum_frames(rows: np.ndarray) -> np.ndarray:
            running = np.zeros((len(rows) + 1, rows.shape[1]))
            np.cumsum(rows, 0, np.float64, running[1:])
            return np.diff(running.take(ends, 0), axis=0)

        slopes, losses = [np.zeros_like(values) for values in found], []
        for target, term in zip(self._loss.targets, self._terms, strict=True):
            labels, factors, weights = (
                t.take(atoms if target.per_atom else places, 0) for t in term
            )
            place = 0 if target == ENERGY_TARGET else 1 if target.per_atom else 2
            values = found[place] if target.per_atom else sum_frames(found[place])
            errors = (_symmetrize(values) if place == 2 else values) * factors - labels
            squares, weights = (errors * errors).sum(1, keepdims=True), weights * steps
            if self._loss.weights.settings.loss == "squared":
                losses.append(np.vdot(weights, squares))
                slope = errors * (2 * weights * factors)
            else:
                losses.append(np.vdot(weights, lengths := np.sqrt(squares)))
                slope = errors * (weights * factors / np.where(lengths > 0, lengths, 1))
            slope = _symmetrize(slope) if place == 2 else slope
            slopes[place] = slope if target.per_atom else slope.take(owners, 0)
        backward(AtomValues(*slopes), self._places)
        return torch.from_numpy(np.array(losses))

    def _read_term(
        self, target: Target, batch: Batch, references: Tensor, cell: Tensor | None
    ) -> _Term:
        loss, labels = self._loss, target.rows(batch)
        weights = loss.weights(target, batch).unsqueeze(1)
        factors = target.intensive(torch.ones_like(weights), batch)
        if target == ENERGY_TARGET:
            labels = (labels - references.unsqueeze(1)) * factors
        elif not target.per_atom and cell is not None:
            factors = 1 / cell.double().det().abs().unsqueeze(1)
        counted = [rows.where(weights != 0, 0).numpy() for rows in (labels, factors)]
        share = loss.weights.of_target(target) / loss.totals[target]
        return _Term(counted[0], counted[1], weights.numpy() * share)


def _join(parts: list[Any]) -> list[np.ndarray]:
    return [np.concatenate(alike) for alike in zip(*parts, strict=True)]


def _find_rows(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows of some frames, the frame of each, and the frames' [B + 1] new offsets."""
    owners, offsets = np.arange(len(counts)).repeat(counts), np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=offsets[1:])
    return (starts - offsets[:-1]).take(owners) + np.arange(len(owners)), owners, offsets


def _symmetrize(tensors: np.ndarray) -> np.ndarray:
    return (tensors + tensors.take([0, 3, 6, 1, 4, 7, 2, 5, 8], 1)) / 2
