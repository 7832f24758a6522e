"""Key paths, and the declarations that travel with molecules through every layout."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from molbatch.errors import MissingFieldError, MolbatchError
from molbatch.keys import GEOMETRY_KEYS, PAIR_KEYS, Key

KeyLike = str | Sequence[str]

RESERVED_KEY = "_molbatch"
RESERVED_IN_LEVELS = ("mask", "batch")
STANDARD_LEVELS = ("atoms", "pairs", "bonds")
INDEX_NAMES = ("i", "j", "k", "l")


def outdates_pairs(key: Key) -> bool:
    """Whether the pairs may be incomplete once this field or group is set or removed."""
    return any(path[: len(key)] == key for path in (*GEOMETRY_KEYS, *PAIR_KEYS))


def is_key(index: Any) -> bool:
    """Whether `x[index]` asks for a field and not for molecules."""
    if isinstance(index, tuple):
        return bool(index) and all(isinstance(part, str) for part in index)
    return isinstance(index, str)


def as_key(key: KeyLike) -> Key:
    if isinstance(key, str):
        return (key,)
    try:
        return tuple(key)
    except TypeError:
        raise MolbatchError(
            f"{key!r} is not a key such as 'energy' or ('atoms', 'forces'). To keep or drop "
            "molecules, use mb.select."
        ) from None


def as_keys(keys: Iterable[KeyLike] | str) -> list[Key]:
    return [(keys,)] if isinstance(keys, str) else [as_key(key) for key in keys]


def show_key(key: Key) -> str:
    """The key as a user would type it."""
    return repr(key[0]) if len(key) == 1 else repr(key)


def missing_field(key: Key, known: Iterable[Key]) -> MissingFieldError:
    names = {show_key(other): other for other in known}
    close = [name for name, other in names.items() if other[-1] == key[-1]]
    close = close or get_close_matches(show_key(key), list(names), n=1, cutoff=0.8)
    hint = f" Did you mean {close[0]}?" if close else ""
    listed = ", ".join(names) or "none"
    return MissingFieldError(f"There is no field {show_key(key)}.{hint} The fields are: {listed}.")


@dataclass(frozen=True)
class Meta:
    """What the tensors cannot say about themselves.

    Attributes:
        levels: Levels besides the standard ones, for layouts whose shapes do not show them.
        indices: Atom-index fields besides those named i, j, k and l.
        cutoff: The distance in Å up to which the level "pairs" is known to be complete.
        units: The unit of each field whose unit is known.
    """

    levels: frozenset[str] = frozenset()
    indices: frozenset[Key] = frozenset()
    cutoff: float | None = None
    units: Mapping[Key, str] = field(default_factory=dict)

    def __hash__(self) -> int:
        return hash((self.levels, self.indices, self.cutoff, frozenset(self.units.items())))

    def structure(self) -> Meta:
        """The levels and indices alone, which hold for any molecule that joins these."""
        return Meta(self.levels, self.indices)

    def is_index(self, key: Key) -> bool:
        """Whether a field of a level holds atom indices."""
        return key in self.indices or (key[0] != "atoms" and key[-1] in INDEX_NAMES)


NO_META = Meta()


def merge_meta(metas: Iterable[Meta]) -> Meta:
    """The declarations that hold for molecules brought together from several places."""
    distinct = list({id(meta): meta for meta in metas}.values())
    if len(distinct) <= 1:
        return distinct[0] if distinct else NO_META
    units: dict[Key, str] = {}
    for meta in distinct:
        for key, unit in meta.units.items():
            if units.setdefault(key, unit) != unit:
                raise MolbatchError(
                    f"The field {show_key(key)} is in {units[key]} for some molecules and in "
                    f"{unit} for others. Convert them to one unit before joining them."
                )
    cutoffs = [meta.cutoff for meta in distinct if meta.cutoff is not None]
    return Meta(
        levels=frozenset().union(*(meta.levels for meta in distinct)),
        indices=frozenset().union(*(meta.indices for meta in distinct)),
        cutoff=min(cutoffs) if len(cutoffs) == len(distinct) else None,
        units=units,
    )
