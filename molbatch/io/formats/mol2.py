"""Tripos MOL2, with Sybyl, Amber or GAFF atom types.

RDKit is slow to import, so only the functions that use it import it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np
from ase.data import atomic_numbers

from molbatch.io.atom_names import (
    IONS,
    TWO_LETTERS,
    element_of_first_letter,
    element_of_ion,
    find_nearest,
)
from molbatch.io.formats import Format
from molbatch.io.formats.pdb import add_crystal
from molbatch.io.parsing import parse_float
from molbatch.io.records import BadRecord, Placed, Record, Records, in_chunks
from molbatch.io.report import ReadReport
from molbatch.io.streams import Entry
from molbatch.io.valence import (
    WITHOUT_BONDS,
    add_multiplicity,
    as_radical,
    assign_charges,
    count_open_carbons,
    find_bond_orders,
    has_metal,
)
from molbatch.keys import CHARGE, NAME
from molbatch.options import ReadOptions

if TYPE_CHECKING:
    from rdkit import Chem

Sections = dict[str, list[tuple[int, str]]]
_SECTION = "@<TRIPOS>"
# RDKit's name for each type of bond.
_BONDS = {
    "1": "SINGLE", "2": "DOUBLE", "3": "TRIPLE", "am": "SINGLE", "ar": "AROMATIC", "du": "ZERO",
    "un": "SINGLE", "nc": "ZERO",
}  # fmt: skip
# Sybyl's types that stand for no one element, and Amber's lone pairs and its ion of no element.
_NO_ELEMENT = ("ANY", "HAL", "HET", "HEV", "DU", "LP", "EP", "IB")
_CHARGED_TYPES = ("O.co2", "N.4", "C.cat")
_LONGEST_ORGANIC_BOND = 1.85  # Å
# Partial charges that sum to within this of a whole number state the total charge.
_CHARGE_TOLERANCE = 0.05
_CLASH = (
    "In some molecules the partial charges sum to another charge than the types and bonds imply. "
    "That of the {} is taken."
)
Lines = list[tuple[int, list[str]]]


def _read(entry: Entry, options: ReadOptions, span: None) -> Iterator[Records]:
    return in_chunks(entry.name, _read_molecules(entry, options))


def _read_molecules(entry: Entry, options: ReadOptions) -> Iterator[Placed]:
    for number, (line, sections) in enumerate(_split_molecules(entry), 1):
        try:
            yield Placed(_parse_molecule(sections, options, entry.report), number, line)
        except BadRecord as error:
            yield Placed(error, number, line)


def _split_molecules(entry: Entry) -> Iterator[tuple[int, Sections]]:
    """Yield each molecule's first line, and the numbered lines of each of its sections."""
    sections: Sections = {}
    first, name = 0, ""
    for number, line in enumerate(map(str.strip, entry.lines()), 1):
        if line.upper().startswith(_SECTION):
            name = line[len(_SECTION) :].upper()
            if sections and (name == "MOLECULE" or (name == "ATOM" and name in sections)):
                yield first, sections
                sections = {}
            first = first if sections else number
            sections.setdefault(name, [])
        elif (
            name
            and not line.startswith("#")
            and (line or (not sections[name] and name == "MOLECULE"))
        ):
            sections[name].append((number, line))
    if sections:
        yield first, sections


