"""Time a relaxed torsion scan beside ASE's constrained optimisations, one by one.

    python benchmarks/scanning.py MODEL [SMILES] [--atoms I J K L]

Both use the same model and fmax, and start each point from the same geometry: MMFF's minimum, with
one side of the bond turned. The default is the torsion between paracetamol's amide and its ring.
"""

import argparse
import statistics
import time

import numpy as np
from ase import Atoms, optimize
from ase.constraints import FixInternals
from harness import Report
from rdkit import Chem
from rdkit.Chem import AllChem

import molbatch as mb

PARACETAMOL = "CC(=O)Nc1ccc(O)cc1"
# The first of these that the molecule has is scanned.
TORSIONS = ["C(=O)-N-!@c:c", "[!#1]~[!D1]-&!@[!D1]~[!#1]", "*~[!D1]-&!@[!D1]~*"]
MAX_STEPS = 1000


def embed(smiles: str) -> Chem.Mol:
    mol = Chem.AddHs(Chem.MolFromSmiles(smiles))
    AllChem.EmbedMolecule(mol, randomSeed=0)
    AllChem.MMFFOptimizeMolecule(mol, maxIters=2000)
    return mol


def find_torsion(mol: Chem.Mol) -> list[int]:
    match = next(filter(None, (mol.GetSubstructMatch(Chem.MolFromSmarts(s)) for s in TORSIONS)))
    return [match[0], *match[-3:]]


def scan_with_ase(
    calculator: mb.Calculator, mol: Chem.Mol, options: argparse.Namespace, values: range
) -> tuple[np.ndarray, list[int], list[bool]]:
    energies, steps, converged = [], [], []
    for value in values:
        turned = Chem.Mol(mol)
        AllChem.SetDihedralDeg(turned.GetConformer(), *options.atoms, float(value))
        numbers = [atom.GetAtomicNum() for atom in mol.GetAtoms()]
        atoms = Atoms(numbers, turned.GetConformer().GetPositions(), calculator=calculator)
        atoms.info["charge"] = Chem.GetFormalCharge(mol)
        atoms.set_constraint(FixInternals(dihedrals_deg=[[value, options.atoms]]))
        optimizer = getattr(optimize, options.ase_optimizer)(atoms, logfile=None)
        converged.append(optimizer.run(options.fmax, MAX_STEPS))
        energies.append(atoms.get_potential_energy())
        steps.append(optimizer.nsteps)
    return np.array(energies), steps, converged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model file, or a training run's folder")
    parser.add_argument("smiles", nargs="?", default=PARACETAMOL)
    parser.add_argument("--atoms", type=int, nargs=4, help="the dihedral, in the SMILES's order")
    parser.add_argument("--fmax", type=float, default=0.001)
    parser.add_argument("--spacing", type=int, default=15, help="degrees between the points")
    parser.add_argument("--ase-optimizer", default="BFGS", choices=["BFGS", "LBFGS"])
    parser.add_argument("--rounds", type=int, default=3)
    report = Report(None, parser)
    options, model = report.options, mb.load_model(report.options.model)
    mol, values = embed(options.smiles), range(0, 360, options.spacing)
    options.atoms = options.atoms or find_torsion(mol)
    calculator = mb.Calculator(model)
    mb.scan(model, mol, options.atoms, values[:2], options.fmax, max_steps=MAX_STEPS)
    scan_with_ase(calculator, mol, options, values[:1])

    ours, theirs = [], []
    for _ in range(options.rounds):  # The two take turns, so that noise hits both alike.
        start = time.perf_counter()
        points = mb.scan(model, mol, options.atoms, values, options.fmax, max_steps=MAX_STEPS)
        ours.append(time.perf_counter() - start)
        start = time.perf_counter()
        energies, steps, converged = scan_with_ase(calculator, mol, options, values)
        theirs.append(time.perf_counter() - start)

    task, rival = f"scan {len(values)} points of {options.atoms}", f"ASE {options.ase_optimizer}"
    ours_time, theirs_time = statistics.median(ours), statistics.median(theirs)
    differences = 1e3 * (points["energy"].numpy() - energies)
    report.figure(f"{task}: molbatch", ours_time, "s")
    report.figure(f"{task}: {rival}", theirs_time, "s")
    report.figure(f"{task}: speed-up over {rival}", theirs_time / ours_time, "×")
    report.figure("largest difference in energy", abs(differences).max(), "meV")
    report.figure("mean energy, molbatch less ASE", differences.mean(), "meV")
    report.figure("mean steps: molbatch", points["steps"].double().mean().item())
    report.figure(f"mean steps: {rival}", np.mean(steps))
    report.figure("points converged: molbatch", points["converged"].sum().item())
    report.figure(f"points converged: {rival}", sum(converged))


if __name__ == "__main__":
    main()
