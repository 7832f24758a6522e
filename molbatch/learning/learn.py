"""`mb.learn`: from structures and a teacher to a force field."""

from __future__ import annotations

import dataclasses
import json
import time
import warnings
from collections.abc import Mapping
from typing import Unpack, cast

from molbatch.checks import check_positive, check_whole
from molbatch.data.dataset import Dataset
from molbatch.data.labelling.pool import start_pool
from molbatch.data.labelling.teachers import Teacher, describe_teacher, open_teacher
from molbatch.data.opening import Data
from molbatch.devices import choose_device
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.keys import POSITIONS
from molbatch.learning.report import HEADING, LearningFolder, Report, format_round
from molbatch.learning.rounds import Learner, count_first_labels, plan_rounds
from molbatch.learning.settings import MINUTES, TEMPERATURE, LearnOptions
from molbatch.learning.starts import open_starts
from molbatch.learning.teaching import Teaching
from molbatch.nn import Potential, load_model
from molbatch.nn.architectures import ARCHITECTURES
from molbatch.options import ReadKeywords
from molbatch.paths import PathLike, as_path, sole_writer
from molbatch.progress import Progress
from molbatch.ragged import Batch
from molbatch.training.building import find_model
from molbatch.training.settings import RoundKeywords, TrainSettings, overlay, read_config, separate

# The rounds decide these, or have no labels for them.
_NOT_FOR_ROUNDS = ("minutes", "seed", "model", "test_size", "fidelity_key", "replay_size")


def learn(
    source: Data,
    teacher: Teacher,
    out: PathLike = "run",
    *,
    minutes: float | None = None,
    labels: int | None = None,
    temperature: float | None = None,
    seed: int | None = None,
    model: Potential | PathLike | None = None,
    config: PathLike | None = None,
    workers: int = LearnOptions.workers,
    scheduler: str | None = LearnOptions.scheduler,
    resume: bool = False,
    overwrite: bool = False,
    **settings: Unpack[RoundKeywords],
) -> Potential:
    """Return a force field for some structures, trained in rounds on frames that a teacher labels.

    The model has an uncertainty, and its `run_summary` is the report, with a line for each round.

    Args:
        source: A SMILES or a list of them, a source as for `mb.read`, `ase.Atoms`, or any layout.
        teacher: An ASE calculator, "xtb" for GFN2-xTB, or "mmff" for MMFF94.
        out: The run's folder, which receives `model.safetensors`, `labelled.store` and
            `report.json`.
        minutes: The limit on the whole run's wall time. Without any limit it is 10.
        labels: The limit on the teacher's calculations, failed and held-out ones included.
        temperature: The highest at which the model is to be used, in K; 600 by default.
        seed: For the sampling and the training; 0 by default.
        model: An architecture's name, a model file to go on training, or an instance.
        config: A TOML file of settings for each round's training.
        workers: Processes that share the teacher's calculations.
        scheduler: The address of a Dask cluster to label on instead.
        resume: Continue the run in `out`. A higher limit adds rounds to one that has ended.
        overwrite: Replace the run in `out`, with its labels.
        **settings: Those of `mb.train`, for each round, and the options of `mb.read`.
    """
    options = LearnOptions(
        minutes, labels, temperature, seed, model, config, workers, scheduler, resume, overwrite
    )
    return learn_since(time.monotonic(), source, teacher, out, options, settings)


def learn_since(
    started: float,
    source: Data,
    teacher: Teacher,
    out: PathLike,
    options: LearnOptions,
    settings: Mapping[str, object],
) -> Potential:
    """Do as `learn` does, with a limit in minutes that counts from the monotonic `started`."""
    if options.resume and options.overwrite:
        raise MolbatchError("Give either resume or overwrite, not both.")
    stored = {} if options.config is None else read_config(as_path(options.config, "config"))
    training, reading = separate(overlay(stored, settings))
    checked, training = _check_training(training)
    folder = LearningFolder(out)
    starts = open_starts(source, cast(ReadKeywords, reading), folder.path)
    teacher, model = open_teacher(teacher), _find_first_model(options.model)
    asked = _begin_report(options, teacher, starts, training, model)
    folder.require_free(overwrite=True)
    with sole_writer(folder.report):
        report, proven = asked, {}
        if options.resume:
            old = folder.read_report()
            _require_same_run(folder, old, asked)
            report, proven = _extend_report(old, asked, options), old.training if old.rounds else {}
        else:
            folder.require_free(options.overwrite)
        if report.rounds:
            own = type(options.model) if isinstance(options.model, Potential) else None
            device = choose_device(cast(str | None, report.training.get("device")))
            model = load_model(folder.of_round(len(report.rounds)), own).to(device)
        with (
            start_pool(teacher, options.workers, options.scheduler) as run,
            Progress(checked.progress, transient=True) as progress,
        ):
            if not options.resume:
                folder.clear()
            folder.write_report(report)
            teaching, origin = Teaching(teacher, run, progress), started - report.seconds
            learner = Learner(folder, report, starts, teaching, model, origin, progress, proven)
            progress.say("\n".join([HEADING, *map(format_round, report.rounds)]))
            try:
                while report.pending:
                    progress.say(format_round(learner.run_round()))
            except (KeyboardInterrupt, SystemExit):
                progress.say("Stopped, with all labels kept. Continue with --resume.")
                raise
            progress.say(f"\nThe model is in {folder.model}, and the labels in {folder.labelled}.")
    _warn_of_outcome(folder, report)
    assert isinstance(learner.model, Potential)
    learner.model.run_summary = report.to_dict()
    return learner.model


