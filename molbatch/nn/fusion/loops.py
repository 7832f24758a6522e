"""The CPU back end: a loop over rows in machine code, with the channels in a vector's lanes.

LLVM does not vectorise bodies of thousands of operations on dozens of arrays by itself, so the
vector instructions are written out. numba turns them into machine code and keeps that on disk.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from molbatch.jit import kernel
from molbatch.nn.fusion.programs import AT_I, AT_J, OWN, Extent, Operand, Place, Program

VECTOR_BYTES = 64
# Rows × channels × steps that make a thread worth starting.
_WORK_PER_THREAD = 40_000_000
_INDEX, _LANE = ir.IntType(64), ir.IntType(32)
# A multiplication and an addition may merge. NaN and infinity keep their meaning.
_FLAGS = ("contract",)
# numba passes only constants to an intrinsic, so a loop finds its program here, by name.
_SOURCES: dict[str, tuple[Program, int, int]] = {}


def run_loop(program: Program, extent: Extent, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return a program's outputs on CPU tensors. Its loop is compiled on first use."""
    (rows, channels, pairs), like = extent, inputs[0]
    if (key := (like.dtype, channels)) not in program.compiled:
        program.compiled[key] = _compile_loop(program, like.element_size(), channels)
    loop = program.compiled[key]
    inputs = [tensor.contiguous() for tensor in inputs]
    ends = (0, 0, 0) if pairs is None else (pairs.atoms, pairs.i.data_ptr(), pairs.j.data_ptr())
    fixed = rows, *ends, *[tensor.data_ptr() for tensor in inputs]
    outputs = [
        (like.new_zeros if operand.on_atoms else like.new_empty)(extent.shape(operand))
        for operand in program.outputs
    ]
    threads = rows * channels * len(program.steps) // _WORK_PER_THREAD
    if threads < 2 or (threads := min(threads, torch.get_num_threads())) < 2:
        loop((0, rows, *fixed, *[tensor.data_ptr() for tensor in outputs]))
        return outputs
    # Threads take runs of rows. They would collide on atoms, so each has sums of its own.
    summed = [number for number, operand in enumerate(program.outputs) if operand.on_atoms]
    targets = [outputs] + [
        [torch.zeros_like(out) if n in summed else out for n, out in enumerate(outputs)]
        for _ in range(threads - 1)
    ]

    def work(thread: int) -> None:
        span = rows * thread // threads, rows * (thread + 1) // threads
        loop((*span, *fixed, *[tensor.data_ptr() for tensor in targets[thread]]))

    with ThreadPoolExecutor(threads - 1) as pool:
        rest = pool.map(work, range(1, threads))
        work(0)
        list(rest)
    for own in targets[1:]:
        for number in summed:
            outputs[number] += own[number]
    return outputs


def _compile_loop(program: Program, item_size: int, channels: int) -> Callable[..., None]:
    """Return a function of one tuple of integers.

    They are the first row and the row to stop at; the numbers of rows and of atoms; and the
    addresses of the int64 arrays i and j, of the inputs and of the outputs, all contiguous.
    Outputs on atoms are added to, and the others are filled.
    """
    source = program.inputs, program.outputs, list(program.in_order()), program.results
    name = hashlib.sha256(repr((source, item_size, channels)).encode()).hexdigest()[:24]
    _SOURCES[name] = program, item_size, channels

    def loop(arguments: tuple[int, ...]) -> None:
        _write_loop(name, arguments)

    # Cache files go by this name. With one name for all, processes could mix up their loops.
    loop.__qualname__ = f"loop_{name}"
    return kernel(loop)


