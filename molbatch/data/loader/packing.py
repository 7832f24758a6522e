"""Packing decides from sizes alone which molecules share a batch, and which rank takes it."""

from __future__ import annotations

import heapq
from typing import NamedTuple

import numpy as np

from molbatch.jit import kernel

UNLIMITED = 2**62
# How far ahead a shuffled batch looks for molecules that fill what is left of its budget.
LOOKAHEAD = 128
# Sorting by size happens in pools this large, so that its time grows only linearly.
POOL = 2**17
# Batches sorted by size are cut until padding is at most this share of their slots, but never to
# save fewer slots than are worth a step of their own.
MOST_PADDING = 0.08
LEAST_SAVING = 128


class Budget(NamedTuple):
    """The most that a batch may hold. `slots` is molecules × the most atoms among them."""

    molecules: int
    atoms: int
    pairs: int
    slots: int


class Sizes(NamedTuple):
    """Each molecule's [N] int32 atoms and pairs. `pairs` is empty if they are not counted."""

    atoms: np.ndarray
    pairs: np.ndarray


class Packing(NamedTuple):
    """Batch b holds the molecules `order[bounds[b]:bounds[b + 1]]`."""

    order: np.ndarray
    bounds: np.ndarray

    @property
    def batches(self) -> int:
        return len(self.bounds) - 1


def draw_order(
    total: int, rng: np.random.Generator | None, shares: np.ndarray | None
) -> np.ndarray:
    """Return the [total] molecules of one sweep, in random order if there is an `rng`.

    Each comes once, or its [total] `shares` times on average. Systematic sampling rounds that
    number up or down at random, so it adds far less noise than independent draws do.
    """
    order: np.ndarray = np.arange(total, dtype=np.int32 if total < 2**31 else np.int64)
    if rng is not None:
        rng.shuffle(order)
    if rng is not None and shares is not None:
        order = order[shares[order] > 0]
        points = np.arange(total) + rng.random()
        order = order[shares[order].cumsum()[:-1].searchsorted(points, "right")]
        rng.shuffle(order)
    return order


def pack_epoch(
    order: np.ndarray, sizes: Sizes, budget: Budget, rng: np.random.Generator | None, by_size: bool
) -> Packing:
    """Pack the molecules of `order`, which is changed in place."""
    total = len(order)
    for start in range(0, total if by_size else 0, POOL):
        pool = order[start : start + POOL]
        size = sizes.atoms[pool]
        if rng is not None:
            # Without noise, molecules of distinct sizes would meet the same company each epoch.
            size = size + rng.random(len(pool)) * np.maximum(1.5, 0.04 * size)
        # Distinct whole keys sort several times faster, and alike on every machine.
        keys = (size * 1024.0).astype(np.int64) * POOL + np.arange(len(pool))
        pool[:] = pool[np.sort(keys) % POOL]
    if min(budget[1:]) == UNLIMITED:
        bounds = np.append(np.arange(0, total, budget.molecules), total)
    else:
        pairs = sizes.pairs[order] if len(sizes.pairs) else sizes.pairs
        lookahead = 0 if rng is None or by_size else LOOKAHEAD
        bounds = _fill_batches(order, sizes.atoms[order], pairs, *budget, lookahead)
    return Packing(order, bounds)


def drop_short_batch(packing: Packing, sizes: Sizes, budget: Budget) -> Packing:
    """Return the batches without the last, if that has room for the smallest molecule."""
    last = packing.order[packing.bounds[-2] :]
    atoms = np.append(sizes.atoms[last], sizes.atoms.min())
    pairs = sizes.pairs[last].sum() + sizes.pairs.min() if len(sizes.pairs) else 0
    grown = len(atoms), atoms.sum(), pairs, len(atoms) * int(atoms.max())
    if all(amount <= limit for amount, limit in zip(grown, budget, strict=True)):
        return Packing(packing.order[: packing.bounds[-2]], packing.bounds[:-1])
    return packing


def keep_batches(packing: Packing, most: int, rng: np.random.Generator | None) -> Packing:
    """Return at most so many of the batches: a random choice with an `rng`, else the first."""
    if packing.batches <= most:
        return packing
    ranks = np.arange(packing.batches) if rng is None else rng.permutation(packing.batches)
    kept, counts = ranks < most, np.diff(packing.bounds)
    return Packing(packing.order[np.repeat(kept, counts)], np.append(0, counts[kept].cumsum()))


