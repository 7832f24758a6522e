"""Records, which lie between files and batches: NumPy values under a file's own keys and units.

A reader yields `Records`, which are chunks held by column. A simple reader builds one `Record` at a
time and leaves the chunks to `in_chunks`. A writer gets one `Record` at a time.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from molbatch.checks import check_version
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.io.parsing import Spelled, plain_value, to_json
from molbatch.io.report import Place
from molbatch.keys import FIXED, FIXED_AXES, NUMBERS, POSITIONS, Key
from molbatch.ragged import Batch, Column, Meta, show_key, text_column
from molbatch.ragged.meta import NO_META, merge_meta

CHUNK_RECORDS, CHUNK_ATOMS = 2048, 200_000
# Far above real use: a frame that claims more is refused before it can exhaust the memory.
MAX_ATOMS = 20_000_000

# Fields that extxyz, SDF and ase.Atoms have no place for are stored as JSON under this key.
EXTRAS_KEY, _EXTRAS_VERSION = "molbatch_fields", 2

HYDROGENS: Key = ("atoms", "implicit_hydrogens")
# Readers mark the structures that are no input for a model until they are repaired.
IS_2D: Key = ("is_2d",)
LACKS_HYDROGENS: Key = ("lacks_hydrogens",)

DTYPES = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64, "O": object}


class BadRecord(Exception):
    """One record cannot be read. Its arguments are the reason and, if known, the line."""


@dataclass(frozen=True)
class Dialect:
    """What a format or a file says about the meaning of its numbers.

    Attributes:
        energy_unit: The customary unit of energy, if any, which the user's option overrides.
        length_unit: The customary unit of length, which the user's option overrides.
        stated: Units by field name that are certain. "{energy}" and "{length}" stand for the above.
        labels: The key to take for a label, where the format has several and one is customary.
        keeps_labels: Whether such a key stays a field too, as its name tells it from the others.
        caution: What the user is told if the custom is relied on.
        knows_stress_sign: Whether the reader has given the stress ASE's sign, so that the user's
            stress_sign must not turn it again.
        converted: Whether the reader has brought all numbers from `energy_unit` and `length_unit`
            to eV and Å, and the stress to ASE's sign, so that no option applies.
    """

    energy_unit: str | None = None
    length_unit: str = "Å"
    stated: tuple[tuple[str, str], ...] = ()
    labels: tuple[tuple[str, str], ...] = ()
    keeps_labels: bool = False
    caution: str = ""
    knows_stress_sign: bool = False
    converted: bool = False


ASE_UNITS, NO_UNITS = Dialect("eV"), Dialect()
# A record with this very object as its dialect takes on the `units` of its Format.
FORMAT_UNITS = Dialect()


class FieldPart(NamedTuple):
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
        """Return "b", "i" or "f" as NumPy does, "O" for text, or "-" for missing values."""
        return "-" if self.missing else self.values.dtype.kind.replace("u", "i")

    def as_text(self) -> FieldPart:
        """Return the values as text, spelled as in the file where that is known."""
        if self.kind in "O-" and self.values.ndim == 1:
            return FieldPart(self.frames, self.values)
        texts = self.spelling() if self.spelling else [to_json(v) for v in self.values.tolist()]
        return FieldPart(self.frames, text_column(texts))


@dataclass
class Records:
    """A chunk of B consecutive records, the bad ones among them.

    Attributes:
        files, numbers, lines: Each record's file, and its number and first line there (0: none).
        counts: [B] rows in each level; -1 where a record lacks the level.
        dialects: Each record's dialect.
        parts: The values of each field.
        bad: The reason, and the line if it is known, for each bad record.
        meta: The declarations of indices and matrices.
        left_out, cautions, notes: What to add to the `ReadReport`.
        used_options: Which of elements, positions_key, numbers_key and cell_key the reader applied.
    """

    files: Sequence[str]
    numbers: Sequence[int] | np.ndarray
    lines: Sequence[int] | np.ndarray
    counts: dict[str, np.ndarray]
    dialects: list[Dialect]
    parts: dict[Key, list[FieldPart]] = field(default_factory=dict)
    bad: dict[int, tuple[str, int | None]] = field(default_factory=dict)
    meta: Meta = NO_META
    left_out: dict[str, str] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)
    used_options: set[str] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self.files)

    def add(
        self,
        key: Key,
        frames: np.ndarray,
        values: np.ndarray,
        spelling: Callable[[], Sequence[str]] | None = None,
    ) -> None:
        """Add values of one type and shape to a field. The arguments are as in `FieldPart`."""
        if len(frames):
            values = values.astype(object) if values.dtype.kind == "U" else values
            if values.dtype == object and values.ndim > 1:  # A field of text has one entry a row.
                values = text_column([to_json(row) for row in values.tolist()])
            self.parts.setdefault(key, []).append(FieldPart(frames, values, spelling))

    def add_each(self, key: Key, frames: Iterable[int], values: Iterable[Any]) -> None:
        """Add a field from one value a frame, which for a field of a level is its rows."""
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
                part = FieldPart(np.array(held), text_column(texts), missing=True)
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
            if record.meta is not NO_META and record.meta != self.meta:
                self.meta = merge_meta([self.meta, record.meta])
        for key, column in columns.items():
            self.add_each(key, column, column.values())

    def reject(self, frame: int, reason: str, line: int | None = None) -> None:
        """Mark a record as bad. The first reason given is the one that is reported."""
        self.bad.setdefault(int(frame), (reason, line))

    def good_frames(self) -> np.ndarray:
        """Return [B] whether each record is good."""
        good = np.ones(len(self), dtype=bool)
        good[list(self.bad)] = False
        return good

    def place(self, frame: int) -> Place:
        """Return where a record is in its file. For a bad one, the line is that of the fault."""
        line = self.bad.get(frame, ("", None))[1] or self.lines[frame]
        return Place(self.files[frame], int(self.numbers[frame]) or None, int(line) or None)


@dataclass
class Record:
    """One molecule: NumPy rows for the fields of the levels in `counts`, and any other values.

    Matrices are flat, with n² rows. Of `meta`, only the indices and matrices count.
    """

    fields: dict[Key, Any] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    dialect: Dialect = FORMAT_UNITS
    meta: Meta = NO_META

    def is_index(self, key: Key) -> bool:
        """Return whether a field holds indices, whose declaration only `EXTRAS_KEY` can keep."""
        return key[0] in self.counts and self.meta.is_index(key)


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
            yield _build_chunk(file, waiting)
            waiting, atoms = [], 0
    if waiting:
        yield _build_chunk(file, waiting)


def _build_chunk(file: str, placed: list[Placed]) -> Records:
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
    """Return the ranges [start, start + count) end to end, as [sum of counts] indices."""
    ends = np.cumsum(counts)
    return np.repeat(starts - (ends - counts), counts) + np.arange(ends[-1] if len(ends) else 0)


def split_records(batch: Batch) -> Iterator[Record]:
    """Yield each molecule with the fields that it holds, as text and arrays (0-d for numbers)."""
    if batch.size and (NUMBERS not in batch.fields or not batch.present(NUMBERS).all()):
        raise MolbatchError(f"Every molecule needs its atomic numbers, the field {NUMBERS}.")
    if "pairs" in batch.offsets and batch.meta.cutoff is not None:
        message = "The level 'pairs' is left out; mb.neighbors builds it again."
        if dependents := ", ".join(map(show_key, batch.meta.dependents([("pairs",)]))):
            message += f" What points into it is left out too: {dependents}."
        warnings.warn(message, MolbatchWarning, stacklevel=2)
        batch = batch.without(["pairs"])
    batch = batch.with_local_indices()
    bounds = {level: offsets.tolist() for level, offsets in batch.offsets.items()}
    held = {key: mask.tolist() for key, mask in batch.presence.items()}
    columns = {key: _to_numpy(column) for key, column in batch.fields.items()}
    for n in range(batch.size):
        record = Record(meta=batch.meta)
        for level, offsets in bounds.items():
            if (level,) not in held or held[level,][n]:
                record.counts[level] = offsets[n + 1] - offsets[n]
        for key, column in columns.items():
            if key in held and not held[key][n]:
                continue
            if offsets := bounds.get(key[0], []):
                record.fields[key] = column[offsets[n] : offsets[n + 1]]
            elif column.dtype != object:
                record.fields[key] = column[n, ...]
            elif column[n] is not None:
                record.fields[key] = column[n]
        yield record


def _to_numpy(column: Column) -> np.ndarray:
    if not isinstance(column, Tensor):
        return column
    if column.is_complex():
        raise MolbatchError("Complex fields cannot be written. Split them into two real fields.")
    column = column.detach().cpu()
    return (column.to(torch.float64) if column.is_floating_point() else column).numpy()


def require_positions(record: Record) -> None:
    if POSITIONS not in record.fields:
        raise BadRecord("it has no positions")


def pop_fixed(fields: dict[Key, Any]) -> np.ndarray | None:
    """Remove "fixed" and "fixed_axes", and return the [n, 3] mask of what either holds, if any."""
    masks = [fields.pop(key).astype(bool) for key in (FIXED, FIXED_AXES) if key in fields]
    if any(mask.shape[1:] not in ((), (1,), (3,)) for mask in masks):
        raise BadRecord(f"{FIXED} needs one value an atom, and {FIXED_AXES} three")
    by_axis = [np.broadcast_to(mask.T, (3, len(mask))).T for mask in masks]
    return np.any(by_axis, axis=0) if masks else None


def encode_extras(
    record: Record,
    fields: Mapping[Key, object],
    native: tuple[str, ...] = (),
    may_change: bool = False,
) -> str | None:
    """Return the JSON for `EXTRAS_KEY`, or None if there is nothing to keep.

    Args:
        record: The molecule, whose levels are kept too.
        fields: Those of its fields that the format has no place for.
        native: The levels, besides the atoms, that the format holds itself.
        may_change: Whether the user can reorder the atoms, so that indices must be checked.
    """
    held = {key[0] for key in fields}
    levels = {
        name: rows
        for name, rows in record.counts.items()
        if name != "atoms" and (name not in native or name in held)
    }
    if not fields and not levels:
        return None
    entries = [
        [key, value.dtype.kind, value.shape, value.ravel().tolist()]
        if isinstance(value, np.ndarray)
        else [key, "text", [], value]
        for key, value in fields.items()
    ]
    meta = record.meta.restrict(fields.keys(), levels)
    # Version 1 is written wherever it is enough, so that an older molbatch reads those files.
    saved = {"version": 1, "levels": levels, "indices": sorted(meta.indices), "fields": entries}
    if meta.needs_version_2:
        saved |= {"version": 2, "index_of": sorted(meta.row_indices), "square": meta.square}
    if may_change and (meta.square or any(map(record.is_index, fields))):
        saved["numbers"] = record.fields[NUMBERS].tolist()
    return to_json(saved)


def _drop_levels(saved: dict[str, Any]) -> dict[str, Any]:
    """Return extras without what followed the atoms' order, and warn of it."""
    levels = {"atoms", *saved["levels"]}
    lost = {
        key[0] if key[0] != "atoms" else key[-1] for key, *_ in saved["fields"] if key[0] in levels
    }
    warnings.warn(
        f"Atoms were reordered, added, removed or changed after mb.to_ase, so these no longer fit "
        f"and are left out: {', '.join(sorted(lost))}.",
        MolbatchWarning,
        stacklevel=2,
    )
    kept = [entry for entry in saved["fields"] if entry[0][0] not in levels]
    return {"levels": {}, "indices": [], "fields": kept}


