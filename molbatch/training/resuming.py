"""What a checkpoint says about its run, and the checks that a resume is the same run."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from molbatch.errors import MolbatchError
from molbatch.nn import Potential
from molbatch.nn.architectures import ARCHITECTURES
from molbatch.nn.files import DTYPES, describe_model, restore_choices
from molbatch.nn.rebuilding import build, grow
from molbatch.nn.wrapped import Wrapped
from molbatch.training.checkpoints import Checkpoint
from molbatch.training.loss import Loss
from molbatch.training.screening import Screening
from molbatch.training.settings import FREE_ON_RESUME, TrainSettings, overlay
from molbatch.training.split import Parts

_LIMITS = ("minutes", "epochs", "steps")
# The settings of a model that the start of a run may have added to.
_GROWING = (
    "targets",
    "units",
    "charge",
    "multiplicity",
    "zbl",
    "fidelity_key",
    "fidelities",
    "electrostatics",
)


def describe_run(
    model: Potential, loss: Loss, parts: Parts, settings: TrainSettings, reading: Mapping[str, Any]
) -> dict[str, Any]:
    """Return what every checkpoint says about its run, as plain JSON values."""
    about = {
        "settings": dataclasses.asdict(settings),
        "reading": dict(reading),
        "model": describe_model(model),
        "data": parts.fingerprints(),
        "spreads": loss.spreads,
        "screening": parts.screening,
    }
    return json.loads(json.dumps(about, default=str))


def read_screening(checkpoint: Checkpoint) -> Screening:
    """Return what the run left out. The first release left out nothing, and has no such entry."""
    return checkpoint.state.get("screening") or Screening(zero_weight=False, outliers={})


def merge_settings(checkpoint: Checkpoint, given: Mapping[str, Any]) -> TrainSettings:
    """Return the run's own settings, with those that may change as they were given now."""
    saved = checkpoint.state["settings"]
    before = TrainSettings.of(saved)
    # The machine may be another one, and a new limit replaces all of the old.
    renewed = ["device", *(_LIMITS if given.keys() & set(_LIMITS) else ())]
    settings = TrainSettings.of(
        overlay({k: v for k, v in saved.items() if k not in renewed}, given)
    )
    for name, value in vars(settings).items():
        if name not in FREE_ON_RESUME and value != getattr(before, name):
            raise MolbatchError(
                f"The run began with {name}={getattr(before, name)!r} and cannot resume with "
                f"{value!r}. Leave that setting out, or start a new run from its model file."
            )
    return settings


def rebuild_model(
    checkpoint: Checkpoint, given: nn.Module | None, device: torch.device
) -> Potential:
    """Return a model of the run's shape and dtype, for the checkpoint to fill."""
    saved = checkpoint.state["model"]
    dtype, settings = DTYPES[saved["dtype"]], saved["settings"]
    module = given.module if isinstance(given, Wrapped) else given
    if "module" in saved and module is not None and not isinstance(module, Potential):
        instance: Potential = build(Wrapped, settings).hold(module).link()
    elif isinstance(given, Potential):
        instance, own = given, describe_model(given)["settings"]
        if list(instance.elements) != saved["elements"]:
            instance = instance.with_elements(saved["elements"])
        if grown := {
            k: settings[k] for k in _GROWING if k in settings and settings[k] != own.get(k)
        }:
            instance = grow(instance, **grown)
    elif given is None and saved["built_in"] and saved["architecture"] in ARCHITECTURES:
        instance = build(ARCHITECTURES[saved["architecture"]], settings)
    else:
        raise MolbatchError(
            f"The run trains a {saved.get('module', saved['architecture'])}, which is not among "
            "molbatch's own architectures. Resume it in Python, with an instance as model=."
        )
    restore_choices(instance, saved)
    now = describe_model(instance)
    for name in ("architecture", "elements", "settings") if given is not None else ():
        if now[name] != saved[name]:
            raise MolbatchError(
                f"The run's model has the {name} {saved[name]}, and this one has {now[name]}. "
                "Resume with a model that is built the same way."
            )
    return instance.to(device, dtype)


def require_same_data(checkpoint: Checkpoint, parts: Parts) -> None:
    now, saved = parts.fingerprints(), checkpoint.state["data"]
    for name in {**now, **saved}:
        if saved.get(name) != now.get(name):
            raise MolbatchError(
                f"The {name} data is not what the run began with. Give the same sources and "
                "reading options, or start a new run from its model file."
            )
