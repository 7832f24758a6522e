"""What is fitted in closed form, from the training part alone: references, shifts and scales."""

from __future__ import annotations

import math
import statistics
import warnings
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from molbatch.data.dataset import Dataset, numbered_chunks, numbered_view
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.geometry.neighbors import count_pairs
from molbatch.keys import ENERGY, FORCES, NUMBERS, POSITIONS, Key
from molbatch.nn import Potential
from molbatch.nn.elements import as_references, list_symbols
from molbatch.nn.preparation import find_sources
from molbatch.nn.targets import (
    ENERGY_TARGET,
    FORCES_TARGET,
    Target,
    has_element_references,
    targets_of,
)
from molbatch.ragged import Batch, sum_by_molecule
from molbatch.training.element_fit import ElementFit
from molbatch.training.frames import FRAME_KEYS, frame_keys, predict_targets
from molbatch.training.reference_notices import (
    warn_of_far_references,
    warn_of_two_levels,
    warn_of_unlabelled,
)
from molbatch.training.settings import TrainSettings
from molbatch.training.split import Parts
from molbatch.training.survey import ATOMS_A_CHUNK, Survey, has_state

_SAMPLED_FRAMES, _PREDICTED_FRAMES = 2000, 100
_ATOMS_A_PREDICTION = 500


class Untrained(NamedTuple):
    """What a model has yet to learn of the training part.

    Attributes:
        elements: Those that it has no references for.
        targets: Their names.
        states: The keys of charge and multiplicity, if it has only now come to take them.
    """

    elements: set[int]
    targets: Collection[str]
    states: Collection[Key] = ()


class _Source(NamedTuple):
    """One source of labels, with its training frames and its isolated atoms."""

    fidelity: str | None
    frames: Survey
    isolated: Survey


def calibrate(model: Potential, parts: Parts, new: Untrained, settings: TrainSettings) -> set[str]:
    """Fit a model's references, shifts and scales. Return where the reference energies are from.

    A trained target keeps its scale, and is fitted by its own errors, so that it starts as close
    to a new level of theory as references can bring it.
    """
    trained, part = model.is_calibrated, parts.training
    targets = [t for t in targets_of(model) if t.name in model.targets]
    origins = set()
    for source in _split_by_source(model, parts):
        if len(model.fidelities) > 1:
            places = [
                model.elements.index(z) for z in source.frames.elements if z in model.elements
            ]
            model.scaling.fitted[model._source_index(source.fidelity), places] = True
        for target in targets:
            is_kept = settings.references == "keep" and target.name not in new.targets
            if target == ENERGY_TARGET:
                origins.add(_calibrate_energy(model, source, new, settings))
            elif target.has_references and (new.elements or not is_kept):
                _fit_references(model, target, source, new, has_element_references(model, target))
    for target in targets:
        if not _has_scale(model, target, new) and not target.is_class:
            model.calibrate(target.name, scale=_measure_scale(model, target, part))
    if not trained:
        neighbors = None if model.cutoff is None else _count_neighbors(part, model.cutoff)
        model.calibrate(average_neighbors=neighbors)
    return origins


@torch.no_grad()
def refit_shifts(model: Potential, parts: Parts) -> None:
    """Move each source's shift of the energy so that its median error an atom is zero."""
    index = model._target_index("energy")
    for fidelity, part, _ in _split_by_source(model, parts):
        if not part.holds(ENERGY):
            continue
        sample, errors = _sample(part, part.holders(ENERGY), _PREDICTED_FRAMES), []
        for batch, left, fitted in _find_errors(model, ENERGY_TARGET, part, sample):
            errors += ENERGY_TARGET.intensive(left, batch)[fitted, 0].tolist()
        shift = model.scaling.of_source(model._source_index(fidelity))[1][index]
        model.calibrate(shift=float(shift) + statistics.median(errors or [0]), fidelity=fidelity)


def measure_spread(model: Potential, target: Target, part: Survey, power: float = 0.0) -> float:
    """Return the RMS of what references leave of a label, each row times its atoms ** `power`."""
    rows, sample = [], _sample(part, part.holders(target.key))
    keys = [*_keys_for_references(model), *part.label_keys(target)]
    for batch in numbered_chunks(sample, keys, ATOMS_A_CHUNK):
        values, counts = target.rows(batch), target.to_rows(batch, batch.counts()).unsqueeze(1)
        values = values - reference_rows(model, target, batch)
        rows.append((values * counts**power)[part.is_fitted(target, batch)])
    spread = float(torch.cat(rows).square().mean().sqrt())
    # Labels that the references explain entirely have no scale to offer.
    return spread if spread > 1e-8 else 1.0


