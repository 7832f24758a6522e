"""RDKit's MMFF94 force field as an ASE calculator."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import Calculator, InputError, all_changes
from rdkit import Chem, rdBase
from rdkit.Chem import rdDetermineBonds, rdForceFieldHelpers

# The key in `atoms.info` of the RDKit molecule whose bonds and formal charges to use.
TOPOLOGY = "rdkit_molecule"
_KCAL_PER_MOL = units.kcal / units.mol
_NO_CUTOFF = 1e9  # Å


class MMFF(Calculator):
    """This calculator gives MMFF94 for the bonds in `atoms.info[TOPOLOGY]`."""

    implemented_properties = ["energy", "forces"]  # noqa: RUF012

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = all_changes,
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        assert self.atoms is not None
        energy, forces = compute_mmff(self.atoms.info[TOPOLOGY], self.atoms.positions)
        self.results = {"energy": energy, "forces": forces}


def compute_mmff(molecule: Chem.Mol, positions: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the energy in eV and the [n, 3] forces in eV/Å, at [n, 3] positions in Å."""
    molecule, conformer = Chem.Mol(molecule, quickCopy=True), Chem.Conformer(len(positions))
    conformer.SetPositions(np.ascontiguousarray(positions, dtype=np.float64))
    molecule.AddConformer(conformer)
    with rdBase.BlockLogs():
        properties = rdForceFieldHelpers.MMFFGetMoleculeProperties(molecule)
    if properties is None:
        raise InputError(f"MMFF94 has no parameters for {_smiles_of(molecule)}")
    # By default RDKit leaves out all forces between molecules.
    field = rdForceFieldHelpers.MMFFGetMoleculeForceField(
        molecule, properties, nonBondedThresh=_NO_CUTOFF, ignoreInterfragInteractions=False
    )
    energy = field.CalcEnergy() * _KCAL_PER_MOL
    return energy, -np.reshape(field.CalcGrad(), (-1, 3)) * _KCAL_PER_MOL


def settle_topology(atoms: Atoms, molecule: Chem.Mol, has_orders: bool) -> Chem.Mol:
    """Return a closed-shell molecule with the charge of `atoms`, or raise `InputError`.

    Args:
        molecule: The atoms at their positions. If it has no bonds, they are perceived.
        has_orders: Whether its bond orders and formal charges are known.
    """
    charge, multiplicity = atoms.info.get("charge"), atoms.info.get("multiplicity", 1)
    if atoms.pbc.any():
        raise InputError("MMFF94 takes no periodic structure")
    if multiplicity != 1:
        raise InputError(f"MMFF94 is for closed shells, not for multiplicity {multiplicity:g}")
    molecule, total = Chem.RWMol(molecule), round(charge or 0)
    try:
        with rdBase.BlockLogs():
            if not has_orders and len(atoms) == 1:
                molecule.GetAtomWithIdx(0).SetFormalCharge(total)
            elif not has_orders:
                if not molecule.GetNumBonds():
                    rdDetermineBonds.DetermineConnectivity(molecule)
                rdDetermineBonds.DetermineBondOrders(molecule, charge=total, embedChiral=False)
            for atom in molecule.GetAtoms():
                atom.SetNoImplicit(True)
            Chem.SanitizeMol(molecule)
    except (ValueError, RuntimeError, IndexError) as error:
        raise InputError(
            f"MMFF94 needs bonds, and RDKit finds no valid ones at charge {total} ({error}). "
            "Give the right charge, or bonds as in SMILES or an SDF file"
        ) from error
    if any(a.GetNumRadicalElectrons() or a.GetTotalNumHs() for a in molecule.GetAtoms()):
        raise InputError(
            f"MMFF94 is for closed shells with all their hydrogens, not for {_smiles_of(molecule)}"
        )
    if (
        abs((formal := Chem.GetFormalCharge(molecule)) - (charge or 0)) > 1e-3
        and charge is not None
    ):
        raise InputError(f"its charge is {charge:g}, but its formal charges add up to {formal}")
    return molecule.GetMol()


def _smiles_of(molecule: Chem.Mol) -> str:
    return Chem.MolToSmiles(Chem.RemoveHs(molecule, sanitize=False))
