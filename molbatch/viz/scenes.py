"""A scene is what is drawn of one molecule: its balls, sticks and arrows, and its cell."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np
import torch
from ase.data import chemical_symbols, covalent_radii
from ase.data.colors import jmol_colors
from ase.formula import Formula

from molbatch.geometry.structures import is_periodic
from molbatch.keys import BOND_I, BOND_J, CELL, FILLER, NAME, NUMBERS, POSITIONS, Key
from molbatch.ragged import Batch
from molbatch.viz.coloring import hex_colors
from molbatch.viz.markup import plural

ARROW_COLOR = "#d01c8b"
_BOND_STRETCH = 1.2
# In Å. Nearer than this, one ball may be inside another, and the picture look healthy.
_HIDDEN = 0.5
_CORNERS = np.array(list(product((0, 1), repeat=3)))
_EDGES = np.array([(a, b) for a, b in combinations(_CORNERS, 2) if np.abs(a - b).sum() == 1])
# Seen along an axis, a crystal's atoms would hide one another.
_OBLIQUE = np.array([[0.951, 0.309, 0.0], [-0.08, 0.246, 0.966], [0.298, -0.919, 0.259]]).T


@dataclass(frozen=True)
class Scene:
    """One molecule's shapes, in Å about its centre, and turned so that z points at the viewer.

    Attributes:
        numbers: The [n] atomic numbers, with 0 for whatever is no element.
        colors: The [n] colours of the balls, as in "#ff0d0d".
        positions: The [n, 3] centres of the balls.
        bonds: The [m, 2] atoms that sticks join.
        arrows: The [k, 2, 3] tails and tips of the arrows.
        edges: The [12, 2, 3] ends of a periodic cell's edges, or none.
        faults: What could not be drawn, in words.
    """

    numbers: np.ndarray
    colors: list[str]
    positions: np.ndarray
    bonds: np.ndarray
    arrows: np.ndarray
    edges: np.ndarray
    faults: list[str]

    def radii(self) -> np.ndarray:
        """Return the [n] radii of the balls."""
        return _ball_radii(self.numbers)


def has_geometry(one: Batch) -> bool:
    """Return whether a batch of one molecule has numbers and [n, 3] positions."""
    held = all(key in one.fields and one.present(key).all() for key in (NUMBERS, POSITIONS))
    return held and one.fields[POSITIONS].shape[1:] == (3,) and one.fields[NUMBERS].ndim == 1


def scene_of(
    one: Batch, arrows: Key | None = None, scale: float = 1.0, colors: np.ndarray | None = None
) -> Scene:
    """Return the scene of a batch of one molecule.

    Arrows are the field `arrows` times `scale`. The [n] `colors` are by default Jmol's.
    """
    positions = one.column(POSITIONS).double().numpy()
    placed = np.isfinite(positions).all(1)
    lost = int((~placed).sum())
    faults = [f"{plural(lost, 'atom')} without a finite position"] if lost else []
    numbers, positions = _numbers(one)[placed], positions[placed]
    cell = _periodic_cell(one)
    edges = np.zeros((0, 2, 3)) if cell is None else _EDGES @ cell
    bonds = _close_pairs(numbers, positions)
    gaps = np.linalg.norm(positions[bonds[:, 0]] - positions[bonds[:, 1]], axis=1)
    if gaps.min(initial=np.inf) < _HIDDEN:
        i, j = sorted(np.flatnonzero(placed)[bonds[gaps.argmin()]])
        faults.append(f"atoms {i} and {j} are {gaps.min():.2f} Å apart")
    if cell is None and placed.all() and BOND_I in one.fields and one.rows("bonds"):
        bonds = torch.stack([one.column(BOND_I), one.column(BOND_J)], 1).numpy()
    segments = np.zeros((0, 2, 3))
    if arrows is not None and one.present(arrows).all():
        vectors = scale * one.column(arrows).double().numpy()[placed]
        finite = np.isfinite(vectors).all(1)
        if not finite.all():
            faults.append(f"{plural(int((~finite).sum()), 'arrow')} not finite")
        vectors, lengths = vectors[finite], np.linalg.norm(vectors[finite], axis=1)
        # Each starts at its ball's surface, where even a short one shows.
        outwards = _ball_radii(numbers[finite]) / np.maximum(lengths, 1e-12)
        tails = positions[finite] + outwards[:, None] * vectors
        segments = np.stack([tails, tails + vectors], 1)
    elif arrows is not None:
        faults.append(f"no {arrows[-1]}")
    points = np.concatenate([positions, edges.reshape(-1, 3)])
    centre = points.mean(0) if len(points) else np.zeros(3)
    turn = _widest_view(positions - centre) if cell is None else _OBLIQUE
    positions, segments, edges = ((part - centre) @ turn for part in (positions, segments, edges))
    if colors is None:
        fills = hex_colors(jmol_colors[np.where(numbers < len(jmol_colors), numbers, 0)])
    else:
        fills = colors[placed].tolist()
    return Scene(numbers, fills, positions, bonds, segments, edges, faults)


def title_of(one: Batch, position: int) -> str:
    """Return a molecule's position and its name, or else its formula."""
    if FILLER in one.fields and one.column(FILLER).all():
        return f"{position}: filler"
    if NAME in one.fields and one.present(NAME).all():
        return f"{position}: {one.fields[NAME].tolist()[0]}"
    if not has_geometry(one):
        return str(position)
    symbols = Counter(chemical_symbols[number] for number in _numbers(one))
    return f"{position}: {Formula.from_dict(symbols).format('hill')}"


def _numbers(one: Batch) -> np.ndarray:
    numbers = one.column(NUMBERS).long().numpy()
    return np.where((numbers > 0) & (numbers < len(chemical_symbols)), numbers, 0)


def _ball_radii(numbers: np.ndarray) -> np.ndarray:
    return 0.12 + 0.33 * covalent_radii[numbers]


def _periodic_cell(one: Batch) -> np.ndarray | None:
    if CELL not in one.fields or not is_periodic(one).any():
        return None
    cell = one.column(CELL)[0].double().numpy()
    return cell if cell.shape == (3, 3) and np.isfinite(cell).all() else None


def _close_pairs(numbers: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the [m, 2] atoms near enough for a covalent bond, never across a cell's wall."""
    reach = _BOND_STRETCH * covalent_radii[numbers]
    pairs = [
        (i, j)
        for i, at in enumerate(positions)
        for j in np.flatnonzero(np.linalg.norm(positions[:i] - at, axis=1) < reach[:i] + reach[i])
    ]
    return np.array(pairs, dtype=int).reshape(-1, 2)


def _widest_view(centred: np.ndarray) -> np.ndarray:
    """Return the [3, 3] rotation to the principal axes, tilted so that no atom hides another."""
    axes = np.linalg.eigh(centred.T @ centred / max(len(centred), 1))[1][:, ::-1].copy()
    # A reflection would show the other enantiomer.
    axes[:, 2] = np.cross(axes[:, 0], axes[:, 1])
    c, s = np.cos(0.3), np.sin(0.3)
    about_x, about_y = [[1, 0, 0], [0, c, -s], [0, s, c]], [[c, 0, s], [0, 1, 0], [-s, 0, c]]
    return axes @ np.array(about_x) @ np.array(about_y)
