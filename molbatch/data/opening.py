"""From whatever a user passes to a dataset or a packed batch."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, Unpack

import torch
from ase import Atoms

from molbatch.data.dataset import Dataset
from molbatch.data.origins import packed
from molbatch.errors import MolbatchError
from molbatch.io.read import read_packed
from molbatch.options import ReadKeywords, ReadOptions
from molbatch.paths import paths_in
from molbatch.ragged import Batch, Molecules, as_layout, like

Data: TypeAlias = (
    Molecules | Dataset | Atoms | str | os.PathLike[str] | Mapping[str, object] | Sequence[object]
)
"""Any layout, a dataset, files as for `mb.read`, or whatever `mb.stack` takes."""


def open_dataset(source: Data, **reading: Unpack[ReadKeywords]) -> Dataset:
    """Return the source as a dataset, which must hold some molecules."""
    data = source if isinstance(source, Dataset) and not reading else Dataset(source, **reading)
    if not len(data):
        raise MolbatchError("The data holds no molecules. Check the source and its filters.")
    return data


def open_molecules(
    x: Data, **reading: Unpack[ReadKeywords]
) -> tuple[Batch, Callable[[Batch], Any]]:
    """Return `x` as a packed batch, and the function that gives a result in the kind of `x`."""
    if paths_in(x):
        return read_packed(x, ReadOptions.of(**reading)), lambda out: as_layout(out, "lazy")
    if isinstance(x, Dataset):
        return x.gather(torch.arange(len(x))), Dataset
    if hasattr(x, "get_positions") or hasattr(x, "GetNumAtoms"):
        return packed(x), lambda out: out[0]
    return packed(x), lambda out: like(out, x)
