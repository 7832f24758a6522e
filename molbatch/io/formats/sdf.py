"""SDF and MOL files, with labels from their properties or from the table `NAME.sdf.csv`.

RDKit is slow to import, so only the functions that use it import it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import repeat, takewhile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from molbatch.errors import MolbatchError
from molbatch.io.formats import Format
from molbatch.io.label_tables import Cells, match_rows
from molbatch.io.labels import quantity_of
from molbatch.io.named_matrices import is_hessian
from molbatch.io.parsing import JSON_PREFIX, Spelled, parse_float, to_json
from molbatch.io.records import BadRecord, Placed, Record, Records, in_chunks
from molbatch.io.report import Place
from molbatch.io.streams import MAX_RECORD_BYTES, Entry
from molbatch.io.units import units_to_state
from molbatch.io.valence import WITHOUT_BONDS, add_multiplicity, has_metal
from molbatch.keys import NAME, POSITIONS, Key
from molbatch.options import ReadOptions

if TYPE_CHECKING:
    from rdkit import Chem

_PROPERTY = re.compile(r">[^<]*<(.*)>")
_NUMBERED_PROPERTY = re.compile(r">.*?\b(DT[0-9]+)\b")
_COUNTS = re.compile(r"[ 0-9]{6}.*V[23]000\s*$")
_ATOM = re.compile(r"(?: *-?[0-9]+\.[0-9]{4}){3} [A-Z]")
# The unpaired electrons of a singlet, a doublet and a triplet.
_UNPAIRED = {"1": 0, "2": 1, "3": 2}


class _Text(NamedTuple):
    """A record's first line, its lines, and whether "$$$$" ends it."""

    first: int
    lines: list[str]
    is_ended: bool


def _read(entry: Entry, options: ReadOptions, span: None) -> Iterator[Records]:
    with entry.reopenable() as entry:
        yield from in_chunks(entry.name, _read_molecules(entry, options))


def _split_molecules(entry: Entry) -> Iterator[_Text]:
    lines: list[str] = []
    first, size = 1, 0
    for number, line in enumerate(entry.lines(blank_end=True), 1):
        if line.strip() == "$$$$":
            if any(map(str.strip, lines)):
                yield _Text(first, lines, True)
            lines, first, size = [], number + 1, 0
            continue
        lines.append(line)
        size += len(line) + 100
        if size > MAX_RECORD_BYTES:
            place = Place(entry.name, None, first)
            raise MolbatchError(f"{place}: the record has no end within the limit of 2 GiB.")
    if any(map(str.strip, lines)):
        yield _Text(first, lines, False)


def _read_molecules(entry: Entry, options: ReadOptions) -> Iterator[Placed]:
    rows: Iterator[Cells | BadRecord] = repeat({})
    if beside := entry.table():
        beside = replace(beside, encoding=entry.encoding, report=entry.report)
        rows = iter(match_rows(entry, beside, map(_identify, _split_molecules(entry))))
    earlier: Mapping[str, str] = {}
    for number, (text, row) in enumerate(zip(_split_molecules(entry), rows, strict=False), 1):
        try:
            if not text.is_ended and not _looks_whole(text.lines, earlier):
                raise BadRecord("the record does not end in $$$$, so the file is cut off")
            block, earlier = _split_record(text.lines)
            record = _parse_molecule(block, earlier, options)
            if isinstance(row, BadRecord):
                raise BadRecord(f"in {beside and beside.name}, {row}")
            _add_row(record, row)
            add_multiplicity(record, entry.report, _list_radicals(block))
        except BadRecord as error:
            yield Placed(error, number, text.first)
            continue
        if not text.is_ended and (number > 1 or earlier):
            entry.report.caution(
                f"{entry.name} does not end in $$$$. Its last record looks whole, but check that "
                "the file is not cut off."
            )
        yield Placed(record, number, text.first)


def _looks_whole(lines: list[str], earlier: Mapping[str, str]) -> bool:
    """Return whether a last record has ended its last value, and has the properties before it."""
    try:
        properties = _split_record(lines)[1]
    except BadRecord:
        return False
    last = next(line for line in reversed(lines) if line.strip())
    if not last.startswith("M  END") and (lines[-1].strip() or last.startswith((">", "$"))):
        return False
    return not properties.keys() < earlier.keys()


def _identify(text: _Text) -> tuple[str, dict[str, str]]:
    """Return a record's title and properties, as far as they can be found."""
    try:
        block, properties = _split_record(text.lines)
    except BadRecord:
        return text.lines[0].strip(), {}
    return block[0].strip(), properties


def _split_record(lines: list[str]) -> tuple[list[str], dict[str, str]]:
    """Return the lines from the title to "M  END", and the properties."""
    # The title may be blank, so blank lines between records are told apart by the counts line.
    counts = 3
    if len(lines) <= 3 or not _COUNTS.match(lines[3]):
        before_end = takewhile(lambda line: not line.startswith("M  END"), lines)
        versions = (n for n, x in enumerate(before_end) if x.rstrip().endswith(("V2000", "V3000")))
        counts = next(versions, 3)
    if any(map(str.strip, lines[: max(counts - 3, 0)])):
        raise BadRecord("more than three lines come before the counts line")
    lines = [""] * (3 - counts) + lines[max(counts - 3, 0) :]
    end = next((n for n, line in enumerate(lines) if n > 3 and line.startswith("M  END")), None)
    if end is None:
        raise BadRecord('the record has no line "M  END"')
    rest = lines[end + 1 :]
    has_end = any(line.startswith("M  END") for line in rest)
    if has_end and any(_COUNTS.match(line) or _ATOM.match(line) for line in rest):
        raise BadRecord("two molecules have no line $$$$ between them")
    return lines[: end + 1], _parse_properties(rest)


