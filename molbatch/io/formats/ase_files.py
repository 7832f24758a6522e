"""ASE's trajectories and databases, and every other format that ase.io reads.

ase.io and ase.db are slow to import, so only the functions that use them import them.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from molbatch.errors import MolbatchError
from molbatch.io.formats import Format, normalize_name
from molbatch.io.records import ASE_UNITS, BadRecord, Dialect, Placed, Record, Records, in_chunks
from molbatch.io.report import Place
from molbatch.io.streams import Entry
from molbatch.options import ReadOptions

# ASE reads these from a server or a folder, not from a file.
_NOT_FILES = ("postgresql", "mysql", "bundletrajectory")


def _ase_can_read(name: str) -> bool:
    from ase.io.formats import ioformats

    return name in ioformats and ioformats[name].can_read


def _read(
    entry: Entry, options: ReadOptions, span: None, format: str | None = None
) -> Iterator[Records]:
    """Read a file in one of ASE's formats: this one, else the user's, else the one ASE guesses."""
    format = format or normalize_name(options.format or "ase")
    with entry.on_disk() as path:
        yield from in_chunks(entry.name, _read_frames(path.absolute(), entry.name, format))


def _read_frames(path: Path, name: str, format: str) -> Iterator[Placed]:
    from ase.io.formats import UnknownFileTypeError, filetype, ioformats

    number = 0
    # ASE's readers raise whatever their code happens to meet.
    try:
        format = filetype(str(path)) if format == "ase" else format
        if format in _NOT_FILES or format not in (*ioformats, "aselmdb"):
            raise UnknownFileTypeError(format)
        for number, build in enumerate(_open_frames(path, format), 1):
            try:
                yield Placed(build(), number)
            except BadRecord as error:
                yield Placed(error, number)
            except Exception as error:
                yield Placed(BadRecord(f"it is cut off or damaged ({error!r})"), number)
    except MolbatchError:
        raise
    except UnknownFileTypeError as error:
        raise MolbatchError(
            f"The format of {name} is not known ({error}). Give it with format= (--format)."
        ) from error
    except Exception as error:
        raise MolbatchError(
            f"{Place(name, number + 1)}: ASE cannot read it as {format} ({error!r}). The file "
            "may be cut off, or in another format, which format= (--format) gives."
        ) from error


def _open_frames(path: Path, format: str) -> Iterator[Callable[[], Record]]:
    """Yield for each frame a function that builds its record, so that one can fail alone."""
    import ase.io

    from molbatch.io.ase import from_atoms

    if format in ("db", "aselmdb"):
        yield from _open_database(path, format)
    elif format == "traj":
        with ase.io.Trajectory(path) as frames:
            for number in range(len(frames)):
                yield partial(lambda n: from_atoms(frames[n]), number)
    else:
        for atoms in ase.io.iread(path, ":", format, parallel=False, do_not_split_by_at_sign=True):
            yield partial(from_atoms, atoms)


def _open_database(path: Path, format: str) -> Iterator[Callable[[], Record]]:
    import ase.db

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
    record = from_atoms(atoms)
    record.dialect = dialect
    return record


ASE_DB = Format(names=("db",), suffixes=("db",), read=partial(_read, format="db"), units=ASE_UNITS)
ASE_LMDB = Format(
    names=("aselmdb",),
    suffixes=("aselmdb",),
    read=partial(_read, format="aselmdb"),
    units=ASE_UNITS,
)
ASE_IO = Format(
    names=("ase",),
    suffixes=("traj", "cif", "vasp", "poscar", "pwo", "gen", "xsf", "castep", "gro", "lammpstrj"),
    prefixes=("OUTCAR", "POSCAR", "CONTCAR", "XDATCAR", "vasprun"),
    delegates=_ase_can_read,
    read=_read,
    units=ASE_UNITS,
)
