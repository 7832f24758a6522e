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
from molbatch.io.formats import Format, normalize_name
from molbatch.io.parsing import Spelled, parse_cell
from molbatch.io.records import BadRecord, Placed, Record, Records, in_chunks
from molbatch.io.streams import Entry, bare_name
from molbatch.io.tables import WHITE_SPACE, Table
from molbatch.keys import POSITIONS
from molbatch.options import ReadOptions, spell_option

if TYPE_CHECKING:
    from rdkit import Chem

_SPAN_ROWS, _MOST_SPANS = 128, 256
_MAX_SMILES_LENGTH = 20_000
_NAMES = ("smiles", "canonical_smiles", "isomeric_smiles", "smi", "mol")
_FILE_NAME = re.compile(r"\.[a-z]{2,}$|^[~./]")
Row = tuple[int, dict[str, Spelled] | BadRecord]
Listed = tuple[int, tuple[str, ...]]


def _cut(entry: Entry, options: ReadOptions, is_table: bool = False) -> list[range]:
    """Return ranges of rows. Each is found by reading the table again, so there are few."""
    rows = sum(1 for _ in _read_rows(entry, options, is_table)[0])
    step = max(_SPAN_ROWS, -(-rows // _MOST_SPANS))
    return [range(start, min(start + step, rows)) for start in range(0, rows, step)]


def _read(
    entry: Entry, options: ReadOptions, span: range | None, is_table: bool = False
) -> Iterator[Records]:
    with entry.reopenable() as entry:
        rows, cautions = _read_rows(entry, options, is_table)
        numbered = islice(enumerate(rows, 1), *((span.start, span.stop) if span else (None,)))
        placed = (
            Placed(record, number, line)
            for number, (line, row) in numbered
            for record in _embed_row(row, options)
        )
        for chunk in in_chunks(entry.name, placed):
            chunk.cautions += cautions
            yield chunk


def listed_smiles(source: object, options: ReadOptions) -> Sequence[str]:
    """Return the SMILES that a source consists of, or none if it names files.

    "CO" could be either, so it is a file only if every other item is one too.
    """
    items = source if isinstance(source, list | tuple) else [source]
    if normalize_name(options.format or "") not in SMILES.names or not items:
        return ()
    if not all(isinstance(item, str) for item in items) or all(map(os.path.exists, items)):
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


def read_listed(listed: Listed, options: ReadOptions) -> Iterator[Records]:
    """Yield the records of a run of SMILES that the user gave in place of files."""
    first, texts = listed
    placed = (
        Placed(record, number)
        for number, text in enumerate(map(str.strip, texts), first)
        for record in _embed_row({"smiles": Spelled(text, text)}, options)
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


def _read_rows(
    entry: Entry, options: ReadOptions, is_table: bool
) -> tuple[Iterator[Row], list[str]]:
    """Return the rows, with their SMILES under "smiles", and what to tell the user."""
    delimiters = ",;\t|" + ("" if is_table else WHITE_SPACE)
    table = Table(entry, lambda names: bool(_smiles_columns(names, options)), delimiters)
    if not table.names:
        if not is_table and not options.smiles_key:
            return _read_list(entry), []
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

    def rows() -> Iterator[Row]:
        for line, row in table.rows():
            if isinstance(row, dict) and column != "smiles":
                if "smiles" in row:
                    row["original_smiles"] = row["smiles"]
                row["smiles"] = row.pop(column)
            yield line, row

    return rows(), table.cautions


def _read_list(entry: Entry) -> Iterator[Row]:
    """Read lines that have a SMILES, then perhaps a name, then perhaps more after tabs."""
    for number, line in enumerate(entry.lines(), 1):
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
    row: dict[str, Spelled] | BadRecord, options: ReadOptions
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
)
