"""The electrostatic potential of Gaussian charges, which is smooth and needs no sum in real space.

Molecules are summed pair by pair, and periodic structures over waves (Ewald, 1921). Large ones of
either kind go through a mesh (Essmann et al., J. Chem. Phys. 103, 8577). Along axes that are not
periodic, the interaction is cut off before it reaches a copy of the box, which is exact (Rozzi et
al., Phys. Rev. B 73, 205119).
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, special
from torch.nn.functional import pad

from molbatch.nn.electrostatics.planning import WIDTHS, Group, Plan, Tiles
from molbatch.ragged import segment_sum

_SPLINE_ORDER = 6
# The weight and the width of each Gaussian in a charge.
_Parts = Sequence[tuple[Tensor, float]]


def find_potentials(
    plan: Plan, charges: Tensor, positions: Tensor, cell: Tensor | None, blend: Tensor
) -> Tensor:
    """Return the [n] potential at each atom, in e/Å, of all other charges and of its own images.

    A charged crystal has a uniform background. A slab or a wire has none: far off, its potential is
    -2π|z| times its charge per area, or -2 ln(r / Å) times its charge per length.

    Args:
        charges: [n] in e. The result has their dtype.
        positions: [n, 3] in Å, in float64.
        cell: [B, 3, 3] in Å, or None if no structure is periodic.
        blend: The weight of each of `WIDTHS`. They sum to one.
    """
    parts = list(zip(blend.unbind(), WIDTHS, strict=True))
    i, j = plan.pairs.T.contiguous().unbind()
    vectors = positions.index_select(0, j) - positions.index_select(0, i)
    distances = vectors.to(charges.dtype).norm(dim=1)
    coupling = sum(weight * torch.erf(distances / width) for weight, width in parts) / distances
    potentials = segment_sum(coupling * charges.index_select(0, j), i, charges.shape[0])
    potentials = potentials.index_add(0, j, coupling * charges.index_select(0, i))
    for group in plan.groups:
        rows = group.spans
        if group.dimensions and cell is not None:
            rows = cell.double()[group.structures.unsqueeze(1), group.axes]
        dual, volume = _find_dual(rows, group.spans, group.dimensions)
        own, places = charges.index_select(0, group.atoms), positions.index_select(0, group.atoms)
        fractions = (dual.index_select(0, group.owners) * places.unsqueeze(1)).sum(2) % 1
        metric = (4 * math.pi**2 * dual @ dual.mT).to(own.dtype)
        if group.tiles is None:
            sums = _sum_on_mesh(group, own, fractions, metric, parts)
        else:
            sums = _sum_over_waves(group, group.tiles, own, fractions.to(own.dtype), metric, parts)
        sums = sums / volume.to(own.dtype).index_select(0, group.owners)
        on_itself = own * sum(weight * (2 / width / math.sqrt(math.pi)) for weight, width in parts)
        potentials = potentials.index_add(0, group.atoms, sums - on_itself)
    return potentials


def _find_dual(rows: Tensor, spans: Tensor, dimensions: int) -> tuple[Tensor, Tensor]:
    """Return the [G, 3, 3] reciprocal vectors without 2π, and [G] volumes, of a group's boxes.

    Args:
        rows: [G, 3, 3] the cells' vectors, with the periodic ones first.
    """
    a, b, c = (rows if dimensions else spans.diag_embed()).unbind(1)
    if dimensions == 1:
        b = torch.linalg.cross(a, torch.eye(3).to(a)[a.abs().argmin(1)])
        b = b * (spans[:, 1:2] / b.norm(dim=1, keepdim=True))
    normal = torch.linalg.cross(a, b)
    if dimensions in (1, 2):
        c = normal * (spans[:, 2:] / normal.norm(dim=1, keepdim=True))
    volume = (normal * c).sum(1)
    crossed = torch.stack([torch.linalg.cross(b, c), torch.linalg.cross(c, a), normal], 1)
    return crossed / volume[:, None, None], volume.abs()


def _sum_over_waves(
    group: Group, tiles: Tiles, charges: Tensor, fractions: Tensor, metric: Tensor, parts: _Parts
) -> Tensor:
    """Return the [m] potentials, times the volume.

    A wave's phase is its rod's plus one along the rod. So each atom needs the cosines and sines of
    only those two kinds, and the sums over atoms and over waves are matrix products.
    """
    indices, third = tiles.indices.to(charges.dtype), tiles.third.to(charges.dtype)
    atoms, shape = tiles.members.flatten(), (*tiles.members.shape, -1)
    places = pad(fractions * (2 * math.pi), (0, 0, 0, 1)).index_select(0, atoms).view(shape)
    phases = places[..., :2] @ indices.index_select(0, tiles.blocks), places[..., 2:] * third
    across, along = (torch.cat([phase.cos(), phase.sin()], 2) for phase in phases)
    weights = pad(charges, (0, 1)).index_select(0, atoms).view(shape)
    products = segment_sum(across.mT @ (along * weights), tiles.blocks, indices.shape[0])
    (cos_cos, cos_sin), (sin_cos, sin_sin) = (half.chunk(2, 2) for half in products.chunk(2, 1))

    metric, reach = metric.index_select(0, tiles.homes), group.reach[tiles.homes]
    miller = *indices.unsqueeze(3).unbind(1), third
    counts = tiles.counts.unsqueeze(2) * (third.abs() <= tiles.ends.view(-1, 1, 1))
    spectrum = _find_spectrum(group.dimensions, metric, reach, miller, parts) * counts
    real, imaginary = spectrum * (cos_cos - sin_sin), spectrum * (cos_sin + sin_cos)
    waves = torch.cat([torch.cat([real, imaginary], 2), torch.cat([imaginary, -real], 2)], 1)
    sums = ((across @ waves.index_select(0, tiles.blocks)) * along).sum(2)
    return segment_sum(sums.flatten(), atoms, charges.shape[0] + 1)[:-1]


def _sum_on_mesh(
    group: Group, charges: Tensor, fractions: Tensor, metric: Tensor, parts: _Parts
) -> Tensor:
    """Return the [m] potentials, times the volume."""
    points, weights = group.owners.unsqueeze(1), charges.new_ones(charges.shape[0], 1)
    indices, blur = [], charges.new_ones(())
    for axis, size in enumerate(group.mesh):
        places = fractions[:, axis : axis + 1] * size
        below = places.floor()
        near = (below.long() - torch.arange(_SPLINE_ORDER, device=places.device)) % size
        points = (points.unsqueeze(2) * size + near.unsqueeze(1)).flatten(1)
        splines = _find_splines((places - below).to(charges.dtype))
        weights = (weights.unsqueeze(2) * splines.unsqueeze(1)).flatten(1)
        index = torch.arange(size // 2 + 1 if axis == 2 else size, device=places.device)
        index = torch.where(2 * index > size, index - size, index).to(charges.dtype)
        indices.append(index.view([-1 if other == axis else 1 for other in range(-1, 3)]))
        blur = blur * torch.sinc(indices[-1] / size) ** (2 * _SPLINE_ORDER)
    shape, points = (metric.shape[0], *group.mesh), points.flatten()
    density = segment_sum((weights * charges.unsqueeze(1)).flatten(), points, math.prod(shape))
    spectrum = _find_spectrum(group.dimensions, metric, group.reach, indices, parts) / blur
    waves = torch.fft.rfftn(density.view(shape), dim=(1, 2, 3)) * spectrum
    field = torch.fft.irfftn(waves, group.mesh, dim=(1, 2, 3), norm="forward")
    return (field.flatten().index_select(0, points).view_as(weights) * weights).sum(1)


def _find_splines(offsets: Tensor) -> Tensor:
    """Return [m, order] cardinal B-splines at [m, 1] offsets in [0, 1), plus 0, 1, 2 and so on."""
    splines = torch.ones_like(offsets)
    for order in range(2, _SPLINE_ORDER + 1):
        x = offsets + torch.arange(order, device=offsets.device)
        splines = (x * pad(splines, (0, 1)) + (order - x) * pad(splines, (1, 0))) / (order - 1)
    return splines


def _find_spectrum(
    dimensions: int, metric: Tensor, reach: Tensor, indices: Sequence[Tensor], parts: _Parts
) -> Tensor:
    """Return the [G, ...] Fourier transform of the interaction, in Å².

    Args:
        metric: [G, 3, 3] the dot products of the reciprocal vectors.
        reach: [G] where the interaction is cut off, in Å.
        indices: The three Miller indices, which broadcast to [G, ...].
    """
    (h, k, l), along = indices, (-1, *[1] * (indices[0].ndim - 1))  # noqa: E741
    g, reach = metric.view(*along, 3, 3), reach.to(metric.dtype).view(along)
    in_plane = g[..., 0, 0] * h * h + (g[..., 1, 1] * k + 2 * g[..., 0, 1] * h) * k
    square = in_plane + (g[..., 2, 2] * l + 2 * (g[..., 0, 2] * h + g[..., 1, 2] * k)) * l
    is_origin = square == 0
    square = torch.where(is_origin, 1.0, square)
    # The far tails would be denormal numbers, which are very slow on a CPU.
    smearing = sum(
        weight * (square * (width**2 / -4)).clamp(min=-40).exp() for weight, width in parts
    )
    spectrum = 4 * math.pi * smearing / square
    if dimensions == 3:
        # This cancels the mean potential of the smearing, as Ewald's sum of point charges does.
        mean = sum(weight * (-math.pi * width**2) for weight, width in parts)
        return torch.where(is_origin, mean, spectrum)
    if dimensions == 0:
        cut = 1 - torch.cos(square.sqrt() * reach)
        return torch.where(is_origin, 2 * math.pi * reach**2, spectrum * cut)
    if dimensions == 1:
        across = (g[..., 1, 1] * k * k + g[..., 2, 2] * l * l).detach()
        cut = _cut_cylinder(g[..., 0, 0].sqrt() * h.abs() * reach, across.sqrt() * reach, reach)
        return torch.where(is_origin, math.pi * reach**2 * (1 - 2 * reach.log()), spectrum * cut)
    is_normal = in_plane == 0
    decay = torch.exp(-torch.where(is_normal, 1.0, in_plane).sqrt() * reach)
    cut = 1 - torch.where(is_normal, 1.0, decay) * (1 - 2 * (l % 2))
    return torch.where(is_origin, -2 * math.pi * reach**2, spectrum * cut)


def _cut_cylinder(along: Tensor, across: Tensor, reach: Tensor) -> Tensor:
    """Return the factor that ends a wire's interaction at `reach`, given wave numbers times it."""
    # torch does not differentiate these functions. A strain changes only `along`, and the stress
    # needs only the first derivatives, which are written out.
    x, y = torch.where(along == 0, 1.0, along), across
    at, step = x.detach(), x - x.detach()
    k0, k1 = special.modified_bessel_k0(at), special.modified_bessel_k1(at)
    k0, x_k1 = k0 - k1 * step, at * (k1 - k0 * step)
    k0, x_k1 = torch.where(along == 0, -reach.log(), k0), torch.where(along == 0, 1.0, x_k1)
    return 1 + y * special.bessel_j1(y) * k0 - special.bessel_j0(y) * x_k1
