"""`mb.predict` with a calculator: labelling a batch, or a dataset into a store that resumes."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ase.calculators.calculator import BaseCalculator

from molbatch.data.dataset import Dataset
from molbatch.data.labelling.calculation import Outcome, has_stress
from molbatch.data.labelling.frames import ERROR, LABEL_KEYS, to_labels, to_structures, warn_once
from molbatch.data.labelling.journal import Journal
from molbatch.data.labelling.pool import Task, start_pool
from molbatch.data.labelling.teachers import describe_teacher
from molbatch.data.prefixes import add_prefix, add_with_prefix, check_prefix, require_new
from molbatch.data.workers import check_workers
from molbatch.errors import Interrupted, MolbatchError, MolbatchWarning, StructureError
from molbatch.geometry.structures import is_periodic
from molbatch.io.electronic_state import warn_of_unread_state
from molbatch.keys import ENERGY, FORCES, STRESS
from molbatch.progress import Progress
from molbatch.ragged import Batch, show_key
from molbatch.store.manifest import MANIFEST, Manifest
from molbatch.store.parts import write_parts
from molbatch.store.writer import LABELLING, change_store

JOURNAL = "labels.jsonl"
_LISTED = 20
_DIFFERENCES = {
    "structures": "other structures",
    "teacher": "another calculator",
    "asked": "other options for forces and stress",
}


@dataclass
class Labelling:
    """One job of labelling. The attributes are the arguments of `mb.predict`."""

    calculator: BaseCalculator
    prefix: str
    forces: bool | None = None
    stress: bool | None = None
    on_error: str | None = None
    workers: int = 1
    scheduler: str | None = None
    progress: bool = False
    _failures: dict[int, str] = field(default_factory=dict, init=False)
    _warned: set[str] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        check_prefix(self.prefix)
        check_workers(self.workers, self.scheduler)
        if self.stress and not has_stress(self.calculator):
            raise MolbatchError(f"{type(self.calculator).__name__} has no stress. Leave that out.")
        forces = self.forces is None or bool(self.forces)
        self._asked = forces, forces if self.stress is None else bool(self.stress)

    def label(self, batch: Batch) -> Batch:
        """Return a batch with its labels added."""
        outcomes: dict[int, Outcome] = {}
        self._compute(lambda: [batch], batch.size, outcomes, 0)
        [result] = self._add_labels([batch], outcomes)
        return result

    def store(self, data: Dataset, path: Path, overwrite: bool) -> None:
        """Write a dataset and its labels as a store. The same job goes on where it was stopped."""
        job = {
            "structures": data.fingerprint(),
            "teacher": json.loads(describe_teacher(self.calculator)),
            "asked": list(self._asked),
        }
        provenance = {"labelling": {**job, "prefix": self.prefix}}
        if not overwrite and (path / MANIFEST).exists():
            history = Manifest.load(path).history
            if len(history) == 1 and _is_same(history[0].get("labelling"), provenance["labelling"]):
                return self._warn_of_failures(len(data), history[0]["failed"])
        with (
            change_store(path, overwrite=overwrite, append=False, job=LABELLING) as change,
            open(change.staging / JOURNAL, "a+b") as file,
        ):
            journal = None
            try:
                journal = Journal(file, len(data))
                if not _is_same(journal.job, job):
                    if journal.job is not None and not overwrite:
                        raise _refuse_resume(path, journal.job, job)
                    journal.start(job)
                self._compute(data.chunks, len(data), journal, journal.count())
                labelled = self._add_labels(data.chunks(), journal)
                parts = write_parts(change.staging, "labels", labelled)
                change.commit(parts, {**provenance, "failed": sorted(self._failures)})
            except MolbatchError as error:
                if isinstance(error, Interrupted) or (journal is not None and not journal.count()):
                    raise
                # Any other error would make the store discard the labels.
                raise Interrupted(f"{error} The labels so far are kept in {path}.") from error

    def _compute(
        self,
        chunks: Callable[[], Iterable[Batch]],
        size: int,
        outcomes: Journal | dict[int, Outcome],
        done: int,
    ) -> None:
        """Add an outcome for each structure that has none. `done` have one already."""
        for chunk in chunks():
            self._require_room(chunk)
            warn_of_unread_state(chunk)

        def list_tasks() -> Iterator[Task]:
            structures = (one for c in chunks() for one in to_structures(c, self.calculator))
            return (task for task in enumerate(structures) if task[0] not in outcomes)

        with (
            start_pool(self.calculator, self.workers, self.scheduler, *self._asked) as run,
            Progress(self.progress, transient=True, logged=True, counted=True) as bar,
        ):
            if done:
                bar.say(f"Resuming: {done:,} of {size:,} structures have their labels already.")
            bar.start("Structures", size - done)
            for number, outcome in run(list_tasks()):
                outcomes[number] = outcome
                warn_once([outcome], self._warned)
                if outcome.error is not None:
                    self._failures[number] = outcome.error
                    if self.on_error == "raise":
                        raise StructureError(number, number, None, f"failed: {outcome.error}")
                bar.advance(note=f"{len(self._failures):,} failed" if self._failures else None)
        if size and len(self._failures) == size and self.on_error != "skip":
            every = "Every calculation failed. " if size > 1 else ""
            raise MolbatchError(f"{every}Structure 0 failed: {self._failures[0]}")

    def _require_room(self, chunk: Batch) -> None:
        """Refuse a name that is taken before any calculation, and not after all of them."""
        listed = getattr(self.calculator, "implemented_properties", None)
        wanted = {FORCES: self._asked[0], STRESS: self._asked[1] and is_periodic(chunk).any()}
        keys = [key for key in LABEL_KEYS if not listed or key[-1] in listed or key == ENERGY]
        require_new(chunk, [*(key for key in keys if wanted.get(key, True)), ERROR], self.prefix)

    def _add_labels(
        self, chunks: Iterable[Batch], outcomes: Journal | Mapping[int, Outcome]
    ) -> Iterator[Batch]:
        done = 0
        for chunk in chunks:
            own = [outcomes[number] for number in range(done, done + chunk.size)]
            done += chunk.size
            warn_once(own, self._warned)
            yield add_with_prefix(chunk, to_labels(chunk, own, self._asked[0]), self.prefix)
        self._warn_of_failures(done, sorted(self._failures))

    def _warn_of_failures(self, size: int, failed: list[int]) -> None:
        if failed:
            listed = ", ".join(map(str, failed[:_LISTED])) + ", ..." * (len(failed) > _LISTED)
            reason = self._failures.get(failed[0])
            warnings.warn(
                f"{len(failed):,} of {size:,} calculations failed (at {listed}). Those structures "
                f"have no labels, and {show_key(add_prefix(ERROR, self.prefix))} says why."
                + (f" Structure {failed[0]} failed: {reason}" if reason else ""),
                MolbatchWarning,
                stacklevel=2,
            )


def _is_same(one: object, other: object) -> bool:
    # A parameter may be NaN, which only as text equals itself.
    return json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)


def _refuse_resume(path: Path, old: Mapping[str, object], new: Mapping[str, object]) -> Interrupted:
    name = next(name for name in _DIFFERENCES if not _is_same(old.get(name), new[name]))
    detail = f", {json.dumps(old.get(name))}" if name == "teacher" else ""
    return Interrupted(
        f"{path} holds an unfinished labelling with {_DIFFERENCES[name]}{detail}. Resume that as "
        "it was started, choose another name, or discard it with overwrite=True (--overwrite)."
    )
