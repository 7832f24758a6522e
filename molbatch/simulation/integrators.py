"""The integrators of molecular dynamics, one for each ensemble.

A state is a batch that holds each structure's own settings, so one batch can mix runs. To add an
ensemble, derive a class from `Integrator` and list it in `INTEGRATORS`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import ClassVar, TypeAlias

import numpy as np
import torch
from ase import units
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.geometry.structures import cell_volumes, periodic_axes, structure_error
from molbatch.keys import (
    CELL,
    DATASET_INDEX,
    ENERGY,
    FIXED_AXES,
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
from molbatch.simulation.observables import (
    KINETIC_ENERGY,
    KINETIC_TEMPERATURE,
    add_observables,
)
from molbatch.simulation.surface import COLLAPSED_VOLUME, FAILED, max_norm, true_indices

# Trajectories store these names.
REPLICA, STEP, TIME = ("replica",), ("step",), ("time",)
SEED, TIMESTEP = ("md_seed",), ("md_timestep",)
FRICTION, TEMPERATURE = ("md_friction",), ("md_temperature",)
PRESSURE, FREE_CELL = ("md_pressure",), ("md_free_cell",)
BAROSTAT_TIME, STRAIN_RATE = ("md_barostat_time",), ("md_strain_rate",)

# In Å. An atom that goes this far in one step has blown up.
LONGEST_MOVE = 1.0
# So has a cell that is strained this much in one step.
_LARGEST_STRAIN = 0.1
# In Å³ an atom; water has 10. Only a pressure above 0 can bring a gas back.
_BOILED_VOLUME = 1e4
# In eV. A piston's mass is set for 300 K, so that it neither vanishes nor jumps with the bath's.
_PISTON_ENERGY = 300 * units.kB

# Each atom's constants, which `start` computes once.
_KICK, _DRIFT = ("atoms", "kick"), ("atoms", "drift")
_DAMPING, _HEAT, _STREAMS = ("atoms", "damping"), ("atoms", "heat"), ("atoms", "streams")
# The [n, 3] standard normal numbers of the next step.
_NORMAL = ("atoms", "md_noise")
# The same for each structure's piston.
_PISTON_KICK, _PISTON_DAMPING = ("md_piston_kick",), ("md_piston_damping",)
_PISTON_HEAT, _PISTON_STREAMS = ("md_piston_heat",), ("md_piston_streams",)
_PISTON_NORMAL = ("md_piston_noise",)

Predict: TypeAlias = Callable[[Batch], dict[Key, Tensor]]
"""It returns the energy, forces and stress of a state."""


class Integrator(ABC):
    """An integrator advances states, which also hold the model's inputs, masses and fixed axes.

    Attributes:
        defaults: What a new run starts from, for each field with one entry a structure.
        state_fields: The fields that every frame holds, and from which a run goes on.
        field_units: The units of the fields that frames gain.
        moves_cells: Whether its steps change the cells, and need the stress to do so.
    """

    moves_cells: ClassVar[bool] = False
    defaults: ClassVar[dict[Key, float | np.ndarray]] = {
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

    def check(self, state: Batch) -> None:  # noqa: B027
        """Refuse the structures for which this ensemble makes no sense."""

    @abstractmethod
    def start(self, state: Batch) -> Batch:
        """Return a state with the constants that its steps need."""

    def draw(self, state: Batch, steps: int) -> list[dict[Key, Tensor]]:
        """Return the random fields that a state must gain before each of its next steps."""
        return [{}] * steps

    @abstractmethod
    def step(self, state: Batch, predict: Predict) -> Batch:
        """Return the state one step later, having called `predict` once.

        Unless it moves the cells, it reads no value on the host, so that it can run ahead of its
        check and be compiled.
        """

    def is_calm(self, state: Batch, moved: Batch) -> Tensor:
        """Return [B] false where the step to `moved` blew up, so that no model should see it."""
        return max_norm(state, moved.column(POSITIONS) - state.column(POSITIONS)) < LONGEST_MOVE

    def frames(self, state: Batch) -> Batch:
        """Return what a user sees of a state."""
        shown = state.only([DATASET_INDEX, CELL, ENERGY, FORCES, STRESS, *self.state_fields])
        return add_observables(shown, state)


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
            # If this were [n, 1], torch 2.11 would compile CPU code that reads forces too soon.
            _KICK: half_step * ~state.column(FIXED_AXES),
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
        return {FRICTION: torch.where(friction > 0, friction, DynamicsOptions.friction)}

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


class LangevinPiston(Langevin):
    """A Langevin piston (Feller, Zhang, Pastor and Brooks, 1995) holds the pressure.

    The cell h is strained at a symmetric rate v, which carries the atoms along. For rows q and p,

        dq/dt = p/m + q v,    dp/dt = F - p v,    dh/dt = h v,
        W dv/dt = Σ pᵀp/m - V stress + (kT - P V) I,

    and a bath acts on both p and v. Unless the cell is free, v is a multiple of I. The term kT I
    makes the distribution that of Martyna, Tobias and Klein (1994), in which a volume has the
    weight dV. The mass W is (N + 1) × k × 300 K × barostat_time², for N atoms.

    A step nests four exact flows as BAOAB does: the forces, the atoms' drift, the strain, and in
    the middle the bath. A fixed coordinate follows the strain alone.
    """

    moves_cells = True
    defaults: ClassVar[dict[Key, float | np.ndarray]] = {
        **Langevin.defaults,
        PRESSURE: float(DynamicsOptions.pressure),
        FREE_CELL: DynamicsOptions.free_cell,
        BAROSTAT_TIME: DynamicsOptions.barostat_time,
        STRAIN_RATE: np.zeros((3, 3)),
    }
    state_fields = (*Langevin.state_fields, PRESSURE, FREE_CELL, BAROSTAT_TIME, STRAIN_RATE)
    field_units: ClassVar[dict[Key, str]] = {
        **Langevin.field_units,
        PRESSURE: "eV/Å³",
        BAROSTAT_TIME: "fs",
        STRAIN_RATE: "1/fs",
    }

    def check(self, state: Batch) -> None:
        fixed = state.column(FIXED_AXES)
        partly_fixed = sum_by_molecule(state, (fixed.any(1) & ~fixed.all(1)).long()) > 0
        faults = {
            "is not periodic along all three axes, so a pressure has no volume to act on. Give it "
            "a cell and pbc, or use the ensemble 'nvt'.": ~periodic_axes(state).all(1),
            "has atoms that are fixed along only some axes, which a cell that shears would mix. "
            "Fix whole atoms, or leave out free_cell.": partly_fixed & state.column(FREE_CELL),
        }
        for fault, faulty in faults.items():
            if faulty.any():
                raise structure_error(state, int(true_indices(faulty)[0]), fault)

    def start(self, state: Batch) -> Batch:
        timestep = state.column(TIMESTEP)
        mass = (state.counts() + 1) * state.column(BAROSTAT_TIME).square() * _PISTON_ENERGY
        damping = torch.exp(-state.column(FRICTION) * timestep)
        variance = (1 - damping.square()) * units.kB * state.column(TEMPERATURE) / mass
        # A piston's three rows draw as the atoms -1, -2 and -3 would.
        rows = torch.arange(-3, 0, device=state.device).repeat(state.size)
        seed, replica = (state.column(key).repeat_interleave(3) for key in (SEED, REPLICA))
        constants: dict[Key, Tensor] = {
            _PISTON_KICK: (timestep / (2 * mass)).view(-1, 1, 1),
            _PISTON_DAMPING: damping.view(-1, 1, 1),
            _PISTON_HEAT: variance.sqrt().view(-1, 1, 1),
            _PISTON_STREAMS: noise.streams(seed, replica, rows).view(-1, 3, 3),
        }
        return super().start(state.with_fields(constants))

    def draw(self, state: Batch, steps: int) -> list[dict[Key, Tensor]]:
        later = torch.arange(1, steps + 1, device=state.device).view(-1, 1, 1, 1)
        places = state.column(STEP).view(-1, 1, 1) + later
        normals = noise.normal(state.column(_PISTON_STREAMS), places)
        of_atoms = super().draw(state, steps)
        return [one | {_PISTON_NORMAL: own} for one, own in zip(of_atoms, normals, strict=True)]

    def step(self, state: Batch, predict: Predict) -> Batch:
        kick, drift, push = (state.column(key) for key in (_KICK, _DRIFT, _PISTON_KICK))
        momenta = torch.addcmul(state.column(MOMENTA), kick, state.column(FORCES))
        positions = torch.addcmul(state.column(POSITIONS), drift, momenta)
        rate = state.column(STRAIN_RATE) + push * _piston_force(state, momenta)
        rate = _allowed_part(state, rate)
        positions, momenta, cell = _strain(state, rate, positions, momenta, state.column(CELL))

        momenta = self.apply_thermostat(state, momenta)
        heat = state.column(_PISTON_HEAT) * _allowed_part(state, state.column(_PISTON_NORMAL))
        rate = torch.addcmul(heat, state.column(_PISTON_DAMPING), rate)

        positions, momenta, cell = _strain(state, rate, positions, momenta, cell)
        moved = state.with_fields({POSITIONS: torch.addcmul(positions, drift, momenta), CELL: cell})
        moved.fields |= predict(moved)
        moved.fields |= {
            STRAIN_RATE: _allowed_part(state, rate + push * _piston_force(moved, momenta)),
            MOMENTA: torch.addcmul(momenta, kick, moved.column(FORCES)),
            STEP: state.column(STEP) + 1,
            TIME: state.column(TIME) + state.column(TIMESTEP),
        }
        return moved

    def is_calm(self, state: Batch, moved: Batch) -> Tensor:
        cell = state.column(CELL)
        strain = torch.linalg.solve_ex(cell, moved.column(CELL) - cell).result
        # An atom far from the origin goes far with the cell, and has not blown up for that.
        positions = state.column(POSITIONS)
        carried = state.with_fields({POSITIONS: positions + _transform(state, positions, strain)})
        volume = cell_volumes(moved) / state.counts()
        return (
            super().is_calm(carried, moved)
            & (strain.abs().amax((1, 2)) < _LARGEST_STRAIN)
            & (volume > COLLAPSED_VOLUME)
            & ((volume < _BOILED_VOLUME) | (state.column(PRESSURE) > 0))
        )


INTEGRATORS: dict[str, type[Integrator]] = {
    "langevin": Langevin,
    "nvt": Langevin,
    "nve": VelocityVerlet,
    "npt": LangevinPiston,
}


def find_integrator(ensemble: str | None, earlier: Batch) -> type[Integrator]:
    """Return the integrator of an ensemble, or with None the one that `earlier` can go on with.

    Of those whose state it holds, that is the first with the most state fields.
    """
    if ensemble is not None:
        if ensemble not in list(INTEGRATORS):
            raise MolbatchError(
                f"There is no ensemble {ensemble!r}. Use one of {list(INTEGRATORS)}."
            )
        return INTEGRATORS[ensemble]
    found = INTEGRATORS[DynamicsOptions.ensemble]
    for name, kind in INTEGRATORS.items():
        held = torch.stack([earlier.present(key) for key in kind.state_fields]).all(0)
        if held.any() and len(kind.state_fields) > len(found.state_fields):
            if len(others := true_indices(~held & ~earlier.column_or(FAILED, held))):
                raise MolbatchError(
                    f"Structure {int(true_indices(held)[0])} goes on from a run in the ensemble "
                    f"{name!r}, and structure {int(others[0])} does not. Run the two kinds apart, "
                    "or name one ensemble for all."
                )
            found = kind
    return found


def all_state_fields() -> set[Key]:
    """Return the state fields of every ensemble together."""
    return {key for kind in INTEGRATORS.values() for key in kind.state_fields}


def draw_momenta(state: Batch) -> Tensor:
    """Return [n, 3] momenta from the Maxwell-Boltzmann distribution, in ASE's units."""
    ids, masses = state.batch_ids(), state.column(MASSES).unsqueeze(1)
    normal = noise.normal(_noise_streams(state), torch.zeros_like(ids).unsqueeze(1))
    momenta = _thermal_spread(state) * normal
    # With no bath or fixed coordinate to stop it, a molecule would drift away for ever.
    anchors = sum_by_molecule(state, state.column(FIXED_AXES).long())
    adrift = (state.column(FRICTION) == 0).unsqueeze(1) & (anchors == 0)
    drift = sum_by_molecule(state, momenta) / sum_by_molecule(state, masses) * adrift
    return momenta - masses * drift[ids]


