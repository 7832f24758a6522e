"""Time one library's ASE calculator in a process of its own. calculator.py runs this."""

import json
import sys

import ase.io
import numpy as np
import torch
from harness import time_together
from models_step import peak_megabytes


def with_molbatch(elements):
    import molbatch as mb

    return mb.Calculator(mb.nn.Moments(elements, revision=2))


def with_mace(elements):
    from accuracy_peers import mace_model
    from mace.calculators import MACECalculator

    model = mace_model(elements, neighbors=20.0, scale=1.0)
    return MACECalculator(models=model, default_dtype="float32", compute_stress=False)


def make_call(atoms, calculator):
    atoms.calc, rng = calculator, np.random.default_rng(0)

    def call():
        atoms.positions += rng.normal(0, 0.002, atoms.positions.shape)
        if not np.isfinite(atoms.get_forces().sum() + atoms.get_potential_energy()):
            sys.exit("The energy or a force is not finite.")

    return call


def main(library, path, threads, seconds):
    torch.set_num_threads(int(threads))
    torch.manual_seed(0)
    atoms = ase.io.read(path)
    build = {"molbatch": with_molbatch, "mace": with_mace}[library]
    calculator = build(sorted(set(atoms.numbers.tolist())))
    # Tiny calls first, so that neither compiling nor the memory of code is counted.
    tiny = make_call(atoms[:8], calculator)
    for _ in range(5):
        tiny()
    before = peak_megabytes()
    median = time_together({"call": make_call(atoms, calculator)}, float(seconds))["call"]
    print(json.dumps({"seconds": median, "memory": peak_megabytes() - before}))


if __name__ == "__main__":
    main(*sys.argv[1:])
