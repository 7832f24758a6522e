"""PDB files, with one molecule for each model.

RDKit is slow to import, so only the functions that use it import it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from ase.cell import Cell
from ase.data import chemical_symbols

from molbatch.io.atom_names import choose_elements, elements_of_name
from molbatch.io.formats import Format
from molbatch.io.parsing import atomic_number, parse_float
from molbatch.io.records import (
    HYDROGENS,
    IS_2D,
    LACKS_HYDROGENS,
    BadRecord,
    Placed,
    Record,
    Records,
    in_chunks,
)
from molbatch.io.report import ReadReport
from molbatch.io.streams import Entry
from molbatch.io.valence import WITHOUT_BONDS, count_open_carbons
from molbatch.keys import CELL, CHARGE, NUMBERS, POSITIONS
from molbatch.options import ReadOptions

if TYPE_CHECKING:
    from rdkit import Chem

_ATOM = ("ATOM", "HETATM")
_DEUTERIUM = " D"
COLUMNS = {
    "names": slice(12, 16),
    "residue_names": slice(17, 21),
    "chains": slice(21, 22),
    "residue_numbers": slice(22, 26),
    "occupancies": slice(54, 60),
    "b_factors": slice(60, 66),
}
_INDENTED_ATOM = re.compile(r"[^\w#].{0,15}?(?:ATOM|HETATM) *[0-9]")


def _read(entry: Entry, options: ReadOptions, span: None) -> Iterator[Records]:
    with entry.reopenable() as entry:
        yield from in_chunks(entry.name, read_models(entry, options, COLUMNS))


def read_models(entry: Entry, options: ReadOptions, columns: dict[str, slice]) -> Iterator[Placed]:
    """Yield each model. `columns` says where an atom's line has each field of `COLUMNS`."""
    # CONECT lines follow the last model of their entry, and hold for all of its models.
    bonds: list[list[str]] = [[]]
    for line in entry.lines():
        if line.startswith("CONECT"):
            bonds[-1].append(line)
        elif line.strip() == "END":
            bonds.append([])
    atoms: list[tuple[int, str]] = []
    crystal, count, entries, closed, expects_end, line = "", 0, 0, False, False, ""

    def close_model(whole: bool) -> Placed:
        try:
            if not whole:
                raise BadRecord("no END or ENDMDL follows its atoms, so the file is cut off")
            record = _parse_model(atoms, bonds[entries], columns, options, entry.report)
            _parse_crystal(crystal, record)
            return Placed(record, count, atoms[0][0])
        except BadRecord as error:
            return Placed(error, count, atoms[0][0])

    for number, line in enumerate(entry.lines(blank_end=True), 1):
        expects_end |= line.startswith(("HEADER", "MODEL", "END"))
        if line.startswith(_ATOM) or _INDENTED_ATOM.match(line):
            count += not atoms
            atoms.append((number, line))
            closed = False
        elif line.startswith("CRYST1"):
            crystal = line
        elif line.startswith(("CONECT", "MASTER")):
            closed = True
        elif line.startswith(("END", "MODEL")) and line[:6] not in ("ENDROO", "ENDBRA"):
            if atoms:
                yield close_model(True)
            atoms = []
            entries += line.strip() == "END"
    if atoms:
        # Many programs write no END, but not those that write a header or several models.
        if not (closed or expects_end or line.strip()):
            closed = True
            entry.report.caution(f"{entry.name} has no END. Check that it is not cut off.")
        yield close_model(closed)


