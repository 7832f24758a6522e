"""Lists of SMILES, and tables with a column of them, which RDKit embeds in 3D.

RDKit is slow to import, so only the functions that use it import it.
"""

from __future__ import annotations

import dataclasses
import glob
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from molbatch.errors import MolbatchError
from molbatch.io.csv_writer import write_table
from molbatch.io.formats import Format, normalize_name
from molbatch.io.parsing import Spelled, parse_cell
from molbatch.io.records import BadRecord, Placed, Record, Records, in_chunks
from molbatch.io.report import ReadReport
from molbatch.io.streams import Entry, bare_name
from molbatch.io.tables import WHITE_SPACE, Row, Table
from molbatch.io.valence import RADICALS, add_multiplicity, has_metal
from molbatch.io.workbooks import read_sheets
from molbatch.keys import NUMBERS, POSITIONS
from molbatch.options import ReadOptions, spell_option

if TYPE_CHECKING:
    from rdkit import Chem

_SPAN_ROWS = 128
# A worker passes over the text before its span, which is slow if it must be unpacked.
_MOST_SPANS, _MOST_COMPRESSED_SPANS = 256, 32
_MAX_SMILES_LENGTH = 20_000
_NAMES = ("smiles", "canonical_smiles", "isomeric_smiles", "smi", "mol")
_FILE_NAME = re.compile(r"\.[a-z]{2,}$|^[~./]")
Listed = tuple[int, tuple[str, ...]]


# Its repr is part of a `Piece`'s, which is a stored format.
@dataclasses.dataclass(frozen=True)
class _Span:
    """Some rows of a table, or of a list if there is none: the first's number and line (0: top)."""

    table: Table | None = dataclasses.field(repr=False)
    number: int = 1
    line: int = 0
    size: int | None = None


