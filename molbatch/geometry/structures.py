"""These functions tell whether a structure is periodic or filler, and how messages name it."""

from __future__ import annotations

import torch
from torch import Tensor

from molbatch.errors import MolbatchError, StructureError
from molbatch.keys import CELL, DATASET_INDEX, FILLER, NAME, PBC
from molbatch.ragged import Batch


def periodic_axes(batch: Batch) -> Tensor:
    """Return [B, 3] bool, which is all false for a structure without `pbc`.

    A single flag stands for all three axes. Any other shape counts as not periodic here, so that
    plots and the audit can go on; the neighbour search refuses it.
    """
    pbc = batch.fields.get(PBC)
    if isinstance(pbc, Tensor) and pbc.shape[1:] == (3,):
        return pbc.bool()
    if isinstance(pbc, Tensor) and pbc.ndim == 1:
        return pbc.bool().unsqueeze(1).expand(-1, 3)
    return torch.zeros(batch.size, 3, dtype=torch.bool, device=batch.device)


def is_periodic(batch: Batch) -> Tensor:
    """Return [B] whether each structure has a periodic axis."""
    return periodic_axes(batch).any(1)


def cell_volumes(batch: Batch) -> Tensor:
    """Return the [B] volumes of the cells in Å³."""
    a, b, c = batch.column(CELL).unbind(1)
    return (torch.linalg.cross(a, b) * c).sum(1).abs()


def find_real(batch: Batch) -> Tensor | None:
    """Return [B] false for a loader's filler molecules, or None if the batch marks none."""
    if FILLER not in batch.fields:
        return None
    filler = batch.fields[FILLER]
    if not isinstance(filler, Tensor) or filler.dtype != torch.bool or filler.ndim != 1:
        raise MolbatchError(
            "The field 'filler' marks the molecules that only pad a batch, so it must be true or "
            "false for each. If it means something else in your data, rename it."
        )
    return ~filler


def identify(batch: Batch, position: int) -> tuple[int, str | None]:
    """Return the number and the name that messages give the structure at a position in a batch.

    The number is its "dataset_index" if it has one, and else the position. So code
    that cuts a batch from larger data adds that field once, and every error below it is right.
    """
    index, names = batch.fields.get(DATASET_INDEX), batch.fields.get(NAME)
    numbered = isinstance(index, Tensor) and index.ndim == 1 and not index.is_floating_point()
    numbered = numbered and bool(batch.present(DATASET_INDEX)[position])
    name = None if names is None or isinstance(names, Tensor) else names[position]
    return int(batch.column(DATASET_INDEX)[position]) if numbered else position, name


def structure_error(batch: Batch, position: int, fault: str) -> StructureError:
    """Make the error for one structure. `fault` continues the sentence "Structure 3 (water)"."""
    return StructureError(position, *identify(batch, position), fault)
