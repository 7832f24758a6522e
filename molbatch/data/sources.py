"""A dataset gets its molecules from a source: memory, a store, or one of those in views.py."""

from __future__ import annotations

import os
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.io.formats.smiles import listed_smiles
from molbatch.io.objects import Stackable, stack
from molbatch.options import ReadOptions
from molbatch.paths import PathLike, replacing
from molbatch.ragged import Batch, join, pack
from molbatch.ragged.schema import Schema, without_unheld
from molbatch.store import Store, write_store
from molbatch.store.gather import Keys
from molbatch.store.manifest import CACHE, digest
from molbatch.store.memory import MemoryColumns

CHUNK_ATOMS = 200_000
CHUNK_MOLECULES = 8192
_ROWS_PER_ATOM = 4

Provenance = dict[str, Any]
"""Where some molecules came from, as JSON: sources, options and the reading's report."""


class Computation(NamedTuple):
    """A function that gives [B] values worth caching, their name, and the fields that it needs."""

    name: str
    compute: Callable[[Batch], Tensor]
    keys: Keys


class CachedValues(NamedTuple):
    """A computation's [N] values for the data with a fingerprint, and which of them are done."""

    fingerprint: str
    values: np.ndarray
    done: np.ndarray


class Source(ABC):
    """A source gives molecules by position. It only ever grows."""

    def __init__(self) -> None:
        self._known: dict[str, CachedValues] = {}

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def schema(self) -> Schema:
        """Return the fields and levels that every gathered batch has."""

    @abstractmethod
    def gather(self, positions: np.ndarray, keys: Keys) -> Batch:
        """Return the molecules at [n] int64 positions, with the fields of `schema.only(keys)`."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a digest of the molecules and their order. Saved states and caches hold it."""

    @abstractmethod
    def roots(self) -> list[Root]:
        """Return the sources that hold the molecules themselves."""

    def snapshot(self) -> Source:
        """Return a source in which today's positions keep their meaning, whatever is appended."""
        return self

    def frame_numbers(self, positions: np.ndarray) -> np.ndarray:
        """Return the numbers that messages give the molecules at these positions."""
        return positions

    def spans(
        self, positions: np.ndarray, keys: Keys, atoms: int = CHUNK_ATOMS
    ) -> Iterable[np.ndarray]:
        """Cut the positions into runs of about this many atoms, to gather these fields at once."""
        for start in range(0, len(positions), CHUNK_MOLECULES):
            span = positions[start : start + CHUNK_MOLECULES]
            if "atoms" not in self.schema.levels:
                yield span
                continue
            sizes = self.sizes(span, keys)
            yield from np.split(
                span, np.flatnonzero(np.diff((sizes.cumsum() - sizes) // atoms)) + 1
            )

    def sizes(self, positions: np.ndarray, keys: Keys) -> np.ndarray:
        """Return the [n] atoms of some molecules, raised for matrices and triplets among the keys.

        Those have far more rows than there are atoms, and would not fit in memory otherwise.
        """
        schema = self.schema.only(keys)
        others = (
            [level for level in schema.levels if level != "atoms"]
            if schema.meta.needs_version_2
            else []
        )
        batch = self.gather(positions, tuple((level, "batch") for level in ("atoms", *others)))
        return (batch.counts() + sum(map(batch.counts, others)) // _ROWS_PER_ATOM).numpy()

    def cached_values(self, computation: Computation, positions: np.ndarray) -> np.ndarray:
        """Return the values at one or more positions, computing only those not yet known."""
        name, size, fingerprint = computation.name, len(self), self.fingerprint()
        known = self._known.get(name)
        if known is None or known.fingerprint != fingerprint:
            known = self._load_cache(name, fingerprint)
        missing = np.zeros(size, dtype=np.bool_)
        missing[positions] = True
        if known is not None:
            missing &= ~known.done
        for span in self.spans(np.flatnonzero(missing), computation.keys):
            values = computation.compute(self.gather(span, computation.keys)).numpy(force=True)
            if known is None:
                blank = np.zeros((size, *values.shape[1:]), dtype=values.dtype)
                known = CachedValues(fingerprint, blank, np.zeros(size, dtype=np.bool_))
            known.values[span] = values
            known.done[span] = True
        assert known is not None
        self._known[name] = known
        if missing.any():
            self._save_cache(name, known)
        return known.values[positions]

    def _load_cache(self, name: str, fingerprint: str) -> CachedValues | None:
        """Return the values that an earlier process kept, if there are any."""
        return None

    def _save_cache(self, name: str, known: CachedValues) -> None:  # noqa: B027
        """Keep values beyond this process, if there is a place for them."""


class Root(Source):
    """A source that holds its molecules itself."""

    def roots(self) -> list[Root]:
        return [self]

    @abstractmethod
    def history(self) -> list[Provenance]:
        """Return the sources and options of each reading that the molecules came from."""

    @abstractmethod
    def append(self, chunks: Iterable[Batch], provenance: Provenance) -> None:
        """Add molecules to the end. `provenance` is read only after the last chunk."""


class InMemory(Root):
    """The molecules of a packed batch, which this source takes over without a copy."""

    def __init__(self, batch: Batch, provenance: Provenance) -> None:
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

    def history(self) -> list[Provenance]:
        return self._history

    def append(self, chunks: Iterable[Batch], provenance: Provenance) -> None:
        own = self.gather(np.arange(len(self)), None)
        self._columns = MemoryColumns(join([own, *map(without_unheld, chunks)]))
        self._history = [*self._history, provenance]
        self._fingerprint = None


class OnDisk(Root):
    """The molecules of a memory-mapped store, which follows appends by other processes."""

    def __init__(self, path: PathLike) -> None:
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

    def history(self) -> list[Provenance]:
        self.store.refresh()
        return list(self.store.manifest.history)

    def append(self, chunks: Iterable[Batch], provenance: Provenance) -> None:
        if Store(self.store.path).manifest.fingerprint != self.fingerprint():
            raise MolbatchError(
                f"The store {self.store.path} was rewritten after it was opened. Open it again."
            )
        write_store(self.store.path, chunks, append=True, provenance=provenance)
        self.store.refresh()

    def _cache_file(self, name: str, fingerprint: str) -> Path:
        return self.store.path / CACHE / f"{digest([name, fingerprint])[:32]}.npz"

    def _load_cache(self, name: str, fingerprint: str) -> CachedValues | None:
        # A cache that is missing or damaged is computed again.
        with (
            suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
            open(self._cache_file(name, fingerprint), "rb") as file,
            np.load(file, allow_pickle=False) as saved,
        ):
            return CachedValues(fingerprint, saved["values"], saved["done"])
        return None

    def _save_cache(self, name: str, known: CachedValues) -> None:
        # A read-only store keeps its cache in memory.
        with suppress(MolbatchError), replacing(self._cache_file(name, known.fingerprint)) as path:
            np.savez(path, values=known.values, done=known.done)


def pack_molecules(molecules: Stackable) -> Batch:
    """Return any layout, or whatever `mb.stack` takes, as a packed batch."""
    return pack(molecules if isinstance(molecules, Batch | TensorDictBase) else stack(molecules))


def provenance_of(paths: Iterable[PathLike], options: ReadOptions) -> Provenance:
    """Return the paths as the user gave them, and the options that differ from their defaults."""
    given, defaults = vars(options), vars(ReadOptions())
    sources = [os.fspath(path) for path in paths]
    return {
        "sources": [f"{len(sources):,} SMILES"] if listed_smiles(sources, options) else sources,
        "options": {name: value for name, value in given.items() if value != defaults[name]},
    }
