"""Time the ASE calculator beside mace-torch's, and show how time and memory grow with the atoms.

The weights are random, which changes no timing. Atoms move a little before each call.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import ase.build
import ase.io
import torch
from harness import Report, output_of, public_data

import molbatch as mb

# Cubic cells of 8 atoms along each edge: 1,000, 4,096 and 10,648 atoms.
REPEATS = (5, 8, 11)


def silicon(repeats):
    atoms = ase.build.bulk("Si", cubic=True).repeat(repeats)
    atoms.rattle(0.05, seed=0)
    return atoms


def aspirin():
    frame = mb.Dataset(public_data() / "sets/rmd17/rmd17_aspirin_test_01.npz")[0]
    return ase.Atoms(frame["atoms", "numbers"].numpy(), frame["atoms", "positions"].numpy())


def measure(library, python, atoms, options):
    script = Path(__file__).with_name("calculator_call.py")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "atoms.xyz")
        ase.io.write(path, atoms)
        arguments = library, path, str(options.threads), str(options.seconds)
        command = [python, "-W", "ignore", script, *arguments]
        output = output_of(*command)
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mace", metavar="PYTHON", help="an interpreter with mace-torch")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=4.0, help="the least time for a figure")
    report = Report(__doc__, parser)
    options = report.options
    if options.mace is None:
        print("MACE is left out: name its interpreter with --mace.")
    crystals = {f"{len(atoms):,} silicon atoms": atoms for atoms in map(silicon, REPEATS)}
    for place, (task, atoms) in enumerate({"aspirin": aspirin(), **crystals}.items()):
        ours = measure("molbatch", sys.executable, atoms, options)
        report.figure(f"{task}: molbatch", ours["seconds"] * 1e3, "ms")
        if task in crystals:
            report.figure(f"{task}: molbatch, an atom", ours["seconds"] / len(atoms) * 1e6, "µs")
            memory = ours["memory"] / len(atoms) * 1024
            report.figure(f"{task}: molbatch, peak memory an atom", memory, "kB")
        if options.mace and place < 2:
            theirs = measure("mace", options.mace, atoms, options)
            report.figure(f"{task}: MACE", theirs["seconds"] * 1e3, "ms")
            if task in crystals:
                memory = theirs["memory"] / len(atoms) * 1024
                report.figure(f"{task}: MACE, peak memory an atom", memory, "kB")
            report.figure(f"{task}: speed-up over MACE", theirs["seconds"] / ours["seconds"], "×")


if __name__ == "__main__":
    main()
