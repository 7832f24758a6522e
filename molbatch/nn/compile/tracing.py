"""Tracing a function, autograd's work included, into one graph. All private torch APIs are here.

This file is imported only when compiling, so a change in torch cannot break eager models.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo import maybe_mark_dynamic
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.overrides import TorchFunctionMode

Function = Callable[..., Sequence[Tensor]]
# Names for a tensor's leading axes. Axes of one name have one size.
Axes = Sequence[str]
_PLAIN = frozenset({bool, int, float, str})


class State:
    """A snapshot of a module's tensors and settings, by which a graph is chosen and called.

    Attributes:
        tensors: Its parameters and buffers, which a graph takes as arguments and never keeps.
        signature: All that a trace turns into constants: parts, modes, settings, shapes and dtypes.
        hooked: Whether a part has hooks, which a graph would not call.
    """

    def __init__(self, root: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        self.hooked = False
        self._places: list[tuple[dict[str, Any], str]] = []
        signature: list[object] = []
        modules = [root]
        for module in modules:
            modules += [part for part in module._modules.values() if part is not None]
            signature.append(type(module))
            signature += [
                id(value) if isinstance(value, Tensor) else value
                for value in vars(module).values()
                if type(value) in _PLAIN or type(value) is Tensor
            ]
            for table in (module._parameters, module._buffers):
                for name, tensor in table.items():
                    if tensor is not None:
                        self.tensors.append(tensor)
                        self._places.append((table, name))
            if module is not root and (
                module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
            ):
                self.hooked = True
        signature += [(t.shape, t.dtype, t.requires_grad) for t in self.tensors]
        self.signature = tuple(signature)

    @contextmanager
    def substitute(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Make the module hold these in place of `tensors` for a while."""
        try:
            self._put(tensors)
            yield
        finally:
            self._put(self.tensors)

    def _put(self, tensors: Sequence[Tensor]) -> None:
        for (table, name), tensor in zip(self._places, tensors, strict=True):
            table[name] = tensor


class Graph:
    """A function of tensors, traced on fake ones and handed to `torch.compile`.

    Args:
        function: It may call `torch.autograd.grad`, which `torch.compile` alone cannot follow.
        examples: Its arguments. Only their shapes, dtypes and devices are read.
        axes: For each of the first arguments, the names of its leading axes.
        sizes: The sizes that may vary, by name, each now at least 2. Other axes are constants.
        options: For `torch.compile`.
    """

    def __init__(
        self,
        function: Function,
        examples: Sequence[Tensor],
        axes: Sequence[Axes],
        sizes: Mapping[str, int],
        options: Mapping[str, Any],
    ) -> None:
        self._varying = [[n for n, name in enumerate(names) if name in sizes] for names in axes]
        self._shapes = shapes = ShapeEnv()
        # Symbols are given by name. Left to torch, any two equal sizes would be tied for good.
        symbols = {name: _make_symbol(shapes, name, size) for name, size in sizes.items()}
        with FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True, static_shapes=True):
            fakes = [
                _fake_like(example, [symbols.get(name) for name in names])
                for example, names in zip(examples, [*axes, *[()] * len(examples)], strict=False)
            ]
        module = _trace(function, fakes)
        # Python that branched on a size has left a condition on it.
        self._conditions = shapes.produce_guards_expression(list(symbols.values()))
        self._compiled = torch.compile(
            module.forward, **{"fullgraph": True, **options, "dynamic": False}
        )

    def holds_for(self, sizes: Mapping[str, int]) -> bool:
        """Return whether a trace at these sizes would have given the same graph."""
        return not self._conditions or self._shapes.evaluate_guards_expression(
            self._conditions, list(sizes.values())
        )

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        # The marks are attributes, so they go on aliases of the caller's tensors.
        marked = [tensor.detach().contiguous() for tensor in tensors[: len(self._varying)]]
        for tensor, varying in zip(marked, self._varying, strict=True):
            for axis in varying:
                maybe_mark_dynamic(tensor, axis)
        results = self._compiled(*marked, *tensors[len(marked) :])
        # A CUDA graph writes its next results over these.
        return [result.clone() for result in results]


def is_transformed(device: torch.device) -> bool:
    """Return whether autocast or a `torch.func` transform is at work, which no trace shows."""
    return torch.is_autocast_enabled(device.type) or torch._C._are_functorch_transforms_active()


def _make_symbol(shapes: ShapeEnv, name: str, size: int) -> Any:
    source = ConstantSource(name)
    symbol = shapes.create_symbol(size, source, DimDynamic.DYNAMIC)
    return shapes.create_symintnode(symbol, hint=size, source=source)


def _fake_like(example: Tensor, leading: Sequence[Any]) -> Tensor:
    shape = list(example.shape)
    for axis, symbol in enumerate(leading):
        shape[axis] = shape[axis] if symbol is None else symbol
    fake = torch.empty(shape, dtype=example.dtype, device=example.device)
    return fake.requires_grad_(example.requires_grad)


def _trace(function: Function, fakes: Sequence[Tensor]) -> fx.GraphModule:
    """Return the graph, less the `detach` that autograd puts around each result that it saves.

    Those would cut paths from the forces to the weights, and give wrong gradients silently.
    """
    own = _OwnDetaches()

    def watch_detaches(*arguments: Tensor) -> Sequence[Tensor]:
        with own:
            return function(*arguments)

    module = make_fx(watch_detaches, tracing_mode="symbolic")(*fakes)
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        if node not in own.nodes:
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


class _OwnDetaches(TorchFunctionMode):
    """Notes the calls of `detach` that come from Python, and so are meant."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: set[fx.Node] = set()

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        result = function(*arguments, **(named or {}))
        if function in (Tensor.detach, torch.detach) and (mode := get_proxy_mode()):
            self.nodes.add(get_proxy_slot(result, mode.tracer).proxy.node)
        return result
