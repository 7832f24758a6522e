"""Molecules of any layout as single records of NumPy arrays, for writers and other libraries."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.io import extras
from molbatch.io.records import Record
from molbatch.keys import NUMBERS, POSITIONS, Key
from molbatch.ragged import Batch, layout_of, pack, unbind


def batches_of(x: Any) -> list[Batch]:
    """`x` as one batch, or as one a molecule if some field's shape varies."""
    try:
        return [pack(x)]
    except MolbatchError:
        if layout_of(x) != "lazy":
            raise
        return [pack(molecule) for molecule in unbind(x)]


def records_of(batch: Batch) -> Iterator[Record]:
    """Each molecule with the fields that it holds: arrays (0-d for single numbers) and text."""
    if batch.size and (NUMBERS not in batch.fields or not batch.present(NUMBERS).all()):
        raise MolbatchError(f"Every molecule needs its atomic numbers, the field {NUMBERS}.")
    if "pairs" in batch.offsets and batch.meta.cutoff is not None:
        message = "The level 'pairs' is left out; mb.neighbors builds it again."
        warnings.warn(message, MolbatchWarning, stacklevel=2)
        batch = batch.without(["pairs"])
    batch = batch.with_local_indices()
    bounds = {level: offsets.tolist() for level, offsets in batch.offsets.items()}
    held = {key: mask.tolist() for key, mask in batch.presence.items()}
    columns = {key: _array(column) for key, column in batch.fields.items()}
    for n in range(batch.size):
        record = Record(indices=set(batch.meta.indices))
        for level, offsets in bounds.items():
            if (level,) not in held or held[level,][n]:
                record.counts[level] = offsets[n + 1] - offsets[n]
        for key, column in columns.items():
            if key in held and not held[key][n]:
                continue
            if offsets := bounds.get(key[0], []):
                record.fields[key] = column[offsets[n] : offsets[n + 1]]
            elif column.dtype != object:
                record.fields[key] = column[n, ...]
            elif column[n] is not None:
                record.fields[key] = column[n]
        yield record


def _array(column: Any) -> np.ndarray:
    if not isinstance(column, Tensor):
        return column
    if column.is_complex():
        raise MolbatchError("Complex fields cannot be written. Split them into two real fields.")
    column = column.detach().cpu()
    return (column.to(torch.float64) if column.is_floating_point() else column).numpy()


def encode_rest(record: Record, fields: dict[Key, Any], native: tuple[str, ...] = ()) -> str | None:
    """The JSON for the fields that a format has no place for, if there are any."""
    levels = {name: rows for name, rows in record.counts.items() if name != "atoms"}
    held = {key[0] for key in fields}
    levels = {name: rows for name, rows in levels.items() if name not in native or name in held}
    return extras.encode(fields, levels, record.indices) if fields or levels else None


def nested(record: Record) -> dict[str, Any]:
    """A record as the nested dict that `ragged.stack` takes."""
    tree: dict[str, Any] = {level: {} for level in record.counts}
    for key, value in record.fields.items():
        group = tree
        for name in key[:-1]:
            group = group.setdefault(name, {})
        if not isinstance(group, dict) or (len(key) == 1 and key[0] in record.counts):
            raise MolbatchError(f"{key[0]!r} is both a field and a level or group. Rename it.")
        group[key[-1]] = value
    return tree


def units_to_state(record: Record, units: Mapping[Key, str]) -> dict[str, str]:
    """The known units of a record's fields, by name, except those that are always eV and Å."""
    standard = (POSITIONS, ("cell",), ("energy",), ("atoms", "forces"), ("stress",), ("dipole",))
    return {k[-1]: unit for k, unit in units.items() if k in record.fields and k not in standard}
