"""Compare the working tree with a released commit: its surface, files, training and speed.

    python benchmarks/release.py
    python benchmarks/release.py --parts files training --only langevin --commit 507b40f

Each version runs the cases of release_cases.py in a process of its own. Whatever the release gives,
the working tree must give too, and may add to. The exit status is 1 if anything differs.
"""

import argparse
import io
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from harness import Report, output_of

RELEASE = "507b40f"
BENCHMARKS = Path(__file__).resolve().parent
PARTS = ("surface", "files", "training", "speed")
# Differences are relative to an array's largest value, or to this for one that is all but zero.
SMALLEST_SCALE = 1e-3
LINES_SHOWN = 12

# Defaults that the model or the data now decide. Any value that a program gives means what it did.
HARMLESS = {
    "train / --averaging / default was '0.0', is 'None'",
    "train / --energy-weight / default was '1.0', is 'None'",
    "train / --weight-decay / default was '0.0', is 'None'",
}


class CaseError(Exception):
    """A case raised an exception in one version's process."""


class Version:
    """A version is a process that imports the molbatch in `root` and runs cases on request."""

    def __init__(self, name: str, root: Path, folder: Path):
        self.name, self.folder = name, folder
        folder.mkdir()
        self._process = subprocess.Popen(
            [sys.executable, BENCHMARKS / "release_cases.py", root],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=folder,
            # As in an install, bytecode is kept, so that imports are not timed compiling source.
            env={
                "OMP_NUM_THREADS": "1",
                **os.environ,
                "PYTHONPATH": str(root),
                "PYTHONDONTWRITEBYTECODE": "",
            },
        )

    def send(self, function: str, *arguments: object) -> None:
        pickle.dump((function, arguments), self._process.stdin)
        self._process.stdin.flush()

    def receive(self) -> tuple[object, str | None]:
        """Return the result of the last request, and the traceback if it failed."""
        try:
            return pickle.load(self._process.stdout)
        except EOFError:
            sys.exit(f"The process of {self.name} ended with status {self._process.wait()}.")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def ask(versions, function: str, *arguments: object) -> list:
    """Call a method of the cases' `Server` in these versions at once, and return the results."""
    for version in versions:
        version.send(function, *arguments)
    results, failures = zip(*(version.receive() for version in versions), strict=True)
    for version, failure in zip(versions, failures, strict=True):
        if failure:
            raise CaseError(f"It fails in {version.name}:\n{failure}")
    return list(results)


def export(commit: str) -> Path:
    """Return a folder with the commit's package. It is kept, and so are its compiled kernels."""
    git = "git", "-C", str(BENCHMARKS.parent)
    try:
        full = output_of(*git, "rev-parse", "--verify", "-q", f"{commit}^{{commit}}").strip()
    except subprocess.CalledProcessError:
        sys.exit(f"This clone has no commit {commit}. If it is shallow, run git fetch --unshallow.")
    folder = BENCHMARKS / "results" / f"release-{full[:12]}"
    if not folder.exists():
        archive = subprocess.check_output([*git, "archive", full, "molbatch"])
        unfinished = folder.with_suffix(".unfinished")
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(unfinished, filter="data")
        unfinished.rename(folder)
    return folder


def relative_difference(old: np.ndarray, new: np.ndarray) -> float:
    """Return the largest difference over the largest value. NaN and infinity must match exactly."""
    finite = np.isfinite(old)
    if not np.array_equal(old[~finite], new[~finite], equal_nan=True):
        return np.inf
    largest = np.abs(old - new)[finite].max(initial=0) if np.isfinite(new[finite]).all() else np.inf
    return float(largest / np.abs(old[finite]).max(initial=SMALLEST_SCALE))


def compare(old: dict, new: dict, tolerance: float) -> tuple[list[str], float]:
    """Return a line for each of the release's values that differs, and the largest difference."""
    faults, largest = [], 0.0
    for name, was in old.items():
        now, label = new.get(name), name.removeprefix("result / ")
        if name not in new:
            parent = name.rpartition(" / ")[0]
            if parent in new or parent not in old:
                faults.append(f"{label} is gone")
        elif isinstance(was, np.ndarray) and isinstance(now, np.ndarray):
            if (was.dtype, was.shape) != (now.dtype, now.shape):
                faults.append(f"{label} was {was.dtype} {was.shape}, is {now.dtype} {now.shape}")
            elif was.dtype.kind == "f":
                largest = max(largest, difference := relative_difference(was, now))
                if difference > tolerance:
                    faults.append(f"{label} differs by {difference:.2g}")
            elif not np.array_equal(was, now):
                faults.append(f"{label} differs in {(was != now).sum()} of {was.size} values")
        elif type(was) is not type(now) or was != now:
            faults.append(f"{label} was {was!r:.200}, is {now!r:.200}")
    return faults, largest


