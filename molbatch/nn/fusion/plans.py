"""How a CPU runs a tape: where each value lies in memory, and how threads share the rows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from molbatch.nn.fusion.programs import HalfPairs
from molbatch.nn.fusion.schedules import FIRST_BASE, ROWS, Argument, Matrix, Schedule
from molbatch.nn.fusion.tapes import (
    ADD,
    LEFT,
    MATRIX,
    RIGHT,
    WEIGHTS,
    ZEROS,
    Call,
    Linear,
    Loop,
    Tape,
    Value,
)
from molbatch.nn.fusion.team import ATOMS, MOST_SHARDS, PAIRS, SHARDS, TOUCHED, limit_to
from molbatch.threads import count_threads

# The rows that go through a stage together, whose values then fit a core's own cache.
_TILES = {PAIRS: 96, ATOMS: 48, WEIGHTS: 1}
WORK_PER_SHARD = 1_500_000
# Each shard has its own sums over pairs. Past two shards, together they hold this many numbers.
_MOST_SUMS = 2**29
_ALIGNMENT = 64


class Rows(NamedTuple):
    """The numbers of `PAIRS` and of `ATOMS`, and the addresses of the pairs' int64 atoms."""

    pairs: int
    atoms: int
    i: int = 0
    j: int = 0

    @classmethod
    def of(cls, pairs: HalfPairs) -> Rows:
        return cls(pairs.i.shape[0], pairs.atoms, pairs.i.data_ptr(), pairs.j.data_ptr())


