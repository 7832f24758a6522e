"""The state from which dynamics starts: the input's, an earlier run's, and the user's settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from molbatch.checks import check_positive
from molbatch.errors import MolbatchError
from molbatch.geometry.structures import periodic_axes, structure_error
from molbatch.keys import CELL, DATASET_INDEX, FIXED_AXES, MASSES, MOMENTA, POSITIONS, Key
from molbatch.options import DynamicsOptions, spell_option
from molbatch.ragged import Batch
from molbatch.ragged.columns import along_rows
from molbatch.simulation.carry_over import warn_of_structures
from molbatch.simulation.constraints import fixed_coordinates, has_held_coordinates
from molbatch.simulation.integrators import REPLICA, SEED, STEP, Integrator, draw_momenta
from molbatch.simulation.stepping import LAST_STEP
from molbatch.simulation.surface import FAILED, true_indices
from molbatch.simulation.systems import masses_of
from molbatch.simulation.watch import MAX_UNCERTAINTY

PerStructure: TypeAlias = float | Sequence[float] | np.ndarray | Tensor | str
"""It is one number, one for each structure, or the name of a field that holds them."""


def begin_runs(start: Batch, inputs: Batch, steps: int) -> Batch:
    """Add to the model's inputs what identifies each run, its masses and its fixed coordinates."""
    warn_of_structures(
        has_held_coordinates(start),
        "hold a distance, an angle or a dihedral, which dynamics does not obey. For that, use "
        "ASE's dynamics with mb.Calculator.",
        4,
    )
    index = inputs.column(DATASET_INDEX)
    zeros = torch.zeros_like(index)
    new = {REPLICA: index, STEP: zeros, SEED: zeros + DynamicsOptions.seed, FAILED: zeros.bool()}
    fields: dict[Key, Tensor] = {key: _earlier_value(start, key, new[key]) for key in new}
    # Copies of one replica would feel the same bath, and never part.
    if len(fields[REPLICA].unique()) < start.size:
        fields[REPLICA] = index
    fields[LAST_STEP] = fields[STEP] + steps
    fields |= {MASSES: masses_of(start), FIXED_AXES: fixed_coordinates(start)}
    return inputs.with_fields(fields)


def restore_state(
    integrator: Integrator, state: Batch, start: Batch, momenta: Tensor, last: Batch | None
) -> Batch:
    """Add the integrator's state: from the `last` frames, else from `start`, else its defaults."""
    fields: dict[Key, Tensor] = {MOMENTA: momenta}
    for key, default in integrator.defaults.items():
        one = torch.from_numpy(np.array(default)).to(state.device)
        fields[key] = _earlier_value(start, key, one.repeat(state.size, *[1] * one.ndim))
    state = state.with_fields(fields)
    if last is not None:
        stored = {key: last.column_or(key, state.column(key)) for key in integrator.state_fields}
        state = state.with_fields(stored)
    if CELL in state.fields:
        cell = state.column(CELL).double()
        if last is not None:
            # A barostat may have moved it, whichever ensemble goes on.
            is_bulk = along_rows(periodic_axes(state).all(1), cell)
            cell = torch.where(is_bulk, last.column_or(CELL, cell), cell)
        state.fields[CELL] = cell
    return state


def apply_settings(
    integrator: Integrator,
    state: Batch,
    settings: Mapping[Key, float | Tensor | None],
    is_named: bool,
) -> Batch:
    """Return a state that suits its ensemble, with the settings that are not None.

    Args:
        settings: Each is one value, or [B].
        is_named: Whether the user named the ensemble, and so puts every structure into it.
    """
    given = {key: value for key, value in settings.items() if value is not None}
    for (name,) in (key for key in given if key not in integrator.state_fields):
        raise MolbatchError(
            f"Only NPT takes {name.removeprefix('md_')}. Leave it out, or pass "
            f"{spell_option('ensemble', 'npt')}."
        )
    state = state.with_fields(integrator.ensemble_settings(state, given) if is_named else {})
    for key, value in given.items():
        values = torch.as_tensor(value, dtype=state.column(key).dtype)
        state.fields[key] = values.to(state.device).expand(state.size).clone()
    integrator.check(state)
    return state


def find_limits(start: Batch, last: Batch | None, given: float | None) -> Tensor:
    """Return each run's [B] `max_uncertainty`: as given, else as before, else infinity."""
    limits = torch.full((start.size,), torch.inf, dtype=torch.float64, device=start.device)
    if given is not None:
        return (
            limits if given == torch.inf else limits.fill_(check_positive("max_uncertainty", given))
        )
    if last is not None:
        return last.column_or(MAX_UNCERTAINTY, limits)
    return _earlier_value(start, MAX_UNCERTAINTY, limits)


def _earlier_value(start: Batch, key: Key, default: Tensor) -> Tensor:
    """Return a [B, ...] field for structures that an earlier run left, and `default` for others."""
    # Another program's "step" or "time" is not a run to go on from.
    has_run = start.present(SEED)
    if not has_run.any():
        return default
    return torch.where(along_rows(has_run, default), start.column_or(key, default), default)


def given_momenta(start: Batch) -> Tensor:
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


def start_momenta(state: Batch, thermal: Tensor) -> Batch:
    """Draw momenta for the structures in the [B] mask `thermal`, and stop fixed coordinates."""
    rows = thermal[state.batch_ids()].unsqueeze(1)
    momenta = torch.where(rows, draw_momenta(state), state.column(MOMENTA))
    return state.with_fields({MOMENTA: momenta * ~state.column(FIXED_AXES)})


def read_setting(
    source: Batch, name: str, given: PerStructure, unit: str, least: float = -torch.inf
) -> Tensor:
    """Return a setting's [B] finite values. Text that is no field's name may spell a number."""
    if isinstance(given, str) and given not in source:
        with suppress(ValueError):
            given = float(given)
        if isinstance(given, str) and given[:1].isdigit():
            raise MolbatchError(f"Give the {name} as a plain number of {unit}, not {given!r}.")
    found = source.column(given) if isinstance(given, str) else given
    try:
        values = torch.as_tensor(found, dtype=torch.float64).detach().expand(source.size)
    except (TypeError, ValueError, RuntimeError):
        raise MolbatchError(
            f"The {name} must be one number, or one for each of the {source.size} structures."
        ) from None
    wrong = ~((values >= least) & values.isfinite())
    if isinstance(given, str):
        wrong |= ~source.present(given)
    if wrong.any():
        limit = f" from {least:g} up" if least > -torch.inf else ""
        raise MolbatchError(
            f"The {name} of structure {int(true_indices(wrong)[0])} is missing or is not a "
            f"number of {unit}{limit}."
        )
    return values.clone()
