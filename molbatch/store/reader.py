"""Opening a store, following its appends, and reading it in order."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from molbatch.paths import PathLike
from molbatch.ragged import Batch
from molbatch.store.manifest import MANIFEST, Manifest

if TYPE_CHECKING:
    from molbatch.store.mapped import MappedColumns

CHUNK_MOLECULES = 8192


class Store:
    """A store's molecules. Opening reads the manifest alone, and `len` sees later appends."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self._manifest_path = str(self.path / MANIFEST)
        self._stamp = self._read_stamp()
        self.columns = self._open(Manifest.load(self.path))

    def __len__(self) -> int:
        self.refresh()
        return self.columns.size

    @property
    def manifest(self) -> Manifest:
        return self.columns.manifest

    def refresh(self) -> None:
        """Follow appends. A store that was replaced is not followed: its positions mean others."""
        stamp = self._read_stamp()
        if stamp is not None and stamp != self._stamp:
            manifest = Manifest.load(self.path)
            if manifest.extends(self.manifest) and manifest.history != self.manifest.history:
                self.columns = self._open(manifest)
            self._stamp = stamp

    def chunks(self) -> Iterator[Batch]:
        """Yield all molecules in order. Each part is checked before any of it is handed out."""
        for index, part in enumerate(self.manifest.parts):
            # A mapping of its own is let go afterwards, which keeps the resident memory flat.
            columns = type(self.columns)(self.path, self.manifest)
            columns.check(index)
            first = int(columns.bounds[index])
            for start in range(0, part.molecules, CHUNK_MOLECULES):
                end = min(start + CHUNK_MOLECULES, part.molecules)
                yield columns.gather(np.arange(first + start, first + end))

    def _open(self, manifest: Manifest) -> MappedColumns:
        from molbatch.store.mapped import MappedColumns  # numba is slow to import.

        columns = MappedColumns(self.path, manifest)
        columns.check_sizes()
        return columns

    def _read_stamp(self) -> tuple[int, int, int] | None:
        """Return what tells one manifest file from the next, or None if there is none."""
        try:
            status = os.stat(self._manifest_path)
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size
