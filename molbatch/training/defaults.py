"""From settings and data to a model, a loss and the remaining defaults."""

from __future__ import annotations

import dataclasses
import warnings
from difflib import get_close_matches
from typing import Any

from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.nn import Moments, Potential, load_model
from molbatch.nn.architectures import ARCHITECTURES
from molbatch.paths import as_path
from molbatch.ragged import show_key
from molbatch.training.evaluate import check_labels, list_groups
from molbatch.training.labels import Label, labels_of, name_frames, parse_targets
from molbatch.training.loss import Loss
from molbatch.training.references import spread_of
from molbatch.training.settings import TrainSettings
from molbatch.training.split import Part, Parts, Survey, symbols

DEFAULT_ARCHITECTURE = "moments"
DEFAULT_SIZES = {
    "painn": {"cutoff": 5.0, "features": 64, "layers": 3, "radial": 7},
    "schnet": {"cutoff": 5.0, "features": 64, "layers": 3, "radial": 25},
    "moments": {"cutoff": 5.0, "features": 32, "layers": 2, "radial": 8},
}
_BUILT_IN = (*DEFAULT_SIZES[DEFAULT_ARCHITECTURE], "zbl")
DEFAULT_EPOCHS = 100
RATE, FINE_TUNING_RATE = 2.5e-3, 1e-3
# Given the time, a larger Moments overtakes the small one. It then wants a lower rate.
LONG_RUN_MINUTES = 15
LONG_RUN_SIZES = {"features": 48, "layers": 3}
MOMENTS_RATE, LONG_RUN_RATE = 5e-3, 3e-3


def given_model(instance: Potential | None, settings: TrainSettings) -> Potential | None:
    """The instance or the model file to start from, or None if one is to be built."""
    name = settings.model
    if instance is None and name is not None and name not in ARCHITECTURES:
        if not as_path(name, "A model file").exists():
            close = get_close_matches(name.lower(), list(ARCHITECTURES), n=1)
            raise MolbatchError(
                f"The model {name!r} is neither a file nor one of {', '.join(ARCHITECTURES)}."
                + (f" Did you mean {close[0]!r}?" if close else "")
            )
        instance = load_model(name)
    if instance is not None:
        own = {**instance.settings, "cutoff": instance.cutoff}
        asked = {key: getattr(settings, key) for key in _BUILT_IN}
        clashes = [key for key, value in asked.items() if value and value != own.get(key)]
        if not parse_targets(settings.targets).items() <= instance.targets.items():
            clashes.append("targets")
        if clashes:
            raise MolbatchError(
                f"The model is built already, so its {' and '.join(clashes)} cannot change. Leave "
                "that out, or train a new model."
            )
    return instance


def build_model(part: Part, found: Survey, settings: TrainSettings) -> Potential:
    """A new model of the training part's elements, with weights from torch's current seed."""
    targets = parse_targets(settings.targets)
    keys = {name: Label(name, kind).key for name, kind in targets.items()}
    for key in keys.values():
        part.require(key)
    standard = Label("energy", "sum"), Label("forces", "forces"), Label("stress", "stress")
    energy = any(_weight(label, settings) and part.holds(label.key) for label in standard)
    if not (energy or targets):
        raise _nothing_to_learn(part)
    units = part.source.meta.units
    options = {key: value for key in _BUILT_IN if (value := getattr(settings, key)) is not None}
    return ARCHITECTURES[str(settings.model)](
        sorted(found.elements),
        targets=targets,
        energy=energy,
        charge=found.charge,
        multiplicity=found.multiplicity,
        units={name: units[key] for name, key in keys.items() if key in units},
        **options,
    ).float()


def with_architecture(settings: TrainSettings) -> TrainSettings:
    """The settings with a new model's name and sizes filled in."""
    name = settings.model or DEFAULT_ARCHITECTURE
    defaults = DEFAULT_SIZES[name] | (
        LONG_RUN_SIZES if name == "moments" and _is_long(settings) else {}
    )
    sizes: dict[str, Any] = {k: getattr(settings, k) or v for k, v in defaults.items()}
    return dataclasses.replace(settings, model=name, **sizes)


def _is_long(settings: TrainSettings) -> bool:
    return (settings.minutes or 0) >= LONG_RUN_MINUTES


def require_takes(model: Potential, found: Survey, part: str) -> None:
    """Refuse now what the model would refuse in the middle of the run."""
    if unknown := found.elements - set(model.elements):
        raise MolbatchError(
            f"The {part} frames have {symbols(unknown)}, which no training frame has. Train on "
            "some frames with it, or leave those frames out."
        )
    for name in ("charge", "multiplicity"):
        if getattr(found, name) and not getattr(model, f"uses_{name}"):
            raise MolbatchError(
                f"Some {part} frames have a {name} that the model cannot use. Leave them out, or "
                f"train a model with {name}=True on such frames."
            )


