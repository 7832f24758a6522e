"""Where a dataset's molecules come from: memory or a store. Views are in views.py."""

from __future__ import annotations

import os
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.paths import replacing
from molbatch.ragged import Batch, join
from molbatch.ragged.schema import Schema, without_unheld
from molbatch.store import Store, write_store
from molbatch.store.gather import Keys
from molbatch.store.manifest import CACHE, digest
from molbatch.store.memory import MemoryColumns

CHUNK_ATOMS = 200_000
CHUNK_MOLECULES = 8192
COUNTS_ONLY = (("atoms", "batch"),)


class Computation(NamedTuple):
    """A value for each molecule that is worth keeping."""

    name: str
    compute: Callable[[Batch], Tensor]
    keys: Keys


class Known(NamedTuple):
    """A computation's values so far, for the data with that fingerprint."""

    fingerprint: str
    values: np.ndarray
    done: np.ndarray


class Source(ABC):
    """Molecules by position. A source only ever grows."""

    def __init__(self) -> None:
        self._known: dict[str, Known] = {}

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def schema(self) -> Schema: ...

    @abstractmethod
    def gather(self, positions: np.ndarray, keys: Keys) -> Batch:
        """The molecules at [n] int64 positions, with the fields of `schema.only(keys)`."""

    @abstractmethod
    def fingerprint(self) -> str: ...

    @abstractmethod
    def roots(self) -> list[Root]: ...

    def pinned(self) -> Source:
        """A source in which today's positions keep their meaning, whatever is appended."""
        return self

    def frame_numbers(self, positions: np.ndarray) -> np.ndarray:
        """Return the numbers that messages give the molecules at these positions."""
        return positions

    def spans(self, positions: np.ndarray, atoms: int = CHUNK_ATOMS) -> Iterable[np.ndarray]:
        """Cut the positions into runs of about this many atoms, to gather at once."""
        for start in range(0, len(positions), CHUNK_MOLECULES):
            span = positions[start : start + CHUNK_MOLECULES]
            if "atoms" not in self.schema.levels:
                yield span
                continue
            firsts = self.gather(span, COUNTS_ONLY).offsets["atoms"][:-1].numpy()
            yield from np.split(span, np.flatnonzero(np.diff(firsts // atoms)) + 1)

    def computed(self, computation: Computation, positions: np.ndarray) -> np.ndarray:
        """The values at some positions (at least one), computing only those not yet known."""
        name, size, fingerprint = computation.name, len(self), self.fingerprint()
        known = self._known.get(name)
        if known is None or known.fingerprint != fingerprint:
            known = self._recall(name, fingerprint)
        missing = np.zeros(size, dtype=np.bool_)
        missing[positions] = True
        if known is not None:
            missing &= ~known.done
        for span in self.spans(np.flatnonzero(missing)):
            values = computation.compute(self.gather(span, computation.keys)).numpy(force=True)
            if known is None:
                blank = np.zeros((size, *values.shape[1:]), dtype=values.dtype)
                known = Known(fingerprint, blank, np.zeros(size, dtype=np.bool_))
            known.values[span] = values
            known.done[span] = True
        assert known is not None
        self._known[name] = known
        if missing.any():
            self._remember(name, known)
        return known.values[positions]

    def _recall(self, name: str, fingerprint: str) -> Known | None:
        return None

    def _remember(self, name: str, known: Known) -> None:  # noqa: B027
        """Keep values beyond this process, if there is a place for them."""


class Root(Source):
    """A source that holds its molecules itself."""

    def roots(self) -> list[Root]:
        return [self]

    @abstractmethod
    def history(self) -> list[dict[str, Any]]:
        """The sources and options of each reading that the molecules came from."""

    @abstractmethod
    def append(self, chunks: Iterable[Batch], provenance: dict[str, Any]) -> None: ...


class InMemory(Root):
    def __init__(self, batch: Batch, provenance: dict[str, Any]) -> None:
        super().__init__()
        self._columns = MemoryColumns(batch)
        self._history = [provenance]
        self._fingerprint: str | None = None

    def __len__(self) -> int:
        return self._columns.size

    @property
    def schema(self) -> Schema:
        return self._columns.schema

    def gather(self, positions: np.ndarray, keys: Keys) -> Batch:
        return self._columns.gather(positions, keys)

    def fingerprint(self) -> str:
        if self._fingerprint is None:
            self._fingerprint = self._columns.digest()
        return self._fingerprint

    def history(self) -> list[dict[str, Any]]:
        return self._history

    def append(self, chunks: Iterable[Batch], provenance: dict[str, Any]) -> None:
        own = self.gather(np.arange(len(self)), None)
        self._columns = MemoryColumns(join([own, *map(without_unheld, chunks)]))
        self._history = [*self._history, provenance]
        self._fingerprint = None


class OnDisk(Root):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.store = Store(path)

    def __len__(self) -> int:
        return len(self.store)

    @property
    def schema(self) -> Schema:
        self.store.refresh()
        return self.store.manifest.schema

    def gather(self, positions: np.ndarray, keys: Keys) -> Batch:
        columns = self.store.columns
        try:
            return columns.gather(positions, keys)
        except MolbatchError:
            # An append may have added these positions, or rewritten the parts with more fields.
            self.store.refresh()
            if self.store.columns is columns:
                raise
        return self.store.columns.gather(positions, keys)

    def fingerprint(self) -> str:
        self.store.refresh()
        return self.store.manifest.fingerprint

    def history(self) -> list[dict[str, Any]]:
        self.store.refresh()
        return list(self.store.manifest.history)

    def append(self, chunks: Iterable[Batch], provenance: dict[str, Any]) -> None:
        if Store(self.store.path).manifest.fingerprint != self.fingerprint():
            raise MolbatchError(
                f"The store {self.store.path} was rewritten after it was opened. Open it again."
            )
        write_store(self.store.path, chunks, append=True, provenance=provenance)
        self.store.refresh()

    def _cache_file(self, name: str, fingerprint: str) -> Path:
        return self.store.path / CACHE / f"{digest([name, fingerprint])[:32]}.npz"

    def _recall(self, name: str, fingerprint: str) -> Known | None:
        # A cache that is missing or damaged is computed again.
        with (
            suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
            open(self._cache_file(name, fingerprint), "rb") as file,
            np.load(file, allow_pickle=False) as saved,
        ):
            return Known(fingerprint, saved["values"], saved["done"])
        return None

    def _remember(self, name: str, known: Known) -> None:
        # A read-only store keeps its cache in memory.
        with suppress(MolbatchError), replacing(self._cache_file(name, known.fingerprint)) as path:
            np.savez(path, values=known.values, done=known.done)
