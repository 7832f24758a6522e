"""Running a user's function over chunks, and tables of the results."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from molbatch.data.sources import InMemory
from molbatch.errors import MolbatchError
from molbatch.ragged import Batch, Column, as_key, join, pack, text_column
from molbatch.ragged.columns import as_value
from molbatch.ragged.schema import Schema, without_unheld
from molbatch.store.arrow import column_names

if TYPE_CHECKING:
    import pandas


def chosen_by(keep: Callable[[Batch], Any], chunks: Iterable[Batch]) -> Tensor:
    masks = [torch.zeros(0, dtype=torch.bool)]
    for chunk in chunks:
        mask = as_value(keep(chunk))
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != (chunk.size,):
            found = f"{mask.dtype} {list(mask.shape)}" if isinstance(mask, Tensor) else repr(mask)
            raise MolbatchError(
                f"filter gave its function a batch of {chunk.size} molecules and needs a boolean "
                f'for each, as from lambda batch: batch["energy"] < 0, not {found[:80]}.'
            )
        masks.append(mask.cpu())
    return torch.cat(masks)


def applied(function: Callable[[Batch], Any], chunk: Batch) -> Batch:
    result = function(chunk)
    if isinstance(result, Batch | TensorDictBase | list):
        return pack(result).detach().to("cpu")
    if not isinstance(result, Mapping):
        raise MolbatchError(
            f"map's function returned {type(result).__name__}. Return the batch, or a dict of "
            'columns to add, as in lambda batch: {"size": mb.counts(batch)}.'
        )
    for key, column in result.items():
        held = chunk.presence.get(as_key(key))
        chunk[as_key(key)] = column
        new = chunk.fields[as_key(key)]
        if held is not None and isinstance(new, Tensor) and new.is_floating_point():
            # Arithmetic on an absent value gives NaN, and that is still an absent value.
            chunk.presence[as_key(key)] = held | _has_numbers(chunk, as_key(key)[0], new)
    return chunk.detach()


def _has_numbers(batch: Batch, level: str, column: Tensor) -> Tensor:
    rows = (~column.isnan()).reshape(len(column), column.shape[1:].numel()).any(1)
    if level not in batch.offsets:
        return rows
    return torch.bincount(batch.batch_ids(level)[rows], minlength=batch.size) > 0


def in_memory(chunks: list[Batch], provenance: dict[str, Any]) -> InMemory:
    return InMemory(join([without_unheld(chunk) for chunk in chunks]), provenance)


def data_frame(batch: Batch) -> pandas.DataFrame:
    try:
        import pandas
    except ImportError as error:
        raise MolbatchError("to_pandas needs pandas: pip install pandas.") from error

    def series(column: Column, held: Tensor | None) -> Any:
        values = column.numpy() if isinstance(column, Tensor) else column
        if values.ndim > 1:
            values = text_column(list(values))
        elif held is not None and values.dtype.kind in "iub":
            values = pandas.array(values)  # A nullable dtype: an absent integer is not 0.
        if held is not None:
            values[~held.numpy()] = np.nan if values.dtype.kind in "fc" else None
        return values

    names = column_names(Schema.of(batch))
    columns = dict(batch.fields)
    columns.update({(level,): batch.counts(level) for level in batch.offsets})
    return pandas.DataFrame(
        {names[key]: series(column, batch.presence.get(key)) for key, column in columns.items()},
        index=range(batch.size),
    )
