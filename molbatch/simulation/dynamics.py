"""Molecular dynamics of many structures at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias, TypedDict, Unpack, overload

import numpy as np
import torch
from ase import Atoms
from tensordict import LazyStackedTensorDict, TensorDict
from torch import Tensor

from molbatch.checks import check_positive, check_whole
from molbatch.data.dataset import Dataset
from molbatch.data.opening import Data
from molbatch.errors import MolbatchError
from molbatch.geometry.structures import structure_error
from molbatch.keys import DATASET_INDEX, ENERGY, FIXED, FORCES, MASSES, MOMENTA, POSITIONS, Key
from molbatch.nn.committee import Models, share_cores
from molbatch.options import DynamicsOptions
from molbatch.paths import PathLike
from molbatch.progress import Progress
from molbatch.ragged import Batch, Molecules, SameLayout, join
from molbatch.simulation.carry_over import build_result, drop_stale_fields, warn_of_structures
from molbatch.simulation.constraints import fixed_atoms
from molbatch.simulation.integrators import (
    FRICTION,
    REPLICA,
    SEED,
    STEP,
    TEMPERATURE,
    TIME,
    TIMESTEP,
    Integrator,
    draw_momenta,
    find_integrator,
)
from molbatch.simulation.ranking import INTACT, add_intact, warn_of_broken_bonds
from molbatch.simulation.runs import Runs
from molbatch.simulation.stepping import LAST_STEP
from molbatch.simulation.surface import FAILED, Prediction, Surface, max_norm, true_indices
from molbatch.simulation.systems import masses_of, open_systems
from molbatch.simulation.trajectory import TrajectoryWriter, claim_trajectory, read_last_frames

Temperature: TypeAlias = float | Sequence[float] | np.ndarray | Tensor | str

_VELOCITIES = ("atoms", "velocities")
# In eV/Å and eV an atom. Rounding moves no model's answer this far.
_FORCE_TOLERANCE, _ENERGY_TOLERANCE = 1e-2, 1e-3


class DynamicsKeywords(TypedDict, total=False):
    """These are the keywords of `dynamics`, as its overloads show them to a type checker."""

    ensemble: str | None
    temperature: Temperature | None
    timestep: float | None
    friction: float | None
    seed: int | None
    trajectory: PathLike | None
    every: int
    resume: bool
    overwrite: bool
    max_atoms: int | None
    compile: bool
    progress: bool


@overload
def dynamics(
    model: Models, x: Dataset, steps: int = ..., **options: Unpack[DynamicsKeywords]
) -> Dataset: ...
@overload
def dynamics(
    model: Models,
    x: PathLike | Sequence[object],
    steps: int = ...,
    **options: Unpack[DynamicsKeywords],
) -> LazyStackedTensorDict: ...
@overload
def dynamics(
    model: Models, x: Atoms | dict[str, Any], steps: int = ..., **options: Unpack[DynamicsKeywords]
) -> TensorDict: ...
@overload
def dynamics(
    model: Models, x: SameLayout, steps: int = ..., **options: Unpack[DynamicsKeywords]
) -> SameLayout: ...
def dynamics(
    model: Models,
    x: Data,
    steps: int = DynamicsOptions.steps,
    *,
    ensemble: str | None = None,
    temperature: Temperature | None = None,
    timestep: float | None = None,
    friction: float | None = None,
    seed: int | None = None,
    trajectory: PathLike | None = None,
    every: int = DynamicsOptions.every,
    resume: bool = DynamicsOptions.resume,
    overwrite: bool = DynamicsOptions.overwrite,
    max_atoms: int | None = DynamicsOptions.max_atoms,
    compile: bool = DynamicsOptions.compile,
    progress: bool = False,
) -> Molecules | Dataset:
    """Return `x` after some steps of dynamics, in its own order and layout. Pass it back to go on.

    The result, like each frame of the trajectory, has ("atoms", "momenta") in ASE's units,
    "replica", "step", "time" in fs, "kinetic_energy", "kinetic_temperature", "failed", the run's
    settings as "md_...", and the model's "energy", ("atoms", "forces") and "stress" in place of
    any labels. Structures with bonds gain "intact", which is false if one is broken. A run that
    goes on keeps each setting that is not given again.

    ("atoms", "momenta"), ("atoms", "masses") and ("atoms", "fixed") are used where `x` has them.

    Args:
        model: A model or the path of one. Several give their mean.
        x: Any layout, a `Dataset`, `ase.Atoms` or a file. It is left unchanged.
        steps: How many steps to take from `x`.
        ensemble: "langevin", the default, or "nve".
        temperature: In K, of the bath and of the first momenta; 300 by default. One number, one
            for each structure, or the name of a field that holds them.
        timestep: In fs; 0.5 by default.
        friction: In 1/fs, for Langevin dynamics; 0.01 by default.
        seed: For the first momenta and the bath; 0 by default.
        trajectory: A store or an extxyz file, to which frames go as the run goes on.
        every: The steps between frames. The first and the last are always written.
        resume: Whether to go on from the end of `trajectory`, if it exists, until `steps` are done.
        overwrite: Whether to replace `trajectory`.
        max_atoms: The most atoms to compute at once; by default, what suits their pairs and the
            free memory. A larger structure goes alone.
        compile: Whether to compile a whole step, which is for a GPU and can take minutes.
        progress: Whether to show progress.
    """
    steps = check_whole("steps", steps, least=0, below=2**63)
    every = check_whole("every", every)
    settings: dict[Key, float | None] = {
        TIMESTEP: None if timestep is None else check_positive("timestep", timestep),
        FRICTION: None if friction is None else check_positive("friction", friction),
        SEED: None if seed is None else check_whole("seed", seed, least=0, below=2**63),
    }
    if resume and trajectory is None:
        raise MolbatchError("resume=True needs the trajectory to go on from.")
    with claim_trajectory(trajectory, overwrite, resume) as path:
        surface = Surface(model, max_atoms)
        if compile:
            surface.compile(whole_steps=True)
        source, give_back = open_systems(x)
        inputs = surface.select_inputs(source)
        # Messages number the structures by their places in `x`, as "replica" does.
        start = source.without([DATASET_INDEX]).to(surface.device)
        momenta = _given_momenta(start)
        state = _begin_runs(start, inputs, steps)

        last = read_last_frames(path, state) if resume and path and path.exists() else None
        resuming = last is not None
        integrator = find_integrator(ensemble, start if last is None else last)()
        state = _restore_state(integrator, state, start, momenta, last)
        given = {key: value for key, value in settings.items() if value is not None}
        if ensemble is not None:
            state.fields |= integrator.ensemble_settings(state, given)
        state.fields |= {key: torch.full_like(state.column(key), given[key]) for key in given}
        if temperature is not None:
            state.fields[TEMPERATURE] = _check_temperatures(source, temperature).to(state.device)
        thermal = ~start.present(MOMENTA) & (not resuming)
        state = _start_momenta(state, thermal)

        bath = [(temperature,)] if isinstance(temperature, str) else []
        added = [REPLICA, STEP, TIME, FAILED, INTACT]
        kept = drop_stale_fields(source.without([MOMENTA]), surface, added, bath)
        warn_of_structures(
            thermal & start.present(_VELOCITIES),
            f"start from thermal momenta, and not from their {_VELOCITIES}, whose units are "
            f"unknown. To use those, give them as {MOMENTA} in ASE's units.",
        )
        if temperature is not None:
            warn_of_structures(
                ~thermal & (state.column(FRICTION) == 0) & (state.column(STEP) == 0),
                "have momenta already, so NVE does not use the temperature for them.",
            )

        runs = Runs(integrator, surface, state, every if path else None)
        groups = runs.states()
        if last is not None:
            warn_of_structures(
                _differs_from_frames(join(groups), last),
                f"have other energies or forces in {path} than this model gives. The trajectory "
                "goes on with this one, and so mixes two models.",
            )

        def to_result(states: Batch) -> Batch:
            return add_intact(build_result(kept, states, integrator.field_units))

        writer = None if path is None else TrajectoryWriter(path, to_result, overwrite, resuming)
        if writer and not resuming and groups:
            writer.add(integrator.frames(join(groups)))
            writer.flush()
        try:
            with share_cores(surface.committee.members):
                finished = _integrate(integrator, runs, writer, progress)
        finally:
            if writer:
                writer.flush()

        # An empty batch gives the result its fields even when there are no structures.
        empty = integrator.frames(state.with_fields(Prediction.blank(state).fields())[:0])
        frames = join([empty, *finished])
        frames = frames.take(frames.column(DATASET_INDEX).argsort())
        surface.check_ends(inputs, frames)
        result = to_result(frames)
        warn_of_structures(
            result.column(FAILED),
            "blew up or collapsed. They are marked 'failed', and stopped at their 'step'. Try a "
            "shorter timestep, or a model that was trained on such structures.",
        )
        warn_of_broken_bonds(result)
        return give_back(result)


def _integrate(
    integrator: Integrator, runs: Runs, writer: TrajectoryWriter | None, progress: bool
) -> list[Batch]:
    """Step all runs in turn until each structure has finished, and return the last frames."""
    finished: list[Batch] = []
    with Progress(progress, logged=True, counted=True) as bar:
        bar.start("Steps", runs.steps_left())
        while True:
            finished += map(integrator.frames, runs.drop_finished())
            if not runs.states():
                return finished
            for due in runs.step():
                if writer:
                    writer.add(integrator.frames(due))
            bar.advance()


def _begin_runs(start: Batch, inputs: Batch, steps: int) -> Batch:
    """Add to the model's inputs what identifies each run, its masses and its fixed atoms."""
    index = inputs.column(DATASET_INDEX)
    zeros = torch.zeros_like(index)
    new = {REPLICA: index, STEP: zeros, SEED: zeros + DynamicsOptions.seed, FAILED: zeros.bool()}
    fields: dict[Key, Tensor] = {key: _earlier_value(start, key, new[key]) for key in new}
    # Copies of one replica would feel the same bath, and never part.
    if len(fields[REPLICA].unique()) < start.size:
        fields[REPLICA] = index
    fields[LAST_STEP] = fields[STEP] + steps
    return inputs.with_fields(fields | {MASSES: masses_of(start), FIXED: fixed_atoms(start)})


