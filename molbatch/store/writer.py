"""Changing a store: parts are staged aside, and count only once the manifest names them."""

from __future__ import annotations

import json
import os
import secrets
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from molbatch.errors import Interrupted, MolbatchError, MolbatchWarning
from molbatch.paths import TEMPORARY_PREFIX, PathLike, WriteError, require_no_other_writer
from molbatch.ragged import Batch, show_key
from molbatch.ragged.schema import Schema
from molbatch.store.manifest import (
    CACHE,
    LOCK,
    MANIFEST,
    PART_NAME,
    STAGING,
    Manifest,
    Part,
    digest,
    is_store,
)
from molbatch.store.parts import Written, merge_small, read_part, write_part, write_parts

_RESUMABLE = "job-"
# The job whose staged work is too dear to discard unasked.
LABELLING = "labelling"


def write_store(
    path: PathLike,
    chunks: Iterable[Batch],
    *,
    overwrite: bool = False,
    append: bool = False,
    provenance: Mapping[str, object] | None = None,
) -> int:
    """Write batches to a store, all or nothing, and return the number of molecules written.

    `provenance` holds JSON values for the manifest's history, and is read after the last chunk.
    """
    with change_store(path, overwrite=overwrite, append=append) as change:
        return change.commit(write_parts(change.staging, "chunks", chunks), provenance or {})


class Change:
    """One write to a store whose lock is held. Parts go to `staging` first."""

    def __init__(self, folder: Path, staging: Path, base: Manifest | None) -> None:
        self.folder, self.staging, self.base = folder, staging, base

    def commit(self, staged: Sequence[Written], provenance: Mapping[str, object]) -> int:
        """Add the staged parts by one rename of the manifest, and return how many molecules."""
        base, staged = self.base or Manifest(Schema()), merge_small(self.staging, staged)
        sources = [(self.folder, Written(part, base.schema)) for part in base.parts]
        sources += [(self.staging, written) for written in staged]
        schema = Schema.union(written.schema for _, written in sources)
        for own in (base.schema, *(written.schema for written in staged)):
            _require_same_meaning(own, schema)
        placed = [self._conform_part(n, *source, schema) for n, source in enumerate(sources)]
        parts = []
        for index, (folder, part) in enumerate(placed):
            # Named by content, a part never replaces another that the old manifest needs.
            parts.append(part._replace(file=f"part-{index:08d}-{part.xxh128[:12]}.arrow"))
            if folder == self.staging:
                os.replace(folder / part.file, self.folder / parts[-1].file)
        added = sum(written.part.molecules for written in staged)
        content = digest([written.part.xxh128 for written in staged])
        entry = json.loads(
            json.dumps({"molecules": added, "digest": content, **provenance}, default=str)
        )
        _sync(self.folder)
        Manifest(schema, tuple(parts), (*base.history, entry)).save(self.folder)
        _sync(self.folder)
        _remove_unlisted(self.folder, parts)
        shutil.rmtree(self.folder / CACHE, ignore_errors=True)
        return added

    def _conform_part(
        self, index: int, folder: Path, written: Written, schema: Schema
    ) -> tuple[Path, Part]:
        """Give every part the same columns: other tools take the first part's for all."""
        own = written.schema
        if own.fields == schema.fields and set(own.levels) == set(schema.levels):
            return folder, written.part
        path = self.staging / f"conformed-{index:08d}.arrow"
        return self.staging, write_part(path, read_part(folder, written), schema).part


def _require_same_meaning(old: Schema, new: Schema) -> None:
    """Refuse a joint schema whose declarations would change what some parts' fields mean."""
    for key in old.fields:
        was_index = key[0] in old.levels and old.meta.is_index(key)
        is_redirected = was_index and old.meta.index_level(key) != new.meta.index_level(key)
        if is_redirected or old.meta.is_square(key[0]) != new.meta.is_square(key[0]):
            raise MolbatchError(
                f"The field {show_key(key)} is declared as a matrix or an index in one way for "
                "some molecules and in another for the rest. Rename it in one of the two."
            )


