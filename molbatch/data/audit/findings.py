"""What the checks report, and what they share."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from ase import units
from torch import Tensor

from molbatch.keys import NUMBERS, Key
from molbatch.ragged import Batch

# What one eV reads as in each unit.
ONE_EV_IN = {
    "hartree": 1 / units.Hartree,
    "rydberg": 1 / units.Rydberg,
    "kcal/mol": units.mol / units.kcal,
    "kJ/mol": units.mol / units.kJ,
    "meV": 1000.0,
}


@dataclass(frozen=True)
class Finding:
    """One kind of fault.

    Attributes:
        check: The check's name, such as "overlap".
        message: What is wrong, and the way out.
        frames: The positions in the dataset of all frames at fault, in order.
        same_as: For duplicates, the position of what each frame repeats.
    """

    check: str
    message: str
    frames: list[int]
    same_as: list[int] = field(default_factory=list)

    def __str__(self) -> str:
        shown = [str(frame) for frame in self.frames[:10]]
        if self.same_as:
            shown = [f"{a} = {b}" for a, b in zip(shown, self.same_as, strict=False)]
        count = len(self.frames)
        listed = ", ".join(shown) + ", ..." * (count > len(shown))
        return f"{self.check}: {count} frame{'s' * (count != 1)} ({listed}). {self.message}"


def found(check: str, frames: np.ndarray, message: str) -> list[Finding]:
    return [Finding(check, message, np.unique(frames).tolist())] if len(frames) else []


def per_frame(batch: Batch, values: Tensor, how: str) -> Tensor:
    """[B] "sum", "mean", "amax" or "amin" of a value for each atom; 0 without atoms."""
    out = values.new_zeros(batch.size)
    return out.scatter_reduce(0, batch.batch_ids(), values, how, include_self=False)


def holds(batch: Batch, key: Key, shape: tuple[int, ...]) -> bool:
    column = batch.fields.get(key)
    return isinstance(column, Tensor) and column.shape[1:] == shape


def periodic_vectors(batch: Batch) -> Tensor:
    """[B, 3, 3] the cell, with zero rows along axes that are not periodic."""
    if not holds(batch, ("cell",), (3, 3)):
        return torch.zeros(batch.size, 3, 3, dtype=torch.float64)
    return batch.column("cell").double() * periodic_axes(batch).unsqueeze(2)


def periodic_axes(batch: Batch) -> Tensor:
    """[B, 3] bool."""
    if holds(batch, ("pbc",), (3,)) or holds(batch, ("pbc",), ()):
        return batch.column("pbc").bool().reshape(batch.size, -1).expand(-1, 3)
    return torch.zeros(batch.size, 3, dtype=torch.bool)


def species_ids(batch: Batch) -> np.ndarray:
    """[B] int64 hash of formula, charge, multiplicity and the number of periodic axes."""
    codes = np.random.PCG64(0).random_raw(128).view(np.int64)
    ids = per_frame(batch, torch.from_numpy(codes)[batch.column(NUMBERS).long()], "sum").numpy()
    ids = ids + codes[-1] * periodic_axes(batch).sum(1).numpy()
    for code, key, usual in ((codes[-2], ("charge",), 0), (codes[-3], ("multiplicity",), 1)):
        if holds(batch, key, ()):
            value = torch.where(batch.present(key), batch.column(key).double() - usual, 0)
            ids = ids + code * (100 * value).nan_to_num().round().long().numpy()
    return ids
