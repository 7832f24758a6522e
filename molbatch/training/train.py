"""`mb.train`: from data to a folder with a trained model."""

from __future__ import annotations

import json
import time
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from importlib import import_module
from typing import Any, Unpack

import torch
from torch import nn

from molbatch import __version__
from molbatch.checks import check_choice
from molbatch.data.labelling.teachers import names_teacher
from molbatch.data.loader.loader import LAYOUTS
from molbatch.data.opening import Data, open_dataset
from molbatch.devices import choose_device
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.nn import Potential
from molbatch.nn.prediction import spare_conformers
from molbatch.paths import PathLike, as_path, paths_in
from molbatch.ragged import Layout
from molbatch.threads import borrow_threads, calm_threads, count_threads
from molbatch.training import resuming
from molbatch.training.building import choose_for_smiles, find_model, reads_positions
from molbatch.training.checkpoints import Checkpoint
from molbatch.training.distributed import join_ranks
from molbatch.training.evaluate import Evaluation, save_figure
from molbatch.training.interrupts import Interrupts, exit_on_signal
from molbatch.training.loop import Callback, Trainer
from molbatch.training.loss import OwnLoss
from molbatch.training.metrics import format_number
from molbatch.training.model_size import CORES_OF_A_GPU
from molbatch.training.monitor import Monitor
from molbatch.training.reference_notices import describe_open_fit
from molbatch.training.references import refit_shifts
from molbatch.training.run_folder import RunFolder
from molbatch.training.settings import (
    OWN_LOSS,
    TrainKeywords,
    TrainSettings,
    as_toml,
    overlay,
    read_config,
    separate,
)
from molbatch.training.split import Sources
from molbatch.training.startup import Code, plan_new_run, plan_resumed_run


def train(
    data: Data,
    out: PathLike | None = "run",
    model: nn.Module | PathLike | None = None,
    *,
    validation: Data | None = None,
    test: Data | None = None,
    replay: Data | None = None,
    layout: Layout | None = None,
    callback: Callback | None = None,
    config: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Unpack[TrainKeywords],
) -> Potential:
    """Train a model, and return it in eval mode with the weights that validated best.

    Its `run_summary` holds the final errors and each validation's line.

    Args:
        data: A source as for `mb.read`, a `Dataset`, or any layout.
        out: The run's folder, which receives `model.safetensors`, the metrics and the plots. With
            None, nothing is written.
        model: An architecture's name, a model file to fine-tune, or an instance, which is trained
            in place unless it has to grow. It may be any module from a batch to predictions.
        validation: Data to validate on, instead of a part of `data`.
        test: Data to evaluate once at the end, instead of a part of `data`.
        replay: Old data to mix with the training frames, so that fine-tuning does not forget it.
        layout: The layout that a module and a function `loss` get; by default packed.
        callback: Is called with the line of each validation, and stops the run by returning True.
        config: A TOML file of settings, which those given here override.
        resume: Continue the run in `out` from its checkpoint.
        overwrite: Replace the run in `out`.
        **settings: The fields of `TrainSettings`, such as `minutes`, and the options of `mb.read`.
            `loss` may be a function of the predictions and the batch.
    """
    sources = {"data": data, "validation": validation, "test": test, "replay": replay}
    given = {**settings, "model": model}
    started = time.monotonic()
    return train_since(started, sources, out, config, resume, overwrite, given, layout, callback)


