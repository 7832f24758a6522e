"""What a molecule's bonds imply: missing hydrogens, formal charges and unpaired electrons.

RDKit is slow to import, so only the functions that use it import it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from molbatch.io.electronic_state import CHARGE_NAMES, MULTIPLICITY_NAMES, SPIN_NAMES
from molbatch.io.parsing import Spelled
from molbatch.io.records import Record
from molbatch.io.report import ReadReport
from molbatch.keys import MULTIPLICITY, NUMBERS

if TYPE_CHECKING:
    from rdkit import Chem

WITHOUT_BONDS = "; bonds=False (--no-bonds) may read its atoms alone"
RADICALS = ("atoms", "radical_electrons")
_NON_METALS = {0, 1, 2, 5, 6, 7, 8, 9, 10, 14, 15, 16, 17, 18, 33, 34, 35, 36, 52, 53, 54}
_MOST_TRIES = 2000  # The search for bond orders is exponential in the worst case.


def has_metal(numbers: Iterable[int]) -> bool:
    """Return whether any atomic number is a metal's, for which valences say little."""
    return not _NON_METALS.issuperset(numbers)


def add_multiplicity(record: Record, report: ReadReport, stated: Sequence[int] = ()) -> None:
    """Give a radical its multiplicity, unless a field of the record states one.

    Args:
        record: A molecule with the fields of its graph.
        report: Is told where the spins of several electrons are taken to be parallel.
        stated: The unpaired electrons of each atom that the file calls a radical. Without any,
            only a single open valence counts: several come from missing bonds or bond orders.
    """
    fields = record.fields
    if not stated:
        if fields[RADICALS].sum() != 1 or not record.counts["bonds"]:
            return
        charges = [fields[key] for key in fields if key[0].lower() in CHARGE_NAMES]
        formal = fields["atoms", "formal_charges"].sum()
        is_other = any(np.any(getattr(charge, "value", charge) != formal) for charge in charges)
        if is_other or has_metal(fields[NUMBERS].tolist()):
            return
    names = MULTIPLICITY_NAMES | SPIN_NAMES
    own = [key for key in fields if len(key) == 1 and key[0].lower() in names]
    if any(not isinstance(fields[key], Spelled) or fields[key].value is not None for key in own):
        return
    unpaired = sum(stated) if stated else 1
    if unpaired > 1 and len(stated) > 1:
        report.caution(
            "Where a molecule has several radical electrons, their spins are taken to be parallel. "
            "For another state, give it a property or column 'multiplicity'."
        )
    fields[MULTIPLICITY] = unpaired + 1


def count_open_carbons(mol: Chem.Mol, positions: np.ndarray) -> int:
    """Count the carbons whose angles leave room for a hydrogen, whatever their bonds' orders."""
    carbons = (atom for atom in mol.GetAtoms() if atom.GetAtomicNum() == 6)
    return sum(
        not _is_saturated(positions[[n.GetIdx() for n in c.GetNeighbors()]] - positions[c.GetIdx()])
        for c in carbons
    )


def _is_saturated(arms: np.ndarray) -> bool:
    """Return whether a carbon with these [k, 3] bond vectors has no room for a hydrogen."""
    lengths = np.linalg.norm(arms, axis=1)
    if len(arms) not in (2, 3):
        return len(arms) > 3 or (len(arms) == 1 and lengths[0] < 1.18)
    units = arms / np.maximum(lengths, 1e-9)[:, None]
    cosines = (units @ units.T)[np.triu_indices(len(arms), 1)]
    return bool(np.degrees(np.arccos(cosines.clip(-1, 1))).sum() > (160 if len(arms) == 2 else 342))


def assign_charges(mol: Chem.Mol) -> Chem.Mol:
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


def find_bond_orders(graph: Chem.Mol, charges: Iterable[int]) -> Chem.Mol | None:
    """Return the closed-shell molecule with these links and the first total charge that fits."""
    from rdkit import Chem, rdBase
    from rdkit.Chem import rdDetermineBonds

    electrons = sum(atom.GetAtomicNum() for atom in graph.GetAtoms())
    for charge in (charge for charge in charges if (electrons - charge) % 2 == 0):
        mol = Chem.RWMol()
        for atom in graph.GetAtoms():
            mol.GetAtomWithIdx(mol.AddAtom(Chem.Atom(atom.GetAtomicNum()))).SetNoImplicit(True)
        for bond in graph.GetBonds():
            mol.AddBond(bond.GetBeginAtomIdx(), bond.GetEndAtomIdx(), Chem.BondType.SINGLE)
        with rdBase.BlockLogs(), suppress(ValueError, RuntimeError, IndexError):
            rdDetermineBonds.DetermineBondOrders(
                mol, charge, embedChiral=False, maxIterations=_MOST_TRIES
            )
            Chem.SanitizeMol(mol)
            carbons = [a.GetFormalCharge() for a in mol.GetAtoms() if a.GetAtomicNum() == 6]
            is_closed = not any(atom.GetNumRadicalElectrons() for atom in mol.GetAtoms())
            if is_closed and Chem.GetFormalCharge(mol) == charge and not any(carbons):
                return mol.GetMol()
    return None


def as_radical(mol: Chem.Mol, charge: int) -> Chem.Mol | None:
    """Return the molecule with one unpaired electron, if that gives it this total charge."""
    from rdkit import Chem

    mol, excess = Chem.Mol(mol), charge - Chem.GetFormalCharge(mol)
    short = [atom for atom in mol.GetAtoms() if atom.GetTotalNumHs()]
    places = short or [atom for atom in mol.GetAtoms() if atom.GetFormalCharge() == -excess != 0]
    if not places or (short and (excess or sum(atom.GetTotalNumHs() for atom in short) > 1)):
        return None
    places[0].SetFormalCharge(places[0].GetFormalCharge() + excess)
    places[0].SetNoImplicit(True)
    places[0].SetNumRadicalElectrons(1)
    mol.UpdatePropertyCache(strict=False)
    return mol
