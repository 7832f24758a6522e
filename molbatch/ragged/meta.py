"""Key paths name fields, and `Meta` holds the declarations that travel with them."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import lru_cache
from typing import TypeAlias, TypeGuard

from molbatch.checks import check_version
from molbatch.errors import MissingFieldError, MolbatchError
from molbatch.keys import GEOMETRY_KEYS, PAIR_KEYS, Key

KeyLike: TypeAlias = str | Sequence[str]
"""A key as users type it, such as "energy" or ("atoms", "forces")."""

RESERVED_KEY = "_molbatch"
RESERVED_IN_LEVELS = ("mask", "batch")
STANDARD_LEVELS = ("atoms", "pairs", "bonds")
MATRICES = "matrices"
INDEX_NAMES = ("i", "j", "k", "l")
JSON_VERSION = 1


def outdates_pairs(key: Key) -> bool:
    """Return whether the pairs may be incomplete once this field or group is set or removed."""
    return any(path[: len(key)] == key for path in (*GEOMETRY_KEYS, *PAIR_KEYS))


def is_key(index: object) -> TypeGuard[str | Key]:
    """Return whether `x[index]` asks for a field and not for molecules."""
    if isinstance(index, tuple):
        return bool(index) and all(isinstance(part, str) for part in index)
    return isinstance(index, str)


def as_key(key: KeyLike) -> Key:
    """Return a key as a tuple of names."""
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
    """Return each key as a tuple of names. A bare string is one key."""
    return [(keys,)] if isinstance(keys, str) else [as_key(key) for key in keys]


def keys_under(keys: Iterable[Key], paths: Collection[Key]) -> list[Key]:
    """Return the keys that equal one of the paths or lie in a group that one of them names."""
    wanted = set(paths)
    lengths = {len(path) for path in wanted}
    return [key for key in keys if not wanted.isdisjoint([key[:length] for length in lengths])]


def is_reserved_in_level(key: Key) -> bool:
    """Return whether a level's field would take the place of its mask or batch ids."""
    return len(key) == 2 and key[1] in RESERVED_IN_LEVELS


def check_one_structure(
    keys: Collection[Key],
    levels: Collection[str],
    parts: Collection[tuple[Iterable[Key], Collection[str], Meta]],
) -> None:
    """Refuse to bring together parts in which one name is a different kind of thing.

    Args:
        keys: The fields of all the parts.
        levels: The levels of all the parts.
        parts: Each part's own fields, levels and declarations.
    """
    clashes = [key[:end] for key in keys for end in range(1, len(key)) if key[:end] in keys]
    if len({meta.square for _, own_levels, meta in parts if MATRICES in own_levels}) > 1:
        clashes.append((MATRICES,))
    for own_keys, own_levels, _ in parts:
        clashes += [key[:1] for key in own_keys if key[0] in levels and key[0] not in own_levels]
    if clashes:
        raise MolbatchError(
            f"{show_key(clashes[0])} is a level or group in some molecules and something else in "
            "others. Rename one of the two."
        )


def show_key(key: Key) -> str:
    """Return the key as a user would type it."""
    return repr(key[0]) if len(key) == 1 else repr(key)


def missing_field(key: Key, known: Iterable[Key]) -> MissingFieldError:
    """Make the error for an unknown field, which lists the known ones and suggests the nearest."""
    names = {show_key(other): other for other in known}
    close = [name for name, other in names.items() if other[-1] == key[-1]]
    close = close or get_close_matches(show_key(key), list(names), n=1, cutoff=0.8)
    hint = f" Did you mean {close[0]}?" if close else ""
    listed = ", ".join(names) or "none"
    return MissingFieldError(f"There is no field {show_key(key)}.{hint} The fields are: {listed}.")


