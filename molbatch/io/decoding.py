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
    """Decode by the byte-order mark, or else by the first to fit of `encoding` and the usual."""
    from bs4.dammit import UnicodeDammit  # It is slow to import, and ASCII needs none.

    found = UnicodeDammit(data, user_encodings=[encoding or "utf-8", *_USUAL])
    used = codecs.lookup(found.original_encoding or "utf-8").name
    return Decoded(found.unicode_markup or "", used, bool(found.detector.sniffed_encoding))
