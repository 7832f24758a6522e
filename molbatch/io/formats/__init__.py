"""The file formats. To add one, add a module to this folder that defines a `Format`.

Every module here is imported when a format is first looked up. So each one imports slow libraries,
such as RDKit, h5py and numba, only inside the functions that need them.
"""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

from molbatch.errors import MolbatchError
from molbatch.io.records import NO_UNITS, Dialect, Record, Records
from molbatch.io.streams import COMPRESSORS, Entry, bare_name
from molbatch.keys import Key
from molbatch.options import ReadOptions
from molbatch.paths import PathLike
from molbatch.ragged import Batch


@dataclass(frozen=True, eq=False, kw_only=True)
class Format:
    """A file format: how to recognise, read and write it. Only `names` and `read` are required.

    Attributes:
        names: What `format=` accepts when reading, in lower case. Messages use the first.
        suffixes: The endings of its files' names, in lower case and without the dot.
        prefixes: The beginnings of its files' names, as in "OUTCAR". A known suffix comes first.
        sniff: Tells it from a file's name and first line of text, if no suffix or prefix is known.
        is_folder: Tells whether a folder is one whole source in this format.
        claims: Tells whether it takes a file whatever its suffix, by what lies beside the file.
        owner: Gives the file with which a side file is read, or None for any other file.
        delegates: Tells whether another library reads a format of this name for it. Such a format
            also takes the files that no other recognises, and gives way to any other.
        read: Yields the records of a file. Its last argument is a span from `cut`, or else None.
        read_together: Parses the (name, text) of many small files at the cost of one large file.
        cut: Divides a file into picklable spans for workers, or gives none to leave it whole.
        cost: How many times longer a byte takes to read than a byte of xyz.
        units: The units that the reader's numbers are in, for records without a dialect of their
            own. A user's option overrides `energy_unit` and `length_unit`, but never `stated`.
        is_standard: Whether `read` may yield finished batches, in molbatch's own keys and units.
        written_as: The names and suffixes that choose it when writing.
        render: Returns one molecule as text, given its fields' units. Text can be compressed.
        write: Writes chunks to a path, all or nothing, and counts the molecules. It takes the
            keyword `overwrite`. A format that is not text gives this in place of `render`.
    """

    names: tuple[str, ...]
    suffixes: tuple[str, ...] = ()
    prefixes: tuple[str, ...] = ()
    sniff: Callable[[str, str], bool] | None = None
    is_folder: Callable[[Path], bool] | None = None
    claims: Callable[[Entry], bool] | None = None
    owner: Callable[[Path], Path | None] | None = None
    delegates: Callable[[str], bool] | None = None

    read: Callable[[Entry, ReadOptions, Any], Iterator[Records | Batch]]
    read_together: Callable[[list[tuple[str, bytes]], ReadOptions], Records] | None = None
    cut: Callable[[Entry, ReadOptions], Sequence[object]] | None = None
    cost: int = 30
    units: Dialect = NO_UNITS
    is_standard: bool = False

    written_as: tuple[str, ...] = ()
    render: Callable[[Record, Mapping[Key, str]], str] | None = None
    write: Callable[..., int] | None = None

    @property
    def name(self) -> str:
        return self.names[0]


def all_formats() -> tuple[Format, ...]:
    """Return the formats of all modules in this package. Those that delegate come last."""
    return _import_formats(tuple(__path__))


@cache
def _import_formats(folders: tuple[str, ...]) -> tuple[Format, ...]:
    modules = [import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(folders)]
    formats = [x for module in modules for x in vars(module).values() if isinstance(x, Format)]
    return tuple(sorted(dict.fromkeys(formats), key=lambda x: x.delegates is not None))


def look_up_format(name: str) -> Format:
    """Return the format that a user's `format=` asks to read."""
    name = normalize_name(name)
    for format in all_formats():
        if name in format.names or (format.delegates and format.delegates(name)):
            return format
    own = sorted(format.name for format in all_formats() if not format.delegates)
    raise MolbatchError(
        f"There is no format {name!r}. The formats are {', '.join(own)}, and any that ase.io "
        "reads, such as traj, cif or vasp-out."
    )


def normalize_name(name: str) -> str:
    """Return a format's name as `Format.names` spells it, so that ".XYZ" means "xyz"."""
    return name.lower().lstrip(".")


def format_of_filename(name: str) -> Format | None:
    """Return the format that a file's name shows, whether or not the file is compressed."""
    base = os.path.basename(bare_name(name))
    suffix, formats = os.path.splitext(base)[1][1:].lower(), all_formats()
    for format in formats:
        if suffix in format.suffixes:
            return format
    return next((format for format in formats if base.startswith(format.prefixes)), None)


def format_of_folder(path: Path) -> Format | None:
    """Return the format of a folder that is one source, or None for a folder of separate files."""
    return next((x for x in all_formats() if x.is_folder and x.is_folder(path)), None)


def owner_of(path: Path) -> Path | None:
    """Return the file with which a side file, such as CP2K's forces, is read."""
    return next(filter(None, (x.owner(path) for x in all_formats() if x.owner)), None)


def format_to_read(entry: Entry, options: ReadOptions) -> Format:
    """Return a file's format: the user's choice, else by its name, else by its first line."""
    if options.format:
        return look_up_format(options.format)
    claimant = next((x for x in all_formats() if x.claims and x.claims(entry)), None)
    if format := claimant or format_of_filename(entry.name):
        return format
    if entry.path is not None:  # A member of an archive may open only once.
        first = next(filter(None, map(str.strip, islice(entry.lines(), 100))), "")
        for format in all_formats():
            if format.sniff and format.sniff(entry.name, first):
                return format
    return next(format for format in all_formats() if format.delegates)


def format_to_write(destination: PathLike, name: str | None = None) -> Format:
    """Return the format to write: the one of that name, else by the destination's suffix."""
    wanted = (name or os.path.splitext(bare_name(str(Path(destination))))[1][1:]).lower()
    writable = [format for format in all_formats() if format.written_as]
    format = next((format for format in writable if wanted in format.written_as), None)
    if format is None:
        endings = _enumerate((f".{format.written_as[0]}" for format in writable), "or")
        raise MolbatchError(
            f"Cannot tell how to write {destination}{f' as {name!r}' if name else ''}. End its "
            f"name in {endings}."
        )
    if (suffix := Path(destination).suffix).lower() in COMPRESSORS and not format.render:
        texts = _enumerate((format.name for format in writable if format.render), "and")
        raise MolbatchError(f"{destination}: only {texts} can be compressed. Drop {suffix}.")
    return format


def _enumerate(words: Iterable[str], conjunction: str) -> str:
    *others, last = sorted(words)
    return f"{', '.join(others)} {conjunction} {last}"
