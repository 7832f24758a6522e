"""Relaxing many structures at once."""

from __future__ import annotations

import math
from collections.abc import Iterator
from numbers import Real
from typing import Any

import torch

from molbatch.errors import MolbatchError
from molbatch.geometry.neighbors import count_pairs
from molbatch.keys import CELL, ENERGY, FORCES, PBC, POSITIONS, STRESS
from molbatch.nn.committee import Models
from molbatch.nn.prediction import fitting
from molbatch.ragged import Batch, KeyLike, as_key, join
from molbatch.simulation.coordinates import FREE, Positions, PositionsAndCell
from molbatch.simulation.optimizers import OPTIMIZERS, ROWS, Fire, Lbfgs
from molbatch.simulation.progress import showing
from molbatch.simulation.ranking import INTACT, RANK, groups_of, with_intact, with_ranks
from molbatch.simulation.results import (
    FAILED,
    MAX_FORCE,
    dressed,
    free_atoms,
    require_positive,
    require_whole,
    structures_in,
    warn_of,
    without_labels,
)
from molbatch.simulation.surface import INDEX, Surface, chosen

CONVERGED, STEPS = ("converged",), ("steps",)
_RESULT = (INDEX, POSITIONS, ENERGY, FORCES, STRESS, CONVERGED, STEPS, FAILED, MAX_FORCE)
# In Å. Atoms that end closer than this have fallen into a hole in the model.
_FUSED = 0.3


def relax(
    model: Models,
    x: Any,
    fmax: float = 0.05,
    *,
    optimizer: str = "lbfgs",
    max_steps: int = 500,
    max_move: float = 0.2,
    cell: bool = False,
    pressure: float = 0.0,
    rank_by: KeyLike | None = None,
    max_atoms: int | None = None,
    progress: bool = False,
) -> Any:
    """`x` at the nearest minima of a model's energy, in its own order and layout.

    The result has "converged", "steps", "failed" and "max_force", and the model's "energy",
    ("atoms", "forces") and "stress" in place of any labels; a failed structure has none of the
    last four. Structures with bonds gain "intact", which is false if one broke. Atoms that are
    true in ("atoms", "fixed") stay.

    Args:
        model: A model or the path of one. Several give their mean.
        x: Any layout, a `Dataset`, `ase.Atoms` or a file. It is left unchanged.
        fmax: A structure has converged when no free atom has this force, in eV/Å.
        optimizer: "lbfgs" or "fire".
        max_steps: The most steps for each structure.
        max_move: The furthest that an atom moves in a step, in Å.
        cell: Whether to relax the cells of periodic structures too, until no row of
            (stress + pressure) × volume an atom is as long as `fmax`.
        pressure: On cells that relax, in eV/Å³.
        rank_by: A field that the conformers of one molecule share. Those that converge intact
            gain "rank", from 1, and "relative_energy".
        max_atoms: The most atoms to compute at once. A larger structure goes alone.
        progress: Whether to show progress.
    """
    require_positive(fmax=fmax, max_move=max_move)
    require_whole(max_steps=max_steps)
    if optimizer not in list(OPTIMIZERS):
        raise MolbatchError(f"There is no optimizer {optimizer!r}. Use one of {list(OPTIMIZERS)}.")
    if not isinstance(pressure, Real) or not math.isfinite(pressure):
        raise MolbatchError(f"The pressure must be a number in eV/Å³, not {pressure!r}.")
    if pressure and not cell:
        raise MolbatchError("A pressure acts only on cells that relax. Pass cell=True (--cell).")
    surface = Surface(model, max_atoms)
    source, give_back = structures_in(x)
    inputs = surface.inputs(source)
    grouped_by = [] if rank_by is None else [as_key(rank_by)]
    groups = groups_of(source, *grouped_by) if grouped_by else None
    added = [CONVERGED, STEPS, FAILED, INTACT, *([] if groups is None else [RANK])]
    kept = without_labels(source, surface.committee.targets, added, grouped_by)
    inputs = inputs.with_fields(
        {FREE: free_atoms(source).to(surface.device), STEPS: torch.zeros_like(inputs[INDEX])}
    )
    cell = cell and CELL in inputs.fields and PBC in inputs.fields
    coordinates = PositionsAndCell(inputs, pressure) if cell else Positions()
    minimiser = OPTIMIZERS[optimizer](max_move)
    finished, done = [], 0
    with showing("Structures", source.size, progress) as show:
        for part in _minimise(surface, inputs, coordinates, minimiser, fmax, max_steps):
            finished.append(part.only([*_RESULT, CELL] if cell else _RESULT))
            show(done := done + part.size)
    states = join(finished)
    states = _with_fused_failed(states.take(states.column(INDEX).argsort()), inputs)
    result = with_intact(dressed(kept, states, {MAX_FORCE: "eV/Å"}))
    if groups is not None:
        result = with_ranks(result, groups)
    failed = result.column(FAILED)
    warn_of(failed, "blew up or collapsed. They are marked 'failed', and have no energy.")
    if INTACT in result.fields:
        broken = result.present(INTACT) & ~result.column(INTACT) & ~failed
        warn_of(broken, "broke a bond that they list. Their 'intact' is false.")
    return give_back(result)


def _minimise(
    surface: Surface,
    inputs: Batch,
    coordinates: Positions,
    minimiser: Fire | Lbfgs,
    fmax: float,
    max_steps: int,
) -> Iterator[Batch]:
    """Structures as they finish. Waiting ones take their place, in order, within the budget."""

    def admitted(start: int, stop: int) -> Batch:
        joining = inputs.take(torch.arange(start, stop, device=surface.device))
        return minimiser.admit(coordinates.admit(joining))

    running, waiting = admitted(0, 0), 0
    while True:
        stop = fitting(inputs.offsets["atoms"], waiting, surface.max_atoms - running.rows())
        if running.size == 0:
            stop = min(max(stop, waiting + 1), inputs.size)
        if stop > waiting:
            running, waiting = join([running, admitted(waiting, stop)]), stop
        answer = surface(running, coordinates.usable(running))
        value, gradient, max_force = coordinates.slope(running, answer)
        failed = ~(answer.sound & max_force.isfinite())
        converged = ~failed & (max_force < fmax)
        leaving = converged | failed | (running.column(STEPS) >= max_steps)
        if leaving.any() or inputs.size == 0:
            flags = {CONVERGED: converged, FAILED: failed, MAX_FORCE: max_force}
            yield running.with_fields(answer.fields() | flags).take(chosen(leaving))
            staying = chosen(~leaving)
            value, gradient = value[staying], gradient[~leaving[running.batch_ids(ROWS)]]
            running = running.take(staying)
            minimiser.keep(staying)
        if running.size:
            running = coordinates.placed(minimiser.step(running, value, gradient))
            running = running.with_fields({STEPS: running.column(STEPS) + 1})
        elif waiting == inputs.size:
            return


def _with_fused_failed(states: Batch, inputs: Batch) -> Batch:
    failed = states.column(FAILED).clone()
    sound = chosen(~failed)
    moved = inputs.with_fields(states.only([POSITIONS, CELL]).fields).take(sound)
    failed[sound] = count_pairs(moved, _FUSED).to(failed.device) > 0
    return states.with_fields({FAILED: failed, CONVERGED: states.column(CONVERGED) & ~failed})
