"""Count what the default model asks of a GPU, on the tests' stand-in for one.

    python benchmarks/launches.py

Each figure is the difference between a longer and a shorter run, or a larger and a smaller one, so
that it leaves out what happens once. The structures are diamond, and no data is needed.
"""

import sys
from pathlib import Path

import torch
from ase.build import bulk
from ase.calculators.morse import MorsePotential
from harness import Report

import molbatch as mb

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from stand_in import stand_in

CUTOFF = 5.0


def diamond(cells=1, seed=0, noise=0.03):
    atoms = bulk("C", cubic=True) * (cells, 1, 1)
    atoms.rattle(noise, seed=seed)
    return atoms


def train(gpu, steps, device=None):
    """Return a model that has seen energies and forces, and its counts in the training loop."""
    frames = [diamond(seed=seed, noise=0.08) for seed in range(8)]
    for atoms in frames:
        springs = MorsePotential(epsilon=3.7, r0=1.545, rho0=3.0, rcut1=1.3, rcut2=1.4)
        atoms.info["energy"] = springs.get_potential_energy(atoms)
        atoms.arrays["forces"] = springs.get_forces(atoms)
    with gpu.count() as counts:
        model = mb.train(
            mb.stack(frames), None, steps=steps, batch_size=2, validation_size=0, cutoff=CUTOFF,
            validate_every=10**6, device=device or str(gpu.device), progress=False,
        )  # fmt: skip
    return model, counts


def count_training(gpu, short, long):
    """Return the launches and the host reads of a training step."""
    train(gpu, 1)  # Kernels are checked at their first use.
    return _per_step([train(gpu, steps)[1] for steps in (short, long)], long - short)


def count_dynamics(gpu, model, short, long):
    """Return the launches and the host reads of a step of Langevin dynamics."""
    runs = []
    for steps in (1, short, long):
        with gpu.count() as counts:
            mb.dynamics(model, diamond(), steps, temperature=300)
        runs.append(counts)
    return _per_step(runs[1:], long - short)


def measure_memory(gpu, model, training):
    """Return the bytes a pair that forces take, or the gradient of a loss on them."""
    peaks, pairs = [], []
    for cells in (1, 2, 4):
        batch = mb.neighbors(mb.pack(mb.stack([diamond(cells)])), CUTOFF).to(
            gpu.device, torch.float32
        )
        with gpu.count() as counts:
            forces = model.train(training)(batch, stress=False, reuse_pairs=True)["atoms", "forces"]
            if training:
                torch.autograd.grad(forces.square().sum(), model.parameters(), allow_unused=True)
        del forces
        peaks.append(counts.peak_bytes)
        pairs.append(batch.rows("pairs"))
    return (peaks[2] - peaks[1]) / (pairs[2] - pairs[1])


def _per_step(runs, steps):
    short, long = runs
    return (long.launches - short.launches) / steps, (long.reads - short.reads) / steps


def main():
    report = Report(__doc__)
    with stand_in() as gpu:
        # The longer run has 30 more steps, and so one more refresh of SOAP's bases.
        launches, reads = count_training(gpu, 31, 61)
        report.figure("launches in a training step, with SOAP's refreshes", launches)
        report.figure("launches in a training step between those", count_training(gpu, 1, 3)[0])
        report.figure("host reads in a training step", reads)
        # An untrained crystal falls apart, and then its pairs are searched for again and again.
        model = train(gpu, 100, "cpu")[0].to(gpu.device)
        launches, reads = count_dynamics(gpu, model, 50, 250)
        report.figure("launches in an MD step of a crystal", launches)
        report.figure("host reads in an MD step of a crystal", reads)
        for name, training in (("forces", False), ("training", True)):
            report.figure(
                f"memory a pair, {name}", measure_memory(gpu, model, training) / 1e3, "kB"
            )


if __name__ == "__main__":
    main()
