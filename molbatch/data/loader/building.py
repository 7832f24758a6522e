"""From the positions of some molecules to a finished packed batch."""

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
from molbatch.geometry.neighbors import checked_cutoff, count_pairs, neighbors
from molbatch.keys import DATASET_INDEX, GEOMETRY_KEYS, POSITIONS, Key
from molbatch.ragged import Batch, KeyLike, as_keys, missing_field, pack
from molbatch.ragged.trees import Cast

Transform = Callable[..., Any]
_BROKEN = -1


class Builder:
    """Gathers, transforms, casts and only then finds pairs, so that they fit what is handed out."""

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
        self.transforms = _checked_transforms(transforms)
        self.dtype = Cast.of("cpu", dtype, False).dtype
        self.cutoff = None if cutoff is None else checked_cutoff(cutoff)
        self.with_index = with_index
        self._seeded = [_takes_generator(transform) for transform in self.transforms]

    def keys(self) -> list[Key] | None:
        """The fields to gather from the data as it is now, or None for all."""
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
            wanted.append(("charge",))
        keys = [key for key in known if any(key[: len(path)] == path for path in wanted)]
        return None if keys == known else keys

    def build(
        self, data: Dataset, positions: np.ndarray, keys: list[Key] | None, seed: Callable[[], int]
    ) -> Batch:
        batch, index = data.gather(positions, keys), frame_numbers(data, positions)
        if self.with_index:
            batch = batch.with_fields({DATASET_INDEX: index})
        if batch.size and self.transforms:
            batch = self._transformed(batch, torch.Generator().manual_seed(seed()))
        if self.dtype is not None:
            batch = self._cast(batch)
        if self.cutoff is None:
            return batch
        try:
            return neighbors(batch, self.cutoff)
        except StructureError as error:
            if batch.size != len(positions):
                raise
            raise error.at(int(index[error.position])) from None

    @property
    def pair_counts_name(self) -> str:
        """Names all that the counts of pairs depend on, beside the data."""
        dtype = "stored" if self.dtype is None else str(self.dtype).removeprefix("torch.")
        return f"pairs-{self.cutoff!r}-{dtype}{'-moved' if self.transforms else ''}"

    def levels(self) -> list[str]:
        """The levels that the batches will have."""
        stored = self.data.gather(torch.arange(0), self.keys()).offsets
        return list(dict.fromkeys(["atoms", *stored, *(["pairs"] if self.cutoff else [])]))

    def counts(self, level: str) -> np.ndarray:
        """[N] rows that each molecule will have in a level. After transforms, an upper bound."""
        if level != "pairs" or self.cutoff is None:
            return self.data.counts(level).int().numpy()
        known = as_keys(self.data.keys())
        keys = [key for key in GEOMETRY_KEYS if key in known]
        counts = (
            self.data.per_molecule_cache(self.pair_counts_name, self._count_pairs, keys)
            .cpu()
            .numpy()
        )
        if len(counts) and counts.min() == _BROKEN:
            position = int(counts.argmin())
            try:
                count_pairs(self._cast(self.data.gather(torch.tensor([position]))), self.cutoff)
            except StructureError as error:
                raise error.at(int(frame_numbers(self.data)[position])) from None
        return counts

    def _count_pairs(self, batch: Batch) -> Tensor:
        assert self.cutoff is not None
        try:
            if self.transforms:
                counts = count_pairs(batch, self.cutoff, self._rounding(batch))
            else:
                counts = count_pairs(self._cast(batch), self.cutoff)
        except StructureError:
            # The counts are shared among views, and a view may well leave the broken one out.
            if batch.size == 1:
                return torch.tensor([_BROKEN], dtype=torch.int32)
            half = batch.size // 2
            return torch.cat([self._count_pairs(batch[:half]), self._count_pairs(batch[half:])])
        return counts.clamp(max=2**31 - 1).int()

    def _rounding(self, batch: Batch) -> float:
        """The relative error that a few transforms and then the cast can leave in coordinates."""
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

    def _transformed(self, batch: Batch, generator: torch.Generator) -> Batch:
        for transform, seeded in zip(self.transforms, self._seeded, strict=True):
            result = transform(batch, generator=generator) if seeded else transform(batch)
            if result is None:
                raise MolbatchError(f"The transform {transform!r} gave None. Return the batch.")
            batch = pack(result)
        return batch


def _checked_transforms(transforms: Any) -> list[Transform]:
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