# Users' pickles name this class by its path.
@dataclass(frozen=True)
class Meta:
    """These declarations hold what the tensors cannot say about themselves.

    Attributes:
        levels: Levels besides the standard ones, for layouts whose shapes do not show them.
        indices: Atom-index fields besides those named i, j, k and l.
        cutoff: The distance in Å up to which the level "pairs" is known to be complete.
        units: The unit of each field whose unit is known.
        row_indices: Each field that holds rows of a level other than "atoms", with that level.
        square: Whether the level "matrices" is atom by atom. If not, its name means nothing.
    """

    levels: frozenset[str] = frozenset()
    indices: frozenset[Key] = frozenset()
    cutoff: float | None = None
    units: Mapping[Key, str] = field(default_factory=dict)
    # Older pickles lack these two, and so take the defaults from the class.
    row_indices: frozenset[tuple[Key, str]] = frozenset()
    square: bool = False

    def __hash__(self) -> int:
        return hash((self.levels, self.indices, self.cutoff, frozenset(self.units.items())))

    @property
    def needs_version_2(self) -> bool:
        """Whether it declares something that version 1 of the stored formats cannot."""
        return self.square or bool(self.row_indices)

    def to_json(self) -> str:
        """Return the declarations as the text that tensordict's files hold in place of a pickle."""
        sets = {name: sorted(getattr(self, name)) for name in ("levels", "indices", "row_indices")}
        rest = {"cutoff": self.cutoff, "units": list(self.units.items()), "square": self.square}
        return json.dumps({"version": JSON_VERSION, **sets, **rest})

    @staticmethod
    @lru_cache(64)
    def from_json(text: str) -> Meta:
        """Rebuild declarations from the result of `to_json`."""
        saved = json.loads(text)
        check_version("This saved batch", saved["version"], JSON_VERSION)
        return Meta(
            frozenset(saved["levels"]),
            frozenset(map(tuple, saved["indices"])),
            saved["cutoff"],
            {tuple(key): unit for key, unit in saved["units"]},
            frozenset((tuple(key), level) for key, level in saved["row_indices"]),
            saved["square"],
        )

    def structure(self) -> Meta:
        """Return the levels and indices alone, which hold for any molecule that joins these."""
        return replace(self, cutoff=None, units={})

    def without_cutoff(self) -> Meta:
        """Return the declarations for pairs that are no longer known to be complete."""
        return replace(self, cutoff=None)

    def restrict(self, names: Set[Key], levels: Collection[str]) -> Meta:
        """Return the declarations about these levels, and about the fields among `names`."""
        return Meta(
            self.levels.intersection(levels),
            self.indices.intersection(names),
            self.cutoff if "pairs" in levels else None,
            {key: unit for key, unit in self.units.items() if key in names},
            frozenset(entry for entry in self.row_indices if entry[0] in names),
            self.square and MATRICES in levels,
        )

    def is_square(self, level: str | None) -> bool:
        """Return whether a level holds atom-by-atom matrices."""
        return self.square and level == MATRICES

    def index_level(self, key: Key) -> str | None:
        """Return the level whose rows a field of a level holds, or None if it holds no indices."""
        for declared, level in self.row_indices:
            if declared == key:
                return level
        named = key[-1] in INDEX_NAMES and key[0] != "atoms" and not self.is_square(key[0])
        return "atoms" if named or key in self.indices else None

    def is_index(self, key: Key) -> bool:
        """Return whether a field of a level holds indices, of atoms or of another level's rows."""
        return self.index_level(key) is not None

    def declare_index(self, key: Key, level: str) -> Meta:
        """Return the declarations with a field as indices into a level, and both levels named."""
        levels = self.levels | {key[0], level}.difference(STANDARD_LEVELS)
        if level == "atoms":
            return replace(self, levels=levels, indices=self.indices | {key})
        return replace(self, levels=levels, row_indices=self.row_indices | {(key, level)})

    def declare_square(self) -> Meta:
        """Return the declarations with the level "matrices" as atom by atom."""
        return replace(self, levels=self.levels | {MATRICES}, square=True)

    def targets_of(self, keys: Collection[Key]) -> set[str]:
        """Return the levels that these fields point into. The atoms always count."""
        return {"atoms", *(level for key, level in self.row_indices if key in keys)}

    def dependents(self, paths: Collection[Key]) -> list[Key]:
        """Return the levels and fields that point into these levels, or into such levels in turn.

        A standard level stands on its own, so only its field that points there is listed.
        """
        found: list[Key] = []
        while further := {
            key if key[0] in STANDARD_LEVELS else key[:1]
            for key, level in self.row_indices
            if (level,) in paths or (level,) in found
        }.difference(found, paths):
            found += sorted(further)
        return found


NO_META = Meta()


def merge_meta(metas: Iterable[Meta]) -> Meta:
    """Return the declarations that hold for molecules brought together from several places."""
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
    indices = frozenset().union(*(meta.indices for meta in distinct))
    row_indices = frozenset().union(*(meta.row_indices for meta in distinct))
    targets = dict.fromkeys(indices, "atoms")
    for key, level in sorted(row_indices):
        if targets.setdefault(key, level) != level:
            raise MolbatchError(
                f"The field {show_key(key)} points into {targets[key]!r} for some molecules and "
                f"into {level!r} for others. Rename one of the two."
            )
    return Meta(
        levels=frozenset().union(*(meta.levels for meta in distinct)),
        indices=indices,
        cutoff=min(cutoffs) if len(cutoffs) == len(distinct) else None,
        units=units,
        row_indices=row_indices,
        square=any(meta.square for meta in distinct),
    )
