"""Cutting xyz text into blocks of whole frames, and finding each frame's lines."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from molbatch.errors import MolbatchError
from molbatch.io import limits
from molbatch.io.formats.xyz_kernels import BLANK, line_counts
from molbatch.io.streams import line_too_long
from molbatch.io.values import decode

BLOCK_BYTES = 4 << 20
_STEP = 1 << 17
# Lines past those that a header promises, after which the rest of a bad frame is not waited for.
_SLACK_LINES = 100_000


class Origin(NamedTuple):
    """Where a stretch of text lies in its file: the lines and records before it."""

    file: str
    lines: int = 0
    records: int = 0


class Lines:
    """The lines of text that ends in a newline."""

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
        return decode(self.data[self.starts[line] : self.ends[line]]).strip()

    def headers(self, firsts: np.ndarray) -> np.ndarray:
        """The lines where records start: atom counts, and each file's first line with text."""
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


def joined_block(texts: list[tuple[Origin, bytes]]) -> Block:
    """Whole files, or the last stretch of one, as one block."""
    ended = [data if data.endswith(b"\n") else data + b"\n" for _, data in texts]
    lines = Lines(b"".join(ended))
    bounds = np.searchsorted(lines.ends, np.cumsum([0, *map(len, ended)]))
    unended = [
        int(bounds[n + 1]) - 1 for n, (_, data) in enumerate(texts) if not data[-1:].isspace()
    ]
    origins = [origin for origin, _ in texts]
    return Block(lines, len(lines), lines.headers(bounds[:-1]), bounds[:-1], origins, unended)


def cut_blocks(stream: Iterable[bytes], origin: Origin) -> Iterator[Block]:
    """One file's text in blocks that end between frames."""
    waiting: list[bytes] = []
    size, wanted, unbroken = 0, BLOCK_BYTES, 0
    for data in stream:
        newline = data.find(b"\n")
        if unbroken + (len(data) if newline < 0 else newline) > limits.MAX_LINE_BYTES:
            before = sum(earlier.count(b"\n") for earlier in waiting)
            raise line_too_long(origin.file, origin.lines + before + 1)
        unbroken = unbroken + len(data) if newline < 0 else len(data) - data.rfind(b"\n") - 1
        if size >= wanted:
            text = b"".join(waiting)
            if block := _whole_frames(text, origin):
                yield block
                text = text[block.size :]
                lines, records = origin.lines + block.stop, origin.records + len(block.headers)
                origin = Origin(origin.file, lines, records)
            elif size > limits.MAX_RECORD_BYTES:
                raise MolbatchError(
                    f"{origin.file}, line {origin.lines + 1}: the frame is larger than the limit "
                    f"of {limits.MAX_RECORD_BYTES >> 30} GiB."
                )
            waiting, size = [text], len(text)
            wanted = min(max(BLOCK_BYTES, 2 * size), limits.MAX_RECORD_BYTES + 1)
        waiting.append(data)
        size += len(data)
    if size:
        yield joined_block([(origin, b"".join(waiting))])


def _whole_frames(text: bytes, origin: Origin) -> Block | None:
    """All frames but the last, which may go on in text that is still to come."""
    lines, first = Lines(text), np.zeros(1, dtype=np.int64)
    headers, stop = lines.headers(first), len(lines)
    if len(headers):
        promised = lines.counts[headers[-1]]
        promised = promised if promised <= limits.MAX_ATOMS else 0
        if len(lines) - headers[-1] <= promised + _SLACK_LINES:
            headers, stop = headers[:-1], int(headers[-1])
    return Block(lines, stop, headers, first, [origin], []) if stop else None
