"""HDF5 with one group of arrays a molecule or formula: ANI-1, ANI-1x, ANI-2x, COMP6 and SPICE."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from molbatch.errors import MolbatchError
from molbatch.io.arrays import POSITION_NAMES, Conformers, first_of, read_conformers
from molbatch.io.formats import Format
from molbatch.io.parsing import plain_value
from molbatch.io.records import Dialect, Records
from molbatch.io.streams import Entry, damage_error, most_unpacked, unpacking_error
from molbatch.options import ReadOptions

if TYPE_CHECKING:
    import h5py

_ANI_1X_LEVEL = "wb97x_dz"
_MOST_DEPTH = 16


def _read(entry: Entry, options: ReadOptions, span: None) -> Iterator[Records]:
    import h5py  # It is slow to import.

    with entry.on_disk() as path:
        most = most_unpacked(path.stat().st_size)
        try:
            with h5py.File(path, "r", locking=False) as file:
                left_out: dict[str, str] = {}
                groups = _find_conformers(file, entry.name, options, left_out, most)
                chunk = None
                for chunk in read_conformers(groups, options.matrices):
                    chunk.left_out |= left_out
                    yield chunk
        except (OSError, RuntimeError, KeyError, ValueError, TypeError) as error:
            raise damage_error(entry.name, error) from error
    if chunk is None:
        raise MolbatchError(
            f"No group of {entry.name} holds positions under one of the names "
            f"{', '.join(POSITION_NAMES)}. The ANI and SPICE layouts are read."
        )


def _find_conformers(
    group: h5py.Group, file: str, options: ReadOptions, left_out: dict[str, str], most: int
) -> Iterator[Conformers]:
    """Yield each group with positions at or below this one. No array may exceed `most` bytes."""
    import h5py

    arrays, children = {}, []
    for name in group:
        # Links and external storage could lead to any other file.
        member = group[name] if isinstance(group.get(name, getlink=True), h5py.HardLink) else None
        if isinstance(member, h5py.Group) and group.name.count("/") < _MOST_DEPTH:
            children.append(name)
        elif isinstance(member, h5py.Dataset) and not (member.external or member.is_virtual):
            if math.prod(member.shape or ()) * member.dtype.itemsize > most:
                raise unpacking_error(file, most)
            if member.shape is not None:
                arrays[name] = member
        else:
            left_out[name] = "it is a link to data elsewhere"
    if first_of(POSITION_NAMES, arrays):
        yield _describe_group(group, arrays, file, options)
    elif arrays:
        left_out[group.name] = f"this group of {file} has no positions"
    for name in children:
        yield from _find_conformers(group[name], file, options, left_out, most)


def _describe_group(
    group: h5py.Group, arrays: dict[str, Any], file: str, options: ReadOptions
) -> Conformers:
    """Return a group's arrays, with the units and labels that their names and attributes give."""
    left_out = {}
    for name in {"coordinatesHE", "energiesHE"} & arrays.keys():
        del arrays[name]
        left_out[name] = "ANI-1 sets these high-energy conformers apart from its data"
    if "smiles" in arrays and arrays["smiles"].dtype == "S1":  # ANI-1 has a letter an entry.
        arrays["smiles"] = np.array(b"".join(np.ravel(arrays["smiles"][()])))
    stated = _stated_units(group.file) | _stated_units(group)
    for name, array in arrays.items():
        attributes = getattr(array, "attrs", {})
        if unit := first_of(("units", "unit"), attributes):
            subject = "length" if name in POSITION_NAMES else name
            stated[subject] = str(plain_value(attributes[unit]))
    levels = [
        name for name in arrays if "." in name and name.endswith(("energy", "energies", "forces"))
    ]
    labels = [("energy", "energies")] if "energies" in arrays else []
    caution = ""
    if levels:
        for name in levels:
            stated.setdefault(name, "{energy}/{length}" if name.endswith("forces") else "{energy}")
        labels, caution = _choose_level_of_theory(levels, options)
    is_spice = "conformations" in arrays
    is_ani = "coordinates" in arrays and first_of(("species", "atomic_numbers"), arrays)
    dialect = Dialect(
        energy_unit="hartree" if is_spice or is_ani else None,
        length_unit="bohr" if is_spice else "Å",
        stated=tuple(stated.items()),
        labels=tuple(labels),
        keeps_labels=bool(levels),
        caution=caution,
    )
    title = group.name.strip("/") or None
    return Conformers(file, arrays, dialect, title, bool(levels), left_out)


def _stated_units(group: h5py.Group) -> dict[str, str]:
    """Return the units that attributes such as energy_unit state, by field name."""
    names = [name for name in group.attrs if name.endswith(("_unit", "_units"))]
    return {name.rpartition("_")[0]: str(plain_value(group.attrs[name])) for name in names}


def _choose_level_of_theory(
    names: list[str], options: ReadOptions
) -> tuple[list[tuple[str, str]], str]:
    """Return ANI-1x's labels, which must share a level of theory, and what to tell the user."""
    chosen = options.energy_key or options.forces_key or options.gradient_key
    level = chosen.rpartition(".")[0] if chosen else _ANI_1X_LEVEL
    labels = [(label, f"{level}.{label}") for label in ("energy", "forces")]
    labels = [(label, name) for label, name in labels if name in names]
    caution = (
        f"The file has several levels of theory. The labels are ANI-1x's own, {level}; choose "
        "another level with energy_key, and its forces follow."
    )
    return labels, caution if labels and not chosen else ""


# Units are left open here, as each layout has its own.
HDF5 = Format(names=("hdf5", "h5", "hdf"), suffixes=("hdf5", "h5", "hdf"), read=_read, cost=2)
