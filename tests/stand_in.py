"""A stand-in for a GPU: a torch device whose memory and kernels are the CPU's.

    with stand_in() as gpu:
        model.to(gpu.device)
        with gpu.count() as counts:
            model(batch.to(gpu.device))
    counts.launches, counts.reads, counts.peak_bytes

Its tensors are plain ones, and it plugs into torch's dispatcher where CUDA does, so it sees the
operations that CUDA would be asked for. It refuses the mixtures of devices that CUDA refuses. It
has no streams or clock, cannot compile, and does not see inside a kernel.
"""

from __future__ import annotations

import functools
import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from molbatch.nn.fusion import backends, dispatch
from molbatch.nn.fusion.cutting import run_in_pieces
from molbatch.nn.fusion.stepwise import run_stepwise

# Torch keeps this type for back ends outside its tree. Unlike "privateuseone", it does not become
# the accelerator of the whole process. It has nothing to do with molbatch's lazy layout.
DEVICE = torch.device("lazy", 0)
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_BLOCK = 512  # CUDA's allocator rounds sizes up to this.
_TORCH = str(Path(torch.__file__).parent)

# CUDA waits for these, since the size of the result or a check of it depends on values.
_READS = {
    "_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique", "_unique2",
    "unique_dim", "unique_consecutive", "unique_dim_consecutive", "_linalg_eigh", "_linalg_svd",
    "linalg_eig", "linalg_lstsq", "segment_reduce",
}  # fmt: skip
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_NO_KERNEL = {"empty", "empty_strided", "resize_", "_local_scalar_dense", "_efficientzerotensor"}
# Besides the pointwise operations, these take a number in a CPU tensor.
_TAKE_NUMBERS = {"fill_", "masked_fill_", "index_fill_", "where", "floor_divide", *_INDEXING}
# One launch of these serves about this many tensors.
_TENSORS_A_LAUNCH = 64


@dataclass
class Counts:
    """What the device was asked for.

    Attributes:
        kernels: Launches by operation, copies included. CUDA needs several for some, such as sort.
        waits: How often the host waited for the device, by operation and calling line.
        peak_bytes: The most memory in use, beyond what was in use at the start.
    """

    kernels: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)
    peak_bytes: int = 0
    start_bytes: int = 0

    @property
    def launches(self) -> int:
        return self.kernels.total()

    @property
    def reads(self) -> int:
        return self.waits.total()


class Graph:
    """Operations with their arguments and results, to repeat on the same memory as CUDA would."""

    def __init__(self, gpu: StandIn) -> None:
        self.steps: list[tuple[Callable, object]] = []
        self._gpu = gpu

    def replay(self) -> None:
        self._gpu._launch("graph")
        for call, results in self.steps:
            for old, new in zip(tree_leaves(results), tree_leaves(call()), strict=True):
                if isinstance(old, Tensor):
                    old.copy_(new)


