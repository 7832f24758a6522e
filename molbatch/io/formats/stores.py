"""Stores and Parquet files as sources and destinations. molbatch/store/ does the work.

Parquet files in other layouts than a store's go to io/parquet_rows.py. pyarrow is slow to import,
so only the functions that need it import those.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from molbatch.io.formats import Format
from molbatch.io.records import Records
from molbatch.io.streams import Entry
from molbatch.options import ReadOptions
from molbatch.ragged import Batch


def _is_store(path: Path) -> bool:
    from molbatch.store import is_store

    return is_store(path)


def _read_store(entry: Entry, options: ReadOptions, span: None) -> Iterator[Batch]:
    from molbatch.store import Store

    return Store(entry.name).chunks()


def _write_store(path: Path, chunks: Iterable[Batch], overwrite: bool) -> int:
    from molbatch.store import write_store

    return write_store(path, chunks, overwrite=overwrite)


def _read_parquet(entry: Entry, options: ReadOptions, span: None) -> Iterator[Records | Batch]:
    from molbatch.io.parquet_rows import read_rows
    from molbatch.store.parquet import has_other_layout, read_parquet

    with entry.on_disk() as path:
        if has_other_layout(path):
            yield from read_rows(path, entry.name, options)
        else:
            yield from read_parquet(path)


def _write_parquet(path: Path, chunks: Iterable[Batch], overwrite: bool) -> int:
    from molbatch.store.parquet import write_parquet

    return write_parquet(path, chunks, overwrite=overwrite)


STORE = Format(
    names=("store",),
    is_folder=_is_store,
    read=_read_store,
    is_standard=True,
    written_as=("store",),
    write=_write_store,
)
PARQUET = Format(
    names=("parquet", "pq"),
    suffixes=("parquet", "pq"),
    read=_read_parquet,
    is_standard=True,
    written_as=("parquet", "pq"),
    write=_write_parquet,
)
