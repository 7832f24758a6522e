"""A new or a resumed run starts here: settings and data become a model, parts and a loss."""

from __future__ import annotations

import dataclasses
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from molbatch.checks import suggest
from molbatch.data.dataset import Dataset
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.keys import CHARGE, MULTIPLICITY
from molbatch.nn import Potential, load_model
from molbatch.nn.architectures import ARCHITECTURES
from molbatch.nn.elements import list_symbols
from molbatch.nn.rebuilding import TensorBudget
from molbatch.nn.targets import ENERGY_AND_DERIVATIVES, KINDS, make_targets, targets_of
from molbatch.paths import as_path
from molbatch.training import references, resuming
from molbatch.training.checkpoints import Checkpoint
from molbatch.training.loss import Loss, RowWeights
from molbatch.training.settings import TrainSettings
from molbatch.training.split import ISOLATED, Parts, divide
from molbatch.training.survey import Survey

DEFAULT_ARCHITECTURE = "moments"
DEFAULT_EPOCHS = 100
MOST_WEIGHTS = 250_000_000
RATE, FINE_TUNING_RATE = 2.5e-3, 1e-3
_SIZES = ("cutoff", "features", "layers", "radial")
_OF_THE_MODEL = (*_SIZES, "zbl")


class Plan(NamedTuple):
    """A plan holds all that a run needs to start. Its settings have every default filled in."""

    model: Potential
    loss: Loss
    parts: Parts
    settings: TrainSettings


def plan_new_run(
    data: Dataset,
    validation: Dataset | None,
    model: Potential | None,
    settings: TrainSettings,
    device: torch.device,
    say: Callable[[str], None],
) -> Plan:
    """Divide the data, and build, grow and calibrate the model. `model` is from `find_model`."""
    if model is None:
        settings, kinds = _add_default_sizes(settings), parse_targets(settings.targets)
        targets = make_targets({"energy": "sum", **kinds}, {})
        parts = divide(data, validation, settings, settings.cutoff or 0.0, targets)
        fault = (
            f"A model of these sizes has more than {MOST_WEIGHTS:,} weights, the most that "
            "training builds. Give fewer features or layers."
        )
        with TensorBudget(MOST_WEIGHTS, fault):
            model = _build_model(parts.training, kinds, settings)
    else:
        parts = divide(data, validation, settings, model.cutoff, targets_of(model))

    trained, elements = model.is_calibrated, parts.training.elements
    new = elements - set(model.elements if trained else ())
    if lacking := elements - set(model.elements):
        say(f"The model grows to take {list_symbols(lacking)}.")
        model = model.with_elements(sorted(lacking))
    if not trained and (unseen := set(model.elements) - elements):
        warnings.warn(
            f"The model takes {list_symbols(unseen)}, which no training frame has, so what it "
            "predicts for such structures is meaningless. Leave that out of its elements.",
            MolbatchWarning,
            stacklevel=2,
        )
    for name, part in parts.by_name().items():
        if name != ISOLATED:
            _require_accepted(model, part, name)
    model.to(device, getattr(torch, settings.dtype or "", model.dtype)).eval()

    loss = _build_loss(model, parts, settings)
    origin = references.calibrate(model, parts, new, settings)
    # Further targets come in any unit, so their errors count against their own spread.
    loss.spreads = {
        target.name: references.measure_spread(
            model, target, parts.training, -1.0 * target.extensive
        )
        for target in loss.targets
        if target not in ENERGY_AND_DERIVATIVES
    }
    settings = _add_default_schedule(settings, model, parts.training, loss, trained)
    if origin not in (None, "given"):
        settings = dataclasses.replace(settings, references=origin)
    return Plan(model, loss, parts, settings)


