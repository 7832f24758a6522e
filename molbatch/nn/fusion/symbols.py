"""Formulas are recorded as graphs of symbols, which can be differentiated."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

# An operation's name and its arguments: the numbers of earlier steps, a constant, or a place.
Step = tuple[Any, ...]
LEAVES = ("constant", "load")


class Graph:
    """Holds steps in the order of their making. Equal steps are made once."""

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self.steps = list(steps)
        self._numbers = {step: number for number, step in enumerate(self.steps)}

    def symbol(self, *step: Any) -> Symbol:
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return Symbol(self, self._numbers[step])

    def gradients(self, seeds: Iterable[tuple[int, Symbol]]) -> dict[Step, Symbol]:
        """Return the derivative of Σ step × seed by each load, with the seeds held fixed."""
        adjoints: dict[int, Symbol] = {}
        for number, seed in seeds:
            adjoints[number] = seed + adjoints.get(number, 0)
        by_load = {}
        for number in range(max(adjoints, default=-1), -1, -1):
            name, *arguments = self.steps[number]
            if number not in adjoints or name == "constant":
                continue
            if name == "load":
                by_load[self.steps[number]] = adjoints[number]
                continue
            slopes = _SLOPES[name](Symbol(self, number), *(Symbol(self, a) for a in arguments))
            for argument, slope in zip(arguments, slopes, strict=False):
                adjoints[argument] = adjoints[number] * slope + adjoints.get(argument, 0)
        return by_load


class Symbol:
    """A number in a formula. Its methods are named as a tensor's, so one formula can take both."""

    def __init__(self, graph: Graph, number: int) -> None:
        self.graph, self.number = graph, number

    def __add__(self, other: Symbol | float) -> Symbol:
        return self if other == 0 else self._apply("add", other)

    def __mul__(self, other: Symbol | float) -> Symbol:
        return self if other == 1 else self._apply("multiply", other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Symbol:
        return self * -1.0

    def __sub__(self, other: Symbol | float) -> Symbol:
        return self + -other

    def __rsub__(self, other: float) -> Symbol:
        return -self + other

    def rsqrt(self) -> Symbol:
        return self.graph.symbol("rsqrt", self.number)

    def reciprocal(self) -> Symbol:
        return self.graph.symbol("reciprocal", self.number)

    def exp(self) -> Symbol:
        return self.graph.symbol("exp", self.number)

    def sin(self) -> Symbol:
        return self.graph.symbol("sin", self.number)

    def cos(self) -> Symbol:
        return self.graph.symbol("cos", self.number)

    def relu(self) -> Symbol:
        return self * self.graph.symbol("is_positive", self.number)

    def sigmoid(self) -> Symbol:
        # The exponent is never positive, so that neither this nor a derivative overflows.
        positive = self.graph.symbol("is_positive", self.number)
        small = (self * (1 - 2 * positive)).exp()
        return (positive + (1 - positive) * small) * (1 + small).reciprocal()

    def _apply(self, name: str, other: Symbol | float) -> Symbol:
        if not isinstance(other, Symbol):
            other = self.graph.symbol("constant", float(other))
        return self.graph.symbol(name, *sorted((self.number, other.number)))


# From an operation's result and arguments, its derivative by each argument.
_SLOPES: dict[str, Callable[..., tuple[Symbol | float, ...]]] = {
    "add": lambda _, a, b: (1, 1),
    "multiply": lambda _, a, b: (b, a),
    "rsqrt": lambda result, _: (result * result * result * -0.5,),
    "reciprocal": lambda result, _: (-(result * result),),
    "exp": lambda result, _: (result,),
    "sin": lambda _, a: (a.cos(),),
    "cos": lambda _, a: (-a.sin(),),
    "is_positive": lambda _, a: (),
}