def _restore_state(
    integrator: Integrator, state: Batch, start: Batch, momenta: Tensor, last: Batch | None
) -> Batch:
    """Add the integrator's state: from the `last` frames, else from `start`, else its defaults."""
    zeros = momenta.new_zeros(state.size)
    fields = {k: _earlier_value(start, k, zeros + new) for k, new in integrator.defaults.items()}
    state = state.with_fields(fields | {MOMENTA: momenta})
    if last is None:
        return state
    stored = [key for key in integrator.state_fields if key in last.fields]
    return state.with_fields({key: last.column(key).to(state.column(key).dtype) for key in stored})


def _earlier_value(start: Batch, key: Key, default: Tensor) -> Tensor:
    """Return a [B] field for the structures that an earlier run left, and `default` for others."""
    # Another program's "step" or "time" is not a run to go on from.
    has_run = start.present(SEED)
    return (
        torch.where(has_run, start.column_or(key, default), default) if has_run.any() else default
    )


def _given_momenta(start: Batch) -> Tensor:
    """Return the structures' [n, 3] float64 momenta, which mean nothing where they are absent."""
    positions = start.column(POSITIONS)
    momenta = start.column(MOMENTA) if MOMENTA in start.fields else torch.zeros_like(positions)
    if momenta.shape != positions.shape:
        raise MolbatchError(f"{MOMENTA} must be three numbers an atom, in ASE's units.")
    owners = start.batch_ids()[~momenta.isfinite().all(1)]
    if len(broken := owners[start.present(MOMENTA)[owners]]):
        fault = f"has {MOMENTA} that are not finite. Correct them, or drop them for thermal ones."
        raise structure_error(start, int(broken[0]), fault)
    return momenta.double()


