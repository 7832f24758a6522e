"""The commands, each a thin function around its twin in Python.

Each imports that twin only when it runs, because torch would make `--help` take seconds.
"""

import dataclasses
import glob
import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from molbatch.cli.flags import with_options
from molbatch.errors import MolbatchError
from molbatch.learning.settings import LearnOptions
from molbatch.options import (
    ConvertOptions,
    DemoOptions,
    DynamicsOptions,
    EvaluateOptions,
    InspectOptions,
    PredictOptions,
    ReadOptions,
    RelaxOptions,
)
from molbatch.training.settings import TrainSettings

if TYPE_CHECKING:
    from molbatch.nn.committee import Committee
    from molbatch.ragged import Batch

# The options of one dataclass that the user gave.
Given = dict[str, Any]
Models = Annotated[
    list[str],
    typer.Argument(metavar="MODEL...", help="xtb, mmff, or model files. Several are a committee."),
]
Source = Annotated[str, typer.Argument(help="A file, a folder, a store or a quoted glob.")]
Sources = Annotated[list[str], typer.Argument(help="Files, folders, globs or stores.")]
Destination = Annotated[Path, typer.Argument(help="Its suffix gives the format.")]
Device = Annotated[str | None, typer.Option(help="By default, a GPU if there is one.")]
Fidelity = Annotated[
    str | None, typer.Option(help="The source of labels to answer as, if the model has several.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace DESTINATION.")]

app = typer.Typer(
    name="molbatch",
    help="Machine learning on molecules, built around ragged batches.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
@with_options(options=ConvertOptions, reading=ReadOptions)
def convert(
    sources: Sources,
    destination: Annotated[str, typer.Argument(help="A .store, .xyz, .sdf or .parquet.")],
    options: Given,
    reading: Given,
) -> None:
    """Convert files to a store or another format. If it is stopped, run it again to resume."""
    from molbatch import convert
    from molbatch.ragged.summary import printable_text

    report = convert(sources, destination, progress=True, **options, **reading)
    verb = "Appended" if options.get("append") else "Wrote"
    count = f"{report.molecules} molecule{'s' * (report.molecules != 1)}"
    for line in [*report.lines(), f"{verb} {count} to {destination}."]:
        print(printable_text(line, quote=False))


@app.command()
@with_options(options=DemoOptions)
def demo(options: Given) -> None:
    """Train a force field on molecules made on the spot. Nothing is downloaded."""
    started = time.monotonic()  # Before the imports, which count against --minutes too.
    from molbatch.training.demo import run_demo

    run_demo(started, **dataclasses.asdict(DemoOptions(**options)))


@app.command()
@with_options(options=EvaluateOptions, reading=ReadOptions)
def evaluate(
    model: Annotated[str, typer.Argument(help="A model file, a run's folder, xtb or mmff.")],
    sources: Sources,
    options: Given,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    *,
    reading: Given,
) -> None:
    """Print a model's errors on labelled data."""
    from molbatch import evaluate

    metrics = evaluate(model, sources, **options, **reading)
    print(json.dumps(metrics.to_dict(), indent=2) if as_json else metrics)


@app.command()
@with_options(options=InspectOptions, reading=ReadOptions)
def inspect(
    sources: Sources,
    options: Given,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, with every frame at fault.")
    ] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with status 3 if the audit finds anything.")
    ] = False,
    *,
    reading: Given,
) -> None:
    """Describe a dataset, and audit it for wrong units, signs, overlaps and duplicates."""
    from molbatch import inspect

    result = inspect(sources, **options, **reading)
    print(json.dumps(result.to_dict()) if as_json else result)
    if strict and result.findings:
        raise typer.Exit(3)


@app.command()
@with_options(options=LearnOptions, reading=ReadOptions)
def learn(
    sources: Annotated[list[str], typer.Argument(help="SMILES, files, folders, globs or stores.")],
    teacher: Annotated[str, typer.Option(help="xtb for GFN2-xTB, or mmff for MMFF94.")],
    out: Annotated[Path, typer.Option(help="The run's folder.")],
    options: Given,
    reading: Given,
) -> None:
    """Make a force field for some structures, from frames that a teacher labels in rounds."""
    started = time.monotonic()  # Before the imports, which count against --minutes too.
    from molbatch.learning.learn import learn_since

    learn_since(started, sources, teacher, out, LearnOptions(**options), reading)


