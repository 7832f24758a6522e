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
from molbatch.io.streams import Entry
from molbatch.keys import CELL, CHARGE, NUMBERS, POSITIONS
from molbatch.options import ReadOptions

if TYPE_CHECKING:
    from rdkit import Chem

_ATOM = ("ATOM", "HETATM")
_INDENTED_ATOM = re.compile(r"[^\w#].{0,15}?(?:ATOM|HETATM) *[0-9]")


def _read(entry: Entry, options: ReadOptions, span: None) -> Iterator[Records]:
    cautions: list[str] = []
    with entry.reopenable() as entry:
        for chunk in in_chunks(entry.name, _read_models(entry, cautions)):
            chunk.cautions += dict.fromkeys(cautions)
            yield chunk


def _read_models(entry: Entry, cautions: list[str]) -> Iterator[Placed]:
    # CONECT lines follow the last model of their entry, and hold for all of its models.
    bonds: list[list[str]] = [[]]
    for line in entry.lines():
        if line.startswith("CONECT"):
            bonds[-1].append(line)
        elif line.strip() == "END":
            bonds.append([])
    atoms: list[tuple[int, str]] = []
    crystal, count, entries, closed = "", 0, 0, False

    def close_model(whole: bool) -> Placed:
        try:
            if not whole:
                raise BadRecord("no END or ENDMDL follows its atoms, so the file is cut off")
            return Placed(
                _parse_model(atoms, bonds[entries], crystal, cautions), count, atoms[0][0]
            )
        except BadRecord as error:
            return Placed(error, count, atoms[0][0])

    for number, line in enumerate(entry.lines(), 1):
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
        yield close_model(closed)


def _parse_model(
    atoms: list[tuple[int, str]], bonds: list[str], crystal: str, cautions: list[str]
) -> Record:
    from rdkit import Chem

    from molbatch.io.rdkit import from_mol

    for number, line in atoms:
        if not line.startswith(_ATOM):
            raise BadRecord("ATOM and HETATM must start in column 1", number)
    firsts = {line[21:27]: line[16] for _, line in reversed(atoms) if line[16:17].strip()}
    kept = [(n, line) for n, line in atoms if line[16:17].strip() in ("", firsts.get(line[21:27]))]
    if len(kept) < len(atoms):
        cautions.append("Where a residue has alternate locations, only the first is read.")
    lines, positions, numbers = [], [], []
    for number, line in kept:
        position = [parse_float(line[start : start + 8]) for start in (30, 38, 46)]
        if len(line) < 54 or None in position or not np.isfinite(np.array(position)).all():
            raise BadRecord("x, y and z must stand in columns 31 to 54", number)
        element = atomic_number(_element_symbol(line))
        if not element:
            raise BadRecord(
                "there is no element in columns 77 and 78 or in the atom's name", number
            )
        symbol = Chem.GetPeriodicTable().GetElementSymbol(element).upper()
        line = line.encode("ascii", "replace").decode().ljust(80)
        lines.append(f"{line[:16]} {line[17:76]}{symbol:>2}{line[78:80]}")
        positions.append(position)
        numbers.append(element)
    mol = _build_graph([*lines, *bonds], len(lines))
    record = from_mol(mol, {})
    fields = record.fields
    fields[POSITIONS], fields[NUMBERS] = np.array(positions, dtype=np.float64), np.array(numbers)
    # A PDB file seldom has all formal charges, and has bond orders only for standard residues.
    del fields[CHARGE]
    fields[IS_2D] = False
    fields[LACKS_HYDROGENS] = _lacks_hydrogens(mol, fields[POSITIONS])
    if not fields[LACKS_HYDROGENS]:
        fields[HYDROGENS] = np.zeros(len(lines), dtype=np.int64)
    elif any(line.startswith("HETATM") and line[76:78] == " C" for line in lines):
        del fields[HYDROGENS]
    for name, start, stop in (("names", 12, 16), ("residue_names", 17, 21), ("chains", 21, 22)):
        fields["atoms", name] = np.array([line[start:stop].strip() for line in lines], dtype=object)
    for name, start, stop in (
        ("residue_numbers", 22, 26),
        ("occupancies", 54, 60),
        ("b_factors", 60, 66),
    ):
        values = np.array([parse_float(line[start:stop]) for line in lines], dtype=np.float64)
        if np.isfinite(values).all():
            fields["atoms", name] = values.astype(np.int64) if stop == 26 else values
    _add_crystal(crystal, record)
    return record


