"""Programs: what a loop reads, computes and writes for one row. A derivative is a program too."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from molbatch.nn.fusion.symbols import LEAVES, Graph, Step, Symbol

# Whose row an entry is in: the loop's own, or that of a pair's atom i or j.
OWN, AT_I, AT_J = range(3)
_RECORDED: dict[str, Program] = {}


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


class Place(NamedTuple):
    """An entry in a row of input or output number `operand`."""

    operand: int
    end: int
    entry: int


class Program:
    """Steps that load from the inputs, and the step whose value goes to each place of the outputs.

    Attributes:
        name: The formula's name and hash, and the derivatives taken since. See `find_program`.
        compiled: What the back ends have made of the program, each under keys of its own.
    """

    def __init__(
        self,
        name: str,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        steps: list[Step],
        results: dict[Place, int],
    ) -> None:
        self.name, self.inputs, self.outputs = name, tuple(inputs), tuple(outputs)
        self.steps, self.results = steps, results
        self.compiled: dict[Any, Callable[..., Any]] = {}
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
        digest = hashlib.sha256(repr((inputs, outputs, graph.steps, results)).encode()).hexdigest()
        name = f"{formula.__qualname__.partition('.')[0]}_{digest[:16]}"
        return _RECORDED.setdefault(name, cls(name, inputs, outputs, graph.steps, results))

    def derivative(self, given: tuple[int, ...], wanted: tuple[int, ...]) -> Program:
        """Return the program from the inputs and the `given` outputs' gradients to the `wanted`."""
        if (given, wanted) not in self._derivatives:
            self._derivatives[given, wanted] = self._differentiate(given, wanted)
        return self._derivatives[given, wanted]

    def in_order(self, only: Iterable[int] = ()) -> Iterator[tuple[int, Step]]:
        """Yield the steps that all results need, or `only` some, with leaves put off until used."""
        needed = set(only or self.results.values())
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
        name = f"{self.name}/{json.dumps([given, wanted])}"
        return Program(name, inputs, outputs, graph.steps, results)


@functools.cache
def find_program(name: str) -> Program:
    """Return a recorded program or a derivative of one, by the name that a compiled graph holds.

    A graph from torch's cache on disk may name a derivative that this process has not yet taken.
    """
    parent, _, derivative = name.rpartition("/")
    if not parent:
        return _RECORDED[name]
    return find_program(parent).derivative(*map(tuple, json.loads(derivative)))


class HalfPairs(NamedTuple):
    """Pairs that stand for both directions. Their [P] int64 indices are all below `atoms`.

    Triton's kernels also need each atom's pairs, and a list whose length depends on no value. It
    may then end in spare pairs, which add nothing to any atom and whose own outputs are zero.

    Attributes:
        order: [2P] places in `cat([i, j])`, sorted by end and then by atom.
        starts: [2 * atoms + 1] where each end of each atom starts in `order`. The entry at `atoms`
            is thus the number of pairs that are not spare.
    """

    i: Tensor
    j: Tensor
    atoms: int
    order: Tensor | None = None
    starts: Tensor | None = None

    @classmethod
    def grouped(cls, i: Tensor, j: Tensor, atoms: int, spare: Tensor) -> HalfPairs:
        """Return the pairs with `order` and `starts`. Those that are [P] `spare` must come last."""
        # A GPU sorts int32 in half the passes.
        ends = torch.stack([i, j + atoms]).int().masked_fill_(spare, 2 * atoms)
        ends, order = ends.flatten().sort(stable=True)
        each = torch.arange(2 * atoms + 1, dtype=ends.dtype, device=ends.device)
        return cls(i, j, atoms, order, torch.searchsorted(ends, each))


class Extent(NamedTuple):
    """An extent gives the rows and channels that a program runs over."""

    rows: int
    channels: int
    pairs: HalfPairs | None

    @classmethod
    def of(cls, program: Program, inputs: Sequence[Tensor], pairs: HalfPairs | None) -> Extent:
        """Return the extent of a loop over the pairs, or else over the inputs' rows."""
        operands = zip(program.inputs, inputs, strict=True)
        channels = next((t.shape[-1] // o.width for o, t in operands if not o.shared), 1)
        return cls(inputs[0].shape[-2] if pairs is None else pairs.i.shape[0], channels, pairs)

    def shape(self, operand: Operand) -> tuple[int, ...]:
        """Return the shape of an input or output."""
        rows = self.pairs.atoms if self.pairs is not None and operand.on_atoms else self.rows
        plane = rows, operand.width * (1 if operand.shared else self.channels)
        return (operand.planes, *plane) if operand.planes else plane
