"""These functions reduce each molecule's rows to one entry, and spread entries over rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias, overload

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.ragged.batch import Batch
from molbatch.ragged.columns import along_rows, as_value, is_inexact, segment_sum, take_rows
from molbatch.ragged.layouts import MoleculeList, MoleculesLike, field_like, pack, rows_of
from molbatch.ragged.meta import KeyLike, as_key, is_key, show_key
from molbatch.ragged.tensordicts import batch_dims

KeyOrValues: TypeAlias = KeyLike | Tensor | np.ndarray | Sequence[Any]
"""The key of a field, or values that are laid out like one."""

REDUCTIONS = ("sum", "mean", "max", "min")


def reduce(
    x: MoleculesLike, key: KeyOrValues, how: str = "sum", *, level: str = "atoms", empty: float = 0
) -> Tensor:
    """Return the [B, ...] sum, mean, max or min of each molecule's rows. Padding never counts.

    Args:
        x: Molecules in any layout.
        key: A field of a level, or values laid out like one.
        how: "sum", "mean", "max" or "min".
        level: The level of values that are passed in. A key names its own.
        empty: The result for a molecule with no rows. One that lacks a float field gives NaN.
    """
    if how not in REDUCTIONS:
        raise MolbatchError(f"Cannot reduce by {how!r}. Choose one of {', '.join(REDUCTIONS)}.")
    batch = pack(x)
    rows, level = _level_rows(x, batch, key, level)
    ids, counts = batch.batch_ids(level), batch.counts(level)
    if how in ("max", "min"):
        result = _extreme(rows, ids, batch.size, how)
    else:
        exact = not is_inexact(rows)
        result = _sum(rows.long() if exact else rows, ids, batch.size)
        if how == "mean":
            result = (result.double() if exact else result) / along_rows(counts.clamp(1), result)
        if not exact:
            result = result.to(rows.dtype)
    if empty != 0:
        if not result.is_floating_point() and not float(empty).is_integer():
            result = result.double()
        result = result.masked_fill(along_rows(counts == 0, result), empty)
    if is_key(key) and as_key(key) in batch.presence and result.is_floating_point():
        result = result.masked_fill(along_rows(~batch.present(key), result), torch.nan)
    return result


@overload
def softmax(x: Batch | dict[str, Any], key: KeyOrValues, *, level: str = "atoms") -> Tensor: ...
@overload
def softmax(
    x: MoleculeList | LazyStackedTensorDict, key: KeyOrValues, *, level: str = "atoms"
) -> list[Tensor]: ...
@overload
def softmax(x: TensorDict, key: KeyOrValues, *, level: str = "atoms") -> Tensor: ...  # type: ignore[overload-cannot-match]
def softmax(x: Any, key: Any, *, level: str = "atoms") -> Tensor | list[Tensor]:
    """Return the softmax over each molecule's rows, laid out like a field of `x`.

    Any padding gets 0. `key` and `level` are as for `reduce`.
    """
    batch = pack(x)
    rows, level = _level_rows(x, batch, key, level)
    rows = rows if rows.is_floating_point() else rows.double()
    ids = batch.batch_ids(level)
    weights = (rows - _extreme(rows.detach(), ids, batch.size, "max").index_select(0, ids)).exp()
    shares = weights / _sum(weights, ids, batch.size).index_select(0, ids)
    return field_like(x, batch, shares.to(rows.dtype), level)


@overload
def broadcast(x: Batch | dict[str, Any], key: KeyOrValues, level: str = "atoms") -> Tensor: ...
@overload
def broadcast(
    x: MoleculeList | LazyStackedTensorDict, key: KeyOrValues, level: str = "atoms"
) -> list[Tensor]: ...
@overload
def broadcast(x: TensorDict, key: KeyOrValues, level: str = "atoms") -> Tensor: ...  # type: ignore[overload-cannot-match]
def broadcast(x: Any, key: Any, level: str = "atoms") -> Tensor | list[Tensor]:
    """Repeat a per-molecule field, or a [B, ...] tensor, for each row of a level.

    The result is laid out like a field of `x`, with 0 in any padding.
    """
    batch = pack(x)
    if is_key(key) and batch.level_of(as_key(key)):
        raise MolbatchError(
            f"{show_key(as_key(key))} already has rows. Broadcast a per-molecule field, such as "
            "a result of mb.reduce."
        )
    values = batch.column(key) if is_key(key) else as_value(key)
    dims = batch_dims(x)
    grid = dims > 1 and isinstance(values, Tensor) and values.shape[:dims] == x.batch_size
    if grid and len(values) != batch.size:
        values = values.flatten(0, dims - 1)
    if not isinstance(values, Tensor) or values.shape[:1] != (batch.size,):
        raise MolbatchError(
            f"Broadcasting needs one entry for each of the {batch.size} molecules, but the value "
            f"has shape {list(getattr(values, 'shape', ()))}."
        )
    return field_like(x, batch, take_rows(values.to(batch.device), batch.batch_ids(level)), level)


def sum_by_molecule(batch: Batch, rows: Tensor, level: str = "atoms") -> Tensor:
    """Return [B, ...] sums of a level's [n, ...] packed rows, without the checks of `reduce`."""
    return segment_sum(rows, batch.batch_ids(level), batch.size)


def max_by_molecule(batch: Batch, rows: Tensor, level: str = "atoms") -> Tensor:
    """Return [B, ...] maxima of a level's [n, ...] packed rows, and 0 where there are no rows."""
    return _extreme(rows, batch.batch_ids(level), batch.size, "max")


def _level_rows(x: Any, batch: Batch, key: Any, level: str) -> tuple[Tensor, str]:
    """Return the [sum n, ...] rows that a key or a value stands for, and their level."""
    if not is_key(key):
        return rows_of(x, batch, key, level), level
    path = as_key(key)
    column = batch.column(path)
    if batch.level_of(path) is None:
        raise MolbatchError(
            f"{show_key(path)} has one value a molecule. Give a field of a level, such as "
            "('atoms', 'positions')."
        )
    return column, path[0]


def _sum(rows: Tensor, ids: Tensor, size: int) -> Tensor:
    # In half precision a running sum stops growing after a few hundred rows.
    rows = rows.float() if rows.dtype in (torch.float16, torch.bfloat16) else rows
    return segment_sum(rows, ids, size)


def _extreme(rows: Tensor, ids: Tensor, size: int, how: str) -> Tensor:
    targets = along_rows(ids, rows).expand_as(rows)
    start = rows.new_zeros(size, *rows.shape[1:])
    if rows.requires_grad:
        # A start that ties with the result would take a share of its gradient.
        start = start.index_fill(0, ids, -torch.inf if how == "max" else torch.inf)
    return start.scatter_reduce(0, targets, rows, "a" + how, include_self=False)
