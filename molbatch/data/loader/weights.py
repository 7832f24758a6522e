"""A user's sampling weights become the number of times that each molecule comes in an epoch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
import xxhash
from torch import Tensor

from molbatch.data.dataset import Dataset
from molbatch.data.groups import check_molecule_field
from molbatch.errors import MolbatchError
from molbatch.ragged import KeyLike, show_key
from molbatch.ragged.meta import is_key

Weights: TypeAlias = KeyLike | Sequence[float] | np.ndarray | Tensor


class Sampling:
    """The weights are a field, read again for each pass, or a copy of the numbers given."""

    def __init__(self, data: Dataset, weights: Weights) -> None:
        self._data = data
        self._given = weights if is_key(weights) else _as_numbers(weights)

    def shares(self) -> np.ndarray:
        """Return the [N] times that each molecule comes in a sweep, on average. They sum to N."""
        weights = self._read()
        if not len(weights):
            return weights
        scaled = weights / weights.max()  # The sum of huge weights would overflow.
        return scaled * (len(scaled) / scaled.sum())

    def digest(self) -> str:
        """Return a short text that changes when the weights do, for a loader's state."""
        return xxhash.xxh64_hexdigest(self._read().astype("<f8").tobytes())

    def _read(self) -> np.ndarray:
        data, weights = self._data, self._given
        if not isinstance(weights, np.ndarray):
            if not len(data):
                return np.zeros(0)
            key = check_molecule_field(data, weights, "Give weights= one that is.")
            if len(lacking := (~data.present(key)).nonzero()):
                raise MolbatchError(
                    f"{len(lacking)} molecules, the first at {int(lacking[0])}, have no weight in "
                    f"{show_key(key)}. Give them one, or load data[data.present(key)]."
                )
            weights = _as_numbers(data[key])
        if len(weights) != len(data):
            raise MolbatchError(
                f"There are {len(weights)} weights for {len(data)} molecules. Give one for each. "
                "For a view, or data that grows, keep the weights in a field and give its name."
            )
        if len(wrong := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
            raise MolbatchError(
                f"Molecule {wrong[0]} has the weight {weights[wrong[0]]}. Weights must be finite "
                "numbers from 0 up."
            )
        if len(weights) and not weights.any():
            raise MolbatchError("All the weights are 0. Give some molecules a weight above 0.")
        return weights


def _as_numbers(weights: object) -> np.ndarray:
    """Return [N] or [N, 1] numbers as a new [N] float64 array."""
    if isinstance(weights, Tensor):
        weights = weights.to("cpu", torch.float64).detach().numpy()
    try:
        numbers = np.array(weights, np.float64)
        return numbers.reshape(len(numbers))
    except (TypeError, ValueError):
        raise MolbatchError(
            "weights takes one number for each molecule, or the name of a field that holds them."
        ) from None
