"""This check finds a structure that comes twice, even if moved, turned, wrapped or renumbered."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from molbatch.data.audit.contacts import LEAST_REACH, Contacts, has_numeric_field, periodic_vectors
from molbatch.geometry.structures import periodic_axes
from molbatch.jit import kernel
from molbatch.keys import CHARGE, DEFAULT_STATE, MULTIPLICITY, NUMBERS, POSITIONS, Key
from molbatch.ragged import Batch, max_by_molecule, sum_by_molecule

TOLERANCE = 2e-4  # Å: above the rounding of four decimals, far below a step of dynamics.
_MILLER_INDICES = ((1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 1))


def state_excess(batch: Batch, key: Key) -> Tensor:
    """Return [B] how far the charge, or the multiplicity, is from that of a neutral singlet."""
    usual = torch.tensor(DEFAULT_STATE[key], dtype=torch.float64)
    if not (has_numeric_field(batch, key) or has_numeric_field(batch, key, (1,))):
        return usual.new_zeros(batch.size)
    return (batch.column_or(key, usual) - usual).flatten().nan_to_num()


def species_ids(batch: Batch) -> np.ndarray:
    """Return a [B] int64 hash of formula, charge, multiplicity and the number of periodic axes."""
    codes = np.random.PCG64(0).random_raw(128).view(np.int64)
    ids = sum_by_molecule(batch, torch.from_numpy(codes)[batch.column(NUMBERS).long()]).numpy()
    ids = ids + codes[-1] * periodic_axes(batch).sum(1).numpy()
    for code, key in ((codes[-2], CHARGE), (codes[-3], MULTIPLICITY)):
        ids = ids + code * (100 * state_excess(batch, key)).round().long().numpy()
    return ids


def signatures(contacts: Contacts) -> np.ndarray:
    """Return [B, k] lengths in Å that change about as much as an atom moves, and are invariant."""
    batch, _, i, j, distances, _ = contacts
    ids, positions = batch.batch_ids(), batch.column(POSITIONS).double()
    atoms = batch.counts().clamp(min=1).double()
    weights = 0.5 + 0.5 * (batch.column(NUMBERS).double() * 0.618034 % 1)

    # Along periodic axes a position has no meaning but its phase; along the others it has.
    vectors = periodic_vectors(batch)
    phases = torch.zeros(batch.size, len(_MILLER_INDICES), dtype=torch.float64)
    if vectors.any():
        fractions = torch.einsum("na,nab->nb", positions, torch.linalg.pinv(vectors)[ids])
        positions = positions - torch.einsum("nb,nba->na", fractions, vectors[ids])
        angles = 2 * math.pi * fractions @ torch.tensor(_MILLER_INDICES, dtype=torch.float64).T
        structure_factors = sum_by_molecule(
            batch, torch.polar(weights.unsqueeze(1).expand_as(angles), angles)
        ).abs()
        phases = structure_factors * (vectors.norm(dim=2).amax(1) / (20 * atoms.sqrt())).unsqueeze(
            1
        )
    centred = positions - (sum_by_molecule(batch, positions) / atoms.unsqueeze(1))[ids]
    spread = sum_by_molecule(
        batch, weights[:, None, None] * centred.unsqueeze(2) * centred.unsqueeze(1)
    )
    axes = torch.linalg.eigvalsh(spread / atoms[:, None, None]).clamp(min=0).sqrt()
    closeness = 0.2 * weights[j] * (LEAST_REACH - distances).clamp(min=0)
    crowding = torch.zeros_like(weights).index_add_(0, i, closeness)
    # Extremes notice one atom that has moved, however many there are.
    summaries = []
    for values in (centred.norm(dim=1) * weights, crowding * weights):
        mean = sum_by_molecule(batch, values) / atoms
        summaries += [mean, max_by_molecule(batch, values), -max_by_molecule(batch, -values)]
    lattice = torch.linalg.svdvals(vectors) if vectors.any() else vectors[:, 0]
    return torch.cat([torch.stack(summaries, 1), axes, phases, lattice], 1).float().numpy()


def first_equal(species: np.ndarray, signature: np.ndarray) -> np.ndarray:
    """Return the [N] first structure that each is the same as: itself, unless it is a repeat."""
    along = signature.mean(1, dtype=np.float64)
    order = np.lexsort((along, species))
    leaders = np.empty(len(order), dtype=np.int64)
    leaders[order] = order[_find_leaders(species[order], along[order], signature[order], TOLERANCE)]
    firsts = np.arange(len(order))
    np.minimum.at(firsts, leaders, np.arange(len(order)))
    return firsts[leaders]


@kernel
def _find_leaders(
    species: np.ndarray, along: np.ndarray, signature: np.ndarray, tolerance: float
) -> np.ndarray:
    """Return the [N] leader of each structure's group, for structures sorted by `along`.

    Each is compared with leaders alone, so the steps of a fine scan do not chain into one group.
    """
    leaders = np.arange(len(species))
    distinct, count = np.empty_like(leaders), 0
    for n in range(len(species)):
        for other in distinct[:count][::-1]:
            if species[other] != species[n] or along[n] - along[other] > tolerance:
                break
            for k in range(signature.shape[1]):
                if not abs(signature[n, k] - signature[other, k]) <= tolerance:
                    break
            else:
                leaders[n] = other
                break
        if leaders[n] == n:
            distinct[count] = n
            count += 1
    return leaders