def train_since(
    started: float,
    sources: Mapping[str, Data | None],
    out: PathLike | None,
    config: PathLike | None,
    resume: bool,
    overwrite: bool,
    given: dict[str, Any],
    layout: Layout | None = None,
    callback: Callback | None = None,
    as_new: bool = False,
) -> Potential:
    """Do as `train` does, with a limit in minutes that counts from the monotonic `started`.

    `sources` has the data under the names of `Sources`. With `as_new`, a trained model gets the
    optimiser's settings of a new one, and not those of fine-tuning.
    """
    if resume and overwrite:
        raise MolbatchError("Give either resume or overwrite, not both.")
    if callback is not None and not callable(callback):
        raise MolbatchError(f"callback= takes a function of a validation's line, not {callback!r}.")
    folder = None if out is None else RunFolder(out)
    values = overlay({} if config is None else read_config(as_path(config, "config")), given)
    if folder is None and (resume or values.get("tensorboard")):
        raise MolbatchError("resume and tensorboard need a folder. Give one as out=.")
    code = _take_code(values, layout)
    values, reading = separate(values)
    device = choose_device(TrainSettings.of({"device": values.get("device")}).device)
    with (
        join_ranks(device) as ranks,
        folder.claim(ranks, resume, overwrite) if folder else nullcontext(),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.inference_mode(False),
        calm_threads(),
    ):
        if resume and folder:
            checkpoint = Checkpoint.read(folder.checkpoint)
            settings = resuming.merge_settings(checkpoint, values)
            reading = {**checkpoint.state["reading"], **reading}
        else:
            checkpoint, settings = None, TrainSettings.of(values)
        if settings.loss == OWN_LOSS and code.loss is None:
            raise MolbatchError(
                "The run's loss is a function of yours. Pass it as loss= in Python."
            )
        torch.default_generator.manual_seed(settings.seed)
        folder = folder if ranks.leads else None
        events = folder.tensorboard if settings.tensorboard and folder else None
        monitor = Monitor(settings.progress and ranks.leads, events)
        if checkpoint is None:
            code = code._replace(model=find_model(code.model, settings))
            if code.model is None:
                settings = choose_for_smiles(settings, sources["data"], reading)
            positions = reads_positions(code.model, settings)
        else:
            saved = checkpoint.state["model"]
            positions = saved["cutoff"] is not None or saved.get("positions", False)
        datasets = _open_sources(sources, reading, positions, monitor)
        if checkpoint is None:
            (cores,) = ranks.largest(count_threads() if device.type == "cpu" else CORES_OF_A_GPU)
            plan = plan_new_run(datasets, code, settings, device, int(cores), monitor.say, as_new)
            for tensor in plan.model.state_dict().values():
                ranks.share_(tensor)
        else:
            plan = plan_resumed_run(datasets, code, settings, device, checkpoint)
        about = resuming.describe_run(*plan, reading)
        trainer = Trainer(*plan, ranks, folder, monitor, started, about, callback)
        if checkpoint is not None:
            trainer.restore(checkpoint)
            monitor.say(f"Resuming at step {trainer.state.step}.")
        ranks.wait()  # An old run goes only once the new one is sure to start on every rank.
        paths = {name: found for name, source in sources.items() if (found := paths_in(source))}
        with borrow_threads(trainer.model._has_tape):
            _run_to_end(trainer, paths, resume)
    return trainer.model.eval()


def _take_code(values: dict[str, Any], layout: Layout | None) -> Code:
    """Take a module and a loss function out of the settings, which must be plain values."""
    if isinstance(values.get("model"), type):
        raise MolbatchError("model= takes an instance, as in Model(elements=[1, 6]), not a class.")
    if names_teacher(values.get("model")):
        raise MolbatchError(
            "A calculator has no weights to train. Label structures with it by mb.predict, and "
            "train a model on those."
        )
    model = values.pop("model") if isinstance(values.get("model"), nn.Module) else None
    loss = values["loss"] if callable(values.get("loss")) else None
    if type(loss).__module__.startswith("torch.nn"):
        raise MolbatchError(
            "loss= gets the predictions and the batch, not two tensors. Pick the fields, as in "
            "loss=lambda predicted, batch: criterion(predicted['y'], batch['y'])."
        )
    if loss is not None:
        values["loss"] = OWN_LOSS
    if layout is not None:
        check_choice("layout", layout, LAYOUTS)
        if loss is None and (
            model is None or (isinstance(model, Potential) and not model._holds_module)
        ):
            raise MolbatchError(
                "layout= is for a module of your own, or a function as loss=. An architecture "
                "gets its inputs in its `form`."
            )
    return Code(model, layout, loss)


def _open_sources(
    sources: Mapping[str, Data | None],
    reading: Mapping[str, Any],
    positions: bool,
    monitor: Monitor,
) -> Sources:
    # Where only some of them are files, the reading options are meant for those.
    has_files, datasets = any(map(paths_in, sources.values())), {}
    for name, source in sources.items():
        if source is not None or name == "data":
            options = reading if paths_in(source) or not has_files else {}
            datasets[name] = open_dataset(source, **spare_conformers(source, options, positions))
    for line in datasets["data"].report.lines():
        monitor.say(line)
    return Sources(**datasets)