def _type_loop(_typing: Any, name: Any, arguments: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        integers = cgutils.unpack_tuple(builder, values[1])
        _Writer(builder, *_SOURCES[name.literal_value], integers).write()

    return types.void(name, arguments), generate


_write_loop: Any = intrinsic(prefer_literal=True)(_type_loop)


class _Writer:
    def __init__(
        self, builder: Any, program: Program, item_size: int, channels: int, integers: list[Any]
    ) -> None:
        self.builder, self.program = builder, program
        self.item_size, self.channels = item_size, channels
        self.real = ir.FloatType() if item_size == 4 else ir.DoubleType()
        self.start, self.stop, self.rows, self.atoms, self.i, self.j, *addresses = integers
        pointers = [builder.inttoptr(address, self.real.as_pointer()) for address in addresses]
        self.tensors = list(zip([*program.inputs, *program.outputs], pointers, strict=True))

    def write(self) -> None:
        builder, lanes = self.builder, VECTOR_BYTES // self.item_size
        with cgutils.for_range(builder, self.stop, start=self.start) as loop:
            self.row_of = {OWN: loop.index}
            if any(operand.on_atoms for operand, _ in self.tensors):
                for end, address in ((AT_I, self.i), (AT_J, self.j)):
                    indices = builder.inttoptr(address, _INDEX.as_pointer())
                    self.row_of[end] = builder.load(builder.gep(indices, [loop.index]))
            whole, rest = divmod(self.channels, lanes)
            if whole:
                self._write_channels(0, whole, lanes)
            if rest:
                self._write_channels(whole * lanes, 1, rest)

    def _write_channels(self, first: int, vectors: int, lanes: int) -> None:
        """Write the body for `vectors` times `lanes` channels, from channel `first` on."""
        builder, program = self.builder, self.program
        self.vector = ir.VectorType(self.real, lanes)
        destinations: dict[int, list[Place]] = {}
        sums = {}
        for place, number in program.results.items():
            place = place._replace(operand=place.operand + len(program.inputs))
            destinations.setdefault(number, []).append(place)
            if self.tensors[place.operand][0].shared:
                sums[place] = cgutils.alloca_once_value(builder, self._constant(0.0))
        with cgutils.for_range(builder, _INDEX(vectors)) as loop:
            channel = builder.add(builder.mul(loop.index, _INDEX(lanes)), _INDEX(first))
            values: dict[int, Any] = {}
            for number, (name, *arguments) in program.in_order():
                if name == "constant":
                    values[number] = self._constant(*arguments)
                elif name == "load":
                    values[number] = self._load(arguments[0], channel)
                else:
                    values[number] = self._operate(name, *(values[a] for a in arguments))
                for place in destinations.get(number, ()):
                    if place in sums:
                        self._store(values[number], sums[place], add=True)
                    else:
                        self._store(values[number], self._address(place, channel), place.end != OWN)
        for place, total in sums.items():
            value = self._call("vector.reduce.fadd", self.real, self.real(0), builder.load(total))
            self._store(value, self._address(place, None), add=first > 0 or place.end != OWN)

    def _address(self, place: Place, channel: Any) -> Any:
        """Return a pointer to a vector of channels, or to the one number of a shared operand."""
        builder = self.builder
        operand: Operand
        operand, base = self.tensors[place.operand]
        plane, column = divmod(place.entry, operand.width)
        size = 1 if operand.shared else self.channels
        stride = _INDEX(operand.width * size)
        rows = self.atoms if operand.on_atoms else self.rows
        pointer = builder.gep(base, [builder.mul(self.row_of[place.end], stride)])
        if not operand.shared:
            pointer = builder.gep(pointer, [channel])
        to_plane = builder.mul(builder.mul(rows, stride), _INDEX(plane))
        pointer = builder.gep(builder.gep(pointer, [to_plane]), [_INDEX(column * size)])
        return pointer if operand.shared else builder.bitcast(pointer, self.vector.as_pointer())

    def _load(self, place: Place, channel: Any) -> Any:
        value = self.builder.load(self._address(place, channel), align=self.item_size)
        if value.type == self.vector:
            return value
        one = self.builder.insert_element(self.vector(ir.Undefined), value, _LANE(0))
        return self.builder.shuffle_vector(one, one, ir.VectorType(_LANE, self.vector.count)(None))

    def _store(self, value: Any, pointer: Any, add: bool) -> None:
        if add:
            value = self._operate("add", value, self.builder.load(pointer, align=self.item_size))
        self.builder.store(value, pointer, align=self.item_size)

    def _constant(self, value: float) -> Any:
        return self.vector([self.real(value)] * self.vector.count)

    def _operate(self, name: str, a: Any, b: Any = None) -> Any:
        builder = self.builder
        if name == "add":
            return builder.fadd(a, b, flags=_FLAGS)
        if name == "multiply":
            return builder.fmul(a, b, flags=_FLAGS)
        if name == "rsqrt":
            return builder.fdiv(self._constant(1.0), self._call("sqrt", self.vector, a))
        if name == "reciprocal":
            return builder.fdiv(self._constant(1.0), a)
        if name == "is_positive":
            return builder.uitofp(builder.fcmp_ordered(">", a, self._constant(0.0)), self.vector)
        return self._call(name, self.vector, a)

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        name = f"llvm.{name}.v{self.vector.count}f{8 * self.item_size}"
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, arguments, fastmath=("reassoc", "nsz"))