def _parse_molecule(sections: Sections, options: ReadOptions, report: ReadReport) -> Record:
    from rdkit import Chem

    from molbatch.io.rdkit import from_mol

    header = [line for _, line in sections.get("MOLECULE", [])]
    atoms, bonds = (
        [(n, line.split()) for n, line in sections.get(s, [])] for s in ("ATOM", "BOND")
    )
    if len(header) > 2 and not header[0] and not header[1].split()[0].isdigit():
        del header[0]
    promised = [parse_float(word) for word in "".join(header[1:2]).split()[:2]]
    if not promised or promised != [len(atoms), len(bonds)][: len(promised)]:
        raise BadRecord(
            f"it has {len(atoms)} atoms and {len(bonds)} bonds, but its header says "
            f"{''.join(header[1:2])[:40]!r}; it is cut off, or the counts are wrong"
        )
    rows = []
    for line, words in atoms:
        rows.append([parse_float(word) for word in (*words[2:5], *words[8:9])])
        if len(words) < 6 or None in rows[-1] or len(rows[-1]) != len(rows[0]):
            raise BadRecord(
                "an atom needs an id, a name, x, y, z and a type, like the others", line
            )
    if not rows:
        raise BadRecord("it has no atoms")
    values = np.array(rows, dtype=np.float64)
    has_charges = values.shape[1] == 4 and "NO_CHARGES" not in header
    graph = _build_graph(atoms, bonds, values[:, :3], options.bonds)
    mol = _parse_with_rdkit(sections, graph) or assign_charges(Chem.Mol(graph))
    stated = _stated_charge(sections, values[:, 3] if has_charges else np.zeros(0))
    is_sybyl = any("." in words[5] for _, words in atoms)
    # Gasteiger's method often starts from a neutral molecule, whatever the types say.
    is_rough = any(line.upper().startswith("GAST") for line in header[2:4])
    is_rough |= any(words[5] in _CHARGED_TYPES for _, words in atoms)
    if stated == 0 and is_sybyl and is_rough and Chem.GetFormalCharge(mol):
        report.caution(_CLASH.format("types and bonds"))
        stated = None
    mol, charge = _settle_charge(mol, values[:, :3], stated, is_sybyl, report)
    mol.RemoveAllConformers()
    conformer = Chem.Conformer(len(values))
    conformer.SetPositions(np.ascontiguousarray(values[:, :3]))
    # MOL2 does not say whether it is 2D: flat and without hydrogens is taken for a drawing.
    conformer.Set3D(any(atom.GetAtomicNum() == 1 for atom in mol.GetAtoms()))
    mol.AddConformer(conformer)
    record = from_mol(mol, {})
    for name, column in (("names", 1), ("types", 5)):
        record.fields["atoms", name] = np.array([words[column] for _, words in atoms], dtype=object)
    if has_charges:
        record.fields["atoms", "partial_charges"] = values[:, 3]
    if header[0]:
        record.fields[NAME] = header[0]
    record.fields[CHARGE] = charge
    add_multiplicity(record, report)
    for line, text in sections.get("CRYSIN", [])[:1]:
        words = text.split()
        parameters = np.array([parse_float(word) for word in words[:6]], dtype=np.float64)
        if len(parameters) < 6 or not np.isfinite(parameters).all():
            raise BadRecord("CRYSIN needs three lengths and three angles", line)
        add_crystal(parameters, "".join(words[6:7]), record)
    return record


def _stated_charge(sections: Sections, partial_charges: np.ndarray) -> int | None:
    """Return the total of the formal charges that the file lists, or else of its partial ones."""
    attributes = [line.split() for _, line in sections.get("UNITY_ATOM_ATTR", [])]
    formal = [parse_float(words[-1]) or 0.0 for words in attributes if words[0] == "charge"]
    total = float(np.sum(formal or partial_charges))
    if not (formal or partial_charges.any()) or not abs(total) < 1e6:
        return None
    return round(total) if abs(total - round(total)) <= _CHARGE_TOLERANCE else None


def _settle_charge(
    mol: Chem.Mol, positions: np.ndarray, stated: int | None, is_sybyl: bool, report: ReadReport
) -> tuple[Chem.Mol, int]:
    """Return the molecule and its total charge, with new bond orders if the file's do not fit."""
    from rdkit import Chem

    numbers = [atom.GetAtomicNum() for atom in mol.GetAtoms()]
    formal, is_metal = Chem.GetFormalCharge(mol), has_metal(numbers)
    missing = sum(atom.GetTotalNumHs() for atom in mol.GetAtoms())
    is_short = missing > 0
    is_sound = not is_short and (is_metal or (sum(numbers) - formal) % 2 == 0)
    # Force fields need no bond orders, and single bonds turn the oxygens of S=O into anions.
    if stated is None and formal < -1 and not (is_sybyl or is_metal):
        is_sound &= any(bond.GetBondTypeAsDouble() > 1 for bond in mol.GetBonds())
    if is_sound and stated in (None, formal):
        return mol, formal
    if not mol.GetNumBonds() and (stated or 1 in numbers):
        for atom in mol.GetAtoms():  # Ions and bare coordinates say nothing about valence.
            atom.SetNoImplicit(True)
            atom.SetFormalCharge(stated or 0 if len(numbers) == 1 else 0)
            atom.SetNumRadicalElectrons(0)
            atom.UpdatePropertyCache(strict=False)
        return mol, stated or 0
    # A radical's carbon need not be flat, if the partial charges show that nothing is missing.
    is_open = is_short and count_open_carbons(mol, positions) > (
        missing == 1 and stated is not None
    )
    if is_open or (is_short and 1 not in numbers and not stated):
        return mol, formal  # Its hydrogens took their charges with them.
    # With Sybyl's types the bond orders can be trusted, and so can a shortage of hydrogens.
    trusts_orders = is_sybyl and is_short and not stated
    wanted = (0, 1, -1, 2, -2) if stated is None else (stated,)
    if not (is_metal or trusts_orders) and (found := find_bond_orders(mol, wanted)):
        report.note("Bond orders and formal charges that did not fit a molecule were worked out.")
        if stated is None and Chem.GetFormalCharge(found):
            report.caution("Some molecules state no charge, and are read as the ions that fit.")
        return found, Chem.GetFormalCharge(found)
    charge = formal if stated is None else stated
    if not is_metal and (sum(numbers) - charge) % 2 and (radical := as_radical(mol, charge)):
        report.caution(
            "MOL2 states no spin. A molecule whose charge leaves it an odd number of electrons is "
            "read as a doublet: check that it does not lack a hydrogen instead."
        )
        return radical, charge
    if trusts_orders or charge == formal:
        return mol, formal
    if is_metal or (sum(numbers) - charge) % 2 == 0:
        report.caution(_CLASH.format("partial charges"))
        return mol, charge
    report.caution(_CLASH.format("types and bonds"))
    return mol, formal


