"""The features of a molecule's bond graph, computed from its stored columns."""

from __future__ import annotations

import functools

import numpy as np
import torch
from ase.data import atomic_masses, covalent_radii
from torch import Tensor

from molbatch.jit import kernel
from molbatch.keys import BOND_I, BOND_J, NUMBERS, Key
from molbatch.nn.fields import REVERSE, direct_bonds
from molbatch.ragged import Batch, Column, offsets_of

ATOM_COLUMNS: list[Key] = [
    NUMBERS,
    *(
        ("atoms", name)
        for name in ("implicit_hydrogens", "formal_charges", "radical_electrons", "chirality")
    ),
]
BOND_COLUMNS: list[Key] = [("bonds", name) for name in ("order", "aromatic", "stereo")]
# Model files hold weights for the features in this order, so neither may change.
NODE_FEATURES, BOND_FEATURES = 69, 14
_LARGEST_RING = 8
_PERIOD_ENDS = np.array([0, 2, 10, 18, 36, 54, 86, 118])


def featurize(batch: Batch) -> Batch:
    """Return the graph of a batch's heavy atoms, in which hydrogens are counts.

    The level "nodes" has [NODE_FEATURES] "features", and "atom", its row among the atoms. Each
    atom has its "node", which for a hydrogen is its neighbour's. The level "bonds" joins nodes in
    both directions, and has [BOND_FEATURES] "features" and "reverse".
    """
    device, dtype = batch.device, batch.column(BOND_COLUMNS[0]).dtype
    # The arrays are small, so NumPy on the host is quicker than a hundred torch calls anywhere.
    batch = direct_bonds(batch.to("cpu"))
    numbers, implicit, charges, radicals, chirality = (
        batch.column(key).numpy() for key in ATOM_COLUMNS
    )
    i, j, reverse = (batch.column(key).numpy() for key in (BOND_I, BOND_J, REVERSE))
    is_plain = (numbers == 1) & (charges == 0) & (np.bincount(i, minlength=len(numbers)) == 1)
    to_parent = is_plain[i] & (numbers[j] != 1)
    is_node = np.ones(len(numbers), bool)
    is_node[i[to_parent]] = False
    atoms, node = np.flatnonzero(is_node), np.cumsum(is_node) - 1
    node[i[to_parent]] = node[j[to_parent]]
    hydrogens = (implicit + np.bincount(j[to_parent], minlength=len(numbers)))[atoms]

    is_kept = is_node[i] & is_node[j]
    order, aromatic, stereo = (batch.column(key).double().numpy()[is_kept] for key in BOND_COLUMNS)
    i, j = node[i[is_kept]], node[j[is_kept]]
    reverse = (np.cumsum(is_kept) - 1)[reverse[is_kept]]
    aromatic = (aromatic != 0) | (order == 1.5)
    order = np.where(aromatic, 1.5, order)

    def count(bonds: np.ndarray) -> np.ndarray:
        return np.bincount(i[bonds], minlength=len(atoms))

    degrees = np.bincount(i, minlength=len(atoms))
    rings = find_ring_sizes(np.append(0, np.cumsum(degrees)), j)
    in_rings = np.zeros((len(atoms), _LARGEST_RING - 1), bool)
    in_rings[i[rings > 0], np.clip(rings[rings > 0] - 3, 0, _LARGEST_RING - 2)] = True
    numbers, is_unsaturated = numbers[atoms], count(order > 1) > 0
    # A lone pair of N, O or S joins the π system next to it.
    has_pi = is_unsaturated | (np.isin(numbers, (7, 8, 16)) & (count(is_unsaturated[j]) > 0))
    nodes = [
        _element_table()[np.clip(numbers, 0, 118)],
        _one_hot(degrees, 6),
        _one_hot(hydrogens, 5),
        _one_hot(degrees + hydrogens, 6),
        _one_hot(charges[atoms] + 2, 5),
        _one_hot(count(rings > 0) - 1, 3),
        in_rings,
        *(count(bonds) > 0 for bonds in (aromatic, order == 2, order == 3)),
        count(order == 2) > 1,
        has_pi,
        charges[atoms],
        radicals[atoms] > 0,
        # The stored signs depend on the order of the atoms, so only their presence counts.
        chirality[atoms] != 0,
    ]
    bonds = [
        *(order == value for value in (1, 1.5, 2, 3)),
        has_pi[i] & has_pi[j],
        stereo != 0,
        _one_hot(rings - 2, _LARGEST_RING),
    ]
    fields: dict[Key, Column] = {
        ("nodes", "features"): torch.from_numpy(np.column_stack(nodes)).to(dtype),
        ("nodes", "atom"): torch.from_numpy(atoms),
        ("atoms", "node"): torch.from_numpy(node),
        ("bonds", "features"): torch.from_numpy(np.column_stack(bonds)).to(dtype),
        BOND_I: torch.from_numpy(i),
        BOND_J: torch.from_numpy(j),
        REVERSE: torch.from_numpy(reverse),
        NUMBERS: batch.column(NUMBERS),
    }
    offsets = {
        "atoms": batch.offsets["atoms"],
        "nodes": _offsets_of_kept(is_node, batch.offsets["atoms"]),
        "bonds": _offsets_of_kept(is_kept, batch.offsets["bonds"]),
    }
    return Batch(batch.size, fields, offsets).map_tensors(lambda tensor: tensor.to(device))


