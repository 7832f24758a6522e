"""The work of a `Soap` step as one schedule for a CPU, whose threads share out the matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from molbatch.nn.fusion import Operand, Program
from molbatch.nn.fusion.plans import count_shards
from molbatch.nn.fusion.schedules import FIRST_BASE, Argument, Matrix, Schedule
from molbatch.nn.fusion.team import SHARDS, limit_to
from molbatch.training.preconditioner import EPSILON, MEMORY, MOMENTUM, Block

# Products of larger matrices need the blocking for caches that torch's have.
LONGEST_SIDE = 600


def _adam(gradient: Any, first: Any, second: Any) -> list[Any]:
    mean = first[0] * MOMENTUM + gradient[0] * (1 - MOMENTUM)
    square = second[0] * MEMORY + gradient[0] * gradient[0] * (1 - MEMORY)
    return [[mean * (square.rsqrt().reciprocal() + EPSILON).reciprocal()], [mean], [square]]


_ADAM = Program.of(_adam, [Operand()] * 3, [Operand()] * 3)
_SCALE = Program.of(lambda x, s: [[x[0] * s[0]]], [Operand(), Operand(shared=True)], [Operand()])


class SoapSchedule:
    """A call turns the gradient in `work` into Adam's update in the blocks' bases, and back.

    Args:
        blocks: Views of `work`, in order, with both sides rotated.
        work: The flat gradient.
        moments: Adam's first and second moments, laid out like `work`.
    """

    def __init__(self, blocks: Sequence[Block], work: Tensor, moments: Sequence[Tensor]) -> None:
        self._work, self._moments = work, moments
        matrices = [(block, k) for block in blocks for k in range(len(block.work))]
        matrices.sort(key=lambda matrix: -_cost(matrix[0]))
        shards = count_shards(sum(_cost(block) for block, _ in matrices))
        largest = max((max(block.work.shape[1:]) ** 2 for block in blocks), default=0)
        self._scratch = work.new_empty(shards, 2, largest)
        self._schedule = schedule = Schedule(work.dtype, shards)
        schedule.begin_stage(SHARDS)
        loads = [0] * shards
        for block, k in matrices:
            shard = loads.index(min(loads))
            loads[shard] += _cost(block)
            schedule.limit = limit_to(SHARDS, shard)
            self._add_matrix(block, k, *map(_address, self._scratch[shard]))
        schedule.limit, start = limit_to(SHARDS, loads.index(min(loads))), 0
        for rotated in (*(block.work for block in blocks), work[len(work) :]):
            self._add_adam(work[start : rotated.storage_offset()])
            start = int(rotated.storage_offset()) + rotated.numel()

    def __call__(self) -> None:
        self._schedule.run(np.zeros(FIRST_BASE, np.int64))

    def _add_adam(self, part: Tensor) -> None:
        state = [part, *(moment[part.storage_offset() :] for moment in self._moments)]
        if part.numel():
            self._schedule.add_loop(_ADAM, part.numel(), *map(_address, 2 * state), rows=1)

    def _add_matrix(self, block: Block, k: int, one: Argument, other: Argument) -> None:
        schedule, (m, n) = self._schedule, block.work.shape[1:]
        work, half = Matrix(_address(block.work[k]), n), Matrix(one, n)
        left, right = (Matrix(_address(block.bases[s][k]), size) for s, size in ((1, m), (2, n)))
        schedule.add_product((m, n, m), half, left.transposed, work)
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
