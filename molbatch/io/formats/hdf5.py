"""HDF5 with groups of arrays at any depth, as in ANI, COMP6, SPICE, Transition1x and QM7-X."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from molbatch.errors import MolbatchError
from molbatch.io import array_names as names
from molbatch.io.arrays import Conformers, read_conformers
from molbatch.io.electronic_state import CHARGE_NAMES, MULTIPLICITY_NAMES, SPIN_NAMES
from molbatch.io.formats import Format
from molbatch.io.parsing import plain_value
from molbatch.io.records import Dialect, Records
from molbatch.io.streams import Entry, damage_error, most_unpacked, unpacking_error
from molbatch.io.units import UNIT_KEY, subject_of
from molbatch.options import ReadOptions

if TYPE_CHECKING:
    import h5py

_ANI_1X_LEVEL, _TRANSITION_1X_LEVEL = "wb97x_dz", "wB97x_6-31G(d)"
_MOST_DEPTH, _MOST_LISTED = 16, 200
_UNIT_ATTRIBUTES = ("units", "unit", "u")
_INHERITED = CHARGE_NAMES | MULTIPLICITY_NAMES | SPIN_NAMES
_LIKE_AIMNET = (
    "The arrays have AIMNet2's names, so they were read in its eV. If they are in another unit, "
    "give energy_unit."
)


def _read(entry: Entry, options: ReadOptions, span: None) -> Iterator[Records]:
    import h5py  # It is slow to import.

    with entry.on_disk() as path:
        most = most_unpacked(path.stat().st_size)
        try:
            with h5py.File(path, "r", locking=False) as file:
                walk, chunk = _Walk(entry.name, options, most), None
                for chunk in read_conformers(lambda: walk.find(file, {}, {}, set()), options):
                    chunk.left_out |= walk.left_out
                    chunk.notes |= walk.notes
                    yield chunk
        except (OSError, RuntimeError, KeyError, ValueError, TypeError) as error:
            raise damage_error(entry.name, error) from error
    if chunk is None and names.find_positions(walk.shapes, options):
        raise MolbatchError(f"{entry.name} holds no frames.")
    if chunk is None:
        raise MolbatchError(
            f"{entry.name}: {names.describe_candidates(walk.shapes, options)}. A key may be a "
            "path, such as 'geometry/xyz'."
        )


@dataclass
class _Walk:
    """The search of a file for the groups that hold positions.

    Attributes:
        most: The bytes that no array may exceed.
        shapes: The first arrays that were met, for a message if none has the positions.
        left_out, notes: What to add to the report.
    """

    file: str
    options: ReadOptions
    most: int
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    notes: set[str] = field(default_factory=set)

    def find(
        self, group: h5py.Group, above: dict[str, Any], inherited: dict[str, Any], seen: set[int]
    ) -> Iterator[Conformers]:
        """Yield each group with positions at or below this one.

        Args:
            group: Where to start.
            above: The arrays of its parent.
            inherited: The attributes of the groups above it that hold for it too.
            seen: The addresses of the groups with several names that were visited.
        """
        import h5py

        options, info = self.options, h5py.h5o.get_info(group.id)
        if info.rc > 1:
            if info.addr in seen:
                self.notes.add("Groups that are linked under several names were read once.")
                return
            seen.add(info.addr)
        arrays, children = self._list_members(group)
        attributes = inherited | _read_attributes(group)
        if not names.find_positions(arrays, options):
            self._pass_over(group, arrays, bool(children))
        elif _repeats_a_frame(arrays, above, options):
            self.notes.add("Groups that only repeat a frame of their parent were read once.")
        else:
            if not names.find_elements(arrays, options) and names.find_elements(above, options):
                shared = not names.find_positions(above, options)
                arrays = {
                    k: v for k, v in above.items() if shared or names.find_elements([k], options)
                } | arrays
            yield _describe_group(group, arrays, attributes, self.file, options)
        inherited = {
            name: value
            for name, value in attributes.items()
            if name.lower() in _INHERITED or name == options.charge_key or UNIT_KEY.fullmatch(name)
        }
        for name in children:
            yield from self.find(group[name], arrays, inherited, seen)

    def _list_members(self, group: h5py.Group) -> tuple[dict[str, Any], list[str]]:
        """Return a group's arrays, with those that options name by a path, and its subgroups."""
        import h5py

        paths = [v for k, v in vars(self.options).items() if k.endswith("_key") and v and "/" in v]
        if group.name != "/":  # A path from the root would give each group the same positions.
            paths = [x for x in paths if x != self.options.positions_key or x[0] != "/"]
        arrays, children = {}, []
        for name in (*group, *paths):
            member = _open_member(group, name)
            if isinstance(member, h5py.Dataset) and not (member.external or member.is_virtual):
                if math.prod(member.shape or ()) * member.dtype.itemsize > self.most:
                    raise unpacking_error(self.file, self.most)
                if member.shape is not None:
                    arrays[name] = member
            elif name in paths:
                continue
            elif not isinstance(member, h5py.Group) or group.name.count("/") >= _MOST_DEPTH:
                self.left_out[name] = "it is a link to data elsewhere"
            elif isinstance(group.get(name, getlink=True), h5py.HardLink):
                children.append(name)
            else:
                self.notes.add("Groups that are linked under several names were read once.")
        return arrays, children

    def _pass_over(self, group: h5py.Group, arrays: dict[str, Any], is_parent: bool) -> None:
        """Note the arrays of a group without positions, unless subgroups or options use them."""
        title = group.name.rpartition("/")[2]
        arrays = {name: array for name, array in arrays.items() if "/" not in name}
        if "value" in arrays:  # H5MD's name for every quantity, beside its steps and times.
            arrays = {"value": arrays["value"]}
        for name, array in arrays.items():
            if len(self.shapes) < _MOST_LISTED:
                shown = f"{group.name[1:]}/value" if name == "value" and title else name
                self.shapes.setdefault(shown, array.shape)
        if is_parent and names.find_elements(arrays, self.options):
            return
        chosen = [v for v in vars(self.options).values() if isinstance(v, str) and "/" in v]
        unused = [x for x in arrays if not any(f"/{v}".endswith(f"/{title}/{x}") for v in chosen)]
        # A million groups may each have such a subgroup, which is named once.
        if unused and len(self.left_out) < _MOST_LISTED:
            self.left_out.setdefault(
                title or "/",
                f"the group {group.name} of {self.file} has no positions. A key option can name an "
                f"array there, such as {unused[0]!r}, by its path",
            )


