"""ASE's constraints as the fields "fixed" and "fixed_axes" and the levels of held coordinates."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.constraints import (
    FixAtoms,
    FixBondLengths,
    FixCartesian,
    FixConstraint,
    FixedLine,
    FixedPlane,
    FixInternals,
    FixScaled,
)

from molbatch.errors import MolbatchWarning
from molbatch.io.records import BadRecord, Record, pop_fixed
from molbatch.keys import FIXED, FIXED_AXES, HELD_LEVELS, Key
from molbatch.ragged.meta import INDEX_NAMES

# A unit vector has no part along an axis if its component is below this.
_ROUNDING = 1e-8


class _Held(NamedTuple):
    """A distance in Å or an angle in degrees, and whether it is between the nearest images."""

    atoms: list[int]
    value: float
    mic: bool


def add_constraints(atoms: Atoms, record: Record) -> None:
    """Add the constraints that molbatch can obey to a record, and warn of any other."""
    masks, held = [], list[_Held]()
    for constraint in atoms.constraints:
        if isinstance(constraint, FixBondLengths | FixInternals):
            held += _read_held(atoms, constraint)
            if getattr(constraint, "bondcombos", None):
                _warn_left_out("FixInternals(bondcombos=...)")
        elif (axes := _fixed_axes(atoms, constraint)) is None:
            is_slanted = isinstance(constraint, FixScaled | FixedLine | FixedPlane)
            _warn_left_out(type(constraint).__name__ + ", not being along x, y or z," * is_slanted)
        else:
            masks.append(np.zeros((len(atoms), 3), dtype=bool))
            masks[-1][_check_atoms(atoms, constraint.index)] = axes
    if masks:
        fixed = np.any(masks, axis=0)
        record.fields[FIXED] = fixed.all(1)
        if (fixed.any(1) != fixed.all(1)).any():
            record.fields[FIXED_AXES] = fixed
    for size, level in HELD_LEVELS.items():
        if rows := [row for row in held if len(row.atoms) == size]:
            chains, values, mic = map(np.array, zip(*rows, strict=True))
            columns = dict(zip(INDEX_NAMES, chains.T.copy(), strict=False), value=values, mic=mic)
            record.counts[level] = len(rows)
            record.fields.update({(level, name): column for name, column in columns.items()})


def pop_constraints(
    atoms: Atoms, fields: dict[Key, np.ndarray], counts: dict[str, int]
) -> list[FixConstraint]:
    """Take the constraints out of a record's fields and levels, and return them as ASE's."""
    constraints: list[FixConstraint] = []
    if (fixed := pop_fixed(fields)) is not None:
        whole = fixed.all(1)
        constraints.append(FixAtoms(mask=whole))
        constraints += [FixCartesian(n, fixed[n]) for n in np.flatnonzero(fixed.any(1) & ~whole)]
    held = list(_pop_held(fields, counts))
    for mic in (True, False):
        if not (rows := [row for row in held if row.mic == mic]):
            continue
        # FixBondLengths keeps no lengths of its own in a file or a slice.
        if mic and all(len(row.atoms) == 2 and _is_met(atoms, row) for row in rows):
            constraints.append(FixBondLengths([row.atoms for row in rows]))
            continue
        bonds, angles, dihedrals = (
            [[row.value, row.atoms] for row in rows if len(row.atoms) == size]
            for size in HELD_LEVELS
        )
        constraints.append(FixInternals(bonds, angles_deg=angles, dihedrals_deg=dihedrals, mic=mic))
    return constraints


def _fixed_axes(atoms: Atoms, constraint: FixConstraint) -> np.ndarray | None:
    """Return the [3] mask of the axes that a constraint fixes, or None if it does anything else."""
    if isinstance(constraint, FixAtoms | FixCartesian):
        return np.broadcast_to(getattr(constraint, "mask", True), 3)
    if isinstance(constraint, FixScaled):
        directions = atoms.cell.complete().array[~constraint.mask]
    elif isinstance(constraint, FixedLine | FixedPlane):
        directions = constraint.dir[None]
    else:
        return None
    spanned = (abs(directions) > _ROUNDING * np.linalg.norm(directions, axis=1)[:, None]).any(0)
    if spanned.sum() != len(directions):
        return None
    return spanned if isinstance(constraint, FixedPlane) else ~spanned


def _read_held(atoms: Atoms, constraint: FixBondLengths | FixInternals) -> Iterator[_Held]:
    if isinstance(constraint, FixBondLengths):
        pairs, lengths, mic = constraint.pairs, constraint.bondlengths, True
        given = list(zip([None] * len(pairs) if lengths is None else lengths, pairs, strict=False))
    else:
        given, mic = [*constraint.bonds, *constraint.angles, *constraint.dihedrals], constraint.mic
        if constraint.initialized:  # It has taken its values, perhaps from an earlier geometry.
            taken = zip(constraint.constraints, given, strict=False)
            given = [(part.targetvalue, chain) for part, (_, chain) in taken]
    for value, listed in given:
        chain = _check_atoms(atoms, listed)
        if len(chain) not in HELD_LEVELS or len(set(chain)) < len(chain):
            raise BadRecord(f"a constraint needs 2, 3 or 4 different atoms, not {chain}")
        value = _measure(atoms, chain, mic) if value is None else value
        yield _Held(chain, float(value), bool(mic))


def _pop_held(fields: dict[Key, np.ndarray], counts: dict[str, int]) -> Iterator[_Held]:
    """Yield and remove the held coordinates. A level with other fields is the user's, and stays."""
    for size, level in HELD_LEVELS.items():
        keys = [(level, name) for name in (*INDEX_NAMES[:size], "value")]
        found = {key for key in fields if key[0] == level} - {(level, "mic")}
        if level in counts and found == set(keys):
            mic = fields.pop((level, "mic"), np.ones(counts.pop(level)))
            columns = [fields.pop(key).tolist() for key in keys]
            for *chain, value, nearest in zip(*columns, mic, strict=True):
                yield _Held(chain, value, bool(nearest))


def _check_atoms(atoms: Atoms, indices: Sequence[int] | np.ndarray) -> list[int]:
    """Return a constraint's atoms, counted from the first."""
    try:
        return np.arange(len(atoms))[list(indices)].tolist()
    except IndexError:
        listed = np.asarray(indices).tolist()
        raise BadRecord(f"a constraint names the atoms {listed}, of {len(atoms)}") from None


def _measure(atoms: Atoms, chain: list[int], mic: bool) -> float:
    measure = getattr(atoms, ("get_distance", "get_angle", "get_dihedral")[len(chain) - 2])
    try:
        return measure(*chain, mic=mic)
    except ZeroDivisionError:
        raise BadRecord(f"a constraint holds the atoms {chain}, whose angle is undefined") from None


def _is_met(atoms: Atoms, held: _Held) -> bool:
    return abs(_measure(atoms, held.atoms, held.mic) - held.value) < _ROUNDING


def _warn_left_out(name: str) -> None:
    message = f"The constraint {name} is left out. To obey it, use ASE with mb.Calculator."
    warnings.warn(message, MolbatchWarning, stacklevel=3)
