"""Converting files to a store or another format, in bounded memory and on any number of workers."""

from __future__ import annotations

import dataclasses
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import molbatch
from molbatch.data.origins import provenance_of
from molbatch.data.progress import Progress, showing_progress
from molbatch.data.workers import Map, working
from molbatch.errors import MolbatchError
from molbatch.io.read import conclude, plan_pieces, read_piece
from molbatch.io.report import ReadReport
from molbatch.io.tasks import Piece, find_pieces
from molbatch.io.write import format_of, write_chunks
from molbatch.options import ReadOptions
from molbatch.paths import TEMPORARY_PREFIX, paths_in, replacing
from molbatch.ragged import Batch
from molbatch.store import Store, is_store
from molbatch.store.manifest import MANIFEST, digest
from molbatch.store.parts import Written, is_whole, write_parts
from molbatch.store.writer import Interrupted, changing


class Job(NamedTuple):
    """What to read, and who does it."""

    sources: list[Any]
    options: ReadOptions
    workers: int
    scheduler: str | None
    progress: Progress


class Done(NamedTuple):
    """What one piece left in the staging folder."""

    parts: list[Written]
    report: ReadReport


def convert(
    source: Any,
    destination: str | os.PathLike[str],
    *,
    to: str | None = None,
    overwrite: bool = False,
    append: bool = False,
    workers: int = 1,
    scheduler: str | None = None,
    progress: bool = False,
    **options: Any,
) -> ReadReport:
    """Stream files into a store, or into any format that `mb.write` knows.

    The result does not depend on the workers. A conversion to a store that was stopped resumes
    when it is run again.

    Args:
        source: Files, as for `mb.read`.
        destination: What to write. Its suffix gives the format, unless `to` does.
        to: The format to write.
        overwrite: Replace the destination if it exists.
        append: Add to the store if it exists.
        workers: Processes that share the work.
        scheduler: The address of a Dask scheduler whose workers see the same files.
        progress: Show a progress bar.
        **options: The reading options of `mb.read`.
    """
    reading, sources = ReadOptions.of(**options), paths_in(source)
    target = Path(destination).expanduser()
    if sources is None:
        raise MolbatchError("convert reads files. For molecules in memory, use mb.write.")
    if workers < 1 or (scheduler is not None and workers != 1):
        raise MolbatchError("Give either workers (--workers), 1 or more, or a scheduler.")
    to = (
        "store" if to is None and (is_store(target) or not target.suffix) else format_of(target, to)
    )
    if append and to != "store":
        raise MolbatchError(f"Only a store can be appended to, and {target} is {to}.")
    with showing_progress(progress) as shown:
        job = Job(sources, reading, workers, scheduler, shown)
        if to == "store":
            return _to_store(job, target, overwrite, append)
        report = ReadReport()
        write_chunks(target, _chunks(job, target, report), format=to, overwrite=overwrite)
        return report


def _chunks(job: Job, target: Path, report: ReadReport) -> Iterator[Batch]:
    if job.workers == 1 and job.scheduler is None:
        account = ReadReport()
        pieces = _plan(job, target, map)
        job.progress.start("Converting", len(pieces))
        for piece in pieces:
            yield from _counted(read_piece(piece, job.options, account), job.progress.count)
            job.progress.advance()
        conclude(account, job.options, report)
        return
    # Workers hand their molecules over through a store, so that none piles up in memory.
    with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=target.parent) as scratch:
        report.merge(_to_store(job, Path(scratch), False, False, besides=target))
        store = Store(scratch)
        job.progress.start("Writing", len(store))
        for chunk in store.chunks():
            yield chunk
            job.progress.advance(chunk.size)