def plan_resumed_run(
    data: Dataset,
    validation: Dataset | None,
    model: Potential | None,
    settings: TrainSettings,
    device: torch.device,
    saved: Checkpoint,
) -> Plan:
    """Divide the data as the run did, and build a model for the checkpoint to fill."""
    model = resuming.rebuild_model(saved, model, device)
    parts = divide(data, validation, settings, model.cutoff, targets_of(model))
    resuming.require_same_data(saved, parts)
    loss = _build_loss(model, parts, settings)
    loss.spreads = saved.state["spreads"]
    return Plan(model, loss, parts, settings)


def find_model(instance: Potential | None, settings: TrainSettings) -> Potential | None:
    """Return the instance or the model in a file to start from, or None if one is to be built."""
    name = settings.model
    if instance is None and name is not None and name not in ARCHITECTURES:
        if not as_path(name, "A model file").exists():
            raise MolbatchError(
                f"The model {name!r} is neither a file nor one of {', '.join(ARCHITECTURES)}."
                + suggest(name.lower(), ARCHITECTURES)
            )
        instance = load_model(name)
    if instance is not None:
        own = {**instance.settings, "cutoff": instance.cutoff}
        asked = {key: getattr(settings, key) for key in _OF_THE_MODEL}
        clashes = [key for key, value in asked.items() if value and value != own.get(key)]
        if not parse_targets(settings.targets).items() <= instance.targets.items():
            clashes.append("targets")
        if clashes:
            raise MolbatchError(
                f"The model is built already, so its {' and '.join(clashes)} cannot change. Leave "
                "that out, or train a new model."
            )
    return instance


def parse_targets(texts: tuple[str, ...]) -> dict[str, str]:
    """Return the kind of each target by name, from "gap:mean", "atoms.charges" or "dipole"."""
    kinds: dict[str, str] = {}
    for text in texts:
        name, _, kind = text.rpartition(":") if ":" in text else (text, "", "")
        if name.startswith("atoms.") and kind in ("", "atom"):
            name, kind = name.removeprefix("atoms."), "atom"
        kind = kind or ("dipole" if name == "dipole" else "sum")
        if kind not in KINDS:
            raise MolbatchError(
                f"The target {text!r} has the kind {kind!r}. Write NAME:sum or NAME:mean for a "
                "scalar of a molecule, atoms.NAME for one of an atom, or NAME:dipole."
            )
        if kinds.setdefault(name, kind) != kind:
            raise MolbatchError(
                f"The target {name!r} is given as both {kinds[name]} and {kind}. Keep one."
            )
    return kinds


def _add_default_sizes(settings: TrainSettings) -> TrainSettings:
    name = settings.model or DEFAULT_ARCHITECTURE
    parameters = inspect.signature(ARCHITECTURES[name]).parameters
    defaults = ARCHITECTURES[name].training_defaults(settings.minutes)
    sizes: dict[str, Any] = {
        size: getattr(settings, size) or defaults.get(size, parameters[size].default)
        for size in _SIZES
        if size in parameters
    }
    return dataclasses.replace(settings, model=name, **sizes)


def _add_default_schedule(
    settings: TrainSettings, model: Potential, part: Survey, loss: Loss, trained: bool
) -> TrainSettings:
    """Return the settings with the limit, the learning rate and the batch size filled in."""
    # A user's subclass may have an attribute of its own by that name.
    built_in = next((kind for kind in ARCHITECTURES.values() if isinstance(model, kind)), Potential)
    rate = built_in.training_defaults(settings.minutes).get("learning_rate", RATE)
    defaults: dict[str, Any] = {
        "learning_rate": settings.learning_rate or (FINE_TUNING_RATE if trained else rate)
    }
    if not (settings.minutes or settings.epochs or settings.steps):
        defaults["epochs"] = DEFAULT_EPOCHS
    if not (settings.batch_size or settings.max_atoms):
        # A step wants enough labels to point the right way, and no more: some 64 atoms' forces or
        # 16 frames' energies. Larger sets are noisier, and a GPU takes more in the same time.
        per_atom = any(target.per_atom for target in loss.targets)
        frames = 64 * len(part) / max(part.atoms, 1) if per_atom else 16
        on_gpu = model.device.type == "cuda"
        frames *= min(max((len(part) / 2000) ** 0.33, 1), 8) * (4 if on_gpu else 1)
        defaults["batch_size"] = max(1, min(round(frames), len(part)))
    return dataclasses.replace(settings, **defaults)