def _run_to_end(trainer: Trainer, sources: Mapping[str, Any], resumed: bool) -> None:
    """Write the run's first files, train until a limit or a signal, and then conclude."""
    folder, monitor = trainer.folder, trainer.monitor
    with Interrupts() as interrupts:
        if folder:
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
        if folder:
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
    trained = model.module if model._holds_module else model
    lines = [
        f"Frames: {', '.join(sizes)}.",
        f"Training {type(trained).__name__} ({weights:,} weights) on {where}: "
        f"{', '.join(trainer.loss.names)}.",
    ]
    if "energy" in model.targets:
        origin = settings.references or ("given" if settings.reference_energies else "by source")
        open_fit = describe_open_fit(parts.training) if origin == "fit" else []
        lines[1:1] = [f"Reference energies: {origin}.", *open_fit]
    return "\n".join(lines)


def _remove_energy_offset(trainer: Trainer) -> None:
    """Refit the shift of weights from before a run's end, if the energy's loss is mostly that.

    While the learning rate is high, all energies swing up and down together, and no force shows it.
    """
    state, model = trainer.state, trainer.model
    best = next(line for line in state.history if line["step"] == state.best_step)
    before = best.get("validation_terms", {}).get("energy")
    if not before or trainer.settings.references == "keep":
        return
    refit_shifts(model.eval(), trainer.parts)
    if trainer.evaluate(trainer.parts.validation).terms["energy"] < before / 2:
        trainer.monitor.say("\nThe best weights had an offset in energy, which is now removed.")
    else:
        model.load_state_dict(trainer.best)


def _conclude(trainer: Trainer) -> None:
    """Go back to the best weights, and write their errors and the plots."""
    folder, state, monitor = trainer.folder, trainer.state, trainer.monitor
    trainer.model.load_state_dict(trainer.best)
    is_own = isinstance(trainer.loss, OwnLoss)
    if not is_own and state.best_step != state.step:
        _remove_energy_offset(trainer)
    held_out = {"validation": trainer.parts.validation, "test": trainer.parts.test}
    results = {name: trainer.evaluate(part, is_own) for name, part in held_out.items() if len(part)}
    for name, result in results.items():
        lines = [str(result.metrics)] * bool(result.metrics.errors or not is_own)
        lines += [f"  {term}: {format_number(value)}" for term, value in result.terms.items()]
        monitor.say("\n".join([f"\n{name.capitalize()} errors at step {state.best_step}:", *lines]))
    if folder:
        folder.save_model(trainer.model)
        save_plots(folder, state.history, results)
    summary = {
        "version": 1,
        "steps": state.step,
        "epochs": state.history[-1]["epoch"],
        "seconds": trainer.wall_seconds(),
        "waiting_seconds": state.waiting_seconds,
        "best_step": state.best_step,
        "stopped_early": trainer.out_of_patience or trainer.called_off,
        **{
            name: result.metrics.to_dict() | ({"terms": result.terms} if is_own else {})
            for name, result in results.items()
        },
    }
    trainer.model.run_summary = {**summary, "history": state.history}
    if folder:
        folder.write_text(folder.summary, json.dumps(summary, indent=2) + "\n")
    if trainer.called_off:
        monitor.say("\nStopped early, as the callback asked.")
    if trainer.out_of_patience:
        monitor.say(f"\nStopped early, after {state.stale} validations without a new best.")
    if (
        trainer.ranks.leads
        and trainer.settings.minutes
        and not trainer.called_off
        and state.step == 1
        and 1 not in (trainer.settings.steps, state.epoch)
    ):
        warnings.warn(
            "Starting up took nearly all of the time, so the model has had only one step. Give "
            "more minutes.",
            MolbatchWarning,
            stacklevel=2,
        )
    if folder:
        monitor.say(f"\nThe model is in {folder.model}")


def save_plots(
    folder: RunFolder, history: list[dict[str, Any]], results: Mapping[str, Evaluation]
) -> None:
    from molbatch import viz  # matplotlib is slow to import.

    save_figure(viz.learning_curves(history), folder.curves)
    paths = {
        "validation": (folder.parity, folder.roc),
        "test": (folder.test_parity, folder.test_roc),
    }
    for name, result in results.items():
        save_figure(result.parity_plot(), paths[name][0])
        save_figure(result.roc_curves(), paths[name][1])
