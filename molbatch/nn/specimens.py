"""Small seeded structures for `check_model`, made of whatever elements a model knows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from molbatch import ragged
from molbatch.ragged import Batch


@dataclass(frozen=True)
class Specimen:
    name: str
    numbers: np.ndarray
    positions: np.ndarray
    cell: np.ndarray = field(default_factory=lambda: np.zeros((3, 3)))
    pbc: tuple[bool, bool, bool] = (False, False, False)
    charge: int = 0
    multiplicity: int = 1


def as_batch(specimens: Sequence[Specimen], device: torch.device) -> Batch:
    def molecule(s: Specimen) -> dict[str, object]:
        atoms = {"numbers": torch.tensor(s.numbers), "positions": torch.tensor(s.positions)}
        whole = {key: getattr(s, key) for key in ("cell", "pbc", "charge", "multiplicity")}
        return {"atoms": atoms, **{key: torch.tensor(value) for key, value in whole.items()}}

    return ragged.pack([molecule(specimen) for specimen in specimens]).to(device)


def draw_asymmetric(elements: Sequence[int], rng: np.random.Generator) -> list[Specimen]:
    """Return structures without symmetry: molecules, crystals smaller than a cutoff, and a slab."""

    def specimen(name: str, atoms: int, **geometry: object) -> Specimen:
        sites = 1.5 * np.array(list(itertools.product(range(3), range(2), range(2))))
        positions = sites[:atoms] + rng.uniform(-0.25, 0.25, (atoms, 3))
        return Specimen(name, rng.choice(elements, atoms), positions, **geometry)  # type: ignore[arg-type]

    cell = np.array([[3.3, 0.2, 0.0], [0.7, 3.6, 0.1], [-0.4, 0.3, 3.9]])
    periodic = (True, True, True)
    return [
        specimen("a molecule", 9),
        specimen("a small molecule", 3),
        specimen("a crystal", 3, cell=cell, pbc=periodic),
        specimen("a left-handed crystal", 2, cell=cell[[1, 0, 2]], pbc=periodic),
        specimen("a slab", 4, cell=cell * [[1], [1], [4]], pbc=(True, True, False)),
    ]


def build_degenerate(elements: Sequence[int], cutoff: float) -> list[Specimen]:
    """Return structures in which norms, angles or sums are exactly zero."""
    h, c, o = (number if number in elements else elements[0] for number in (1, 6, 8))
    corners = 0.629 * np.array([[0, 0, 0], [1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])

    def line(name: str, numbers: list[int], z: list[float]) -> Specimen:
        return Specimen(name, np.array(numbers), np.outer(z, [0.0, 0.0, 1.0]))

    return [
        line("a lone atom", [c], [0.0]),
        line("two atoms out of range", [c, o], [0.0, 3 * cutoff]),
        line("a dimer along an axis", [c, o], [0.0, 1.13]),
        line("linear CO2", [o, c, o], [-1.16, 0.0, 1.16]),
        Specimen("perfect methane", np.array([c, h, h, h, h]), corners),
    ]


def build_facing(numbers: np.ndarray, gap: float) -> list[Specimen]:
    """Return two atoms, and two dimers, whose nearest atoms are `gap` apart."""
    positions = np.array([[0, 0, 0], [gap, 0, 0], [-0.9, 0.7, 0.1], [gap + 0.8, -0.3, 0.8]])
    return [
        Specimen("two atoms", numbers[:2], positions[:2]),
        Specimen("two dimers", numbers, positions),
    ]
