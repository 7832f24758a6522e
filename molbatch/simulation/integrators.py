"""The integrators of molecular dynamics, one for each ensemble.

A state is a batch that holds each structure's own settings, so one batch can mix runs. To add an
ensemble, derive a class from `Integrator` and list it in `INTEGRATORS`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import ClassVar, TypeAlias

import torch
from ase import units
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import (
    DATASET_INDEX,
    ENERGY,
    FIXED,
    FORCES,
    MASSES,
    MOMENTA,
    POSITIONS,
    STRESS,
    Key,
)
from molbatch.options import DynamicsOptions
from molbatch.ragged import Batch, sum_by_molecule
from molbatch.simulation import noise
from molbatch.simulation.surface import FAILED

# Trajectories store these names.
REPLICA, STEP, TIME = ("replica",), ("step",), ("time",)
SEED, TIMESTEP = ("md_seed",), ("md_timestep",)
FRICTION, TEMPERATURE = ("md_friction",), ("md_temperature",)
KINETIC_ENERGY, KINETIC_TEMPERATURE = ("kinetic_energy",), ("kinetic_temperature",)

# Each atom's constants, which `start` computes once.
_KICK, _DRIFT = ("atoms", "kick"), ("atoms", "drift")
_DAMPING, _HEAT, _STREAMS = ("atoms", "damping"), ("atoms", "heat"), ("atoms", "streams")
# The [n, 3] standard normal numbers of the next step.
_NORMAL = ("atoms", "md_noise")

Predict: TypeAlias = Callable[[Batch], dict[Key, Tensor]]
"""It returns the energy, forces and stress of a state."""


class Integrator(ABC):
    """An integrator advances states, which also hold the model's inputs, masses and fixed atoms.

    Attributes:
        defaults: What a new run starts from, for each float field with one value a structure.
        state_fields: The fields that every frame holds, and from which a run goes on.
        field_units: The units of the fields that frames gain.
    """

    defaults: ClassVar[dict[Key, float]] = {
        TIME: 0.0,
        TIMESTEP: DynamicsOptions.timestep,
        FRICTION: DynamicsOptions.friction,
        TEMPERATURE: float(DynamicsOptions.temperature),
    }
    state_fields: tuple[Key, ...] = (POSITIONS, MOMENTA, REPLICA, STEP, SEED, FAILED, *defaults)
    field_units: ClassVar[dict[Key, str]] = {
        TIME: "fs",
        TIMESTEP: "fs",
        FRICTION: "1/fs",
        TEMPERATURE: "K",
        KINETIC_ENERGY: "eV",
        KINETIC_TEMPERATURE: "K",
    }

    @abstractmethod
    def ensemble_settings(self, state: Batch, given: Collection[Key]) -> dict[Key, Tensor]:
        """Return the [B] settings that put every structure into this ensemble.

        They apply only when the user names it. The user's own settings are those in `given`,
        and replace them.
        """

    @abstractmethod
    def start(self, state: Batch) -> Batch:
        """Return a state with the constants that its steps need."""

    def draw(self, state: Batch, steps: int) -> list[dict[Key, Tensor]]:
        """Return the random fields that a state must gain before each of its next steps."""
        return [{}] * steps

    @abstractmethod
    def step(self, state: Batch, predict: Predict) -> Batch:
        """Return the state one step later, in the same cells, having called `predict` once.

        It reads no value on the host, so that it can run ahead of its check and be compiled.
        """

    def frames(self, state: Batch) -> Batch:
        """Return what a user sees of a state. A free atom counts as three degrees of freedom."""
        twice_kinetic = state.column(MOMENTA).square().sum(1) / state.column(MASSES)
        kinetic = sum_by_molecule(state, twice_kinetic) / 2
        degrees = 3 * sum_by_molecule(state, (~state.column(FIXED)).double()).clamp(min=1)
        temperature = 2 * kinetic / (degrees * units.kB)
        frames = state.only([DATASET_INDEX, ENERGY, FORCES, STRESS, *self.state_fields])
        return frames.with_fields({KINETIC_ENERGY: kinetic, KINETIC_TEMPERATURE: temperature})


class VelocityVerlet(Integrator):
    """Velocity Verlet conserves the energy. Its states have a friction of 0."""

    def ensemble_settings(self, state: Batch, given: Collection[Key]) -> dict[Key, Tensor]:
        if FRICTION in given:
            raise MolbatchError(
                "NVE has no friction. Leave it out, or use the ensemble 'langevin'."
            )
        return {FRICTION: torch.zeros_like(state.column(FRICTION))}

    def start(self, state: Batch) -> Batch:
        half_step = _per_atom(state, TIMESTEP) * (units.fs / 2)
        constants: dict[Key, Tensor] = {
            # If this were broadcast, torch 2.11 would compile CPU code that reads forces too soon.
            _KICK: (half_step * ~state.column(FIXED).unsqueeze(1)).repeat(1, 3),
            _DRIFT: half_step / state.column(MASSES).unsqueeze(1),
        }
        return state.with_fields(constants)

    def step(self, state: Batch, predict: Predict) -> Batch:
        kick = state.column(_KICK)
        before = torch.addcmul(state.column(MOMENTA), kick, state.column(FORCES))
        after = self.apply_thermostat(state, before)
        move = state.column(_DRIFT) * (before + after)
        moved = state.with_fields({POSITIONS: state.column(POSITIONS) + move})
        predicted = predict(moved)
        moved.fields |= predicted | {
            MOMENTA: torch.addcmul(after, kick, predicted[FORCES]),
            STEP: state.column(STEP) + 1,
            TIME: state.column(TIME) + state.column(TIMESTEP),
        }
        return moved

    def apply_thermostat(self, state: Batch, momenta: Tensor) -> Tensor:
        """Return the [n, 3] momenta after a bath has acted, halfway through a step."""
        return momenta


class Langevin(VelocityVerlet):
    """BAOAB (Leimkuhler and Matthews, 2013) couples each atom to a heat bath.

    For a structure whose friction is 0 it is exactly velocity Verlet, so it also serves batches
    that go on from runs of both kinds.
    """

    def ensemble_settings(self, state: Batch, given: Collection[Key]) -> dict[Key, Tensor]:
        friction = state.column(FRICTION)
        return {FRICTION: torch.where(friction > 0, friction, self.defaults[FRICTION])}

    def start(self, state: Batch) -> Batch:
        damping = torch.exp(-_per_atom(state, FRICTION) * _per_atom(state, TIMESTEP))
        heat = (1 - damping.square()).sqrt() * _thermal_spread(state)
        return super().start(
            state.with_fields({_DAMPING: damping, _HEAT: heat, _STREAMS: _noise_streams(state)})
        )

    def draw(self, state: Batch, steps: int) -> list[dict[Key, Tensor]]:
        later = torch.arange(1, steps + 1, device=state.device).view(-1, 1, 1)
        normals = noise.normal(state.column(_STREAMS), _per_atom(state, STEP) + later)
        return [{_NORMAL: normal} for normal in normals]

    def apply_thermostat(self, state: Batch, momenta: Tensor) -> Tensor:
        damped = state.column(_DAMPING) * momenta
        return torch.addcmul(damped, state.column(_HEAT), state.column(_NORMAL))


INTEGRATORS: dict[str, type[Integrator]] = {"langevin": Langevin, "nve": VelocityVerlet}


def find_integrator(ensemble: str | None, earlier: Batch) -> type[Integrator]:
    """Return the integrator of an ensemble, or with None the one that `earlier` can go on with.

    Of those whose state it holds, that is the first with the most state fields.
    """
    if ensemble is None:
        held = [kind for kind in INTEGRATORS.values() if {*kind.state_fields} <= {*earlier.fields}]
        default = INTEGRATORS[DynamicsOptions.ensemble]
        return max(held, key=lambda kind: len(kind.state_fields), default=default)
    if ensemble not in list(INTEGRATORS):
        raise MolbatchError(f"There is no ensemble {ensemble!r}. Use one of {list(INTEGRATORS)}.")
    return INTEGRATORS[ensemble]


def all_state_fields() -> set[Key]:
    """Return the state fields of every ensemble together."""
    return {key for kind in INTEGRATORS.values() for key in kind.state_fields}


def draw_momenta(state: Batch) -> Tensor:
    """Return [n, 3] momenta from the Maxwell-Boltzmann distribution, in ASE's units."""
    ids, masses = state.batch_ids(), state.column(MASSES).unsqueeze(1)
    normal = noise.normal(_noise_streams(state), torch.zeros_like(ids).unsqueeze(1))
    momenta = _thermal_spread(state) * normal
    # With no bath or fixed atom to stop it, a molecule would drift away for ever.
    anchors = sum_by_molecule(state, state.column(FIXED).long())
    adrift = (state.column(FRICTION) == 0) & (anchors == 0)
    drift = sum_by_molecule(state, momenta) / sum_by_molecule(state, masses) * adrift.unsqueeze(1)
    return momenta - masses * drift[ids]


def _per_atom(state: Batch, key: Key) -> Tensor:
    """Return a [B] field as [n, 1]."""
    return state.column(key)[state.batch_ids()].unsqueeze(1)


def _thermal_spread(state: Batch) -> Tensor:
    """Return the [n, 1] standard deviation √(m k T) of a momentum, which is 0 for a fixed atom."""
    variance = state.column(MASSES).unsqueeze(1) * units.kB * _per_atom(state, TEMPERATURE)
    return variance.sqrt() * ~state.column(FIXED).unsqueeze(1)


def _noise_streams(state: Batch) -> Tensor:
    ids = state.batch_ids()
    atom = torch.arange(len(ids), device=ids.device) - state.offsets["atoms"][ids]
    return noise.streams(state.column(SEED)[ids], state.column(REPLICA)[ids], atom)
