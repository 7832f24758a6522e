"""Records a network's Python code on a tape, which a CPU then runs as one operation of autograd.

A small batch spends most of its time between torch's operations, and a large one in moving what
they hand each other through memory. A tape does neither, and all cores can work on it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from molbatch.nn.fusion.backends import can_run
from molbatch.nn.fusion.plans import Rows, run_tape
from molbatch.nn.fusion.programs import HalfPairs, Program
from molbatch.nn.fusion.stepwise import run_tape_stepwise
from molbatch.nn.fusion.tapes import (
    ADD,
    LEFT,
    ONES,
    RIGHT,
    WEIGHTS,
    ZEROS,
    Draft,
    Keeping,
    Linear,
    Loop,
    Tape,
    Value,
    value_of,
)
from molbatch.nn.fusion.team import PAIRS

Network = Callable[..., dict[str, Tensor]]
# Past this many pairs, computing a value again is quicker than fetching it from memory.
MOST_KEPT_PAIRS = 8000
_KNOWN = nn.Embedding, nn.Linear, nn.Sequential, nn.ModuleList


class Traced:
    """Stands for a tensor while a network is recorded. It knows the few operations of a tape."""

    def __init__(self, recorder: _Recorder, number: int, value: Value) -> None:
        self.recorder, self.number, self.value = recorder, number, value

    def __len__(self) -> int:
        planes, _ = self.value.shape
        return planes

    def __add__(self, other: Traced) -> Traced:
        number = self.recorder.add_elementwise(ADD, self.value, self.number, other.number)
        return Traced(self.recorder, number, self.value)

    def __matmul__(self, weights: Tensor | Traced) -> Traced:
        return self.multiply(weights)

    def unsqueeze(self, axis: int) -> Traced:
        """Return the rows as one plane, or with the axis -1 as rows of one number."""
        return self._reshape(1, *self.value.shape) if axis == 0 else self._reshape(1)

    def fill(self, number: Literal[0, 1]) -> Traced:
        """Return [rows, 1] of this number."""
        column = Value(self.value.rows, (1,))
        filled = self.recorder.add_elementwise(ONES if number else ZEROS, column)
        return Traced(self.recorder, filled, column)

    def squeeze(self, _last: int) -> Traced:
        return self._reshape(*self.value.shape[:-1])

    @classmethod
    def __torch_function__(
        cls, function: object, _types: object, arguments: tuple[Any, ...], _named: object = None
    ) -> Traced:
        if function is torch.addmm:
            plus, rows, weights = arguments
            return rows.multiply(weights, plus)
        if function is nn.functional.linear:
            return arguments[0].multiply(*arguments[1:], transposed=True)
        return NotImplemented

    def multiply(
        self,
        weights: Tensor | Traced,
        plus: Tensor | Traced | None = None,
        matrices: Sequence[int] | None = None,
        transposed: bool = False,
    ) -> Traced:
        """Return the rows times a matrix, plus other rows or a bias.

        Args:
            matrices: For each plane, its matrix in a stack. Else a stack is one tall matrix.
        """
        recorder, (rows, (*planes, width)) = self.recorder, self.value
        stack = recorder.trace(weights)
        n = stack.value.shape[-1]
        m = stack.value.size // n if matrices is None else width
        if width != (n if transposed else m):
            raise ValueError(f"Rows of {width} do not fit weights of {stack.value.shape}.")
        linear = Linear((m, n), tuple(matrices or [0]), LEFT if transposed else RIGHT)
        inputs = [stack.number, self.number] if transposed else [self.number, stack.number]
        if plus is not None:
            inputs.append((plus if isinstance(plus, Traced) else self.fill(1) @ plus).number)
        result = Value(rows, (*planes, m if transposed else n))
        return Traced(recorder, recorder.add_call(linear, rows, inputs, result)[0], result)

    def _reshape(self, *shape: int) -> Traced:
        return Traced(self.recorder, self.number, Value(self.value.rows, shape))


def record_program(program: Program, inputs: Sequence[Any]) -> list[Any]:
    """Return the traced outputs of a program, from its traced inputs."""
    over_pairs = any(operand.on_atoms for operand in (*program.inputs, *program.outputs))
    recorder, rows = inputs[0].recorder, PAIRS if over_pairs else inputs[0].value.rows
    operands = list(zip(program.inputs, (traced.value for traced in inputs), strict=True))
    channels = next((v.shape[-1] // o.width for o, v in operands if not o.shared), 1)
    for operand, value in operands:
        if value != (expected := value_of(operand, rows, channels)):  # No routine checks bounds.
            raise ValueError(f"A fused loop needs {expected}, not {value}.")
    results = [value_of(operand, rows, channels) for operand in program.outputs]
    call = Loop(program, channels), rows, [traced.number for traced in inputs]
    numbers = recorder.add_call(*call, *results)
    return [Traced(recorder, *made) for made in zip(numbers, results, strict=True)]


class _Recorder(Draft):
    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self._weights = {id(w): self.take(Value(WEIGHTS, tuple(w.shape))) for w in weights}

    def take(self, value: Value) -> Traced:
        return Traced(self, self.add_input(value), value)

    def trace(self, weights: Tensor | Traced) -> Traced:
        return weights if isinstance(weights, Traced) else self._weights[id(weights)]


class Recording(NamedTuple):
    """A network's tape, which takes the `weights` before its arguments, and its outputs' names."""

    tape: Tape
    names: list[str]
    weights: list[Tensor]


# For each model and purpose: what the network was like when it was recorded, its tape and names.
_RECORDINGS: WeakKeyDictionary[nn.Module, dict[str, tuple[object, Tape, list[str]]]]
_RECORDINGS = WeakKeyDictionary()
_TAPES: dict[object, Tape] = {}
_OVERRIDES = "forward", "_forward_hooks", "_forward_pre_hooks", "_backward_hooks"


def record(
    model: nn.Module,
    purpose: str,
    parts: Sequence[nn.Module],
    network: Network,
    arguments: Sequence[Value],
) -> Recording | None:
    """Return a network's recording, or None if it must be called itself, as when it has hooks.

    Args:
        model: The recording is kept with it, under `purpose`, for as long as it stays true.
        parts: All modules that `network` calls. It may use only what `Traced` knows.
    """
    modules, parameters = list(parts), list(model._parameters.values())
    for module in modules:
        own = vars(module)
        if any(map(own.get, _OVERRIDES)):
            return None
        modules += own["_modules"].values()
        parameters += own["_parameters"].values()
    weights: list[Tensor] = [tensor for tensor in parameters if tensor is not None]
    if not (can_run("loops", *weights) and all(map(Tensor.is_contiguous, weights))):
        return None
    if torch.is_autocast_enabled("cpu") or nn.modules.module._has_any_global_hook():
        return None
    signature = [*map(id, modules), *map(type, modules), *map(Tensor.size, weights), *arguments]
    signature.append(len({*map(id, weights)}))
    known = _RECORDINGS.setdefault(model, {})
    if purpose not in known or known[purpose][0] != signature:
        if not all(type(m) in _KNOWN or m.__module__.startswith("molbatch.") for m in modules):
            return None
        recorder = _Recorder(weights)
        outputs: dict[str, Any] = network(*map(recorder.take, arguments))
        tape = recorder.finish((traced.number, traced.value) for traced in outputs.values())
        # Models of one shape share a tape, and so its derivatives and plans.
        key = tuple(tape.values), tuple(tape.inputs), tuple(tape.calls), tuple(tape.outputs)
        known[purpose] = signature, _TAPES.setdefault(key, tape), list(outputs)
    return Recording(*known[purpose][1:], weights)


def run_recorded(
    model: nn.Module,
    parts: Sequence[nn.Module],
    network: Network,
    pairs: HalfPairs,
    inputs: Mapping[int, Sequence[Tensor]],
) -> dict[str, Tensor] | None:
    """Return what `network` gives, or None as `record` does.

    Args:
        inputs: Its arguments in order, under their kind of rows: `PAIRS`, `ATOMS` or `WEIGHTS`.
    """
    tensors = [tensor for alike in inputs.values() for tensor in alike]
    values = [
        Value(rows, tuple(tensor.shape if rows == WEIGHTS else tensor.shape[1:]))
        for rows, alike in inputs.items()
        for tensor in alike
    ]
    recording = record(model, "outputs", parts, network, values)
    if recording is None or not can_run("loops", recording.weights[0], *tensors):
        return None
    keeping = choose_keeping("training" if model.training else "forces", pairs.i.shape[0])
    outputs = _run((recording.tape, keeping, pairs), recording.weights + tensors)
    return dict(zip(recording.names, outputs, strict=False))


def choose_keeping(wanted: Keeping, pairs: int) -> Keeping:
    return "little" if pairs > MOST_KEPT_PAIRS else wanted


_Task = tuple[Tape, Any, HalfPairs]


def _run(task: _Task, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return a tape's outputs, and after them any values that it keeps."""
    tape, keeping, pairs = task
    if torch.is_grad_enabled():
        return _Recorded.apply((tape.keeping(keeping), keeping, pairs), *inputs)
    return run_tape(tape, Rows.of(pairs), inputs)


