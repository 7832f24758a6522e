"""Turning bytes into text, which Beautiful Soup's `UnicodeDammit` does.

It tries encodings in a fixed order. Libraries that guess from statistics misread the one "é" or "µ"
in a file of numbers.
"""

from __future__ import annotations

import codecs
from typing import NamedTuple

# Latin-1 takes any bytes, so the library never goes on to guess.
_USUAL = ("utf-8", "cp1252", "latin-1")


class Decoded(NamedTuple):
    """Text, Python's name for the encoding that it had, and whether a byte-order mark said so."""

    text: str
    encoding: str
    is_marked: bool


def decode(data: bytes, encoding: str | None = None) -> Decoded:
    """Decode by the byte-order mark, or else by the first to fit of `encoding` and the usual.

    Without `encoding`, text that is not Unicode throughout is decoded line by line.
    """
    from bs4.dammit import UnicodeDammit  # It is slow to import, and ASCII needs none.

    found = UnicodeDammit(data, user_encodings=[encoding or "utf-8", *_USUAL])
    used = codecs.lookup(found.original_encoding or "utf-8").name
    is_marked = bool(found.detector.sniffed_encoding)
    # Programs append to one another's files, each in its own encoding.
    if not (encoding or used.startswith("utf")) and len(lines := data.splitlines(True)) > 1:
        texts = (line.decode() if line.isascii() else decode(line).text for line in lines)
        return Decoded("".join(texts), "cp1252", False)
    return Decoded(found.unicode_markup or "", used, is_marked)
