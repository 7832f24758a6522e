"""Tapes: a whole network as a list of programs and matrix products. A derivative is a tape too."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from molbatch.nn.fusion.programs import Operand, Program
from molbatch.nn.fusion.team import ATOMS, PAIRS, SHARDS

# The kind of rows of a value that has none. Each shard sums its own gradient for it.
WEIGHTS = SHARDS
LEFT, MATRIX, RIGHT = range(3)

ADD = Program.of(lambda a, b: [[a[0] + b[0]]], [Operand()] * 2, [Operand()])
COPY = Program.of(lambda a: [a], [Operand()], [Operand()])
ONES, ZEROS = (Program.of(lambda n=n: [[n]], [], [Operand()]) for n in (1.0, 0.0))

Keeping = Literal["nothing", "little", "forces", "training"]
"""What a run keeps for its derivative, which computes the rest again: just what passes from stage
to stage, or also what the gradient in the rows reads, or also what that in the weights does."""


class Value(NamedTuple):
    """A tensor with rows of `PAIRS` or `ATOMS`, and the shape of one; or `WEIGHTS` and their shape.

    A row of [planes, width] stands for a tensor of [planes, rows, width].
    """

    rows: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Loop(NamedTuple):
    program: Program
    channels: int


class Linear(NamedTuple):
    """The derivative of `sum(left @ matrix * right)` by one of the three, from the other two.

    For `RIGHT` that is `left @ matrix`. A third input is added to the result.

    Attributes:
        shape: That of one matrix.
        matrices: For each plane of the rows, which matrix of a stack it takes.
    """

    shape: tuple[int, int]
    matrices: tuple[int, ...]
    unknown: int

    @property
    def known(self) -> list[int]:
        return [role for role in (LEFT, MATRIX, RIGHT) if role != self.unknown]


class Call(NamedTuple):
    """An operation over one kind of rows, and the numbers of the values that it takes and gives."""

    operation: Loop | Linear
    rows: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def factors(self) -> tuple[int, ...]:
        """The inputs that its derivative reads."""
        if isinstance(self.operation, Linear):
            return self.inputs[:2]
        return () if self.operation.program in (ADD, COPY) else self.inputs


class Draft:
    """A tape that is being written."""

    def __init__(self) -> None:
        self.values, self.inputs, self.calls = list[Value](), list[int](), list[Call]()

    def add_input(self, value: Value) -> int:
        self.inputs.append(len(self.values))
        self.values.append(value)
        return self.inputs[-1]

    def add_call(
        self, operation: Loop | Linear, rows: int, inputs: Iterable[int], *outputs: Value
    ) -> tuple[int, ...]:
        numbers = tuple(range(len(self.values), len(self.values) + len(outputs)))
        self.values += outputs
        self.calls.append(Call(operation, rows, tuple(inputs), numbers))
        return numbers

    def add_elementwise(self, program: Program, like: Value, *inputs: int) -> int:
        return self.add_call(Loop(program, like.size), like.rows, inputs, like)[0]

    def add_tape(self, tape: Tape, inputs: Sequence[int]) -> list[int]:
        """Add all of a tape's calls, on these inputs, and return its outputs."""
        new = dict(zip(tape.inputs, inputs, strict=True))
        for operation, rows, taken, given in tape.calls:
            shapes = (tape.values[number] for number in given)
            made = self.add_call(operation, rows, [new[number] for number in taken], *shapes)
            new.update(zip(given, made, strict=True))
        return [new[number] for number in tape.outputs]

    def finish(self, outputs: Iterable[tuple[int, Value]]) -> Tape:
        """Return the tape that gives these values in these shapes, without needless calls."""
        results: list[int] = []
        for number, shaped in outputs:
            if number in self.inputs or number in results:
                number = self.add_elementwise(COPY, shaped, number)
            self.values[number] = shaped
            results.append(number)
        needed, calls = set(results), list[Call]()
        for call in reversed(self.calls):
            if needed.intersection(call.outputs):
                needed.update(call.inputs)
                calls.insert(0, call)
        return Tape(self.values, self.inputs, calls, results)


