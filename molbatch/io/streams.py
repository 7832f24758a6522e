"""From what a user names to streams of bytes: folders, globs, compression and archives."""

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
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from molbatch.errors import MolbatchError
from molbatch.io import limits
from molbatch.io.report import Place
from molbatch.io.values import decode

COMPRESSORS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
_MAGIC: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ\x00": lzma}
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
    """

    name: str
    size: int
    raw: Callable[[], IO[bytes]]
    path: Path | None = None
    table: Callable[[], Entry | None] = lambda: None

    @classmethod
    def of(cls, path: Path) -> Entry:
        def table() -> Entry | None:
            beside = (Path(name) for name in table_names(str(path)))
            return next((cls.of(other) for other in beside if other.is_file()), None)

        return cls(str(path), path.stat().st_size, lambda: path.open("rb"), path, table)

    @contextmanager
    def open(self) -> Iterator[Any]:
        """The decompressed bytes."""
        try:
            raw = self.raw()
        except (*_DAMAGE, RuntimeError) as error:
            raise MolbatchError(f"Cannot open {self.name}: {error}.") from error
        with raw:
            stream = io.BufferedReader(_Guarded(raw, self.name, None))
            if module := _compressor(stream.peek(6)):
                most = limits.most_unpacked(self.size)
                stream = io.BufferedReader(_Guarded(module.open(stream), self.name, most))
            yield stream

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """A path to the decompressed bytes, for libraries that must seek."""
        if self.path and self.is_plain():
            yield self.path
            return
        with tempfile.TemporaryDirectory(prefix="molbatch-") as folder:
            path = Path(folder, PurePosixPath(bare_name(self.name)).name)
            with self.open() as stream, path.open("wb") as copy:
                shutil.copyfileobj(stream, copy)
            yield path

    @contextmanager
    def reopenable(self) -> Iterator[Entry]:
        """The same entry, for readers that go through it more than once."""
        if self.path:
            yield self
            return
        with self.on_disk() as path:
            yield dataclasses.replace(self, size=path.stat().st_size, raw=lambda: path.open("rb"))

    def is_plain(self) -> bool:
        """Whether this is an uncompressed file of its own."""
        if self.path is None:
            return False
        with self.open(), self.raw() as raw:
            return _compressor(raw.read(6)) is None

    def blocks(self, size: int) -> Iterator[bytes]:
        """The text as UTF-8 with lines that end in LF or CRLF, in blocks of about `size` bytes."""
        with self.open() as stream:
            block = stream.read(max(4, min(size, 8 * self.size)))
            wide = block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            decoder = codecs.getincrementaldecoder("utf-16")("replace") if wide else None
            only_cr = b"\n" not in block and b"\r" in block[:-2]
            block = block.removeprefix(codecs.BOM_UTF8)
            blank = 0
            while block:
                blank = blank + len(block) if block.isspace() else 0
                if blank > limits.MAX_LINE_BYTES:
                    raise MolbatchError(
                        f"{self.name} has more blank space in a row than the limit of "
                        f"{limits.MAX_LINE_BYTES >> 20} MiB. Check that it is the right file."
                    )
                block = decoder.decode(block).encode() if decoder else block
                yield block.replace(b"\r", b"\n") if only_cr else block
                block = stream.read(size) if stream.peek(1) else b""

    def lines(self) -> Iterator[str]:
        """The lines, without their endings."""
        rest, number = b"", 0
        for block in self.blocks(1 << 20):
            *whole, rest = (rest + block).split(b"\n")
            number += len(whole)
            yield from (decode(line).rstrip("\r") for line in whole)
            if len(rest) > limits.MAX_LINE_BYTES:
                raise line_too_long(self.name, number + 1)
        if rest:
            yield decode(rest).rstrip("\r")


class _Guarded(io.RawIOBase):
    """A stream that reports damage by the file's name, and stops at the unpacked limit."""

    def __init__(self, stream: IO[bytes], name: str, most: int | None) -> None:
        self._stream, self._name, self._most, self._count = stream, name, most, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._stream.readinto(buffer)  # type: ignore[attr-defined]
        except _DAMAGE as error:
            raise damaged(self._name, error) from error
        self._count += count
        if self._most is not None and self._count > self._most:
            raise too_large(self._name, self._most)
        return count


def _compressor(start: bytes) -> Any:
    return next((module for magic, module in _MAGIC.items() if start.startswith(magic)), None)


def damaged(name: str, error: object) -> MolbatchError:
    return MolbatchError(f"{name} is cut off or damaged ({error}). Copy or download it again.")


def too_large(name: str, most: int) -> MolbatchError:
    return MolbatchError(
        f"{name} unpacks to more than the limit of {most:,} bytes for a file of its size. "
        "If it is sound, unpack it first."
    )


