"""Time the default model beside a release: training on one core and on all, and forces in use.

    python benchmarks/speed.py
    python benchmarks/speed.py --parts forces --nep PYTHON

Each figure is from a process of its own, which runs a case of speed_cases.py. The versions take
turns, and the best of --repeats counts.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from harness import Report, public_data
from release import BENCHMARKS, RELEASE, export

PARTS = ("training", "neighbour", "dynamics", "forces", "scaling", "cold")
CORES = len(os.sched_getaffinity(0))
HERE = BENCHMARKS.parent


def run(root, threads, *arguments, python=sys.executable, **variables):
    """Return the numbers that a case prints, with the molbatch in `root`."""
    done = subprocess.run(
        [python, "-W", "ignore", BENCHMARKS / "speed_cases.py", *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(root), "OMP_NUM_THREADS": str(threads), **variables},
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    )
    return [float(word) for word in done.stdout.splitlines()[-1].split()]


@contextmanager
def busy_neighbour():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def race(report, task, unit, rivals):
    """Report each rival's least time, and its ratio to the first's."""
    rounds = [[call()[0] for call in rivals.values()] for _ in range(report.options.repeats)]
    times = [min(own) for own in zip(*rounds, strict=True)]
    for name, took in zip(rivals, times, strict=True):
        report.figure(f"{task}: {name}", took, f"{unit}  ({took / times[0]:.2f}×)")


def training(report, old):
    rivals = {
        f"{CORES} threads": lambda: run(HERE, CORES, "train"),
        "one thread": lambda: run(HERE, 1, "train"),
        "one thread, with the batch of two": lambda: run(HERE, 1, "train", "moments", 4),
        f"the release, {CORES} threads": lambda: run(old, CORES, "train"),
    }
    race(report, "training, an aspirin frame", "ms", rivals)


def neighbour(report, _old):
    with busy_neighbour():
        for case in ("train", "moments", 3), ("train", "painn", 3), ("dynamics", 16):
            rivals = {
                "one thread": lambda case=case: run(HERE, 1, *case),
                f"{CORES} threads": lambda case=case: run(HERE, CORES, *case),
            }
            race(report, f"beside a busy process, {' '.join(map(str, case))}", "ms", rivals)


def dynamics(report, old):
    rivals = {
        "molbatch": lambda: run(HERE, 1, "dynamics"),
        "with the release's two layers": lambda: run(HERE, 1, "dynamics", 1, 2),
        "the release": lambda: run(old, 1, "dynamics"),
    }
    race(report, "a step of dynamics for one aspirin", "ms", rivals)


def forces(report, old):
    rivals = {
        "molbatch": lambda: run(HERE, 1, "forces", 2),
        "models/small.toml": lambda: run(HERE, 1, "forces", 2, HERE / "models" / "small.toml"),
        "the release": lambda: run(old, 1, "forces", 2),
    }
    if nep := report.options.nep:
        rivals["NEP"] = lambda: run(HERE, 1, "nep", 2, python=nep)
    race(report, "forces on 1,536 atoms of water, an atom", "µs", rivals)


def scaling(report, _old):
    for repeats in 2, 4, 8:
        took, memory = run(HERE, 1, "forces", repeats)
        report.figure(f"forces on {192 * repeats**3:,} atoms of water, an atom", took, "µs")
        report.figure(f"peak memory on {192 * repeats**3:,} atoms, an atom", memory, "kB")


def cold(report, old):
    source = public_data() / "sets" / "acac" / "train_300K.xyz"
    for name, root in ("molbatch", HERE), ("the release", old):
        with tempfile.TemporaryDirectory() as folder:
            times = []
            for out in "cold", "warm":
                command = "train", source, "--steps", "2", "--out", Path(folder, out)
                variables = {"PYTHONPATH": str(root), "NUMBA_CACHE_DIR": folder}
                started = time.perf_counter()
                subprocess.run(
                    [sys.executable, "-m", "molbatch", *command],
                    cwd=folder, env=os.environ | variables, check=True, capture_output=True,
                )  # fmt: skip
                times.append(time.perf_counter() - started)
        report.figure(f"what an empty cache adds to training: {name}", times[0] - times[1], "s")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--commit", default=RELEASE, help="the release to compare with")
    parser.add_argument("--nep", metavar="PYTHON", help="an interpreter with calorine")
    parser.add_argument("--repeats", type=int, default=2)
    report = Report(__doc__, parser)
    old = export(report.options.commit)
    for part in report.options.parts:
        globals()[part](report, old)


if __name__ == "__main__":
    main()
