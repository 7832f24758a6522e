"""This HTML has inline styles and embedded pictures, which notebooks' sanitisers let pass."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Sequence
from html import escape

from molbatch.ragged.summary import printable_text

_CELL = "padding:2px 12px 2px 0;text-align:left;vertical-align:top"


def text(value: object, most: int | None = None) -> str:
    """Return any value as inert text, cut to `most` characters."""
    plain = printable_text(str(value))
    plain = plain if most is None or len(plain) <= most else plain[: most - 1] + "…"
    # MathJax typesets what lies between its delimiters, but never across two elements.
    return escape(plain).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def image(data: bytes, kind: str, description: str, width: int) -> str:
    """Return an <img> that embeds the bytes of a picture whose type is image/`kind`."""
    source = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return f'<img src="{source}" alt="{escape(description)}" width="{width}" style="margin:0">'


def note(message: str) -> str:
    """Return a line of small grey text."""
    return f'<div style="color:#808080;font-size:90%;margin:2px 0">{text(message)}</div>'


def swatches(colors: Iterable[str], width: int) -> str:
    """Return blocks of colours such as "#ff0d0d" in a row, each `width` pixels wide."""
    style = f"display:inline-block;vertical-align:middle;height:12px;width:{width}px"
    return "".join(f'<span style="{style};background-color:{color}"></span>' for color in colors)


def card(picture: str, captions: Iterable[object], width: int) -> str:
    """Return a picture over lines of text. Cards flow like words."""
    lines = "".join(f"<div>{text(line, 120)}</div>" for line in captions)
    return (
        f'<div style="display:inline-block;vertical-align:top;width:{width}px;margin:4px;'
        f'text-align:center;font-size:12px;line-height:1.3;word-wrap:break-word">'
        f"{picture}{lines}</div>"
    )


def columns(*blocks: str) -> str:
    """Return the blocks that are not empty, side by side."""
    style = "display:inline-block;vertical-align:top;margin:4px 16px 4px 0"
    return "".join(f'<div style="{style}">{block}</div>' for block in blocks if block)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a table of text. A row of one entry is a heading across all columns."""
    lines = ["".join(f'<th style="{_CELL}">{text(name)}</th>' for name in header)]
    for row in rows:
        if len(row) == 1:
            lines.append(f'<th colspan="{len(header)}" style="{_CELL}">{text(row[0], 120)}</th>')
        else:
            lines.append("".join(f'<td style="{_CELL}">{text(entry, 60)}</td>' for entry in row))
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return f'<table style="border-collapse:collapse;margin:0;font-size:12px">{body}</table>'


def plural(count: int, noun: str) -> str:
    """Return "1 atom" or "1,200 atoms"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