class StandIn:
    """The device's state. It is also torch's module for the device, as `torch.cuda` is."""

    device = DEVICE

    def __init__(self) -> None:
        self.limit = 80 * 2**30
        self.used = 0
        self._open: list[Counts] = []
        self._capturing: Graph | None = None
        self.CUDAGraph, self.Stream = functools.partial(Graph, self), object

    @contextmanager
    def count(self) -> Iterator[Counts]:
        """Count what happens inside the block. Blocks may nest."""
        self._open.append(Counts(start_bytes=self.used))
        try:
            yield self._open[-1]
        finally:
            self._open.pop()

    def as_kernel(self, function: Callable, name: str = "custom") -> Callable:
        """Return `function` as one launch. It gets CPU tensors that share the device's memory."""

        def launch(*args, **named):
            self._launch(name)
            args, named = tree_map_only(Tensor, _on_host, (args, named))
            return tree_map_only(Tensor, self._adopt, function(*args, **named))

        return launch

    @contextmanager
    def graph(self, graph: Graph, **options) -> Iterator[None]:
        """Record the block's operations. As with CUDA, they change nothing until a replay."""
        self._capturing, self._before = graph, {}
        try:
            yield
        finally:
            self._capturing = None
            for memory, values in self._before.values():
                memory.copy_(values)

    def mem_get_info(self, device=None) -> tuple[int, int]:
        return self.limit - self.used, self.limit

    def memory_allocated(self, device=None) -> int:
        return self.used

    memory_reserved = memory_allocated

    def synchronize(self, device=None) -> None:
        self._wait("synchronize")

    def _launch(self, name: str, times: int = 1) -> None:
        for counts in self._open:
            counts.kernels[name] += times

    def _wait(self, name: str) -> None:
        if self._capturing:
            raise RuntimeError(f"{name} waits for the device, which no CUDA graph can do.")
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith((__file__, _TORCH)):
            frame = frame.f_back
        for counts in self._open:
            counts.waits[f"{name} at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1

    def _adopt(self, host: Tensor, into: Tensor | None = None) -> Tensor:
        """Return a tensor on the device that takes over a new CPU tensor's memory."""
        memory = host.untyped_storage()
        size = math.ceil(memory.nbytes() / _BLOCK) * _BLOCK
        if self.used + size > self.limit:
            raise torch.OutOfMemoryError(f"The stand-in has no room for {size} more bytes.")
        storage = torch._C._construct_storage_from_data_pointer(
            memory.data_ptr(), DEVICE, memory.nbytes()
        )
        storage.host = memory
        self.used += size
        weakref.finalize(storage, self._free, size)
        for counts in self._open:
            counts.peak_bytes = max(counts.peak_bytes, self.used - counts.start_bytes)
        # With `detach`, all tensors would share one count of changes in place.
        tensor = _blank(host.dtype).data if into is None else into
        torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
            _CPU_KERNEL, tensor, storage, host.storage_offset(), host.shape, host.stride()
        )
        return tensor

    def _free(self, size: int) -> None:
        self.used -= size

    def _run(self, op: torch._ops.OpOverload, *args, **named):
        """Run one of torch's operations on the CPU, by CUDA's rules."""
        name = op.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, named)) if isinstance(leaf, Tensor)]
        self._check_devices(op, name, args, named, tensors)
        hosts = {id(tensor): _on_host(tensor) for tensor in tensors}
        given = {id(hosts[id(tensor)]): tensor for tensor in tensors}
        args, named = tree_map_only(Tensor, lambda tensor: hosts[id(tensor)], (args, named))
        if "device" in named:
            named["device"] = torch.device("cpu")
        # A number that stood for a tensor arrives as a number again, and needs another overload.
        has_number = any(
            isinstance(declared.type, torch.TensorType) and not isinstance(arg, Tensor | None)
            for declared, arg in zip(op._schema.arguments, args, strict=False)
        )
        call = functools.partial(op.overloadpacket if has_number else op, *args, **named)
        if self._capturing:
            for memory in (host.untyped_storage() for host in hosts.values() if host.numel()):
                self._before.setdefault(memory.data_ptr(), (memory, memory.clone()))
        result = call()
        if self._capturing and name not in _NO_KERNEL:
            self._capturing.steps.append((call, result))

        counts_rows = name == "repeat_interleave" and named.get("output_size") is None
        if name in _READS or counts_rows:
            self._wait(name)
        if name.startswith("_foreach") or name == "cat":
            self._launch(name, math.ceil(len(args[0]) / _TENSORS_A_LAUNCH))
        elif name not in _NO_KERNEL and (not isinstance(result, Tensor) or result.numel()):
            self._launch(name)

        def on_device(host: Tensor) -> Tensor:
            tensor = given.get(id(host))
            if tensor is None or (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
                return self._adopt(host, into=tensor)
            return tensor

        return tree_map_only(Tensor, on_device, result)

    def _check_devices(self, op, name: str, args, named, tensors: list[Tensor]) -> None:
        if name == "copy_":
            blocks = not (args[2] if len(args) > 2 else False)
            if args[0].numel() and (args[0].is_cpu or (blocks and _is_on_cpu(args[1]))):
                self._wait("copy to the host" if args[0].is_cpu else "blocking copy")
            return
        indices = [index for index in args[1] if index is not None] if name in _INDEXING else []
        for index in indices:
            if index.is_cpu or index.dtype == torch.bool:
                self._wait("indices on the host" if index.is_cpu else "boolean index")
        written = [named.get("out"), args[0] if name.endswith("_") or indices else None]
        takes_numbers = torch.Tag.pointwise in op.tags or name in _TAKE_NUMBERS
        for tensor in tensors:
            is_allowed = (takes_numbers and not tensor.ndim) or any(tensor is i for i in indices)
            if tensor.is_cpu and (not is_allowed or any(tensor is w for w in written)):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {op} got {DEVICE} and cpu."
                )
        if any(isinstance(leaf, torch.Generator) for leaf in (*args, *named.values())):
            raise RuntimeError(f"{op} got a generator of the CPU for a tensor on {DEVICE}.")


