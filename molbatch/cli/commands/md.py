"""`molbatch md`."""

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
    destination: Annotated[Path, typer.Argument(help="The trajectory: NAME.store or NAME.xyz.")],
    reading: dict[str, Any],
    steps: Annotated[int, typer.Option(help="How many steps to take from SOURCE.")] = 1000,
    ensemble: Annotated[
        str | None, typer.Option(help="langevin or nve. [default: langevin]")
    ] = None,
    temperature: Annotated[
        str | None,
        typer.Option(help="In K, or a field with one for each structure. [default: 300]"),
    ] = None,
    timestep: Annotated[float | None, typer.Option(help="In fs. [default: 0.5]")] = None,
    friction: Annotated[float | None, typer.Option(help="In 1/fs. [default: 0.01]")] = None,
    seed: Annotated[int | None, typer.Option(help="For momenta and the bath. [default: 0]")] = None,
    every: Annotated[int, typer.Option(help="The steps between frames.")] = 10,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the end of DESTINATION, to --steps in all.")
    ] = False,
    max_atoms: MaxAtoms = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Run molecular dynamics on all of a source's structures at once."""

    from molbatch.simulation.dynamics import dynamics

    require_apart(source, destination)
    committee = load_committee(models, device)
    batch = read_and_report(source, reading)
    if batch.size == 0:
        raise MolbatchError(f"{source} has no structures to start from.")
    last = dynamics(
        committee.members,
        batch,
        steps,
        ensemble=ensemble,
        temperature=_number_or_field(temperature),
        timestep=timestep,
        friction=friction,
        seed=seed,
        trajectory=destination,
        every=every,
        resume=resume,
        overwrite=overwrite,
        max_atoms=max_atoms,
        progress=True,
    )
    failed = int(last["failed"].sum())
    print(
        f"Wrote {last.size:,} runs up to {float(last['time'].max()) / 1000:g} ps to {destination}: "
        f"{last.size - failed:,} finished and {failed:,} failed."
    )
    if failed == last.size:
        raise MolbatchError("Every run failed. Check that the model suits the structures.")


def _number_or_field(text: str | None) -> float | str | None:
    try:
        return None if text is None else float(text)
    except ValueError:
        return text
