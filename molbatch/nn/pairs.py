"""Sums over neighbours: gather a sender's features, multiply by a filter, add to the receiver."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from molbatch.nn.fusion import HalfPairs, Operand, Program, can_fuse, run
from molbatch.nn.inputs import PackedInputs


class Pairs:
    """The pairs of packed inputs, ready for filters that are the same in both directions.

    On a CPU, one pair stands for both directions and the sums are fused. Elsewhere, and while
    compiling, they are the plain torch operations below, which are also the reference.

    Attributes:
        i: [P] the atom that receives. Compute a filter for each of these pairs.
        j: [P] the atom that sends.
        vectors: [P, 3] from i to j, in Å.
        half: The pairs for a fused loop, or None if they are listed in both directions.
    """

    def __init__(self, inputs: PackedInputs) -> None:
        self.i, self.j, self.vectors = inputs.i, inputs.j, inputs.vectors
        self.half = None
        if can_fuse(self.vectors):
            kept = _one_direction(inputs)
            self.i, self.j = self.i.index_select(0, kept), self.j.index_select(0, kept)
            self.vectors = self.vectors.index_select(0, kept)
            self.half = HalfPairs(self.i, self.j, inputs.species.shape[0])

    @functools.cached_property
    def distances(self) -> Tensor:
        """[P] in Å."""
        return self.vectors.norm(dim=1)

    @functools.cached_property
    def _directions(self) -> Tensor:
        return self.vectors / self.distances.unsqueeze(1)

    def convolve(self, filters: Tensor, features: Tensor) -> Tensor:
        """[n, C, F] sum over neighbours j of `filters` [P, F] × `features[j]` [n, C, F]."""
        if self.half is not None:
            _, components, size = features.shape
            operands = filters, features.flatten(1)
            (sums,) = run(_plain(components), *operands, channels=size, pairs=self.half)
            return sums.view_as(features)
        messages = filters.unsqueeze(1) * features.index_select(0, self.j)
        return messages.new_zeros(features.shape).index_add(0, self.i, messages)

    def convolve_along(self, filters: Tensor, features: Tensor) -> Tensor:
        """[n, 3, F] sum over neighbours j of `filters` × `features[j]` [n, F] × direction to j."""
        shape = (features.shape[0], 3, features.shape[1])
        if self.half is not None:
            operands = filters, self._directions, features.contiguous()
            return run(_directed(), *operands, channels=shape[2], pairs=self.half)[0].view(shape)
        messages = filters * features.index_select(0, self.j)
        vectors = self._directions.unsqueeze(2) * messages.unsqueeze(1)
        return vectors.new_zeros(shape).index_add(0, self.i, vectors)


@functools.cache
def _plain(components: int) -> Program:
    def formula(filters: Any, features: Any) -> Any:
        return [[[filters[0] * entry for entry in sender] for sender in reversed(features)]]

    features = Operand(components, on_atoms=True)
    return Program.of(formula, [Operand(), features], [features])


@functools.cache
def _directed() -> Program:
    def formula(filters: Any, direction: Any, features: Any) -> Any:
        to_i, to_j = filters[0] * features[1][0], -(filters[0] * features[0][0])
        return [[[message * along for along in direction] for message in (to_i, to_j)]]

    inputs = [Operand(), Operand(3, shared=True), Operand(on_atoms=True)]
    return Program.of(formula, inputs, [Operand(3, on_atoms=True)])


def _one_direction(inputs: PackedInputs) -> Tensor:
    """The places of pairs with i < j, and of one of each two opposite images of an atom itself."""
    i, j = inputs.i.numpy(), inputs.j.numpy()
    kept = i < j
    own = np.flatnonzero(i == j)
    if len(own):
        # The first component that is not zero decides; opposite images are exact negatives.
        kept[own] = np.sign(inputs.vectors.detach().numpy()[own]) @ [4, 2, 1] > 0
    return torch.from_numpy(np.flatnonzero(kept))
