"""The one training loop, and the state that lets it stop and go on exactly."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from molbatch.data.loader import Loader
from molbatch.errors import MolbatchError
from molbatch.keys import DATASET_INDEX, FILLER
from molbatch.nn import Potential
from molbatch.nn.terms import reach_of
from molbatch.ragged import Batch
from molbatch.training.checkpoints import Checkpoint
from molbatch.training.compiled_step import CompiledStep
from molbatch.training.distributed import Ranks
from molbatch.training.evaluate import Evaluation
from molbatch.training.frames import FRAME_KEYS, name_frames, predict_targets
from molbatch.training.interrupts import Interrupts
from molbatch.training.learning_rate import RunLimits, rate_factor
from molbatch.training.loss import Loss
from molbatch.training.monitor import Monitor
from molbatch.training.run_folder import RunFolder
from molbatch.training.settings import TrainSettings
from molbatch.training.soap import WIDEST_ROTATED, Soap
from molbatch.training.split import Parts
from molbatch.training.survey import Survey

VALIDATIONS = 20
CLOSING_SECONDS = 2.5
# Evaluating an atom takes about this share of the time that training on it takes.
EVALUATION_COST = 0.45


# These fields of `State` are stored in checkpoints, under these names.
STORED_STATE = (
    "step", "epoch", "batch", "seconds", "wall_seconds", "best_loss", "best_step", "stale", "sums",
    "history",
)  # fmt: skip


@dataclass
class State:
    """All that changes during a run, besides tensors and the loader's place.

    Attributes:
        batch: Steps taken in the current epoch.
        seconds: Spent in the loop, over all resumes.
        wall_seconds: Spent in all, set-up included, when the last checkpoint was written.
        stale: Validations since the best one.
        sums: The loss and the gradient's norm, summed since the last validation.
        history: The lines of `metrics.jsonl`.
    """

    step: int = 0
    epoch: int = 0
    batch: int = 0
    seconds: float = 0.0
    wall_seconds: float = 0.0
    best_loss: float | None = None
    best_step: int | None = None
    stale: int = 0
    sums: list[float] = field(default_factory=lambda: [0.0, 0.0])
    history: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Trainer:
    """Each rank runs a trainer. The ranks add their gradients, so their weights stay equal.

    Attributes:
        started: The `time.monotonic()` at which this call or command began.
        about: What each checkpoint says about the run, to check a resume against.
    """

    model: Potential
    loss: Loss
    parts: Parts
    settings: TrainSettings
    ranks: Ranks
    folder: RunFolder
    monitor: Monitor
    started: float
    about: dict[str, Any]

    def __post_init__(self) -> None:
        settings, part = self.settings, self.parts.training
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise MolbatchError("The model has no weights to train. Unfreeze some of them.")
        widest = WIDEST_ROTATED if settings.optimizer == "soap" else 0
        self.optimizer = Soap(self.model.parameters(), settings.weight_decay, widest)
        self.average = [p.detach().clone() for p in self.optimizer.parameters if settings.averaging]
        self.best: dict[str, Tensor] = {}
        self.state = State()
        on_gpu = self.ranks.device.type != "cpu"
        load = functools.partial(
            Loader,
            part.frames,
            settings.batch_size,
            max_atoms=settings.max_atoms,
            cutoff=reach_of(self.model),
            shuffle=True,
            seed=settings.seed,
            fields=[key for key in (*FRAME_KEYS, *self.loss.keys) if key in part.frames],
            with_index=True,
            rank=self.ranks.rank,
            world_size=self.ranks.size,
            device=self.ranks.device if on_gpu else None,
        )
        self._compiled = CompiledStep(self.model, load) if settings.compile else None
        self.loader = load(fixed_shapes=bool(self._compiled and self._compiled.fixed_shapes))
        self._epoch_steps = len(self.loader)
        self._clocks = time.monotonic(), time.thread_time()

    def run(self, interrupts: Interrupts) -> int:
        """Train to the nearest limit. Return the signal that cut the run short, or 0."""
        state, settings = self.state, self.settings
        limits = RunLimits(settings.steps, settings.epochs)
        if settings.minutes is not None:
            limits.deadline = self.started + 60 * settings.minutes - state.wall_seconds
        origin, saved_at = time.monotonic() - state.seconds, time.monotonic()
        self.model.train()
        compiling = self._compiled is not None
        with closing(self._batches()) as batches:
            while True:
                state.seconds = time.monotonic() - origin
                limits.reserve = self._closing_seconds()
                progress, signal, overdue = self.ranks.largest(
                    limits.progress(state.step, self._epochs_done(), state.seconds),
                    interrupts.received,
                    time.monotonic() - saved_at > 60 * settings.checkpoint_minutes,
                )
                # However short the time, a run takes one step.
                progress = progress if state.step else 0.0
                self.monitor.advance(progress, state.seconds)
                if not signal and self._validation_is_due(progress):
                    self._validate(progress)
                    overdue = True
                if signal and not self.best and self.ranks.leads:
                    self.model.save(self.folder.model)
                if signal or overdue:
                    self.save()
                    saved_at = time.monotonic()
                if signal or progress >= 1 or self.out_of_patience:
                    return int(signal)
                if self._compiled and compiling:
                    self.monitor.say(self._compiled.notice)
                self._step(next(batches), rate_factor(progress, state.step))
                if compiling:
                    # Counted as training, that time would skip the start of the schedule.
                    compiling, origin = False, time.monotonic() - state.seconds
                    self._clocks = time.monotonic(), time.thread_time()

    @property
    def out_of_patience(self) -> bool:
        return self.settings.patience is not None and self.state.stale >= self.settings.patience

    def evaluate(self, part: Survey) -> Evaluation:
        return Evaluation(
            self.model, part, self.loss.targets, loss=self.loss, ranks=self.ranks,
            group_by=self.settings.group_by,
            max_atoms=self.settings.max_atoms,
        )  # fmt: skip

    def save(self) -> None:
        if not self.ranks.leads:
            return
        parts = {**self._live_tensors(), "best": self.best}
        state = dataclasses.replace(self.state, wall_seconds=self.wall_seconds())
        Checkpoint(
            {f"{part}/{name}": t for part, named in parts.items() for name, t in named.items()},
            {
                **self.about,
                "loop": {name: getattr(state, name) for name in STORED_STATE},
                "loader": self.loader.state_dict(),
                "ranks": self.ranks.size,
            },
        ).write(self.folder.checkpoint)

    def restore(self, checkpoint: Checkpoint) -> None:
        for part, live in self._live_tensors().items():
            checkpoint.refill(part, live)
        self.best = checkpoint.part("best")
        self.state = State(**{name: checkpoint.state["loop"][name] for name in STORED_STATE})
        self.optimizer.steps = self.state.step
        if checkpoint.state["ranks"] == self.ranks.size:
            self.loader.load_state_dict(checkpoint.state["loader"])
        else:
            self.monitor.say("The number of processes has changed, so the epoch begins again.")
            self.loader.set_epoch(self.state.epoch)
            self.state.batch = 0
        self._epoch_steps = self.state.batch + len(self.loader)

    def wall_seconds(self) -> float:
        return self.state.wall_seconds + time.monotonic() - self.started

    def _live_tensors(self) -> dict[str, dict[str, Tensor]]:
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.tensors(),
            "average": {str(number): tensor for number, tensor in enumerate(self.average)},
        }

    def _batches(self) -> Generator[Batch, None, None]:
        while True:
            yield from self.loader

    def _epochs_done(self) -> float:
        return self.state.epoch + self.state.batch / self._epoch_steps

    def _closing_seconds(self) -> float:
        """Return the seconds to keep for the last validation, the final errors and the plots."""
        limit, seconds = 60 * (self.settings.minutes or 0), self.state.seconds
        # On a busy machine, the plots will wait for the processor as the steps have.
        slowness = (time.monotonic() - self._clocks[0] + 1) / (
            time.thread_time() - self._clocks[1] + 1
        )
        reserve = min(CLOSING_SECONDS * max(slowness, 1), limit / 4)
        # The first steps, which fill caches and may compile, say little about the speed.
        if limit and seconds > limit / 10 and self.state.step > 10:
            parts = self.parts
            passes = (2 * len(parts.validation) + len(parts.test)) / len(parts.training)
            reserve += EVALUATION_COST * passes * seconds / max(self._epochs_done(), 1e-9)
        return reserve

    def _step(self, batch: Batch, rate_share: float) -> None:
        state, optimizer, settings = self.state, self.optimizer, self.settings
        self._seed_step()
        with self._compiled.in_use() if self._compiled else nullcontext():
            predicted = predict_targets(self.model, batch, self.loss.targets)
        loss = self.loss(predicted, batch) * self._epoch_steps
        optimizer.gather(torch.autograd.grad(loss, optimizer.parameters, allow_unused=True))
        norm = self.ranks.sum_(optimizer.gradient).norm()
        value, norm = self.ranks.sum_(loss.detach().clone()).item(), norm.item()
        if not math.isfinite(value + norm):
            raise self._non_finite_error(predicted, batch)
        if settings.clip and norm > settings.clip:
            optimizer.gradient.mul_(settings.clip / norm)
        optimizer.step(rate_share * (settings.learning_rate or 0.0))
        if self.average:
            # Early on the memory is shorter, so that the first weights fade quickly.
            decay = min(settings.averaging, (1 + state.step) / (10 + state.step))
            with torch.no_grad():
                torch._foreach_lerp_(self.average, optimizer.parameters, 1 - decay)
        state.sums = [state.sums[0] + value, state.sums[1] + norm]
        state.step, state.batch = state.step + 1, state.batch + 1
        if state.batch == self._epoch_steps:
            state.epoch, state.batch = state.epoch + 1, 0
            self._epoch_steps = len(self.loader)

    def _seed_step(self) -> None:
        """Make a step's random numbers, such as dropout's, depend on its number alone."""
        seed = hash((self.settings.seed, self.ranks.rank, self.state.step)) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _non_finite_error(self, predicted: Batch, batch: Batch) -> MolbatchError:
        faulty, index = self.loss.non_finite_frames(predicted, batch), batch.column(DATASET_INDEX)
        (worst,) = self.ranks.largest(max(index[faulty].tolist(), default=-1))
        if faulty.any():
            fault = f"The loss is not finite for {name_frames(batch, faulty)}"
        elif worst >= 0:
            fault = f"The loss is not finite for frame {int(worst)}"
        else:
            real = ~batch.get(FILLER, faulty)
            fault = f"The gradient is not finite for the batch of {name_frames(batch, real)}"
        return MolbatchError(
            f"{fault}, at step {self.state.step + 1}. Check for atoms that overlap and for wild "
            f"labels, or lower the learning rate. {self.folder.checkpoint} predates the fault."
        )

    def _validation_is_due(self, progress: float) -> bool:
        state, every = self.state, self.settings.validate_every
        last = state.history[-1] if state.history else {"step": 0, "progress": 0.0}
        if state.step == last["step"]:
            return False
        if progress >= 1:
            return True
        if every is not None:
            return state.step % every == 0
        return int(progress * VALIDATIONS + 1e-9) != int(last["progress"] * VALIDATIONS + 1e-9)

    def _validate(self, progress: float) -> None:
        state, validation = self.state, self.parts.validation
        steps = state.step - (state.history[-1]["step"] if state.history else 0)
        with self._use_average():
            result = self.evaluate(validation) if len(validation) else None
            loss = None if result is None else result.loss
            state.stale += 1
            if loss is None or state.best_loss is None or loss < state.best_loss:
                state.best_loss, state.best_step, state.stale = loss, state.step, 0
                self.best = {k: v.to("cpu", copy=True) for k, v in self.model.state_dict().items()}
                if self.ranks.leads:
                    self.model.save(self.folder.model)
        line = {
            "step": state.step,
            "epoch": self._epochs_done(),
            "progress": progress,
            "seconds": state.seconds,
            "learning_rate": rate_factor(progress, state.step) * (self.settings.learning_rate or 0),
            "gradient_norm": state.sums[1] / steps,
            "training_loss": state.sums[0] / steps,
            "validation_loss": loss,
            "validation": {} if result is None else result.metrics.errors,
        }
        state.history.append(line)
        state.sums = [0.0, 0.0]
        if self.ranks.leads:
            self.folder.add_metrics(line)
        self.monitor.report_validation(line)

    @contextmanager
    def _use_average(self) -> Iterator[None]:
        """Give the model its averaged weights for a while, if the run keeps any."""
        self._swap_average()
        try:
            yield
        finally:
            self._swap_average()

    @torch.no_grad()
    def _swap_average(self) -> None:
        for parameter, average in zip(self.optimizer.parameters, self.average, strict=False):
            held = parameter.clone()
            parameter.copy_(average)
            average.copy_(held)
