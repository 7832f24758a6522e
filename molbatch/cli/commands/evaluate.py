import json
from pathlib import Path
from typing import Annotated, Any

import typer

from molbatch.cli.flags import with_options
from molbatch.options import ReadOptions


@with_options(reading=ReadOptions)
def command(
    model: Annotated[Path, typer.Argument(help="A model file, or a run's folder.")],
    sources: Annotated[list[str], typer.Argument(help="Files, folders, globs or a store.")],
    reading: dict[str, Any],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    group_by: Annotated[
        str | None, typer.Option(help="Split the errors by this field, such as config_type.")
    ] = None,
    split: Annotated[
        Path | None, typer.Option(help="A run's folder or a saved split: evaluate one part of it.")
    ] = None,
    part: Annotated[str | None, typer.Option(help="The part of --split; by default test.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Save a parity plot here.")] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu or cuda; by default a GPU if there is one.")
    ] = None,
    max_atoms: Annotated[
        int | None, typer.Option(help="About how many atoms go through the model at once.")
    ] = None,
) -> None:
    """Print a model's errors on labelled data."""
    from molbatch.training.evaluate import evaluate

    metrics = evaluate(
        model, sources, group_by=group_by, split=split, part=part, plot=plot, device=device,
        max_atoms=max_atoms, **reading,
    )  # fmt: skip
    print(json.dumps(metrics.to_dict(), indent=2) if as_json else metrics)
