"""What the commands that run models over a source share."""

import glob
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from molbatch.errors import MolbatchError
from molbatch.options import ReadOptions

if TYPE_CHECKING:
    from molbatch.nn.committee import Committee
    from molbatch.ragged import Batch

Models = Annotated[
    list[Path], typer.Argument(metavar="MODEL...", help="Model files. Several are a committee.")
]
Source = Annotated[str, typer.Argument(help="A file, a folder, a store or a quoted glob.")]
MaxAtoms = Annotated[int | None, typer.Option(help="The most atoms to compute at once.")]
Device = Annotated[str | None, typer.Option(help="By default, a GPU if there is one.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace DESTINATION.")]


def require_apart(source: str, destination: Path) -> None:
    """Refuse a destination that the source names, be it directly or through a glob."""
    written, pattern = destination.expanduser(), str(Path(source).expanduser())
    if not written.exists():
        return
    for path in map(Path, [pattern, *glob.glob(pattern, recursive=True)]):
        if path.exists() and path.samefile(written):
            raise MolbatchError(f"{destination} is the source itself. Choose another destination.")


def load_committee(models: list[Path], device: str | None) -> "Committee":
    from molbatch.nn.committee import Committee
    from molbatch.training.distributed import choose_device

    return Committee(models, choose_device(device))


def read_and_report(source: str, reading: dict[str, Any]) -> "Batch":
    from molbatch.io.read import read_packed
    from molbatch.io.report import ReadReport

    report = ReadReport()
    batch = read_packed(source, ReadOptions.of(**reading), report)
    for line in report.lines():
        print(line)
    return batch
