"""Writing a frame of extxyz, with every float in full."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np
from ase.data import chemical_symbols

from molbatch.io.parsing import JSON_PREFIX, parse_extxyz_value, to_json
from molbatch.io.records import EXTRAS_KEY, BadRecord, Record, encode_extras, pop_fixed
from molbatch.io.units import units_to_state
from molbatch.keys import CELL, FIXED, FIXED_AXES, NUMBERS, PBC, POSITIONS, Key

_KINDS = {"f": "R", "i": "I", "u": "I", "b": "L", "O": "S"}
_PLAIN = re.compile(r"[\w.+\-/()]+")
_TAKEN = ("lattice", "properties", "units", "species", "pos", "z", "move_mask", EXTRAS_KEY)


def render_frame(record: Record, units: Mapping[Key, str]) -> str:
    """Return one frame. Fields that fit neither a key nor a column are kept as JSON."""
    fields = dict(record.fields)
    numbers, positions = fields.pop(NUMBERS), fields.pop(POSITIONS)
    if ((numbers < 0) | (numbers >= len(chemical_symbols))).any():
        raise BadRecord("an atomic number is no element")
    columns = [[chemical_symbols[n] for n in numbers.tolist()], *_format_columns(positions)]
    layout, pairs, rest = ["species:S:1", "pos:R:3"], [], {}
    cell, pbc = fields.pop(CELL, np.zeros(1)), fields.pop(PBC, np.zeros(3, dtype=bool))
    if (fixed := pop_fixed(fields)) is not None:
        by_axis = FIXED_AXES in record.fields or record.fields[FIXED].ndim > 1
        columns += (words := _format_columns(~fixed if by_axis else ~fixed[:, 0]))
        layout.append(f"move_mask:L:{len(words)}")
    for key, value in fields.items():
        name = key[-1]
        if name.lower() in _TAKEN or record.is_index(key) or not name.isprintable() or not name:
            rest[key] = value
        elif len(key) == 1:
            pairs.append(f"{_quote(name)}={_quote(_format_value(name, value))}")
        elif key[:-1] == ("atoms",) and _PLAIN.fullmatch(name) and _fits_columns(value):
            columns += (words := _format_columns(value))
            layout.append(f"{name}:{_KINDS[value.dtype.kind]}:{len(words)}")
        else:
            rest[key] = value
    if stated := units_to_state(record, units):
        pairs.append(f"units={_quote(JSON_PREFIX + to_json(stated))}")
    if saved := encode_extras(record, rest):
        pairs.append(f"{EXTRAS_KEY}={_quote(saved)}")
    lattice = [f'Lattice="{_format_numbers(cell)}"'] if cell.any() else []
    comment = [*lattice, f"Properties={':'.join(layout)}", *pairs, f'pbc="{_format_numbers(pbc)}"']
    lines = map(" ".join, zip(*columns, strict=True))
    return "\n".join([str(len(numbers)), " ".join(comment), *lines, ""])


def _fits_columns(values: np.ndarray) -> bool:
    if values.dtype == object:
        return all(isinstance(text, str) and text.split() == [text] for text in values)
    return values.ndim == 1 or (values.ndim == 2 and values.shape[1] > 1)


def _format_columns(values: np.ndarray) -> list[list[str]]:
    """Return the text of each column of [n] or [n, k] values."""
    columns = np.atleast_2d(values.T).tolist()
    if values.dtype == bool:
        return [["T" if item else "F" for item in column] for column in columns]
    return [list(map(str, column)) for column in columns]


def _format_numbers(values: np.ndarray) -> str:
    return " ".join(_format_columns(values.ravel())[0])


def _format_value(name: str, value: object) -> str:
    """Return text that reads back as this value, which is JSON if nothing plainer does."""
    if isinstance(value, np.ndarray):
        if value.ndim == 0 or (value.ndim == 1 and value.size > 1) or name in ("stress", "virial"):
            return _format_numbers(value)
    elif isinstance(value, str) and value.isprintable() and value == value.strip():
        read_back = parse_extxyz_value(value).value
        if isinstance(read_back, str) and read_back == value:
            return value
    return JSON_PREFIX + to_json(value)


def _quote(text: str) -> str:
    if _PLAIN.fullmatch(text):
        return text
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
