"""A store's parts, memory-mapped when first needed and checked for damage."""

from __future__ import annotations

import math
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged import Batch
from molbatch.store.arrow import column_names, size_in_bytes, to_arrow
from molbatch.store.gather import Columns, Keys, address_of, validity_of
from molbatch.store.manifest import MANIFEST, Manifest

# Checksums for this many bytes are checked before use. Beyond it they keep pace with the reading,
# so that a huge store gives its first batch at once and is still checked within one epoch.
CHECKED_AT_ONCE = 512 * 2**20


class MappedColumns(Columns):
    """The store as one manifest describes it."""

    bits_are_packed = True

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(manifest.schema, [part.molecules for part in manifest.parts])
        self.folder, self.manifest = folder, manifest
        self._names = column_names(self.schema)
        self._alive: list[Any] = []
        self._files: dict[int, pa.Buffer] = {}
        self._unchecked: dict[int, None] = {}
        self._checked: set[int] = set()
        self._allowance = CHECKED_AT_ONCE

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedColumns, (self.folder, self.manifest)

    def gather(self, positions: np.ndarray, keys: Keys = None) -> Batch:
        batch = super().gather(positions, keys)
        if self._unchecked:
            # Padding and offsets are not gathered, and an epoch must cover them too.
            self._allowance += 2 * size_in_bytes(batch)
            self._check_some()
        return batch

    def check_sizes(self) -> None:
        """Refuse parts that are missing or differ in size from the manifest's, without reading."""
        for index, part in enumerate(self.manifest.parts):
            try:
                self._require_size(index, os.stat(self.folder / part.file).st_size)
            except OSError as error:
                raise self._unreadable_error(index, error) from error

    def check(self, part: int) -> None:
        """Compare a part with its checksum, once."""
        if part not in self._checked:
            if xxhash.xxh128_hexdigest(self._file(part)) != self.manifest.parts[part].xxh128:
                raise self._damage_error(part, "its checksum differs from the manifest's")
            self._checked.add(part)
            self._allowance -= self.manifest.parts[part].bytes
        self._unchecked.pop(part, None)

    def _check_some(self) -> None:
        while self._allowance > 0 and (waiting := list(self._unchecked)):
            self.check(waiting[0])

    def _file(self, part: int) -> pa.Buffer:
        if part not in self._files:
            try:
                # The mapping outlives the file handle, so any number of parts can be open.
                with pa.memory_map(str(self.folder / self.manifest.parts[part].file)) as file:
                    self._require_size(part, file.size())
                    self._files.setdefault(part, file.read_buffer())
            except OSError as error:
                raise self._unreadable_error(part, error) from error
        return self._files[part]

    def _map_part(self, part: int) -> None:
        file = self._file(part)
        self._unchecked[part] = None
        self._check_some()
        try:
            table = pa.ipc.open_file(file).get_batch(0)
            table.validate()
            self._alive.append(table)
            self._fill_tables(part, table)
        except (pa.ArrowException, OSError, ValueError, KeyError) as error:
            raise self._damage_error(part, str(error)) from error
        self.mapped[part] = True

    @cached_property
    def _types(self) -> pa.Schema:
        return to_arrow(self.schema.empty(), self.schema).schema

    def _fill_tables(self, part: int, table: pa.RecordBatch) -> None:
        if table.num_rows != self.manifest.parts[part].molecules:
            raise ValueError(f"it has {table.num_rows} molecules")
        for key in self.schema.names():
            array = table.column(self._names[key])
            if array.type != self._types.field(self._names[key]).type:
                raise ValueError(f"its column {self._names[key]!r} is {array.type}")
            if key in self.mask_row:
                self.addresses[self.mask_row[key], part] = validity_of(array)
            if key in self.schema.fields:
                self._add_field(part, key, array)
            elif not any(field[0] == key[0] for field in self.schema.fields):
                offsets = np.cumsum([0, *(n or 0 for n in array.to_pylist())], dtype=np.int64)
                self._alive.append(offsets)
                level = self.schema.levels.index(key[0])
                self.level_table[part, level] = offsets.ctypes.data, offsets[-1]

    def _add_field(self, part: int, key: Key, array: pa.Array) -> None:
        if key[0] in self.schema.levels:
            entry = self.level_table[part, self.schema.levels.index(key[0])]
            if entry[0] == 0:
                entry[:] = address_of(array.buffers()[1]), len(array.values)
            array = array.values
            if len(array) != entry[1]:
                raise ValueError(f"its column {self._names[key]!r} has {len(array)} rows")
        buffers, kind = array.buffers(), self.schema.fields[key]
        if kind.is_text:
            self._add_text(part, key, array)
        elif len(array) * math.prod(kind.shape):
            self.addresses[self.value_row[key], part] = address_of(buffers[-1])

    def _gather_text(
        self, key: Key, slot: int, starts: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        try:
            return super()._gather_text(key, slot, starts, offsets)
        except ValueError:
            for part in np.unique(starts[0]).tolist():
                self.check(part)
            raise

    def _require_size(self, part: int, size: int) -> None:
        if size != (expected := self.manifest.parts[part].bytes):
            raise self._damage_error(part, f"it has {size} bytes, not {expected}")

    def _unreadable_error(self, part: int, error: OSError) -> MolbatchError:
        missing = isinstance(error, FileNotFoundError)
        listed = (self.folder / MANIFEST).exists()
        if missing and listed and Manifest.load(self.folder).parts != self.manifest.parts:
            return MolbatchError(
                f"The store {self.folder} was rewritten after it was opened. Open it again."
            )
        return self._damage_error(part, "it is missing" if missing else str(error))

    def _damage_error(self, part: int, cause: str) -> MolbatchError:
        first = self.bounds[part]
        return MolbatchError(
            f"The part {self.folder / self.manifest.parts[part].file} (molecules {first} to "
            f"{self.bounds[part + 1] - 1}) is damaged: {cause}. Restore it, or convert the sources "
            "again with --overwrite."
        )
