"""Structures that are 2D or lack hydrogens: readable, but no input for a model."""

from __future__ import annotations

import torch
from torch import Tensor

from molbatch.geometry.structures import structure_error
from molbatch.ragged import Batch

MARKS = {"is_2d": "is a 2D drawing", "lacks_hydrogens": "lacks hydrogens"}


def marked(batch: Batch, mark: str) -> Tensor:
    """[B] whether each molecule carries a mark."""
    if (mark,) not in batch.fields:
        return torch.zeros(batch.size, dtype=torch.bool, device=batch.device)
    return batch.column(mark).bool()


def require_complete(batch: Batch) -> None:
    """Refuse structures that are marked as 2D or as lacking hydrogens."""
    for mark, fault in MARKS.items():
        if (mark,) in batch.fields and (found := marked(batch, mark).nonzero()).numel():
            raise structure_error(
                batch,
                int(found[0]),
                f"{fault}, so a model's numbers for it would mean nothing. Read it with "
                "repair=True (--repair) to add hydrogens and embed it in 3D, or leave it out.",
            )
