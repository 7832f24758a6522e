"""A program as a CPU's loop over rows, with the channels in a vector's lanes.

LLVM does not vectorise bodies of thousands of operations on dozens of arrays by itself, so the
vector instructions are written out.
"""

from __future__ import annotations

import functools
import math

import torch

from molbatch.nn.fusion.machine_code import Routine, Term
from molbatch.nn.fusion.programs import AT_I, AT_J, OWN, Place, Program

# A loop of fewer steps serves any number of channels. A longer one has no registers to spare.
_SHORT = 64


def compile_loop(program: Program, dtype: torch.dtype, channels: int) -> int:
    """Return the address of a program's routine, for tensors whose rows are contiguous.

    Its arguments are the numbers of rows and of channels, and the addresses of the int64 arrays i
    and j, of the inputs and of the outputs. A row holds its planes one after another. Outputs on
    atoms are added to, and the others are filled.
    """
    return _compile(program, dtype, channels if len(program.steps) >= _SHORT else None)


@functools.cache
def _compile(program: Program, dtype: torch.dtype, channels: int | None) -> int:
    return write_loop(program, dtype, channels).compile()


def write_loop(program: Program, dtype: torch.dtype, channels: int | None) -> Routine:
    """Return the routine for this many channels, or with None for as many as it is told."""
    code = Routine(dtype, 4 + len(program.inputs) + len(program.outputs))
    code.repeat((0, code.arguments[0], 1), _Writer(code, program, channels).write_row)
    return code