def _to_store(
    job: Job, target: Path, overwrite: bool, append: bool, besides: Path | None = None
) -> ReadReport:
    besides = besides or target
    with (
        changing(target, overwrite=overwrite, append=append, job=_identity(job, besides)) as change,
        working(job.workers, job.scheduler) as spread,
    ):
        pieces = _plan(job, besides, spread)
        tasks = [(f"{n:08d}-{digest(repr(piece))[:12]}", piece) for n, piece in enumerate(pieces)]
        earlier = {name: done for name, _ in tasks if (done := _recall(change.staging, name))}
        job.progress.start("Resuming" if earlier else "Converting", len(tasks))
        count = job.progress.count if spread is map else None
        work = partial(_convert_piece, change.staging, job.options, count)
        results = spread(work, [task for task in tasks if task[0] not in earlier])
        account, report = ReadReport(), ReadReport()
        staged: list[Written] = []
        for name, _ in tasks:
            done = earlier.get(name) or next(results)
            account.merge(done.report)
            staged += done.parts
            job.progress.advance()
            job.progress.count(account.molecules - job.progress.molecules)
        conclude(account, job.options, report)
        provenance = provenance_of(job.sources, job.options)
        change.commit(staged, {**provenance, "report": report.to_dict()})
    return report


def _plan(job: Job, target: Path, spread: Map) -> list[Piece]:
    def watched(function: Callable[[Piece], Any], pieces: list[Piece]) -> Iterator[Any]:
        job.progress.start("Checking", len(pieces))
        for result in spread(function, pieces):
            yield result
            job.progress.advance()

    job.progress.start("Listing", None)
    return plan_pieces(_files(job, target), job.options, watched)


def _files(job: Job, target: Path) -> list[Any]:
    """The sources, without a destination that merely lies in a source's folder or glob."""
    # A cluster's workers have working folders of their own.
    sources = (
        [Path(path).expanduser().absolute() for path in job.sources]
        if job.scheduler
        else job.sources
    )
    resolved = target.resolve()
    if any(Path(source).expanduser().resolve() == resolved for source in sources):
        return sources
    found = _paths(sources, job.options)
    others = [path for path in found if path.name != target.name or path.resolve() != resolved]
    if not others:
        raise MolbatchError(f"There is nothing to convert but the destination {target} itself.")
    return sources if len(others) == len(found) else others


def _paths(sources: list[Any], options: ReadOptions) -> list[Path]:
    pieces = find_pieces(sources, options, ReadReport(), cut=False)
    return [path for piece in pieces for path in piece.paths]


def _identity(job: Job, target: Path) -> str:
    """A digest of all that the result depends on. Only a run with the same one is resumed."""
    files = []
    for path in _paths(_files(job, target), job.options):
        # The table beside an SDF file holds its labels.
        for file in (
            path / MANIFEST if path.is_dir() else path,
            path.with_name(path.name + ".csv"),
        ):
            with suppress(OSError):
                status = file.stat()
                files.append((os.path.abspath(file), status.st_size, status.st_mtime_ns))
    return digest([molbatch.__version__, dataclasses.asdict(job.options), files])[:16]


def _convert_piece(
    staging: Path,
    options: ReadOptions,
    count: Callable[[int], None] | None,
    task: tuple[str, Piece],
) -> Done:
    name, piece = task
    if not staging.is_dir():
        raise Interrupted(f"A worker cannot see {staging}. Workers must share the file system.")
    report = ReadReport()
    parts = write_parts(staging, name, _counted(read_piece(piece, options, report), count))
    with replacing(staging / f"{name}.json") as temporary:
        record = {"parts": [part.to_dict() for part in parts], "report": report.to_dict()}
        temporary.write_text(json.dumps(record))
    return Done(parts, report)


def _recall(staging: Path, name: str) -> Done | None:
    """What an earlier run made of a piece, if all of it is still there."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((staging / f"{name}.json").read_text())
        parts = [Written.from_dict(part) for part in record["parts"]]
        if all(is_whole(staging, written.part) for written in parts):
            return Done(parts, ReadReport.from_dict(record["report"]))
    return None


def _counted(chunks: Iterable[Batch], count: Callable[[int], None] | None) -> Iterator[Batch]:
    for chunk in chunks:
        yield chunk
        if count is not None:
            count(chunk.size)
