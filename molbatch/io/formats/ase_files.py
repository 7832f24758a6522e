"""ASE's trajectories and databases, and the files of programs, which programs/ reads.

ase.io and ase.db are slow to import, so only the functions that use them import them.
"""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from molbatch.errors import MolbatchError
from molbatch.io.formats import Format, normalize_name
from molbatch.io.records import ASE_UNITS, Dialect, Record, Records
from molbatch.io.streams import Entry, bare_name
from molbatch.options import ReadOptions

if TYPE_CHECKING:
    from molbatch.io.formats.programs.output import Frame, Output

_CIF_SUFFIXES = (".cif", ".mmcif", ".pdbx")
LOG_SUFFIXES = (".out", ".log", ".output", ".qout", ".qcout", ".nwo", ".gms")
# What ASE does not recognise, or only by a file's name.
_SIGNATURES = {
    "abinit-out": rb"\.Version \S+ of ABINIT",
    "aims-output": rb"Invoking FHI-aims|Reading geometry description geometry\.in",
    "cclib": rb"Psi4: An Open-Source Ab Initio",
    "cp2k-out": rb"\n CP2K\| version string",
    "espresso-out": rb"\n +Program PWSCF",
    "gaussian-out": rb"Entering Gaussian System|Entering Link 1 =|(?:Input|Standard) orientation:",
    "lammps-data": rb"\n[-+.\deE \t]+xlo[ \t]+xhi",
    "lammps-dump-text": rb"^\W*ITEM: (?:TIME|UNITS)",
    "vasp-out": rb"^ vasp\.\d",
    "vasp-xml": rb"^<\?xml.*\s+<modeling>",
}
# ASE reads these from a server or a folder, not from a file.
_NOT_FILES = ("postgresql", "mysql", "bundletrajectory")


def _can_read(name: str) -> bool:
    from ase.io.formats import ioformats

    return name in ("cclib", "cp2k-out") or (name in ioformats and ioformats[name].can_read)


def _read(
    entry: Entry, options: ReadOptions, span: None, format: str | None = None
) -> Iterator[Records]:
    """Read a file in this format, else in the user's, else in the one that its content shows."""
    from molbatch.io.formats.programs import cclib_logs, cif, codes, cp2k, lammps, logs, vasp
    from molbatch.io.formats.programs.output import Output

    readers = {
        "db": _open_database,
        "aselmdb": _open_database,
        "traj": _open_trajectory,
        "cclib": cclib_logs.read_with_cclib,
        "cif": cif.read_cif,
        "cp2k-out": cp2k.read_cp2k_log,
        "gaussian-out": logs.read_gaussian,
        "orca-output": logs.read_orca,
        "lammps-data": lammps.read_data,
        "lammps-dump-binary": lammps.read_binary_dump,
        "lammps-dump-text": lammps.read_dump,
        "runnerdata": codes.read_runner,
        "vasp-out": vasp.read_outcar,
        "vasp-xml": vasp.read_vasprun,
    }
    format = format or normalize_name(options.format or "ase")
    with entry.reopenable() as entry, entry.on_disk() as path:
        if format == "ase":
            format = _recognize(path.absolute(), entry)
        if format in _NOT_FILES:
            raise MolbatchError(f"{entry.name} is a file, which ASE's format {format} is not.")
        output = Output(entry, path.absolute(), options, format)
        if format == "cif" and cif.is_mmcif(output):
            yield from cif.read_mmcif(output)
        else:
            yield from output.gather(readers.get(format, codes.read_with_ase)(output))


def is_known_log(path: Path) -> bool:
    """Return whether a file has a log's suffix, and starts as some program's output does."""
    if not bare_name(path.name).lower().endswith(LOG_SUFFIXES):
        return False
    from molbatch.io.formats.programs.cclib_logs import find_parser

    entry = Entry.of(path)
    try:
        if _recognize(Path(bare_name(str(path))), entry) != "cclib":
            return True
        return find_parser(next(entry.blocks(1 << 20)).decode(), entry.name) is not None
    except MolbatchError:
        return False


