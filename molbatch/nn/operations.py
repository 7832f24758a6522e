"""Operations that choose their own back end, and the sums over neighbours that models share."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from molbatch.nn.fusion import HalfPairs, Operand, Program, choose_backend, run
from molbatch.nn.fusion.recording import Traced, record_program
from molbatch.nn.inputs import PackedInputs
from molbatch.nn.scaling import ExactBuffers
from molbatch.ragged import segment_sum

# Programs hold compiled code, so they stay out of the models, which are copied and pickled.
_PROGRAMS: dict[tuple[object, ...], Program] = {}


class SharedInputs(PackedInputs):
    """The inputs of one call of a model, whose parts then share one `Pairs` for each cutoff."""

    @functools.cached_property
    def pairs(self) -> dict[float, Pairs]:
        return {}


class Pairs:
    """The pairs of packed inputs, ready for filters that are the same in both directions.

    Where the sums are fused, one pair stands for both directions, which halves the filters.
    On a GPU the list also has spare pairs, so sum its rows only with an `Operation`.

    Args:
        inputs: Each pair within the cutoff must be listed in both directions.
        cutoff: In Å. Operations must give zero from there on, so a GPU skips those pairs.

    Attributes:
        i: [P] the atom that receives. Compute a filter for each of these pairs.
        j: [P] the atom that sends.
        vectors: [P, 3] from i to j, in Å.
        half: The pairs for a fused kernel, or None if they are listed in both directions.
        backend: What runs the operations over these pairs.
    """

    def __init__(self, inputs: PackedInputs, cutoff: float = math.inf) -> None:
        self.i, self.j, self.vectors = inputs.i, inputs.j, inputs.vectors
        self.cutoff, self.half, self.backend = cutoff, None, choose_backend(self.vectors)
        if self.backend == "triton" and torch.is_autocast_enabled("cuda"):
            self.backend = "torch"  # The filters will have a dtype that no kernel takes.
        if self.backend == "torch":
            return
        atoms = inputs.species.shape[0]
        if self.backend == "loops":
            kept = torch.from_numpy(pick_one_direction(inputs))
            self.half = HalfPairs(self.i.index_select(0, kept), self.j.index_select(0, kept), atoms)
        else:
            kept, spare = _pick_without_reading(inputs, cutoff)
            self.half = HalfPairs.grouped(self.i[kept], self.j[kept], atoms, spare)
        self.i, self.j, self.vectors = self.half.i, self.half.j, self.vectors.index_select(0, kept)

    @classmethod
    def of(cls, inputs: PackedInputs, cutoff: float) -> Pairs:
        """Return the pairs that another part of the model has made of these inputs, or new ones."""
        made = inputs.pairs if isinstance(inputs, SharedInputs) else {}
        if cutoff not in made:
            made[cutoff] = cls(inputs, cutoff)
        return made[cutoff]

    @functools.cached_property
    def scaled_vectors(self) -> Tensor:
        """The [P, 3] vectors in units of the cutoff."""
        return self.vectors / self.cutoff

    @functools.cached_property
    def distances(self) -> Tensor:
        """The [P] lengths of the pairs, in Å."""
        return self.vectors.norm(dim=1)

    @functools.cached_property
    def directions(self) -> Tensor:
        """The [P, 3] unit vectors from i to j."""
        return self.vectors / self.distances.unsqueeze(1)


class Operation(ExactBuffers):
    """A step of a model that is written twice, and that picks its back end when it is called.

    `plain` is the step in torch. It is the reference in tests, and runs on any device. `formula`
    is the same for one channel of one pair or atom, and the CPU's loops, the GPU's kernels and all
    their derivatives are generated from it.

    Args:
        inputs: How each input tensor is laid out. With any operand on atoms, the operation runs
            over pairs, and is called with `pairs=`.
        outputs: How each output is laid out. With the class and `inputs`, they must determine
            the formula, since operations that agree in all three share their kernels.
    """

    # False where torch is the faster on a CPU. Over pairs, `plain` must then take halved ones too.
    has_loops = True

    def __init__(self, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> None:
        super().__init__()
        self._signature = type(self), tuple(inputs), tuple(outputs)

    def plain(self, *arguments: Any) -> Sequence[Tensor]:
        """Return the outputs from the input tensors, which `Pairs` follow if there are any."""
        raise NotImplementedError

    def formula(self, *entries: Any) -> Sequence[Any]:
        """Return each output's entries for one channel of one row, from those of each input."""
        raise NotImplementedError

    def forward(self, *inputs: Tensor, pairs: Pairs | None = None) -> Sequence[Tensor]:
        if isinstance(inputs[0], Traced):
            return record_program(self._program(), inputs)
        backend = pairs.backend if pairs else choose_backend(*inputs, has_loops=self.has_loops)
        if backend == "torch" or (backend == "loops" and not self.has_loops):
            return self.plain(*inputs) if pairs is None else self.plain(*inputs, pairs)
        return run(self._program(), backend, *inputs, pairs=None if pairs is None else pairs.half)

    def _program(self) -> Program:
        if (program := _PROGRAMS.get(self._signature)) is None:
            program = _PROGRAMS[self._signature] = Program.of(self.formula, *self._signature[1:])
        return program


