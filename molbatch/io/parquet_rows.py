"""Parquet files that other programs wrote, with one structure a row, as ColabFit's have."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from molbatch.errors import MolbatchError
from molbatch.io import array_names as names
from molbatch.io.arrays import add_frames
from molbatch.io.records import CHUNK_RECORDS, BadRecord, Dialect, Records
from molbatch.keys import CELL, NUMBERS, POSITIONS, Key
from molbatch.options import ReadOptions

_LIKE_COLABFIT = (
    "The columns have ColabFit's names, so they were read in its eV. If they are in another unit, "
    "give energy_unit."
)


def read_rows(path: Path, name: str, options: ReadOptions) -> Iterator[Records]:
    """Yield the rows as records, under their columns' names. `name` is for messages."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            table, done = _Table(file, name, options), 0
            for columns in _read_columns(file):
                yield (chunk := table.parse(columns, done))
                done += len(chunk)
    except (pa.ArrowException, OSError, BadRecord) as error:
        raise MolbatchError(f"Cannot read the Parquet file {name}: {error}.") from error


def _read_columns(file: pq.ParquetFile) -> Iterator[dict[str, pa.Array]]:
    for batch in file.iter_batches(CHUNK_RECORDS):
        yield _by_name(pa.Table.from_batches([batch]))


