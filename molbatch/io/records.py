"""What every format's reader gives: records under the file's own keys, types and units."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from molbatch.io.values import Spelled, plain_value, to_json
from molbatch.keys import Key
from molbatch.ragged import text_column

CHUNK_RECORDS, CHUNK_ATOMS = 2048, 200_000


class BadRecord(Exception):
    """One record cannot be read. Its arguments are the reason and, if known, the line."""


@dataclass(frozen=True)
class Dialect:
    """What a format or a file says about the meaning of its numbers.

    Attributes:
        energy_unit: The format's custom, which the user's option overrides. None if it has none.
        length_unit: Likewise.
        stated: Units by field name that are certain. "{energy}" and "{length}" stand for the above.
        labels: The key to take for a label, where the format has several and one is customary.
        keeps_labels: Whether such a key stays a field too, as its name tells it from the others.
        caution: What the user is told if the custom is relied on.
    """

    energy_unit: str | None = None
    length_unit: str = "Å"
    stated: tuple[tuple[str, str], ...] = ()
    labels: tuple[tuple[str, str], ...] = ()
    keeps_labels: bool = False
    caution: str = ""


ASE_UNITS, NO_UNITS = Dialect("eV"), Dialect()


class Part(NamedTuple):
    """A field's values in the frames where they have one type and shape.

    Attributes:
        frames: [n] ascending positions in the chunk.
        values: [n, ...], or the frames' rows end to end for a field of a level.
        spelling: Gives the values as the file spelled them.
        missing: Whether these are words such as "N/A", which count only in a field of text.
    """

    frames: np.ndarray
    values: np.ndarray
    spelling: Callable[[], Sequence[str]] | None = None
    missing: bool = False

    @property
    def kind(self) -> str:
        """One of b, i, f, O (text) and - (missing)."""
        return "-" if self.missing else self.values.dtype.kind.replace("u", "i")


@dataclass
class Records:
    """Consecutive records, the bad ones among them.

    Attributes:
        files, numbers, lines: Each record's file, and its number and first line there (0: none).
        counts: [B] rows in each level; -1 where a record lacks the level.
        dialects: Each record's dialect.
        bad: The reason, and the line if it is known, for each bad record.
    """

    files: Sequence[str]
    numbers: Sequence[int] | np.ndarray
    lines: Sequence[int] | np.ndarray
    counts: dict[str, np.ndarray]
    dialects: list[Dialect]
    parts: dict[Key, list[Part]] = field(default_factory=dict)
    bad: dict[int, tuple[str, int | None]] = field(default_factory=dict)
    indices: set[Key] = field(default_factory=set)
    left_out: dict[str, str] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.files)

    def add(
        self,
        key: Key,
        frames: np.ndarray,
        values: np.ndarray,
        spelling: Callable[[], Sequence[str]] | None = None,
    ) -> None:
        if len(frames):
            values = values.astype(object) if values.dtype.kind == "U" else values
            if values.dtype == object and values.ndim > 1:  # A field of text has one entry a row.
                values = text_column([to_json(row) for row in values.tolist()])
            self.parts.setdefault(key, []).append(Part(frames, values, spelling))

    def add_each(self, key: Key, frames: Iterable[int], values: Iterable[Any]) -> None:
        """Add a field from one value a frame: rows for a level, else anything, perhaps Spelled."""
        in_level = len(key) > 1 and key[0] in self.counts
        groups: dict[Any, list[tuple[int, Any, str | None]]] = {}
        for frame, value in zip(frames, values, strict=True):
            text = None
            if isinstance(value, Spelled):
                value, text = value
            elif not in_level:
                value = plain_value(value)
            if value is None and not text:
                continue
            form: Any = type(value)
            if isinstance(value, np.ndarray):
                form = (value.dtype.kind, value.shape[in_level:])
            groups.setdefault((form, text is None), []).append((frame, value, text))
        for (form, unspelled), members in groups.items():
            held, items, texts = zip(*members, strict=True)
            if form is type(None):
                part = Part(np.array(held), text_column(texts), missing=True)
                self.parts.setdefault(key, []).append(part)
                continue
            if in_level:
                column = np.concatenate(items)
            else:
                column = text_column(items) if issubclass(type(items[0]), str) else np.array(items)
            self.add(key, np.array(held), column, None if unspelled else list(texts).copy)

    def add_distinct(
        self, key: Key, frames: np.ndarray, values: list[Spelled], which: np.ndarray
    ) -> None:
        """Add a per-molecule field whose value in `frames[n]` is `values[which[n]]`."""
        if all(isinstance(one.value, str) for one in values):
            self.add(key, frames, text_column([one.value for one in values])[which])
        elif len(values) == 1 and values[0].value is not None:
            column = np.asarray(values[0].value)[None][which]
            self.add(key, frames, column, lambda: [values[0].text] * len(which))
        else:
            self.add_each(key, frames.tolist(), [values[n] for n in which.tolist()])

    def add_fields(self, found: Mapping[int, Record]) -> None:
        """Add the fields and levels of single records, given by frame in ascending order."""
        columns: dict[Key, dict[int, Any]] = {}
        for frame, record in found.items():
            for level, rows in record.counts.items():
                if level not in self.counts:
                    self.counts[level] = np.full(len(self), -1)
                self.counts[level][frame] = rows
            for key, value in record.fields.items():
                columns.setdefault(key, {})[frame] = value
            self.indices |= record.indices
        for key, column in columns.items():
            self.add_each(key, column, column.values())

    def reject(self, frame: int, reason: str, line: int | None = None) -> None:
        self.bad.setdefault(int(frame), (reason, line))


@dataclass
class Record:
    """One molecule: NumPy rows for the fields of the levels in `counts`, and any other values."""

    fields: dict[Key, Any] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    dialect: Dialect = NO_UNITS
    indices: set[Key] = field(default_factory=set)


class Placed(NamedTuple):
    """A record, or why there is none, with its number and first line in the file."""

    record: Record | BadRecord
    number: int
    line: int = 0


def in_chunks(file: str, placed: Iterable[Placed]) -> Iterator[Records]:
    """Gather a reader's single records into chunks."""
    waiting: list[Placed] = []
    atoms = 0
    for one in placed:
        waiting.append(one)
        atoms += one.record.counts.get("atoms", 0) if isinstance(one.record, Record) else 0
        if len(waiting) >= CHUNK_RECORDS or atoms >= CHUNK_ATOMS:
            yield _chunk(file, waiting)
            waiting, atoms = [], 0
    if waiting:
        yield _chunk(file, waiting)


def _chunk(file: str, placed: list[Placed]) -> Records:
    found, numbers, lines = zip(*placed, strict=True)
    dialects = [getattr(record, "dialect", NO_UNITS) for record in found]
    counts = {"atoms": np.zeros(len(found), dtype=np.int64)}
    chunk = Records([file] * len(found), numbers, lines, counts, dialects)
    chunk.add_fields({n: record for n, record in enumerate(found) if isinstance(record, Record)})
    for frame, record in enumerate(found):
        if isinstance(record, BadRecord):
            chunk.reject(frame, *record.args)
    return chunk


def rows_of_spans(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges [start, start + count), end to end."""
    ends = np.cumsum(counts)
    return np.repeat(starts - (ends - counts), counts) + np.arange(ends[-1] if len(ends) else 0)
