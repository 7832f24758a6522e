"""Cells made ready for a neighbour search. Cell vectors are rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from molbatch.jit import kernel

# In Å. No material's lattice planes are this close.
THINNEST_CELL = 0.01


class Lattices(NamedTuple):
    """Each structure's lattice in a short, nearly orthogonal basis, which needs the fewest images.

    All are [B, 3, 3] float64. The rows of `steps` and `dual` for open axes are zero.

    Attributes:
        cell: The cell as given.
        steps: Whole numbers such that the short basis is `steps @ cell`.
        dual: `dual @ position` is in fractions of the short basis. A row's length is one over
            the spacing of that axis's lattice planes, and is not finite for a collapsed cell.
    """

    cell: np.ndarray
    steps: np.ndarray
    dual: np.ndarray


def lattices_of(cell: np.ndarray, pbc: np.ndarray) -> Lattices:
    """From finite [B, 3, 3] float64 cells and [B, 3] periodic axes."""
    steps, dual = np.zeros_like(cell), np.zeros_like(cell)
    _fill_lattices(cell, pbc, steps, dual)
    return Lattices(cell, steps, dual)


@kernel
def _dot(rows: np.ndarray, a: int, b: int) -> float:
    return rows[a, 0] * rows[b, 0] + rows[a, 1] * rows[b, 1] + rows[a, 2] * rows[b, 2]


@kernel
def _subtract(rows: np.ndarray, a: int, b: int, times: float) -> None:
    for x in range(3):
        rows[a, x] -= times * rows[b, x]


@kernel
def _fill_lattices(cell: np.ndarray, pbc: np.ndarray, steps: np.ndarray, dual: np.ndarray) -> None:
    basis, normal = np.empty((3, 3)), np.empty((3, 3))
    for s in range(len(cell)):
        for a in range(3):
            steps[s, a, a] = 1.0 if pbc[s, a] else 0.0
            for x in range(3):
                basis[a, x] = cell[s, a, x] if pbc[s, a] else 0.0
        # Gauss's reduction, a pair of vectors at a time. Stopping early only costs images.
        for _ in range(64):
            shortened = False
            for a in range(3):
                for b in range(3):
                    if a != b and _dot(basis, b, b) >= THINNEST_CELL**2:
                        overlap = _dot(basis, a, b) / _dot(basis, b, b)
                        if abs(overlap) > 0.501:
                            _subtract(basis, a, b, np.rint(overlap))
                            _subtract(steps[s], a, b, np.rint(overlap))
                            shortened = True
            if not shortened:
                break
        # A dual vector is the part of its basis vector normal to the others, over its square.
        for a in range(3):
            if pbc[s, a]:
                b, c = (a + 1) % 3, (a + 2) % 3
                for row in range(3):
                    for x in range(3):
                        normal[row, x] = basis[row, x]
                for row, other in ((c, b), (a, b), (a, c)):
                    if _dot(normal, other, other) > 0:
                        times = _dot(normal, row, other) / _dot(normal, other, other)
                        _subtract(normal, row, other, times)
                for x in range(3):
                    dual[s, a, x] = normal[a, x] / _dot(normal, a, a)
