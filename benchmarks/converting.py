"""Measure conversion's time and peak memory at two sizes, and time reading from the stores."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import ase.io
import torch
from harness import Report, output_of, public_data, time_together

import molbatch as mb

SAMPLE = 10_000
# Each runs in a process of its own, so that its memory is its own. Linux reports both figures.
MEASURE = """
import json, sys, time
import torch, molbatch as mb
from molbatch import convert
def megabytes(name):
    lines = open("/proc/self/status")
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) / 1024
start = time.perf_counter()
{}
print(json.dumps([time.perf_counter() - start, megabytes("VmHWM"), megabytes("RssAnon")]))
"""
CONVERT = "convert(*sys.argv[1:], overwrite=True)"
FIRST_BATCH = "data = mb.Dataset(sys.argv[1]); data.gather(torch.randint(len(data), (128,)))"


def measure(code: str, *arguments: Path) -> list[float]:
    command = [sys.executable, "-c", MEASURE.format(code), *map(str, arguments)]
    return json.loads(output_of(*command))


def repeat(sample: Path, path: Path, molecules: int) -> None:
    text = sample.read_bytes()
    with open(path, "wb") as file:
        for _ in range(molecules // SAMPLE):
            file.write(text)


def conversions(report: Report, sample: Path, folder: Path) -> None:
    source, store = folder / "source.xyz", folder / "out.store"
    measure(CONVERT, sample, store)  # Compiles the kernels.
    results = []
    for molecules in (100_000, 1_000_000):
        repeat(sample, source, molecules)
        seconds, peak, _ = measure(CONVERT, source, store)
        assert len(mb.Dataset(store)) == molecules
        report.figure(f"convert {molecules:,} molecules: time", seconds, "s")
        report.figure(f"convert {molecules:,} molecules: peak memory", peak, "MB")
        results.append((seconds, peak))
    report.figure("ten times the molecules: time", results[1][0] / results[0][0], "×")
    report.figure("ten times the molecules: peak memory", results[1][1] / results[0][1], "×")
    peer = time_together({"ase": lambda: ase.io.read(sample, ":1000")}, seconds=1)["ase"]
    report.figure("convert: speed-up over ase.io.read alone", 1000 * peer / results[1][0], "×")


def gathers(report: Report, qm9: mb.Dataset, stores: dict[str, mb.Dataset]) -> None:
    def rival(data: mb.Dataset):
        batches = torch.randint(len(data), (1000, 128)).unbind()
        turns = iter(range(sys.maxsize))
        return lambda: data.gather(batches[next(turns) % len(batches)])

    packed = qm9.gather(torch.arange(len(qm9)))
    rivals = {name: rival(data) for name, data in {"memory": qm9, **stores}.items()}
    rivals["a packed batch"] = lambda: packed[torch.randint(len(qm9), (128,))]
    for name, seconds in time_together(rivals, seconds=4).items():
        report.figure(f"gather 128 QM9 molecules: {name}", seconds * 1e6, "µs")


def first_batch(report: Report, store: Path) -> None:
    seconds, _, private = measure(FIRST_BATCH, store)
    size = len(mb.Dataset(store))
    report.figure(f"open {size:,} molecules and gather a batch: time", seconds, "s")
    report.figure(f"open {size:,} molecules and gather a batch: private memory", private, "MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--huge", action="store_true", help="also 10 million molecules (10 GB)")
    report = Report(__doc__, parser)
    qm9 = mb.Dataset(public_data() / "sets/qm9/qm9_20k.tar.gz")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        mb.write(
            folder / "sample.xyz", qm9.gather(torch.arange(SAMPLE), ["atoms", "energy", "gap"])
        )
        conversions(report, folder / "sample.xyz", folder)
        store = mb.Dataset.concat([qm9] * 50).save(folder / "million.store").path
        small = qm9.save(folder / "small.store")
        gathers(report, qm9, {"a store": small, "a store of 1,000,000": mb.Dataset(store)})
        first_batch(report, store)
        if report.options.huge:
            first_batch(report, mb.Dataset([store] * 10).save(folder / "huge.store").path)


if __name__ == "__main__":
    main()
