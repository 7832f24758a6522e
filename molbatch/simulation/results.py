"""From what a user passes to the structures that are simulated, and back again."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import torch
from ase.data import atomic_masses
from rdkit import Chem
from torch import Tensor

from molbatch.data.opening import open_molecules
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.keys import (
    CELL,
    ENERGY,
    FIXED,
    FORCES,
    MASSES,
    MOMENTA,
    NUMBERS,
    POSITIONS,
    STRESS,
    UNITS,
    Key,
)
from molbatch.ragged import Batch, show_key
from molbatch.simulation.surface import INDEX

FAILED = ("failed",)
MAX_FORCE: Key = ("max_force",)
_ISOTOPES = ("atoms", "isotopes")
# What each kind of run adds. Its first two fields show that the rest are its own, not the user's.
_RESULTS: tuple[tuple[Any, ...], ...] = (
    ("converged", "failed", "steps", "max_force", "intact"),
    ("rank", "relative_energy"),
    ("md_seed", "md_timestep", "md_friction", "md_temperature", "replica", "step", "time",
     "failed", "kinetic_energy", "kinetic_temperature", MOMENTA),
    ("modes", "displacements", "hessian", "max_force"),
)  # fmt: skip
_OF_ONE_GEOMETRY = re.compile(
    r"energ|force|stress|virial|gradient|hessian|dipole|quadrupole|polari[sz]ab|enthalp|momenta"
    r"|veloci|^predicted_|^(?!initial_|formal_).*(charges|magmoms)",
    re.IGNORECASE,
)
# Floats that say what a structure is, wherever its atoms are.
_OF_ANY_GEOMETRY = re.compile(
    r"charge|multiplicity|spin|masses|fixed|order|isotopes|(initial|formal)_.*"
)


def structures_in(x: Any) -> tuple[Batch, Callable[[Batch], Any]]:
    """As `opened`, but detached, and with positions even when there are no structures."""
    batch, give_back = open_molecules(x)
    if batch.size == 0 and POSITIONS not in batch.fields:
        none = torch.zeros(0, dtype=torch.long, device=batch.device)
        fields = {NUMBERS: none, POSITIONS: none.new_zeros(0, 3, dtype=torch.float64)}
        batch = batch.with_fields(fields, offsets={"atoms": none.new_zeros(1)})
    return batch.detach(), give_back


def require_positive(**values: Any) -> None:
    for name, value in values.items():
        if (
            isinstance(value, bool)
            or not isinstance(value, Real)
            or not 0 < float(value) < math.inf
        ):
            raise MolbatchError(f"{name} must be a positive number, not {value!r}.")


def require_whole(**values: Any) -> None:
    for name, value in values.items():
        if (
            isinstance(value, bool)
            or not isinstance(value, Integral)
            or not 0 <= int(value) < 2**63
        ):
            raise MolbatchError(f"{name} must be a whole number from 0 up, not {value!r}.")


def free_atoms(batch: Batch) -> Tensor:
    """[n] false for the atoms that the field "fixed" holds in place."""
    if FIXED not in batch.fields:
        if ("fixed",) in batch.fields:
            raise MolbatchError(f"'fixed' has one value a molecule. Set {FIXED} instead.")
        return torch.ones(batch.rows(), dtype=torch.bool, device=batch.device)
    fixed = batch.column(FIXED)
    if fixed.ndim != 1 or fixed.is_floating_point() or ((fixed != 0) & (fixed != 1)).any():
        raise MolbatchError(
            f"{FIXED} must be true or false for each atom, not {fixed.dtype} of shape "
            f"{list(fixed.shape)}."
        )
    return fixed == 0


def masses_of(batch: Batch) -> Tensor:
    """[n] in u: the field "masses" where there is one, else the isotope's or the element's."""
    masses = torch.as_tensor(atomic_masses, device=batch.device)[batch.column(NUMBERS).long()]
    if _ISOTOPES in batch.fields:
        numbers, isotopes = batch.column(NUMBERS), batch.column(_ISOTOPES)
        table = Chem.GetPeriodicTable()
        for atom in (isotopes > 0).nonzero().squeeze(1).tolist():
            masses[atom] = table.GetMassForIsotope(int(numbers[atom]), int(isotopes[atom]))
    given = batch.column(MASSES).double() if MASSES in batch.fields else masses
    if given.ndim == 1:
        masses = torch.where(batch.present(MASSES)[batch.batch_ids()], given, masses)
    if given.ndim != 1 or not ((masses > 0) & masses.isfinite()).all():
        raise MolbatchError(
            f"{MASSES} must be one positive number an atom, in u. Without it, {_ISOTOPES} must "
            "hold mass numbers that exist."
        )
    return masses


def without_labels(
    source: Batch, targets: Iterable[str], added: Iterable[Key], settings: Iterable[Key] = ()
) -> Batch:
    """The fields to carry over once atoms move.

    Labels and the results of earlier runs give way to new ones. Any other field goes with a notice,
    be it stale or named as one of those to be `added`. Floats that may or may not be stale stay,
    with a notice, unless they are among the run's `settings`.
    """
    earlier = [key for keys in _RESULTS if keys[0] in source and keys[1] in source for key in keys]
    kept = making_room(source.without([ENERGY, FORCES, STRESS, "pairs", *earlier]), added)
    floats = [
        key
        for key, column in kept.fields.items()
        if isinstance(column, Tensor) and column.is_floating_point()
    ]
    stale = [key for key in floats if key[-1] in targets or any(map(_OF_ONE_GEOMETRY.search, key))]
    _notice(stale, "The result leaves out {}, which described the structures before they moved.")
    settled = {*stale, *settings, POSITIONS, CELL}
    _notice(
        [key for key in floats if key not in settled and not _OF_ANY_GEOMETRY.fullmatch(key[-1])],
        "The result keeps {} from the input, unchanged. Drop any that depend on the geometry: "
        "they describe the structures before they moved.",
    )
    return kept.without(stale)


def making_room(source: Batch, added: Iterable[Key]) -> Batch:
    """Without the user's fields that are named like those to be `added`, with a notice."""
    taken = [key for key in added if key in source]
    _notice(taken, "The result has its own {} in place of the input's.")
    return source.without(taken)


