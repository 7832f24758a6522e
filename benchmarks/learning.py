"""Judges `mb.learn` against GFN2-xTB itself, run through ASE with none of molbatch's code.

    python benchmarks/learning.py --molecule paracetamol --parts forces torsion stability
    python benchmarks/learning.py --molecule paracetamol --parts picking --labels 200

The first learns for ten minutes and judges the model. The second compares picking with random
choice from the same kind of dynamics, at equal labels. References and runs are kept in the
results' folder, and a run that is there is judged and not repeated.
"""

from __future__ import annotations

import argparse
import json
import time
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import ase.io
import numpy as np
import torch
from ase import Atoms, units
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixInternals
from ase.md.langevin import Langevin
from ase.md.velocitydistribution import thermalize_momenta
from ase.optimize import BFGS
from rdkit import Chem
from rdkit.Chem import rdDistGeom, rdMolTransforms
from scipy import stats
from tblite.ase import TBLite

import molbatch as mb

RESULTS = Path(__file__).parent / "results" / "learning"
# Each has a SMILES, and the atoms of a torsion in it.
MOLECULES = {
    "paracetamol": ("CC(=O)Nc1ccc(O)cc1", (1, 3, 4, 5)),
    "methionine": ("CSCC[C@H](N)C(=O)O", (0, 1, 2, 3)),
    "ibuprofen": ("CC(C)Cc1ccc(cc1)[C@H](C)C(=O)O", (1, 3, 4, 5)),
}
# Acetic acid, benzene, pentane and methionine, for one model. It serves only to compare picking.
MIXTURE = ["CC(=O)O", "c1ccccc1", "CCCCC", MOLECULES["methionine"][0]]
ANGLES = range(0, 181, 15)
KCAL = units.kcal / units.mol


def embed(smiles: str, seed: int) -> Chem.Mol:
    molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
    rdDistGeom.EmbedMolecule(molecule, randomSeed=seed)
    return molecule


def with_xtb(molecule: Chem.Mol) -> Atoms:
    numbers = [atom.GetAtomicNum() for atom in molecule.GetAtoms()]
    atoms = Atoms(numbers, molecule.GetConformer().GetPositions())
    atoms.calc = TBLite(method="GFN2-xTB", verbosity=0)
    return atoms


def snapshot(atoms: Atoms) -> Atoms:
    frame = Atoms(atoms.numbers, atoms.positions)
    energy, forces = atoms.get_potential_energy(), atoms.get_forces(apply_constraint=False)
    frame.calc = SinglePointCalculator(frame, energy=energy, forces=forces)
    return frame


def run_reference_dynamics(smiles: str, seed: int, kelvin: float, frames: int) -> list[Atoms]:
    """Return frames, 25 fs apart, of Langevin dynamics from one conformer, after 0.25 ps."""
    atoms, rng = with_xtb(embed(smiles, 1000 + seed)), np.random.default_rng(seed)
    thermalize_momenta(atoms, kelvin, rng=rng)
    friction = 0.02 / units.fs
    md = Langevin(atoms, units.fs, temperature_K=kelvin, friction=friction, rng=rng, fixcm=False)
    md.run(250)
    return [snapshot(atoms) for _ in range(frames) if md.run(25)]


def run_reference_scan(smiles: str, torsion: tuple[int, ...]) -> list[Atoms]:
    frames = []
    for angle in ANGLES:
        molecule = embed(smiles, 1000)
        rdMolTransforms.SetDihedralDeg(molecule.GetConformer(), *torsion, angle)
        atoms = with_xtb(molecule)
        atoms.set_constraint(FixInternals(dihedrals_deg=[[angle, list(torsion)]]))
        BFGS(atoms, logfile=None).run(fmax=0.005, steps=500)
        frames.append(snapshot(atoms))
    return frames


def keep(path: Path, make) -> list[Atoms]:
    if not path.exists():
        ase.io.write(path, make())
    return ase.io.read(path, ":")


def judge_forces(model: mb.nn.Potential, frames: list[Atoms]) -> dict[str, float]:
    predicted = mb.pack(mb.predict(model, frames))
    errors = 1000 * (predicted["atoms", "predicted_forces"] - predicted["atoms", "forces"])
    lengths, expected = errors.norm(dim=1), 1000 * predicted["atoms", "predicted_uncertainties"]
    largest = mb.reduce(predicted, lengths, "max")
    return {
        "force MAE": float(errors.abs().mean()),
        "force RMSE": float(errors.square().mean().sqrt()),
        "99th percentile": float(lengths.quantile(0.99)),
        "energy MAE": 1000
        * float((predicted["predicted_energy"] - predicted["energy"]).abs().mean()),
        "rank, atoms": stats.spearmanr(expected, lengths).statistic,
        "rank, frames": stats.spearmanr(predicted["predicted_uncertainty"], largest).statistic,
        "error / uncertainty": float(lengths.mean() / expected.mean()),
    }


