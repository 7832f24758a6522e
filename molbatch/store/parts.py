"""Cutting a stream of batches into part files."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
import xxhash

from molbatch.errors import MolbatchError
from molbatch.paths import replacing
from molbatch.ragged import Batch, join
from molbatch.ragged.schema import Schema, without_unheld
from molbatch.store.arrow import size_in_bytes, to_arrow
from molbatch.store.manifest import Manifest, Part

PART_BYTES = 16 * 2**20
# Joining as they come keeps a stream of single molecules from piling up as Python objects.
_JOINED_AT_ONCE = 256


class Written(NamedTuple):
    """A part that has been written, with the schema of the fields that it has."""

    part: Part
    schema: Schema

    def to_dict(self) -> dict[str, Any]:
        return {"part": self.part.to_dict(), "schema": self.schema.to_dict()}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Written:
        return cls(Part.from_dict(saved["part"]), Schema.from_dict(saved["schema"]))


def write_parts(folder: Path, prefix: str, chunks: Iterable[Batch]) -> list[Written]:
    """Write batches as parts of about PART_BYTES, each with the fields that its molecules hold."""
    return [
        write_part(folder / f"{prefix}-{index:06d}.arrow", batch, Schema.of(batch))
        for index, batch in enumerate(_regroup(chunks))
    ]


def write_part(path: Path, batch: Batch, schema: Schema) -> Written:
    table = to_arrow(batch, schema)
    if not table.num_columns:
        raise MolbatchError("These molecules have no fields, so there is nothing to store.")
    with replacing(path) as temporary:
        with open(temporary, "wb") as file, pa.ipc.new_file(file, table.schema) as writer:
            writer.write_batch(table)
        size, checksum = temporary.stat().st_size, _checksum(temporary)
    return Written(Part(path.name, batch.size, size, checksum), schema)


def read_part(folder: Path, written: Written) -> Batch:
    from molbatch.store.mapped import MappedColumns  # numba is slow to import.

    columns = MappedColumns(folder, Manifest(written.schema, (written.part,)))
    return columns.gather(np.arange(written.part.molecules))


def is_whole(folder: Path, part: Part) -> bool:
    """Return whether a part's file matches its checksum."""
    return _checksum(folder / part.file) == part.xxh128


def _checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh128).hexdigest()


def merge_small(folder: Path, staged: Sequence[Written]) -> list[Written]:
    """Merge each run of small parts into one, and return all the parts in order."""
    runs: list[list[Written]] = []
    room = 0
    for written in staged:
        if written.part.bytes > min(room, PART_BYTES // 4):
            runs.append([])
            room = PART_BYTES if written.part.bytes <= PART_BYTES // 4 else 0
        runs[-1].append(written)
        room -= written.part.bytes
    merged = []
    for index, run in enumerate(runs):
        chunks = (read_part(folder, written) for written in run)
        merged += run if len(run) == 1 else write_parts(folder, f"merged-{index:08d}", chunks)
    return merged


def _regroup(chunks: Iterable[Batch]) -> Iterator[Batch]:
    """Yield the same molecules in batches of about PART_BYTES."""
    joined: list[Batch] = []
    fresh: list[Batch] = []
    size = 0
    for chunk in chunks:
        for piece in _cut_to_size(chunk.detach().to("cpu")):
            fresh.append(without_unheld(piece))
            size += size_in_bytes(piece)
            if size >= PART_BYTES:
                yield _drain(joined, fresh)
                size = 0
            elif len(fresh) == _JOINED_AT_ONCE:
                joined.append(_drain(fresh))
    if joined or fresh:
        yield _drain(joined, fresh)


def _drain(*lists: list[Batch]) -> Batch:
    """Join the batches of these lists into one, and empty the lists."""
    whole = join([batch for batches in lists for batch in batches])
    for batches in lists:
        batches.clear()
    return whole


def _cut_to_size(chunk: Batch) -> Iterator[Batch]:
    pieces = min(size_in_bytes(chunk) // PART_BYTES, chunk.size)
    if pieces > 1:
        yield from map(chunk.take, torch.arange(chunk.size).tensor_split(pieces))
    elif chunk.size:
        yield chunk
