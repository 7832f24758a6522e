"""Giving labels and other standard fields their level and shape, record by record."""

from __future__ import annotations

import numpy as np

from molbatch.io.field_types import as_text
from molbatch.io.names import PER_ATOM_ENDINGS, quantity_of
from molbatch.io.records import Part, Records
from molbatch.keys import Key
from molbatch.options import ReadOptions

_SHAPES = {"energy": (), "forces": (3,), "gradient": (3,), "stress": (3, 3), "virial": (3, 3)}
_GEOMETRY: dict[Key, tuple[int, ...]] = {("cell",): (3, 3), ("pbc",): (3,)}
_VOIGT = [0, 5, 4, 5, 1, 3, 4, 3, 2]


def shape_labels(chunk: Records, options: ReadOptions) -> None:
    """Give labels their level and shape, in place. A frame where that fails is a bad record."""
    atoms = chunk.counts["atoms"]
    shaped: dict[Key, list[Part]] = {}
    for key, parts in chunk.parts.items():
        quantity = quantity_of(key, options)
        for part in parts:
            pieces = [(key, part)]
            if key in _GEOMETRY and (
                part.kind not in "bif" or part.values.shape[1:] != _GEOMETRY[key]
            ):
                pieces = [((f"original_{key[0]}",), part)]
                chunk.cautions.append(f"Renamed {key[0]!r} to 'original_{key[0]}'.")
            elif key == ("name",):
                pieces = [(key, as_text(part))]
            if len(key) == 1 and part.kind in "if" and part.values.ndim > 1:
                vectors = quantity in ("forces", "gradient")
                if vectors or (not quantity and key[0].lower().endswith(PER_ATOM_ENDINGS)):
                    pieces = _moved_to_atoms(key, part, atoms, vectors)
            for new_key, piece in pieces:
                # A lone number called "force" or "stress" is some other quantity.
                if quantity and (quantity == "energy" or _may_be_tensor(new_key, piece, options)):
                    if label := _as_label(new_key, piece, quantity, chunk):
                        shaped.setdefault(new_key, []).append(label)
                elif len(piece.frames):
                    shaped.setdefault(new_key, []).append(piece)
    chunk.parts = shaped


def _may_be_tensor(key: Key, part: Part, options: ReadOptions) -> bool:
    named = quantity_of(key, options) != quantity_of(key, ReadOptions())
    return named or len(key) > 1 or part.values.ndim > 1 or part.kind in "O-"


def _moved_to_atoms(
    key: Key, part: Part, atoms: np.ndarray, vectors: bool
) -> list[tuple[Key, Part]]:
    values = part.values
    if values.ndim == 2 and values.shape[1] % 3 == 0 and (vectors or "force" in key[0].lower()):
        values = values.reshape(len(values), values.shape[1] // 3, 3)
    fits = atoms[part.frames] == values.shape[1]
    rows = values[fits].reshape(int(fits.sum()) * values.shape[1], *values.shape[2:])
    return [
        (("atoms", *key), Part(part.frames[fits], rows)),
        (key, Part(part.frames[~fits], part.values[~fits])),
    ]


def _as_label(key: Key, part: Part, quantity: str, chunk: Records) -> Part | None:
    values, shape = part.values, _SHAPES[quantity]
    if part.missing or not len(part.frames):
        return None
    size = int(np.prod(values.shape[1:]))
    if part.kind in "if" and (len(key) == 2) == (shape == (3,)):
        if shape == (3, 3) and size == 6:
            values, size = values.reshape(-1, 6)[:, _VOIGT], 9
        if size == np.prod(shape):
            return Part(part.frames, values.reshape(-1, *shape).astype(np.float64, copy=False))
    wanted = {(): "one number", (3,): "3 numbers an atom", (3, 3): "6 or 9 numbers"}[shape]
    for position, frame in enumerate(part.frames):
        found = f"{size} values"
        if len(key) == 1 and values.ndim == 1:
            found = f"{values[position : position + 1].tolist()[0]!r:.60}"
        reason = f"the {quantity} {key[-1]!r} must be {wanted}, not {found}"
        chunk.reject(frame, f'{reason} ({quantity}_key="none" takes no {quantity})')
    return None
