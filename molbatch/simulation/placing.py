"""Starting geometries for held coordinates, made by turning or shifting one side of a bond."""

from __future__ import annotations

import math

import numpy as np
import torch

from molbatch.geometry.bonds import BOND_MARGIN, find_bonded_pairs
from molbatch.geometry.internal_coordinates import measure_chains
from molbatch.geometry.neighbors import pair_vectors
from molbatch.geometry.structures import is_periodic
from molbatch.keys import (
    BOND_I,
    BOND_J,
    DATASET_INDEX,
    FIXED_AXES,
    GEOMETRY_KEYS,
    NUMBERS,
    PAIR_I,
    PAIR_J,
    POSITIONS,
)
from molbatch.ragged import Batch
from molbatch.simulation.held import TOLERANCE, Chains, as_array

# For each atom, its bonded atoms, each with the vector from that atom to the image that is meant.
_Bonds = list[list[tuple[int, np.ndarray]]]


def place_fragments(batch: Batch, source: Batch) -> Batch:
    """Return the batch with fragments moved rigidly to meet its held coordinates, where they can.

    They cannot in a ring, between fixed atoms, or if atoms would clash. `source` is as for
    `find_bonds`.
    """
    chains, before = Chains.of(batch), as_array(batch.column(POSITIONS))
    rows = np.flatnonzero(~(abs(chains.errors(before)[0]) < TOLERANCE))
    if not len(rows):
        return batch
    geometry = _geometry_of(batch)
    bonds, positions = find_bonds(batch, source), before.copy()
    fixed = as_array(batch.column(FIXED_AXES).any(1))
    for row in rows:
        _move_fragment(Chains(*(column[[row]] for column in chains)), bonds, fixed, positions)

    i, j, images = _close_pairs(geometry.with_fields({POSITIONS: torch.from_numpy(positions)}))
    old, new = (np.linalg.norm(x[j] - x[i] + images, axis=1) for x in (before, positions))
    ends = {(a, d) for a, *_, d in chains.atoms[chains.sizes < 4].tolist()}
    ids, clashes = as_array(geometry.batch_ids()), new < old - BOND_MARGIN
    for a, b in zip(i[clashes].tolist(), j[clashes].tolist(), strict=True):
        if ends.isdisjoint([(a, b), (b, a)]):
            positions[ids == ids[a]] = before[ids == ids[a]]
    return batch.with_fields({POSITIONS: torch.from_numpy(positions).to(batch.device)})


def _geometry_of(batch: Batch) -> Batch:
    return batch.only([NUMBERS, DATASET_INDEX, *GEOMETRY_KEYS]).to("cpu")


def _close_pairs(geometry: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the [P] i and j of the pairs that are as close as a bond, and their [P, 3] images."""
    paired = find_bonded_pairs(geometry)
    i, j, positions = (as_array(paired.column(key)) for key in (PAIR_I, PAIR_J, POSITIONS))
    return i, j, as_array(pair_vectors(paired)) - (positions[j] - positions[i])


def find_bonds(batch: Batch, source: Batch) -> _Bonds:
    """Return the bonds that distances show, and any that `source` lists for the same atoms."""
    geometry = _geometry_of(batch)
    bonds: _Bonds = [[] for _ in range(geometry.rows())]
    i, j, images = _close_pairs(geometry)
    for a, b, image in zip(i.tolist(), j.tolist(), images, strict=True):
        bonds[a].append((b, image))
    if BOND_I in source.fields and BOND_J in source.fields:
        # A listed bond does not say which periodic image it is to.
        usable = ~is_periodic(source)[source.batch_ids("bonds")]
        for a, b in torch.stack([source.column(BOND_I), source.column(BOND_J)], 1)[usable].tolist():
            bonds[a].append((b, np.zeros(3)))
            bonds[b].append((a, np.zeros(3)))
    return bonds


def _move_fragment(chain: Chains, bonds: _Bonds, fixed: np.ndarray, positions: np.ndarray) -> None:
    """Meet one chain's target in place, by moving the smaller side that is free to move."""
    size, links = int(chain.sizes[0]), chain.links(positions)
    change = float((chain.targets - measure_chains(links, chain.sizes)[0])[0])
    atoms = chain.atoms[0, :size]
    points = positions[atoms[0]] + np.concatenate([np.zeros((1, 3)), links[0].cumsum(0)])[:size]
    # Each value is the same when its chain is read backwards.
    sides = [
        (side, points[::way])
        for way in (1, -1)
        if (side := _find_side(atoms[::way].tolist(), (points - positions[atoms])[::way], bonds))
        and not fixed[list(side)].any()
    ]
    if not sides:
        return
    # At an angle's vertex, a whole molecule goes before a part of the vertex's own.
    joined = {other for other, _ in bonds[atoms[1]]} if size == 3 else set()
    side, points = min(sides, key=lambda found: (not joined.isdisjoint(found[0]), len(found[0])))
    members, first = list(side), points[1] - points[0]
    if size == 2:
        positions[members] += change * first / np.linalg.norm(first)
        return
    axis = points[2] - points[1]
    if size == 3:
        axis = np.cross(axis, first)
        if np.linalg.norm(axis) < 1e-6:  # A straight angle can bend any way.
            axis = np.cross(first, np.eye(3)[abs(first).argmin()])
    # Rodrigues' formula, for the vectors from the chain's second atom.
    turn = np.cross(axis / np.linalg.norm(axis), np.eye(3))
    arms = positions[members] + np.array(list(side.values())) - points[1]
    positions[members] += arms @ (math.sin(change) * turn + (1 - math.cos(change)) * turn @ turn)


def _find_side(atoms: list[int], images: np.ndarray, bonds: _Bonds) -> dict[int, np.ndarray] | None:
    """Return the atoms that move with a chain's last, each with the vector to its joined image.

    There are none if they join the rest of the chain by another way, or have no end.
    """
    hinge = (len(atoms) + 1) // 2 - 1
    side = dict(zip(atoms[hinge + 1 :], images[hinge + 1 :], strict=True))
    waiting = list(side)
    while waiting:
        atom = waiting.pop()
        for other, image in bonds[atom]:
            # An angle's vertex keeps all its bonds' lengths, so a ring through it can turn whole.
            if other == atoms[hinge] and (len(atoms) == 3 or atom == atoms[hinge + 1]):
                continue
            if other in atoms[: hinge + 1]:
                return None
            if other not in side:
                side[other] = side[atom] + image
                waiting.append(other)
            elif math.dist(side[other], side[atom] + image) > 1e-6:
                return None
    return side
