"""CP2K's trajectories, which are xyz files with other files beside them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from molbatch.errors import MolbatchError
from molbatch.io.formats import Format
from molbatch.io.records import ASE_UNITS, Records
from molbatch.io.streams import Entry
from molbatch.options import ReadOptions

_NAME = re.compile(r"(.+)-(pos|frc|vel)-(\d+\.xyz(?:\.\w+)?)")
_CELLS = re.compile(r"(.+)-(\d+)\.cell")


def _is_trajectory(entry: Entry) -> bool:
    match = entry.path and _NAME.fullmatch(entry.path.name)
    return bool(match and match[2] == "pos")


def _find_trajectory(path: Path) -> Path | None:
    """Return the file of positions that a file of forces, velocities or cells, or a log, is of."""
    if path.suffix in (".out", ".log", ".output"):
        from molbatch.io.formats.programs.cp2k import find_project

        project = find_project(path)[0]
        return path.parent / f"{project}-pos-1.xyz" if project else None
    if match := _CELLS.fullmatch(path.name):
        return path.with_name(f"{match[1]}-pos-{match[2]}.xyz")
    match = _NAME.fullmatch(path.name)
    return path.with_name(f"{match[1]}-pos-{match[3]}") if match and match[2] != "pos" else None


def _read(entry: Entry, options: ReadOptions, span: None) -> Iterator[Records]:
    from molbatch.io.formats.programs.cp2k import read_trajectory

    if not _is_trajectory(entry):
        raise MolbatchError(f"{entry.name} is not a file named PROJECT-pos-1.xyz. Omit format=.")
    return read_trajectory(entry, options)


CP2K_TRAJECTORY = Format(
    names=("cp2k-xyz",),
    claims=_is_trajectory,
    owner=_find_trajectory,
    read=_read,
    units=ASE_UNITS,
)
