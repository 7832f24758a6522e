"""Real spherical harmonics up to degree l = 3, and the Gaunt coefficients of their products."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

MAX_DEGREE = 3


def components(degree: int) -> range:
    """Return the places of a degree's 2l + 1 functions in the basis."""
    return range(degree * degree, (degree + 1) ** 2)


def degrees_up_to(highest: int) -> list[int]:
    """Return the degree of each function in the basis, up to that degree."""
    return [degree for degree in range(highest + 1) for _ in components(degree)]


def harmonics(x: Any, y: Any, z: Any) -> list[Any]:
    """Return the 15 harmonics of degrees 1 to 3 of a unit vector, with mean squares of 1.

    The basis is the constant 1 and then these. Those of degree 1 are √3 (x, y, z).
    """
    root = math.sqrt
    cosine, sine, height = x * x - y * y, 2 * x * y, 5 * z * z - 1
    return [
        root(3) * x,
        root(3) * y,
        root(3) * z,
        root(15 / 4) * sine,
        root(15) * y * z,
        root(5 / 4) * (3 * z * z - 1),
        root(15) * x * z,
        root(15 / 4) * cosine,
        root(35 / 8) * (sine * x + cosine * y),
        root(105 / 4) * sine * z,
        root(21 / 8) * height * y,
        root(7 / 4) * (height - 2) * z,
        root(21 / 8) * height * x,
        root(105 / 4) * cosine * z,
        root(35 / 8) * (cosine * x - sine * y),
    ]


def to_symmetric_tensor(isotropic: Tensor, coefficients: Tensor) -> Tensor:
    """Return the [n, 3, 3] tensors with [n] means of the diagonal and [n, 5] parts of degree 2."""
    xy, yz, zz, xz, xx = coefficients.unbind(1)
    zz = zz / math.sqrt(3)
    diagonal = isotropic + xx - zz, isotropic - xx - zz, isotropic + 2 * zz
    entries = [diagonal[0], xy, xz, xy, diagonal[1], yz, xz, yz, diagonal[2]]
    return torch.stack(entries, 1).unflatten(1, (3, 3))


@functools.cache
def grid() -> tuple[np.ndarray, np.ndarray]:
    """Return the basis's [G, 16] values at G points, and the points' [G] quadrature weights."""
    # Five Gauss-Legendre heights and ten azimuths integrate polynomials up to degree 9 exactly.
    heights, weights = np.polynomial.legendre.leggauss(5)
    z, azimuth = np.repeat(heights, 10), np.tile(np.arange(10) * math.pi / 5, 5)
    radius = np.sqrt(1 - z * z)
    values = harmonics(radius * np.cos(azimuth), radius * np.sin(azimuth), z)
    return np.stack([np.ones_like(z), *values], axis=1), np.repeat(weights / 20, 10)


@functools.cache
def gaunt() -> np.ndarray:
    """Return the [16, 16, 16] means of the product of three harmonics. Most are exactly zero."""
    values, shares = grid()
    # Rounding also makes equal entries equal, so that a formula can share their products.
    return np.einsum("g,ga,gb,gc->abc", shares, values, values, values).round(13)
