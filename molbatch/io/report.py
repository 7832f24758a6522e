"""The account of a read: what was used, converted, skipped, renamed and left out."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

from molbatch.errors import MolbatchError, MolbatchWarning

# Stores keep reports in their manifests, so these names and `ReadReport`'s fields are stored.
_PLACE_KEYS = ("file", "record", "line")


class Place(NamedTuple):
    """Where something is in the user's files. Records and lines count from 1."""

    file: str
    record: int | None = None
    line: int | None = None

    def __str__(self) -> str:
        record = f", record {self.record}" if self.record else ""
        return self.file + record + (f", line {self.line}" if self.line else "")


def bad_record(place: Place, reason: str) -> MolbatchError:
    """Return the error for a bad record, which says how to skip it."""
    return MolbatchError(
        f'{place}: {reason}. Mend it, or give on_error="skip" (--on-error skip) to go on '
        "without it."
    )


@dataclass
class ReadReport:
    """The account of a read, which is filled in as the source is read.

    Attributes:
        molecules: How many were read.
        labels: For each label, the keys that it came from and the frames that each gave.
        units: For each field, the units that the files had it in.
        skipped: The `file`, `record`, `line` and `reason` of each bad record. Both count from 1.
        left_out: Why each field or file is missing from the result.
        renamed: The new name of each field that could not keep its own.
        cautions: What a user should check.
        notes: Anything else worth knowing.
    """

    molecules: int = 0
    labels: dict[str, dict[str, int]] = field(default_factory=dict)
    units: dict[str, list[str]] = field(default_factory=dict)
    skipped: list[dict[str, Any]] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return a copy as JSON values, which `from_dict` takes."""
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> ReadReport:
        return cls(**{f.name: copy.deepcopy(saved[f.name]) for f in fields(cls) if f.name in saved})

    def merge(self, other: ReadReport) -> ReadReport:
        """Add another read's account to this one, in place, and return this one."""
        self.molecules += other.molecules
        for label, keys in other.labels.items():
            for key, frames in keys.items():
                self.count_label(label, key, frames)
        for name, units in other.units.items():
            for unit in units:
                self.add_unit(name, unit)
        self.skipped += other.skipped
        self.left_out = other.left_out | self.left_out
        self.renamed |= other.renamed
        self.cautions = list(dict.fromkeys(self.cautions + other.cautions))
        self.notes = list(dict.fromkeys(self.notes + other.notes))
        return self

    def count_label(self, label: str, key: str, frames: int) -> None:
        keys = self.labels.setdefault(label, {})
        keys[key] = keys.get(key, 0) + frames

    def add_unit(self, name: str, unit: str) -> None:
        if unit not in self.units.setdefault(name, []):
            self.units[name].append(unit)

    def skip(self, place: Place, reason: str) -> None:
        self.skipped.append(dict(zip(_PLACE_KEYS, place, strict=True), reason=reason))

    def caution(self, text: str) -> None:
        if text not in self.cautions:
            self.cautions.append(text)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def lines(self) -> list[str]:
        """Return the whole account as lines of plain text."""
        lines = []
        for label, keys in self.labels.items():
            used = ", ".join(f"{key!r} in {frames}" for key, frames in keys.items())
            units = f", read as {' and '.join(self.units[label])}" if label in self.units else ""
            lines.append(f"{label}: from {used} of {self.molecules} frames{units}")
        if set(self.units.get("positions", ())) - {"Å"}:
            lines.append(f"positions: read as {' and '.join(self.units['positions'])}")
        if "cell" in self.units:
            lines.append(f"cell: read as {' and '.join(self.units['cell'])}")
        return lines + self.notes + self._describe_changes() + self._describe_skips()

    def warn(self) -> None:
        """Issue a MolbatchWarning for what was skipped, renamed, left out or in doubt."""
        notices = self._describe_changes()
        if self.skipped:
            notices.append(
                "\n".join([f"Bad records: {len(self.skipped)}.", *self._describe_skips()])
            )
        for notice in notices:
            warnings.warn(notice, MolbatchWarning, stacklevel=4)

    def _describe_changes(self) -> list[str]:
        return [
            *(f"Left out {name!r}: {reason}." for name, reason in self.left_out.items()),
            *(f"Renamed {old!r} to {new!r}." for old, new in self.renamed.items()),
            *self.cautions,
        ]

    def _describe_skips(self) -> list[str]:
        return [
            f"Skipped {Place(*(bad[key] for key in _PLACE_KEYS))}: {bad['reason']}."
            for bad in self.skipped
        ]


def merge_reports(history: Iterable[dict[str, Any]]) -> ReadReport:
    """Return one report for all the readings in a dataset's history."""
    report = ReadReport()
    for reading in list_readings(history):
        report.merge(ReadReport.from_dict(reading.get("report", {})))
    return report


def list_readings(history: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """List the sources, options and report of each reading that the molecules go back to."""
    found: list[dict[str, Any]] = []
    for entry in history:
        found += [earlier for earlier in entry.get("derived_from", ()) if earlier not in found]
        if reading := {k: v for k, v in entry.items() if k in ("sources", "options", "report")}:
            found.append(reading)
    return found