def reference_rows(model: Potential, target: Target, batch: Batch, shifted: bool = True) -> Tensor:
    """Return the [rows, components] part of a target that references, and any shift, give."""
    if not target.has_references:
        return torch.zeros_like(target.rows(batch))
    species = model.species_of_number[batch.column(NUMBERS).long().to(model.device)].clamp(min=0)
    sources = None
    if len(model.fidelities) > 1:
        sources = find_sources(model, batch)[batch.batch_ids()].to(model.device)
    index = model._target_index(target.name)
    offsets = model.scaling.offsets(index, species, sources)
    offsets = offsets if shifted else offsets - model.scaling.shifts(index, sources)
    offsets = offsets.to(batch.device)
    if not target.per_atom:
        offsets = sum_by_molecule(batch, offsets)
        offsets = offsets if target.extensive else offsets / batch.counts().clamp(min=1)
    return target.from_scalars(offsets).reshape(len(offsets), -1)


def _keys_for_references(model: Potential) -> list[Key]:
    return [*FRAME_KEYS, *([(model.fidelity_key,)] if model.fidelity_key else [])]


def _has_scale(model: Potential, target: Target, new: Untrained) -> bool:
    """Return whether the model's outputs of a target mean something already."""
    # A module's energy stays in eV, so one that was trained elsewhere keeps its forces.
    return target.name not in new.targets or (model._holds_module and target == ENERGY_TARGET)


def _split_by_source(model: Potential, parts: Parts) -> Iterator[_Source]:
    """Yield each source of labels that has training frames."""
    if len(model.fidelities) < 2 or model.fidelity is not None:
        yield _Source(None, parts.training, parts.isolated)
        return

    def split(part: Survey) -> list[Survey]:
        chunks = numbered_chunks(part.frames, _keys_for_references(model))
        sources = torch.cat([torch.zeros(0).long(), *(find_sources(model, b) for b in chunks)])
        places = ((sources == k).nonzero().flatten() for k in range(len(model.fidelities)))
        return [part.subset(positions) for positions in places]

    surveys = zip(model.fidelities, split(parts.training), split(parts.isolated), strict=True)
    for fidelity, frames, isolated in surveys:
        if len(frames):
            if lacking := parts.training.elements - frames.elements:
                warnings.warn(
                    f"No training frame of the source {fidelity!r} has {list_symbols(lacking)}, so "
                    "it has no references for that, and refuses such structures.",
                    MolbatchWarning,
                    stacklevel=2,
                )
            yield _Source(fidelity, frames, isolated)


def _calibrate_energy(
    model: Potential, source: _Source, new: Untrained, settings: TrainSettings
) -> str:
    """Set or fit one source's reference energies and shift, and return where they are from."""
    fidelity, part, isolated = source
    origin, given = _choose_references(part, isolated, new.elements, settings)
    if given:
        known = {number: energy for number, energy in given.items() if number in model.elements}
        model.calibrate(references=known, fidelity=fidelity)
    if origin != "keep":
        _fit_references(model, ENERGY_TARGET, source, new, by_element=not given)
    if part.holds(ENERGY):
        sample = _sample(part, part.holders(ENERGY))
        keys = [key for key in _keys_for_references(model) if key != POSITIONS]
        batch = sample.gather(torch.arange(len(sample)), [*keys, ENERGY])
        left = ENERGY_TARGET.rows(batch) - reference_rows(model, ENERGY_TARGET, batch, False)
        binding = ENERGY_TARGET.intensive(left, batch)[:, 0]
        # A module may give total energies by itself, so that its references say nothing.
        if origin != "fit" and not model._holds_module:
            warn_of_far_references(batch, binding, origin, fidelity)
        if not model.fidelities:
            warn_of_two_levels(batch, binding)
    return origin


def _choose_references(
    part: Survey, isolated: Survey, new: set[int], settings: TrainSettings
) -> tuple[str, dict[int, float]]:
    """Return where the reference energies come from, and those that are not to be fitted."""
    elements = part.elements
    if settings.reference_energies is not None:
        origin, way_out = "given", "Add them to reference_energies."
        named = settings.reference_energies.items()
        given = as_references({int(name) if name.isdecimal() else name: e for name, e in named})
    elif settings.references in ("isolated", None):
        origin, given = "isolated", _read_isolated_energies(isolated)
        way_out = "Add a neutral lone atom of each, with config_type=IsolatedAtom."
        if settings.references is None and not elements <= given.keys():
            return "fit", {}
    elif settings.references == "keep":
        origin, given, way_out = "keep", {}, "A model has only those that it was trained on."
    else:
        return "fit", {}
    if lacking := (elements if origin == "isolated" else new) - given.keys():
        raise MolbatchError(
            f"There is no reference energy for {list_symbols(lacking)}. {way_out} Or use "
            "references=fit."
        )
    return origin, given


def _read_isolated_energies(part: Survey) -> dict[int, float]:
    energies: dict[int, float] = {}
    if not part.holds(ENERGY):
        return energies
    batch = part.frames.gather(part.holders(ENERGY), [NUMBERS, ENERGY])
    values = ENERGY_TARGET.rows(batch)[:, 0]
    for number, energy in zip(batch.column(NUMBERS).tolist(), values.tolist(), strict=True):
        if not abs(energies.setdefault(number, energy) - energy) < 1e-3:
            raise MolbatchError(
                f"The isolated {list_symbols([number])} atoms have the energies {energies[number]} "
                f"and {energy} eV. Keep one of them, or use references=fit."
            )
    return energies