def _cut(entry: Entry, options: ReadOptions, is_table: bool = False) -> list[_Span]:
    table = _find_table(entry, options, is_table)
    size = table.size if table else sum(1 for _ in _read_list(entry))
    most = _MOST_SPANS if entry.is_plain() else _MOST_COMPRESSED_SPANS
    step = max(_SPAN_ROWS, -(-size // most))
    firsts = islice(enumerate(_read_rows(entry, options, _Span(table)), 1), 0, None, step)
    return [_Span(table, number, line, step) for number, (line, _) in firsts]


def _read(
    entry: Entry, options: ReadOptions, span: _Span | None, is_table: bool = False
) -> Iterator[Records]:
    with entry.reopenable() as entry:
        yield from _read_span(entry, options, span or _Span(_find_table(entry, options, is_table)))


def _read_workbook(entry: Entry, options: ReadOptions, span: None) -> Iterator[Records]:
    """Read the first sheet that has a column of SMILES, and report the others."""
    sheets = dict(read_sheets(entry))
    for title, sheet in sheets.items():
        if Table(sheet, partial(_is_header, options), ",").names:
            for other in sorted(sheets.keys() - {title}):
                reason = f"only the sheet {title!r} is read; save any other as CSV"
                entry.report.left_out[f"{entry.name}, sheet {other}"] = reason
            return _read_span(sheet, options, _Span(_find_table(sheet, options, True)))
    return _read(next(iter(sheets.values())), options, None, True) if sheets else iter(())


def _read_span(entry: Entry, options: ReadOptions, span: _Span) -> Iterator[Records]:
    rows = islice(_read_rows(entry, options, span), span.size)
    placed = (
        Placed(record, number, line)
        for number, (line, row) in enumerate(rows, span.number)
        for record in _embed_row(row, options, entry.report)
    )
    for chunk in in_chunks(entry.name, placed):
        chunk.cautions += span.table.cautions if span.table else []
        yield chunk


def listed_smiles(source: object, options: ReadOptions) -> Sequence[str]:
    """Return the SMILES that a source consists of, or none if it names files.

    "CO" could be either, so it is a file only if every other item is one too.
    """
    given = source if isinstance(source, list | tuple) else [source]
    if normalize_name(options.format or "") not in SMILES.names:
        return ()
    items = [item for item in given if isinstance(item, str)]
    if len(items) < len(given) or all(map(os.path.exists, items)):
        return ()
    try:
        _parse_smiles(items[0].strip())
    except BadRecord:
        if _FILE_NAME.search(items[0]) or glob.glob(items[0], recursive=True):
            return ()
    return items


def cut_listed(smiles: Sequence[str], cut: bool) -> list[Listed]:
    """Return SMILES whole, or with `cut` in runs for workers, each with the number of its first."""
    size = _SPAN_ROWS if cut else len(smiles)
    return [(n + 1, tuple(smiles[n : n + size])) for n in range(0, len(smiles), size)]


def read_listed(listed: Listed, options: ReadOptions, report: ReadReport) -> Iterator[Records]:
    """Yield the records of a run of SMILES that the user gave in place of files."""
    first, texts = listed
    placed = (
        Placed(record, number)
        for number, text in enumerate(map(str.strip, texts), first)
        for record in _embed_row({"smiles": Spelled(text, text)}, options, report)
    )
    return in_chunks("the list of SMILES", placed)


def _smiles_columns(names: list[str], options: ReadOptions) -> list[str]:
    """Return those names in a header that could be the column of SMILES."""
    if options.smiles_key:
        return [name for name in names if name.lower() == options.smiles_key.lower()][:1]
    usual = {name.lower().lstrip("# ").replace(" ", "_"): name for name in reversed(names)}
    if "smiles" in usual:
        return [usual["smiles"]]
    # A title may mention SMILES too, but is alone on its line.
    loose = sum(map(bool, names)) > 1
    return [name for key, name in usual.items() if key in _NAMES or (loose and "smiles" in key)]


def _is_header(options: ReadOptions, names: list[str]) -> bool:
    return bool(_smiles_columns(names, options))


def _find_table(entry: Entry, options: ReadOptions, is_table: bool) -> Table | None:
    """Return the layout of a table with one column of SMILES, or None for a bare list."""
    delimiters = ",;\t|" + ("" if is_table else WHITE_SPACE)
    table = Table(entry, partial(_is_header, options), delimiters)
    if not table.names:
        if not is_table and not options.smiles_key:
            return None
        first = next((line for line in entry.lines() if line.strip()), "")
        raise MolbatchError(
            f"{entry.name} has no column {options.smiles_key or 'smiles'!r}; it starts with "
            f"{first[:300]!r}. Name the column with {spell_option('smiles_key')}, or for a list "
            'with no header give format="smiles".'
        )
    column, *others = _smiles_columns(table.names, options)
    if others:
        raise MolbatchError(
            f"{entry.name} has several columns of SMILES: {', '.join([column, *others])}. "
            f"Choose one with {spell_option('smiles_key')}."
        )
    return table


def _read_rows(entry: Entry, options: ReadOptions, span: _Span) -> Iterator[Row]:
    """Yield the rows from the span's first on, with their SMILES under "smiles"."""
    if span.table is None:
        yield from _read_list(entry, span.line or 1)
        return
    [column] = _smiles_columns(span.table.names, options)
    for line, row in span.table.rows(entry, span.line):
        if isinstance(row, dict) and column != "smiles":
            if "smiles" in row:
                row["original_smiles"] = row["smiles"]
            row["smiles"] = row.pop(column)
        yield line, row


def _read_list(entry: Entry, first_line: int = 1) -> Iterator[Row]:
    """Read lines that have a SMILES, then perhaps a name, then perhaps more after tabs."""
    for number, line in enumerate(entry.lines(first_line - 1), first_line):
        if line.strip() and not line.lstrip().startswith("#"):
            smiles, *rest = line.split(None, 1)
            name, *more = [cell.strip() for cell in "".join(rest).split("\t")]
            row = {f"column_{n}": parse_cell(cell) for n, cell in enumerate(more, 3)}
            if name.startswith("|") and "|" in name[1:]:
                extension, name = name[1:].split("|", 1)
                smiles, name = f"{smiles} |{extension}|", name.strip()
            row["name"] = Spelled(name or None, name)
            yield number, {"smiles": Spelled(smiles, smiles), **row}


def _embed_row(
    row: dict[str, Spelled] | BadRecord, options: ReadOptions, report: ReadReport
) -> list[Record | BadRecord]:
    """Return a record for each conformer of a row, or the reason why there is none."""
    from rdkit import Chem

    from molbatch.io.rdkit import embed, from_mol

    if isinstance(row, BadRecord):
        return [row]
    smiles = row["smiles"].text
    try:
        mol = _parse_smiles(smiles)
        record = from_mol(mol, {**row, "smiles": smiles}, add_hydrogens=True)
        record.fields["smiles",] = smiles
        radicals = record.fields[RADICALS]
        if radicals.any() and not has_metal(record.fields[NUMBERS].tolist()):
            add_multiplicity(record, report, [1] * int(radicals.sum()))
        if not options.conformers:
            return [record]
        embedded = embed(Chem.AddHs(mol), options.conformers, options.embed_seed)
    except BadRecord as error:
        return [BadRecord(f"the SMILES {smiles[:100]!r}: {error.args[0]}")]
    records: list[Record | BadRecord] = []
    for number, positions in enumerate(embedded):
        fields = {**record.fields, POSITIONS: positions}
        if len(embedded) > 1:
            fields["conformer",] = number
        records.append(dataclasses.replace(record, fields=fields))
    return records


def _parse_smiles(smiles: str) -> Chem.Mol:
    from rdkit import Chem, rdBase

    if not smiles:
        raise BadRecord("it is empty")
    if len(smiles) > _MAX_SMILES_LENGTH:
        raise BadRecord(f"it is longer than the limit of {_MAX_SMILES_LENGTH} characters")
    settings = Chem.SmilesParserParams()
    settings.parseName = settings.sanitize = settings.removeHs = False
    with rdBase.BlockLogs():
        # RDKit stops at a character outside ASCII, and would give part of the molecule.
        mol = (
            Chem.MolFromSmiles(smiles, settings)
            if smiles.isascii() and smiles.isprintable()
            else None
        )
        if mol is None:
            raise BadRecord("RDKit cannot parse it")
        try:
            Chem.SanitizeMol(mol)
        except (ValueError, RuntimeError) as error:
            raise BadRecord(str(error)) from error
        Chem.AssignStereochemistry(mol, cleanIt=True, force=True)
    return mol


def _sniff(name: str, first_line: str) -> bool:
    return bare_name(name).lower().endswith(".txt") and not first_line.isdigit()


SMILES = Format(
    names=("smiles", "smi"),
    suffixes=("smiles", "smi"),
    sniff=_sniff,
    read=_read,
    cut=_cut,
    cost=40_000,
)
# A table needs a header, and white space does not separate its columns.
CSV = Format(
    names=("csv", "tsv"),
    suffixes=("csv", "tsv"),
    read=partial(_read, is_table=True),
    cut=partial(_cut, is_table=True),
    cost=20_000,
    written_as=("csv",),
    write=partial(write_table, delimiter=","),
)
# Reading finds the delimiter, so this differs only in writing.
TSV = dataclasses.replace(
    CSV,
    names=("tab",),
    suffixes=(),
    written_as=("tsv", "tab"),
    write=partial(write_table, delimiter="\t"),
)
XLSX = Format(names=("xlsx",), suffixes=("xlsx", "xlsm"), read=_read_workbook, cost=40_000)
