"""The size of a new Moments model, and the steps that it can expect, from time, data and cores.

Speeds are nominal and not measured, so the same command gives the same model on any machine with
as many cores.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from molbatch.keys import GEOMETRY_KEYS
from molbatch.nn.memory_budget import estimate_pairs
from molbatch.training.survey import Survey

# The pairs that one core trains the smallest model on in a minute, if an atom counts as 15 more.
PAIRS_A_MINUTE, PAIRS_AN_ATOM = 17_000_000, 15
# The speed grows as this power of the cores.
CORE_EXPONENT = 0.75
CORES_OF_A_GPU = 4  # A guess: its batches are larger, but its steps are hardly quicker.
_SAMPLED_FRAMES = 500


class Size(NamedTuple):
    """A size, and what it needs: the steps that the smallest would get, and the training atoms."""

    features: int
    layers: int
    steps: int
    atoms: int


# A larger model is slower in every simulation, so each waits until it is clearly the better.
SIZES = (
    Size(32, 2, 0, 0),
    Size(32, 3, 15_000, 0),
    Size(32, 4, 100_000, 0),
    Size(48, 4, 200_000, 3000),
    Size(64, 4, 1_000_000, 30_000),
)


def choose_size(steps: float, part: Survey) -> Size:
    """Return the largest size for a run in which the smallest would take so many steps."""
    return [size for size in SIZES if steps >= size.steps and part.atoms >= size.atoms][-1]


def count_frames_in(minutes: float, cores: int, part: Survey, cutoff: float) -> float:
    """Return about how many frames the smallest model trains on in that time."""
    places = torch.arange(0, len(part), math.ceil(len(part) / _SAMPLED_FRAMES))
    frames = part.frames.gather(places, [key for key in GEOMETRY_KEYS if key in part.frames])
    pairs = float(estimate_pairs(frames, cutoff).sum()) + PAIRS_AN_ATOM * frames.rows()
    return minutes * cores**CORE_EXPONENT * PAIRS_A_MINUTE * frames.size / max(pairs, 1)


def relative_cost(features: int, layers: int) -> float:
    """Return about how many times as long a step takes as the smallest model's."""
    return layers / 2 * (features / 32) ** 1.5
