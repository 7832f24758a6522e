"""Seeded splits, at random or by group, and the files that they are saved in."""

from __future__ import annotations

import hashlib
import json
import math
import os
import zipfile
from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from molbatch.data.groups import group_ids
from molbatch.errors import MolbatchError
from molbatch.paths import replacing
from molbatch.ragged import KeyLike
from molbatch.ragged.columns import as_positions
from molbatch.store.manifest import SPLITS

if TYPE_CHECKING:
    from molbatch.data.dataset import Dataset

VERSION = 1
_SAMPLED = 2**15


class Splits(dict[str, "Dataset"]):
    """Views by name. `positions[name]` are a view's positions in the dataset, in order."""

    def __init__(self, data: Dataset, owners: np.ndarray, about: dict[str, Any]) -> None:
        self.positions = {
            name: torch.from_numpy(np.flatnonzero(owners == index))
            for index, name in enumerate(about["names"])
        }
        super().__init__({name: data[chosen] for name, chosen in self.positions.items()})
        self._whole, self._path = data[: len(owners)], data.path
        self._owners, self._about = owners, about

    def __repr__(self) -> str:
        return f"Splits({', '.join(f'{name}={len(view)}' for name, view in self.items())})"

    def save(self, path: str | os.PathLike[str] | None = None, *, overwrite: bool = False) -> None:
        """Save to a file, or with no path into the store. `Dataset.load_split` reads it back."""
        about = {**self._about, "version": VERSION, "identity": _identity(self._whole)}
        with replacing(_file(self._path, path), overwrite) as temporary:  # noqa: SIM117
            with open(temporary, "wb") as file:
                np.savez_compressed(file, owners=self._owners, about=json.dumps(about))


def split(data: Dataset, sizes: Mapping[str, Any], by: KeyLike | None, seed: int) -> Splits:
    if not isinstance(seed, Integral) or seed < 0:
        raise MolbatchError(f"The seed must be a whole number from 0 up, not {seed!r}.")
    owners = np.full(len(data), -1, dtype=np.int16)
    drawn = {}
    for index, (name, size) in enumerate(sizes.items()):
        if size is None or np.ndim(size) == 0:
            drawn[name] = size
            continue
        positions = as_positions(size, len(data)).cpu().numpy()
        if (owners[positions] >= 0).any() or len(np.unique(positions)) < len(positions):
            raise MolbatchError(f"{name} has positions that were given before. Give each once.")
        owners[positions] = index
    free = np.flatnonzero(owners < 0)
    if len(free) or not sizes:
        indices = np.array([list(sizes).index(name) for name in drawn], dtype=np.int16)
        owners[free] = indices[_draw(data[free], drawn, by, seed)]
    elif any(drawn.values()):
        raise MolbatchError(f"No molecules are left for {', '.join(drawn)}.")
    return Splits(data, owners, {"names": list(sizes), "by": by, "seed": int(seed)})


def _draw(
    data: Dataset, sizes: Mapping[str, float | None], by: KeyLike | None, seed: int
) -> np.ndarray:
    """[len] the entry of `sizes` that each molecule goes to."""
    wanted = _counts(sizes, len(data))
    if by is None:
        owners = np.empty(len(data), dtype=np.int16)
        owners[_permutation(len(data), seed)] = np.repeat(np.arange(len(wanted)), wanted)
        return owners
    groups = group_ids(data, by)
    members = np.bincount(groups)
    if len(members) < np.count_nonzero(wanted):
        raise MolbatchError(
            f"Splitting by {by!r} gives {len(members)} group{'s' * (len(members) != 1)}, too few "
            f"for {', '.join(sizes)}. Split by something finer, or at random (by=None)."
        )
    return _deal(members, wanted, seed)[groups]


