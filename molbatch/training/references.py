"""What is fitted before the first step, from the training part alone: references and scales."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.geometry.neighbors import count_pairs
from molbatch.keys import DATASET_INDEX, NUMBERS
from molbatch.nn import Potential
from molbatch.nn.potential import by_element
from molbatch.ragged import Batch
from molbatch.training.labels import STRUCTURE_KEYS, Label, labels_of, numbered_by, predict_labels
from molbatch.training.settings import TrainSettings
from molbatch.training.split import ATOMS_A_PASS, Part, Parts, symbols

SAMPLED_FRAMES = 2000
ENERGY, FORCES = Label("energy", "sum", "eV"), Label("forces", "forces", "eV/Å")


def least_squares(blocks: Iterable[tuple[Tensor, Tensor]], width: int) -> Tensor:
    """[width] float64 solution of least norm, from blocks of [rows, width] and their [rows] values.

    A running QR keeps the memory constant without squaring the condition number. Directions that
    the rows do not fix, as when all frames share one formula, come out as zero.
    """
    triangle = torch.zeros(width + 1, width + 1, dtype=torch.float64)
    for rows, values in blocks:
        block = torch.cat([rows.double(), values.double().unsqueeze(1)], 1)
        triangle = torch.linalg.qr(torch.cat([triangle, block]), mode="r")[1]
    solution = torch.linalg.lstsq(triangle[:, :-1], triangle[:, -1:], rcond=1e-9, driver="gelsd")
    return solution[0].flatten()


def calibrate(
    model: Potential, parts: Parts, elements: set[int], new: set[int], settings: TrainSettings
) -> str | None:
    """Fit a model's references, shifts and scales. Returns where the reference energies are from.

    A trained model keeps its scales, and is fitted by its own errors, so that it starts as close
    to a new level of theory as references can bring it.

    Args:
        elements: Those of the training part.
        new: Those of them that the model has no references for yet.
    """
    trained, part = model.is_calibrated, parts.training
    origin, given = None, dict[int, float]()
    if "energy" in model.targets:
        origin, given = _choose_references(parts, elements, new, settings)
    for label in labels_of(model):
        if label.kind not in ("sum", "mean", "atom") or (label == ENERGY and origin == "keep"):
            continue
        if label == ENERGY and given:
            known = {number: value for number, value in given.items() if number in model.elements}
            model.calibrate(references=known)
        if part.holds(label.key):
            _fit(model, label, part, trained, shift_only=label == ENERGY and bool(given))
        if not (label == ENERGY and given):
            _warn_of_unlabelled(label, part, new)
    if not trained:
        sample = part.sample(SAMPLED_FRAMES)
        for label in labels_of(model):
            if label.name in model.targets:
                model.calibrate(label.name, scale=_scale(model, label, part))
        pairs = 0
        for batch in sample.batches(STRUCTURE_KEYS):
            with numbered_by(batch.column(DATASET_INDEX)):
                pairs += int(count_pairs(batch, model.cutoff).sum())
        if not pairs and sample.atoms() > len(sample):
            warnings.warn(
                f"No two atoms are within the cutoff of {model.cutoff:g} Å, so the model sees no "
                "geometry. Check the cutoff, and the data's unit of length.",
                MolbatchWarning,
                stacklevel=2,
            )
        model.calibrate(average_neighbors=pairs / max(sample.atoms(), 1))
    return origin


def spread_of(model: Potential, label: Label, part: Part, power: float = 0.0) -> float:
    """The RMS of what the references leave of a label, each row times its atoms to the `power`."""
    labelled = Part(part.source, part.positions[part.source.present(label.key)[part.positions]])
    rows = []
    for batch, values in _residuals(model, label, labelled.sample(SAMPLED_FRAMES), trained=False):
        held = label.spread(batch, label.frames(batch))
        rows.append((values * label.spread(batch, batch.counts()).unsqueeze(1) ** power)[held])
    spread = float(torch.cat(rows).square().mean().sqrt())
    # Labels that the references explain entirely have no scale to offer.
    return spread if spread > 1e-8 else 1.0


def _choose_references(
    parts: Parts, elements: set[int], new: set[int], settings: TrainSettings
) -> tuple[str, dict[int, float]]:
    if settings.reference_energies is not None:
        origin, way_out = "given", "Add them to reference_energies."
        named = settings.reference_energies.items()
        given = by_element({int(name) if name.isdecimal() else name: e for name, e in named})
    elif settings.references in ("isolated", None):
        origin, given = "isolated", _isolated_energies(parts.isolated_atoms)
        way_out = "Add a neutral lone atom of each, with config_type=IsolatedAtom."
        if settings.references is None and not elements <= given.keys():
            return "fit", {}
    elif settings.references == "keep":
        origin, given, way_out = "keep", {}, "Only a trained model has any to keep."
    else:
        return "fit", {}
    if lacking := (elements if origin == "isolated" else new) - given.keys():
        raise MolbatchError(
            f"There is no reference energy for {symbols(lacking)}. {way_out} Or use references=fit."
        )
    return origin, given


def _isolated_energies(part: Part) -> dict[int, float]:
    energies: dict[int, float] = {}
    for batch in part.batches([NUMBERS, ENERGY.key]) if part.holds(ENERGY.key) else ():
        held = batch.present("energy")
        numbers, values = batch.column(NUMBERS)[held], ENERGY.values(batch)[held, 0]
        for number, energy in zip(numbers.tolist(), values.tolist(), strict=True):
            if not abs(energies.setdefault(number, energy) - energy) < 1e-3:
                raise MolbatchError(
                    f"The isolated {symbols({number})} atoms have the energies {energies[number]} "
                    f"and {energy} eV. Keep one of them, or use references=fit."
                )
    return energies


def _fit(model: Potential, label: Label, part: Part, trained: bool, shift_only: bool) -> None:
    def blocks() -> Iterator[tuple[Tensor, Tensor]]:
        for batch, values in _residuals(model, label, part, trained):
            held, shares = label.spread(batch, label.frames(batch)), _shares(model, label, batch)
            if label.kind == "sum":
                values = values / batch.counts().clamp(min=1).unsqueeze(1)
            yield (shares.sum(1, keepdim=True) if shift_only else shares)[held], values[held, 0]

    change = least_squares(blocks(), 1 if shift_only else len(model.elements)).tolist()
    if shift_only:
        model.calibrate(label.name, shift=_shift(model, label) + change[0])
        return
    pairs = zip(model.references(label.name).items(), change, strict=True)
    model.calibrate(label.name, references={number: old + by for (number, old), by in pairs})


def _residuals(
    model: Potential, label: Label, part: Part, trained: bool
) -> Iterator[tuple[Batch, Tensor]]:
    """Batches with [rows, components] labels, less a trained model's predictions or its offsets."""
    for batch in part.batches([*STRUCTURE_KEYS, label.key], 500 if trained else ATOMS_A_PASS):
        values = label.values(batch)
        if trained:
            with torch.no_grad():
                predicted = predict_labels(model, batch.to(model.device), [label])
            values = values - label.values(predicted).cpu()
        elif label.kind in ("sum", "mean", "atom"):
            references = values.new_tensor(list(model.references(label.name).values()))
            offsets = _shares(model, label, batch) @ (references + _shift(model, label))
            values = (
                values - (offsets * batch.counts() if label.kind == "sum" else offsets)[:, None]
            )
        yield batch, values


