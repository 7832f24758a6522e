"""The builder turns the positions of some molecules into a finished packed batch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from molbatch.data.dataset import Dataset, frame_numbers
from molbatch.data.loader.transforms import Center
from molbatch.errors import MolbatchError, StructureError
from molbatch.geometry.neighbors import check_cutoff, count_pairs, neighbors
from molbatch.geometry.structures import structure_error
from molbatch.keys import CHARGE, DATASET_INDEX, GEOMETRY_KEYS, POSITIONS, Key
from molbatch.ragged import Batch, KeyLike, Molecules, as_keys, missing_field, pack
from molbatch.ragged.columns import Cast

Transform = Callable[..., Molecules]
"""A function of a packed batch, and of `generator` if it has a parameter of that name."""

# Stores' caches and saved loader states hold this name. It says all that the counts depend on
# besides the data. In those caches, `_BROKEN` stands for a structure that the search refuses.
_PAIR_COUNTS_NAME = "pairs-{cutoff!r}-{dtype}{moved}"
_BROKEN = -1


class Builder:
    """A builder gathers, transforms, casts, and only then finds pairs, so that they fit."""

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

    def keys(self) -> list[Key] | None:
        """Return the fields to gather from the data as it is now, or None for all."""
        if self.fields is None and self.cutoff is None:
            return None
        known = as_keys(self.data.keys())
        if self.cutoff is not None and POSITIONS not in known and len(self.data):
            raise missing_field(POSITIONS, known)
        wanted = known if self.fields is None else list(self.fields)
        if self.cutoff is not None:
            wanted = [path for path in wanted if path[0] != "pairs"]
        for path in wanted if len(self.data) else ():
            if not any(key[: len(path)] == path for key in known):
                raise missing_field(path, known)
        # Pairs mean nothing without their geometry, nor a centred dipole without the charge.
        if self.cutoff is not None or any(path[0] == "pairs" for path in wanted):
            wanted += GEOMETRY_KEYS
        centres = any(isinstance(transform, Center) for transform in self.transforms)
        if centres and any(path[-1].endswith("dipole") for path in wanted):
            wanted.append(CHARGE)
        keys = [key for key in known if any(key[: len(path)] == path for path in wanted)]
        return None if keys == known else keys

    def build(
        self, data: Dataset, positions: np.ndarray, keys: list[Key] | None, seed: Callable[[], int]
    ) -> Batch:
        """Return the batch of the molecules at [B] positions. `seed` is called for transforms."""
        batch = data.gather(positions, keys)
        if self.with_index:
            batch = _add_index(batch, data, positions)
        if batch.size and self.transforms:
            batch = self._apply_transforms(batch, torch.Generator().manual_seed(seed()))
        if self.dtype is not None:
            batch = self._cast(batch)
        if self.cutoff is None:
            return batch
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

    def levels(self) -> list[str]:
        """Return the levels that the batches will have."""
        stored = self.data.gather(torch.arange(0), self.keys()).offsets
        return list(dict.fromkeys(["atoms", *stored, *(["pairs"] if self.cutoff else [])]))

    def counts(self, level: str) -> np.ndarray:
        """Return each molecule's [N] rows in a level. With transforms, pairs are upper bounds."""
        if level != "pairs" or self.cutoff is None:
            return self.data.counts(level).int().numpy()
        known = as_keys(self.data.keys())
        keys = [key for key in GEOMETRY_KEYS if key in known]
        counts = self.data.per_molecule_cache(self.pair_counts_name, self._count_pairs, keys)
        if len(counts) and counts.min() == _BROKEN:
            # Searching the broken structure again raises the error that says what is wrong.
            count_pairs(self._cast(self.gather_one(int(counts.argmin()))), self.cutoff)
        return counts.numpy()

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
            result = transform(batch, generator=generator) if seeded else transform(batch)
            if result is None:
                raise MolbatchError(f"The transform {transform!r} gave None. Return the batch.")
            batch = pack(result)
        return batch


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
