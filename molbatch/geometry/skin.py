"""A neighbour list with a skin, which one moving structure can reuse for many steps."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from molbatch.geometry.neighbors import neighbors
from molbatch.keys import CELL, PBC, POSITIONS
from molbatch.ragged import Batch


class _Geometry(NamedTuple):
    """A geometry is [n, 3] positions and, if any axis is periodic, a [3, 3] cell and [3] axes."""

    positions: np.ndarray
    cell: np.ndarray | None
    pbc: list[bool] | None


class NeighborSkin:
    """Pairs are found out to `cutoff + skin` Å, and found again only if some may be missing."""

    def __init__(self, cutoff: float, skin: float) -> None:
        self.cutoff, self.skin = cutoff, skin
        self._last_search: tuple[_Geometry, Batch] | None = None

    def add_pairs(self, structure: Batch, device: torch.device) -> Batch:
        """Return a batch of one structure on `device`, with at least the pairs within the cutoff.

        `structure` is on the CPU, so that a GPU never waits for the decision to search. Its
        tensors are kept, and must not be changed afterwards.
        """
        now = _geometry_of(structure)
        if structure.device != device:
            structure = structure.to(device)
        if self._last_search is None or not self._is_complete(self._last_search[0], now):
            pairs = neighbors(structure, self.cutoff + self.skin).only(["pairs"])
            # Any cutoff above a model's makes it drop the pairs that are too long.
            meta = replace(pairs.meta, cutoff=math.nextafter(self.cutoff, math.inf))
            self._last_search = now, pairs.with_fields({}, meta=meta)
        return self._last_search[1].with_fields(structure.fields, offsets=structure.offsets)

    def _is_complete(self, then: _Geometry, now: _Geometry) -> bool:
        """Return whether each pair within the cutoff `now` was within cutoff + skin `then`."""
        if not 0 < len(now.positions) == len(then.positions) or now.pbc != then.pbc:
            return False
        reach, expected = self.cutoff + self.skin, then.positions
        if now.cell is not None and then.cell is not None and (now.cell != then.cell).any():
            if not np.isfinite([now.cell, then.cell]).all() or not np.linalg.det(then.cell):
                return False
            # A strained cell carries the atoms along, and shortens no pair by more than this.
            deformation = np.linalg.solve(then.cell, now.cell)
            reach *= np.linalg.svd(deformation, compute_uv=False).min()
            expected = expected @ deformation
        furthest = math.sqrt(np.square(now.positions - expected).sum(1).max())
        return 2 * furthest <= reach - self.cutoff


def _geometry_of(structure: Batch) -> _Geometry:
    positions = structure.column(POSITIONS).numpy()
    if PBC not in structure.fields:
        return _Geometry(positions, None, None)
    return _Geometry(positions, structure.column(CELL).numpy()[0], *structure.column(PBC).tolist())
