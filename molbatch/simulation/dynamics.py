"""Molecular dynamics of many structures at once."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.geometry.structures import structure_error
from molbatch.keys import ENERGY, FIXED, FORCES, MASSES, MOMENTA, POSITIONS, Key
from molbatch.nn.committee import Models
from molbatch.nn.layers import require_counts
from molbatch.nn.prediction import within_budget
from molbatch.ragged import Batch, Column, join
from molbatch.simulation import integrators
from molbatch.simulation.integrators import (
    FRICTION,
    REPLICA,
    SEED,
    STATE,
    STEP,
    TEMPERATURE,
    TIME,
    TIMESTEP,
)
from molbatch.simulation.progress import showing
from molbatch.simulation.results import (
    FAILED,
    dressed,
    free_atoms,
    masses_of,
    require_positive,
    require_whole,
    structures_in,
    warn_of,
    without_labels,
)
from molbatch.simulation.surface import INDEX, Surface, chosen, longest
from molbatch.simulation.trajectory import Trajectory, checked_path, last_frames

_END, _VELOCITIES = ("end",), ("atoms", "velocities")
# In eV/Å and eV an atom. Rounding moves no model's answer this far.
_OTHER_FORCE, _OTHER_ENERGY = 1e-2, 1e-3
_DEFAULTS: dict[Key, float] = {TIME: 0.0, TIMESTEP: 0.5, FRICTION: 0.01, TEMPERATURE: 300.0}


def dynamics(
    model: Models,
    x: Any,
    steps: int = 1000,
    *,
    ensemble: str | None = None,
    temperature: float | Sequence[float] | Tensor | str | None = None,
    timestep: float | None = None,
    friction: float | None = None,
    seed: int | None = None,
    trajectory: str | os.PathLike[str] | None = None,
    every: int = 10,
    resume: bool = False,
    overwrite: bool = False,
    max_atoms: int | None = None,
    progress: bool = False,
) -> Any:
    """`x` after some steps of dynamics, in its own order and layout. Pass that back to go on.

    The result, like each frame of the trajectory, has ("atoms", "momenta") in ASE's units,
    "replica", "step", "time" in fs, "kinetic_energy", "kinetic_temperature", "failed", the run's
    settings as "md_...", and the model's "energy", ("atoms", "forces") and "stress" in place of
    any labels. A run that goes on keeps each setting that is not given again.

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
        max_atoms: The most atoms to compute at once. A larger structure goes alone.
        progress: Whether to show progress.
    """
    require_whole(steps=steps, seed=0 if seed is None else seed)
    require_counts(every=every)
    if resume and trajectory is None:
        raise MolbatchError("resume=True needs the trajectory to go on from.")
    path = None if trajectory is None else checked_path(trajectory, overwrite, resume)
    surface = Surface(model, max_atoms)
    source, give_back = structures_in(x)
    inputs = surface.inputs(source)
    state, drawn = _first_state(source.to(surface.device), inputs)
    state.fields[_END] = state.column(STEP) + steps
    last = last_frames(path, state) if resume and path and path.exists() else None
    resuming = last is not None
    if last is not None:
        state.fields |= {key: last.column(key).to(state.column(key).dtype) for key in STATE}
        drawn = torch.zeros_like(drawn)
    state.fields |= _settings(state, source, ensemble, temperature, timestep, friction, seed)
    state = integrators.prepared(state, ~state.column(FIXED), drawn)
    added, bath = [REPLICA, STEP, TIME, FAILED], temperature if isinstance(temperature, str) else ""
    kept = without_labels(source.without([MOMENTA]), surface.committee.targets, added, [(bath,)])
    warn_of(
        drawn & source.present(_VELOCITIES).to(drawn.device),
        f"start from thermal momenta, and not from their {_VELOCITIES}, whose units are unknown. "
        f"To use those, give them as {MOMENTA} in ASE's units.",
    )
    if temperature is not None:
        unused = ~drawn & (state.column(FRICTION) == 0) & (state.column(STEP) == 0)
        warn_of(unused, "have momenta already, so NVE does not use the temperature for them.")

    dress = functools.partial(dressed, kept, units=integrators.UNITS)
    writer = None if path is None else Trajectory(path, dress, overwrite, resuming)
    groups = [integrators.started(surface, g) for g in within_budget(state, surface.max_atoms)]
    if last is not None:
        warn_of(
            _disagreeing(join(groups), last),
            f"have other energies or forces in {path} than this model gives. The trajectory "
            "goes on with this one, and so mixes two models.",
        )
    finished = [integrators.frames_of(state.with_fields(surface.unknown(state))[:0])]
    if writer and not resuming and groups:
        writer.add(integrators.frames_of(join(groups)))
        writer.flush()
    total = int((state.column(_END) - state.column(STEP)).clamp(min=0).max()) if groups else 0
    try:
        with showing("Steps", total, progress) as show:
            finished += _run(surface, groups, writer, every, show)
    finally:
        if writer:
            writer.flush()
    states = join(finished)
    result = dress(states.take(states.column(INDEX).argsort()))
    warn_of(
        result.column(FAILED),
        "blew up. They are marked 'failed', and stopped at their 'step'. Try a shorter timestep, "
        "or a model that was trained on such structures.",
    )
    return give_back(result)


def _run(
    surface: Surface,
    groups: list[Batch],
    writer: Trajectory | None,
    every: int,
    show: Callable[[int], None],
) -> list[Batch]:
    """Step all groups in turn until each molecule has finished, and return the last frames."""
    finished: list[Batch] = []

    def going_on(group: Batch, record: bool) -> Batch:
        leaving = group.column(FAILED) | (group.column(STEP) >= group.column(_END))
        if writer and record and (due := leaving | (group.column(STEP) % every == 0)).any():
            writer.add(integrators.frames_of(group if due.all() else group.take(chosen(due))))
        if not leaving.any():
            return group
        finished.append(integrators.frames_of(group.take(chosen(leaving))))
        return group.take(chosen(~leaving))

    groups, done = [going_on(group, False) for group in groups], 0
    while groups := [group for group in groups if group.size]:
        groups = [going_on(integrators.advanced(surface, group), True) for group in groups]
        show(done := done + 1)
    return finished


def _disagreeing(state: Batch, frames: Batch) -> Tensor:
    """[B] whether frames hold another answer than the model has just given for them."""
    if ENERGY not in frames.fields or FORCES not in frames.fields:
        return torch.zeros_like(state.column(FAILED))
    energy, forces = (state.column(key) - frames.column(key) for key in (ENERGY, FORCES))
    return (energy.abs() > _OTHER_ENERGY * state.counts()) | (longest(state, forces) > _OTHER_FORCE)


def _first_state(source: Batch, inputs: Batch) -> tuple[Batch, Tensor]:
    """The state that the structures hold, or a fresh one, and which [B] still need momenta."""
    continued = source.present(SEED)
    index = inputs.column(INDEX)

    def held(key: Key, default: Tensor) -> Tensor:
        if key not in source.fields or not continued.any():
            return default
        return torch.where(continued & source.present(key), source.column(key), default).to(default)

    zeros = torch.zeros_like(index)
    defaults: dict[Key, Tensor] = {REPLICA: index, STEP: zeros, SEED: zeros, FAILED: zeros > 0}
    defaults |= {key: zeros.double() + value for key, value in _DEFAULTS.items()}
    fields = {key: held(key, default) for key, default in defaults.items()}
    # Copies of one replica would feel the same bath, and never part.
    if len(fields[REPLICA].unique()) < source.size:
        fields[REPLICA] = index
    positions = inputs.column(POSITIONS)
    momenta = source.column(MOMENTA) if MOMENTA in source.fields else torch.zeros_like(positions)
    if momenta.shape != positions.shape:
        raise MolbatchError(f"{MOMENTA} must be three numbers an atom, in ASE's units.")
    owners = source.batch_ids()[~momenta.isfinite().all(1)]
    if len(broken := owners[source.present(MOMENTA)[owners]]):
        fault = f"has {MOMENTA} that are not finite. Correct them, or drop them for thermal ones."
        raise structure_error(source, int(broken[0]), fault)
    fields |= {MOMENTA: momenta.double(), MASSES: masses_of(source), FIXED: ~free_atoms(source)}
    return inputs.with_fields(fields), ~source.present(MOMENTA)


def _settings(
    state: Batch,
    source: Batch,
    ensemble: str | None,
    temperature: Any,
    timestep: float | None,
    friction: float | None,
    seed: int | None,
) -> dict[Key, Column]:
    """The [B] settings that the caller gave, which replace those of the state."""
    if ensemble not in (None, "langevin", "nve"):
        raise MolbatchError(f"There is no ensemble {ensemble!r}. Use 'langevin' or 'nve'.")
    if ensemble == "nve" and friction is not None:
        raise MolbatchError("NVE has no friction. Leave it out, or use the ensemble 'langevin'.")
    given = {"timestep": timestep, "friction": friction}
    require_positive(**{name: value for name, value in given.items() if value is not None})
    values = {TIMESTEP: timestep, FRICTION: 0.0 if ensemble == "nve" else friction, SEED: seed}
    settings: dict[Key, Column] = {
        key: torch.full_like(state.column(key), value)
        for key, value in values.items()
        if value is not None
    }
    if ensemble == "langevin" and friction is None:
        held = state.column(FRICTION)
        settings[FRICTION] = torch.where(held > 0, held, _DEFAULTS[FRICTION])
    if temperature is not None:
        settings[TEMPERATURE] = _temperatures(source, temperature).to(state.device)
    return settings


def _temperatures(source: Batch, temperature: Any) -> Tensor:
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
            f"The temperature of structure {int(chosen(wrong)[0])} is missing or is not a number "
            "of kelvin from 0 up."
        )
    return values.clone()