def _per_atom(state: Batch, key: Key) -> Tensor:
    """Return a [B] field as [n, 1]."""
    return state.column(key)[state.batch_ids()].unsqueeze(1)


def _thermal_spread(state: Batch) -> Tensor:
    """Return the [n, 3] standard deviation √(m k T) of a momentum, or 0 where it is fixed."""
    variance = state.column(MASSES).unsqueeze(1) * units.kB * _per_atom(state, TEMPERATURE)
    return variance.sqrt() * ~state.column(FIXED_AXES)


def _noise_streams(state: Batch) -> Tensor:
    ids = state.batch_ids()
    atom = torch.arange(len(ids), device=ids.device) - state.offsets["atoms"][ids]
    return noise.streams(state.column(SEED)[ids], state.column(REPLICA)[ids], atom)


def _piston_force(state: Batch, momenta: Tensor) -> Tensor:
    """Return the [B, 3, 3] force on the strain in eV, for a state's stress and [n, 3] momenta."""
    velocities = momenta / state.column(MASSES).unsqueeze(1)
    kinetic = sum_by_molecule(state, momenta.unsqueeze(2) * velocities.unsqueeze(1))
    volume = cell_volumes(state)
    outward = units.kB * state.column(TEMPERATURE) - state.column(PRESSURE) * volume
    virial = volume.view(-1, 1, 1) * state.column(STRESS)
    return kinetic - virial + torch.diag_embed(outward.unsqueeze(1).expand(-1, 3))


def _allowed_part(state: Batch, matrices: Tensor) -> Tensor:
    """Project [B, 3, 3] matrices onto the symmetric ones for a free cell, and else onto I."""
    mean = matrices.diagonal(0, 1, 2).mean(1, keepdim=True)
    is_free = state.column(FREE_CELL).view(-1, 1, 1)
    return torch.where(is_free, (matrices + matrices.mT) / 2, torch.diag_embed(mean.expand(-1, 3)))


def _strain(
    state: Batch, rate: Tensor, positions: Tensor, momenta: Tensor, cell: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return positions, momenta and cells after half a step at a [B, 3, 3] strain rate in 1/fs."""
    strain = rate * (state.column(TIMESTEP) / 2).view(-1, 1, 1)
    stretch, inverse = torch.linalg.matrix_exp(torch.stack([strain, -strain]))
    positions, momenta = _transform(state, positions, stretch), _transform(state, momenta, inverse)
    return positions, momenta, cell @ stretch


def _transform(state: Batch, rows: Tensor, matrices: Tensor) -> Tensor:
    """Return each atom's row of [n, 3] times its structure's matrix of [B, 3, 3]."""
    return (rows.unsqueeze(2) * matrices.index_select(0, state.batch_ids())).sum(1)
