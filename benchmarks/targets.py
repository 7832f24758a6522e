"""Errors for a tensor target, and for two sources of labels that differ by 2 eV an atom.

python benchmarks/targets.py
"""

from __future__ import annotations

import warnings

import torch
from harness import Report, public_data

import molbatch as mb

QUIET = {"progress": False, "steps": 600}


def polarizability(report: Report) -> None:
    data = mb.Dataset(public_data() / "formats" / "extxyz" / "ase_qm7x_polarizability.xyz")
    split = data.split(train=0.8, test=0.2)
    model = mb.train(split["train"], None, targets="polarizability:tensor", **QUIET)
    report.figure(
        "polarisability: test MAE", mb.evaluate(model, split["test"])["polarizability"]["mae"]
    )
    labels = split["test"]["polarizability"].reshape(-1, 3, 3)
    isotropic = torch.diag_embed(labels.diagonal(0, 1, 2).mean(1, keepdim=True).expand(-1, 3))
    report.figure(
        "polarisability: MAE of the true isotropic part", (labels - isotropic).abs().mean()
    )


def two_sources(report: Report) -> None:
    folder = public_data() / "sets" / "acac"
    low, test = (mb.pack(mb.read(folder / name)) for name in ("train_300K.xyz", "test_MD_300K.xyz"))
    low["source"] = ["low"] * len(low)
    high = low.copy().update(
        {"source": ["high"] * len(low), "energy": low["energy"] + 2 * mb.counts(low)}
    )
    shifted = test.copy().set("energy", test["energy"] + 2 * mb.counts(test))
    both = mb.cat([low, high])
    with warnings.catch_warnings(action="ignore", category=mb.MolbatchWarning):
        mixed = mb.train(both, None, **QUIET)
    keyed = mb.train(both, None, fidelity_key="source", **QUIET)
    results = {
        "one source": mb.evaluate(mb.train(low, None, **QUIET), test),
        "two sources, no key": mb.evaluate(mixed, test),
        "two sources, as low": mb.evaluate(keyed, test, fidelity="low"),
        "two sources, as high": mb.evaluate(keyed, shifted, fidelity="high"),
    }
    for name, metrics in results.items():
        for key in ("energy_per_atom", "forces"):
            report.figure(f"{name}: {key} MAE", metrics[key]["mae"], metrics[key]["unit"])


if __name__ == "__main__":
    figures = Report(__doc__)
    polarizability(figures)
    two_sources(figures)
