"""What is fitted before the first step, from the training part alone: references and scales."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from molbatch.data.dataset import Dataset, numbered_chunks, numbered_view
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.geometry.neighbors import count_pairs
from molbatch.keys import ENERGY, FORCES, NUMBERS
from molbatch.nn import Potential
from molbatch.nn.elements import as_references, list_symbols
from molbatch.nn.targets import ENERGY_TARGET, FORCES_TARGET, Target, targets_of
from molbatch.training.element_fit import ElementFit, element_shares
from molbatch.training.frames import FRAME_KEYS, predict_targets
from molbatch.training.settings import TrainSettings
from molbatch.training.split import Parts
from molbatch.training.survey import ATOMS_A_CHUNK, Survey

_SAMPLED_FRAMES = 2000
_ATOMS_A_PREDICTION = 500


def calibrate(model: Potential, parts: Parts, new: set[int], settings: TrainSettings) -> str | None:
    """Fit a model's references, shifts and scales. Return where the reference energies are from.

    A trained model keeps its scales, and is fitted by its own errors, so that it starts as close
    to a new level of theory as references can bring it.

    Args:
        new: The elements of the training part that the model has no references for yet.
    """
    trained, part = model.is_calibrated, parts.training
    origin, given = (
        _choose_references(parts, new, settings) if "energy" in model.targets else (None, {})
    )
    targets = [t for t in targets_of(model) if t.name in model.targets]
    for target in targets:
        is_energy = target == ENERGY_TARGET
        if not target.has_references or (is_energy and origin == "keep"):
            continue
        if is_energy and given:
            model.calibrate(references={z: e for z, e in given.items() if z in model.elements})
        elif unlabelled := new - part.fits[target.key].elements:
            warnings.warn(
                f"No training frame with {list_symbols(unlabelled)} has a label for "
                f"{target.name!r}, so the model's values of it are off by an unknown amount for "
                "each such atom.",
                MolbatchWarning,
                stacklevel=2,
            )
        if part.holds(target.key):
            _fit_references(model, target, part, trained, shift_only=is_energy and bool(given))
    if not trained:
        for target in targets:
            model.calibrate(target.name, scale=_measure_scale(model, target, part))
        model.calibrate(average_neighbors=_count_neighbors(part, model.cutoff))
    return origin


def measure_spread(model: Potential, target: Target, part: Survey, power: float = 0.0) -> float:
    """Return the RMS of what references leave of a label, each row times its atoms ** `power`."""
    rows, sample = [], _sample(part, part.holders(target.key))
    for batch in numbered_chunks(sample, [*FRAME_KEYS, target.key], ATOMS_A_CHUNK):
        values, counts = target.rows(batch), target.to_rows(batch, batch.counts()).unsqueeze(1)
        if target.has_references:
            numbers, shares = element_shares(target, batch)
            offsets = shares @ _offsets(model, target)[model.species_of_number.cpu()[numbers]]
            values = values - offsets.unsqueeze(1) * (counts if target.extensive else 1)
        rows.append((values * counts**power)[target.to_rows(batch, target.is_labelled(batch))])
    spread = float(torch.cat(rows).square().mean().sqrt())
    # Labels that the references explain entirely have no scale to offer.
    return spread if spread > 1e-8 else 1.0


def _choose_references(
    parts: Parts, new: set[int], settings: TrainSettings
) -> tuple[str, dict[int, float]]:
    """Return where the reference energies come from, and those that are not to be fitted."""
    elements = parts.training.elements
    if settings.reference_energies is not None:
        origin, way_out = "given", "Add them to reference_energies."
        named = settings.reference_energies.items()
        given = as_references({int(name) if name.isdecimal() else name: e for name, e in named})
    elif settings.references in ("isolated", None):
        origin, given = "isolated", _read_isolated_energies(parts.isolated)
        way_out = "Add a neutral lone atom of each, with config_type=IsolatedAtom."
        if settings.references is None and not elements <= given.keys():
            return "fit", {}
    elif settings.references == "keep":
        origin, given, way_out = "keep", {}, "Only a trained model has any to keep."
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
    model: Potential, target: Target, part: Survey, trained: bool, shift_only: bool
) -> None:
    if trained:
        change = _fit_errors(model, target, part).solve(model.elements, common=shift_only)
    else:
        change = part.fits[target.key].solve(model.elements, _offsets(model, target), shift_only)
    if shift_only:
        shift = float(model.scaling.shift[list(model.targets).index(target.name)])
        model.calibrate(target.name, shift=shift + change[0])
    else:
        pairs = zip(model.references(target.name).items(), change, strict=True)
        model.calibrate(target.name, references={number: old + by for (number, old), by in pairs})


@torch.no_grad()
def _fit_errors(model: Potential, target: Target, part: Survey) -> ElementFit:
    """Return the fit of what a trained model's predictions leave of the labels."""
    fit = ElementFit()
    for batch in numbered_chunks(part.frames, [*FRAME_KEYS, target.key], _ATOMS_A_PREDICTION):
        predicted = predict_targets(model, batch.to(model.device), [target])
        fit.add_frames(target, batch, target.rows(batch) - target.rows(predicted).cpu())
    return fit


def _offsets(model: Potential, target: Target) -> Tensor:
    """Return the reference plus the shift of each of the model's [E] elements."""
    species = torch.arange(len(model.elements), device=model.device)
    return model.scaling.offsets(list(model.targets).index(target.name), species).cpu()


def _measure_scale(model: Potential, target: Target, part: Survey) -> float:
    """Return the size of one atom's contribution, were the atoms independent."""
    if target == ENERGY_TARGET and part.holds(FORCES):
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
