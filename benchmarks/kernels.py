"""Compile the Triton kernels of a training run for a GPU, and report time, registers and spills.

It needs Triton, but no GPU and no data. Times are CPU seconds, and start from an empty cache.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch
import triton
from ase.build import molecule
from harness import Report

import molbatch as mb

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from kernels_support import compile_kernel, count_registers, record_kernels


def record_run(folder, **settings):
    """Return the first call of each kernel in a short run, validation and testing included."""
    frames = [molecule("CH3CH2OH") for _ in range(10)]
    for seed, atoms in enumerate(frames):
        atoms.rattle(0.05, seed)
    with mb.nn.backend("torch"):
        labelled = mb.predict(mb.nn.SchNet([1, 6, 8]), frames, prefix="")
    with record_kernels() as calls:
        mb.train(labelled, folder, steps=1, device="cpu", progress=False, **settings)
    return list(calls)


def time_compiling(capability, calls):
    """Return the compiled kernels and the CPU seconds that they took, those of ptxas included."""
    start = sum(os.times()[:4])
    return [compile_kernel(capability, *call) for call in calls], sum(os.times()[:4]) - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="moments", choices=["moments", "painn", "schnet"])
    parser.add_argument("--minutes", type=float, help="a longer run gets a larger model")
    parser.add_argument("--capability", type=int, default=90, help="80 is an A100, 90 an H100")
    report = Report(__doc__, parser)
    options = report.options
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        triton.knobs.cache.dir = f"{folder}/cache"
        calls = record_run(f"{folder}/run", model=options.model, minutes=options.minutes)
        compiled, seconds = time_compiling(options.capability, calls)
        for kernel, *_ in calls:
            kernel.function.device_caches.clear()
        _, cached = time_compiling(options.capability, calls)
    counts = [count_registers(kernel) for kernel in compiled]
    for (kernel, extent, _), (registers, spilled) in zip(calls, counts, strict=True):
        source = kernel.source
        print(
            f"{source.name:<20}{'by atom' if source.on_atoms else 'by row':<9}"
            f"{extent.channels:>3} channels{len(source.text.splitlines()):>6} lines"
            f"{registers:>5} registers{spilled:>5} bytes spilled"
        )
    report.figure("kernels", len(calls))
    report.figure("most registers", max(registers for registers, _ in counts))
    report.figure("spilled", sum(spilled for _, spilled in counts), "bytes")
    report.figure("compiling", seconds, "s")
    report.figure("reading from the cache", cached, "s")


if __name__ == "__main__":
    main()
