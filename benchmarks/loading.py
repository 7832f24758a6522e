"""Time shuffled epochs of QM9 beside PyG and SchNetPack, and measure how full batches are."""

import argparse
import json
import sys
import tempfile
from collections import deque
from pathlib import Path

import numpy as np
import torch
from harness import Report, output_of, public_data, time_together
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

import molbatch as mb

NUMBERS, POSITIONS, LABEL = ("atoms", "numbers"), ("atoms", "positions"), "U0"
BATCH_SIZE, CUTOFF = 128, 5.0


def epoch_of(loader):
    return lambda: deque(loader, maxlen=0)


def against_pyg(report, data, store):
    """Both hand out numbers, float32 positions, a label and each atom's molecule."""
    batch = data.gather(range(len(data))).to(torch.float32)
    rows = (batch[key].split(mb.counts(batch).tolist()) for key in (NUMBERS, POSITIONS))
    graphs = [
        Data(z=z.clone(), pos=pos.clone(), y=y.clone())
        for z, pos, y in zip(*rows, batch[LABEL].split(1), strict=True)
    ]

    def ours(source):
        loader = mb.Loader(source, BATCH_SIZE, shuffle=True, dtype=torch.float32)
        return lambda: deque((batch["atoms", "batch"] for batch in loader), maxlen=0)

    peer = epoch_of(DataLoader(graphs, BATCH_SIZE, shuffle=True))
    for where, source in (("memory", data), ("a store", store)):
        report.race(f"epoch from {where}", {"molbatch": ours(source), "PyG": peer})


def against_schnetpack(report, store, python, molecules, folder):
    """Both read from disk and find pairs. SchNetPack is timed with each of its transforms."""
    data = store[np.random.default_rng(0).permutation(len(store))[:molecules]]
    loader = mb.Loader(data, BATCH_SIZE, shuffle=True, cutoff=CUTOFF, dtype=torch.float32)
    ours = time_together({"molbatch": epoch_of(loader)})["molbatch"]
    task = f"epoch of {len(data)} with pairs"
    report.figure(f"{task}: molbatch", ours * 1e3, "ms")
    if python is None:
        print("SchNetPack is left out: name its interpreter with --schnetpack.")
        return
    np.savez(
        folder / "sample.npz",
        counts=data.counts(),
        numbers=data[NUMBERS],
        positions=data[POSITIONS],
        label=data[LABEL],
    )
    script = Path(__file__).with_name("loading_schnetpack.py")
    command = [python, script, folder, str(BATCH_SIZE), str(CUTOFF)]
    output = output_of(*command)
    results = json.loads(output.splitlines()[-1])
    pairs = sum(len(batch["pairs", "i"]) for batch in loader)
    for name, (seconds, their_pairs) in results.items():
        if abs(their_pairs - pairs) > 1e-4 * pairs:
            sys.exit(f"SchNetPack's {name} found {their_pairs} pairs, and molbatch {pairs}.")
        report.figure(f"{task}: SchNetPack, {name}", seconds * 1e3, "ms")
    fastest = min(seconds for seconds, _ in results.values())
    report.figure(f"{task}: speed-up over SchNetPack's fastest", fastest / ours, "×")


def packing(report, name, data):
    options = {"shuffle": True, "fields": [NUMBERS]}
    for budget in ({"batch_size": BATCH_SIZE}, {"batch_size": 32}, {"max_padded_atoms": 1024}):
        masks = [mb.mask(x) for x in mb.Loader(data, layout="padded", **budget, **options)]
        used = sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)
        ((option, value),) = budget.items()
        report.figure(f"padding waste, {name}, {option}={value}", 100 * (1 - used), "%")
    for atoms in (256, 1024):
        rows = [len(batch[NUMBERS]) for batch in mb.Loader(data, max_atoms=atoms, **options)]
        report.figure(f"budget fill, {name}, max_atoms={atoms}", 100 * np.mean(rows) / atoms, "%")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schnetpack", metavar="PYTHON", help="an interpreter with SchNetPack")
    parser.add_argument("--sample", type=int, default=2560, help="molecules for SchNetPack's epoch")
    parser.add_argument("--ten-million", action="store_true", help="also a generated 6 GB store")
    report = Report(__doc__, parser)
    torch.set_num_threads(1)
    qm9 = mb.Dataset(public_data() / "sets/qm9/qm9_20k.tar.gz")
    data = mb.Dataset(qm9.gather(range(len(qm9)), [NUMBERS, POSITIONS, LABEL]))
    solvent = public_data() / "sets/solvent/solvent_xtb_test.xyz"
    options = report.options
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        store = data.save(folder / "qm9.store")
        against_pyg(report, data, store)
        against_schnetpack(report, store, options.schnetpack, options.sample, folder)
        packing(report, "QM9", data)
        packing(
            report, "solvent", mb.Dataset(solvent, energy_key="energy_xtb", forces_key="forces_xtb")
        )
        if options.ten_million:
            from loading_large import first_batches

            first_batches(report, data, folder / "large.store")


if __name__ == "__main__":
    main()
