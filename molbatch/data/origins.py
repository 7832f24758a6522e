"""From what a user passes to a source of molecules."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from tensordict import TensorDictBase

from molbatch.data.sources import InMemory, OnDisk, Source
from molbatch.data.views import Concatenated
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.io.report import ReadReport
from molbatch.options import ReadOptions
from molbatch.paths import paths_in
from molbatch.ragged import Batch, pack
from molbatch.store import is_store


def open_source(source: Any, options: Mapping[str, Any]) -> Source:
    paths = paths_in(source)
    if paths is None:
        refuse_options(options)
        return InMemory(packed(source).clone(), {})
    reading = ReadOptions.of(**options)
    if not reading.repair and all(map(is_store, paths)):
        if unused := provenance_of(paths, reading)["options"]:
            message = f"A store has been read already, so {', '.join(unused)} did not apply to it."
            warnings.warn(message, MolbatchWarning, stacklevel=3)
        return OnDisk(paths[0]) if len(paths) == 1 else Concatenated(list(map(OnDisk, paths)))

    from molbatch.io.read import read_packed

    report = ReadReport()
    batch = read_packed(source, reading, report)
    return InMemory(batch, {**provenance_of(paths, reading), "report": report.to_dict()})


def streamed(
    paths: list[Any], options: Mapping[str, Any], provenance: dict[str, Any]
) -> Iterator[Batch]:
    """The molecules of files, chunk by chunk. After the last, `provenance` is filled in."""
    from molbatch.io.read import read_chunks

    reading, report = ReadOptions.of(**options), ReadReport()
    yield from read_chunks(paths, reading, report)
    provenance.update(provenance_of(paths, reading), report=report.to_dict())


def packed(molecules: Any) -> Batch:
    """Any layout, or one or many dicts, ase.Atoms or RDKit molecules, as a packed batch."""
    if isinstance(molecules, Batch | TensorDictBase):
        return pack(molecules)
    from molbatch.io.objects import stack

    alone = hasattr(molecules, "get_positions") or hasattr(molecules, "GetNumAtoms")
    return pack(stack([molecules] if alone else molecules))


def provenance_of(paths: list[Any], options: ReadOptions) -> dict[str, Any]:
    """The sources as the user named them, and the options that differ from their defaults."""
    given, defaults = dataclasses.asdict(options), dataclasses.asdict(type(options)())
    return {
        "sources": [os.fspath(path) for path in paths],
        "options": {name: value for name, value in given.items() if value != defaults[name]},
    }


def refuse_options(options: Mapping[str, Any]) -> None:
    if options:
        raise MolbatchError(
            f"Reading options ({', '.join(options)}) apply to files, and these molecules have "
            "been read already. Give the options where the files are read."
        )
