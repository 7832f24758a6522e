"""Finding the same structure twice, however it is moved, turned, wrapped or renumbered."""

from __future__ import annotations

import math

import numpy as np
import torch

from molbatch.data.audit.contacts import LEAST_REACH, Contacts
from molbatch.data.audit.findings import Finding, per_frame, periodic_vectors
from molbatch.jit import kernel
from molbatch.keys import NUMBERS, POSITIONS

TOLERANCE = 2e-4  # Å: above the rounding of four decimals, far below a step of dynamics.
_WAVES = ((1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 1))


def signatures(contacts: Contacts) -> np.ndarray:
    """[B, k] lengths that change by about as much as an atom moves, and not under symmetries."""
    batch, _, i, j, distances, _ = contacts
    ids, positions = batch.batch_ids(), batch.column(POSITIONS).double()
    atoms = batch.counts().clamp(min=1).double()
    weights = 0.5 + 0.5 * (batch.column(NUMBERS).double() * 0.618034 % 1)

    def total(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(batch.size, *values.shape[1:]).index_add_(0, ids, values)

    # Along periodic axes a position has no meaning but its phase; along the others it has.
    vectors = periodic_vectors(batch)
    phases = torch.zeros(batch.size, len(_WAVES), dtype=torch.float64)
    if vectors.any():
        fractions = torch.einsum("na,nab->nb", positions, torch.linalg.pinv(vectors)[ids])
        positions = positions - torch.einsum("nb,nba->na", fractions, vectors[ids])
        angles = 2 * math.pi * fractions @ torch.tensor(_WAVES, dtype=torch.float64).T
        waves = total(torch.polar(weights.unsqueeze(1).expand_as(angles), angles)).abs()
        phases = waves * (vectors.norm(dim=2).amax(1) / (20 * atoms.sqrt())).unsqueeze(1)
    centred = positions - (total(positions) / atoms.unsqueeze(1))[ids]
    spread = total(weights[:, None, None] * centred.unsqueeze(2) * centred.unsqueeze(1))
    axes = torch.linalg.eigvalsh(spread / atoms[:, None, None]).clamp(min=0).sqrt()
    closeness = 0.2 * weights[j] * (LEAST_REACH - distances).clamp(min=0)
    crowding = torch.zeros_like(weights).index_add_(0, i, closeness)
    # Extremes notice one atom that has moved, however many there are.
    summaries = [
        per_frame(batch, values * weights, how)
        for values in (centred.norm(dim=1), crowding)
        for how in ("mean", "amax", "amin")
    ]
    lattice = torch.linalg.svdvals(vectors) if vectors.any() else vectors[:, 0]
    return torch.cat([torch.stack(summaries, 1), axes, phases, lattice], 1).float().numpy()


def first_equal(species: np.ndarray, signature: np.ndarray) -> np.ndarray:
    """[N] the first structure that each is the same as: itself, unless it is a repeat."""
    along = signature.mean(1, dtype=np.float64)
    order = np.lexsort((along, species))
    leaders = np.empty(len(order), dtype=np.int64)
    leaders[order] = order[_leaders(species[order], along[order], signature[order], TOLERANCE)]
    firsts = np.arange(len(order))
    np.minimum.at(firsts, leaders, np.arange(len(order)))
    return firsts[leaders]


@kernel
def _leaders(
    species: np.ndarray, along: np.ndarray, signature: np.ndarray, tolerance: float
) -> np.ndarray:
    """Compared with leaders alone, the steps of a fine scan do not chain into one structure."""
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


def repeats(check: str, frames: np.ndarray, same_as: np.ndarray, message: str) -> list[Finding]:
    return [Finding(check, message, frames.tolist(), same_as.tolist())] if len(frames) else []
