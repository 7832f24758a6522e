"""A stratified split gives each part its share of every class, or of every range of a value.

Molecules are dealt at random, or whole groups by their strata. They then trade places wherever that
brings the parts' counts nearer to their shares, as measured by chi-squared.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from molbatch.data.groups import check_molecule_field, number_values
from molbatch.errors import MolbatchError
from molbatch.jit import kernel
from molbatch.ragged import KeyLike, show_key

if TYPE_CHECKING:
    from molbatch.data.dataset import Dataset

# These constants decide which split a seed gives.
MOST_CLASSES, QUANTILES = 20, 10
_TRADES, _FEWEST_ROUNDS, _MOST_ROUNDS = 4_000_000, 20, 200
# How much more a part's size counts than the classes of one field.
_SIZE_WEIGHT = 10.0


def stratum_ids(data: Dataset, keys: Sequence[KeyLike]) -> np.ndarray:
    """Return [len, S] the strata that each molecule is in. No two columns share an id."""
    columns, first = [], 0
    for key in keys:
        for classes in _classes_of(data, key):
            columns.append(classes + first)
            first += int(classes.max()) + 1
    return np.stack(columns, 1)


def _classes_of(data: Dataset, name: KeyLike) -> Iterator[np.ndarray]:
    """Yield [len] class ids from 0 for each component of a field. Gaps are a class of their own."""
    key = check_molecule_field(data, name, "Stratify by one that is.")
    held, column = data.present(key).numpy(), data[key]
    if not held.any() or (
        isinstance(column, Tensor) and (column.is_complex() or not column.numel())
    ):
        raise MolbatchError(f"{show_key(key)} has no classes or real values to stratify by.")
    if not isinstance(column, Tensor):
        yield np.where(held, number_values(map(repr, column)) + 1, 0)
        return
    for values in column.double().reshape(len(held), -1).numpy().T:
        known = held & ~np.isnan(values)
        distinct, inverse, counts = np.unique(
            values[known], return_inverse=True, return_counts=True
        )
        classes = np.zeros(len(values), np.int64)
        many = len(distinct) > MOST_CLASSES
        # Many whole numbers may be classes, as space groups are, or amounts, so both are evened.
        if not many or (distinct == distinct.round()).all():
            classes[known] = inverse + 1
            yield classes.copy()
        if many:
            below = counts.cumsum() - counts
            classes[known] = (below * QUANTILES // counts.sum())[inverse] + 1
            yield classes


def even_out(
    owners: np.ndarray, groups: np.ndarray, strata: np.ndarray, wanted: np.ndarray, seed: int
) -> np.ndarray:
    """Return each molecule's part once the strata are spread over the parts as evenly as is found.

    Args:
        owners: [len] each molecule's part to begin with.
        groups: [len] ids from 0 of the groups that stay together.
        strata: [len, S] ids, from `stratum_ids`.
        wanted: [parts] the molecules that each part should have.
        seed: Decides who is offered a trade with whom.
    """
    # The last stratum holds everybody, and so counts the size of each part.
    everybody = int(strata.max()) + 1
    strata = np.column_stack([strata, np.full(len(strata), everybody)])
    cells, amounts = np.unique(groups[:, None] * (everybody + 1) + strata, return_counts=True)
    group_of, stratum_of = np.divmod(cells, everybody + 1)
    starts = np.searchsorted(group_of, np.arange(groups.max() + 2))

    due = np.outer(wanted / len(owners), np.bincount(strata.ravel()))
    weights = np.divide(1, due, out=np.zeros_like(due), where=due > 0)
    weights[:, -1] *= _SIZE_WEIGHT * strata.shape[1]

    parts, stream = np.empty(len(starts) - 1, np.int64), np.random.PCG64(seed).jumped()
    parts[groups] = owners
    # Without groups nobody moves alone, so that the sizes stay exact.
    if alone := len(parts) < len(groups):
        # No trade undoes a large group in the wrong part, so groups are dealt again by stratum.
        large = amounts[starts[1:] - 1] * 8 // wanted[wanted > 0].min()
        order = np.lexsort((stream.random_raw(len(parts)), -large))
        dealt = _deal_by_stratum(order, starts, stratum_of, amounts, due, weights)
        if len(np.unique(dealt)) == np.count_nonzero(wanted):
            parts = dealt
    held = np.zeros(due.shape, np.int64)
    np.add.at(held, (parts[group_of], stratum_of), amounts)
    for _ in range(min(max(_TRADES // len(parts), _FEWEST_ROUNDS), _MOST_ROUNDS)):
        partners = (stream.random_raw(len(parts)) % np.uint64(len(parts))).astype(np.int64)
        _trade(parts, partners, alone, starts, stratum_of, amounts, held, due, weights)
    return parts[groups].astype(owners.dtype)


@kernel
def _deal_by_stratum(
    order: np.ndarray,
    starts: np.ndarray,
    strata: np.ndarray,
    amounts: np.ndarray,
    due: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """Return each group's part. In this order, each goes where it overshoots what is due least.

    Among parts that have room, it takes the emptiest. The arguments are as for `_trade`.
    """
    parts, held = np.empty(len(order), np.int64), np.zeros(weights.shape, np.int64)
    for group in order:
        least = (np.inf, np.inf)
        for part in range(len(due)):
            overshoot = fullness = 0.0
            for entry in range(starts[group], starts[group + 1]):
                s, n = strata[entry], amounts[entry]
                excess = held[part, s] - due[part, s]
                overshoot += weights[part, s] * (max(excess + n, 0.0) ** 2 - max(excess, 0.0) ** 2)
                fullness += weights[part, s] * n * (n + 2 * held[part, s])
            if due[part, -1] > 0 and (overshoot, fullness) < least:
                least, parts[group] = (overshoot, fullness), part
        for entry in range(starts[group], starts[group + 1]):
            held[parts[group], strata[entry]] += amounts[entry]
    return parts


@kernel
def _trade(
    parts: np.ndarray,
    partners: np.ndarray,
    alone: bool,
    starts: np.ndarray,
    strata: np.ndarray,
    amounts: np.ndarray,
    held: np.ndarray,
    due: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Let each group join its partner's part if `alone`, or else swap with it, where that helps.

    Group g has `amounts[e]` molecules of `strata[e]`, for e from `starts[g]` to `starts[g + 1]`.
    `held`, `due` and `weights` are [parts, strata]. `parts` and `held` are changed in place.
    """

    def move(group: int, new: int) -> float:
        """Move a group, and return the change in the sum of weights * (held - due)²."""
        old, change = parts[group], 0.0
        for entry in range(starts[group], starts[group + 1]):
            s, n = strata[entry], amounts[entry]
            change += weights[old, s] * n * (n - 2 * (held[old, s] - due[old, s]))
            change += weights[new, s] * n * (n + 2 * (held[new, s] - due[new, s]))
            held[old, s] -= n
            held[new, s] += n
        parts[group] = new
        return change

    for group in range(len(parts)):
        partner = partners[group]
        own, other = parts[group], parts[partner]
        if own == other:
            continue
        change = move(group, other)
        if alone and change < -1e-9 and held[own, -1] > 0:
            continue
        if change + move(partner, own) >= -1e-9:
            move(partner, other)
            move(group, own)
