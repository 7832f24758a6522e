"""Working out from shapes how a group of npz or HDF5 arrays divides into frames and atoms."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from molbatch.io import array_names as names
from molbatch.io.named_matrices import spell_matrices_option
from molbatch.io.records import MAX_ATOMS, BadRecord
from molbatch.io.streams import MAX_RECORD_BYTES
from molbatch.keys import CELL, FORCES, NUMBERS, POSITIONS, Key
from molbatch.options import ReadOptions

_MATRICES = ("_indices", "hessian", "hessians", "matrix")
# COMP6 appends the molecule's total to these per-atom values.
_WITH_TOTALS = ("cm5", "hirshfeld", "hirdipole", "spindensities")
_OFFSETS = ("ptr", "indptr", "offsets")
_MOST_VALUES = MAX_RECORD_BYTES // 8
# The most values of an array without a frame axis that each frame gets a copy of.
_MOST_REPEATED = 64


@dataclass
class ArrayLayout:
    """The frames and fields of a group of arrays, which may stay on disk until they are sliced.

    Attributes:
        counts: [frames] atoms, with any padding.
        is_joined: Whether per-atom arrays hold all frames' rows end to end, with no frame axis.
        fields: Each field's array, and whether its first axis runs through the frames.
        levels: Whether each array has a row an atom, for those whose name or shape settles it.
        left_out, cautions: What to add to the report.
    """

    counts: np.ndarray
    is_joined: bool = False
    fields: dict[Key, tuple[Any, bool]] = field(default_factory=dict)
    levels: dict[str, bool] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)


def find_layout(
    arrays: Mapping[str, Any], options: ReadOptions, elsewhere: Callable[[str], bool | None]
) -> ArrayLayout:
    """Return the layout. `elsewhere` tells if other groups show an array to have a row an atom."""
    others = dict(arrays)
    shapes = {name: array.shape for name, array in arrays.items()}
    position_name = names.find_positions(arrays, options)
    element_name = names.find_elements(arrays, options)
    if position_name is None or element_name is None:
        raise BadRecord(names.describe_candidates(shapes, options))
    elements = others.pop(element_name)
    if len(elements.shape) > 1 and elements.shape[-1] == 1 < elements.shape[-2]:
        # A column of elements, unless these are frames of one atom each.
        is_column = arrays[position_name].shape[-2:] != (1, 3)
        elements = elements[()][..., 0] if is_column else elements
    positions = _as_vectors(others.pop(position_name, elements), math.prod(elements.shape[-1:]))
    shape = positions.shape
    if len(shape) not in (2, 3) or shape[-1] != 3 or positions.dtype.kind not in "iuf":
        raise BadRecord(f"{position_name!r} must be [frames, atoms, 3] numbers, not {shape}")
    single, atoms = len(shape) == 2, shape[-2]
    joined = _find_joined_counts(others, atoms) if single else None
    frames = 1 if single else shape[0]
    layout = ArrayLayout(np.broadcast_to(atoms, frames) if joined is None else joined)
    if not 0 < (most := atoms if joined is None else joined.max()) <= MAX_ATOMS:
        raise BadRecord(f"there are {most} atoms, and the limits are 1 and {MAX_ATOMS:,}")
    if elements.shape == (1, atoms) and (single or frames > 1):
        elements = elements[0]
    if elements.shape not in ((atoms,), (frames, atoms)):
        raise BadRecord(
            f"{element_name!r} has shape {elements.shape}, but there are {frames} frames of "
            f"{atoms} atoms"
        )
    layout.is_joined = joined is not None
    layout.fields[NUMBERS] = (elements, layout.is_joined or len(elements.shape) == 2)
    layout.fields[POSITIONS] = (positions, layout.is_joined or not single)
    cell_name = names.find_cell({name: shapes[name] for name in others}, options)
    for name, array in others.items():
        if name == cell_name:
            _add_cell(layout, array, (name,) if options.cell_key else CELL)
        elif layout.is_joined:
            _add_joined(layout, name, array, options)
        else:
            _add_stacked(layout, name, array, single, options, elsewhere)
    return layout


def _as_vectors(array: Any, atoms: int) -> Any:
    """Return [..., 3n] numbers as [..., n, 3], and any other array as it is."""
    is_flat = array.shape[-1:] == (3 * atoms,) and len(array.shape) <= 1 + (atoms > 1)
    return array[()].reshape(*array.shape[:-1], atoms, 3) if is_flat else array


def _find_joined_counts(arrays: dict[str, Any], rows: int) -> np.ndarray | None:
    """Return [frames] atoms if some array says that these rows are several frames end to end."""
    for name, array in arrays.items():
        if len(array.shape) != 1 or array.shape[0] < 2 or array.dtype.kind not in "iu":
            continue
        if name in _OFFSETS and array[0] == 0 and array[-1] == rows:
            counts = np.diff(arrays.pop(name)[()].astype(np.int64))
        elif names.ATOM_COUNTS.fullmatch(name) and array.shape[0] != rows:
            counts = array[()].astype(np.int64)
        else:
            continue
        if counts.sum() != rows or counts.min() < 1 or counts.max() > rows:
            raise BadRecord(f"{name!r} does not divide the {rows} atoms into frames")
        return counts
    return None


def _add_cell(layout: ArrayLayout, array: Any, key: Key) -> None:
    frames, shape = len(layout.counts), array.shape
    by_frame = len(shape) > 1 and shape != (3, 3) and shape[0] == frames
    if math.prod(shape[by_frame:]) > 9:
        raise BadRecord(f"the cell has shape {shape}, but there are {frames} frames")
    if key == CELL and shape[by_frame:] == (9,):
        array = array[()].reshape(*shape[:by_frame], 3, 3)
    layout.fields[key] = (array, by_frame)


def _add_joined(layout: ArrayLayout, name: str, array: Any, options: ReadOptions) -> None:
    frames, rows, shape = len(layout.counts), int(layout.counts.sum()), array.shape
    label = names.label_of_array(name, options)
    by_frame = shape[:1] == (frames,) and label != FORCES and (name, shape) != ("pbc", (3,))
    per_atom = shape[:1] == (rows,) and not by_frame
    if label and not (by_frame or per_atom):
        raise BadRecord(f"{name!r} has shape {shape}, but {frames} frames have {rows} atoms")
    most = _MOST_VALUES if by_frame or per_atom else _MOST_REPEATED
    if array.dtype.kind not in "biufSUO" or math.prod(shape[by_frame or per_atom :]) > most:
        layout.left_out[name] = "its type or size fits neither a frame nor its atoms"
    else:
        layout.fields.setdefault(
            ("atoms", name) if per_atom else (name,), (array, by_frame or per_atom)
        )


def _add_stacked(
    layout: ArrayLayout,
    name: str,
    array: Any,
    single: bool,
    options: ReadOptions,
    elsewhere: Callable[[str], bool | None],
) -> None:
    frames, found = len(layout.counts), layout.fields
    atoms = found[POSITIONS][0].shape[-2]
    label = names.label_of_array(name, options)
    array = _as_vectors(array, atoms) if label == FORCES else array
    lower, shape = name.lower(), array.shape
    by_frame = shape[:1] == (frames,) and (not single or shape == (1,))
    if (lower, shape) in (("cell", (3, 3)), ("pbc", (3,)), ("masses", (atoms,))):
        by_frame = False
    entry = shape[by_frame:]
    if name in options.matrices and array.dtype.kind in "biuf" and math.prod(entry) <= _MOST_VALUES:
        found[name,] = (array, by_frame)
        return
    if (label and not (by_frame or single)) or (label == FORCES and entry != (atoms, 3)):
        raise BadRecord(
            f"{name!r} has shape {shape}, but there are {frames} frames of {atoms} atoms"
        )
    is_matrix = len(entry) > 1 and lower.endswith(_MATRICES)
    per_atom: bool | None = False
    if array.dtype.kind not in "SUO" and entry[:1] == (atoms,):
        per_atom = names.is_per_atom_by_name(name, entry, options)
        if per_atom is None and (is_matrix or not names.could_be_tensor(entry)):
            per_atom = True
    if per_atom is not None:
        layout.levels[name] = per_atom
    elif (per_atom := elsewhere(name)) is None:
        per_atom = atoms != 3
        layout.cautions += [] if per_atom else [names.describe_unknown_level(name)]
    most = _MOST_VALUES if by_frame or per_atom or single else _MOST_REPEATED
    if array.dtype.kind not in "biufSUO" or math.prod(entry) > most:
        layout.left_out[name] = "its type or size fits neither a frame nor its atoms"
    elif is_matrix or (per_atom and entry == (atoms, atoms) and atoms != 3):
        layout.left_out[name] = (
            "it is an N×N matrix, whose size follows the atoms; to keep it, give "
            + spell_matrices_option(name)
        )
    elif by_frame and entry[:1] == (atoms + 1,) and lower in _WITH_TOTALS:
        found["atoms", name] = (array[()][:, :-1], True)
        found[f"{name}_total",] = (array[()][:, -1], True)
    elif ("atoms", name) not in found:
        found.setdefault(("atoms", name) if per_atom else (name,), (array, by_frame))
