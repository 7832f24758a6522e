"""Train default models, and try them on ions and on geometries that training never saw.

python benchmarks/physics.py
python benchmarks/physics.py --parts ions silicon --minutes 1
"""

import argparse
import itertools
import time
import warnings
from functools import partial

import numpy as np
import torch
from ase import Atoms
from ase.build import bulk
from ase.units import GPa
from harness import Report, public_data, time_together
from scipy.sparse.csgraph import connected_components

import molbatch as mb
from molbatch.nn.domain import domain_of

SETS = public_data() / "sets"


def train(data, report, share=1.0, **settings):
    return mb.train(data, None, minutes=report.options.minutes * share, progress=False, **settings)


def energies(model, structures):
    return mb.pack(mb.predict(model, list(structures)))["predicted_energy"].numpy()


def ions(report):
    errors = mb.evaluate(train(SETS / "ions/train.xyz", report), SETS / "ions/test.xyz")
    for key in ("energy", "forces"):
        report.figure(f"ions: test {key} MAE", errors[key]["mae"], errors[key]["unit"])


def ion_pairs(report):
    """Train on the first ten frames of each curve, and predict the last three."""
    frames = mb.pack(mb.read(SETS / "ion_pairs/charge-charge.xyz"))
    far = torch.arange(len(frames)) % 13 >= 10
    for on in (False, True):
        model = mb.train(
            frames[~far], None, steps=400, electrostatics=on, validation_size=0, progress=False
        )
        error = mb.evaluate(model, frames[far])["energy"]["mae"]
        report.figure(f"ion_pairs: energy MAE of the far frames, electrostatics={on}", error, "meV")


def dimers(report):
    keys = {"energy_key": "energy_xtb", "forces_key": "forces_xtb"}
    data = mb.Dataset(SETS / "solvent/solvent_xtb_train_200.xyz", **keys)
    model, lone = train(data, report, 0.1), data[data.counts() == 1]
    labels = dict(zip(lone["atoms", "numbers"].tolist(), lone["energy"].tolist(), strict=True))
    errors = energies(model, (Atoms([number]) for number in labels)) - list(labels.values())
    report.figure("solvent: largest error of a lone atom", np.abs(errors).max(), "eV")
    pairs = list(itertools.combinations_with_replacement(labels, 2))
    close = energies(model, (Atoms(pair, [[0, 0, 0], [0.25, 0, 0]]) for pair in pairs))
    above = close - [labels[first] + labels[second] for first, second in pairs]
    report.figure("solvent: lowest dimer at 0.25 Å, above its atoms", above.min(), "eV")
    falls, shortest = [], domain_of(model).shortest
    for pair in pairs:
        inwards = np.linspace(float(shortest[*map(model.elements.index, pair)]), 0.25, 200)
        curve = energies(model, (Atoms(pair, [[0, 0, 0], [r, 0, 0]]) for r in inwards))
        falls.append((np.maximum.accumulate(curve) - curve).max())
    report.figure("solvent: a dimer's deepest fall below the shortest distance", max(falls), "eV")


def silicon(report):
    model = train(SETS / "silicon/train.xyz", report, 0.2)
    crystal = bulk("Si", cubic=True)
    crystal.rattle(0.02, seed=0)
    for pressure in (0, 30, 100):
        relaxed = mb.pack(mb.relax(model, crystal, cell=True, pressure=pressure * GPa))
        volume = float(relaxed["cell"].det().abs()) / len(crystal)
        report.figure(f"silicon: volume an atom at {pressure} GPa", volume, "Å³")


def hot_dynamics(report):
    model = train([SETS / "acac/train_300K.xyz", SETS / "acac/isolated_atoms.xyz"], report, 0.2)
    starts = mb.pack(mb.read(SETS / "acac/test_MD_300K.xyz"))[::40][:16]
    ends = mb.pack(mb.dynamics(model, starts, 20_000, timestep=0.5, temperature=2000))
    report.figure("acac, 10 ps at 2,000 K: failed runs of 16", int(ends["failed"].sum()))
    parts = [connected_components(atoms.get_all_distances() < 1.9)[0] for atoms in mb.to_ase(ends)]
    report.figure("acac, 10 ps at 2,000 K: mean pieces of a molecule at the end", np.mean(parts))


def cost(report):
    frames = mb.pack(mb.read(SETS / "water/test.xyz"))[:8]

    def time_steps(on):
        times = []
        model = mb.train(
            frames, None, electrostatics=on, steps=40, validate_every=10, validation_size=0,
            callback=lambda _: times.append(time.perf_counter()), progress=False,
        )  # fmt: skip
        return model, min(np.diff(times))

    ratios = []
    for _ in range(5):
        (plain, without), (charged, with_them) = time_steps(False), time_steps(True)
        ratios.append(with_them / without)
    report.figure("water: a training step with electrostatics, over without", np.median(ratios))
    (water,) = mb.to_ase(frames[:1])
    water = Atoms(water.numbers, water.positions, cell=water.cell, pbc=True)
    models = {"without": plain, "with": charged}
    runs = {name: partial(mb.dynamics, m, water, 20, temperature=300) for name, m in models.items()}
    seconds = time_together(runs, min_rounds=5)
    ratio = seconds["with"] / seconds["without"]
    report.figure("water: a step of dynamics with electrostatics, over without", ratio)
    for repeat in (1, 2, 4, 8):
        box = mb.pack(mb.stack([water * repeat]))
        calls = {name: partial(model, box) for name, model in models.items()}
        with torch.no_grad():
            seconds = time_together(calls, min_rounds=1)
        for name, value in seconds.items():
            each = value / box.rows() * 1e6
            report.figure(f"water, {box.rows():,} atoms: forces {name}", each, "µs an atom")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (ions, ion_pairs, dimers, silicon, hot_dynamics, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--minutes", type=float, default=5, help="for ions; the rest take a share")
    figures = Report(None, parser)
    warnings.simplefilter("ignore", mb.MolbatchWarning)  # Unfamiliar structures are the point.
    for name in figures.options.parts:
        parts[name](figures)
