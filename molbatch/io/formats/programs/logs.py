"""The logs of Gaussian and ORCA.

ASE is given one geometry's part of the log at a time. Given the whole, it stops at the first of
several jobs, or pairs one job's energy with another's forces.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
from ase import Atoms
from ase.build.rotate import rotation_matrix_from_points

from molbatch.io.ase import from_atoms
from molbatch.io.formats.programs.output import (
    SCF_CONVERGED,
    Frame,
    Output,
    bad_frame,
    converted_from,
    find_last,
    parse_with_ase,
)
from molbatch.io.records import Record
from molbatch.keys import CHARGE, DIPOLE, ENERGY, FORCES, MULTIPLICITY, NUMBERS, POSITIONS

_UNITS = converted_from("hartree")

_ORIENTATION = re.compile(r"^ *(Input|Z-Matrix|Standard) orientation: *$", re.MULTILINE)
_GAUSSIAN_STATE = re.compile(r"^ Charge = *(-?\d+) Multiplicity = *(\d+)", re.MULTILINE)
_GAUSSIAN_FORCES = "Forces (Hartrees/Bohr)"
# These follow the SCF energies of their parts, and the forces belong to them.
_COMPOSITE = r"(?:ONIOM: extrapolated energy|Counterpoise:? corrected energy) = *(\S+)"
_EXCITED = r"Total Energy, E\((?:TD|CIS)[^)]*\) = *(\S+)"
_ORCA_GEOMETRY = "CARTESIAN COORDINATES (ANGSTROEM)"
_ORCA_END = "ORCA TERMINATED NORMALLY"


def read_gaussian(output: Output) -> Iterator[Frame]:
    """Yield each geometry of each job, in the input's axes wherever the log prints them."""
    text = "".join(output.log_lines())
    jobs = re.split(r"^ Normal termination of Gaussian.*", text, flags=re.MULTILINE)
    steps = (
        partial(_parse_gaussian, step, _GAUSSIAN_STATE.search(job), output)
        for job in jobs
        for step in _split_gaussian(job)
    )
    return _without_repeats(steps, not _ORIENTATION.search(jobs[-1]), output)


def _split_gaussian(job: str) -> list[str]:
    """Return the text of each geometry. A standard orientation repeats an input one before it."""
    starts, previous = [], None
    for match in _ORIENTATION.finditer(job):
        if not (previous and match[1] == "Standard" != previous[1]):
            starts.append(match.start())
        previous = match
    return [job[a:b] for a, b in zip(starts, [*starts[1:], len(job)], strict=False)]


def _parse_gaussian(step: str, state: re.Match[str] | None, output: Output) -> Record:
    # ASE would take the charges with hydrogens summed into heavy atoms for those of all atoms.
    step = re.sub(r"Mulliken .*with hydrogens summed", "", step.partition("\n 1\\1\\")[0] + "\n")
    _has_forces = _GAUSSIAN_FORCES in step
    # Numerical frequencies go on to displaced geometries, which may not be printed.
    if _has_forces and (end := step.find("SCF Done", step.index(_GAUSSIAN_FORCES))) > 0:
        step = step[:end] if not re.search(_COMPOSITE, step) else step
    composite = find_last(_COMPOSITE, step)
    if composite:  # The charges and dipoles are those of its last part.
        step = re.sub(r"Mulliken charges|Dipole", "", step)
    if energy := composite or (_has_forces and find_last(_EXCITED, step)):
        step += f"\n Energy= {energy}\n"
    first, *standard = _ORIENTATION.finditer(step)
    if first[1] == "Standard" and _has_forces:
        step = step.replace(_GAUSSIAN_FORCES, "")
        output.leave_out(
            "the forces",
            "they are in the axes of the input orientation, and the log has positions only in the "
            "standard orientation. Run Gaussian with NoSymm or Geom=PrintInputOrient",
        )
    *_, atoms = parse_with_ase(step, "gaussian-out")
    record = from_atoms(atoms, _UNITS)
    if state:
        record.fields[CHARGE], record.fields[MULTIPLICITY] = int(state[1]), int(state[2])
    if standard and DIPOLE in record.fields:
        (turned,) = parse_with_ase(step[standard[0].start() :], "gaussian-out")
        charge = record.fields.get(CHARGE, 0)
        record.fields[DIPOLE] = _move_dipole(record.fields[DIPOLE], charge, turned, atoms)
    if "SCF Done" in step:
        # A second algorithm may converge where the first did not, and the last verdict counts.
        verdict = step.rpartition("SCF Done")[0].rpartition("SCF Done")[2]
        record.fields[SCF_CONVERGED] = "Convergence criterion not met" not in verdict
    return record


def _move_dipole(dipole: np.ndarray, charge: int, old: Atoms, new: Atoms) -> np.ndarray:
    """Return a [3] dipole in e·Å about the origin of `new`, which is `old` turned and shifted."""
    before, after = old.positions.mean(0), new.positions.mean(0)
    rotation = rotation_matrix_from_points((old.positions - before).T, (new.positions - after).T)
    return rotation @ (dipole - charge * before) + charge * after


