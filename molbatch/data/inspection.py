"""`inspect` says what a dataset holds, and what looks wrong with it."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Unpack

from ase.data import chemical_symbols

from molbatch.data.audit import Finding, find_faults
from molbatch.data.audit.contacts import has_numeric_field
from molbatch.data.audit.finding import report_frames
from molbatch.data.audit.outliers import describe_outliers, find_outliers
from molbatch.data.dataset import Dataset
from molbatch.data.opening import Data
from molbatch.geometry.structures import is_periodic
from molbatch.io.report import ReadReport
from molbatch.keys import NUMBERS
from molbatch.options import ReadKeywords
from molbatch.paths import paths_in
from molbatch.ragged import Batch, as_keys
from molbatch.ragged.schema import Kind
from molbatch.ragged.summary import (
    FieldSummary,
    Summary,
    count_text,
    present_values,
    printable_text,
    tabulate_fields,
)
from molbatch.store import is_store

_CHECKS_OF_LABELS = ("energy_unit", "huge_forces", "huge_stress")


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
        """Return everything but the dataset as plain values, ready for JSON."""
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
        """Return the printed report, line by line."""
        lines = [f"{count_text(self.molecules, 'molecule')}, {self.periodic} periodic"]
        for level, rows in self.levels.items():
            lines.append(f"{level}: {rows['total']}, from {rows['min']} to {rows['max']} each")
        if self.elements:
            lines.append("elements: " + ", ".join(f"{s} {n}" for s, n in self.elements.items()))
        lines += ["", *tabulate_fields(self.fields, self.molecules)]
        if reading := self.report.lines():
            lines += ["", "Reading:", *(f"  {line}" for line in reading)]
        lines += ["", "Audit:" if self.findings else "Audit: nothing found."]
        lines += [f"  {finding}" for finding in self.findings]
        return [printable_text(line, quote=False) for line in lines]

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def _repr_html_(self) -> str:
        # The display code brings matplotlib, which is slow to import.
        from molbatch.viz.display import inspection_html

        return inspection_html(self)


def inspect(data: Data, against: Data | None = None, **options: Unpack[ReadKeywords]) -> Inspection:
    """Describe and audit molecules.

    Args:
        data: Anything that `mb.Dataset` takes.
        against: A second set, such as the test set, to look for shared structures in.
        **options: Reading options, for both sets.
    """
    dataset = Dataset(data, **options)
    others = None
    if against is not None:
        paths = paths_in(against)
        read_already = paths is None or all(map(is_store, paths))
        others = (Dataset(against) if read_already else Dataset(against, **options)).chunks()
    result = Inspection(dataset, dataset.report)
    result.findings = find_faults(_summarize_chunks(dataset.chunks(), result), others)
    # A check that names the very same frames, such as that of units, has said more already.
    named = [finding.frames for finding in result.findings if finding.check in _CHECKS_OF_LABELS]
    for key, found in find_outliers(dataset, as_keys(dataset.keys())).items():
        if found.wrong.tolist() not in named:
            result.findings += report_frames("outlier", found.wrong.numpy(), describe_outliers(key))
    return result


def _summarize_chunks(chunks: Iterable[Batch], result: Inspection) -> Iterator[Batch]:
    """Pass the chunks on, and fill in all of `result` but its findings along the way."""
    summary, elements = Summary(Kind.of), Counter[int]()
    for chunk in chunks:
        summary.add(chunk).add_ranges(chunk)
        result.periodic += int(is_periodic(chunk).sum())
        if has_numeric_field(chunk, NUMBERS):
            numbers, counts = present_values(chunk, NUMBERS).unique(return_counts=True)
            elements.update(dict(zip(numbers.tolist(), counts.tolist(), strict=True)))
        yield chunk
    result.molecules, result.levels = summary.molecules, summary.levels
    result.fields = sorted(summary.fields.values(), key=lambda one: one.level or "")
    result.elements = {
        chemical_symbols[z] if 0 <= z < len(chemical_symbols) else f"Z={z}": elements[z]
        for z in sorted(elements)
    }
