"""VASP's OUTCAR and vasprun.xml, with what ASE does not tell of each ionic step."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from xml.etree import ElementTree

import ase.io
import numpy as np
from ase import Atoms
from ase.io.vasp_parsers.vasp_outcar_parsers import OutcarChunkParser, OutcarHeaderParser

from molbatch.io.ase import from_atoms
from molbatch.io.formats.programs.output import (
    SCF_CONVERGED,
    Frame,
    Output,
    bad_frame,
    converted_from,
    find_last,
)
from molbatch.io.records import Record
from molbatch.keys import CHARGE

_UNITS = converted_from("eV")
_ENERGIES = "FREE ENERGIE OF THE ION-ELECTRON SYSTEM"
_ITERATION = re.compile(r"-\s*Iteration\s*\S+\(\s*(\d+)\)")
_HEADER_LINES = 200_000  # A run without DFT steps would otherwise be all header.
_CUT = "the file is cut off in this ionic step, before its energy"
_LEARNED = "{} steps come from VASP's machine-learned force field, and not from DFT"


def read_outcar(output: Output) -> Iterator[Frame]:
    """Yield the DFT steps that have positions."""
    lines = output.log_lines()
    start: list[str] = []
    for line in lines:
        if _ITERATION.search(line):
            break
        if len(start) < _HEADER_LINES:
            start.append(line)
    else:
        learned = any(f"ML {_ENERGIES}" in line for line in start)
        output.leave_out("all", _LEARNED.format("all") if learned else "it has no SCF iteration")
        return
    text = "".join(start)
    parser = OutcarChunkParser(OutcarHeaderParser(workdir=output.path.parent).build(start))
    limit = find_last(r"^\s*NELM\s*=\s*(\d+);", text)
    # VASP 5 claims to have reached EDIFF even when it stops at NELM.
    is_truthful = bool(re.search(r"^ *vasp\.[6-9]", text, re.MULTILINE))
    charge = _charge_in_outcar(text)

    def build(step: list[str], converged: bool | None) -> Record:
        return _to_record(parser.build(step), converged, charge)

    step: list[str] = []
    iterations, reached, learned_steps, unprinted = 1, None, 0, 0
    for line in lines:
        step.append(line)
        if "Iteration" in line and (match := _ITERATION.search(line)):
            iterations, reached = int(match[1]), None
        elif "aborting loop" in line and "EDIFF" in line and is_truthful:
            reached = "not reached" not in line
        elif f"ML {_ENERGIES}" in line:
            step, learned_steps = [], learned_steps + 1
        elif _ENERGIES in line:
            step += islice(lines, 4)
            if "sigma->0" not in step[-1]:
                break
            if reached is None and limit:
                reached = iterations < int(limit)
            if any("TOTAL-FORCE" in one for one in step):
                yield partial(build, step, reached)
            else:
                unprinted += 1
            step, iterations, reached = [], 0, None
    # The linear response that may follow the last step iterates too, but the run then ends.
    if iterations and not any("General timing" in line for line in step):
        yield bad_frame(_CUT)
    if learned_steps:
        output.leave_out("some steps", _LEARNED.format(learned_steps))
    if unprinted:
        reason = f"{unprinted} steps print no positions or forces, as happens with NWRITE below 2"
        output.leave_out("steps without forces", reason)


def _charge_in_outcar(header: str) -> float:
    """Return the ions' valence less the number of electrons, or 0 if the header lacks either."""
    found = [
        find_last(rf"^\s*{pattern}\s*=([\d. ]+)", header)
        for pattern in ("ZVAL", "ions per type", "NELECT")
    ]
    # Valences fill six columns each, with two decimals.
    valences = re.findall(r"\d+\.\d\d", found[0] or "")
    counts = (found[1] or "").split()
    if not found[2] or len(valences) != len(counts):
        return 0.0
    return float(np.array(valences, float) @ np.array(counts, float)) - float(found[2])


def read_vasprun(output: Output) -> Iterator[Frame]:
    """Yield the DFT steps. ASE would pass over a cut, or fail the whole file for it."""
    iterations: list[int] = []
    limit, electrons, valence = None, None, None
    path: list[str] = []
    count, learned_steps, is_open = 0, 0, False
    try:
        for event, element in ElementTree.iterparse(output.path, ("start", "end")):
            if event == "start":
                path.append(element.tag)
                if path[1:] == ["calculation"]:
                    count, is_open = 0, True
                continue
            place, name = path[1:], element.get("name")
            path.pop()
            if place[:1] == ["parameters"] and name == "NELM" and limit is None:
                limit = int(element.text)
            elif place[:1] == ["parameters"] and name == "NELECT":
                electrons = float(element.text)
            elif name == "atomtypes":
                valence = sum(int(row[0].text) * float(row[3].text) for row in element.iter("rc"))
            elif place == ["calculation", "scstep"]:
                count += 1
            elif is_open and place in (["calculation", "energy"], ["calculation"]):
                iterations.append(count)
                is_open = False
            learned_steps += place == ["energy"]
            if place[:1] == ["calculation"] or len(place) == 1:
                element.clear()
    except ElementTree.ParseError as error:
        if not is_open:
            output.caution(
                f"{output.entry.name} is cut off or damaged after {len(iterations)} ionic steps "
                f"({error}). Those are read."
            )
    charge = valence - electrons if valence and electrons else 0.0
    steps = ase.io.iread(output.path, ":", "vasp-xml", parallel=False, do_not_split_by_at_sign=True)
    # A file without any step still has its first structure.
    for count, atoms in zip(iterations or [0] * (not is_open), steps, strict=False):
        yield partial(_to_record, atoms, count < limit if limit and count else None, charge)
    if is_open:
        yield bad_frame(_CUT)
    if learned_steps:
        output.leave_out("some steps", _LEARNED.format(learned_steps))


def _to_record(atoms: Atoms, converged: bool | None, charge: float) -> Record:
    record = from_atoms(atoms, _UNITS)
    record.fields[SCF_CONVERGED] = converged
    # Fractional valences are printed rounded.
    if abs(charge) > 0.005:
        record.fields[CHARGE] = round(charge) if charge.is_integer() else round(charge, 4)
    return record
