"""The structures from which sampling starts, and their random variations."""

from __future__ import annotations

import os
import re
import warnings
from pathlib import Path

import numpy as np
import torch
from ase.data import covalent_radii
from scipy.spatial import distance, transform
from torch import Tensor

from molbatch.data.opening import Data, open_dataset
from molbatch.errors import MolbatchWarning
from molbatch.geometry.bonds import find_bonded_pairs
from molbatch.geometry.components import label_components
from molbatch.geometry.structures import is_periodic, periodic_axes, structure_error
from molbatch.io.formats.smiles import listed_smiles
from molbatch.io.repair import require_complete
from molbatch.io.valence import has_metal
from molbatch.keys import (
    BOND_I,
    BOND_J,
    CELL,
    DEFAULT_STATE,
    GEOMETRY_KEYS,
    NAME,
    NUMBERS,
    PAIR_I,
    PAIR_J,
    POSITIONS,
    Key,
)
from molbatch.nn.preparation import require_atoms
from molbatch.options import ReadKeywords, ReadOptions
from molbatch.paths import PathLike
from molbatch.ragged import Batch, offsets_of, show_key
from molbatch.simulation.carry_over import warn_of_structures
from molbatch.simulation.constraints import fixed_coordinates
from molbatch.simulation.systems import electronic_states

CONFORMERS = 8
# The standard deviation of each component of a random strain.
_STRAIN = 0.025
# A bond shorter than this share of its atoms' covalent radii is double. An amide's is at 0.92.
_DOUBLE_BOND = 0.9
# A turn may bring two atoms no closer than their covalent radii and this many Å.
_CLASH = 0.9
_SINGLE: Key = ("bonds", "single")
_SHORTEST_CELL = 5.0  # In Å, which is the default cutoff.
_OF_ATOMS = re.compile(r"masses|(initial|formal)_.*")


def open_starts(source: Data, reading: ReadKeywords, out: PathLike = "") -> Batch:
    """Return the structures with just the fields that say what they are, and no labels.

    Text is SMILES unless it names a file or a folder other than the run's own, `out`.
    """
    names = list(source) if isinstance(source, list | tuple) else [source]
    # SMILES are read without the space, and it keeps them from naming that folder.
    names = [f"{x} " if isinstance(x, str) and Path(x) == Path(out) else x for x in names]
    if (smiles := listed_smiles(names, ReadOptions(format="smiles"))) and not any(
        map(os.path.exists, smiles)
    ):
        source, reading = smiles, {"conformers": CONFORMERS, "format": "smiles", **reading}
    data = open_dataset(source, **reading)
    batch = data.gather(torch.arange(len(data))).detach().to("cpu", torch.float64)
    require_atoms(batch.fields)
    require_complete(batch)
    starts = batch.only([key for key in batch.fields if _says_what_it_is(batch, key)])
    if left := [key for key in batch.fields if key not in starts.fields and _is_float(batch, key)]:
        warnings.warn(
            f"Learning leaves out {', '.join(map(show_key, left))}. It obeys no constraint but "
            "fixed atoms, and uses no labels but the teacher's.",
            MolbatchWarning,
            stacklevel=4,
        )
    _check_sizes(starts)
    return _mark_single_bonds(starts if BOND_I in starts.fields else _add_bonds(starts))


def _check_sizes(starts: Batch) -> None:
    """Refuse lone atoms and name small cells, on which any model would seem far too good."""
    advice = "Repeat a crystal's cell, as with ASE's atoms.repeat(2)."
    if (is_lone := starts.counts() < 2).any():
        fault = f"has under two atoms, and so no forces to learn from. Leave it out. {advice}"
        raise structure_error(starts, int(is_lone.nonzero()[0]), fault)
    if CELL in starts.fields:
        is_short = (starts.column(CELL).norm(dim=2) < _SHORTEST_CELL) & periodic_axes(starts)
        warn_of_structures(
            is_short.any(1),
            f"repeat within {_SHORTEST_CELL:g} Å, so near atoms move together. The model will be "
            f"worse on larger cells than its report says. {advice}",
            5,
        )


def _mark_single_bonds(batch: Batch) -> Batch:
    """Say once which bonds are single, since the lengths in a hot frame would mislead."""
    if BOND_I not in batch.fields:
        return batch
    radii = torch.as_tensor(covalent_radii)[batch.column(NUMBERS).long()]
    i, j, positions = map(batch.column, (BOND_I, BOND_J, POSITIONS))
    is_long = (positions[j] - positions[i]).norm(dim=1) > _DOUBLE_BOND * (radii[i] + radii[j])
    orders = batch.column_or(("bonds", "order"), is_long.double())
    return batch.with_fields({_SINGLE: orders == 1})


def _add_bonds(batch: Batch) -> Batch:
    """List the bonds of molecules without metals, which can then be twisted and kept whole."""
    elements = batch.column(NUMBERS).split(batch.counts().tolist())
    is_covalent = ~is_periodic(batch) & ~torch.tensor([has_metal(z.tolist()) for z in elements])
    if not is_covalent.any():
        return batch
    paired = find_bonded_pairs(batch)
    i, j, owners = paired.column(PAIR_I), paired.column(PAIR_J), paired.batch_ids("pairs")
    kept = (i < j) & is_covalent[owners]
    offsets = {"bonds": offsets_of(owners[kept].bincount(minlength=batch.size))}
    return batch.with_fields({BOND_I: i[kept], BOND_J: j[kept]}, offsets=offsets)


