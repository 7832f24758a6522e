"""Numbered atom types, which only the option `elements` can turn into elements."""

from __future__ import annotations

import numpy as np

from molbatch.errors import MolbatchError
from molbatch.io.parsing import atomic_number
from molbatch.options import ReadOptions

ASK_FOR_ELEMENTS = (
    'Give the element of each type in order, as in elements=["Si", "O"] (--elements Si,O)'
)


def numbers_of_types(types: np.ndarray, options: ReadOptions) -> np.ndarray:
    """Return the atomic number of each type, counted from 1, or -1 where `elements` has none."""
    table = np.array([-1, *map(_require_element, options.elements)])
    return table[np.where(np.isin(types, np.arange(len(table))), types, 0).astype(np.int64)]


def describe_unlisted_type(type: float, options: ReadOptions) -> str:
    """Return why a record with this type is bad."""
    return (
        f"an atom has the type {type:g}, but elements names the types from 1 to "
        f"{len(options.elements)}"
    )


def _require_element(symbol: str) -> int:
    number = atomic_number(symbol)
    if number is None:
        raise MolbatchError(f"The option elements has {symbol!r}, which is not an element.")
    return number
