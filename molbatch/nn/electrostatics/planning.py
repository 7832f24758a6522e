"""Chooses how each structure's Coulomb sum is taken, and lists its rows. This reads values."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from molbatch.geometry.structures import periodic_axes, structure_error
from molbatch.ragged import Batch, max_by_molecule, offsets_of

# Two charges interact as a blend of erf(r / width) / r. Model files rely on these widths, in Å.
WIDTHS = (1.8, 3.6, 6.0)
# The charges' spectrum has fallen to 1e-7 at this wave number, in 1/Å.
_LARGEST_WAVE = 2 * math.sqrt(math.log(1e7)) / min(WIDTHS)
_MESH_SPACING = 0.8
# A box leaves room for the charges' tails, and for each atom to move 1 Å before the next plan.
_MARGIN = 3.5 * max(WIDTHS) + 2.0
_ATOMS_A_TILE, _RODS_A_TILE, _SHORT_ROD = 32, 32, 16
# Sums with fewer terms are exact whatever a mesh would cost, and none may have more.
_CHEAP_TERMS, _MOST_TERMS = 3e5, 2e9


class Tiles(NamedTuple):
    """The terms of an Ewald sum, as T tiles that each pair some atoms with a block of rods.

    A rod is the waves that share their first two Miller indices.

    Attributes:
        members: [T, a] places among the group's m atoms, and m in the padding.
        blocks: [T] the tile's block of rods.
        indices: [K, 2, r] those two indices of each block's rods, which fill half of the plane.
        counts: [K, r] how many rods each stands for: 2, or 1 at the origin, or 0 in the padding.
        homes: [K] each block's place among the group's structures.
        ends: [K] the highest third index that its structure needs.
        third: [L] the third indices, from the lowest that any structure needs to the highest.
    """

    members: Tensor
    blocks: Tensor
    indices: Tensor
    counts: Tensor
    homes: Tensor
    ends: Tensor
    third: Tensor


class Group(NamedTuple):
    """G structures with m atoms in all, whose sums are taken together in reciprocal space.

    Attributes:
        dimensions: How many axes are periodic.
        structures: [G] their places in the batch.
        axes: [G, 3] the order of the cell's vectors that puts the periodic ones first.
        spans: [G, 3] the lengths in Å of the box along the axes that are not periodic.
        reach: [G] in Å. The interaction is cut off there, to keep the box's copies apart.
        atoms: [m] their atoms' places in the batch.
        owners: [m] each atom's place among the G structures.
        tiles: The terms of an exact sum, or None for a mesh.
        mesh: The mesh's points along each axis, or () for an exact sum.
    """

    dimensions: int
    structures: Tensor
    axes: Tensor
    spans: Tensor
    reach: Tensor
    atoms: Tensor
    owners: Tensor
    tiles: Tiles | None
    mesh: tuple[int, ...]


class Plan(NamedTuple):
    """The [Q, 2] pairs of the molecules that are summed directly, and the other structures."""

    pairs: Tensor
    groups: tuple[Group, ...]


# What the rows of each tensor in a plan are, which tells the compiler whose lengths are equal.
ROWS = {
    "pairs": "Q", "structures": "G", "axes": "G", "spans": "G", "reach": "G", "atoms": "m",
    "owners": "m", "members": "T", "blocks": "T", "indices": "K", "counts": "K", "homes": "K",
    "ends": "K", "third": "L",
}  # fmt: skip


@torch.no_grad()
def plan_sums(batch: Batch, positions: Tensor, cell: Tensor | None, real: Tensor | None) -> Plan:
    """Return the plan for a batch. What it gives a structure does not depend on the others."""
    counts = batch.counts() if real is None else batch.counts() * real
    starts = batch.level_offsets("atoms")[:-1]
    direct = counts.double().square()
    if cell is None and not _prefers_mesh(direct, torch.zeros_like(direct)).any():
        return Plan(_pair_all(starts, counts), ())
    pbc = periodic_axes(batch) & (cell is not None)
    dimensions, axes = pbc.sum(1), pbc.logical_not().byte().argsort(dim=1, stable=True)
    rows = direct.new_zeros(batch.size, 3, 3) if cell is None else cell.double()
    rows = rows.gather(1, axes.unsqueeze(2).expand(-1, 3, 3))
    spans, reach = _measure_boxes(batch, positions.double(), rows, dimensions)
    lengths = torch.where(pbc.gather(1, axes), rows.norm(dim=2), spans)

    highest = (lengths * (_LARGEST_WAVE / (2 * math.pi))).floor()
    # Only the waves in half of a sphere matter, which is about a quarter of the box of indices.
    exact = torch.where(dimensions > 0, counts * (2 * highest + 1).prod(1) / 4, direct)
    # Rounded up to 4, 5, 6 or 7 times a power of two, for quick transforms and few kinds of mesh.
    points = (lengths / _MESH_SPACING).clamp(min=4)
    step = (points.log2().floor() - 2).exp2()
    points = (points / step).ceil() * step
    meshed = 2 * points.prod(1) + 500 * counts
    too_large = (
        "takes up too much space for the sum of its charges. If it is a molecule in a large box, "
        "turn its periodicity off."
    )
    _refuse(batch, (counts > 0) & ~(exact.minimum(meshed) < _MOST_TERMS), too_large)
    on_mesh = _prefers_mesh(exact, meshed)
    is_direct = (dimensions == 0) & ~on_mesh
    shapes = points.long() * on_mesh.unsqueeze(1)
    # A group's rods are padded to one length, so much longer ones go into another.
    rod_classes = (highest[:, 2] / _SHORT_ROD).clamp(min=1).log2().ceil().long() * ~on_mesh

    kinds, groups = torch.column_stack([dimensions, rod_classes, shapes]), []
    grouped = ~is_direct & (counts > 0)
    for kind in kinds[grouped].unique(dim=0):
        periodic, _, *mesh = kind.tolist()
        own = (grouped & (kinds == kind).all(1)).nonzero()[:, 0]
        owners, places = _number_rows(counts[own])
        tiles = None if mesh[0] else _tile(counts[own], highest[own].long())
        boxes = axes[own], spans[own], reach[own]
        atoms = starts[own][owners] + places
        groups.append(Group(periodic, own, *boxes, atoms, owners, tiles, (*mesh,) * bool(mesh[0])))
    return Plan(_pair_all(starts, counts * is_direct), tuple(groups))


def _prefers_mesh(exact: Tensor, meshed: Tensor) -> Tensor:
    """Return [B] whether to use a mesh, from the numbers of terms without one and with one."""
    return exact > meshed.clamp(min=_CHEAP_TERMS)


def _measure_boxes(
    batch: Batch, positions: Tensor, rows: Tensor, dimensions: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the boxes' [B, 3] spans along the open axes, and their [B] reach, in Å."""
    if (dimensions == 3).all():
        return rows.new_zeros(batch.size, 3), rows.new_zeros(batch.size)
    is_slab, is_wire, ids = dimensions == 2, dimensions == 1, batch.batch_ids()
    normal = normalize(torch.linalg.cross(rows[:, 0], rows[:, 1]), dim=1)[ids]
    axis = (normalize(rows[:, 0], dim=1) * is_wire.unsqueeze(1))[ids]
    across = positions - axis * (positions * axis).sum(1, keepdim=True)
    along = torch.cat([across, (positions * normal).sum(1, keepdim=True)], 1)
    extents = max_by_molecule(batch, along) + max_by_molecule(batch, -along)
    reach = torch.where(is_slab, extents[:, 3], extents[:, :3].norm(dim=1)) + _MARGIN
    around = extents[:, :3] + (reach + _MARGIN).unsqueeze(1)
    return torch.where(dimensions.unsqueeze(1) > 0, 2 * reach.unsqueeze(1), around), reach