def _shares(model: Potential, label: Label, batch: Batch) -> Tensor:
    """[rows, elements] each element's share of a frame's atoms, or of a single atom."""
    species = model.species_of_number.cpu()[batch.column(NUMBERS).long()]
    rows = torch.arange(len(species)) if label.per_atom else batch.batch_ids()
    shape = len(species) if label.per_atom else batch.size, len(model.elements)
    counts = torch.bincount(rows * shape[1] + species, minlength=shape[0] * shape[1]).view(shape)
    return counts.double() / counts.sum(1, keepdim=True).clamp(min=1)


def _shift(model: Potential, label: Label) -> float:
    return float(model.scaling.shift[list(model.targets).index(label.name)])


def _scale(model: Potential, label: Label, part: Part) -> float:
    """The size of one atom's contribution, were the atoms independent."""
    if label == ENERGY and part.holds(FORCES.key):
        return spread_of(model, FORCES, part)
    if not part.holds(label.key):
        return 1.0
    return spread_of(model, label, part, -0.5 if label.kind in ("sum", "dipole") else 0.0)


def _warn_of_unlabelled(label: Label, part: Part, elements: set[int]) -> None:
    unlabelled = set(elements)
    for batch in part.batches([NUMBERS, label.key]):
        held = label.frames(batch)[batch.batch_ids()]
        unlabelled -= set(batch.column(NUMBERS)[held].unique().tolist())
        if not unlabelled:
            return
    warnings.warn(
        f"No training frame with {symbols(unlabelled)} has a label for {label.name!r}, so the "
        "model's values of it are off by an unknown amount for each such atom.",
        MolbatchWarning,
        stacklevel=2,
    )
