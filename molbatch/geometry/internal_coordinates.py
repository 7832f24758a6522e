"""Distances, angles and dihedrals along chains of atoms, and their gradients."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np


@np.errstate(divide="ignore", invalid="ignore")
def measure_chains(links: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return [R] values in Å or radians, and their [R, 3, 3] gradients in the links.

    The gradient is not finite where a value is undefined, or an angle is straight.

    Args:
        links: [R, 3, 3] vectors from each atom of a chain to the next. Spare ones are ignored.
        sizes: [R] atoms in each chain: 2 for a distance, 3 for an angle and 4 for a dihedral.
    """
    values, gradients = np.zeros(len(links)), np.zeros_like(links)
    measures: list[Callable[..., tuple[np.ndarray, ...]]] = [_distance, _angle, _dihedral]
    for size, measure in enumerate(measures, 2):
        if (rows := sizes == size).any():
            value, *by_link = measure(*links[rows, : size - 1].swapaxes(0, 1))
            values[rows], gradients[rows, : size - 1] = value[:, 0], np.stack(by_link, 1)
    return values, gradients


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b).sum(1, keepdims=True)


def _distance(a: np.ndarray) -> tuple[np.ndarray, ...]:
    length = np.sqrt(_dot(a, a))
    return length, a / length


def _angle(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, ...]:
    area, normal = _distance(np.cross(a, b))
    by_a, by_b = np.cross(normal, a) / _dot(a, a), np.cross(b, normal) / _dot(b, b)
    return np.arctan2(area, -_dot(a, b)), by_a, by_b


def _dihedral(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the dihedral with IUPAC's sign. This form of its gradient is finite at 0 and 180°."""
    first, second, length = np.cross(a, b), np.cross(b, c), np.sqrt(_dot(b, b))
    by_a, by_c = length * first / _dot(first, first), length * second / _dot(second, second)
    by_b = -(_dot(a, b) * by_a + _dot(c, b) * by_c) / length**2
    return np.arctan2(length * _dot(a, second), _dot(first, second)), by_a, by_b, by_c