def _check_training(given: Mapping[str, object]) -> tuple[TrainSettings, dict[str, object]]:
    """Return the settings of each round's training, and those given as the report keeps them."""
    if refused := [name for name in _NOT_FOR_ROUNDS if name in given]:
        raise MolbatchError(
            f"{refused[0]} cannot be set for each round's training. Leave it out of the settings; "
            "minutes, seed and model are options of learn itself."
        )
    checked = TrainSettings.of(given)
    kept = {name: getattr(checked, name) for name in given if name != "progress"}
    return checked, json.loads(json.dumps(kept))


def _find_first_model(given: object) -> Potential | str | None:
    """Return the instance or the model in a file to start from, or an architecture's name."""
    model = given
    if not isinstance(given, Potential):
        settings = TrainSettings.of({"model": given})
        model = find_model(None, settings) or settings.model
    if model == "mpnn" or (
        isinstance(model, Potential) and (not model._has_forces or model._holds_module)
    ):
        raise MolbatchError(
            "Learning needs a model with forces, which derives from mb.nn.Potential. Leave out "
            "model, or give moments, painn or schnet."
        )
    return cast(Potential | str | None, model)


def _begin_report(
    options: LearnOptions,
    teacher: Teacher,
    starts: Batch,
    training: dict[str, object],
    model: Potential | str | None,
) -> Report:
    """Return the report of a new run, with checked options and their defaults."""
    minutes = None if options.minutes is None else check_positive("minutes", options.minutes)
    labels = options.labels
    if labels is not None:
        labels = check_whole("labels", labels, least=count_first_labels(starts))
    temperature = TEMPERATURE if options.temperature is None else options.temperature
    return Report(
        teacher=describe_teacher(teacher),
        # Another version of RDKit would embed the same SMILES differently.
        source=Dataset(starts.without([POSITIONS] * ("smiles" in starts))).fingerprint(),
        minutes=minutes or (None if labels else MINUTES),
        labels=labels,
        temperature=check_positive("temperature", temperature),
        seed=0 if options.seed is None else check_whole("seed", options.seed, 0, below=2**62),
        training=training,
        model=type(model).__name__ if isinstance(model, Potential) else model,
        fine_tunes=isinstance(model, Potential) and model.is_calibrated,
        pending=plan_rounds(labels, minutes),
    )


def _require_same_run(folder: LearningFolder, old: Report, asked: Report) -> None:
    if asked.teacher != old.teacher:
        raise MolbatchError(
            f"The run in {folder.path} has the teacher {old.teacher}, not {asked.teacher}. Their "
            "labels must not mix: resume with the first, or choose another folder."
        )
    if asked.source != old.source:
        raise MolbatchError(
            f"The run in {folder.path} began with other structures. Resume it with those, or give "
            "its model to a new run as model= (--model)."
        )
    is_saved = old.rounds and (old.model or "moments").lower() in ARCHITECTURES
    if asked.model != old.model and (asked.model or not is_saved):
        raise MolbatchError(
            f"The run in {folder.path} began with {old.model or 'the default model'}. "
            + (
                "Give that as model= (--model) again."
                if old.model
                else "Leave out model (--model)."
            )
        )


def _extend_report(old: Report, asked: Report, options: LearnOptions) -> Report:
    """Return the run's report with any options that are given again, and rounds for new limits."""
    names = ("minutes", "labels", "temperature", "seed")
    given = {name: getattr(asked, name) for name in names if getattr(options, name) is not None}
    new = dataclasses.replace(old, **given, training=old.training | asked.training)
    if new == old:
        return new
    used = old.rounds[-1]["labels"] if old.rounds else 0
    has_time = new.minutes is None or old.seconds < 0.9 * 60 * new.minutes
    has_labels = new.labels is None or used < new.labels
    is_raised = (new.minutes, new.labels) != (old.minutes, old.labels)
    if not (has_time and has_labels if is_raised else old.pending):
        raise MolbatchError(
            f"The run has used {old.seconds / 60:.1f} minutes and {used:,} labels, and the limits "
            f"are for all of it: minutes={new.minutes} and labels={new.labels}. To go on, raise "
            "each one that is reached."
        )
    new.pending = new.pending or plan_rounds(None, None)[-3:]
    return new


def _warn_of_outcome(folder: LearningFolder, report: Report) -> None:
    last = report.rounds[-1]
    if last["failed"]:
        warnings.warn(
            f"The teacher failed on {last['failed']:,} of {last['labels']:,} frames. They are in "
            f"{folder.labelled} without labels, and their field 'error' says why.",
            MolbatchWarning,
            stacklevel=4,
        )
    if report.minutes and report.seconds > 66 * report.minutes + 5:
        warnings.warn(
            f"The run took {report.seconds / 60:.1f} minutes, since {report.minutes:g} are too few "
            "for its first labels and steps. Resume it with more minutes for a better model.",
            MolbatchWarning,
            stacklevel=4,
        )