@kernel
def find_ring_sizes(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return the size of each directed bond's smallest ring, or 0 if it has none of up to 64 atoms.

    The bonds of atom a end at `ends[starts[a] : starts[a + 1]]`.
    """
    atoms = len(starts) - 1
    sizes, queue = np.zeros(len(ends), np.int64), np.empty(atoms, np.int64)
    depths, seen_from = np.zeros(atoms, np.int64), np.full(atoms, -1)
    for first in range(atoms):
        for bond in range(starts[first], starts[first + 1]):
            last = ends[bond]
            if starts[last + 1] - starts[last] < 2:
                continue
            # A breadth-first search for the shortest other way between the bond's atoms.
            queue[0], depths[first], seen_from[first] = first, 1, bond
            head, tail = 0, 1
            while head < tail and sizes[bond] == 0 and depths[queue[head]] < 64:
                atom = queue[head]
                head += 1
                for other in ends[starts[atom] : starts[atom + 1]]:
                    if other == last and atom != first:
                        sizes[bond] = depths[atom] + 1
                    elif other != last and seen_from[other] != bond:
                        queue[tail], depths[other], seen_from[other] = other, depths[atom] + 1, bond
                        tail += 1
    return sizes


@functools.cache
def _element_table() -> np.ndarray:
    """Return each atomic number's period, group (0 in the f block), mass and covalent radius."""
    numbers = np.arange(119)
    period = np.searchsorted(_PERIOD_ENDS, numbers).clip(1)
    from_left, from_right = numbers - _PERIOD_ENDS[period - 1], _PERIOD_ENDS[period] - numbers
    group = np.where((from_left <= 2) & (numbers != 2), from_left, (18 - from_right).clip(2))
    group[(from_left > 2) & (group == 2)] = 0
    sizes = atomic_masses[:119] / 100, covalent_radii[:119], numbers == 0
    return np.column_stack([_one_hot(period - 1, 7), _one_hot(group, 19), *sizes])


def _one_hot(values: np.ndarray, size: int) -> np.ndarray:
    """Return [rows, size] flags. The first and the last stand for all values beyond them too."""
    return values.clip(0, size - 1)[:, None] == np.arange(size)


def _offsets_of_kept(is_kept: np.ndarray, offsets: Tensor) -> Tensor:
    return offsets_of(torch.from_numpy(is_kept).long())[offsets]
