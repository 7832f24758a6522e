"""This check tests that, between close frames, the energy falls by the work of the forces."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from molbatch.data.audit.contacts import periodic_vectors
from molbatch.data.audit.energies import ONE_EV_IN
from molbatch.data.audit.finding import Finding, report_frames
from molbatch.keys import DEFAULT_STATE, ENERGY, FORCES, NUMBERS, POSITIONS
from molbatch.ragged import Batch

CLOSE = 0.3  # Two frames are close if no atom moves more than this many Å.
_COMPARED_AT_ONCE = 1024
_LANDMARKS = 24  # About this many atoms decide which frame is nearest.
_BAND = 1.25  # Ratios within this factor of each other agree.
_RUN = 6  # This many wrong ratios in a row are no chance.


def work_ratios(batch: Batch) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield [m] frames, their nearest others, and the predicted over the true change in energy.

    The forces make the prediction. The ratio is 1 for right labels, exactly so on a harmonic
    surface, and -1 for gradients.
    """
    vectors = periodic_vectors(batch)
    for frames in _group_same_atoms(batch, vectors):
        group = batch.only([ENERGY, POSITIONS, FORCES]).take(frames)
        positions, forces = (
            group.column(key).double().reshape(len(frames), -1, 3) for key in (POSITIONS, FORCES)
        )
        cell = vectors[frames[0]]
        compare = _periodic_steps if cell.any() else _free_steps
        first, second, steps, mean_forces = compare(positions, forces, cell)
        energies = group.column(ENERGY).double()
        change = energies[second] - energies[first]
        predicted = -(mean_forces * steps).sum((1, 2))
        furthest = steps.norm(dim=2).amax(1)
        # A change that rounding could explain says nothing.
        noise = 1e-6 + 4 * torch.finfo(torch.float32).eps * energies[first].abs() * (
            energies[first].float() == energies[first]
        )
        useful = (furthest < CLOSE) & (furthest > 1e-4) & (change.abs() > noise) & (predicted != 0)
        yield frames[first[useful]], frames[second[useful]], (predicted / change)[useful]


def _group_same_atoms(batch: Batch, vectors: Tensor) -> Iterator[Tensor]:
    """Yield the positions in the batch of frames that share atoms, cell, charge and spin."""
    numbers = batch.column(NUMBERS).numpy()
    states = [vectors.reshape(-1, 9).numpy()]
    for key in DEFAULT_STATE:
        if isinstance(column := batch.fields.get(key), Tensor):
            states.append(column.double().nan_to_num().reshape(batch.size, -1).numpy())
    state = np.concatenate(states, 1)
    groups: dict[tuple[bytes, bytes], list[int]] = {}
    for n, (start, end) in enumerate(pairwise(batch.offsets["atoms"].tolist())):
        if end - start > 1:
            groups.setdefault((numbers[start:end].tobytes(), state[n].tobytes()), []).append(n)
    for frames in groups.values():
        if len(frames) > 1:
            blocks = torch.tensor(frames).split(_COMPARED_AT_ONCE)
            yield from (block for block in blocks if len(block) > 1)


def _nearest_pairs(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return each frame and the nearest that is not the same, with every such pair once."""
    features = features - features.mean(0)
    distances = torch.cdist(features, features)
    distances[distances < 1e-4] = torch.inf
    pairs = torch.stack([torch.arange(len(features)), distances.argmin(1)], 1).sort(1).values
    first, second = torch.from_numpy(np.unique(pairs.numpy(), axis=0)).T
    return first, second


def _landmarks(positions: Tensor) -> Tensor:
    return positions[:, :: positions.shape[1] // _LANDMARKS + 1]


def _free_steps(positions: Tensor, forces: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    """Return [m] pairs of near frames, and the [m, n, 3] steps and mean forces between them."""
    marks = _landmarks(positions)
    first, second = _nearest_pairs((marks.unsqueeze(1) - marks.unsqueeze(2)).norm(dim=3).flatten(1))
    centred = positions - positions.mean(1, keepdim=True)
    # Kabsch's superposition. A mirror image has the same energy, so reflections may stay.
    left, _, right = torch.linalg.svd(centred[second].mT @ centred[first])
    turn = left @ right
    steps = centred[second] @ turn - centred[first]
    return first, second, steps, (forces[first] + forces[second] @ turn) / 2


def _periodic_steps(positions: Tensor, forces: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
    """Return the same as `_free_steps` for frames in one cell, by the nearest images."""
    inverse = torch.linalg.pinv(cell)

    def unwrap(steps: Tensor) -> Tensor:
        return steps - (steps @ inverse).round() @ cell

    first, second = _nearest_pairs(_landmarks(unwrap(positions - positions[0])).flatten(1))
    steps = unwrap(positions[second] - positions[first])
    return first, second, steps, (forces[first] + forces[second]) / 2


def find_contradictions(first: np.ndarray, second: np.ndarray, ratios: np.ndarray) -> list[Finding]:
    """Report work ratios that keep to a wrong value, in most of the set or in a stretch of it."""
    order = np.argsort(first, kind="stable")
    pairs, ratios = np.stack([first, second], 1)[order], ratios[order]
    evidence = f"of {len(ratios)} pairs of close frames"
    findings = []
    scales = {"": 1.0}
    for unit, factor in ONE_EV_IN.items():
        scales[f"the forces look like {unit}/Å beside energies in eV"] = factor
        scales[f"the energies look like {unit} beside forces in eV/Å"] = 1 / factor
    # Units whose factors lie near each other are told apart by the closer.
    sizes = np.log(np.abs(ratios))
    wrong_size = _drop_chance_matches(np.abs(sizes) > np.log(3))
    typical = np.median(sizes[wrong_size]) if wrong_size.any() else 0.0
    cause, scale = min(scales.items(), key=lambda item: abs(np.log(item[1]) - typical))
    if cause:
        matching = _drop_chance_matches(np.abs(sizes - typical) < np.log(_BAND))
        cause = cause if abs(np.log(scale) - typical) < np.log(1.08) else "their units differ"
        findings += report_frames(
            "force_unit",
            pairs[matching].ravel(),
            f"In {matching.sum()} {evidence}, the forces predict {np.exp(typical):.3g} times the "
            f"change in energy: {cause}. Check energy_unit and length_unit.",
        )
    misfit = np.minimum(np.abs(sizes), np.abs(sizes - typical))
    reversed_ = _drop_chance_matches((misfit < np.log(_BAND)) & (ratios < 0))
    # Frames that are less close get the size only roughly right, but the sign still tells.
    against, along = ((misfit < np.log(2)) & (sign * ratios > 0) for sign in (-1, 1))
    if against.sum() >= max(5, 4 * along.sum(), 0.3 * len(ratios)):
        reversed_ = against
    return findings + report_frames(
        "force_sign",
        pairs[reversed_].ravel(),
        f"In {reversed_.sum()} {evidence}, the energy rises where the forces say that it falls, "
        "so the forces look like gradients. If so, name their key with gradient_key "
        "(--gradient-key).",
    )


def _drop_chance_matches(matches: np.ndarray) -> np.ndarray:
    """Return the [m] matches if they are the rule, and else only those in long unbroken runs."""
    if matches.sum() >= max(0.6 * len(matches), 2):
        return matches
    runs = np.cumsum(~matches)
    return matches & (np.bincount(runs, weights=matches)[runs] >= _RUN)