def read_orca(output: Output) -> Iterator[Frame]:
    """Yield each geometry of each job."""
    text = "".join(output.log_lines())
    start, *parts = text.split(_ORCA_GEOMETRY)
    if not parts:
        output.leave_out("all", "it prints no Cartesian coordinates")

    def steps() -> Iterator[Frame]:
        # A run with xtb states them only in the copy of its input.
        given = re.search(r"\d> *\* *[a-zA-Z]+ +(-?\d+) +(\d+)", start)
        state: list[str | None] = list(given.groups()) if given else [None, None]
        for part in parts:
            patterns = (r"Total Charge +Charge +\.+ +(-?\d+)", r"Multiplicity +Mult +\.+ +(\d+)")
            # Later steps of an optimisation do not repeat these.
            state = [find_last(x, part) or old for x, old in zip(patterns, state, strict=True)]
            yield partial(_parse_orca, part, state[0], state[1], output)

    return _without_repeats(steps(), not parts or _ORCA_END in parts[-1], output)


def _parse_orca(step: str, charge: str | None, multiplicity: str | None, output: Output) -> Record:
    table, _, rest = step.partition("\n\n")
    # An atom with a core potential is marked ">".
    rows = table.replace(">", " ").splitlines()[2:]
    converged = not re.search(r"not fully converged|SCF NOT CONVERGED", rest)
    rest = re.sub(r"\([^(\n]*not fully converged.*", "", rest)
    rest = re.sub(rf"Number of atoms|{_ORCA_END}|ORCA GEOMETRY RELAXATION|ORCA SCF GRAD", "", rest)
    if not re.search("CARTESIAN GRADIENT|DISPERSION GRADIENT", rest):
        # The MP2 module has another heading, and no symbols in its rows.
        start, heading, end = rest.partition("The final MP2 gradient")
        end = re.sub(r"(?m)^ *(\d+):", r"\1 X :", end)
        rest = start + "CARTESIAN GRADIENT" * bool(heading) + end
    # ASE expects two lines between the heading of the gradient and its rows.
    rest = re.sub(r"(CARTESIAN GRADIENT.*\n)(?:[- ]*\n)*", r"\1\n\n", rest)
    lines = [_ORCA_GEOMETRY, "", *rows, rest, f"Number of atoms ... {len(rows)}"]
    lines += [f"Sum of atomic charges {charge or 0}", _ORCA_END]
    # ASE moves an ion's dipole to the origin, but knows only the words of versions before 6.
    if origin := find_last(r"Position of electric origin *\.+ +([-\d. ]+)$", rest):
        lines.insert(-1, f"The origin for moment calculation is the CENTER OF MASS = {origin}")
    (atoms,) = parse_with_ase("\n".join(lines), "orca-output")
    record = from_atoms(atoms, _UNITS)
    if charge and multiplicity:
        record.fields[CHARGE], record.fields[MULTIPLICITY] = int(charge), int(multiplicity)
    if ENERGY in record.fields:
        record.fields[SCF_CONVERGED] = converged
    if FORCES not in record.fields and re.search("final MP2 gradient|Norm of the [Cc]art", rest):
        output.leave_out("the forces", "the log has no table of the whole gradient")
    return record


def _without_repeats(steps: Iterable[Frame], is_whole: bool, output: Output) -> Iterator[Frame]:
    """Yield the steps, each joined with those after it that only repeat it.

    An optimisation prints its last geometry again, and so does a job of frequencies after it.
    """
    held: Record | None = None
    name, count = output.entry.name, 0
    if not is_whole:
        output.caution(f"{name} is cut off, or its job failed. The steps with an energy are read.")
    for step in steps:
        try:
            record = step()
        except Exception:
            if held:
                yield partial(_identity, held)
            held, count = None, count + 1
            yield step  # It fails again, as a bad record.
            continue
        if held and _is_same_geometry(held, record):
            energies = [x.fields[ENERGY] for x in (held, record) if ENERGY in x.fields]
            if len(energies) < 2 or np.ptp(energies) < 1e-4:
                held = _join(held, record)
                continue
            output.caution(
                f"{name} has several energies for one geometry, each read as a frame. They may be "
                "of different methods or states."
            )
        if held:
            count += 1
            yield partial(_identity, held)
        held = record
    if held and (is_whole or ENERGY in held.fields):
        yield partial(_identity, held)
    elif held and not count:
        yield bad_frame("the job is cut off, or failed, before its first energy")


def _identity(record: Record) -> Record:
    return record


def _is_same_geometry(one: Record, other: Record) -> bool:
    """Return whether two records are one molecule, however each is turned."""
    if not all(
        np.array_equal(one.fields.get(key, 0), other.fields.get(key, 0))
        for key in (NUMBERS, CHARGE, MULTIPLICITY)
    ):
        return False
    a, b = (x.fields[POSITIONS] - x.fields[POSITIONS].mean(0) for x in (one, other))
    return np.allclose(a @ rotation_matrix_from_points(a.T, b.T).T, b, rtol=0, atol=5e-6)


def _join(first: Record, repeat: Record) -> Record:
    """Return one record for both. Vectors are taken from both only if their axes are the same."""
    if len(repeat.fields.keys() & {ENERGY, FORCES}) > len(first.fields.keys() & {ENERGY, FORCES}):
        first, repeat = repeat, first
    same_axes = np.allclose(first.fields[POSITIONS], repeat.fields[POSITIONS], rtol=0, atol=5e-6)
    for key, value in repeat.fields.items():
        if same_axes or key not in (FORCES, DIPOLE):
            first.fields.setdefault(key, value)
    return first
