"""Has the teacher label a round's frames, so that neither a kill nor an outage costs a label."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from ase.calculators.calculator import BaseCalculator

from molbatch.data.labelling.frames import ERROR, to_labels, to_structures, warn_once
from molbatch.data.labelling.journal import Journal
from molbatch.data.labelling.pool import Run, Task
from molbatch.errors import MolbatchError
from molbatch.keys import FORCES
from molbatch.progress import Progress
from molbatch.ragged import Batch

# So many failures in a row are an outage, unless the user has already resumed past them.
_OUTAGE = 8


@dataclass
class Teaching:
    """This holds a teacher and its workers for all rounds.

    Attributes:
        run: From `start_pool`.
        seconds_a_label: What the last labels took, or None if none were computed.
    """

    teacher: BaseCalculator
    run: Run
    progress: Progress
    seconds_a_label: float | None = None

    def label(self, picked: Batch, path: Path, needed: int, deadline: float) -> Batch:
        """Return the first `needed` frames with their labels, and more until a monotonic deadline.

        Each label goes to the journal at `path` as soon as it is known, and is read from there by
        any later call. If the teacher mostly fails, that is an error.
        """
        started, warned, streak, is_new = time.monotonic(), set[str](), 0, not path.exists()
        with open(path, "a+b") as file:
            journal = Journal(file, picked.size)
            if journal.job is None:
                journal.start({"frames": picked.size})
            done = [place for place in range(picked.size) if place in journal]
            before = len(done)

            def list_tasks() -> Iterator[Task]:
                for place, atoms in enumerate(to_structures(picked, self.teacher)):
                    is_late = place >= needed and time.monotonic() > deadline
                    if is_late or (is_new and streak >= _OUTAGE):
                        return
                    if place not in journal:
                        yield place, atoms

            for place, outcome in self.run(list_tasks()):
                journal[place], streak = outcome, 0 if outcome.error is None else streak + 1
                done.append(place)
                warn_once([outcome], warned)
                self.seconds_a_label = (time.monotonic() - started) / (len(done) - before)
                self.progress.update(len(done))
            frames = picked.take(torch.tensor(sorted(done)))
            frames.update(to_labels(frames, [journal[place] for place in sorted(done)]))
        if (is_new and streak >= _OUTAGE) or 2 * frames.present(FORCES).sum() < frames.size:
            raise teacher_error(frames)
        return frames


def teacher_error(frames: Batch) -> MolbatchError:
    """Return the error that too many of a round's frames have failed."""
    reasons = frames[~frames.present(FORCES)][ERROR]
    return MolbatchError(
        f"The teacher failed on {len(reasons)} of this round's {frames.size} frames, which leaves "
        f"too few to learn from: {reasons[-1]} The other labels are kept, and resume=True "
        "(--resume) tries these again. If the structures or the method are at fault, start anew."
    )
