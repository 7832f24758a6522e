"""A route takes a batch and a `Call` of a method. These are the simplest, and what all share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase

from molbatch.errors import MolbatchError
from molbatch.keys import PBC
from molbatch.ragged.batch import Batch
from molbatch.ragged.columns import is_inexact, text_column
from molbatch.ragged.editing import like
from molbatch.ragged.layouts import layout_of, pack, unbind
from molbatch.ragged.lazy import LazyStack, _FieldGroup, stack_grid
from molbatch.ragged.meta import RESERVED_KEY, show_key
from molbatch.ragged.methods.ledger import Ledger
from molbatch.ragged.padded import widths_of
from molbatch.ragged.tensordicts import (
    DenseBatch,
    LevelView,
    alias,
    is_group,
    leaves_of,
    new_node,
    redirect_exit,
)


class UnsupportedError(MolbatchError, RuntimeError, ValueError, TypeError, AttributeError):
    """tensordict or torch cannot do this. It is also any kind of error that they would raise."""


class Call(NamedTuple):
    """A call of one of tensordict's methods, which can be made on any tensordict."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def on(self, x: Any) -> Any:
        """Run tensordict's own method."""
        target = plain(x)
        result = getattr(target, self.name)(*self.args, **self.kwargs)
        if isinstance(result, TensorDictBase) and result is not target:
            redirect_exit(result, x)
        return x if result is target else result

    def map(self, change: Callable[[Any], Any]) -> Call:
        """Return the call with a function applied to each argument."""
        kwargs = {name: change(value) for name, value in self.kwargs.items()}
        return Call(self.name, tuple(map(change, self.args)), kwargs)

    def arguments(self) -> dict[str, Any]:
        """Return the arguments that were given, by name."""
        return _signature(self.name).bind(None, *self.args, **self.kwargs).arguments

    def operands(self) -> list[TensorDictBase]:
        """Return the arguments that are tensordicts of fields."""
        given = (*self.args, *self.kwargs.values())
        return [one for one in given if isinstance(one, TensorDictBase) and is_group(one)]


@functools.cache
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(getattr(TensorDict, name))


def names(text: str) -> list[str]:
    """Return the method names in a line of text."""
    return text.split()


def plain(x: Any) -> Any:
    if isinstance(x, LazyStack | _FieldGroup):
        return alias(x, LazyStackedTensorDict)
    return alias(x, TensorDict) if isinstance(x, DenseBatch | LevelView) else x


def adopt(result: Any) -> Any:
    """Give the batches in a result of tensordict's their class back."""
    if type(result) in (tuple, list):
        return type(result)(map(adopt, result))
    if type(result) is LazyStackedTensorDict:
        result.__class__ = LazyStack
    elif type(result) is TensorDict and is_group(result.get(RESERVED_KEY, None)):
        result.__class__ = DenseBatch
    return result


def is_lazy(x: object) -> bool:
    return isinstance(x, LazyStackedTensorDict)


def is_batch(value: object) -> bool:
    """Return whether a value is molecules in some layout, and not just a tensordict of fields."""
    if isinstance(value, TensorDict):
        return is_group(value.get(RESERVED_KEY, None))
    return isinstance(value, Batch) or (is_lazy(value) and is_group(value))


def is_partly_held(x: Any) -> bool:
    return len({frozenset(leaves_of(one)) for one in unbind(x)}) > 1


def trees_of(x: Any) -> list[Any]:
    """Return the tensordicts that keep the books of `x`: each molecule if it is lazy, else `x`."""
    return unbind(x) if is_lazy(x) else [x]


def restack(x: Any, results: list[Any]) -> Any:
    """Return a lazy stack of the results for the molecules of `x`, or `x` if they are its own."""
    if results and all(new is old for new, old in zip(results, unbind(x), strict=True)):
        return x
    if results and all(one is None for one in results):
        return None
    molecules = [new_node({}, ()) if one is None else one for one in results]
    return stack_grid(text_column(molecules).reshape(tuple(x.batch_size)))


def in_layout_of(x: Any, call: Call) -> Call:
    """Return a call with the batches among its arguments in the layout and widths of `x`."""

    def convert(value: Any) -> Any:
        if not is_batch(value):
            return value
        layout = layout_of(x)
        widths = widths_of(value) if layout == layout_of(value) == "padded" else {}
        fits = not widths or widths.items() <= (widths | widths_of(x)).items()
        return value if fits and layout == layout_of(value) else like(pack(value), x)

    return call.map(convert)


def run(x: Any, call: Call) -> Any:
    """Run a method that treats masks and fields alike, as it should."""
    return adopt(call.on(x))


def run_whole(x: Any, call: Call) -> Any:
    """Run a method that on a lazy stack would drop what only some molecules hold."""
    if is_lazy(x) and is_partly_held(x):
        raise UnsupportedError(
            f"{call.name} would lose the fields that only some molecules hold. Call it on "
            "mb.pad(x) or mb.densify(x), which record absence, or exclude those fields."
        )
    return run(x, call)


def bare_fields(x: Any) -> TensorDict:
    """Return just the fields, unless absent integers would then pass for real zeros."""
    ledger = Ledger(x)
    for key in ledger.numeric_keys():
        absent = None if key == PBC or is_inexact(ledger.fields[key]) else ledger.absent(key)
        if absent is not None and absent.any():
            raise UnsupportedError(
                f"Some molecules do not hold {show_key(key)}, which would show as 0 here. "
                "Exclude the field, or set it to its .double(), which has NaN there."
            )
    return ledger.bare(ledger.fields)
