"""The keys of the standard fields. docs/conventions.md gives their shapes, units and signs."""

from typing import TypeAlias

Key: TypeAlias = tuple[str, ...]
"""A field's path: ("energy",) has an entry a molecule, and ("atoms", "forces") one an atom."""

NUMBERS: Key = ("atoms", "numbers")
POSITIONS: Key = ("atoms", "positions")
CELL: Key = ("cell",)
PBC: Key = ("pbc",)
CHARGE: Key = ("charge",)
MULTIPLICITY: Key = ("multiplicity",)
NAME: Key = ("name",)

ENERGY: Key = ("energy",)
ENERGIES: Key = ("atoms", "energies")
FORCES: Key = ("atoms", "forces")
PARTIAL_CHARGES: Key = ("atoms", "charges")
STRESS: Key = ("stress",)
DIPOLE: Key = ("dipole",)

FIXED: Key = ("atoms", "fixed")
# [n, 3] bool, for atoms that are fixed along only some axes.
FIXED_AXES: Key = ("atoms", "fixed_axes")
MASSES: Key = ("atoms", "masses")
MOMENTA: Key = ("atoms", "momenta")

# The levels of the coordinates that a relaxation holds, by their number of atoms.
HELD_LEVELS = {2: "held_distances", 3: "held_angles", 4: "held_dihedrals"}

PAIR_I: Key = ("pairs", "i")
PAIR_J: Key = ("pairs", "j")
PAIR_SHIFT: Key = ("pairs", "shift")
BOND_I: Key = ("bonds", "i")
BOND_J: Key = ("bonds", "j")

# A molecule's position in its dataset, which is also its number in messages.
DATASET_INDEX: Key = ("dataset_index",)
# True for the molecules that only bring a batch to a fixed shape.
FILLER: Key = ("filler",)

GEOMETRY_KEYS = (POSITIONS, CELL, PBC)
PAIR_KEYS = (PAIR_I, PAIR_J, PAIR_SHIFT)

UNITS = {ENERGY: "eV", ENERGIES: "eV", FORCES: "eV/Å", STRESS: "eV/Å³", DIPOLE: "e·Å"}
# A structure without these fields is a neutral singlet.
DEFAULT_STATE = {CHARGE: 0, MULTIPLICITY: 1}
