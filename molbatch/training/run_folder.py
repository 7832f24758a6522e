"""The files of a run."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from molbatch.errors import MolbatchError
from molbatch.nn.files import MODEL_FILE
from molbatch.paths import TEMPORARY_PREFIX, PathLike, WriteError, as_path, replacing


class RunFolder:
    """The paths in a run's folder. Nothing is written until `clear` or a write is called."""

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path, "The run's folder")
        self.model = self.path / MODEL_FILE
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.settings = self.path / "settings.toml"
        self.split = self.path / "split.npz"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self.curves = self.path / "learning_curves.png"
        self.parity = self.path / "parity.png"
        self.test_parity = self.path / "parity_test.png"
        self.tensorboard = self.path / "tensorboard"

    def require_free(self, overwrite: bool) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise MolbatchError(f"{self.path} is a file. Give a folder for the run.")
        if (found := self._files()) and not overwrite:
            raise MolbatchError(
                f"{self.path} holds a run's files already, such as {found[0].name}. Continue it "
                "with --resume, replace it with --overwrite, or choose another folder."
            )

    def clear(self) -> None:
        """Remove an earlier run's files, and no others."""
        try:
            for file in self._files():
                file.unlink()
        except OSError as error:
            raise WriteError(f"Cannot replace the run in {self.path}: {error}.") from error

    def write_text(self, path: Path, text: str) -> None:
        with replacing(path) as temporary:
            temporary.write_text(text, encoding="utf-8")

    def start_metrics(self, lines: Sequence[Mapping[str, Any]]) -> None:
        """Begin again from these lines, since a killed run may have written past its checkpoint."""
        self.write_text(self.metrics, "".join(json.dumps(line) + "\n" for line in lines))

    def add_metrics(self, line: Mapping[str, Any]) -> None:
        try:
            with self.metrics.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")
        except OSError as error:
            raise WriteError(f"Cannot write {self.metrics}: {error.strerror}.") from error

    def remove_leftovers(self) -> None:
        """Remove a killed run's half-written files, and reports on a model that will change."""
        for report in (self.summary, self.curves, self.parity, self.test_parity):
            report.unlink(missing_ok=True)
        for path in (self.model, self.checkpoint):
            for leftover in self.path.glob(f"{TEMPORARY_PREFIX}*-{path.name}"):
                leftover.unlink(missing_ok=True)

    def _files(self) -> list[Path]:
        files = [path for path in vars(self).values() if path.is_file()]
        return files + sorted(self.tensorboard.glob("events.out.tfevents.*"))
