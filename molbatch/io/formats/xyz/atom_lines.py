"""Parsing the atom lines of xyz frames."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from ase.data import atomic_numbers

from molbatch.io.atom_types import ASK_FOR_ELEMENTS, describe_unlisted_type, numbers_of_types
from molbatch.io.formats.xyz.blocks import Lines
from molbatch.io.formats.xyz.comments import LAMMPS
from molbatch.io.formats.xyz.scanning import read_words
from molbatch.io.parsing import atomic_number, parse_float, parse_scalar
from molbatch.io.records import BadRecord, Records, rows_of_spans
from molbatch.keys import FIXED, FIXED_AXES, NUMBERS, POSITIONS, Key
from molbatch.options import ReadOptions
from molbatch.ragged import text_column

_WORD = re.compile(rb"\S+")
_ELEMENT_NAMES = ("species", "z", "numbers", "symbols", "element", "elements")
_TYPE_NAMES = ("type", "types", "atom_type", "atom_types")
_POSITION_NAMES = ("pos", "positions", "position")
_WANTED = {"R": "a number", "I": "a whole number", "L": "T or F", "element": "an element"}


def _symbol_table() -> np.ndarray:
    """Return [256, 256] atomic numbers by a word's first two bytes, and -1 for no element."""
    table = np.full((256, 256), -1, dtype=np.int64)
    for symbol, number in atomic_numbers.items():
        for first in (symbol[0], symbol[0].lower()):
            for second in (symbol[1] + symbol[1].upper()) if symbol[1:] else " \t\r\n":
                table[ord(first), ord(second)] = number
    return table


_SYMBOLS = _symbol_table()


class Property(NamedTuple):
    """An entry of Properties: `width` columns of one kind, which is R, I, S or L."""

    name: str
    kind: str
    width: int


def parse_layout(text: str) -> list[Property]:
    """Return the columns that a value of Properties declares."""
    words = text.strip().split(":")
    triples = list(zip(words[::3], words[1::3], words[2::3], strict=False))
    sound = all(
        name and kind.upper() in ("R", "I", "S", "L") and re.fullmatch("[1-9][0-9]{0,5}", width)
        for name, kind, width in triples
    )
    if len(words) % 3 or not sound:
        raise BadRecord(f"Properties={text[:80]} is not a list of name:type:columns")
    layout = [Property(name, kind.upper(), int(width)) for name, kind, width in triples]
    if len({column.name for column in layout}) < len(layout):
        raise BadRecord("Properties names a column twice")
    return layout


