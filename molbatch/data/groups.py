"""A split can keep together the molecules that share a formula, a scaffold or a field's value."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from ase.data import covalent_radii
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.geometry.structures import is_periodic
from molbatch.keys import BOND_I, BOND_J, NUMBERS, PBC, POSITIONS, Key
from molbatch.ragged import Batch, KeyLike, as_key, missing_field, show_key

if TYPE_CHECKING:
    from molbatch.data.dataset import Dataset


def group_ids(data: Dataset, by: KeyLike) -> np.ndarray:
    """Return each molecule's group as [len] ids, which rise with the groups' first molecules.

    "formula" and "scaffold" are worked out; `("formula",)` names a field of that name.
    """
    labels: Iterator[Hashable]
    if by == "formula":
        labels = _formulas(data)
    elif by == "scaffold":
        labels = _scaffolds(data)
    else:
        labels = _field_values(data, check_molecule_field(data, by, "Split by one that is."))
    return number_values(labels)


def number_values(labels: Iterable[Hashable]) -> np.ndarray:
    """Return [n] ids from 0, which equal labels share and which rise with their first places."""
    ids: dict[Hashable, int] = {}
    return np.fromiter((ids.setdefault(label, len(ids)) for label in labels), dtype=np.int64)


def check_molecule_field(data: Dataset, name: KeyLike, way_out: str) -> Key:
    """Return the key of a field that has one value for each molecule."""
    key, known = as_key(name), [as_key(name) for name in data.keys()]
    if key not in known:
        raise missing_field(key, known)
    if key[0] in data.levels:
        raise MolbatchError(f"{show_key(key)} is not a per-molecule field. {way_out}")
    return key


def _formulas(data: Dataset) -> Iterator[bytes]:
    """Yield each molecule's atomic numbers in rising order."""
    for chunk in data.chunks(keys=[NUMBERS]):
        numbers = chunk.column(NUMBERS).numpy().astype(np.int64)
        ordered = np.sort((chunk.batch_ids().numpy() << 16) | numbers).astype(np.uint16).tobytes()
        bounds = (2 * chunk.offsets["atoms"]).tolist()
        yield from [ordered[start:end] for start, end in pairwise(bounds)]


def _field_values(data: Dataset, key: Key) -> Iterator[str]:
    """Yield each molecule's value of a per-molecule field, as text."""
    if not (held := data.present(key)).all():
        raise MolbatchError(
            f"{int((~held).sum())} molecules, the first at {int((~held).nonzero()[0])}, have no "
            f"{show_key(key)} to split by. Leave them out with data[data.present(key)]."
        )
    for chunk in data.chunks(keys=[key]):
        column = chunk.fields[key]
        if isinstance(column, Tensor) and column.is_floating_point():
            column = column + 0.0  # -0.0 is 0.0.
        yield from map(repr, column.tolist())


def _scaffolds(data: Dataset) -> Iterator[str]:
    """Yield each molecule's Bemis-Murcko scaffold: its rings, if any, and what links them."""
    known: dict[bytes, str] = {}
    position = 0
    for chunk in data.chunks(keys=[NUMBERS, POSITIONS, BOND_I, BOND_J, PBC]):
        for numbers, edges in _graphs(chunk, position):
            graph = numbers.tobytes() + b"|" + edges.tobytes()
            if graph not in known:
                if len(known) > 10_000:
                    known.clear()
                known[graph] = _scaffold(numbers, edges)
            yield known[graph]
        position += chunk.size


def _graphs(chunk: Batch, first: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each molecule's [n] atomic numbers and [m, 2] bonds, from distances if it has none."""
    local, periodic = chunk.with_local_indices(), is_periodic(chunk).tolist()
    atoms, bonded = local.level_offsets("atoms").tolist(), local.present(BOND_I).tolist()
    for n in range(chunk.size):
        numbers = local.column(NUMBERS).numpy()[atoms[n] : atoms[n + 1]]
        if bonded[n]:
            rows = slice(*local.offsets["bonds"][n : n + 2].tolist())
            yield numbers, np.stack([local.column(k).numpy()[rows] for k in (BOND_I, BOND_J)], 1)
            continue
        if periodic[n]:
            raise MolbatchError(
                f'Molecule {first + n} is periodic, so it has no scaffold. Split by "formula" or '
                "by a field."
            )
        positions = local.column(POSITIONS).numpy()[atoms[n] : atoms[n + 1]]
        distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
        radii = covalent_radii[numbers]
        yield numbers, np.argwhere(np.triu(distances < 1.2 * (radii[:, None] + radii), 1))


def _scaffold(numbers: np.ndarray, edges: np.ndarray) -> str:
    """Return the scaffold's elements and connections as canonical SMILES.

    Bond orders are left out, so that a molecule from an xyz file and the same from an SDF agree.
    """
    from rdkit import Chem  # It is slow to import.

    partners: dict[int, set[int]] = {n: set() for n in np.flatnonzero(numbers != 1).tolist()}
    for i, j in edges.tolist():
        if i != j and i in partners and j in partners:
            partners[i].add(j)
            partners[j].add(i)
    ends = [atom for atom, others in partners.items() if len(others) < 2]
    while ends:
        atom = ends.pop()
        for other in partners.pop(atom, ()):
            partners[other].discard(atom)
            if len(partners[other]) == 1:
                ends.append(other)
    molecule = Chem.RWMol()
    index = {}
    for atom in partners:
        core_atom = Chem.Atom(int(numbers[atom]))
        core_atom.SetNoImplicit(True)
        index[atom] = molecule.AddAtom(core_atom)
    for atom, others in partners.items():
        for other in others:
            if atom < other:
                molecule.AddBond(index[atom], index[other], Chem.BondType.SINGLE)
    molecule.UpdatePropertyCache(strict=False)
    return Chem.MolToSmiles(molecule)