def _parse_model(
    atoms: list[tuple[int, str]],
    bonds: list[str],
    columns: dict[str, slice],
    options: ReadOptions,
    report: ReadReport,
) -> Record:
    from molbatch.io.rdkit import from_mol

    for number, line in atoms:
        if not line.startswith(_ATOM):
            raise BadRecord("ATOM and HETATM must start in column 1", number)
    chain = columns["chains"]
    firsts = {x[chain] + x[22:27]: x[16] for _, x in reversed(atoms) if x[16:17].strip()}
    kept = [(n, x) for n, x in atoms if x[16:17].strip() in ("", firsts.get(x[chain] + x[22:27]))]
    if len(kept) < len(atoms):
        report.caution("Where a residue has alternate locations, only the first is read.")
    positions = np.array(
        [[parse_float(line[n : n + 8]) for n in (30, 38, 46)] for _, line in kept], dtype=np.float64
    )
    for (number, line), is_finite in zip(kept, np.isfinite(positions).tolist(), strict=True):
        if len(line) < 54 or not all(is_finite):
            raise BadRecord("x, y and z must stand in columns 31 to 54", number)
    lines, numbers = [], _find_elements([line for _, line in kept], positions, report)
    for (number, line), element in zip(kept, numbers, strict=True):
        if not element:
            name = " ".join(line[12:27].split())
            raise BadRecord(f"there is no element in the symbol or name of {name!r}", number)
        line = line.encode("ascii", "replace").decode().ljust(80)
        symbol = _DEUTERIUM if line[76:78] == _DEUTERIUM else chemical_symbols[element].upper()
        lines.append(f"{line[:16]} {line[17:76]}{symbol:>2}{line[78:80]}")
    mol = _build_graph([*lines, *bonds], len(lines))
    if mol is None and not options.bonds:
        # Serial numbers and occupancies overflow their columns, and CONECT lines go wrong.
        plain = [f"{x[:6]}    1{x[11:22]}   1    {x[30:54]}{x[76:78]:>24}" for x in lines]
        mol = _build_graph(plain, len(lines))
    if mol is None:
        reason = "RDKit cannot parse its ATOM, HETATM and CONECT lines"
        raise BadRecord(reason + WITHOUT_BONDS * options.bonds)
    record = from_mol(mol, {})
    fields = record.fields
    fields[POSITIONS], fields[NUMBERS] = positions, np.array(numbers)
    # A PDB file seldom has all formal charges, and has bond orders only for standard residues.
    del fields[CHARGE]
    fields[IS_2D] = False
    fields[LACKS_HYDROGENS] = _lacks_hydrogens(mol, fields[POSITIONS])
    if not fields[LACKS_HYDROGENS]:
        fields[HYDROGENS] = np.zeros(len(lines), dtype=np.int64)
    elif any(line.startswith("HETATM") and line[76:78] == " C" for line in lines):
        del fields[HYDROGENS]
    for name, place in columns.items():
        texts = [line[place].strip() for _, line in kept]
        if name in ("names", "residue_names", "chains"):
            fields["atoms", name] = np.array(texts, dtype=object)
        elif np.isfinite(values := np.array(list(map(parse_float, texts)), np.float64)).all():
            fields["atoms", name] = values.astype(np.int64) if name == "residue_numbers" else values
    return record


def _find_elements(lines: list[str], positions: np.ndarray, report: ReadReport) -> list[int]:
    """Return each atom's element, from its columns or else its name, or 0 if there is none."""
    unstated = [n for n, line in enumerate(lines) if not line[76:78].strip().isalpha()]
    numbers = [atomic_number(line[76:78]) or int(line[76:78] == _DEUTERIUM) for line in lines]
    if not unstated:
        return numbers
    report.note("Where a PDB file has no elements, they are taken from the atoms' names.")
    choices = [[number] for number in numbers]
    for n in unstated:
        line = lines[n]
        # A trace of a protein has no bonds, so its CA would pass for an ion.
        name = " CA " if line[12:16] == "CA  " and line.startswith("ATOM") else line[12:16]
        choices[n] = elements_of_name(name, line[17:21])
    return choose_elements(choices, positions)


def _build_graph(lines: list[str], size: int) -> Chem.Mol | None:
    from rdkit import Chem, rdBase

    with rdBase.BlockLogs():
        try:
            mol = Chem.MolFromPDBBlock("\n".join(lines), sanitize=False, removeHs=False, flavor=1)
        except (ValueError, RuntimeError):
            mol = None
        if mol is None or mol.GetNumAtoms() != size:
            return None
        checked = Chem.Mol(mol)
        return mol if Chem.SanitizeMol(checked, catchErrors=True) else checked


def _lacks_hydrogens(mol: Chem.Mol, positions: np.ndarray) -> bool:
    """Judge by the angles at carbon, since bond orders are unknown, and by bare water oxygens."""
    has_hydrogens, carbons = False, 0
    for atom in mol.GetAtoms():
        has_hydrogens |= atom.GetAtomicNum() == 1
        residue = atom.GetPDBResidueInfo().GetResidueName().strip()
        if atom.GetAtomicNum() == 8 and residue in ("HOH", "WAT", "SOL") and not atom.GetDegree():
            return True
        carbons += atom.GetAtomicNum() == 6
    # With some hydrogens present, a few open carbons are the cut edges of a fragment.
    return count_open_carbons(mol, positions) > (carbons / 3 if has_hydrogens else 0)


def _parse_crystal(line: str, record: Record) -> None:
    if not line:
        return
    bounds = (6, 15, 24, 33, 40, 47, 54)
    values = np.array([parse_float(line[a:b]) for a, b in pairwise(bounds)], dtype=np.float64)
    if not np.isfinite(values).all():
        raise BadRecord("CRYST1 needs three lengths and three angles in its fixed columns")
    add_crystal(values, line[55:66].strip(), record)


def add_crystal(values: np.ndarray, group: str, record: Record) -> None:
    """Add [6] lengths in Å and angles. They make a cell only in P 1, where no atom is implied."""
    if values[:3].max() <= 1:  # The placeholder of structures that have no cell.
        return
    if group.replace(" ", "") in ("P1", "1", ""):
        try:
            with np.errstate(all="raise"):
                record.fields[CELL] = Cell.fromcellpar(values).array
        except (AssertionError, ArithmeticError) as error:
            raise BadRecord("the angles of its crystal make no cell") from error
    else:
        record.fields["space_group",], record.fields["cell_parameters",] = group, values


PDB = Format(names=("pdb", "ent"), suffixes=("pdb", "ent"), read=_read)
