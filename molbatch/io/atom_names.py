"""Finding the elements of atoms that have only a name or a force field's type.

"CA" is a carbon of a protein or calcium, and "NA" a nitrogen of a ring or sodium. The distance to
the nearest atom tells them apart.
"""

from __future__ import annotations

import re

import numpy as np
from ase.data import atomic_numbers, covalent_radii

from molbatch.io.parsing import atomic_number

# What Amber (first line) and CHARMM call single ions.
IONS = {
    "IP": "Na", "IM": "Cl", "C0": "Ca", "QC": "Cs", "QK": "K", "QL": "Li", "QN": "Na", "QR": "Rb",
    "SOD": "Na", "POT": "K", "CLA": "Cl", "CAL": "Ca", "LIT": "Li", "RUB": "Rb", "CES": "Cs",
    "BAR": "Ba", "CAD": "Cd",
}  # fmt: skip
# Names and types start with one letter for their element, except for these.
TWO_LETTERS = ("Cl", "Br", "Si", "Se", "Fe", "Zn", "Mg", "Mn", "Li", "Al")
_ORGANIC = (*"HCNOFPSI",)
# Amino acids and nucleotides, also as Amber and CHARMM name them. Each element has one letter.
_POLYMER_RESIDUE = re.compile(
    "[NC]?(ALA|ARG|AS[NPH]|CY[SXM]|GL[NUYH]|HI[SDEP]|HS[DEP]|ILE|LEU|LY[SN]|MET|PHE|PRO|SER|THR|TRP"
    "|TYR|VAL)|D[ACGT][35]?|[ACG][35]?"
)


def element_of_ion(label: str) -> int | None:
    """Return the element of an atom with no bonds, from a label such as "NA", "Cl-" or "SOD"."""
    symbol = label.strip("+-0123456789")
    symbol = IONS.get(label.upper()) or IONS.get(symbol.upper()) or symbol.capitalize()
    return atomic_numbers.get(symbol) or None


def element_of_first_letter(label: str) -> int | None:
    """Return the organic element that a label such as "ca", "HG1" or "2C" starts with."""
    letter = label.lstrip("0123456789")[:1].upper()
    return atomic_numbers[letter] if letter in _ORGANIC else None


def elements_of_name(columns: str, residue: str) -> list[int]:
    """Return the elements that a name could stand for: none, one, or a light and a heavy one.

    `columns` is the name as PDB aligns it: a symbol of two letters starts in the first of four.
    """
    name, residue = columns.strip(), residue.strip().upper()
    letters = re.sub("^[0-9]*([A-Za-z]*).*", r"\1", name)
    light, symbol = element_of_first_letter(letters), letters[:2].capitalize()
    if light and _POLYMER_RESIDUE.fullmatch(residue):
        return [light]
    if (ion := element_of_ion(name)) and ion == element_of_ion(residue):
        return [ion]
    if not light:  # It is a name such as "ZN" or "B1".
        one, two = atomic_number(letters[:1]), element_of_ion(letters[:2])
        number = (two or one) if columns[:1].isalpha() or symbol in TWO_LETTERS or not one else one
        return [number] if number else []
    heavy = element_of_ion(name) if letters.upper() in IONS else atomic_numbers.get(symbol)
    # Programs align names as they like.
    is_placed = columns[0].isalpha() and (light != 1 or len(name) < 4)
    if heavy and (symbol == "Si" or (is_placed and letters[1:2].islower() and light != 1)):
        return [heavy]
    is_likely = is_placed or symbol in (*TWO_LETTERS, "Na", "Cu", "Ni")
    if heavy and heavy != light and (is_likely or residue.startswith(letters.upper())):
        return [light, heavy]
    return [light]


def choose_elements(choices: list[list[int]], positions: np.ndarray) -> list[int]:
    """Return one of each atom's `elements_of_name`, or 0 for none, by [n, 3] positions in Å."""
    numbers = [elements[0] if elements else 0 for elements in choices]
    if doubtful := {n: elements for n, elements in enumerate(choices) if len(elements) == 2}:
        distances, nearest = find_nearest(positions)
        for n, (light, heavy) in doubtful.items():
            numbers[n] = choose_element(light, heavy, distances[n], numbers[nearest[n]])
    return numbers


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
