"""Cuts a program into pieces that each make one GPU kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from torch import Tensor

from molbatch.nn.fusion.programs import OWN, Extent, Operand, Place, Program
from molbatch.nn.fusion.symbols import LEAVES

# Longer kernels run out of registers.
MOST_STEPS = 2300

Runner = Callable[[Program, Extent, Sequence[Tensor]], list[Tensor]]


def run_in_pieces(
    run: Runner, program: Program, extent: Extent, inputs: Sequence[Tensor]
) -> list[Tensor]:
    """Return a program's outputs, from one call of `run` for each of its pieces."""
    inputs, outputs = [tensor.contiguous() for tensor in inputs], dict[int, Tensor]()
    for slots, (*earlier, last) in cut(program).items():
        tensors = inputs
        for piece in earlier:
            tensors = tensors + run(piece, extent, tensors)
        outputs.update(zip(slots, run(last, extent, tensors), strict=True))
    return [outputs[slot] for slot in range(len(outputs))]


@functools.cache
def cut(program: Program) -> dict[tuple[int, ...], list[Program]]:
    """Return the chain of pieces that gives each group of outputs: those on atoms, and the rest.

    A piece takes the program's inputs and the output of each piece before it, which holds the
    values that later ones need. The last piece gives the group's outputs.
    """
    chains = {}
    for on_atoms in (False, True):
        slots = tuple(n for n, out in enumerate(program.outputs) if out.on_atoms == on_atoms)
        results = {
            place._replace(operand=slots.index(place.operand)): number
            for place, number in program.results.items()
            if place.operand in slots
        }
        outputs = [program.outputs[slot] for slot in slots]
        part = Program(program.name, program.inputs, outputs, program.steps, results)
        if slots:
            # Values that were handed on for each pair would take more memory than all else.
            over_pairs = any(operand.on_atoms for operand in (*program.inputs, *program.outputs))
            chains[slots] = [part] if over_pairs else _make_chain(part)
    return chains


def _make_chain(program: Program) -> list[Program]:
    work = [number for number, (name, *_) in program.in_order() if name not in LEAVES]
    count = max(math.ceil(len(work) / MOST_STEPS), 1)
    # Each piece sees the steps of earlier pieces as loads.
    steps, inputs, chain = list(program.steps), list(program.inputs), []
    for piece in range(count - 1):
        start, stop = (len(work) * bound // count for bound in (piece, piece + 1))
        needed = {a for number in work[stop:] for a in steps[number][1:]}
        handed = sorted(needed.union(program.results.values()).intersection(work[start:stop]))
        results = {Place(0, OWN, entry): number for entry, number in enumerate(handed)}
        chain.append(Program(program.name, inputs, [Operand(len(handed))], list(steps), results))
        for place, number in results.items():
            steps[number] = "load", place._replace(operand=len(inputs))
        inputs += chain[-1].outputs
    return [*chain, Program(program.name, inputs, program.outputs, steps, program.results)]
