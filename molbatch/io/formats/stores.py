"""The store as a source and a destination. molbatch/store/ does the work."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from molbatch.io.formats import Format
from molbatch.io.records import ASE_UNITS
from molbatch.io.streams import Entry
from molbatch.options import ReadOptions
from molbatch.ragged import Batch


def _is_store(path: Path) -> bool:
    from molbatch.store import is_store  # pyarrow is slow to import.

    return is_store(path)


def _read(entry: Entry, options: ReadOptions, span: None) -> Iterator[Batch]:
    from molbatch.store import Store  # pyarrow is slow to import.

    return Store(entry.name).chunks()


def _write(path: Path, chunks: Iterable[Batch], overwrite: bool) -> int:
    from molbatch.store import write_store  # pyarrow is slow to import.

    return write_store(path, chunks, overwrite=overwrite)


STORE = Format(
    names=("store",),
    is_folder=_is_store,
    read=_read,
    units=ASE_UNITS,
    is_standard=True,
    written_as=("store",),
    write=_write,
)
