"""`molbatch relax`."""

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
    read_and_report,
    require_apart,
)
from molbatch.errors import MolbatchError
from molbatch.options import ReadOptions


@with_options(reading=ReadOptions)
def command(
    models: Models,
    source: Source,
    destination: Annotated[Path, typer.Argument(help="Its suffix gives the format.")],
    reading: dict[str, Any],
    fmax: Annotated[float, typer.Option(help="Stop when no force is this large, in eV/Å.")] = 0.05,
    optimizer: Annotated[str, typer.Option(help="lbfgs or fire.")] = "lbfgs",
    max_steps: Annotated[int, typer.Option(help="The most steps for each structure.")] = 500,
    max_move: Annotated[float, typer.Option(help="An atom's longest step, in Å.")] = 0.2,
    cell: Annotated[bool, typer.Option("--cell", help="Relax periodic cells too.")] = False,
    pressure: Annotated[float, typer.Option(help="On cells that relax, in eV/Å³.")] = 0.0,
    rank_by: Annotated[
        str | None,
        typer.Option(help="Rank and sort the conformers that share this field, such as smiles."),
    ] = None,
    max_atoms: MaxAtoms = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Relax structures, and write them with the model's energies in place of their labels."""

    from molbatch.io.write import write_chunks
    from molbatch.ragged import Batch
    from molbatch.simulation.ranking import in_order_of_rank
    from molbatch.simulation.relax import relax

    require_apart(source, destination)
    committee = load_committee(models, device)
    outcomes: dict[str, int] = {}

    # A generator, so that the writer refuses a bad destination before the work and not after.
    def relaxed() -> Iterator[Batch]:
        batch = read_and_report(source, reading)
        result = relax(
            committee.members,
            batch,
            fmax,
            optimizer=optimizer,
            max_steps=max_steps,
            max_move=max_move,
            cell=cell,
            pressure=pressure,
            rank_by=rank_by,
            max_atoms=max_atoms,
            progress=True,
        )
        outcomes.update({name: int(result[name].sum()) for name in ("converged", "failed")})
        yield result if rank_by is None else in_order_of_rank(result, (rank_by,))

    written = write_chunks(destination, relaxed(), overwrite=overwrite)
    unfinished = written - sum(outcomes.values())
    print(
        f"Wrote {written:,} structures to {destination}: {outcomes['converged']:,} converged, "
        f"{unfinished:,} reached --max-steps and {outcomes['failed']:,} failed."
    )
    if written and outcomes["failed"] == written:
        raise MolbatchError("Every structure failed. Check that the model suits them.")
