"""Checks on the loader's plain options."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch
from torch import Tensor, distributed

from molbatch.errors import MolbatchError


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, Tensor) and value.ndim == 0:
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise MolbatchError(f"{name} must be a whole number from {least} up, not {value!r}.")
    return int(value)


def checked_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The rank and world size, with those not given taken from `torch.distributed` as it is now."""
    joined = distributed.is_available() and distributed.is_initialized()
    if world_size is None:
        world_size = distributed.get_world_size() if joined else 1
    world_size = whole_number("world_size", world_size, 1)
    if rank is None:
        if world_size > 1 and not joined:
            raise MolbatchError(
                f"world_size={world_size} needs a rank too, as torch.distributed is not running."
            )
        rank = distributed.get_rank() if world_size > 1 else 0
    if whole_number("rank", rank, 0) >= world_size:
        raise MolbatchError(f"rank={rank} must be below world_size, which is {world_size}.")
    return int(rank), world_size


def checked_device(device: Any) -> torch.device | None:
    if device is None:
        return None
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise MolbatchError(f"{device!r} is not a device. Use one such as 'cuda:0'.") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise MolbatchError(
            f"Cannot load to {device}: torch sees {torch.cuda.device_count()} GPUs. Choose one "
            "that is there, or device='cpu'."
        )
    try:
        torch.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        raise MolbatchError(f"This torch cannot use the device {device}. Try 'cpu'.") from error
    return device
