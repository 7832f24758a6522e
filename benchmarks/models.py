"""Time a training step beside SchNetPack's, with fused and plain sums, and in SchNet's forms."""

import argparse
import json
import sys
from pathlib import Path

import ase.io
import numpy as np
import torch
from harness import Report, output_of, public_data
from models_step import CUTOFF, training_step, with_molbatch

import molbatch as mb


def against_schnetpack(report, architecture, path, python):
    task = f"{architecture} step"
    script, results = Path(__file__).with_name("models_step.py"), {}
    for library, interpreter in {"molbatch": sys.executable, "schnetpack": python}.items():
        if interpreter is None:
            print("SchNetPack is left out: name its interpreter with --schnetpack.")
            return
        command = [interpreter, script, library, architecture, path, str(torch.get_num_threads())]
        output = output_of(*command)
        results[library] = result = json.loads(output.splitlines()[-1])
        report.figure(f"{task}: {library}", result["seconds"] * 1e3, "ms")
        report.figure(f"{task}: {library}, peak memory of the step", result["step"], "MB")
        report.figure(f"{task}: {library}, peak memory of the process", result["process"], "MB")
    ours, theirs = results.values()
    if abs(ours["pairs"] - theirs["pairs"]) > 4:
        sys.exit(f"SchNetPack has {theirs['pairs']} pairs, and molbatch {ours['pairs']}.")
    report.figure(f"{task}: speed-up over SchNetPack", theirs["seconds"] / ours["seconds"], "×")
    report.figure(f"{task}: share of SchNetPack's step memory", ours["step"] / theirs["step"])


def own_step(architecture, frames, form="packed", fused=True):
    model, predict, _ = with_molbatch(architecture, frames)
    model.form = form
    step = training_step(model, predict, frames)
    return step if fused else mb.nn.backend("torch")(step)


def calculator_call(atoms, skin):
    calculator = mb.Calculator(mb.nn.PaiNN([1, 6, 8], CUTOFF, features=64), skin=skin)
    atoms, rng = atoms.copy(), np.random.default_rng(0)

    def call():
        atoms.positions += rng.normal(0, 0.002, atoms.positions.shape)
        calculator.get_forces(atoms)

    return call


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schnetpack", metavar="PYTHON", help="an interpreter with SchNetPack")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--schnet", action="store_true", help="also SchNet beside SchNetPack's")
    report = Report(__doc__, parser)
    options = report.options
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    path = public_data() / "sets/solvent/solvent_xtb_test.xyz"
    frames = ase.io.read(path, ":20")
    print(f"20 solvent frames, {sum(map(len, frames))} atoms, 128 features, 3 layers")
    for architecture in ["painn", "schnet"] if options.schnet else ["painn"]:
        against_schnetpack(report, architecture, path, options.schnetpack)
    steps = {"fused": own_step("painn", frames), "plain": own_step("painn", frames, fused=False)}
    report.race("painn step", steps)
    steps = {
        "packed": own_step("schnet", frames),
        "packed, plain": own_step("schnet", frames, fused=False),
        "padded": own_step("schnet", frames, "padded"),
    }
    report.race("schnet step", steps)
    largest = max(frames, key=len)
    calls = {"skin": calculator_call(largest, 0.5), "no skin": calculator_call(largest, 0.0)}
    report.race(f"ASE forces on {len(largest)} atoms", calls)


if __name__ == "__main__":
    main()
