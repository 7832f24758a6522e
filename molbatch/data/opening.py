"""Whatever a user passes as molecules is opened here, as a dataset, a batch, or in place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, Unpack

import numpy as np
import torch
from ase import Atoms
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase

from molbatch.data.dataset import Dataset
from molbatch.data.sources import pack_molecules
from molbatch.errors import MolbatchError
from molbatch.io.objects import is_foreign
from molbatch.io.read import read_packed
from molbatch.options import ReadKeywords, ReadOptions
from molbatch.paths import PathLike, paths_in
from molbatch.ragged import Batch, KeyLike, Molecules, as_layout, like, pack, unbind
from molbatch.ragged.meta import RESERVED_KEY

Data: TypeAlias = Molecules | Dataset | Atoms | PathLike | Mapping[str, object] | Sequence[object]
"""Any layout, a dataset, files as for `mb.read`, or whatever `mb.stack` takes."""

Indexable: TypeAlias = Dataset | Batch | list[TensorDict]
"""Molecules that have a length, and of which `gather_molecules` can take a few."""


def as_dataset(source: Data, **reading: Unpack[ReadKeywords]) -> Dataset:
    """Return a dataset as it is, and anything else as a new one, which may be empty."""
    return source if isinstance(source, Dataset) and not reading else Dataset(source, **reading)


def open_dataset(source: Data, **reading: Unpack[ReadKeywords]) -> Dataset:
    """Return the source as a dataset, which must hold some molecules."""
    data = as_dataset(source, **reading)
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
    return pack_molecules(x), lambda out: out[0] if is_foreign(x) else like(out, x)


def open_in_place(x: Data) -> Indexable:
    """Return `x` ready for a look at a few molecules, without packing or copying a whole stack."""
    if isinstance(x, LazyStackedTensorDict):
        return unbind(x) or pack(x)
    return pack(x) if isinstance(x, Batch | TensorDictBase) else as_dataset(x)


def chunks_of(molecules: Indexable, keys: Sequence[KeyLike]) -> Iterable[Batch]:
    """Return some fields of all molecules as packed batches on the CPU, a dataset's in turn."""
    if isinstance(molecules, Dataset):
        return molecules.chunks(keys=keys)
    return [gather_molecules(molecules, range(len(molecules)), keys)]


def gather_molecules(
    molecules: Indexable, positions: Iterable[int], keys: Sequence[KeyLike] | None = None
) -> Batch:
    """Return the molecules at some positions as a packed batch, detached and on the CPU."""
    index = np.fromiter(positions, dtype=np.int64)
    if isinstance(molecules, Dataset):
        return molecules.gather(index, keys)
    if isinstance(molecules, Batch):
        batch = molecules if keys is None else molecules.only(keys)
        batch = batch.take(torch.from_numpy(index).to(batch.device))
    else:
        chosen = [molecules[position] for position in index]
        try:
            batch = pack(chosen) if keys is None else pack(chosen).only(keys)
        except MolbatchError:
            if keys is None:
                raise
            # A lazy stack can hold other fields that have no packed form.
            batch = pack([one.select(*keys, RESERVED_KEY, strict=False) for one in chosen])
    return batch.detach().to("cpu")
