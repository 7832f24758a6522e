"""The back end of last resort, which runs each step of a program as one torch operation.

It is what a Triton kernel is checked against. Once pairs have been halved for a fused kernel, it
also serves a backward pass under vmap, autocast, and a call whose kernel has failed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from molbatch.nn.fusion.programs import AT_I, AT_J, OWN, Extent, HalfPairs, Program
from molbatch.nn.fusion.tapes import LEFT, MATRIX, ONES, RIGHT, WEIGHTS, Linear, Tape, Value
from molbatch.nn.fusion.team import ATOMS, PAIRS
from molbatch.ragged import segment_sum

_TORCH: dict[str, Any] = {
    "add": torch.add,
    "multiply": torch.mul,
    "rsqrt": torch.rsqrt,
    "reciprocal": torch.reciprocal,
    "exp": torch.exp,
    "sin": torch.sin,
    "cos": torch.cos,
    "is_positive": lambda a: (a > 0).to(a.dtype),
}


def run_stepwise(program: Program, extent: Extent, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return a program's contiguous outputs, for tensors of any kind."""
    rows, channels, pairs = extent
    ends = {} if pairs is None else {AT_I: pairs.i, AT_J: pairs.j}
    steps, values = list(program.in_order()), dict[int, Tensor]()
    # Programs have thousands of steps, too many to keep every value.
    last_use = {a: number for number, (name, *rest) in steps if name in _TORCH for a in rest}
    kept = set(program.results.values())
    for number, (name, *arguments) in steps:
        if name == "constant":
            values[number] = inputs[0].new_full((), arguments[0])
        elif name == "load":
            ((slot, end, entry),) = arguments
            operand, size = program.inputs[slot], 1 if program.inputs[slot].shared else channels
            plane, column = divmod(entry, operand.width)
            entries = inputs[slot][plane] if operand.planes else inputs[slot]
            entries = entries.narrow(1, column * size, size)
            values[number] = entries if end == OWN else entries[ends[end]]
        else:
            values[number] = _TORCH[name](*(values[a] for a in arguments))
            for spent in {a for a in arguments if last_use[a] == number} - kept:
                del values[spent]
    outputs = []
    for slot, operand in enumerate(program.outputs):
        total: Any = 0
        for end in operand.ends:
            parts = [values[n] for (s, e, _), n in program.results.items() if (s, e) == (slot, end)]
            block = torch.stack([part.expand(rows, channels) for part in parts], dim=1)
            block = block.sum(2, keepdim=True) if operand.shared else block
            if pairs is not None and pairs.starts is not None:
                counts = torch.arange(rows, device=block.device) < pairs.starts[pairs.atoms]
                block = torch.where(counts[:, None, None], block, 0)
            if pairs is not None and end != OWN:
                block = segment_sum(block, ends[end], pairs.atoms)
            total = total + block
        planes = total.reshape(len(total), max(operand.planes, 1), operand.width * total.shape[2])
        outputs.append(planes.transpose(0, 1).contiguous() if operand.planes else planes[:, 0])
    return outputs


def run_tape_stepwise(tape: Tape, pairs: HalfPairs, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return a tape's outputs, for tensors of any kind."""
    counts = {PAIRS: pairs.i.shape[0], ATOMS: pairs.atoms, WEIGHTS: 1}

    def flatten(tensor: Tensor, value: Value) -> Tensor:
        has_planes = value.rows != WEIGHTS and tensor.ndim == 3
        rows = tensor.transpose(0, 1) if has_planes else tensor
        return rows.reshape(counts[value.rows], value.size)

    def shape(rows: Tensor, planes: int) -> Tensor:
        shaped = rows.reshape(len(rows), max(planes, 1), rows.shape[1] // max(planes, 1))
        return shaped.transpose(0, 1) if planes else rows

    held = {n: flatten(t, tape.values[n]) for n, t in zip(tape.inputs, inputs, strict=True)}
    for operation, rows, numbers, outputs in tape.calls:
        given, values = [held[number] for number in numbers], [tape.values[n] for n in outputs]
        if isinstance(operation, Linear):
            found = [_multiply(operation, values[0].size, *given)]
        elif operation.program is ONES:
            found = [inputs[0].new_ones(counts[rows], 1)]
        else:
            program, channels = operation
            given = [shape(t, o.planes) for t, o in zip(given, program.inputs, strict=True)]
            extent = Extent(counts[rows], channels, pairs if rows == PAIRS else None)
            found = run_stepwise(program, extent, given)
        held.update(zip(outputs, map(flatten, found, values), strict=True))
    results = []
    for number in tape.outputs:
        rows, row = tape.values[number]
        if rows != WEIGHTS and len(row) == 2:
            results.append(shape(held[number], row[0]))
        else:
            results.append(held[number].reshape(row if rows == WEIGHTS else (counts[rows], *row)))
    return results


def _multiply(linear: Linear, size: int, *inputs: Tensor) -> Tensor:
    """Return the [rows, size] result of a `Linear`, from its [rows, width] inputs."""
    (m, n), matrices = linear.shape, torch.tensor(linear.matrices)
    known = dict(zip(linear.known, inputs, strict=False))
    planes = {
        role: known[role].reshape(len(known[role]), len(matrices), width).transpose(0, 1)
        for role, width in ((LEFT, m), (RIGHT, n))
        if role in known
    }
    if linear.unknown == MATRIX:
        by_plane = planes[LEFT].transpose(1, 2) @ planes[RIGHT]
        return segment_sum(by_plane, matrices, size // (m * n))
    stack, (rows,) = known[MATRIX].reshape(-1, m, n)[matrices], planes.values()
    result = rows @ (stack if linear.unknown == RIGHT else stack.transpose(1, 2))
    return sum(inputs[2:], result.transpose(0, 1).reshape(rows.shape[1], size))
