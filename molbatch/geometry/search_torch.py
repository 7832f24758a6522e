"""This neighbour search uses torch operations, for tensors on a GPU. It follows `search_cpu`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from molbatch.geometry.cells import ROUNDING, Lattices

# Candidates are tested about this many at a time, which bounds the temporary memory.
CANDIDATES = 2**22
# An atom's candidates lie in 3 × 3 columns of bins, and each column is one run of sorted points.
_RUNS = 9


def search(
    positions: Tensor, offsets: Tensor, cutoff: float, lattices: Lattices | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return [P] i (sorted), [P] j and [P, 3] shift for [n, 3] float64 positions."""
    n, device = len(positions), positions.device
    ids = torch.repeat_interleave(offsets.diff(), output_size=n)
    owner = torch.arange(n, device=device)
    if n == 0:
        return owner, owner.clone(), positions.clone()
    cloud, home, tolerance = positions, owner, positions.new_zeros(())
    if lattices is not None:
        cell, steps, dual = torch.from_numpy(np.stack(lattices)).to(device, non_blocking=True)
        owner, shifts, home = _build_images(positions, cutoff, steps[ids], dual[ids])
        cloud = positions[owner] + _multiply(shifts, cell[ids[owner]])
        size = (shifts.abs().amax() + 1) * cell.abs().amax() + cloud.abs().amax()
        tolerance = ROUNDING * size
    reach = (cutoff + tolerance) * (1 + 1e-6)
    order, starts, lengths = _find_runs(cloud, home, ids[owner], offsets, reach)
    ordered, centres = cloud[order], cloud[home]
    ends = lengths.cumsum(0)
    # Candidates are numbered through all runs. This takes such a number to its place in `order`.
    to_place = starts + lengths - ends

    found = []
    for runs, candidates in _plan_blocks(ends):
        run = torch.repeat_interleave(lengths[runs], output_size=len(candidates)).add_(runs.start)
        place = torch.arange(candidates.start, candidates.stop, device=device).add_(to_place[run])
        i = run.floor_divide_(_RUNS)
        near = (ordered[place].sub_(centres[i]).norm(dim=1) < reach).nonzero().squeeze(1)
        i, point = i[near], order[place[near]]
        j, own = owner[point], home[i]
        vectors = positions[j] - positions[i]
        if lattices is None:
            shift = torch.zeros_like(vectors)
        else:
            shift = shifts[point] - shifts[own]
            vectors += _multiply(shift, cell[ids[i]])
        within = ((_square(vectors) < cutoff * cutoff) & (point != own)).nonzero().squeeze(1)
        found.append((i[within], j[within], shift[within]))
    i, j, shift = (torch.cat(parts) for parts in zip(*found, strict=True))
    return i, j, shift


def _plan_blocks(ends: Tensor) -> Iterator[tuple[slice, range]]:
    """Yield the runs and the candidates of each block, from where each run's candidates end."""
    bounds = np.pad(ends[_RUNS - 1 :: _RUNS].cpu().numpy(), (1, 0))
    firsts = np.unique(bounds[:-1] // CANDIDATES, return_index=True)[1].tolist()
    for first, last in pairwise([*firsts, len(bounds) - 1]):
        yield slice(_RUNS * first, _RUNS * last), range(bounds[first], bounds[last])


def _square(vectors: Tensor) -> Tensor:
    x, y, z = (vectors * vectors).unbind(1)
    return x + y + z


def _multiply(rows: Tensor, matrices: Tensor) -> Tensor:
    """Return [n, 3] @ [n, 3, 3], summed in the CPU kernel's order so both agree at the cutoff."""
    terms = rows.unsqueeze(2) * matrices
    return terms[:, 0] + terms[:, 1] + terms[:, 2]


def _build_images(
    positions: Tensor, cutoff: float, steps: Tensor, dual: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the atom and shift of each point near its cell, and the point of each wrapped atom."""
    along = (dual * positions.unsqueeze(1)).sum(2)
    wraps = along.floor()
    density = dual.norm(dim=2)
    reach = cutoff * density + 1e-6 + ROUNDING * along.abs().amax()
    periodic = density > 0
    lows = (wraps - along - reach).ceil().long() * periodic
    spans = (1 + reach + wraps - along).floor().long() * periodic - lows + 1
    counts = spans.prod(1)
    owner, firsts = torch.repeat_interleave(counts), counts.cumsum(0) - counts
    place = torch.arange(len(owner), device=owner.device) - firsts[owner]
    _, rows, columns = spans[owner].unbind(1)
    cells = torch.stack([place // (rows * columns), place // columns % rows, place % columns], 1)
    cells = cells + lows[owner]
    home = firsts - (lows[:, 0] * spans[:, 1] + lows[:, 1]) * spans[:, 2] - lows[:, 2]
    return owner, _multiply(cells - wraps[owner], steps[owner]), home


def _find_runs(
    cloud: Tensor, home: Tensor, ids: Tensor, offsets: Tensor, width: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the points in bin order, and the [9n] starts and lengths of the atoms' runs."""
    side = 2 ** ((62 - len(offsets).bit_length()) // 3)
    origins = cloud[home[offsets[ids]]]
    bins = ((cloud - origins) / width).floor().clamp(1 - side // 2, side // 2 - 2).long()
    x, y, z = (bins + side // 2).unbind(1)
    keys = ((ids * side + x) * side + y) * side + z
    ordered, order = keys.sort(stable=True)
    around = torch.arange(-1, 2, device=cloud.device)
    columns = keys[home].unsqueeze(1) + (around.unsqueeze(1) * side + around).flatten() * side
    columns = columns.flatten()
    starts = torch.searchsorted(ordered, columns - 1)
    return order, starts, torch.searchsorted(ordered, columns + 1, right=True) - starts
