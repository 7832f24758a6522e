"""`collate`, for torch's own DataLoader."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from molbatch.ragged import Batch, join, pack


def collate(items: Any) -> Batch:
    """The `collate_fn` for a `torch.utils.data.DataLoader` over molecules. Gives a packed batch."""
    if isinstance(items, list | tuple) and any(isinstance(item, Batch) for item in items):
        items = join([pack(item) for item in items])
    batch = pack(items)
    if get_worker_info() is None:
        return batch
    return _WorkerBatch(batch.size, batch.fields, batch.offsets, batch.presence, batch.meta)


class _WorkerBatch(Batch):
    """Leaves its worker as plain bytes, and arrives as a `Batch`.

    torch would send each tensor as shared memory, which is slow for small ones and holds a file
    handle for as long as the tensor is kept.
    """

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        groups = (self.fields, self.offsets, self.presence)
        sent = [{key: _as_bytes(value) for key, value in group.items()} for group in groups]
        return _arrived, (self.size, sent, self.meta)


class _Bytes(NamedTuple):
    content: np.ndarray
    dtype: torch.dtype
    shape: tuple[int, ...]


def _as_bytes(column: Any) -> Any:
    if not isinstance(column, Tensor):
        return column
    flat = column.detach().flatten().clone(memory_format=torch.contiguous_format)
    return _Bytes(flat.view(torch.uint8).numpy(), column.dtype, tuple(column.shape))


def _from_bytes(sent: Any) -> Any:
    if not isinstance(sent, _Bytes):
        return sent
    column = torch.empty(sent.shape, dtype=sent.dtype)
    column.view(-1).view(torch.uint8).numpy()[:] = sent.content
    return column


def _arrived(size: int, sent: list[dict[Any, Any]], meta: Any) -> Batch:
    fields, offsets, presence = ({k: _from_bytes(v) for k, v in group.items()} for group in sent)
    return Batch(size, fields, offsets, presence, meta)