def _open_member(group: h5py.Group, path: str, hops: int = 0) -> h5py.HLObject | None:
    """Return what a path leads to inside the file, or None. External links are never followed."""
    import h5py

    member = group.file if path.startswith("/") else group
    for name in filter(None, path.split("/")):
        link = member.get(name, getlink=True) if isinstance(member, h5py.Group) else None
        if isinstance(link, h5py.HardLink):
            member = member[name]
        elif isinstance(link, h5py.SoftLink) and hops < 2:
            member = _open_member(member, link.path, hops + 1)
        else:
            return None
    return member


def _read_attributes(member: h5py.HLObject) -> dict[str, np.ndarray]:
    """Return the attributes that are numbers or text."""
    found = {}
    for name in member.attrs:
        with suppress(OSError, TypeError):  # h5py has no NumPy type for some.
            found[name] = np.asarray(member.attrs[name])
    return {name: value for name, value in found.items() if value.dtype.kind in "biufSU"}


def _repeats_a_frame(arrays: dict[str, Any], above: dict[str, Any], options: ReadOptions) -> bool:
    """Return whether a group is one of its parent's frames again, as Transition1x's product is."""
    name = names.find_positions(arrays, options)
    if name is None or not arrays.keys() <= above.keys() or len(above[name].shape) != 3:
        return False
    if arrays[name].shape not in (above[name].shape[1:], (1, *above[name].shape[1:])):
        return False
    return any(
        all(
            np.array_equal(array[()], above[key][()])
            if array.shape == above[key].shape
            else above[key].shape[:1] == above[name].shape[:1]
            and np.array_equal(np.ravel(array[()]), np.ravel(above[key][frame]))
            for key, array in arrays.items()
        )
        for frame in np.flatnonzero((above[name][()] == arrays[name][()]).all((1, 2)))
    )