class Derivative(NamedTuple):
    """A tape's derivative.

    Attributes:
        tape: It takes all of that tape's inputs, then some kept values, then the given gradients.
        reads: Which of the kept values those are.
        gives: Which of that tape's inputs it gives gradients for.
    """

    tape: Tape
    reads: list[int]
    gives: list[int]


class Tape:
    """Calls in order, on numbered values. Some of those are its inputs, and some its outputs.

    Attributes:
        kept: How many outputs, at the end, are only kept for the derivative.
        sources: For each input that an earlier tape kept, the inputs that it was computed from.
    """

    def __init__(
        self, values: list[Value], inputs: list[int], calls: list[Call], outputs: list[int]
    ) -> None:
        self.values, self.inputs, self.calls, self.outputs = values, inputs, calls, outputs
        self.kept, self.sources = 0, dict[int, set[int]]()
        self.keeping = functools.cache(self._keeping)
        self.derivative = functools.cache(self._differentiate)

    def is_sum(self, call: Call, output: int) -> bool:
        """Return whether a call's rows all add to an output, which so is whole only at the end."""
        return self.values[output].rows != call.rows

    @functools.cached_property
    def stages(self) -> list[list[Call]]:
        """The runs of calls that can go through their rows together."""
        stages, sums = list[list[Call]](), set[int]()
        for call in self.calls:
            if not stages or call.rows != stages[-1][0].rows or sums.intersection(call.inputs):
                stages.append([])
                sums = set()
            stages[-1].append(call)
            sums.update(output for output in call.outputs if self.is_sum(call, output))
        return stages

    @functools.cached_property
    def handed_on(self) -> set[int]:
        """The values that one stage computes and another reads."""
        found: set[int] = set()
        for stage in self.stages:
            own = {output for call in stage for output in call.outputs}
            found.update(n for call in stage for n in call.inputs if n not in own)
        return found.difference(self.inputs)

    def _keeping(self, keeping: Keeping) -> Tape:
        if keeping == "nothing":
            return self
        kept = set(self.handed_on)
        for call in self.calls:
            if keeping == "training" or (keeping == "forces" and isinstance(call.operation, Loop)):
                kept.update(call.factors)
        kept -= {*self.inputs, *(call.outputs[0] for call in self.calls if not call.inputs)}
        draft = Draft()
        draft.values, draft.inputs, draft.calls = [*self.values], self.inputs, [*self.calls]
        # A user may change a result in place, so one that is kept too is given as a copy.
        results = [
            draft.add_elementwise(COPY, self.values[n], n) if n in kept else n for n in self.outputs
        ]
        tape = draft.finish((n, draft.values[n]) for n in [*results, *sorted(kept)])
        tape.kept, tape.sources = len(kept), self.sources
        return tape

    def _differentiate(self, given: tuple[int, ...], asked: tuple[int, ...]) -> Derivative:
        """Return the derivative from the `given` outputs' gradients to the `asked` inputs'.

        A kept input's gradient is left out if none is asked of the inputs that it came from.
        """
        wanted = [p for p in asked if p not in self.sources or self.sources[p].intersection(asked)]
        origins = {number: self.sources.get(p, {p}) for p, number in enumerate(self.inputs)}
        active = {self.inputs[place] for place in wanted}
        for call in self.calls:
            merged = set[int]().union(*(origins[number] for number in call.inputs))
            origins |= dict.fromkeys(call.outputs, merged)
            if active.intersection(call.inputs):
                active.update(call.outputs)
        kept = self.outputs[len(self.outputs) - self.kept :]
        writer = _Reversal(self, active, [*self.inputs, *kept])
        for place in given:
            number = self.outputs[place]
            writer.parts[number].append(writer.add_input(self.values[number]))
        for call in reversed(self.calls):
            writer.reverse(call)
        gives = [place for place in wanted if writer.parts[self.inputs[place]]]
        ends = [self.inputs[place] for place in gives]
        tape = writer.finish([(writer.gradient(number), self.values[number]) for number in ends])
        used = {number for call in tape.calls for number in call.inputs}
        reads = [k for k, number in enumerate(kept) if writer.known[number] in used]
        unused = {writer.known[number] for number in kept} - used
        tape.inputs = [number for number in tape.inputs if number not in unused]
        tape.sources = self.sources | {
            place: origins[kept[k]] for place, k in enumerate(reads, len(self.inputs))
        }
        return Derivative(tape, reads, gives)