def _tile(counts: Tensor, highest: Tensor) -> Tiles:
    """Return the tiles for [G] numbers of atoms, and waves up to [G, 3] Miller indices."""
    first, second, third = highest.unbind(1)
    side = 2 * second + 1
    # The second half of a rectangle of indices, from its centre on, holds one of each opposite two.
    rods = first * side + second + 1
    owners, places = _number_rows(rods)
    flat, side = places + second[owners], side[owners]
    table = torch.stack([flat // side, flat % side - second[owners], 1 + (places > 0)], 1)

    rod_rows, homes, rod_blocks = _cut_blocks(rods, _RODS_A_TILE)
    table = pad(table, (0, 0, 0, 1))[rod_rows].mT.float()
    atom_rows, atom_owners, _ = _cut_blocks(counts, _ATOMS_A_TILE)
    tiles, places = _number_rows(rod_blocks[atom_owners])
    blocks = offsets_of(rod_blocks)[atom_owners][tiles] + places
    longest = int(third.max())
    along = torch.arange(-longest, longest + 1, device=counts.device)
    return Tiles(atom_rows[tiles], blocks, table[:, :2], table[:, 2], homes, third[homes], along)


def _cut_blocks(counts: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Cut each of [G] runs of rows into blocks, padded with the number of all rows.

    Returns:
        The [blocks, size] rows, each block's run, and each run's number of blocks.
    """
    blocks, offsets = -(-counts // size), offsets_of(counts)
    owners, places = _number_rows(blocks)
    rows = (offsets[owners] + places * size).unsqueeze(1) + torch.arange(size, device=counts.device)
    return torch.where(rows < offsets[owners + 1, None], rows, offsets[-1]), owners, blocks


def _pair_all(starts: Tensor, counts: Tensor) -> Tensor:
    """Return [Q, 2] each two atoms of a structure, once."""
    owners, places = _number_rows(counts)
    atoms, earlier = _number_rows(places)
    first = starts[owners][atoms]
    return torch.stack([first + earlier, first + places[atoms]], 1)


def _number_rows(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for runs of these lengths, each row's run and its place within it."""
    owners = torch.repeat_interleave(counts)
    return owners, torch.arange(len(owners), device=counts.device) - offsets_of(counts)[owners]


def _refuse(batch: Batch, faulty: Tensor, fault: str) -> None:
    if faulty.any():
        raise structure_error(batch, int(faulty.nonzero()[0, 0]), fault)
