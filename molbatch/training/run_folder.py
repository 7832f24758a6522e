"""The files of a run."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from molbatch.data.splits import Splits
from molbatch.errors import MolbatchError
from molbatch.nn import Potential
from molbatch.nn.files import MODEL_FILE
from molbatch.paths import TEMPORARY_PREFIX, PathLike, WriteError, as_path, replacing, sole_writer
from molbatch.training.distributed import Ranks


class RunFolder:
    """The paths in a run's folder.

    A run writes its checkpoint before any other file. So a run that is cut short has either left
    the folder as it was, or can be resumed.
    """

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
        self.roc = self.path / "roc.png"
        self.test_roc = self.path / "roc_test.png"
        self.tensorboard = self.path / "tensorboard"
        self._unsaved_split: Splits | None = None

    @contextmanager
    def claim(self, ranks: Ranks, resume: bool, overwrite: bool) -> Iterator[None]:
        """Keep other runs out of the folder. The leader checks it, and all ranks raise alike."""
        with ExitStack() as stack:
            refusal = None
            try:
                if ranks.leads:
                    self.require_free(overwrite=True)
                    stack.enter_context(sole_writer(self.model))
                    self._require_checkpoint() if resume else self.require_free(overwrite)
            except MolbatchError as error:
                refusal = error
            if any(ranks.largest(refusal is not None)):
                raise refusal or MolbatchError(f"Process 0 cannot use {self.path}; see its error.")
            yield

    def require_free(self, overwrite: bool) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise MolbatchError(f"{self.path} is a file. Give a folder for the run.")
        if (found := self._files()) and not overwrite:
            advice = (
                "Continue it with --resume, replace it"
                if self.checkpoint.is_file()
                else "It has no checkpoint to go on from. Replace it"
            )
            raise MolbatchError(
                f"{self.path} holds a run's files already, such as {found[0].name}. {advice} with "
                "--overwrite, or choose another folder."
            )

    def _require_checkpoint(self) -> None:
        if not self.checkpoint.is_file():
            advice = "give --overwrite in place of" if self._files() else "leave out"
            raise MolbatchError(
                f"There is no checkpoint to resume from at {self.checkpoint}. Check the folder's "
                f"name, or {advice} --resume to start a new run."
            )

    def begin(self, split: Splits, resumed: bool) -> None:
        """Remove half-written files, reports on a model that will change, and an old run's events.

        A model that is there stays until `save_model` replaces it, and so does its split, since
        another split's test frames may be among those that it was trained on.
        """
        reports = [
            self.summary,
            self.curves,
            self.parity,
            self.test_parity,
            self.roc,
            self.test_roc,
        ]
        half_written = [
            file
            for path in (self.model, self.checkpoint)
            for file in self.path.glob(f"{TEMPORARY_PREFIX}*-{path.name}")
        ]
        try:
            for file in reports + half_written + ([] if resumed else self._events()):
                file.unlink(missing_ok=True)
        except OSError as error:
            raise WriteError(f"Cannot replace the run in {self.path}: {error}.") from error
        if self.model.exists():
            self._unsaved_split = split
        else:
            split.save(self.split, overwrite=True)

    def save_model(self, model: Potential) -> None:
        """Write the model, and with the first one the split that it is trained on."""
        with ExitStack() as stack:
            if self._unsaved_split is not None:
                self._unsaved_split.save(stack.enter_context(replacing(self.split)))
            model.save(self.model)
        self._unsaved_split = None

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

    def _files(self) -> list[Path]:
        paths = [path for path in vars(self).values() if isinstance(path, Path)]
        return [path for path in paths if path.is_file()] + self._events()

    def _events(self) -> list[Path]:
        return sorted(self.tensorboard.glob("events.out.tfevents.*"))
