"""A whole step of dynamics as one compiled graph, which a GPU replays as a CUDA graph."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from molbatch.errors import MolbatchWarning
from molbatch.keys import Key
from molbatch.nn.compile import agreement, tracing
from molbatch.nn.compile.graphs import MOST_GRAPHS, first_line
from molbatch.nn.fusion.backends import FORCED
from molbatch.nn.potential import Potential
from molbatch.ragged import Batch, show_key

Fixed = TypeVar("Fixed")

# For each kind of step, its graphs with the fields that they change; or None if it has failed.
_Graphs = dict[Hashable, list[tuple[tracing.Graph, list[Key]]] | None]
# They last as long as the user's model, so that a run that goes on does not compile again.
_GRAPHS: WeakKeyDictionary[Potential, _Graphs] = WeakKeyDictionary()


class CapturedStep(Generic[Fixed]):
    """This stands in for `step(fixed, state)`, on states that have the shapes of this one.

    The first axis of each tensor may vary between the steps that share a graph. A new graph is
    compared with `step` itself. If they differ or compiling fails, there is a warning, and `step`
    serves.

    Args:
        step: It returns the next state and one more tensor, and reads no value on the host.
        fixed: Tensors and plain values, nested in tuples, lists and dicts.
        models: Those that `step` calls. A graph takes their weights as arguments.
        owner: The model with which the graphs are kept.
        kind: All else on which the work of `step` depends.
    """

    def __init__(
        self,
        step: Callable[[Fixed, Batch], tuple[Batch, Tensor]],
        fixed: Fixed,
        state: Batch,
        models: Sequence[Potential],
        owner: Potential,
        kind: Hashable,
    ) -> None:
        self._step, self._fixed = step, fixed
        self._dtype = min((model.dtype for model in models), key=lambda dtype: dtype.itemsize)
        self._keys = [key for key, column in state.fields.items() if isinstance(column, Tensor)]
        self._leaves, self._tree = pytree.tree_flatten((fixed, state.offsets))
        self._models = [tracing.State(model) for model in models]
        data = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        self._constants = [*data, *(tensor for model in self._models for tensor in model.tensors)]

        # Axes of one length share a name, so a graph serves wherever the same ones are equal.
        data = [*map(state.column, self._keys), *data]
        lengths = dict.fromkeys(len(tensor) for tensor in data if tensor.ndim and len(tensor) > 1)
        names = {length: f"axis{place}" for place, length in enumerate(lengths)}
        self._axes = [tuple(names[n] for n in t.shape[:1] if n in names) for t in data]
        self._sizes = {name: length for length, name in names.items()}
        shapes = [(t.dtype, a, t.shape[len(a) :]) for t, a in zip(data, self._axes, strict=True)]
        plain = [leaf for leaf in self._leaves if not isinstance(leaf, Tensor)]
        signatures = [model.signature for model in self._models]
        layout = str(self._tree), *self._keys, *shapes, *plain
        self._kind = kind, state.device, FORCED.get(), layout, *signatures

        self._graphs = _GRAPHS.setdefault(owner, {})
        known = self._graphs.setdefault(self._kind, [])
        self._is_eager = known is None or any(model.hooked for model in self._models)
        fitting = (entry for entry in known or () if entry[0].holds_for(self._sizes))
        self._graph: tracing.Graph | None
        self._graph, self._changed = next(fitting, (None, list[Key]()))

    @torch.no_grad()
    def __call__(self, state: Batch) -> tuple[Batch, Tensor]:
        if self._is_eager:
            return self._step(self._fixed, state)
        arguments = [*map(state.column, self._keys), *self._constants]
        try:
            self._graph = self._graph or self._compile(arguments)
            *changed, extra = self._graph(*arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._is_eager, self._graphs[self._kind] = True, None
            warnings.warn(
                f"Dynamics runs uncompiled, with the same results: {type(error).__name__}: "
                f"{first_line(error)}. Compiling needs a C++ compiler, and Triton for a GPU.",
                MolbatchWarning,
                stacklevel=2,
            )
            return self._step(self._fixed, state)
        return state.with_fields(dict(zip(self._changed, changed, strict=True))), extra

    def _compile(self, arguments: list[Tensor]) -> tracing.Graph:
        if sum(len(known or ()) for known in self._graphs.values()) >= MOST_GRAPHS:
            raise RuntimeError(f"The model has {MOST_GRAPHS} kinds of step already")
        expected = agreement.sample(self._flat_step, arguments)
        options = {"mode": "reduce-overhead"} if arguments[0].is_cuda else {}
        graph = tracing.Graph(self._flat_step, arguments, self._axes, self._sizes, options)
        found, names = agreement.sample(graph, arguments), map(show_key, self._changed)
        agreement.require_same(found, expected, [*names, "its check"], self._dtype)
        self._graphs[self._kind] = [*(self._graphs[self._kind] or ()), (graph, self._changed)]
        return graph

    def _flat_step(self, *arguments: Tensor) -> list[Tensor]:
        """Take the step, from the state's columns and the constants to the columns that change."""
        given = iter(arguments)
        columns = {key: next(given) for key in self._keys}
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        fixed, offsets = pytree.tree_unflatten(leaves, self._tree)
        size = next(column.shape[0] for key, column in columns.items() if key[0] not in offsets)
        with ExitStack() as stack:
            for model in self._models:
                stack.enter_context(model.substitute([next(given) for _ in model.tensors]))
            state, extra = self._step(fixed, Batch(size, {**columns}, offsets))
        self._changed = [key for key in state.fields if state.fields[key] is not columns.get(key)]
        return [*map(state.column, self._changed), extra]
