"""`mb.train`: from data to a folder with a trained model."""

from __future__ import annotations

import json
import time
import warnings
from collections.abc import Mapping
from importlib import import_module
from typing import Any, Unpack

import torch

from molbatch import __version__
from molbatch.data.dataset import Dataset
from molbatch.data.opening import Data, open_dataset
from molbatch.devices import choose_device
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.nn import Potential
from molbatch.paths import PathLike, as_path, paths_in
from molbatch.training import resuming
from molbatch.training.checkpoints import Checkpoint
from molbatch.training.distributed import join_ranks
from molbatch.training.evaluate import Evaluation, save_figure
from molbatch.training.interrupts import Interrupts, exit_on_signal
from molbatch.training.loop import Trainer
from molbatch.training.monitor import Monitor
from molbatch.training.run_folder import RunFolder
from molbatch.training.settings import (
    TrainKeywords,
    TrainSettings,
    as_toml,
    overlay,
    read_config,
    separate,
)
from molbatch.training.startup import find_model, plan_new_run, plan_resumed_run


def train(
    data: Data,
    out: PathLike = "run",
    model: Potential | PathLike | None = None,
    *,
    validation: Data | None = None,
    config: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Unpack[TrainKeywords],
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
    data: Data,
    out: PathLike,
    validation: Data | None,
    config: PathLike | None,
    resume: bool,
    overwrite: bool,
    given: dict[str, Any],
) -> Potential:
    """Do as `train` does, with a limit in minutes that counts from the monotonic `started`."""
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
    device = choose_device(TrainSettings.of({"device": values.get("device")}).device)
    with (
        join_ranks(device) as ranks,
        folder.claim(ranks, resume, overwrite),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.inference_mode(False),
    ):
        if resume:
            checkpoint = Checkpoint.read(folder.checkpoint)
            settings = resuming.merge_settings(checkpoint, values)
            reading = {**checkpoint.state["reading"], **reading}
        else:
            checkpoint, settings = None, TrainSettings.of(values)
        torch.default_generator.manual_seed(settings.seed)
        events = folder.tensorboard if settings.tensorboard and ranks.leads else None
        monitor = Monitor(settings.progress and ranks.leads, events)
        if checkpoint is None:
            instance = find_model(instance, settings)
            datasets = _open_sources(data, validation, reading, monitor)
            plan = plan_new_run(*datasets, instance, settings, device, monitor.say)
            for tensor in plan.model.state_dict().values():
                ranks.share_(tensor)
        else:
            datasets = _open_sources(data, validation, reading, monitor)
            plan = plan_resumed_run(*datasets, instance, settings, device, checkpoint)
        about = resuming.describe_run(*plan, reading)
        trainer = Trainer(*plan, ranks, folder, monitor, started, about)
        if checkpoint is not None:
            trainer.restore(checkpoint)
            monitor.say(f"Resuming at step {trainer.state.step}.")
        ranks.wait()  # An old run goes only once the new one is sure to start on every rank.
        sources = {"data": paths_in(data), "validation": paths_in(validation)}
        _run_to_end(trainer, {name: paths for name, paths in sources.items() if paths}, resume)
    return trainer.model.eval()


def _open_sources(
    data: Data, validation: Data | None, reading: Mapping[str, Any], monitor: Monitor
) -> tuple[Dataset, Dataset | None]:
    def open_source(source: Data, other: Data | None) -> Dataset:
        # Where only one of the two is a file, the reading options are meant for that one.
        is_read = paths_in(source) or not paths_in(other)
        return open_dataset(source, **(reading if is_read else {}))

    dataset = open_source(data, validation)
    for line in dataset.report.lines():
        monitor.say(line)
    return dataset, None if validation is None else open_source(validation, data)


def _run_to_end(trainer: Trainer, sources: Mapping[str, Any], resumed: bool) -> None:
    """Write the run's first files, train until a limit or a signal, and then conclude."""
    folder, monitor, leads = trainer.folder, trainer.monitor, trainer.ranks.leads
    with Interrupts() as interrupts:
        if leads:
            trainer.save()
            folder.begin(trainer.parts.as_splits(trainer.settings), resumed)
            values = {**vars(trainer.settings), **trainer.about["reading"]}
            origin = as_toml({"molbatch": __version__, **sources}).split("\n")[:-1]
            comments = "".join(f"# {line}\n" for line in origin)
            folder.write_text(folder.settings, comments + as_toml(values))
            folder.start_metrics(trainer.state.history)
            # Now, so that the time that it takes is not taken after the deadline.
            import_module("molbatch.viz")
        monitor.say(_describe_start(trainer))
        with monitor.watch(trainer.state.step):
            signal = trainer.run(interrupts)
        trainer.ranks.wait()  # No rank leaves before the checkpoint is written.
    if signal:
        monitor.say(f"Stopped and saved at step {trainer.state.step}. Continue with --resume.")
        exit_on_signal(signal)
    _conclude(trainer)
    trainer.ranks.wait()
    if interrupts.received:
        exit_on_signal(interrupts.received)


def _describe_start(trainer: Trainer) -> str:
    model, parts, settings, ranks = trainer.model, trainer.parts, trainer.settings, trainer.ranks
    sizes = [f"{len(p)} {name.replace('_', ' ')}" for name, p in parts.by_name().items()]
    weights = sum(parameter.numel() for parameter in model.parameters())
    where = f"{ranks.size} processes ({ranks.device.type})" if ranks.size > 1 else ranks.device
    lines = [
        f"Frames: {', '.join(sizes)}.",
        f"Training {type(model).__name__} ({weights:,} weights) on {where}: "
        f"{', '.join(target.name for target in trainer.loss.targets)}.",
    ]
    if "energy" in model.targets:
        lines.insert(1, f"Reference energies: {settings.references or 'given'}.")
    return "\n".join(lines)


def _conclude(trainer: Trainer) -> None:
    """Go back to the best weights, and write their errors and the plots."""
    folder, state, monitor = trainer.folder, trainer.state, trainer.monitor
    trainer.model.load_state_dict(trainer.best)
    held_out = {"validation": trainer.parts.validation, "test": trainer.parts.test}
    results = {name: trainer.evaluate(part) for name, part in held_out.items() if len(part)}
    if not trainer.ranks.leads:
        return
    folder.save_model(trainer.model)
    save_plots(folder, state.history, results)
    for name, result in results.items():
        monitor.say(f"\n{name.capitalize()} errors at step {state.best_step}:\n{result.metrics}")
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
        monitor.say(f"\nStopped early, after {state.stale} validations without a new best.")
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
    monitor.say(f"\nThe model is in {folder.model}")


def save_plots(
    folder: RunFolder, history: list[dict[str, Any]], results: Mapping[str, Evaluation]
) -> None:
    from molbatch import viz  # matplotlib is slow to import.

    save_figure(viz.learning_curves(history), folder.curves)
    for name, path in (("validation", folder.parity), ("test", folder.test_parity)):
        if name in results and results[name].metrics.errors:
            save_figure(results[name].parity_plot(), path)
