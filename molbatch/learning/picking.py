"""Picks the frames to label: those that are uncertain, and unlike each other."""

from __future__ import annotations

import torch
from torch import Tensor

from molbatch.nn import Potential
from molbatch.nn.committee import share_cores
from molbatch.nn.leverage import leverage_of
from molbatch.nn.memory_budget import MemoryBudget
from molbatch.nn.uncertainty import find_features, find_species
from molbatch.ragged import Batch


def pick_frames(model: Potential, pool: Batch, count: int) -> Tensor:
    """Return the places of up to `count` frames of a pool, the most useful first."""
    leverage = leverage_of(model)
    assert leverage is not None
    if not pool.size:
        return torch.zeros(0, dtype=torch.long)
    with share_cores([model]):
        parts = MemoryBudget([model]).run(lambda part: find_features(model, part), pool)
        features, species = torch.cat([found for _, found in parts]), find_species(model, pool)
    points = leverage.whiten(features, species)
    return pick_farthest(points.cpu(), species.cpu(), pool.batch_ids(), min(count, pool.size))


def pick_farthest(points: Tensor, species: Tensor, frames: Tensor, count: int) -> Tensor:
    """Return `count` frames in turn, each the one whose atoms are furthest from all known.

    The origin stands for the training atoms, and an atom that is picked joins them.

    Args:
        points: [n, F] features, whose squared length is the atom's leverage.
        species: [n] elements. Atoms are compared within an element.
        frames: [n] the frame of each atom, in ascending order.
    """
    counts = frames.bincount()
    bounds = [0, *counts.cumsum(0).tolist()]
    order = species.argsort(stable=True)
    sizes, owners = species.bincount().tolist(), frames[order]
    squares = points.square().sum(1)
    novelty = squares[order]
    by_element = list(
        zip(*(rows.split(sizes) for rows in (points[order], squares[order], novelty)), strict=True)
    )
    picked, taken = [], torch.zeros_like(counts, dtype=points.dtype)
    for _ in range(count):
        picked.append(int((taken.index_add(0, owners, novelty) / counts).argmax()))
        taken[picked[-1]] = -torch.inf
        own = slice(bounds[picked[-1]], bounds[picked[-1] + 1])
        for element in species[own].unique().tolist():
            new = points[own][species[own] == element]
            others, lengths, nearest = by_element[element]
            apart = torch.addmm(new.square().sum(1, keepdim=True), new, others.T, alpha=-2)
            torch.minimum(nearest, apart.amin(0) + lengths, out=nearest)
    return torch.tensor(picked, dtype=torch.long)
