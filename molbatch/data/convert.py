"""`convert` streams files to a store or another format, in bounded memory and on many workers."""

from __future__ import annotations

import dataclasses
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import molbatch
from molbatch.data.sources import provenance_of
from molbatch.data.workers import Map, check_workers, start_workers
from molbatch.errors import Interrupted, MolbatchError
from molbatch.io.formats import format_of_filename, format_to_write
from molbatch.io.formats.sdf import SDF
from molbatch.io.formats.smiles import listed_smiles
from molbatch.io.read import Piece, conclude, find_pieces, plan_pieces, read_piece
from molbatch.io.report import ReadReport
from molbatch.io.streams import list_column, table_names
from molbatch.io.write import write_chunks
from molbatch.options import ConvertOptions, ReadKeywords, ReadOptions
from molbatch.paths import TEMPORARY_PREFIX, PathLike, paths_in, replacing
from molbatch.progress import Progress
from molbatch.ragged import Batch
from molbatch.store import Store, is_store
from molbatch.store.manifest import MANIFEST, digest
from molbatch.store.parts import Written, is_whole, write_parts
from molbatch.store.writer import change_store


@dataclasses.dataclass
class _Job:
    """What a conversion reads, who does the work, and how far it has come."""

    sources: list[PathLike]
    options: ReadOptions
    workers: int
    scheduler: str | None
    progress: Progress
    molecules: int = 0

    def count(self, molecules: int) -> None:
        """Add to the number of molecules that is shown beside the bar."""
        self.molecules += molecules
        self.progress.advance(0, f"{self.molecules:,} molecules")


class _StagedPiece(NamedTuple):
    """The parts that one piece left in the staging folder, and the report on reading it."""

    parts: list[Written]
    report: ReadReport


def convert(
    source: PathLike | Sequence[PathLike],
    destination: PathLike,
    *,
    to: str | None = None,
    overwrite: bool = False,
    append: bool = False,
    workers: int = ConvertOptions.workers,
    scheduler: str | None = None,
    progress: bool = False,
    **options: Unpack[ReadKeywords],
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
    reading, sources = ReadOptions.of(**options), paths_in(list_column(source))
    target = Path(destination).expanduser()
    if sources is None:
        raise MolbatchError("convert reads files. For molecules in memory, use mb.write.")
    workers = check_workers(workers, scheduler)
    if to is None and (is_store(target) or not target.suffix):
        to = "store"
    else:
        to = format_to_write(target, to).name
    if append and to != "store":
        raise MolbatchError(f"Only a store can be appended to, and {target} is {to}.")
    with Progress(progress, transient=True) as bar:
        job = _Job(sources, reading, workers, scheduler, bar)
        if to == "store":
            return _convert_to_store(job, target, overwrite, append)
        report = ReadReport()
        write_chunks(target, _read_in_order(job, target, report), format=to, overwrite=overwrite)
        return report


def _read_in_order(job: _Job, target: Path, report: ReadReport) -> Iterator[Batch]:
    """Yield the sources' molecules in order, for a format other than a store."""
    if job.workers == 1 and job.scheduler is None:
        account = ReadReport()
        pieces = _plan(job, target, map)
        job.progress.start("Converting", len(pieces))
        for piece in pieces:
            yield from _count_molecules(read_piece(piece, job.options, account), job.count)
            job.progress.advance()
        conclude(account, job.options, report)
        return
    # Workers hand their molecules over through a store, so that none piles up in memory.
    with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=target.parent) as scratch:
        report.merge(_convert_to_store(job, Path(scratch), False, False, besides=target))
        store = Store(scratch)
        job.progress.start("Writing", len(store))
        for chunk in store.chunks():
            yield chunk
            job.progress.advance(chunk.size)


