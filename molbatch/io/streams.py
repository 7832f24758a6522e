"""Turning what a user names into streams of bytes: globs, compression and archives."""

from __future__ import annotations

import bz2
import codecs
import dataclasses
import glob
import gzip
import io
import lzma
import os
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import IO, Any, TypeAlias, TypeVar

import numpy as np

from molbatch.errors import MolbatchError
from molbatch.io.decoding import decode
from molbatch.io.report import Place, ReadReport
from molbatch.options import spell_option
from molbatch.paths import PathLike

Paths: TypeAlias = PathLike | Sequence[PathLike]
"""A file, archive, folder, glob or store, or a list of them."""
_Source = TypeVar("_Source")

# These limits are far above real use. Past them, a file is refused before it exhausts the memory.
MAX_LINE_BYTES = 16 << 20
MAX_RECORD_BYTES = 2 << 30  # This holds for one record of a text file, and for one array.
FREELY_UNPACKED_BYTES = 1 << 30
MAX_UNPACKED_RATIO = 200  # Real data unpacks to between 3 and 10 times its size.

_NAMED_ENCODINGS = 10  # A source may have a million files that are not UTF-8.

COMPRESSORS: dict[str, ModuleType] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
_MAGIC: dict[bytes, ModuleType] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ\x00": lzma}
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)
_ARCHIVE = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)


@dataclass
class Entry:
    """A file, or a member of an archive. A member of a tar archive opens only once.

    Attributes:
        name: How messages call it.
        size: Its bytes before any decompression of its own.
        raw: Opens those bytes.
        path: Where it lies, unless it is a member.
        table: Finds the table of labels that lies beside it.
        encoding: The encoding that the user gave.
        report: Where to say what reading it has shown.
        encodings: The encodings that its text has been read in so far.
    """

    name: str
    size: int
    raw: Callable[[], IO[bytes]]
    path: Path | None = None
    table: Callable[[], Entry | None] = lambda: None
    encoding: str | None = None
    report: ReadReport = field(default_factory=ReadReport)
    encodings: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, path: Path) -> Entry:
        def table() -> Entry | None:
            beside = (Path(name) for name in table_names(str(path)))
            return next((cls.of(other) for other in beside if other.is_file()), None)

        return cls(str(path), path.stat().st_size, lambda: path.open("rb"), path, table)

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader[_GuardedStream]]:
        """Open the decompressed bytes."""
        try:
            raw = self.raw()
        except (*_DAMAGE, RuntimeError) as error:
            raise MolbatchError(f"Cannot open {self.name}: {error}.") from error
        with raw:
            stream = io.BufferedReader(_GuardedStream(raw, self.name, None))
            if module := _find_compressor(stream.peek(6)):
                most = most_unpacked(self.size)
                stream = io.BufferedReader(_GuardedStream(module.open(stream), self.name, most))
            yield stream

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """Yield a path to the decompressed bytes, for libraries that must seek."""
        if self.path and self.is_plain():
            yield self.path
            return
        with tempfile.TemporaryDirectory(prefix="molbatch-") as folder:
            path = Path(folder, PurePosixPath(bare_name(self.name)).name)
            with self.open() as stream, path.open("wb") as copy:
                shutil.copyfileobj(stream, copy)
            yield path

    @contextmanager
    def text_on_disk(self) -> Iterator[Path]:
        """Yield a path to a copy of the text in UTF-8, for libraries that open files themselves."""
        with tempfile.TemporaryDirectory(prefix="molbatch-") as folder:
            path = Path(folder, PurePosixPath(bare_name(self.name)).name)
            with path.open("wb") as copy:
                copy.writelines(self.blocks(1 << 20))
            yield path

    @contextmanager
    def reopenable(self) -> Iterator[Entry]:
        """Yield the same entry in a form that a reader can go through more than once."""
        if self.path:
            yield self
            return
        with self.on_disk() as path:
            yield dataclasses.replace(self, size=path.stat().st_size, raw=lambda: path.open("rb"))

    def is_plain(self) -> bool:
        """Return whether this is an uncompressed file of its own."""
        if self.path is None:
            return False
        with self.open(), self.raw() as raw:
            return _find_compressor(raw.read(6)) is None

    def blocks(self, size: int) -> Iterator[bytes]:
        """Yield the text in blocks of about `size` bytes, as UTF-8 with LF or CRLF endings."""
        settled, only_cr, blank = self.encoding and codecs.lookup(self.encoding).name, None, 0
        with self.open() as stream:
            while stream.peek(1):
                block, encoding = _read_characters(stream, min(size, 8 * self.size + 4)), "utf-8"
                # ASCII is UTF-8 already, and a copy of it would slow extended xyz by a tenth.
                # numpy finds it faster than bytes.isascii does.
                if settled or np.frombuffer(block, np.uint8).max(initial=0) > 127:
                    text, encoding, is_marked = decode(block, settled)
                    block = text.encode()
                    if is_marked and only_cr is None:
                        # Other programs append to a marked UTF-8 file in their own encoding.
                        settled = None if encoding == "utf-8" else encoding
                self._report_encoding(encoding, settled)
                if only_cr is None:
                    only_cr = b"\n" not in block and b"\r" in block[:-2]
                blank = blank + len(block) if block.isspace() else 0
                if blank > MAX_LINE_BYTES:
                    raise MolbatchError(
                        f"{self.name} has more blank space in a row than the limit of "
                        f"{MAX_LINE_BYTES >> 20} MiB. Check that it is the right file."
                    )
                yield block.replace(b"\r", b"\n") if only_cr else block

    def lines(self, skip: int = 0, blank_end: bool = False) -> Iterator[str]:
        """Yield the lines after the first `skip`, without their endings.

        With `blank_end`, a final line ending is followed by an empty line.
        """
        rest, number = "", 0
        for text in map(bytes.decode, self.blocks(1 << 20)):
            before, number = number, number + text.count("\n")
            if number < skip:
                continue
            *whole, rest = (rest + text).split("\n")
            yield from (line.rstrip("\r") for line in whole[max(skip - before, 0) :])
            if len(rest) > MAX_LINE_BYTES:
                raise long_line_error(self.name, number + 1)
        if rest or blank_end:
            yield rest.rstrip("\r")

    def _report_encoding(self, encoding: str, settled: str | None) -> None:
        """Tell of text that is not UTF-8, and refuse any that is not in a settled encoding."""
        if settled and encoding != settled:
            raise MolbatchError(
                f"{self.name} is not {settled} text throughout. It is damaged, or needs another "
                f"{spell_option('encoding')}."
            )
        self.encodings.add(encoding)
        if encoding.startswith("utf-8"):
            return
        said = self.report.notes if settled else self.report.cautions
        is_named = sum(" is not UTF-8" in line for line in said) < _NAMED_ENCODINGS
        text = f"{self.name if is_named else 'More text'} is not UTF-8, and was read as {encoding}."
        if settled:
            self.report.note(text)
        else:
            self.report.caution(
                f"{text} If its letters are wrong, give {spell_option('encoding')}."
            )


