"""The benchmarks share this way to time rivals, and a report that can be saved and compared."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

# The class in `mb.nn` for each name that `mb.train` takes as its `model`.
ARCHITECTURES = {"moments": "Moments", "painn": "PaiNN", "schnet": "SchNet"}


def public_data() -> Path:
    folder = os.environ.get("MOLBATCH_DATA")
    if not folder:
        sys.exit("Set MOLBATCH_DATA to the folder of public data.")
    return Path(folder)


def output_of(*command: object) -> str:
    """Run a program and return what it prints. If it fails, raise an error."""
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def time_together(
    rivals: Mapping[str, Callable[[], object]], seconds: float = 2.0, min_rounds: int = 3
) -> dict[str, float]:
    """Return each rival's median seconds a call. They take turns, so noise hits all alike."""
    for call in rivals.values():
        call()
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    end = time.perf_counter() + seconds
    rounds = 0
    while rounds < min_rounds or time.perf_counter() < end:
        rounds += 1
        for name, call in rivals.items():
            turn_ends = time.perf_counter() + 0.02
            while True:
                start = time.perf_counter()
                call()
                samples[name].append(time.perf_counter() - start)
                if time.perf_counter() >= turn_ends:
                    break
    return {name: statistics.median(times) for name, times in samples.items()}


class Report:
    """A report prints figures as they come. `--save` keeps them, and `--against` compares them."""

    def __init__(self, description: str | None, parser: argparse.ArgumentParser | None = None):
        parser = parser or argparse.ArgumentParser(description=description)
        parser.add_argument("--save", type=Path, help="write this run's figures to a JSON file")
        parser.add_argument("--against", type=Path, help="show the change from a saved run")
        self.options = parser.parse_args()
        against = self.options.against
        self._before: dict[str, float] = json.loads(against.read_text()) if against else {}
        self._figures: dict[str, float] = {}

    def figure(self, name: str, value: float, unit: str = "") -> None:
        self._figures[name] = value
        before = self._before.get(name)
        change = f"  ({value / before - 1:+.0%} from {before:.4g})" if before else ""
        print(f"{name:<64}{value:>10.4g} {unit}{change}", flush=True)
        if self.options.save:
            self.options.save.parent.mkdir(parents=True, exist_ok=True)
            self.options.save.write_text(json.dumps(self._figures, indent=1))

    def race(
        self, task: str, rivals: Mapping[str, Callable[[], object]], seconds: float = 2.0
    ) -> None:
        """Time the rivals, and report how many times faster the first is than each other."""
        times = time_together(rivals, seconds)
        ours, *peers = times
        for name, took in times.items():
            self.figure(f"{task}: {name}", took * 1e3, "ms")
        for peer in peers:
            self.figure(f"{task}: speed-up over {peer}", times[peer] / times[ours], "×")