class AtomLines:
    """The words of all atom lines of a chunk.

    Args:
        lines: The block's text.
        rows: [sum n] the line of each atom.
        chunk: Where the fields go, with its atom counts set.
        line_in_file: Gives the number that a line of the block has in its file.
        options: These may name the columns of the positions and elements, and the types.
    """

    def __init__(
        self,
        lines: Lines,
        rows: np.ndarray,
        chunk: Records,
        line_in_file: Callable[[int], int],
        options: ReadOptions,
    ) -> None:
        self._options = options
        self._lines, self._rows, self._chunk, self._line_in_file = lines, rows, chunk, line_in_file
        self._widths, self._values, self._places, _ = read_words(
            lines.text, lines.starts[rows], lines.ends[rows]
        )
        self._counts = chunk.counts["atoms"]
        self._ends = np.cumsum(self._counts)
        self._starts = self._ends - self._counts

    def first_widths(self) -> np.ndarray:
        """Return [B] the number of columns in each frame's first atom line."""
        return np.where(self._counts > 0, np.append(self._widths, 4)[self._starts], 4)

    def read(self, frames: np.ndarray, layout: list[Property]) -> None:
        """Add the fields of frames that share a layout."""
        element = self._find_property(layout, (*_ELEMENT_NAMES, *_TYPE_NAMES), 1, "numbers_key")
        position = self._find_property(layout, _POSITION_NAMES, 3, "positions_key")
        width = sum(column.width for column in layout)
        if len(frames) == len(self._counts):
            rows = np.arange(len(self._rows))
        else:
            rows = rows_of_spans(self._starts[frames], self._counts[frames])
        if len(wrong := rows[self._widths[rows] != width]):
            for row in wrong:
                self._reject(row, f"the line has {self._widths[row]} columns and not {width}")
            frames = np.setdiff1d(frames, np.searchsorted(self._ends, wrong, "right"))
            rows = rows_of_spans(self._starts[frames], self._counts[frames])
        values, places = self._values, self._places
        if len(rows) < len(self._rows):
            firsts = np.cumsum(self._widths) - self._widths
            words = rows_of_spans(firsts[rows], self._widths[rows])
            values, places = values[words], places[words]
        values, places = values.reshape(-1, width), places.reshape(-1, width)
        start = 0
        for column in layout:
            span = start if column.width == 1 else slice(start, start + column.width)
            start += column.width
            key: Key = ("atoms", column.name)
            kind = column.kind
            if column is element:
                key = NUMBERS
            elif column is position:
                key, kind = POSITIONS, "R"
            elif key in (NUMBERS, POSITIONS):
                key = ("atoms", f"original_{column.name}")
            if column is element:
                found = self._parse_elements(column.name, values[:, span], places[:, span], rows)
            else:
                found = self._parse_column(kind, values[:, span].copy(), places[:, span], rows)
            if column.name == "move_mask" and kind in "LI" and column.width in (1, 3):
                key, found = FIXED if column.width == 1 else FIXED_AXES, found == 0
                if column.width > 1:
                    self._chunk.add(FIXED, frames, np.asarray(found.all(1)))
            if column.name == "Z" and column is not element and column.kind == "I":
                continue  # It repeats the species.
            self._chunk.add(key, frames, found)

    def _find_property(
        self, layout: list[Property], names: tuple[str, ...], width: int, option: str
    ) -> Property:
        """Return the column that an option names, or else the first with a usual name."""
        if chosen := getattr(self._options, option):
            self._chunk.used_options.add(option)
        for name in [chosen.lower()] if chosen else names:
            for column in layout:
                if column.name.lower() == name and column.width == width:
                    return column
        wanted = f"the {option} {chosen!r}" if chosen else ("species:S:1", "pos:R:3")[width > 1]
        fitting = ", ".join(column.name for column in layout if column.width == width)
        raise BadRecord(f"Properties lacks {wanted}; {option} can name one of: {fitting or 'none'}")

    def _parse_elements(
        self, name: str, values: np.ndarray, places: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        """Return [n] atomic numbers, from symbols, atomic numbers or numbered types."""
        numbered = ~np.isnan(values)
        if not numbered.any():
            return self._parse_column("element", values, places, rows)
        if self._options.elements:
            self._chunk.used_options.add("elements")
            numbers = numbers_of_types(values, self._options)
            for n in np.flatnonzero(numbered & (numbers < 0)):
                self._reject(rows[n], describe_unlisted_type(values[n], self._options))
            named = ~numbered
            numbers[named] = self._parse_column(
                "element", values[named], places[named], rows[named]
            )
            return numbers
        if name.lower() not in ("z", "numbers"):
            self._doubt_atomic_numbers(name, values[numbered], rows[numbered])
        return self._parse_column("element", values, places, rows)

    def _doubt_atomic_numbers(self, name: str, values: np.ndarray, rows: np.ndarray) -> None:
        """Reject the frames whose [n] numbers are types, and caution where they may be."""
        frames, starts = np.unique(np.searchsorted(self._ends, rows, "right"), return_index=True)
        has_one, has_two = (np.logical_or.reduceat(values == n, starts) for n in (1, 2))
        from_lammps = np.array([self._chunk.dialects[n] is LAMMPS for n in frames.tolist()])
        # Types count up from 1, so a set such as 1, 6 and 8 is atomic numbers even from LAMMPS.
        are_types = from_lammps & (has_two | (np.maximum.reduceat(values, starts) < 6))
        are_types |= name.lower() in _TYPE_NAMES and not self._options.numbers_key
        for row in rows[starts[are_types]]:
            self._reject(row, f"its atoms have numbered types, not elements. {ASK_FOR_ELEMENTS}")
        if (~are_types & (from_lammps | (has_one & has_two))).any():
            self._chunk.cautions.append(
                "Numbers in place of symbols were read as atomic numbers, but they may be "
                f"numbered types. If so: {ASK_FOR_ELEMENTS}."
            )

    def _parse_column(
        self, kind: str, values: np.ndarray, places: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        """Return typed values. The words that the kernel could not settle are parsed here."""
        text = self._lines.text
        if kind == "S":
            words = text_column([self._word_at(place) for place in places.ravel().tolist()])
            return words.reshape(places.shape)
        if kind == "R":
            unsure = np.isnan(values)
        elif kind == "I":
            unsure = ~(np.abs(values) < 2**53) | (values != np.floor(values))
            values = np.where(unsure, 0, values).astype(np.int64)
        elif kind == "L":
            letters = text[places]
            values = letters == ord("T")
            unsure = ~(values | (letters == ord("F"))) | (text[places + 1] > 32)
        else:
            second = text[places + 1]
            values = _SYMBOLS[text[places], second]
            unsure = (values < 0) | ((second > 32) & (text.take(places + 2, mode="clip") > 32))
        if unsure.any():
            parse = cache(partial(_parse_word, kind))
            for index in zip(*np.nonzero(unsure), strict=True):
                word = self._word_at(places[index])
                value = parse(word)
                values[index] = value or 0
                if value is None:
                    hint = " (decimals need a point)" if re.search("[0-9],[0-9]", word) else ""
                    self._reject(rows[index[0]], f"{word[:40]!r} is not {_WANTED[kind]}{hint}")
        return values

    def _word_at(self, place: int) -> str:
        match = _WORD.match(self._lines.data, place)
        return match[0].decode() if match else ""

    def _reject(self, row: int, reason: str) -> None:
        frame = int(np.searchsorted(self._ends, row, "right"))
        self._chunk.reject(frame, reason, self._line_in_file(self._rows[row]))


def _parse_word(kind: str, word: str) -> float | None:
    if kind == "element":
        return atomic_number(word)
    if kind == "L":
        value = parse_scalar(word.strip("."), letters=True)
        return bool(value) if value in (0, 1) else None
    if kind == "I":
        return int(word) if re.fullmatch("[+-]?[0-9]{1,18}", word) else None
    return parse_float(word.lower().replace("d", "e"))
