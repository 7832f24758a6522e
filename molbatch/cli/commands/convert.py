from typing import Annotated, Any

import typer

from molbatch.cli.flags import with_options
from molbatch.options import ReadOptions


@with_options(reading=ReadOptions)
def command(
    sources: Annotated[list[str], typer.Argument(help="Files, folders, globs or stores.")],
    destination: Annotated[str, typer.Argument(help="A .store, .xyz, .sdf or .parquet.")],
    reading: dict[str, Any],
    to: Annotated[
        str | None, typer.Option(help="The format to write, if the name does not give it.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the destination if it exists.")
    ] = False,
    append: Annotated[bool, typer.Option("--append", help="Add to an existing store.")] = False,
    workers: Annotated[int, typer.Option(help="Processes that share the work.")] = 1,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Convert on this Dask cluster.")
    ] = None,
) -> None:
    """Convert files to a store or another format. If it is stopped, run it again to resume."""
    from molbatch.data.convert import convert
    from molbatch.data.inspection import printable

    report = convert(
        sources,
        destination,
        to=to,
        overwrite=overwrite,
        append=append,
        workers=workers,
        scheduler=scheduler,
        progress=True,
        **reading,
    )
    for line in report.lines():
        print(printable(line))
    count = f"{report.molecules} molecule{'s' * (report.molecules != 1)}"
    print(printable(f"{'Appended' if append else 'Wrote'} {count} to {destination}."))
