"""This neighbour search uses torch operations, for tensors on a GPU. It follows `search_cpu`."""

from __future__ import annotations

import torch
from torch import Tensor

from molbatch.geometry.cells import ROUNDING, Lattices

# Candidates are tested about this many at a time, which bounds the temporary memory.
CANDIDATES = 2**22


def search(
    positions: Tensor, offsets: Tensor, cutoff: float, lattices: Lattices | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return [P] i (sorted), [P] j and [P, 3] shift for [n, 3] float64 positions."""
    n, device = len(positions), positions.device
    ids = torch.repeat_interleave(offsets.diff(), output_size=n)
    owner = torch.arange(n, device=device)
    if n == 0:
        return owner, owner.clone(), positions.clone()
    cloud, home, tolerance = positions, owner, 0.0
    if lattices is not None:
        cell, steps, dual = (torch.from_numpy(part).to(device)[ids] for part in lattices)
        owner, shifts, home = _build_images(positions, cutoff, steps, dual)
        cloud = positions[owner] + _multiply(shifts, cell[owner])
        size = (shifts.abs().amax() + 1) * cell.abs().amax() + cloud.abs().amax()
        tolerance = ROUNDING * float(size)
    reach = (cutoff + tolerance) * (1 + 1e-6)
    order, starts, lengths = _find_runs(cloud, home, ids[owner], offsets, reach)

    blocks = (lengths.sum(1).cumsum(0) // CANDIDATES).unique_consecutive(return_counts=True)[1]
    found, first = [], 0
    for atoms in blocks.tolist():
        run, place = _expand_runs(lengths[first : first + atoms].flatten())
        point = order[starts[first : first + atoms].flatten()[run] + place]
        i = first + run // 9
        first += atoms
        near = (_square(cloud[point] - cloud[home[i]]) < reach**2) & (point != home[i])
        i, point = i[near], point[near]
        j = owner[point]
        vectors = positions[j] - positions[i]
        shift = torch.zeros_like(vectors)
        if lattices is not None:
            shift = shifts[point] - shifts[home[i]]
            vectors = vectors + _multiply(shift, cell[i])
        within = _square(vectors) < cutoff * cutoff
        found.append((i[within], j[within], shift[within]))
    i, j, shift = (torch.cat(parts) for parts in zip(*found, strict=True))
    return i, j, shift


def _square(vectors: Tensor) -> Tensor:
    x, y, z = vectors.unbind(1)
    return x * x + y * y + z * z


def _multiply(rows: Tensor, matrices: Tensor) -> Tensor:
    """Return [n, 3] @ [n, 3, 3], summed in the CPU kernel's order so both agree at the cutoff."""
    terms = rows.unsqueeze(2) * matrices
    return terms[:, 0] + terms[:, 1] + terms[:, 2]


def _expand_runs(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Return each entry's run and its place in that run, for runs laid end to end."""
    run = torch.repeat_interleave(lengths)
    return run, torch.arange(len(run), device=run.device) - (lengths.cumsum(0) - lengths)[run]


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
    owner, place = _expand_runs(spans.prod(1))
    _, rows, columns = spans[owner].unbind(1)
    cells = torch.stack([place // (rows * columns), place // columns % rows, place % columns], 1)
    cells = cells + lows[owner]
    home = (cells == 0).all(1).nonzero().squeeze(1)
    return owner, _multiply(cells - wraps[owner], steps[owner]), home


def _find_runs(
    cloud: Tensor, home: Tensor, ids: Tensor, offsets: Tensor, width: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the points in bin order, and [n, 9] starts and lengths of runs around each atom."""
    side = 2 ** ((62 - len(offsets).bit_length()) // 3)
    origins = cloud[home[offsets[ids]]]
    bins = ((cloud - origins) / width).floor().clamp(1 - side // 2, side // 2 - 2).long()
    x, y, z = (bins + side // 2).unbind(1)
    keys = ((ids * side + x) * side + y) * side + z
    ordered, order = keys.sort(stable=True)
    around = torch.arange(-1, 2, device=cloud.device)
    columns = keys[home].unsqueeze(1) + (around.unsqueeze(1) * side + around).flatten() * side
    starts = torch.searchsorted(ordered, columns - 1)
    return order, starts, torch.searchsorted(ordered, columns + 1, right=True) - starts
