"""One ordered `map` runs work in this process, in a pool of processes or on a Dask cluster."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from molbatch.errors import MolbatchError
from molbatch.store.writer import Interrupted

if TYPE_CHECKING:
    from distributed import Client

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]

CONNECT_SECONDS = 15
_TASKS_AHEAD_PER_SLOT = 4


@contextmanager
def start_workers(workers: int, scheduler: str | None) -> Iterator[Map]:
    """Yield a `map` whose results, and first error, come in the order of its items."""
    if scheduler is not None:
        with _connect_to_dask(scheduler) as client:
            from distributed import KilledWorker  # Dask is optional.

            def slots() -> int:
                return max(sum(client.nthreads().values()), 1)

            yield partial(_map_in_order, client.get_executor(pure=False), slots, KilledWorker)
    elif workers == 1:
        yield map
    else:
        # Forking a process that has started threads, as torch and Arrow do, can deadlock.
        context = multiprocessing.get_context("spawn")
        pool = ProcessPoolExecutor(workers, context, initializer=_start_worker)
        try:
            yield partial(_map_in_order, pool, lambda: workers, BrokenExecutor)
        finally:
            pool.shutdown(cancel_futures=True)


def _map_in_order(
    executor: Executor,
    slots: Callable[[], int],
    death: type[BaseException],
    function: Callable[[Any], Any],
    items: Iterable[Any],
) -> Iterator[Any]:
    """Map with a few tasks in flight for each slot. `death` is raised when a worker is lost."""
    pending: deque[Future[Any]] = deque()
    try:
        for item in items:
            # Inside a partial, the item is pickled as it is and not searched for Dask's keys.
            pending.append(executor.submit(partial(function, item)))
            if len(pending) >= _TASKS_AHEAD_PER_SLOT * slots():
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except death as error:
        raise Interrupted(
            "A worker died, most often for lack of memory. Run the same conversion again, with "
            "fewer workers, to resume. A script that asks for workers must keep its work under "
            '`if __name__ == "__main__":`.'
        ) from error
    except MolbatchError:
        wait(pending)  # None may still be writing when the caller clears up.
        raise


def _start_worker() -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_leave_with_parent, daemon=True).start()


def _leave_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _connect_to_dask(address: str) -> Client:
    try:
        from distributed import Client  # Dask is optional.
    except ImportError as error:
        raise MolbatchError("A scheduler needs Dask: pip install 'dask[distributed]'.") from error
    try:
        return Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise Interrupted(
            f"Cannot reach a Dask scheduler at {address}: {error}. Give the address that "
            "`dask scheduler` prints."
        ) from error
