"""One frame of extxyz, with every float in full."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from molbatch.io import extras
from molbatch.io.molecules import encode_rest, units_to_state
from molbatch.io.records import BadRecord, Record
from molbatch.io.values import JSON_PREFIX, parse_extxyz_value, to_json
from molbatch.keys import NUMBERS, POSITIONS, Key

_KINDS = {"f": "R", "i": "I", "u": "I", "b": "L", "O": "S"}
_PLAIN = re.compile(r"[\w.+\-/()]+")
_TAKEN = ("lattice", "properties", "units", "species", "pos", "z", "move_mask", extras.KEY)


def render(record: Record, units: Mapping[Key, str]) -> str:
    fields = dict(record.fields)
    numbers, positions = fields.pop(NUMBERS), fields.pop(POSITIONS)
    if ((numbers < 0) | (numbers >= len(chemical_symbols))).any():
        raise BadRecord("an atomic number is no element")
    columns = [[chemical_symbols[n] for n in numbers.tolist()], *_words(positions)]
    layout, pairs, rest = ["species:S:1", "pos:R:3"], [], {}
    cell, pbc = fields.pop(("cell",), np.zeros(1)), fields.pop(("pbc",), np.zeros(3, dtype=bool))
    fixed = fields.pop(("atoms", "fixed"), None)
    if (fixed := fields.pop(("atoms", "fixed_axes"), fixed)) is not None:
        columns += (words := _words(~fixed.astype(bool)))
        layout.append(f"move_mask:L:{len(words)}")
    for key, value in fields.items():
        name = key[-1]
        if name.lower() in _TAKEN or key in record.indices or not name.isprintable() or not name:
            rest[key] = value
        elif len(key) == 1:
            pairs.append(f"{_quoted(name)}={_quoted(_value(name, value))}")
        elif key[:-1] == ("atoms",) and _PLAIN.fullmatch(name) and _fits_columns(value):
            columns += (words := _words(value))
            layout.append(f"{name}:{_KINDS[value.dtype.kind]}:{len(words)}")
        else:
            rest[key] = value
    if stated := units_to_state(record, units):
        pairs.append(f"units={_quoted(JSON_PREFIX + to_json(stated))}")
    if saved := encode_rest(record, rest):
        pairs.append(f"{extras.KEY}={_quoted(saved)}")
    lattice = [f'Lattice="{_joined(cell)}"'] if cell.any() else []
    comment = [*lattice, f"Properties={':'.join(layout)}", *pairs, f'pbc="{_joined(pbc)}"']
    lines = map(" ".join, zip(*columns, strict=True))
    return "\n".join([str(len(numbers)), " ".join(comment), *lines, ""])


def _fits_columns(values: np.ndarray) -> bool:
    if values.dtype == object:
        return all(isinstance(text, str) and text.split() == [text] for text in values)
    return values.ndim == 1 or (values.ndim == 2 and values.shape[1] > 1)


def _words(values: np.ndarray) -> list[list[str]]:
    """The text of each column of [n] or [n, k] values."""
    columns = np.atleast_2d(values.T).tolist()
    if values.dtype == bool:
        return [["T" if item else "F" for item in column] for column in columns]
    return [list(map(str, column)) for column in columns]


def _joined(values: np.ndarray) -> str:
    return " ".join(_words(values.ravel())[0])


def _value(name: str, value: Any) -> str:
    if isinstance(value, np.ndarray):
        if value.ndim == 0 or (value.ndim == 1 and value.size > 1) or name in ("stress", "virial"):
            return _joined(value)
    elif isinstance(value, str) and value.isprintable() and value == value.strip():
        read_back = parse_extxyz_value(value).value
        if isinstance(read_back, str) and read_back == value:
            return value
    return JSON_PREFIX + to_json(value)


def _quoted(text: str) -> str:
    if _PLAIN.fullmatch(text):
        return text
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
