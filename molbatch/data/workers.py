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

from molbatch.checks import check_whole
from molbatch.errors import Interrupted, MolbatchError

if TYPE_CHECKING:
    from distributed import Client
    from loky import ProcessPoolExecutor

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]

CONNECT_SECONDS = 15
_TASKS_AHEAD_PER_SLOT = 4
_RESUME = "Run the same conversion again, with fewer workers, to resume."
# A new process reads these before it loads torch, NumPy or a calculator's own library.
_ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS")}


def check_workers(workers: int, scheduler: str | None) -> int:
    """Return the number of local workers, which must be 1 beside a scheduler."""
    workers = check_whole("workers (--workers)", workers)
    if scheduler is not None and workers != 1:
        raise MolbatchError("Give either workers (--workers) or a scheduler, not both.")
    return workers


@contextmanager
def start_workers(workers: int, scheduler: str | None, advice: str = _RESUME) -> Iterator[Map]:
    """Yield a `map` whose results, and first error, come in the order of its items.

    `advice` is what to tell the user if a worker dies.
    """
    if scheduler is not None:
        with connect_to_dask(scheduler) as client:
            from distributed import KilledWorker  # Dask is optional.

            slots = partial(count_slots, client)
            yield partial(
                _map_in_order, client.get_executor(pure=False), slots, KilledWorker, advice
            )
    elif workers == 1:
        yield map
    else:
        pool = start_processes(workers)
        try:
            yield partial(_map_in_order, pool, lambda: workers, BrokenExecutor, advice)
        except BaseException:
            pool.shutdown(kill_workers=True)
            raise
        pool.shutdown()


def start_processes(count: int) -> ProcessPoolExecutor:
    """Return a pool of new processes, which have one thread each and end when this one does."""
    from loky import ProcessPoolExecutor  # It is slow to import.

    # Forking a process with threads, as torch and Arrow start, can deadlock. loky starts new
    # ones, and unlike "spawn" does so without running the user's script again.
    return ProcessPoolExecutor(
        count, initializer=_start_worker, initargs=(os.getpid(),), env=_ONE_THREAD
    )


def count_slots(client: Client) -> int:
    """Return how many tasks a cluster can run at once, and at least one."""
    return max(sum(client.nthreads().values()), 1)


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
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_leave_with_parent, args=(parent,), daemon=True).start()


def _leave_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


def connect_to_dask(address: str) -> Client:
    """Return a client of the scheduler at an address."""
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
