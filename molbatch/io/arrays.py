"""Reading conformers from arrays with a leading frame axis, as in npz and HDF5 files."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from molbatch.io.labels import is_per_atom_array, label_of_array
from molbatch.io.named_matrices import spell_matrices_option
from molbatch.io.parsing import atomic_number, plain_value
from molbatch.io.records import CHUNK_ATOMS, MAX_ATOMS, BadRecord, Dialect, Records
from molbatch.io.streams import MAX_RECORD_BYTES
from molbatch.keys import FORCES, NAME, NUMBERS, PBC, POSITIONS, Key
from molbatch.ragged import text_column

POSITION_NAMES = ("positions", "coordinates", "coords", "conformations", "R", "pos")
ELEMENT_NAMES = ("atomic_numbers", "numbers", "nuclear_charges", "species", "z", "Z", "symbols")
_MATRICES = ("_indices", "hessian", "hessians", "matrix")
# COMP6 appends the molecule's total to these per-atom values.
_WITH_TOTALS = ("cm5", "hirshfeld", "hirdipole", "spindensities")
_MOST_VALUES = MAX_RECORD_BYTES // 8
# The most values of an array without a frame axis that each frame gets a copy of.
_MOST_REPEATED = 64


@dataclass
class Conformers:
    """The conformers of one molecule.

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


def first_of(names: Iterable[str], arrays: Mapping[str, Any]) -> str | None:
    """Return the first of the names that `arrays` has, or None."""
    return next((name for name in names if name in arrays), None)


def read_conformers(groups: Iterable[Conformers], matrices: Sequence[str]) -> Iterator[Records]:
    """Yield the frames of all groups, with the named matrices, in chunks of bounded size."""
    waiting: list[_Slice] = []
    dialects: dict[Dialect, Dialect] = {}
    done = rows = 0
    for group in groups:
        group.dialect = dialects.setdefault(group.dialect, group.dialect)
        for piece in _slice_frames(group, matrices):
            waiting.append(piece)
            rows += piece.frames * _rows_per_frame(piece.atoms, matrices)
            if rows >= CHUNK_ATOMS // 2:
                yield (chunk := _join_slices(waiting, done))
                waiting, rows, done = [], 0, done + len(chunk)
    if waiting:
        yield _join_slices(waiting, done)


class _Slice(NamedTuple):
    """Consecutive frames of one group, or with a `fault` the reason why the group is bad."""

    group: Conformers
    frames: int
    atoms: int
    fields: dict[Key, np.ndarray]
    fault: str = ""


def _rows_per_frame(atoms: int, matrices: Sequence[str]) -> int:
    return max(atoms * atoms if matrices else atoms, 1)


