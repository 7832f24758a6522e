"""Tripos MOL2, with Sybyl, Amber or GAFF atom types.

RDKit is slow to import, so only the functions that use it import it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from ase.data import atomic_numbers

from molbatch.io.formats import Format
from molbatch.io.parsing import parse_float
from molbatch.io.records import BadRecord, Placed, Record, Records, in_chunks
from molbatch.io.streams import Entry
from molbatch.keys import NAME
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
# Force fields' types start with their element's letter ("ca", "NA", "os"), except for these.
_TWO_LETTERS = ("Cl", "Br", "Si", "Se", "Fe", "Zn", "Mg", "Mn", "Li", "Al")


def _read(entry: Entry, options: ReadOptions, span: None) -> Iterator[Records]:
    return in_chunks(entry.name, _read_molecules(entry))


def _read_molecules(entry: Entry) -> Iterator[Placed]:
    for number, (line, sections) in enumerate(_split_molecules(entry), 1):
        try:
            yield Placed(_parse_molecule(sections), number, line)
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


def _parse_molecule(sections: Sections) -> Record:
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
    mol = _build_graph(atoms, bonds)
    mol = _parse_with_rdkit(sections, mol) or _assign_charges(mol)
    mol.RemoveAllConformers()
    conformer = Chem.Conformer(len(values))
    conformer.SetPositions(np.ascontiguousarray(values[:, :3]))
    # MOL2 does not say whether it is 2D: flat and without hydrogens is taken for a drawing.
    conformer.Set3D(any(atom.GetAtomicNum() == 1 for atom in mol.GetAtoms()))
    mol.AddConformer(conformer)
    record = from_mol(mol, {})
    for name, column in (("names", 1), ("types", 5)):
        record.fields["atoms", name] = np.array([words[column] for _, words in atoms], dtype=object)
    if values.shape[1] == 4 and "NO_CHARGES" not in header:
        record.fields["atoms", "partial_charges"] = values[:, 3]
    if header[0]:
        record.fields[NAME] = header[0]
    return record


def _build_graph(
    atoms: list[tuple[int, list[str]]], bonds: list[tuple[int, list[str]]]
) -> Chem.Mol:
    from rdkit import Chem

    mol = Chem.RWMol()
    bonded = {end for _, words in bonds for end in words[1:3]}
    index = {}
    for line, words in atoms:
        number = _element_of_type(words[5], words[0] in bonded)
        if number is None or words[0] in index:
            raise BadRecord(f"the atom {words[0]!r} repeats, or {words[5]!r} is no element", line)
        index[words[0]] = mol.AddAtom(Chem.Atom(number))
    for line, words in bonds:
        ends = [index.get(word) for word in words[1:3]]
        if len(words) < 4 or None in ends or ends[0] == ends[1] or words[3].lower() not in _BONDS:
            raise BadRecord("a bond needs an id, two atoms of the molecule and a type", line)
        if mol.GetBondBetweenAtoms(*ends) is None:
            mol.AddBond(*ends, getattr(Chem.BondType, _BONDS[words[3].lower()]))
    return mol


def _element_of_type(kind: str, bonded: bool) -> int | None:
    symbol = kind.split(".")[0].rstrip("+-0123456789")
    if "." in kind or not bonded or symbol.capitalize() in _TWO_LETTERS:
        symbol = symbol.capitalize()
    if symbol in atomic_numbers:
        return atomic_numbers[symbol]
    organic = symbol[:1].upper() in [*"HCNOFPSI"]
    return atomic_numbers[symbol[0].upper()] if organic else None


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


def _assign_charges(mol: Chem.Mol) -> Chem.Mol:
    """Work out formal charges from valences, where the atom types do not give them."""
    from rdkit import Chem, rdBase

    Chem.FastFindRings(mol)
    for atom in mol.GetAtoms():
        # Carboxylates and guanidines come as "aromatic" bonds outside any ring.
        spread = [b for b in atom.GetBonds() if b.GetBondTypeAsDouble() == 1.5 and not b.IsInRing()]
        for n, bond in enumerate(spread if len(spread) > 1 else []):
            bond.SetBondType(Chem.BondType.SINGLE if n else Chem.BondType.DOUBLE)
            for part in (bond, bond.GetBeginAtom(), bond.GetEndAtom()):
                part.SetIsAromatic(False)
    for atom in mol.GetAtoms():
        orders = [bond.GetBondTypeAsDouble() for bond in atom.GetBonds()]
        if atom.GetAtomicNum() == 7 and sum(orders) == 4 and 1.5 not in orders:
            atom.SetFormalCharge(1)
    mol.UpdatePropertyCache(strict=False)
    short = [atom for atom in mol.GetAtoms() if atom.GetNumImplicitHs()]
    has_hydrogens = any(atom.GetAtomicNum() == 1 for atom in mol.GetAtoms())
    if has_hydrogens and all(a.GetAtomicNum() != 6 and a.GetNumImplicitHs() == 1 for a in short):
        for atom in short:
            atom.SetFormalCharge(-1)
    checked = Chem.Mol(mol)
    with rdBase.BlockLogs():
        failed = Chem.SanitizeMol(checked, catchErrors=True)
    mol.UpdatePropertyCache(strict=False)
    return mol if failed else checked


MOL2 = Format(names=("mol2",), suffixes=("mol2",), read=_read)
