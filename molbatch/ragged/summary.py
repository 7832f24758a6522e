"""The short description that a batch prints."""

from __future__ import annotations

from torch import Tensor

from molbatch.keys import Key
from molbatch.ragged.batch import Batch


def describe(batch: Batch, title: str) -> str:
    """Levels, their sizes and their fields, each with dtype, row shape, unit and coverage."""
    readable = batch.device.type != "meta"
    lines = [f"{title} of {batch.size} molecule{'s' * (batch.size != 1)} on {batch.device}"]
    for level in (None, *batch.offsets):
        keys = [key for key in batch.fields if batch.level_of(key) == level]
        if level is not None:
            lines.append(f"  {_printable(level)}: {_sizes(batch, level) if readable else ''}")
        lines += [("    " if level else "  ") + _field(batch, key, readable) for key in keys]
    return "\n".join(lines)


def _sizes(batch: Batch, level: str) -> str:
    text = f"{batch.rows(level)} rows"
    if batch.size:
        low, high = (int(bound) for bound in batch.counts(level).aminmax())
        text += f", {low} each" if low == high else f", {low} to {high} each"
    if level == "pairs" and batch.meta.cutoff is not None:
        text += f", within {batch.meta.cutoff:g} Å"
    return text


def _field(batch: Batch, key: Key, readable: bool) -> str:
    column = batch.fields[key]
    kind = str(column.dtype).removeprefix("torch.") if isinstance(column, Tensor) else "text"
    parts = [_printable(".".join(key[1:] if batch.level_of(key) else key)), kind]
    if column.ndim > 1:
        parts.append(str(list(column.shape[1:])))
    if key in batch.meta.units:
        parts.append(_printable(batch.meta.units[key]))
    if readable and (held := int(batch.present(key).sum())) < batch.size:
        parts.append(f"(in {held} of {batch.size})")
    return " ".join(parts)


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
