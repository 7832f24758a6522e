"""Predictions for any amount of data, in order, beside the fields that it has."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack, overload

import numpy as np
import torch
from ase import Atoms
from tensordict import LazyStackedTensorDict, TensorDict
from torch import nn

from molbatch.checks import check_choice
from molbatch.data.dataset import Dataset
from molbatch.data.labelling.frames import ERROR
from molbatch.data.labelling.job import Labelling
from molbatch.data.labelling.teachers import open_teacher
from molbatch.data.opening import Data, open_dataset, open_molecules
from molbatch.data.prefixes import add_prefix, add_with_prefix, check_prefix, require_new
from molbatch.errors import MolbatchError, MolbatchWarning, StructureError
from molbatch.io.electronic_state import warn_of_unread_state
from molbatch.io.formats import format_of_filename, look_up_format
from molbatch.io.formats.smiles import CSV, SMILES
from molbatch.keys import DATASET_INDEX
from molbatch.nn.committee import Committee, Models, find_teacher, share_cores
from molbatch.nn.memory_budget import MemoryBudget
from molbatch.nn.potential import Potential
from molbatch.nn.preparation import require_atoms
from molbatch.nn.targets import Kinds, parse_targets
from molbatch.nn.uncertainty import estimate_uncertainty, has_uncertainty
from molbatch.nn.wrapped import linked_model, wrap_module
from molbatch.options import PredictOptions, ReadKeywords
from molbatch.paths import PathLike, as_path, paths_in
from molbatch.ragged import Batch, Molecules, SameLayout, join, offsets_of, show_key
from molbatch.ragged.columns import blank_rows
from molbatch.store.writer import write_store

PREFIX = PredictOptions.prefix


class ModuleKeywords(ReadKeywords, total=False):
    """These say how to call a module that molbatch has not trained, and how to read its data."""

    layout: str | None
    cutoff: float | None


class _Keywords(ModuleKeywords, total=False):
    targets: Kinds | Sequence[str] | None
    fidelity: str | None
    forces: bool | None
    stress: bool | None
    prefix: str
    max_atoms: int | None
    workers: int
    scheduler: str | None
    progress: bool


@overload
def predict(
    model: Models,
    data: Data,
    *,
    out: PathLike,
    overwrite: bool = False,
    **options: Unpack[_Keywords],
) -> Dataset: ...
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
    fidelity: str | None = None,
    layout: str | None = None,
    cutoff: float | None = None,
    targets: Kinds | Sequence[str] | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    workers: int = 1,
    scheduler: str | None = None,
    progress: bool = False,
    **reading: Unpack[ReadKeywords],
) -> Molecules | Dataset:
    """Return `data` with "predicted_energy", ("atoms", "predicted_forces") and so on added.

    Args:
        model: A model, any `nn.Module` or the path of a model. Several give their mean, and their
            standard deviation as "predicted_energy_std" and so on. A model with an uncertainty
            adds "predicted_uncertainty" and ("atoms", "predicted_uncertainties"). Or an ASE
            calculator, "xtb" or "mmff", whose failed calculations are skipped unless
            `on_error="raise"`.
        data: Any layout or a `Dataset`, which give the same back; or `ase.Atoms` or a source as
            for `mb.read`, which give the lazy layout. It is left unchanged.
        forces: Whether to compute forces. By default, if the model has an energy.
        stress: Whether to compute stress. By default, with forces, for what is periodic.
        prefix: Starts each new field's name. A name that the data already has is an error.
        max_atoms: The most atoms to compute at once; by default, what suits their pairs and the
            free memory. A larger structure goes alone.
        fidelity: The source of labels to answer as, for a model trained with `fidelity_key`.
        layout: The layout that a module takes, if molbatch has not trained it; by default packed.
        cutoff: Such a module's batch has the pairs within this many Å.
        targets: What such a module returns, if it is not an energy, as for `mb.train`.
        out: A store to stream the result to, which is returned as a `Dataset`. With a calculator,
            the same call resumes if it was stopped.
        overwrite: Replace `out` if it exists.
        workers: Processes that share a calculator's work, with one thread each.
        scheduler: The address of a Dask scheduler whose workers do that.
        progress: Show a calculator's progress.
        **reading: Options as for `mb.read`, when `data` is a source. For any data,
            `on_error="skip"` goes on past a structure that the model cannot take: it keeps its
            place, its predictions are absent, and "predicted_error" says why.
    """
    on_error = reading.get("on_error")
    check_choice("on_error", on_error or "raise", ("raise", "skip"))
    if not paths_in(data):
        reading.pop("on_error", None)
    _require_source(data, reading)
    store = None if out is None else _check_store(out, data)
    if (teacher := find_teacher(model)) is not None:
        of_models = {"fidelity": fidelity, "layout": layout, "cutoff": cutoff, "targets": targets}
        if given := [name for name, value in of_models.items() if value is not None]:
            raise MolbatchError(f"A calculator takes no {given[0]}. Leave that out.")
        job = Labelling(
            open_teacher(teacher), prefix, forces, stress, on_error, workers, scheduler, progress
        )
        if store is None:
            batch, give_back = open_molecules(data, **reading)
            return give_back(job.label(batch))
        job.store(open_dataset(data, **reading), store, overwrite)
        return Dataset(store)
    require_no_workers(workers, scheduler)
    if store is None:
        committee, batch, give_back = open_for(
            model, data, reading, layout, cutoff, targets, fidelity
        )
        chunks: Iterable[Batch] = [batch]
    else:
        dataset = open_dataset(data, **reading)
        committee = open_for(model, dataset[:2], {}, layout, cutoff, targets, fidelity)[0]
        chunks = dataset.chunks()
    results = predict_chunks(
        committee, chunks, forces=forces, stress=stress, prefix=prefix, max_atoms=max_atoms,
        skips=on_error == "skip",
    )  # fmt: skip
    if store is None:
        [result] = results
        return give_back(result)
    write_store(store, results, overwrite=overwrite)
    return Dataset(store)


def require_no_workers(workers: int, scheduler: str | None) -> None:
    """Refuse workers for a model, which batches its work instead."""
    if workers != 1 or scheduler is not None:
        raise MolbatchError(
            "Workers and a scheduler are for ASE calculators. A model uses all cores as it is."
        )


def _require_source(data: Data, reading: Mapping[str, object]) -> None:
    if reading and not paths_in(data):
        raise MolbatchError(
            f"There is no option {next(iter(reading))!r} for molecules that are read already."
        )


def _check_store(out: PathLike, data: Data) -> Path:
    path = as_path(out, "out")
    if path.suffix not in ("", ".store") and not path.is_dir():
        raise MolbatchError(f"out must name a store, such as {path.stem}.store, not {path}.")
    if any(as_path(one, "data").resolve() == path.resolve() for one in paths_in(data) or ()):
        raise MolbatchError(f"{path} is the source itself. Choose another name for out.")
    return path


def open_for(
    models: Models,
    data: Data,
    reading: Mapping[str, Any],
    layout: str | None = None,
    cutoff: float | None = None,
    targets: Kinds | Sequence[str] | None = None,
    fidelity: str | None = None,
) -> tuple[Committee, Batch, Callable[[Batch], Any]]:
    """Return the models, the data as a batch, and what gives a result in the kind of `data`."""
    _require_source(data, reading)
    given = list(models) if isinstance(models, list | tuple) else [models]
    if not any(isinstance(m, nn.Module) and linked_model(m) is None for m in given):
        committee = Committee(models, fidelity=fidelity)
        for member in committee.members:
            require_as_trained(member, layout, cutoff, targets)
        reading = spare_conformers(data, reading, committee.needs_positions)
        return committee, *open_molecules(data, **reading)
    batch, give_back = open_molecules(data, **reading)
    sample, kinds = batch[:2], parse_targets(targets or {}, "mean")
    committee = Committee(
        models, None, fidelity, lambda m: wrap_module(m, sample, layout, cutoff, kinds)
    )
    return committee, batch, give_back


def require_as_trained(
    model: Potential,
    layout: str | None,
    cutoff: float | None,
    targets: Kinds | Sequence[str] | None,
) -> None:
    """Refuse a layout, a cutoff or targets that differ from those that a model has already."""
    differs = {
        "layout": model._holds_module and layout not in (None, model.settings.get("layout")),
        "cutoff": cutoff not in (None, model.cutoff),
        "targets": not parse_targets(targets or {}).keys() <= model.targets.keys(),
    }
    if clashes := [name for name in differs if differs[name]]:
        raise MolbatchError(
            f"The model is built already, so its {clashes[0]} cannot change. Leave that out."
        )


def spare_conformers(data: Data, reading: Mapping[str, Any], positions: bool) -> dict[str, Any]:
    """Return the reading options, with SMILES left unembedded unless `positions` are needed."""
    paths, name = paths_in(data), reading.get("format")
    if positions or not paths or reading.get("conformers") is not None:
        return dict(reading)
    formats = [look_up_format(name)] if name else [format_of_filename(str(path)) for path in paths]
    return {**reading, "conformers": 0} if set(formats) <= {CSV, SMILES} else dict(reading)


def predict_chunks(
    committee: Committee,
    chunks: Iterable[Batch],
    *,
    forces: bool | None = None,
    stress: bool | None = None,
    prefix: str = PREFIX,
    max_atoms: int | None = None,
    skips: bool = False,
) -> Iterator[Batch]:
    """Yield each chunk with its predictions added, as `predict` does."""
    is_uncertain = has_uncertainty(committee.members)

    def compute(batch: Batch) -> Batch:
        result = committee(batch, forces, stress)
        return (
            result.update(estimate_uncertainty(committee.members, batch))
            if is_uncertain
            else result
        )

    return add_results(committee, chunks, compute, prefix, max_atoms, skips)


def add_results(
    committee: Committee,
    chunks: Iterable[Batch],
    compute: Callable[[Batch], Batch],
    prefix: str,
    max_atoms: int | None,
    skips: bool = False,
) -> Iterator[Batch]:
    """Yield each chunk with what `compute` gives for its checked inputs, a few atoms at a time.

    If it `skips`, a structure that is refused gets the reason in place of results.
    """
    budget = MemoryBudget(committee.members, max_atoms)
    check_prefix(prefix)
    done, skipped, first_fault = 0, 0, ""
    for chunk in chunks:
        if chunk.size:
            require_atoms(chunk.fields, committee.needs_positions)
        numbers = torch.arange(done, done + chunk.size, device=chunk.device)
        numbered, results = chunk.with_fields({DATASET_INDEX: numbers}), []
        faults: list[StructureError] = []
        if skips:
            parts = budget.run(lambda x: compute(committee.select_inputs(x)), numbered, faults)
        else:
            parts = budget.run(compute, committee.select_inputs(numbered))
        warn_of_unread_state(chunk)
        with share_cores(committee.members):
            for _, result in parts:
                require_new(chunk, result.fields, prefix)
                results.append(result)
        result = join(results)
        if faults:
            result = _insert_faults(result, chunk, faults, done)
            skipped, first_fault = skipped + len(faults), first_fault or str(faults[0])
        done += chunk.size
        yield add_with_prefix(chunk, result, prefix)
    if skipped:
        warnings.warn(
            f"{skipped:,} of {done:,} structures have no predictions, and "
            f"{show_key(add_prefix(ERROR, prefix))} says why. {first_fault}",
            MolbatchWarning,
            stacklevel=3,
        )


def _insert_faults(result: Batch, chunk: Batch, faults: list[StructureError], first: int) -> Batch:
    """Return results for a whole chunk, whose first structure has the number `first`."""
    places = torch.tensor([fault.number - first for fault in faults], device=chunk.device)
    is_good = torch.ones_like(chunk.counts(), dtype=torch.bool).index_fill(0, places, False)
    counts, absent = chunk.counts()[places], torch.zeros_like(places, dtype=torch.bool)
    # The fields are there even if every structure failed.
    blanks = {
        key: blank_rows(key, column, int(counts.sum()) if key[0] == "atoms" else len(faults))
        for key, column in result.fields.items()
    }
    failed = Batch(
        len(faults), {**blanks, ERROR: np.array(list(map(str, faults)), object)},
        {"atoms": offsets_of(counts)}, dict.fromkeys(blanks, absent), result.meta,
    )  # fmt: skip
    return join([result, failed]).take(torch.cat([is_good.nonzero()[:, 0], places]).argsort())
