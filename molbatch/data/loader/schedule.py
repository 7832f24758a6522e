"""A rank's batches in any epoch are a pure function of the sizes, the settings and the seed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from molbatch.data.loader.packing import (
    UNLIMITED,
    Budget,
    Packing,
    Sizes,
    cut_wasteful_batches,
    deal_to_ranks,
    draw_order,
    drop_short_batch,
    keep_batches,
    pack_epoch,
    split_batches,
)
from molbatch.errors import MolbatchError

# Shuffles that a sweep may try before it falls back on a packing that is known to fit.
ATTEMPTS = 8
# These keys of the random streams decide which batches a seed gives.
_PACK, _DEAL, _TRANSFORM, _TRIM = 0, 1, 2, 3


@dataclass(frozen=True)
class Schedule:
    """The batches that one rank takes in each epoch.

    A sweep hands out each molecule once, or its [N] `shares` times on average. An epoch is one
    sweep, or `steps_per_epoch` steps of an endless run of sweeps, which then all have one length so
    that any step is found directly.
    """

    sizes: Sizes
    budget: Budget
    shuffle: bool
    seed: int
    by_size: bool
    rank: int
    world_size: int
    steps_per_epoch: int | Literal["auto"] | None
    shares: np.ndarray | None
    drop_last: bool

    def steps(self, epoch: int) -> int:
        """Return the number of batches that each rank takes in an epoch."""
        if len(self.sizes.atoms) == 0:
            return 0
        if isinstance(self.steps_per_epoch, int):
            return self.steps_per_epoch
        if self.steps_per_epoch == "auto" or self._never_varies:
            return self._constant_steps
        return self._steps_for(self._pack(epoch).batches)

    def batches(self, epoch: int, start: int) -> Iterator[tuple[np.ndarray, bool]]:
        """Yield the molecules of each step from `start` on, and whether it is the epoch's last."""
        if self.steps_per_epoch is None:
            packing = self._pack(epoch)
            steps = self._steps_for(packing.batches)
            sweep = self._own_batches(packing, steps, epoch)
            for step in range(start, steps):
                yield packing.order[slice(*sweep[step])], step == steps - 1
            return
        steps = self.steps(epoch)
        for step in range(start, steps):
            number, place = divmod(epoch * steps + step, self._constant_steps)
            if place == 0 or step == start:
                packing = self._pack_within_constant(number)
                sweep = self._own_batches(packing, self._constant_steps, number)
            yield packing.order[slice(*sweep[place])], step == steps - 1

    def transform_seed(self, epoch: int, step: int) -> int:
        """Return the seed for the transforms of this rank's batch at one step."""
        return int(self._rng(_TRANSFORM, epoch, step, self.rank).integers(2**63))

    @property
    def _never_varies(self) -> bool:
        return not self.shuffle or self._only_counts_molecules

    @property
    def _only_counts_molecules(self) -> bool:
        return self._has_only_batch_size and not self.by_size

    @property
    def _has_only_batch_size(self) -> bool:
        return min(self.budget[1:]) == UNLIMITED

    @cached_property
    def _constant_steps(self) -> int:
        """Return a number of steps that nearly every shuffle fits in."""
        if self._only_counts_molecules and not self.drop_last:
            return self._steps_for(-(-len(self.sizes.atoms) // self.budget.molecules))
        batches = self._pack(0).batches
        if self.drop_last:
            # A sweep with more batches drops some, but one with fewer would have to split some.
            spare = 0 if self._never_varies or self._has_only_batch_size else 1 + batches // 200
            return max((batches - spare) // self.world_size, 1)
        # With a little room, nearly every shuffle fits at the first attempt.
        spare = 0 if self._never_varies else 1 + batches // 200
        return self._steps_for(min(batches + spare, len(self.sizes.atoms)))

    def _steps_for(self, batches: int) -> int:
        return -(-batches // self.world_size)

    def _rng(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=purpose))

    def _pack(self, sweep: int, attempt: int = 0) -> Packing:
        rng = self._rng(_PACK, sweep, attempt) if self.shuffle else None
        order = draw_order(len(self.sizes.atoms), rng, self.shares)
        if self.drop_last:
            return self._pack_full_batches(order, rng)
        packing = pack_epoch(order, self.sizes, self.budget, rng, self.by_size)
        return cut_wasteful_batches(packing, self.sizes) if self.by_size else packing

    def _pack_full_batches(self, order: np.ndarray, rng: np.random.Generator | None) -> Packing:
        """Return as many full batches as go evenly to the ranks."""
        # Once molecules are sorted by size, the last batch always holds the largest. So the surplus
        # goes before the sort if its number is known, and else that batch stays.
        if self._has_only_batch_size:
            order = order[: len(order) - len(order) % (self.budget.molecules * self.world_size)]
        packing = pack_epoch(order, self.sizes, self.budget, rng, self.by_size)
        if packing.batches and not self.by_size:
            packing = drop_short_batch(packing, self.sizes, self.budget)
        if packing.batches < self.world_size:
            raise MolbatchError(
                f"drop_last leaves no batches, since {len(self.sizes.atoms)} molecules do not fill "
                "one for each rank. Choose smaller batches, or leave out drop_last."
            )
        return keep_batches(packing, packing.batches - packing.batches % self.world_size, rng)

    def _pack_within_constant(self, sweep: int) -> Packing:
        if self.drop_last or self.shares is not None:
            # No sweep need hold every molecule, and drawing until one fits would favour small ones.
            rng = self._rng(_TRIM, sweep) if self.shuffle else None
            return keep_batches(self._pack(sweep), self._constant_steps * self.world_size, rng)
        for attempt in range(ATTEMPTS):
            packing = self._pack(sweep, attempt)
            if self._steps_for(packing.batches) <= self._constant_steps:
                return packing
        return self._pack(0)

    def _own_batches(self, packing: Packing, steps: int, sweep: int) -> np.ndarray:
        """Return [steps, 2] where this rank's batches start and end in `packing.order`."""
        packing = split_batches(packing, steps * self.world_size)
        # Batches cut straight from a shuffle are in random order already, with the short one last.
        in_order = self._only_counts_molecules and self.world_size == 1
        rng = self._rng(_DEAL, sweep) if self.shuffle and not in_order else None
        own = deal_to_ranks(packing, self.sizes, self.world_size, rng)[:, self.rank]
        return np.stack([packing.bounds[own], packing.bounds[own + 1]], 1)
