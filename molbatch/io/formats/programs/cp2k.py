"""CP2K's log, and its trajectories, whose forces and cells lie in files of their own."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from ase import units

from molbatch.errors import MolbatchError
from molbatch.io.formats.programs.output import (
    SCF_CONVERGED,
    Frame,
    Output,
    bad_frame,
    find_last,
    import_extra,
)
from molbatch.io.formats.xyz import XYZ
from molbatch.io.records import Dialect, Record, Records
from molbatch.io.streams import Entry
from molbatch.io.units import factor_of
from molbatch.keys import (
    CELL,
    CHARGE,
    ENERGY,
    FORCES,
    MULTIPLICITY,
    NUMBERS,
    PBC,
    POSITIONS,
    STRESS,
    Key,
)
from molbatch.options import ReadOptions

_STATED = (("energy", "hartree"), ("length", "Å"), ("forces", "hartree/bohr"), ("stress", "eV/Å^3"))
_LOG_UNITS = Dialect(stated=_STATED, knows_stress_sign=True)
_TRAJECTORY_UNITS = Dialect("hartree", stated=(("forces", "hartree/bohr"), ("cell", "Å")))
_RUN, _ENERGY = "CP2K| version string", "ENERGY| Total FORCE_EVAL"
_SINGLE_POINTS = ("ENERGY", "ENERGY_FORCE", "WAVEFUNCTION_OPTIMIZATION", "WFN_OPT")
_STEP = re.compile(r"\s*i\s*=\s*(\d+)")
_STRESS = re.compile(
    r"(?:STRESS TENSOR|STRESS\| \w+ stress tensor) \[(\w+)\]\s+.*\n"
    + r"(?: STRESS\|)? +[XYZxyz] +(\S+) +(\S+) +(\S+) *\n" * 3
)


def read_cp2k_log(output: Output) -> Iterator[Frame]:
    """Yield the first geometry of each run, which is the only one that a log prints."""
    _, *runs = "".join(output.log_lines()).split(_RUN)
    runs = [run for run in runs if "ATOMIC COORDINATES IN" in run.upper()]
    if not runs:
        output.leave_out(
            "all",
            "this CP2K log prints no coordinates, as only Quickstep does, from PRINT_LEVEL MEDIUM "
            "up. Read the run's PROJECT-pos-1.xyz",
        )
    elif "PROGRAM ENDED" not in runs[-1]:
        output.caution(f"{output.entry.name} is cut off, or its run failed.")
    for run in runs:
        kind = find_last(r"GLOBAL\| Run type +(\S+)", run)
        if _ENERGY not in run and run is not runs[-1]:
            output.leave_out("a run", "it stopped before its first energy, and was started again")
        elif _ENERGY not in run:
            yield bad_frame("the run is cut off, or failed, before its first energy")
        elif kind in _SINGLE_POINTS:
            yield partial(_parse_run, run, output)
        elif kind in ("GEO_OPT", "CELL_OPT", "MD") and "NUMERICAL STRESS" not in run:
            output.leave_out(
                "the later steps", "a CP2K log lacks their positions. Read its PROJECT-pos-1.xyz"
            )
            head, _, rest = run.partition(_ENERGY)
            rest = re.split(r"SCF WAVEFUNCTION OPTIMIZATION|ENERGY\|", rest)[0]
            yield partial(_parse_run, head + _ENERGY + rest, output)
        else:
            yield bad_frame(f"in a CP2K run of the type {kind}, no energy is tied to the geometry")


def _parse_run(run: str, output: Output) -> Record:
    import_extra("dpdata", output.entry.name)
    from dpdata.formats.cp2k import output as parser

    _has_forces = re.search(r"ATOMIC FORCES in|FORCES\| Atomic forces", run)
    # dpdata insists on its heading, a converged SCF and forces. It fails at a later cell, and at
    # the stress of some versions.
    text = "\n".join(["SCF run converged, Multiplication driver", run, ""])
    text = re.sub(r"CELL\| Vector|STRESS TENSOR", "", text)
    # It tells the versions apart by these words, which older ones also print in dynamics.
    text = text.replace("energy [hartree]", "energy [a.u.]:")
    text += " CELL| Vector a : 0 0 0\n" + "energy [hartree]\n" * ("FORCES|" in run)
    if not _has_forces:
        text += " Atom   Kind \n 1 1 X 0 0 0\n SUM OF ATOMIC FORCES\n"
    with tempfile.TemporaryDirectory(prefix="molbatch-") as folder:
        (path := Path(folder, "run")).write_bytes(text.encode("ascii", "replace"))
        *_, (positions,), (energy,), (forces,), _ = parser.get_frames(path)
    # dpdata names the kinds, and a kind such as CA may be carbon.
    table = re.split(r"Atom +Kind +Element +X +Y +Z +Z\(eff\).*", run)[1]
    numbers = re.findall(r"^ *\d+ +\d+ +\w+ +(\d+) ", table, re.MULTILINE)[: len(positions)]
    fields = _read_header(run) | {
        NUMBERS: np.array(numbers, dtype=np.int64).reshape(len(positions)),
        POSITIONS: positions * (units.Bohr if "COORDINATES IN BOHR" in run.upper() else 1),
        ENERGY: energy / parser.AU_TO_EV,
    }
    if _has_forces:
        fields[FORCES] = forces.reshape(positions.shape) / parser.AU_TO_EV_EVERY_ANG
        if unit := find_last(r"FORCES\| Atomic forces \[(.*)\]", run):
            fields[FORCES] *= factor_of(unit) / factor_of("hartree/bohr")
    if stresses := _STRESS.findall(run):
        unit, *values = stresses[-1]
        # CP2K's stress is positive under compression.
        fields[STRESS] = -np.array(values, dtype=float).reshape(3, 3) * factor_of(unit)
    if verdict := find_last(r"(SCF run converged|SCF run NOT conv|outer SCF loop \w+)", run):
        fields[SCF_CONVERGED] = verdict.endswith("converged")
    return Record(fields, {"atoms": len(positions)}, _LOG_UNITS)


def _read_header(log: str) -> dict[Key, Any]:
    """Return the first cell, periodicity, charge and multiplicity that a log states."""
    fields: dict[Key, Any] = {}
    pattern = r"CELL\| Vector \w \[angstrom\]: *(\S+) +(\S+) +(\S+) +\|\w\| = *(\S+)"
    if len(rows := np.array(re.findall(pattern, log)[:3], dtype=float)) == 3:
        # The lengths have more digits than the components.
        vectors, lengths = rows[:, :3], rows[:, 3:]
        fields[CELL] = vectors * lengths / np.linalg.norm(vectors, axis=1, keepdims=True)
        axes = find_last(r"(?:CELL|POISSON)\| Periodicity +(\w+)", log) or "XYZ"
        fields[PBC] = np.array([axis in axes for axis in "XYZ"])
    for key, word in ((CHARGE, "Charge"), (MULTIPLICITY, "Multiplicity")):
        if value := find_last(rf"DFT\| {word} +(-?\d+)", log):
            fields[key] = int(value)
    return fields


def read_trajectory(entry: Entry, options: ReadOptions) -> Iterator[Records]:
    """Read PROJECT-pos-1.xyz, with the forces, cells and log that lie beside it."""
    assert entry.path
    prefix, _, ending = entry.path.name.rpartition("-pos-")
    forces_path = entry.path.with_name(f"{prefix}-frc-{ending}")
    cells_path = entry.path.with_name(f"{prefix}-{ending.partition('.')[0]}.cell")
    forces = _read_forces(forces_path) if forces_path.is_file() else iter(())
    cells = _read_cells(cells_path) if cells_path.is_file() else {}
    log = _find_log(entry.path.parent, prefix)
    header = _read_header(log)
    if cells or re.search(r"Run type +CELL_OPT|Ensemble [Tt]ype +(NP|MSST)", log):
        header.pop(CELL, None)
    waiting = next(forces, None)
    for chunk in XYZ.read(entry, options, None):
        assert isinstance(chunk, Records)
        found = {}
        for part in chunk.parts.get(("comment",), ()):
            for frame, comment in zip(part.frames.tolist(), part.values, strict=True):
                if not (match := _STEP.match(str(comment))):
                    continue
                step, fields = int(match[1]), dict(header)
                if step in cells:
                    fields[CELL] = cells[step]
                if CELL not in fields:
                    fields.pop(PBC, None)
                    chunk.cautions.append(
                        f"{entry.name} has frames without a cell, which are read as not periodic. "
                        f"CP2K's cells are taken from {cells_path.name}, or else from its log."
                    )
                while waiting and waiting[0] < step:
                    waiting = next(forces, None)
                size = chunk.counts["atoms"][frame]
                # The whole comment must agree, since a restarted run repeats its steps.
                if waiting and waiting[1] == comment.split() and len(waiting[2]) == size:
                    fields[FORCES], waiting = waiting[2], next(forces, None)
                elif forces_path.is_file():
                    chunk.cautions.append(f"{forces_path} lacks the forces of some frames.")
                found[frame], chunk.dialects[frame] = Record(fields), _TRAJECTORY_UNITS
        chunk.add_fields(dict(sorted(found.items())))
        chunk.cautions = list(dict.fromkeys(chunk.cautions))
        yield chunk


def _read_forces(path: Path) -> Iterator[tuple[int, list[str], np.ndarray]]:
    """Yield the step, the words of the comment and the [n, 3] forces of each whole frame."""
    lines = filter(str.strip, Entry.of(path).lines())
    for count in lines:
        try:
            comment, *rows = [*islice(lines, int(count) + 1)] or [""]
            words = [row.split()[1:4] for row in rows]
            # CP2K gives every number the same digits, so a shorter last one is cut off.
            if len(rows) < int(count) or len(rows[-1]) < len(rows[0]):
                return
            yield int(_STEP.findall(comment)[0]), comment.split(), np.array(words, dtype=float)
        except (ValueError, IndexError) as error:
            raise MolbatchError(
                f"{path} is not a file of CP2K's forces ({error!r}). Mend it, or move it away."
            ) from error


def _read_cells(path: Path) -> dict[int, np.ndarray]:
    """Return the [3, 3] cell in Å of each step. A row is a step, a time, 9 numbers and a volume."""
    rows = (line.split() for line in Entry.of(path).lines() if "#" not in line)
    try:
        return {int(x[0]): np.array(x[2:11], float).reshape(3, 3) for x in rows if len(x) >= 12}
    except ValueError as error:
        raise MolbatchError(
            f"{path} is not a file of CP2K's cells ({error}). Mend it, or move it away."
        ) from error


def find_project(path: Path) -> tuple[str | None, str]:
    """Return the project that a CP2K log names, or None for any other file, and its first text."""
    start = ""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(1 << 17).decode("ascii", "replace")
    match = re.search(r"GLOBAL\| Project name +(\S+)", start)
    return match[1] if match else None, start


def _find_log(folder: Path, project: str) -> str:
    """Return the start of the project's log, or nothing unless all its logs agree."""
    starts = []
    for path in sorted(folder.iterdir()):
        if path.suffix in (".out", ".log", ".output", "") and path.is_file():
            named, start = find_project(path)
            if named == project:
                starts.append(start)
    return starts[0] if len({repr(_read_header(start)) for start in starts}) == 1 else ""
