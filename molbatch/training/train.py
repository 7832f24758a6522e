"""`mb.train`: from data to a folder with a trained model."""

from __future__ import annotations

import dataclasses
import json
import os
import time
import warnings
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch

from molbatch import __version__
from molbatch.data.dataset import Dataset
from molbatch.data.opening import open_dataset
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.nn import Potential
from molbatch.paths import as_path, paths_in
from molbatch.training import defaults, references, resuming
from molbatch.training.checkpoints import Checkpoint
from molbatch.training.distributed import Ranks, choose_device, joined_ranks
from molbatch.training.evaluate import Evaluation, save_figure
from molbatch.training.interrupts import Interrupts, leave
from molbatch.training.loop import Trainer
from molbatch.training.monitor import Display
from molbatch.training.run_folder import RunFolder
from molbatch.training.settings import TrainSettings, as_toml, overlay, read_config, separate
from molbatch.training.split import Parts, divide, survey, symbols

PathLike = str | os.PathLike[str]


def train(
    data: Any,
    out: PathLike = "run",
    model: Potential | PathLike | None = None,
    *,
    validation: Any = None,
    config: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> Potential:
    """Train a model, and return it in eval mode with the weights that validated best.

    Args:
        data: A source as for `mb.read`, a `Dataset`, or any layout.
        out: The run's folder, which receives `model.safetensors`, the metrics and the plots.
        model: An architecture's name, a model file to fine-tune, or an instance, which is trained
            in place unless it has to grow to new elements.
        validation: Data to validate on, instead of a part of `data`.
        config: A TOML file of settings, which those given here override.
        resume: Continue the run in `out` from its checkpoint.
        overwrite: Replace the run in `out`.
        **settings: The fields of `TrainSettings`, such as `minutes`, and the options of `mb.read`.
    """
    return train_since(
        time.monotonic(),
        data,
        out,
        validation,
        config,
        resume,
        overwrite,
        {**settings, "model": model},
    )


def train_since(
    started: float,
    data: Any,
    out: PathLike,
    validation: Any,
    config: PathLike | None,
    resume: bool,
    overwrite: bool,
    given: dict[str, Any],
) -> Potential:
    """`train`, with a limit in minutes that counts from the `time.monotonic()` in `started`."""
    if resume and overwrite:
        raise MolbatchError("Give either resume or overwrite, not both.")
    folder = RunFolder(out)
    values = overlay({} if config is None else read_config(as_path(config, "config")), given)
    if isinstance(values.get("model"), type):
        raise MolbatchError("model= takes an instance, as in Model(elements=[1, 6]), not a class.")
    instance = values.pop("model") if isinstance(values.get("model"), torch.nn.Module) else None
    if instance is not None and not isinstance(instance, Potential):
        raise MolbatchError(
            f"To be trained, {type(instance).__name__} must derive from mb.nn.Potential."
        )
    values, reading = separate(values)
    if resume:
        checkpoint = Checkpoint.read(folder.checkpoint)
        settings = resuming.resumed_settings(checkpoint, values)
        reading = {**checkpoint.state["reading"], **reading}
    else:
        checkpoint, settings = None, TrainSettings.of(values)
        folder.require_free(overwrite)
    device = choose_device(settings.device)
    with (
        joined_ranks(device) as ranks,
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.inference_mode(False),
    ):
        torch.default_generator.manual_seed(settings.seed)
        events = folder.tensorboard if settings.tensorboard and ranks.leads else None
        display = Display(settings.progress and ranks.leads, events)
        setup = _Setup(settings, reading, ranks, folder, display, started)
        if checkpoint is None:
            trainer = setup.begin(data, validation, instance, overwrite)
        else:
            trainer = setup.resume(data, validation, instance, checkpoint)
        sources = {"data": paths_in(data), "validation": paths_in(validation)}
        _carry_out(trainer, {name: paths for name, paths in sources.items() if paths})
    return trainer.model.eval()


@dataclasses.dataclass
class _Setup:
    settings: TrainSettings
    reading: Mapping[str, Any]
    ranks: Ranks
    folder: RunFolder
    display: Display
    started: float

    def begin(
        self, data: Any, validation: Any, model: Potential | None, overwrite: bool
    ) -> Trainer:
        model = defaults.given_model(model, self.settings)
        if model is None:
            self.settings = defaults.with_architecture(self.settings)
        parts = self._divide(data, validation, model.cutoff if model else self.settings.cutoff)
        found = survey(parts.training)
        model = model or defaults.build_model(parts.training, found, self.settings)
        trained = model.is_calibrated
        new = found.elements - set(model.elements if trained else ())
        if lacking := found.elements - set(model.elements):
            self.display.say(f"The model grows to take {symbols(lacking)}.")
            model = model.with_elements(sorted(lacking))
        if not trained and (unseen := set(model.elements) - found.elements):
            warnings.warn(
                f"The model takes {symbols(unseen)}, which no training frame has, so what it "
                "predicts for such structures is meaningless. Leave that out of its elements.",
                MolbatchWarning,
                stacklevel=2,
            )
        defaults.require_takes(model, found, "training")
        for name in ("validation", "test"):
            defaults.require_takes(model, survey(getattr(parts, name)), name)
        model.to(self.ranks.device, getattr(torch, self.settings.dtype or "", model.dtype)).eval()
        loss = defaults.build_loss(model, parts, self.settings)
        origin = references.calibrate(model, parts, found.elements, new, self.settings)
        defaults.measure_spreads(model, loss, parts.training)
        for tensor in model.state_dict().values():
            self.ranks.share_(tensor)
        settings = defaults.with_defaults(self.settings, model, parts.training, loss, trained)
        if origin not in (None, "given"):
            settings = dataclasses.replace(settings, references=origin)
        about = resuming.describe_run(model, loss, parts, settings, self.reading)
        trainer = Trainer(
            model, loss, parts, settings, self.ranks, self.folder, self.display, self.started, about
        )
        # The old run goes only now that the new one is sure to start, and all ranks have seen it.
        self.ranks.largest(0)
        if self.ranks.leads:
            self.folder.require_free(overwrite)
            self.folder.clear()
            parts.as_splits(settings).save(self.folder.split)
        return trainer

    def resume(
        self, data: Any, validation: Any, model: Potential | None, saved: Checkpoint
    ) -> Trainer:
        model = resuming.resumed_model(saved, model)
        model.to(self.ranks.device, getattr(torch, saved.state["model"]["dtype"].split(".")[-1]))
        parts = self._divide(data, validation, model.cutoff)
        resuming.require_same_data(saved, parts)
        loss = defaults.build_loss(model, parts, self.settings)
        spreads = saved.state["spreads"]
        loss.spreads = {
            label: spreads[label.name] for label in loss.labels if label.name in spreads
        }
        about = resuming.describe_run(model, loss, parts, self.settings, self.reading)
        trainer = Trainer(
            model,
            loss,
            parts,
            self.settings,
            self.ranks,
            self.folder,
            self.display,
            self.started,
            about,
        )
        trainer.restore(saved)
        self.display.say(f"Resuming at step {trainer.state.step}.")
        return trainer

    def _divide(self, data: Any, validation: Any, cutoff: Any) -> Parts:
        def opened(source: Any, other: Any) -> Dataset:
            # Where only one of the two is a file, the reading options are meant for that one.
            is_read = paths_in(source) or other is None or not paths_in(other)
            return open_dataset(source, **(self.reading if is_read else {}))

        dataset = opened(data, validation)
        for line in dataset.report.lines():
            self.display.say(line)
        apart = None if validation is None else opened(validation, data)
        return divide(dataset, apart, self.settings, cutoff)


def _carry_out(trainer: Trainer, sources: Mapping[str, Any]) -> None:
    folder, display, leads = trainer.folder, trainer.display, trainer.ranks.leads
    with Interrupts() as interrupts:
        if leads:
            values = {**vars(trainer.settings), **trainer.about["reading"]}
            origin = as_toml({"molbatch": __version__, **sources}).split("\n")[:-1]
            comments = "".join(f"# {line}\n" for line in origin)
            folder.write_text(folder.settings, comments + as_toml(values))
            folder.remove_leftovers()
            folder.start_metrics(trainer.state.history)
            trainer.save()
            # Now, so that the time that it takes is not taken after the deadline.
            import_module("molbatch.viz.training")
        display.say(_introduction(trainer))
        display.start(trainer.state.step)
        try:
            signal = trainer.run(interrupts)
        finally:
            display.stop()
        trainer.ranks.largest(0)  # No rank leaves before the checkpoint is written.
    if signal:
        display.say(f"Stopped and saved at step {trainer.state.step}. Continue with --resume.")
        leave(signal)
    _conclude(trainer)
    trainer.ranks.largest(0)
    if interrupts.received:
        leave(interrupts.received)


def _introduction(trainer: Trainer) -> str:
    model, parts, settings, ranks = trainer.model, trainer.parts, trainer.settings, trainer.ranks
    sizes = [f"{len(p)} {name.replace('_', ' ')}" for name, p in vars(parts).items() if len(p)]
    weights = sum(parameter.numel() for parameter in model.parameters())
    where = f"{ranks.size} processes ({ranks.device.type})" if ranks.size > 1 else ranks.device
    lines = [
        f"Frames: {', '.join(sizes)}.",
        f"Training {type(model).__name__} ({weights:,} weights) on {where}: "
        f"{', '.join(label.name for label in trainer.loss.labels)}.",
    ]
    if "energy" in model.targets:
        lines.insert(1, f"Reference energies: {settings.references or 'given'}.")
    return "\n".join(lines)


def _conclude(trainer: Trainer) -> None:
    """Go back to the best weights, and write their errors and the plots."""
    folder, state, display = trainer.folder, trainer.state, trainer.display
    trainer.model.load_state_dict(trainer.best)
    held_out = {"validation": trainer.parts.validation, "test": trainer.parts.test}
    results = {name: trainer.evaluate(part) for name, part in held_out.items() if len(part)}
    if not trainer.ranks.leads:
        return
    trainer.model.save(folder.model)
    save_plots(folder, state.history, results)
    for name, result in results.items():
        display.say(f"\n{name.capitalize()} errors at step {state.best_step}:\n{result.metrics}")
    summary = {
        "version": 1,
        "steps": state.step,
        "epochs": state.history[-1]["epoch"],
        "seconds": trainer.wall_seconds(),
        "best_step": state.best_step,
        "stopped_early": trainer.out_of_patience,
        **{name: result.metrics.to_dict() for name, result in results.items()},
    }
    folder.write_text(folder.summary, json.dumps(summary, indent=2) + "\n")
    if trainer.out_of_patience:
        display.say(f"\nStopped early, after {state.stale} validations without a new best.")
    if (
        trainer.settings.minutes
        and state.step == 1
        and 1 not in (trainer.settings.steps, state.epoch)
    ):
        warnings.warn(
            "Starting up took nearly all of the time, so the model has had only one step. Give "
            "more minutes.",
            MolbatchWarning,
            stacklevel=2,
        )
    display.say(f"\nThe model is in {folder.model}")


def save_plots(
    folder: RunFolder, history: list[dict[str, Any]], results: Mapping[str, Evaluation]
) -> None:
    from molbatch.viz.training import learning_curves

    save_figure(learning_curves(history), folder.curves)
    for name, path in (("validation", folder.parity), ("test", folder.test_parity)):
        if name in results and results[name].metrics.errors:
            save_figure(results[name].parity_plot(), path)
