"""SDF and MOL files, with labels from their properties or from the table `NAME.sdf.csv`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from rdkit import Chem, rdBase

from molbatch.errors import MolbatchError
from molbatch.io import limits
from molbatch.io.formats.tables import Table
from molbatch.io.rdkit import from_mol
from molbatch.io.records import BadRecord, Placed, Record, Records, in_chunks
from molbatch.io.report import Place
from molbatch.io.streams import Entry
from molbatch.io.values import Spelled, parse_float
from molbatch.options import ReadOptions

_NON_METALS = (0, 1, 2, 5, 6, 7, 8, 9, 10, 14, 15, 16, 17, 18, 33, 34, 35, 36, 52, 53, 54)
_PROPERTY = re.compile(r">[^<]*<(.*)>")


def read(entry: Entry, options: ReadOptions, span: None = None) -> Iterator[Records]:
    with entry.reopenable() as entry:
        placed = _records(entry)
        if table := entry.table():
            placed = _with_labels(placed, entry, table)
        yield from in_chunks(entry.name, placed)


def _blocks(entry: Entry) -> Iterator[tuple[int, list[str], bool]]:
    """Each record's first line, its lines, and whether "$$$$" ends it."""
    lines: list[str] = []
    first, size = 1, 0
    for number, line in enumerate(entry.lines(), 1):
        if line.strip() == "$$$$":
            if any(map(str.strip, lines)):
                yield first, lines, True
            lines, first, size = [], number + 1, 0
            continue
        lines.append(line)
        size += len(line) + 100
        if size > limits.MAX_RECORD_BYTES:
            place = Place(entry.name, None, first)
            raise MolbatchError(f"{place}: the record has no end within the limit of 2 GiB.")
    if any(map(str.strip, lines)):
        yield first, lines, False


def _records(entry: Entry) -> Iterator[Placed]:
    for number, (first, lines, ended) in enumerate(_blocks(entry), 1):
        try:
            last = next(line for line in reversed(lines) if line.strip())
            if not ended and (number > 1 or not last.startswith("M  END")):
                raise BadRecord("the record does not end in $$$$, so the file is cut off")
            yield Placed(_record(lines), number, first)
        except BadRecord as error:
            yield Placed(error, number, first)


def _record(lines: list[str]) -> Record:
    # The title may be blank, so blank lines between records are told apart by the counts line.
    counts = next(
        (n for n, line in enumerate(lines) if line.rstrip().endswith(("V2000", "V3000"))), 3
    )
    if any(map(str.strip, lines[: max(counts - 3, 0)])):
        raise BadRecord("more than three lines come before the counts line")
    lines = [""] * (3 - counts) + lines[max(counts - 3, 0) :]
    end = next((n for n, line in enumerate(lines) if n > 3 and line.startswith("M  END")), None)
    if end is None:
        raise BadRecord('the record has no line "M  END"')
    if any(line.startswith("M  END") for line in lines[end + 1 :]):
        raise BadRecord("two molecules have no line $$$$ between them")
    mol = _parsed(lines[: end + 1])
    record = from_mol(mol, _properties(lines[end + 1 :]))
    if title := lines[0].strip():
        record.fields["title" if ("name",) in record.fields else "name",] = title
    return record


