"""Which back end runs the fused operations: the one that is forced, or else the tensors' own."""

from __future__ import annotations

import importlib.util
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.nn import Parameter

from molbatch.checks import check_choice
from molbatch.errors import MolbatchError, MolbatchWarning

Backend = Literal["triton", "loops", "torch"]

# The types of device on which Triton is the default.
GPU_TYPES = {"cuda"}
FORCED: ContextVar[Backend | None] = ContextVar("molbatch_backend", default=None)
# The devices on which a Triton kernel has failed in this process.
GIVEN_UP: set[torch.device] = set()


@contextmanager
def backend(name: Backend) -> Iterator[None]:
    """Force how the models that this thread calls in a `with` block run their fused operations.

    A backward pass uses the back end of its forward pass, wherever it is called.

    Args:
        name: "triton" for GPU kernels, which run CPU tensors slowly in Triton's interpreter;
            "loops" for compiled CPU loops; or "torch" for plain torch operations.
    """
    check_choice("The back end", name, get_args(Backend))
    if name == "triton" and importlib.util.find_spec("triton") is None:
        raise MolbatchError("The back end 'triton' needs Triton. Run pip install triton.")
    token = FORCED.set(name)
    try:
        yield
    finally:
        FORCED.reset(token)


def choose_backend(*tensors: Tensor, has_loops: bool = True) -> Backend:
    """Return the back end for an operation's inputs: "torch" if the one wanted cannot take them."""
    if torch.compiler.is_dynamo_compiling():
        return "torch"
    first = tensors[0]
    own: Backend = (
        "loops" if first.is_cpu else "triton" if first.device.type in GPU_TYPES else "torch"
    )
    name = FORCED.get() or own
    if name not in (own, "torch") and not first.is_cpu:
        raise MolbatchError(
            f"The back end {name!r} cannot run tensors on {first.device}. Use {own!r}, or move the "
            "model to the CPU."
        )
    return name if (has_loops or name != "loops") and can_run(name, *tensors) else "torch"


def can_run(name: Backend, *tensors: Tensor) -> bool:
    """Return whether a back end's kernels take these tensors. Triton's can also be traced."""
    dtype, device = tensors[0].dtype, tensors[0].device
    if (
        name == "torch"
        or dtype not in (torch.float32, torch.float64)
        or (name == "triton" and device in GIVEN_UP)
        or torch._C._are_functorch_transforms_active()
    ):
        return False
    try:
        for tensor in tensors:
            if tensor.dtype != dtype or tensor.device != device:
                return False
            if type(tensor) not in (Tensor, Parameter):
                if name == "loops":
                    return False
            # Autograd has a kind of zero tensor without memory.
            elif not tensor.data_ptr() and tensor.numel():
                return False
    except RuntimeError:  # A batch of gradients has no memory of its own.
        return False
    # No kernel has a forward mode.
    return name == "loops" or all(unpack_dual(tensor).tangent is None for tensor in tensors)


def give_up_triton(device: torch.device, kernel: str, error: Exception) -> None:
    """Warn that a kernel has failed, and leave this device to plain torch from here on."""
    GIVEN_UP.add(device)
    cause = str(error).strip().rpartition("\n")[2].rstrip(".")[:300]
    warnings.warn(
        f"Models on {device} use plain torch operations, which give the same results in more time "
        f"and memory, since the Triton kernel {kernel} failed ({type(error).__name__}: {cause}). "
        "Kernels need Triton and a C compiler. Choose mb.nn.backend('torch') to do without them.",
        MolbatchWarning,
        stacklevel=2,
    )
