"""The report of a learning run, which is also all that it needs to resume, and its folder."""

from __future__ import annotations

import dataclasses
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from molbatch.checks import check_version
from molbatch.errors import MolbatchError
from molbatch.nn.files import MODEL_FILE
from molbatch.paths import PathLike, WriteError, as_path, replacing
from molbatch.training.metrics import format_number

VERSION = 1


class Round(TypedDict):
    """This is one line of a report. docs/learning.md says what each entry means."""

    round: int
    seconds: float
    candidates: int
    picoseconds: float
    lost_walkers: int
    labels: int
    failed: int
    training_frames: int
    fresh_frames: int
    errors: Mapping[str, Mapping[str, float | str]]
    rank_correlation: float | None
    error_by_uncertainty: float | None


@dataclass
class Report:
    """Its fields are stored under these names.

    Attributes:
        teacher: From `describe_teacher`.
        source: The fingerprint of the starting structures.
        training: The settings that the user gave for each round's training.
        model: The architecture or class of the model that the user gave, if any.
        fine_tunes: Whether the run began with a trained model.
        seconds: The wall time so far, over all resumes.
        pending: For each round to come, its weight in the time and in the budget of labels.
        seconds_a_label: What the last round's labels took, or None before the first.
        sampled: The present round's "candidates", "picoseconds" and "lost_walkers".
    """

    teacher: str
    source: str
    minutes: float | None
    labels: int | None
    temperature: float
    seed: int
    training: dict[str, object]
    model: str | None
    fine_tunes: bool
    pending: list[list[float]]
    seconds: float = 0.0
    seconds_a_label: float | None = None
    sampled: dict[str, float] = field(default_factory=dict)
    rounds: list[Round] = field(default_factory=list)

    def to_dict(self) -> dict[str, object]:
        return {"version": VERSION, **dataclasses.asdict(self)}


class LearningFolder:
    """These are the paths in a run's folder. The report is written before any other."""

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path, "The run's folder")
        self.model = self.path / MODEL_FILE
        self.labelled = self.path / "labelled.store"
        self.report = self.path / "report.json"
        self.rounds = self.path / "rounds"

    def of_round(self, number: int) -> Path:
        return self.rounds / str(number)

    def require_free(self, overwrite: bool) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise MolbatchError(f"{self.path} is a file. Give a folder for the run.")
        found = [path for path in self._parts() if path.exists()]
        if found and not self.report.exists():
            raise MolbatchError(
                f"{self.path} holds a {found[0].name} that is not from a run of learn. Choose "
                "another folder."
            )
        if found:
            self.read_report()
        if found and not overwrite:
            raise MolbatchError(
                f"{self.path} holds a run already. Continue it with resume=True (--resume), "
                "replace it and its labels with overwrite=True (--overwrite), or choose another "
                "folder."
            )

    def clear(self) -> None:
        """Remove an earlier run. Its report goes last, so that the rest stays known as a run's."""
        try:
            for path in self._parts():
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        except OSError as error:
            raise WriteError(f"Cannot replace the run in {self.path}: {error}.") from error

    def write_report(self, report: Report) -> None:
        with replacing(self.report) as temporary:
            temporary.write_text(json.dumps(report.to_dict(), indent=2) + "\n", encoding="utf-8")

    def read_report(self) -> Report:
        if not self.report.is_file():
            raise MolbatchError(
                f"There is no run to resume, since {self.report} is missing. Check the folder's "
                "name, or leave out resume (--resume) to start one."
            )
        try:
            stored = json.loads(self.report.read_bytes())
            check_version(f"The report {self.report}", stored.pop("version"), VERSION)
            return Report(**stored)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise MolbatchError(
                f"{self.report} is damaged, or is not from a run of learn ({error!r}). Choose "
                "another folder. Any labelled.store beside it can still be trained on."
            ) from error

    def _parts(self) -> list[Path]:
        return [self.model, self.labelled, self.rounds, self.report]


HEADING = (
    "round  seconds  labels  failed  fresh frames  force MAE  energy MAE  rank correlation\n"
    f"{'meV/Å':>55}{'meV/atom':>12}"
)


def format_round(line: Round) -> str:
    """Return a round's line of the table under `HEADING`."""
    errors = (line["errors"].get(name, {}).get("mae") for name in ("forces", "energy_per_atom"))
    forces, energy = ("-" if error is None else format_number(float(error)) for error in errors)
    rank = "-" if line["rank_correlation"] is None else f"{line['rank_correlation']:.2f}"
    return (
        f"{line['round']:5}{line['seconds']:9.0f}{line['labels']:8,}{line['failed']:8,}"
        f"{line['fresh_frames']:14,}{forces:>11}{energy:>12}{rank:>18}"
    )
