"""The one training loop, and the state that lets it stop and go on exactly."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from molbatch.data.loader import Loader
from molbatch.errors import MolbatchError
from molbatch.keys import DATASET_INDEX, FILLER
from molbatch.nn import Potential
from molbatch.nn.files import require_finite
from molbatch.nn.memory_budget import is_out_of_memory
from molbatch.nn.terms import reach_of
from molbatch.ragged import Batch, as_keys
from molbatch.training.checkpoints import Checkpoint
from molbatch.training.compiled_step import Captured, CompiledStep
from molbatch.training.distributed import Ranks
from molbatch.training.evaluate import Evaluation
from molbatch.training.frames import frame_keys, name_frames, predict_targets
from molbatch.training.interrupts import Interrupts
from molbatch.training.learning_rate import RunLimits, rate_factor
from molbatch.training.loss import Loss, OwnLoss
from molbatch.training.monitor import Monitor
from molbatch.training.run_folder import RunFolder
from molbatch.training.settings import TrainSettings
from molbatch.training.soap import WIDEST_ROTATED, Soap
from molbatch.training.split import Parts
from molbatch.training.step_loader import StepBatch, StepLoader
from molbatch.training.survey import Survey
from molbatch.training.taped_step import FrameLoader, Frames, TapedStep

VALIDATIONS = 20
# The steps between two looks at the losses, for each of which the host must wait for a GPU.
READ_EVERY = 50
CLOSING_SECONDS = 2.5
# Evaluating an atom takes about this share of the time that training on it takes.
EVALUATION_COST = 0.45


# These fields of `State` are stored in checkpoints, under these names.
STORED_STATE = (
    "step", "epoch", "batch", "seconds", "wall_seconds", "best_loss", "best_step", "stale", "sums",
    "history",
)  # fmt: skip
# The first release's checkpoints lack these.
LATER_STATE = ("terms", "waiting_seconds")

Callback: TypeAlias = Callable[[dict[str, Any]], bool | None]
"""A function of the line that a validation adds to the metrics. True stops the run."""


class StepTooLargeError(MolbatchError, torch.OutOfMemoryError, MemoryError):
    """A step ran out of memory. Programs that catch torch's or Python's error for that catch it."""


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
        terms: Each term of the loss, summed since the last validation.
        waiting_seconds: The part of `seconds` that was spent waiting for batches.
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
    terms: dict[str, float] = field(default_factory=dict)
    waiting_seconds: float = 0.0


@dataclass
class Trainer:
    """Each rank runs a trainer. The ranks add their gradients, so their weights stay equal.

    Attributes:
        folder: Where this rank writes. It is None for all but the leader, and with `out=None`.
        started: The `time.monotonic()` at which this call or command began.
        about: What each checkpoint says about the run, to check a resume against.
    """

    model: Potential
    loss: Loss
    parts: Parts
    settings: TrainSettings
    ranks: Ranks
    folder: RunFolder | None
    monitor: Monitor
    started: float
    about: dict[str, Any]
    callback: Callback | None = None
    called_off: bool = False

    def __post_init__(self) -> None:
        settings, part = self.settings, self.parts.training
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise MolbatchError("The model has no weights to train. Unfreeze some of them.")
        device, widest = self.ranks.device, WIDEST_ROTATED if settings.optimizer == "soap" else 0
        on_gpu = device.type != "cpu"
        self.optimizer = Soap(
            self.model.parameters(),
            settings.weight_decay or 0.0,
            widest,
            lambda work: Captured(work, device) if settings.compile and on_gpu else work,
            settings.slow_momentum or 0.0,
        )
        self.average = [p.detach().clone() for p in self.optimizer.parameters if settings.averaging]
        self.best: dict[str, Tensor] = {}
        self.state = State()
        self._unread: list[tuple[Tensor, Callable[[], Batch]]] = []
        self._read_every = READ_EVERY if on_gpu else 1
        keys = [*frame_keys(self.model, part.frames), *self.loss.keys(as_keys(part.frames.keys()))]
        # A user's batch normalisation over molecules cannot take a batch of one.
        is_normalised = any(isinstance(m, _BatchNorm) for m in self.model.modules())
        has_one_left = len(part) > 1 and len(part) % (settings.batch_size or 1) == 1
        options: dict[str, Any] = {
            "data": part.frames,
            "batch_size": settings.batch_size,
            "max_atoms": settings.max_atoms,
            "cutoff": reach_of(self.model) or None,
            "shuffle": True,
            "drop_last": self.model._holds_module and is_normalised and has_one_left,
            "seed": settings.seed,
            "fields": [key for key in keys if key in part.frames],
            "with_index": True,
            "rank": self.ranks.rank,
            "world_size": self.ranks.size,
            "device": device if on_gpu else None,
        }
        self._compiled = None
        if settings.compile and self.model._holds_module:
            self.model.compile()  # This says that it cannot.
        elif settings.compile:
            load = functools.partial(Loader, **options)
            self._compiled = CompiledStep(self.model, load, not isinstance(self.loss, OwnLoss))
        is_fixed = bool(self._compiled and self._compiled.fixed_shapes)
        self._taped = None
        if not settings.compile:
            self._taped = TapedStep.of(
                self.model, self.loss, self.optimizer, part, options["fields"]
            )
        self.loader: Loader[Any] = (
            StepLoader(self.model, self.loss, **options, fixed_shapes=is_fixed)
            if self._taped is None
            else FrameLoader(**options)
        )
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
        # Once glibc has seen so large a block freed, it stops giving back each step's memory.
        torch.empty(30 * 2**20, dtype=torch.uint8, device="cpu")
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
                validates = not signal and self._validation_is_due(progress)
                if signal or overdue or validates or len(self._unread) >= self._read_every:
                    self._read_losses()
                if validates:
                    self._validate(progress)
                if signal and not self.best and self.folder:
                    self.folder.save_model(self.model)
                if signal or overdue or validates:
                    self.save()
                    saved_at = time.monotonic()
                if validates:
                    self._call_back()
                if signal or progress >= 1 or self.out_of_patience or self.called_off:
                    return int(signal)
                if self._compiled and compiling:
                    self.monitor.say(self._compiled.notice)
                asked_at, batch = time.monotonic(), next(batches)
                state.waiting_seconds += time.monotonic() - asked_at
                try:
                    self._step(batch, rate_factor(progress, state.step))
                except (MemoryError, RuntimeError) as error:
                    if not is_out_of_memory(error):
                        raise
                    raise self._memory_error(batch.load()) from error
                if compiling:
                    # Counted as training, that time would skip the start of the schedule.
                    compiling, origin = False, time.monotonic() - state.seconds
                    self._clocks = time.monotonic(), time.thread_time()

    @property
    def out_of_patience(self) -> bool:
        return self.settings.patience is not None and self.state.stale >= self.settings.patience

    def evaluate(self, part: Survey, with_loss: bool = True) -> Evaluation:
        return Evaluation(
            self.model, part, self.loss.targets, loss=self.loss if with_loss else None,
            ranks=self.ranks, group_by=self.settings.group_by,
            max_atoms=self.settings.max_atoms,
        )  # fmt: skip

    def save(self) -> None:
        if self.folder is None:
            return
        require_finite(self.model, "The checkpoint is not written", "Lower the learning rate.")
        parts = {**self._live_tensors(), "best": self.best}
        state = dataclasses.replace(self.state, wall_seconds=self.wall_seconds())
        Checkpoint(
            {f"{part}/{name}": t for part, named in parts.items() for name, t in named.items()},
            {
                **self.about,
                "loop": {name: getattr(state, name) for name in (*STORED_STATE, *LATER_STATE)},
                "loader": self.loader.state_dict(),
                "ranks": self.ranks.size,
            },
        ).write(self.folder.checkpoint)

    def restore(self, checkpoint: Checkpoint) -> None:
        for part, live in self._live_tensors().items():
            checkpoint.refill(part, live)
        self.best = checkpoint.part("best")
        saved = checkpoint.state["loop"]
        names = (*STORED_STATE, *(name for name in LATER_STATE if name in saved))
        self.state = State(**{name: saved[name] for name in names})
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

    def _batches(self) -> Generator[StepBatch | Frames, None, None]:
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

    def _find_gradient(self, frames: StepBatch) -> Tensor:
        """Give the optimiser a batch's gradient from autograd, and return its loss's [terms]."""
        optimizer, (batch, inputs) = self.optimizer, frames.deliver()
        self._seed_step(self.state.step)
        with self._compiled.in_use() if self._compiled else nullcontext():
            predicted = predict_targets(self.model, inputs, self.loss.targets)
        terms = self.loss.step_terms(predicted, batch, self._epoch_steps, self.ranks.size)
        if terms.requires_grad:
            gradients = torch.autograd.grad(terms.sum(), optimizer.parameters, allow_unused=True)
        elif batch.size and not self.state.step:
            raise MolbatchError(
                "The loss does not depend on the model's weights. Compute it from the predictions, "
                "with torch's functions, and detach nothing."
            )
        optimizer.gather(gradients if terms.requires_grad else [None] * len(optimizer.parameters))
        return terms.detach()

    def _step(self, frames: StepBatch | Frames, rate_share: float) -> None:
        """Take a step without waiting for the device. `_read_losses` learns how it went."""
        state, optimizer, settings = self.state, self.optimizer, self.settings
        load: Callable[[], Batch] = frames.load
        if isinstance(frames, StepBatch):
            terms = self._find_gradient(frames)
            load = frames.on_host.without(["pairs"]).copy
        else:
            assert self._taped is not None
            terms = self._taped.find_gradient(frames.places, self._epoch_steps)
        norm = self.ranks.sum_(optimizer.gradient).norm()
        record = torch.cat([terms, norm.unsqueeze(0)])
        self.ranks.sum_(record[:-1])
        self._unread.append((record, load))
        optimizer.halted.logical_or_((0 * record).any())  # That is NaN for what is not finite.
        if settings.clip:
            optimizer.gradient.div_((norm / settings.clip).clamp_(min=1))
        optimizer.step(rate_share * (settings.learning_rate or 0.0), record[:-1])
        if self.average:
            # Early on the memory is shorter, so that the first weights fade quickly.
            decay = min(settings.averaging or 0, (1 + state.step) / (10 + state.step))
            with torch.no_grad():
                torch._foreach_lerp_(self.average, optimizer.parameters, 1 - decay)
        state.step, state.batch = state.step + 1, state.batch + 1
        if state.batch == self._epoch_steps:
            state.epoch, state.batch = state.epoch + 1, 0
            self._epoch_steps = len(self.loader)

    def _read_losses(self) -> None:
        """Add the steps since the last look to the sums, and refuse one that was not finite."""
        state, unread, self._unread = self.state, self._unread, []
        rows = torch.stack([record for record, _ in unread]).tolist() if unread else []
        for place, (*values, norm) in enumerate(rows):
            if not math.isfinite(sum(values) + norm):
                raise self._non_finite_error(unread[place][1](), state.step - len(rows) + place)
            state.sums = [state.sums[0] + sum(values), state.sums[1] + norm]
            for name, term in zip(self.loss.names, values, strict=True):
                state.terms[name] = state.terms.get(name, 0.0) + term

    def _seed_step(self, step: int) -> None:
        """Make a step's random numbers, such as dropout's, depend on its number alone."""
        seed = hash((self.settings.seed, self.ranks.rank, step)) % 2**63
        torch.default_generator.manual_seed(seed)
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _memory_error(self, batch: Batch) -> MolbatchError:
        largest = torch.arange(batch.size) == batch.counts().argmax()
        pairs = f" and {batch.rows('pairs'):,} pairs" if "pairs" in batch.offsets else ""
        advice = (
            "Start again with a smaller batch_size (--batch-size), or with max_atoms (--max-atoms) "
            "if the frames differ in size."
            if batch.size > 1
            else "Leave that frame out, or use a smaller model or cutoff."
        )
        return StepTooLargeError(
            f"Step {self.state.step + 1} ran out of memory on {self.ranks.device}, with "
            f"{batch.rows():,} atoms{pairs} in a batch of {batch.size}, of which "
            f"{name_frames(batch, largest)} is the largest. {advice}"
        )

    def _non_finite_error(self, batch: Batch, step: int) -> MolbatchError:
        """Repeat a step's predictions, from which on the weights have stayed, to find its fault."""
        batch = batch.to(self.ranks.device)
        self._seed_step(step)
        predicted = predict_targets(self.model, batch, self.loss.targets)
        faulty, index = self.loss.non_finite_frames(predicted, batch), batch.column(DATASET_INDEX)
        (worst,) = self.ranks.largest(max(index[faulty].tolist(), default=-1))
        if faulty.any():
            fault = f"The loss is not finite for {name_frames(batch, faulty)}"
        elif worst >= 0:
            fault = f"The loss is not finite for frame {int(worst)}"
        else:
            real = ~batch.get(FILLER, faulty)
            what = "loss or its gradient" if isinstance(self.loss, OwnLoss) else "gradient"
            fault = f"The {what} is not finite for the batch of {name_frames(batch, real)}"
        hints = [
            " A label that a frame lacks is NaN: see mb.present." * isinstance(self.loss, OwnLoss),
            " Without a cutoff, inputs.positions is NaN unless the architecture requires them."
            * (not self.model._needs_positions and not self.model._holds_module),
            f" {self.folder.checkpoint} predates the fault." if self.folder else "",
        ]
        return MolbatchError(
            f"{fault}, at step {step + 1}. Check for atoms that overlap and for wild "
            f"labels, or lower the learning rate.{''.join(hints)}"
        )

    def _call_back(self) -> None:
        """Give the leader's callback the last line. All ranks then go on, stop or raise alike."""
        if self.callback is None:
            return
        stops, failed = False, self.ranks.leads
        try:
            if self.ranks.leads:
                stops, failed = bool(self.callback(copy.deepcopy(self.state.history[-1]))), False
        finally:
            called_off, any_failed = self.ranks.largest(stops, failed)
        if any_failed:
            raise MolbatchError("The callback raised an exception in process 0; see its output.")
        self.called_off = bool(called_off)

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
            loss = None if result is None else sum(result.terms.values(), 0.0)
            if loss is not None and not math.isfinite(loss):
                raise MolbatchError(
                    f"The validation loss is {loss} at step {state.step}. With loss=, allow for "
                    "labels that a frame lacks, which are NaN; or lower the learning rate."
                )
            state.stale += 1
            if loss is None or state.best_loss is None or loss < state.best_loss:
                state.best_loss, state.best_step, state.stale = loss, state.step, 0
                self.best = {k: v.to("cpu", copy=True) for k, v in self.model.state_dict().items()}
                if self.folder:
                    self.folder.save_model(self.model)
        line = {
            "step": state.step,
            "epoch": self._epochs_done(),
            "progress": progress,
            "seconds": state.seconds,
            "waiting_seconds": state.waiting_seconds,
            "learning_rate": rate_factor(progress, state.step) * (self.settings.learning_rate or 0),
            "gradient_norm": state.sums[1] / steps,
            "training_loss": state.sums[0] / steps,
            "training_terms": {name: total / steps for name, total in state.terms.items()},
            "validation_loss": loss,
            "validation_terms": {} if result is None else result.terms,
            "validation": {} if result is None else result.metrics.errors,
        }
        state.history.append(line)
        state.sums, state.terms = [0.0, 0.0], {}
        if self.folder:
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
