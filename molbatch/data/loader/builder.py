"""The builder turns the positions of some molecules into a finished packed batch."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from molbatch.data.absence import Watch, any_by_molecule
from molbatch.data.dataset import Dataset, frame_numbers
from molbatch.data.loader.transforms import Center, RandomRotation
from molbatch.errors import MolbatchError, MolbatchWarning, StructureError
from molbatch.geometry.neighbors import check_cutoff, count_pairs, neighbors
from molbatch.geometry.structures import structure_error
from molbatch.keys import CHARGE, DATASET_INDEX, GEOMETRY_KEYS, PAIR_I, PAIR_KEYS, POSITIONS, Key
from molbatch.ragged import Batch, KeyLike, Meta, Molecules, as_keys, missing_field, pack, show_key
from molbatch.ragged.columns import Cast
from molbatch.ragged.meta import keys_under

Transform = Callable[..., Molecules]
"""A function of a packed batch, and of `generator` if it has a parameter of that name."""

# Stores' caches and saved loader states hold this name. It says all that the counts depend on
# besides the data. In those caches, `_BROKEN` stands for a structure that the search refuses.
_PAIR_COUNTS_NAME = "pairs-{cutoff!r}-{dtype}{moved}"
_BROKEN = -1
# Stores' caches hold this name too.
_PAIRS_MATCH_NAME = "pairs-match-{cutoff!r}"


class Builder:
    """A builder gathers, transforms, casts, and only then finds pairs, so that they fit.

    It gathers stored pairs in place of that only if they are certainly the same.
    """

    def __init__(
        self,
        data: Dataset,
        fields: Iterable[KeyLike] | None,
        transforms: Transform | Sequence[Transform] | None,
        dtype: torch.dtype | None,
        cutoff: float | None,
        with_index: bool,
    ) -> None:
        self.data = data
        self.fields = None if fields is None else as_keys(fields)
        self.transforms = _check_transforms(transforms)
        self.dtype = Cast.of("cpu", dtype, False).dtype
        self.cutoff = None if cutoff is None else check_cutoff(cutoff)
        self.with_index = with_index
        self._seeded = [_takes_generator(transform) for transform in self.transforms]
        self._warned: set[Key] = set()

    def keys(self) -> list[Key] | None:
        """Return the fields to gather from the data as it is now, or None for all."""
        if self.fields is None and self.cutoff is None:
            return None
        known = as_keys(self.data.keys())
        if self.cutoff is not None and POSITIONS not in known and len(self.data):
            raise missing_field(POSITIONS, known)
        wanted = known if self.fields is None else list(self.fields)
        if self.cutoff is not None:
            wanted = self._choose_pairs(wanted, known)
        for path in wanted if len(self.data) else ():
            if not any(key[: len(path)] == path for key in known):
                raise missing_field(path, known)
        if "pairs" in self.data.meta.targets_of(keys_under(known, wanted)):
            wanted += PAIR_KEYS
        # Pairs mean nothing without their geometry, nor a centred dipole without the charge.
        if self.cutoff is not None or any(path[0] == "pairs" for path in wanted):
            wanted += GEOMETRY_KEYS
        centres = any(isinstance(transform, Center) for transform in self.transforms)
        if centres and any(path[-1].endswith("dipole") for path in wanted):
            wanted.append(CHARGE)
        keys = keys_under(known, wanted)
        return None if keys == known else keys

    def build(
        self, data: Dataset, positions: np.ndarray, keys: list[Key] | None, seed: Callable[[], int]
    ) -> Batch:
        """Return the batch of the molecules at [B] positions. `seed` is called for transforms."""
        batch = data.gather(positions, keys)
        finds_pairs = self.cutoff is not None and PAIR_I not in batch.fields
        if self.with_index:
            batch = _add_index(batch, data, positions)
        if batch.size and self.transforms:
            batch = self._apply_transforms(batch, torch.Generator().manual_seed(seed()))
        if self.dtype is not None:
            batch = self._cast(batch)
        if self.cutoff is None or not finds_pairs:
            return batch
        if "pairs" in batch.offsets:
            self._warn_of_dropping(_on_pairs(batch.fields, batch.meta), "transforms come first")
            batch = batch.without(["pairs"])
        try:
            return neighbors(batch, self.cutoff)
        except StructureError as error:
            if batch.size != len(positions):
                raise
            # Only now does a batch without the field need the numbers of its molecules.
            numbered = _add_index(batch, data, positions)
            raise structure_error(numbered, error.position, error.fault) from None

    def gather_one(self, position: int) -> Batch:
        """Return one molecule with all its fields and its "dataset_index", to name in an error."""
        positions = np.array([position])
        return _add_index(self.data.gather(positions), self.data, positions)

    @property
    def pair_counts_name(self) -> str:
        """Return the name under which the dataset caches each molecule's number of pairs."""
        dtype = "stored" if self.dtype is None else str(self.dtype).removeprefix("torch.")
        moved = "-moved" if self.transforms else ""
        return _PAIR_COUNTS_NAME.format(cutoff=self.cutoff, dtype=dtype, moved=moved)

    def empty_batch(self) -> Batch:
        """Return the stored levels and declarations that the batches will have."""
        return self.data.gather(torch.arange(0), self.keys())

    def levels(self) -> list[str]:
        """Return the levels that the batches will have."""
        stored = self.empty_batch().offsets
        return list(dict.fromkeys(["atoms", *stored, *(["pairs"] if self.cutoff else [])]))

    def counts(self, level: str) -> np.ndarray:
        """Return each molecule's [N] rows in a level. With transforms, pairs are upper bounds."""
        if level != "pairs" or self.cutoff is None or PAIR_I in self.empty_batch().fields:
            return self.data.counts(level).int().numpy()
        known = as_keys(self.data.keys())
        keys = [key for key in GEOMETRY_KEYS if key in known]
        counts = self.data.per_molecule_cache(self.pair_counts_name, self._count_pairs, keys)
        if len(counts) and counts.min() == _BROKEN:
            # Searching the broken structure again raises the error that says what is wrong.
            count_pairs(self._cast(self.gather_one(int(counts.argmin()))), self.cutoff)
        return counts.numpy()

    def _choose_pairs(self, wanted: list[Key], known: list[Key]) -> list[Key]:
        """Return the wanted keys with the stored pairs if more rests on them and they are right.

        Otherwise the pairs are left to the search, and what rests on the stored ones is dropped.
        """
        meta = self.data.meta
        if resting := _on_pairs(keys_under(known, wanted), meta):
            if not (reason := self._reason_to_search(known)):
                return [*wanted, *PAIR_KEYS]
            self._warn_of_dropping(resting, reason)
        dropped = [("pairs",), *meta.dependents([("pairs",)])]
        unknown = [path for path in wanted if not keys_under(known, [path])]
        named = [*keys_under(known, wanted), *unknown]
        return [key for key in named if not keys_under([key], dropped)]

    def _reason_to_search(self, known: list[Key]) -> str:
        """Return why the stored pairs cannot serve for the cutoff, or "" if they can."""
        stored = self.data.meta.cutoff
        if stored is None or not set(known).issuperset(PAIR_KEYS):
            return "the stored ones have no known cutoff"
        if stored != self.cutoff:
            return f"the stored ones reach {stored} Å"
        if any(type(transform) not in (Center, RandomRotation) for transform in self.transforms):
            return "a transform of your own may move the atoms"
        # The recorded cutoff survives a change of the positions in place, so it is not trusted.
        name, keys = _PAIRS_MATCH_NAME.format(cutoff=stored), [*GEOMETRY_KEYS, *PAIR_KEYS]
        matches = self.data.per_molecule_cache(name, self._match_pairs, keys)
        if not matches.all():
            return (
                f"the stored ones of molecule {int((~matches).nonzero()[0])} do not fit its atoms"
            )
        return ""

    def _match_pairs(self, stored: Batch) -> Tensor:
        """Return [B] whether each molecule's stored pairs are those that the search finds."""
        assert self.cutoff is not None
        try:
            found = neighbors(stored.without(["pairs"]), self.cutoff)
        except StructureError:
            return torch.zeros(stored.size, dtype=torch.bool)
        matches = found.counts("pairs") == stored.counts("pairs")
        alike = matches.nonzero().squeeze(1)
        found, stored = found.take(alike), stored.take(alike)
        for key in PAIR_KEYS:
            matches[alike] &= ~any_by_molecule(found, key, found.column(key) != stored.column(key))
        return matches

    def _warn_of_dropping(self, keys: list[Key], reason: str) -> None:
        if self._warned.issuperset(keys):
            return
        self._warned.update(keys)
        warnings.warn(
            f"The loader finds its own pairs within {self.cutoff} Å, since {reason}, and so drops "
            f"{', '.join(map(show_key, keys))}. To keep them, leave out cutoff=. If you do not "
            "need stored fields, leave them out with fields=.",
            MolbatchWarning,
            stacklevel=5,
        )

    def _count_pairs(self, batch: Batch) -> Tensor:
        assert self.cutoff is not None
        try:
            if self.transforms:
                counts = count_pairs(batch, self.cutoff, self._rounding_error(batch))
            else:
                counts = count_pairs(self._cast(batch), self.cutoff)
        except StructureError:
            # The counts are shared among views, and a view may well leave the broken one out.
            if batch.size == 1:
                return torch.tensor([_BROKEN], dtype=torch.int32)
            half = batch.size // 2
            return torch.cat([self._count_pairs(batch[:half]), self._count_pairs(batch[half:])])
        return counts.clamp(max=2**31 - 1).int()

    def _rounding_error(self, batch: Batch) -> float:
        """Return the relative error that a few transforms and the cast can leave in coordinates."""
        held = [batch.column(key) for key in GEOMETRY_KEYS if key in batch.fields]
        stored = [torch.finfo(column.dtype).eps for column in held if column.is_floating_point()]
        return 16 * max(stored, default=0) + torch.finfo(self.dtype or torch.float64).eps / 2

    def _cast(self, batch: Batch) -> Batch:
        cast = Cast(None, self.dtype, False)
        fields = {
            key: cast.convert(key, column, key[0] in batch.offsets)
            for key, column in batch.fields.items()
            if isinstance(column, Tensor)
        }
        return batch.with_fields(fields, presence=batch.presence)

    def _apply_transforms(self, batch: Batch, generator: torch.Generator) -> Batch:
        for transform, seeded in zip(self.transforms, self._seeded, strict=True):
            options = {"generator": generator} if seeded else {}
            if type(transform) in (Center, RandomRotation):  # These keep what is absent absent.
                batch = transform(batch, **options)
                continue
            with Watch(batch, "A transform", self._warned) as watch:
                if (result := transform(batch, **options)) is None:
                    raise MolbatchError(f"The transform {transform!r} gave None. Return the batch.")
                batch = pack(result)
            batch = watch.keep_absent(batch)
        return batch


def _on_pairs(keys: Iterable[Key], meta: Meta) -> list[Key]:
    """Return the keys that new pairs would cost: further fields of pairs, and what points there."""
    lost = keys_under(keys, [("pairs",), *meta.dependents([("pairs",)])])
    return [key for key in lost if key not in PAIR_KEYS]


def _add_index(batch: Batch, data: Dataset, positions: np.ndarray) -> Batch:
    return batch.with_fields({DATASET_INDEX: frame_numbers(data, positions)})


def _check_transforms(transforms: Any) -> list[Transform]:
    if transforms is None:
        return []
    several = isinstance(transforms, Iterable) and not isinstance(transforms, str)
    listed = list(transforms) if several and not callable(transforms) else [transforms]
    for transform in listed:
        if isinstance(transform, type) or not callable(transform):
            raise MolbatchError(
                f"{transform!r} is not a transform. Give functions from a batch to a batch, such "
                "as mb.Center() or mb.RandomRotation()."
            )
    return listed


def _takes_generator(transform: Transform) -> bool:
    function = transform.forward if isinstance(transform, torch.nn.Module) else transform
    try:
        return "generator" in inspect.signature(function).parameters
    except ValueError:  # Some built-in callables have no signature.
        return False
