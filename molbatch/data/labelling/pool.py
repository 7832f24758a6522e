"""Calculations in this process, on local workers or on Dask. A crash costs one structure."""

from __future__ import annotations

import os
import pickle
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from ase import Atoms
from ase.calculators.calculator import BaseCalculator

from molbatch.data.labelling.calculation import Calculation, Outcome
from molbatch.data.labelling.teachers import pickle_calculator
from molbatch.data.workers import check_workers, connect_to_dask, count_slots, start_processes
from molbatch.errors import Interrupted

if TYPE_CHECKING:
    from distributed import Client

# A structure's number, with its atoms or else with why it cannot be computed.
Task: TypeAlias = tuple[int, Atoms | str]
Run: TypeAlias = Callable[[Iterable[Task]], Iterator[tuple[int, Outcome]]]

_CRASHED = Outcome({}, "the worker crashed twice on it, in the calculator or for lack of memory.")
# In a worker, each thread has its own copy of the calculator.
_LOADED = threading.local()


@contextmanager
def start_pool(
    calculator: BaseCalculator,
    workers: int,
    scheduler: str | None,
    forces: bool = True,
    stress: bool = True,
) -> Iterator[Run]:
    """Yield a function that runs tasks, and yields each one's number and outcome as it ends."""
    if check_workers(workers, scheduler) == 1 and scheduler is None:
        yield partial(_run_here, partial(Calculation(calculator), forces=forces, stress=stress))
        return
    payload = pickle_calculator(calculator)
    work = partial(_calculate, secrets.token_hex(8), os.getcwd(), scheduler is None, forces, stress)
    if scheduler is None:
        with closing(_Processes(work, payload, workers)) as processes:
            yield partial(_run_on, processes)
    else:
        with connect_to_dask(scheduler) as client:
            yield partial(_run_on, _Cluster(work, payload, client))


class _Processes:
    """Each worker is a pool of its own, because one death breaks all tasks of a pool."""

    death: type[BaseException] = BrokenExecutor

    def __init__(self, work: Callable[..., Outcome], payload: bytes, workers: int) -> None:
        self._work, self._payload, self._workers = work, payload, workers
        self._last: dict[Future[Outcome], Executor] = {}

    def count_slots(self) -> int:
        return self._workers

    def submit(self, atoms: Atoms) -> Future[Outcome]:
        if len(self._last) == self._workers or any(future.done() for future in self._last):
            # It waits only for what a caller that stopped early has left running.
            pool = self._last.pop(wait(self._last, return_when=FIRST_COMPLETED).done.pop())
            try:
                return self._send(pool, None, atoms)
            except BrokenExecutor:
                pool.shutdown()
        return self._send(start_processes(1), self._payload, atoms)

    def _send(self, pool: Executor, payload: bytes | None, atoms: Atoms) -> Future[Outcome]:
        future = pool.submit(self._work, payload, atoms)
        self._last[future] = pool
        return future

    def close(self) -> None:
        for future, pool in self._last.items():
            pool.shutdown(kill_workers=not future.done())  # type: ignore[call-arg]


class _Cluster:
    def __init__(self, work: Callable[..., Outcome], payload: bytes, client: Client) -> None:
        from distributed import KilledWorker  # Dask is optional.

        self.death: type[BaseException] = KilledWorker
        self.count_slots = partial(count_slots, client)
        self._work, self._executor = work, client.get_executor(pure=False)
        # As a task's result it goes to each worker once, and outlives the worker that holds it.
        self._payload = client.submit(partial(bytes, payload), pure=False)

    def submit(self, atoms: Atoms) -> Future[Outcome]:
        # Inside a partial, the atoms are pickled as they are and not searched for Dask's keys.
        return self._executor.submit(partial(self._work, atoms=atoms), self._payload)


def _run_here(
    calculate: Callable[[Atoms], Outcome], tasks: Iterable[Task]
) -> Iterator[tuple[int, Outcome]]:
    for number, atoms in tasks:
        yield number, Outcome({}, atoms) if isinstance(atoms, str) else calculate(atoms)


def _run_on(pool: _Processes | _Cluster, tasks: Iterable[Task]) -> Iterator[tuple[int, Outcome]]:
    """Keep one task in each slot and none waiting, so that a kill loses no finished work."""
    running: dict[Future[Outcome], tuple[int, Atoms]] = {}

    def collect(leave: int) -> Iterator[tuple[int, Outcome]]:
        suspects: list[tuple[int, Atoms]] = []
        while len(running) > (0 if suspects else leave):
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                task = running.pop(future)
                try:
                    yield task[0], future.result()
                except pool.death:
                    suspects.append(task)
        # Another task or a lack of memory may have killed its worker, so it runs once more alone.
        for number, atoms in suspects:
            try:
                yield number, pool.submit(atoms).result()
            except pool.death:
                yield number, _CRASHED

    for number, atoms in tasks:
        if isinstance(atoms, str):
            yield number, Outcome({}, atoms)
        else:
            running[pool.submit(atoms)] = number, atoms
            yield from collect(pool.count_slots() - 1)
    yield from collect(0)


def _calculate(
    job: str,
    home: str,
    may_chdir: bool,
    forces: bool,
    stress: bool,
    payload: bytes | None,
    atoms: Atoms,
) -> Outcome:
    """Run in a worker. `payload` is the calculator, which only a thread's first task needs."""
    if getattr(_LOADED, "job", None) != job:
        try:
            _LOADED.calculation = Calculation(pickle.loads(payload or b""), home, may_chdir)
        except Exception as error:
            raise Interrupted(
                f"A worker cannot load the calculator ({error!r}). Install its package for the "
                "workers, or leave out workers and scheduler."
            ) from error
        _LOADED.job = job
    try:
        return _LOADED.calculation(atoms, forces, stress)
    except SystemExit as error:  # The pool would pass it on, and so end the whole job.
        return Outcome({}, f"the calculator called sys.exit({error.code!r}).")
