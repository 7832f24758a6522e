"""`molbatch demo`: the whole road on molecules that RDKit makes on the spot."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from rdkit import Chem
from rdkit.Chem import rdDistGeom, rdForceFieldHelpers
from tensordict import LazyStackedTensorDict

from molbatch import ragged
from molbatch.data.labelling.mmff import compute_mmff
from molbatch.io.objects import stack
from molbatch.io.write import write
from molbatch.keys import FORCES, POSITIONS
from molbatch.training.evaluate import evaluate
from molbatch.training.run_folder import RunFolder
from molbatch.training.settings import TrainSettings
from molbatch.training.train import train_since

SEEN = """
    O N C CO CN CC C=O C=C CCO COC CCN CNC CCC CC=O CC=C OCCO NCCO CC(C)O CC(C)=O CC(=O)O CC(N)=O
    COC=O CCCC CC(C)C CN(C)C CCOCC CCCCO CCCCN CC=CC CC(=O)OC CNC(C)=O NCC(=O)O CCC(C)=O C1CCOC1
    C1CCNC1 C1CCCCC1 c1ccccc1 Cc1ccccc1 Oc1ccccc1 COCCN
""".split()  # noqa: SIM905
UNSEEN = "CCCO CCNC CCC=O CCC(=O)O CCOC(C)=O C1CCOCC1 CCc1ccccc1 CC(C)CCN".split()  # noqa: SIM905
CONFORMERS = 10
DISTORTION = 0.04  # Å, in each coordinate.
# Kept for the demo's own use, beside the files of its run.
TRAINING_FILE, UNSEEN_FILE, PLOT = "demo_training.xyz", "demo_unseen.xyz", "parity_unseen.png"


def run_demo(started: float, out: Path | None, minutes: float, overwrite: bool) -> None:
    """Make data, show the layouts, train and evaluate, all within about `minutes` of `started`."""
    TrainSettings.of({"minutes": minutes})
    out = out or _find_free_folder()
    RunFolder(out).require_free(overwrite)
    seen, unseen = make_conformers(SEEN, seed=1), make_conformers(UNSEEN, seed=2)
    counts = ragged.counts(seen)
    print(
        f"1. Data\nRDKit made {len(seen) + len(unseen)} distorted conformers of "
        f"{len(SEEN) + len(UNSEEN)} molecules, with {counts.min()} to {counts.max()} atoms.\n"
        "Their energies and forces come from the MMFF94 force field, not from quantum chemistry.\n"
        f"{len(UNSEEN)} of the molecules are kept out of training.\n"
    )
    write(out / TRAINING_FILE, seen, overwrite=overwrite)
    write(out / UNSEEN_FILE, unseen, overwrite=overwrite)
    print(f"2. One batch in three layouts\n{_show_layouts(seen)}\n\n3. Training", flush=True)

    # The last step below needs a moment too.
    settings = {"minutes": max(minutes - 2 / 60, minutes / 2), "cutoff": 4.0}
    model = train_since(started, {"data": seen}, out, None, False, overwrite, settings)

    metrics = evaluate(model, unseen, plot=out / PLOT)
    forces = 1000 * ragged.pack(unseen).column(FORCES)
    rows = {
        "this model": (metrics["forces"]["mae"], metrics["forces"]["rmse"]),
        "predicting zero force": (forces.abs().mean(), forces.square().mean().sqrt()),
    }
    print(f"\n4. Errors on the {len(UNSEEN)} molecules that the model never saw\n{metrics}\n")
    print(f"{'force error in meV/Å':<24}{'MAE':>8}{'RMSE':>8}")
    for name, (mae, rmse) in rows.items():
        print(f"{name:<24}{mae:8.1f}{rmse:8.1f}")
    print(f"\nModel:        {RunFolder(out).model}\nParity plot:  {out / PLOT}")
    print(f"Next, try:    molbatch evaluate {out} {out / UNSEEN_FILE} --group-by name")


def make_conformers(
    smiles: Sequence[str], seed: int, conformers: int = CONFORMERS
) -> LazyStackedTensorDict:
    """Return relaxed and then distorted conformers, with MMFF94's energies and forces."""
    rng, frames = np.random.default_rng(seed), []
    for name in smiles:
        molecule = Chem.AddHs(Chem.MolFromSmiles(name))
        rdDistGeom.EmbedMultipleConfs(molecule, conformers, randomSeed=seed)
        rdForceFieldHelpers.MMFFOptimizeMoleculeConfs(molecule, maxIters=50)
        numbers = torch.tensor([atom.GetAtomicNum() for atom in molecule.GetAtoms()])
        for conformer in molecule.GetConformers():
            positions = conformer.GetPositions() + rng.normal(0, DISTORTION, (len(numbers), 3))
            energy, forces = compute_mmff(molecule, positions)
            atoms = {"numbers": numbers, "positions": positions, "forces": forces}
            frames.append({"name": name, "energy": np.float64(energy), "atoms": atoms})
    return stack(frames)


def _show_layouts(molecules: LazyStackedTensorDict) -> str:
    lazy = ragged.select(molecules, [SEEN.index(name) * CONFORMERS for name in ("O", "CO", "N")])
    nested, padded = ragged.densify(lazy), ragged.pad(lazy)

    def shape(tensor: torch.Tensor) -> str:
        return f"[{', '.join(map(str, tensor.shape))}]"

    def beside(*grids: torch.Tensor) -> str:
        rows = zip(*(grid.long().tolist() for grid in grids), strict=True)
        return "\n".join("          " + "   ".join(map(str, row)) for row in rows)

    key, counts = POSITIONS, ragged.counts(nested).tolist()
    return (
        'Water, methanol and ammonia. x["atoms", "positions"] is:\n'
        f"  lazy    a list of {', '.join(map(shape, lazy[key]))}\n"
        f"  nested  one jagged tensor {shape(nested[key])}, with j = {counts}\n"
        f"  padded  one dense tensor {shape(padded[key])}, with\n"
        f"          {'atomic numbers':<21}{'mask':<21}batch ids\n"
        + beside(*(padded["atoms", name] for name in ("numbers", "mask", "batch")))
    )


def _find_free_folder() -> Path:
    names = (Path("molbatch-demo" if n == 1 else f"molbatch-demo-{n}") for n in itertools.count(1))
    return next(name for name in names if not name.exists())
