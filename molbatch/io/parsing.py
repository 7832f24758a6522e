"""Parsing text into typed values, by rules that look at one value alone."""

from __future__ import annotations

import json
import re
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from ase.data import atomic_numbers

from molbatch.io.decoding import decode

# An integer with a leading zero, or too long for int64, is an identifier.
_INTEGER = re.compile(r"[+-]?(?:0|[1-9][0-9]{0,17})")
_DECIMAL = re.compile(r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|nan|inf|infinity)")
_FORTRAN = re.compile(r"(?<=[0-9.])(?:d|\*\^|\*10\^)(?=[+-]?[0-9])|(?<=[0-9])(?=[+-][0-9]{3}$)")
_WORDS = {"true": True, "false": False}
_LETTERS = {"t": True, "f": False, **_WORDS}
_MISSING = frozenset(["", "na", "n/a", "#n/a", "none", "null", "-", "--", "?"])
_ELEMENTS = {symbol.lower(): number for symbol, number in atomic_numbers.items()} | {"d": 1, "t": 1}
# How most names and SMILES start, and no number, boolean or word for a missing value does.
_SURELY_TEXT = re.compile(
    r"\[?(?!(?:t|f|true|false|nan?|inf|infinity|n/a|none|null)(?:[\s,\]]|$))[a-z]"
    r"|[0-9][0-9.+-]*[_a-cf-z]",
    re.IGNORECASE,
)
# extxyz allows 1d2 for 100. One digit, d and two digits is far more often a PDB code.
_WHOLE_MANTISSA = re.compile(r"(?![0-9]d[0-9]{2}$)([+-]?[0-9]+)d([+-]?[0-9]{1,2})", re.IGNORECASE)
_ROW_BREAK = re.compile(r"\]\s*,?\s*\[")
JSON_PREFIX = "_JSON "


class Spelled(NamedTuple):
    """A value with the text that it came from, which is kept if its field turns out to be text."""

    value: Any
    text: str


def parse_float(text: str) -> float | None:
    """Parse a number, with exponents as Python, Fortran or Mathematica write them, or give None."""
    text = text.strip().lower().replace("−", "-")
    if len(text) > 1000:
        return None
    if "." in text or "*" in text or "d-" in text or "d+" in text:
        text = _FORTRAN.sub("e", text)
    return float(text) if _DECIMAL.fullmatch(text) else None


def parse_scalar(text: str, letters: bool = False) -> bool | int | float | str:
    """Parse a boolean, integer or float, or give the text. With `letters`, T and F are booleans."""
    bare = text.strip().replace("−", "-")
    if _INTEGER.fullmatch(bare):
        return int(bare)
    if bare.lstrip("+-").isdigit():
        return text
    number = parse_float(bare)
    return (_LETTERS if letters else _WORDS).get(bare.lower(), text) if number is None else number


def parse_cell(text: str) -> Spelled:
    """Parse a table's cell or an SDF property. A missing value becomes None."""
    if text.strip().lower() in _MISSING:
        return Spelled(None, text)
    if text.startswith(JSON_PREFIX):
        return _parse_json(text.removeprefix(JSON_PREFIX), text)
    return Spelled(parse_scalar(text), text)


def parse_extxyz_value(text: str) -> Spelled:
    """Parse a value of an extxyz comment line, whose quotes have been removed."""
    if _SURELY_TEXT.match(text):
        return Spelled(text, text)
    if text.startswith("["):
        found = _parse_json(text, text)
        if isinstance(found.value, np.ndarray):
            return found
    if text.startswith(JSON_PREFIX) or text.strip().lower() in _MISSING:
        return parse_cell(text)
    nested = re.fullmatch(r"\[\s*\[(.*)\]\s*\]", text)
    lines = _ROW_BREAK.split(nested[1]) if nested else [re.sub(r"^\[(.*)\]$", r"\1", text)]
    rows = [line.replace(",", " ").split() for line in lines]
    items = []
    for word in chain.from_iterable(rows):
        whole = _WHOLE_MANTISSA.fullmatch(word)
        items.append(parse_scalar(f"{whole[1]}e{whole[2]}" if whole else word, letters=True))
        if isinstance(items[-1], str):
            return Spelled(text, text)
    if len({isinstance(item, bool) for item in items}) != 1 or len(set(map(len, rows))) != 1:
        return Spelled(text, text)
    if nested:
        return Spelled(np.reshape(items, (len(rows), -1)), text)
    return Spelled(items[0] if len(items) == 1 else np.array(items), text)


def _parse_json(source: str, text: str) -> Spelled:
    try:
        value = plain_value(json.loads(source))
    except (ValueError, RecursionError):
        return Spelled(text, text)
    return Spelled(value, value if isinstance(value, str) else source)


def plain_value(value: object) -> Any:
    """Return any Python value as None, text or numbers. Anything else becomes JSON text."""
    if value is None or isinstance(value, str | bool | float):
        return value
    if isinstance(value, bytes):
        return decode(value).text
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        return to_json(value)
    if array.dtype.kind in "biuf" and array.ndim < 8:
        return array
    if array.dtype.kind in "SU" and array.ndim == 0:
        return plain_value(array.item())
    return to_json(value)


def to_json(value: object) -> str:
    """Return any value as JSON, with arrays as lists and unknown objects as their text."""

    def simplify(item: Any) -> Any:
        if isinstance(item, bytes):
            return decode(item).text
        if hasattr(item, "todict"):
            return item.todict()
        return item.tolist() if hasattr(item, "tolist") else str(item)

    return json.dumps(value, default=simplify, skipkeys=True)


def atomic_number(token: str) -> int | None:
    """Return the atomic number that a token such as "Cl", "CL2" or "17" names, or None."""
    number = parse_float(token)
    if number is not None:
        return int(number) if number.is_integer() and 0 <= number <= 118 else None
    return _ELEMENTS.get(token.strip().lower().rstrip("0123456789"))
