"""Finding the elements of atoms that have only a name or a force field's type.

"CA" is a carbon of a protein or calcium, and "NA" a nitrogen of a ring or sodium. The distance to
the nearest atom tells them apart.
"""

from __future__ import annotations

import numpy as np
from ase.data import atomic_numbers, covalent_radii

# What Amber (first line) and CHARMM call single ions.
IONS = {
    "IP": "Na", "IM": "Cl", "C0": "Ca", "QC": "Cs", "QK": "K", "QL": "Li", "QN": "Na", "QR": "Rb",
    "SOD": "Na", "POT": "K", "CLA": "Cl", "CAL": "Ca", "LIT": "Li", "RUB": "Rb", "CES": "Cs",
    "BAR": "Ba", "CAD": "Cd",
}  # fmt: skip
# Names and types start with one letter for their element, except for these.
TWO_LETTERS = ("Cl", "Br", "Si", "Se", "Fe", "Zn", "Mg", "Mn", "Li", "Al")
_ORGANIC = (*"HCNOFPSI",)


def element_of_ion(label: str) -> int | None:
    """Return the element of an atom with no bonds, from a label such as "NA", "Cl-" or "SOD"."""
    symbol = label.strip("+-0123456789")
    symbol = IONS.get(label.upper()) or IONS.get(symbol.upper()) or symbol.capitalize()
    return atomic_numbers.get(symbol) or None


def element_of_first_letter(label: str) -> int | None:
    """Return the organic element that a label such as "ca", "HG1" or "2C" starts with."""
    letter = label.lstrip("0123456789")[:1].upper()
    return atomic_numbers[letter] if letter in _ORGANIC else None


def find_nearest(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the [n] distances in Å to the nearest other atom, and its [n] indices."""
    from scipy.spatial import KDTree  # It is slow to import.

    distances, indices = KDTree(np.nan_to_num(positions)).query(np.nan_to_num(positions), k=[2])
    return distances[:, 0], np.minimum(indices[:, 0], len(positions) - 1)


def choose_element(light: int, heavy: int, distance: float, neighbour: int) -> int:
    """Return that of two elements whose bond to a neighbour would be nearer `distance` in Å."""
    radius = distance - covalent_radii[neighbour]
    # The noble gases are small, but have no bonds.
    middle = max(covalent_radii[[light, heavy]].mean(), covalent_radii[light] + 0.12)
    return light if radius < middle + 0.4 * (heavy in (2, 10)) else heavy
