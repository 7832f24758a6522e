"""Picks the frames whose labels would most lower the uncertainty of ordinary frames.

The frames of the largest uncertainty are rare conformers, whose labels teach little about the
others: a model did worse on them than on random frames. This greedy design, which is I-optimal for
a linear last layer, favours frames that are uncertain in the ways in which many frames are.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from molbatch.nn import Potential
from molbatch.nn.committee import share_cores
from molbatch.nn.leverage import leverage_of
from molbatch.nn.memory_budget import MemoryBudget
from molbatch.nn.uncertainty import find_features, find_species
from molbatch.ragged import Batch

# With more frames to pick than this, several are picked at once.
_MOST_TURNS = 64


def pick_frames(model: Potential, pool: Batch, is_ordinary: Tensor, count: int) -> Tensor:
    """Return the places of up to `count` frames of a pool, the most useful first.

    The [B] mask `is_ordinary` marks the frames that are like those on which the model will be used.
    """
    leverage = leverage_of(model)
    assert leverage is not None
    with share_cores([model]):
        parts = MemoryBudget([model]).run(lambda part: find_features(model, part), pool)
        features, species = torch.cat([found for _, found in parts]), find_species(model, pool)
    points = leverage.whiten(features, species).cpu()
    # A network learns an atom's surroundings from far fewer labels than a linear layer would. At
    # this scale one label halves a typical leverage, however many came before.
    points /= points.norm(dim=1).median().clamp(min=1e-10)
    return pick_greedily(
        points, species.cpu(), pool.batch_ids(), is_ordinary, min(count, pool.size)
    )


def pick_greedily(
    points: Tensor, species: Tensor, frames: Tensor, is_ordinary: Tensor, count: int
) -> Tensor:
    """Return `count` frames in turn, each the one whose atoms gain most for the ordinary atoms.

    A label at z lowers the leverage |t|² of an atom of its element by (t·z)² / (1 + |z|²), and so
    its root by that over 2|t|. Picked atoms count as training atoms, so their like gains less.

    Args:
        points: [n, F] features, whose squared length is the atom's leverage.
        species: [n] elements.
        frames: [n] the frame of each atom.
        is_ordinary: [B] the frames whose uncertainty is to fall.
    """
    elements = [species == element for element in species.unique()]
    clouds, owners = ([rows[own] for own in elements] for rows in (points, frames))
    counts, picked = frames.bincount(), frames[:0]
    while len(picked) < count:
        gains = points.new_zeros(len(counts)).index_fill(0, picked, -torch.inf)
        for cloud, owner in zip(clouds, owners, strict=True):
            squares = cloud.square().sum(1)
            targets = (cloud / squares.clamp(min=1e-20).pow(0.25).unsqueeze(1))[is_ordinary[owner]]
            gains.index_add_(
                0, owner, (cloud @ (targets.T @ targets) * cloud).sum(1) / (1 + squares)
            )
        new = (
            (gains / counts).topk(min(math.ceil(count / _MOST_TURNS), count - len(picked))).indices
        )
        picked = torch.cat([picked, new])
        for place, owner in enumerate(owners):
            added = clouds[place][torch.isin(owner, new)].double()
            root = torch.linalg.cholesky(torch.eye(added.shape[1]) + added.T @ added)
            clouds[place] = clouds[place] @ root.inverse().T.to(points.dtype)
    return picked
