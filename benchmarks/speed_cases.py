"""The cases of speed.py, which runs each in a process of its own. They suit the release too."""

import inspect
import json
import resource
import sys
import tempfile
import tomllib
from pathlib import Path

import ase.io
import numpy as np
from harness import public_data, time_together

SETS = public_data() / "sets"
ASPIRIN, WATER = SETS / "rmd17" / "rmd17_aspirin_train_01.npz", SETS / "water" / "test.xyz"


def train_briefly(source, steps, **settings):
    """Return a model of the size that 5 minutes get, and the folder of its run."""
    import molbatch as mb

    folder = tempfile.TemporaryDirectory()
    # A limit in steps would choose the size, except in the release, which has no callback.
    if "callback" in inspect.signature(mb.train).parameters:
        settings["callback"] = lambda line: line["step"] >= steps
    else:
        settings["steps"] = steps
    settings = {"validation_size": 0, "validate_every": steps, **settings}
    model = mb.train(source, folder.name, minutes=5, progress=False, **settings)
    return model, folder


def train(model="moments", batch_size=None):
    """Return the milliseconds of training for each frame, without the first 120 steps."""
    settings = {"batch_size": batch_size and int(batch_size)}
    _, folder = train_briefly(ASPIRIN, 240, model=model, validate_every=120, **settings)
    lines = Path(folder.name, "metrics.jsonl").read_text().splitlines()
    first, last = (json.loads(line)["seconds"] for line in lines)
    frames = tomllib.loads(Path(folder.name, "settings.toml").read_text())["batch_size"]
    return [(last - first) / (120 * frames) * 1e3]


def dynamics(copies=1, layers=None):
    """Return the milliseconds of a step."""
    import molbatch as mb

    model, _ = train_briefly(ASPIRIN, 40, layers=layers and int(layers))
    start, steps = mb.pack(mb.read(ASPIRIN))[: int(copies)], 300 // int(copies)
    call = {"run": lambda: mb.dynamics(model, start, steps, timestep=0.01)}
    return [time_together(call, 1.0)["run"] / steps * 1e3]


def time_forces(calculator, repeats):
    """Return the microseconds of a call and the kilobytes at its peak, for each atom."""
    atoms, rng = ase.io.read(WATER).repeat(int(repeats)), np.random.default_rng(0)
    atoms.calc, before = calculator, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def call():
        atoms.positions += rng.normal(0, 0.002, atoms.positions.shape)
        atoms.get_forces()

    took = time_together({"call": call}, 2.0, min_rounds=1)["call"]
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return [took / len(atoms) * 1e6, memory / len(atoms)]


def forces(repeats, config=None):
    import molbatch as mb

    model, _ = train_briefly(WATER, 1, config=config)
    return time_forces(mb.Calculator(model), repeats)


def nep(repeats):
    """Time a small NEP4 with random weights: 30 descriptors, 30 neurons, cutoffs of 6 and 4 Å."""
    from calorine.calculators import CPUNEP

    orders, basis, neurons, elements = 4, 8, 30, 2
    descriptors = (orders + 1) * 6
    weights = elements * (descriptors + 2) * neurons + 1 + descriptors
    weights += elements**2 * 2 * (orders + 1) * (basis + 1)
    head = ["nep4 2 H O", "cutoff 6 4 200 100", f"n_max {orders} {orders}"]
    head += [f"basis_size {basis} {basis}", "l_max 4 2 0", f"ANN {neurons} 0"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "nep.txt")
        numbers = map(str, np.random.default_rng(0).normal(0, 0.1, weights))
        path.write_text("\n".join([*head, *numbers, ""]))
        return time_forces(CPUNEP(str(path)), repeats)


if __name__ == "__main__":
    print(*globals()[sys.argv[1]](*sys.argv[2:]))
