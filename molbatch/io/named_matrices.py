"""Atom-by-atom matrices in files: finding those that the user named, and laying them out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from molbatch.errors import MolbatchError
from molbatch.io.records import BadRecord, Records
from molbatch.keys import NUMBERS, POSITIONS, Key
from molbatch.ragged.meta import MATRICES, Meta

_HESSIAN_NAMES = ("hessian", "hessians", "force_constants")
# A Hessian from finite differences is symmetric to about this share of its largest entry.
_ASYMMETRY = 0.01


def move_matrices(chunk: Records, names: Sequence[str]) -> None:
    """Move the named fields into the level "matrices", in place, or else reject their frames."""
    atoms = chunk.counts["atoms"]
    for name in names:
        key, found = (MATRICES, name), {}
        restored = {frame for part in chunk.parts.get(key, ()) for frame in part.frames.tolist()}
        for frame, values in _pop_values(chunk, name):
            try:
                if frame in found or frame in restored:
                    raise BadRecord("is given twice")
                found[frame] = _as_rows(values, int(atoms[frame]))
            except BadRecord as error:
                chunk.reject(frame, f"the matrix {name!r} {error.args[0]}")
        if not found:
            continue
        if MATRICES in chunk.counts and not chunk.meta.square:
            raise MolbatchError(
                f"{chunk.files[0]} has a level {MATRICES!r} that is not atom by atom, so the "
                f"matrix {name!r} cannot go there. Rename that level."
            )
        frames = sorted(found)
        chunk.meta = chunk.meta.declare_square()
        chunk.counts.setdefault(MATRICES, np.full(len(chunk), -1))[frames] = atoms[frames] ** 2
        chunk.add_each(key, frames, map(found.get, frames))


def _pop_values(chunk: Records, name: str) -> Iterator[tuple[int, np.ndarray]]:
    """Take a field out of the chunk, be it of frames or of atoms, and yield each frame's values."""
    for part in chunk.parts.pop((name,), ()):
        if not part.missing:
            yield from zip(part.frames.tolist(), map(np.asarray, part.values), strict=True)
    if ("atoms", name) in (NUMBERS, POSITIONS):  # They have a matrix's shape for 1 or 3 atoms.
        return
    for part in chunk.parts.pop(("atoms", name), ()):
        ends = np.cumsum(chunk.counts["atoms"][part.frames])
        yield from zip(part.frames.tolist(), np.split(part.values, ends[:-1]), strict=True)


def _as_rows(values: np.ndarray, n: int) -> np.ndarray:
    """Return the matrix of a molecule of n atoms as [n², ...] rows."""
    if values.dtype.kind not in "biuf":
        raise BadRecord("must be an array of numbers")
    shape, is_flat = values.shape, values.ndim < 2
    readings = []
    if shape[:2] == (n, n) or (is_flat and values.size == n * n):
        readings.append(values.reshape(n, n, *shape[2:]))
    elif is_flat and values.size == 9 * n * n:
        readings.append(values.reshape(n, n, 3, 3))
    if shape in ((3 * n, 3 * n), (n, 3, n, 3), (9 * n * n,)):
        readings.append(values.reshape(n, 3, n, 3).swapaxes(1, 2))
    if not readings:
        raise BadRecord(
            f"has shape {list(shape)}, but for {n} atoms it must be [{n}, {n}, ...], "
            f"[{3 * n}, {3 * n}] or [{n}, 3, {n}, 3]"
        )
    if len(readings) == 2 and not np.array_equal(readings[0], readings[1], equal_nan=True):
        readings = list(filter(_is_symmetric, readings))
        if len(readings) != 1:
            raise BadRecord(
                f"has shape {list(shape)}, which could be [n, n, 3, 3] or [n, 3, n, 3], and its "
                f"symmetry does not show which. Save it as [{3 * n}, {3 * n}]"
            )
    return readings[0].reshape(n * n, *readings[0].shape[2:])


def _is_symmetric(blocks: np.ndarray) -> bool:
    """Return whether [n, n, 3, 3] blocks make a symmetric [3n, 3n] matrix."""
    blocks = blocks.astype(np.float64)
    asymmetry = np.abs(blocks - blocks.transpose(1, 0, 3, 2)).max()
    return bool(asymmetry <= _ASYMMETRY * np.abs(blocks).max())


def is_hessian(key: Key, meta: Meta) -> bool:
    """Return whether a field is a matrix whose name shows it to be an energy per length squared."""
    name = key[-1].lower()
    return meta.is_square(key[0]) and name.endswith(_HESSIAN_NAMES) and "weighted" not in name


def spell_matrices_option(name: str) -> str:
    """Return the option that keeps a matrix, as it is typed in Python and on the command line."""
    return f'matrices=["{name}"] (--matrices {name})'
