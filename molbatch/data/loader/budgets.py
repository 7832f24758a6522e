"""The budgets that a user sets for a batch are held against the data here."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from molbatch.checks import check_whole
from molbatch.data.loader.builder import Builder
from molbatch.data.loader.filler import Capacity, capacity_of, padded_width
from molbatch.data.loader.packing import UNLIMITED, Budget, Sizes
from molbatch.errors import MolbatchError
from molbatch.geometry.structures import identify
from molbatch.ragged import Batch

DEFAULT_BATCH_SIZE = 32
# Saved loader states hold the limits under these names, which are in the order of the fields.
LIMIT_NAMES = ("batch_size", "max_atoms", "max_pairs", "max_padded_atoms")


class Limits(NamedTuple):
    """The loader's four budgets, with None for those not set."""

    batch_size: int | None
    max_atoms: int | None
    max_pairs: int | None
    max_padded_atoms: int | None

    @classmethod
    def of(cls, *values: object) -> Limits:
        """Check a user's four limits. With none set, batches have the default size."""
        if all(value is None for value in values):
            return cls(DEFAULT_BATCH_SIZE, None, None, None)
        named = zip(LIMIT_NAMES, values, strict=True)
        return cls(*(None if v is None else check_whole(name, v) for name, v in named))

    def sizes(self, builder: Builder, needed: bool) -> Sizes:
        """Return the sizes of the molecules as they are now, and refuse one over a budget.

        They are left as zeros, unread, unless a budget or the caller needs them.
        """
        none, total = np.zeros(0, np.int32), len(builder.data)
        if total == 0 or not (needed or any(self[1:])):
            return Sizes(np.broadcast_to(0, total), none)
        if self.max_pairs and "pairs" not in builder.levels():
            raise MolbatchError("max_pairs needs pairs to count. Give the loader a cutoff.")
        sizes = Sizes(builder.counts("atoms"), builder.counts("pairs") if self.max_pairs else none)
        for name, limit, level in zip(
            LIMIT_NAMES[1:], self[1:], ("atoms", "pairs", "atoms"), strict=True
        ):
            counts = getattr(sizes, level)
            if limit is not None and counts.max() > limit:
                raise _over_budget_error(builder, counts, level, name, limit)
        return sizes

    def budget(self, builder: Builder, sizes: Sizes, fixed_width: bool) -> Budget:
        """Return the limits for packing. At a fixed width, padded atoms limit the molecules."""
        budget = Budget(*(min(limit or UNLIMITED, UNLIMITED) for limit in self))
        if not (fixed_width and self.max_padded_atoms and len(sizes.atoms)):
            return budget
        width = padded_width(dict.fromkeys(builder.levels(), sizes.atoms))
        if width > budget.slots:
            raise MolbatchError(
                f"With fixed shapes and pairs, batches are {width} atoms wide: one more than the "
                f"largest molecule. Raise max_padded_atoms to at least {width}."
            )
        molecules = min(budget.molecules, budget.slots // width)
        return budget._replace(molecules=molecules, slots=UNLIMITED)

    def capacity(self, builder: Builder, padded: bool, shares: np.ndarray | None) -> Capacity:
        """Return the fixed shapes that hold any batch within these limits."""
        counts = {level: builder.counts(level) for level in builder.levels()}
        if shares is not None:
            # A batch may hold a molecule as often as a sweep does. The margin is for rounding.
            most = (shares + 1.001).astype(np.int64)
            counts = {level: np.repeat(rows, most) for level, rows in counts.items()}
        budget = self.budget(builder, Sizes(counts["atoms"], counts["atoms"][:0]), padded)
        limits = {"atoms": min(budget.atoms, budget.slots), "pairs": budget.pairs}
        limits = {level: limit for level, limit in limits.items() if limit < UNLIMITED}
        return capacity_of(counts, budget.molecules, limits, padded, builder.empty_batch().meta)

    def require_within(self, batch: Batch) -> None:
        """Refuse a batch that a transform has made larger than it was planned."""
        width = int(batch.counts().max()) if batch.size and self.max_padded_atoms else 0
        pairs = batch.rows("pairs") if "pairs" in batch.offsets else 0
        held = batch.size, batch.rows() if self.max_atoms else 0, pairs, batch.size * width
        for name, limit, amount in zip(LIMIT_NAMES, self, held, strict=True):
            if limit is not None and amount > limit:
                raise MolbatchError(
                    f"A transform took a batch to {amount}, over {name}={limit}. Budgets are "
                    "planned for molecules that only move rigidly. Apply that transform to the "
                    f"data beforehand, or drop {name}."
                )


def _over_budget_error(
    builder: Builder, counts: np.ndarray, level: str, budget: str, limit: int
) -> MolbatchError:
    position, over = int(counts.argmax()), int((counts > limit).sum())
    number, name = identify(builder.gather_one(position), 0)
    named = f" ({name})" if isinstance(name, str) else ""
    others = f", as are {over - 1} more" if over > 1 else ""
    return MolbatchError(
        f"Molecule {number}{named} has {counts[position]} {level}, which is over "
        f"{budget}={limit}{others}. Raise {budget} to at least {counts[position]}, or load a view "
        "of the data without the molecules that are too large."
    )
