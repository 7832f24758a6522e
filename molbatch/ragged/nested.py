"""The nested layout is a TensorDict of jagged views of the packed columns."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged.batch import Batch
from molbatch.ragged.collation import split_column
from molbatch.ragged.columns import Column, entry_as_column, offsets_of, text_column
from molbatch.ragged.jagged import as_jagged, jagged_rows
from molbatch.ragged.meta import RESERVED_KEY, STANDARD_LEVELS, show_key
from molbatch.ragged.packed import restore_presence
from molbatch.ragged.tensordicts import (
    flat_text,
    is_group,
    leaves_of,
    new_dense,
    read_extras,
    read_meta,
    reserved_entry,
    text_stack,
)


def to_nested(batch: Batch) -> TensorDict:
    """Return a packed batch in the nested layout. Every nested batch is constructed here."""
    leaves: dict[Key, Any] = {}
    countless = dict(batch.offsets)
    for key, column in batch.with_local_indices().fields.items():
        level = batch.level_of(key)
        if not isinstance(column, Tensor):
            counts = batch.counts(level).tolist() if level else None
            leaves[key] = text_stack(split_column(column, counts))
        elif level:
            leaves[key] = as_jagged(column, batch.offsets[level])
            countless.pop(level, None)
        else:
            leaves[key] = column
    # A level with no numeric field has no jagged tensor to show its row counts.
    sizes: dict[Key, Tensor] = {(level,): offsets.diff() for level, offsets in countless.items()}
    leaves[RESERVED_KEY,] = reserved_entry(batch, counts=sizes)
    return new_dense(leaves, [batch.size])


def from_nested(nested: TensorDictBase) -> Batch:
    """Pack a nested batch, or any tensordict whose levels have [B, n, ...] fields."""
    reserved = nested.get(RESERVED_KEY, None)
    meta = read_meta(reserved)
    dims, size = nested.batch_dims, nested.batch_size.numel()
    leaves = leaves_of(nested)
    jagged = [key for key, value in leaves.items() if getattr(value, "is_nested", False)]
    levels = {*STANDARD_LEVELS, *meta.levels, *(key[0] for key in jagged)}
    levels.update(k for k, group in nested.items() if is_group(group) and group.batch_dims > dims)
    if flat := next((key[0] for key in leaves if key[0].startswith(RESERVED_KEY)), None):
        raise MolbatchError(f"The keys are flat, as in {flat!r}. Call unflatten_keys() first.")
    offsets = {key[0]: offsets_of(n) for key, n in read_extras(reserved, "counts").items()}
    fields: dict[Key, Column] = {}
    for key, value in leaves.items():
        if len(key) == 1 and key in jagged:
            raise MolbatchError(
                f"The jagged field {show_key(key)} is in no level. Move it into one, as in "
                f"x.rename_key_({key[0]!r}, ('atoms', {key[0]!r}))."
            )
        if len(key) == 1 or key[0] not in levels:
            fields[key] = entry_as_column(value, dims, size)
            continue
        if not isinstance(value, Tensor):
            pieces = flat_text(value, dims)
            fields[key] = text_column([row for piece in pieces for row in piece])
            bounds = offsets_of(torch.tensor([len(piece) for piece in pieces], dtype=torch.long))
        elif value.is_nested:
            fields[key], bounds = jagged_rows(value)
        elif value.ndim > dims:
            value = value.flatten(0, dims - 1)
            fields[key], bounds = jagged_rows(value.flatten(1, 1 + meta.is_square(key[0])))
        else:
            raise MolbatchError(
                f"The field {show_key(key)} has one value a molecule, but a level has one for "
                f"each row. Move it out of {key[0]!r}."
            )
        known = offsets.setdefault(key[0], bounds)
        if known is not bounds and not torch.equal(known.cpu(), bounds.cpu()):
            raise MolbatchError(
                f"The field {show_key(key)} has other row counts than the rest of {key[0]!r}. "
                "Give it a level of its own, or if the level is padded, keep its 'mask'."
            )
    return restore_presence(
        Batch(size, fields, offsets, meta=meta), read_extras(reserved, "present")
    )