def build_loss(model: Potential, parts: Parts, settings: TrainSettings) -> Loss:
    """A term for each label that has a weight and that some training frame holds."""
    part, further = parts.training, [name for name in model.targets if name != "energy"]
    if unknown := [name for name in settings.target_weights or {} if name not in further]:
        raise MolbatchError(f"target_weights names {unknown}, but the targets are {further}.")
    weights = {label: _weight(label, settings) for label in labels_of(model)}
    loss = Loss(settings, {k: w for k, w in weights.items() if w and part.holds(k.key)})
    for key in loss.weight_keys():
        part.require(key)
    if settings.group_by is not None:
        groups = list_groups(Part.whole(part.source), settings.group_by)
        if unknown := [name for name in settings.group_weights or {} if name not in groups]:
            raise MolbatchError(f"group_weights names {unknown}, but the groups are {groups}.")
    for other in (part, parts.validation, parts.test):
        check_labels(model, other, [label for label in weights if other.holds(label.key)])
    loss.totals = _totals(loss, part)
    _totals(loss, parts.validation)
    loss.weights = {label: w for label, w in loss.weights.items() if loss.totals[label] > 0}
    if not loss.weights:
        raise _nothing_to_learn(part)
    for label in weights.keys() - loss.weights.keys():
        if weights[label] and (label.name in further or part.holds(label.key)):
            warnings.warn(
                f"{label.name!r} is not trained: no training frame has a label for it that counts.",
                MolbatchWarning,
                stacklevel=2,
            )
    if len(parts.validation) and not any(parts.validation.holds(k.key) for k in loss.labels):
        raise MolbatchError(
            "No validation frame has a label that is trained on. Give other validation data, a "
            "larger validation_size, or validation_size=0."
        )
    return loss


def measure_spreads(model: Potential, loss: Loss, part: Part) -> None:
    """Further targets come in any unit, so their errors count against their own spread."""
    for label in loss.labels:
        if label.name != "energy" and label.name in model.targets:
            loss.spreads[label] = spread_of(
                model, label, part, -1.0 if label.kind == "sum" else 0.0
            )


def with_defaults(
    settings: TrainSettings, model: Potential, part: Part, loss: Loss, trained: bool
) -> TrainSettings:
    """The settings with the limit, the rate and the batch size filled in."""
    rate = FINE_TUNING_RATE if trained else RATE
    if isinstance(model, Moments) and not trained:
        rate = LONG_RUN_RATE if _is_long(settings) else MOMENTS_RATE
    chosen: dict[str, Any] = {"learning_rate": settings.learning_rate or rate}
    if not (settings.minutes or settings.epochs or settings.steps):
        chosen["epochs"] = DEFAULT_EPOCHS
    if not (settings.batch_size or settings.max_atoms):
        # A step wants enough labels to point the right way, and no more: some 64 atoms' forces or
        # 16 frames' energies. Larger sets are noisier, and a GPU takes more in the same time.
        per_atom = any(label.per_atom for label in loss.labels)
        frames = 64 * len(part) / max(part.atoms(), 1) if per_atom else 16
        frames *= min(max((len(part) / 2000) ** 0.33, 1), 8) * (
            4 if model.device.type == "cuda" else 1
        )
        chosen["batch_size"] = max(1, min(round(frames), len(part)))
    return dataclasses.replace(settings, **chosen)


def _weight(label: Label, settings: TrainSettings) -> float:
    if label.name in ("energy", "forces", "stress"):
        return getattr(settings, f"{label.name}_weight")
    return (settings.target_weights or {}).get(label.name, 1.0)


def _totals(loss: Loss, part: Part) -> dict[Label, float]:
    totals = dict.fromkeys(loss.labels, 0.0)
    keys = [("pbc",), ("name",), *(label.key for label in loss.labels), *loss.weight_keys()]
    for batch in part.batches(keys):
        for label in loss.labels:
            weights = loss.row_weights(label, batch)
            if (wrong := ~(weights.isfinite() & (weights >= 0))).any():
                frames = name_frames(batch, label.frames_with(batch, wrong))
                fields = " or ".join(map(show_key, loss.weight_keys()))
                raise MolbatchError(
                    f"A weight in {fields} is negative or not finite in {frames}. Correct it."
                )
            totals[label] += float(weights.sum())
    return totals


def _nothing_to_learn(part: Part) -> MolbatchError:
    fields = ", ".join(k if isinstance(k, str) else ".".join(k) for k in part.source.keys())
    return MolbatchError(
        "There is nothing to learn: no training frame has an energy, forces, stress or target "
        f"with a weight above zero. The fields are: {fields}. Name the labels with --energy-key "
        "and --forces-key, or other fields with --targets."
    )
