"""Load from a store of ten million molecules, for `loading.py --ten-million`. It needs Linux."""

import json
import sys
import threading
import time
from itertools import islice
from pathlib import Path

from harness import output_of

MOLECULES = 10_000_000
CASES = {
    "batch_size": {"batch_size": 128},
    "max_atoms with pairs": {"max_atoms": 2304, "cutoff": 5.0},
    "padded": {"batch_size": 128, "layout": "padded"},
    "max_pairs, counting them": {"max_pairs": 40_000, "cutoff": 5.0},
    "max_pairs, counts kept": {"max_pairs": 40_000, "cutoff": 5.0},
}


def first_batches(report, data, path):
    """Draw ten million molecules from `data` into a store, and load from it in fresh processes."""
    import numpy as np

    from molbatch import Loader

    data[np.random.default_rng(0).integers(len(data), size=MOLECULES)].save(path)
    for options in CASES.values():  # Compiling happens once an install, and is not what is timed.
        next(iter(Loader(data[:256], shuffle=True, **options)))
    for name, options in CASES.items():
        command = [sys.executable, __file__, path, json.dumps(options)]
        output = output_of(*command)
        imports, first, memory = json.loads(output)
        report.figure(
            f"10 million, {name}: first batch", first, f"s (after {imports:.1f} s of imports)"
        )
        report.figure(f"10 million, {name}: peak private memory", memory, "MB")


def private_megabytes():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) * 1024e-6


def measure(path, options):
    start = time.perf_counter()
    from molbatch import Loader

    imported, samples, done = time.perf_counter(), [], threading.Event()

    def watch():
        while not done.wait(0.005):
            samples.append(private_megabytes())

    threading.Thread(target=watch, daemon=True).start()
    batches = iter(Loader(path, shuffle=True, **options))
    next(batches)
    arrived = time.perf_counter()
    for _ in islice(batches, 1000):
        pass
    done.set()
    print(json.dumps([imported - start, arrived - imported, max(samples)]))


if __name__ == "__main__":
    measure(sys.argv[1], json.loads(sys.argv[2]))
