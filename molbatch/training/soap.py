"""SOAP: Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al., arXiv:2409.11321).

Each side's covariance is taken after whitening the other side, as in KL-SOAP (Lin et al.,
arXiv:2509.03378).

Force fields have many small matrices and train on small batches, so Python's overhead counts.
All state lies in flat buffers, and matrices of one shape are rotated by one batched product.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

MOMENTUM = 0.95
MEMORY = 0.98  # Of the second moment and of the preconditioner.
EPSILON = 1e-10
REFRESH_EVERY = 30
WIDEST_ROTATED = 1024


class Soap:
    """Call `gather` with the gradients, change `gradient` as needed, then call `step`.

    Vectors, and the sides of a matrix longer than `widest`, are not rotated; so `widest=0` is
    AdamW. Weight decay applies to matrices alone.

    Attributes:
        parameters: The trainable parameters, in the order that `gather` expects.
        gradient: All gradients end to end, so that clipping or a sum over ranks is one operation.
    """

    def __init__(
        self, parameters: Iterable[Tensor], weight_decay: float = 0.0, widest: int = WIDEST_ROTATED
    ) -> None:
        by_shape: dict[tuple[int, ...], list[Tensor]] = {}
        for parameter in parameters:
            if parameter.requires_grad:
                by_shape.setdefault(_matrix_shape(parameter), []).append(parameter)
        self.parameters = [parameter for alike in by_shape.values() for parameter in alike]
        self.weight_decay = weight_decay
        self.steps = 0
        self._matrices = [p for p in self.parameters if _matrix_shape(p)]

        sizes = [parameter.numel() for parameter in self.parameters]
        self.gradient, self._work, self._first, self._second = (
            self.parameters[0].new_zeros(sum(sizes)) for _ in range(4)
        )
        pieces = zip(self._work.split(sizes), self.parameters, strict=True)
        self._updates = [piece.view(parameter.shape) for piece, parameter in pieces]
        self._stacks: list[_Stack] = []
        start = 0
        for shape, alike in by_shape.items():
            end = start + sum(parameter.numel() for parameter in alike)
            if shape and min(shape) <= widest:
                buffers = self._work, self._first, self._second
                self._stacks.append(
                    _Stack([b[start:end].view(-1, *shape) for b in buffers], widest)
                )
            start = end

    @torch.no_grad()
    def gather(self, gradients: Sequence[Tensor | None]) -> None:
        """Copy in a gradient for each of `parameters`. None stands for zero."""
        pieces = [
            parameter.new_zeros(parameter.numel()) if gradient is None else gradient.reshape(-1)
            for parameter, gradient in zip(self.parameters, gradients, strict=True)
        ]
        torch.cat(pieces, out=self.gradient)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Move the parameters along `gradient`, at this learning rate."""
        self.steps += 1
        self._work.copy_(self.gradient)
        for stack in self._stacks:
            stack.rotate(stack.work)
            stack.observe()
        self._first.lerp_(self._work, 1 - MOMENTUM)
        self._second.mul_(MEMORY).addcmul_(self._work, self._work, value=1 - MEMORY)
        torch.sqrt(self._second, out=self._work).add_(EPSILON)
        torch.div(self._first, self._work, out=self._work)
        for stack in self._stacks:
            stack.rotate_back(stack.work)

        if self.weight_decay and self._matrices:
            torch._foreach_mul_(self._matrices, 1 - rate * self.weight_decay)
        unbiased = rate * (1 - MEMORY**self.steps) ** 0.5 / (1 - MOMENTUM**self.steps)
        torch._foreach_add_(self.parameters, self._updates, alpha=-unbiased)

        if self.steps % REFRESH_EVERY == 0:
            for stack in self._stacks:
                stack.refresh(exactly=self.steps == REFRESH_EVERY)
            # Moments of unused weights decay into subnormal numbers, on which a CPU crawls.
            for moment in (self._first, self._second):
                moment.masked_fill_(moment.abs() < 1e-30, 0)

    def tensors(self) -> dict[str, Tensor]:
        """Return the live state by name. With `steps`, it is all that a checkpoint needs."""
        state = {"first": self._first, "second": self._second}
        for number, stack in enumerate(self._stacks):
            for side in stack.bases:
                state[f"{number}.{side}.basis"] = stack.bases[side]
                state[f"{number}.{side}.covariance"] = stack.covariances[side]
                state[f"{number}.{side}.whitening"] = stack.whitening[side]
        return state