@app.command()
@with_options(options=DynamicsOptions, reading=ReadOptions)
def md(
    models: Models,
    source: Source,
    destination: Annotated[Path, typer.Argument(help="The trajectory: NAME.store or NAME.xyz.")],
    options: Given,
    device: Device = None,
    fidelity: Fidelity = None,
    *,
    reading: Given,
) -> None:
    """Run molecular dynamics on all of a source's structures at once."""
    from molbatch import dynamics

    _require_apart(source, destination)
    committee = _load_committee(models, device, fidelity)
    batch = _read_and_report(source, reading)
    if batch.size == 0:
        raise MolbatchError(f"{source} has no structures to start from.")
    last = dynamics(committee.members, batch, trajectory=destination, progress=True, **options)
    failed = int(last["failed"].sum())
    print(
        f"Wrote {last.size:,} runs up to {float(last['time'].max()) / 1000:g} ps to {destination}: "
        f"{last.size - failed:,} finished and {failed:,} failed."
    )
    if "uncertain" in last:
        print(f"{int(last['uncertain'].sum()):,} of those finished early, as too uncertain.")
    if "intact" in last:
        judged = last.present("intact") & ~last["failed"]
        intact = int((last["intact"] & judged).sum())
        print(f"Of the {int(judged.sum()):,} finished runs that list bonds, {intact:,} are intact.")
    if failed == last.size:
        raise MolbatchError("Every run failed. Check that the model suits the structures.")


@app.command()
@with_options(options=PredictOptions, reading=ReadOptions)
def predict(
    models: Models,
    source: Source,
    destination: Destination,
    options: Given,
    device: Device = None,
    fidelity: Fidelity = None,
    overwrite: Overwrite = False,
    workers: Annotated[int, typer.Option(help="Processes that share the work of xtb or mmff.")] = 1,
    scheduler: Annotated[
        str | None, typer.Option(help="Run xtb or mmff on this Dask cluster.", metavar="ADDRESS")
    ] = None,
    *,
    reading: Given,
) -> None:
    """Write a source's structures, in order, with predictions beside their labels.

    With --on-error skip, a structure that the model cannot take gets the reason in their place.
    For xtb and mmff that is the default, and a run that was stopped resumes when it is run again.
    """
    from molbatch.io.read import read_chunks
    from molbatch.io.report import ReadReport
    from molbatch.io.write import write_chunks
    from molbatch.nn.committee import find_teacher
    from molbatch.nn.prediction import predict_chunks, require_no_workers, spare_conformers
    from molbatch.progress import Progress

    _require_apart(source, destination)
    if find_teacher(models):
        options |= {"workers": workers, "scheduler": scheduler, "fidelity": fidelity}
        return _label(models[0], source, destination, overwrite, options, reading)
    require_no_workers(workers, scheduler)
    committee = _load_committee(models, device, fidelity)
    if options.get("forces"):
        del options["forces"]  # --forces is the default, which a model without energies accepts.
    report, skips = ReadReport(), reading.get("on_error") == "skip"
    reading = spare_conformers(source, reading, committee.needs_positions)
    chunks = read_chunks(source, ReadOptions.of(**reading), report)
    with Progress(True, transient=True, counted=True) as bar:
        bar.start("Structures", None)

        def predict_and_count() -> Iterator["Batch"]:
            for chunk in predict_chunks(committee, chunks, skips=skips, **options):
                bar.advance(chunk.size)
                yield chunk

        written = write_chunks(destination, predict_and_count(), overwrite=overwrite)
    for line in report.lines():
        print(line)
    print(f"Wrote {written:,} structures with predictions to {destination}.")


