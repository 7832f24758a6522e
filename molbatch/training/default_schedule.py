"""The batch size, the length and the learning rate of a run whose settings leave them open."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from molbatch.nn import Potential
from molbatch.nn.architectures import ARCHITECTURES
from molbatch.training.loss import Loss
from molbatch.training.settings import TrainSettings
from molbatch.training.survey import Survey

DEFAULT_EPOCHS = 100
RATE, FINE_TUNING_RATE = 2.5e-3, 1e-3
# With fewer pairs, a GPU should finish a step's kernels sooner than the host can launch them.
PAIRS_ON_GPU = 20_000
FEWEST_BATCHES = 8  # In an epoch on a GPU.
# A run of this many steps may give up any further ones for larger batches.
AMPLE_STEPS = 100_000


def add_default_schedule(
    settings: TrainSettings, model: Potential, part: Survey, loss: Loss, trained: bool
) -> TrainSettings:
    """Return the settings with the limit, the learning rate and the batch size filled in."""
    # A user's subclass may have an attribute of its own by that name.
    built_in = next((kind for kind in ARCHITECTURES.values() if isinstance(model, kind)), Potential)
    own = built_in.training_defaults(settings.minutes)
    rate = own.get("learning_rate", RATE)
    defaults: dict[str, Any] = {
        "learning_rate": settings.learning_rate or (FINE_TUNING_RATE if trained else rate)
    }
    if not (settings.minutes or settings.epochs or settings.steps):
        only_classes = loss.targets and all(target.is_class for target in loss.targets)
        defaults["epochs"] = own.get("class_epochs" if only_classes else "epochs", DEFAULT_EPOCHS)
    if settings.averaging is None:
        defaults["averaging"] = own.get("averaging", 0.0)
    if settings.batch_size or settings.max_atoms:
        return dataclasses.replace(settings, **defaults)

    frames = _count_needed_frames(part, loss, own)
    if model.device.type != "cpu" and model.cutoff is not None:
        # The batch grows to fill the GPU, but the run keeps the steps that a CPU would take.
        pairs = float(model.average_neighbors) * part.atoms / len(part)
        filling = max(frames, int(min(PAIRS_ON_GPU / max(pairs, 1), len(part) / FEWEST_BATCHES)))
        epochs = defaults.get("epochs", settings.epochs)
        steps = min(epochs * len(part) / frames, AMPLE_STEPS) if epochs else 0
        if settings.epochs:
            filling = max(frames, min(filling, int(settings.epochs * len(part) / steps)))
        elif epochs:
            defaults["epochs"] = max(epochs, math.ceil(round(steps * filling / len(part), 6)))
        frames = filling
    return dataclasses.replace(settings, **defaults, batch_size=frames)


def _count_needed_frames(part: Survey, loss: Loss, own: Mapping[str, float]) -> int:
    """Return how many frames hold enough labels to point a step the right way, and no more."""
    # That is some 64 atoms' forces or 16 frames' energies. Larger sets are noisier.
    per_atom = any(target.per_atom for target in loss.targets)
    frames = 64 * len(part) / max(part.atoms, 1) if per_atom else 16
    if "batch_size" in own:  # A small set still wants some 32 steps an epoch.
        frames = min(own["batch_size"], max(len(part) / 32, 16))
    frames *= min(max((len(part) / 2000) ** 0.33, 1), 8)
    return max(1, min(round(frames), len(part)))
