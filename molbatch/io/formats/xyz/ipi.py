"""The comment lines of i-PI, which give the cell, the units and what the three columns hold."""

from __future__ import annotations

import re
from functools import cache

import numpy as np

from molbatch.io.named_cells import as_cells
from molbatch.io.parsing import parse_float
from molbatch.io.records import BadRecord, Dialect, Record
from molbatch.options import ReadOptions

IPI_COMMENT = re.compile(r"CELL[(\[{](abcABC|H|GENH)[)\]}]:|\b(?:positions|cell)\{\w*\}")
_QUANTITY = re.compile(r"(\w+)\{([\w/*]*)\}(?!:)")
_GEOMETRIES = ("positions", "x_centroid", "x_centroid_even", "x_centroid_odd")
_UNITS = {"": "bohr", "automatic": "bohr", "atomic_unit": "bohr", "ase": "Å"}


def parse_ipi_comment(text: str, options: ReadOptions, cautions: list[str]) -> Record:
    """Return the cell and units of a frame. One of forces, velocities or the like is bad."""
    record = Record({("comment",): text}, dialect=_dialect_of(text))
    held = [name for name, _ in _QUANTITY.findall(text) if name != "cell"]
    if held and held[0] not in _GEOMETRIES:
        raise BadRecord(f"i-PI's comment says that these are {held[0]}, not positions")
    if not held and not options.length_unit:
        cautions.append(
            "i-PI's comment lines give no unit of the positions, so they were read in Å. If they "
            'are in i-PI\'s default unit, give length_unit="bohr" (--length-unit bohr).'
        )
    if match := next((found for found in IPI_COMMENT.finditer(text) if found[1]), None):
        size = 6 if match[1] == "abcABC" else 9
        numbers = [parse_float(word) for word in text[match.end() :].split()[:size]]
        if len(numbers) < size or None in numbers:
            raise BadRecord(f"{match[0]} must be followed by {size} numbers")
        try:
            cell = as_cells(np.array([numbers]))[0]
        except BadRecord as error:
            raise BadRecord(f"{match[0]} {error.args[0]}") from None
        # i-PI's own matrix H has the vectors in its columns.
        record.fields["Lattice",] = cell.T if match[1] == "H" else cell
    return record


def _dialect_of(text: str) -> Dialect:
    """Return the units that a comment states, as in "positions{angstrom} cell{atomic_unit}"."""
    found = {name: _UNITS.get(unit, unit) for name, unit in _QUANTITY.findall(text)}
    length = next((found[name] for name in _GEOMETRIES if name in found), None)
    # i-PI takes a cell whose unit is not stated to be in bohr, whatever the positions are in.
    return _shared_dialect(length, found.get("cell", length and "bohr"))


@cache  # Frames are converted together only if their dialect is the same object.
def _shared_dialect(length: str | None, cell: str | None) -> Dialect:
    stated = (("length", length), ("cell", cell))
    return Dialect(stated=tuple((name, unit) for name, unit in stated if unit))
