"""Views are sources made of other sources. None keeps a length, so appends show through."""

from __future__ import annotations

import dataclasses
import hashlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
import torch

from molbatch.data.sources import Computation, Root, Source
from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged import Batch, Column, Meta, join, show_key
from molbatch.ragged.meta import INDEX_NAMES, merge_meta
from molbatch.ragged.schema import Schema
from molbatch.store.gather import Keys, check_range
from molbatch.store.manifest import digest

# These names are hashed into fingerprints, which saved loader states and caches hold.
_CONCATENATED, _INTERLEAVED, _ZIPPED = "Concatenated", "Interleaved", "zip"

_WAY_OUT = "Give one of them a name, as in Dataset.zip(a, other=b), to keep its fields apart."


class View(Source):
    """Some of one source's molecules."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source = source

    @abstractmethod
    def source_positions(self, positions: np.ndarray) -> np.ndarray:
        """Return where the molecules at [n] positions of the view are in its source."""

    @property
    def schema(self) -> Schema:
        return self.source.schema

    def gather(self, positions: np.ndarray, keys: Keys) -> Batch:
        check_range(positions, len(self))
        return self.source.gather(self.source_positions(positions), keys)

    def cached_values(self, computation: Computation, positions: np.ndarray) -> np.ndarray:
        return self.source.cached_values(computation, self.source_positions(positions))

    def roots(self) -> list[Root]:
        return self.source.roots()


class Chosen(View):
    """The molecules that were at some positions when the view was made."""

    def __init__(self, source: Source, positions: np.ndarray) -> None:
        if isinstance(source, View):
            positions, source = source.source_positions(positions), source.source
        super().__init__(source.snapshot())
        self._positions = positions.copy()

    def __len__(self) -> int:
        return len(self._positions)

    def source_positions(self, positions: np.ndarray) -> np.ndarray:
        return self._positions[positions]

    def fingerprint(self) -> str:
        return digest([self.source.fingerprint(), hashlib.sha256(self._positions.data).hexdigest()])


class Numbered(Chosen):
    """Chosen molecules that keep the numbers which they had in the source, for messages."""

    def __init__(self, source: Source, positions: np.ndarray) -> None:
        super().__init__(source, positions)
        self._numbers = source.frame_numbers(positions).copy()

    def frame_numbers(self, positions: np.ndarray) -> np.ndarray:
        return self._numbers[positions]


class Strided(View):
    """Every `step`-th molecule from `start` up to `stop`, or with None to the source's end."""

    def __init__(self, source: Source, start: int, stop: int | None, step: int) -> None:
        super().__init__(source)
        self._start, self._stop, self._step = start, stop, step

    def __len__(self) -> int:
        stop = len(self.source) if self._stop is None else self._stop
        return len(range(self._start, stop, self._step))

    def source_positions(self, positions: np.ndarray) -> np.ndarray:
        return self._start + self._step * positions

    def fingerprint(self) -> str:
        return digest([self.source.fingerprint(), self._start, self._step, len(self)])

    def snapshot(self) -> Source:
        return Strided(self.source.snapshot(), self._start, self._stop, self._step)


def first_molecules(source: Source, count: int) -> Source:
    """Return a view of the first `count` molecules, which later appends do not change."""
    return Strided(source.snapshot(), 0, count, 1)


