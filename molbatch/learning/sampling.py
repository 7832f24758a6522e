"""Candidate frames, from many short runs of dynamics under the model that is being learnt."""

from __future__ import annotations

import math
import time
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from molbatch.errors import MolbatchWarning
from molbatch.geometry.bonds import find_bonded_pairs
from molbatch.geometry.structures import is_periodic
from molbatch.io.valence import has_metal
from molbatch.keys import BOND_I, BOND_J, MOMENTA, NUMBERS, PAIR_I, PAIR_J, POSITIONS
from molbatch.learning.starts import cover_kinds, rattle, strain, twist
from molbatch.nn import Potential
from molbatch.ragged import Batch, join
from molbatch.simulation.dynamics import dynamics
from molbatch.simulation.integrators import KINETIC_TEMPERATURE
from molbatch.simulation.ranking import INTACT
from molbatch.simulation.surface import FAILED, true_indices
from molbatch.simulation.systems import masses_of

# With fewer atoms at once, a CPU spends most of a step outside the model.
_ATOMS_ON_CPU, _ATOMS_ON_GPU, _FEWEST_WALKERS, _MOST_WALKERS = 400, 8000, 4, 256
_STEPS_BETWEEN_FRAMES, _FRAMES_A_LIFE = 20, 30
# Walkers run at these shares of the temperature, so that its rare events are common in training.
_COLDEST, _HOTTEST, _HOTTEST_ORDINARY = 0.5, 1.5, 1.1
# A walker at this many times the temperature has fallen into a hole in the model.
_OVERHEATED = 4.0
# In Å beyond the covalent radii. The strongest hydrogen bonds are longer.
_NEW_BOND = 0.2
# In Å at 300 K. The first frames are rattled by up to this.
_RATTLE = 0.045


class Candidates(NamedTuple):
    """These are the frames of some dynamics.

    Attributes:
        pool: The frames to pick from.
        is_ordinary: [B] for the pool, whether a frame's walker was sound and not much too hot.
        held_out: Those of other walkers, which ran at the temperature itself.
        lost: How many walkers failed, overheated, or broke or formed a bond.
        picoseconds: The time that all walkers together simulated.
    """

    pool: Batch
    is_ordinary: Tensor
    held_out: Batch
    lost: int = 0
    picoseconds: float = 0.0


def distort(starts: Batch, count: int, temperature: float, rng: np.random.Generator) -> Batch:
    """Return frames that need no model, of which the first have every element and state."""
    order = [*cover_kinds(starts), *np.resize(rng.permutation(starts.size), count)][:count]
    lengths = _RATTLE * math.sqrt(temperature / 300) * rng.uniform(0.3, 1, count)
    frames = strain(twist(starts.take(torch.tensor(order)), rng), rng)
    return rattle(frames, torch.from_numpy(lengths), rng)


