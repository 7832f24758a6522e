"""What the readers of programs' outputs share: the open file, its notices and its frames."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

import ase.io
from ase import Atoms

from molbatch.errors import MolbatchError
from molbatch.io.records import BadRecord, Dialect, Placed, Record, Records, in_chunks
from molbatch.io.report import Place
from molbatch.io.streams import Entry
from molbatch.keys import Key
from molbatch.options import ReadOptions

SCF_CONVERGED: Key = ("scf_converged",)

# A cut after eight decimals changes nothing, and Gaussian's last line ends in a year.
_CUT_NUMBER = re.compile(r"^(?! Normal termination).*\s-?\d*(?:\.\d{0,7})?$")

Frame = Callable[[], Record]
"""Builds one record when it is called, so that a frame can fail alone."""


@dataclass
class Output:
    """A file that is being read.

    Attributes:
        entry: The file, which can be opened more than once.
        path: Where its decompressed bytes lie.
        format: ASE's name for its format, or the program's.
        cautions, left_out, used_options: What its reader adds to the `Records`.
    """

    entry: Entry
    path: Path
    options: ReadOptions
    format: str
    cautions: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    used_options: set[str] = field(default_factory=set)

    def text(self) -> str:
        return "".join(f"{line}\n" for line in self.entry.lines())

    def log_lines(self) -> Iterator[str]:
        """Yield the lines with their endings, except a last one that breaks off in a number."""
        last = ""
        for line, last in pairwise(self.entry.lines(blank_end=True)):  # noqa: B007
            yield f"{line}\n"
        if last and not _CUT_NUMBER.search(last):
            yield f"{last}\n"

    def caution(self, text: str) -> None:
        if text not in self.cautions:
            self.cautions.append(text)

    def leave_out(self, what: str, reason: str) -> None:
        self.left_out[f"{what} of {self.entry.name}"] = reason

    def gather(self, frames: Iterator[Frame]) -> Iterator[Records]:
        """Yield the frames in chunks. The last has the notices, as only it has seen the end."""
        last = None
        for chunk in in_chunks(self.entry.name, self._build(frames)):
            chunk.used_options |= self.used_options
            if last is not None:
                yield last
            last = chunk
        if last is not None:
            last.cautions += self.cautions
            last.left_out |= self.left_out
            yield last
        elif self.left_out:
            reasons = "; ".join(self.left_out.values())
            raise MolbatchError(f"{self.entry.name} has no step that can be read: {reasons}.")

    def _build(self, frames: Iterator[Frame]) -> Iterator[Placed]:
        number, unconverged = 0, []
        # The libraries raise whatever their code happens to meet.
        try:
            for number, frame in enumerate(frames, 1):
                try:
                    record = frame()
                except MolbatchError:
                    raise
                except BadRecord as error:
                    yield Placed(error, number)
                except Exception as error:
                    reason = f"it cannot be read as {self.format} ({error!r})"
                    yield Placed(BadRecord(f"{reason}, and may be cut off or damaged"), number)
                else:
                    if record.fields.get(SCF_CONVERGED) is False:
                        unconverged.append(number)
                    yield Placed(record, number)
        except MolbatchError:
            raise
        except Exception as error:
            raise MolbatchError(
                f"{Place(self.entry.name, number + 1)}: it cannot be read as {self.format} "
                f"({error!r}). The file may be cut off, or in another format, which format= "
                "(--format) gives."
            ) from error
        if unconverged:
            self.caution(
                f"{Place(self.entry.name, unconverged[0])}: the SCF is unconverged, as in "
                f"{len(unconverged)} of the file's {number} steps. Their labels are unreliable, "
                "and their field 'scf_converged' is false: filter by it."
            )


def converted_from(energy_unit: str | None, length_unit: str = "Å") -> Dialect:
    """Return the dialect of numbers that a reader has converted from a program's own units."""
    return Dialect(energy_unit, length_unit, converted=True)


def bad_frame(reason: str) -> Frame:
    """Return a frame that is a bad record."""

    def fail() -> Record:
        raise BadRecord(reason)

    return fail


def parse_with_ase(text: str, format: str, **keywords: Any) -> Iterator[Atoms]:
    """Yield the structures that ASE finds in text."""
    return ase.io.iread(io.StringIO(text), ":", format, parallel=False, **keywords)


def find_last(pattern: str, text: str) -> str | None:
    """Return the one group of a pattern's last match. ^ and $ match at every line."""
    found = re.findall(pattern, text, re.MULTILINE)
    return found[-1] if found else None


def import_extra(name: str, file: str) -> ModuleType:
    """Import a library that has an extra of the same name, or say how to install it."""
    try:
        return import_module(name)
    except ImportError as error:
        raise MolbatchError(f"Reading {file} needs another package: pip install {name}") from error
