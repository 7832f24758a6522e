"""Converting packed batches to Arrow tables with one row for each molecule."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged import Batch, Column, show_key, text_column
from molbatch.ragged.schema import JSON, Kind, Schema


def column_names(schema: Schema) -> dict[Key, str]:
    """Return Arrow's name for each field ("atoms.positions") and level's counts ("n_atoms")."""
    wanted = [(key, ".".join(key)) for key in sorted(schema.fields)]
    wanted += [((level,), f"n_{level}") for level in sorted(schema.levels)]
    names: dict[Key, str] = {}
    for key, name in wanted:
        while name in names.values():
            name += "_"
        names[key] = name
    return names


def to_arrow(batch: Batch, schema: Schema, compact: bool = False) -> pa.RecordBatch:
    """Return a batch as a record batch of that schema. Indices are local, and absent is null.

    A null keeps its blank rows, so that a level's columns share their offsets and can be mapped.
    With `compact` it does not, and all lists are of variable size, as Parquet needs.
    """
    local = schema.conform(batch).with_local_indices()
    names, columns = column_names(schema), {}
    for key in schema.names():
        held = local.presence[key].numpy() if key in local.presence else None
        if key not in schema.fields:
            array = _column_to_arrow(key, local.counts(key[0]), Kind("int64"), held, compact)
        elif key[0] in local.offsets:
            rows = _column_to_arrow(key, local.fields[key], schema.fields[key], None, compact)
            array = _list_array(rows, local.offsets[key[0]].contiguous().numpy(), held)
        else:
            array = _column_to_arrow(key, local.fields[key], schema.fields[key], held, compact)
        if compact and array.null_count:
            array = array.take(_number_array(np.arange(len(array)), None))  # Empties the nulls.
        columns[names[key]] = array
    return pa.RecordBatch.from_arrays(list(columns.values()), names=list(columns))


def _column_to_arrow(
    key: Key, column: Column, kind: Kind, held: np.ndarray | None, compact: bool
) -> pa.Array:
    if not isinstance(column, Tensor):
        return encode_text(key, column, kind)
    column = torch.view_as_real(column.resolve_conj()) if column.is_complex() else column
    try:
        values = column.contiguous().numpy()
    except TypeError as error:
        raise MolbatchError(
            f"The field {show_key(key)} is {kind.dtype}, which Arrow lacks. Cast it to float32."
        ) from error
    array = _number_array(values.reshape(-1), held if values.ndim == 1 else None)
    for axis in range(values.ndim - 1, 0, -1):
        length, width = math.prod(values.shape[:axis]), values.shape[axis]
        mask = held if axis == 1 else None
        if compact:
            array = _list_array(array, np.arange(length + 1, dtype=np.int64) * width, mask)
        else:
            kind_of_list = pa.list_(array.type, width)
            array = pa.Array.from_buffers(kind_of_list, length, [_bitmap(mask)], children=[array])
    return array


def _number_array(values: np.ndarray, held: np.ndarray | None) -> pa.Array:
    data = np.packbits(values, bitorder="little") if values.dtype == np.bool_ else values
    buffers = [_bitmap(held), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def _list_array(rows: pa.Array, offsets: np.ndarray, held: np.ndarray | None) -> pa.Array:
    buffers = [_bitmap(held), pa.py_buffer(offsets)]
    kind = pa.large_list(rows.type)
    return pa.Array.from_buffers(kind, len(offsets) - 1, buffers, children=[rows])


def _bitmap(held: np.ndarray | None) -> pa.Buffer | None:
    """Return Arrow's validity bitmap for [n] presence, or None if all entries are present."""
    if held is None or held.all():
        return None
    return pa.py_buffer(np.packbits(held, bitorder="little"))


def encode_text(key: Key, column: np.ndarray, kind: Kind) -> pa.Array:
    """Return a column of text or JSON values as Arrow strings."""
    entries = column.tolist()
    try:
        if kind.dtype == JSON:
            entries = [None if e is None else json.dumps(e, default=_as_list) for e in entries]
        texts = ["" if entry is None else entry for entry in entries]
        data = (joined := "".join(texts)).encode()
    except (TypeError, ValueError) as error:
        raise MolbatchError(
            f"The field {show_key(key)} cannot be stored: {error}. A field must hold numbers, "
            "text or JSON values; convert it or drop it."
        ) from error
    sizes = map(len, texts) if joined.isascii() else map(len, map(str.encode, texts))
    offsets = np.append(0, np.fromiter(sizes, np.int64, len(texts)).cumsum())
    held = np.array([entry is not None for entry in entries]) if None in entries else None
    buffers = [_bitmap(held), pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(entries), buffers)


def _as_list(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic | Tensor):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def decode_text(entries: Sequence[str | None], kind: Kind) -> np.ndarray:
    """Return stored strings as a column of text, or of the JSON values that they spell."""
    if kind.dtype == JSON:
        entries = [None if entry is None else json.loads(entry) for entry in entries]
    return text_column(entries)


def size_in_bytes(batch: Batch) -> int:
    """Return about how many bytes a batch takes in a part."""
    columns = (*batch.fields.values(), *batch.offsets.values())
    return sum(c.nbytes if isinstance(c, Tensor) else 32 * len(c) for c in columns)
