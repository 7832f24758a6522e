"""The units of work that a source is read in, and the raw records of each."""

from __future__ import annotations

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from molbatch.errors import MolbatchError
from molbatch.io import streams
from molbatch.io.field_types import Schema
from molbatch.io.formats import checked_format, format_by_name, reader_of
from molbatch.io.records import NO_UNITS, Records
from molbatch.io.report import ReadReport
from molbatch.io.streams import Entry
from molbatch.options import ReadOptions
from molbatch.ragged import Batch

_SMALL_BYTES = 64 << 10
_GROUP_FILES, _GROUP_BYTES = 2048, 2 << 20
# How much longer a byte takes to read than one of xyz.
_COSTS: dict[str | None, int] = {"xyz": 1, "npz": 1, "hdf5": 2, "csv": 20_000, "smiles": 40_000}
_NOT_DATA = re.compile(r"(readme|licen[sc]e|citation)[^/]*$|\.(md|rst|py|sh|pdf|png)$", re.I)


@dataclass(frozen=True)
class Piece:
    """Whole files, or a part of one.

    Attributes:
        paths: One file or store, or several small files.
        span: Which part of the one file, in its format's own terms; None for all of it.
        alone: Whether the source is one file, which therefore cannot be skipped.
        schema: The types of the whole source's fields.
        account: What planning found to report; only the first piece has it.
    """

    paths: tuple[Path, ...]
    span: Any = None
    alone: bool = False
    schema: Schema = dataclasses.field(default_factory=Schema, repr=False, compare=False)
    account: ReadReport | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def path(self) -> Path:
        return self.paths[0]


def find_pieces(source: Any, options: ReadOptions, report: ReadReport, cut: bool) -> list[Piece]:
    """A source's files in order, small ones grouped, and large ones in parts if `cut`."""
    paths = []
    for path, named in streams.named_paths(source):
        paths += [path] if named and not path.is_dir() else _data_under(path, options, report)
    listed = set(paths)
    if repeats := [name for name, n in Counter(map(os.path.abspath, paths)).items() if n > 1]:
        report.caution(f"Named more than once, and read each time: {describe(repeats)}.")
    owners = {
        path: streams.owner_of_table(path) for path in paths if streams.is_label_table(path.name)
    }
    paths = [owners.get(path) or path for path in paths if owners.get(path) not in listed]
    if not paths:
        raise MolbatchError(
            f"There is no file of a known format in {describe(source)}. Name the files, or give "
            "their format with format= (--format)."
        )
    pieces: list[Piece] = []
    group: list[Path] = []
    group_weight = 0
    for path in paths:
        size = path.stat().st_size
        weight = size * _COSTS.get(format_by_name(path.name), 30) if path.is_file() else 1 << 30
        is_file = path.is_file() and not streams.is_archive(path.name)
        small = is_file and size < _SMALL_BYTES and weight < _GROUP_BYTES
        if group and not (small and len(group) < _GROUP_FILES and group_weight < _GROUP_BYTES):
            pieces.append(Piece(tuple(group), None, len(paths) == 1))
            group, group_weight = [], 0
        if small:
            group.append(path)
            group_weight += weight
            continue
        spans: list[Any] = []
        if cut and is_file and (format := _format(Entry.of(path), options)) != "parquet":
            reader = reader_of(format)
            spans = reader.spans(Entry.of(path), options) if hasattr(reader, "spans") else []
        pieces += [Piece((path,), span, len(paths) == 1) for span in spans or [None]]
    return [*pieces, Piece(tuple(group), None, len(paths) == 1)] if group else pieces


def describe(source: Any) -> str:
    names = [str(one) for one in source] if isinstance(source, list | tuple) else [str(source)]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _data_under(path: Path, options: ReadOptions, report: ReadReport) -> list[Path]:
    if not path.is_dir():
        if not path.exists():
            raise MolbatchError(f"{path} is a link to a file that is missing. Mend or remove it.")
        return [path] if path.is_file() and _is_data(str(path), options, report.left_out) else []
    from molbatch.store import is_store

    if is_store(path):
        return [path]
    try:
        names = sorted(os.listdir(path), key=streams.natural_order)
    except OSError as error:
        raise MolbatchError(f"Cannot list {path}: {error.strerror}.") from error
    children = (path / name for name in names if not streams.is_hidden(name))
    return [found for child in children for found in _data_under(child, options, report)]


