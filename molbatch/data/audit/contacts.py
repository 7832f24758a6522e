"""These checks on geometry find impossible cells, overlapping atoms, and lengths in bohr."""

from __future__ import annotations

from typing import NamedTuple

import torch
from ase.data import covalent_radii
from torch import Tensor

from molbatch.errors import StructureError
from molbatch.geometry.neighbors import neighbors, pair_vectors
from molbatch.geometry.structures import is_periodic, periodic_axes
from molbatch.keys import CELL, GEOMETRY_KEYS, NUMBERS, PAIR_I, PAIR_J, POSITIONS, Key
from molbatch.ragged import Batch, max_by_molecule, sum_by_molecule

LEAST_REACH = 3.0  # Contacts are complete up to this many Å at least.
# Bonds are 0.8 to 1.15 of the sum of covalent radii; in bohr they read 1.89 times that.
_BOHR_RATIOS = 1.45, 2.2
_NOBLE_GASES = (0, 2, 10, 18, 36, 54, 86)


class Contacts(NamedTuple):
    """The structures of a chunk whose geometry makes sense, and their close pairs of atoms.

    Attributes:
        batch: Those B structures.
        kept: Their [B] positions in the chunk.
        i: The [P] first atoms of the pairs.
        j: The [P] second atoms.
        distances: The [P] lengths of the pairs in Å.
        radii: The [n] covalent radii of the atoms in Å.
    """

    batch: Batch
    kept: Tensor
    i: Tensor
    j: Tensor
    distances: Tensor
    radii: Tensor


def has_numeric_field(batch: Batch, key: Key, shape: tuple[int, ...] = ()) -> bool:
    """Return whether a field is there, holds numbers, and has entries of this shape."""
    column = batch.fields.get(key)
    return isinstance(column, Tensor) and column.shape[1:] == shape


def periodic_vectors(batch: Batch) -> Tensor:
    """Return the [B, 3, 3] cells in Å, with zero rows along the axes that are not periodic."""
    if not has_numeric_field(batch, CELL, (3, 3)):
        return torch.zeros(batch.size, 3, 3, dtype=torch.float64)
    return batch.column(CELL).double() * periodic_axes(batch).unsqueeze(2)


def has_bad_cell(batch: Batch) -> Tensor:
    """Return [B] whether a periodic cell is flat or has no room for its atoms."""
    vectors, periodic = periodic_vectors(batch).nan_to_num(0, 0, 0), periodic_axes(batch)
    metric = vectors @ vectors.mT + torch.diag_embed((~periodic).double())
    measure = torch.linalg.det(metric).clamp(min=0).sqrt()
    return (measure < 1e-3) | (periodic.all(1) & (measure < 0.05 * batch.counts()))


def has_unknown_element(batch: Batch) -> Tensor:
    """Return [B] whether some atomic number is not an element's."""
    numbers = batch.column(NUMBERS).long()
    return sum_by_molecule(batch, ((numbers < 1) | (numbers > 118)).long()) > 0


def has_usable_geometry(batch: Batch) -> Tensor:
    """Return [B] whether a structure has atoms of known elements, finite positions and a cell."""
    if not has_numeric_field(batch, POSITIONS, (3,)):
        return torch.zeros(batch.size, dtype=torch.bool)
    finite = sum_by_molecule(batch, batch.column(POSITIONS).double()).isfinite().all(1)
    finite &= periodic_vectors(batch).isfinite().all(2).all(1)
    held = batch.present(NUMBERS) & batch.present(POSITIONS) & (batch.counts() > 0)
    return held & finite & ~has_unknown_element(batch) & ~has_bad_cell(batch)


def find_contacts(batch: Batch, usable: Tensor) -> Contacts:
    """Return the contacts of the [B] usable structures, less those that the search refuses."""
    kept = usable.nonzero().squeeze(1)
    while True:
        chosen = batch.take(kept)
        radii = torch.from_numpy(covalent_radii)[chosen.column(NUMBERS).long()]
        reach = 2 * _BOHR_RATIOS[1] * float(radii.max()) if len(radii) else 0
        geometry = chosen.only(GEOMETRY_KEYS).to(dtype=torch.float64)
        try:
            paired = neighbors(geometry, min(max(reach, LEAST_REACH), 6.0))
        except StructureError as error:
            kept = kept[kept != kept[error.position]]
            continue
        i, j = paired.column(PAIR_I), paired.column(PAIR_J)
        return Contacts(chosen, kept, i, j, pair_vectors(paired).norm(dim=1), radii)


def has_overlap(contacts: Contacts) -> Tensor:
    """Return [B] whether two atoms are nearer than half a bond, or than 0.5 Å."""
    batch, _, i, j, distances, radii = contacts
    close = distances < (0.5 * (radii[i] + radii[j])).clamp(0.5, 1.5)
    return torch.bincount(batch.batch_ids()[i[close]], minlength=batch.size) > 0


def measure_crowding(contacts: Contacts) -> Tensor:
    """Return [B, 2] the shortest distance over the sum of covalent radii, and bonds an atom."""
    batch, _, i, j, distances, radii = contacts
    ratios, owners = distances / (radii[i] + radii[j]), batch.batch_ids()[i]
    shortest = radii.new_full((batch.size,), 3.0).scatter_reduce_(0, owners, ratios, "amin")
    bonds = radii.new_zeros(batch.size).index_add_(0, owners, 1 / (1 + (ratios / 1.3) ** 12))
    return torch.stack([shortest, bonds / batch.counts()], 1)


def bohr_evidence(contacts: Contacts) -> tuple[Tensor, Tensor, Tensor]:
    """Return three [B] masks on whether lengths are in bohr.

    They mark the structures that could have bonds, those whose bonds all look 1.9 times too long,
    and those among them for which nothing else would explain that.
    """
    batch, _, i, j, distances, radii = contacts
    numbers = batch.column(NUMBERS)
    nearest = torch.full_like(radii, torch.inf)
    nearest.scatter_reduce_(0, i, distances / (radii[i] + radii[j]), "amin")
    bonding = ~torch.isin(numbers, torch.tensor(_NOBLE_GASES))
    atoms = sum_by_molecule(batch, bonding.long())
    stretched = bonding & (nearest > _BOHR_RATIOS[0]) & (nearest < _BOHR_RATIOS[1])
    judged = (atoms > 1) | ((atoms > 0) & is_periodic(batch))
    suspect = judged & (sum_by_molecule(batch, stretched.long()) >= 0.8 * atoms)
    suspect &= -max_by_molecule(batch, -nearest) > 1.35
    # A stretched dimer or an expanded metal looks the same, but a molecule with hydrogens does not.
    has_hydrogen = sum_by_molecule(batch, (numbers == 1).long()) > 0
    return judged, suspect, suspect & has_hydrogen & (atoms > 2)
