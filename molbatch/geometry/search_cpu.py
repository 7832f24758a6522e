"""The neighbour search on the CPU takes one compiled call a batch.

A structure's atoms, with the periodic images near its cell, form a cloud of points. A small cloud
is scanned whole. A large one is sorted into bins one cutoff wide, of which only the occupied ones
exist, so that memory follows the atoms and not the box.
"""

from __future__ import annotations

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from molbatch.geometry.cells import ROUNDING
from molbatch.jit import kernel, subroutine

# Up to this many points, or this many atoms, scanning everything beats sorting into bins.
SCAN_POINTS = 400
SCAN_ATOMS = 24
# Candidates are tested this many at a time: one for each bit of a word.
BLOCK = 64
# A bin's key has this many bits for each axis, and is sorted by so many at a time.
BIN_BITS, DIGIT_BITS = 20, 10


@kernel
def search(
    positions: np.ndarray,
    offsets: np.ndarray,
    cutoffs: np.ndarray,
    cell: np.ndarray,
    steps: np.ndarray,
    dual: np.ndarray,
    keep: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Find all pairs closer than each structure's cutoff.

    Args:
        positions: [n, 3] float64, finite.
        offsets: [B + 1] bounds of the structures' atoms.
        cutoffs: [B] float64.
        cell, steps, dual: As in `Lattices`, or of length 0 if nothing is periodic.
        keep: False only counts.

    Returns:
        [n + 1] bounds of each atom's pairs in the final list; [n] where they start among the hits;
        the hits, which are points; and [points, 4] each point's atom and shift. Points 0 to n - 1
        are the atoms, wrapped. `write_pairs` takes these.
    """
    bounds, starts = np.zeros(len(positions) + 1, np.int64), np.empty(len(positions), np.int64)
    hits = np.empty(64 * len(positions) if keep else 0, np.uint32)
    points = np.zeros((len(positions) if keep else 0, 4), np.int64)
    for atom in range(len(points)):
        points[atom, 0] = atom
    n_points, end = len(points), 0
    for s in range(len(cutoffs)):
        first, last = offsets[s], offsets[s + 1]
        n, atoms = last - first, positions[first:last]
        counts, own_starts = bounds[first + 1 : last + 1], starts[first:last]
        periodic = len(cell) > 0 and n > 0 and np.any(steps[s])
        if not keep:
            end = 0
        if not periodic and n <= SCAN_POINTS:
            hits = _grow(hits, end, n * n)
            end = _scan_molecule(atoms, cutoffs[s], first, counts, own_starts, hits, end)
            continue
        own_cell, tolerance = cell[s] if periodic else np.zeros((3, 3)), 0.0
        if periodic:
            cloud, images, tolerance = _build_cloud(atoms, cutoffs[s], own_cell, steps[s], dual[s])
        else:
            cloud, images = atoms.copy(), np.zeros((n, 4), np.int64)
            for atom in range(n):
                images[atom, 0] = atom
        if n_points + len(cloud) >= 2**32:
            raise MemoryError("Too many periodic images for one search. Use smaller batches.")
        structure = atoms, own_cell, cloud, images
        hits, end, order = _scan_cloud(
            structure, cutoffs[s], tolerance, n_points, counts, own_starts, hits, end, keep
        )
        if keep:
            points = _grow(points.ravel(), 4 * n_points, 4 * len(images)).reshape(-1, 4)
            for q in range(len(images)):
                points[n_points + q, 0] = first + images[order[q], 0]
                for x in range(1, 4):
                    points[n_points + q, x] = images[order[q], x]
                    if q < n:
                        points[first + q, x] = images[q, x]
            n_points += len(images)
    for atom in range(len(positions)):
        bounds[atom + 1] += bounds[atom]
    return bounds, starts, hits, points


@kernel
def write_pairs(
    bounds: np.ndarray,
    starts: np.ndarray,
    hits: np.ndarray,
    points: np.ndarray,
    i: np.ndarray,
    j: np.ndarray,
    shift: np.ndarray,
) -> None:
    """Fill [P] i, [P] j and, unless it has length 0, [P, 3] shift from the result of `search`."""
    for atom in range(len(starts)):
        # Unsigned indices spare numba's test for negative ones.
        pair, start = np.uint64(bounds[atom]), np.uint64(starts[atom])
        count = np.uint64(bounds[atom + 1] - bounds[atom])
        for k in range(count):
            i[pair + k], j[pair + k] = atom, points[hits[start + k], 0]
        if len(shift):
            u, v, w = points[atom, 1], points[atom, 2], points[atom, 3]
            for k in range(count):
                point = hits[start + k]
                shift[pair + k, 0] = points[point, 1] - u
                shift[pair + k, 1] = points[point, 2] - v
                shift[pair + k, 2] = points[point, 3] - w


@subroutine
def _grow(buffer: np.ndarray, used: int, more: int) -> np.ndarray:
    """Return the buffer, or a larger copy if it has no room for `more` after `used` entries."""
    if used + more <= len(buffer):
        return buffer
    larger = np.empty(2 * (used + more), buffer.dtype)
    for place in range(used):
        larger[place] = buffer[place]
    return larger


@subroutine
def _scan_molecule(
    atoms: np.ndarray,
    cutoff: float,
    first_point: int,
    counts: np.ndarray,
    starts: np.ndarray,
    hits: np.ndarray,
    end: int,
) -> int:
    """Add the hits of a small open structure from `end` on, and return their new end."""
    limit = cutoff * cutoff
    for a in range(len(atoms)):
        x, y, z = atoms[a, 0], atoms[a, 1], atoms[a, 2]
        starts[a] = end
        for b in range(len(atoms)):
            dx, dy, dz = atoms[b, 0] - x, atoms[b, 1] - y, atoms[b, 2] - z
            # Always writing and sometimes advancing leaves no branch to mispredict.
            hits[np.uint64(end)] = first_point + b
            end += (dx * dx + dy * dy + dz * dz < limit) & (a != b)
        counts[a] = end - starts[a]
    return end


@subroutine
def _scan_cloud(
    structure: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    cutoff: float,
    tolerance: float,
    first_point: int,
    counts: np.ndarray,
    starts: np.ndarray,
    hits: np.ndarray,
    end: int,
    keep: bool,
) -> tuple[np.ndarray, int, np.ndarray]:
    """Add a cloud's hits. Its points are numbered in the order that is returned with them."""
    atoms, cell, cloud, images = structure
    n, total = len(atoms), len(cloud)
    if total <= SCAN_POINTS or n <= SCAN_ATOMS:
        order, bin_of = np.arange(total), np.zeros(n, np.int64)
        runs = np.zeros((1, 1, 2), np.int64)
        runs[0, 0, 1] = total
    else:
        order, bin_of, runs = _sort_into_bins(cloud, (cutoff + tolerance) * (1 + 1e-6))
    ordered = np.empty((total, 3))
    for q in range(total):
        for k in range(3):
            ordered[q, k] = cloud[order[q], k]
    xs, ys, zs = np.empty(total + BLOCK), np.empty(total + BLOCK), np.empty(total + BLOCK)
    candidates, place_of = np.empty(total, np.uint32), np.empty(total, np.int64)
    inner, outer = max(cutoff - tolerance, 0.0) ** 2, (cutoff + tolerance) ** 2
    gathered_bin, size = -1, 0
    for own in range(total):
        a = order[own]
        if a >= n:
            continue
        if bin_of[a] != gathered_bin:  # The atoms of a bin share their candidates.
            gathered_bin, size = bin_of[a], 0
            for run in range(runs.shape[1]):
                for q in range(runs[gathered_bin, run, 0], runs[gathered_bin, run, 1]):
                    xs[size], ys[size], zs[size] = ordered[q, 0], ordered[q, 1], ordered[q, 2]
                    candidates[size], place_of[q] = first_point + q, size
                    size += 1
            for place in range(size, size + BLOCK):
                xs[place] = ys[place] = zs[place] = np.inf
        x, y, z = ordered[own, 0], ordered[own, 1], ordered[own, 2]
        xs[place_of[own]] = np.inf  # An atom is not its own neighbour.
        starts[a] = end = end if keep else 0
        if end + size > len(hits):
            hits = _grow(hits, end, size)
        sure = 0
        for block in range(0, size, BLOCK):
            # Noting hits as bits lets this loop compile to vector instructions.
            near = np.uint64(0)
            for bit in range(BLOCK):
                lane = np.uint64(block + bit)
                dx, dy, dz = xs[lane] - x, ys[lane] - y, zs[lane] - z
                square = dx * dx + dy * dy + dz * dz
                near |= np.uint64(square < outer) << np.uint64(bit)
                sure += square < inner
            while near:
                hits[np.uint64(end)] = candidates[np.uint64(block + np.int64(trailing_zeros(near)))]  # type: ignore[call-arg]
                near &= near - np.uint64(1)
                end += 1
        xs[place_of[own]] = x
        if end - starts[a] > sure:
            found, end = end, starts[a]
            for place in range(starts[a], found):
                hits[end] = hits[place]
                point = order[hits[place] - first_point]
                end += _exact_square(atoms, cell, images, a, point) < cutoff * cutoff
        counts[a] = end - starts[a]
    return hits, end, order


@subroutine
def _exact_square(
    atoms: np.ndarray, cell: np.ndarray, images: np.ndarray, atom: int, point: int
) -> float:
    """Return a pair's squared length from the given positions, the same from either end."""
    square = 0.0
    for x in range(3):
        step = 0.0
        for k in range(3):
            step += (images[point, k + 1] - images[atom, k + 1]) * cell[k, x]
        square += (atoms[images[point, 0], x] - atoms[atom, x] + step) ** 2
    return square


@subroutine
def _build_cloud(
    atoms: np.ndarray, cutoff: float, cell: np.ndarray, steps: np.ndarray, dual: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the wrapped atoms followed by their periodic images near the cell.

    The result is their [points, 3] positions, each point's [points, 4] atom and shift, and a bound
    in Å on the rounding of those positions.
    """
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


@subroutine
def _sort_into_bins(cloud: np.ndarray, width: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the points in bin order, each point's bin, and the [bins, 9, 2] runs around a bin."""
    half = 2 ** (BIN_BITS - 1)
    keys = np.zeros(len(cloud), np.int64)
    for p in range(len(cloud)):
        for x in range(3):
            # Far bins merge into the outermost, which costs time and loses nothing.
            place = min(max(np.floor((cloud[p, x] - cloud[0, x]) / width), 1 - half), half - 2)
            keys[p] = (keys[p] << BIN_BITS) + int(place) + half
    order = _sort_keys(keys)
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


@subroutine
def _sort_keys(keys: np.ndarray) -> np.ndarray:
    """Return the keys' stable order, by a radix sort. numba's own takes two seconds to compile."""
    order, following, digits = np.arange(len(keys)), np.empty(len(keys), np.int64), 2**DIGIT_BITS
    for shift in range(0, 3 * BIN_BITS, DIGIT_BITS):
        starts = np.zeros(digits + 1, np.int64)
        for p in range(len(keys)):
            starts[(keys[p] >> shift) % digits + 1] += 1
        for digit in range(digits):
            starts[digit + 1] += starts[digit]
        for place in range(len(keys)):
            digit = (keys[order[place]] >> shift) % digits
            following[starts[digit]] = order[place]
            starts[digit] += 1
        order, following = following, order
    return order
