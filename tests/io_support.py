"""Small structures and files for the tests of reading and writing."""

import warnings

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from rdkit import Chem
from rdkit.Chem import rdDistGeom

import molbatch as mb
from molbatch.io.read import read_packed
from molbatch.io.report import ReadReport
from molbatch.options import ReadOptions

WITH_FORCES = "Properties=species:S:1:pos:R:3:forces:R:3"
CUBE = 'Lattice="2 0 0 0 2 0 0 0 2"'


def packed(source, **options):
    return reported(source, **options)[0]


def reported(source, **options):
    report = ReadReport()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mb.MolbatchWarning)
        return read_packed(source, ReadOptions.of(**options), report), report


def saved(folder, content, name="data.xyz"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def frame(comment="", atoms=("H 0.0 0.0 0.0", "Cl 0.0 0.0 1.25")):
    return "\n".join([str(len(atoms)), comment, *atoms, ""])


def labelled(energy):
    atoms = ("H 0.0 0.0 0.0 0.0 0.0 -0.5", f"Cl 0.0 0.0 1.25 0.0 0.0 {energy}")
    return frame(f"{WITH_FORCES} energy={energy}", atoms)


def structures(count=5):
    """Molecules and crystals by turns, with labels, info and arrays."""
    rng, found = np.random.default_rng(0), []
    for n in range(count):
        size, periodic = 2 + n % 4, bool(n % 2)
        atoms = Atoms(rng.choice([1, 6, 8, 17], size), rng.normal(size=(size, 3)) * 2)
        results = {"energy": rng.normal() * 100, "forces": rng.normal(size=(size, 3))}
        if periodic:
            atoms.cell, atoms.pbc = np.eye(3) * 6 + rng.normal(size=(3, 3)), True
            results["stress"] = rng.normal(size=6)
        atoms.info.update(config_type=f"kind {n}", step=n)
        atoms.arrays["weights"] = rng.normal(size=size)
        atoms.calc = SinglePointCalculator(atoms, **results)
        found.append(atoms)
    return found


def embedded(smiles, **properties):
    mol = Chem.AddHs(Chem.MolFromSmiles(smiles))
    rdDistGeom.EmbedMolecule(mol, randomSeed=1)
    for name, value in properties.items():
        mol.SetProp(name, str(value))
    return mol


def sdf_text(*mols):
    return "".join(Chem.SDWriter.GetText(mol) for mol in mols)


def smiles_of(mol):
    return Chem.MolToSmiles(Chem.RemoveHs(mol))