def check_answers(report: Report, versions, part: str, name: str) -> list[str]:
    """Run a case in both versions, each on its own copy of the files that the release writes."""
    old, new = versions
    folder = f"{part} {name}"
    ask([old], "write", part, name, old.folder / folder)
    shutil.copytree(old.folder / folder, new.folder / folder)
    (was, tolerance), (now, _) = ask(versions, "answer", part, name, folder)
    faults, largest = compare(was, now, tolerance)
    faults = [fault for fault in faults if fault not in HARMLESS]
    if part == "surface":
        report.figure(f"{part}, {name}", len(faults), f"of {len(was):,} facts differ")
    else:
        report.figure(f"{part}, {name}", largest, f"largest difference, {tolerance:g} allowed")
    return faults


def time_in_turns(versions, seconds: float, min_rounds: int) -> tuple[float, float]:
    """Return the release's seconds a call, and the median ratio of new to old within a round."""
    rounds, end = [], time.perf_counter() + seconds
    while len(rounds) < min_rounds or time.perf_counter() < end:
        rounds.append([ask([version], "take_turn")[0] for version in versions])
    old, new = np.transpose(rounds)
    return float(np.median(old)), float(np.median(new / old))


def check_speed(report: Report, versions, part: str, name: str) -> list[str]:
    """Time a case in both versions. A slow result counts only if a longer trial repeats it."""
    seconds, slowest = report.options.seconds, report.options.slowest
    ask(versions, "prepare", name)
    old, ratio = time_in_turns(versions, seconds, min_rounds=3)
    if ratio > slowest:
        old, ratio = time_in_turns(versions, 2 * seconds, min_rounds=7)
    report.figure(f"{part}, {name}", ratio, f"× the release's {old * 1e3:.4g} ms")
    return [f"It takes over {slowest:g} times as long."] if ratio > slowest else []


def run_cases(report: Report, versions) -> dict[str, list[str]]:
    """Run the chosen cases, and return the faults of each."""
    options, found = report.options, {}
    for part in options.parts:
        check = check_speed if part == "speed" else check_answers
        for name in ask(versions, "case_names", part)[0]:
            if options.only not in name:
                continue
            try:
                faults = check(report, versions, part, name)
            except CaseError as error:
                print(f"{part}, {name}")
                faults = [str(error).rstrip().replace("\n", "\n    ")]
            shown = faults if part == "surface" else faults[:LINES_SHOWN]
            for fault in shown:
                print(f"  MISMATCH: {fault}", flush=True)
            if len(shown) < len(faults):
                print(f"  and {len(faults) - len(shown)} more", flush=True)
            found[f"{part}, {name}"] = faults
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--commit", default=RELEASE, help="the release to compare with")
    parser.add_argument("--tree", type=Path, default=BENCHMARKS.parent, help="another checkout")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", default="", metavar="TEXT", help="cases with this in their name")
    parser.add_argument("--seconds", type=float, default=5.0, help="to time each case for")
    parser.add_argument("--slowest", type=float, default=1.1, help="the most that a ratio may be")
    report = Report(__doc__, parser)
    options = report.options
    release, tree = export(options.commit), options.tree.resolve()
    print(f"Comparing {tree / 'molbatch'} with {options.commit}.", flush=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(Version("the release", release, Path(scratch, "old"))) as old,
        closing(Version("the working tree", tree, Path(scratch, "new"))) as new,
    ):
        try:
            found = run_cases(report, (old, new))
        except CaseError as error:
            sys.exit(str(error))
    if not found:
        sys.exit(f"No case has {options.only!r} in its name.")
    if failed := [name for name, faults in found.items() if faults]:
        sys.exit(f"{len(failed)} of {len(found)} cases differ: {'; '.join(failed)}.")
    print(f"All {len(found)} cases agree with {options.commit}.")


if __name__ == "__main__":
    main()
