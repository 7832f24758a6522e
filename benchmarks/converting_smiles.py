"""Time converting a table of SMILES to a store of graphs, at two sizes and with two workers."""

import argparse
import random
import tempfile
import time
from pathlib import Path

from harness import Report

import molbatch as mb

LINKS = ("C", "CC", "C(C)", "CO", "CN", "C(=O)", "C=C", "C(F)", "C1CC1")
ENDS = ("C", "O", "N", "Cl", "C#N", "c1ccccc1", "c1ccncc1")


def write_table(path: Path, rows: int) -> None:
    """Write molecules of about seven heavy atoms, each with a name and a label."""
    rng = random.Random(0)
    with path.open("w") as file:
        print("name,smiles,y", file=file)
        for n in range(rows):
            smiles = "".join(rng.choices(LINKS, k=2)) + rng.choice(ENDS)
            print(f"m{n},{smiles},{rng.gauss(0, 1):.4f}", file=file)


def time_conversion(folder: Path, rows: int, workers: int) -> float:
    table, store = folder / "table.csv", folder / "table.store"
    write_table(table, rows)
    start = time.perf_counter()
    report = mb.convert(table, store, conformers=0, workers=workers, overwrite=True)
    assert report.molecules == rows
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    report = Report(__doc__, parser)
    rows, seconds = report.options.rows, {}
    with tempfile.TemporaryDirectory() as folder:
        time_conversion(Path(folder), 100, 1)  # Imports RDKit.
        for size, workers in [(rows // 10, 1), *((rows, n) for n in report.options.workers)]:
            seconds[size, workers] = took = time_conversion(Path(folder), size, workers)
            report.figure(f"convert {size:,} SMILES, workers={workers}", took, "s")
    if (rows, 1) in seconds:
        report.figure("ten times the rows: time", seconds[rows, 1] / seconds[rows // 10, 1], "×")


if __name__ == "__main__":
    main()