@contextmanager
def change_store(
    path: PathLike, *, overwrite: bool, append: bool, job: str | None = None
) -> Iterator[Change]:
    """Lock a store for one write. With `job`, what an interrupted run of it staged is kept."""
    folder = Path(path).expanduser().absolute()
    if overwrite and append:
        raise MolbatchError("Choose one of overwrite and append, not both.")
    require_no_other_writer(folder)
    _require_store_or_nothing(folder)
    created = not folder.exists()
    with ExitStack() as stack:
        _lock(folder, stack)
        existing = (folder / MANIFEST).exists() or (
            is_store(folder) and not (folder / STAGING).exists()
        )
        if existing and not (overwrite or append):
            raise MolbatchError(
                f"The store {folder} exists already. Pass overwrite=True (--overwrite) to replace "
                "it, or add to it with Dataset.append (--append)."
            )
        if (folder / STAGING / (_RESUMABLE + LABELLING)).exists() and not (
            overwrite or job == LABELLING
        ):
            raise MolbatchError(
                f"{folder} holds an unfinished labelling. Run that again to resume it, or discard "
                "it with overwrite=True (--overwrite)."
            )
        base = Manifest.load(folder) if existing and append else None
        name = _RESUMABLE + job if job else f"once-{secrets.token_hex(8)}"
        try:
            yield Change(folder, _prepare_staging(folder, name), base)
        except BaseException as error:
            refused = isinstance(error, OSError | WriteError)
            bad_input = isinstance(error, MolbatchError) and not isinstance(error, Interrupted)
            if job is None or (bad_input and not refused):
                _discard(folder, created)
            if not refused:
                raise
            cause = error if isinstance(error, WriteError) else f"Cannot write {folder}: {error}."
            way_out = " Mend that and run the same command again to resume." if job else ""
            raise WriteError(f"{cause}{way_out}") from error
        shutil.rmtree(folder / STAGING, ignore_errors=True)


def _require_store_or_nothing(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise MolbatchError(f"{folder} is a file, and a store is a folder. Choose another name.")
    if folder.exists() and not is_store(folder) and set(os.listdir(folder)) - {LOCK}:
        raise MolbatchError(
            f"{folder} is a folder with other files in it, which molbatch never replaces. Choose "
            "another name."
        )


def _lock(folder: Path, stack: ExitStack) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(FileLock(folder / LOCK, timeout=0))
    except Timeout as error:
        raise MolbatchError(
            f"Another process is writing to the store {folder}. Try again when it has finished."
        ) from error
    except OSError as error:
        raise WriteError(f"Cannot write {folder}: {error.strerror or error}.") from error


def _prepare_staging(folder: Path, name: str) -> Path:
    staging = folder / STAGING / name
    staging.mkdir(parents=True, exist_ok=True)
    for other in staging.parent.iterdir():
        if other != staging:
            if other.name.startswith(_RESUMABLE):
                warnings.warn(
                    f"An unfinished conversion to {folder} had other sources or options, so it "
                    "cannot be resumed and is discarded.",
                    MolbatchWarning,
                    stacklevel=2,
                )
            shutil.rmtree(other, ignore_errors=True)
    return staging


def _discard(folder: Path, created: bool) -> None:
    with suppress(OSError, MolbatchError):
        # A commit that failed half-way has moved parts in that no manifest names.
        if (folder / MANIFEST).exists():
            _remove_unlisted(folder, Manifest.load(folder).parts)
        elif created:
            shutil.rmtree(folder)
    shutil.rmtree(folder / STAGING, ignore_errors=True)


def _remove_unlisted(folder: Path, parts: Sequence[Part]) -> None:
    listed = {part.file for part in parts}
    for name in set(os.listdir(folder)) - listed:
        if PART_NAME.fullmatch(name) or (name.startswith(TEMPORARY_PREFIX) and MANIFEST in name):
            with suppress(OSError):
                (folder / name).unlink()


def _sync(folder: Path) -> None:
    """Make the renames so far outlast a power cut, where the system allows it."""
    with suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