def _element_symbol(line: str) -> str:
    if line[76:78].strip().isalpha():
        return line[76:78]
    name = line[12:16]
    # The element fills the name's first two columns, except in long names and those of proteins.
    if name[0].isalpha() and name[1].isalpha() and (line.startswith("HETATM") or name[1].islower()):
        return "H" if name[0] == "H" and name[3] != " " else name[:2]
    return name.strip(" 0123456789")[:1]


def _build_graph(lines: list[str], size: int) -> Chem.Mol:
    from rdkit import Chem, rdBase

    with rdBase.BlockLogs():
        try:
            mol = Chem.MolFromPDBBlock("\n".join(lines), sanitize=False, removeHs=False, flavor=1)
        except (ValueError, RuntimeError):
            mol = None
        if mol is None or mol.GetNumAtoms() != size:
            raise BadRecord("RDKit cannot parse its ATOM, HETATM and CONECT lines")
        checked = Chem.Mol(mol)
        return mol if Chem.SanitizeMol(checked, catchErrors=True) else checked


def _lacks_hydrogens(mol: Chem.Mol, positions: np.ndarray) -> bool:
    """Judge by the angles at carbon, since bond orders are unknown, and by bare water oxygens."""
    has_hydrogens, carbons, open_carbons = False, 0, 0
    for atom in mol.GetAtoms():
        has_hydrogens |= atom.GetAtomicNum() == 1
        residue = atom.GetPDBResidueInfo().GetResidueName().strip()
        if atom.GetAtomicNum() == 8 and residue in ("HOH", "WAT", "SOL") and not atom.GetDegree():
            return True
        if atom.GetAtomicNum() == 6:
            others = [other.GetIdx() for other in atom.GetNeighbors()]
            carbons += 1
            open_carbons += not _is_saturated(positions[others] - positions[atom.GetIdx()])
    # With some hydrogens present, a few open carbons are the cut edges of a fragment.
    return open_carbons > (carbons / 3 if has_hydrogens else 0)


def _is_saturated(arms: np.ndarray) -> bool:
    """Return whether a carbon with these [k, 3] bond vectors has no room for a hydrogen."""
    lengths = np.linalg.norm(arms, axis=1)
    if len(arms) not in (2, 3):
        return len(arms) > 3 or (len(arms) == 1 and lengths[0] < 1.18)
    units = arms / np.maximum(lengths, 1e-9)[:, None]
    cosines = (units @ units.T)[np.triu_indices(len(arms), 1)]
    return bool(np.degrees(np.arccos(cosines.clip(-1, 1))).sum() > (160 if len(arms) == 2 else 342))


def _add_crystal(line: str, record: Record) -> None:
    """Add a CRYST1 line. It gives a cell only in space group P 1, where no atom is implied."""
    if not line:
        return
    bounds = (6, 15, 24, 33, 40, 47, 54)
    values = np.array([parse_float(line[a:b]) for a, b in pairwise(bounds)], dtype=np.float64)
    if not np.isfinite(values).all():
        raise BadRecord("CRYST1 needs three lengths and three angles in its fixed columns")
    group = line[55:66].strip()
    if values[:3].max() <= 1:  # The placeholder of structures that have no cell.
        return
    if group.replace(" ", "") in ("P1", ""):
        try:
            with np.errstate(all="raise"):
                record.fields[CELL] = Cell.fromcellpar(values).array
        except (AssertionError, ArithmeticError) as error:
            raise BadRecord("the angles of CRYST1 make no cell") from error
    else:
        record.fields["space_group",], record.fields["cell_parameters",] = group, values


PDB = Format(names=("pdb", "ent"), suffixes=("pdb", "ent"), read=_read)
