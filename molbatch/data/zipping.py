"""Sources side by side: position n of the result holds the fields of position n of each."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from molbatch.data.sources import Root, Source
from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged import Batch, Column, Meta, show_key
from molbatch.ragged.meta import merge_meta
from molbatch.ragged.schema import Schema
from molbatch.store.gather import Keys, check_range
from molbatch.store.manifest import digest

_WAY_OUT = "Give one of them a name, as in Dataset.zip(a, other=b), to keep its fields apart."


class Zipped(Source):
    """Sources with no name share their fields and levels; one with a name keeps its own."""

    def __init__(self, sources: Sequence[tuple[str | None, Source]]) -> None:
        super().__init__()
        self.sources = list(sources)
        self._merged: tuple[list[Schema], Schema] = [], Schema()
        self.schema  # noqa: B018 (fields that clash are reported now)

    def __len__(self) -> int:
        return min(len(source) for _, source in self.sources)

    @property
    def schema(self) -> Schema:
        schemas = [source.schema for _, source in self.sources]
        if schemas != self._merged[0]:
            empty = self._combined([schema.empty() for schema in schemas], np.arange(0))
            merged = dataclasses.replace(Schema.of(empty), partial=frozenset(empty.presence))
            Schema.union([merged, Schema()])  # Refuses a name that is both a field and a group.
            self._merged = schemas, merged
        return self._merged[1]

    def gather(self, positions: np.ndarray, keys: Keys) -> Batch:
        check_range(positions, len(self))
        wanted = self.schema.only(keys)
        batches = []
        for name, source in self.sources:
            schema = source.schema
            own = [key for key in schema.fields if _renamed(name, key, schema) in wanted.fields]
            own += [(level, "batch") for level in schema.levels]
            batches.append(source.gather(positions, tuple(own)))
        return wanted.conform(self._combined(batches, positions))

    def fingerprint(self) -> str:
        return digest(["zip", [(name, source.fingerprint()) for name, source in self.sources]])

    def roots(self) -> list[Root]:
        return list(dict.fromkeys(root for _, source in self.sources for root in source.roots()))

    def pinned(self) -> Source:
        return Zipped([(name, source.pinned()) for name, source in self.sources])

    def _combined(self, batches: Sequence[Batch], positions: np.ndarray) -> Batch:
        result = Batch(len(positions), {}, {})
        metas = []
        for (name, _), batch in zip(self.sources, batches, strict=True):
            batch = batch if name is None else _under(name, batch)
            for level, offsets in batch.offsets.items():
                differs = result.offsets.setdefault(level, offsets).diff() != offsets.diff()
                if differs.any():
                    raise MolbatchError(
                        f"Molecule {positions[differs.numpy()][0]} has different numbers of "
                        f"{level} in the zipped datasets. {_WAY_OUT}"
                    )
            for key, column in batch.fields.items():
                if key in result.fields and not (
                    _same(result.fields[key], column)
                    and torch.equal(result.present(key), batch.present(key))
                ):
                    raise MolbatchError(
                        f"The field {show_key(key)} differs between the zipped datasets. {_WAY_OUT}"
                    )
                result.fields[key] = column
            result.presence.update(batch.presence)
            metas.append(batch.meta)
        cutoff = min((meta.cutoff for meta in metas if meta.cutoff is not None), default=None)
        result.meta = dataclasses.replace(merge_meta(metas), cutoff=cutoff)
        return result


def _same(left: Column, right: Column) -> bool:
    if type(left) is not type(right) or (left.dtype, left.shape) != (right.dtype, right.shape):
        return False
    same: Any = (left == right) | ((left != left) & (right != right))
    return bool(same.all())


def _renamed(name: str | None, key: Key, schema: Schema) -> Key:
    if name is None:
        return key
    if key[0] not in schema.levels:
        return (name, *key)
    # These index the named source's atoms, so nothing may take them for indices into "atoms".
    if len(key) > 1 and schema.meta.is_index(key):
        key = (*key[:-1], f"local_{key[-1]}")
    return (f"{name}_{key[0]}", *key[1:])


def _under(name: str, batch: Batch) -> Batch:
    schema = Schema(levels=tuple(batch.offsets), meta=batch.meta)
    local = batch.with_local_indices()
    offsets = {f"{name}_{level}": value for level, value in local.offsets.items()}
    units = {_renamed(name, key, schema): unit for key, unit in batch.meta.units.items()}
    return Batch(
        batch.size,
        {_renamed(name, key, schema): column for key, column in local.fields.items()},
        offsets,
        {_renamed(name, key, schema): held for key, held in local.presence.items()},
        Meta(levels=frozenset(offsets), units=units),
    )