def _slice_frames(group: Conformers, matrices: Sequence[str]) -> Iterator[_Slice]:
    try:
        frames, atoms, found = _classify_arrays(group, matrices)
    except BadRecord as error:
        where = f"in the group {group.name}, " if group.name else ""
        yield _Slice(group, 1, 0, {}, where + error.args[0])
        return
    step = max(CHUNK_ATOMS // _rows_per_frame(atoms, matrices), 1)
    for start in range(0, frames, step):
        size = min(step, frames - start)
        fields = {
            key: _load_values(array[start : start + size])
            if by_frame
            else np.repeat(_load_values(array[()])[None], size, axis=0)
            for key, (array, by_frame) in found.items()
        }
        yield _Slice(group, size, atoms, fields)


def _classify_arrays(
    group: Conformers, matrices: Sequence[str]
) -> tuple[int, int, dict[Key, tuple[Any, bool]]]:
    """Return the numbers of frames and atoms, and each field's array and if it has a frame axis."""
    arrays = dict(group.arrays)
    position_name, element_name = first_of(POSITION_NAMES, arrays), first_of(ELEMENT_NAMES, arrays)
    if position_name is None or element_name is None:
        raise BadRecord(
            f"positions (one of {', '.join(POSITION_NAMES)}) and elements (one of "
            f"{', '.join(ELEMENT_NAMES)}) are needed, but the arrays are: {', '.join(arrays)}"
        )
    positions, elements = arrays.pop(position_name), arrays.pop(element_name)
    shape = positions.shape
    if len(shape) not in (2, 3) or shape[-1] != 3 or positions.dtype.kind not in "iuf":
        raise BadRecord(f"{position_name!r} must be [frames, atoms, 3] numbers, not {shape}")
    single, atoms = len(shape) == 2, shape[-2]
    frames = 1 if single else shape[0]
    if not 0 < atoms <= MAX_ATOMS:
        raise BadRecord(f"there are {atoms} atoms, and the limits are 1 and {MAX_ATOMS:,}")
    if elements.shape == (atoms, 1):
        elements = elements[()][:, 0]
    if elements.shape not in ((atoms,), (frames, atoms)):
        raise BadRecord(
            f"{element_name!r} has shape {elements.shape}, but there are {frames} frames of "
            f"{atoms} atoms"
        )
    found: dict[Key, tuple[Any, bool]] = {
        NUMBERS: (elements, len(elements.shape) == 2),
        POSITIONS: (positions, not single),
    }
    for name, array in arrays.items():
        lower, shape = name.lower(), array.shape
        by_frame = shape[:1] == (frames,) and (not single or shape == (1,))
        if (lower, shape) in (("cell", (3, 3)), ("pbc", (3,))):
            by_frame = False
        entry = shape[by_frame:]
        if name in matrices and array.dtype.kind in "biuf" and math.prod(entry) <= _MOST_VALUES:
            found[name,] = (array, by_frame)
            continue
        label = label_of_array(name)
        if (label and not (by_frame or single)) or (label == FORCES and entry != (atoms, 3)):
            raise BadRecord(
                f"{name!r} has shape {shape}, but there are {frames} frames of {atoms} atoms"
            )
        per_atom = array.dtype.kind not in "SUO" and is_per_atom_array(name, entry, atoms)
        most = _MOST_VALUES if by_frame or per_atom or single else _MOST_REPEATED
        if array.dtype.kind not in "biufSUO" or math.prod(entry) > most:
            group.left_out[name] = "its type or size fits neither a frame nor its atoms"
        elif (len(entry) > 1 and lower.endswith(_MATRICES)) or (
            per_atom and entry == (atoms, atoms) and atoms != 3
        ):
            group.left_out[name] = (
                "it is an N×N matrix, whose size follows the atoms; to keep it, give "
                + spell_matrices_option(name)
            )
        elif by_frame and entry[:1] == (atoms + 1,) and lower in _WITH_TOTALS:
            found["atoms", name] = (array[()][:, :-1], True)
            found[f"{name}_total",] = (array[()][:, -1], True)
        elif ("atoms", name) not in found:
            found[("atoms", name) if per_atom else (name,)] = (array, by_frame)
    return frames, atoms, found


def _load_values(array: Any) -> np.ndarray:
    array = np.asarray(array)
    if array.dtype.kind in "SUO":
        return text_column([plain_value(item) for item in array.ravel()]).reshape(array.shape)
    return array


def _join_slices(pieces: list[_Slice], done: int) -> Records:
    sizes = [piece.frames for piece in pieces]
    total = sum(sizes)
    chunk = Records(
        files=[pieces[0].group.file] * total,
        numbers=np.arange(done + 1, done + total + 1),
        lines=np.zeros(total, dtype=np.int64),
        counts={"atoms": np.repeat([piece.atoms for piece in pieces], sizes)},
        dialects=[piece.group.dialect for piece in pieces for _ in range(piece.frames)],
    )
    for (group, size, _, fields, fault), end in zip(pieces, np.cumsum(sizes), strict=True):
        frames = np.arange(end - size, end)
        if fault:
            chunk.reject(frames[0], fault)
            continue
        chunk.left_out |= group.left_out
        if group.name is not None and NAME not in fields:
            fields[NAME] = text_column([group.name] * size)
        fields[NUMBERS] = _atomic_numbers(fields[NUMBERS], frames, chunk)
        fields[POSITIONS] = fields[POSITIONS].astype(np.float64)
        for key, values in fields.items():
            held = np.ones(size, dtype=bool)
            if group.nan_is_absent and values.dtype.kind == "f" and key != POSITIONS:
                held = ~np.isnan(values.reshape(size, -1)).all(1)
                values = values[held]
            if values.shape[len(key) :] == (1,):
                values = values[..., 0]
            if key == PBC and values.ndim == 1:
                values = np.repeat(values[:, None], 3, axis=1)
            if len(key) == 2:
                values = values.reshape(len(values) * values.shape[1], *values.shape[2:])
            chunk.add(key, frames[held], values)
    return chunk


def _atomic_numbers(elements: np.ndarray, frames: np.ndarray, chunk: Records) -> np.ndarray:
    """Return [frames, atoms] atomic numbers, and reject the frames with an unknown element."""
    distinct, which = np.unique(elements, return_inverse=True)
    known = [atomic_number(str(element)) for element in distinct]
    numbers = np.array([-1 if n is None else n for n in known], dtype=np.int64)
    numbers = numbers[which].reshape(elements.shape)
    for frame, atom in np.argwhere(numbers < 0):
        chunk.reject(frames[frame], f"{elements[frame, atom]} is not an element")
    return numbers
