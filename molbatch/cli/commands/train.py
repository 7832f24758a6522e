import time
from pathlib import Path
from typing import Annotated, Any

import typer

from molbatch.cli.flags import with_options
from molbatch.options import ReadOptions
from molbatch.training.settings import TrainSettings


@with_options(settings=TrainSettings, reading=ReadOptions)
def command(
    sources: Annotated[list[str], typer.Argument(help="Files, folders, globs or a store.")],
    settings: dict[str, Any],
    reading: dict[str, Any],
    out: Annotated[Path, typer.Option(help="The run's folder.")],
    validation: Annotated[
        list[str] | None, typer.Option(help="Validate on this source instead. Repeatable.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="A TOML file of settings, which flags override.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the run in --out.")
    ] = False,
) -> None:
    """Train a model, and leave it with its metrics and plots in a folder."""
    started = time.monotonic()  # Before the imports, which count against --minutes too.
    from molbatch.training.train import train_since

    given = {**settings, **reading}
    train_since(started, sources, out, validation or None, config, resume, overwrite, given)
