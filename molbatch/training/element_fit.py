"""A least-squares fit of one value for each element, in constant memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from ase.data import chemical_symbols
from torch import Tensor

from molbatch.keys import NUMBERS
from molbatch.nn.targets import Target
from molbatch.ragged import Batch

_RANK_TOLERANCE = 1e-9


class ElementFit:
    """Fits rows of `values ≈ shares @ references`, where the shares are those of the elements.

    The rows are kept as the triangle of a running QR decomposition, which has the same solutions
    and does not square the condition number. So they are read once, before it is known which
    elements the model has or which references are given.
    """

    def __init__(self) -> None:
        # There is a column for each atomic number, and the values come last.
        self._system = torch.zeros(0, len(chemical_symbols) + 1, dtype=torch.float64)

    @property
    def elements(self) -> set[int]:
        """The atomic numbers that some row has."""
        return set(self._system[:, :-1].any(0).nonzero().flatten().tolist())

    def add(self, numbers: Tensor, shares: Tensor, values: Tensor) -> None:
        """Add [rows, E] shares of the elements with these [E] numbers, and their [rows] values."""
        block = _triangle(torch.cat([shares, values.unsqueeze(1)], 1))
        wide = block.new_zeros(len(block), self._system.shape[1])
        wide[:, numbers], wide[:, -1] = block[:, :-1], block[:, -1]
        system = torch.cat([self._system, wide])
        used = system.any(0)
        triangle = _triangle(system[:, used])
        self._system = system.new_zeros(len(triangle), system.shape[1])
        self._system[:, used] = triangle

    def add_frames(self, target: Target, batch: Batch, rows: Tensor, held: Tensor) -> None:
        """Add those of a target's [rows, components] values that a [rows] mask picks."""
        numbers, shares = element_shares(target, batch)
        self.add(numbers, shares[held], target.to_scalars(target.intensive(rows, batch))[held])

    def solve(
        self, numbers: Sequence[int], start: Tensor | None = None, common: bool = False
    ) -> list[float]:
        """Return the smallest change from the [E] references `start` that fits best.

        Directions that the rows leave open, as when all frames share one formula, do not change.
        With `common`, all elements change by one amount, which is the only entry of the result.
        """
        system = torch.cat([self._system, self._system.new_zeros(1, self._system.shape[1])])
        shares, values = system[:, list(numbers)], system[:, -1]
        values = values if start is None else values - shares @ start
        shares = shares.sum(1, keepdim=True) if common else shares
        solution = torch.linalg.lstsq(shares, values.unsqueeze(1), _RANK_TOLERANCE, driver="gelsd")
        return solution[0].flatten().tolist()

    def misfit(self) -> float:
        """Return the root of the sum of the squared residuals of the best fit."""
        numbers = sorted(self.elements)
        fitted = self._system[:, numbers] @ self._system.new_tensor(self.solve(numbers))
        return float((self._system[:, -1] - fitted).norm())

    def open_directions(self, numbers: Sequence[int]) -> Tensor:
        """Return the [E, E] projector onto the changes of references that no row would notice."""
        shares = self._system[:, list(numbers)]
        fixed = torch.linalg.pinv(shares, rtol=_RANK_TOLERANCE) @ shares
        return torch.eye(len(numbers), dtype=torch.float64) - fixed


def element_shares(target: Target, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return a batch's [E] atomic numbers, and their [rows, E] shares of each frame or atom."""
    # A number that is no element is refused when the model is built.
    atoms = batch.column(NUMBERS).long().clamp(0, len(chemical_symbols) - 1)
    occurs = torch.bincount(atoms) > 0  # Counting is several times quicker than sorting.
    numbers, species = occurs.nonzero().flatten(), (occurs.cumsum(0) - 1)[atoms]
    rows = torch.arange(len(species)) if target.per_atom else batch.batch_ids()
    shape = len(species) if target.per_atom else batch.size, len(numbers)
    counts = torch.bincount(rows * shape[1] + species, minlength=shape[0] * shape[1]).view(shape)
    return numbers, counts.double() / counts.sum(1, keepdim=True).clamp(min=1)


def _triangle(system: Tensor) -> Tensor:
    return torch.linalg.qr(system, mode="r")[1]
