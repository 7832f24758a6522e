"""Checks on geometry: cells, overlapping atoms, and lengths in bohr."""

from __future__ import annotations

from typing import NamedTuple

import torch
from ase.data import covalent_radii
from torch import Tensor

from molbatch.data.audit.findings import per_frame, periodic_axes, periodic_vectors
from molbatch.errors import StructureError
from molbatch.geometry.neighbors import neighbors, pair_vectors
from molbatch.keys import NUMBERS, POSITIONS
from molbatch.ragged import Batch

LEAST_REACH = 3.0
# Bonds are 0.8 to 1.15 of the sum of covalent radii; in bohr they read 1.89 times that.
_BOHR_RATIOS = 1.45, 2.2
_NOBLE_GASES = (0, 2, 10, 18, 36, 54, 86)


class Contacts(NamedTuple):
    """Structures whose geometry makes sense, and the distances between their atoms."""

    batch: Batch
    kept: Tensor
    """[B] positions in the chunk."""
    i: Tensor
    j: Tensor
    distances: Tensor
    radii: Tensor


def bad_cells(batch: Batch) -> Tensor:
    """[B] periodic, with a cell that is flat or has no room for its atoms."""
    vectors, periodic = periodic_vectors(batch).nan_to_num(0, 0, 0), periodic_axes(batch)
    metric = vectors @ vectors.mT + torch.diag_embed((~periodic).double())
    measure = torch.linalg.det(metric).clamp(min=0).sqrt()
    return (measure < 1e-3) | (periodic.all(1) & (measure < 0.05 * batch.counts()))


def contacts_of(batch: Batch, usable: Tensor) -> Contacts:
    """Pairs of the usable structures. Those that the search refuses are left out as well."""
    kept = usable.nonzero().squeeze(1)
    while True:
        chosen = batch.take(kept)
        radii = torch.from_numpy(covalent_radii)[chosen.column(NUMBERS).long()]
        reach = 2 * _BOHR_RATIOS[1] * float(radii.max()) if len(radii) else 0
        geometry = chosen.only([POSITIONS, "cell", "pbc"]).to(dtype=torch.float64)
        try:
            paired = neighbors(geometry, min(max(reach, LEAST_REACH), 6.0))
        except StructureError as error:
            kept = kept[kept != kept[error.position]]
            continue
        i, j = paired.column(("pairs", "i")), paired.column(("pairs", "j"))
        return Contacts(chosen, kept, i, j, pair_vectors(paired).norm(dim=1), radii)


def overlapping(contacts: Contacts) -> Tensor:
    """[B] whether two atoms are nearer than half a bond, or than 0.5 Å."""
    batch, _, i, j, distances, radii = contacts
    close = distances < (0.5 * (radii[i] + radii[j])).clamp(0.5, 1.5)
    return torch.bincount(batch.batch_ids()[i[close]], minlength=batch.size) > 0


def bohr_evidence(contacts: Contacts) -> tuple[Tensor, Tensor, Tensor]:
    """[B] each: could have bonds; has them all 1.9 times too long; and is hard to explain so."""
    batch, _, i, j, distances, radii = contacts
    numbers = batch.column(NUMBERS)
    nearest = torch.full_like(radii, torch.inf)
    nearest.scatter_reduce_(0, i, distances / (radii[i] + radii[j]), "amin")
    bonding = ~torch.isin(numbers, torch.tensor(_NOBLE_GASES))
    atoms = per_frame(batch, bonding.long(), "sum")
    stretched = bonding & (nearest > _BOHR_RATIOS[0]) & (nearest < _BOHR_RATIOS[1])
    judged = (atoms > 1) | ((atoms > 0) & periodic_axes(batch).any(1))
    suspect = judged & (per_frame(batch, stretched.long(), "sum") >= 0.8 * atoms)
    suspect &= per_frame(batch, nearest, "amin") > 1.35
    # A stretched dimer or an expanded metal looks the same, but a molecule with hydrogens does not.
    has_hydrogen = per_frame(batch, (numbers == 1).long(), "sum") > 0
    return judged, suspect, suspect & has_hydrogen & (atoms > 2)