class _Recorded(torch.autograd.Function):
    """What a tape keeps is among its outputs, so that a second derivative can pass through it."""

    @staticmethod
    def forward(ctx: Any, task: _Task, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.task = tape, _, pairs = task
        outputs = run_tape(tape, Rows.of(pairs), inputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *outputs[len(outputs) - tape.kept :])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (tape, keeping, pairs), saved = ctx.task, ctx.saved_tensors
        given = {place: g for place, g in enumerate(gradients) if g is not None}
        derivative, reads, gives = tape.derivative(tuple(given), _find_asked(ctx, tape))
        count = len(tape.inputs)
        inputs = [*saved[:count], *(saved[count + k] for k in reads), *given.values()]
        found: Sequence[Tensor] = ()
        if gives and can_run("loops", saved[0], *given.values()):
            found = _run((derivative, keeping, pairs), inputs)
        elif gives:
            found = run_tape_stepwise(derivative, pairs, inputs)
        return None, *map(dict(zip(gives, found, strict=False)).get, range(count))


def _find_asked(ctx: Any, tape: Tape) -> tuple[int, ...]:
    """Return the inputs whose gradients this backward pass will use.

    Forces need none for the weights, and a loss none for the positions, though both require them.
    """
    needs, nodes = ctx.needs_input_grad[1:], ctx.next_functions
    weights, others = ([place for place in group if needs[place]] for group in _group_inputs(tape))
    asked = [place for place in others if place in tape.sources or _will_run(nodes[place][0])]
    if any(_will_run(nodes[place][0]) for place in weights):
        asked += weights
    return tuple(asked)


@functools.cache
def _group_inputs(tape: Tape) -> tuple[list[int], list[int]]:
    """Return the places of the inputs that are weights, and of the others."""
    is_weights = [tape.values[number].rows == WEIGHTS for number in tape.inputs]
    places = range(len(is_weights))
    return [p for p in places if is_weights[p]], [p for p in places if not is_weights[p]]


def _will_run(node: torch.autograd.graph.Node) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It is a leaf whose gradient `autograd.grad` returns.
        return True
