"""Padding into the tensors of an earlier padded batch."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged.batch import Batch
from molbatch.ragged.columns import blank_rows, text_column
from molbatch.ragged.dense import naming_levels
from molbatch.ragged.meta import RESERVED_IN_LEVELS, RESERVED_KEY, show_key
from molbatch.ragged.padded import (
    PadValue,
    choose_widths,
    fill_values,
    level_mask,
    pad_text,
    slots_of,
    widths_of,
    write_rows,
)
from molbatch.ragged.trees import leaves_of, reserved_entry, text_stack


def refill(out: TensorDictBase, batch: Batch, value: PadValue) -> None:
    """Write a batch into `out`, at its widths. On an error, nothing is written."""
    widths, buffers = widths_of(out), leaves_of(out)
    masks = {level: buffers[level, "mask"] for level in widths}
    for level in widths:
        for name in RESERVED_IN_LEVELS:
            buffers.pop((level, name), None)
    local = _with_absent_fields(batch, buffers, widths).with_local_indices()
    _check_buffers(buffers, local, choose_widths(local, widths, 1))
    fills = fill_values(local, value)
    slots = {level: slots_of(local, level, width) for level, width in widths.items()}
    for key, column in local.fields.items():
        level = key[0]
        if not isinstance(column, Tensor) and level in widths:
            out.set(key, pad_text(column, slots[level], local.size, widths[level]))
        elif not isinstance(column, Tensor):
            out.set(key, text_stack(column))
        elif level in widths:
            # Detached, or each refill would hang on to the autograd graph of the last.
            grid = buffers[key].detach_().fill_(fills.get(key, 0))
            write_rows(grid, slots[level], column)
        else:
            buffers[key].detach_().copy_(column)
    for level, width in widths.items():
        masks[level].copy_(level_mask(local, level, width))
    extras = {"present": local.presence}
    out.set(RESERVED_KEY, reserved_entry(naming_levels(local), extras, local.size))


def _with_absent_fields(batch: Batch, buffers: dict[Key, Any], widths: dict[str, int]) -> Batch:
    """The batch, with whatever only the buffers have added as absent."""
    no_rows = torch.zeros(batch.size + 1, dtype=torch.long, device=batch.device)
    offsets = {level: no_rows for level in widths if level not in batch.offsets}
    batch, fields = batch.with_fields({}, offsets=offsets), {}
    for key, buffer in buffers.items():
        if key not in batch.fields:
            in_level = key[0] in widths
            like = (
                buffer.flatten(0, int(in_level)) if isinstance(buffer, Tensor) else text_column([])
            )
            fields[key] = blank_rows(key, like, batch.rows(key[0]) if in_level else batch.size)
    nobody = no_rows[1:].bool()
    absent = dict.fromkeys([*fields, *((level,) for level in offsets)], nobody)
    return batch.with_fields(fields, presence=absent)


def _check_buffers(buffers: dict[Key, Any], batch: Batch, widths: dict[str, int]) -> None:
    for key, column in batch.fields.items():
        shape = [batch.size, *([widths[key[0]]] if key[0] in widths else []), *column.shape[1:]]
        needed = _described(column, shape)
        found = _described(buffers[key], buffers[key].shape) if key in buffers else "nothing"
        if found != needed:
            raise MolbatchError(
                f"The field {show_key(key)} needs {needed}, but `out` has {found}. Make `out` with "
                "mb.pad from a batch with all the fields and as many molecules."
            )


def _described(values: Any, shape: Any) -> str:
    kind = f"{values.dtype} on {values.device}" if isinstance(values, Tensor) else "text"
    return f"{list(shape)} of {kind}"
