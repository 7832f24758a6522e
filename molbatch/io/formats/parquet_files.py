"""Parquet files with a store's columns. molbatch/store/parquet.py does the work."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from molbatch.io.formats import Format
from molbatch.io.records import ASE_UNITS
from molbatch.io.streams import Entry
from molbatch.options import ReadOptions
from molbatch.ragged import Batch


def _read(entry: Entry, options: ReadOptions, span: None) -> Iterator[Batch]:
    from molbatch.store.parquet import read_parquet  # pyarrow.parquet is slow to import.

    with entry.on_disk() as path:
        yield from read_parquet(path)


def _write(path: Path, chunks: Iterable[Batch], overwrite: bool) -> int:
    from molbatch.store.parquet import write_parquet  # pyarrow.parquet is slow to import.

    return write_parquet(path, chunks, overwrite=overwrite)


PARQUET = Format(
    names=("parquet", "pq"),
    suffixes=("parquet", "pq"),
    read=_read,
    units=ASE_UNITS,
    is_standard=True,
    written_as=("parquet", "pq"),
    write=_write,
)