def _parse_molecule(block: list[str], properties: dict[str, str], options: ReadOptions) -> Record:
    from molbatch.io.rdkit import from_mol

    try:
        mol = _parse_mol_block(block, options.bonds)
    except BadRecord:
        if options.bonds:
            raise
        mol = _parse_mol_block(_without_bonds(block), False)
    record = from_mol(mol, properties)
    if title := block[0].strip():
        record.fields[("title",) if NAME in record.fields else NAME] = title
    return record


def _without_bonds(block: list[str]) -> list[str]:
    """Return a block with only its atoms, and their charges, radicals and isotopes."""
    if "V3000" in block[3]:
        text = re.sub(r"(?s)(?<=M  V30 END ATOM\n).*(?=M  V30 END CTAB)", "", "\n".join(block))
        return re.sub(r"(M  V30 COUNTS +[0-9]+).*", r"\1 0 0 0 0", text).split("\n")
    atoms = int(block[3][:3]) if block[3][:3].strip().isdecimal() else 0
    kept = [line for line in block[4 + atoms :] if re.match("M  (CHG|RAD|ISO|END)", line)]
    return [*block[:3], f"{block[3][:3]}  0{block[3][6:]}", *block[4 : 4 + atoms], *kept]


def _list_radicals(block: list[str]) -> list[int]:
    """Return the unpaired electrons of each stated radical. RDKit gives a singlet two."""
    codes = [code for line in block[4:] if line.startswith("M  RAD") for code in line.split()[4::2]]
    if "V3000" in block[3]:
        codes = re.findall(r" RAD=([0-9])", "\n".join(block[4:]))
    return [_UNPAIRED[code] for code in codes if code in _UNPAIRED]


def _parse_mol_block(lines: list[str], needs_bonds: bool) -> Chem.Mol:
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
                    "columns have their fixed widths" + WITHOUT_BONDS * needs_bonds
                )
            if mol is None:
                mol = unchecked
                # Coordination compounds are often drawn with valences that RDKit refuses.
                if needs_bonds and not has_metal(atom.GetAtomicNum() for atom in mol.GetAtoms()):
                    Chem.SanitizeMol(mol)
                mol.UpdatePropertyCache(strict=False)
        except (ValueError, RuntimeError) as error:
            reason = f"RDKit refuses the molecule: {error}" + WITHOUT_BONDS * needs_bonds
            raise BadRecord(reason) from error
    # The charge code 4 is a doublet, which RDKit ignores. Lines "M  CHG" and "M  RAD" overrule it.
    doublets = [n for n, x in enumerate(lines[4 : 4 + mol.GetNumAtoms()]) if x[36:39] == "  4"]
    if doublets and not any(line.startswith(("M  CHG", "M  RAD", "M  V30")) for line in lines):
        for atom in map(mol.GetAtomWithIdx, doublets):
            atom.SetNumRadicalElectrons(1)
            atom.UpdatePropertyCache(strict=False)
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
    for before, line, after in zip(["", *lines], lines, [*lines[1:], ""], strict=False):
        name = None
        # Some programs leave out blank lines, but a header's only line is its value.
        if line.startswith(">") and (value != [] or after.strip()):
            match = _PROPERTY.match(line) or _NUMBERED_PROPERTY.match(line)
            # A header may have nothing but a registry number, which names no field.
            name = match[1] if match else None if before.strip() else f"field_{len(found) + 1}"
        if name in found:
            raise BadRecord(f"the property {name!r} is given twice")
        if name is not None:
            value = found[name] = []
        elif value is not None:
            value.append(line.rstrip())
    return {name: "\n".join(value).strip() for name, value in found.items()}


def _add_row(record: Record, row: Cells) -> None:
    from molbatch.io.rdkit import add_properties

    for name, value in row.items():
        old = record.fields.get((name,))
        if isinstance(old, Spelled) and old.value != value.value:
            record.fields[f"original_{name}",] = old
    add_properties(record, row)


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
    items = (f">  <{name}>\n{_escape(value)}\n\n" for name, value in properties.items())
    return block + "".join(items) + "$$$$\n"


def _escape(value: object) -> str:
    """Return a value as JSON if some reader would take it for part of the file's structure."""
    text = str(value)
    is_header = _PROPERTY.match(text) or _NUMBERED_PROPERTY.match(text)
    return JSON_PREFIX + to_json(text) if is_header or text.startswith("M  END") else text


SDF = Format(
    names=("sdf", "sd", "mol"),
    suffixes=("sdf", "sd", "mol"),
    read=_read,
    written_as=("sdf", "sd"),
    render=_render,
)
