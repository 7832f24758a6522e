"""LAMMPS's dumps and data files, whose atoms have numbered types and whose units vary."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import ase.io
import numpy as np
from ase import Atoms
from ase.data import atomic_masses, chemical_symbols

from molbatch.errors import MolbatchError
from molbatch.io.ase import from_atoms
from molbatch.io.atom_types import ASK_FOR_ELEMENTS, describe_unlisted_type, numbers_of_types
from molbatch.io.formats.programs.output import (
    Frame,
    Output,
    converted_from,
    find_last,
    parse_with_ase,
)
from molbatch.io.records import BadRecord, Dialect, Record
from molbatch.keys import ENERGY

_STYLES = {
    "metal": converted_from("eV"),
    "real": converted_from("kcal/mol"),
    "electron": converted_from("hartree", "bohr"),
    "nano": converted_from(None, "nm"),
    **dict.fromkeys(("si", "cgs", "micro"), converted_from(None)),
}
_UNSTATED = Dialect(
    "eV",
    caution="A LAMMPS dump states no units, so its forces were read as eV/Å (units metal). For "
    'units real, give energy_unit="kcal/mol".',
)
# ASE looks each type up here, and would otherwise take it for an atomic number.
_PLACEHOLDERS = defaultdict(lambda: "X", {0: "X"})
# Wider than the rounding of a mass as people type it, and narrower than most gaps between elements.
_MASS_TOLERANCE = 0.06


def read_dump(output: Output) -> Iterator[Frame]:
    """Yield the frames of a text dump, in the units that its ITEM: UNITS states."""
    lines: list[str] = []
    style, previous = None, ""
    for line in output.entry.lines(blank_end=True):
        if previous.startswith("ITEM: UNITS"):
            style = line.strip()
        if line.startswith(("ITEM: TIME", "ITEM: UNITS")) and lines:
            yield partial(_parse_frame, lines, style, output)
            lines = []
        if line.strip() and (lines or line.startswith("ITEM: TIMESTEP")):
            lines.append(line)
        previous = line
    if previous.strip():
        output.caution(f"{output.entry.name} ends without a newline: its last number may be cut.")
    if lines:
        yield partial(_parse_frame, lines, style, output)


def _parse_frame(lines: list[str], style: str | None, output: Output) -> Record:
    if style and style not in _STYLES and not output.options.length_unit:
        raise MolbatchError(
            f"{output.entry.name} is in LAMMPS's units {style!r}, which have no fixed scale. Give "
            "length_unit and energy_unit if its numbers are in some unit."
        )
    start = next((n for n, line in enumerate(lines) if line.startswith("ITEM: ATOMS")), None)
    if start is None:
        raise BadRecord("it is cut off, or has no ITEM: ATOMS")
    columns, rows = lines[start].split()[2:], lines[start + 1 :]
    size = int(find_last(r"NUMBER OF ATOMS\s+(\d+)", "\n".join(lines[:start])) or 0)
    if len(rows) != size:
        raise BadRecord(f"it has {len(rows)} of its {size} atoms, so it is cut off or damaged")
    # Under this name ASE keeps the column, and does not guess elements from it.
    header = re.sub(r"\bmass\b", "d_mass", lines[start])
    if "type" not in columns and "element" not in columns:
        header = lines[start]
    (atoms,) = parse_with_ase(
        "\n".join([*lines[:start], header, *rows, ""]),
        "lammps-dump-text",
        specorder=_PLACEHOLDERS,
        units=style if style in _STYLES else "metal",
    )
    dialect = _STYLES.get(style, Dialect()) if style else _UNSTATED
    return _to_record(atoms, atoms.arrays.pop("d_mass", None), dialect, output)


def read_binary_dump(output: Output) -> Iterator[Frame]:
    """Yield the frames of a binary dump, whose columns ASE takes to be the usual ones."""
    output.caution("A binary LAMMPS dump was read as the columns id type x y z vx vy vz fx fy fz.")
    with output.path.open("rb") as file:
        for atoms in ase.io.iread(file, ":", "lammps-dump-binary", specorder=_PLACEHOLDERS):
            yield partial(_to_record, atoms, None, _UNSTATED, output)


def read_data(output: Output) -> Iterator[Frame]:
    """Yield the structure of a data file."""
    text = output.text()
    (atoms,) = parse_with_ase(text, "lammps-data", Z_of_type=defaultdict(int, {0: 0}))
    labels = re.search(r"^\s*Atom Type Labels.*\n((?:\s*\d+\s+\S+.*\n)+)", text, re.MULTILINE)
    names = dict(re.findall(r"(\d+)\s+(\S+).*", labels[1])) if labels else {}
    if names and set(names.values()) <= set(chemical_symbols):
        atoms.symbols = [names[str(type)] for type in atoms.arrays["type"]]
    yield partial(_to_record, atoms, atoms.arrays.get("masses"), Dialect("eV"), output)


def _to_record(atoms: Atoms, masses: np.ndarray | None, dialect: Dialect, output: Output) -> Record:
    velocities = atoms.get_velocities()
    atoms.numbers = _choose_elements(atoms, masses, output)
    if atoms.has("momenta"):
        atoms.set_velocities(velocities)
    if atoms.calc:
        atoms.calc.atoms = atoms
    record = from_atoms(atoms, dialect)
    record.fields.pop(ENERGY, None)  # A dump has none, and ASE makes up a zero.
    return record


def _choose_elements(atoms: Atoms, masses: np.ndarray | None, output: Output) -> np.ndarray:
    """Return [n] atomic numbers, from the option elements, else the file's names or masses."""
    types, named = atoms.arrays.get("type"), atoms.numbers
    # LAMMPS calls every type C until dump_modify names it.
    is_default = types is not None and (named == 6).all() and len(set(types)) > 1
    if output.options.elements and types is not None:
        output.used_options.add("elements")
        numbers = numbers_of_types(types, output.options)
        if (numbers < 0).any():
            raise BadRecord(describe_unlisted_type(types[numbers.argmin()], output.options))
        if named.all() and not is_default and (numbers != named).any():
            output.caution(f"elements overrides other elements that {output.entry.name} names.")
        return numbers
    if named.all() and not is_default:
        return named
    if masses is not None:
        distinct, which = np.unique(masses, return_inverse=True)
        gaps = np.abs(distinct[:, None] - atomic_masses[1:])
        if (gaps.min(1) < _MASS_TOLERANCE).all():
            numbers = gaps.argmin(1) + 1
            found = ", ".join(
                f"{mass:g} as {chemical_symbols[z]}"
                for mass, z in zip(distinct, numbers, strict=True)
            )
            output.caution(
                f"Masses gave the elements: {found}. elements= (--elements) overrides it."
            )
            return numbers[which]
    if is_default:
        output.caution(
            f"{output.entry.name} calls all its atom types C, as LAMMPS does until they are named. "
            f"{ASK_FOR_ELEMENTS}, unless they are all carbon."
        )
        return named
    raise MolbatchError(
        f"{output.entry.name} has numbered atom types, and does not say which elements they are. "
        f"{ASK_FOR_ELEMENTS}."
    )
