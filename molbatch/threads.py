"""Which threads do the work on a CPU: molbatch's own helpers, or torch's.

torch's threads spin while they wait for each other. Beside a busy process, one of them then holds
the core that another needs, at every operation.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

import torch

Task = TypeVar("Task")
# The caller's number of threads, while torch has been left with one.
_BORROWED: ContextVar[int | None] = ContextVar("molbatch_threads", default=None)


def count_threads() -> int:
    """Return the number of threads that the caller has set for torch, which molbatch uses too."""
    return _BORROWED.get() or torch.get_num_threads()


def for_each(work: Callable[[Task], object], tasks: Iterable[Task], parallel: bool) -> None:
    """Do some tasks, on as many threads as have been borrowed if they may run in `parallel`."""
    if not (parallel and (threads := _BORROWED.get())):
        list(map(work, tasks))
        return
    # Asking makes torch apply its one thread to a new worker, whose BLAS would use all cores.
    with ThreadPoolExecutor(threads, "molbatch-worker", torch.get_num_threads) as pool:
        list(pool.map(work, tasks))


@contextmanager
def borrow_threads(wanted: bool = True) -> Iterator[None]:
    """Leave torch one thread for a while, so that molbatch's helpers have the other cores."""
    if not wanted or (threads := torch.get_num_threads()) == 1:
        yield
        return
    token = _BORROWED.set(threads)
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        _BORROWED.reset(token)


@contextmanager
def calm_threads() -> Iterator[None]:
    """Let torch's threads sleep for a while when they wait. That changes no result.

    GNU OpenMP reads its setting for this only at import. But it also stops spinning while it has
    more threads than cores, so an idle thread holds a second set of them.
    """
    with ThreadPoolExecutor(1, "molbatch-idle") as pool:
        if torch.get_num_threads() > 1:
            with suppress(RuntimeError):  # No thread can start.
                pool.submit(lambda: torch.ones(2**17, device="cpu")).result()
        yield
