"""SDF and MOL files, with labels from their properties or from the table `NAME.sdf.csv`.

RDKit is slow to import, so only the functions that use it import it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import TYPE_CHECKING

import numpy as np

from molbatch.errors import MolbatchError
from molbatch.io.formats import Format
from molbatch.io.labels import quantity_of
from molbatch.io.named_matrices import is_hessian
from molbatch.io.parsing import Spelled, parse_float, to_json
from molbatch.io.records import BadRecord, Placed, Record, Records, in_chunks
from molbatch.io.report import Place
from molbatch.io.streams import MAX_RECORD_BYTES, Entry
from molbatch.io.tables import Table
from molbatch.io.units import units_to_state
from molbatch.keys import NAME, POSITIONS, Key
from molbatch.options import ReadOptions

if TYPE_CHECKING:
    from rdkit import Chem

_NON_METALS = (0, 1, 2, 5, 6, 7, 8, 9, 10, 14, 15, 16, 17, 18, 33, 34, 35, 36, 52, 53, 54)
_PROPERTY = re.compile(r">[^<]*<(.*)>")


def _read(entry: Entry, options: ReadOptions, span: None) -> Iterator[Records]:
    with entry.reopenable() as entry:
        placed = _read_molecules(entry)
        if table := entry.table():
            placed = _join_table(placed, entry, table)
        yield from in_chunks(entry.name, placed)


def _split_molecules(entry: Entry) -> Iterator[tuple[int, list[str], bool]]:
    """Yield each record's first line, its lines, and whether "$$$$" ends it."""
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
        if size > MAX_RECORD_BYTES:
            place = Place(entry.name, None, first)
            raise MolbatchError(f"{place}: the record has no end within the limit of 2 GiB.")
    if any(map(str.strip, lines)):
        yield first, lines, False


def _read_molecules(entry: Entry) -> Iterator[Placed]:
    for number, (first, lines, ended) in enumerate(_split_molecules(entry), 1):
        try:
            last = next(line for line in reversed(lines) if line.strip())
            if not ended and (number > 1 or not last.startswith("M  END")):
                raise BadRecord("the record does not end in $$$$, so the file is cut off")
            yield Placed(_parse_molecule(lines), number, first)
        except BadRecord as error:
            yield Placed(error, number, first)


def _parse_molecule(lines: list[str]) -> Record:
    from molbatch.io.rdkit import from_mol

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
    mol = _parse_mol_block(lines[: end + 1])
    record = from_mol(mol, _parse_properties(lines[end + 1 :]))
    if title := lines[0].strip():
        record.fields[("title",) if NAME in record.fields else NAME] = title
    return record


def _parse_mol_block(lines: list[str]) -> Chem.Mol:
    from rdkit import Chem, rdBase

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


def _parse_properties(lines: list[str]) -> dict[str, str]:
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


def _join_table(placed: Iterator[Placed], entry: Entry, beside: Entry) -> Iterator[Placed]:
    """Add each row to its record: by name if a column holds the names, and else by order."""
    widest = max(map(_least_width, islice(beside.lines(), 50)), default=0)
    table = Table(beside, lambda names: len(names) >= widest and any(names), ",;\t")
    rows = list(table.rows(beside))
    first = list(islice(placed, 20))
    titles = {_title_of(one) for one in first} - {None}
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
            row = by_name.get(_title_of(one) or "") or BadRecord("no sound row has its name")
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


def _least_width(line: str) -> int:
    """Return a lower bound on the header's columns, which a title row falls short of."""
    return 2 if re.search(r"[^0-9],|,[^0-9]|[;\t]", line) else 1


def _title_of(one: Placed) -> str | None:
    if isinstance(one.record, BadRecord):
        return None
    name = one.record.fields.get(("title",), one.record.fields.get(NAME))
    return name.text if isinstance(name, Spelled) else name


def _render(record: Record, units: Mapping[Key, str]) -> str:
    """Return one record of an SDF file, whose properties are the other fields."""
    from rdkit import Chem, rdBase

    from molbatch.io.rdkit import to_mol

    if not np.isfinite(record.fields[POSITIONS]).all():
        raise BadRecord("SDF cannot hold positions that are not finite")
    mol = to_mol(record, atom_properties=False)
    with rdBase.BlockLogs():
        try:
            block = Chem.MolToMolBlock(mol)
        except (ValueError, RuntimeError) as error:
            raise BadRecord(f"RDKit refuses it ({error})") from error
    # RDKit's own writer would round floats and write booleans as numbers.
    properties = mol.GetPropsAsDict(autoConvertStrings=False)
    stated = units_to_state(record, units)
    if any(quantity_of(key) or is_hessian(key, record.meta) for key in record.fields):
        stated = {"energy": "eV", **stated}
    if stated:
        properties["units"] = to_json(stated)
    return block + "".join(f">  <{k}>\n{value}\n\n" for k, value in properties.items()) + "$$$$\n"


SDF = Format(
    names=("sdf", "sd", "mol"),
    suffixes=("sdf", "sd", "mol"),
    read=_read,
    written_as=("sdf", "sd"),
    render=_render,
)
