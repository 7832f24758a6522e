"""What molecules have in common: a formula, a scaffold or a field's value."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import NUMBERS, POSITIONS, Key
from molbatch.ragged import Batch, KeyLike, as_key, missing_field, show_key

if TYPE_CHECKING:
    from molbatch.data.dataset import Dataset


def group_ids(data: Dataset, by: KeyLike) -> np.ndarray:
    """[len] numbers that count groups in the order of their first molecules.

    "formula" and "scaffold" are worked out; `("formula",)` names a field of that name.
    """
    if by == "formula":
        labels: Iterator[Hashable] = (
            formula for chunk in data.chunks(keys=[NUMBERS]) for formula in formulas(chunk)
        )
    else:
        labels = _scaffolds(data) if by == "scaffold" else _values(data, as_key(by))
    ids: dict[Hashable, int] = {}
    return np.fromiter((ids.setdefault(label, len(ids)) for label in labels), dtype=np.int64)


def formulas(batch: Batch) -> list[bytes]:
    """For each molecule, its atomic numbers in rising order."""
    numbers = batch.column(NUMBERS).numpy().astype(np.int64)
    ordered = np.sort((batch.batch_ids().numpy() << 16) | numbers).astype(np.uint16).tobytes()
    bounds = (2 * batch.offsets["atoms"]).tolist()
    return [ordered[start:end] for start, end in pairwise(bounds)]


def _values(data: Dataset, key: Key) -> Iterator[Hashable]:
    known = [as_key(name) for name in data.keys()]
    if key not in known:
        raise missing_field(key, known)
    if key[0] in data.levels:
        raise MolbatchError(f"{show_key(key)} is not a per-molecule field. Split by one that is.")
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
    """Bemis-Murcko scaffolds: the rings and what links them. Molecules without rings share one."""
    known: dict[bytes, str] = {}
    position = 0
    for chunk in data.chunks(keys=[NUMBERS, POSITIONS, ("bonds", "i"), ("bonds", "j"), "pbc"]):
        for numbers, edges in _graphs(chunk, position):
            graph = numbers.tobytes() + b"|" + edges.tobytes()
            if graph not in known:
                if len(known) > 10_000:
                    known.clear()
                known[graph] = _scaffold(numbers, edges)
            yield known[graph]
        position += chunk.size


def _graphs(chunk: Batch, first: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each molecule's atomic numbers [n] and bonds [m, 2], guessed from distances if need be."""
    from ase.data import covalent_radii

    local = chunk.with_local_indices()
    atoms, bonded = local.level_offsets("atoms").tolist(), local.present(("bonds", "i")).tolist()
    for n in range(chunk.size):
        numbers = local.column(NUMBERS).numpy()[atoms[n] : atoms[n + 1]]
        if bonded[n]:
            rows = slice(*local.offsets["bonds"][n : n + 2].tolist())
            yield numbers, np.stack([local.column(("bonds", end)).numpy()[rows] for end in "ij"], 1)
            continue
        if "pbc" in local and local.column("pbc")[n].any():
            raise MolbatchError(
                f'Molecule {first + n} is periodic, so it has no scaffold. Split by "formula" or '
                "by a field."
            )
        positions = local.column(POSITIONS).numpy()[atoms[n] : atoms[n + 1]]
        distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
        radii = covalent_radii[numbers]
        yield numbers, np.argwhere(np.triu(distances < 1.2 * (radii[:, None] + radii), 1))


def _scaffold(numbers: np.ndarray, edges: np.ndarray) -> str:
    """The scaffold's elements and connections as canonical SMILES.

    Bond orders are left out, so that a molecule from an xyz file and the same from an SDF agree.
    """
    from rdkit import Chem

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
    molecule: Any = Chem.RWMol()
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