def _is_data(name: str, options: ReadOptions, left_out: dict[str, str]) -> bool:
    """Whether to read a file that the user did not name itself."""
    format = format_by_name(name)
    if streams.is_archive(name) or streams.is_label_table(name):
        return True
    if options.format is None and format is not None:
        return True
    if format is None and _NOT_DATA.search(name):
        return False
    if options.format and format in (None, "ase", checked_format(options.format)):
        return True
    # One line for each kind, as there may be a million such files.
    kind = (
        f"*{os.path.splitext(name)[1]}"
        if "." in os.path.basename(name)
        else "files without a suffix"
    )
    left_out.setdefault(kind, f"not read as data, starting with {name}; to read them, give format=")
    return False


def _format(entry: Entry, options: ReadOptions) -> str:
    if options.format:
        return checked_format(options.format)
    if format := format_by_name(entry.name):
        return format
    if entry.path is None:
        return "ase"
    lines = entry.lines()
    first = next((line for _, line in zip(range(100), lines, strict=False) if line.strip()), "")
    if first.strip().isdigit():
        return "xyz"
    return "smiles" if streams.bare_name(entry.name).lower().endswith(".txt") else "ase"


def raw_chunks(piece: Piece, options: ReadOptions, report: ReadReport) -> Iterator[Records | Batch]:
    """A piece's records. Stores and Parquet files give finished batches."""
    if piece.path.is_dir():
        from molbatch.store import Store

        yield from Store(piece.path).chunks()
        return
    small: list[tuple[str, bytes]] = []
    small_bytes = 0
    for entry in _entries(piece.paths, options, report):
        may_skip = options.on_error == "skip" and not (piece.alone and entry.path)
        try:
            text, chunks = _opened(entry, options, piece.span)
        except MolbatchError as error:
            if not may_skip:
                raise
            text, chunks = b"", [_unreadable(entry, str(error).rstrip("."))]
        if text:
            small.append((entry.name, text))
            small_bytes += len(text)
        if small and (not text or small_bytes >= _GROUP_BYTES):
            yield reader_of("xyz").read_together(small, options)
            small, small_bytes = [], 0
        yield from chunks
    if small:
        yield reader_of("xyz").read_together(small, options)


def _opened(
    entry: Entry, options: ReadOptions, span: Any
) -> tuple[bytes, Iterable[Records | Batch]]:
    """The text of a small xyz file, to be parsed with others; or else the file's chunks."""
    format = _format(entry, options)
    chunks: Iterator[Records | Batch] = iter(())
    if format == "parquet":
        return b"", _parquet_chunks(entry)
    if (
        format == "xyz"
        and entry.size < _SMALL_BYTES
        and streams.bare_name(entry.name) == entry.name
    ):
        if (text := b"".join(entry.blocks(_GROUP_BYTES))).strip():
            return text, ()
    else:
        chunks = reader_of(format).read(entry, options, span)
    first = next(chunks, None) or _unreadable(entry, "the file holds no molecules")
    return b"", chain([first], chunks)


def _unreadable(entry: Entry, reason: str) -> Records:
    chunk = Records([entry.name], [0], [0], {"atoms": np.zeros(1, np.int64)}, [NO_UNITS])
    chunk.reject(0, reason)
    return chunk


def _parquet_chunks(entry: Entry) -> Iterator[Batch]:
    from molbatch.store.parquet import read_parquet

    with entry.on_disk() as path:
        yield from read_parquet(path)


def _entries(paths: Iterable[Path], options: ReadOptions, report: ReadReport) -> Iterator[Entry]:
    for path in paths:
        if not streams.is_archive(path.name):
            yield Entry.of(path)
            continue
        found = False
        for member in streams.members(Entry.of(path)):
            if streams.is_archive(member.name):
                report.left_out[member.name] = "it is an archive inside an archive; unpack it"
            elif not streams.is_label_table(member.name) and _is_data(
                member.name, options, report.left_out
            ):
                found = True
                yield member
        if not found:
            raise MolbatchError(
                f"There is no file of a known format in {path}. Give format= (--format)."
            )