class Mixture(Source):
    """All molecules of several sources. A field that only some have is absent in the rest."""

    stored_name: ClassVar[str]

    def __init__(self, sources: Sequence[Source]) -> None:
        super().__init__()
        self.sources = list(sources)
        self._merged: tuple[list[Schema], Schema] = [], Schema()
        self.schema  # noqa: B018 (fields that clash are reported now)

    @abstractmethod
    def route(self, positions: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the source of each of [n] positions, and its position in that source."""

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    @property
    def schema(self) -> Schema:
        # A source without molecules has no say, unless all are so.
        schemas = [source.schema for source in self.sources if len(source)]
        schemas = schemas or [self.sources[0].schema]
        if schemas != self._merged[0]:
            self._merged = schemas, Schema.union(schemas)
        return self._merged[1]

    def gather(self, positions: np.ndarray, keys: Keys) -> Batch:
        schema = self.schema.only(keys)
        shares = list(self._split_by_source(positions))
        batches = [schema.conform(source.gather(own, keys)) for source, own, _ in shares]
        if len(batches) < 2:
            return batches[0] if batches else schema.empty()
        order = np.argsort(np.concatenate([places for *_, places in shares]))
        return join(batches).take(torch.from_numpy(order))

    def cached_values(self, computation: Computation, positions: np.ndarray) -> np.ndarray:
        shares = list(self._split_by_source(positions))
        values = np.concatenate(
            [source.cached_values(computation, own) for source, own, _ in shares]
        )
        return values[np.argsort(np.concatenate([places for *_, places in shares]), kind="stable")]

    def fingerprint(self) -> str:
        return digest([self.stored_name, [source.fingerprint() for source in self.sources]])

    def roots(self) -> list[Root]:
        return list(dict.fromkeys(root for source in self.sources for root in source.roots()))

    def snapshot(self) -> Source:
        return type(self)([first_molecules(source, len(source)) for source in self.sources])

    def _split_by_source(
        self, positions: np.ndarray
    ) -> Iterator[tuple[Source, np.ndarray, np.ndarray]]:
        """Yield each source in use, the positions in it, and their places in `positions`."""
        sizes = np.array([len(source) for source in self.sources], dtype=np.int64)
        check_range(positions, int(sizes.sum()))
        owners, own = self.route(positions, sizes)
        for owner in np.flatnonzero(np.bincount(owners)):
            places = np.flatnonzero(owners == owner)
            yield self.sources[owner], own[places], places


class Concatenated(Mixture):
    """The molecules of several sources, end to end."""

    stored_name = _CONCATENATED

    def route(self, positions: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ends = sizes.cumsum()
        owners = np.searchsorted(ends, positions, side="right")
        return owners, positions - (ends - sizes)[owners]


class Interleaved(Mixture):
    """One molecule of each source in turn. A source that runs out leaves the round."""

    stored_name = _INTERLEAVED

    def route(self, positions: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        owners, own = np.empty_like(positions), np.empty_like(positions)
        start = rounds = 0
        for size in np.unique(sizes):
            playing = np.flatnonzero(sizes >= size)
            end = start + (size - rounds) * len(playing)
            here = (positions >= start) & (positions < end)
            round_, turn = np.divmod(positions[here] - start, len(playing))
            owners[here], own[here] = playing[turn], rounds + round_
            start, rounds = end, size
        return owners, own


class Zipped(Source):
    """Sources side by side: molecule n has the fields of molecule n of each.

    Sources without a name share their fields and levels. One with a name keeps its own under it.
    """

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
            empty = self._merge([schema.empty() for schema in schemas], np.arange(0))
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
            own = [key for key in schema.fields if _prefix_key(name, key, schema) in wanted.fields]
            own += [(level, "batch") for level in schema.levels]
            batches.append(source.gather(positions, tuple(own)))
        return wanted.conform(self._merge(batches, positions))

    def fingerprint(self) -> str:
        return digest([_ZIPPED, [(name, source.fingerprint()) for name, source in self.sources]])

    def roots(self) -> list[Root]:
        return list(dict.fromkeys(root for _, source in self.sources for root in source.roots()))

    def snapshot(self) -> Source:
        return Zipped([(name, source.snapshot()) for name, source in self.sources])

    def _merge(self, batches: Sequence[Batch], positions: np.ndarray) -> Batch:
        result = Batch(len(positions), {}, {})
        metas = []
        for (name, _), batch in zip(self.sources, batches, strict=True):
            batch = batch if name is None else _prefix_batch(name, batch)
            for level, offsets in batch.offsets.items():
                differs = result.offsets.setdefault(level, offsets).diff() != offsets.diff()
                if differs.any():
                    raise MolbatchError(
                        f"Molecule {positions[differs.numpy()][0]} has different numbers of "
                        f"{level} in the zipped datasets. {_WAY_OUT}"
                    )
            for key, column in batch.fields.items():
                if key in result.fields and not (
                    _columns_equal(result.fields[key], column)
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


def _columns_equal(left: Column, right: Column) -> bool:
    """Return whether two columns hold the same values, counting NaN as equal to NaN."""
    if type(left) is not type(right) or (left.dtype, left.shape) != (right.dtype, right.shape):
        return False
    return bool(np.asarray((left == right) | ((left != left) & (right != right))).all())


def _prefix_key(name: str | None, key: Key, schema: Schema) -> Key:
    """Return the key that a field of the source called `name` has in a zip."""
    if name is None:
        return key
    if key[0] not in schema.levels:
        return (name, *key)
    # These index the named source's levels, so nothing may take them for indices into "atoms".
    if len(key) > 1 and (schema.meta.is_index(key) or key[-1] in INDEX_NAMES):
        key = (*key[:-1], f"local_{key[-1]}")
    return (f"{name}_{key[0]}", *key[1:])


def _prefix_batch(name: str, batch: Batch) -> Batch:
    schema = Schema(levels=tuple(batch.offsets), meta=batch.meta)
    local = batch.with_local_indices()
    offsets = {f"{name}_{level}": value for level, value in local.offsets.items()}
    units = {_prefix_key(name, key, schema): unit for key, unit in batch.meta.units.items()}
    return Batch(
        batch.size,
        {_prefix_key(name, key, schema): column for key, column in local.fields.items()},
        offsets,
        {_prefix_key(name, key, schema): held for key, held in local.presence.items()},
        Meta(levels=frozenset(offsets), units=units),
    )
