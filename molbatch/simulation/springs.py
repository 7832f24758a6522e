"""A rough Hessian for L-BFGS to start from, of springs along bonds, angles and torsions.

A torsion can be ten thousand times softer than a bond. L-BFGS takes a hundred steps to learn that
from gradients alone, which a scan would pay at every point.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from ase.data import covalent_radii
from torch import Tensor

from molbatch.geometry.internal_coordinates import measure_chains
from molbatch.geometry.structures import is_periodic
from molbatch.keys import FIXED_AXES, NUMBERS, POSITIONS, Key
from molbatch.ragged import Batch, offsets_of
from molbatch.ragged.meta import INDEX_NAMES
from molbatch.simulation.held import HELD, Chains, as_array, on_atoms, sparse_jacobian
from molbatch.simulation.optimizers import Lbfgs
from molbatch.simulation.placing import find_bonds

SPRINGS = "springs"
_ATOMS = [(SPRINGS, name) for name in INDEX_NAMES]
_SIZE, _STIFFNESS = (SPRINGS, "size"), (SPRINGS, "stiffness")
# In eV/Å², along the direction in which a coordinate changes fastest. The last is of any motion.
_HELD, _BOND, _ANGLE, _TORSION, _SOFTEST = 1e4, 70.0, 10.0, 0.2, 0.05
# In Å. A torsion is twice as stiff for each such length that its bond is shorter than a single one.
_DOUBLING, _MOST_DOUBLINGS = 0.05, 4
# An atom with more bonds is in a metal, where angles mean little and torsions are countless.
_MOST_BONDS = 6


def add_springs(batch: Batch, source: Batch) -> Batch:
    """Add the level "springs", for the structures that hold a coordinate and are not periodic.

    `source` is as for `find_bonds`.
    """
    bonds = [sorted({other for other, _ in own}) for own in find_bonds(batch, source)]
    around = [own if len(own) <= _MOST_BONDS else [] for own in bonds]
    positions = as_array(batch.column(POSITIONS))
    radii = covalent_radii[as_array(batch.column(NUMBERS))]
    wanted = ((batch.counts(HELD) > 0) & ~is_periodic(batch))[batch.batch_ids()]
    rows: list[tuple[float, ...]] = []
    for b in np.flatnonzero(as_array(wanted)).tolist():
        rows += [(a, b, c, c, 3, _ANGLE) for a, c in itertools.combinations(around[b], 2)]
        for c in (c for c in bonds[b] if c > b):
            rows.append((b, c, c, c, 2, _BOND))
            shortening = radii[b] + radii[c] - math.dist(positions[b], positions[c])
            stiffness = _TORSION * 2 ** min(max(shortening / _DOUBLING, 0), _MOST_DOUBLINGS)
            ends = itertools.product(around[b], around[c])
            rows += [(a, b, c, d, 4, stiffness) for a, d in ends if len({a, b, c, d}) == 4]
    table = torch.from_numpy(np.array(rows, dtype=float).reshape(-1, 6)).to(batch.device)
    fields: dict[Key, Tensor] = dict(zip([*_ATOMS, _SIZE], table[:, :5].long().T, strict=True))
    fields[_STIFFNESS] = table[:, 5]
    ids = batch.batch_ids()[fields[_ATOMS[0]]]
    counts = ids.new_zeros(batch.size).index_add(0, ids, torch.ones_like(ids))
    return batch.with_fields(fields, offsets={SPRINGS: offsets_of(counts)})


def invert_springs(batch: Batch) -> Callable[[Tensor], Tensor]:
    """Return the function that takes an [n, 3] gradient to the step that the springs would give.

    Held coordinates are very stiff springs, and fixed ones take no part.
    """
    from scipy.sparse import diags_array, linalg  # It is slow to import.

    positions, free = as_array(batch.column(POSITIONS)), ~as_array(batch.column(FIXED_AXES))
    atoms, held = as_array(torch.stack([batch.column(key) for key in _ATOMS], 1)), Chains.of(batch)
    _, gradients = measure_chains(np.diff(positions[atoms], axis=1), as_array(batch.column(_SIZE)))
    gradients = on_atoms(np.concatenate([gradients, held.errors(positions)[1]]))
    atoms = np.concatenate([atoms, held.atoms])
    stiffness = np.append(as_array(batch.column(_STIFFNESS)), np.full(len(held.atoms), _HELD))
    with np.errstate(all="ignore"):  # A straight angle has no direction, and so no spring.
        gradients *= np.sqrt(stiffness / (gradients**2).sum((1, 2)))[:, None, None]
    gradients = np.nan_to_num(gradients, posinf=0, neginf=0) * free[atoms]
    jacobian = sparse_jacobian(gradients, atoms, len(free))
    has_springs = as_array((batch.counts(SPRINGS) > 0)[batch.batch_ids()])
    diagonal = diags_array(np.where(has_springs, _SOFTEST, Lbfgs.FIRST_CURVATURE).repeat(3))
    factors = linalg.splu((jacobian.T @ jacobian + diagonal).tocsc(), "MMD_AT_PLUS_A", 0)

    def solve(gradient: Tensor) -> Tensor:
        step = factors.solve(as_array(gradient).ravel())
        return torch.from_numpy(step).view(-1, 3).to(gradient.device)

    return solve
