"""Programs: what a loop reads, computes and writes for one row. A derivative is a program too."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from molbatch.nn.fusion.symbols import LEAVES, Graph, Step, Symbol

# Whose row an entry is in: the loop's own, or that of a pair's atom i or j.
OWN, AT_I, AT_J = range(3)


class Operand(NamedTuple):
    """A tensor of [rows, width * C] for C channels, or of [planes, rows, width * C].

    A formula sees one channel of one row: planes × width symbols, plane after plane.

    Attributes:
        shared: The tensor is [rows, width], and all channels see the same.
        on_atoms: In a loop over pairs, the rows are atoms. A formula then reads, or adds to, two
            lists of symbols: those of atom i and those of atom j.
    """

    width: int = 1
    planes: int = 0
    shared: bool = False
    on_atoms: bool = False

    @property
    def ends(self) -> tuple[int, ...]:
        return (AT_I, AT_J) if self.on_atoms else (OWN,)

    @property
    def entries(self) -> range:
        return range(self.width * max(self.planes, 1))

    def shape(self, rows: int, atoms: int, channels: int) -> tuple[int, ...]:
        plane = atoms if self.on_atoms else rows, self.width * (1 if self.shared else channels)
        return (self.planes, *plane) if self.planes else plane


class Place(NamedTuple):
    """An entry in a row of input or output number `operand`."""

    operand: int
    end: int
    entry: int


class Program:
    """Steps that load from the inputs, and the step whose value goes to each place of the outputs.

    Attributes:
        loops: The compiled loops, by dtype and number of channels.
    """

    def __init__(
        self,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        steps: list[Step],
        results: dict[Place, int],
    ) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.steps, self.results = steps, results
        self.loops: dict[Any, Callable[..., None]] = {}
        self._derivatives: dict[Any, Program] = {}

    @classmethod
    def of(
        cls, formula: Callable[..., Any], inputs: Sequence[Operand], outputs: Sequence[Operand]
    ) -> Program:
        """Record a formula, which takes the symbols of each input and returns each output's."""
        graph, arguments = Graph(), list[Any]()
        for number, operand in enumerate(inputs):
            rows = [
                [graph.symbol("load", Place(number, end, entry)) for entry in operand.entries]
                for end in operand.ends
            ]
            arguments.append(rows if operand.on_atoms else rows[0])
        results = {}
        for number, (operand, given) in enumerate(zip(outputs, formula(*arguments), strict=True)):
            for end, row in zip(operand.ends, given if operand.on_atoms else [given], strict=True):
                for entry, value in zip(operand.entries, row, strict=True):
                    symbol = value if isinstance(value, Symbol) else graph.symbol("constant", value)
                    results[Place(number, end, entry)] = symbol.number
        return cls(inputs, outputs, graph.steps, results)

    def derivative(self, given: tuple[int, ...], wanted: tuple[int, ...]) -> Program:
        """Return the program from the inputs and the `given` outputs' gradients to the `wanted`."""
        if (given, wanted) not in self._derivatives:
            self._derivatives[given, wanted] = self._differentiate(given, wanted)
        return self._derivatives[given, wanted]

    def in_order(self) -> Iterator[tuple[int, Step]]:
        """Yield the steps that results need, with loads and constants put off until first use."""
        needed = set(self.results.values())
        for number in range(len(self.steps) - 1, -1, -1):
            if number in needed and self.steps[number][0] not in LEAVES:
                needed.update(self.steps[number][1:])
        done: set[int] = set()
        for number in sorted(needed, key=lambda n: (self.steps[n][0] in LEAVES, n)):
            name, *arguments = self.steps[number]
            for step in [number] if name in LEAVES else [*arguments, number]:
                if step not in done:
                    done.add(step)
                    yield step, self.steps[step]

    def _differentiate(self, given: tuple[int, ...], wanted: tuple[int, ...]) -> Program:
        graph, first = Graph(self.steps), len(self.inputs)
        seeds = [
            (step, graph.symbol("load", place._replace(operand=first + given.index(place.operand))))
            for place, step in self.results.items()
            if place.operand in given
        ]
        by_load = graph.gradients(seeds)
        outputs = [self.inputs[number] for number in wanted]
        zero = graph.symbol("constant", 0.0)
        results = {
            Place(slot, end, entry): by_load.get(("load", (number, end, entry)), zero).number
            for slot, (number, operand) in enumerate(zip(wanted, outputs, strict=True))
            for end in operand.ends
            for entry in operand.entries
        }
        inputs = [*self.inputs, *(self.outputs[number] for number in given)]
        return Program(inputs, outputs, graph.steps, results)


class HalfPairs(NamedTuple):
    """Pairs that stand for both directions. Their [P] int64 indices are all below `atoms`."""

    i: Tensor
    j: Tensor
    atoms: int


class Extent(NamedTuple):
    """An extent gives the rows and channels that a program runs over."""

    rows: int
    channels: int
    pairs: HalfPairs | None
