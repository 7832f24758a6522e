"""Relaxing many structures at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypedDict, Unpack, overload

import torch
from ase import Atoms
from tensordict import LazyStackedTensorDict, TensorDict
from torch import Tensor

from molbatch.checks import check_finite, check_positive, check_whole
from molbatch.data.dataset import Dataset
from molbatch.data.opening import Data
from molbatch.errors import MolbatchError
from molbatch.geometry.structures import is_periodic
from molbatch.keys import (
    CELL,
    DATASET_INDEX,
    ENERGY,
    FIXED_AXES,
    FORCES,
    HELD_LEVELS,
    PBC,
    POSITIONS,
    STRESS,
)
from molbatch.nn.committee import Models, share_cores
from molbatch.nn.memory_budget import end_of_fit
from molbatch.options import RelaxOptions
from molbatch.paths import PathLike
from molbatch.progress import Progress
from molbatch.ragged import Batch, KeyLike, Molecules, SameLayout, as_key, join, offsets_of
from molbatch.simulation.carry_over import build_result, drop_stale_fields, warn_of_structures
from molbatch.simulation.constraints import FixedCell, FreeCell, fixed_coordinates
from molbatch.simulation.further_outputs import add_further_outputs
from molbatch.simulation.held import HELD, Hold, add_held
from molbatch.simulation.holding import Holding, approach_targets
from molbatch.simulation.local_surface import LocalSurface
from molbatch.simulation.optimizers import OPTIMIZERS, ROWS, STEPS, Optimizer
from molbatch.simulation.ranking import (
    CONVERGED,
    INTACT,
    RANK,
    add_intact,
    add_ranks,
    conformer_groups,
    warn_of_broken_bonds,
)
from molbatch.simulation.springs import SPRINGS, add_springs, invert_springs
from molbatch.simulation.surface import FAILED, MAX_FORCE, Surface, true_indices
from molbatch.simulation.systems import open_systems

_RESULT = (DATASET_INDEX, POSITIONS, ENERGY, FORCES, STRESS, CONVERGED, STEPS, FAILED, MAX_FORCE)
# For the other atoms to follow a held coordinate that is being driven to its value.
_STEPS_A_STRIDE = 8


class ScanKeywords(TypedDict, total=False):
    """These are the keywords of `relax` that `scan` takes too."""

    optimizer: str
    max_steps: int
    max_move: float
    cell: bool
    pressure: float
    hold: Hold | None
    max_atoms: int | None
    compile: bool
    progress: bool


class RelaxKeywords(ScanKeywords, total=False):
    """These are the keywords of `relax`, as its overloads show them to a type checker."""

    rank_by: KeyLike | None


@overload
def relax(
    model: Models, x: Dataset, fmax: float = ..., **options: Unpack[RelaxKeywords]
) -> Dataset: ...
@overload
def relax(
    model: Models,
    x: PathLike | Sequence[object],
    fmax: float = ...,
    **options: Unpack[RelaxKeywords],
) -> LazyStackedTensorDict: ...
@overload
def relax(
    model: Models, x: Atoms | dict[str, Any], fmax: float = ..., **options: Unpack[RelaxKeywords]
) -> TensorDict: ...
@overload
def relax(
    model: Models, x: SameLayout, fmax: float = ..., **options: Unpack[RelaxKeywords]
) -> SameLayout: ...
def relax(
    model: Models,
    x: Data,
    fmax: float = RelaxOptions.fmax,
    *,
    optimizer: str = RelaxOptions.optimizer,
    max_steps: int = RelaxOptions.max_steps,
    max_move: float = RelaxOptions.max_move,
    cell: bool = RelaxOptions.cell,
    pressure: float = RelaxOptions.pressure,
    hold: Hold | None = None,
    rank_by: KeyLike | None = RelaxOptions.rank_by,
    max_atoms: int | None = RelaxOptions.max_atoms,
    compile: bool = RelaxOptions.compile,
    progress: bool = False,
) -> Molecules | Dataset:
    """Return `x` at the nearest minima of a model's energy, in its own order and layout.

    The result has "converged", "steps", "failed" and "max_force", and the model's "energy",
    ("atoms", "forces") and "stress" in place of any labels; a failed structure has none of the
    last four. Structures with bonds gain "intact", which is false if one broke.

    What is true in ("atoms", "fixed") or ("atoms", "fixed_axes") stays, and the levels
    "held_distances", "held_angles" and "held_dihedrals" are held. ASE's constraints become these.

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
        hold: Further distances, angles and dihedrals for every structure to hold, by their atoms:
            `[(0, 1)]` at their present values, or `{(0, 1, 2): 110}` in Å or degrees. A value may
            be one for each structure.
        rank_by: A field that the conformers of one molecule share. Those that converge intact
            gain "rank", from 1, and "relative_energy".
        max_atoms: The most atoms to compute at once; by default, what suits their pairs and the
            free memory. A larger structure goes alone.
        compile: Whether to compile the model, which is for a GPU and can take minutes.
        progress: Whether to show progress.
    """
    fmax, max_move = check_positive("fmax", fmax), check_positive("max_move", max_move)
    max_steps = check_whole("max_steps", max_steps, least=0, below=2**63)
    if optimizer not in list(OPTIMIZERS):
        raise MolbatchError(f"There is no optimizer {optimizer!r}. Use one of {list(OPTIMIZERS)}.")
    pressure = check_finite("pressure", 0 if pressure is False else pressure)
    if pressure and not cell:
        raise MolbatchError("A pressure acts only on cells that relax. Pass cell=True (--cell).")
    surface = Surface(model, max_atoms)
    if compile:
        surface.compile(whole_steps=False)
    source, give_back = open_systems(x)
    inputs = surface.select_inputs(source)
    group_keys = [] if rank_by is None else [as_key(rank_by)]
    groups = conformer_groups(source, *group_keys) if group_keys else None
    added = [CONVERGED, STEPS, FAILED, INTACT, *([] if groups is None else [RANK])]
    held_values = [(level, "value") for level in HELD_LEVELS.values()]
    kept = drop_stale_fields(source, surface, added, [*group_keys, *held_values])
    no_steps = torch.zeros_like(inputs.column(DATASET_INDEX))
    fixed = fixed_coordinates(source).to(surface.device)
    inputs = inputs.with_fields({FIXED_AXES: fixed, STEPS: no_steps})
    inputs = add_held(inputs, source, hold)
    cell = cell and CELL in inputs.fields and PBC in inputs.fields
    variables = FreeCell(inputs, pressure) if cell else FixedCell()
    if cell and is_periodic(inputs).any():
        for member in surface.committee.members:
            surface.committee.lookout.check_moving_cell(member)

    def minimize(
        batch: Batch, variables: FixedCell, steps: int, report: Callable[[int], object] = int
    ) -> Batch:
        guess = invert_springs if SPRINGS in batch.offsets else None
        stepper, finished = OPTIMIZERS[optimizer](max_move, guess), []
        for part in _minimize(surface, batch, variables, stepper, fmax, steps):
            finished.append(part.only([*_RESULT, CELL] if cell else _RESULT))
            report(part.size)
        states = join(finished)
        return states.take(states.column(DATASET_INDEX).argsort())

    with (
        Progress(progress, logged=True, counted=True) as bar,
        share_cores(surface.committee.members),
    ):
        bar.start("Structures", source.size)
        if HELD in inputs.offsets:
            inputs = inputs if cell else add_springs(inputs, source)
            few = min(max_steps, _STEPS_A_STRIDE)
            settle = functools.partial(minimize, variables=Holding(FixedCell()), steps=few)
            inputs, variables = approach_targets(inputs, source, settle), Holding(variables)
        states = minimize(inputs, variables, max_steps, bar.advance)
    surface.check_ends(inputs, states)
    states = add_further_outputs(surface, inputs, states)
    result = add_intact(build_result(kept, states, {MAX_FORCE: "eV/Å"}))
    if groups is not None:
        result = add_ranks(result, groups)
    lost = ", or lost a held coordinate" * (HELD in inputs.offsets)
    warn_of_structures(
        result.column(FAILED),
        f"blew up or collapsed{lost}. They are marked 'failed', and have no energy.",
    )
    warn_of_broken_bonds(result)
    return give_back(result)


def _minimize(
    surface: Surface,
    inputs: Batch,
    variables: FixedCell,
    optimizer: Optimizer,
    fmax: float,
    max_steps: int,
) -> Iterator[Batch]:
    """Yield structures as they finish. Waiting ones take their place, within the budget.

    Each one's "dataset_index" must be its place in `inputs`. If memory runs out, the running ones
    start again, fewer at a time.
    """
    local, budget = LocalSurface(surface), surface.budget

    def admit(places: Tensor) -> Batch:
        joining = inputs.take(places.to(surface.device, non_blocking=True))
        return optimizer.admit(variables.admit(joining))

    def advance(running: Batch) -> tuple[Batch, Batch | None]:
        """Return the structures that go on, one step later, and those that have finished."""
        prediction = local.predict(running, variables.is_usable(running))
        value, gradient, max_force = variables.objective(running, prediction)
        failed = ~(prediction.finite & max_force.isfinite())
        converged = ~failed & (max_force < fmax)
        leaving, finished = converged | failed | (running.column(STEPS) >= max_steps), None
        if leaving.any() or inputs.size == 0:
            # Atoms may start too close, but must not end so.
            failed = failed | prediction.fused
            flags = {CONVERGED: converged & ~failed, FAILED: failed, MAX_FORCE: max_force}
            finished = running.with_fields(prediction.fields() | flags).take(true_indices(leaving))
            staying = true_indices(~leaving)
            value, gradient = value[staying], gradient[~leaving[running.batch_ids(ROWS)]]
            running = running.take(staying)
            optimizer.keep(staying)
        if running.size:
            running = variables.update_geometry(optimizer.step(running, value, gradient))
            running = running.with_fields({STEPS: running.column(STEPS) + 1})
        return running, finished

    loads, waiting = budget.loads(inputs), torch.arange(inputs.size)
    offsets, first, load = offsets_of(loads), 0, 0
    running = nothing = admit(waiting[:0])
    while True:
        stop = end_of_fit(offsets, first, budget.room - load)
        if running.size == 0:
            stop = min(max(stop, first + 1), len(waiting))
        if stop > first:
            running = join([running, admit(waiting[first:stop])])
            first, load = stop, load + int(offsets[stop] - offsets[first])
        if not (results := budget.attempt(advance, running)):
            waiting = torch.cat([running.column(DATASET_INDEX).cpu(), waiting[first:]])
            offsets, first, load = offsets_of(loads[waiting]), 0, 0
            running, local = nothing, LocalSurface(surface)
            optimizer.keep(nothing.column(DATASET_INDEX))
            continue
        running, finished = results.pop()
        if finished is not None:
            load -= int(loads[finished.column(DATASET_INDEX).cpu()].sum())
            yield finished
        if running.size == 0 and first == len(waiting):
            return