def _is_float(batch: Batch, key: Key) -> bool:
    return isinstance(column := batch.fields[key], Tensor) and column.is_floating_point()


def _says_what_it_is(batch: Batch, key: Key) -> bool:
    if key[0] == "atoms" and key != POSITIONS:
        return not _is_float(batch, key) or bool(_OF_ATOMS.fullmatch(key[-1]))
    return key[0] == "bonds" or key in (*GEOMETRY_KEYS, *DEFAULT_STATE, NAME, ("smiles",))


def list_kinds(batch: Batch) -> list[set[object]]:
    """Return for each structure what a model must have seen to take it: elements and state."""
    elements = batch.column(NUMBERS).split(batch.counts().tolist())
    states = electronic_states(batch).tolist()
    return [{*own.tolist(), tuple(state)} for own, state in zip(elements, states, strict=True)]


def cover_kinds(batch: Batch) -> list[int]:
    """Return the places of a few structures that together have every element and state."""
    kinds, places = list_kinds(batch), []
    lacking = set().union(*kinds)
    while lacking:
        places.append(max(range(batch.size), key=lambda place: len(kinds[place] & lacking)))
        lacking -= kinds[places[-1]]
    return places


def rattle(batch: Batch, lengths: Tensor, rng: np.random.Generator) -> Batch:
    """Move the free coordinates at random, with each structure's [B] standard deviation in Å."""
    noise = torch.from_numpy(rng.normal(size=(batch.rows(), 3))) * ~fixed_coordinates(batch)
    moves = noise * lengths[batch.batch_ids()].unsqueeze(1)
    return batch.with_fields({POSITIONS: batch.column(POSITIONS) + moves})


def strain(batch: Batch, rng: np.random.Generator) -> Batch:
    """Strain each fully periodic cell at random, so that a model learns its stress."""
    bulk = periodic_axes(batch).all(1).view(-1, 1, 1)
    if not bulk.any():
        return batch
    shear, swelling = rng.normal(size=(batch.size, 3, 3)), rng.normal(size=(batch.size, 1, 1))
    strains = torch.from_numpy((shear + shear.mT) / 4 + swelling * np.eye(3)) * _STRAIN
    deformation = torch.eye(3) + strains * bulk
    positions = (batch.column(POSITIONS).unsqueeze(1) @ deformation[batch.batch_ids()]).squeeze(1)
    return batch.with_fields({POSITIONS: positions, CELL: batch.column(CELL) @ deformation})


def twist(batch: Batch, rng: np.random.Generator) -> Batch:
    """Turn some single bonds of each free molecule by any angle, so as to reach the barriers."""
    if BOND_I not in batch.fields:
        return batch
    positions = batch.column(POSITIONS).numpy().copy()
    radii, fixed = covalent_radii[batch.column(NUMBERS).numpy()], fixed_coordinates(batch)
    bonds = torch.stack([batch.column(BOND_I), batch.column(BOND_J)]).numpy()
    atoms, rows = (batch.offsets[level].tolist() for level in ("atoms", "bonds"))
    for place in (~is_periodic(batch)).nonzero().flatten().tolist():
        own = slice(atoms[place], atoms[place + 1])
        if not fixed[own].any():
            listed = slice(rows[place], rows[place + 1])
            own_bonds, single = bonds[:, listed] - atoms[place], batch.column(_SINGLE)[listed]
            _twist_molecule(positions[own], radii[own], own_bonds, single.numpy(), rng)
    return batch.with_fields({POSITIONS: torch.from_numpy(positions)})


def _twist_molecule(
    positions: np.ndarray,
    radii: np.ndarray,
    bonds: np.ndarray,
    single: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Turn about half of a molecule's [2, b] bonds in place, of those that are free to turn."""
    degrees = np.bincount(bonds.ravel(), minlength=len(radii))
    lengths = np.linalg.norm(positions[bonds[1]] - positions[bonds[0]], axis=1)
    single = (degrees[bonds] > 1).all(0) & single
    for bond in rng.permutation(np.flatnonzero(single & (rng.random(len(single)) < 0.5))):
        i, j = bonds[:, bond]
        parts = label_components(np.delete(bonds, bond, 1), len(radii))[2]
        if parts[i] == parts[j]:  # It is in a ring.
            continue
        side, axis = parts == parts[j], (positions[j] - positions[i]) / lengths[bond]
        turn = transform.Rotation.from_rotvec(axis * rng.uniform(-np.pi, np.pi))
        turned = turn.apply(positions[side] - positions[j]) + positions[j]
        before, after = (distance.cdist(x, positions[~side]) for x in (positions[side], turned))
        if (after > np.minimum(before - 1e-6, radii[side, None] + radii[~side] + _CLASH)).all():
            positions[side] = turned
