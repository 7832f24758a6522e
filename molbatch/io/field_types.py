"""One type and shape for each field of a whole source, however it is cut into chunks.

A survey of every chunk collects the forms that each field takes. Sets of forms merge in any order,
and every chunk is then built to the widest.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch

from molbatch.errors import MolbatchError
from molbatch.io.names import (
    LABELS,
    SPIN_NAMES,
    chosen_key,
    means_none,
    quantity_of,
)
from molbatch.io.records import Part, Records, rows_of_spans
from molbatch.io.report import ReadReport
from molbatch.io.values import to_json
from molbatch.keys import Key
from molbatch.options import ReadOptions, spelled
from molbatch.ragged import Batch, Column, Meta, text_column
from molbatch.ragged.meta import RESERVED_IN_LEVELS, RESERVED_KEY, STANDARD_LEVELS

Form = tuple[str, tuple[int, ...]]
"""A part's kind, and the shape of one entry."""

_DTYPES = {"b": np.bool_, "i": np.int64, "f": np.float64, "O": object}


@dataclass
class Schema:
    """What a survey has seen.

    Attributes:
        forms: The forms of each field.
        levels: The names of the levels.
        customs: The labels for which some format has a customary key.
        first_texts: The first value of each field that is text.
        spin_is_multiplicity: Whether every "spin" is a whole number from 1 up.
    """

    forms: dict[Key, set[Form]] = field(default_factory=dict)
    levels: set[str] = field(default_factory=set)
    customs: set[str] = field(default_factory=set)
    first_texts: dict[Key, str] = field(default_factory=dict)
    spin_is_multiplicity: bool = True

    def survey(self, chunk: Records) -> None:
        self.levels |= chunk.counts.keys()
        for dialect in dict(zip(map(id, chunk.dialects), chunk.dialects, strict=True)).values():
            self.customs |= dict(dialect.labels).keys()
        good = np.ones(len(chunk), dtype=bool)
        good[list(chunk.bad)] = False
        for key, parts in chunk.parts.items():
            for part in parts:
                if (kept := good[part.frames]).any():
                    self.forms.setdefault(key, set()).add((part.kind, part.values.shape[1:]))
                    if len(key) == 1 and part.kind == "O":
                        self.first_texts.setdefault(key, str(part.values[kept.argmax()])[:40])
                    if len(key) == 1 and key[0].lower() in SPIN_NAMES and part.kind in "if":
                        spins = part.values[kept]
                        self.spin_is_multiplicity &= bool(((spins >= 1) & (spins % 1 == 0)).all())

    def merge(self, other: Schema) -> None:
        for key, forms in other.forms.items():
            self.forms.setdefault(key, set()).update(forms)
        self.levels |= other.levels
        self.customs |= other.customs
        self.first_texts = other.first_texts | self.first_texts
        self.spin_is_multiplicity &= other.spin_is_multiplicity


def check_keys(schema: Schema, options: ReadOptions, source: str, report: ReadReport) -> None:
    """Refuse a key that no record has, and point out labels that may hide under other names."""
    per_frame = [key[0] for key in schema.forms if len(key) == 1]
    per_atom = [key[1] for key in schema.forms if key[:-1] == ("atoms",)]
    found = {quantity_of(key, options) for key in schema.forms}
    for label, quantities in LABELS.items():
        choice = chosen_key(label, options)
        if choice and not means_none(choice[1]) and choice[0] not in found:
            raise MolbatchError(
                f"No record of {source} has the {choice[0]}_key {choice[1]!r}. The keys of its "
                f"frames are: {', '.join(per_frame) or 'none'}; of its atoms: "
                f"{', '.join(per_atom) or 'none'}."
            )
        stems = [quantity.removesuffix("s") for quantity in quantities]
        names = per_atom if label == "forces" else per_frame
        similar = [name for name in names if any(stem in name.lower() for stem in stems)]
        if similar and not choice and found.isdisjoint(quantities) and label not in schema.customs:
            report.note(
                f"No key has a usual name for the {label}. To take one of "
                f"{', '.join(map(repr, similar))}, give {spelled(f'{label}_key')}."
            )