class _Writer:
    def __init__(self, code: Routine, program: Program, channels: int | None) -> None:
        self.code, self.channels = code, code.arguments[1] if channels is None else channels
        self.i, self.j, *self.tensors = map(code.pointer, code.arguments[2:])
        self.operands, self.steps = [*program.inputs, *program.outputs], list(program.in_order())
        self.results: dict[int, list[Place]] = {}
        for place, number in program.results.items():
            place = place._replace(operand=place.operand + len(program.inputs))
            self.results.setdefault(number, []).append(place)
        places = [place for alike in self.results.values() for place in alike]
        self.summed = [place for place in places if self.operands[place.operand].shared]

    def write_row(self, row: str) -> None:
        code = self.code
        self.rows: dict[tuple[int, int], str] = {}
        row_of = {OWN: row}
        if any(operand.on_atoms for operand in self.operands):
            row_of |= {AT_I: code.load_index(self.i, row), AT_J: code.load_index(self.j, row)}
        for number, operand in enumerate(self.operands):
            size = code.integer("mul", len(operand.entries), 1 if operand.shared else self.channels)
            for end in operand.ends:
                start = code.integer("mul", row_of[end], size)
                self.rows[number, end] = code.offset(self.tensors[number], start)
        # What is the same for all channels is computed once.
        self.uniform: dict[int, str] = {}
        for number, (name, *arguments) in self.steps:
            if name == "constant":
                self.uniform[number] = code.constant(*arguments)
            elif name == "load":
                if self.operands[arguments[0].operand].shared:
                    self.uniform[number] = code.load(self._address(self.rows, arguments[0]), 1)
            elif all(argument in self.uniform for argument in arguments):
                self.uniform[number] = self._operate(name, 1, *map(self.uniform.get, arguments))
        totals = [code.constant(0.0)] * len(self.summed)
        done: Term = 0
        if isinstance(self.channels, int):
            widths = [code.lanes] * (self.channels >= code.lanes) + [self.channels % code.lanes]
        else:
            widths = [code.lanes, 1]
        for lanes in filter(None, widths):
            span = done, code.integer("sub", self.channels, lanes - 1), lanes
            write = functools.partial(self._write_channels, lanes)
            done, *sums = code.repeat(span, write, [code.constant(0.0)] * len(totals), lanes)
            totals = [self._add_lanes(*both, lanes) for both in zip(totals, sums, strict=True)]
        for place, total in zip(self.summed, totals, strict=True):
            self._store(total, self.rows, place, 1)

    def _write_channels(self, lanes: int, channel: str, *carried: str) -> list[str]:
        """Write the body for one vector of channels, and return the sums for shared outputs."""
        code, sums = self.code, dict(zip(self.summed, carried, strict=True))
        rows = {key: code.offset(row, channel) for key, row in self.rows.items()}
        values: dict[int, str] = {}

        def value_of(number: int) -> str:
            if number not in values:
                one = self.uniform[number]
                values[number] = code.broadcast(one, lanes) if one.startswith("%") else one
            return values[number]

        for number, (name, *arguments) in self.steps:
            if number not in self.uniform:
                values[number] = (
                    code.load(self._address(rows, arguments[0]), lanes)
                    if name == "load"
                    else self._operate(name, lanes, *map(value_of, arguments))
                )
            for place in self.results.get(number, ()):
                if place in sums:
                    sums[place] = code.arithmetic("fadd", sums[place], value_of(number), lanes)
                else:
                    self._store(value_of(number), rows, place, lanes)
        return list(sums.values())

    def _address(self, rows: dict[tuple[int, int], str], place: Place) -> str:
        size = 1 if self.operands[place.operand].shared else self.channels
        start = self.code.integer("mul", place.entry, size)
        return self.code.offset(rows[place.operand, place.end], start)

    def _store(
        self, value: str, rows: dict[tuple[int, int], str], place: Place, lanes: int
    ) -> None:
        code, pointer = self.code, self._address(rows, place)
        if place.end != OWN:
            value = code.arithmetic("fadd", value, code.load(pointer, lanes), lanes)
        code.store(value, pointer, lanes)

    def _add_lanes(self, total: str, sums: str, lanes: int) -> str:
        code, real = self.code, self.code.real
        name = f"vector.reduce.fadd.v{lanes}f{8 * code.item_size}"
        added = code.call(name, real, (real, "-0.0"), (code.vector(lanes), sums), flags="reassoc")
        return code.arithmetic("fadd", total, code.do(f"bitcast {real} {added} to <1 x {real}>"), 1)

    def _operate(self, name: str, lanes: int, *arguments: str | None) -> str:
        code, kind, (a, *rest) = self.code, self.code.vector(lanes), map(str, arguments)
        if name in ("add", "multiply"):
            return code.arithmetic("fadd" if name == "add" else "fmul", a, rest[0], lanes)
        if name in ("rsqrt", "reciprocal"):
            below = self._operate("sqrt", lanes, a) if name == "rsqrt" else a
            return code.arithmetic("fdiv", code.constant(1.0), below, lanes)
        if name == "is_positive":
            flags = code.do(f"fcmp ogt {kind} {a}, zeroinitializer")
            return code.do(f"uitofp <{lanes} x i1> {flags} to {kind}")
        if name == "exp" and code.item_size == 4:
            return self._exp(a, lanes)
        return code.call(f"{name}.v{lanes}f{8 * code.item_size}", kind, (kind, a))

    def _exp(self, x: str, lanes: int) -> str:
        """Return 2ⁿ times the Taylor series of the rest, in float32. libm takes lane after lane."""
        code, kind, whole = self.code, self.code.vector(lanes), f"<{lanes} x i32>"

        def times_plus(a: str, b: str, c: str) -> str:
            return code.arithmetic("fadd", code.arithmetic("fmul", a, b, lanes), c, lanes)

        for beyond, limit in ("olt", code.constant(-88.0)), ("ogt", code.constant(89.0)):
            flags = code.do(f"fcmp {beyond} {kind} {x}, {limit}")
            x = code.do(f"select <{lanes} x i1> {flags}, {kind} {limit}, {kind} {x}")
        # Adding this rounds to a whole number, and leaves the exponent of 2ⁿ in the lowest bits.
        rounder = code.constant(1.5 * 2**23 + 127)
        rounded = times_plus(x, code.constant(1 / math.log(2)), rounder)
        n = code.arithmetic("fsub", rounded, rounder, lanes)
        for part in 355 / 512, math.log(2) - 355 / 512:  # n times the first is exact.
            x = times_plus(n, code.constant(-part), x)
        series = code.constant(1 / math.factorial(7))
        for power in range(6, -1, -1):
            series = times_plus(series, x, code.constant(1 / math.factorial(power)))
        bits = code.do(f"bitcast {kind} {rounded} to {whole}")
        bits = code.do(f"shl {whole} {bits}, splat (i32 23)")
        return code.arithmetic("fmul", series, code.do(f"bitcast {whole} {bits} to {kind}"), lanes)
