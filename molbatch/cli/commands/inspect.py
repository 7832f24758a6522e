import json
from typing import Annotated, Any

import typer

from molbatch.cli.flags import with_options
from molbatch.options import ReadOptions


@with_options(reading=ReadOptions)
def command(
    sources: Annotated[list[str], typer.Argument(help="Files, folders, globs or stores.")],
    reading: dict[str, Any],
    against: Annotated[
        str | None, typer.Option(help="A second set, to look for structures that both have.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, with every frame at fault.")
    ] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with status 3 if the audit finds anything.")
    ] = False,
) -> None:
    """Describe a dataset, and audit it for wrong units, signs, overlaps and duplicates."""
    from molbatch.data.inspection import inspect

    result = inspect(sources, against, **reading)
    print(json.dumps(result.to_dict()) if as_json else result)
    if strict and result.findings:
        raise typer.Exit(3)
