"""Measure test errors after a fixed wall time, and validation error against time, beside peers.

Each run leaves one JSON file in the work folder, and the summary and the plot cover all that are
there, so runs can be made at different times. With no library named, nothing is trained. Of a
peer's learning rates, the one with the least validation error counts.

    python benchmarks/accuracy.py --work runs --molbatch --seeds 0 1 2
    python benchmarks/accuracy.py --work runs --mace PYTHON --peer-rates 0.01 0.02 0.04
    python benchmarks/accuracy.py --work runs --plot docs/error-against-time.png
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import Report, output_of, public_data

import molbatch as mb

LIBRARIES = {"molbatch": "molbatch", "schnetpack": "SchNetPack PaiNN", "mace": "MACE"}
UNITS = {"energy": "meV", "forces": "meV/Å"}


class Set(NamedTuple):
    training: str
    tests: dict[str, str]
    metric: str
    keys: dict[str, str]
    validation_size: int | None = None


SETS = {
    "acac": Set(
        "acac/train_300K.xyz",
        {"300K": "acac/test_MD_300K.xyz", "600K": "acac/test_MD_600K.xyz"},
        metric="rmse",
        keys={},
        validation_size=50,
    ),
    "aspirin": Set(
        "rmd17/rmd17_aspirin_train_01.npz",
        {"test": "rmd17/rmd17_aspirin_test_01.npz"},
        metric="mae",
        keys={},
        validation_size=50,
    ),
    "solvent": Set(
        "solvent/solvent_xtb_train_200.xyz",
        {"test": "solvent/solvent_xtb_test.xyz"},
        metric="mae",
        keys={"energy_key": "energy_xtb", "forces_key": "forces_xtb"},
    ),
}


def molbatch(*arguments, **options):
    flags = [f"--{k.replace('_', '-')}={v}" for k, v in options.items() if v is not None]
    return output_of(sys.executable, "-m", "molbatch", *arguments, *flags)


def run_molbatch(data, minutes, seed, folder):
    sets, started = public_data() / "sets", time.time()
    molbatch(
        "train", sets / data.training, "--overwrite", out=folder, minutes=minutes, seed=seed,
        validation_size=data.validation_size, **data.keys,
    )  # fmt: skip
    metrics = folder / "metrics.jsonl"
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    # The lines count from the first step. The file's date tells how long starting up took.
    start_up = metrics.stat().st_mtime - started - lines[-1]["seconds"]
    curve = [[start_up + line["seconds"], line["validation"]["forces"]["rmse"]] for line in lines]
    tests = {
        name: json.loads(molbatch("evaluate", folder, sets / path, "--json", **data.keys))["errors"]
        for name, path in data.tests.items()
    }
    return {"version": mb.__version__, "steps": lines[-1]["step"], "curve": curve, "tests": tests}


def write_for_peers(data, seed, folder):
    """Write molbatch's split for this seed as arrays, less reference energies fitted in float64."""
    sets = public_data() / "sets"
    whole = mb.Dataset(sets / data.training, **data.keys)
    whole = whole[whole.counts() > 1]
    size = data.validation_size or len(whole) // 10
    parts = dict(whole.split(training=None, validation=size, seed=seed))
    for name, path in data.tests.items():
        parts[f"tests/{name}"] = mb.Dataset(sets / path, **data.keys)

    def compositions(part):
        frames = part["atoms", "numbers"].split(part.counts().tolist())
        return np.stack([np.bincount(numbers, minlength=119) for numbers in frames])

    training = parts["training"]
    references = np.linalg.lstsq(compositions(training), training["energy"].numpy(), rcond=1e-9)[0]
    (folder / "tests").mkdir()
    for name, part in parts.items():
        rows = {key: part["atoms", key] for key in ("numbers", "positions", "forces")}
        energy = part["energy"].numpy() - compositions(part) @ references
        np.savez(folder / f"{name}.npz", counts=part.counts(), energy=energy, **rows)


def run_peer(library, data, seed, rate, options):
    script = Path(__file__).with_name("accuracy_peers.py")
    with tempfile.TemporaryDirectory() as folder:
        write_for_peers(data, seed, Path(folder))
        arguments = library, folder, time.time(), options.minutes, seed, rate
        output = output_of(getattr(options, library), "-W", "ignore", script, *arguments)
    return json.loads(output.splitlines()[-1])


