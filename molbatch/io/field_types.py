"""Packing records so that each field has one type and shape, however the source was divided.

A survey of every chunk collects the forms that each field takes. Sets of forms merge in any order,
and every chunk is then built to the widest.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch

from molbatch.io.named_matrices import spell_matrices_option
from molbatch.io.records import DTYPES, FieldPart, Records, rows_of_spans
from molbatch.io.report import ReadReport
from molbatch.keys import Key
from molbatch.ragged import Batch, Column
from molbatch.ragged.meta import RESERVED_IN_LEVELS, RESERVED_KEY, STANDARD_LEVELS

Form = tuple[str, tuple[int, ...]]
"""A part's kind, and the shape of one entry."""


@dataclass
class FieldTypes:
    """The fields that a survey has seen in good records.

    Attributes:
        forms: The forms of each field.
        levels: The names of the levels.
        first_texts: The first value of each field that is text.
    """

    forms: dict[Key, set[Form]] = field(default_factory=dict)
    levels: set[str] = field(default_factory=set)
    first_texts: dict[Key, str] = field(default_factory=dict)

    def add(self, chunk: Records) -> None:
        self.levels |= chunk.counts.keys()
        good = chunk.good_frames()
        for key, parts in chunk.parts.items():
            for part in parts:
                if (kept := good[part.frames]).any():
                    self.forms.setdefault(key, set()).add((part.kind, part.values.shape[1:]))
                    if len(key) == 1 and part.kind == "O":
                        self.first_texts.setdefault(key, str(part.values[kept.argmax()])[:40])

    def merge(self, other: Self) -> None:
        """Add the survey of later records to this one."""
        for key, forms in other.forms.items():
            self.forms.setdefault(key, set()).update(forms)
        self.levels |= other.levels
        self.first_texts = other.first_texts | self.first_texts


def build_batch(chunk: Records, types: FieldTypes, report: ReadReport) -> Batch:
    """Pack all records, bad ones too, under the file's own keys and with local indices."""
    counts = {level: np.maximum(rows, 0) for level, rows in chunk.counts.items()}
    presence: dict[Key, np.ndarray] = {(level,): rows >= 0 for level, rows in chunk.counts.items()}
    fields: dict[Key, Column] = {}
    groups = {key[:end] for key in types.forms for end in range(1, len(key))}
    groups |= {(level,) for level in types.levels}
    for key, parts in chunk.parts.items():
        # The survey sees no positions of SMILES, and nothing that only bad records have.
        forms = types.forms.get(key) or {(parts[0].kind, parts[0].values.shape[1:])}
        parts = [part for part in parts if (part.kind, part.values.shape[1:]) in forms]
        if not parts:
            continue
        in_level = len(key) > 1 and key[0] in counts
        kinds = {kind for kind, _ in forms} - {"-"}
        kind = max(kinds, key="bifO".index, default="O")
        shapes = {shape for other, shape in forms if other != "-"} or {()}
        if kind == "O" and not in_level:
            if len(kinds) > 1:
                example = types.first_texts.get(key)
                report.caution(f"{key[-1]!r} is text in all records, as one has {example!r}.")
            parts, shapes = [part.as_text() for part in parts], {()}
        parts = [part for part in parts if not part.missing]
        if not parts:
            continue
        own_level = len(key) == 1 and len(shapes) > 1 and len({s[1:] for s in shapes}) == 1
        if not own_level and (len(shapes) > 1 or (kind == "O" and in_level and len(kinds) > 1)):
            reason = "its shape or type differs from one record to another"
            if key[:-1] in ((), ("atoms",)) and all(len(s) > 1 - in_level for s in shapes):
                reason += f"; if it is atom by atom, give {spell_matrices_option(key[-1])}"
            report.left_out[key[-1]] = reason
            continue
        reserved = RESERVED_IN_LEVELS if in_level else (*STANDARD_LEVELS, RESERVED_KEY)
        is_taken = key in groups or (len(key) == 1 + in_level and key[-1] in reserved)
        name = rename_aside(key, types, report) if is_taken else key
        held = np.zeros(len(chunk), dtype=bool)
        for part in parts:
            held[part.frames] = True
        if own_level:
            report.note(f"{key[0]!r} varies in length, so it is the field {(*name, 'values')}.")
            counts[name[0]], parts = _as_rows(parts, len(chunk))
            presence[name], name, in_level = held, (*name, "values"), True
        rows = counts[name[0]] if in_level else None
        column = _join_parts(parts, DTYPES[kind], rows, len(chunk))
        fields[name] = column if kind == "O" else torch.from_numpy(column)
        presence[name] = held
    return Batch(
        len(chunk),
        fields,
        {level: torch.from_numpy(np.append(0, np.cumsum(n))) for level, n in counts.items()},
        {key: torch.from_numpy(held) for key, held in presence.items() if not held.all()},
        replace(chunk.meta, levels=frozenset(counts).difference(STANDARD_LEVELS)),
    )


def rename_aside(key: Key, types: FieldTypes, report: ReadReport) -> Key:
    """Choose and report the key for a field whose own name means something else in molbatch."""
    new = (*key[:-1], f"original_{key[-1]}")
    while new in types.forms:
        new = (*key[:-1], f"{new[-1]}_")
    report.renamed[key[-1]] = new[-1]
    return new


def _as_rows(parts: list[FieldPart], size: int) -> tuple[np.ndarray, list[FieldPart]]:
    """Return [B] lengths, and the parts with their entries' first axis as the rows of a level."""
    counts = np.zeros(size, dtype=np.int64)
    rows = []
    for frames, values, *_ in parts:
        length = values.shape[1] if values.ndim > 1 else 1
        counts[frames] = length
        rows.append(FieldPart(frames, values.reshape(len(frames) * length, *values.shape[2:])))
    return counts, rows


def _join_parts(
    parts: list[FieldPart], dtype: type, counts: np.ndarray | None, size: int
) -> np.ndarray:
    """Join a field's parts into one column, with blanks where the field is absent."""
    if len(parts) == 1 and len(parts[0].frames) == size:
        return np.require(parts[0].values, dtype, ["C", "W"])
    blank = np.nan if dtype is np.float64 else None if dtype is object else 0
    rows = size if counts is None else int(counts.sum())
    column: np.ndarray = np.full((rows, *parts[0].values.shape[1:]), blank, dtype=dtype)
    starts = None if counts is None else np.cumsum(counts) - counts
    for frames, values, *_ in parts:
        if starts is None or counts is None:
            column[frames] = values
        else:
            column[rows_of_spans(starts[frames], counts[frames])] = values
    return column


def drop_unheld(batch: Batch) -> Batch:
    """Drop the fields that no molecule holds, and the masks of those that all hold."""
    batch = batch.without([key for key, held in batch.presence.items() if not held.any()])
    batch.presence = {key: held for key, held in batch.presence.items() if not held.all()}
    return batch
