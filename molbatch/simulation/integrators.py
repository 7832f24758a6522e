"""The state of a run of dynamics, and one step of it."""

from __future__ import annotations

import torch
from ase import units
from torch import Tensor

from molbatch.keys import ENERGY, FORCES, MASSES, MOMENTA, POSITIONS, STRESS, Key
from molbatch.ragged import Batch, join
from molbatch.simulation import noise
from molbatch.simulation.results import FAILED
from molbatch.simulation.surface import INDEX, Surface, chosen, longest, sums

REPLICA, STEP, TIME = ("replica",), ("step",), ("time",)
SEED, TIMESTEP = ("md_seed",), ("md_timestep",)
FRICTION, TEMPERATURE = ("md_friction",), ("md_temperature",)
KINETIC_ENERGY, KINETIC_TEMPERATURE = ("kinetic_energy",), ("kinetic_temperature",)
# With the structure, these are all that continuing a run needs.
STATE = (POSITIONS, MOMENTA, REPLICA, STEP, TIME, FAILED, SEED, TIMESTEP, FRICTION, TEMPERATURE)
UNITS: dict[Key, str] = {
    TIME: "fs", TIMESTEP: "fs", FRICTION: "1/fs", TEMPERATURE: "K", KINETIC_ENERGY: "eV",
    KINETIC_TEMPERATURE: "K",
}  # fmt: skip
_FREE, _KICK, _DRIFT, _DAMPING, _HEAT, _STREAMS = (
    ("atoms", name) for name in ("free", "kick", "drift", "damping", "heat", "streams")
)
# In Å. An atom that goes this far in one step has blown up.
_LEAP = 1.0


def prepared(state: Batch, free: Tensor, drawn: Tensor) -> Batch:
    """A state with each atom's constants, and thermal momenta for the [B] molecules `drawn`."""
    ids = state.batch_ids()
    timestep, friction, temperature = (
        state.column(key)[ids].unsqueeze(1) for key in (TIMESTEP, FRICTION, TEMPERATURE)
    )
    masses, moves = state.column(MASSES).unsqueeze(1), free.unsqueeze(1)
    atom = torch.arange(len(ids), device=ids.device) - state.offsets["atoms"][ids]
    streams = noise.streams(state.column(SEED)[ids], state.column(REPLICA)[ids], atom)
    spread = (masses * units.kB * temperature).sqrt() * moves
    thermal = spread * noise.normal(streams, torch.zeros_like(ids).unsqueeze(1))
    # With no bath or fixed atom to stop it, a molecule would drift away for ever.
    afloat = (state.column(FRICTION) == 0) & (sums(state, (~free).long()) == 0)
    velocity = sums(state, thermal) / sums(state, masses) * afloat.unsqueeze(1)
    thermal = thermal - masses * velocity[ids]
    damping = torch.exp(-friction * timestep)
    return state.with_fields(
        {
            MOMENTA: torch.where(drawn[ids].unsqueeze(1), thermal, state.column(MOMENTA)) * moves,
            _FREE: free,
            _KICK: timestep * (units.fs / 2) * moves,
            _DRIFT: timestep * (units.fs / 2) / masses,
            _DAMPING: damping,
            _HEAT: (1 - damping.square()).sqrt() * spread,
            _STREAMS: streams,
        }
    )


def started(surface: Surface, state: Batch) -> Batch:
    """A prepared state with its first forces."""
    answer = surface(state, ~state.column(FAILED))
    return state.with_fields(answer.fields() | {FAILED: ~answer.sound})


def advanced(surface: Surface, state: Batch) -> Batch:
    """One step of BAOAB (Leimkuhler and Matthews, 2013): without friction, velocity Verlet.

    A molecule that blows up stays where it was, and is marked failed.
    """
    kick, step = state.column(_KICK), state.column(STEP) + 1
    before = torch.addcmul(state.column(MOMENTA), kick, state.column(FORCES))
    after = before
    if state.column(FRICTION).any():
        heat = noise.normal(state.column(_STREAMS), step[state.batch_ids()].unsqueeze(1))
        after = torch.addcmul(state.column(_DAMPING) * before, state.column(_HEAT), heat)
    move = state.column(_DRIFT) * (before + after)
    moved = state.with_fields({POSITIONS: state.column(POSITIONS) + move})
    answer = surface(moved, longest(state, move) < _LEAP)
    moved.fields |= answer.fields() | {
        MOMENTA: torch.addcmul(after, kick, answer.forces),
        STEP: step,
        TIME: state.column(TIME) + state.column(TIMESTEP),
    }
    if answer.sound.all():
        return moved
    stopped = state.with_fields({FAILED: ~answer.sound})
    return join([moved.take(chosen(answer.sound)), stopped.take(chosen(~answer.sound))])


def frames_of(state: Batch) -> Batch:
    """What a user sees of a state. The temperature counts three degrees of freedom a free atom."""
    kinetic = sums(state, state.column(MOMENTA).square().sum(1) / state.column(MASSES)) / 2
    freedom = 3 * sums(state, state.column(_FREE).double()).clamp(min=1)
    frames = state.only([INDEX, ENERGY, FORCES, STRESS, *STATE])
    temperature = 2 * kinetic / (freedom * units.kB)
    return frames.with_fields({KINETIC_ENERGY: kinetic, KINETIC_TEMPERATURE: temperature})