def explore(
    model: Potential,
    starts: Batch,
    parents: tuple[Batch, Batch],
    temperature: float,
    frames: float,
    deadline: float,
    rng: np.random.Generator,
) -> Candidates:
    """Run walkers until the pool has so many frames, or until the monotonic `deadline`.

    A walker that is lost or old gives way to a new one. A fifth of them are held out.

    Args:
        starts: The user's structures, of which half of the new walkers are variations.
        parents: Earlier frames of the pool and of the held-out walkers, from which the other half
            of each go on.
    """
    room = _ATOMS_ON_CPU if model.device.type == "cpu" else _ATOMS_ON_GPU
    count = min(room * starts.size // starts.rows(), _MOST_WALKERS, frames / 8)
    is_held = torch.arange(int(max(count, _FEWEST_WALKERS))) % 5 == 0
    shares = torch.ones(len(is_held), dtype=torch.float64)
    shares[~is_held] = torch.linspace(_COLDEST, _HOTTEST, int((~is_held).sum())).double()
    timestep = min(math.sqrt(masses_of(starts).min()), 3.0)  # In fs, and 1 for hydrogen.

    def renew(walkers: Batch, leaving: Tensor) -> Batch:
        places = [true_indices(mask) for mask in (~leaving, leaving & ~is_held, leaving & is_held)]
        new = (
            _draw_walkers(starts, own, len(at), rng)
            for own, at in zip(parents, places[1:], strict=True)
        )
        return join([walkers.take(places[0]), *new]).take(torch.cat(places).argsort())

    walkers = renew(starts[:0], torch.ones_like(is_held))
    pool, held_out, lost, rounds = [starts[:0]], [starts[:0]], 0, 0
    is_ordinary = []
    # A model that loses every walker must not keep the run here for ever.
    while not rounds or (
        time.monotonic() < deadline
        and sum(map(len, pool)) < frames
        and rounds * len(is_held) < 3 * frames
    ):
        with warnings.catch_warnings():  # Leaving what the model knows is the purpose.
            warnings.simplefilter("ignore", MolbatchWarning)
            ended = dynamics(
                model, walkers, _STEPS_BETWEEN_FRAMES, temperature=temperature * shares,
                timestep=timestep, seed=int(rng.integers(2**62)),
            )  # fmt: skip
        is_calm = ended.column(KINETIC_TEMPERATURE) < _OVERHEATED * max(temperature, 300)
        is_calm &= ~ended.column(FAILED)
        is_sound = is_calm & ended.column_or(INTACT, is_calm) & ~_has_new_bond(ended)
        walkers = walkers.with_fields(ended.only([POSITIONS]).fields).without([MOMENTA])
        # The frame in which a bond breaks or forms stays, since its label would close that way.
        pool.append(walkers.take(true_indices(is_calm & ~is_held)))
        is_ordinary.append((is_sound & (shares < _HOTTEST_ORDINARY))[is_calm & ~is_held])
        held_out.append(walkers.take(true_indices(is_sound & is_held)))
        is_old = torch.from_numpy(rng.random(len(is_held)) < 1 / _FRAMES_A_LIFE)
        walkers = renew(walkers.with_fields(ended.only([MOMENTA]).fields), is_old | ~is_sound)
        lost, rounds = lost + int((~is_sound).sum()), rounds + 1
    picoseconds = rounds * len(is_held) * _STEPS_BETWEEN_FRAMES * timestep / 1000
    return Candidates(join(pool), torch.cat(is_ordinary), join(held_out), lost, picoseconds)


def _has_new_bond(batch: Batch) -> Tensor:
    """Return [B] whether a molecule that lists its bonds has another one, between non-metals."""
    found = torch.zeros(batch.size, dtype=torch.bool)
    if BOND_I not in batch.fields:
        return found
    paired, atoms = find_bonded_pairs(batch, _NEW_BOND), batch.rows()
    i, j, first, second = (
        *map(paired.column, (PAIR_I, PAIR_J)),
        *map(batch.column, (BOND_I, BOND_J)),
    )
    listed = first.minimum(second).long() * atoms + first.maximum(second)
    is_metal = torch.tensor([has_metal([number]) for number in batch.column(NUMBERS).tolist()])
    is_new = (i < j) & ~torch.isin(i * atoms + j, listed) & ~is_metal[i] & ~is_metal[j]
    found[paired.batch_ids("pairs")[is_new]] = True
    return found & (batch.counts("bonds") > 0) & ~is_periodic(batch)


def _draw_walkers(starts: Batch, parents: Batch, count: int, rng: np.random.Generator) -> Batch:
    going_on = rng.binomial(count, 0.5) if parents.size else 0
    new = strain(
        starts.take(torch.from_numpy(rng.integers(starts.size, size=count - going_on))), rng
    )
    old = parents.take(torch.from_numpy(rng.integers(max(parents.size, 1), size=going_on)))
    return twist(join([new, old]), rng).take(torch.from_numpy(rng.permutation(count)))