def _start_momenta(state: Batch, thermal: Tensor) -> Batch:
    """Draw momenta for the structures in the [B] mask `thermal`, and stop all fixed atoms."""
    rows = thermal[state.batch_ids()].unsqueeze(1)
    momenta = torch.where(rows, draw_momenta(state), state.column(MOMENTA))
    return state.with_fields({MOMENTA: momenta * ~state.column(FIXED).unsqueeze(1)})


def _differs_from_frames(state: Batch, frames: Batch) -> Tensor:
    """Return [B] whether frames hold other energies or forces than the model has just given."""
    if ENERGY not in frames.fields or FORCES not in frames.fields:
        return torch.zeros_like(state.column(FAILED))
    energy, forces = (state.column(key) - frames.column(key) for key in (ENERGY, FORCES))
    other_energy = energy.abs() > _ENERGY_TOLERANCE * state.counts()
    return other_energy | (max_norm(state, forces) > _FORCE_TOLERANCE)


def _check_temperatures(source: Batch, temperature: Temperature) -> Tensor:
    """Return [B] temperatures in K from one number, one a structure, or the name of a field."""
    try:
        given = source.column(temperature) if isinstance(temperature, str) else temperature
        values = torch.as_tensor(given, dtype=torch.float64).detach().expand(source.size)
    except (TypeError, ValueError, RuntimeError):
        raise MolbatchError(
            f"The temperature must be one number, or one for each of the {source.size} structures."
        ) from None
    wrong = ~((values >= 0) & values.isfinite())
    if isinstance(temperature, str):
        wrong |= ~source.present(temperature)
    if wrong.any():
        raise MolbatchError(
            f"The temperature of structure {int(true_indices(wrong)[0])} is missing or is not a "
            "number of kelvin from 0 up."
        )
    return values.clone()