def _describe_group(
    group: h5py.Group,
    arrays: dict[str, Any],
    attributes: dict[str, np.ndarray],
    file: str,
    options: ReadOptions,
) -> Conformers:
    """Return a group's arrays, with the units and labels that their names and attributes give."""
    arrays, left_out = dict(arrays), {}
    for name in {"coordinatesHE", "energiesHE"} & arrays.keys():
        del arrays[name]
        left_out[name] = "ANI-1 sets these high-energy conformers apart from its data"
    stated = _stated_units(arrays, attributes, options)
    if "smiles" in arrays and arrays["smiles"].dtype == "S1":  # ANI-1 has a letter an entry.
        arrays["smiles"] = np.array(b"".join(np.ravel(arrays["smiles"][()])))
    for name, value in attributes.items():
        if name != "name" and not subject_of(name, stated):
            arrays.setdefault(name, value)
    levels = [
        name for name in arrays if "." in name and name.endswith(("energy", "energies", "forces"))
    ]
    for name in levels:
        stated.setdefault(name, "{energy}/{length}" if name.endswith("forces") else "{energy}")
    # ANI-2x has the parts of its energy beside it, under names like those of levels of theory.
    has_levels = bool(levels) and ("energies" not in arrays or options.energy_key in levels)
    labels, caution = [("energy", "energies")] if "energies" in arrays else [], ""
    if has_levels:
        labels, caution = _choose_level_of_theory(levels, options)
    unit = None
    is_spice = "conformations" in arrays
    if is_spice or ("coordinates" in arrays and {"species", "atomic_numbers"} & arrays.keys()):
        unit = "hartree"
    elif "atXYZ" in arrays or f"{_TRANSITION_1X_LEVEL}.energy" in arrays:  # The first is QM7-X.
        unit = "eV"
    elif {"coord", "numbers"} <= arrays.keys():
        unit, caution = "eV", _LIKE_AIMNET
    dialect = Dialect(
        energy_unit=unit,
        length_unit="bohr" if is_spice else "Å",
        stated=tuple(stated.items()),
        labels=(*labels, *names.find_charge(arrays)),
        keeps_labels=has_levels,
        caution=caution,
    )
    title = group.name.strip("/") or None
    return Conformers(file, arrays, dialect, title, bool(levels), left_out)


def _stated_units(
    arrays: dict[str, Any], attributes: dict[str, np.ndarray], options: ReadOptions
) -> dict[str, str]:
    """Return the units that the attributes of a group and of its arrays state, by field name."""
    fields = {name.lower() for name in (*arrays, *attributes)}
    found = {subject_of(name, fields): value for name, value in attributes.items()}
    subjects = {
        names.find_cell({name: array.shape for name, array in arrays.items()}, options): "cell",
        names.find_positions(arrays, options): "length",
    }
    for name, array in arrays.items():
        for attribute in array.attrs:
            if attribute.lower() in _UNIT_ATTRIBUTES:
                found[subjects.get(name, name.lower())] = array.attrs[attribute]
    texts = {
        name: plain_value(np.ravel(value)[0])
        for name, value in found.items()
        if name and np.size(value)
    }
    return {name: str(text) for name, text in texts.items()}


def _choose_level_of_theory(
    labelled: list[str], options: ReadOptions
) -> tuple[list[tuple[str, str]], str]:
    """Return ANI-1x's labels, which must share a level of theory, and what to tell the user."""
    chosen = options.energy_key or options.forces_key or options.gradient_key
    # One group's levels say nothing of another's, so only these two sets have a default.
    own = _TRANSITION_1X_LEVEL if f"{_TRANSITION_1X_LEVEL}.energy" in labelled else _ANI_1X_LEVEL
    level = chosen.rpartition(".")[0] if chosen else own
    labels = [(label, f"{level}.{label}") for label in ("energy", "forces")]
    labels = [(label, name) for label, name in labels if name in labelled]
    caution = (
        f"The file has several levels of theory. The labels are ANI-1x's own, {level}; choose "
        "another level with energy_key, and its forces follow."
    )
    return labels, caution if labels and not chosen and own == _ANI_1X_LEVEL else ""


# Units are left open here, as each layout has its own.
HDF5 = Format(
    names=("hdf5", "h5", "hdf"), suffixes=("hdf5", "h5", "hdf", "h5md"), read=_read, cost=2
)
