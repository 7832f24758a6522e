"""Batches are built ahead on a background thread, and copied to a device from there."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor

from molbatch.ragged import Batch

Job = TypeVar("Job")
Result = TypeVar("Result")
ALIGNMENT = 64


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


class Staging:
    """A host buffer that batch after batch passes through. It grows to the largest of them."""

    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned
        self.buffer = torch.empty(0, dtype=torch.uint8)

    def copy(self, batch: Batch, device: torch.device) -> Batch:
        """Return the batch in new memory on the device. The last copy must have finished."""
        tensors = [*batch.fields.values(), *batch.offsets.values(), *batch.presence.values()]
        needed = sum(t.nbytes + ALIGNMENT for t in tensors if isinstance(t, Tensor))
        if needed > len(self.buffer):
            self.buffer = torch.empty(needed * 3 // 2, dtype=torch.uint8, pin_memory=self._pinned)
        used = 0

        def copy_through_buffer(tensor: Tensor) -> Tensor:
            nonlocal used
            staged = self.buffer[used : used + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            used += -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
            return staged.copy_(tensor.detach()).to(device, non_blocking=True, copy=True)

        return batch.map_tensors(copy_through_buffer)


class CudaFeeder:
    """This copies batches to a GPU on a stream of its own, through two pinned buffers in turn."""

    def __init__(self, device: torch.device) -> None:
        # The current device belongs to the calling thread, so it is settled here.
        index = torch.cuda.current_device() if device.index is None else device.index
        self._device = torch.device("cuda", index)
        self._stream = torch.cuda.Stream(self._device)
        self._turns = deque((Staging(pinned=True), torch.cuda.Event()) for _ in range(2))

    def send(self, batch: Batch) -> Callable[[], Batch]:
        """Start a copy. The thread that will use the batch calls the result to get it."""
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            staging, last_copy = self._turns.popleft()
            last_copy.synchronize()
            moved = staging.copy(batch, self._device)
            copied = self._stream.record_event()
            self._turns.append((staging, copied))

        def receive() -> Batch:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(copied)

            def claim(tensor: Tensor) -> Tensor:
                # Otherwise the allocator could reuse its memory while this stream still reads it.
                tensor.record_stream(stream)
                return tensor

            return moved.map_tensors(claim)

        return receive


def sender_to(device: torch.device | None) -> Callable[[Batch], Callable[[], Batch]]:
    """Return the function that sends batches to a device, in two halves as `CudaFeeder.send`."""
    if device is not None and device.type == "cuda":
        return CudaFeeder(device).send
    return lambda batch: lambda: batch if device is None else batch.to(device)
