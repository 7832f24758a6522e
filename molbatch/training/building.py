"""The model of a new run: found, built or wrapped, and then grown to what the data asks of it."""

from __future__ import annotations

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from molbatch.checks import suggest
from molbatch.data.dataset import Dataset, numbered_chunks
from molbatch.data.opening import Data
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.keys import CHARGE, MULTIPLICITY, POSITIONS
from molbatch.nn import Potential, load_model
from molbatch.nn.architectures import ARCHITECTURES
from molbatch.nn.charges import charges_of
from molbatch.nn.elements import list_symbols
from molbatch.nn.prediction import spare_conformers
from molbatch.nn.preparation import accepts_state
from molbatch.nn.rebuilding import TensorBudget, grow
from molbatch.nn.targets import ENERGY_AND_DERIVATIVES, KINDS, parse_targets
from molbatch.nn.terms import has_electrostatics
from molbatch.nn.wrapped import Wrapped, linked_model, wrap_module
from molbatch.paths import as_path
from molbatch.training.frames import NO_GROUP, group_names, name_frames, take_sample
from molbatch.training.loss import RowWeights
from molbatch.training.settings import OWN_LOSS, TrainSettings
from molbatch.training.split import TEST, TRAINING, VALIDATION, Parts
from molbatch.training.survey import Survey

DEFAULT_ARCHITECTURE, DEFAULT_WITHOUT_POSITIONS = "moments", "mpnn"
MOST_WEIGHTS = 250_000_000
_SIZES = ("cutoff", "features", "layers", "radial", "revision")


def find_model(given: nn.Module | None, settings: TrainSettings) -> nn.Module | None:
    """Return the instance or the model in a file to start from, or None if one is to be built."""
    name = settings.model
    if given is None and name is not None and name not in ARCHITECTURES:
        if not as_path(name, "A model file").exists():
            raise MolbatchError(
                f"The model {name!r} is neither a file nor one of {', '.join(ARCHITECTURES)}."
                + suggest(name.lower(), ARCHITECTURES)
            )
        given = load_model(name)
    if given is None or (model := linked_model(given)) is None:
        return given
    own = {**model.settings, "cutoff": model.cutoff}
    if clashes := [k for k in _SIZES if (asked := getattr(settings, k)) and asked != own.get(k)]:
        raise MolbatchError(
            f"The model is built already, so its {' and '.join(clashes)} cannot change. Leave "
            "that out, or train a new model."
        )
    return model


def reads_positions(model: nn.Module | None, settings: TrainSettings) -> bool:
    """Return whether a run's model may read positions, as far as is known before the data is."""
    if model is None:
        architecture = ARCHITECTURES[settings.model or DEFAULT_ARCHITECTURE]
        return "cutoff" in inspect.signature(architecture).parameters
    return not isinstance(model, Potential) or model._needs_positions


def choose_for_smiles(
    settings: TrainSettings, data: Data | None, reading: Mapping[str, Any]
) -> TrainSettings:
    """Return the settings with the bond-graph model for classes of SMILES, unless one is named.

    Other targets of SMILES keep the first release's model, which embeds them, with a notice.
    """
    is_open = not (settings.model or settings.cutoff or settings.radial or "conformers" in reading)
    if data is None or not is_open or "conformers" not in spare_conformers(data, reading, False):
        return settings
    if "class" in parse_targets(settings.targets).values():
        return dataclasses.replace(settings, model=DEFAULT_WITHOUT_POSITIONS)
    warnings.warn(
        "Each SMILES is embedded in 3D, to train Moments. The bond-graph model is much quicker: "
        "give --model mpnn. To go on without this notice, give --conformers 1.",
        MolbatchWarning,
        stacklevel=2,
    )
    return settings


def choose_architecture(settings: TrainSettings, data: Dataset) -> TrainSettings:
    """Return the settings with a new model's name and sizes filled in."""
    default = DEFAULT_ARCHITECTURE if POSITIONS in data else DEFAULT_WITHOUT_POSITIONS
    name = settings.model or (default if "bonds" in data.levels else DEFAULT_ARCHITECTURE)
    parameters = inspect.signature(ARCHITECTURES[name]).parameters
    if unknown := [size for size in _SIZES if size not in parameters and getattr(settings, size)]:
        raise MolbatchError(f"The model {name} has no {unknown[0]}. Leave that setting out.")
    defaults = ARCHITECTURES[name].training_defaults(settings.minutes)
    sizes: dict[str, Any] = {
        size: getattr(settings, size) or defaults.get(size, parameters[size].default)
        for size in _SIZES
        if size in parameters
    }
    return dataclasses.replace(settings, model=name, **sizes)