class FilteredSum(Operation):
    """Sums, over each atom's neighbours j, [P, F] filters times features[j] of [n, K * F].

    K is the number of components: 1 for scalar features and 3 for vectors.
    """

    def __init__(self, components: int) -> None:
        features = Operand(components, on_atoms=True)
        super().__init__([Operand(), features], [features])
        self.components = components

    def plain(self, filters: Tensor, features: Tensor, pairs: Pairs) -> list[Tensor]:
        senders = features.index_select(0, pairs.j).unflatten(1, (self.components, -1))
        messages = (filters.unsqueeze(1) * senders).flatten(1)
        return [segment_sum(messages, pairs.i, features.shape[0])]

    def formula(self, filters: Any, features: Any) -> list[Any]:
        return [[[filters[0] * entry for entry in sender] for sender in reversed(features)]]


class DirectedSum(Operation):
    """Sums [P, F] filters times [P, 3] directions times features[j] of [n, F], into [n, 3 * F]."""

    def __init__(self) -> None:
        inputs = [Operand(), Operand(3, shared=True), Operand(on_atoms=True)]
        super().__init__(inputs, [Operand(3, on_atoms=True)])

    def plain(
        self, filters: Tensor, directions: Tensor, features: Tensor, pairs: Pairs
    ) -> list[Tensor]:
        messages = filters * features.index_select(0, pairs.j)
        vectors = (directions.unsqueeze(2) * messages.unsqueeze(1)).flatten(1)
        return [segment_sum(vectors, pairs.i, features.shape[0])]

    def formula(self, filters: Any, direction: Any, features: Any) -> list[Any]:
        to_i, to_j = filters[0] * features[1][0], -(filters[0] * features[0][0])
        return [[[message * along for along in direction] for message in (to_i, to_j)]]


sum_scalars, sum_vectors, sum_directed = FilteredSum(1), FilteredSum(3), DirectedSum()


def pick_one_direction(inputs: PackedInputs) -> np.ndarray:
    """Return the places of pairs with i < j, and of one of each two opposite images of an atom."""
    i, j = inputs.i.numpy(), inputs.j.numpy()
    kept = i < j
    own = np.flatnonzero(i == j)
    if len(own):
        # The first component that is not zero decides; opposite images are exact negatives.
        kept[own] = np.sign(inputs.vectors.detach().numpy()[own]) @ [4, 2, 1] > 0
    return np.flatnonzero(kept)


def _pick_without_reading(inputs: PackedInputs, cutoff: float) -> tuple[Tensor, Tensor]:
    """Return the places of those same pairs within the cutoff, then spare ones; and which are."""
    vectors = inputs.vectors.detach()
    x, y, z = vectors.sign().unbind(1)
    onwards = z.add(y, alpha=2).add(x, alpha=4).add(inputs.j - inputs.i, alpha=8)
    spare = (onwards < 0) | (vectors.norm(dim=1) >= cutoff)
    spare, places = spare.sort(stable=True)
    # Filler pairs have no reverse, so only a cutoff ensures that at most half are kept.
    room = places.shape[0] // (2 if cutoff < math.inf else 1)
    return places[:room], spare[:room]