class _Stack:
    """K matrices of one shape, as [K, m, n] views. Side 1 is their rows, side 2 their columns.

    The moments and the covariances are kept in the rotated basis.

    Attributes:
        whitening: For each side, factors along the other that give its entries equal variance.
    """

    def __init__(self, views: list[Tensor], widest: int) -> None:
        self.work, self.first, self.second = views
        count = len(self.work)
        sizes = {side: self.work.shape[side] for side in (1, 2) if self.work.shape[side] <= widest}
        self.covariances = {side: self.work.new_zeros(count, n, n) for side, n in sizes.items()}
        self.bases = {side: self.work.new_zeros(count, n, n) for side, n in sizes.items()}
        for basis in self.bases.values():
            basis.diagonal(dim1=1, dim2=2).fill_(1)
        self.whitening = {side: torch.ones_like(self.work.narrow(side, 0, 1)) for side in sizes}
        self._scratch = torch.empty_like(self.work)

    def rotate(self, matrices: Tensor) -> None:
        left = self.bases.get(1)
        self._multiply(None if left is None else left.mT, matrices, self.bases.get(2))

    def rotate_back(self, matrices: Tensor) -> None:
        right = self.bases.get(2)
        self._multiply(self.bases.get(1), matrices, None if right is None else right.mT)

    def observe(self) -> None:
        """Add the rotated gradient G to the running means of G Gᵀ and Gᵀ G."""
        for side, covariance in self.covariances.items():
            rows = torch.mul(self.work, self.whitening[side], out=self._scratch)
            rows = rows if side == 1 else rows.mT
            covariance.baddbmm_(rows, rows.mT, beta=MEMORY, alpha=1 - MEMORY)

    def refresh(self, exactly: bool) -> None:
        """Follow the eigenvectors: by a decomposition at first, then by one power iteration."""
        self.rotate_back(self.first)
        for side, basis in self.bases.items():
            covariance = self.covariances[side]
            size = covariance.amax((1, 2), keepdim=True).clamp_min(1e-20)
            # Products of tiny entries would be subnormal numbers, on which a CPU crawls.
            covariance.masked_fill_(covariance.abs() < 1e-12 * size, 0)
            scaled = covariance / size
            # Without this, QR would turn the directions that have no gradient at random.
            scaled.diagonal(dim1=1, dim2=2).add_(1e-7)
            if exactly:
                turn = torch.linalg.eigh(scaled.double())[1].flip(2).to(basis.dtype)
                renewed, overlap = basis @ turn, turn.square()
                moved = overlap.mT @ self.second if side == 1 else self.second @ overlap
            else:
                order = scaled.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True, stable=True)
                image = basis @ scaled.gather(2, order[:, None].expand_as(scaled))
                renewed = torch.linalg.qr(image)[0]
                turn = basis.mT @ renewed
                moved = self.second.gather(side, order.unsqueeze(3 - side).expand_as(self.second))
            self.second.copy_(moved)
            covariance.copy_(turn.mT @ covariance @ turn)
            basis.copy_(renewed)
        self.rotate(self.first)
        self._whiten()

    def _whiten(self) -> None:
        """Fit the gradient's variances as a row's factor times a column's."""
        variances = self.second + (1e-6 * self.second.mean((1, 2), keepdim=True) + 1e-30)
        columns = (variances / variances.mean(2, keepdim=True)).mean(1, keepdim=True)
        rows = (variances / columns).mean(2, keepdim=True)
        for side, factors in self.whitening.items():
            other = columns if side == 1 else rows
            factors.copy_((other / other.mean((1, 2), keepdim=True)).rsqrt())

    def _multiply(self, left: Tensor | None, matrices: Tensor, right: Tensor | None) -> None:
        """Replace `matrices` with left @ matrices @ right."""
        if left is None:
            self._scratch.copy_(matrices)
        else:
            torch.bmm(left, matrices, out=self._scratch)
        if right is None:
            matrices.copy_(self._scratch)
        else:
            torch.bmm(self._scratch, right, out=matrices)


def _matrix_shape(parameter: Tensor) -> tuple[int, ...]:
    """Return the parameter's shape as a matrix or a stack of them, or () if it is a vector."""
    sizes = [size for size in parameter.shape if size > 1]
    return tuple(sizes[-2:]) if len(sizes) > 1 else ()
