"""Forces against energies: between close frames, the energy falls by the work that forces do."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from molbatch.data.audit.findings import ONE_EV_IN, Finding, found, periodic_vectors
from molbatch.keys import ENERGY, FORCES, NUMBERS, POSITIONS
from molbatch.ragged import Batch

CLOSE = 0.3  # Å that the atom which moves furthest may move.
_COMPARED_AT_ONCE = 1024
_LANDMARKS = 24
_BAND = 1.25
_RUN = 6


def work_ratios(batch: Batch) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For frames and their nearest others, the energy change that the forces predict over the
    true one. It is 1 for right labels (exactly so for a harmonic surface) and -1 for gradients."""
    vectors = periodic_vectors(batch)
    for members in _same_atoms(batch, vectors):
        group = batch.only([ENERGY, POSITIONS, FORCES]).take(members)
        positions, forces = (
            group.column(key).double().reshape(len(members), -1, 3) for key in (POSITIONS, FORCES)
        )
        cell = vectors[members[0]]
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
        yield members[first[useful]], members[second[useful]], (predicted / change)[useful]


def _same_atoms(batch: Batch, vectors: Tensor) -> Iterator[Tensor]:
    numbers = batch.column(NUMBERS).numpy()
    states = [vectors.reshape(-1, 9).numpy()]
    for key in (("charge",), ("multiplicity",)):
        if isinstance(column := batch.fields.get(key), Tensor):
            states.append(column.double().nan_to_num().reshape(batch.size, -1).numpy())
    state = np.concatenate(states, 1)
    groups: dict[tuple[bytes, bytes], list[int]] = {}
    for n, (start, end) in enumerate(pairwise(batch.offsets["atoms"].tolist())):
        if end - start > 1:
            groups.setdefault((numbers[start:end].tobytes(), state[n].tobytes()), []).append(n)
    for members in groups.values():
        if len(members) > 1:
            blocks = torch.tensor(members).split(_COMPARED_AT_ONCE)
            yield from (block for block in blocks if len(block) > 1)


def _nearest(features: Tensor) -> tuple[Tensor, Tensor]:
    """Each frame and the nearest that is not the same, every such pair once."""
    features = features - features.mean(0)
    distances = torch.cdist(features, features)
    distances[distances < 1e-4] = torch.inf
    pairs = torch.stack([torch.arange(len(features)), distances.argmin(1)], 1).sort(1).values
    first, second = torch.from_numpy(np.unique(pairs.numpy(), axis=0)).T
    return first, second


def _landmarks(positions: Tensor) -> Tensor:
    return positions[:, :: positions.shape[1] // _LANDMARKS + 1]


def _free_steps(positions: Tensor, forces: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    marks = _landmarks(positions)
    first, second = _nearest((marks.unsqueeze(1) - marks.unsqueeze(2)).norm(dim=3).flatten(1))
    centred = positions - positions.mean(1, keepdim=True)
    # Kabsch's superposition. A mirror image has the same energy, so reflections may stay.
    left, _, right = torch.linalg.svd(centred[second].mT @ centred[first])
    turn = left @ right
    steps = centred[second] @ turn - centred[first]
    return first, second, steps, (forces[first] + forces[second] @ turn) / 2


def _periodic_steps(positions: Tensor, forces: Tensor, cell: Tensor) -> tuple[Tensor, ...]:
    inverse = torch.linalg.pinv(cell)

    def unwrapped(steps: Tensor) -> Tensor:
        return steps - (steps @ inverse).round() @ cell

    first, second = _nearest(_landmarks(unwrapped(positions - positions[0])).flatten(1))
    steps = unwrapped(positions[second] - positions[first])
    return first, second, steps, (forces[first] + forces[second]) / 2


def contradictions(first: np.ndarray, second: np.ndarray, ratios: np.ndarray) -> list[Finding]:
    """Findings for ratios that keep to a wrong value, in most of the set or in a stretch of it."""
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
    wrong_size = _persistent(np.abs(sizes) > np.log(3))
    typical = np.median(sizes[wrong_size]) if wrong_size.any() else 0.0
    cause, scale = min(scales.items(), key=lambda item: abs(np.log(item[1]) - typical))
    if cause:
        matching = _persistent(np.abs(sizes - typical) < np.log(_BAND))
        cause = cause if abs(np.log(scale) - typical) < np.log(1.08) else "their units differ"
        findings += found(
            "force_unit",
            pairs[matching].ravel(),
            f"In {matching.sum()} {evidence}, the forces predict {np.exp(typical):.3g} times the "
            f"change in energy: {cause}. Check energy_unit and length_unit.",
        )
    misfit = np.minimum(np.abs(sizes), np.abs(sizes - typical))
    reversed_ = _persistent((misfit < np.log(_BAND)) & (ratios < 0))
    # Frames that are less close get the size only roughly right, but the sign still tells.
    against, along = ((misfit < np.log(2)) & (sign * ratios > 0) for sign in (-1, 1))
    if against.sum() >= max(5, 4 * along.sum(), 0.3 * len(ratios)):
        reversed_ = against
    return findings + found(
        "force_sign",
        pairs[reversed_].ravel(),
        f"In {reversed_.sum()} {evidence}, the energy rises where the forces say that it falls, "
        "so the forces look like gradients. If so, name their key with gradient_key "
        "(--gradient-key).",
    )


def _persistent(matches: np.ndarray) -> np.ndarray:
    """The matches, if they are the rule; else those in unbroken runs. One alone can be chance."""
    if matches.sum() >= max(0.6 * len(matches), 2):
        return matches
    runs = np.cumsum(~matches)
    return matches & (np.bincount(runs, weights=matches)[runs] >= _RUN)
