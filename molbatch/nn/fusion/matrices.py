"""A CPU's routines for small matrices, which run on the calling thread and copy nothing first."""

from __future__ import annotations

import functools
import math

import torch

from molbatch.nn.fusion.machine_code import Routine, Term, this_processor

# The rows of the result that stay in registers while their sums are taken.
BLOCK_ROWS = 6


@functools.cache
def compile_product(dtype: torch.dtype, kept: float = 0.0, added: float = 1.0) -> int:
    """Return the address of a routine for C = kept * D + added * A @ B, where D may be C.

    Its arguments are the rows and columns of C and the length of the sums; then the address and
    the stride between rows of each of C, D, B and A; and last the stride along A's rows.
    """
    return write_product(dtype, kept, added).compile()


def write_product(dtype: torch.dtype, kept: float, added: float) -> Routine:
    code = Routine(dtype, 12)
    (rows, columns, depth), along = code.arguments[:3], code.arguments[-1]
    c, d, b, a = zip(map(code.pointer, code.arguments[3:11:2]), code.arguments[4::2], strict=True)
    last_row = code.integer("sub", rows, 1)

    def entry(matrix: tuple[str, str], row: str, column: Term) -> str:
        return code.offset(code.offset(matrix[0], code.integer("mul", row, matrix[1])), column)

    def write_block(width: int, column: str, first_row: str) -> None:
        lanes = min(width, code.lanes)
        starts = [code.integer("add", column, start) for start in range(0, width, lanes)]
        # Rows past the end repeat the last one, which spares the code for a remainder.
        block = [
            code.call("smin.i64", "i64", ("i64", row), ("i64", last_row))
            for row in [code.integer("add", first_row, k) for k in range(BLOCK_ROWS)]
        ]
        places = [(row, start) for row in block for start in starts]
        lefts, rights = [entry(a, row, 0) for row in block], code.offset(b[0], column)

        def times(value: str, factor: float) -> str:
            return code.arithmetic("fmul", value, code.constant(factor), lanes)

        def add_products(k: str, *before: str) -> list[str]:
            sums, across = iter(before), code.integer("mul", k, along)
            right = [code.load(entry((rights, b[1]), k, s), lanes) for s in range(0, width, lanes)]
            after = []
            for left in lefts:
                factor = code.broadcast(code.load(code.offset(left, across), 1), lanes)
                for vector in right:
                    product = code.arithmetic("fmul", factor, vector, lanes)
                    after.append(code.arithmetic("fadd", product, next(sums), lanes))
            return after

        first = [
            times(code.load(entry(d, *place), lanes), kept / added) if kept else code.constant(0.0)
            for place in places
        ]
        _, *totals = code.repeat((0, depth, 1), add_products, first, lanes)
        for total, place in zip(totals, places, strict=True):
            code.store(times(total, added), entry(c, *place), lanes)

    def write_columns(width: int, column: str) -> None:
        code.repeat((0, rows, BLOCK_ROWS), functools.partial(write_block, width, column))

    done: Term = 0
    width = code.lanes * code.processor.vector_registers // 8
    while width:
        span = done, code.integer("sub", columns, width - 1), width
        (done,), width = code.repeat(span, functools.partial(write_columns, width)), width // 2
    return code


def compile_transposition(dtype: torch.dtype, rows: int, columns: int) -> int:
    """Return the address of a routine that transposes a contiguous matrix of this shape.

    Its arguments are the rows and columns, and the addresses of the matrix and of the result.
    """
    lanes = min(this_processor().vector_bytes // dtype.itemsize, 8)
    return _compile_transposition(dtype, math.gcd(rows, columns, lanes))


@functools.cache
def _compile_transposition(dtype: torch.dtype, side: int) -> int:
    code = Routine(dtype, 4)
    (rows, columns), (source, result) = code.arguments[:2], map(code.pointer, code.arguments[2:])
    half = side // 2

    def lines(matrix: str, row: str, column: str, stride: str) -> list[str]:
        starts = [code.integer("mul", code.integer("add", row, k), stride) for k in range(side)]
        return [code.offset(code.offset(matrix, start), column) for start in starts]

    def write_block(row: str, column: str) -> None:
        vectors = [code.load(line, side) for line in lines(source, row, column, columns)]
        # Interleaving the upper rows with the lower ones log₂(side) times transposes a square.
        for _ in range(side.bit_length() - 1):
            vectors = [
                code.shuffle(upper, lower, side, [s + k // 2 + k % 2 * side for k in range(side)])
                for upper, lower in zip(vectors[:half], vectors[half:], strict=True)
                for s in (0, half)
            ]
        for vector, line in zip(vectors, lines(result, column, row, rows), strict=True):
            code.store(vector, line, side)

    def write_rows(row: str) -> None:
        code.repeat((0, columns, side), functools.partial(write_block, row))

    code.repeat((0, rows, side), write_rows)
    return code.compile()