@app.command()
@with_options(options=RelaxOptions, reading=ReadOptions)
def relax(
    models: Models,
    source: Source,
    destination: Destination,
    options: Given,
    device: Device = None,
    fidelity: Fidelity = None,
    overwrite: Overwrite = False,
    *,
    reading: Given,
) -> None:
    """Relax structures, and write them with the model's energies in place of their labels."""
    from molbatch import relax
    from molbatch.io.write import write_chunks
    from molbatch.simulation.ranking import sort_by_rank

    _require_apart(source, destination)
    committee = _load_committee(models, device, fidelity)
    outcomes: dict[str, int] = {}

    # A generator, so that the writer refuses a bad destination before the work and not after.
    def relax_and_count() -> Iterator["Batch"]:
        batch = _read_and_report(source, reading)
        result = relax(committee.members, batch, progress=True, **options)
        outcomes.update({name: int(result[name].sum()) for name in ("converged", "failed")})
        yield sort_by_rank(result, (options["rank_by"],)) if "rank_by" in options else result

    written = write_chunks(destination, relax_and_count(), overwrite=overwrite)
    unfinished = written - sum(outcomes.values())
    print(
        f"Wrote {written:,} structures to {destination}: {outcomes['converged']:,} converged, "
        f"{unfinished:,} reached --max-steps and {outcomes['failed']:,} failed."
    )
    if written and outcomes["failed"] == written:
        raise MolbatchError("Every structure failed. Check that the model suits them.")


@app.command()
@with_options(settings=TrainSettings, reading=ReadOptions)
def train(
    sources: Sources,
    out: Annotated[Path, typer.Option(help="The run's folder.")],
    validation: Annotated[
        list[str] | None, typer.Option(help="Validate on this source instead. Repeatable.")
    ] = None,
    test: Annotated[
        list[str] | None, typer.Option(help="Evaluate this source at the end. Repeatable.")
    ] = None,
    replay: Annotated[
        list[str] | None, typer.Option(help="Old data to mix in when fine-tuning. Repeatable.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="A TOML file of settings, which flags override.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the run in --out.")
    ] = False,
    *,
    settings: Given,
    reading: Given,
) -> None:
    """Train a model, and leave it with its metrics and plots in a folder."""
    started = time.monotonic()  # Before the imports, which count against --minutes too.
    from molbatch.training.train import train_since

    further = {"validation": validation or None, "test": test or None, "replay": replay or None}
    given = {**settings, **reading}
    train_since(started, {"data": sources, **further}, out, config, resume, overwrite, given)


def _require_apart(source: str, destination: Path) -> None:
    """Refuse a destination that the source names, be it directly or through a glob."""
    written, pattern = destination.expanduser(), str(Path(source).expanduser())
    if not written.exists():
        return
    for path in map(Path, [pattern, *glob.glob(pattern, recursive=True)]):
        if path.exists() and path.samefile(written):
            raise MolbatchError(f"{destination} is the source itself. Choose another destination.")


def _label(
    teacher: str, source: str, destination: Path, overwrite: bool, options: Given, reading: Given
) -> None:
    """Label into a store. For another format that is a store beside it, until all is done."""
    from molbatch import Dataset, predict
    from molbatch.io.formats import format_to_write
    from molbatch.io.write import write_chunks
    from molbatch.store import is_store

    data = Dataset(source, **reading)
    for line in data.report.lines():
        print(line)
    options |= {"overwrite": overwrite, "progress": True, "on_error": reading.get("on_error")}
    path = destination.expanduser()
    if is_store(path) or not path.suffix or format_to_write(path, None).name == "store":
        written = len(predict(teacher, data, out=path, **options))
    else:
        store = path.with_name(f"{path.name}.unfinished.store")

        # A generator, so that the writer refuses a bad destination before the work and not after.
        def label() -> Iterator["Batch"]:
            yield from predict(teacher, data, out=store, **options).chunks()

        written = write_chunks(path, label(), overwrite=overwrite)
        shutil.rmtree(store)
    print(f"Wrote {written:,} structures with {teacher}'s labels to {destination}.")


def _load_committee(models: list[str], device: str | None, fidelity: str | None) -> "Committee":
    from molbatch.devices import choose_device
    from molbatch.nn.committee import Committee

    return Committee(models, choose_device(device), fidelity)


def _read_and_report(source: str, reading: Given) -> "Batch":
    """Read a whole source, and print what was renamed, converted or skipped."""
    from molbatch.io.read import read_packed
    from molbatch.io.report import ReadReport

    report = ReadReport()
    batch = read_packed(source, ReadOptions.of(**reading), report)
    for line in report.lines():
        print(line)
    return batch
