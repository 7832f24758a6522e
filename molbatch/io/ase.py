"""Converting between records and `ase.Atoms`."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.stress import full_3x3_to_voigt_6_stress, voigt_6_to_full_3x3_stress

from molbatch.errors import MolbatchWarning
from molbatch.io.ase_constraints import add_constraints, pop_constraints
from molbatch.io.electronic_state import state_fields
from molbatch.io.records import (
    EXTRAS_KEY,
    FORMAT_UNITS,
    BadRecord,
    Dialect,
    Record,
    encode_extras,
    require_positions,
    restore_extras,
)
from molbatch.keys import CELL, NUMBERS, PBC, POSITIONS, STRESS, Key

_ATOM_RESULTS = ("forces", "energies", "stresses", "charges", "magmoms", "born_effective_charges")
_MOLECULE_RESULTS = ("energy", "free_energy", "stress", "dipole", "magmom")


def from_atoms(atoms: Atoms, dialect: Dialect = FORMAT_UNITS) -> Record:
    """Return the atoms as a record.

    A calculator's result that clashes with `info` or `arrays` gets the prefix "calculator_".
    """
    record = Record(counts={"atoms": len(atoms)}, dialect=dialect)
    fields = record.fields
    fields.update({(str(name),): value for name, value in atoms.info.items()})
    fields.update({("atoms", name): values for name, values in atoms.arrays.items()})
    for name in ("cell", "pbc"):
        if (name,) in fields:
            fields[f"original_{name}",] = fields.pop((name,))
    fields[CELL], fields[PBC] = atoms.cell.array, atoms.pbc
    for name, value in _held_results(atoms).items():
        key: Key = ("atoms", name) if name in _ATOM_RESULTS else (name,)
        if key in fields and not _is_same(name, fields[key], value):
            key = (*key[:-1], f"calculator_{name}")
        fields[key] = np.asarray(value) if name in _ATOM_RESULTS else value
    add_constraints(atoms, record)
    if isinstance(saved := fields.pop((EXTRAS_KEY,), None), str):
        restore_extras(saved, record)
    for key, values in fields.items():
        if key[0] == "atoms" and len(key) > 1 and len(values) != len(atoms):
            raise BadRecord(f"{key[-1]!r} has {len(values)} rows for {len(atoms)} atoms")
    return record


def from_users_atoms(atoms: Atoms) -> Record:
    """Return the record for `mb.stack`, where no later step settles clashes or shapes a stress."""
    record = from_atoms(atoms)
    for *_, name in record.fields:
        if name.startswith("calculator_") and name not in (*atoms.info, *atoms.arrays):
            raise BadRecord(
                f"its calculator and its info or arrays give different values of "
                f"{name.removeprefix('calculator_')!r}. Remove one"
            )
    record.fields |= state_fields(atoms)
    if STRESS in record.fields:
        record.fields[STRESS] = _full_stress(record.fields[STRESS])
        if not atoms.pbc.any():
            del record.fields[STRESS]
            message = "The stress of a structure that is not periodic is left out."
            warnings.warn(message, MolbatchWarning, stacklevel=2)
    return record


def _held_results(atoms: Atoms) -> dict[str, Any]:
    """Return what the calculator holds. Nothing is computed, and no constraint is applied."""
    results = getattr(atoms.calc, "results", None)
    if not results:
        return {}
    changes = atoms.calc.check_state(atoms) if hasattr(atoms.calc, "check_state") else []
    has_moved = not {"positions", "numbers", "cell"}.isdisjoint(changes)
    if has_moved and getattr(atoms.calc, "atoms", None) is not None:
        warnings.warn(
            "A calculator's results belong to another geometry, so they were left out. Compute "
            "them again, with a calculator for each structure.",
            MolbatchWarning,
            stacklevel=2,
        )
        return {}
    return {name: value for name, value in results.items() if value is not None}


def _full_stress(value: Any) -> Any:
    """Return a stress of 6 or 9 numbers as [3, 3], and anything else as it is."""
    if np.size(value) == 6:
        return voigt_6_to_full_3x3_stress(np.ravel(value))
    return np.reshape(value, (3, 3)) if np.size(value) == 9 else value


def _is_same(name: str, one: Any, other: Any) -> bool:
    if name == "stress":
        one, other = _full_stress(one), _full_stress(other)
    return np.array_equal(one, other)


def to_atoms(record: Record) -> Atoms:
    """Return a record as atoms, with its labels in a single-point calculator."""
    require_positions(record)
    fields = {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in record.fields.items()}
    atoms = Atoms(
        numbers=fields.pop(NUMBERS),
        positions=fields.pop(POSITIONS),
        cell=fields.pop(CELL, None),
        pbc=fields.pop(PBC, False),
    )
    record = replace(record, counts=dict(record.counts))
    atoms.set_constraint(pop_constraints(atoms, fields, record.counts))
    results: dict[str, Any] = {}
    rest: dict[Key, Any] = {}
    for key, value in fields.items():
        numeric = isinstance(value, np.ndarray) and value.dtype != object
        value = value.item() if numeric and value.ndim == 0 else value
        if len(key) == 1:
            is_result = numeric and key[0] in _MOLECULE_RESULTS
            (results if is_result else atoms.info)[key[0]] = value
        elif key[:-1] != ("atoms",) or record.is_index(key):
            rest[key] = fields[key]
        elif numeric and key[1] in _ATOM_RESULTS:
            results[key[1]] = value
        else:
            atoms.arrays[key[1]] = value if numeric else value.astype(str)
    stress = results.get("stress")
    if stress is not None and np.shape(stress) == (3, 3) and np.array_equal(stress, stress.T):
        results["stress"] = full_3x3_to_voigt_6_stress(stress)
    if saved := encode_extras(record, rest, may_change=True):
        atoms.info[EXTRAS_KEY] = saved
    if results:
        atoms.calc = SinglePointCalculator(atoms, **results)
    return atoms
