"""A user's assignment to a field of a packed batch."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged.batch import Batch
from molbatch.ragged.columns import Column, as_value, stays_absent, text_column
from molbatch.ragged.meta import (
    RESERVED_IN_LEVELS,
    RESERVED_KEY,
    STANDARD_LEVELS,
    outdates_pairs,
    show_key,
)
from molbatch.ragged.molecules import column_of, split_column
from molbatch.ragged.trees import is_group, plain_text
from molbatch.ragged.validation import check_values
from molbatch.ragged.values import rows_of


def with_field(batch: Batch, key: Key, value: Any) -> Batch:
    """A new batch with a field set, after every check."""
    _check_key(batch, key, value)
    column, held_by = _checked_column(batch, key, plain_text(value))
    if key in batch.presence:
        level = batch.level_of(key)
        pieces = split_column(column, batch.counts(level).tolist() if level else None)
        before = zip(batch.presence[key].tolist(), pieces, strict=True)
        filled = [held or not stays_absent(key, piece) for held, piece in before]
        held_by = [a and b for a, b in zip(filled, held_by or filled, strict=True)]
    presence = {}
    if held_by and not all(held_by):
        presence[key] = torch.tensor(held_by, device=batch.device)
    changed = batch.with_fields({key: column}, presence=presence)
    check_values(changed.only([key]).with_local_indices())
    if outdates_pairs(key):
        changed.meta = dataclasses.replace(batch.meta, cutoff=None)
    return changed


def _check_key(batch: Batch, key: Key, value: Any) -> None:
    level = batch.level_of(key)
    if key[0] == RESERVED_KEY or (level and key[-1] in RESERVED_IN_LEVELS and len(key) == 2):
        raise MolbatchError(f"The key {show_key(key)} is reserved. Choose another name.")
    clashes = key == (level,) or any(key[:end] in batch.fields for end in range(1, len(key)))
    if clashes or is_group(value) or (key not in batch.fields and key in batch):
        raise MolbatchError(
            f"{show_key(key)} cannot be both a field and a group of fields. Set one field at "
            'a time, as in batch["atoms", "charges"] = values.'
        )
    if len(key) > 1 and key[0] in STANDARD_LEVELS:
        batch.level_offsets(key[0])


def _checked_column(batch: Batch, key: Key, value: Any) -> tuple[Column, list[bool] | None]:
    """The value as a column, and who holds it unless all do."""
    level, held_by = batch.level_of(key), None
    jagged = getattr(value, "is_nested", False)
    column = as_value(value.unbind() if jagged and not level else value)
    if jagged and level:
        column = rows_of(batch, batch, value, level)
    elif isinstance(column, list | tuple) and not level:
        # An empty list may be one of text.
        entries = [e if isinstance(e, list) and not e else as_value(e) for e in column]
        column, held_by = column_of(key, entries, None)
    elif isinstance(column, list | tuple) and level:
        pieces = any(isinstance(entry, Tensor) for entry in column)
        column = rows_of(batch, batch, column, level) if pieces else text_column(column)
    rows = batch.rows(level) if level else batch.size
    found = list(getattr(column, "shape", ()))
    if found[:1] != [rows]:
        unit = f"row of {level!r}" if level else "molecule"
        raise MolbatchError(
            f"The field {show_key(key)} needs {rows} entries, one for each {unit}, but the "
            f"value has shape {found}."
        )
    return column.to(batch.device) if isinstance(column, Tensor) else column, held_by