@contextmanager
def stand_in(limit: int = 80 * 2**30) -> Iterator[StandIn]:
    """Switch the device on, with `limit` bytes free. Beyond them it raises `OutOfMemoryError`."""
    gpu, *_ = _register()
    gpu.limit = gpu.used + limit
    yield gpu


def _is_on_cpu(value: object) -> bool:
    return not isinstance(value, Tensor) or value.is_cpu


def _on_host(tensor: Tensor) -> Tensor:
    """Return a CPU tensor that shares a tensor's memory."""
    if tensor.is_cpu:
        return tensor
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    host.set_(tensor.untyped_storage().host, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(host, tensor.is_conj())
    torch._C._set_neg(host, tensor.is_neg())
    return host


class _Wrapper(Tensor):
    """Only a subclass can be made on a device that has no allocator."""

    __torch_dispatch__ = classmethod(lambda *_: NotImplemented)


@functools.cache
def _blank(dtype: torch.dtype) -> Tensor:
    """Return a plain tensor on the device, without memory."""
    wrapper = Tensor._make_wrapper_subclass(_Wrapper, (0,), dtype=dtype, device=DEVICE)
    with torch._C._DisableTorchDispatch():
        return Tensor._make_subclass(Tensor, wrapper)


@functools.cache
def _register() -> tuple[StandIn, torch.library.Library, torch.library.Library]:
    """Give torch the device's kernels, which last as long as the libraries that are returned."""
    gpu, library = StandIn(), torch.library.Library("aten", "IMPL")
    torch._register_device_module(DEVICE.type, gpu)
    own = set(torch._C._dispatch_get_registrations_for_dispatch_key("CPU"))
    generic = "CompositeExplicitAutogradNonFunctional"  # Torch leaves these to this device type.
    for name in torch._C._dispatch_get_all_op_names():
        # CUDA has kernels of its own for these too, where the CPU has generic ones.
        is_fused = name.startswith(("aten::_foreach_", "aten::copy_", "aten::convolution"))
        is_kernel = name in own or (is_fused and not name.endswith(("out", "overrideable")))
        if name.startswith("aten::") and (
            is_kernel or torch._C._dispatch_has_kernel_for_dispatch_key(name, generic)
        ):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            # The CPU's code for the rest touches no values, and keeps a tensor's device.
            computes = is_kernel and not op.is_view and packet not in ("set_", "is_set_to")
            kernel = (gpu._run, op) if computes else (op.redispatch, _CPU_KERNEL)
            library.impl(op, functools.partial(*kernel), "Lazy")
    return gpu, library, _register_fused(gpu)


def _register_fused(gpu: StandIn) -> torch.library.Library:
    """Make Triton's kernels the default. Each is one launch, and torch computes it on the CPU."""
    launch = gpu.as_kernel(run_stepwise, "fused")
    backends.GPU_TYPES.add(DEVICE.type)
    library = torch.library.Library("molbatch", "IMPL")
    library.impl("fused", lambda *given: run_in_pieces(launch, *dispatch.unpack(*given)), "Lazy")
    return library
