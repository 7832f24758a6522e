"""What the nested and padded layouts share: per-molecule columns, declarations and presence."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged.batch import Batch
from molbatch.ragged.columns import Column, blank_value, text_column
from molbatch.ragged.meta import STANDARD_LEVELS, Meta, show_key
from molbatch.ragged.trees import flat_text, read_extras
from molbatch.ragged.validation import check_values


def naming_levels(batch: Batch) -> Meta:
    """The batch's declarations with all its own levels listed, for when shapes stop telling."""
    levels = frozenset(batch.offsets).difference(STANDARD_LEVELS)
    return (
        batch.meta
        if levels == batch.meta.levels
        else dataclasses.replace(batch.meta, levels=levels)
    )


def molecule_column(value: Any, dims: int, size: int) -> Column:
    """An entry of a tensordict with `dims` batch dimensions, as `size` rows."""
    if not isinstance(value, Tensor):
        return text_column(flat_text(value, dims))
    return value if dims == 1 else value.reshape(size, *value.shape[dims:])


def finish_packing(local: Batch, reserved: Any) -> Batch:
    """Give columns taken from a tensordict their presence masks and batch-wide atom indices."""
    for key, held in read_extras(reserved, "present").items():
        if key in local.fields or (len(key) == 1 and key[0] in local.offsets):
            local.presence[key] = held
    check_values(local)
    for key, held in local.presence.items():
        if key in local.fields:
            local.presence[key] = held | _filled_in(local, key, held)
    for key, column in local.fields.items():
        if not isinstance(column, Tensor) and not local.level_of(key):
            named = [entry is not None for entry in column]
            if not all(named):
                local.presence[key] = torch.tensor(named, device=local.device)
    return local.with_batch_indices()


def _filled_in(local: Batch, key: Key, held: Tensor) -> Tensor:
    """[B] molecules whose absent entry was written to. A plain tensordict cannot tell us itself."""
    column = local.fields[key]
    if not isinstance(column, Tensor):
        written = torch.tensor(
            [v is not None for v in column], dtype=torch.bool, device=held.device
        )
    else:
        written = column != 0 if blank_value(key, column) == 0 else ~column.isnan()
        written = written.flatten(1).any(1) if written.ndim > 1 else written
    if level := local.level_of(key):
        totals = torch.zeros_like(held, dtype=torch.long)
        written = totals.index_add(0, local.batch_ids(level), written.long()) > 0
    # NaN survives arithmetic, but the 0 of an absent integer does not: 0 + 1 is no label.
    ambiguous = isinstance(column, Tensor) and blank_value(key, column) == 0
    if ambiguous and key not in (("cell",), ("pbc",)) and (written & ~held).any():
        raise MolbatchError(
            f"Molecule {int((written & ~held).nonzero()[0])} does not hold {show_key(key)}, but "
            "its placeholder was changed. Set the field on a lazy or packed batch, which keeps "
            "track of who holds it, or store the result under a new key."
        )
    return written
