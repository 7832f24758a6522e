"""Runs a program on the back end that suits its tensors, as one operation of autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from molbatch.nn.fusion.loops import run_loop
from molbatch.nn.fusion.programs import Extent, HalfPairs, Program
from molbatch.nn.fusion.stepwise import run_stepwise


def can_fuse(*tensors: Tensor) -> bool:
    """Return whether these are real CPU tensors of one dtype that the loops take."""
    dtype = tensors[0].dtype
    if torch.compiler.is_compiling() or dtype not in (torch.float32, torch.float64):
        return False
    try:
        for tensor in tensors:
            if type(tensor) is not Tensor or not tensor.is_cpu or tensor.dtype != dtype:
                return False
            # Autograd has a kind of zero tensor without memory.
            if not tensor.data_ptr() and tensor.numel():
                return False
    except RuntimeError:  # Under vmap and its kin, a tensor has no memory of its own.
        return False
    return True


def run(program: Program, *inputs: Tensor, pairs: HalfPairs | None = None) -> Sequence[Tensor]:
    """Return the program's outputs, from a loop over the pairs, or else over the inputs' rows."""
    rows, atoms = (inputs[0].shape[-2], 0) if pairs is None else (len(pairs.i), pairs.atoms)
    operands = list(zip(program.inputs, inputs, strict=True))
    channels = next((t.shape[-1] // o.width for o, t in operands if not o.shared), 1)
    for operand, tensor in operands:
        # The loops check no bounds.
        if tensor.shape != (shape := operand.shape(rows, atoms, channels)):
            raise ValueError(f"A fused loop needs the shape {shape}, not {tuple(tensor.shape)}.")
    return _run(program, Extent(rows, channels, pairs), inputs)


def _run(program: Program, extent: Extent, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if not can_fuse(*inputs):
        return run_stepwise(program, extent, inputs)
    if torch.is_grad_enabled():
        return _Fused.apply((program, extent), *inputs)
    return run_loop(program, extent, inputs)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, task: tuple[Program, Extent], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.task = task
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        return tuple(run_loop(*task, inputs))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        program, extent = ctx.task
        needs = ctx.needs_input_grad
        given = {number: g for number, g in enumerate(gradients) if g is not None}
        if not given:
            return (None,) * len(needs)
        wanted = tuple(number for number, needed in enumerate(needs[1:]) if needed)
        derivative = program.derivative(tuple(given), wanted)
        found = iter(_run(derivative, extent, [*ctx.saved_tensors, *given.values()]))
        return tuple(next(found) if needed else None for needed in needs)
