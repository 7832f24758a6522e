"""A schema lists a collection's fields, so that all its batches and parts have the same ones."""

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
from molbatch.ragged.columns import Column, blank_rows, promote_dtypes
from molbatch.ragged.meta import (
    NO_META,
    Meta,
    check_one_structure,
    keys_under,
    merge_meta,
    show_key,
)
from molbatch.ragged.packed import blank_field, cast_field

TEXT, JSON = "text", "json"


class Kind(NamedTuple):
    """A kind is the dtype and shape of a field's entries.

    The dtype is the name of a torch dtype, "text" for strings, or "json" for other objects.
    """

    dtype: str
    shape: tuple[int, ...] = ()

    @classmethod
    def of(cls, column: Column) -> Kind:
        """Return the kind of a column's entries."""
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

    def empty_column(self) -> Column:
        """Return a column of this kind with no rows."""
        if self.is_text:
            return np.empty(0, dtype=object)
        return torch.empty((0, *self.shape), dtype=self.torch_dtype)

    def blank(self, key: Key, rows: int) -> Column:
        """Return a column of this kind in which every row is absent."""
        return blank_rows(key, self.empty_column(), rows)

    def __str__(self) -> str:
        return f"{self.dtype} {list(self.shape)}" if self.shape else self.dtype


@dataclass(frozen=True)
class Schema:
    """A schema holds the fields and levels, those that some molecules lack, and the `Meta`."""

    fields: Mapping[Key, Kind] = field(default_factory=dict)
    levels: tuple[str, ...] = ()
    partial: frozenset[Key] = frozenset()
    meta: Meta = NO_META

    @classmethod
    def of(cls, batch: Batch) -> Schema:
        """Return the schema of a batch."""
        fields = {key: Kind.of(column) for key, column in batch.fields.items()}
        partial = frozenset(key for key, held in batch.presence.items() if not held.all())
        return cls(fields, tuple(batch.offsets), partial, batch.meta)

    @classmethod
    def union(cls, schemas: Iterable[Schema]) -> Schema:
        """Return the schema of molecules brought together. What only some have is partial."""
        schemas = list(schemas)
        return reduce(_merge_schemas, schemas) if schemas else cls()

    def names(self) -> list[Key]:
        """Return everything that can be absent: the fields, and the levels as `(level,)`."""
        return [*self.fields, *((level,) for level in self.levels)]

    def only(self, keys: tuple[Key, ...] | None) -> Schema:
        """Keep what `Batch.only` would. The key `(level, "batch")` keeps a level alone."""
        if keys is None:
            return self
        fields = {key: self.fields[key] for key in keys_under(self.fields, keys)}
        wanted = {*self.meta.targets_of(fields), *(key[0] for key in fields)}
        wanted.update(path[0] for path in keys if path[1:] in ((), ("batch",)))
        levels = tuple(level for level in self.levels if level in wanted)
        alive = {*fields, *((level,) for level in levels)}
        return Schema(fields, levels, self.partial & alive, self.meta.restrict(alive, levels))

    def empty(self) -> Batch:
        """Return a batch with these fields and no molecules."""
        return self.conform(Batch(0, {}, {}))

    def conform(self, batch: Batch) -> Batch:
        """Return the batch with exactly these fields, dtypes and presence masks."""
        local = batch.with_local_indices()
        none = torch.zeros(batch.size + 1, dtype=torch.long)
        offsets = {level: batch.offsets.get(level, none) for level in self.levels}
        fields: dict[Key, Column] = {}
        for key, kind in self.fields.items():
            column = local.fields.get(key)
            if column is None:
                column = blank_field(local, key, kind.empty_column(), key[0] in offsets)
            elif isinstance(column, Tensor):
                column = cast_field(local, key, kind.torch_dtype)
            fields[key] = column
        presence = {key: batch.present(key) for key in self.names() if key in self.partial}
        return Batch(batch.size, fields, offsets, presence, self.meta).with_batch_indices()

    def to_dict(self) -> dict[str, Any]:
        """Return the schema as JSON values, in the form that stores and Parquet files keep."""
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
        # Version 1 knew neither of these, and fingerprints must not change where they are unused.
        for key, entry in zip(self.fields, fields, strict=True):
            if (target := self.meta.index_level(key)) not in (None, "atoms"):
                entry["index_of"] = target
        for name, level in zip(self.levels, levels, strict=True):
            if self.meta.is_square(name):
                level["square"] = True
        return {"fields": fields, "levels": levels, "cutoff": self.meta.cutoff}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Schema:
        """Rebuild a schema from the result of `to_dict`."""
        fields = {tuple(entry["key"]): entry for entry in saved["fields"]}
        levels = {entry["name"]: entry for entry in saved["levels"]}
        partial = {key for key, entry in fields.items() if entry["partial"]}
        partial.update((name,) for name, entry in levels.items() if entry["partial"])
        meta = Meta(
            frozenset(name for name, entry in levels.items() if entry["declared"]),
            frozenset(key for key, entry in fields.items() if entry["atom_index"]),
            saved["cutoff"],
            {key: entry["unit"] for key, entry in fields.items() if entry["unit"] is not None},
            frozenset(
                (key, entry["index_of"]) for key, entry in fields.items() if "index_of" in entry
            ),
            any(entry.get("square") for entry in levels.values()),
        )
        kinds = {key: Kind(entry["dtype"], tuple(entry["shape"])) for key, entry in fields.items()}
        return cls(kinds, tuple(levels), frozenset(partial), meta)


def _merge_schemas(left: Schema, right: Schema) -> Schema:
    if left == right:
        return left
    fields = dict(left.fields)
    for key, kind in right.fields.items():
        fields[key] = _common_kind(key, fields.get(key, kind), kind)
    levels = tuple(dict.fromkeys((*left.levels, *right.levels)))
    check_one_structure(fields, levels, [(s.fields, s.levels, s.meta) for s in (left, right)])
    partial = left.partial | right.partial | (set(left.names()) ^ set(right.names()))
    return Schema(fields, levels, partial, merge_meta([left.meta, right.meta]))


def _common_kind(key: Key, left: Kind, right: Kind) -> Kind:
    if left == right:
        return left
    if left.is_text and right.is_text:
        return Kind(JSON)
    alike = not (left.is_text or right.is_text) and left.shape == right.shape
    dtype = promote_dtypes([left.torch_dtype, right.torch_dtype]) if alike else None
    if dtype is None:
        raise MolbatchError(
            f"The field {show_key(key)} is {left} in some molecules and {right} in others, so "
            "they cannot share a dataset. Rename or drop it in some, or keep them apart."
        )
    if dtype.is_complex and any(side.torch_dtype.is_floating_point for side in (left, right)):
        dtype = torch.complex128  # A dataset widens floats among complex numbers too.
    return Kind(str(dtype).removeprefix("torch."), left.shape)


def without_unheld(batch: Batch) -> Batch:
    """Drop the fields that no molecule holds, so that their dtypes have no say in a schema."""
    unheld = [key for key, held in batch.presence.items() if key in batch.fields and not held.any()]
    return batch.without(unheld) if unheld and batch.size else batch