def line_too_long(name: str, line: int) -> MolbatchError:
    return MolbatchError(
        f"{Place(name, None, line)}: the line is longer than the limit of "
        f"{limits.MAX_LINE_BYTES >> 20} MiB. Check that the file is text in this format."
    )


def bare_name(name: str) -> str:
    """The name without the suffix of its compression."""
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in COMPRESSORS else name


def table_names(name: str) -> list[str]:
    return [f"{bare_name(name)}.csv{suffix}" for suffix in ("", *COMPRESSORS)]


def is_label_table(name: str) -> bool:
    return bare_name(name).lower().endswith(".sdf.csv")


def owner_of_table(table: Path) -> Path | None:
    """The SDF file that a table of labels lies beside."""
    name = bare_name(str(table))[: -len(".csv")]
    return next(filter(Path.is_file, (Path(name + suffix) for suffix in ("", *COMPRESSORS))), None)


def is_archive(name: str) -> bool:
    return bool(_ARCHIVE.search(name))


def is_hidden(name: str) -> bool:
    parts = name.split("/")
    return any(part == "__MACOSX" or (part[:1] == "." and part.strip(".")) for part in parts)


def natural_order(name: object) -> list[Any]:
    """A sort key that puts frame_2 before frame_10."""
    words = re.split(r"([0-9]{1,100})", str(name))
    return [[int(word) if n % 2 else word for n, word in enumerate(words)], str(name)]


def named_paths(source: Any) -> list[tuple[Path, bool]]:
    """The paths of a source, and whether each was named itself and not matched by a glob."""
    if isinstance(source, list | tuple):
        if not source:
            raise MolbatchError("The list of sources is empty. Name at least one file.")
        return [found for one in source for found in named_paths(one)]
    if not isinstance(source, str | os.PathLike):
        raise MolbatchError(
            f"A source is a path, a glob, a folder or a list of them, not a "
            f"{type(source).__name__}. For molecules in memory, use mb.stack."
        )
    name = os.path.expanduser(source)
    if os.path.exists(name):
        return [(Path(name), True)]
    matches = sorted(glob.glob(name, recursive=True), key=natural_order)
    if "**" in name:  # It matches folders and their files both.
        matches = [match for match in matches if os.path.isfile(match)] or matches
    if not matches:
        raise MolbatchError(f"There is no file or folder {name!r}. Check the path.")
    return [(Path(match), False) for match in matches]


def members(archive: Entry) -> Iterator[Entry]:
    """The files in an archive, in its order. Nothing is unpacked to disk."""
    read = _zip_members if archive.name.lower().endswith(".zip") else _tar_members

    @cache
    def tables() -> dict[str, Entry]:
        found = (member for member in read(archive) if is_label_table(member.name))
        return {member.name: _in_memory(member) for member in found}

    def table(name: str) -> Entry | None:
        return next(filter(None, map(tables().get, table_names(name))), None)

    for member in read(archive):
        if not is_hidden(member.name[len(archive.name) :]):
            member.table = partial(table, member.name)
            yield member


def _in_memory(entry: Entry) -> Entry:
    with entry.open() as stream:
        data = stream.read()
    return Entry(entry.name, len(data), partial(io.BytesIO, data))


def _zip_members(archive: Entry) -> Iterator[Entry]:
    try:
        opened = zipfile.ZipFile(str(archive.path))
    except (*_DAMAGE, NotImplementedError, ValueError) as error:
        raise damaged(archive.name, error) from error
    with opened:
        if sum(info.file_size for info in opened.infolist()) > limits.most_unpacked(archive.size):
            raise too_large(archive.name, limits.most_unpacked(archive.size))
        for info in opened.infolist():
            if not info.is_dir():
                name = f"{archive.name}/{info.filename}"
                yield Entry(name, info.file_size, partial(opened.open, info))


class _WholeHeader(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(str(error)) from error


def _tar_members(archive: Entry) -> Iterator[Entry]:
    most = limits.most_unpacked(archive.size)
    with archive.open() as stream:
        try:
            with tarfile.open(fileobj=stream, mode="r|", tarinfo=_WholeHeader) as opened:
                while (info := opened.next()) is not None:
                    opened.members.clear()  # type: ignore[attr-defined]
                    name = f"{archive.name}/{info.name}"
                    if info.size > most:
                        raise too_large(archive.name, most)
                    if info.isfile():
                        yield Entry(name, info.size, partial(opened.extractfile, info))  # type: ignore[arg-type]
                    elif info.issym() or info.islnk():
                        yield Entry(name, 0, _link)
        except tarfile.TarError as error:
            raise damaged(archive.name, error) from error
        while stream.read(1 << 20):  # The checksum of the compression comes last.
            pass


def _link() -> IO[bytes]:
    raise OSError("it is a link inside an archive; unpack the archive first")
