"""`molbatch predict`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from molbatch.cli.flags import with_options
from molbatch.cli.running import (
    Device,
    MaxAtoms,
    Models,
    Overwrite,
    Source,
    load_committee,
    require_apart,
)
from molbatch.options import ReadOptions


@with_options(reading=ReadOptions)
def command(
    models: Models,
    source: Source,
    destination: Annotated[Path, typer.Argument(help="Its suffix gives the format.")],
    reading: dict[str, Any],
    prefix: Annotated[str, typer.Option(help="Starts the name of each new field.")] = "predicted_",
    forces: Annotated[bool, typer.Option(help="Compute forces and stress.")] = True,
    max_atoms: MaxAtoms = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a source's structures, in order, with predictions beside their labels."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    from molbatch.io.read import read_chunks
    from molbatch.io.report import ReadReport
    from molbatch.io.write import write_chunks
    from molbatch.nn.prediction import predict_chunks
    from molbatch.ragged import Batch

    require_apart(source, destination)
    committee = load_committee(models, device)
    report = ReadReport()
    chunks = predict_chunks(
        committee,
        read_chunks(source, ReadOptions.of(**reading), report),
        forces=None if forces else False,
        prefix=prefix,
        max_atoms=max_atoms,
    )
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.completed:,} structures"), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=None)

        def counted() -> Iterator[Batch]:
            for chunk in chunks:
                bar.advance(task, chunk.size)
                yield chunk

        written = write_chunks(destination, counted(), overwrite=overwrite)
    for line in report.lines():
        print(line)
    print(f"Wrote {written:,} structures with predictions to {destination}.")
