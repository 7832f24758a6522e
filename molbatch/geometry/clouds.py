"""Clouds of points for the CPU search: atoms with their periodic images, sorted into bins."""

from __future__ import annotations

import numpy as np

from molbatch.jit import kernel

BIN_BITS = 20
# Wrapping rounds the positions. Pairs this near the cutoff, relative to the size of the
# coordinates, are decided from the positions as given.
ROUNDING = 1e-12


@kernel
def with_images(
    atoms: np.ndarray, cutoff: float, cell: np.ndarray, steps: np.ndarray, dual: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """The wrapped atoms and then their images: positions, [atom, *shift], and their rounding."""
    n = len(atoms)
    fractions, wraps = np.empty((n, 3)), np.empty((n, 3))
    lows, highs = np.empty((n, 3), np.int64), np.empty((n, 3), np.int64)
    for k in range(3):
        least, most, furthest = 1.0, 0.0, 1.0
        for a in range(n):
            along = atoms[a, 0] * dual[k, 0] + atoms[a, 1] * dual[k, 1] + atoms[a, 2] * dual[k, 2]
            wraps[a, k] = np.floor(along)
            fractions[a, k] = along - wraps[a, k]
            least, most = min(least, fractions[a, k]), max(most, fractions[a, k])
            furthest = max(furthest, abs(along))
        reach = cutoff * np.sqrt(dual[k, 0] ** 2 + dual[k, 1] ** 2 + dual[k, 2] ** 2)
        reach += 1e-6 + ROUNDING * furthest
        for a in range(n):
            lows[a, k] = np.ceil(least - reach - fractions[a, k])
            highs[a, k] = np.floor(most + reach - fractions[a, k]) + 1
    total = 0
    for a in range(n):
        spans = highs[a, 0] - lows[a, 0], highs[a, 1] - lows[a, 1], highs[a, 2] - lows[a, 2]
        total += spans[0] * spans[1] * spans[2]
    cloud, images = np.empty((total, 3)), np.empty((total, 4), np.int64)
    following, size = n, cutoff
    for a in range(n):
        for u in range(lows[a, 0], highs[a, 0]):
            for v in range(lows[a, 1], highs[a, 1]):
                for w in range(lows[a, 2], highs[a, 2]):
                    p = a
                    if u != 0 or v != 0 or w != 0:
                        p, following = following, following + 1
                    du, dv, dw = u - wraps[a, 0], v - wraps[a, 1], w - wraps[a, 2]
                    images[p, 0] = a
                    for k in range(3):
                        images[p, k + 1] = du * steps[0, k] + dv * steps[1, k] + dw * steps[2, k]
                    for x in range(3):
                        cloud[p, x] = atoms[a, x]
                        for k in range(3):
                            step = images[p, k + 1] * cell[k, x]
                            cloud[p, x] += step
                            size = max(size, abs(step))
                        size = max(size, abs(cloud[p, x]))
    return cloud, images, ROUNDING * size


@kernel
def into_bins(cloud: np.ndarray, width: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The points in bin order, each point's bin, and [bins, 9, 2] runs of points around a bin."""
    half = 2 ** (BIN_BITS - 1)
    keys = np.zeros(len(cloud), np.int64)
    for p in range(len(cloud)):
        for x in range(3):
            # Far bins merge into the outermost, which costs time and loses nothing.
            place = min(max(np.floor((cloud[p, x] - cloud[0, x]) / width), 1 - half), half - 2)
            keys[p] = (keys[p] << BIN_BITS) + int(place) + half
    order = np.argsort(keys, kind="mergesort")
    bin_of = np.empty(len(cloud), np.int64)
    bin_keys, starts = np.empty(len(cloud), np.int64), np.empty(len(cloud) + 1, np.int64)
    bins = 0
    for place in range(len(cloud)):
        if bins == 0 or keys[order[place]] != bin_keys[bins - 1]:
            bin_keys[bins], starts[bins] = keys[order[place]], place
            bins += 1
        bin_of[order[place]] = bins - 1
    starts[bins] = len(cloud)
    runs = np.empty((bins, 9, 2), np.int64)
    for column in range(9):
        step = ((column // 3 - 1) * 2**BIN_BITS + column % 3 - 1) * 2**BIN_BITS
        low = high = 0
        for b in range(bins):
            while low < bins and bin_keys[low] < bin_keys[b] + step - 1:
                low += 1
            while high < bins and bin_keys[high] <= bin_keys[b] + step + 1:
                high += 1
            runs[b, column, 0], runs[b, column, 1] = starts[low], starts[high]
    return order, bin_of, runs
