"""NumPy archives: MD17, rMD17, and any other whose arrays have usual names or are named."""

from __future__ import annotations

import dataclasses
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError

import numpy as np

from molbatch.errors import MolbatchError
from molbatch.io import array_names as names
from molbatch.io.arrays import Conformers, read_conformers
from molbatch.io.formats import Format
from molbatch.io.records import NO_UNITS, Dialect, Records
from molbatch.io.streams import Entry, damage_error, most_unpacked, unpacking_error
from molbatch.options import ReadOptions

_RENAMED = {"e_unit": "energy_unit", "r_unit": "length_unit"}
_RMD17 = Dialect(
    "kcal/mol", stated=(("old_energies", "{energy}"), ("old_forces", "{energy}/{length}"))
)
_MD17 = Dialect("kcal/mol")
_LIKE_MD17 = Dialect(
    "kcal/mol",
    caution="The arrays have MD17's names, so they were read in its kcal/mol. If they are in "
    "another unit, give energy_unit.",
)


def _read(entry: Entry, options: ReadOptions, span: None) -> Iterator[Records]:
    with entry.on_disk() as path:
        try:
            arrays, left_out = _load_arrays(path, entry.name)
        except (
            zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError, RuntimeError, TokenError,
            SyntaxError,
        ) as error:  # fmt: skip
            raise damage_error(entry.name, error) from error
    if not (names.find_positions(arrays, options) and names.find_elements(arrays, options)):
        shapes = {name: array.shape for name, array in arrays.items()}
        pickled = f" Pickled, and never loaded: {', '.join(left_out)}." if left_out else ""
        raise MolbatchError(f"{entry.name}: {names.describe_candidates(shapes, options)}.{pickled}")
    dialect = NO_UNITS
    if {"nuclear_charges", "coords"} <= arrays.keys():
        dialect = _RMD17
    elif {"R", "z"} <= arrays.keys():
        dialect = _MD17 if {"theory", "md5"} & arrays.keys() else _LIKE_MD17
    if "R" in arrays and "lattice" in arrays and arrays["lattice"].shape[-2:] == (3, 3):
        arrays["lattice"] = arrays["lattice"].swapaxes(-1, -2)  # sGDML has the vectors in columns.
    found = {
        "energy": names.first_of(("energies", "E"), arrays),
        "forces": names.first_of(["F"], arrays),
    }
    labels = [(label, name) for label, name in found.items() if name]
    dialect = dataclasses.replace(dialect, labels=(*labels, *names.find_charge(arrays)))
    for old, new in _RENAMED.items():
        if old in arrays and new not in arrays:
            arrays[new] = arrays.pop(old)
    conformers = Conformers(entry.name, arrays, dialect, left_out=left_out)
    yield from read_conformers(lambda: [conformers], options)


def _load_arrays(path: Path, name: str) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return the arrays, and why others are left out. Sizes are checked and nothing unpickled."""
    arrays, left_out = {}, {}
    most = most_unpacked(path.stat().st_size)
    with zipfile.ZipFile(path) as archive:
        if sum(info.file_size for info in archive.infolist()) > most:
            raise unpacking_error(name, most)
        for info in archive.infolist():
            key = info.filename.removesuffix(".npy")
            with archive.open(info) as member:
                old = np.lib.format.read_magic(member) == (1, 0)
                read_header = (
                    np.lib.format.read_array_header_1_0
                    if old
                    else np.lib.format.read_array_header_2_0
                )
                shape, _, dtype = read_header(member)
                if dtype.hasobject:
                    left_out[key] = "it holds pickled objects, which are never loaded"
                    continue
                if math.prod(shape) * max(dtype.itemsize, 1) > info.file_size:
                    raise ValueError(f"{key!r} claims the shape {shape}, but holds less")
                member.seek(0)
                arrays[key] = np.lib.format.read_array(member, allow_pickle=False)
    return arrays, left_out


# Units are left open here, as each data set has its own.
NPZ = Format(names=("npz",), suffixes=("npz",), read=_read, cost=1)