def choose_kinds(
    settings: TrainSettings, model: Potential | None, positions: bool
) -> dict[str, str]:
    """Return the kind of each target that the settings name. A model's own keeps its kind."""
    kinds = parse_targets(settings.targets, "sum" if positions else "mean")
    for name, own in ({} if model is None else model.targets).items():
        if name in settings.targets or (isinstance(model, Wrapped) and kinds.get(name) == "dipole"):
            kinds[name] = own
        if kinds.get(name, own) != own:
            raise MolbatchError(
                f"The model is built already, so its targets cannot change: {name!r} has the kind "
                f"{own!r}. Leave that out, or train a new model."
            )
    return kinds


def wrap_for_training(
    module: nn.Module, data: Dataset, settings: TrainSettings, layout: str | None
) -> Wrapped:
    """Return a model around a user's module, which has its targets but not yet its elements."""
    if unknown := [
        name for name in (*_SIZES[1:], "zbl", "electrostatics") if getattr(settings, name)
    ]:
        raise MolbatchError(f"{unknown[0]} is for molbatch's own models. Leave that setting out.")
    kinds = choose_kinds(settings, None, POSITIONS in data)
    infer = settings.loss != OWN_LOSS
    return wrap_module(module, take_sample(data), layout, settings.cutoff, kinds, infer)


def wants_electrostatics(settings: TrainSettings, part: Survey) -> bool:
    """Return whether a new built-in model with a cutoff gets the Coulomb energy."""
    if settings.electrostatics is not None:
        return settings.electrostatics
    return CHARGE in part.states and _fits_energy(settings, part)


def _fits_energy(settings: TrainSettings, part: Survey) -> bool:
    weights = RowWeights(settings)
    return any(weights.of_target(t) and part.holds(t.key) for t in ENERGY_AND_DERIVATIVES)


def build_model(
    parts: Parts, kinds: dict[str, str], settings: TrainSettings, wrapped: Wrapped | None
) -> Potential:
    """Return a new model of the training part's elements, with weights from torch's seed."""
    part, energy = parts.training, _fits_energy(settings, parts.training)
    if wrapped is not None:
        kinds = {name: kind for name, kind in wrapped.targets.items() if name != "energy"}
        energy = "energy" in wrapped.targets
    elif not (energy or kinds):
        raise nothing_to_learn_error(part)
    common = {
        "elements": sorted(part.elements),
        "targets": kinds,
        "energy": energy,
        "charge": CHARGE in part.states,
        "multiplicity": MULTIPLICITY in part.states,
        "units": _find_units(part, kinds),
    }
    if settings.fidelity_key is not None:
        sources = _list_sources(part, settings.fidelity_key)
        common |= {"fidelity_key": settings.fidelity_key, "fidelities": sources}
    if wrapped is not None:
        return wrapped._rebuild({**wrapped.settings, **common})
    sizes = {k: value for k in (*_SIZES, "zbl") if (value := getattr(settings, k)) is not None}
    if settings.cutoff is not None:
        if wants_electrostatics(settings, part):
            common["electrostatics"] = True
        elif "dipole" in kinds.values():
            common["local_charges"] = True
    fault = (
        f"A model of these sizes has more than {MOST_WEIGHTS:,} weights, the most that "
        "training builds. Give fewer features or layers."
    )
    with TensorBudget(MOST_WEIGHTS, fault):
        return ARCHITECTURES[str(settings.model)](**common, **sizes).float()  # type: ignore[arg-type]


def grow_model(
    model: Potential,
    parts: Parts,
    kinds: dict[str, str],
    settings: TrainSettings,
    say: Callable[[str], None],
) -> Potential:
    """Return the model, or a copy with the elements, targets, inputs and terms that it lacks."""
    part, old = parts.training, model
    wanted = set(part.elements)
    if not model._needs_positions and not model._takes_any_element:
        # A scaffold split of a table leaves a few rare elements in the held-out parts alone.
        wanted |= parts.validation.elements | parts.test.elements
    if lacking := wanted - set(model.elements):
        say(f"The model grows to take {list_symbols(lacking)}.")
        model = model.with_elements(sorted(lacking))
    if added := {name: kind for name, kind in kinds.items() if name not in model.targets}:
        say(f"The model grows to predict {', '.join(added)}.")
        own = {name: kind for name, kind in model.targets.items() if name != "energy"}
        model = grow(model, targets=own | added, units=model.units | _find_units(part, added))
    for (state,) in sorted(part.states):
        if old.is_calibrated and not accepts_state(model, state):
            model = _add_state(model, state, say)
    if (key := settings.fidelity_key) is not None:
        if model.fidelity_key not in (None, key):
            raise MolbatchError(
                f"The model's sources of labels are named by {model.fidelity_key!r}, not {key!r}. "
                "Rename that field of the data."
            )
        sources = list(dict.fromkeys([*model.fidelities, *_list_sources(part, key)]))
        if sources != list(model.fidelities) or model.fidelity is not None:
            say(f"The model has a head for each of {', '.join(sources)}.")
            model = grow(model, fidelity_key=key, fidelities=sources)
            model.fidelity = None
    if settings.zbl and not model.settings.get("zbl"):
        say("The model gains ZBL repulsion.")
        model = grow(model, zbl=True)
    if settings.electrostatics and not has_electrostatics(model):
        say("The model gains electrostatics.")
        model = grow(model, electrostatics=True)
        if old.is_calibrated and (charges := charges_of(model)) is not None:
            # Its network has learnt the bonds' polarity already. At zero nothing would grow.
            charges.electronegativity.detach().mul_(0.1)
    elif settings.electrostatics is False and has_electrostatics(model):
        raise MolbatchError(
            "The model is built already, so it cannot lose its electrostatics. Leave that setting "
            "out, or train a new model."
        )
    elif settings.electrostatics is None and model.uses_charge and not old.uses_charge:
        say("It sees no further than its cutoff, unless you add electrostatics (--electrostatics).")
    return model


