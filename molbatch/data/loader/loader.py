"""The loader: its settings, its place in the epochs, and the pass over the data."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal

import numpy as np
import torch

from molbatch.data.dataset import Dataset
from molbatch.data.loader.budgets import Limits
from molbatch.data.loader.building import Builder, Transform
from molbatch.data.loader.checks import checked_device, checked_ranks, whole_number
from molbatch.data.loader.feeding import in_background, sender_to
from molbatch.data.loader.filling import Capacity, fill, pad_to_capacity
from molbatch.data.loader.schedule import Schedule
from molbatch.data.loader.state import Place, restored, saved
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.keys import NUMBERS
from molbatch.ragged import Batch, KeyLike, as_layout
from molbatch.ragged.padded import choose_widths, to_padded

LAYOUTS = ("packed", "padded", "nested", "lazy")


class Loader:
    """Batches of molecules, each built by one gather a field. Each molecule comes once an epoch.

    Args:
        data: A `Dataset`, or anything that one can be made from.
        batch_size: The most molecules in a batch. With no budget at all it is 32.
        max_atoms: The most atoms in a batch.
        max_pairs: The most pairs in a batch: those within `cutoff`, or else the stored ones.
        max_padded_atoms: The most that molecules × the atoms of the largest among them may be.
        cutoff: Adds the level "pairs", complete up to this many Å.
        shuffle: Packs the batches anew each epoch, from `seed` and the epoch alone.
        seed: Also seeds the transforms. All ranks need the same one.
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

    def __init__(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        max_atoms: int | None = None,
        max_pairs: int | None = None,
        max_padded_atoms: int | None = None,
        cutoff: float | None = None,
        shuffle: bool = False,
        seed: int = 0,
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
        if layout not in LAYOUTS[: 2 if fixed_shapes else 4]:
            choices = ", ".join(LAYOUTS) if layout not in LAYOUTS else "packed or padded"
            note = " with fixed_shapes" if layout in LAYOUTS else ""
            raise MolbatchError(f"The layout cannot be {layout!r}{note}. Choose {choices}.")
        if steps_per_epoch not in (None, "auto"):
            steps_per_epoch = whole_number("steps_per_epoch, unless 'auto',", steps_per_epoch, 1)
        if by_size is None:
            by_size = shuffle and layout == "padded" and not fixed_shapes
        self._limits = Limits.of(batch_size, max_atoms, max_pairs, max_padded_atoms)
        self._shuffle, self._by_size = bool(shuffle), bool(by_size)
        self._seed = whole_number("seed", seed, 0)
        self._layout, self._fixed_shapes = layout, fixed_shapes
        self._steps_per_epoch = steps_per_epoch
        self._ranks = rank, world_size
        self._device = checked_device(device)
        default_prefetch = 0 if device is None else 2
        self._prefetch = whole_number(
            "prefetch", default_prefetch if prefetch is None else prefetch, 0
        )
        self._place = Place(epoch=0)
        dataset = data if isinstance(data, Dataset) else Dataset(data)
        self._builder = Builder(dataset, fields, transforms, dtype, cutoff, with_index)
        self._builder.keys()
        self._schedule()  # Mistakes show now, and not at the first batch.

    @property
    def dataset(self) -> Dataset:
        return self._builder.data

    @property
    def epoch(self) -> int:
        """The epoch under way. It advances as its last batch is handed out."""
        return self._place.epoch

    def __len__(self) -> int:
        """The number of batches that the coming pass gives this rank.

        With `steps_per_epoch` it is the whole epoch's even after a state is loaded: a framework
        that asks once counts the steps already taken itself, and would cut every later epoch short.
        """
        schedule = self._schedule()
        epoch, step = self._place.coming(self._extent(schedule))
        return schedule.steps(epoch) - (0 if self._steps_per_epoch else step)

    def __iter__(self) -> Iterator[Any]:
        schedule, keys = self._schedule(), self._builder.keys()
        extent = self._extent(schedule)
        epoch, start = self._place.coming(extent)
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
        data, send = Dataset(self.dataset._source.pinned()), sender_to(self._device)
        capacity, element = self._capacity(), self._first_element()

        def work(job: tuple[int, tuple[np.ndarray, bool]]) -> tuple[Callable[[], Any], bool]:
            step, (positions, last) = job
            batch = self._builder.build(
                data, positions, keys, lambda: schedule.transform_seed(epoch, step)
            )
            if self._builder.transforms:
                self._limits.require_within(batch)
            if capacity is not None:
                batch = fill(batch, capacity, element)
            lay_out, receive = self._laying_out(batch, capacity), send(batch)
            return lambda: lay_out(receive()), last

        jobs = enumerate(schedule.batches(epoch, start), start)
        with closing(in_background(work, jobs, self._prefetch)) as results:
            for finish, last in results:
                batch = finish()
                place.advance(last)
                yield batch

    def set_epoch(self, epoch: int) -> None:
        """Make this the coming pass. A state just loaded for the same epoch keeps its place."""
        epoch = whole_number("epoch", epoch, 0)
        if not (self._place.resuming and self._place.epoch == epoch):
            self._place = Place(epoch)

    def shard(self, rank: int, world_size: int) -> Loader:
        """From the coming pass on, give only this rank's batches. Returns this same loader."""
        self._ranks = checked_ranks(rank, world_size)
        return self

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out, as plain values. All ranks have the same."""
        return saved(self._place, self._seed, self.dataset, self._settings())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the coming pass continue from a `state_dict`, with that run's seed."""
        extent = len(self.dataset), checked_ranks(*self._ranks)[1]
        self._place, self._seed = restored(state, self.dataset, self._settings(), extent)

    def _settings(self) -> dict[str, Any]:
        """All that decides, beside the data, the seed and the ranks, what is in which batch."""
        counts_pairs = self._limits.max_pairs is not None
        return {
            **self._limits._asdict(),
            "shuffle": self._shuffle,
            "by_size": self._by_size,
            "steps_per_epoch": self._steps_per_epoch,
            "cutoff": self._builder.cutoff,
            "pair counts": self._builder.pair_counts_name if counts_pairs else None,
            "fixed width": self._fixed_width and self._limits.max_padded_atoms is not None,
        }

    @property
    def _fixed_width(self) -> bool:
        return self._fixed_shapes and self._layout == "padded"

    def _schedule(self) -> Schedule:
        rank, world_size = checked_ranks(*self._ranks)
        sizes = self._limits.sizes(self._builder, needed=self._by_size or world_size > 1)
        budget = self._limits.budget(self._builder, sizes, self._fixed_width)
        return Schedule(
            sizes, budget, self._shuffle, self._seed, self._by_size, rank, world_size,
            self._steps_per_epoch,
        )  # fmt: skip

    @staticmethod
    def _extent(schedule: Schedule) -> tuple[int, int]:
        return len(schedule.sizes.atoms), schedule.world_size

    def _capacity(self) -> Capacity | None:
        if not self._fixed_shapes:
            return None
        return self._limits.capacity(self._builder, self._layout == "padded")

    def _first_element(self) -> int:
        if not self._fixed_shapes:
            return 0
        largest = self.dataset.gather(self.dataset.counts().argmax().reshape(1))
        return int(largest[NUMBERS][0]) if NUMBERS in largest and largest.rows() else 0

    def _laying_out(self, batch: Batch, capacity: Capacity | None) -> Callable[[Batch], Any]:
        """The step from packed to the layout. Widths are read now, so that no GPU must wait."""
        if self._layout != "padded":
            return lambda moved: (
                moved if self._layout == "packed" else as_layout(moved, self._layout)
            )
        if capacity is not None:
            return lambda moved: pad_to_capacity(moved, capacity)
        widths = choose_widths(batch, {}, 1)
        return lambda moved: to_padded(moved, widths)
