"""What molecules hold, level by level and field by field, and how that is printed.

`batch.py` imports this file, so nothing here may import `Batch` at run time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from molbatch.keys import Key

if TYPE_CHECKING:
    from molbatch.ragged.batch import Batch
    from molbatch.ragged.meta import Meta
    from molbatch.ragged.schema import Schema


@dataclass
class FieldSummary:
    """A field's kind, how many molecules hold it, and the range of its finite values."""

    key: Key
    level: str | None
    dtype: str
    shape: tuple[int, ...]
    unit: str | None
    present: int = 0
    min: float | None = None
    max: float | None = None

    @property
    def name(self) -> str:
        """Return the dotted key, without its level."""
        return ".".join(self.key[1:] if self.level else self.key)

    @property
    def kind(self) -> str:
        """Return the dtype and the shape of one entry, as in "float64 [3]"."""
        return f"{self.dtype} {list(self.shape)}" if self.shape else self.dtype


def _plain_kind(column: Tensor | np.ndarray) -> tuple[str, tuple[int, ...]]:
    """Return a column's dtype and entry shape without reading it, so all objects are "text"."""
    dtype = str(column.dtype).removeprefix("torch.") if isinstance(column, Tensor) else "text"
    return dtype, tuple(column.shape[1:])


@dataclass
class Summary:
    """The sizes and fields of one batch, or of many that are added in turn.

    Attributes:
        kind_of: The function that gives a column's dtype and the shape of one entry.
        molecules: How many have been added.
        levels: For each level, the "total" of its rows and their "min" and "max" in a molecule.
            What is unknown, as it is for no molecules or on the meta device, is left out.
        fields: A summary of each field.
    """

    kind_of: Callable[[Tensor | np.ndarray], tuple[str, tuple[int, ...]]] = _plain_kind
    molecules: int = 0
    levels: dict[str, dict[str, int]] = field(default_factory=dict)
    fields: dict[Key, FieldSummary] = field(default_factory=dict)

    def add(self, batch: Batch) -> Self:
        """Count a batch's molecules, its rows, and the molecules that hold each field."""
        readable = batch.device.type != "meta"
        self.molecules += batch.size
        for level in batch.offsets:
            rows = self.levels.setdefault(level, {})
            if readable:
                rows["total"] = rows.get("total", 0) + batch.rows(level)
            if readable and batch.size:
                low, high = map(int, batch.counts(level).aminmax())
                rows.update(min=min(rows.get("min", low), low), max=max(rows.get("max", 0), high))
        for key, column in batch.fields.items():
            if key not in self.fields:
                kind, unit = self.kind_of(column), batch.meta.units.get(key)
                self.fields[key] = FieldSummary(key, batch.level_of(key), *kind, unit)
            self.fields[key].present += int(batch.present(key).sum()) if readable else batch.size
        return self

    def add_ranges(self, batch: Batch) -> None:
        """Widen each real field's range to the finite values of a batch that has been added."""
        local = batch.with_local_indices()
        for key, column in local.fields.items():
            if isinstance(column, Tensor) and not column.is_complex():
                values, summary = present_values(local, key).to(torch.float64), self.fields[key]
                if len(values := values[values.isfinite()]):
                    low, high = map(float, values.aminmax())
                    summary.min = low if summary.min is None else min(summary.min, low)
                    summary.max = high if summary.max is None else max(summary.max, high)


def present_values(batch: Batch, key: Key) -> Tensor:
    """Return a numeric field's rows for the molecules that hold it."""
    column = batch.column(key)
    return column[batch.present_rows(key)] if key in batch.presence else column


def describe(batch: Batch, title: str) -> str:
    """Return a batch's repr: its levels, and each field's kind, unit and coverage."""
    summary = Summary().add(batch)
    lines = [f"{title} of {count_text(batch.size, 'molecule')} on {batch.device}"]
    for level in (None, *summary.levels):
        if level is not None:
            sizes = _sizes_text(summary.levels[level], level_notes(batch.meta, level))
            lines.append(f"  {printable_text(level)}: {sizes}")
        for one in summary.fields.values():
            if one.level == level:
                unit = unit_text(batch.meta, one.key)
                parts = [one.name, one.kind, *([unit] if unit else [])]
                parts += [f"(in {one.present} of {batch.size})"] * (one.present < batch.size)
                lines.append(("    " if level else "  ") + " ".join(map(printable_text, parts)))
    return "\n".join(lines)


def describe_schema(schema: Schema, title: str, size: int) -> str:
    """Return the repr of `size` molecules that are not read: each field's kind and unit."""
    lines = [f"{title} of {count_text(size, 'molecule')}"]
    for key, kind in schema.fields.items():
        notes = [unit_text(schema.meta, key), "(atom by atom)" * schema.meta.is_square(key[0])]
        notes.append("(in some)" * (key in schema.partial))
        line = " ".join(filter(None, [".".join(key), str(kind), *notes]))
        lines.append(f"  {printable_text(line)}")
    return "\n".join(lines)


def level_notes(meta: Meta, level: str) -> list[str]:
    """Return what is declared about a level: the pairs' cutoff, or that it holds matrices."""
    if level == "pairs" and meta.cutoff is not None:
        return [f"within {meta.cutoff:g} Å"]
    return ["atom by atom"] * meta.is_square(level)


def unit_text(meta: Meta, key: Key) -> str:
    """Return a field's unit, or for indices into a level other than the atoms "rows of pairs"."""
    target = dict(meta.row_indices).get(key)
    return meta.units.get(key, "") if target is None else f"rows of {target}"


def tabulate_fields(fields: Iterable[FieldSummary], molecules: int) -> list[str]:
    """Return the lines of a table that has a header and a row for each field."""
    rows = [("field", "level", "type", "unit", "range", "coverage")]
    for one in fields:
        name, level = printable_text(one.name, quote=False), one.level or "molecule"
        bounds = "-" if one.min is None else f"{one.min:.6g} to {one.max:.6g}"
        rows.append((name, level, one.kind, one.unit or "-", bounds, f"{one.present}/{molecules}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def printable_text(text: str, quote: bool = True) -> str:
    """Return a user's text with control characters escaped, so that it cannot steer a terminal.

    Text that needed escapes is put in quotes too, unless `quote` is false, as suits a whole line.
    """
    if text.isprintable():
        return text
    return repr(text) if quote else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def count_text(count: int, noun: str) -> str:
    """Return "1 frame" or "3 frames"."""
    return f"{count} {noun}{'s' * (count != 1)}"


def _sizes_text(rows: dict[str, int], notes: list[str]) -> str:
    if not rows:
        return ""
    text = f"{rows['total']} rows"
    if "min" in rows:
        low, high = rows["min"], rows["max"]
        text += f", {low} each" if low == high else f", {low} to {high} each"
    return ", ".join([text, *notes])
