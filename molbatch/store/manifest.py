"""The manifest, which is the one file that says what a store holds."""

from __future__ import annotations

import hashlib
import json
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from molbatch.checks import check_version
from molbatch.errors import MolbatchError
from molbatch.paths import PathLike, replacing
from molbatch.ragged.schema import Schema

FORMAT, VERSION = "molbatch-store", 2
# Arrow's readers pass over names that start with "_", so they can be given the folder.
MANIFEST, STAGING, LOCK, CACHE = "_manifest.json", "_unfinished", "_lock", "_cache"
SPLITS = "_splits.npz"
PART_NAME = re.compile(r"part-[0-9]+-[0-9a-f]+\.arrow")


# Manifests store the fields of a `Part` under these names.
_PART_KEYS = ("file", "molecules", "bytes", "xxh128")


class Part(NamedTuple):
    """One Arrow file of a store, with its size and its checksum."""

    file: str
    molecules: int
    bytes: int
    xxh128: str

    def to_dict(self) -> dict[str, object]:
        return dict(zip(_PART_KEYS, self, strict=True))

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Part:
        if unknown := saved.keys() - set(_PART_KEYS):
            raise ValueError(f"a part has the unknown key {min(unknown)!r}")
        return cls(*(saved[key] for key in _PART_KEYS))


@dataclass(frozen=True)
class Manifest:
    """A schema, the parts in order, and in `history` the first write and each append."""

    schema: Schema
    parts: tuple[Part, ...] = ()
    history: tuple[dict[str, Any], ...] = ()

    @cached_property
    def fingerprint(self) -> str:
        """Return a digest of the schema and the parts, which changes whenever the molecules do."""
        return digest([self.schema.to_dict(), [part.xxh128 for part in self.parts]])

    def extends(self, older: Manifest) -> bool:
        """Return whether this store is `older` with molecules appended."""
        return self.history[: len(older.history)] == older.history

    def save(self, folder: Path) -> None:
        content = {
            "format": FORMAT,
            "version": version_for(self.schema),
            "molecules": sum(part.molecules for part in self.parts),
            "fingerprint": self.fingerprint,
            **self.schema.to_dict(),
            "history": self.history,
            "parts": [part.to_dict() for part in self.parts],
        }
        with replacing(folder / MANIFEST) as temporary:
            temporary.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Manifest:
        path = folder / MANIFEST
        if not path.exists():
            raise _missing_manifest_error(folder)
        try:
            saved = json.loads(path.read_bytes())
            if saved["format"] != FORMAT:
                raise ValueError("it is not a molbatch manifest")
            check_version(f"The store {folder}", saved["version"], VERSION)
            parts = tuple(map(Part.from_dict, saved["parts"]))
            manifest = cls(Schema.from_dict(saved), parts, tuple(saved["history"]))
            if not all(PART_NAME.fullmatch(part.file) and part.molecules > 0 for part in parts):
                raise ValueError("it lists an invalid part")
            total = sum(part.molecules for part in parts)
            if (saved["fingerprint"], saved["molecules"]) != (manifest.fingerprint, total):
                raise ValueError("its fields or parts have been changed")
        except OSError as error:
            raise MolbatchError(f"Cannot read {path}: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise MolbatchError(
                f"The manifest {path} is damaged ({error}). Restore it, or convert the sources "
                "again with --overwrite."
            ) from error
        return manifest


def version_for(schema: Schema) -> int:
    """Return the oldest version of stores and Parquet files that can hold these fields."""
    in_use = schema.meta.restrict(set(schema.fields), schema.levels)
    return 2 if in_use.needs_version_2 else 1


def is_store(path: PathLike) -> bool:
    """Return whether a path is a store's folder, even an unfinished or damaged one."""
    folder = Path(os.path.expanduser(path))
    if not os.path.isdir(folder):
        return False
    named = (folder / MANIFEST).exists() or (folder / STAGING).is_dir()
    return named or any(PART_NAME.fullmatch(part.name) for part in folder.glob("part-0*.arrow"))


def digest(value: object) -> str:
    """Return the SHA-256 of a JSON value, which is the same in any process."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _missing_manifest_error(folder: Path) -> MolbatchError:
    if (folder / STAGING).is_dir():
        return MolbatchError(
            f"The store {folder} is unfinished: it is still being written, or was stopped. Run "
            "the same `molbatch convert` or `molbatch predict` again to resume it."
        )
    if is_store(folder):
        return MolbatchError(
            f"The store {folder} has lost its {MANIFEST}. Restore it, or convert the sources again "
            "with --overwrite."
        )
    return MolbatchError(f"{folder} is not a store. Make one with `molbatch convert`.")