def _parsed(lines: list[str]) -> Any:
    for line in lines[4:]:
        if line.startswith("M  V30 COUNTS"):
            if any((parse_float(word) or 0) > len(lines) for word in line.split()[3:6]):
                raise BadRecord("the counts line claims more atoms or bonds than there are lines")
        elif re.match(r" *-?[0-9]+,[0-9]{4}", line):
            raise BadRecord("the coordinates have decimal commas, where SDF needs points")
    block = "\n".join(["", *lines[1:], ""])
    with rdBase.BlockLogs():
        try:
            mol = Chem.MolFromMolBlock(block, removeHs=False)
            unchecked = mol or Chem.MolFromMolBlock(block, sanitize=False, removeHs=False)
            if unchecked is None:
                raise BadRecord(
                    "RDKit cannot parse its atoms and bonds; check the counts line, and that the "
                    "columns have their fixed widths"
                )
            if mol is None:
                mol = unchecked
                # Coordination compounds are often drawn with valences that RDKit refuses.
                has_metal = any(atom.GetAtomicNum() not in _NON_METALS for atom in mol.GetAtoms())
                if not has_metal:
                    Chem.SanitizeMol(mol)
                mol.UpdatePropertyCache(strict=False)
        except (ValueError, RuntimeError) as error:
            raise BadRecord(f"RDKit refuses the molecule: {error}") from error
    numbers = [atom.GetAtomicNum() for atom in mol.GetAtoms()]
    if 1 in numbers and lines[1][20:22] != "2D" and mol.GetNumConformers():
        mol.GetConformer().Set3D(True)  # Undeclared and flat: the geometry decides.
    if 1 in numbers and not mol.GetNumBonds():  # Bare coordinates say nothing about valence.
        for atom in mol.GetAtoms():
            atom.SetNoImplicit(True)
            atom.UpdatePropertyCache(strict=False)
    return mol


def _properties(lines: list[str]) -> dict[str, str]:
    found: dict[str, list[str]] = {}
    value: list[str] | None = None
    for line in lines:
        if match := _PROPERTY.match(line):
            if match[1] in found:
                raise BadRecord(f"the property {match[1]!r} is given twice")
            value = found[match[1]] = []
        elif value is not None:
            value.append(line.rstrip())
    return {name: "\n".join(value).strip() for name, value in found.items()}


def _with_labels(placed: Iterator[Placed], entry: Entry, beside: Entry) -> Iterator[Placed]:
    """Rows go with records by name if a column holds the names, else by their order."""
    widest = max(map(_width, islice(beside.lines(), 50)), default=0)
    table = Table(beside, lambda names: len(names) >= widest and any(names), ",;\t")
    rows = list(table.rows())
    first = list(islice(placed, 20))
    titles = {_title(one) for one in first} - {None}
    sound = [row for _, row in rows if isinstance(row, dict)]
    matches = {name: len(titles & {row[name].text for row in sound}) for name in table.names}
    column = max(matches, key=lambda name: matches[name], default=None)
    by_name = {row[column].text: row for row in sound} if column and matches[column] else {}
    if len(by_name) < len(sound):
        by_name = {}
    count = 0
    for one in chain(first, placed):
        count += 1
        row: dict[str, Spelled] | BadRecord
        if by_name:
            row = by_name.get(_title(one) or "") or BadRecord("no sound row has its name")
        elif count <= len(rows):
            row = rows[count - 1][1]
        else:
            continue
        if isinstance(one.record, Record) and isinstance(row, dict):
            _add_row(one.record, row)
        elif isinstance(one.record, Record):
            one = one._replace(record=BadRecord(f"in {beside.name}, {row}"))
        yield one
    if count < len(rows) or (count > len(rows) and not by_name):
        raise MolbatchError(
            f"{entry.name} has {count} records, but its table of labels {beside.name} has "
            f"{len(rows)} rows. One of them is cut off, or they do not belong together."
        )


def _add_row(record: Record, row: dict[str, Spelled]) -> None:
    for name, value in row.items():
        old = record.fields.get((name,))
        if isinstance(old, Spelled) and old.value != value.value:
            record.fields[f"original_{name}",] = old
        record.fields[name,] = value


def _width(line: str) -> int:
    """A lower bound on the header's columns, which a title row falls short of."""
    return 2 if re.search(r"[^0-9],|,[^0-9]|[;\t]", line) else 1


def _title(one: Placed) -> str | None:
    if isinstance(one.record, BadRecord):
        return None
    name = one.record.fields.get(("title",), one.record.fields.get(("name",)))
    return name.text if isinstance(name, Spelled) else name