def restore_extras(text: str, record: Record) -> None:
    """Add the fields in the JSON of `encode_extras` to a record whose own levels are counted."""
    try:
        saved = json.loads(text)
        check_version(f"The key {EXTRAS_KEY}", saved["version"], _EXTRAS_VERSION)
        before, numbers = saved.get("numbers"), record.fields.get(NUMBERS)
        if before is not None and numbers is not None and not np.array_equal(before, numbers):
            saved = _drop_levels(saved)
        atoms = record.counts["atoms"]
        counts = {str(level): int(rows) for level, rows in saved["levels"].items()}
        counts["atoms"] = atoms
        record.meta = Meta(
            indices=frozenset(map(_as_key, saved["indices"])),
            row_indices=frozenset((_as_key(key), str(to)) for key, to in saved.get("index_of", ())),
            square=bool(saved.get("square")),
        )
        for level, rows in counts.items():
            if record.meta.is_square(level):
                if rows != atoms**2:
                    raise ValueError(f"its matrices do not fit {atoms} atoms")
            elif not 0 <= rows <= max(len(text), atoms):
                raise ValueError("a level has an impossible number of rows")
        record.counts |= counts
        for path, kind, shape, values in saved["fields"]:
            key = _as_key(path)
            if kind == "text":
                value = plain_value(values)
            else:
                value = np.array(values, dtype=DTYPES[kind]).reshape(shape)
            if key[0] in counts and (np.shape(value)[:1] != (counts[key[0]],) or len(key) < 2):
                raise ValueError(f"{key} does not have its level's rows")
            if key[0] in counts and (target := record.meta.index_level(key)):
                rows = record.counts.get(target, 0)
                if kind not in "iu" or ((value < 0) | (value >= rows)).any():
                    raise ValueError(f"{key} points outside the molecule")
            if key in (NUMBERS, POSITIONS):
                raise ValueError(f"{key} belongs in the atom lines")
            record.fields[key] = value
    except (
        ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError,
    ) as error:  # fmt: skip
        raise BadRecord(f"the key {EXTRAS_KEY} is damaged ({error})") from error


def _as_key(path: Iterable[object]) -> Key:
    return tuple(map(str, path))
