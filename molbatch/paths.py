"""Users' paths, and writing a file so that a crash leaves either the old one or the new one."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from molbatch.errors import MolbatchError

PathLike: TypeAlias = str | os.PathLike[str]

TEMPORARY_PREFIX = ".tmp-"


@contextmanager
def replacing(path: PathLike, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path with the same suffixes, which becomes `path` if the block succeeds."""
    path = Path(path).expanduser()
    target = Path(os.path.realpath(path))  # Write through a link, not over it.
    _require_free(path, overwrite)
    temporary = target.with_name(f"{TEMPORARY_PREFIX}{os.urandom(4).hex()}-{target.name[-100:]}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        _require_free(path, overwrite)
        if target.exists():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except OSError as error:
        raise WriteError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


class WriteError(MolbatchError):
    """The file system refused: the disk is full, or the folder is read-only."""


def _require_free(path: Path, overwrite: bool) -> None:
    if path.is_dir():
        raise MolbatchError(f"{path} is a folder. Give the name of a file.")
    if path.exists() and not path.is_file():
        raise MolbatchError(f"{path} is not a regular file. Give the name of one.")
    if path.exists() and not overwrite:
        raise MolbatchError(
            f"{path} exists already. Choose another name, or pass overwrite=True (--overwrite)."
        )


def as_path(value: object, what: str) -> Path:
    """Return a user's path with `~` expanded, so that checks, reads and writes mean one file."""
    if not isinstance(value, str | os.PathLike):
        raise MolbatchError(f"{what} must be given as one path, not as a {type(value).__name__}.")
    return Path(os.path.expanduser(value))


def paths_in(source: object) -> list[PathLike] | None:
    """Return the paths that a source names, or None if it is molecules."""
    items = list(source) if isinstance(source, list | tuple) else [source]
    paths = [item for item in items if isinstance(item, str | os.PathLike)]
    return paths if paths and len(paths) == len(items) else None
