"""Writing molecules to any format that has a writer."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from molbatch.errors import MolbatchError
from molbatch.io import streams
from molbatch.io.formats import format_to_write
from molbatch.io.objects import MoleculesLike, as_chunks
from molbatch.io.records import BadRecord, require_positions, split_records
from molbatch.io.streams import COMPRESSORS
from molbatch.paths import PathLike, replacing
from molbatch.ragged import Batch


def write(
    destination: PathLike, x: MoleculesLike, *, format: str | None = None, overwrite: bool = False
) -> None:
    """Write molecules in eV and Å. The destination appears only once it is whole.

    Args:
        destination: A path ending in .xyz, .extxyz or .sdf (then perhaps .gz, .bz2 or .xz), in
            .parquet or .store, or in .csv or .tsv for the per-molecule values alone.
        x: Any layout, a Dataset, or whatever `mb.stack` takes.
        format: "extxyz", "sdf", "parquet", "store", "csv" or "tsv", if the name does not say.
        overwrite: Whether to replace what is there.
    """
    if not isinstance(destination, str | os.PathLike):
        raise MolbatchError("mb.write takes the destination first: mb.write('out.xyz', molecules).")
    write_chunks(destination, as_chunks(x), format=format, overwrite=overwrite)


def write_chunks(
    destination: PathLike,
    chunks: Iterable[Batch],
    *,
    format: str | None = None,
    overwrite: bool = False,
) -> int:
    """Stream packed chunks to a destination, and return the number of molecules."""
    path, writer = Path(destination).expanduser(), format_to_write(destination, format)
    if writer.write:
        return writer.write(path, chunks, overwrite=overwrite)
    assert writer.render, f"The format {writer.name} has `written_as`, but no writer."
    compressor, count = COMPRESSORS.get(path.suffix.lower()), 0
    open_file = compressor.open if compressor else open
    with (
        replacing(path, overwrite=overwrite) as temporary,
        open_file(temporary, "wt", encoding="utf-8", newline="\n") as file,
    ):
        for batch in chunks:
            for record in split_records(batch):
                try:
                    require_positions(record)
                    file.write(_require_readable(writer.render(record, batch.meta.units)))
                except BadRecord as error:
                    raise MolbatchError(
                        f"Cannot write molecule {count} to {path}: {error.args[0]}. Parquet and "
                        "stores take any molecule."
                    ) from error
                count += 1
    return count


def _require_readable(text: str) -> str:
    """Return a record's text, unless it has a line that the readers would refuse."""
    limit = streams.MAX_LINE_BYTES
    if len(text) > limit // 4 and max(map(len, text.encode().split(b"\n"))) > limit:
        raise BadRecord(f"it needs a line of over {limit >> 20} MiB, which could not be read back")
    return text