def build_batch(chunk: Records, schema: Schema, report: ReadReport) -> Batch:
    """The chunk's records, bad ones too, under the file's own keys and with local atom indices."""
    counts = {level: np.maximum(rows, 0) for level, rows in chunk.counts.items()}
    presence: dict[Key, np.ndarray] = {(level,): rows >= 0 for level, rows in chunk.counts.items()}
    fields: dict[Key, Column] = {}
    groups = {key[:end] for key in schema.forms for end in range(1, len(key))}
    for key, parts in chunk.parts.items():
        # The survey sees no positions of SMILES, and nothing that only bad records have.
        forms = schema.forms.get(key) or {(parts[0].kind, parts[0].values.shape[1:])}
        parts = [part for part in parts if (part.kind, part.values.shape[1:]) in forms]
        if not parts:
            continue
        in_level = len(key) > 1 and key[0] in counts
        kinds = {kind for kind, _ in forms} - {"-"}
        kind = max(kinds, key="bifO".index, default="O")
        shapes = {shape for other, shape in forms if other != "-"} or {()}
        if kind == "O" and not in_level:
            if len(kinds) > 1:
                example = schema.first_texts.get(key)
                report.caution(f"{key[-1]!r} is text in all records, as one has {example!r}.")
            parts, shapes = [as_text(part) for part in parts], {()}
        parts = [part for part in parts if not part.missing]
        if not parts:
            continue
        own_level = len(key) == 1 and len(shapes) > 1 and len({s[1:] for s in shapes}) == 1
        if not own_level and (len(shapes) > 1 or (kind == "O" and in_level and len(kinds) > 1)):
            report.left_out[key[-1]] = "its shape or type differs from one record to another"
            continue
        name = _free_name(key, in_level, groups | {(n,) for n in schema.levels}, schema, report)
        held = np.zeros(len(chunk), dtype=bool)
        for part in parts:
            held[part.frames] = True
        if own_level:
            report.note(f"{key[0]!r} varies in length, so it is the field {(*name, 'values')}.")
            counts[name[0]], parts = _as_rows(parts, len(chunk))
            presence[name], name, in_level = held, (*name, "values"), True
        rows = counts[name[0]] if in_level else None
        column = _column(parts, _DTYPES[kind], rows, len(chunk))
        fields[name] = column if kind == "O" else torch.from_numpy(column)
        presence[name] = held
    return Batch(
        len(chunk),
        fields,
        {level: torch.from_numpy(np.append(0, np.cumsum(n))) for level, n in counts.items()},
        {key: torch.from_numpy(held) for key, held in presence.items() if not held.all()},
        Meta(frozenset(counts).difference(STANDARD_LEVELS), frozenset(chunk.indices)),
    )


def _free_name(
    key: Key, in_level: bool, groups: set[Key], schema: Schema, report: ReadReport
) -> Key:
    reserved = RESERVED_IN_LEVELS if in_level else (*STANDARD_LEVELS, RESERVED_KEY)
    if key not in groups and (len(key) != 1 + in_level or key[-1] not in reserved):
        return key
    return renamed(key, schema, report)


def renamed(key: Key, schema: Schema, report: ReadReport) -> Key:
    """The key for a field whose own name means something else in molbatch."""
    new = (*key[:-1], f"original_{key[-1]}")
    while new in schema.forms:
        new = (*key[:-1], f"{new[-1]}_")
    report.renamed[key[-1]] = new[-1]
    return new


def as_text(part: Part) -> Part:
    if part.kind in "O-" and part.values.ndim == 1:
        return Part(part.frames, part.values)
    texts = part.spelling() if part.spelling else [to_json(v) for v in part.values.tolist()]
    return Part(part.frames, text_column(texts))


def _as_rows(parts: list[Part], size: int) -> tuple[np.ndarray, list[Part]]:
    counts = np.zeros(size, dtype=np.int64)
    rows = []
    for frames, values, *_ in parts:
        length = values.shape[1] if values.ndim > 1 else 1
        counts[frames] = length
        rows.append(Part(frames, values.reshape(len(frames) * length, *values.shape[2:])))
    return counts, rows


def _column(parts: list[Part], dtype: type, counts: np.ndarray | None, size: int) -> np.ndarray:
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