def load(data: Dataset, path: str | os.PathLike[str] | None) -> Splits:
    file = _file(data.path, path)
    try:
        with open(file, "rb") as handle, np.load(handle, allow_pickle=False) as saved:
            about = json.loads(str(saved["about"]))
            if about["version"] > VERSION:
                raise MolbatchError(
                    f"The split {file} has format version {about['version']}, and this molbatch "
                    f"reads up to {VERSION}. Upgrade molbatch."
                )
            owners, identity = saved["owners"], about["identity"]
    except FileNotFoundError as error:
        raise MolbatchError(
            f"There is no saved split at {file}. Make one with data.split(...).save()."
        ) from error
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise MolbatchError(f"{file} is not a saved split, or it is damaged.") from error
    if len(owners) > len(data) or _identity(data[: len(owners)]) != identity:
        raise MolbatchError(
            f"The split {file} was made for other molecules ({len(owners)} of them), or for "
            "another order. Load it with that dataset, or split this one anew."
        )
    return Splits(data, owners, about)


def _permutation(size: int, seed: int) -> np.ndarray:
    # NumPy promises a stable stream for the bit generator, but not for Generator.permutation.
    return np.argsort(np.random.PCG64(seed).random_raw(size), kind="stable")


def _counts(sizes: Mapping[str, float | None], total: int) -> np.ndarray:
    example = "as in split(train=0.8, validation=100, test=None)"
    for name, size in sizes.items():
        limit = total if isinstance(size, Integral) else 1
        if size is not None and not (isinstance(size, Real) and 0 <= size <= limit):
            raise MolbatchError(
                f"{name}={size!r} is neither a fraction nor a count of up to {total} molecules. "
                f"Give sizes {example}."
            )
    rest = [size is None for size in sizes.values()]
    if not sizes or sum(rest) > 1:
        raise MolbatchError(
            f"{total} molecules need a part. Name the parts and their sizes, at most one of them "
            f"None, {example}."
        )
    exact = np.array(
        [size if isinstance(size, Integral) else (size or 0) * total for size in sizes.values()],
        dtype=np.float64,
    )
    left = total - exact.sum()
    if not math.isclose(exact.sum(), total, rel_tol=1e-9) and (left < 0 or not any(rest)):
        raise MolbatchError(
            f"The sizes add up to {exact.sum():.10g} of {total} molecules. Make them add up to "
            f"all, or let one be None for the rest, {example}."
        )
    exact[rest] = max(left, 0)
    counts = np.floor(exact + 1e-6).astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    for part in np.flatnonzero((exact > 1e-6) & (counts == 0)):
        if counts.max() < 2:
            raise MolbatchError(f"{total} molecules are too few for {', '.join(sizes)}.")
        counts[counts.argmax()] -= 1
        counts[part] = 1
    return counts


def _deal(members: np.ndarray, wanted: np.ndarray, seed: int) -> np.ndarray:
    """A part for each group. Each goes, in random order, to the part that it leaves least full."""
    order = _permutation(len(members), seed)
    # Groups that could swamp the smallest part go first, while there is room to even them out.
    large = members[order] > wanted[wanted > 0].min(initial=members.sum()) / 2
    biggest_first = order[large][np.argsort(-members[order[large]], kind="stable")]
    order = np.concatenate([biggest_first, order[~large]])
    owners = np.empty(len(members), dtype=np.int16)
    targets = {part: int(count) for part, count in enumerate(wanted) if count}
    filled = dict.fromkeys(targets, 0)
    for dealt, (group, size) in enumerate(zip(order, members[order].tolist(), strict=True)):
        empty = [part for part in targets if not filled[part]]
        choices = empty if len(order) - dealt <= len(empty) else targets
        part = min(choices, key=lambda part: (filled[part] + size / 2) / targets[part])
        owners[group] = part
        filled[part] += size
    return owners


def _identity(data: Dataset) -> str:
    """A digest of the structures that is the same in memory and in a store, whatever the labels."""
    state = hashlib.sha256()
    keys = [("atoms", "numbers"), ("atoms", "positions")]
    if "atoms" in data.levels:
        state.update(data.counts().numpy().data)
    sample = data[:: len(data) // _SAMPLED + 1]
    for chunk in sample.chunks(1024, keys if keys[0] in data else None):
        for _, column in sorted(chunk.fields.items()):
            if isinstance(column, Tensor):
                state.update(column.float().nan_to_num().numpy().tobytes())
    return state.hexdigest()


def _file(store: Path | None, path: str | os.PathLike[str] | None) -> Path:
    if path is not None:
        return Path(path).expanduser()
    if store is None:
        raise MolbatchError(
            'This dataset is not a whole store, so give a path, such as "split.npz".'
        )
    return store / SPLITS
