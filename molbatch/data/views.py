"""Sources made of other sources. None keeps a length: each asks its sources."""

from __future__ import annotations

import hashlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from molbatch.data.sources import Computation, Root, Source
from molbatch.ragged import Batch, join
from molbatch.ragged.schema import Schema
from molbatch.store.gather import Keys, check_range
from molbatch.store.manifest import digest


class View(Source):
    """Some of one source's molecules."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source = source

    @abstractmethod
    def in_source(self, positions: np.ndarray) -> np.ndarray: ...

    @property
    def schema(self) -> Schema:
        return self.source.schema

    def gather(self, positions: np.ndarray, keys: Keys) -> Batch:
        check_range(positions, len(self))
        return self.source.gather(self.in_source(positions), keys)

    def computed(self, computation: Computation, positions: np.ndarray) -> np.ndarray:
        return self.source.computed(computation, self.in_source(positions))

    def roots(self) -> list[Root]:
        return self.source.roots()


class Chosen(View):
    """The molecules that were at some positions when the view was made."""

    def __init__(self, source: Source, positions: np.ndarray) -> None:
        if isinstance(source, View):
            positions, source = source.in_source(positions), source.source
        super().__init__(source.pinned())
        self._positions = positions.copy()

    def __len__(self) -> int:
        return len(self._positions)

    def in_source(self, positions: np.ndarray) -> np.ndarray:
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

    def in_source(self, positions: np.ndarray) -> np.ndarray:
        return self._start + self._step * positions

    def fingerprint(self) -> str:
        return digest([self.source.fingerprint(), self._start, self._step, len(self)])

    def pinned(self) -> Source:
        return Strided(self.source.pinned(), self._start, self._stop, self._step)


def first(source: Source, count: int) -> Source:
    """The first `count` molecules, for good."""
    return Strided(source.pinned(), 0, count, 1)


class Mixture(Source):
    """All molecules of several sources. A field that only some have is absent in the rest."""

    def __init__(self, sources: Sequence[Source]) -> None:
        super().__init__()
        self.sources = list(sources)
        self._merged: tuple[list[Schema], Schema] = [], Schema()
        self.schema  # noqa: B018 (fields that clash are reported now)

    @abstractmethod
    def route(self, positions: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position, its source and its position there."""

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
        shares = list(self._shares(positions))
        batches = [schema.conform(source.gather(own, keys)) for source, own, _ in shares]
        if len(batches) < 2:
            return batches[0] if batches else schema.empty()
        order = np.argsort(np.concatenate([places for *_, places in shares]))
        return join(batches).take(torch.from_numpy(order))

    def computed(self, computation: Computation, positions: np.ndarray) -> np.ndarray:
        shares = list(self._shares(positions))
        values = np.concatenate([source.computed(computation, own) for source, own, _ in shares])
        return values[np.argsort(np.concatenate([places for *_, places in shares]), kind="stable")]

    def fingerprint(self) -> str:
        return digest([type(self).__name__, [source.fingerprint() for source in self.sources]])

    def roots(self) -> list[Root]:
        return list(dict.fromkeys(root for source in self.sources for root in source.roots()))

    def pinned(self) -> Source:
        return type(self)([first(source, len(source)) for source in self.sources])

    def _shares(self, positions: np.ndarray) -> Iterator[tuple[Source, np.ndarray, np.ndarray]]:
        sizes = np.array([len(source) for source in self.sources], dtype=np.int64)
        check_range(positions, int(sizes.sum()))
        owners, own = self.route(positions, sizes)
        for owner in np.flatnonzero(np.bincount(owners)):
            places = np.flatnonzero(owners == owner)
            yield self.sources[owner], own[places], places


class Concatenated(Mixture):
    def route(self, positions: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ends = sizes.cumsum()
        owners = np.searchsorted(ends, positions, side="right")
        return owners, positions - (ends - sizes)[owners]


class Interleaved(Mixture):
    """One molecule of each source in turn. A source that runs out leaves the round."""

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
