"""Batches are built ahead on a background thread, and packed there for their copy to a device."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor

from molbatch.devices import stage
from molbatch.ragged import Batch

Job = TypeVar("Job")
Result = TypeVar("Result")


def map_in_background(
    work: Callable[[Job], Result], jobs: Iterator[Job], ahead: int
) -> Generator[Result, None, None]:
    """Yield `map(work, jobs)` from one thread that runs `ahead` jobs in advance, if any.

    An error is raised at its job's turn. The thread ends when the generator does, or is dropped.
    """
    if ahead == 0:
        yield from map(work, jobs)
        return
    worker = ThreadPoolExecutor(1, thread_name_prefix="molbatch-loader")
    try:
        pending = deque(worker.submit(work, job) for job in islice(jobs, ahead))
        while pending:
            pending.extend(worker.submit(work, job) for job in islice(jobs, 1))
            if len(pending) == 1:
                worker.shutdown()  # A caller that counts its steps never asks again.
            yield pending.popleft().result()
    finally:
        worker.shutdown(cancel_futures=True)


def stage_batch(
    batch: Batch, device: torch.device | None, further: Sequence[Tensor] = ()
) -> Callable[[], tuple[Batch, list[Tensor]]]:
    """Return the function that gives a batch, and any further tensors, on a device.

    The thread that builds the batch calls this, and the one that uses it calls the result.
    """
    if device is None or device == batch.device:
        return lambda: (batch, list(further))
    columns = [*batch.fields.values(), *batch.offsets.values(), *batch.presence.values()]
    tensors = {id(t): t for t in (*columns, *further) if isinstance(t, Tensor)}
    deliver = stage(list(tensors.values()), device)

    def receive() -> tuple[Batch, list[Tensor]]:
        moved = dict(zip(tensors, deliver(), strict=True))
        return batch.map_tensors(lambda t: moved[id(t)]), [moved[id(t)] for t in further]

    return receive
