"""Writing the per-molecule numbers and text as a table, with one row for each molecule."""

from __future__ import annotations

import csv
import json
import re
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from molbatch.errors import MolbatchWarning
from molbatch.io.parsing import JSON_PREFIX, parse_float, to_json
from molbatch.io.records import IS_2D, LACKS_HYDROGENS
from molbatch.keys import CELL, PBC, Key
from molbatch.paths import replacing
from molbatch.ragged import Batch, Column, show_key

_FORMULA = re.compile(r"[=+@-].", re.DOTALL)
# Readers add these to every molecule, and they say nothing while they are zero.
_IMPLIED = (CELL, PBC, IS_2D, LACKS_HYDROGENS)


def write_table(path: Path, chunks: Iterable[Batch], *, overwrite: bool, delimiter: str) -> int:
    """Write a table in UTF-8, warn of what it cannot hold, and return the number of rows."""
    names: dict[str, None] = {}
    left_out: dict[Key, None] = {}
    count = 0
    # The header must wait for the last chunk, which may bring another field.
    with (
        replacing(path, overwrite=overwrite) as temporary,
        tempfile.TemporaryFile("w+", dir=temporary.parent) as waiting,
        temporary.open("w", encoding="utf-8", newline="") as file,
    ):
        for batch in chunks:
            columns = _columns_of(batch, left_out)
            names |= dict.fromkeys(columns)
            print(json.dumps([batch.size, columns]), file=waiting)
            count += batch.size
        header = sorted(names, key=lambda name: name != "smiles")
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        writer.writerow(f"'{name}" if _FORMULA.match(name) else name for name in header)
        waiting.seek(0)
        for size, columns in map(json.loads, waiting):
            writer.writerows(zip(*(columns.get(name, [""] * size) for name in header), strict=True))
    if left_out:
        warnings.warn(
            f"A table holds one value a molecule, so {path} lacks "
            f"{', '.join(map(show_key, left_out))}. Parquet and stores hold every field.",
            MolbatchWarning,
            stacklevel=4,
        )
    return count


def _columns_of(batch: Batch, left_out: dict[Key, None]) -> dict[str, list[str]]:
    """Return the cells of each field that fits a column, and add the others to `left_out`."""
    in_smiles: tuple[Key, ...] = ()
    if ("smiles",) in batch.fields and batch.present("smiles").all():
        from molbatch.io.rdkit import GRAPH_KEYS  # RDKit is slow to import.

        in_smiles = GRAPH_KEYS
    columns = {}
    for key, column in batch.fields.items():
        is_index = key[0] in batch.offsets and key[1:] == ("batch",)
        if is_index or key in in_smiles or (key in _IMPLIED and not column.any()):
            continue
        if key[0] in batch.offsets or column.ndim > 1:
            left_out[key] = None
            continue
        cells = zip(_spell_cells(column), batch.present(key).tolist(), strict=True)
        columns[".".join(key)] = [cell if is_held else "" for cell, is_held in cells]
    if "energy" in columns:
        columns.setdefault("energy_unit", [batch.meta.units.get(("energy",), "eV")] * batch.size)
    return columns


def _spell_cells(column: Column) -> list[str]:
    if isinstance(column, Tensor):
        column = column.float() if column.dtype == torch.bfloat16 else column
        return list(map(str, column.numpy(force=True)))
    return ["" if value is None else _spell_text(value) for value in column]


def _spell_text(value: object) -> str:
    """Return text as it is, unless a spreadsheet would run it or reading would change it."""
    if not isinstance(value, str):
        return JSON_PREFIX + to_json(value)
    is_formula = _FORMULA.match(value) and parse_float(value) is None
    is_plain = value.isprintable() and value == value.strip() and not value.startswith(JSON_PREFIX)
    return value if is_plain and not is_formula else JSON_PREFIX + to_json(value)