def cut_wasteful_batches(packing: Packing, sizes: Sizes) -> Packing:
    """Cut the batches that span too many sizes, as those of a small or long-tailed dataset do."""
    atoms, bounds = sizes.atoms[packing.order], packing.bounds

    def best_cut(start: int, end: int) -> tuple[int, int, int, int]:
        """Return the change in slots from a batch's best cut, its start, the cut and its end."""
        own, before = atoms[start:end], np.arange(end - start)
        left = np.append(0, np.maximum.accumulate(own)[:-1])
        right = np.maximum.accumulate(own[::-1])[::-1]
        slots = left * before + right * (len(own) - before)
        return int(slots.min() - slots[0]), start, start + int(slots.argmin()), end

    slots = np.maximum.reduceat(atoms, bounds[:-1]) * np.diff(bounds)
    excess = slots.sum() - atoms.sum() / (1 - MOST_PADDING)
    if excess <= 0:
        return packing
    wasteful = np.flatnonzero(slots - np.add.reduceat(atoms, bounds[:-1]) >= LEAST_SAVING)
    queue, cuts = sorted(best_cut(bounds[b], bounds[b + 1]) for b in wasteful), []
    while excess > 0 and queue and queue[0][0] <= -LEAST_SAVING:
        change, start, cut, end = heapq.heappop(queue)
        excess += change
        cuts.append(cut)
        heapq.heappush(queue, best_cut(start, cut))
        heapq.heappush(queue, best_cut(cut, end))
    return Packing(packing.order, np.union1d(bounds, np.array(cuts, np.int64)))


@kernel
def _fill_batches(
    order: np.ndarray,
    atoms: np.ndarray,
    pairs: np.ndarray,
    max_molecules: int,
    max_atoms: int,
    max_pairs: int,
    max_slots: int,
    lookahead: int,
) -> np.ndarray:
    """Fill batch after batch and return their bounds. The three arrays are reordered alike."""
    bounds = np.zeros(len(order) + 1, np.int64)
    batches = end = 0
    while end < len(order):
        start = candidate = end
        held_atoms = held_pairs = width = misses = 0
        while candidate < len(order) and end - start < max_molecules and misses <= lookahead:
            n, p = atoms[candidate], pairs[candidate] if len(pairs) else 0
            if end == start or (
                held_atoms + n <= max_atoms
                and held_pairs + p <= max_pairs
                and max(width, n) * (end - start + 1) <= max_slots
            ):
                order[end], order[candidate] = order[candidate], order[end]
                atoms[end], atoms[candidate] = n, atoms[end]
                if len(pairs):
                    pairs[end], pairs[candidate] = p, pairs[end]
                held_atoms, held_pairs, width = held_atoms + n, held_pairs + p, max(width, n)
                end += 1
            else:
                misses += 1
            candidate += 1
        batches += 1
        bounds[batches] = end
    return bounds[: batches + 1].copy()


def split_batches(packing: Packing, wanted: int) -> Packing:
    """Return `wanted` batches, made by splitting the fullest and then adding empty ones.

    A part of a batch is within every budget that the whole was.
    """
    extra = wanted - packing.batches
    if extra == 0:
        return packing
    counts = np.diff(packing.bounds)
    fullest = np.argsort(counts, kind="stable")[-extra:].tolist()
    parts = dict.fromkeys(fullest, 1)
    queue = sorted((-float(counts[batch]), batch) for batch in fullest)
    while extra and queue and queue[0][0] < -1:
        batch = queue[0][1]
        parts[batch] += 1
        heapq.heapreplace(queue, (-counts[batch] / parts[batch], batch))
        extra -= 1
    cuts = [packing.bounds[b] + counts[b] * np.arange(1, n) // n for b, n in parts.items()]
    empty = np.full(extra, len(packing.order))
    return Packing(packing.order, np.sort(np.concatenate([packing.bounds, *cuts, empty])))


def deal_to_ranks(
    packing: Packing, sizes: Sizes, world_size: int, rng: np.random.Generator | None
) -> np.ndarray:
    """Return the [steps, world_size] batch that each rank takes at each step."""
    batches = np.arange(packing.batches) if rng is None else rng.permutation(packing.batches)
    if world_size == 1:
        return batches.reshape(-1, 1)
    cost = sizes.pairs if sizes.pairs.any() else sizes.atoms
    loads = np.diff(np.append(0, cost[packing.order].cumsum())[packing.bounds])
    if rng is None:
        steps = batches.reshape(-1, world_size)
    else:
        # Ranks wait for each other at every step, so a step's batches should weigh alike.
        steps = batches[np.argsort(loads[batches], kind="stable")].reshape(-1, world_size)
        steps = steps[rng.permutation(len(steps))]
    totals = np.zeros(world_size, np.int64)
    heaviest_first = np.take_along_axis(steps, np.argsort(-loads[steps], 1, kind="stable"), 1)
    for step, chosen in zip(steps, heaviest_first, strict=True):
        step[totals.argsort(kind="stable")] = chosen
        totals += loads[step]
    return steps
