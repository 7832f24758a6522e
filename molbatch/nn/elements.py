"""Chemical elements as users name them: by symbol or by atomic number."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from ase.data import atomic_numbers, chemical_symbols

from molbatch.checks import check_finite
from molbatch.errors import MolbatchError

References: TypeAlias = Mapping[int, float] | Mapping[str, float] | Mapping[int | str, float]


def as_elements(elements: Iterable[int | str]) -> tuple[int, ...]:
    """Return atomic numbers from numbers or symbols, in the order given and without repeats."""
    numbers = []
    given = elements.tolist() if hasattr(elements, "tolist") else elements
    # Letter by letter, "CO" would pass for two elements.
    for element in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        number = atomic_numbers.get(element, 0) if isinstance(element, str) else element
        if number not in range(1, len(chemical_symbols)):
            raise MolbatchError(
                f"{element!r} is not an element. Give atomic numbers or symbols, as in [1, 'C']."
            )
        numbers.append(int(number))
    return tuple(dict.fromkeys(numbers))


def as_references(values: References) -> dict[int, float]:
    """Return finite values by atomic number, from values by number or symbol."""
    if not isinstance(values, Mapping):
        raise MolbatchError("Give each element its reference, as in {'H': -13.6, 'C': -1029.9}.")
    table: dict[int, float] = {}
    for element, value in values.items():
        (number,) = as_elements([element])
        if number in table:
            raise MolbatchError(f"{symbol_of(number)} is given two references. Keep one of them.")
        table[number] = check_finite(f"The value for {symbol_of(number)}", value)
    return table


def symbol_of(number: int) -> str:
    return chemical_symbols[number] if 0 < number < len(chemical_symbols) else f"number {number}"


def list_symbols(numbers: Iterable[int]) -> str:
    """Return the elements as text for a message, such as "H, C, O"."""
    return ", ".join(map(symbol_of, sorted(numbers)))
