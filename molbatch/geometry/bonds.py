"""The bonds that distances show."""

from __future__ import annotations

import torch
from ase.data import covalent_radii

from molbatch.geometry.neighbors import neighbors, pair_vectors
from molbatch.keys import DATASET_INDEX, GEOMETRY_KEYS, NUMBERS, PAIR_I, PAIR_J
from molbatch.ragged import Batch, select

# Atoms are bonded within the sum of their covalent radii and this many Å.
BOND_MARGIN = 0.45


def find_bonded_pairs(batch: Batch, margin: float = BOND_MARGIN) -> Batch:
    """Return a batch's geometry with the level "pairs" of its bonded atoms, in both directions."""
    radii = torch.as_tensor(covalent_radii, device=batch.device)[batch.column(NUMBERS).long()]
    geometry = batch.only([NUMBERS, DATASET_INDEX, *GEOMETRY_KEYS])
    paired = neighbors(geometry, 2 * float(radii.max()) + margin)
    longest = radii[paired.column(PAIR_I)] + radii[paired.column(PAIR_J)] + margin
    return select(paired, pair_vectors(paired).norm(dim=1) < longest, level="pairs")
