"""Formulas as graphs of terms, and their derivatives."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

# An operation's name and its arguments: the numbers of earlier steps, a constant, or a place.
Step = tuple[Any, ...]
LEAVES = ("constant", "load")


class Graph:
    """Steps in the order of their making. Equal steps are made once."""

    def __init__(self, steps: Iterable[Step] = ()) -> None:
        self.steps = list(steps)
        self._numbers = {step: number for number, step in enumerate(self.steps)}

    def term(self, *step: Any) -> Term:
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return Term(self, self._numbers[step])

    def gradients(self, seeds: Iterable[tuple[int, Term]]) -> dict[Step, Term]:
        """The derivative of Σ step × seed by each load, with the seeds held fixed."""
        adjoints: dict[int, Term] = {}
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
            slopes = _SLOPES[name](Term(self, number), *(Term(self, a) for a in arguments))
            for argument, slope in zip(arguments, slopes, strict=False):
                adjoints[argument] = adjoints[number] * slope + adjoints.get(argument, 0)
        return by_load


class Term:
    """A number in a formula. Its methods are named as a tensor's, so one formula can take both."""

    def __init__(self, graph: Graph, number: int) -> None:
        self.graph, self.number = graph, number

    def __add__(self, other: Term | float) -> Term:
        return self if other == 0 else self._with("add", other)

    def __mul__(self, other: Term | float) -> Term:
        return self if other == 1 else self._with("multiply", other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Term:
        return self * -1.0

    def __sub__(self, other: Term | float) -> Term:
        return self + -other

    def __rsub__(self, other: float) -> Term:
        return -self + other

    def rsqrt(self) -> Term:
        return self.graph.term("rsqrt", self.number)

    def sin(self) -> Term:
        return self.graph.term("sin", self.number)

    def cos(self) -> Term:
        return self.graph.term("cos", self.number)

    def relu(self) -> Term:
        return self * self.graph.term("is_positive", self.number)

    def _with(self, name: str, other: Term | float) -> Term:
        if not isinstance(other, Term):
            other = self.graph.term("constant", float(other))
        return self.graph.term(name, *sorted((self.number, other.number)))


# From an operation's result and arguments, its derivative by each argument.
_SLOPES: dict[str, Callable[..., tuple[Term | float, ...]]] = {
    "add": lambda _, a, b: (1, 1),
    "multiply": lambda _, a, b: (b, a),
    "rsqrt": lambda result, _: (result * result * result * -0.5,),
    "sin": lambda _, a: (a.cos(),),
    "cos": lambda _, a: (-a.sin(),),
    "is_positive": lambda _, a: (),
}
