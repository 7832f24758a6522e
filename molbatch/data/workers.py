"""One ordered `map` runs work in this process, in a pool of processes or on a Dask cluster."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, wait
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
_RESUME = "Run the same conversion again, with fewer workers, to resume."


@contextmanager
def start_workers(workers: int, scheduler: str | None, advice: str = _RESUME) -> Iterator[Map]:
    """Yield a `map` whose results, and first error, come in the order of its items.

    `advice` is what to tell the user if a worker dies.
    """
    if scheduler is not None:
        with _connect_to_dask(scheduler) as client:
            from distributed import KilledWorker  # Dask is optional.

            def slots() -> int:
                return max(sum(client.nthreads().values()), 1)

            yield partial(
                _map_in_order, client.get_executor(pure=False), slots, KilledWorker, advice
            )
    elif workers == 1:
        yield map
    else:
        from loky import ProcessPoolExecutor  # It is slow to import.

        # Forking a process with threads, as torch and Arrow start, can deadlock. loky starts new
        # ones, and unlike "spawn" does so without running the user's script again.
        pool = ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(os.getpid(),))
        try:
            yield partial(_map_in_order, pool, lambda: workers, BrokenExecutor, advice)
        except BaseException:
            pool.shutdown(kill_workers=True)
            raise
        pool.shutdown()


def _map_in_order(
    executor: Executor,
    slots: Callable[[], int],
    death: type[BaseException],
    advice: str,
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
        raise Interrupted(f"A worker died, most often for lack of memory. {advice}") from error
    except MolbatchError:
        wait(pending)  # None may still be writing when the caller clears up.
        raise


def _start_worker(parent: int) -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_leave_with_parent, args=(parent,), daemon=True).start()


def _leave_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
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
