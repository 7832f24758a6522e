"""A file to which each structure's labels are added as soon as they are known.

It has lines of JSON. The first says which job it is for, and each further one holds a structure's
number and labels. A kill can tear only the last line.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from molbatch.checks import check_version
from molbatch.data.labelling.calculation import Outcome

VERSION = 1
_SECONDS_BETWEEN_SYNCS = 1.0


class Journal:
    """An open journal. Failures are not written to it, so a resumed job tries them again.

    Args:
        file: The file, opened with "a+b".
        size: The number of structures.

    Attributes:
        job: What the labels are for, or None if there are none yet.
    """

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        self._starts, self._synced = np.zeros(size, np.int64), time.monotonic()
        self._failures: dict[int, Outcome] = {}
        self.job: dict[str, object] | None = None
        self._file.seek(0)
        end, header = 0, dict[str, Any]()
        for line in self._file:
            entry = _parse(line)
            if not header and "version" in entry:
                check_version(f"The unfinished labelling in {file.name}", entry["version"], VERSION)
                header = entry
            elif header and "structure" in entry:
                self.job = header["job"]
                if entry["structure"] < size:
                    self._starts[entry["structure"]] = end
            end += len(line)
        if end and not line.endswith(b"\n"):
            self._file.write(b"\n")

    def start(self, job: Mapping[str, object]) -> None:
        """Drop all labels, and begin another job."""
        self._file.truncate(0)
        self._starts[:], self.job = 0, dict(job)
        self._write({"version": VERSION, "job": self.job})

    def count(self) -> int:
        """Return how many structures have labels."""
        return int(np.count_nonzero(self._starts))

    def __contains__(self, number: int) -> bool:
        return bool(self._starts[number])

    def __setitem__(self, number: int, outcome: Outcome) -> None:
        if outcome.error is not None:
            self._failures[number] = outcome
            return
        labels = {name: values.tolist() for name, values in outcome.labels.items()}
        entry = {"structure": number, "labels": labels, "notices": outcome.notices}
        self._starts[number] = self._write(entry)

    def __getitem__(self, number: int) -> Outcome:
        if number not in self:
            return self._failures[number]
        self._file.seek(self._starts[number])
        entry = json.loads(self._file.readline())
        labels = {name: np.array(values) for name, values in entry["labels"].items()}
        return Outcome(labels, None, tuple(entry["notices"]))

    def _write(self, entry: Mapping[str, object]) -> int:
        """Add a line, and return where it starts."""
        start = self._file.seek(0, os.SEEK_END)
        self._file.write(json.dumps(entry).encode() + b"\n")
        self._file.flush()
        if time.monotonic() - self._synced > _SECONDS_BETWEEN_SYNCS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()
        return start


def _parse(line: bytes) -> dict[str, Any]:
    """Return a line's entry, which is empty if the line is torn."""
    try:
        entry = json.loads(line)
    except ValueError:
        return {}
    return entry if isinstance(entry, dict) else {}
