"""What is fitted before the first step, from the training part alone: references and scales."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from molbatch.data.dataset import Dataset, numbered_chunks, numbered_view
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.geometry.neighbors import count_pairs
from molbatch.keys import DEFAULT_STATE, ENERGY, FORCES, NUMBERS, Key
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
from molbatch.training.frames import FRAME_KEYS, frame_keys, predict_targets, take_sample
from molbatch.training.settings import TrainSettings
from molbatch.training.split import Parts
from molbatch.training.survey import ATOMS_A_CHUNK, Survey, has_state

_SAMPLED_FRAMES = 2000
_ATOMS_A_PREDICTION = 500
_GAP_BETWEEN_METHODS = 0.3  # In eV an atom.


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


def calibrate(
    model: Potential, parts: Parts, new: Untrained, settings: TrainSettings
) -> str | None:
    """Fit a model's references, shifts and scales. Return where the reference energies are from.

    A trained target keeps its scale, and is fitted by its own errors, so that it starts as close
    to a new level of theory as references can bring it.
    """
    trained, part = model.is_calibrated, parts.training
    targets = [t for t in targets_of(model) if t.name in model.targets]
    # A module's energy stays in eV, so one that was trained elsewhere keeps its forces.
    unscaled = [
        t
        for t in targets
        if t.name not in new.targets or (model._holds_module and t == ENERGY_TARGET)
    ]
    origins = set()
    for fidelity, frames, isolated in _split_by_source(model, parts, targets):
        if len(model.fidelities) > 1:
            places = [model.elements.index(z) for z in frames.elements if z in model.elements]
            model.scaling.fitted[model._source_index(fidelity), places] = True
        origin, given = None, dict[int, float]()
        if "energy" in model.targets:
            origin, given = _choose_references(frames, isolated, new.elements, settings)
        origins.add(origin)
        for target in targets:
            is_energy = target == ENERGY_TARGET
            is_old = target.name not in new.targets and not new.elements
            if not target.has_references or (
                settings.references == "keep" and (is_energy or is_old)
            ):
                continue
            by_element = has_element_references(model, target)
            if is_energy and given:
                known = {z: e for z, e in given.items() if z in model.elements}
                model.calibrate(references=known, fidelity=fidelity)
            elif by_element:
                wanted = new.elements if target.name not in new.targets else frames.elements
                _warn_of_unlabelled(wanted - frames.fits[target.key].elements, target, fidelity)
            if not frames.holds(target.key) or (target.is_class and target in unscaled):
                continue
            shift_only = not by_element or (is_energy and bool(given))
            _fit_references(
                model, target, frames, fidelity, new if target in unscaled else None, shift_only
            )
    for target in targets:
        if target not in unscaled and not target.is_class:
            model.calibrate(target.name, scale=_measure_scale(model, target, part))
    if not trained:
        neighbors = None if model.cutoff is None else _count_neighbors(part, model.cutoff)
        model.calibrate(average_neighbors=neighbors)
    if model.requires and not model._field_shapes:
        sample, keys = take_sample(part.frames), model._further_keys(())
        model._field_shapes = {
            key: sample.column(key).shape[1:] for key in keys if key in sample.fields
        }
    if "energy" in model.targets and part.holds(ENERGY) and not model.fidelities:
        _warn_of_two_levels(model, part)
    return origins.pop() if len(origins) == 1 else None


def measure_spread(model: Potential, target: Target, part: Survey, power: float = 0.0) -> float:
    """Return the RMS of what references leave of a label, each row times its atoms ** `power`."""
    rows, sample = [], _sample(part, part.holders(target.key))
    for batch in numbered_chunks(sample, [*_keys_for_references(model), target.key], ATOMS_A_CHUNK):
        values, counts = target.rows(batch), target.to_rows(batch, batch.counts()).unsqueeze(1)
        values = values - reference_rows(model, target, batch)
        rows.append((values * counts**power)[target.to_rows(batch, target.is_labelled(batch))])
    spread = float(torch.cat(rows).square().mean().sqrt())
    # Labels that the references explain entirely have no scale to offer.
    return spread if spread > 1e-8 else 1.0


def reference_rows(model: Potential, target: Target, batch: Batch, shifted: bool = True) -> Tensor:
    """Return the [rows, components] part of a target that references, and any shift, give."""
    if not target.has_references:
        return torch.zeros_like(target.rows(batch))
    index, sources = list(model.targets).index(target.name), range(max(len(model.fidelities), 1))
    tables = [model.scaling.of_source(source) for source in sources]
    table = torch.stack([own[index] + shift[index] * shifted for own, shift in tables])
    species = model.species_of_number.to(batch.device)[batch.column(NUMBERS).long()].clamp(min=0)
    offsets = table.to(batch.device)[find_sources(model, batch)[batch.batch_ids()], species]
    if not target.per_atom:
        offsets = sum_by_molecule(batch, offsets)
        offsets = offsets if target.extensive else offsets / batch.counts().clamp(min=1)
    return target.from_scalars(offsets).reshape(len(offsets), -1)


def _keys_for_references(model: Potential) -> list[Key]:
    return [*FRAME_KEYS, *([(model.fidelity_key,)] if model.fidelity_key else [])]


def _split_by_source(
    model: Potential, parts: Parts, targets: list[Target]
) -> Iterator[tuple[str | None, Survey, Survey]]:
    """Yield each source of labels that has training frames, with those and its isolated atoms."""
    if len(model.fidelities) < 2 or model.fidelity is not None:
        yield None, parts.training, parts.isolated
        return

    def split(part: Survey) -> list[Survey]:
        chunks = numbered_chunks(part.frames, _keys_for_references(model))
        sources = torch.cat([torch.zeros(0).long(), *(find_sources(model, b) for b in chunks)])
        places = ((sources == k).nonzero().flatten() for k in range(len(model.fidelities)))
        views = (numbered_view(part.frames, positions) for positions in places)
        return [Survey(view, targets, fit=True, positions=False) for view in views]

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
            yield fidelity, frames, isolated


def _warn_of_unlabelled(elements: set[int], target: Target, fidelity: str | None) -> None:
    if elements:
        source = "" if fidelity is None else f" of the source {fidelity!r}"
        warnings.warn(
            f"No training frame{source} with {list_symbols(elements)} has a label for "
            f"{target.name!r}, so the model's values of it are off by an unknown amount for "
            "each such atom.",
            MolbatchWarning,
            stacklevel=2,
        )


def _warn_of_two_levels(model: Potential, part: Survey) -> None:
    """Warn if frames of one formula fall into two groups of energies, as two methods give."""
    sample = _sample(part, part.holders(ENERGY))
    batch = sample.gather(torch.arange(len(sample)), [NUMBERS, ENERGY, *DEFAULT_STATE])
    left = ENERGY_TARGET.rows(batch) - reference_rows(model, ENERGY_TARGET, batch)
    energies, order = ENERGY_TARGET.intensive(left, batch)[:, 0].sort()
    # Each group must be a tenth of the frames, or it is only a few outliers.
    margin = max(len(order) // 10, 2)
    gaps = energies[margin - 1 : len(order) - margin + 1].diff()
    if not len(gaps) or gaps.max() < _GAP_BETWEEN_METHODS:
        return
    low, high = order.tensor_split([margin + int(gaps.argmax())])
    formulas = sum_by_molecule(batch, batch.column(NUMBERS).double().add(0.1).sqrt()).round(
        decimals=6
    )
    for weight, (key, default) in enumerate(DEFAULT_STATE.items(), 1):
        # An ion's energy differs from the neutral molecule's for a good reason.
        state = batch.column_or(key, formulas.new_full((), default)).flatten()
        formulas = formulas + state * math.pi**weight
    if torch.isin(formulas[low], formulas[high]).double().mean() > 0.5:
        warnings.warn(
            f"Frames of the same formulas fall into two groups, whose energies lie at least "
            f"{gaps.max():.2g} eV an atom apart. If they come from different methods or settings, "
            "name the field that tells them apart with fidelity_key (--fidelity-key).",
            MolbatchWarning,
            stacklevel=2,
        )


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
    model: Potential,
    target: Target,
    part: Survey,
    fidelity: str | None,
    new: Untrained | None,
    shift_only: bool,
) -> None:
    """Fit a target's references to its labels or, given what is `new`, to the model's errors."""
    index = list(model.targets).index(target.name)
    table, shifts = model.scaling.of_source(model._source_index(fidelity))
    references, shift = table[index].cpu(), float(shifts[index])
    if new is not None:
        everything, familiar = _fit_errors(model, target, part, new.states)
        # New elements go first, or the least change would spread their energy over the old.
        first = torch.zeros_like(references)
        if model.is_calibrated and new.elements and not shift_only:
            places = [model.elements.index(number) for number in sorted(new.elements)]
            first[places] = first.new_tensor(everything.solve(sorted(new.elements)))
        change = familiar.solve(model.elements, first, shift_only)
        change = change if shift_only else (first + first.new_tensor(change)).tolist()
    else:
        start = torch.zeros_like(references) if target.is_class else references + shift
        change = part.fits[target.key].solve(model.elements, start, shift_only)
    if target.is_class:
        prior = min(max(change[0], 1e-3), 1 - 1e-3)
        model.calibrate(target.name, shift=math.log(prior / (1 - prior)), fidelity=fidelity)
    elif shift_only:
        model.calibrate(target.name, shift=shift + change[0], fidelity=fidelity)
    else:
        fitted = zip(model.elements, references.tolist(), change, strict=True)
        changed = {number: old + by for number, old, by in fitted if number in part.elements}
        model.calibrate(target.name, references=changed, fidelity=fidelity)


@torch.no_grad()
def _fit_errors(
    model: Potential, target: Target, part: Survey, states: Collection[Key]
) -> tuple[ElementFit, ElementFit]:
    """Return fits of a trained model's errors: of all frames, and of those without `states`."""
    fit, keys = ElementFit(), [*frame_keys(model, part.frames), target.key]
    familiar = ElementFit() if states else fit
    for batch in numbered_chunks(part.frames, keys, _ATOMS_A_PREDICTION):
        predicted = predict_targets(model, batch.to(model.device), [target])
        errors = target.rows(batch) - target.rows(predicted).cpu()
        fit.add_frames(target, batch, errors)
        if states:
            plain = ~torch.stack([has_state(batch, key) for key in states]).any(0)
            kept = batch.take(plain.nonzero().flatten())
            familiar.add_frames(target, kept, errors[target.to_rows(batch, plain)])
    return fit, familiar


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


def _sample(part: Survey, positions: Tensor) -> Dataset:
    """Return an evenly spaced sample of the frames at these positions."""
    return numbered_view(part.frames, positions[:: max(1, -(-len(positions) // _SAMPLED_FRAMES))])
