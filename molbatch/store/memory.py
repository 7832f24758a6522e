"""Columns in memory, behind the same gather as a store's."""

from __future__ import annotations

import copy
import hashlib
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged import Batch, show_key, text_column
from molbatch.ragged.schema import TEXT, Schema
from molbatch.store.arrow import encode_text
from molbatch.store.gather import Columns
from molbatch.store.manifest import digest


class MemoryColumns(Columns):
    """The columns of one batch, which nothing else may write to.

    Numbers are held as bytes in NumPy, because torch moves a tensor that is sent to a worker into
    shared memory, away from its address. Text is held as Arrow's, because a forked worker copies
    the page of each Python object that it touches.
    """

    bits_are_packed = False

    def __init__(self, batch: Batch) -> None:
        super().__init__(Schema.of(batch), [batch.size])
        local = batch.to("cpu").with_local_indices()
        self._offsets = [offsets.long().contiguous().numpy() for offsets in local.offsets.values()]
        self._masks = {key: _as_bytes(local.presence[key].bool()) for key in self.mask_row}
        self._numbers: dict[Key, np.ndarray] = {}
        self._strings: dict[Key, pa.Array] = {}
        self._objects: dict[Key, np.ndarray] = {}
        sizes = [*(len(bounds) - 1 for bounds in self._offsets), *map(len, self._masks.values())]
        if any(size != batch.size for size in sizes):
            raise self._damage_error(0, "its offsets or presence masks do not match its size")
        for key, column in local.fields.items():
            rows = local.offsets[key[0]][-1] if key[0] in local.offsets else batch.size
            if len(column) != rows:
                raise self._damage_error(
                    0, f"the field {show_key(key)} has the wrong number of rows"
                )
            if isinstance(column, Tensor):
                self._numbers[key] = _as_bytes(column)
                continue
            if self.schema.fields[key].dtype == TEXT:
                with suppress(MolbatchError):  # Text that is not Unicode stays as it is.
                    self._strings[key] = encode_text(key, column, self.schema.fields[key])
            if key not in self._strings:
                self._objects[key] = copy.deepcopy(column)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plans": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.mapped = np.zeros(1, dtype=np.bool_)
        self.addresses, self.level_table = self.addresses.copy(), self.level_table.copy()
        self._text_tables = {key: table.copy() for key, table in self._text_tables.items()}

    def digest(self) -> str:
        """Return a digest of the values, which is the same in any process."""
        state = hashlib.sha256(digest([self.size, self.schema.to_dict()]).encode())
        for array in (*self._offsets, *self._masks.values(), *self._numbers.values()):
            state.update(array.data)
        for text in self._strings.values():
            for buffer in text.buffers():
                state.update(buffer or b"")
        for column in self._objects.values():
            state.update(ascii(column.tolist()).encode())
        return state.hexdigest()

    def _map_part(self, part: int) -> None:
        for level, offsets in enumerate(self._offsets):
            self.level_table[part, level] = offsets.ctypes.data, offsets[-1]
        for rows, arrays in ((self.value_row, self._numbers), (self.mask_row, self._masks)):
            for key, array in arrays.items():
                self.addresses[rows[key], part] = array.ctypes.data
        for key, text in self._strings.items():
            self._add_text(part, key, text)
        self.mapped[part] = True

    def _gather_text(
        self, key: Key, slot: int, starts: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        if key in self._strings:
            return super()._gather_text(key, slot, starts, offsets)
        rows = starts[2 + slot]
        if slot >= 0:
            bounds = offsets[slot]
            rows = np.repeat(rows - bounds[:-1], np.diff(bounds)) + np.arange(bounds[-1])
        return text_column([copy.deepcopy(entry) for entry in self._objects[key].take(rows)])

    def _damage_error(self, part: int, cause: str) -> MolbatchError:
        return MolbatchError(f"The batch is inconsistent: {cause}. Build it with mb.pack.")


def _as_bytes(tensor: Tensor) -> np.ndarray:
    if not tensor.numel():
        return np.zeros(0, dtype=np.uint8)
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy()