def run_tape(tape: Tape, rows: Rows, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return a tape's outputs on CPU tensors. Its routines are compiled on first use."""
    inputs = [
        (tensor.transpose(0, 1) if has_planes else tensor).contiguous()
        for tensor, has_planes in zip(inputs, _find_planes(tape), strict=True)
    ]
    outputs = [_allocate(inputs[0], tape.values[number], rows) for number in tape.outputs]
    run_at(tape, inputs[0].dtype, rows, [*map(Tensor.data_ptr, inputs + outputs)])
    return outputs


def run_at(
    tape: Tape,
    dtype: torch.dtype,
    rows: Rows,
    addresses: list[int],
    spare: list[np.ndarray] | None = None,
) -> None:
    """Run a tape on the contiguous rows of its inputs and outputs, whose bounds nothing checks.

    Args:
        spare: Holds the scratch memory between runs. Fresh pages add a third to a large run.
    """
    by_pair, by_atom, summed = _measure(tape)
    affordable = max(_MOST_SUMS // max(summed * rows.atoms, 1), 2)
    shards = min(count_shards(by_pair * rows.pairs + by_atom * rows.atoms), affordable)
    plan = _plan(tape, dtype, shards)
    memory, scratch = _allocate_blocks(plan.starts, rows, spare)
    plan.schedule.run(np.concatenate([[0, *rows, *addresses], scratch]))
    if spare is not None:
        spare.append(memory)


def allocate_together(tape: Tape, dtype: torch.dtype, rows: Rows) -> tuple[np.ndarray, list[int]]:
    """Return memory for all that a tape keeps, and the address of each such value."""
    memory, addresses = _allocate_blocks(_lay_out_kept(tape, dtype), rows)
    return memory, addresses[:-1].tolist()


def _allocate_blocks(
    starts: np.ndarray, rows: Rows, spare: list[np.ndarray] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return memory and addresses, from [blocks + 1, 3] bytes for a pair, an atom, and once."""
    # With rows in multiples of 16, every block stays aligned.
    offsets = starts.dot((-(-rows.pairs // 16) * 16, -(-rows.atoms // 16) * 16, 1))
    size, memory = offsets[-1] + _ALIGNMENT, None
    with suppress(IndexError):  # Another thread may have taken it.
        memory = spare.pop() if spare else None
    if memory is None or not size <= len(memory) < 4 * size:
        # NumPy asks for huge pages. The margin is for a few more pairs, and is free until used.
        memory = np.empty(size + size // 16, np.uint8)
    return memory, offsets + -(-memory.ctypes.data // _ALIGNMENT) * _ALIGNMENT


@functools.cache
def _lay_out_kept(tape: Tape, dtype: torch.dtype) -> np.ndarray:
    kept = tape.outputs[len(tape.outputs) - tape.kept :]
    sizes = [_count_bytes(tape.values[number], dtype.itemsize) for number in kept]
    return np.cumsum([(0, 0, 0), *sizes], 0)


def _count_bytes(value: Value, item_size: int) -> tuple[int, int, int]:
    size = value.size * item_size
    aligned = -(-size // _ALIGNMENT) * _ALIGNMENT
    return {PAIRS: (size, 0, 0), ATOMS: (0, size, 0), WEIGHTS: (0, 0, aligned)}[value.rows]


@functools.cache
def _find_planes(tape: Tape) -> list[bool]:
    """Return whether each input is a tensor with planes."""
    given = [tape.values[number] for number in tape.inputs]
    return [value.rows != WEIGHTS and len(value.shape) == 2 for value in given]


def count_shards(work: int) -> int:
    """Return among how many threads to share so many multiplications, or steps of one channel."""
    return max(min(work // WORK_PER_SHARD, count_threads(), MOST_SHARDS), 1)


def _allocate(like: Tensor, value: Value, counts: Rows) -> Tensor:
    rows, shape = value
    if rows == WEIGHTS:
        return like.new_empty(shape)
    if len(shape) < 2:
        return like.new_empty((counts[rows], *shape))
    planes, width = shape
    return like.new_empty_strided((planes, counts[rows], width), (width, planes * width, 1))


@functools.cache
def _measure(tape: Tape) -> tuple[int, int, int]:
    """Return the work for a pair and for an atom, and the most sums that a stage has for one."""
    # Once glibc has seen so large a block freed, it stops giving back each call's memory.
    torch.empty(30 * 2**20, dtype=torch.uint8, device="cpu")
    work, summed = dict.fromkeys(_TILES, 0), 0
    for call in tape.calls:
        if isinstance(operation := call.operation, Loop):
            work[call.rows] += len(operation.program.steps) * max(operation.channels, 8)
        else:
            work[call.rows] += operation.shape[0] * operation.shape[1] * len(operation.matrices)
        values = [tape.values[output] for output in call.outputs if tape.is_sum(call, output)]
        summed = max(summed, sum(value.size for value in values if value.rows == ATOMS))
    return work[PAIRS], work[ATOMS], summed


class _Plan:
    """The schedule of a tape for one dtype and number of shards.

    Attributes:
        starts: [blocks + 1, 3] where each block of scratch memory starts and the last one ends, in
            bytes for a pair, for an atom, and once.
    """

    def __init__(self, tape: Tape, dtype: torch.dtype, shards: int) -> None:
        self._tape, self._item, self.schedule = tape, dtype.itemsize, Schedule(dtype, shards)
        self._places = {
            number: self._rows_at(base, number)
            for base, number in enumerate([*tape.inputs, *tape.outputs], FIRST_BASE)
        }
        self._first_block = FIRST_BASE + len(self._places)
        self._blocks, self._end = list[np.ndarray](), np.zeros(3, np.int64)
        for number in sorted(tape.handed_on | self._sums(tape.calls)):
            if number not in self._places:
                self._places[number] = self._rows_at(self._reserve(tape.values[number]), number)
        # What lives for one stage takes the place of what lived for the one before.
        lasting = highest = self._end
        self._owners = cycle(range(shards))
        for stage in tape.stages:
            self._end = lasting
            self._add_stage(stage)
            highest = np.maximum(highest, self._end)
        self.starts = np.stack([*self._blocks, highest])

    def _sums(self, calls: list[Call]) -> set[int]:
        return {n for call in calls for n in call.outputs if self._tape.is_sum(call, n)}

    def _reserve(self, value: Value, copies: int = 1) -> int:
        """Return the base of a new block for a value, which those of further copies follow."""
        for _ in range(copies):
            self._blocks.append(self._end)
            self._end = self._end + _count_bytes(value, self._item)
        return self._first_block + len(self._blocks) - copies

    def _rows_at(self, base: int, number: int) -> Argument:
        value = self._tape.values[number]
        return Argument(base, stride=0 if value.rows == WEIGHTS else value.size * self._item)

    def _add_stage(self, calls: list[Call]) -> None:
        values, schedule, rows = self._tape.values, self.schedule, calls[0].rows
        shards, places = schedule.shards, dict(self._places)
        sums = {
            kind: sorted(n for n in self._sums(calls) if values[n].rows == kind)
            for kind in (ATOMS, WEIGHTS)
        }
        for number in (number for call in calls for number in call.outputs):
            if number not in places:
                tile = Value(WEIGHTS, (_TILES[rows], values[number].size))
                places[number] = Argument(self._reserve(tile, shards), by_shard=1)
        for number in (*sums[ATOMS], *sums[WEIGHTS]) if shards > 1 else ():
            own = self._rows_at(self._reserve(values[number], shards), number)
            places[number] = own._replace(by_shard=1)

        for kind, over in (ATOMS, TOUCHED), (WEIGHTS, SHARDS):
            schedule.begin_stage(over)
            for number in sums[kind]:
                schedule.add_loop(ZEROS, values[number].size, places[number])
        transposed = {
            call.inputs[0]: self._transpose(call.operation, call.inputs[0])
            for call in calls
            if isinstance(call.operation, Linear) and call.operation.unknown == LEFT
        }
        schedule.begin_stage(rows, _TILES[rows])
        if rows == WEIGHTS:
            schedule.limit = limit_to(SHARDS, 0)
        for call in calls:
            numbers = *call.inputs, *call.outputs
            # Of another kind of rows, a call needs the whole and not the tile.
            tensors = [
                places[n] if values[n].rows == rows else places[n]._replace(stride=0)
                for n in numbers
            ]
            if isinstance(call.operation, Loop):
                schedule.add_loop(*call.operation, *tensors)
                continue
            if call.operation.unknown == LEFT:
                tensors[0] = transposed[call.inputs[0]]
            self._add_linear(call.operation, *tensors)
        for kind, numbers_summed in sums.items() if shards > 1 else ():
            schedule.begin_stage(kind, _TILES[kind])
            for number in numbers_summed:
                self._gather(number, places[number])

    def _transpose(self, linear: Linear, number: int) -> Argument:
        """Return the place of a stack's transposed matrices, which one shard fills."""
        result = Argument(self._reserve(self._tape.values[number]))
        self.schedule.limit = limit_to(SHARDS, next(self._owners))
        for matrix in sorted(set(linear.matrices)):
            start = matrix * linear.shape[0] * linear.shape[1] * self._item
            ends = self._places[number].moved(start), result.moved(start)
            self.schedule.add_transposition(linear.shape, *ends)
        return result

    def _add_linear(self, linear: Linear, *tensors: Argument) -> None:
        (m, n), planes, item = linear.shape, len(linear.matrices), self._item
        roles = [*linear.known, *[linear.unknown] * (len(tensors) - 2)]
        for plane, matrix in enumerate(linear.matrices):
            layouts = {
                LEFT: (plane * m, planes * m),
                MATRIX: (matrix * m * n, m if linear.unknown == LEFT else n),
                RIGHT: (plane * n, planes * n),
            }
            first, second, *plus, result = (
                Matrix(tensor.moved(layouts[role][0] * item), layouts[role][1])
                for tensor, role in zip(tensors, roles, strict=True)
            )
            added = plus[0] if plus else None
            if linear.unknown == MATRIX:
                self.schedule.add_product((m, n, ROWS), result, first.transposed, second, result)
            elif linear.unknown == RIGHT:
                self.schedule.add_product((ROWS, n, m), result, first, second, added)
            else:
                self.schedule.add_product((ROWS, m, n), result, second, first, added)

    def _gather(self, number: int, copies: Argument) -> None:
        """Add up the shards' own sums, always in the same order."""
        schedule, value, total = self.schedule, self._tape.values[number], self._places[number]
        is_weights = value.rows == WEIGHTS
        schedule.limit = limit_to(SHARDS, next(self._owners)) if is_weights else -1
        schedule.add_loop(ZEROS, value.size, total)
        for shard in range(schedule.shards):
            schedule.limit = schedule.limit if is_weights else limit_to(TOUCHED, shard)
            own = copies._replace(base=copies.base + shard, by_shard=0)
            schedule.add_loop(ADD, value.size, total, own, total)


_plan = functools.cache(_Plan)
