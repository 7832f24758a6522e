"""Trajectories that grow on disk while a run goes on, and from which it can go on later."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.geometry.structures import periodic_axes
from molbatch.io.read import read_chunks
from molbatch.io.write import write_chunks
from molbatch.keys import CELL, DEFAULT_STATE, ENERGY, NUMBERS, PBC, POSITIONS
from molbatch.options import ReadOptions
from molbatch.paths import TEMPORARY_PREFIX, PathLike, WriteError, sole_writer
from molbatch.ragged import Batch, join
from molbatch.simulation.constraints import fixed_coordinates
from molbatch.simulation.integrators import REPLICA, SEED, STEP, Integrator, all_state_fields
from molbatch.simulation.observables import CELL_UNITS
from molbatch.simulation.systems import electronic_states, masses_of
from molbatch.simulation.watch import MAX_UNCERTAINTY
from molbatch.store import is_store, write_store

_EXTXYZ = (".xyz", ".extxyz")
# Frames wait in memory for at most this long, and up to this many atoms.
_SECONDS_HELD, _ATOMS_HELD = 60.0, 500_000


class TrajectoryWriter:
    """Frames are written in blocks, so that a run that is killed loses only its last minute.

    Args:
        path: A store, or an extxyz file.
        complete: The function that adds their structures' other fields to a block of frames.
        overwrite: Whether to replace what is there.
        append: Whether to add to what is there.
    """

    def __init__(
        self, path: Path, complete: Callable[[Batch], Batch], overwrite: bool, append: bool
    ) -> None:
        self._path, self._complete = path, complete
        self._overwrite, self._append = overwrite, append
        self._held: list[Batch] = []
        self._atoms, self._written_at = 0, time.monotonic()

    def add(self, frames: Batch) -> None:
        self._held.append(frames)
        self._atoms += frames.rows()
        if self._atoms > _ATOMS_HELD or time.monotonic() - self._written_at > _SECONDS_HELD:
            self.flush()

    def flush(self) -> None:
        held, self._held, self._atoms = self._held, [], 0
        if not any(frames.size for frames in held):
            return
        chunks = [self._complete(join(held)).to("cpu")]
        if self._path.suffix.lower() not in _EXTXYZ:
            write_store(self._path, chunks, overwrite=self._overwrite, append=self._append)
        elif self._append:
            _append_extxyz(self._path, chunks)
        else:
            write_chunks(self._path, chunks, overwrite=self._overwrite)
        self._overwrite, self._append, self._written_at = False, True, time.monotonic()


@contextmanager
def claim_trajectory(path: PathLike | None, overwrite: bool, resume: bool) -> Iterator[Path | None]:
    """Yield the path with `~` expanded, if a trajectory may go there, and keep other runs out."""
    if path is None:
        yield None
        return
    if not isinstance(path, str | os.PathLike):
        raise MolbatchError(f"The trajectory must be a path such as 'md.store', not {path!r}.")
    path = Path(path).expanduser()
    if path.suffix.lower() not in (*_EXTXYZ, ".store") and not is_store(path):
        raise MolbatchError(
            f"A trajectory grows as a store or as extxyz, and {path} is neither. End its name in "
            ".store or .xyz; `molbatch convert` gives other formats afterwards."
        )
    if overwrite and resume:
        raise MolbatchError("Choose one of overwrite and resume, not both.")
    with sole_writer(path):
        if path.exists() and not (overwrite or resume):
            raise MolbatchError(
                f"{path} exists already. Pass resume=True (--resume) to go on with its run, or "
                "overwrite=True (--overwrite) to replace it."
            )
        yield path


def read_last_frames(path: Path, start: Batch) -> Batch:
    """Return the last frame of each replica in `start`, which must itself be among the frames.

    Half a frame at the end of an extxyz file, as a kill leaves it, is cut off, but only once the
    file has proved to be this run's.
    """
    try:
        whole = _end_of_whole_frames(path, {*start.counts().tolist()}) if path.is_file() else None
        if not whole:
            return _scan_frames(path, path, start)
        with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=path.parent) as folder:
            copy = shutil.copyfile(path, Path(folder) / path.name)
            os.truncate(copy, whole)
            last = _scan_frames(copy, path, start)
        os.truncate(path, whole)
    except OSError as error:
        raise WriteError(f"Cannot resume {path}: {error.strerror or error}.") from error
    message = f"{path} ended in half a frame, which is cut off. The run goes on from whole ones."
    warnings.warn(message, MolbatchWarning, stacklevel=3)
    return last


def _end_of_whole_frames(path: Path, sizes: set[int]) -> int | None:
    """Return the byte at which an unfinished last frame starts, if it may be of these sizes."""
    with open(path, "rb") as file:
        end = 0
        for count in file:
            if not count.endswith(b"\n"):
                return end
            if not count.strip().isdigit() or int(count) not in sizes:
                return None
            lines = list(islice(file, int(count) + 1))
            # A line without its end may hold a number cut short, which would still be read.
            if len(lines) <= int(count) or not lines[-1].endswith(b"\n"):
                return end
            end = file.tell()
    return None


def _scan_frames(frames_at: Path, path: Path, start: Batch) -> Batch:
    """Read the last frames from `frames_at`, which is `path` or a copy without a half frame."""
    starts = list(zip(start.column(REPLICA).tolist(), start.column(STEP).tolist(), strict=True))
    first = latest = Batch(0, {}, {})
    wanted = set(starts)
    for chunk in read_chunks(frames_at, ReadOptions.of()):
        if not all(chunk.present(key).all() for key in Integrator.state_fields):
            raise MolbatchError(
                f"{path} is not a trajectory from molbatch's dynamics, so there is no run to "
                "resume. Choose another name."
            )
        settings = [*DEFAULT_STATE, MAX_UNCERTAINTY, *CELL_UNITS, *all_state_fields()]
        chunk = chunk.only(["atoms", CELL, PBC, ENERGY, *settings])
        # The xyz reader takes a whole number beyond 2⁵³ for a name.
        seeds = torch.tensor([int(seed) for seed in chunk.fields[SEED].tolist()], dtype=torch.long)
        chunk = chunk.with_fields({SEED: seeds})
        labels = zip(chunk.column(REPLICA).tolist(), chunk.column(STEP).tolist(), strict=True)
        first = join([first, chunk[[label in wanted for label in labels]]])
        latest = join([latest, chunk])
        latest = latest[list(_last_places(latest).values())]
    replicas = [replica for replica, _ in starts]
    if replicas and {*replicas} == {*_last_places(first)} == {*_last_places(latest)}:
        first, latest = (
            frames[list(map(_last_places(frames).get, replicas))].to(start.device)
            for frames in (first, latest)
        )
        if _same_structures(first, start):
            return latest
    raise MolbatchError(
        f"{path} is a run of {latest.size} structures that are not the {start.size} given. Resume "
        "it with the structures that it began with, in their cells and with their charges, "
        "masses and fixed atoms, or choose another name."
    )


def _last_places(frames: Batch) -> dict[int, int]:
    """Return the position of each replica's last frame."""
    replicas = frames.column(REPLICA).tolist() if frames.size else []
    return {replica: place for place, replica in enumerate(replicas)}