def load_runs(work):
    """Return each seed's best run in the folder, grouped by set, library and minutes."""
    runs = [json.loads(path.read_text()) for path in work.glob("*-seed*.json")]
    runs.sort(key=lambda run: (run["seed"], np.nan_to_num(run["curve"][-1][1], nan=np.inf)))
    groups = defaultdict(list)
    for run in runs:
        group = groups[run["set"], run["library"], run["minutes"]]
        if not group or group[-1]["seed"] != run["seed"]:
            group.append(run)
    return dict(sorted(groups.items()))


def summarise(report, groups):
    for (name, library, minutes), runs in groups.items():
        metric = SETS[name].metric
        rate = f" at a rate of {runs[0]['rate']}" if runs[0].get("rate") else ""
        for test, (quantity, unit) in product(SETS[name].tests, UNITS.items()):
            values = [run["tests"][test][quantity][metric] for run in runs]
            spread = f"± {statistics.stdev(values):.2g} " if len(values) > 1 else ""
            each = ", ".join(f"{value:.3g}" for value in values)
            report.figure(
                f"{name} {test}, {quantity} {metric.upper()}, {minutes:.3g} min: {library}",
                statistics.mean(values),
                f"{spread}{unit}  (by seed: {each}){rate}",
            )


def plot(groups, path):
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    names = sorted({name for name, _, _ in groups})
    limits = sorted({minutes for _, _, minutes in groups})
    figure = Figure(figsize=(4 * len(names), 4.2), layout="constrained")
    panels = dict(zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True))
    lines = {}
    for (name, library, minutes), runs in groups.items():
        for run in runs:
            (lines[f"{LIBRARIES[library]}, {minutes * 60:.0f} s"],) = panels[name].loglog(
                *zip(*run["curve"], strict=True),
                color=f"C{list(LIBRARIES).index(library)}",
                linestyle=["-", "--", ":", "-."][limits.index(minutes) % 4],
                marker="o",
                markevery=[-1],
            )
    for name, axes in panels.items():
        for axis, marks in (axes.xaxis, (1, 3)), (axes.yaxis, (1, 2, 5)):
            axis.set_major_locator(LogLocator(subs=marks))
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        axes.set(xlabel="wall time (s)", title=name)
        axes.grid(alpha=0.3)
    panels[names[0]].set_ylabel("validation force RMSE (meV/Å)")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines))
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--work", type=Path, required=True, help="the folder that keeps the runs")
    parser.add_argument("--molbatch", action="store_true", help="train molbatch's default model")
    parser.add_argument("--schnetpack", metavar="PYTHON", help="an interpreter with SchNetPack")
    parser.add_argument("--mace", metavar="PYTHON", help="an interpreter with mace-torch")
    parser.add_argument(
        "--peer-rates", nargs="+", type=float, default=[0], help="in place of a peer's own"
    )
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--minutes", type=float, default=5.0, help="the wall time of each run")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--plot", type=Path, help="draw the sets' curves into this file")
    report = Report(__doc__, parser)
    options = report.options
    options.work.mkdir(parents=True, exist_ok=True)
    libraries = [library for library in LIBRARIES if getattr(options, library)]
    for seed, name, library in product(options.seeds, options.sets, libraries):
        for rate in [0] if library == "molbatch" else options.peer_rates:
            stem = f"{name}-{library}-{options.minutes:g}min-seed{seed}"
            stem += f"-rate{rate:g}" if rate else ""
            print(f"Training {stem}", flush=True)
            if library == "molbatch":
                run = run_molbatch(SETS[name], options.minutes, seed, options.work / stem)
            else:
                run = run_peer(library, SETS[name], seed, rate, options)
            run |= {"set": name, "library": library, "minutes": options.minutes, "seed": seed}
            (options.work / f"{stem}.json").write_text(json.dumps(run, indent=1))
    groups = load_runs(options.work)
    if not groups:
        sys.exit(f"{options.work} has no runs. Make some with --molbatch, --schnetpack or --mace.")
    summarise(report, groups)
    if options.plot:
        plot(groups, options.plot)


if __name__ == "__main__":
    main()