def _notice(keys: list[Key], message: str) -> None:
    if keys:
        warnings.warn(message.format(", ".join(map(show_key, keys))), MolbatchWarning, stacklevel=4)


def dressed(kept: Batch, states: Batch, units: dict[Key, str]) -> Batch:
    """States with the fields of the structures that they came from, in those dtypes.

    A failed structure has no energy, forces or stress, so that it can never pass for a result.
    """
    states = states.to(kept.device)
    result = kept.take(states.column(INDEX))
    fields = {key: states.column(key) for key in states.fields if key != INDEX}
    sound = ~fields[FAILED]
    presence = {ENERGY: sound, FORCES: sound, STRESS: sound & fields[STRESS][:, 0, 0].isfinite()}
    if MAX_FORCE in fields:
        presence[MAX_FORCE] = sound
    for key, held in presence.items():
        rows = held[states.batch_ids()] if key == FORCES else held
        fields[key] = fields[key].index_put((~rows,), fields[key].new_tensor(torch.nan))
    if not presence[STRESS].any():
        del fields[STRESS], presence[STRESS]
    presence = {key: held for key, held in presence.items() if not held.all()}
    for key in fields:
        if key[0] == "atoms" or key == CELL:
            fields[key] = fields[key].to(kept.column(CELL if key == CELL else POSITIONS).dtype)
        if key in result.presence and key in (POSITIONS, CELL):
            presence[key] = result.presence[key]
    known = {key: unit for key, unit in {**UNITS, **units}.items() if key in fields}
    meta = replace(result.meta, units={**result.meta.units, **known})
    return result.with_fields(fields, presence=presence, meta=meta)


def warn_of(flags: Tensor, what: str) -> None:
    """Tell the caller of a public function which structures a [B] mask marks."""
    if places := flags.nonzero().squeeze(1).tolist():
        listed = ", ".join(map(str, places[:8])) + (", ..." if len(places) > 8 else "")
        message = f"{len(places)} of {len(flags)} structures (at {listed}) {what}"
        warnings.warn(message, MolbatchWarning, stacklevel=3)
