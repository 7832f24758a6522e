"""Cells under the key that the user names, in the forms in which files give them."""

from __future__ import annotations

import numpy as np
from ase.geometry import cellpar_to_cell

from molbatch.io.records import BadRecord, Records
from molbatch.keys import CELL, PBC


def as_cells(values: np.ndarray) -> np.ndarray:
    """Return [B, 3, 3] cells from 9 components, 3 lengths, or lengths and angles in degrees."""
    if values.dtype.kind not in "iuf" or values[0].size not in (3, 6, 9):
        raise BadRecord("must be 9 numbers, 3 lengths, or 3 lengths and 3 angles")
    values = values.reshape(len(values), -1).astype(np.float64)
    if values.shape[1] == 3:
        return values[:, :, None] * np.eye(3)
    if values.shape[1] == 9:
        return values.reshape(-1, 3, 3)
    angles = values[:, 3:]
    total = angles.sum(1)
    # Bounds of a box, or angles in radians, are six numbers too.
    if not ((angles.min(1) > 10) & (2 * angles.max(1) < total) & (total < 360)).all():
        raise BadRecord("must end in the three angles of a cell, in degrees")
    return np.array([cellpar_to_cell(row) for row in values])


def move_cell(chunk: Records, name: str | None) -> None:
    """Make the field of this name the cell, in place, or else reject its frames."""
    if name is None or "cell_key" in chunk.used_options:
        return
    # Readers put a key "cell" aside if their format has its own place for the cell.
    keys = [key for key in ((f"original_{name}",), (name,)) if key in chunk.parts]
    if not keys and name.lower() not in ("", "none"):
        return
    chunk.used_options.add("cell_key")
    parts = chunk.parts.pop(keys[0]) if keys else []
    old = [part for part in chunk.parts.pop(CELL, []) if part.values.any()]
    if old:
        chunk.parts["original_cell",] = old
        chunk.cautions.append("Renamed 'cell' to 'original_cell'.")
    # ASE gives a structure that has no cell a pbc that is all false.
    if not keys or not (old or any(part.values.any() for part in chunk.parts.get(PBC, []))):
        chunk.parts.pop(PBC, None)
    for part in parts:
        try:
            if not part.missing:
                chunk.add(CELL, part.frames, as_cells(part.values))
        except BadRecord as error:
            for frame in part.frames:
                chunk.reject(frame, f"the cell {name!r} {error.args[0]}")
