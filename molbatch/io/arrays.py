"""Reading conformers from the arrays of npz and HDF5 files, a slice of frames at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from molbatch.io.array_layouts import ArrayLayout, find_layout
from molbatch.io.array_names import ATOM_COUNTS
from molbatch.io.atom_types import ASK_FOR_ELEMENTS, describe_unlisted_type, numbers_of_types
from molbatch.io.parsing import atomic_number, plain_value
from molbatch.io.records import CHUNK_ATOMS, BadRecord, Dialect, Records
from molbatch.keys import CELL, NAME, NUMBERS, PBC, POSITIONS, Key
from molbatch.options import ReadOptions
from molbatch.ragged import text_column


@dataclass
class Conformers:
    """One group of arrays, such as the conformers of one molecule.

    Attributes:
        file: How messages call the file.
        arrays: The arrays by name, which may stay on disk until they are sliced.
        name: The name of their group in the file, which becomes the field "name".
        nan_is_absent: Whether a frame whose values are all NaN lacks that field.
        left_out: Why each unused array is missing from the result.
    """

    file: str
    arrays: Mapping[str, Any]
    dialect: Dialect
    name: str | None = None
    nan_is_absent: bool = False
    left_out: dict[str, str] = field(default_factory=dict)


def read_conformers(
    list_groups: Callable[[], Iterable[Conformers]], options: ReadOptions
) -> Iterator[Records]:
    """Yield the frames of all groups in chunks of bounded size. Groups may be listed twice."""
    waiting: list[_Slice] = []
    dialects: dict[Dialect, Dialect] = {}
    levels = _LevelSearch(iter(list_groups()), options)
    done = rows = 0
    for group in list_groups():
        group.dialect = dialects.setdefault(group.dialect, group.dialect)
        for piece in _slice_frames(group, options, levels.is_per_atom):
            waiting.append(piece)
            rows += int(_sizes(piece.counts, options).sum())
            if rows >= CHUNK_ATOMS // 2:
                yield (chunk := _join_slices(waiting, done, options))
                waiting, rows, done = [], 0, done + len(chunk)
    if waiting:
        yield _join_slices(waiting, done, options)


@dataclass
class _LevelSearch:
    """A look ahead through a file's groups, for a molecule whose size shows an array's level."""

    groups: Iterator[Conformers]
    options: ReadOptions
    known: dict[str, bool] = field(default_factory=dict)

    def is_per_atom(self, name: str) -> bool | None:
        while name not in self.known and (group := next(self.groups, None)):
            with suppress(BadRecord):
                layout = find_layout(group.arrays, self.options, lambda _: None)
                if layout.counts[:1].sum() > 1:
                    self.known = layout.levels | self.known
        return self.known.get(name)


class _Slice(NamedTuple):
    """Consecutive frames of one group, or with a `fault` the reason why the group is bad.

    `counts` has their atoms, and per-atom fields have their rows end to end.
    """

    group: Conformers
    layout: ArrayLayout | None
    counts: np.ndarray
    fields: dict[Key, np.ndarray]
    fault: str = ""


def _sizes(counts: np.ndarray, options: ReadOptions) -> np.ndarray:
    return np.maximum(counts**2 if options.matrices else counts, 1)


def _slice_frames(
    group: Conformers, options: ReadOptions, elsewhere: Callable[[str], bool | None]
) -> Iterator[_Slice]:
    try:
        layout = find_layout(group.arrays, options, elsewhere)
    except BadRecord as error:
        where = f"in the group {group.name}, " if group.name else ""
        yield _Slice(group, None, np.zeros(1, np.int64), {}, where + error.args[0])
        return
    step = max(CHUNK_ATOMS // _sizes(layout.counts.max(initial=0), options), 1)
    row = 0
    for start in range(0, len(layout.counts), step):
        counts = layout.counts[start : start + step]
        fields: dict[Key, np.ndarray] = {}
        rows = int(counts.sum())
        for key, (array, by_frame) in layout.fields.items():
            if layout.is_joined and len(key) == 2:
                fields[key] = _load_values(array[row : row + rows])
                continue
            if by_frame:
                values = _load_values(array[start : start + step])
            else:
                values = np.repeat(_load_values(array[()])[None], len(counts), axis=0)
            fields[key] = values.reshape(rows, *values.shape[2:]) if len(key) == 2 else values
        row += rows
        yield _Slice(group, layout, counts, fields)


def _load_values(array: Any) -> np.ndarray:
    array = np.asarray(array)
    if array.dtype.kind in "SUO":
        convert = cache(plain_value) if array.dtype.kind == "S" else plain_value  # Symbols repeat.
        return text_column([convert(item) for item in array.ravel()]).reshape(array.shape)
    return array


def _join_slices(pieces: list[_Slice], done: int, options: ReadOptions) -> Records:
    sizes = [len(piece.counts) for piece in pieces]
    total = sum(sizes)
    chunk = Records(
        files=[pieces[0].group.file] * total,
        numbers=np.arange(done + 1, done + total + 1),
        lines=np.zeros(total, dtype=np.int64),
        counts={"atoms": np.concatenate([piece.counts for piece in pieces])},
        dialects=[piece.group.dialect for piece in pieces for _ in piece.counts],
    )
    for (group, layout, counts, fields, fault), end in zip(pieces, np.cumsum(sizes), strict=True):
        frames = np.arange(end - len(counts), end)
        if layout is None:
            chunk.reject(frames[0], fault)
            continue
        chunk.left_out |= group.left_out | layout.left_out
        chunk.cautions += [text for text in layout.cautions if text not in chunk.cautions]
        if group.name is not None and NAME not in fields:
            fields[NAME] = text_column([group.name] * len(frames))
        add_frames(chunk, frames, fields, {}, options, group.nan_is_absent)
    return chunk


def add_frames(
    chunk: Records,
    frames: np.ndarray,
    fields: dict[Key, np.ndarray],
    presence: dict[Key, np.ndarray],
    options: ReadOptions,
    nan_is_absent: bool = False,
) -> None:
    """Add the fields of some frames whose atoms the chunk has counted, and drop their padding.

    Per-atom fields have their rows end to end, and `NUMBERS` may hold symbols or types. `presence`
    has [frames] masks for the fields that some frames lack.
    """
    chunk.used_options |= {"positions_key", "numbers_key"}
    fields[POSITIONS] = fields[POSITIONS].astype(np.float64)
    _drop_padding(chunk, frames, fields, presence, options)
    counts = chunk.counts["atoms"][frames]
    owners = np.repeat(np.arange(len(frames)), counts)
    fields[NUMBERS] = _atomic_numbers(fields[NUMBERS], frames[owners], chunk, options)
    for key, values in fields.items():
        held = presence.get(key, np.ones(len(frames), dtype=bool))
        is_cell = key in (CELL, (options.cell_key,)) and values.dtype.kind in "iuf"
        if is_cell or (nan_is_absent and values.dtype.kind == "f" and key != POSITIONS):
            # Sets that mix molecules with crystals give a molecule a cell of zeros.
            filled = np.nan_to_num(values) != 0 if is_cell else ~np.isnan(values)
            filled = filled.any(tuple(range(1, values.ndim)))
            held = held & (filled if len(key) == 1 else np.bincount(owners, filled, len(held)) > 0)
        if not held.all():
            values = values[held if len(key) == 1 else held[owners]]
        if values.shape[1:] == (1,):
            values = values[:, 0]
        if key == PBC and values.ndim == 1:
            values = np.repeat(values[:, None], 3, axis=1)
        chunk.add(key, frames[held], values)


def _drop_padding(
    chunk: Records,
    frames: np.ndarray,
    fields: dict[Key, np.ndarray],
    presence: dict[Key, np.ndarray],
    options: ReadOptions,
) -> None:
    """Drop the rows without an element that have no position, or lie past their frame's count."""
    elements, counts = fields[NUMBERS], chunk.counts["atoms"][frames]
    blank = elements == "" if elements.dtype == object else ~(elements > 0)
    if not blank.any():
        return
    owners = np.repeat(np.arange(len(frames)), counts)
    unused = ~np.nan_to_num(fields[POSITIONS]).any(1)
    for key, stated in fields.items():
        is_count = len(key) == 1 and stated.dtype.kind in "iu" and stated.size == len(frames)
        if is_count and ATOM_COUNTS.fullmatch(key[0]):
            places = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
            unused = places >= stated.ravel()[owners]
    real = ~(blank & unused)
    kept = np.bincount(owners[real], minlength=len(frames))
    chunk.counts["atoms"][frames] = kept
    for frame in frames[kept == 0]:
        chunk.reject(frame, "it has no atoms, only padding")
    if not real.all():
        chunk.notes.add("Rows without an element were padding, and are no atoms.")
    for key, values in list(fields.items()):
        if len(key) == 2:
            fields[key] = values[real]
        elif key[0] in options.matrices and not real.all():
            masks = np.split(real, np.cumsum(counts)[:-1])
            held = presence.get(key, np.ones(len(frames), dtype=bool))
            cropped = compress(map(_crop_matrix, fields.pop(key), masks), held)
            chunk.add_each(key, frames[held].tolist(), cropped)


