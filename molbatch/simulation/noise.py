"""These random numbers depend on a seed, a replica, an atom and a step, and on nothing else.

So a molecule's trajectory is the same in any batch, and after any number of restarts. Each
coordinate has a stream of SplitMix64 (Steele, Lea and Flood, OOPSLA 2014), which can be read at
any place.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


def streams(seed: Tensor, replica: Tensor, atom: Tensor) -> Tensor:
    """Return the [n, 3] int64 key of each coordinate's stream, from three [n] whole numbers."""
    key = _draw(_draw(np.zeros(1, np.uint64), _bits(seed)), _bits(replica))
    key = _draw(key[:, None], 3 * _bits(atom)[:, None] + np.arange(3, dtype=np.uint64))
    return torch.from_numpy(key.view(np.int64)).to(seed.device)


def normal(keys: Tensor, place: Tensor) -> Tensor:
    """Return [n, 3] standard normal float64 numbers, from [n, 1] places of the streams `keys`."""
    uniform = ((_draw(_bits(keys), _bits(place)) >> np.uint64(12)) + 0.5) / 2**52
    return torch.special.ndtri(torch.from_numpy(uniform).to(keys.device))


def _bits(numbers: Tensor) -> np.ndarray:
    return numbers.cpu().numpy().view(np.uint64)


def _draw(key: np.ndarray, place: np.ndarray) -> np.ndarray:
    bits = key + (place + np.uint64(1)) * _INCREMENT
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
