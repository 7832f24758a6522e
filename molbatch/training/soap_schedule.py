"""The work of a `Soap` step as one schedule for a CPU, whose threads share out the matrices."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from molbatch.nn.fusion import Operand, Program
from molbatch.nn.fusion.plans import count_shards
from molbatch.nn.fusion.schedules import FIRST_BASE, Argument, Matrix, Schedule
from molbatch.nn.fusion.team import SHARDS, limit_to
from molbatch.training.preconditioner import EPSILON, MEMORY, Block

# Products of larger matrices need the blocking for caches that torch's have.
LONGEST_SIDE = 600
Task = TypeVar("Task")


@functools.cache
def _write_adam(momentum: float) -> Program:
    def formula(gradient: Any, first: Any, second: Any) -> list[Any]:
        mean = first[0] * momentum + gradient[0] * (1 - momentum)
        square = second[0] * MEMORY + gradient[0] * gradient[0] * (1 - MEMORY)
        return [[mean * (square.rsqrt().reciprocal() + EPSILON).reciprocal()], [mean], [square]]

    return Program.of(formula, [Operand()] * 3, [Operand()] * 3)


def _move(update: Any, slow: Any, weight: Any, rates: Any) -> list[Any]:
    decay, stride, share, slow_weight = rates
    mean = slow[0] + (update[0] - slow[0]) * share
    return [[mean], [weight[0] * (1 - decay) - (update[0] + mean * slow_weight) * stride]]


_MOVE = Program.of(_move, [*[Operand()] * 3, Operand(4, shared=True)], [Operand()] * 2)
_SCALE = Program.of(lambda x, s: [[x[0] * s[0]]], [Operand(), Operand(shared=True)], [Operand()])


class Buffers(NamedTuple):
    """Flat tensors with an entry for each weight: the gradient, room to work, and the momenta."""

    gradient: Tensor
    work: Tensor
    first: Tensor
    second: Tensor
    slow: Tensor


class SoapSchedule:
    """A call runs Adam on the gradient in the blocks' bases, and moves the parameters.

    Args:
        parameters: Contiguous, and in the order of the buffers.
        blocks: Views of `work`, in order, with both sides rotated.
        rates: [2, 4] for vectors and then for matrices: the shares of the weight and of the update
            to take off, the update's share in the slow momentum, and the weight of that.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        blocks: Sequence[Block],
        buffers: Buffers,
        rates: Tensor,
        momentum: float,
    ) -> None:
        self._parameters, self._buffers, self._adam = parameters, buffers, _write_adam(momentum)
        matrices = [(block, k) for block in blocks for k in range(len(block.work))]
        shards = count_shards(sum(_cost(block) for block, _ in matrices))
        largest = max((max(block.work.shape[1:]) ** 2 for block in blocks), default=0)
        self._scratch = buffers.work.new_empty(shards, 2, largest)
        self._schedule = schedule = Schedule(buffers.work.dtype, shards)
        schedule.begin_stage(SHARDS)
        for shard, (block, k) in self._share_out(matrices, lambda matrix: _cost(matrix[0])):
            self._add_matrix(block, k, *map(_address, self._scratch[shard]))
        start = 0
        for rotated in (*(block.work for block in blocks), buffers.work[len(buffers.work) :]):
            self._add_adam(buffers.gradient[start : rotated.storage_offset()])
            start = int(rotated.storage_offset()) + rotated.numel()
        schedule.begin_stage(SHARDS)
        starts = [0, *accumulate(map(Tensor.numel, parameters))]
        for _, k in self._share_out(range(len(parameters)), lambda k: parameters[k].numel()):
            update, slow = (_address(flat[starts[k] :]) for flat in (buffers.work, buffers.slow))
            weights, own = Argument(FIRST_BASE + k), rates[int(parameters[k].squeeze().ndim > 1)]
            tensors = update, slow, weights, _address(own), slow, weights
            schedule.add_loop(_MOVE, parameters[k].numel(), *tensors, rows=1)

    def __call__(self) -> None:
        self._schedule.run(np.array([*[0] * FIRST_BASE, *map(Tensor.data_ptr, self._parameters)]))

    def _share_out(
        self, tasks: Iterable[Task], cost: Callable[[Task], int]
    ) -> Iterator[tuple[int, Task]]:
        """Yield each task with the shard that has least to do, to which its calls then go."""
        loads = [0] * self._schedule.shards
        for task in sorted(tasks, key=cost, reverse=True):
            shard = loads.index(min(loads))
            loads[shard] += cost(task)
            self._schedule.limit = limit_to(SHARDS, shard)
            yield shard, task

    def _add_adam(self, part: Tensor) -> None:
        state = [flat[part.storage_offset() :] for flat in self._buffers[1:4]]
        tensors = map(_address, [part, *state[1:], *state])
        if part.numel():
            self._schedule.add_loop(self._adam, part.numel(), *tensors, rows=1)

    def _add_matrix(self, block: Block, k: int, one: Argument, other: Argument) -> None:
        schedule, (m, n) = self._schedule, block.work.shape[1:]
        work, half = Matrix(_address(block.work[k]), n), Matrix(one, n)
        left, right = (Matrix(_address(block.bases[s][k]), size) for s, size in ((1, m), (2, n)))
        gradient = _address(self._buffers.gradient[block.work[k].storage_offset() :])
        schedule.add_product((m, n, m), half, left.transposed, Matrix(gradient, n))
        schedule.add_product((m, n, n), work, half, right)
        schedule.add_transposition((m, n), work.address, other)
        for side, source, rows, size in (1, other, n, m), (2, work.address, m, n):
            factors = _address(block.whitening[side][k])
            schedule.add_loop(_SCALE, size, source, factors, one, rows=rows)
            mean, white = Matrix(_address(block.covariances[side][k]), size), Matrix(one, size)
            shares = MEMORY, 1 - MEMORY
            schedule.add_product((size, size, rows), mean, white.transposed, white, mean, shares)
        self._add_adam(block.work[k])
        schedule.add_transposition((n, n), right.address, other)
        schedule.add_product((m, n, m), half, left, work)
        schedule.add_product((m, n, n), work, half, Matrix(other, n))


def _address(tensor: Tensor) -> Argument:
    return Argument(offset=tensor.data_ptr())


def _cost(block: Block) -> int:
    """Return the multiplications for one of a block's matrices."""
    _, m, n = block.work.shape
    return 3 * m * n * (m + n)
