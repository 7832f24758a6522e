"""Compare the volumes of NPT with those of ASE's Martyna-Tobias-Klein barostats.

    python benchmarks/barostat.py
    python benchmarks/barostat.py --free-cell

The model is a Morse potential for copper, and needs no data. Errors are one standard error, over
molbatch's independent runs and over consecutive blocks of ASE's one run.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from ase import Atoms, units
from ase.build import bulk
from ase.md.nose_hoover_chain import MTKNPT, IsotropicMTKNPT
from harness import Report

import molbatch as mb

KELVIN, PRESSURE, TIMESTEP = 600, units.GPa, 5.0
RUNS, EVERY, SETTLING = 16, 5, 400


class Morse(mb.nn.Potential):
    def __init__(self) -> None:
        super().__init__(["Cu"], 4.2)

    def per_atom(self, inputs):
        r = inputs.vectors.norm(dim=1)
        decay = torch.exp(-1.6 * (r - 2.6))
        pair = 0.4 * (decay**2 - 2 * decay) * (1 - (r / self.cutoff) ** 6) ** 3
        return {"energy": r.new_zeros(len(inputs.species)).index_add(0, inputs.i, pair / 2)}


class AtRest(Atoms):
    """Nosé-Hoover chains keep a total momentum of 0, so three degrees of freedom take no heat."""

    def get_number_of_degrees_of_freedom(self) -> int:
        return 3 * len(self) - 3


def sample_molbatch(start: mb.Batch, steps: int) -> np.ndarray:
    """Return [RUNS, frames, 3, 3] cells."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "npt.store"
        mb.dynamics(Morse().double(), start, steps // RUNS, trajectory=path, every=EVERY)
        return mb.Dataset(path)["cell"].view(-1, RUNS, 3, 3).transpose(0, 1).numpy()


def sample_ase(start: mb.Batch, steps: int, free_cell: bool) -> np.ndarray:
    """Return [RUNS, frames, 3, 3] cells, as blocks of one run."""
    [given] = mb.to_ase(start[:1])
    atoms = AtRest(given.numbers, given.positions, cell=given.cell, pbc=True)
    atoms.set_momenta(given.get_momenta() - given.get_momenta().mean(0))
    atoms.calc = mb.Calculator(Morse().double())
    barostat = MTKNPT if free_cell else IsotropicMTKNPT
    # A quicker piston would swing in a dozen steps, and their error would widen the volumes by 10%.
    run = barostat(atoms, TIMESTEP * units.fs, KELVIN, PRESSURE, 50 * units.fs, 500 * units.fs)
    run.run(2 * SETTLING)
    cells = []
    for _ in range(steps // (RUNS * EVERY) * RUNS):
        run.run(EVERY)
        cells.append(atoms.cell.array.copy())
    return np.reshape(cells, (RUNS, -1, 3, 3))


def summarize(report: Report, name: str, cells: np.ndarray, free_cell: bool) -> None:
    volumes = np.linalg.det(cells)
    report_mean(report, f"{name}: mean volume", volumes, "Å³")
    report_mean(report, f"{name}: variance of the volume", (volumes - volumes.mean()) ** 2, "Å⁶")
    if free_cell:
        axes = cells / np.linalg.norm(cells, axis=-1, keepdims=True)
        tilts = np.degrees(np.arcsin((axes * np.roll(axes, 1, axis=-2)).sum(-1)))
        report_mean(report, f"{name}: variance of the angles", (tilts**2).mean(-1), "deg²")


def report_compressibility(report: Report, start: mb.Batch, steps: int) -> None:
    """Report -kT dV/dP, which is the variance of the volume in the true ensemble."""
    model, volumes = Morse().double(), []
    for pressure in (0.5 * PRESSURE, 1.5 * PRESSURE):
        settled = mb.dynamics(model, start, SETTLING // 2, pressure=pressure)
        volumes.append(np.linalg.det(sample_molbatch(settled, steps)))
    variances = units.kB * KELVIN * (volumes[0] - volumes[1]) / PRESSURE
    report_mean(report, "molbatch: variance from the compressibility", variances, "Å⁶")


def report_mean(report: Report, name: str, samples: np.ndarray, unit: str) -> None:
    means = samples.mean(1)
    error = means.std(ddof=1) / np.sqrt(len(means))
    report.figure(name, means.mean(), f"{unit}  ({means.mean():.3f} ± {error:.3f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--free-cell", action="store_true", help="let the cell change its shape")
    parser.add_argument("--steps", type=int, default=32_000, help="for each program, in all")
    report = Report(__doc__, parser)
    free_cell, steps = report.options.free_cell, report.options.steps
    start = mb.dynamics(
        Morse().double(), mb.pack(mb.stack([bulk("Cu", a=3.6, cubic=True) * 2] * RUNS)), SETTLING,
        ensemble="npt", temperature=KELVIN, pressure=PRESSURE, free_cell=free_cell,
        timestep=TIMESTEP,
    )  # fmt: skip
    summarize(report, "molbatch", sample_molbatch(start, steps), free_cell)
    summarize(report, "ASE", sample_ase(start, steps, free_cell), free_cell)
    report_compressibility(report, start, steps // 4)


if __name__ == "__main__":
    main()