def _crop_matrix(matrix: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Return the entries of the [n] real atoms in an [n, n, ...] or [3n, 3n] matrix."""
    for mask in (real, np.repeat(real, 3)):
        if matrix.shape[:2] == (len(mask), len(mask)):
            return matrix[mask][:, mask]
    return matrix


def _atomic_numbers(
    elements: np.ndarray, frames: np.ndarray, chunk: Records, options: ReadOptions
) -> np.ndarray:
    """Return [n] atomic numbers, and reject those of the atoms' [n] frames that have none."""
    are_numbers = elements.dtype != object
    if are_numbers and options.elements:
        chunk.used_options.add("elements")
        numbers = numbers_of_types(elements, options)
        for atom in np.flatnonzero(numbers < 0):
            chunk.reject(frames[atom], describe_unlisted_type(elements[atom], options))
        return numbers
    distinct, which = np.unique(elements, return_inverse=True)
    known = [atomic_number(str(element)) for element in distinct]
    numbers = np.array([-1 if n is None else n for n in known], dtype=np.int64)[which]
    for atom in np.flatnonzero(numbers < 0):
        chunk.reject(frames[atom], f"{elements[atom]} is not an element")
    if are_numbers and (0 in known or "type" in (options.numbers_key or "").lower()):
        caution = (
            "The elements were read as atomic numbers, but their name or a 0 among them suggests "
            f"numbered types. If so, they must count from 1. {ASK_FOR_ELEMENTS}."
        )
        chunk.cautions += [] if caution in chunk.cautions else [caution]
    return numbers