def _build_model(part: Survey, kinds: dict[str, str], settings: TrainSettings) -> Potential:
    """Return a new model of the training part's elements, with weights from torch's seed."""
    keys = {name: KINDS[kind](name).key for name, kind in kinds.items()}
    for key in keys.values():
        part.require(key)
    weights, units = RowWeights(settings), part.frames.meta.units
    energy = any(weights.of_target(t) and part.holds(t.key) for t in ENERGY_AND_DERIVATIVES)
    if not (energy or kinds):
        raise _nothing_to_learn_error(part)
    options = {key: value for key in _OF_THE_MODEL if (value := getattr(settings, key)) is not None}
    return ARCHITECTURES[str(settings.model)](
        sorted(part.elements),
        targets=kinds,
        energy=energy,
        charge=CHARGE in part.states,
        multiplicity=MULTIPLICITY in part.states,
        units={name: units[key] for name, key in keys.items() if key in units},
        **options,
    ).float()


def _require_accepted(model: Potential, part: Survey, name: str) -> None:
    """Refuse now what the model would refuse in the middle of the run."""
    if unknown := part.elements - set(model.elements):
        raise MolbatchError(
            f"The {name} frames have {list_symbols(unknown)}, which no training frame has. Train "
            "on some frames with it, or leave those frames out."
        )
    for (state,) in sorted(part.states):
        if not getattr(model, f"uses_{state}"):
            raise MolbatchError(
                f"Some {name} frames have a {state} that the model cannot use. Leave them out, or "
                f"train a model with {state}=True on such frames."
            )


def _build_loss(model: Potential, parts: Parts, settings: TrainSettings) -> Loss:
    """Return a loss with a term for each target that has a weight and a training label."""
    part, targets, weights = parts.training, targets_of(model), RowWeights(settings)
    further = [name for name in model.targets if name != "energy"]
    if unknown := [name for name in settings.target_weights or {} if name not in further]:
        raise MolbatchError(f"target_weights names {unknown}, but the targets are {further}.")
    for key in weights.keys():
        part.require(key)
    if settings.group_by is not None:
        surveys = parts.by_name(of_source=True).values()
        if not any(survey.holds((settings.group_by,)) for survey in surveys):
            part.require((settings.group_by,))
        groups = sorted({group for survey in surveys for group in survey.groups})
        if unknown := [name for name in settings.group_weights or {} if name not in groups]:
            raise MolbatchError(f"group_weights names {unknown}, but the groups are {groups}.")
    for survey in (part, parts.validation, parts.test):
        survey.check_labels(model)

    loss = Loss(weights, {t: part.totals[t.key] for t in targets if part.totals[t.key] > 0})
    if not loss.targets:
        raise _nothing_to_learn_error(part)
    for target in targets:
        expected = weights.of_target(target) and (target.name in further or part.holds(target.key))
        if expected and target not in loss.targets:
            warnings.warn(
                f"{target.name!r} is not trained: no training frame has a label for it that "
                "counts.",
                MolbatchWarning,
                stacklevel=2,
            )
    if len(parts.validation) and not any(parts.validation.holds(t.key) for t in loss.targets):
        raise MolbatchError(
            "No validation frame has a label that is trained on. Give other validation data, a "
            "larger validation_size, or validation_size=0."
        )
    return loss


def _nothing_to_learn_error(part: Survey) -> MolbatchError:
    fields = ", ".join(k if isinstance(k, str) else ".".join(k) for k in part.frames.keys())
    return MolbatchError(
        "There is nothing to learn: no training frame has an energy, forces, stress or target "
        f"with a weight above zero. The fields are: {fields}. Name the labels with --energy-key "
        "and --forces-key, or other fields with --targets."
    )
