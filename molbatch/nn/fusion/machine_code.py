"""Routines in machine code: how they are written in LLVM's language, compiled and kept on disk.

Every routine takes one pointer to its int64 arguments, which are sizes and addresses.
"""

from __future__ import annotations

import functools
import hashlib
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from llvmlite import binding as llvm

from molbatch.errors import MolbatchError
from molbatch.jit import cache_folder
from molbatch.paths import replacing

_LOADING = threading.Lock()
# A name in the code, or a constant.
Term = str | int


class Processor(NamedTuple):
    """What code is compiled for, in LLVM's names."""

    triple: str
    name: str
    features: str

    @property
    def vector_bytes(self) -> int:
        """The size of a vector register. Without AVX it is that of SSE and of ARM's NEON."""
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx" in features else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.triple.startswith("x86") and self.vector_bytes < 64 else 32

    def target_machine(self) -> llvm.TargetMachine:
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.name, self.features, opt=2, jit=True)


@functools.cache
def this_processor() -> Processor:
    """Return the processor that runs this program."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features().flatten()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


class Routine:
    """The text of a routine on arrays of one dtype, while it is being written.

    Attributes:
        arguments: The names of its int64 arguments.
        lanes: How many numbers fit in a vector register.
    """

    def __init__(self, dtype: torch.dtype, arguments: int) -> None:
        self.processor, self.item_size = this_processor(), dtype.itemsize
        self.real = "float" if dtype == torch.float32 else "double"
        self.lanes = self.processor.vector_bytes // self.item_size
        self._lines, self._block, self._declarations = ["start:"], "start", dict[str, str]()
        self.arguments = [self.load_index("%arguments", place) for place in range(arguments)]

    def do(self, instruction: str) -> str:
        """Add an instruction, and return the name of its result."""
        name = f"%v{len(self._lines)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def integer(self, operation: str, a: Term, b: Term) -> str:
        return self.do(f"{operation} i64 {a}, {b}")

    def pointer(self, address: str) -> str:
        return self.do(f"inttoptr i64 {address} to ptr")

    def offset(self, pointer: str, numbers: Term) -> str:
        """Return a pointer that is so many numbers further on."""
        return self.do(f"getelementptr {self.real}, ptr {pointer}, i64 {numbers}")

    def load_index(self, pointer: str, place: Term) -> str:
        return self.do(f"load i64, ptr {self.do(f'getelementptr i64, ptr {pointer}, i64 {place}')}")

    def vector(self, lanes: int) -> str:
        """Return the name of a type."""
        return f"<{lanes} x {self.real}>"

    def constant(self, value: float) -> str:
        """Return a vector, of any length, that has this value in every lane."""
        rounded = float(torch.tensor(value, dtype=torch.float32)) if self.item_size == 4 else value
        return f"splat ({self.real} {rounded:.17e})"

    def load(self, pointer: str, lanes: int) -> str:
        return self.do(f"load {self.vector(lanes)}, ptr {pointer}, align {self.item_size}")

    def store(self, value: str, pointer: str, lanes: int) -> None:
        self._lines.append(
            f"store {self.vector(lanes)} {value}, ptr {pointer}, align {self.item_size}"
        )

    def arithmetic(self, operation: str, a: str, b: str, lanes: int) -> str:
        # A multiplication and an addition may merge. NaN and infinity keep their meaning.
        return self.do(f"{operation} contract {self.vector(lanes)} {a}, {b}")

    def shuffle(self, a: str, b: str, lanes: int, picks: Sequence[int]) -> str:
        """Return the picked lanes of two vectors, which are counted end to end."""
        kind, mask = self.vector(lanes), ", ".join(f"i32 {pick}" for pick in picks)
        return self.do(f"shufflevector {kind} {a}, {kind} {b}, <{len(picks)} x i32> <{mask}>")

    def broadcast(self, one: str, lanes: int) -> str:
        return self.shuffle(one, "poison", 1, [0] * lanes)

    def call(self, name: str, result: str, *arguments: tuple[str, str], flags: str = "") -> str:
        """Call one of LLVM's own functions, with arguments that are each a type and a name."""
        kinds = ", ".join(kind for kind, _ in arguments)
        self._declarations[name] = f"declare {result} @llvm.{name}({kinds})"
        return self.do(f"call {flags} {result} @llvm.{name}({', '.join(map(' '.join, arguments))})")

    def repeat(
        self,
        span: tuple[Term, Term, int],
        body: Callable[..., Sequence[str] | None],
        carried: Sequence[str] = (),
        lanes: int = 1,
    ) -> list[str]:
        """Write a loop, and return the index at which it stops and the last `carried` vectors.

        Args:
            span: The start, stop and step, as for `range`.
            body: Takes the index and the carried vectors, and returns the next ones.
        """
        (start, stop, step), before, first = span, self._block, len(self._lines) + 2
        test, inside, after = (f"{part}{first}" for part in ("test", "inside", "after"))
        self._lines += [f"br label %{test}", f"{test}:"]
        names = [self.do("") for _ in range(1 + len(carried))]
        goes_on = self.integer("icmp slt", names[0], stop)
        self._lines += [f"br i1 {goes_on}, label %{inside}, label %{after}", f"{inside}:"]
        self._block = inside
        following = body(*names) or ()
        following = [self.integer("add nsw", names[0], step), *following]
        kinds = ["i64", *[self.vector(lanes)] * len(carried)]
        for k, (kind, old, new) in enumerate(zip(kinds, [start, *carried], following, strict=True)):
            self._lines[first + k] += f"phi {kind} [{old}, %{before}], [{new}, %{self._block}]"
        self._lines += [f"br label %{test}", f"{after}:"]
        self._block = after
        return names

    def compile(self) -> int:
        """Return the address of the routine's machine code."""
        return _load(self.processor, self.source())

    def source(self) -> str:
        head = "define void @routine(ptr %arguments) nounwind {"
        return "\n".join([*self._declarations.values(), head, *self._lines, "ret void", "}"])


def assemble(processor: Processor, source: str, name: str) -> bytes:
    """Return an object file. The source has its vectors written out, so no pass need run on it."""
    module = llvm.parse_assembly(source.replace("@routine(", f"@{name}("))
    module.triple = processor.triple
    return processor.target_machine().emit_object(module)


def _load(processor: Processor, source: str) -> int:
    described = repr((processor, llvm.llvm_version_info, source))
    name = f"routine_{hashlib.sha256(described.encode()).hexdigest()[:32]}"
    with _LOADING:
        engine = _engine()
        if not engine.get_function_address(name):
            code = _read_or_make(name, lambda: assemble(processor, source, name))
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
        return engine.get_function_address(name)


def _read_or_make(name: str, make: Callable[[], bytes]) -> bytes:
    """Return an object file from the cache. A damaged one or a full disk costs a compilation."""
    if (folder := cache_folder(assemble)) is None:
        return make()
    path = folder / f"{name}.bin"
    with suppress(OSError):
        kept = path.read_bytes()
        if hashlib.sha256(kept[32:]).digest() == kept[:32]:
            return kept[32:]
    code = make()
    with suppress(MolbatchError), replacing(path) as temporary:
        temporary.write_bytes(hashlib.sha256(code).digest() + code)
    return code


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), this_processor().target_machine())
