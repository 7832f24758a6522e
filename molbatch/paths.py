"""Users' paths, and writing a file so that a crash leaves either the old one or the new one."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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
    require_no_other_writer(path)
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


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Keep other processes and threads from writing `path` during the block, or raise at once.

    The system drops the lock when its process dies, so a killed run never blocks the next.
    """
    from filelock import FileLock, Timeout  # It is slow to import.

    file = _lock_file(path)
    # One object a path, so that the thread that holds the lock may take it again.
    lock = FileLock(file, timeout=0, is_singleton=True)
    with ExitStack() as stack:
        try:
            for folder in reversed(file.parents):
                if not folder.exists():
                    folder.mkdir(exist_ok=True)
                    stack.callback(_remove_if_possible, folder)
            stack.enter_context(lock)
        except Timeout:
            raise MolbatchError(
                f"Another run is writing {path}. Wait until it has ended, stop it, or choose "
                "another name."
            ) from None
        except OSError as error:
            raise WriteError(f"Cannot write {path}: {error.strerror or error}.") from error
        if lock.lock_counter == 1:
            stack.callback(_remove_if_possible, file)
        yield


def require_no_other_writer(path: Path) -> None:
    """Refuse to write where another run is the `sole_writer`."""
    if os.path.exists(_lock_file(path)):
        with sole_writer(path):
            pass


def _lock_file(path: Path) -> Path:
    target = Path(os.path.realpath(path))
    return target.parent / f".{target.name[-100:]}.lock"


def _remove_if_possible(path: Path) -> None:
    """Remove a file, or a folder that is empty."""
    with suppress(OSError):
        path.rmdir() if path.is_dir() else path.unlink()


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
