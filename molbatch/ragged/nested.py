"""The nested layout: jagged views of packed columns, which copy nothing."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.nested._internal.nested_tensor import nested_view_from_values_offsets

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged.batch import Batch
from molbatch.ragged.columns import Column, offsets_of, text_column
from molbatch.ragged.dense import finish_packing, molecule_column, naming_levels
from molbatch.ragged.meta import RESERVED_KEY, STANDARD_LEVELS, show_key
from molbatch.ragged.molecules import split_column
from molbatch.ragged.trees import (
    build_tree,
    flat_text,
    leaves_of,
    read_extras,
    read_meta,
    reserved_entry,
    text_stack,
)


# torch cannot differentiate a jagged view twice. Each of these two is the other's derivative.
class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, offsets: Tensor) -> Tensor:
        return nested_view_from_values_offsets(values.detach(), offsets).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Unwrap.apply(gradient), None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, jagged: Any) -> Tensor:
        ctx.offsets = jagged.offsets()
        return jagged._values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Wrap.apply(gradient.contiguous(), ctx.offsets)


def as_jagged(values: Tensor, offsets: Tensor) -> Tensor:
    """[sum n, ...] rows as a [B, j, ...] view. Views on one `offsets` object combine freely."""
    if values.requires_grad and torch.is_grad_enabled():
        return _Wrap.apply(values, offsets)
    # A view of a normal tensor cannot be a jagged inference tensor.
    with torch.inference_mode(values.is_inference()):
        return nested_view_from_values_offsets(values.detach(), offsets)


def jagged_rows(tensor: Any) -> tuple[Tensor, Tensor]:
    """The [sum n, ...] rows and [B + 1] offsets of a nested tensor, or a plain [B, n, ...] one."""
    if not tensor.is_nested:
        offsets = torch.arange(len(tensor) + 1, device=tensor.device) * tensor.shape[1]
        return tensor.flatten(0, 1), offsets
    if tensor.layout == torch.jagged and tensor.lengths() is None and tensor._ragged_idx == 1:
        offsets = tensor.offsets()
        values = _Unwrap.apply(tensor) if tensor.requires_grad else tensor._values
        return values, offsets if offsets.dtype == torch.long else offsets.long()
    pieces = tensor.unbind()
    counts = torch.tensor([len(piece) for piece in pieces], device=tensor.device)
    return torch.cat(pieces), offsets_of(counts)


def to_nested(batch: Batch) -> TensorDict:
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
    extras: dict[str, dict[Key, Tensor]] = {
        "present": batch.presence,
        "counts": {(level,): offsets.diff() for level, offsets in countless.items()},
    }
    leaves[RESERVED_KEY,] = reserved_entry(naming_levels(batch), extras, batch.size)
    return build_tree(leaves, [batch.size])


def from_nested(nested: TensorDictBase) -> Batch:
    reserved = nested.get(RESERVED_KEY, None)
    meta = read_meta(reserved)
    dims, size = nested.batch_dims, nested.batch_size.numel()
    leaves = leaves_of(nested)
    jagged = [key for key, value in leaves.items() if getattr(value, "is_nested", False)]
    levels = {*STANDARD_LEVELS, *meta.levels, *(key[0] for key in jagged)}
    offsets = {key[0]: offsets_of(n) for key, n in read_extras(reserved, "counts").items()}
    fields: dict[Key, Column] = {}
    for key, value in leaves.items():
        if len(key) == 1 and key in jagged:
            raise MolbatchError(
                f"The jagged field {show_key(key)} is in no level. Move it into one, as in "
                f"x.rename_key_({key[0]!r}, ('atoms', {key[0]!r}))."
            )
        if len(key) == 1 or key[0] not in levels:
            fields[key] = molecule_column(value, dims, size)
            continue
        if not isinstance(value, Tensor):
            pieces = flat_text(value, dims)
            fields[key] = text_column([row for piece in pieces for row in piece])
            bounds = offsets_of(torch.tensor([len(piece) for piece in pieces], dtype=torch.long))
        elif value.is_nested:
            fields[key], bounds = jagged_rows(value)
        elif value.ndim > dims:
            fields[key], bounds = jagged_rows(value.flatten(0, dims - 1))
        else:
            raise MolbatchError(
                f"The field {show_key(key)} has one value a molecule, but a level has one for "
                f"each row. Move it out of {key[0]!r}."
            )
        known = offsets.setdefault(key[0], bounds)
        if known is not bounds and not torch.equal(known.cpu(), bounds.cpu()):
            raise MolbatchError(
                f"The field {show_key(key)} has other row counts than the rest of {key[0]!r}. "
                "Give it a level of its own."
            )
    return finish_packing(Batch(size, fields, offsets, meta=meta), reserved)
