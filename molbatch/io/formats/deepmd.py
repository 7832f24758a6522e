"""DeePMD-kit's systems: folders of npy or raw arrays in eV and Å, which dpdata reads."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from molbatch.errors import MolbatchError
from molbatch.io.atom_types import ASK_FOR_ELEMENTS
from molbatch.io.formats import Format
from molbatch.io.parsing import atomic_number
from molbatch.io.records import Dialect, Record, Records
from molbatch.io.streams import Entry
from molbatch.keys import CELL, ENERGY, FORCES, NUMBERS, POSITIONS
from molbatch.options import ReadOptions

if TYPE_CHECKING:
    from molbatch.io.formats.programs.output import Frame, Output

_KEYS = {
    "coords": POSITIONS, "cells": CELL, "energies": ENERGY, "forces": FORCES,
    "virials": ("virial",),
}  # fmt: skip
_READ = {"type", "type_map", "real_atom_types", "coord", "box", "energy", "force", "virial"}


def _is_system(path: Path) -> bool:
    return (path / "type.raw").is_file()


def _read(entry: Entry, options: ReadOptions, span: None) -> Iterator[Records]:
    from molbatch.io.formats.programs.output import Output

    if not (entry.path and _is_system(entry.path)):
        raise MolbatchError(f"{entry.name} is not a DeePMD system. Name the folder with type.raw.")
    output = Output(entry, entry.path, options, "a DeePMD system")
    return output.gather(_read_frames(output))


def _read_frames(output: Output) -> Iterator[Frame]:
    from molbatch.io.formats.programs.output import import_extra

    folder, elements = output.path, output.options.elements
    dpdata = import_extra("dpdata", output.entry.name)
    reader = dpdata.system.load_format("deepmd/npy" if any(folder.glob("set.*")) else "deepmd/raw")
    data = reader.from_labeled_system(str(folder))
    names = data["atom_names"]
    if elements:
        output.used_options.add("elements")
        if (folder / "type_map.raw").exists() and list(elements) != names:
            output.caution(f"elements overrides the type_map.raw of {folder}.")
        names = elements
    table = np.array([atomic_number(name) or 0 for name in names])
    size = len(data["coords"])
    # A system of mixed formulas gives each frame its own types, and -1 for padding.
    types = np.broadcast_to(
        data.get("real_atom_types", data["atom_types"]), data["coords"].shape[:2]
    )
    if types.max() >= len(table) or not table[types[types >= 0]].all():
        raise MolbatchError(
            f"{folder} has numbered atom types, and no element is named for some of them. "
            f"{ASK_FOR_ELEMENTS}, starting with type 0."
        )
    arrays = {key: data[name] for name, key in _KEYS.items() if name in data}
    if data.get("nopbc"):
        del arrays[CELL]
    for key, values in arrays.items():
        if len(values) != size:
            raise MolbatchError(
                f"{folder} has {size} frames, but {key[-1]} for {len(values)}. Give every set the "
                "same arrays."
            )
    for name in {
        path.stem for path in (*folder.glob("*.raw"), *folder.glob("set.*/*.npy"))
    } - _READ:
        output.left_out[name] = "of a DeePMD system, only the structures and labels are read"

    def build(frame: int) -> Record:
        real = types[frame] >= 0
        fields = {NUMBERS: table[types[frame][real]]}
        for key, values in arrays.items():
            fields[key] = (values[frame][real] if len(key) > 1 else values[frame]).astype(float)
        return Record(fields, {"atoms": int(real.sum())})

    for frame in range(size):
        yield partial(build, frame)


DEEPMD = Format(
    names=("deepmd",),
    is_folder=_is_system,
    read=_read,
    units=Dialect("eV", knows_stress_sign=True),
)
