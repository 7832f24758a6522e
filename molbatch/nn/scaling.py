"""The fitted numbers that turn a network's outputs into physical ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

import torch
from numpy import ndarray
from torch import Tensor, nn


class ExactBuffers(nn.Module):
    """A module whose buffers follow the model from device to device but keep their dtype."""

    def keep(self, name: str, table: ndarray) -> None:
        """Hold a constant, which model files leave out."""
        self.register_buffer(name, torch.tensor(table.copy()), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move_only(buffer: Tensor) -> Tensor:
            moved = fn(buffer)
            return moved if moved.dtype == buffer.dtype else buffer.to(moved.device)

        return super()._apply(move_only, recurse)


class Scaling(ExactBuffers):
    """An atom's value of target t is `scale[t] * output + shift[t] + references[t, species]`.

    In float32, a reference energy of -170,000 eV would be rounded by 8 meV. Each source of labels
    after the first has its own shifts and references, in `further_shift` and `further_references`.
    `fitted` then says which elements each source has references for.
    """

    scale: Tensor
    shift: Tensor
    references: Tensor
    average_neighbors: Tensor
    calibrated: Tensor
    further_shift: Tensor
    further_references: Tensor
    fitted: Tensor

    def __init__(
        self, targets: int, elements: int, average_neighbors: float, sources: int = 1
    ) -> None:
        super().__init__()
        exact = torch.float64
        self.register_buffer("scale", torch.ones(targets, dtype=exact))
        self.register_buffer("shift", torch.zeros(targets, dtype=exact))
        self.register_buffer("references", torch.zeros(targets, elements, dtype=exact))
        self.register_buffer("average_neighbors", torch.tensor(average_neighbors, dtype=exact))
        self.register_buffer("calibrated", torch.tensor(False))
        if sources > 1:
            shape = sources - 1, targets
            self.register_buffer("further_shift", torch.zeros(shape, dtype=exact))
            self.register_buffer("further_references", torch.zeros(*shape, elements, dtype=exact))
            self.register_buffer("fitted", torch.zeros(sources, elements, dtype=torch.bool))

    def of_source(self, source: int) -> tuple[Tensor, Tensor]:
        """Return views of the [T, E] references and the [T] shifts of one source."""
        if source == 0:
            return self.references, self.shift
        return self.further_references[source - 1], self.further_shift[source - 1]

    def offsets(self, target: int, species: Tensor, sources: Tensor | None = None) -> Tensor:
        """Return the [n] float64 part of each atom's value that its element and source decide."""
        first = self.references[target] + self.shift[target]
        if sources is None:
            return first.index_select(0, species)
        further = self.further_references[:, target] + self.further_shift[:, target, None]
        return torch.cat([first.unsqueeze(0), further])[sources, species]

    def shifts(self, target: int, sources: Tensor | None) -> Tensor:
        """Return the shift of a target, or for [n] sources the [n] shift of each."""
        if sources is None:
            return self.shift[target]
        return torch.cat([self.shift[target, None], self.further_shift[:, target]])[sources]