def _read_characters(stream: IO[bytes], size: int) -> bytes:
    """Read about `size` bytes, up to a place where no encoding is in the middle of a character."""
    parts = [stream.read(size + -size % 4)]
    while not parts[-1][-2:].isascii() and len(parts) < MAX_LINE_BYTES // 64:
        parts.append(stream.read(64))
    return b"".join(parts)


class _GuardedStream(io.RawIOBase):
    """A stream that reports damage by the file's name, and stops at the unpacked limit."""

    def __init__(self, stream: IO[bytes], name: str, most: int | None) -> None:
        self._stream, self._name, self._most, self._count = stream, name, most, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._stream.readinto(buffer)  # type: ignore[attr-defined]
        except _DAMAGE as error:
            raise damage_error(self._name, error) from error
        self._count += count
        if self._most is not None and self._count > self._most:
            raise unpacking_error(self._name, self._most)
        return count


def _find_compressor(start: bytes) -> ModuleType | None:
    return next((module for magic, module in _MAGIC.items() if start.startswith(magic)), None)


def most_unpacked(packed_bytes: int) -> int:
    """Return how many bytes a compressed file or an archive of this size may unpack to."""
    return max(FREELY_UNPACKED_BYTES, MAX_UNPACKED_RATIO * packed_bytes)


def damage_error(name: str, error: object) -> MolbatchError:
    return MolbatchError(f"{name} is cut off or damaged ({error}). Copy or download it again.")


def unpacking_error(name: str, most: int) -> MolbatchError:
    return MolbatchError(
        f"{name} unpacks to more than the limit of {most:,} bytes for a file of its size. "
        "If it is sound, unpack it first."
    )


def long_line_error(name: str, line: int) -> MolbatchError:
    return MolbatchError(
        f"{Place(name, None, line)}: the line is longer than the limit of "
        f"{MAX_LINE_BYTES >> 20} MiB. Check that the file is text in this format."
    )


def bare_name(name: str) -> str:
    """Return the name without the suffix of its compression."""
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in COMPRESSORS else name


def table_names(name: str) -> list[str]:
    """Return the names that the table of labels beside an SDF file may have."""
    endings = [".csv" + suffix for suffix in ("", *COMPRESSORS)]
    cased = [*endings, *map(str.upper, endings), *(".CSV" + x for x in COMPRESSORS), ".Csv"]
    return [bare_name(name) + ending for ending in cased]


def is_label_table(name: str) -> bool:
    """Return whether a name is that of a table of labels beside an SDF file."""
    return bare_name(name).lower().endswith(".sdf.csv")


