"""The level of atom-by-atom matrices has n² packed rows for n atoms, one row after another."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.ragged.meta import MATRICES

if TYPE_CHECKING:
    from molbatch.ragged.batch import Batch


def entry_atoms(batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the [sum n²] row atom and column atom of each entry, counted within the molecule."""
    ids = batch.batch_ids(MATRICES)
    place = torch.arange(len(ids), device=ids.device) - batch.offsets[MATRICES][ids]
    atoms = batch.counts()[ids]
    return place // atoms, place % atoms


def as_square(rows: Tensor) -> Tensor:
    """View one molecule's [n², ...] rows as [n, n, ...]."""
    atoms = math.isqrt(len(rows))
    return rows.reshape(atoms, atoms, *rows.shape[1:])


def square_mask(atoms: Tensor, held: Tensor) -> Tensor:
    """Return the [B, N, N] mask, from the atoms' [B, N] one and [B] who has the level."""
    return atoms.unsqueeze(-1) & (atoms & held.unsqueeze(-1)).unsqueeze(-2)


def check_square(batch: Batch) -> None:
    """Refuse matrices that do not have a row and a column for each atom of their molecule."""
    counts, atoms = batch.counts(MATRICES), batch.counts()
    if not counts.is_meta and (wrong := (counts != atoms**2) & batch.present(MATRICES)).any():
        position = int(wrong.nonzero()[0])
        raise matrix_size_error(position, int(atoms[position]), int(counts[position]))


def matrix_size_error(position: int, n: int, entries: int) -> MolbatchError:
    return MolbatchError(
        f"Molecule {position} has {n} atoms, so its matrices must be [{n}, {n}, ...], but they "
        f"have {entries} entries. Reshape a [3n, 3n] Hessian with "
        "h.view(n, 3, n, 3).transpose(1, 2), and cut atoms with mb.select."
    )