class _Reversal(Draft):
    """Writes a tape's derivative, from its last call to its first.

    Attributes:
        known: The new number of each of that tape's values that is at hand.
        parts: For each of its values, the new ones that add up to its gradient.
    """

    def __init__(self, tape: Tape, active: set[int], known: Sequence[int]) -> None:
        super().__init__()
        self._old, self._active = tape.values, active
        self._makers = {output: call for call in tape.calls for output in call.outputs}
        self.known = {number: self.add_input(tape.values[number]) for number in known}
        self.parts: Mapping[int, list[int]] = defaultdict(list)

    def value(self, number: int) -> int:
        """Return one of the tape's values, which is computed again if it was not kept."""
        if number not in self.known:
            operation, rows, inputs, outputs = self._makers[number]
            shapes = (self._old[output] for output in outputs)
            made = self.add_call(operation, rows, list(map(self.value, inputs)), *shapes)
            self.known = dict(zip(outputs, made, strict=True)) | self.known
        return self.known[number]

    def gradient(self, number: int) -> int:
        parts = self.parts[number]
        while len(parts) > 1:
            parts.append(self.add_elementwise(ADD, self._old[number], parts.pop(), parts.pop()))
        return parts[0]

    def reverse(self, call: Call) -> None:
        operation, rows, inputs, outputs = call
        given = tuple(place for place, number in enumerate(outputs) if self.parts[number])
        wanted = tuple(place for place, number in enumerate(inputs) if number in self._active)
        if not given or not wanted:
            return
        seeds = [self.gradient(outputs[place]) for place in given]
        if isinstance(operation, Loop) and call.factors:
            loop = Loop(operation.program.derivative(given, wanted), operation.channels)
            shapes = (self._old[inputs[place]] for place in wanted)
            found = self.add_call(loop, rows, [*map(self.value, inputs), *seeds], *shapes)
            for place, part in zip(wanted, found, strict=True):
                self.parts[inputs[place]].append(part)
            return
        for place in wanted:
            number, part = inputs[place], seeds[0]
            if isinstance(operation, Linear) and place < 2:
                other = self.value(inputs[1 - place])
                roles = {operation.unknown: part, operation.known[1 - place]: other}
                linear = operation._replace(unknown=operation.known[place])
                factors = [roles[role] for role in linear.known]
                if self.parts[number] and linear.unknown != MATRIX:
                    factors.append(self.parts[number].pop())
                (part,) = self.add_call(linear, rows, factors, self._old[number])
            self.parts[number].append(part)


@functools.cache
def tape_of(program: Program, channels: int, over_pairs: bool) -> Tape:
    """Return the tape of one program."""
    rows = PAIRS if over_pairs else ATOMS
    draft, shapes = Draft(), [value_of(o, rows, channels) for o in program.outputs]
    inputs = [draft.add_input(value_of(operand, rows, channels)) for operand in program.inputs]
    outputs = draft.add_call(Loop(program, channels), rows, inputs, *shapes)
    return draft.finish(zip(outputs, shapes, strict=True))


def value_of(operand: Operand, rows: int, channels: int) -> Value:
    """Return the value that is an operand of a loop over these rows."""
    width = operand.width * (1 if operand.shared else channels)
    shape = (operand.planes, width) if operand.planes else (width,)
    return Value(ATOMS if operand.on_atoms else rows, shape)