def owner_of_table(table: Path) -> Path | None:
    """Return the SDF file that a table of labels lies beside, if there is one."""
    name = bare_name(str(table))[: -len(".csv")]
    return next(filter(Path.is_file, (Path(name + suffix) for suffix in ("", *COMPRESSORS))), None)


def is_archive(name: str) -> bool:
    return bool(_ARCHIVE.search(name))


def is_hidden(name: str) -> bool:
    parts = name.split("/")
    return any(part == "__MACOSX" or (part[:1] == "." and part.strip(".")) for part in parts)


def natural_order(name: object) -> list[Any]:
    """Return a sort key that puts frame_2 before frame_10."""
    words = re.split(r"([0-9]{1,100})", str(name))
    return [[int(word) if n % 2 else word for n, word in enumerate(words)], str(name)]


def list_column(source: _Source) -> _Source | list[str]:
    """Return a numpy array or pandas Series of text as a list, and any other source as it is."""
    is_text = getattr(getattr(source, "dtype", None), "kind", "") in ("U", "O", "T")
    if not is_text or getattr(source, "ndim", 0) != 1:
        return source
    items = np.asarray(source).tolist()
    if not any(isinstance(item, str) for item in items):
        return source
    for n, item in enumerate(items):
        if not isinstance(item, str):
            raise MolbatchError(f"Item {n} of the source is {item!r}, and not text. Remove it.")
    return items


def expand_paths(source: object) -> list[tuple[list[Path], bool]]:
    """Return the paths of each item of a source, and whether it is one name and not a glob."""
    if isinstance(source, list | tuple):
        if not source:
            raise MolbatchError("The list of sources is empty. Name at least one file.")
        return [found for one in source for found in expand_paths(one)]
    if not isinstance(source, str | os.PathLike):
        raise MolbatchError(
            f"A source is a path, a glob, a folder or a list of them, not a "
            f"{type(source).__name__}. For molecules in memory, use mb.stack."
        )
    name = os.path.expanduser(source)
    if os.path.exists(name):
        return [([Path(name)], True)]
    matches = sorted(glob.glob(name, recursive=True), key=natural_order)
    if "**" in name:  # It matches folders and their files both.
        matches = [match for match in matches if os.path.isfile(match)] or matches
    if not matches:
        raise MolbatchError(f"There is no file or folder {name!r}. Check the path.")
    return [(list(map(Path, matches)), False)]


def list_members(archive: Entry) -> Iterator[Entry]:
    """Yield the files in an archive, in its order. Nothing is unpacked to disk."""
    read = _zip_members if archive.name.lower().endswith(".zip") else _tar_members

    @cache
    def tables() -> dict[str, Entry]:
        found = (member for member in read(archive) if is_label_table(member.name))
        return {member.name: _load_into_memory(member) for member in found}

    def table(name: str) -> Entry | None:
        return next(filter(None, map(tables().get, table_names(name))), None)

    for member in read(archive):
        if not is_hidden(member.name[len(archive.name) :]):
            member.table = partial(table, member.name)
            yield member


def _load_into_memory(entry: Entry) -> Entry:
    with entry.open() as stream:
        data = stream.read()
    return Entry(entry.name, len(data), partial(io.BytesIO, data))


def _zip_members(archive: Entry) -> Iterator[Entry]:
    try:
        opened = zipfile.ZipFile(str(archive.path))
    except (*_DAMAGE, NotImplementedError, ValueError) as error:
        raise damage_error(archive.name, error) from error
    with opened:
        if sum(info.file_size for info in opened.infolist()) > most_unpacked(archive.size):
            raise unpacking_error(archive.name, most_unpacked(archive.size))
        for info in opened.infolist():
            if not info.is_dir():
                name = f"{archive.name}/{info.filename}"
                yield Entry(name, info.file_size, partial(opened.open, info))


class _WholeHeader(tarfile.TarInfo):
    """A header that reports damage, which tarfile would take for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(str(error)) from error


def _tar_members(archive: Entry) -> Iterator[Entry]:
    most = most_unpacked(archive.size)
    with archive.open() as stream:
        try:
            with tarfile.open(fileobj=stream, mode="r|", tarinfo=_WholeHeader) as opened:
                while (info := opened.next()) is not None:
                    opened.members.clear()  # type: ignore[attr-defined]
                    name = f"{archive.name}/{info.name}"
                    if info.size > most:
                        raise unpacking_error(archive.name, most)
                    if info.isfile():
                        yield Entry(name, info.size, partial(opened.extractfile, info))  # type: ignore[arg-type]
                    elif info.issym() or info.islnk():
                        yield Entry(name, 0, _refuse_link)
        except tarfile.TarError as error:
            raise damage_error(archive.name, error) from error
        while stream.read(1 << 20):  # The checksum of the compression comes last.
            pass


def _refuse_link() -> IO[bytes]:
    raise OSError("it is a link inside an archive; unpack the archive first")
