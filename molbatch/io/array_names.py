"""What the names of arrays say in npz, HDF5 and Parquet files, whose layouts have no standard."""

from __future__ import annotations

import re
from collections.abc import Collection, Container, Iterable, Mapping

from molbatch.io.electronic_state import CHARGE_NAMES
from molbatch.io.labels import PER_ATOM_ENDINGS, quantity_of
from molbatch.keys import ENERGY, FORCES, Key
from molbatch.options import ReadOptions, spell_option

_POSITIONS = ("positions", "coordinates", "coords", "conformations", "R", "pos")
_ELEMENTS = ("atomic_numbers", "numbers", "nuclear_charges", "species", "z", "Z", "symbols")
_CELLS = re.compile(
    r"(unit_?|simulation_)?(cells?|lattices?|box(es)?)(_?(vectors|matrix))?", re.IGNORECASE
)
ATOM_COUNTS = re.compile(r"n|nat|n_?(atom|node)s?|num(ber_of)?_?(atom|node)s", re.IGNORECASE)
_PER_ATOM = (
    *PER_ATOM_ENDINGS, "dipoles", "quadrupoles", "octupoles", "volumes", "hirdipole", "velocities",
    "velocity", "momenta", "masses", "positions", "coordinates", "coords", "force-corrections",
    "tags", "types", "fixed", "cm5", "hirshfeld", "mulliken", "spindensities", "qa",
)  # fmt: skip
_PER_MOLECULE = (
    "dipole", "quadrupole", "octupole", "stress", "virial", "polarizability", "cell", "pbc",
)  # fmt: skip
_ATOM_WORD = re.compile(r"(?<![a-z])(atom|atomic)(?![a-z])")
_VECTOR_WORD = re.compile(r"dipoles|d|(.*_)?dipole_?moments?(_.*)?|.*rotational_constants")


def first_of(names: Iterable[str], arrays: Container[str]) -> str | None:
    """Return the first of the names that `arrays` has, or None."""
    return next((name for name in names if name in arrays), None)


def find_positions(names: Container[str], options: ReadOptions) -> str | None:
    """Return the name of the positions, if it is among these."""
    return first_of([options.positions_key] if options.positions_key else _POSITIONS, names)


def find_elements(names: Container[str], options: ReadOptions) -> str | None:
    """Return the name of the atomic numbers or symbols, if it is among these."""
    return first_of([options.numbers_key] if options.numbers_key else _ELEMENTS, names)


def find_cell(entries: Mapping[str, tuple[int, ...]], options: ReadOptions) -> str | None:
    """Return the user's name for the cell, or else a usual one whose shape is that of vectors."""
    if options.cell_key is not None:
        return options.cell_key
    fitting = [
        name for name, shape in entries.items() if shape[-2:] == (3, 3) or shape[-1:] == (9,)
    ]
    return first_of(["cell", *filter(_CELLS.fullmatch, fitting)], fitting)


def find_charge(names: Collection[str]) -> tuple[tuple[str, str], ...]:
    """Return the entry of `Dialect.labels` for a charge that has no usual name, if there is one."""
    if not CHARGE_NAMES.isdisjoint(name.lower() for name in names):
        return ()
    name = "Q" if "Q" in names and "R" in names else first_of(["smiles"], names)  # PhysNet, SPICE
    return (("charge", name),) if name else ()


def describe_candidates(shapes: Mapping[str, tuple[object, ...]], options: ReadOptions) -> str:
    """Return which of the positions and elements are missing, and the arrays to choose from."""
    missing = {
        option: f"the {option} {chosen!r}" if (chosen := getattr(options, option)) else what
        for option, what, found in (
            ("positions_key", "positions under a usual name", find_positions(shapes, options)),
            ("numbers_key", "elements under a usual name", find_elements(shapes, options)),
        )
        if found is None
    }
    listed = [f"{name} [{', '.join(map(str, shape))}]" for name, shape in shapes.items()]
    more = f" and {len(listed) - 60} more" if len(listed) > 60 else ""
    ways = " and ".join(map(spell_option, missing))
    return (
        f"it lacks {' and '.join(missing.values())}. Give {ways}, choosing from: "
        f"{', '.join(listed[:60]) or 'no arrays'}{more}"
    )


def label_of_array(name: str, options: ReadOptions) -> Key | None:
    """Return ENERGY or FORCES if the name of an array suggests that label's shape."""
    if name in (options.forces_key, options.gradient_key):
        return FORCES
    if name.lower().endswith(("energy", "energies")) or name in ("E", options.energy_key):
        return ENERGY
    if name.lower().endswith(("forces", "gradient", "gradients")) or name == "F":
        return FORCES
    return None


def is_per_atom_by_name(name: str, entry: tuple[int, ...], options: ReadOptions) -> bool | None:
    """Return whether an array that is as long as the atoms has a row for each, or None if unsure.

    `entry` is its shape in one frame. Only the name counts, as a vector is 3 long in any molecule.
    """
    lower = name.lower()
    if label_of_array(name, options) == FORCES:
        return True
    if entry == (1,) or quantity_of((name,), options) in ("stress", "virial"):
        return False
    if _ATOM_WORD.search(lower):
        return True
    if entry == (3,) and _VECTOR_WORD.fullmatch(lower):
        return False
    if lower.endswith(_PER_ATOM):
        return True
    return False if lower.endswith(_PER_MOLECULE) or _CELLS.fullmatch(name) else None


def could_be_tensor(entry: tuple[int, ...]) -> bool:
    """Return whether a shape is also that of a molecule's vector or tensor."""
    return set(entry) == {3} or entry in ((6,), (9,))


def describe_unknown_level(name: str) -> str:
    """Return the caution for an array whose level three atoms leave open."""
    return (
        f"With 3 atoms, nothing shows whether {name!r} has a row an atom or is a vector or tensor, "
        f"so it is a field of the molecule. If it is per atom, name it 'atomic_{name}'."
    )
