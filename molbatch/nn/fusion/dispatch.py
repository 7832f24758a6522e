"""Runs a program on a back end, as one operation of autograd.

Triton's kernels run inside the operation `torch.ops.molbatch.fused`, which a compiled graph keeps.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from molbatch.nn.fusion.backends import GIVEN_UP, Backend, can_run, give_up_triton
from molbatch.nn.fusion.cutting import run_in_pieces
from molbatch.nn.fusion.plans import Rows, run_tape
from molbatch.nn.fusion.programs import Extent, HalfPairs, Program, find_program
from molbatch.nn.fusion.stepwise import run_stepwise
from molbatch.nn.fusion.tapes import tape_of

Task = tuple[Program, Extent, Backend]
_NO_PAIRS = None, None, 0, None, None


def run(
    program: Program, backend: Backend, *inputs: Tensor, pairs: HalfPairs | None = None
) -> Sequence[Tensor]:
    """Return the program's outputs, from a loop over the pairs, or else over the inputs' rows."""
    extent = Extent.of(program, inputs, pairs)
    for operand, tensor in zip(program.inputs, inputs, strict=True):
        # The kernels check no bounds.
        if tensor.shape != (shape := extent.shape(operand)):
            raise ValueError(f"A fused loop needs the shape {shape}, not {tuple(tensor.shape)}.")
    return _run((program, extent, backend), inputs)


def _run(task: Task, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    program, extent, backend = task
    if not can_run(backend, *inputs):
        return run_stepwise(program, extent, inputs)
    return _Fused.apply(task, *inputs) if torch.is_grad_enabled() else _launch(task, inputs)


def _launch(task: Task, inputs: Sequence[Tensor]) -> list[Tensor]:
    program, extent, backend = task
    if backend == "loops":
        rows, channels, half = extent
        tape = tape_of(program, channels, half is not None)
        return run_tape(tape, Rows(0, rows) if half is None else Rows.of(half), inputs)
    pairs = extent.pairs or _NO_PAIRS
    return torch.ops.molbatch.fused.default(program.name, inputs, *extent[:2], *pairs)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, task: Task, *inputs: Tensor) -> tuple[Tensor, ...]:
        _save(ctx, task, inputs)
        return tuple(_launch(task, inputs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_differentiate(ctx, gradients, ctx.needs_input_grad[1:])


def _save(ctx: Any, task: Task, inputs: Sequence[Tensor]) -> None:
    ctx.task = task
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs)


def _differentiate(
    ctx: Any, gradients: Sequence[Tensor | None], needs: Sequence[bool]
) -> list[Tensor | None]:
    """Return the gradient of each input that `needs` one, from those of the outputs."""
    program, extent, backend = ctx.task
    given = {number: g for number, g in enumerate(gradients) if g is not None}
    if not given:
        return [None] * len(needs)
    wanted = tuple(number for number, needed in enumerate(needs) if needed)
    derivative = program.derivative(tuple(given), wanted)
    found = iter(_run((derivative, extent, backend), [*ctx.saved_tensors, *given.values()]))
    return [next(found) if needed else None for needed in needs]


def unpack(
    name: str, inputs: list[Tensor], rows: int, channels: int, *pairs: Any
) -> tuple[Program, Extent, list[Tensor]]:
    """Return the program, extent and inputs that the arguments of the operation stand for."""
    half = None if pairs[0] is None else HalfPairs(*pairs)
    return find_program(name), Extent(rows, channels, half), inputs


def _run_kernels(*arguments: Any) -> list[Tensor]:
    program, extent, inputs = unpack(*arguments)
    if inputs[0].device not in GIVEN_UP:
        try:
            from molbatch.nn.fusion.kernels import run_kernel

            return run_in_pieces(run_kernel, program, extent, inputs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            give_up_triton(inputs[0].device, program.name, error)
    return run_stepwise(program, extent, inputs)


def _make_outputs(*arguments: Any) -> list[Tensor]:
    program, extent, inputs = unpack(*arguments)
    return [inputs[0].new_empty(extent.shape(operand)) for operand in program.outputs]


def _save_call(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    program, extent, tensors = unpack(*inputs)
    _save(ctx, (program, extent, "triton"), tensors)


def _differentiate_call(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    _, needs, *rest = ctx.needs_input_grad
    return None, _differentiate(ctx, gradients, needs), *[None] * len(rest)


_NAME = "molbatch::fused"
torch.library.define(
    _NAME,
    "(str name, Tensor[] inputs, SymInt rows, SymInt channels, Tensor? i, Tensor? j, SymInt atoms, "
    "Tensor? order, Tensor? starts) -> Tensor[]",
    tags=[torch.Tag.pt2_compliant_tag],
)
torch.library.impl(_NAME, "default", _run_kernels)
torch.library.register_fake(_NAME, _make_outputs)
# This serves traced graphs. Other calls go through `_Fused`, which has less overhead.
torch.library.register_autograd(_NAME, _differentiate_call, setup_context=_save_call)