def _build_graph(atoms: Lines, bonds: Lines, positions: np.ndarray, needs_bonds: bool) -> Chem.Mol:
    from rdkit import Chem

    mol = Chem.RWMol()
    bonded = {end for _, words in bonds for end in words[1:3]}
    if not bonds:
        is_near = find_nearest(positions)[0] < _LONGEST_ORGANIC_BOND
        bonded = {words[0] for _, words in compress(atoms, is_near)}
    index = {}
    for line, words in atoms:
        number = _element_of_type(words[5], words[1], words[0] in bonded)
        if number is None or words[0] in index:
            raise BadRecord(f"the atom {words[0]!r} repeats, or {words[5]!r} is no element", line)
        index[words[0]] = mol.AddAtom(Chem.Atom(number))
    for line, words in bonds:
        ends = [index.get(word) for word in words[1:3]]
        if len(words) < 4 or None in ends or ends[0] == ends[1] or words[3].lower() not in _BONDS:
            if needs_bonds:
                reason = "a bond needs an id, two atoms of the molecule and a type"
                raise BadRecord(reason + WITHOUT_BONDS, line)
        elif mol.GetBondBetweenAtoms(*ends) is None:
            mol.AddBond(*ends, getattr(Chem.BondType, _BONDS[words[3].lower()]))
    return mol


def _element_of_type(kind: str, name: str, bonded: bool) -> int | None:
    stem = kind.split(".")[0]
    symbol = stem.rstrip("+-0123456789")
    if symbol.upper() in _NO_ELEMENT:
        return None
    if "." in kind:
        return atomic_numbers.get(symbol.capitalize()) or element_of_first_letter(symbol)
    # Amber's MCPB.py numbers a metal's type from M1, and those of the atoms around it from Y1.
    if re.fullmatch("[MYZ][1-9]", kind) and not name.upper().startswith(kind[0] + kind[1]):
        return element_of_ion(name) if kind[0] == "M" else element_of_first_letter(name)
    is_ion = not bonded or stem.upper() in IONS or stem[-1:] in ("+", "-") or stem == "CU"
    if is_ion and (number := element_of_ion(stem)):
        return number
    if symbol[:2].capitalize() in TWO_LETTERS:
        symbol = symbol[:2].capitalize()
    return atomic_numbers.get(symbol, element_of_first_letter(symbol))


def _parse_with_rdkit(sections: Sections, graph: Chem.Mol) -> Chem.Mol | None:
    """Return RDKit's reading, which knows the charges of Sybyl's types, if it matches `graph`."""
    from rdkit import Chem, rdBase

    numbers = [atom.GetAtomicNum() for atom in graph.GetAtoms()]
    head = ["", f"{len(numbers)} {len(sections.get('BOND', []))}", "SMALL", "NO_CHARGES", ""]
    body = [[_SECTION + s, *(line for _, line in sections.get(s, []))] for s in ("ATOM", "BOND")]
    if 1 not in numbers or [words.split()[0] for words in body[0][1:]] != [
        str(n + 1) for n in range(len(numbers))
    ]:
        return None
    with rdBase.BlockLogs():
        try:
            block = "\n".join([_SECTION + "MOLECULE", *head, *body[0], *body[1], ""])
            mol = Chem.MolFromMol2Block(block, removeHs=False)
        except (ValueError, RuntimeError):
            return None
    if mol is None or [atom.GetAtomicNum() for atom in mol.GetAtoms()] != numbers:
        return None
    carbons = (atom for atom in mol.GetAtoms() if atom.GetAtomicNum() == 6)
    return (
        None if any(c.GetFormalCharge() < 0 or c.GetNumRadicalElectrons() for c in carbons) else mol
    )


MOL2 = Format(names=("mol2",), suffixes=("mol2",), read=_read)
