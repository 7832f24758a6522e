"""What a dataset holds, and what looks wrong with it."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from ase.data import chemical_symbols
from torch import Tensor

from molbatch.data.audit import Finding, audit
from molbatch.data.audit.findings import holds, periodic_axes
from molbatch.data.dataset import Dataset
from molbatch.io.report import ReadReport
from molbatch.keys import NUMBERS, Key
from molbatch.paths import paths_in
from molbatch.ragged import Batch
from molbatch.ragged.schema import Kind
from molbatch.store import is_store


@dataclass
class FieldSummary:
    """A field's kind, the range of its finite values, and how many molecules hold it."""

    key: Key
    level: str | None
    dtype: str
    shape: tuple[int, ...]
    unit: str | None
    present: int = 0
    min: float | None = None
    max: float | None = None


@dataclass(repr=False)
class Inspection:
    """The result of `inspect`.

    Attributes:
        data: The dataset, whose positions the findings name.
        molecules: How many there are.
        periodic: How many of them are periodic along some axis.
        levels: For each level, the "total" of its rows and their "min" and "max" in a molecule.
        elements: The number of atoms of each element.
        fields: A summary of each field.
        report: What reading the sources found.
        findings: What the audit found. An empty list is a clean result.
    """

    data: Dataset
    report: ReadReport
    molecules: int = 0
    periodic: int = 0
    levels: dict[str, dict[str, int]] = field(default_factory=dict)
    elements: dict[str, int] = field(default_factory=dict)
    fields: list[FieldSummary] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {
            "molecules": self.molecules,
            "periodic": self.periodic,
            "levels": self.levels,
            "elements": self.elements,
            "fields": [dataclasses.asdict(summary) for summary in self.fields],
            "report": self.report.to_dict(),
            "findings": [vars(finding) for finding in self.findings],
        }

    def lines(self) -> list[str]:
        lines = [
            f"{self.molecules} molecule{'s' * (self.molecules != 1)}, {self.periodic} periodic"
        ]
        for level, rows in self.levels.items():
            lines.append(f"{level}: {rows['total']}, from {rows['min']} to {rows['max']} each")
        if self.elements:
            lines.append("elements: " + ", ".join(f"{s} {n}" for s, n in self.elements.items()))
        lines += ["", *self._table()]
        if reading := self.report.lines():
            lines += ["", "Reading:", *(f"  {line}" for line in reading)]
        lines += ["", "Audit:" if self.findings else "Audit: nothing found."]
        lines += [f"  {finding}" for finding in self.findings]
        return [printable(line) for line in lines]

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def _repr_html_(self) -> str:
        from molbatch.viz.display import inspection_html

        return inspection_html(self)

    def _table(self) -> list[str]:
        rows = [("field", "level", "type", "unit", "range", "coverage")]
        for one in self.fields:
            rows.append(
                (
                    printable(".".join(one.key[1:] if one.level else one.key)),
                    one.level or "molecule",
                    str(Kind(one.dtype, one.shape)),
                    one.unit or "-",
                    "-" if one.min is None else f"{one.min:.6g} to {one.max:.6g}",
                    f"{one.present}/{self.molecules}",
                )
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def inspect(data: Any, against: Any = None, **options: Any) -> Inspection:
    """Describe and audit molecules in one pass.

    Args:
        data: Anything that `mb.Dataset` takes.
        against: A second set, such as the test set, to look for shared structures in.
        **options: Reading options, for both sets.
    """
    dataset = Dataset(data, **options)
    if against is not None:
        paths = paths_in(against)
        read_already = paths is None or all(map(is_store, paths))
        against = Dataset(against, **({} if read_already else options)).chunks()
    result = Inspection(dataset, dataset.report)
    result.findings = audit(_summarising(dataset.chunks(), result), against)
    return result


def _summarising(chunks: Iterable[Batch], result: Inspection) -> Iterator[Batch]:
    fields: dict[Key, FieldSummary] = {}
    elements: Counter[int] = Counter()
    for chunk in chunks:
        result.molecules += chunk.size
        result.periodic += int(periodic_axes(chunk).any(1).sum())
        for level in chunk.offsets:
            low, high = map(int, chunk.counts(level).aminmax())
            rows = result.levels.setdefault(level, {"total": 0, "min": low, "max": high})
            total = rows["total"] + chunk.rows(level)
            rows.update(total=total, min=min(rows["min"], low), max=max(rows["max"], high))
        local = chunk.with_local_indices()
        for key, column in chunk.fields.items():
            if key not in fields:
                unit = chunk.meta.units.get(key)
                fields[key] = FieldSummary(key, chunk.level_of(key), *Kind.of(column), unit)
            _extend(fields[key], local)
        if holds(chunk, NUMBERS, ()):
            numbers, counts = _held_values(chunk, NUMBERS).unique(return_counts=True)
            elements.update(dict(zip(numbers.tolist(), counts.tolist(), strict=True)))
        yield chunk
    result.fields = sorted(fields.values(), key=lambda summary: summary.level or "")
    result.elements = {
        chemical_symbols[z] if 0 <= z < len(chemical_symbols) else f"Z={z}": elements[z]
        for z in sorted(elements)
    }


def _held_values(chunk: Batch, key: Key) -> Tensor:
    if key not in chunk.presence:
        return chunk.column(key)
    held = chunk.presence[key]
    return chunk.column(key)[held[chunk.batch_ids(key[0])] if key[0] in chunk.offsets else held]


def _extend(summary: FieldSummary, chunk: Batch) -> None:
    summary.present += int(chunk.present(summary.key).sum())
    column = chunk.fields[summary.key]
    if isinstance(column, Tensor) and not column.is_complex():
        values = _held_values(chunk, summary.key).to(torch.float64)
        if len(values := values[values.isfinite()]):
            low, high = map(float, values.aminmax())
            summary.min = low if summary.min is None else min(summary.min, low)
            summary.max = high if summary.max is None else max(summary.max, high)


def printable(text: str) -> str:
    """A file's text must not steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