def judge_torsion(
    model: mb.nn.Potential, frames: list[Atoms], torsion: tuple[int, ...]
) -> dict[str, float]:
    """Relax each of xTB's points again under the model, so that both stay in one conformer."""
    starts = [Atoms(frame.numbers, frame.positions) for frame in frames]
    for atoms, angle in zip(starts, ANGLES, strict=True):
        atoms.set_constraint(FixInternals(dihedrals_deg=[[angle, list(torsion)]]))
    ours = mb.pack(mb.relax(model, starts, fmax=0.005))["energy"].numpy() / KCAL
    theirs = np.array([frame.get_potential_energy() for frame in frames]) / KCAL
    ours, theirs = ours - ours.min(), theirs - theirs.min()
    return {"barrier": theirs.max(), "largest torsion error": abs(ours - theirs).max()}


def judge_stability(
    model: mb.nn.Potential, smiles: list[str], kelvin: float, picoseconds: int, timestep: float
) -> dict[str, float]:
    """Return how many of 16 runs have all their bonds at the end of every 100 fs."""
    starts = mb.read(smiles, format="smiles", conformers=16 // len(smiles), embed_seed=1000)
    state, whole = mb.pack(starts), torch.ones(16, dtype=torch.bool)
    for _ in range(10 * picoseconds):
        steps = round(100 / timestep)
        state = mb.dynamics(model, state, steps, temperature=kelvin, timestep=timestep)
        whole &= state["intact"] & ~state["failed"]
    return {"whole runs": int(whole.sum())}


def learn_once(smiles: list[str], out: Path, **options: object) -> mb.nn.Potential:
    if (
        not (out / "report.json").exists()
        or json.loads((out / "report.json").read_bytes())["pending"]
    ):
        mb.learn(smiles, "xtb", out, overwrite=True, **options)
    return mb.load_model(out)


def pick_at_random(model: object, pool: mb.Batch, ordinary: object, count: int) -> torch.Tensor:
    return torch.randperm(pool.size, generator=torch.Generator().manual_seed(pool.size))[:count]


def show(title: str, figures: dict[str, float]) -> None:
    print(f"{title}: " + ", ".join(f"{name} {x:.3g}" for name, x in figures.items()), flush=True)


def compare_picking(smiles: list[str], folder: Path, labels: int, seeds: list[int]) -> None:
    def run_conformers() -> list[Atoms]:
        runs = [(one, seed) for one in smiles for seed in range(1, max(6 // len(smiles), 2) + 1)]
        return [frame for run in runs for frame in run_reference_dynamics(*run, 600, 25)]

    tests = {"conformers at 600 K": keep(folder / "600K.xyz", run_conformers)}
    if len(smiles) == 1:
        tests["500 K"] = keep_trajectory(smiles[0], folder)
    for seed in seeds:
        for how in ("picked", "random"):
            swap = mock.patch("molbatch.learning.picking.pick_frames", pick_at_random)
            with swap if how == "random" else nullcontext():
                out = folder / f"{how}-{labels}-{seed}"
                model = learn_once(smiles, out, labels=labels, seed=seed, progress=False)
            for name, frames in tests.items():
                show(f"{out.name}, {name}", judge_forces(model, frames))
            show(f"{out.name}, 2 ps at 1,000 K", judge_stability(model, smiles, 1000, 2, 1.0))


def keep_trajectory(smiles: str, folder: Path) -> list[Atoms]:
    return keep(folder / "500K.xyz", lambda: run_reference_dynamics(smiles, 0, 500, 120))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--molecule", choices=[*MOLECULES, "mixture"], default="paracetamol")
    parser.add_argument("--parts", nargs="*", default=["forces", "torsion", "stability"])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--labels", type=int, default=200)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--timestep", type=float, default=0.5, help="Of the stability runs, in fs.")
    parser.add_argument("--results", type=Path, default=RESULTS)
    given = parser.parse_args()
    warnings.simplefilter("ignore", mb.MolbatchWarning)
    folder = given.results / given.molecule
    folder.mkdir(parents=True, exist_ok=True)
    print("Forces are in meV/Å, energies in meV, and the torsion in kcal/mol.")
    if given.molecule == "mixture":
        return compare_picking(MIXTURE, folder, given.labels, given.seeds)
    smiles, torsion = MOLECULES[given.molecule]
    if "picking" in given.parts:
        compare_picking([smiles], folder, given.labels, given.seeds)
    for seed in given.seeds if {*given.parts} - {"picking"} else ():
        started, out = time.monotonic(), folder / f"minutes-{given.minutes:g}-{seed}"
        model = learn_once([smiles], out, minutes=given.minutes, seed=seed)
        print(f"{out.name} took {time.monotonic() - started:.0f} s.")
        if "forces" in given.parts:
            show("500 K", judge_forces(model, keep_trajectory(smiles, folder)))
        if "torsion" in given.parts:
            scan = keep(folder / "scan.xyz", lambda: run_reference_scan(smiles, torsion))
            show("Scan", judge_torsion(model, scan, torsion))
        if "stability" in given.parts:
            show("20 ps at 600 K", judge_stability(model, [smiles], 600, 20, given.timestep))


if __name__ == "__main__":
    main()
