"""The processes that train together under torchrun."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from molbatch.errors import MolbatchError


@dataclass(frozen=True)
class Ranks:
    """This process among `size`. Only tensors pass between them, so nothing is unpickled.

    Attributes:
        hosts: With GPUs, a second group for the hosts' decisions, which then wait for no GPU.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    hosts: dist.ProcessGroup | None = None

    @property
    def leads(self) -> bool:
        """Whether this process writes the files and the messages."""
        return self.rank == 0

    def sum_(self, values: Tensor) -> Tensor:
        """Replace a tensor on `device` with its sum over all ranks."""
        if self.size > 1:
            with _blame_others():
                dist.all_reduce(values)
        return values

    def share_(self, values: Tensor) -> Tensor:
        """Replace a tensor on `device` with the leader's."""
        if self.size > 1:
            with _blame_others():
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
        joined = torch.tensor(values, dtype=torch.float64, device="cpu")
        with _blame_others():
            dist.all_reduce(joined, dist.ReduceOp.MAX, self.hosts)
        return joined.tolist()


@contextmanager
def join_ranks(device: torch.device) -> Iterator[Ranks]:
    """Join the processes that torchrun started, or use the caller's own process group.

    A rank that fails says why and breaks off its connections, which ends the others' waiting.
    """
    with torch.cuda.device(device if device.type == "cuda" else -1):
        ours = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
        if ours:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            yield Ranks(device)
            return
        hosts = None if device.type == "cpu" else dist.new_group(backend="gloo")
        ranks = Ranks(device, dist.get_rank(), dist.get_world_size(), hosts)
        try:
            yield ranks
        except BaseException as error:
            if isinstance(error, Exception) and not isinstance(error, _OthersFailed):
                # At once, since torchrun kills this process when another has ended.
                reason = f"{type(error).__name__}: {error}"
                print(f"Process {ranks.rank} failed with {reason}", file=sys.stderr, flush=True)
            # An orderly end would wait for the others, while they wait for this one.
            if ours or hosts is not None:
                dist.distributed_c10d._abort_process_group(None if ours else hosts)
            raise
        if ours or hosts is not None:
            dist.destroy_process_group(None if ours else hosts)


class _OthersFailed(MolbatchError):
    """The connection to another rank broke."""


@contextmanager
def _blame_others() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise _OthersFailed(
            f"The processes cannot exchange data. If another has failed, see its error. ({error})"
        ) from None
