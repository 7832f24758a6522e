"""The model's size, the batch, the length and the rate of a run that leaves them open."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from molbatch.keys import FORCES
from molbatch.nn import Moments, Potential
from molbatch.nn.architectures import ARCHITECTURES
from molbatch.training import model_size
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
SLOW_MOMENTUM = 25.0
# Without a decay, that momentum lets weights grow until forces on unfamiliar atoms are huge. The
# decay's ratio to the rate sets the size at which they settle.
DECAY_BY_RATE = 10
# A longer cutoff needs more waves to resolve bonds as finely.
WAVES_AN_ANGSTROM, MOST_WAVES = 1.6, 32
# In a run of more steps, Moments wants a lower rate, by this power of their number.
SHORT_RUN, RATE_EXPONENT = 3000, -0.3


def add_default_size(
    settings: TrainSettings, asked: TrainSettings, part: Survey, cores: int
) -> TrainSettings:
    """Return a new Moments model's settings with sizes that suit it, unless they were asked."""
    if settings.model != Moments.built_in_name or not settings.cutoff:
        return settings
    if not asked.radial and settings.revision != 1:
        waves = max(round(settings.cutoff * WAVES_AN_ANGSTROM), settings.radial or 1)
        settings = dataclasses.replace(settings, radial=min(waves, MOST_WAVES))
    if not settings.minutes:
        return settings
    assert settings.cutoff
    frames = model_size.count_frames_in(settings.minutes, cores, part, settings.cutoff)
    needed = _count_needed_frames(part, part.holds(FORCES), {})
    size = model_size.choose_size(_count_steps(settings, part, frames, needed), part)
    return dataclasses.replace(
        settings, features=asked.features or size.features, layers=asked.layers or size.layers
    )


def add_default_schedule(
    settings: TrainSettings,
    model: Potential,
    part: Survey,
    loss: Loss,
    trained: bool,
    cores: int = 1,
) -> TrainSettings:
    """Return the settings with the limit, the batch size and the optimiser's filled in."""
    # A user's subclass may have an attribute of its own by that name.
    built_in = next((kind for kind in ARCHITECTURES.values() if isinstance(model, kind)), Potential)
    own = built_in.training_defaults(settings.minutes)
    defaults: dict[str, Any] = {}
    if not (settings.minutes or settings.epochs or settings.steps):
        only_classes = loss.targets and all(target.is_class for target in loss.targets)
        defaults["epochs"] = own.get("class_epochs" if only_classes else "epochs", DEFAULT_EPOCHS)
    if settings.averaging is None:
        defaults["averaging"] = own.get("averaging", 0.0)
    if not (settings.batch_size or settings.max_atoms):
        # Half of what further cores give goes into the batch, of which each needs a share.
        grows = settings.minutes and model._has_tape and model.device.type == "cpu"
        per_atom = any(target.per_atom for target in loss.targets)
        frames = _count_needed_frames(part, per_atom, own, cores**0.5 if grows else 1.0)
        defaults["batch_size"] = frames
        if model.device.type != "cpu" and model.cutoff is not None:
            defaults |= _fill_gpu(settings, defaults.get("epochs"), model, part, frames)
    settings = dataclasses.replace(settings, **defaults)

    rate = FINE_TUNING_RATE if trained else own.get("learning_rate", RATE)
    is_new_moments = False
    if isinstance(model, Moments) and not trained:
        rate, is_new_moments = _lower_rate(rate, settings, model, part, cores), True
    rate = settings.learning_rate or rate
    slow, decay = settings.slow_momentum, settings.weight_decay
    if slow is None:
        slow = SLOW_MOMENTUM if is_new_moments and settings.optimizer == "soap" else 0.0
    if decay is None:
        decay = round(DECAY_BY_RATE * rate, 12) if is_new_moments and slow else 0.0
    return dataclasses.replace(settings, learning_rate=rate, slow_momentum=slow, weight_decay=decay)


def _fill_gpu(
    settings: TrainSettings, epochs: int | None, model: Potential, part: Survey, frames: int
) -> dict[str, int]:
    """Return a batch that fills a GPU, and default epochs that keep the steps of a CPU's run."""
    pairs = float(model.average_neighbors) * part.atoms / len(part)
    filling = max(frames, int(min(PAIRS_ON_GPU / max(pairs, 1), len(part) / FEWEST_BATCHES)))
    steps = min((epochs or settings.epochs or 0) * len(part) / frames, AMPLE_STEPS)
    if settings.epochs:
        filling = max(frames, min(filling, int(settings.epochs * len(part) / steps)))
    elif epochs:
        epochs = max(epochs, math.ceil(round(steps * filling / len(part), 6)))
        return {"batch_size": filling, "epochs": epochs}
    return {"batch_size": filling}


def _lower_rate(
    rate: float, settings: TrainSettings, model: Moments, part: Survey, cores: int
) -> float:
    """Return the rate for a long run, from that of a short one."""
    frames = math.inf
    if settings.minutes:
        frames = model_size.count_frames_in(settings.minutes, cores, part, model.cutoff)
        frames /= model_size.relative_cost(model.sender.shape[1], len(model.blocks))
    batch = settings.batch_size or max((settings.max_atoms or 0) * len(part) / part.atoms, 1)
    steps = _count_steps(settings, part, frames, batch)
    return float(f"{rate * max(steps / SHORT_RUN, 1) ** RATE_EXPONENT:.2g}")


def _count_steps(settings: TrainSettings, part: Survey, frames: float, batch: float) -> float:
    """Return the steps to the nearest limit, if the time allows for so many frames."""
    frames = min(frames, (settings.epochs or math.inf) * len(part))
    return min(frames / batch, settings.steps or math.inf, 1e9)


def _count_needed_frames(
    part: Survey, per_atom: bool, own: Mapping[str, float], growth: float = 1.0
) -> int:
    """Return how many frames hold enough labels to point a step the right way, and no more."""
    # That is some 64 atoms' forces or 16 frames' energies. Larger sets are noisier.
    frames = 64 * len(part) / max(part.atoms, 1) if per_atom else 16
    if "batch_size" in own:  # A small set still wants some 32 steps an epoch.
        frames = min(own["batch_size"], max(len(part) / 32, 16))
    frames *= min(max((len(part) / 2000) ** 0.33, 1), 8)
    frames = max(frames, min(frames * growth, len(part) / FEWEST_BATCHES))
    return max(1, min(round(frames), len(part)))