def _by_name(table: pa.Table) -> dict[str, pa.Array]:
    """Return the columns, with the members of a struct under names such as "labels.energy"."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    columns = zip(table.column_names, table.columns, strict=True)
    return {k: v.combine_chunks() for k, v in columns if not k.startswith("__index_level_")}


class _Table:
    """What a file's columns are, which is settled once for all its rows.

    Attributes:
        positions, elements, cell: The names of those columns.
        per_atom: The other columns that have a row an atom.
    """

    def __init__(self, file: pq.ParquetFile, name: str, options: ReadOptions) -> None:
        self.name, self.options = name, options
        columns = _by_name(file.schema_arrow.empty_table())
        depths = {key: _depth(column.type) for key, column in columns.items()}
        lists = [key for key in columns if depths[key]]
        positions, elements = (
            names.find_positions(lists, options),
            names.find_elements(lists, options),
        )
        if positions is None or elements is None:
            listed = names.describe_candidates(
                {key: ("…",) * depths[key] for key in lists}, options
            )
            raise BadRecord(
                f"{listed}. Its columns are {', '.join(columns)}. molbatch's own files have "
                "'atoms.numbers' and 'atoms.positions'; for SMILES use a CSV"
            )
        self.positions, self.elements = positions, elements
        self.cautions: list[str] = []
        self._survey(file, [key for key in lists if key not in (positions, elements)])
        is_colabfit = {"positions", "atomic_numbers", "atomic_forces"} <= columns.keys()
        self.dialect = Dialect(
            "eV" if is_colabfit else None, labels=names.find_charge(columns), caution=_LIKE_COLABFIT
        )

    def _survey(self, file: pq.ParquetFile, lists: list[str]) -> None:
        """Find the cell, and the lists that are as long as the atoms in every row that has them."""
        entries: dict[str, set[tuple[int, ...]]] = {key: set() for key in lists}
        fitting = set(lists)
        for columns in _read_columns(file):
            atoms = _lengths(columns[self.elements])
            for key in lists:
                lengths = _lengths(columns[key])
                rows = _stack(columns[key].flatten())
                if rows is None or ((lengths != atoms) & (lengths > 0)).any():
                    fitting.discard(key)
                if rows is not None:
                    entries[key] |= {(n, *rows.shape[1:]) for n in set(lengths.tolist()) - {0}}
        shapes = {key: min(found) for key, found in entries.items() if len(found) == 1}
        self.cell, self.per_atom = names.find_cell(shapes, self.options), set()
        for key in lists:
            if key not in fitting or key == self.cell or not entries[key]:
                continue
            if key in self.options.matrices or len({entry[1:] for entry in entries[key]}) > 1:
                continue
            per_atom: bool | None = True
            if key in shapes:
                per_atom = names.is_per_atom_by_name(key, shapes[key], self.options)
            if per_atom is None and not (per_atom := set(shapes[key]) != {3}):
                self.cautions.append(names.describe_unknown_level(key))
            if per_atom:
                self.per_atom.add(key)

    def parse(self, columns: dict[str, pa.Array], done: int) -> Records:
        """Return some rows as records. `done` rows came before them."""
        size, atoms = len(columns[self.elements]), _lengths(columns[self.elements])
        chunk = Records(
            [self.name] * size,
            np.arange(done + 1, done + size + 1),
            np.zeros(size, np.int64),
            {"atoms": atoms},
            [self.dialect] * size,
            cautions=list(self.cautions),
        )
        flags = columns.get(f"{self.options.stress_key}_volume_normalized")
        if flags is not None and any(flags.to_pylist()):
            chunk.cautions.append(
                f"ColabFit marks some of {self.options.stress_key!r} as volume-normalized, and "
                "they were read as a plain stress. If they hold the volume, give virial_key."
            )
        for name in [name for name in columns if name.endswith("energy")]:
            # ColabFit marks the energies that it has divided by the number of atoms.
            flags = columns.get(f"{name}_per_atom")
            if flags is not None and pa.types.is_boolean(flags.type):
                divided = np.asarray(columns.pop(f"{name}_per_atom").fill_null(False))
                if divided.any():
                    columns[name] = pc.multiply(columns[name], np.where(divided, atoms, 1))
                    chunk.notes.add(f"{name!r} is marked as per atom, and was made a total.")
        flat = _depth(columns[self.positions].type) == 1
        good = (atoms > 0) & (_lengths(columns[self.positions]) == atoms * (3 if flat else 1))
        for frame in np.flatnonzero(~good).tolist():
            chunk.reject(
                frame, f"{self.positions!r} and {self.elements!r} are empty or differ in length"
            )
        atoms[~good] = 0
        frames = np.flatnonzero(good)
        fields: dict[Key, np.ndarray] = {}
        presence: dict[Key, np.ndarray] = {}
        for name, column in columns.items():
            key: Key = ("atoms", name) if name in self.per_atom else (name,)
            key = {self.positions: POSITIONS, self.elements: NUMBERS}.get(name, key)
            key = CELL if name == self.cell and not self.options.cell_key else key
            if key in (NUMBERS, POSITIONS) and name not in (self.positions, self.elements):
                key = ("atoms", f"original_{name}")
            column = column.filter(good)
            held = _lengths(column) > 0 if _depth(column.type) else np.asarray(column.is_valid())
            column = column.filter(held)
            values = _stack(column.flatten() if len(key) == 2 else column)
            if values is None:
                if len(key) == 1:
                    chunk.add_each(key, frames[held].tolist(), column.to_pylist())
                continue
            if key == CELL and values.shape[1:] == (9,):
                values = values.reshape(-1, 3, 3)
            elif key == POSITIONS and flat:
                values = values.reshape(-1, 3)
            # Blanks fill the frames that lack the field, so that all fields have the same rows.
            filled = np.repeat(held, atoms[good]) if len(key) == 2 else held
            fields[key] = np.zeros_like(values, shape=(len(filled), *values.shape[1:]))
            fields[key][filled], presence[key] = values, held
        if len(frames):
            numbers, positions = (fields.get(key, np.zeros(())) for key in (NUMBERS, POSITIONS))
            if numbers.ndim != 1 or positions.shape[1:] != (3,) or positions.dtype == object:
                raise BadRecord(
                    f"{self.positions!r} must hold 3 numbers an atom, and {self.elements!r} one "
                    f"element, in rows {done + 1} to {done + size}"
                )
            add_frames(chunk, frames, fields, presence, self.options)
        return chunk


def _depth(kind: pa.DataType) -> int:
    """Return how deeply lists nest in a type."""
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    return 1 + _depth(kind.value_type) if is_list and not pa.types.is_map(kind) else 0


def _lengths(lists: pa.Array) -> np.ndarray:
    """Return [rows] lengths, which are 0 for a null."""
    return np.array(pc.list_value_length(lists).fill_null(0), dtype=np.int64)


def _stack(column: pa.Array) -> np.ndarray | None:
    """Return the entries as one array of numbers or text, or None if they have no common shape."""
    shape = [len(column)]
    while _depth(column.type):
        lengths = np.unique(_lengths(column))
        if len(lengths) != 1:
            return None
        shape.append(int(lengths[0]))
        column = column.flatten()
    if isinstance(column, pa.DictionaryArray):
        column = column.dictionary_decode()
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.string())
    elif pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    values = column.to_numpy(zero_copy_only=False)
    is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    is_plain = values.dtype.kind in "biuf" or (is_text and not column.null_count)
    return values.reshape(shape) if is_plain else None
