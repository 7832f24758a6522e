"""The GPU back end: Triton kernels, each of which is checked before its first use.

This file imports Triton, so it is itself imported only when a kernel is to run.
"""

from __future__ import annotations

import linecache
import threading
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime.interpreter import InterpretedFunction

from molbatch.nn.fusion.programs import Extent, HalfPairs, Program
from molbatch.nn.fusion.stepwise import run_stepwise
from molbatch.nn.fusion.triton_source import KernelSource

# While the interpreter runs, it replaces parts of Triton for all threads.
_INTERPRETING = threading.Lock()
# As a share of an output's largest entry. A float64 kernel with a float32 step in it must fail.
_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-10}


def run_kernel(program: Program, extent: Extent, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the outputs of a piece that `cut` gave. The interpreter runs CPU tensors."""
    like, over_pairs = inputs[0], extent.pairs is not None
    if (key := (like.device, like.dtype, extent.channels, over_pairs)) not in program.compiled:
        kernel = Kernel(program, like.dtype, extent.channels, over_pairs, like.is_cpu)
        _check(kernel, *key)
        program.compiled[key] = kernel
    return program.compiled[key](extent, inputs)


class Kernel:
    """A piece of a program as a Triton function, which Triton compiles once and keeps on disk."""

    def __init__(
        self, program: Program, dtype: torch.dtype, channels: int, over_pairs: bool, on_cpu: bool
    ) -> None:
        self.program = program
        self.source = source = KernelSource(program, 8 * dtype.itemsize, channels, over_pairs)
        # Triton reads a function's text back through `inspect`.
        path, lines = f"<{source.name} {hash(source.text)}>", source.text.splitlines(keepends=True)
        linecache.cache[path] = len(source.text), None, lines, path
        # Unless an environment variable was set, the interpreter can call only plain functions.
        helpers = {"load": _load, "store": _store, "total": tl.sum}
        scope = {name: helper.fn if on_cpu else helper for name, helper in helpers.items()}
        scope |= {"__name__": __name__, "tl": tl}
        exec(compile(source.text, path, "exec"), scope)
        self.function = (InterpretedFunction if on_cpu else triton.jit)(
            scope[source.name],
            # Or else each size of 1, and each multiple of 16, would compile the kernel again.
            do_not_specialize=source.parameters,
            do_not_specialize_on_alignment=source.parameters,
        )

    def arguments(
        self, extent: Extent, inputs: Sequence[Tensor]
    ) -> tuple[list[object], list[Tensor]]:
        """Return the function's arguments, and the empty outputs among them."""
        outputs = [inputs[0].new_empty(extent.shape(operand)) for operand in self.program.outputs]
        return [extent.rows, *(extent.pairs or ()), *inputs, *outputs], outputs

    def __call__(self, extent: Extent, inputs: Sequence[Tensor]) -> list[Tensor]:
        (rows, _, pairs), source = extent, self.source
        arguments, outputs = self.arguments(extent, inputs)
        blocks = pairs.atoms if pairs and source.on_atoms else -(-rows // source.tile)
        if not blocks:
            return outputs
        if inputs[0].is_cpu:
            # Threads without a row compute on zeros.
            with _INTERPRETING, np.errstate(all="ignore"):
                self.function[(blocks,)](*arguments)
        else:
            # Triton launches on the current device, in its current stream.
            with torch.cuda.device(inputs[0].device):
                self.function[(blocks,)](*arguments, num_warps=source.warps)
        return outputs


# For each load or store, Triton's coalescing pass searches the whole kernel, for minutes in all.
# It skips a pointer that a loop carries. These loops run once, and LLVM later removes them.
@triton.jit
def _load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    value, turn = tl.full(pointer.shape, 0, pointer.dtype.element_ty), 0
    while turn < 1:
        value = tl.load(pointer, mask)
        pointer, turn = pointer + 1, turn + 1
    return value


@triton.jit
def _store(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    turn = 0
    while turn < 1:
        tl.store(pointer, value, mask)
        pointer, turn = pointer + 1, turn + 1


def _check(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, channels: int, over_pairs: bool
) -> None:
    """Raise `ArithmeticError` unless a kernel gives what torch does, on a few random rows."""
    generator, rows, pairs = torch.Generator().manual_seed(0), 11, None
    if over_pairs:
        # Atoms have several pairs, some of them with themselves, and two pairs are spare.
        row = torch.arange(rows, device=device)
        pairs = HalfPairs.grouped(row // 6, row % 2, 2, row >= rows - 2)
    extent = Extent(rows, channels, pairs)
    inputs = [
        torch.empty(extent.shape(operand), dtype=dtype, device="cpu")
        .uniform_(0.1, 0.9, generator=generator)
        .to(device)
        for operand in kernel.program.inputs
    ]
    expected = run_stepwise(kernel.program, extent, inputs)
    for ours, theirs in zip(kernel(extent, inputs), expected, strict=True):
        allowed = _TOLERANCES[dtype] * float(theirs.nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(ours, theirs, 0, allowed, equal_nan=True):
            raise ArithmeticError("its results differ from those of torch")
