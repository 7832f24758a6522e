"""Test errors after one frame of the training data is spoilt, beside those of a clean run.

python benchmarks/outliers.py
"""

from __future__ import annotations

import argparse
import statistics
import warnings

from harness import Report, public_data

import molbatch as mb

SPOILT = 100  # The number of the frame.


def compare(report: Report, case: str, clean: mb.Batch, spoilt: mb.Batch, test: mb.Batch) -> None:
    options = report.options
    runs = {"clean": (clean, "drop"), "spoilt": (spoilt, "drop"), "spoilt, kept": (spoilt, "keep")}
    settings = {"steps": options.steps, "loss": options.loss, "validate_every": 100}
    for name, (data, outliers) in runs.items():
        errors = []
        for seed in range(options.seeds):
            with warnings.catch_warnings(action="ignore", category=mb.MolbatchWarning):
                model = mb.train(
                    data, None, outliers=outliers, seed=seed, progress=False, **settings
                )
                errors.append(mb.evaluate(model, test))
        for key in ("energy_per_atom", "forces"):
            mean = statistics.fmean(metrics[key]["mae"] for metrics in errors)
            report.figure(f"{case}: {name}: {key} MAE", mean, errors[0][key]["unit"])


def read(name: str, stride: int) -> mb.Batch:
    return mb.pack(mb.read(public_data() / "sets" / name))[::stride]


def failed_job(report: Report) -> None:
    clean = read("ethanol_methanol/train_eth_meth.xyz", 3)
    spoilt = clean.clone()
    spoilt["energy"][SPOILT] = 0
    compare(report, "an energy of 0", clean, spoilt, read("ethanol_methanol/test_eth_meth.xyz", 4))


def wild_forces(report: Report) -> None:
    clean = read("acac/train_300K.xyz", 1)
    spoilt = clean.clone()
    spoilt["atoms", "forces"][spoilt["atoms", "batch"] == SPOILT] *= 1000
    compare(report, "forces × 1000", clean, spoilt, read("acac/test_MD_300K.xyz", 3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--loss", default="norm", choices=["norm", "squared"])
    figures = Report(None, parser)
    failed_job(figures)
    wild_forces(figures)
