"""The processes that train together under torchrun."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    """This process among `size`. Only tensors pass between them, so nothing is unpickled."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this process writes the files and the messages."""
        return self.rank == 0

    def sum_(self, values: Tensor) -> Tensor:
        """Replace a tensor on `device` with its sum over all ranks."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def share_(self, values: Tensor) -> Tensor:
        """Replace a tensor on `device` with the leader's."""
        if self.size > 1:
            dist.broadcast(values, 0)
        return values

    def concatenate(self, rows: Tensor) -> Tensor:
        """Return the [rows, ...] of all ranks, end to end."""
        if self.size == 1:
            return rows
        counts = torch.zeros(self.size, dtype=torch.long, device=self.device)
        counts[self.rank] = len(rows)
        start = int(self.sum_(counts)[: self.rank].sum())
        whole = rows.new_zeros(int(counts.sum()), *rows.shape[1:])
        whole[start : start + len(rows)] = rows
        return self.sum_(whole)

    def wait(self) -> None:
        """Wait until every rank has come this far."""
        self.largest(0)

    def largest(self, *values: float) -> list[float]:
        """Return each value's maximum over all ranks, so that they decide alike."""
        if self.size == 1:
            return list(values)
        joined = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(joined, dist.ReduceOp.MAX)
        return joined.tolist()


@contextmanager
def join_ranks(device: torch.device) -> Iterator[Ranks]:
    """Join the processes that torchrun started, or use the caller's own process group."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        ours = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
        if ours:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        try:
            if dist.is_available() and dist.is_initialized():
                yield Ranks(device, dist.get_rank(), dist.get_world_size())
            else:
                yield Ranks(device)
        finally:
            if ours:
                dist.destroy_process_group()
