"""Fields that extxyz and SDF have no place for, kept as JSON under one key of a record."""

from __future__ import annotations

import json
from collections.abc import Mapping

import numpy as np

from molbatch.errors import MolbatchError
from molbatch.io.records import BadRecord, Record
from molbatch.io.values import plain_value, to_json
from molbatch.keys import NUMBERS, POSITIONS, Key
from molbatch.ragged.meta import INDEX_NAMES

KEY = "molbatch_fields"
_VERSION = 1
_KINDS = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64, "O": object}


def encode(fields: Mapping[Key, object], levels: Mapping[str, int], indices: set[Key]) -> str:
    """`fields` holds arrays and text, and `levels` the rows of each level besides the atoms."""
    entries = [
        [key, value.dtype.kind, value.shape, value.ravel().tolist()]
        if isinstance(value, np.ndarray)
        else [key, "text", [], value]
        for key, value in fields.items()
    ]
    declared = sorted(indices & fields.keys())
    return to_json({"version": _VERSION, "levels": levels, "indices": declared, "fields": entries})


def restore(text: str, record: Record) -> None:
    """Add the encoded fields to a record whose atoms are counted."""
    try:
        saved = json.loads(text)
        if saved["version"] > _VERSION:
            raise MolbatchError(
                f"The key {KEY} has version {saved['version']}, and this molbatch reads up to "
                f"{_VERSION}. Upgrade molbatch."
            )
        atoms = record.counts["atoms"]
        counts = {str(level): int(rows) for level, rows in saved["levels"].items()}
        counts["atoms"] = atoms
        if not all(0 <= rows <= max(len(text), atoms) for rows in counts.values()):
            raise ValueError("a level has an impossible number of rows")
        record.counts |= counts
        record.indices |= {tuple(map(str, key)) for key in saved["indices"]}
        for path, kind, shape, values in saved["fields"]:
            key = tuple(map(str, path))
            if kind == "text":
                value = plain_value(values)
            else:
                value = np.array(values, dtype=_KINDS[kind]).reshape(shape)
            if key[0] in counts and (np.shape(value)[:1] != (counts[key[0]],) or len(key) < 2):
                raise ValueError(f"{key} does not have its level's rows")
            is_index = key[0] in counts and key[0] != "atoms" and key[-1] in INDEX_NAMES
            if (is_index or key in record.indices) and (
                kind not in "iu" or ((value < 0) | (value >= atoms)).any()
            ):
                raise ValueError(f"{key} points outside the molecule")
            if key in (NUMBERS, POSITIONS):
                raise ValueError(f"{key} belongs in the atom lines")
            record.fields[key] = value
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise BadRecord(f"the key {KEY} is damaged ({error})") from error
