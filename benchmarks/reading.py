"""Time reading extxyz into a Dataset, beside ase.io.read and, if installed, oxyz and extxyz.

oxyz needs Python 3.12. If the peers live in another environment, name its interpreter with
--peer-python. They give plain arrays, and do not look for labels or convert units.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ase.io
from harness import Report, public_data

import molbatch as mb

SOLVENT = "solvent/solvent_xtb_test.xyz"
FILES = {
    "acac/test_MD_300K.xyz": {},
    "ethanol_methanol/train_eth_meth.xyz": {},
    SOLVENT: {"energy_key": "energy_xtb", "forces_key": "forces_xtb"},
    "mad/mad_val_1000.xyz": {},
}
# Each is run once for every line of input, and is single-threaded like molbatch.
PEERS = {"oxyz": "read_batch(path, threads=1)", "extxyz": "read_dicts(path)"}
SERVER = """
import sys, {name}
print(flush=True)
for line in sys.stdin:
    path = line.rstrip("\\n")
    {name}.{call}
    print(flush=True)
"""


def peer_reader(name: str, python: str) -> Callable[[Path], None] | None:
    """Return a function that reads with a peer in its own process, which may run any Python."""
    process = subprocess.Popen(
        [python, "-c", SERVER.format(name=name, call=PEERS[name])],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )
    assert process.stdin and process.stdout
    requests, replies = process.stdin, process.stdout
    if not replies.readline():
        print(f"{name} cannot be imported by {python}, so it is left out.")
        return None

    def read(path: Path) -> None:
        print(path, file=requests, flush=True)
        if not replies.readline():
            sys.exit(f"{name} failed on {path}.")

    return read


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="has oxyz and extxyz")
    report, sets = Report(__doc__, parser), public_data() / "sets"
    peers = {name: peer_reader(name, report.options.peer_python) for name in PEERS}
    scratch = tempfile.TemporaryDirectory()
    large = Path(scratch.name, "solvent_xtb_test_5_times.xyz")  # It is read in several blocks.
    large.write_bytes((sets / SOLVENT).read_bytes() * 5)
    for name, options in {**FILES, large: FILES[SOLVENT]}.items():
        path = sets / name
        rivals = {
            "mb.Dataset": partial(mb.Dataset, path, **options),
            "ase.io.read": partial(ase.io.read, path, ":"),
            **{peer: partial(read, path) for peer, read in peers.items() if read},
        }
        report.race(path.stem, rivals, seconds=2)
    start = time.perf_counter()
    size = len(mb.Dataset(sets / "qm9/qm9_20k.tar.gz"))
    report.figure(f"QM9, {size} files in a tar.gz: mb.Dataset", time.perf_counter() - start, "s")


if __name__ == "__main__":
    main()
