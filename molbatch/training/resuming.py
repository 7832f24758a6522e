"""What a checkpoint says about its run, and the checks that a resume is the same run."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import torch

from molbatch.errors import MolbatchError
from molbatch.nn import Potential
from molbatch.nn.architectures import ARCHITECTURES
from molbatch.nn.files import DTYPES, describe_model
from molbatch.nn.rebuilding import build
from molbatch.training.checkpoints import Checkpoint
from molbatch.training.loss import Loss
from molbatch.training.settings import FREE_ON_RESUME, TrainSettings, overlay
from molbatch.training.split import Parts

_LIMITS = ("minutes", "epochs", "steps")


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
    }
    return json.loads(json.dumps(about, default=str))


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
    checkpoint: Checkpoint, instance: Potential | None, device: torch.device
) -> Potential:
    """Return a model of the run's shape and dtype, for the checkpoint to fill."""
    saved = checkpoint.state["model"]
    dtype = DTYPES[saved["dtype"]]
    if instance is None:
        if not (saved["built_in"] and saved["architecture"] in ARCHITECTURES):
            raise MolbatchError(
                f"The run trains a {saved['architecture']}, which is not among molbatch's own "
                "architectures. Resume it in Python, with an instance as model=."
            )
        return build(ARCHITECTURES[saved["architecture"]], saved["settings"]).to(device, dtype)
    if list(instance.elements) != saved["elements"]:
        instance = instance.with_elements(saved["elements"])
    now = describe_model(instance)
    for name in ("architecture", "elements", "settings"):
        if now[name] != saved[name]:
            raise MolbatchError(
                f"The run's model has the {name} {saved[name]}, and this one has {now[name]}. "
                "Resume with a model that is built the same way."
            )
    return instance.to(device, dtype)


def require_same_data(checkpoint: Checkpoint, parts: Parts) -> None:
    for name, fingerprint in parts.fingerprints().items():
        if checkpoint.state["data"][name] != fingerprint:
            raise MolbatchError(
                f"The {name} data is not what the run began with. Give the same sources and "
                "reading options, or start a new run from its model file."
            )
