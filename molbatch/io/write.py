"""Writing molecules to extxyz, SDF, Parquet or a store."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from molbatch.errors import MolbatchError
from molbatch.io.molecules import batches_of, records_of
from molbatch.io.objects import is_dataset, stack
from molbatch.io.records import BadRecord, Record
from molbatch.io.streams import COMPRESSORS, bare_name
from molbatch.keys import POSITIONS
from molbatch.paths import replacing
from molbatch.ragged import Batch, Molecules

_FORMATS = {
    "xyz": "extxyz", "extxyz": "extxyz", "sdf": "sdf", "sd": "sdf", "parquet": "parquet",
    "pq": "parquet", "store": "store",
}  # fmt: skip
_CHUNK = 4096


def write(destination: Any, x: Any, *, format: str | None = None, overwrite: bool = False) -> None:
    """Write molecules in eV and Å. The destination appears only once it is whole.

    Args:
        destination: A path ending in .xyz, .extxyz or .sdf (then perhaps .gz, .bz2 or .xz), in
            .parquet, or in .store.
        x: Any layout, a Dataset, or whatever `mb.stack` takes.
        format: "extxyz", "sdf", "parquet" or "store", if the name does not say.
        overwrite: Whether to replace what is there.
    """
    if not isinstance(destination, str | os.PathLike):
        raise MolbatchError("mb.write takes the destination first: mb.write('out.xyz', molecules).")
    if is_dataset(x):
        chunks = x.chunks(_CHUNK)
    else:
        chunks = batches_of(x if isinstance(x, Molecules) else stack(x))
    write_chunks(destination, chunks, format=format, overwrite=overwrite)


def format_of(destination: str | os.PathLike[str], format: str | None = None) -> str:
    """Which of extxyz, sdf, parquet and store to write."""
    name = format or os.path.splitext(bare_name(str(Path(destination))))[1][1:]
    if name.lower() not in _FORMATS:
        raise MolbatchError(
            f"Cannot tell how to write {destination}{f' as {format!r}' if format else ''}. End its "
            "name in .xyz, .extxyz, .sdf, .parquet or .store."
        )
    format, suffix = _FORMATS[name.lower()], Path(destination).suffix
    if suffix.lower() in COMPRESSORS and format in ("store", "parquet"):
        raise MolbatchError(f"{destination}: only extxyz and SDF can be compressed. Drop {suffix}.")
    return format


def write_chunks(
    destination: str | os.PathLike[str],
    chunks: Iterable[Batch],
    *,
    format: str | None = None,
    overwrite: bool = False,
) -> int:
    """Stream packed chunks to a destination, and return the number of molecules."""
    path, format = Path(destination).expanduser(), format_of(destination, format)
    compressor = COMPRESSORS.get(path.suffix.lower())
    if format == "store":
        from molbatch.store import write_store

        return write_store(path, chunks, overwrite=overwrite)
    with replacing(path, overwrite=overwrite) as temporary:
        if format == "parquet":
            from molbatch.store.parquet import write_parquet

            return write_parquet(temporary, chunks)
        render, count = _renderer(format), 0
        with (compressor.open if compressor else open)(
            temporary, "wt", encoding="utf-8", newline="\n"
        ) as file:
            for batch in chunks:
                for record in records_of(batch):
                    try:
                        if POSITIONS not in record.fields:
                            raise BadRecord("it has no positions")
                        file.write(render(record, batch.meta.units))
                    except BadRecord as error:
                        raise MolbatchError(
                            f"Cannot write molecule {count} to {path}: {error.args[0]}. Parquet "
                            "and stores take any molecule."
                        ) from error
                    count += 1
        return count


def _renderer(format: str) -> Callable[[Record, Any], str]:
    if format == "sdf":
        from molbatch.io.formats.sdf_writing import render
    else:
        from molbatch.io.formats.xyz_writing import render
    return render
