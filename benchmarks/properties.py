"""Properties from a SMILES table: `molbatch train` beside Chemprop 2, both with their defaults.

Each is timed as one command, from the CSV file to the test metrics, on the same scaffold splits.
Chemprop is handed the split and only the rows that RDKit reads, so it is spared that work.

    python -m venv chemprop && chemprop/bin/pip install torch==2.13.0 chemprop
    python benchmarks/properties.py --chemprop chemprop/bin/chemprop --work runs/properties
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pandas as pd
from harness import Report, public_data
from scipy.stats import mannwhitneyu

import molbatch as mb

# Each set's kind of target. Its labels are all of its numeric columns.
SETS = {"Lipophilicity": "mean", "BBBP": "class", "tox21": "class"}
PARTS = {"training": "train", "validation": "val", "test": "test"}


def run_command(folder: Path, *command: object) -> float:
    """Run a command with its output in a log, and return its wall time in seconds."""
    with (folder / "log.txt").open("w") as log:
        start = time.perf_counter()
        subprocess.run(list(map(str, command)), check=True, stdout=log, stderr=log)
    return time.perf_counter() - start


def split_table(source: Path, seed: int) -> tuple[pd.DataFrame, list[str], mb.Dataset]:
    """Return the readable rows with a column "part", the labels' names and the dataset."""
    labels = list(pd.read_csv(source).select_dtypes("number").columns)
    with warnings.catch_warnings(action="ignore", category=mb.MolbatchWarning):
        data = mb.Dataset(source, conformers=0, on_error="skip")
    tenth = round(len(data) / 10)
    split = data.split(training=None, test=tenth, validation=tenth, by="scaffold", seed=seed)
    table = data.to_pandas()[["smiles", *labels]].assign(part="")
    for name, positions in split.positions.items():
        table.loc[positions.tolist(), "part"] = PARTS[name]
    return table, labels, data


def score(kind: str, truth: pd.DataFrame, predicted: pd.DataFrame) -> float:
    """Return the RMSE, or the mean AUROC of the classes, for two tables with the same rows."""
    scores = []
    for name in truth:
        held = truth[name].notna().to_numpy()
        labels, values = (
            truth[name].to_numpy()[held].astype(float),
            predicted[name].to_numpy()[held],
        )
        if kind != "class":
            scores.append(((labels - values) ** 2).mean() ** 0.5)
        elif 0 < labels.sum() < len(labels):
            yes, no = values[labels == 1], values[labels == 0]
            scores.append(mannwhitneyu(yes, no).statistic / (len(yes) * len(no)))
    return float(statistics.mean(scores))


def run_molbatch(source: Path, seed: int, folder: Path) -> dict[str, float]:
    table, labels, data = split_table(source, seed)
    kind, run = SETS[source.stem], folder / "run"
    seconds = run_command(
        folder, sys.executable, "-m", "molbatch", "train", source, "--out", run, "--overwrite",
        "--model", "mpnn", *(f"--targets={name}:{kind}" for name in labels), "--on-error", "skip",
        "--split-by", "scaffold", "--test-size", 0.1, "--validation-size", 0.1, "--seed", seed,
    )  # fmt: skip
    test = table[table.part == "test"]
    if data.load_split(run / "split.npz").positions["test"].tolist() != list(test.index):
        sys.exit("The run's test part is not the one that Chemprop gets.")
    with warnings.catch_warnings(action="ignore", category=mb.MolbatchWarning):
        predicted = mb.predict(
            run, data[list(test.index)].gather(range(len(test)), ["atoms", "bonds"])
        )
    values = pd.DataFrame({name: predicted[f"predicted_{name}"] for name in labels})
    return {"seconds": seconds, "score": score(kind, test[labels], values)}


def run_chemprop(program: Path, source: Path, seed: int, folder: Path) -> dict[str, float]:
    table, labels, _ = split_table(source, seed)
    kind = SETS[source.stem]
    table.to_csv(folder / "table.csv", index=False)
    seconds = run_command(
        folder, program, "train", "-i", folder / "table.csv", "-o", folder / "run",
        "-t", "classification" if kind == "class" else "regression", "-s", "smiles",
        "--target-columns", *labels, "--splits-column", "part",
        "--pytorch-seed", seed, "--data-seed", seed,
    )  # fmt: skip
    predicted = pd.read_csv(folder / "run" / "model_0" / "test_predictions.csv")
    return {
        "seconds": seconds,
        "score": score(kind, table[table.part == "test"][labels], predicted),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chemprop", type=Path, required=True, help="Chemprop's program")
    parser.add_argument("--work", type=Path, required=True, help="finished runs here are reused")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--tools", nargs="+", default=["molbatch", "Chemprop"])
    report = Report(__doc__, parser)
    options = report.options
    for name in options.sets:
        source = public_data() / "sets" / "moleculenet" / f"{name}.csv"
        metric = "AUROC" if SETS[name] == "class" else "RMSE"
        results: dict[str, list[dict[str, float]]] = {tool: [] for tool in options.tools}
        for seed in options.seeds:
            for tool, found in results.items():
                folder = options.work / f"{name}-{tool}-{seed}"
                folder.mkdir(parents=True, exist_ok=True)
                if not (saved := folder / "result.json").exists():
                    if tool == "molbatch":
                        result = run_molbatch(source, seed, folder)
                    else:
                        result = run_chemprop(options.chemprop, source, seed, folder)
                    saved.write_text(json.dumps(result))
                found.append(json.loads(saved.read_text()))
                report.figure(f"{name}, seed {seed}, {tool}: test {metric}", found[-1]["score"])
                report.figure(f"{name}, seed {seed}, {tool}: time", found[-1]["seconds"], "s")
        for tool, found in results.items():
            scores = [result["score"] for result in found]
            report.figure(f"{name}, {tool}: mean test {metric}", statistics.mean(scores))
            if len(scores) > 1:
                report.figure(f"{name}, {tool}: standard deviation", statistics.stdev(scores))
        if len(results) == 2:
            ours, theirs = (sum(run["seconds"] for run in found) for found in results.values())
            report.figure(f"{name}: share of Chemprop's time", ours / theirs)


if __name__ == "__main__":
    main()
