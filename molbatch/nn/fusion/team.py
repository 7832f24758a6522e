"""Threads that work through a schedule together, in machine code and without the GIL.

A stage is cut into shards, and ends when all are done. The calling thread offers each shard to one
helper, and runs whichever has not been taken. So a helper that sleeps or has lost its core delays
nothing that it has not begun, and the result never depends on who ran what.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from molbatch.jit import kernel, subroutine

MOST_SHARDS = 64
# What a stage runs over. Each shard has a run of the pairs and of the atoms, the atoms that its
# pairs touch, and one row whose number is its own.
PAIRS, ATOMS, TOUCHED, SHARDS = range(4)

# A board has a row for each shard, which starts with its state. The first also names the stage.
_STAGE, _BASES = 8, 9
_SPANS, _ARGUMENTS, _ROW = 16, 32, 256
_IDLE, _OFFERED, _TAKEN = range(3)
# A helper looks for work this often before it sleeps, which spans Python's part of a step.
_LOOKS = 20_000
_WORD = ir.IntType(64)
# numba passes the first argument itself.
_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic


@_intrinsic
def _words(_typing: Any, _address: Any) -> Any:
    """Return the int64 array at an address."""
    signature = types.CPointer(types.int64)(types.int64)
    return signature, lambda _, builder, __, given: builder.inttoptr(given[0], _WORD.as_pointer())


@_intrinsic
def _peek(_typing: Any, _address: Any) -> Any:
    """Return a number that another thread may write."""

    def write(_context: Any, builder: Any, _signature: Any, given: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(given[0], _WORD.as_pointer()), "acquire", 8)

    return types.int64(types.int64), write


@_intrinsic
def _swap(_typing: Any, _address: Any, _old: Any, _new: Any) -> Any:
    """Replace the old number with the new one in one step, and return whether it was there."""

    def write(_context: Any, builder: Any, _signature: Any, given: Any) -> Any:
        pointer = builder.inttoptr(given[0], _WORD.as_pointer())
        return builder.extract_value(builder.cmpxchg(pointer, *given[1:], "seq_cst"), 1)

    return types.boolean(*[types.int64] * 3), write


@_intrinsic
def _call(_typing: Any, _routine: Any, _arguments: Any) -> Any:
    """Call the routine at an address."""

    def write(_context: Any, builder: Any, _signature: Any, given: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_WORD]).as_pointer()
        builder.call(builder.inttoptr(given[0], kind), given[1:])

    return types.void(types.int64, types.int64), write


@subroutine
def _take_shard(board: int, shard: int, expected: int) -> bool:
    """Run a shard of the present stage, if it is in the state expected and no one else has it."""
    row = board + 8 * _ROW * shard
    if _peek(row) != expected or not _swap(row, expected, _TAKEN):
        return False
    head, own = _words(board), _words(row)
    stage, bases = _words(head[_STAGE]), _words(head[_BASES])
    end, tile = own[_SPANS + 2 * stage[0] + 1], stage[1]
    first = own[_SPANS + 2 * stage[0]]
    while first < end:
        at = 3
        while at < stage[2]:
            start, stop, limit, count = first, min(first + tile, end), stage[at + 1], stage[at + 2]
            if limit >= 0:
                span = _ROW * (limit // 4) + _SPANS + 2 * (limit % 4)
                start, stop = max(start, head[span]), min(stop, head[span + 1])
            if start < stop:
                for k in range(count):
                    a = at + 3 + 5 * k
                    moved = stage[a + 1] + start * stage[a + 2] + (stop - start) * stage[a + 3]
                    own[_ARGUMENTS + k] = bases[stage[a] + shard * stage[a + 4]] + moved
                _call(stage[at], row + 8 * _ARGUMENTS)
            at += 3 + 5 * count
        first += tile
    return _swap(row, _TAKEN, _IDLE)


@kernel
def _lead(board: int, stages: int, bases: int, shards: int, give_way: int) -> None:
    head, known = _words(board), _words(bases)
    pairs, atoms, i, j = known[1], known[2], _words(known[3]), _words(known[4])
    for shard in range(shards):
        spans = _words(board + 8 * (_ROW * shard + _SPANS))
        spans[0], spans[1] = pairs * shard // shards, pairs * (shard + 1) // shards
        spans[2], spans[3] = atoms * shard // shards, atoms * (shard + 1) // shards
        low, high = (atoms, 0) if shards > 1 else (0, atoms)
        for pair in range(spans[0], spans[1] if shards > 1 else 0):
            low, high = min(low, i[pair], j[pair]), max(high, i[pair] + 1, j[pair] + 1)
        spans[4], spans[5], spans[6], spans[7] = low, high, shard, shard + 1
    head[_BASES] = bases
    while _words(stages)[2]:
        head[_STAGE] = stages
        for shard in range(1, shards):
            _swap(board + 8 * _ROW * shard, _IDLE, _OFFERED)
        for shard in range(shards):
            _take_shard(board, shard, _OFFERED if shard else _IDLE)
        for shard in range(1, shards):
            while _peek(board + 8 * _ROW * shard) != _IDLE:
                _call(give_way, 0)
        stages += 8 * _words(stages)[2]


@kernel
def _help(board: int, shard: int, offered: int, give_way: int) -> None:
    looks = 0
    while looks < _LOOKS:
        looks = 0 if _take_shard(board, shard, offered) else looks + 1
        _call(give_way, 0)


def limit_to(rows: int, shard: int) -> int:
    """Return the code by which a call covers only one shard's rows of some kind."""
    return 4 * shard + rows


class _Team:
    """The helpers of a process. They serve one calling thread at a time."""

    def __init__(self) -> None:
        self.board, self.lock = np.zeros((MOST_SHARDS, _ROW), np.int64), threading.Lock()
        self.address = self.board.ctypes.data
        self.pool = ThreadPoolExecutor(MOST_SHARDS - 1, "molbatch-helper")
        self.helpers: dict[int, Future[None]] = {}

    def wake(self, shards: int) -> None:
        for shard in range(1, shards):
            if shard not in self.helpers or self.helpers[shard].done():
                with suppress(RuntimeError):  # No thread can start, so the caller does the work.
                    work = _help, self.address, shard, _OFFERED, _GIVE_WAY
                    self.helpers[shard] = self.pool.submit(*work)


_YIELD = (
    ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield
)
_GIVE_WAY = ctypes.cast(_YIELD, ctypes.c_void_p).value or 0
_TEAM = _Team()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_TEAM.__init__)  # type: ignore[misc]


def run_stages(stages: int, bases: np.ndarray, shards: int) -> None:
    """Run the table at the address `stages`, which `Schedule` describes."""
    if not _TEAM.lock.acquire(blocking=False):
        board = np.zeros((shards, _ROW), np.int64)
        return _lead(board.ctypes.data, stages, bases.ctypes.data, shards, _GIVE_WAY)
    try:
        _TEAM.wake(shards)
        _lead(_TEAM.address, stages, bases.ctypes.data, shards, _GIVE_WAY)
    finally:
        _TEAM.lock.release()
