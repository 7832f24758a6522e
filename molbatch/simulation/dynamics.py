"""Molecular dynamics of many structures at once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypedDict, Unpack, overload

import torch
from ase import Atoms
from tensordict import LazyStackedTensorDict, TensorDict
from torch import Tensor

from molbatch.checks import check_positive, check_whole
from molbatch.data.dataset import Dataset
from molbatch.data.opening import Data
from molbatch.data.prefixes import add_prefix
from molbatch.errors import MolbatchError
from molbatch.keys import DATASET_INDEX, ENERGY, FIXED_AXES, FORCES, MOMENTA, Key
from molbatch.nn.committee import Models, share_cores
from molbatch.options import DynamicsOptions
from molbatch.paths import PathLike
from molbatch.progress import Progress
from molbatch.ragged import Batch, Molecules, SameLayout, join, sum_by_molecule
from molbatch.simulation.carry_over import (
    CELL_KEYS,
    build_result,
    drop_stale_fields,
    warn_of_structures,
    warn_of_taken_names,
)
from molbatch.simulation.initial_state import (
    PerStructure,
    apply_settings,
    begin_runs,
    find_limits,
    given_momenta,
    read_setting,
    restore_state,
    start_momenta,
)
from molbatch.simulation.integrators import (
    BAROSTAT_TIME,
    FREE_CELL,
    FRICTION,
    PRESSURE,
    REPLICA,
    SEED,
    STEP,
    TEMPERATURE,
    TIME,
    TIMESTEP,
    find_integrator,
)
from molbatch.simulation.observables import CELL_UNITS, FRAME_PREFIX
from molbatch.simulation.ranking import INTACT, add_intact, warn_of_broken_bonds
from molbatch.simulation.runs import Runs
from molbatch.simulation.surface import FAILED, Prediction, Surface, max_norm
from molbatch.simulation.systems import open_systems
from molbatch.simulation.trajectory import TrajectoryWriter, claim_trajectory, read_last_frames
from molbatch.simulation.watch import MAX_UNCERTAINTY, UNCERTAIN, Watch

_VELOCITIES = ("atoms", "velocities")
# In eV/Å and eV an atom. Rounding moves no model's answer this far.
_FORCE_TOLERANCE, _ENERGY_TOLERANCE = 1e-2, 1e-3
_UNITS = CELL_UNITS | {MAX_UNCERTAINTY: "eV/Å"}
_PRESSURE_ADVICE = (
    " Check also the pressure, which is in eV/Å³ (1 bar is 6.24e-7) and for a gas must be above 0."
)


class DynamicsKeywords(TypedDict, total=False):
    """These are the keywords of `dynamics`, as its overloads show them to a type checker."""

    ensemble: str | None
    temperature: PerStructure | None
    pressure: PerStructure | None
    free_cell: bool | None
    barostat_time: float | None
    timestep: float | None
    friction: float | None
    seed: int | None
    trajectory: PathLike | None
    every: int
    max_uncertainty: float | None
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
    temperature: PerStructure | None = None,
    pressure: PerStructure | None = None,
    free_cell: bool | None = None,
    barostat_time: float | None = None,
    timestep: float | None = None,
    friction: float | None = None,
    seed: int | None = None,
    trajectory: PathLike | None = None,
    every: int = DynamicsOptions.every,
    max_uncertainty: float | None = None,
    resume: bool = DynamicsOptions.resume,
    overwrite: bool = DynamicsOptions.overwrite,
    max_atoms: int | None = DynamicsOptions.max_atoms,
    compile: bool = DynamicsOptions.compile,
    progress: bool = False,
) -> Molecules | Dataset:
    """Return `x` after some steps of dynamics, in its own order and layout. Pass it back to go on.

    The result, like each frame of the trajectory, has ("atoms", "momenta") in ASE's units,
    "replica", "step", "time" in fs, "kinetic_energy", "kinetic_temperature", "failed", the run's
    settings as "md_...", and the model's "energy", ("atoms", "forces"), "stress" and further
    targets in place of any labels. Periodic structures gain "volume" in Å³, "density" in g/cm³
    and "pressure" in eV/Å³, with its kinetic part. Structures with bonds gain "intact", which is
    false if one is broken. A model with an uncertainty adds ("atoms", "uncertainties") and
    "uncertainty". A run that goes on keeps each setting that is not given again.

    The atoms' "momenta", "masses", "fixed" and "fixed_axes" are used where `x` has them.

    Args:
        model: A model or the path of one. Several give their mean.
        x: Any layout, a `Dataset`, `ase.Atoms` or a file. It is left unchanged.
        steps: How many steps to take from `x`.
        ensemble: "langevin", the default, which "nvt" also names; "nve"; or "npt".
        temperature: In K, of the bath and of the first momenta; 300 by default. One number, one
            for each structure, or the name of a field that holds them.
        pressure: For NPT, in eV/Å³ and given as the temperature is; 0 by default.
        free_cell: For NPT, whether a cell changes its shape too, which suits only solids.
        barostat_time: For NPT, in fs; 500 by default. A longer one gives the cell more inertia.
        timestep: In fs; 0.5 by default.
        friction: In 1/fs, of the bath; 0.01 by default.
        seed: For the first momenta and the bath; 0 by default.
        trajectory: A store or an extxyz file, to which frames go as the run goes on.
        every: The steps between frames. The first and the last are always written.
        max_uncertainty: In eV/Å. A run stops at the first frame whose "uncertainty" is above it,
            with or without a trajectory, and has "uncertain" true. Infinity lifts a limit.
        resume: Whether to go on from the end of `trajectory`, if it exists, until `steps` are done.
        overwrite: Whether to replace `trajectory`.
        max_atoms: The most atoms to compute at once; by default, what suits their pairs and the
            free memory. A larger structure goes alone.
        compile: Whether to compile a whole step, which is for a GPU and can take minutes.
        progress: Whether to show progress.
    """
    steps = check_whole("steps", steps, least=0, below=2**63)
    every = check_whole("every", every)
    if free_cell not in (None, False, True):
        raise MolbatchError(f"free_cell must be True or False, not {free_cell!r}.")
    if barostat_time is not None:
        barostat_time = check_positive("barostat_time", barostat_time)
    settings: dict[Key, float | Tensor | None] = {
        FREE_CELL: free_cell,
        BAROSTAT_TIME: barostat_time,
        TIMESTEP: None if timestep is None else check_positive("timestep", timestep),
        FRICTION: None if friction is None else check_positive("friction", friction),
        SEED: None if seed is None else check_whole("seed", seed, least=0, below=2**63),
    }
    if resume and trajectory is None:
        raise MolbatchError("resume=True needs the trajectory to go on from.")
    with claim_trajectory(trajectory, overwrite, resume) as path:
        surface = Surface(model, max_atoms)
        source, give_back = open_systems(x)
        inputs = surface.select_inputs(source)
        # Messages number the structures by their places in `x`, as "replica" does.
        start = source.without([DATASET_INDEX]).to(surface.device)
        momenta = given_momenta(start)
        state = begin_runs(start, inputs, steps)
        if temperature is not None:
            settings[TEMPERATURE] = read_setting(source, "temperature", temperature, "kelvin", 0)
        if pressure is not None:
            settings[PRESSURE] = read_setting(source, "pressure", pressure, "eV/Å³")

        last = read_last_frames(path, state) if resume and path and path.exists() else None
        resuming = last is not None
        integrator = find_integrator(ensemble, start if last is None else last)()
        state = restore_state(integrator, state, start, momenta, last)
        state = apply_settings(integrator, state, settings, ensemble is not None)
        thermal = ~start.present(MOMENTA) & (not resuming)
        state = start_momenta(state, thermal)
        watch = Watch(integrator, surface, inputs, find_limits(start, last, max_uncertainty))
        state = state.with_fields(watch.fields)
        if compile:
            surface.compile(whole_steps=not integrator.moves_cells)

        named = [(name,) for name in (temperature, pressure) if isinstance(name, str)]
        added: list[Key] = [REPLICA, STEP, TIME, FAILED, INTACT, *watch.fields]
        if integrator.moves_cells:
            _warn_of_moving_cells(surface, state)
        added += _find_replaced(integrator.moves_cells, last, [*named, *surface.required])
        kept = drop_stale_fields(source.without([MOMENTA]), surface, added, named)
        warn_of_taken_names(kept)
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

        runs = Runs(integrator, surface, state, every if path or watch.fields else None)
        groups = runs.states()
        if last is not None:
            warn_of_structures(
                _differs_from_frames(join(groups), last),
                f"have other energies or forces in {path} than this model gives. The trajectory "
                "goes on with this one, and so mixes two models.",
            )

        def to_result(frames: Batch) -> Batch:
            return add_intact(build_result(kept, frames, integrator.field_units | _UNITS))

        writer = None if path is None else TrajectoryWriter(path, to_result, overwrite, resuming)
        _look_at(groups, runs, watch, None if resuming else writer)
        if writer:
            writer.flush()
        try:
            with share_cores(surface.committee.members):
                finished = _integrate(runs, watch, writer, progress)
        finally:
            if writer:
                writer.flush()

        # An empty batch gives the result its fields even when there are no structures.
        empty = watch.make_frames(state.with_fields(Prediction.blank(state).fields())[:0])
        frames = join([empty, *finished])
        frames = frames.take(frames.column(DATASET_INDEX).argsort())
        surface.check_ends(inputs, frames)
        result = to_result(frames)
        warn_of_structures(
            result.column(FAILED),
            "blew up or collapsed. They are marked 'failed', and stopped at their 'step'. Try a "
            "shorter timestep, or a model that was trained on such structures."
            + _PRESSURE_ADVICE
            * integrator.moves_cells,
        )
        if watch.fields:
            warn_of_structures(
                result.column(UNCERTAIN),
                "went above max_uncertainty. They are marked 'uncertain', and stopped at their "
                "'step'. Train the model on such frames.",
            )
        warn_of_broken_bonds(result)
        return give_back(result)


def _integrate(
    runs: Runs, watch: Watch, writer: TrajectoryWriter | None, progress: bool
) -> list[Batch]:
    """Step all runs in turn until each structure has finished, and return the last frames."""
    finished: list[Batch] = []
    with Progress(progress, logged=True, counted=True) as bar:
        bar.start("Steps", runs.steps_left())
        while True:
            finished += map(watch.make_frames, runs.drop_finished())
            if not runs.states():
                return finished
            _look_at(runs.step(), runs, watch, writer)
            bar.advance()


def _look_at(
    due: Iterable[Batch], runs: Runs, watch: Watch, writer: TrajectoryWriter | None
) -> None:
    """Write the frames of the states that are due, and stop the runs that are too uncertain."""
    uncertain: list[int] = []
    for states in due:
        if writer or watch.fields:
            frames = watch.make_frames(states, targets=writer is not None)
            uncertain += watch.find_uncertain(frames)
            if writer:
                writer.add(frames)
    runs.stop(uncertain, UNCERTAIN)


def _find_replaced(moves_cells: bool, last: Batch | None, spared: list[Key]) -> list[Key]:
    """Return which of a user's own volume, density and pressure give way to the run's.

    In NPT they would pass for those of a cell which has changed since. A trajectory that goes on
    from its `last` frames does as it began, so that a name means one thing in all its frames.
    """
    if last is not None:
        moves_cells = PRESSURE in last.fields
        spared = [key for key in CELL_KEYS if add_prefix(key, FRAME_PREFIX) in last.fields]
    return [key for key in CELL_KEYS if moves_cells and key not in spared]


def _warn_of_moving_cells(surface: Surface, state: Batch) -> None:
    """Name a model that never saw a stress, fixed atoms, and a pressure that looks like bars."""
    for member in surface.committee.members if state.size else ():
        surface.committee.lookout.check_moving_cell(member)
    warn_of_structures(
        sum_by_molecule(state, state.column(FIXED_AXES).any(1).long()) > 0,
        "have fixed atoms, which keep their fractional coordinates and so move with the cell.",
        stacklevel=4,
    )
    warn_of_structures(
        state.column(PRESSURE) >= 1,
        "are at 160 GPa or more. The pressure is in eV/Å³, in which 1 bar is 6.24e-7.",
        stacklevel=4,
    )


def _differs_from_frames(state: Batch, frames: Batch) -> Tensor:
    """Return [B] whether frames hold other energies or forces than the model has just given."""
    if ENERGY not in frames.fields or FORCES not in frames.fields:
        return torch.zeros_like(state.column(FAILED))
    energy, forces = (state.column(key) - frames.column(key) for key in (ENERGY, FORCES))
    other_energy = energy.abs() > _ENERGY_TOLERANCE * state.counts()
    return other_energy | (max_norm(state, forces) > _FORCE_TOLERANCE)
