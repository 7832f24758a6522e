"""A dataset is split by a seed, at random, by group or by stratum. A split can be saved."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from molbatch.checks import check_version, check_whole
from molbatch.data.groups import group_ids
from molbatch.data.strata import even_out, stratum_ids
from molbatch.errors import MolbatchError
from molbatch.keys import NUMBERS, POSITIONS
from molbatch.paths import PathLike, replacing
from molbatch.ragged import KeyLike
from molbatch.ragged.columns import as_positions
from molbatch.ragged.meta import is_key
from molbatch.ragged.summary import count_text
from molbatch.store.manifest import SPLITS

if TYPE_CHECKING:
    from molbatch.data.dataset import Dataset

Size: TypeAlias = float | Sequence[int] | np.ndarray | Tensor | None
"""A part of a split is a fraction, a count, a list of positions, or None for the rest."""
Stratify: TypeAlias = KeyLike | Sequence[KeyLike] | None
"""A split is stratified by one field or a list of them. A tuple is one nested key."""

# A saved split is an npz file of "owners", which is each molecule's part as int16, and "about",
# which is JSON with the entries "names", "by", "seed", "version", "identity" and any "stratify".
VERSION = 1
# The identity in saved splits depends on these.
_IDENTITY_KEYS = (NUMBERS, POSITIONS)
_IDENTITY_SAMPLE, _IDENTITY_CHUNK = 2**15, 1024


class Splits(dict[str, "Dataset"]):
    """The parts of a dataset, as views by name.

    Args:
        data: The whole dataset.
        owners: [len] the place in `about["names"]` of each molecule's part.
        about: The parts' "names", and the "by" and "seed" that they were drawn with.

    Attributes:
        positions: For each name, that view's positions in the dataset, in rising order.
    """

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

    def save(self, path: PathLike | None = None, *, overwrite: bool = False) -> None:
        """Save to a file, or with no path into the store. `Dataset.load_split` reads it back."""
        about = {**self._about, "version": VERSION, "identity": _identity(self._whole)}
        with replacing(_split_path(self._path, path), overwrite) as temporary:  # noqa: SIM117
            with open(temporary, "wb") as file:
                np.savez_compressed(file, owners=self._owners, about=json.dumps(about))


def draw_split(
    data: Dataset, sizes: Mapping[str, Any], by: KeyLike | None, stratify: Stratify, seed: int
) -> Splits:
    """Set aside the parts that are lists of positions, and draw the others from what is left."""
    seed = check_whole("The seed", seed, 0)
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
        wanted = _part_counts(drawn, len(free))
        owners[free] = indices[_deal(data[free], wanted, ", ".join(drawn), by, stratify, seed)]
    elif any(drawn.values()):
        raise MolbatchError(f"No molecules are left for {', '.join(drawn)}.")
    return Splits(data, owners, _describe(list(sizes), by, stratify, seed))


def draw_folds(
    data: Dataset, k: int, by: KeyLike | None, stratify: Stratify, seed: int
) -> list[Splits]:
    """Divide the data into `k` equal parts, and return the splits that hold out each in turn."""
    k, seed = check_whole("The number of folds", k, 2, 2**15), check_whole("The seed", seed, 0)
    if k > len(data):
        raise MolbatchError(f"{len(data)} molecules are too few for {k} folds. Ask for fewer.")
    wanted = np.bincount(np.arange(len(data)) % k)
    folds = _deal(data, wanted, f"{k} folds", by, stratify, seed)
    about = _describe(["train", "validation"], by, stratify, seed)
    return [Splits(data, (folds == fold).astype(np.int16), about) for fold in range(k)]


def _describe(
    names: list[str], by: KeyLike | None, stratify: Stratify, seed: int
) -> dict[str, Any]:
    return {"names": names, "by": by, "seed": seed} | ({"stratify": stratify} if stratify else {})


def _deal(
    data: Dataset, wanted: np.ndarray, names: str, by: KeyLike | None, stratify: Stratify, seed: int
) -> np.ndarray:
    """Return the [len] part of each molecule, for parts of the sizes `wanted`."""
    listed = [] if stratify is None else stratify if isinstance(stratify, list) else [stratify]
    keys = cast(list[KeyLike], listed)
    if not all(map(is_key, keys)):
        raise MolbatchError(
            "stratify takes a field's name, or a list of names. To use values of your own, add "
            "them as a field with data.map."
        )
    strata = stratum_ids(data, keys) if keys else None
    if by is None:
        groups, owners = np.arange(len(data)), np.empty(len(data), dtype=np.int16)
        owners[_permutation(len(data), seed)] = np.repeat(np.arange(len(wanted)), wanted)
    else:
        groups = group_ids(data, by)
        group_sizes = np.bincount(groups)
        if len(group_sizes) < np.count_nonzero(wanted):
            raise MolbatchError(
                f"Splitting by {by!r} gives {count_text(len(group_sizes), 'group')}, too few "
                f"for {names}. Split by something finer, or at random (by=None)."
            )
        owners = _deal_groups(group_sizes, wanted, seed)[groups]
    return owners if strata is None else even_out(owners, groups, strata, wanted, seed)


def read_split(data: Dataset, path: PathLike | None) -> Splits:
    """Return a saved split, which must have been made for the first molecules of `data`."""
    file = _split_path(data.path, path)
    other_molecules = MolbatchError(
        f"The split {file} was made for other molecules, or for another order. Load it with that "
        "dataset, or split this one anew."
    )
    try:
        with open(file, "rb") as handle, np.load(handle, allow_pickle=False) as saved:
            # A small archive can unpack to gigabytes.
            if sum(entry.file_size for entry in saved.zip.infolist()) > 8 * len(data) + 2**24:
                raise other_molecules
            about = json.loads(str(saved["about"]))
            check_version(f"The split {file}", about["version"], VERSION)
            owners, identity = saved["owners"], about["identity"]
            _check_owners(owners, about["names"])
    except FileNotFoundError as error:
        raise MolbatchError(
            f"There is no saved split at {file}. Make one with data.split(...).save()."
        ) from error
    except MolbatchError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy's header raise a dozen kinds.
        raise MolbatchError(
            f"{file} is not a saved split, or it is damaged. Restore it from a copy, or split "
            "again with the same sizes and seed."
        ) from error
    if len(owners) > len(data) or _identity(data[: len(owners)]) != identity:
        raise other_molecules
    return Splits(data, owners, about)


def _check_owners(owners: np.ndarray, names: object) -> None:
    """Raise ValueError unless each molecule is in exactly one of the named parts."""
    if not isinstance(names, list) or len({n for n in names if isinstance(n, str)}) < len(names):
        raise ValueError("The parts' names are not distinct texts.")
    if owners.ndim != 1 or owners.dtype.kind not in "iu":
        raise ValueError("The parts are not a list of whole numbers.")
    if ((owners < 0) | (owners >= len(names))).any():
        raise ValueError("A molecule is in no part.")


def _permutation(size: int, seed: int) -> np.ndarray:
    # NumPy promises a stable stream for the bit generator, but not for Generator.permutation.
    return np.argsort(np.random.PCG64(seed).random_raw(size), kind="stable")


def _part_counts(sizes: Mapping[str, float | None], total: int) -> np.ndarray:
    """Return the number of molecules in each part. None that was asked for is left empty."""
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


def _deal_groups(group_sizes: np.ndarray, wanted: np.ndarray, seed: int) -> np.ndarray:
    """Return each group's part. In random order, each joins the part that it leaves least full."""
    order = _permutation(len(group_sizes), seed)
    # Groups that could swamp the smallest part go first, while there is room to even them out.
    large = group_sizes[order] > wanted[wanted > 0].min(initial=group_sizes.sum()) / 2
    biggest_first = order[large][np.argsort(-group_sizes[order[large]], kind="stable")]
    order = np.concatenate([biggest_first, order[~large]])
    owners = np.empty(len(group_sizes), dtype=np.int16)
    targets = {part: int(count) for part, count in enumerate(wanted) if count}
    filled = dict.fromkeys(targets, 0)
    for dealt, (group, size) in enumerate(zip(order, group_sizes[order].tolist(), strict=True)):
        empty = [part for part in targets if not filled[part]]
        choices = empty if len(order) - dealt <= len(empty) else targets
        part = min(choices, key=lambda part: (filled[part] + size / 2) / targets[part])
        owners[group] = part
        filled[part] += size
    return owners


def _identity(data: Dataset) -> str:
    """Return a digest of the structures alone, which is the same in memory and in a store."""
    state = hashlib.sha256()
    if "atoms" in data.levels:
        state.update(data.counts().numpy().data)
    sample = data[:: len(data) // _IDENTITY_SAMPLE + 1]
    for chunk in sample.chunks(_IDENTITY_CHUNK, _IDENTITY_KEYS if NUMBERS in data else None):
        for _, column in sorted(chunk.fields.items()):
            if isinstance(column, Tensor):
                state.update(column.float().nan_to_num().numpy().tobytes())
    return state.hexdigest()


def _split_path(store: Path | None, path: PathLike | None) -> Path:
    if path is not None:
        return Path(path).expanduser()
    if store is None:
        raise MolbatchError(
            'This dataset is not a whole store, so give a path, such as "split.npz".'
        )
    return store / SPLITS
