"""A list of calls of routines, which a CPU runs from start to end without returning to Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from molbatch.nn.fusion.loops import compile_loop
from molbatch.nn.fusion.matrices import compile_product, compile_transposition
from molbatch.nn.fusion.programs import Program
from molbatch.nn.fusion.team import run_stages

# Every run's bases start with 0, the numbers of pairs and of atoms, and the addresses of i and j.
FIRST_BASE = 5


class Argument(NamedTuple):
    """A number that is worked out for each call, such as the address of a tile's first row.

    It is `bases[base + shard * by_shard] + offset + first_row * stride + rows * by_rows`.
    """

    base: int = 0
    offset: int = 0
    stride: int = 0
    by_rows: int = 0
    by_shard: int = 0

    def moved(self, size: int) -> Argument:
        """Return the address that is so many bytes further on."""
        return self._replace(offset=self.offset + size)


ROWS = Argument(by_rows=1)
_ENDS = Argument(3, stride=8), Argument(4, stride=8)


class Matrix(NamedTuple):
    """A matrix's address, and the strides between its rows and its columns, in numbers."""

    address: Argument
    rows: int
    columns: int = 1

    @property
    def transposed(self) -> Matrix:
        return Matrix(self.address, self.columns, self.rows)


class Schedule:
    """Stages of calls. A stage makes all its calls for one tile of rows before it takes the next.

    So what one call hands to the next stays in the processor's cache. In the table that `team`
    reads, a stage is its kind of rows, its tile and its length, and then its calls. A call is its
    routine, its limit and its number of arguments, and then those.

    Attributes:
        limit: From `limit_to`, for the calls that are added next; or -1 for all rows.
    """

    def __init__(self, dtype: torch.dtype, shards: int) -> None:
        self.dtype, self.shards, self.limit = dtype, shards, -1
        self._stages: list[list[int]] = []
        self._table: np.ndarray | None = None

    def begin_stage(self, rows: int, tile: int = 2**40) -> None:
        self._stages.append([rows, tile, 3])
        self.limit = -1

    def add_loop(
        self, program: Program, channels: int, *tensors: Argument, rows: Argument | int = ROWS
    ) -> None:
        """Add a program's loop, on the addresses of its inputs and outputs."""
        self._add(compile_loop(program, self.dtype, channels), rows, channels, *_ENDS, *tensors)

    def add_product(
        self,
        sizes: tuple[Argument | int, int, Argument | int],
        result: Matrix,
        left: Matrix,
        right: Matrix,
        plus: Matrix | None = None,
        shares: tuple[float, float] = (1.0, 1.0),
    ) -> None:
        """Add `result = plus + left @ right`. Only `left` may be transposed.

        Args:
            sizes: The rows and columns of the result, and the length of the sums.
            shares: Factors for `plus` and for the product.
        """
        routine = compile_product(self.dtype, *(shares if plus else ()))
        self._add(routine, *sizes, *result[:2], *(plus or result)[:2], *right[:2], *left)

    def add_transposition(self, shape: Sequence[int], source: Argument, result: Argument) -> None:
        self._add(compile_transposition(self.dtype, *shape), *shape, source, result)

    def run(self, bases: np.ndarray) -> None:
        """Make the calls, with an int64 array of the bases that their arguments refer to."""
        if self._table is None:
            words = [word for stage in self._stages if stage[2] > 3 for word in stage]
            table = np.array([*words, 0, 0, 0], np.int64)
            self._address, self._table = table.ctypes.data, table
        run_stages(self._address, bases, self.shards)

    def _add(self, routine: int, *arguments: Argument | int) -> None:
        stage = self._stages[-1]
        stage += routine, self.limit, len(arguments)
        for argument in arguments:
            stage += argument if isinstance(argument, Argument) else Argument(offset=argument)
        stage[2] = len(stage)