def _convert_to_store(
    job: _Job, target: Path, overwrite: bool, append: bool, besides: Path | None = None
) -> ReadReport:
    """Write the store `target`. The path `besides`, by default that store, is never read."""
    besides = besides or target
    with (
        change_store(
            target, overwrite=overwrite, append=append, job=_job_digest(job, besides)
        ) as change,
        start_workers(job.workers, job.scheduler) as map_pieces,
    ):
        pieces = _plan(job, besides, map_pieces)
        tasks = [(f"{n:08d}-{digest(repr(piece))[:12]}", piece) for n, piece in enumerate(pieces)]
        earlier = {name: done for name, _ in tasks if (done := _find_staged(change.staging, name))}
        job.progress.start("Resuming" if earlier else "Converting", len(tasks))
        count = job.count if map_pieces is map else None
        work = partial(_convert_piece, change.staging, job.options, count)
        results = map_pieces(work, [task for task in tasks if task[0] not in earlier])
        account, report = ReadReport(), ReadReport()
        staged: list[Written] = []
        for name, _ in tasks:
            done = earlier.get(name) or next(results)
            account.merge(done.report)
            staged += done.parts
            job.progress.advance()
            job.count(account.molecules - job.molecules)
        conclude(account, job.options, report)
        provenance = provenance_of(job.sources, job.options)
        change.commit(staged, {**provenance, "report": report.to_dict()})
    return report


def _plan(job: _Job, target: Path, map_pieces: Map) -> list[Piece]:
    """Make the first pass, which cuts the sources into pieces and fixes each field's type."""

    def map_with_progress(function: Callable[[Piece], Any], pieces: list[Piece]) -> Iterator[Any]:
        job.progress.start("Checking", len(pieces))
        for result in map_pieces(function, pieces):
            yield result
            job.progress.advance()

    job.progress.start("Listing", None)
    return plan_pieces(_sources_without(job, target), job.options, map_with_progress)


def _sources_without(job: _Job, target: Path) -> list[PathLike]:
    """Return the sources, without a destination that merely lies in a source's folder or glob."""
    if listed_smiles(job.sources, job.options):
        return job.sources
    # A cluster's workers have working folders of their own.
    sources = job.sources
    if job.scheduler:
        sources = [Path(path).expanduser().absolute() for path in sources]
    resolved = target.resolve()
    if any(Path(source).expanduser().resolve() == resolved for source in sources):
        return sources
    found = _list_files(sources, job.options)
    others = [path for path in found if path.name != target.name or path.resolve() != resolved]
    if not others:
        raise MolbatchError(f"There is nothing to convert but the destination {target} itself.")
    return sources if len(others) == len(found) else [*others]


def _list_files(sources: list[PathLike], options: ReadOptions) -> list[Path]:
    pieces = find_pieces(sources, options, ReadReport(), cut=False)
    return [path for piece in pieces for path in piece.paths]


def _job_digest(job: _Job, target: Path) -> str:
    """Return a digest of all that the result depends on. Only a run with the same is resumed."""
    files = []
    for path in _list_files(_sources_without(job, target), job.options):
        # The table beside an SDF file holds its labels.
        may_have_table = job.options.format or format_of_filename(path.name) is SDF
        tables = table_names(str(path)) if may_have_table else []
        for file in (path / MANIFEST if path.is_dir() else path, *map(Path, tables)):
            with suppress(OSError):
                status = file.stat()
                files.append((os.path.abspath(file), status.st_size, status.st_mtime_ns))
    return digest([molbatch.__version__, job.options.to_dict(), files])[:16]


def _convert_piece(
    staging: Path,
    options: ReadOptions,
    count: Callable[[int], None] | None,
    task: tuple[str, Piece],
) -> _StagedPiece:
    """Write one piece's parts to the staging folder, and last a record that it is done."""
    name, piece = task
    if not staging.is_dir():
        raise Interrupted(f"A worker cannot see {staging}. Workers must share the file system.")
    report = ReadReport()
    parts = write_parts(staging, name, _count_molecules(read_piece(piece, options, report), count))
    with replacing(staging / f"{name}.json") as temporary:
        record = {"parts": [part.to_dict() for part in parts], "report": report.to_dict()}
        temporary.write_text(json.dumps(record))
    return _StagedPiece(parts, report)


def _find_staged(staging: Path, name: str) -> _StagedPiece | None:
    """Return what an earlier run made of a piece, if all of it is still there."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((staging / f"{name}.json").read_text())
        parts = [Written.from_dict(part) for part in record["parts"]]
        if all(is_whole(staging, written.part) for written in parts):
            return _StagedPiece(parts, ReadReport.from_dict(record["report"]))
    return None


def _count_molecules(
    chunks: Iterable[Batch], count: Callable[[int], None] | None
) -> Iterator[Batch]:
    for chunk in chunks:
        yield chunk
        if count is not None:
            count(chunk.size)
