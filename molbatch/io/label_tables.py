"""Matching the rows of a table of labels to the records of the SDF file that it lies beside."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

from molbatch.errors import MolbatchError
from molbatch.io.parsing import Spelled, parse_cell, parse_float
from molbatch.io.records import BadRecord
from molbatch.io.streams import Entry
from molbatch.io.tables import Table, split_line

Cells = dict[str, Spelled]
_DELIMITERS = "\t;,"
_IDENTIFIER = re.compile(
    r"name|title|(?:^|[\W_]|mol|compound|c|s)id$|^id[\W_]|^(?:mol|molecule|compound|ligand|cas)$",
    re.IGNORECASE,
)


def match_rows(
    entry: Entry, beside: Entry, records: Iterable[tuple[str, Mapping[str, str]]]
) -> list[Cells | BadRecord]:
    """Return each record's row, or why it has none. `records` gives their titles and properties."""
    table = _find_table(beside)
    rows = [row for _, row in table.rows(beside)]
    for caution in table.cautions:
        entry.report.caution(f"{beside.name}: {caution}")
    identifiers = [name for name in table.names if _IDENTIFIER.search(name)]
    titles: list[str] = []
    properties: dict[str, list[str]] = {name: [] for name in identifiers}
    for title, own in records:
        titles.append(title or own.get("name", ""))
        for name, values in properties.items():
            values.append(own.get(name, ""))
    cells = {
        name: [row[name].text if isinstance(row, dict) else None for row in rows]
        for name in table.names
    }
    pairs = [(name, titles) for name in table.names] + list(properties.items())
    options = [
        (name, list(map(form, names)), [cell and form(cell) for cell in cells[name]])
        for form in (str, _simplify)
        for name, names in pairs
    ]
    best = max(options, key=lambda x: _score_column(x[0] in identifiers, *x[1:]), default=None)
    if best and not _score_column(best[0] in identifiers, *best[1:]):
        best = None
    if len(titles) < len(rows) or (len(titles) > len(rows) and not best):
        raise MolbatchError(
            f"{entry.name} has {len(titles)} records, but its table of labels {beside.name} has "
            f"{len(rows)} rows. One of them is cut off, or they do not belong together."
        )
    if best:
        column, names, keys = best
        if unused := [key for key in set(keys).difference(names) if key]:
            entry.report.caution(
                f"{len(unused)} names in {beside.name} belong to no record, as {min(unused)!r}."
            )
        entry.report.note(f"The rows of {beside.name} are matched by the column {column!r}.")
        return _match_names(names, keys, rows)
    by_order = f"The rows of {beside.name} are matched to the records by order"
    texts = [
        name
        for name in table.names
        if any(isinstance(row, dict) and isinstance(row[name].value, str) for row in rows)
    ]
    if doubted := identifiers or (texts if any(titles) else []):
        entry.report.caution(
            f"{by_order}, as its column {doubted[0]!r} does not hold their names. Check the order."
        )
    else:
        entry.report.note(f"{by_order}.")
    return rows


def _find_table(beside: Entry) -> Table:
    """Return the table whose header is the first line to reach as far as any line of words."""
    head = list(islice(beside.lines(), 50))
    # A comma between digits may be a decimal mark.
    has_columns = any(re.search(r"[^0-9],|,[^0-9]|[;\t]", line) for line in head)
    delimiter = max(_DELIMITERS, key=lambda d: sum(len(split_line(x, d)) > 1 for x in head))
    filled = [list(filter(None, split_line(line, delimiter))) for line in head[:10]]
    words = [len(x) for x in filled if all(isinstance(parse_cell(c).value, str) for c in x)]
    reach = max([1, *words])
    return Table(
        beside, lambda names: len(names) > has_columns and any(names[reach - 1 :]), delimiter
    )


def _simplify(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).casefold()


def _score_column(is_identifier: bool, names: list[str], keys: list[str | None]) -> int:
    """Return how many names a column holds, or 0 if it may hold them by chance."""
    distinct = set(names) - {""}
    shared = distinct.intersection(keys)
    is_most = 2 * len(shared) > len(distinct)
    if any(parse_float(name) is None for name in shared):
        is_key = is_identifier or is_most
    else:  # Records may be named by numbers, which a column of labels can have too.
        is_key = is_most if is_identifier else shared == distinct and len(set(keys)) == len(keys)
    return len(shared) * is_key


def _match_names(
    names: list[str], keys: list[str | None], rows: list[Cells | BadRecord]
) -> list[Cells | BadRecord]:
    """Match by name. Rows that share a name must be alike, or stand where its records do."""
    in_file, in_table = _list_places(names), _list_places(keys)
    matched: dict[int, Cells | BadRecord] = {}
    for name, places in in_file.items():
        found = [rows[n] for n in in_table.get(name, [])]
        if in_table.get(name) != places:
            if not found:
                found = [BadRecord(f"no sound row has its name {name!r}")]
            elif len({repr(row) for row in found}) > 1:
                found = [BadRecord(f"{len(found)} different rows have its name {name!r}")]
            found = found[:1] * len(places)
        matched |= zip(places, found, strict=True)
    return [matched[n] for n in range(len(names))]


def _list_places(names: Sequence[str | None]) -> dict[str | None, list[int]]:
    places: dict[str | None, list[int]] = {}
    for place, name in enumerate(names):
        places.setdefault(name, []).append(place)
    return places