def require_accepted(model: Potential, parts: Parts, trained: bool) -> None:
    """Refuse now what the model would refuse in the middle of the run. Name untried elements."""
    seen = parts.training.elements
    for name, part in parts.by_name().items():
        if name not in (TRAINING, VALIDATION, TEST):
            continue
        if (unknown := part.elements - set(model.elements)) and not model._takes_any_element:
            raise MolbatchError(
                f"The {name} frames have {list_symbols(unknown)}, which no training frame has. "
                "Train on some frames with it, or leave those frames out."
            )
        for (state,) in sorted(part.states):
            if not accepts_state(model, state):
                raise MolbatchError(
                    f"Some {name} frames have a {state} that the model cannot use. Leave them "
                    f"out, or train a model with {state}=True on such frames."
                )
        part.check_inputs(model)
    held_out = parts.validation.elements | parts.test.elements
    if unseen := held_out - seen - set(model.elements if trained else ()):
        fault = (
            f"Some held-out frames have {list_symbols(unseen)}, which no training frame has. "
            "Their predictions are extrapolations, and count in the errors."
        )
        warnings.warn(fault, MolbatchWarning, stacklevel=2)
    if not trained and (unseen := set(model.elements) - seen - held_out):
        warnings.warn(
            f"The model takes {list_symbols(unseen)}, which no training frame has, so what it "
            "predicts for such structures is meaningless. Leave that out of its elements.",
            MolbatchWarning,
            stacklevel=2,
        )


def record_field_shapes(model: Potential, part: Survey) -> None:
    """Let a model that requires fields learn the shapes of their rows, to check inputs against."""
    if model.requires and not model._field_shapes:
        sample, keys = take_sample(part.frames), model._further_keys(())
        model._field_shapes = {
            key: sample.column(key).shape[1:] for key in keys if key in sample.fields
        }


def nothing_to_learn_error(part: Survey) -> MolbatchError:
    fields = ", ".join(k if isinstance(k, str) else ".".join(k) for k in part.frames.keys())
    return MolbatchError(
        "There is nothing to learn: no training frame has an energy, forces, stress or target "
        f"with a weight above zero. The fields are: {fields}. Name the labels with --energy-key "
        "and --forces-key, or other fields with --targets."
    )


def _add_state(model: Potential, state: str, say: Callable[[str], None]) -> Potential:
    """Return a model that takes a "charge" or "multiplicity", if its architecture reads that."""
    try:
        grown = grow(model, **{state: True})
    except MolbatchError:
        return model
    has_more = len(grown.state_dict()) > len(model.state_dict())
    if not (has_more or model.uses_charge or model.uses_multiplicity or model._holds_module):
        return model
    say(f"The model grows to take a {state}.")
    return grown


def _find_units(part: Survey, kinds: dict[str, str]) -> dict[str, str]:
    """Return the unit of each target that has one. Some training frame must hold each."""
    keys, units = (
        {name: KINDS[kind](name).key for name, kind in kinds.items()},
        part.frames.meta.units,
    )
    for key in keys.values():
        part.require(key)
    return {name: units[key] for name, key in keys.items() if key in units}


def _list_sources(part: Survey, key: str) -> list[str]:
    """Return the values of the field that names each frame's source of labels, as text."""
    sources: set[str] = set()
    for batch in numbered_chunks(part.frames, [(key,), ("name",)]):
        names = group_names(batch, key)
        if NO_GROUP in names:
            lacking = torch.tensor([name == NO_GROUP for name in names])
            raise MolbatchError(
                f"The field {key!r}, which fidelity_key names, is missing in "
                f"{name_frames(batch, lacking)}. Set it for every frame."
            )
        sources.update(names)
    if len(sources) > 64:
        raise MolbatchError(
            f"The field {key!r} has {len(sources)} values, and a model takes at most 64 sources of "
            "labels. Name the field that tells the methods apart."
        )
    return sorted(sources)
