"""The bases in which `Soap` runs Adam: how matrices are rotated, and how the bases are renewed."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

EPSILON = 1e-10
MEMORY = 0.98  # Of the covariances, and of Adam's second moment.
# On a GPU, sides up to the same one of these lengths are padded alike.
_SIMILAR_UP_TO = (128, 512)


class Rotation:
    """The matrices in a flat buffer, sorted into blocks that one batched product can rotate.

    Args:
        flat: The buffer.
        spans: Where its matrices of each shape lie.

    Attributes:
        members: For each shape, its block and its matrices' places in that.
    """

    def __init__(self, flat: Tensor, spans: dict[tuple[int, ...], slice], widest: int) -> None:
        def kind_of(side: int) -> int:
            is_padded = side <= widest and not flat.is_cpu
            return -sum(side > limit for limit in _SIMILAR_UP_TO) if is_padded else side

        groups: dict[Hashable, dict[tuple[int, ...], int]] = {}
        for shape, span in spans.items():
            count = (span.stop - span.start) // math.prod(shape)
            groups.setdefault(tuple(map(kind_of, shape)), {})[shape] = count
        outlines = [(sum(g.values()), *map(max, zip(*g, strict=True))) for g in groups.values()]
        # Blocks of several shapes lie behind a copy of the buffer, and `places` leads into them.
        sizes = [
            math.prod(o) * (len(g) > 1) for o, g in zip(outlines, groups.values(), strict=True)
        ]
        self._flat = flat
        self._padded = flat.new_zeros(len(flat) + sum(sizes)) if any(sizes) else flat
        self._places = torch.arange(len(flat), device=flat.device) if any(sizes) else None
        self.blocks: list[Block] = []
        self.members: dict[tuple[int, ...], tuple[Block, slice]] = {}
        end = len(flat)
        for group, outline, size in zip(groups.values(), outlines, sizes, strict=True):
            room, end = slice(end, end + size) if size else spans[next(iter(group))], end + size
            self.blocks.append(Block(self._padded[room].view(outline), widest))
            first = 0
            for shape, count in group.items():
                own, first = slice(first, first + count), first + count
                self.members[shape] = self.blocks[-1], own
                if self._places is not None:
                    places = torch.arange(room.start, room.stop, device=flat.device).view(outline)
                    self._places[spans[shape]] = places[own, : shape[0], : shape[1]].flatten()

    def apply(self, *actions: Callable[[Block], None]) -> None:
        """Do these to each block, and leave the results in the flat buffer."""
        if self._places is not None:
            self._padded.index_copy_(0, self._places, self._flat)
        for block in self.blocks:
            for action in actions:
                action(block)
        if self._places is not None:
            torch.index_select(self._padded, 0, self._places, out=self._flat)


class Block:
    """K matrices [K, m, n] and their preconditioners. Side 1 is their rows, side 2 their columns.

    The covariances are kept in the rotated basis. Padding is zero, and stays so.

    Attributes:
        whitening: For each side, factors along the other that give its entries equal variance.
    """

    def __init__(self, work: Tensor, widest: int) -> None:
        self.work, self._scratch = work, torch.empty_like(work)
        sizes = {side: work.shape[side] for side in (1, 2) if work.shape[side] <= widest}
        self.covariances = {side: work.new_zeros(len(work), n, n) for side, n in sizes.items()}
        self.bases = {side: work.new_zeros(len(work), n, n) for side, n in sizes.items()}
        for basis in self.bases.values():
            basis.diagonal(dim1=1, dim2=2).fill_(1)
        self.whitening = {side: torch.ones_like(work.narrow(side, 0, 1)) for side in sizes}

    def rotate(self) -> None:
        left = self.bases.get(1)
        self._multiply(None if left is None else left.mT, self.bases.get(2))

    def rotate_back(self) -> None:
        right = self.bases.get(2)
        self._multiply(self.bases.get(1), None if right is None else right.mT)

    def observe(self) -> None:
        """Add the rotated gradient G to the running means of G Gᵀ and Gᵀ G."""
        for side, covariance in self.covariances.items():
            rows = torch.mul(self.work, self.whitening[side], out=self._scratch)
            rows = rows if side == 1 else rows.mT
            covariance.baddbmm_(rows, rows.mT, beta=MEMORY, alpha=1 - MEMORY)

    def _multiply(self, left: Tensor | None, right: Tensor | None) -> None:
        """Replace the matrices with left @ matrices @ right."""
        if left is None:
            self._scratch.copy_(self.work)
        else:
            torch.bmm(left, self.work, out=self._scratch)
        if right is None:
            self.work.copy_(self._scratch)
        else:
            torch.bmm(self._scratch, right, out=self.work)


class Stack:
    """The matrices of one shape, with views of their block's state that leave out its padding.

    Attributes:
        second: [K, m, n] second moments, in the rotated basis.
        images: For each side, the next basis, once its columns have been made orthonormal.
    """

    def __init__(self, block: Block, own: slice, second: Tensor) -> None:
        self.second, (_, m, n) = second, second.shape
        sizes = {side: second.shape[side] for side in block.bases}
        self.bases = {side: block.bases[side][own, :k, :k] for side, k in sizes.items()}
        self.covariances = {side: block.covariances[side][own, :k, :k] for side, k in sizes.items()}
        self.whitening = {side: block.whitening[side][own, :m, :n] for side in sizes}
        self.images = {side: basis.new_empty(basis.shape) for side, basis in self.bases.items()}
        self._orders = {
            side: second.new_empty(len(second), k, dtype=torch.long) for side, k in sizes.items()
        }

    def propose(self) -> None:
        """Follow the eigenvectors by one power iteration, with the largest first."""
        for side, basis in self.bases.items():
            scaled, order = self._scale(side), self._orders[side]
            order.copy_(
                scaled.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
            )
            ordered = scaled.gather(2, order[:, None].expand_as(scaled))
            torch.bmm(basis, ordered, out=self.images[side])

    def adopt(self, exactly: bool) -> None:
        """Take the images as bases, or else the exact eigenvectors."""
        for side, basis in self.bases.items():
            if exactly:
                turn = torch.linalg.eigh(self._scale(side).double())[1].flip(2).to(basis.dtype)
                renewed, overlap = basis @ turn, turn.square()
                moved = overlap.mT @ self.second if side == 1 else self.second @ overlap
            else:
                renewed, order = self.images[side], self._orders[side]
                turn = basis.mT @ renewed
                moved = self.second.gather(side, order.unsqueeze(3 - side).expand_as(self.second))
            self.second.copy_(moved)
            self.covariances[side].copy_(turn.mT @ self.covariances[side] @ turn)
            basis.copy_(renewed)
        self._whiten()

    def _scale(self, side: int) -> Tensor:
        """Return a side's covariances with entries up to one, ready to be decomposed."""
        covariance = self.covariances[side]
        size = covariance.amax((1, 2), keepdim=True).clamp_min(1e-20)
        # Products of tiny entries would be subnormal numbers, on which a CPU crawls.
        covariance.masked_fill_(covariance.abs() < 1e-12 * size, 0)
        scaled = covariance / size
        # Without this, QR would turn the directions that have no gradient at random.
        scaled.diagonal(dim1=1, dim2=2).add_(1e-7)
        return scaled

    def _whiten(self) -> None:
        """Fit the gradient's variances as a row's factor times a column's."""
        variances = self.second + (1e-6 * self.second.mean((1, 2), keepdim=True) + 1e-30)
        columns = (variances / variances.mean(2, keepdim=True)).mean(1, keepdim=True)
        rows = (variances / columns).mean(2, keepdim=True)
        for side, factors in self.whitening.items():
            other = columns if side == 1 else rows
            torch.rsqrt(other / other.mean((1, 2), keepdim=True), out=factors)