def _recognize(path: Path, entry: Entry) -> str:
    """Return the name of a file's format."""
    from ase.io.formats import PEEK_BYTES, UnknownFileTypeError, filetype, match_magic

    is_log = path.suffix.lower() in (*LOG_SUFFIXES, ".fchk")
    is_log &= not re.search("OUTCAR|GEOMETRY", path.name)
    if path.suffix.lower() in _CIF_SUFFIXES:  # Their free text may look like any other format.
        return "cif"
    with entry.open() as file:
        # A shell on Windows saves a log as UTF-16.
        start = next(entry.blocks(1 << 20), b"") if is_log else file.read(PEEK_BYTES)
    for format, signature in _SIGNATURES.items():
        if re.search(signature, start):
            return format
    try:
        # ASE takes any .out for Quantum ESPRESSO's, and any .log for Gaussian's.
        if is_log:
            return match_magic(start[:PEEK_BYTES]).name
        if (format := filetype(str(path))) not in _NOT_FILES and _can_read(format):
            return format
    except UnknownFileTypeError:
        if start and is_log:
            return "cclib"
    raise MolbatchError(
        f"The format of {entry.name} is not known. Give it with format= (--format)."
    )


def _open_trajectory(output: Output) -> Iterator[Frame]:
    import ase.io

    from molbatch.io.ase import from_atoms

    with ase.io.Trajectory(output.path) as frames:
        for number in range(len(frames)):
            yield partial(lambda n: from_atoms(frames[n]), number)


def _open_database(output: Output) -> Iterator[Frame]:
    import ase.db

    path, format = output.path, output.format
    if format == "db":
        # ASE would add its tables to any other SQLite file.
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as connection:
            connection.execute("SELECT COUNT(*) FROM systems")
        database = ase.db.connect(path, "db", use_lock_file=False)
    else:
        try:
            from ase_db_backends.aselmdb import LMDBDatabase
        except ImportError as error:
            raise MolbatchError(
                f"Reading {path.name} needs another package: pip install ase-db-backends"
            ) from error
        database = LMDBDatabase(path, readonly=True, use_lock_file=False)
    try:
        dialect = _dialect_of(database.metadata)
        for row in database.select():
            yield partial(_from_row, row, dialect)
    finally:
        if format == "aselmdb":
            database.close()


def _dialect_of(metadata: dict[str, Any]) -> Dialect:
    """Return a database's dialect. SchNetPack records the units in the metadata."""
    stated = {str(k): str(v) for k, v in metadata.get("_property_unit_dict", {}).items() if v}
    if "_distance_unit" in metadata:
        stated["length"] = str(metadata["_distance_unit"])
    is_qm9 = "energy_U0" in stated
    labels = (("energy", "energy_U0"),) if is_qm9 else ()
    return Dialect("eV", stated=tuple(stated.items()), labels=labels, keeps_labels=is_qm9)


def _from_row(row: Any, dialect: Dialect) -> Record:
    from molbatch.io.ase import from_atoms

    atoms = row.toatoms()
    for name, value in (*row.key_value_pairs.items(), *row.data.items()):
        if isinstance(value, np.ndarray) and value.shape == (1,):
            value = value[0]
        if name in atoms.info and not np.array_equal(atoms.info[name], value):
            name = f"data_{name}"
        atoms.info[name] = value
    return from_atoms(atoms, dialect)


ASE_DB = Format(names=("db",), suffixes=("db",), read=partial(_read, format="db"), units=ASE_UNITS)
ASE_LMDB = Format(
    names=("aselmdb",),
    suffixes=("aselmdb",),
    read=partial(_read, format="aselmdb"),
    units=ASE_UNITS,
)
ASE_IO = Format(
    names=("ase",),
    suffixes=(
        "traj", "cif", "mmcif", "pdbx", "vasp", "poscar", "pwo", "gen", "xsf", "castep", "gro",
        "lammpstrj",
    ),
    prefixes=("OUTCAR", "POSCAR", "CONTCAR", "XDATCAR", "vasprun", "input.data"),
    delegates=_can_read,
    read=_read,
    units=ASE_UNITS,
)  # fmt: skip
