"""One module a format. Each has `read(entry, options, span)`, which yields `Records`.

A module that can cut a file into parts also has `spans(entry, options)`.
"""

from __future__ import annotations

import os
from importlib import import_module
from typing import Any

from molbatch.errors import MolbatchError
from molbatch.io.streams import bare_name

_MODULES = {
    "xyz": "xyz", "npz": "npz", "hdf5": "hdf5", "sdf": "sdf", "mol2": "mol2", "pdb": "pdb",
    "smiles": "smiles", "csv": "smiles", "db": "ase_files", "aselmdb": "ase_files",
}  # fmt: skip
_ALIASES = {
    "extxyz": "xyz", "exyz": "xyz", "qm9": "xyz", "trj": "xyz", "h5": "hdf5", "hdf": "hdf5",
    "mol": "sdf", "sd": "sdf", "ent": "pdb", "smi": "smiles", "tsv": "csv", "pq": "parquet",
}  # fmt: skip
_ASE_SUFFIXES = ("traj", "cif", "vasp", "poscar", "pwo", "gen", "xsf", "castep", "gro", "lammpstrj")
_ASE_NAMES = ("OUTCAR", "POSCAR", "CONTCAR", "XDATCAR", "vasprun")


def format_by_name(name: str) -> str | None:
    """The format that a file's name shows; "ase" leaves the choice to ase.io."""
    base = os.path.basename(bare_name(name))
    suffix = os.path.splitext(base)[1][1:].lower()
    suffix = _ALIASES.get(suffix, suffix)
    if suffix in _MODULES or suffix == "parquet":
        return suffix
    return "ase" if suffix in _ASE_SUFFIXES or base.startswith(_ASE_NAMES) else None


def checked_format(name: str) -> str:
    """The format that a user asked for, under its main name."""
    name = name.lower().lstrip(".")
    name = _ALIASES.get(name, name)
    if name not in (*_MODULES, "parquet", "store", "ase"):
        from ase.io.formats import ioformats

        if name not in ioformats or not ioformats[name].can_read:
            raise MolbatchError(
                f"There is no format {name!r}. The formats are extxyz, {', '.join(_MODULES)}, tsv, "
                "parquet, and any that ase.io reads, such as traj, cif or vasp-out."
            )
    return name


def reader_of(format: str) -> Any:
    return import_module(f"molbatch.io.formats.{_MODULES.get(format, 'ase_files')}")
