"""The devices that users name, and copies to them that make no one wait."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from molbatch.errors import MolbatchError


def check_device(name: torch.device | str | int) -> torch.device:
    """Return a user's device as a `torch.device` that this torch can use."""
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError) as error:
        raise MolbatchError(f"{name!r} is not a device. Use one such as 'cuda:0'.") from error
    if device.type == "mps":
        raise MolbatchError(
            "Apple's MPS is not supported: it has no float64, in which energies are kept. Use "
            "device='cpu' (--device cpu)."
        )
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise MolbatchError(
            f"There is no GPU number {device.index or 0}: torch sees {torch.cuda.device_count()} "
            "GPUs. Use device='cpu' (--device cpu), or start at most one process for each GPU."
        )
    try:
        torch.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        raise MolbatchError(f"This torch cannot use the device {device}. Try 'cpu'.") from error
    return device


def choose_device(name: torch.device | str | None) -> torch.device:
    """Return the CPU or GPU to run a model on. By default it is this process's GPU, if any."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if str(name) == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    # Torch has a module for each kind of device that can compute.
    if not isinstance(name, int) and not hasattr(torch, str(name).partition(":")[0]):
        raise MolbatchError(f"The device must be cpu, cuda or cuda:N, not {str(name)!r}.")
    return check_device(name)


def stage(tensors: Sequence[Tensor], device: torch.device) -> Callable[[], list[Tensor]]:
    """Pack CPU tensors into one buffer, and return the function that puts them on a device.

    Any thread may pack. The function takes two launches for all the tensors, and does not wait.
    """
    pieces = [_as_bytes(tensor.detach().contiguous()) for tensor in tensors]
    sizes = [len(piece) for piece in pieces]
    # Torch reuses pinned memory, once the copy from it has finished.
    buffer = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=device.type == "cuda")
    if pieces:
        torch.cat(pieces, out=buffer)

    def deliver() -> list[Tensor]:
        moved = [torch.empty(t.shape, dtype=t.dtype, device=device) for t in tensors]
        if moved:
            arrived = buffer.to(device, non_blocking=True).split(sizes)
            torch._foreach_copy_([_as_bytes(tensor) for tensor in moved], arrived)
        return moved

    return deliver


def _as_bytes(contiguous: Tensor) -> Tensor:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)
