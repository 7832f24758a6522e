"""A neighbour list with a skin, which moving structures can reuse for many steps."""

from __future__ import annotations

import functools
from dataclasses import replace

import torch
from torch import Tensor

from molbatch.geometry.neighbors import neighbors
from molbatch.geometry.structures import periodic_axes
from molbatch.keys import CELL, PAIR_I, PAIR_J, PAIR_KEYS, PAIR_SHIFT, POSITIONS
from molbatch.ragged import Batch

# A skin does not outlast this strain, and so neither does what was planned for the old cell.
_MOST_STRAIN = 0.1


class NeighborSkin:
    """These are a batch's pairs out to `cutoff + width` Å, on its device.

    They include all pairs within `cutoff` for as long as `wear` is at most `width`. That presumes
    the same numbers of atoms and the same periodic axes. The batch's tensors are kept, and must
    not be changed.

    Args:
        ordered: Whether to sort the pairs by i, j and shift. Sums over those within the cutoff
            then round alike, whenever the search took place.

    Attributes:
        batch: The structures at the time of the search, with the pairs.
    """

    def __init__(self, batch: Batch, cutoff: float, width: float, ordered: bool = False) -> None:
        self.cutoff, self.width = cutoff, width
        self.batch = neighbors(batch, cutoff + width)
        if ordered:
            order = _sort_pairs(self.batch)
            self.batch = self.batch.with_fields({k: self.batch.column(k)[order] for k in PAIR_KEYS})

    def covers(self, batch: Batch) -> bool:
        """Return whether no pair is missing, now that the structures have moved to `batch`."""
        cell = batch.column(CELL) if CELL in batch.fields else None
        return float(self.wear(batch.column(POSITIONS), cell)) <= self.width

    def wear(self, positions: Tensor, cell: Tensor | None = None) -> Tensor:
        """Return a [...] bound in Å on how far any pair has come into the skin from outside.

        Args:
            positions: [..., n, 3] one geometry of the structures, or several.
            cell: [B, 3, 3], if it may have changed.
        """
        then = self.batch.column(POSITIONS)
        if not len(then):
            return positions.new_zeros(positions.shape[:-2])
        if cell is None or cell is self.batch.fields.get(CELL):
            return 2 * (positions - then).norm(dim=-1).amax(-1)
        strain, ids = self._dual @ (cell - self.batch.column(CELL)), self.batch.batch_ids()
        # A strain carries the atoms along, and by Gershgorin's theorem shortens no pair by more.
        length = max(self.cutoff + self.width, self.width / _MOST_STRAIN)
        shrinkage = (strain + strain.mT).abs().sum(2).amax(1) * (length / 2)
        carried = then + (then.unsqueeze(2) * strain[ids]).sum(1)
        return (2 * (positions - carried).norm(dim=-1) + shrinkage[ids]).amax(-1)

    def add_pairs(self, batch: Batch, places: Tensor | None = None) -> Batch:
        """Return `batch` with all the pairs, or with those within the cutoff, at `places`."""
        pairs = {key: self.batch.column(key) for key in PAIR_KEYS}
        # A cutoff above a model's makes it drop the pairs that are too long.
        offsets, cutoff = self.batch.offsets["pairs"], self.cutoff + self.width
        if places is not None:
            pairs = {key: column.index_select(0, places) for key, column in pairs.items()}
            offsets, cutoff = torch.searchsorted(places, offsets), self.cutoff
        meta = replace(batch.meta, cutoff=cutoff)
        return batch.with_fields(pairs, offsets={"pairs": offsets}, meta=meta)

    @functools.cached_property
    def _dual(self) -> Tensor:
        """These [B, 3, 3] take a change of the cells to the strain of their periodic axes."""
        periodic = periodic_axes(self.batch).unsqueeze(2)
        axes = self.batch.column(CELL) * periodic
        gram = axes @ axes.mT + torch.diag_embed(~periodic.squeeze(2))
        return torch.linalg.solve_ex(gram, axes).result.mT


def _sort_pairs(batch: Batch) -> Tensor:
    """Return the [P] order of a batch's pairs by i, then j, then shift."""
    a, b, c = batch.column(PAIR_SHIFT).long().unbind(1)
    order = (((a << 20) + b << 20) + c).argsort(stable=True)
    atoms = batch.column(PAIR_I) * batch.rows() + batch.column(PAIR_J)
    return order[atoms[order].argsort(stable=True)]
