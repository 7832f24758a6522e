"""Parquet files, which hold a store's columns in one compressed file for exchange."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from molbatch.checks import check_version
from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.paths import TEMPORARY_PREFIX, PathLike, replacing
from molbatch.ragged import Batch, Column, blank_rows, offsets_of
from molbatch.ragged.meta import STANDARD_LEVELS
from molbatch.ragged.packed import check_values
from molbatch.ragged.schema import JSON, TEXT, Kind, Schema, without_unheld
from molbatch.store.arrow import column_names, decode_text, to_arrow
from molbatch.store.manifest import VERSION, version_for
from molbatch.store.parts import read_part, write_parts

_METADATA = b"molbatch"
_CHUNK_MOLECULES = 4096


def write_parquet(path: PathLike, chunks: Iterable[Batch], overwrite: bool = True) -> int:
    """Write batches to one file, all or nothing, and return the number of molecules."""
    with (
        replacing(path, overwrite) as temporary,
        tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=temporary.parent) as scratch,
    ):
        # Parquet needs all its columns first, and the last chunk may bring a new one.
        staged = write_parts(Path(scratch), "chunks", chunks)
        schema = Schema.union(written.schema for written in staged)
        about = json.dumps({"version": version_for(schema), **schema.to_dict()})
        columns = to_arrow(schema.empty(), schema, compact=True).schema
        with pq.ParquetWriter(
            temporary,
            columns.with_metadata({_METADATA: about}),
            compression="zstd",
            write_page_checksum=True,
        ) as writer:
            for written in staged:
                writer.write_batch(to_arrow(read_part(Path(scratch), written), schema, True))
    return sum(written.part.molecules for written in staged)


def has_other_layout(path: PathLike) -> bool:
    """Return whether a file is Parquet whose columns are not named as in a store."""
    try:
        columns = pq.read_schema(path)
    except (pa.ArrowException, OSError):
        return False  # `read_parquet` says what is wrong.
    return _METADATA not in (columns.metadata or {}) and "atoms.numbers" not in columns.names


def read_parquet(path: PathLike) -> Iterator[Batch]:
    """Yield the molecules of a file whose columns are named as in a store."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            schema = _read_schema(file.schema_arrow)
            for table in file.iter_batches(_CHUNK_MOLECULES):
                yield _to_batch(table, schema)
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError, MolbatchError) as error:
        raise MolbatchError(f"Cannot read the Parquet file {path}: {error}") from error


def _read_schema(columns: pa.Schema) -> Schema:
    """Return the schema in a file's metadata, or else the levels that its column names show."""
    if _METADATA in (columns.metadata or {}):
        saved = json.loads(columns.metadata[_METADATA])
        check_version("it", saved["version"], VERSION)
        return Schema.from_dict(saved)
    # pandas and DuckDB drop the metadata, but keep the names.
    prefixes = {name.partition(".")[0] for name in columns.names if "." in name}
    levels = [p for p in sorted(prefixes) if p in STANDARD_LEVELS or f"n_{p}" in columns.names]
    return Schema(levels=tuple(levels))


def _to_batch(table: pa.RecordBatch, schema: Schema) -> Batch:
    keys = {name: key for key, name in column_names(schema).items()}
    batch = Batch(table.num_rows, {}, {}, meta=schema.meta)
    # A level that fields point into must stay, even if none of these molecules has it.
    targets = {(level,) for _, level in schema.meta.row_indices}
    level_held: dict[str, np.ndarray] = {}
    counts: dict[str, np.ndarray] = {}
    found: dict[Key, tuple[pa.Array, np.ndarray]] = {}
    for name, array in zip(table.schema.names, table.columns, strict=True):
        key = keys.get(name) or tuple(name.split("."))
        held = array.is_valid().to_numpy(zero_copy_only=False)
        if name.startswith("__index_level_") or not (held.any() or key in targets):
            continue
        if len(key) > 1 or key[0] not in schema.levels:
            found[key] = array, held
        if key[0] in schema.levels:
            own = array if len(key) == 1 else pc.list_value_length(array)
            own = own.fill_null(0).cast(pa.int64()).to_numpy()
            before = level_held.get(key[0], np.zeros_like(held))
            if (before & held & (own != counts.get(key[0], own))).any():
                raise ValueError(f"the column {name!r} differs in length from others of its level.")
            counts[key[0]] = np.where(held, own, counts.get(key[0], own))
            level_held[key[0]] = before | held
    for level, rows in counts.items():
        batch.offsets[level] = offsets_of(torch.from_numpy(rows))
        if not level_held[level].all():
            batch.presence[level,] = torch.from_numpy(level_held[level])
    for key, (array, held) in found.items():
        if key[0] in counts:
            entries, filled = array.flatten(), np.repeat(held, counts[key[0]])
        else:
            entries, filled = array.drop_null(), held
        batch.fields[key] = values = _column_from_arrow(key, entries, schema.fields.get(key))
        if not held.all():
            batch.presence[key] = torch.from_numpy(held)
            batch.fields[key] = column = blank_rows(key, values, len(filled))
            np.asarray(column)[filled] = np.asarray(values)
    check_values(batch)
    return without_unheld(batch).with_batch_indices()


def _column_from_arrow(key: Key, array: pa.Array, kind: Kind | None) -> Column:
    """Return the entries of an array without nulls as a column."""
    name, rows, shape = ".".join(key), array, []
    while isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        widths = pc.unique(pc.list_value_length(array)).to_pylist()
        if len(widths) > 1 or None in widths:
            raise ValueError(f"the entries of the column {name!r} differ in shape. Drop it.")
        shape.append(widths[0] if widths else 0)
        array = array.flatten()
    if isinstance(array, pa.DictionaryArray):
        array = array.dictionary_decode()
    if pa.types.is_string(array.type) or pa.types.is_large_string(array.type):
        return decode_text(rows.to_pylist(), kind if kind == Kind(JSON) else Kind(TEXT))
    numeric = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    if not any(test(array.type) for test in numeric):
        raise ValueError(f"the column {name!r} is {array.type}. Cast it to numbers or text.")
    if array.null_count and not pa.types.is_floating(array.type):
        raise ValueError(f"the column {name!r} has nulls inside its entries. Fill them in.")
    values = torch.from_numpy(array.to_numpy(zero_copy_only=False, writable=True))
    if kind is not None and not kind.is_text and not values.numel():
        return torch.empty((len(rows), *kind.shape), dtype=kind.torch_dtype)
    values = values.reshape(len(rows), *shape)
    is_complex = kind is not None and kind.dtype.startswith("complex")
    return torch.view_as_complex(values) if is_complex else values
