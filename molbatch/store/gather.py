"""Gathering molecules by position, in one way for columns in memory and columns on disk."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from molbatch.errors import MolbatchError, OutOfRangeError
from molbatch.keys import Key
from molbatch.ragged import Batch, Column
from molbatch.ragged.schema import Schema
from molbatch.store import gather_kernels
from molbatch.store.arrow import decode_text

Keys = tuple[Key, ...] | None
"""The fields to gather, or None for all."""

_CPU = torch.device("cpu")


class Plan(NamedTuple):
    """What a gather of some keys must do, worked out once."""

    schema: Schema
    levels: np.ndarray
    steps: np.ndarray
    # Key, slot of its level or -1, shape of a row, and dtype (None for text).
    fields: list[tuple[Key, int, tuple[int, ...], torch.dtype | None]]
    masks: list[Key]
    has_indices: bool


class Columns(ABC):
    """Parts with one schema and local indices, which never change.

    A subclass fills in a part's addresses, then sets `mapped[part]`.
    """

    bits_are_packed: bool

    def __init__(self, schema: Schema, sizes: Sequence[int]) -> None:
        self.schema = schema
        self.size = sum(sizes)
        self.bounds = np.cumsum([0, *sizes], dtype=np.int64)
        self.mapped = np.zeros(len(sizes), dtype=np.bool_)
        self.value_row = {key: n for n, key in enumerate(schema.fields)}
        masks = [key for key in schema.names() if key in schema.partial]
        self.mask_row = {key: n for n, key in enumerate(masks, len(schema.fields))}
        self.addresses = np.zeros((len(schema.fields) + len(masks), len(sizes)), dtype=np.int64)
        self.level_table = np.zeros((len(sizes), len(schema.levels), 2), dtype=np.int64)
        self._text_tables = {
            key: np.zeros((4, len(sizes)), dtype=np.int64)
            for key, kind in schema.fields.items()
            if kind.is_text
        }
        self._plans: dict[Keys, Plan] = {}

    def gather(self, positions: np.ndarray, keys: Keys = None) -> Batch:
        """Return the molecules at [n] int64 positions, in new memory."""
        plan = self._plans.get(keys) or self._plans.setdefault(keys, self._make_plan(keys))
        size = len(positions)
        starts, offsets = self._locate(positions, plan.levels)
        rows = [*offsets[:, -1].tolist(), size]
        fields: dict[Key, Column] = {}
        targets = []
        for key, slot, shape, dtype in plan.fields:
            if dtype is None:
                fields[key] = self._gather_text(key, slot, starts, offsets)
            else:
                fields[key] = column = torch.empty(rows[slot], *shape, dtype=dtype, device=_CPU)
                targets.append(column.data_ptr())
        presence = {key: torch.empty(size, dtype=torch.bool, device=_CPU) for key in plan.masks}
        targets += [held.data_ptr() for held in presence.values()]
        gather_kernels.copy_columns(
            starts, offsets, self.addresses, plan.steps, np.array(targets, dtype=np.int64)
        )
        levels = {name: torch.from_numpy(offsets[n]) for n, name in enumerate(plan.schema.levels)}
        batch = Batch(size, fields, levels, presence, plan.schema.meta)
        return batch.with_batch_indices() if plan.has_indices else batch

    def _gather_text(
        self, key: Key, slot: int, starts: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        joined, damaged = gather_kernels.copy_text(starts, offsets, slot, self._text_tables[key])
        if damaged >= 0:
            raise self._damage_error(starts[0, damaged], "its offsets point outside its text")
        return decode_text(_split_text(joined.tobytes()), self.schema.fields[key])

    def _add_text(self, part: int, key: Key, strings: pa.Array) -> None:
        _, offsets, data = strings.buffers()
        entry = validity_of(strings), address_of(offsets), address_of(data), len(data)
        self._text_tables[key][:, part] = entry

    @abstractmethod
    def _map_part(self, part: int) -> None:
        """Fill in a part's addresses."""

    @abstractmethod
    def _damage_error(self, part: int, cause: str) -> MolbatchError:
        """Return the error for a part whose contents are inconsistent."""

    def _locate(self, positions: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the `starts` and `offsets` of `gather_kernels.locate`, mapping parts as needed."""
        starts = np.empty((2 + len(levels), len(positions)), dtype=np.int64)
        offsets = np.empty((len(levels), len(positions) + 1), dtype=np.int64)
        while True:
            status, n = gather_kernels.locate(
                positions, self.bounds, self.mapped, self.level_table, levels, starts, offsets
            )
            if status == gather_kernels.FINE:
                return starts, offsets
            if status == gather_kernels.DAMAGED:
                raise self._damage_error(starts[0, n], "its offsets point outside its rows")
            check_range(positions, self.size)
            parts = np.searchsorted(self.bounds, positions, side="right") - 1
            for part in np.flatnonzero(np.bincount(parts)).tolist():
                if not self.mapped[part]:
                    self._map_part(part)

    def _make_plan(self, keys: Keys) -> Plan:
        schema = self.schema.only(keys)
        fields, steps = [], []
        for key, kind in schema.fields.items():
            slot = schema.levels.index(key[0]) if key[0] in schema.levels else -1
            dtype = None if kind.is_text else kind.torch_dtype
            fields.append((key, slot, kind.shape, dtype))
            if dtype is not None:
                width = math.prod(kind.shape) * dtype.itemsize
                packed = self.bits_are_packed and dtype == torch.bool
                steps.append((self.value_row[key], slot, width, packed))
        masks = [key for key in self.mask_row if key in schema.partial]
        steps += [(self.mask_row[key], -1, 1, self.bits_are_packed) for key in masks]
        return Plan(
            schema,
            np.array([self.schema.levels.index(name) for name in schema.levels], dtype=np.int64),
            np.array(steps, dtype=np.int64).reshape(-1, 4),
            fields,
            masks,
            any(slot >= 0 and schema.meta.is_index(key) for key, slot, *_ in fields),
        )


def _split_text(joined: bytes) -> Sequence[str | None]:
    end, none = bytes([gather_kernels.END_OF_TEXT]), bytes([gather_kernels.NO_TEXT])
    if none not in joined and b"\0" not in joined:
        return joined.replace(end, b"\0").decode().split("\0")[:-1]  # One decoding for all.
    return [None if entry == none else entry.decode() for entry in joined.split(end)[:-1]]


def address_of(buffer: pa.Buffer | None) -> int:
    return 0 if buffer is None else buffer.address


def validity_of(array: pa.Array) -> int:
    """Return the address of an array's validity bitmap, or 0 if it has no nulls."""
    return address_of(array.buffers()[0]) if array.null_count else 0


def check_range(positions: np.ndarray, size: int) -> None:
    """Refuse [n] int64 positions that lie outside `size` molecules."""
    # Seen as unsigned, a negative position is too large.
    if len(positions) and positions.view(np.uint64).max() >= size:
        wrong = positions[(positions < 0) | (positions >= size)][0]
        raise OutOfRangeError(f"The position {wrong} is out of range for {size} molecules.")