def _fit_references(
    model: Potential, target: Target, source: _Source, new: Untrained, by_element: bool
) -> None:
    """Fit a target's references, or its shift alone, to its labels or a trained model's errors."""
    (fidelity, part, _), fit = source, source.frames.fits[target.key]
    if by_element:
        wanted = part.elements if target.name in new.targets else new.elements
        warn_of_unlabelled(wanted - fit.elements, target, fidelity)
    if not part.holds(target.key):
        return
    if target.is_class:
        if target.name in new.targets:
            prior = min(max(fit.solve(model.elements, common=True)[0], 1e-3), 1 - 1e-3)
            model.calibrate(target.name, shift=math.log(prior / (1 - prior)), fidelity=fidelity)
        return
    index = model._target_index(target.name)
    table, shifts = model.scaling.of_source(model._source_index(fidelity))
    references, shift = table[index].cpu(), float(shifts[index])
    if _has_scale(model, target, new):
        change = _fit_errors(model, target, part, new, by_element)
    else:
        change = fit.solve(model.elements, references + shift, not by_element)
    if by_element:
        fitted = zip(model.elements, references.tolist(), change, strict=True)
        changed = {number: old + by for number, old, by in fitted if number in part.elements}
        model.calibrate(target.name, references=changed, fidelity=fidelity)
    else:
        model.calibrate(target.name, shift=shift + change[0], fidelity=fidelity)


@torch.no_grad()
def _fit_errors(
    model: Potential, target: Target, part: Survey, new: Untrained, by_element: bool
) -> list[float]:
    """Return the change of each element's reference, or of the shift, that best fits the errors.

    Frames in a state that the model has yet to learn count for new elements only. Those with a
    new element do not count for the shift, which the old elements share.
    """
    everything = ElementFit()
    unlearnt = [] if by_element or target.name in new.targets else sorted(new.elements)
    familiar = ElementFit() if new.states or unlearnt else everything
    for batch, errors, fitted in _find_errors(model, target, part, part.frames):
        everything.add_frames(target, batch, errors, fitted)
        if familiar is not everything:
            is_new = torch.isin(batch.column(NUMBERS), torch.tensor(unlearnt))
            marks = [has_state(batch, key) for key in new.states]
            plain = ~torch.stack([sum_by_molecule(batch, is_new.long()) > 0, *marks]).any(0)
            familiar.add_frames(target, batch, errors, fitted & target.to_rows(batch, plain))
    if not by_element:
        return familiar.solve(model.elements, common=True)
    # New elements go first, or the least change would spread their energy over the old.
    first = torch.zeros(len(model.elements), dtype=torch.float64)
    if model.is_calibrated and new.elements:
        places = [model.elements.index(number) for number in sorted(new.elements)]
        first[places] = first.new_tensor(everything.solve(sorted(new.elements)))
    return (first + first.new_tensor(familiar.solve(model.elements, first))).tolist()


def _find_errors(
    model: Potential, target: Target, part: Survey, frames: Dataset
) -> Iterator[tuple[Batch, Tensor, Tensor]]:
    """Yield some frames of a part at a time, with their rows' errors and whether each is fitted."""
    keys = [*frame_keys(model, part.frames), *part.label_keys(target)]
    for batch in numbered_chunks(frames, keys, _ATOMS_A_PREDICTION):
        predicted = predict_targets(model, batch.to(model.device), [target])
        yield (
            batch,
            target.rows(batch) - target.rows(predicted).cpu(),
            part.is_fitted(target, batch),
        )


def _measure_scale(model: Potential, target: Target, part: Survey) -> float:
    """Return the size of one atom's contribution, were the atoms independent."""
    if target == ENERGY_TARGET and model._has_forces and part.holds(FORCES):
        return measure_spread(model, FORCES_TARGET, part)
    return measure_spread(model, target, part, -target.growth) if part.holds(target.key) else 1.0


def _count_neighbors(part: Survey, cutoff: float) -> float:
    """Return the mean number of pairs of an atom."""
    sample, pairs, atoms = _sample(part, torch.arange(len(part))), 0, 0
    for batch in numbered_chunks(sample, FRAME_KEYS, ATOMS_A_CHUNK):
        pairs, atoms = pairs + int(count_pairs(batch, cutoff).sum()), atoms + batch.rows()
    if not pairs and atoms > len(sample):
        warnings.warn(
            f"No two atoms are within the cutoff of {cutoff:g} Å, so the model sees no geometry. "
            "Check the cutoff, and the data's unit of length.",
            MolbatchWarning,
            stacklevel=2,
        )
    return pairs / max(atoms, 1)


def _sample(part: Survey, positions: Tensor, most: int | None = None) -> Dataset:
    """Return an evenly spaced sample of the frames at these positions."""
    most = most or _SAMPLED_FRAMES
    return numbered_view(part.frames, positions[:: max(1, -(-len(positions) // most))])
