"""The options of `mb.learn` and `molbatch learn`. Nothing here imports torch."""

# `option` returns a dataclass field, and not a shared default.
# ruff: noqa: RUF009

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from molbatch.options import option
from molbatch.paths import PathLike

MINUTES, TEMPERATURE = 10.0, 600.0


@dataclass(frozen=True)
class LearnOptions:
    """A run that is resumed keeps its own value of each option up to `seed`, unless it is given."""

    minutes: float | None = option(None, "Limit the whole run's wall time; with no limit, 10.")
    labels: int | None = option(None, "Limit the teacher's calculations, held-out frames included.")
    temperature: float | None = option(
        None, "The highest at which the model is to be used, in K; by default 600."
    )
    seed: int | None = option(None, "Seeds the sampling and the training; by default 0.")
    model: object = option(
        None, "An architecture, or a model file to go on training.", flag_type=str
    )
    config: PathLike | None = option(
        None, "A TOML file of settings for each round's training.", flag_type=Path
    )
    workers: int = option(1, "Processes that share the teacher's calculations.")
    scheduler: str | None = option(None, "Label on this Dask cluster.", metavar="ADDRESS")
    resume: bool = option(False, "Continue the run in --out.", switch=True)
    overwrite: bool = option(False, "Replace the run in --out, with its labels.", switch=True)
