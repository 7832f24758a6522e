"""Cutting xyz text into blocks of whole frames, and finding each frame's lines."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from molbatch.errors import MolbatchError
from molbatch.io import streams
from molbatch.io.formats.xyz.scanning import BLANK, line_counts
from molbatch.io.records import MAX_ATOMS
from molbatch.io.streams import Entry, long_line_error

BLOCK_BYTES = 4 << 20
SPAN_BYTES = 32 << 20
_STEP = 1 << 17
# Lines past those that a header promises, after which the rest of a bad frame is not waited for.
_SLACK_LINES = 100_000


class Origin(NamedTuple):
    """Where a stretch of text lies in its file: the lines and records before it."""

    file: str
    lines: int = 0
    records: int = 0


# Its repr is part of a `Piece`'s, which is a stored format.
class Span(NamedTuple):
    """Whole frames of an uncompressed file: their bytes, and the lines and records before them."""

    start: int
    stop: int
    lines: int
    records: int


class Lines:
    """The lines of a text that ends in a newline. `counts` is the result of `line_counts`."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.text = np.frombuffer(data, np.uint8)
        # In steps that stay in the processor's cache.
        steps = range(0, len(data) + 1, _STEP)
        self.ends = np.concatenate(
            [np.flatnonzero(self.text[n : n + _STEP] == 10) + n for n in steps]
        )
        self.starts = np.append(0, self.ends + 1)[:-1]
        self.counts = line_counts(self.text, self.starts, self.ends)

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, line: int) -> str:
        return self.data[self.starts[line] : self.ends[line]].decode().strip()

    def headers(self, firsts: np.ndarray) -> np.ndarray:
        """Return the lines where records start: atom counts, and each file's first text."""
        is_header = self.counts >= 0
        filled = np.flatnonzero(self.counts != BLANK)
        found = np.searchsorted(filled, firsts)
        forced = filled[found[found < len(filled)]]
        # A whole number right below an atom count is that frame's comment.
        below = np.setdiff1d(np.flatnonzero(is_header[1:] & is_header[:-1]) + 1, forced)
        for line in below.tolist():
            is_header[line] = not is_header[line - 1]
        is_header[forced] = True
        return np.flatnonzero(is_header)


@dataclass
class Block:
    """Whole frames of one or more files.

    Attributes:
        lines: The text, which may run on past `stop`.
        stop: The number of lines that belong to the block.
        headers: [B] the first line of each frame.
        firsts, origins: The first line of each file's stretch, and where that lies in the file.
        unended: Last lines of files that had no newline.
    """

    lines: Lines
    stop: int
    headers: np.ndarray
    firsts: np.ndarray
    origins: list[Origin]
    unended: list[int]

    @property
    def size(self) -> int:
        return int(self.lines.ends[self.stop - 1]) + 1


def join_texts(texts: list[tuple[Origin, bytes]]) -> Block:
    """Join whole files, or the last stretch of one, into one block."""
    ended = [data if data.endswith(b"\n") else data + b"\n" for _, data in texts]
    lines = Lines(b"".join(ended))
    bounds = np.searchsorted(lines.ends, np.cumsum([0, *map(len, ended)]))
    unended = [
        int(bounds[n + 1]) - 1 for n, (_, data) in enumerate(texts) if not data[-1:].isspace()
    ]
    origins = [origin for origin, _ in texts]
    return Block(lines, len(lines), lines.headers(bounds[:-1]), bounds[:-1], origins, unended)


def _cut_blocks(stream: Iterable[bytes], origin: Origin) -> Iterator[Block]:
    """Cut one file's text into blocks that end between frames."""
    waiting: list[bytes] = []
    size, wanted, unbroken = 0, BLOCK_BYTES, 0
    for data in stream:
        newline = data.find(b"\n")
        if unbroken + (len(data) if newline < 0 else newline) > streams.MAX_LINE_BYTES:
            before = sum(earlier.count(b"\n") for earlier in waiting)
            raise long_line_error(origin.file, origin.lines + before + 1)
        unbroken = unbroken + len(data) if newline < 0 else len(data) - data.rfind(b"\n") - 1
        if size >= wanted:
            text = b"".join(waiting)
            if block := _take_whole_frames(text, origin):
                yield block
                text = text[block.size :]
                lines, records = origin.lines + block.stop, origin.records + len(block.headers)
                origin = Origin(origin.file, lines, records)
            elif size > streams.MAX_RECORD_BYTES:
                raise MolbatchError(
                    f"{origin.file}, line {origin.lines + 1}: the frame is larger than the limit "
                    f"of {streams.MAX_RECORD_BYTES >> 30} GiB."
                )
            waiting, size = [text], len(text)
            wanted = min(max(BLOCK_BYTES, 2 * size), streams.MAX_RECORD_BYTES + 1)
        waiting.append(data)
        size += len(data)
    if size:
        yield join_texts([(origin, b"".join(waiting))])


def _take_whole_frames(text: bytes, origin: Origin) -> Block | None:
    """Return all frames but the last, which may go on in text that is still to come."""
    lines, first = Lines(text), np.zeros(1, dtype=np.int64)
    headers, stop = lines.headers(first), len(lines)
    if len(headers):
        promised = lines.counts[headers[-1]]
        promised = promised if promised <= MAX_ATOMS else 0
        if len(lines) - headers[-1] <= promised + _SLACK_LINES:
            headers, stop = headers[:-1], int(headers[-1])
    return Block(lines, stop, headers, first, [origin], []) if stop else None


def find_spans(entry: Entry) -> list[Span]:
    """Divide a large, uncompressed file into spans of about SPAN_BYTES."""
    if entry.size < 2 * SPAN_BYTES or not entry.is_plain():
        return []
    with entry.raw() as raw:
        start = raw.read(BLOCK_BYTES)
    if start != next(entry.blocks(BLOCK_BYTES)):
        return []  # Its text is recoded, so that places in it are not places in the file.
    cuts, position = [Span(0, entry.size, 0, 0)], 0
    for block in _cut_blocks(entry.blocks(BLOCK_BYTES), Origin(entry.name)):
        if position - cuts[-1].start >= SPAN_BYTES:
            cuts[-1] = cuts[-1]._replace(stop=position)
            cuts.append(Span(position, entry.size, *block.origins[0][1:]))
        position += block.size
    return cuts if entry.encodings == {"utf-8"} else []  # A later block may be recoded too.


def _read_span(entry: Entry, span: Span) -> Iterator[bytes]:
    with entry.raw() as raw:
        raw.seek(span.start)
        while data := raw.read(min(BLOCK_BYTES, span.stop - raw.tell())):
            yield data


def read_blocks(entry: Entry, span: Span | None) -> Iterator[Block]:
    """Yield the blocks of a whole file, or of one span of it."""
    if span is None:
        return _cut_blocks(entry.blocks(BLOCK_BYTES), Origin(entry.name))
    return _cut_blocks(_read_span(entry, span), Origin(entry.name, span.lines, span.records))