def _same_structures(a: Batch, b: Batch) -> bool:
    return torch.equal(a.counts(), b.counts()) and all(
        torch.allclose(ours.double(), theirs.double(), atol=1e-4, equal_nan=True)
        for ours, theirs in zip(_defining_fields(a), _defining_fields(b), strict=True)
    )


def _defining_fields(batch: Batch) -> list[Tensor]:
    """Return all that a run takes from its structures, with defaults for what they lack."""
    pbc = periodic_axes(batch)
    no_cell = torch.zeros(batch.size, 3, 3, dtype=torch.float64, device=batch.device)
    periodic_cell = batch.column_or(CELL, no_cell) * pbc.unsqueeze(2)
    atoms = [batch.column(NUMBERS), batch.column(POSITIONS), masses_of(batch)]
    return [*atoms, fixed_coordinates(batch), pbc, periodic_cell, electronic_states(batch)]


def _append_extxyz(path: Path, chunks: list[Batch]) -> None:
    try:
        with tempfile.TemporaryDirectory() as folder:
            block = Path(folder) / path.name
            write_chunks(block, chunks)
            size = path.stat().st_size
            try:
                with open(block, "rb") as source, open(path, "ab") as file:
                    shutil.copyfileobj(source, file, 2**26)
                    file.flush()
                    os.fsync(file.fileno())
            except BaseException:
                os.truncate(path, size)  # Half a frame would spoil the file.
                raise
    except OSError as error:
        raise WriteError(f"Cannot write {path}: {error.strerror or error}.") from error
