"""`Loader` holds the settings and the place in the epochs, and makes the pass over the data."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Generic, Literal, Self, TypedDict, TypeVar, Unpack, overload

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import distributed

from molbatch.checks import check_whole
from molbatch.data.dataset import Dataset
from molbatch.data.loader.budgets import LIMIT_NAMES, Limits
from molbatch.data.loader.builder import Builder, Transform
from molbatch.data.loader.filler import Capacity, add_filler, pad_to_capacity, refuse_matrices
from molbatch.data.loader.prefetch import map_in_background, stage_batch
from molbatch.data.loader.schedule import Schedule
from molbatch.data.loader.state import Place, restore_state, save_state
from molbatch.data.loader.weights import Sampling, Weights
from molbatch.data.opening import Data, as_dataset
from molbatch.devices import check_device
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.keys import NUMBERS, Key
from molbatch.ragged import Batch, KeyLike, Molecules, as_layout
from molbatch.ragged.padded import choose_widths, to_padded

LAYOUTS = ("packed", "padded", "nested", "lazy")

_Layout = TypeVar("_Layout", bound=Molecules, covariant=True)


class _LoaderKeywords(TypedDict, total=False):
    """The keywords of `Loader` other than `layout`, for its overloads."""

    max_atoms: int | None
    max_pairs: int | None
    max_padded_atoms: int | None
    cutoff: float | None
    shuffle: bool
    seed: int
    weights: Weights | None
    drop_last: bool
    by_size: bool | None
    fields: Iterable[KeyLike] | None
    dtype: torch.dtype | None
    transforms: Transform | Sequence[Transform] | None
    with_index: bool
    fixed_shapes: bool
    steps_per_epoch: int | Literal["auto"] | None
    rank: int | None
    world_size: int | None
    device: torch.device | str | int | None
    prefetch: int | None


class Loader(Generic[_Layout]):
    """A loader yields batches of molecules, by default each molecule once an epoch.

    Args:
        data: A `Dataset`, or anything that one can be made from.
        batch_size: The most molecules in a batch. With no budget at all it is 32.
        max_atoms: The most atoms in a batch.
        max_pairs: The most pairs in a batch: those within `cutoff`, or else the stored ones.
        max_padded_atoms: The most that molecules × the atoms of the largest among them may be.
        cutoff: Adds the level "pairs", complete up to this many Å. Stored pairs keep their further
            fields and triplets if they are the same pairs; if not, a warning names what is lost.
        shuffle: Packs the batches anew each epoch, from `seed` and the epoch alone.
        seed: Also seeds the transforms. All ranks need the same one.
        weights: A per-molecule field, or one number a molecule. An epoch then draws as many
            molecules as there are, each in proportion to its weight. This turns on `shuffle`.
        drop_last: Leaves out a last batch that is not full, and batches that not all ranks match.
        layout: "packed", "padded", "nested" or "lazy".
        by_size: Puts similar sizes together. By default, on when shuffling into padded batches.
        fields: The keys, groups or levels to load. Pairs bring positions, cell and pbc along.
        dtype: Casts the floats of levels, and the cell. Energies keep their precision.
        transforms: Functions from a packed batch to a batch, run before the cast and the pairs.
            One with a parameter `generator` is given a seeded `torch.Generator`.
        with_index: Adds "dataset_index", each molecule's position in `data`.
        fixed_shapes: Fills all batches to the same shapes. "filler" marks the added molecules.
        steps_per_epoch: "auto" gives all epochs one length, still with each molecule once. A
            number cuts an endless run of such epochs into passes of that many steps.
        rank: This process's place among `world_size`. Both default to `torch.distributed`'s.
        world_size: The number of ranks that share each epoch. 1 turns sharing off.
        device: Where the batches go.
        prefetch: Batches built ahead on a background thread: by default 2 with a `device`, else 0.
    """

    # A loader that was pickled before these options existed has neither attribute.
    _sampling: Sampling | None = None
    _drop_last = False

    @overload
    def __init__(
        self: Loader[Batch],
        data: Data,
        batch_size: int | None = None,
        *,
        layout: Literal["packed"] = "packed",
        **options: Unpack[_LoaderKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: Loader[TensorDictBase],
        data: Data,
        batch_size: int | None = None,
        *,
        layout: Literal["padded", "nested", "lazy"],
        **options: Unpack[_LoaderKeywords],
    ) -> None: ...
    def __init__(
        self,
        data: Data,
        batch_size: int | None = None,
        *,
        max_atoms: int | None = None,
        max_pairs: int | None = None,
        max_padded_atoms: int | None = None,
        cutoff: float | None = None,
        shuffle: bool = False,
        seed: int = 0,
        weights: Weights | None = None,
        drop_last: bool = False,
        layout: Literal["packed", "padded", "nested", "lazy"] = "packed",
        by_size: bool | None = None,
        fields: Iterable[KeyLike] | None = None,
        dtype: torch.dtype | None = None,
        transforms: Transform | Sequence[Transform] | None = None,
        with_index: bool = False,
        fixed_shapes: bool = False,
        steps_per_epoch: int | Literal["auto"] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        device: torch.device | str | int | None = None,
        prefetch: int | None = None,
    ) -> None:
        if layout not in LAYOUTS:
            raise MolbatchError(f"The layout cannot be {layout!r}. Choose {', '.join(LAYOUTS)}.")
        if fixed_shapes and layout not in ("packed", "padded"):
            raise MolbatchError(
                f"The layout cannot be {layout!r} with fixed_shapes. Choose packed or padded."
            )
        if steps_per_epoch not in (None, "auto"):
            steps_per_epoch = check_whole("steps_per_epoch, unless 'auto',", steps_per_epoch)
        shuffle = shuffle or weights is not None
        if by_size is None:
            by_size = shuffle and layout == "padded" and not fixed_shapes
        self._limits = Limits.of(batch_size, max_atoms, max_pairs, max_padded_atoms)
        self._shuffle, self._by_size = bool(shuffle), bool(by_size)
        self._seed = check_whole("seed", seed, 0)
        self._drop_last = bool(drop_last)
        self._layout, self._fixed_shapes = layout, fixed_shapes
        self._steps_per_epoch = steps_per_epoch
        self._ranks = rank, world_size
        self._device = None if device is None else check_device(device)
        if prefetch is None:
            prefetch = 0 if device is None else 2
        self._prefetch = check_whole("prefetch", prefetch, 0)
        self._place = Place(epoch=0)
        self._builder = Builder(as_dataset(data), fields, transforms, dtype, cutoff, with_index)
        self._builder.keys()
        self._sampling = None if weights is None else Sampling(self.dataset, weights)
        schedule = self._schedule()  # Mistakes show now, and not at the first batch.
        if drop_last and len(self.dataset):
            next(schedule.batches(0, 0))
        if fixed_shapes and layout == "packed":
            refuse_matrices(self._builder.empty_batch())

    @property
    def dataset(self) -> Dataset:
        """Return the dataset that the batches come from."""
        return self._builder.data

    @property
    def epoch(self) -> int:
        """Return the epoch under way. It advances as its last batch is handed out."""
        return self._place.epoch

    def __len__(self) -> int:
        """Return the number of batches that the coming pass gives this rank.

        With `steps_per_epoch` it is the whole epoch's even after a state is loaded: a framework
        that asks once counts the steps already taken itself, and would cut every later epoch short.
        """
        schedule = self._schedule()
        epoch, step = self._place.next_start(self._extent(schedule))
        return schedule.steps(epoch) - (0 if self._steps_per_epoch else step)

    def __iter__(self) -> Iterator[_Layout]:
        schedule, keys = self._schedule(), self._builder.keys()
        extent = self._extent(schedule)
        epoch, start = self._place.next_start(extent)
        if self._place.resuming and not start:
            warnings.warn(
                f"The data or the number of ranks changed after the state was loaded, so the rest "
                f"of epoch {self._place.epoch} is left out and epoch {epoch} begins.",
                MolbatchWarning,
                stacklevel=2,
            )
        # Each pass has a place of its own, so one that has been overtaken moves nothing.
        self._place = place = Place(epoch, start, extent, resuming=start > 0)
        if len(schedule.sizes.atoms) == 0:
            place.advance(last=True)
            return
        # Appending to a part of a concatenation would shift the positions that were just planned.
        data = Dataset(self.dataset._source.snapshot())
        capacity, element = self._capacity(schedule), self._filler_element()

        def work(job: tuple[int, tuple[np.ndarray, bool]]) -> tuple[Callable[[], Any], bool]:
            step, (positions, last) = job
            seed = functools.partial(schedule.transform_seed, epoch, step)
            return self._load(data, positions, keys, seed, capacity, element, epoch), last

        jobs = enumerate(schedule.batches(epoch, start), start)
        with closing(map_in_background(work, jobs, self._prefetch)) as results:
            for finish, last in results:
                batch = finish()
                place.advance(last)
                yield batch

    def set_epoch(self, epoch: int) -> None:
        """Make this the coming pass. A state just loaded for the same epoch keeps its place."""
        epoch = check_whole("epoch", epoch, 0)
        if not (self._place.resuming and self._place.epoch == epoch):
            self._place = Place(epoch)

    def shard(self, rank: int, world_size: int) -> Self:
        """Give only this rank's batches from the coming pass on, and return this same loader."""
        self._ranks = _check_ranks(rank, world_size)
        return self

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch handed out, as plain values. All ranks agree."""
        return save_state(self._place, self._seed, self.dataset, self._settings())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the coming pass continue from a `state_dict`, with that run's seed."""
        extent = len(self.dataset), _check_ranks(*self._ranks)[1]
        self._place, self._seed = restore_state(state, self.dataset, self._settings(), extent)

    def _settings(self) -> dict[str, Any]:
        """Return all that decides the batches besides data, seed and ranks, by its stored name."""
        counts_pairs = self._limits.max_pairs is not None
        return {
            **dict(zip(LIMIT_NAMES, self._limits, strict=True)),
            "shuffle": self._shuffle,
            "by_size": self._by_size,
            "steps_per_epoch": self._steps_per_epoch,
            "cutoff": self._builder.cutoff,
            "pair counts": self._builder.pair_counts_name if counts_pairs else None,
            "fixed width": self._fixed_width and self._limits.max_padded_atoms is not None,
            # States from before these options have no entries for them.
            **({"weights": self._sampling.digest()} if self._sampling else {}),
            **({"drop_last": True} if self._drop_last else {}),
        }

    @property
    def _fixed_width(self) -> bool:
        return self._fixed_shapes and self._layout == "padded"

    def _schedule(self) -> Schedule:
        rank, world_size = _check_ranks(*self._ranks)
        sizes = self._limits.sizes(self._builder, needed=self._by_size or world_size > 1)
        budget = self._limits.budget(self._builder, sizes, self._fixed_width)
        return Schedule(
            sizes, budget, self._shuffle, self._seed, self._by_size, rank, world_size,
            self._steps_per_epoch, self._sampling.shares() if self._sampling else None,
            self._drop_last,
        )  # fmt: skip

    @staticmethod
    def _extent(schedule: Schedule) -> tuple[int, int]:
        return len(schedule.sizes.atoms), schedule.world_size

    def _capacity(self, schedule: Schedule) -> Capacity | None:
        if not self._fixed_shapes:
            return None
        return self._limits.capacity(self._builder, self._layout == "padded", schedule.shares)

    def _filler_element(self) -> int:
        """Return an atomic number of the data, for the filler of a batch that has no atoms."""
        if not self._fixed_shapes:
            return 0
        largest = self.dataset.gather(self.dataset.counts().argmax().reshape(1))
        return int(largest[NUMBERS][0]) if NUMBERS in largest and largest.rows() else 0

    def _load(
        self,
        data: Dataset,
        positions: np.ndarray,
        keys: list[Key] | None,
        seed: Callable[[], int],
        capacity: Capacity | None,
        element: int,
        epoch: int,
    ) -> Callable[[], Any]:
        """Build a batch in the background, and return what is left for the caller."""
        batch = self._builder.build(data, positions, keys, seed)
        if self._builder.transforms:
            self._limits.require_within(batch)
        if capacity is not None:
            batch = add_filler(batch, capacity, element)
        return self._stage(batch, capacity, epoch)

    def _stage(self, batch: Batch, capacity: Capacity | None, epoch: int) -> Callable[[], Any]:
        """Do a batch's last work in the background, and return what is left for the caller."""
        lay_out, receive = self._layout_function(batch, capacity), stage_batch(batch, self._device)
        return lambda: lay_out(receive()[0])

    def _layout_function(self, batch: Batch, capacity: Capacity | None) -> Callable[[Batch], Any]:
        """Return the step from packed to the layout. Widths are read now, so no GPU must wait."""
        if self._layout == "packed":
            return lambda moved: moved
        if self._layout != "padded":
            return lambda moved: as_layout(moved, self._layout)
        if capacity is not None:
            return lambda moved: pad_to_capacity(moved, capacity)
        widths = choose_widths(batch, {}, 1)
        return lambda moved: to_padded(moved, widths)


def _check_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return the rank and world size, taking those not given from `torch.distributed`."""
    joined = distributed.is_available() and distributed.is_initialized()
    if world_size is None:
        world_size = distributed.get_world_size() if joined else 1
    world_size = check_whole("world_size", world_size)
    if rank is None:
        if world_size > 1 and not joined:
            raise MolbatchError(
                f"world_size={world_size} needs a rank too, as torch.distributed is not running."
            )
        rank = distributed.get_rank() if world_size > 1 else 0
    if check_whole("rank", rank, 0) >= world_size:
        raise MolbatchError(f"rank={rank} must be below world_size, which is {world_size}.")
    return int(rank), world_size
