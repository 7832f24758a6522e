"""Predictions for any amount of data, in order, beside the fields that it has."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Unpack, overload

import torch
from ase import Atoms
from tensordict import LazyStackedTensorDict, TensorDict
from torch import Tensor

from molbatch.checks import check_whole
from molbatch.data.dataset import Dataset
from molbatch.data.opening import Data, open_molecules
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.io.repair import require_complete
from molbatch.keys import DATASET_INDEX, Key
from molbatch.nn.committee import Committee, Models
from molbatch.nn.preparation import INPUT_KEYS, require_atoms
from molbatch.options import PredictOptions, ReadKeywords
from molbatch.paths import PathLike, paths_in
from molbatch.ragged import Batch, Molecules, SameLayout, join, reduce, show_key

PREFIX = PredictOptions.prefix
# A CPU is fastest on what fits its cache; a GPU needs more to be busy.
_ATOMS_ON_CPU, _ATOMS_ON_GPU = 1000, 10_000


class _Keywords(ReadKeywords, total=False):
    forces: bool | None
    stress: bool | None
    prefix: str
    max_atoms: int | None


@overload
def predict(model: Models, data: Dataset, **options: Unpack[_Keywords]) -> Dataset: ...
@overload
def predict(
    model: Models, data: PathLike | list[Any] | tuple[Any, ...], **options: Unpack[_Keywords]
) -> LazyStackedTensorDict: ...
@overload
def predict(
    model: Models, data: Atoms | dict[Any, Any], **options: Unpack[_Keywords]
) -> TensorDict: ...
@overload
def predict(model: Models, data: SameLayout, **options: Unpack[_Keywords]) -> SameLayout: ...
def predict(
    model: Models,
    data: Data,
    *,
    forces: bool | None = None,
    stress: bool | None = None,
    prefix: str = PREFIX,
    max_atoms: int | None = None,
    **reading: Unpack[ReadKeywords],
) -> Molecules | Dataset:
    """Return `data` with "predicted_energy", ("atoms", "predicted_forces") and so on added.

    Args:
        model: A model or the path of one. Several give their mean, and their standard deviation
            as "predicted_energy_std" and so on.
        data: Any layout or a `Dataset`, which give the same back; or `ase.Atoms` or a source as
            for `mb.read`, which give the lazy layout. It is left unchanged.
        forces: Whether to compute forces. By default, if the model has an energy.
        stress: Whether to compute stress. By default, with forces, for what is periodic.
        prefix: Starts each new field's name. A name that the data already has is an error.
        max_atoms: The most atoms to compute at once. A larger structure goes alone.
        **reading: Options as for `mb.read`, when `data` is a source.
    """
    committee = Committee(model)
    if reading and not paths_in(data):
        raise MolbatchError(
            f"mb.predict has no option {next(iter(reading))!r} for molecules that are read already."
        )
    batch, give_back = open_molecules(data, **reading)
    [result] = predict_chunks(
        committee, [batch], forces=forces, stress=stress, prefix=prefix, max_atoms=max_atoms
    )
    return give_back(result)


def predict_chunks(
    committee: Committee,
    chunks: Iterable[Batch],
    *,
    forces: bool | None = None,
    stress: bool | None = None,
    prefix: str = PREFIX,
    max_atoms: int | None = None,
) -> Iterator[Batch]:
    """Yield each chunk with its predictions added, as `predict` does."""
    max_atoms = atom_budget(committee, max_atoms)
    if not isinstance(prefix, str):
        raise MolbatchError(f"The prefix must be text, such as {PREFIX!r}, not {prefix!r}.")
    done = 0
    for chunk in chunks:
        if chunk.size:
            require_atoms(chunk.fields)
        numbers = torch.arange(done, done + chunk.size, device=chunk.device)
        numbered, done = chunk.with_fields({DATASET_INDEX: numbers}), done + chunk.size
        require_complete(numbered)
        warn_of_unread_state(chunk)
        inputs, results = numbered.only(INPUT_KEYS), []
        for part in split_by_atoms(inputs, max_atoms) if chunk.size else [inputs]:
            results.append(committee(part, forces, stress))
            _require_new(chunk, results[-1], prefix)
        yield _add_predictions(chunk, join(results), prefix)


def warn_of_unread_state(batch: Batch) -> None:
    """Name a charge or spin that is given only as ASE keeps them, where no model looks."""
    hints = {}
    if _holds_numbers(batch, ("atoms", "initial_charges")):
        total = reduce(batch, batch.column(("atoms", "initial_charges")).double(), "sum")
        hints["charge", "the sum of ('atoms', 'initial_charges')", 0] = total.abs() > 0.5
    if _holds_numbers(batch, ("spin",)):
        spin = batch.column("spin")
        hints["multiplicity", "'spin'", 1] = (spin != 0) & (spin != 1) & batch.present("spin")
    for (name, source, default), differs in hints.items():
        if (differs & ~batch.present(name)).any():
            warnings.warn(
                f"Structures without the field {name!r} are computed with {name} {default}, "
                f"though {source} says otherwise for some. Set {name!r} to use it.",
                MolbatchWarning,
                stacklevel=4,
            )


def _holds_numbers(batch: Batch, key: Key) -> bool:
    column = batch.fields.get(key)
    return isinstance(column, Tensor) and column.ndim == 1


def atom_budget(committee: Committee, max_atoms: int | None) -> int:
    """Return the most atoms to compute at once: `max_atoms`, or what suits the device."""
    if max_atoms is None:
        return _ATOMS_ON_CPU if committee.members[0].device.type == "cpu" else _ATOMS_ON_GPU
    return check_whole("max_atoms", max_atoms)


def end_of_fit(offsets: Tensor, start: int, room: int) -> int:
    """Return where the molecules from `start` on that fit in `room` atoms end."""
    return max(int(torch.searchsorted(offsets, offsets[start] + room, right=True)) - 1, start)


def split_by_atoms(batch: Batch, max_atoms: int) -> Iterator[Batch]:
    """Yield consecutive molecules, at most `max_atoms` at a time. A larger one goes alone."""
    start = 0
    while start < batch.size:
        stop = max(end_of_fit(batch.level_offsets("atoms"), start, max_atoms), start + 1)
        yield batch.take(torch.arange(start, stop, device=batch.device))
        start = stop


def _add_prefix(key: Key, prefix: str) -> Key:
    return (*key[:-1], prefix + key[-1])


def _require_new(chunk: Batch, result: Batch, prefix: str) -> None:
    for key in result.fields:
        if _add_prefix(key, prefix) in chunk:
            raise MolbatchError(
                f"The data already has {show_key(_add_prefix(key, prefix))}, and predictions never "
                "replace a field. Choose another prefix, as in prefix='new_' (--prefix new_)."
            )


def _add_predictions(chunk: Batch, result: Batch, prefix: str) -> Batch:
    units = {_add_prefix(key, prefix): unit for key, unit in result.meta.units.items()}
    return chunk.with_fields(
        {_add_prefix(key, prefix): column for key, column in result.fields.items()},
        offsets={} if "atoms" in chunk.offsets else result.offsets,
        presence={
            _add_prefix(key, prefix): held
            for key, held in result.presence.items()
            if key in result.fields
        },
        meta=replace(chunk.meta, units={**chunk.meta.units, **units}),
    )
