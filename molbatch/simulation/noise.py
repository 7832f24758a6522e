"""These random numbers depend on a seed, a replica, an atom and a step, and on nothing else.

So a molecule's trajectory is the same in any batch, on any device and after any number of
restarts. Each coordinate has a stream of SplitMix64 (Steele, Lea and Flood, OOPSLA 2014), which
can be read at any place. Its unsigned arithmetic is done in int64, which wraps to the same bits.
"""

from __future__ import annotations

import torch
from torch import Tensor

_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_FIRST_FACTOR, _SECOND_FACTOR = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64


def streams(seed: Tensor, replica: Tensor, atom: Tensor) -> Tensor:
    """Return the [n, 3] int64 key of each coordinate's stream, from three [n] whole numbers."""
    key = _draw(_draw(torch.zeros_like(seed), seed), replica)
    return _draw(key[:, None], 3 * atom[:, None] + torch.arange(3, device=atom.device))


def normal(keys: Tensor, place: Tensor) -> Tensor:
    """Return [..., n, 3] standard normal float64 numbers, from [..., n, 1] places of streams."""
    return torch.special.ndtri((_shift_right(_draw(keys, place), 12).double() + 0.5) / 2**52)


def _draw(key: Tensor, place: Tensor) -> Tensor:
    bits = key + (place + 1) * _INCREMENT
    bits = (bits ^ _shift_right(bits, 30)) * _FIRST_FACTOR
    bits = (bits ^ _shift_right(bits, 27)) * _SECOND_FACTOR
    return bits ^ _shift_right(bits, 31)


def _shift_right(bits: Tensor, places: int) -> Tensor:
    """Shift in zeros, where `>>` alone would repeat the sign."""
    return (bits >> places) & (2 ** (64 - places) - 1)
