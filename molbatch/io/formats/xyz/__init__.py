"""Extended xyz, and plain xyz as QM9, MD17, xtb, CREST and others write it.

blocks.py cuts the text into blocks of whole frames, and parser.py reads a block with the help of
comments.py, ipi.py and atom_lines.py, whose inner loops are in scanning.py. render.py writes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from molbatch.io.formats import Format
from molbatch.io.formats.xyz.render import render_frame
from molbatch.io.records import ASE_UNITS, Records
from molbatch.io.streams import Entry
from molbatch.options import ReadOptions

if TYPE_CHECKING:
    from molbatch.io.formats.xyz.blocks import Span


def _read(entry: Entry, options: ReadOptions, span: Span | None) -> Iterator[Records]:
    from molbatch.io.formats.xyz import blocks, parser  # numba is slow to import.

    for block in blocks.read_blocks(entry, span):
        if len(block.headers):
            yield parser.BlockParser(block).parse(options)


def read_vectors(entry: Entry, options: ReadOptions) -> Iterator[Records]:
    """Yield the frames of a file whose "positions" may be forces or velocities, as CP2K's are."""
    from molbatch.io.formats.xyz import blocks, parser  # numba is slow to import.

    for block in blocks.read_blocks(entry, None):
        if len(block.headers):
            yield parser.BlockParser(block).parse(options, any_vectors=True)


def _read_together(texts: list[tuple[str, bytes]], options: ReadOptions) -> Records:
    from molbatch.io.formats.xyz import blocks, parser  # numba is slow to import.

    block = blocks.join_texts([(blocks.Origin(name), text) for name, text in texts])
    return parser.BlockParser(block).parse(options)


def _cut(entry: Entry, options: ReadOptions) -> list[Span]:
    from molbatch.io.formats.xyz import blocks  # numba is slow to import.

    return blocks.find_spans(entry)


XYZ = Format(
    names=("extxyz", "xyz", "exyz", "qm9", "trj"),
    suffixes=("extxyz", "xyz", "exyz", "qm9", "trj"),
    sniff=lambda name, first_line: first_line.isdigit(),
    read=_read,
    read_together=_read_together,
    cut=_cut,
    cost=1,
    units=ASE_UNITS,  # A plain comment line brings its own dialect.
    written_as=("xyz", "extxyz"),
    render=render_frame,
)
