"""What fields a collection has, so that all its batches and parts can have the same ones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged.batch import Batch
from molbatch.ragged.columns import Column, blank_rows
from molbatch.ragged.meta import NO_META, Meta, merge_meta, show_key

TEXT, JSON = "text", "json"


class Kind(NamedTuple):
    """A field's entries: a torch dtype's name, "text", or "json" for other objects; their shape."""

    dtype: str
    shape: tuple[int, ...] = ()

    @classmethod
    def of(cls, column: Column) -> Kind:
        if isinstance(column, Tensor):
            return cls(str(column.dtype).removeprefix("torch."), tuple(column.shape[1:]))
        plain = all(issubclass(kind, str | None) for kind in set(map(type, column)))
        return cls(TEXT if plain else JSON)

    @property
    def is_text(self) -> bool:
        return self.dtype in (TEXT, JSON)

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype = vars(torch).get(self.dtype)
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"unknown dtype {self.dtype!r}")
        return dtype

    def blank(self, key: Key, rows: int) -> Column:
        if self.is_text:
            return np.full(rows, None, dtype=object)
        return blank_rows(key, torch.empty((0, *self.shape), dtype=self.torch_dtype), rows)

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}" if self.shape else self.dtype


@dataclass(frozen=True)
class Schema:
    """Fields, levels, which of them some molecules lack, and the declarations."""

    fields: Mapping[Key, Kind] = field(default_factory=dict)
    levels: tuple[str, ...] = ()
    partial: frozenset[Key] = frozenset()
    meta: Meta = NO_META

    @classmethod
    def of(cls, batch: Batch) -> Schema:
        fields = {key: Kind.of(column) for key, column in batch.fields.items()}
        partial = frozenset(key for key, held in batch.presence.items() if not held.all())
        return cls(fields, tuple(batch.offsets), partial, batch.meta)

    @classmethod
    def union(cls, schemas: Iterable[Schema]) -> Schema:
        """The schema of molecules brought together: what only some have is partial."""
        schemas = list(schemas)
        return reduce(_merged, schemas) if schemas else cls()

    def names(self) -> list[Key]:
        """Everything that can be present or absent: fields, and levels as `(level,)`."""
        return [*self.fields, *((level,) for level in self.levels)]

    def only(self, keys: tuple[Key, ...] | None) -> Schema:
        """As `Batch.only`. The key `(level, "batch")` keeps a level without its fields."""
        if keys is None:
            return self
        fields = {
            key: kind
            for key, kind in self.fields.items()
            if any(key[: len(path)] == path for path in keys)
        }
        wanted = {"atoms", *(key[0] for key in fields)}
        wanted.update(path[0] for path in keys if path[1:] in ((), ("batch",)))
        levels = tuple(level for level in self.levels if level in wanted)
        alive = {*fields, *((level,) for level in levels)}
        meta = Meta(
            self.meta.levels & wanted,
            self.meta.indices & alive,
            self.meta.cutoff if "pairs" in levels else None,
            {key: unit for key, unit in self.meta.units.items() if key in alive},
        )
        return Schema(fields, levels, self.partial & alive, meta)

    def empty(self) -> Batch:
        return self.conform(Batch(0, {}, {}))

    def conform(self, batch: Batch) -> Batch:
        """A batch with exactly these fields, dtypes and presence masks."""
        local = batch.with_local_indices()
        none = torch.zeros(batch.size + 1, dtype=torch.long)
        offsets = {level: batch.offsets.get(level, none) for level in self.levels}
        fields: dict[Key, Column] = {}
        for key, kind in self.fields.items():
            column = local.fields.get(key)
            if column is None:
                rows = int(offsets[key[0]][-1]) if key[0] in offsets else batch.size
                column = kind.blank(key, rows)
            elif isinstance(column, Tensor) and column.dtype != kind.torch_dtype:
                column = column.to(kind.torch_dtype)
                if key in batch.presence:  # Absent integers were 0; as floats they must be NaN.
                    absent = ~batch.presence[key]
                    absent = absent[batch.batch_ids(key[0])] if key[0] in offsets else absent
                    column[absent] = blank_rows(key, column, 1)
            fields[key] = column
        presence = {key: batch.present(key) for key in self.names() if key in self.partial}
        return Batch(batch.size, fields, offsets, presence, self.meta).with_batch_indices()

    def to_dict(self) -> dict[str, Any]:
        fields = [
            {
                "key": list(key),
                "dtype": kind.dtype,
                "shape": list(kind.shape),
                "unit": self.meta.units.get(key),
                "partial": key in self.partial,
                "atom_index": key in self.meta.indices,
            }
            for key, kind in self.fields.items()
        ]
        levels = [
            {"name": name, "partial": (name,) in self.partial, "declared": name in self.meta.levels}
            for name in self.levels
        ]
        return {"fields": fields, "levels": levels, "cutoff": self.meta.cutoff}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Schema:
        fields = {tuple(entry["key"]): entry for entry in saved["fields"]}
        levels = {entry["name"]: entry for entry in saved["levels"]}
        partial = {key for key, entry in fields.items() if entry["partial"]}
        partial.update((name,) for name, entry in levels.items() if entry["partial"])
        meta = Meta(
            frozenset(name for name, entry in levels.items() if entry["declared"]),
            frozenset(key for key, entry in fields.items() if entry["atom_index"]),
            saved["cutoff"],
            {key: entry["unit"] for key, entry in fields.items() if entry["unit"] is not None},
        )
        kinds = {key: Kind(entry["dtype"], tuple(entry["shape"])) for key, entry in fields.items()}
        return cls(kinds, tuple(levels), frozenset(partial), meta)


def _merged(left: Schema, right: Schema) -> Schema:
    if left == right:
        return left
    fields = dict(left.fields)
    for key, kind in right.fields.items():
        fields[key] = _common_kind(key, fields.get(key, kind), kind)
    levels = tuple(dict.fromkeys((*left.levels, *right.levels)))
    clashes = [key[:end] for key in fields for end in range(1, len(key)) if key[:end] in fields]
    for side in (left, right):
        clashes += [key[:1] for key in side.fields if key[0] in set(levels) - set(side.levels)]
    if clashes:
        raise MolbatchError(
            f"{show_key(clashes[0])} is a level or group in some molecules and something else in "
            "others. Rename one of the two."
        )
    partial = left.partial | right.partial | (set(left.names()) ^ set(right.names()))
    return Schema(fields, levels, partial, merge_meta([left.meta, right.meta]))


def _common_kind(key: Key, left: Kind, right: Kind) -> Kind:
    if left == right:
        return left
    if left.is_text and right.is_text:
        return Kind(JSON)
    conflict = MolbatchError(
        f"The field {show_key(key)} is {left} in some molecules and {right} in others, so they "
        "cannot share a dataset. Rename or drop it in some, or keep them apart."
    )
    if left.is_text or right.is_text or left.shape != right.shape:
        raise conflict
    try:
        dtype = torch.promote_types(left.torch_dtype, right.torch_dtype)
    except RuntimeError as error:
        raise conflict from error
    if left.torch_dtype.is_floating_point != right.torch_dtype.is_floating_point:
        dtype = torch.promote_types(dtype, torch.float64)
    return Kind(str(dtype).removeprefix("torch."), left.shape)


def without_unheld(batch: Batch) -> Batch:
    """The batch without fields that none of its molecules holds: their dtype must have no say."""
    unheld = [key for key, held in batch.presence.items() if key in batch.fields and not held.any()]
    return batch.without(unheld) if unheld and batch.size else batch
