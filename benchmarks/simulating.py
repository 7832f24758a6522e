"""Time relaxation beside ASE's L-BFGS, and check that molecules stay whole in long dynamics.

    sets=$MOLBATCH_DATA/sets
    molbatch train $sets/ethanol_methanol/train_eth_meth.xyz --out alcohols --minutes 1
    molbatch train $sets/acac/train_300K.xyz --out acac --minutes 5
    python benchmarks/simulating.py --relax-model alcohols --all --md-model acac

With no model, it trains one for 20 seconds and runs the relaxation alone.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from ase.data import covalent_radii
from ase.optimize import LBFGS
from harness import Report, public_data

import molbatch as mb

FRAMES, FMAX, MAX_STEPS = 500, 0.05, 500
RUNS, KELVIN, TIMESTEP = 16, 600, 0.5
# A run is whole while no bond strays this far, in Å, from its mean length in the training data:
# the criterion of Fu et al., "Forces are not enough", arXiv:2210.07237.
STRAY = 0.5


def spread_over(path: Path, count: int) -> mb.Batch:
    data = mb.Dataset(path)
    return data.gather(np.linspace(0, len(data) - 1, count).round().astype(int))


def relaxation(report: Report, model: mb.nn.Potential) -> None:
    frames = spread_over(public_data() / "sets/ethanol_methanol/test_eth_meth.xyz", FRAMES)
    structures, calculator = mb.to_ase(frames), mb.Calculator(model)
    mb.relax(model, frames[:8], FMAX)
    calculator.get_forces(structures[0])
    ours, theirs, energies, steps, converged = [], 0.0, [], [], []
    sample = np.arange(0, FRAMES, 1 if report.options.all else 5)
    # The two take turns, so that noise hits both alike.
    for part in np.array_split(sample, 3):
        start = time.perf_counter()
        relaxed = mb.relax(model, frames, FMAX, max_steps=MAX_STEPS)
        ours.append(time.perf_counter() - start)
        start = time.perf_counter()
        for atoms in (structures[place] for place in part):
            atoms.calc = calculator
            optimizer = LBFGS(atoms, logfile=None)
            converged.append(optimizer.run(FMAX, MAX_STEPS))
            energies.append(atoms.get_potential_energy())
            steps.append(optimizer.nsteps)
        theirs += time.perf_counter() - start
    task, theirs = f"relax {FRAMES} frames", theirs * FRAMES / len(sample)
    scaled = "" if report.options.all else f", scaled from {len(sample)}"
    report.figure(f"{task}: molbatch", float(np.median(ours)), "s")
    report.figure(f"{task}: ASE L-BFGS{scaled}", theirs, "s")
    report.figure(f"{task}: speed-up over ASE L-BFGS", theirs / np.median(ours), "×")
    report.figure(f"{task}: converged", int(relaxed["converged"].sum()))
    task, relaxed = f"the {len(sample)} that both relaxed", relaxed[sample]
    report.figure(f"{task}: converged, ASE", int(sum(converged)))
    report.figure(f"{task}: mean steps, molbatch", float(relaxed["steps"].double().mean()))
    report.figure(f"{task}: mean steps, ASE", float(np.mean(steps)))
    gaps = 1e3 * (relaxed["energy"].numpy() - energies)
    report.figure(f"{task}: median energy above ASE's", float(np.median(gaps)), "meV")
    report.figure(f"{task}: more than 5 meV below ASE's", int((gaps < -5).sum()))
    report.figure(f"{task}: more than 5 meV above ASE's", int((gaps > 5).sum()))


def distances(frames: mb.Batch) -> torch.Tensor:
    """Return the [B, n, n] distances in Å between the atoms in each frame of one molecule."""
    positions = frames["atoms", "positions"].view(len(frames), -1, 3)
    return torch.cdist(positions, positions)


def stability(report: Report, model: mb.nn.Potential, picoseconds: float, folder: Path) -> None:
    acac = public_data() / "sets/acac"
    training = mb.pack(mb.read(acac / "train_300K.xyz"))
    numbers, seen = training[0]["atoms", "numbers"], distances(training)
    radii, lengths = torch.from_numpy(covalent_radii)[numbers], seen.mean(0)
    # The enol's proton hops between the oxygens, which breaks nothing: it must stay on either.
    oxygens = (numbers == 8).nonzero().squeeze(1)
    to_oxygen = seen[:, :, oxygens].amin(2).mean(0).masked_fill(numbers != 1, torch.inf)
    proton = int(to_oxygen.argmin())
    bonds = (lengths < 1.2 * (radii + radii[:, None])).triu(1)
    bonds[proton] = bonds[:, proton] = False

    steps, path = round(1e3 * picoseconds / TIMESTEP), folder / "runs.store"
    first = spread_over(acac / "test_MD_300K.xyz", RUNS)
    assert (first["atoms", "numbers"].view(RUNS, -1) == numbers).all()
    start = time.perf_counter()
    mb.dynamics(
        model, first, steps, temperature=KELVIN, timestep=TIMESTEP, trajectory=path, progress=True
    )
    took = time.perf_counter() - start
    frames = mb.Dataset(path)
    frames = frames.gather(np.arange(len(frames)))
    found = distances(frames)
    stray = (found - lengths)[:, bonds].abs().amax(1)
    stray = stray.maximum((found[:, proton, oxygens].amin(1) - to_oxygen[proton]).abs())
    broken = frames["failed"] | ~(stray < STRAY)
    task = f"{RUNS} runs of {picoseconds:g} ps at {KELVIN} K"
    report.figure(f"{task}: whole throughout", RUNS - len(frames["replica"][broken].unique()))
    if broken.any():
        report.figure(f"{task}: first break", float(frames["time"][broken].min()) / 1e3, "ps")
    report.figure(f"{task}: furthest that a bond strayed", float(stray.max()), "Å")
    settled = frames["kinetic_temperature"][frames["step"] >= steps // 2]
    report.figure(f"{task}: temperature in the second half", float(settled.mean()), "K")
    report.figure(f"{task}: time a step", 1e3 * took / steps, "ms")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--relax-model", type=Path, help="a model trained on ethanol_methanol")
    parser.add_argument("--all", action="store_true", help="give ASE every frame, not a fifth")
    parser.add_argument("--md-model", type=Path, help="a model trained on acac: run the dynamics")
    parser.add_argument("--picoseconds", type=float, default=20.0, help="the length of each run")
    report = Report(__doc__, parser)
    options = report.options
    with tempfile.TemporaryDirectory() as folder:
        if options.relax_model:
            relaxation(report, mb.load_model(options.relax_model))
        elif not options.md_model:
            data = public_data() / "sets/ethanol_methanol/train_eth_meth.xyz"
            relaxation(report, mb.train(data, Path(folder), minutes=1 / 3, progress=False))
        if options.md_model:
            stability(report, mb.load_model(options.md_model), options.picoseconds, Path(folder))


if __name__ == "__main__":
    main()
