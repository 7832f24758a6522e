"""SOAP: Adam in the eigenbasis of Shampoo's preconditioner (Vyas et al., arXiv:2409.11321).

Each side's covariance is taken after whitening the other side, as in KL-SOAP (Lin et al.,
arXiv:2509.03378). A slow momentum may be added, as in AdEMAMix (Pagliardini et al.,
arXiv:2409.03137), though here it averages the updates and not the gradients.

Force fields have many small matrices and train on small batches, so each operation's overhead
counts. All state lies in flat buffers, and matrices of one shape are rotated by one batched
product. On a GPU, so are matrices of similar shapes, which are padded with zeros.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from molbatch.nn.fusion import choose_backend
from molbatch.threads import for_each
from molbatch.training.preconditioner import EPSILON, MEMORY, Block, Rotation, Stack
from molbatch.training.soap_schedule import LONGEST_SIDE, Buffers, SoapSchedule

REFRESH_EVERY = 30
WIDEST_ROTATED = 1024
# Beside a slow momentum, Adam's own must be short, or the two swing against each other.
MOMENTUM, SHORT_MOMENTUM = 0.95, 0.7
# The slow momentum remembers about this share of the steps so far, and its weight rises by one in
# so many steps.
SLOW_MEMORY, STEPS_PER_WEIGHT = 1 / 4, 50
# On data that a model cannot fit, the slow momentum adds up noise until training diverges. So its
# weight is at most this times the factor by which the loss, a mean over so many steps, has fallen.
WEIGHT_PER_FALL, LOSS_STEPS = 1.5, 50

Work: TypeAlias = Callable[[], None]


class Soap:
    """Call `gather` with the gradients, change `gradient` as needed, then call `step`.

    Vectors, and the sides of a matrix longer than `widest`, are not rotated; so `widest=0` is
    AdamW. Weight decay applies to matrices alone. Only the first refresh waits for the device.

    Args:
        capture: Wraps each piece of work that always runs the same kernels on the same memory.
        slow_momentum: The weight w of the updates' long mean beside the present one. Their sum is
            divided by √(1 + w), so that the best learning rate changes little with w.

    Attributes:
        parameters: The trainable parameters, in the order that `gather` expects.
        gradient: All gradients end to end, so that clipping or a sum over ranks is one operation.
        halted: [] bool on the device. While it is true, `step` leaves the parameters as they are.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        weight_decay: float = 0.0,
        widest: int = WIDEST_ROTATED,
        capture: Callable[[Work], Work] = lambda work: work,
        slow_momentum: float = 0.0,
    ) -> None:
        by_shape: dict[tuple[int, ...], list[Tensor]] = {}
        for parameter in parameters:
            if parameter.requires_grad:
                by_shape.setdefault(_matrix_shape(parameter), []).append(parameter)
        self.parameters = [parameter for alike in by_shape.values() for parameter in alike]
        self.weight_decay, self._slow_weight = weight_decay, slow_momentum
        self._momentum = SHORT_MOMENTUM if slow_momentum else MOMENTUM
        self.steps = 0
        self._matrices = [p for p in self.parameters if _matrix_shape(p)]

        sizes = [parameter.numel() for parameter in self.parameters]
        self.gradient, self._work, self._first, self._second = (
            self.parameters[0].new_zeros(sum(sizes)) for _ in range(4)
        )
        pieces = zip(self._work.split(sizes), self.parameters, strict=True)
        self._updates = [piece.view(parameter.shape) for piece, parameter in pieces]
        self.halted = self.gradient.new_zeros((), dtype=torch.bool)
        self._zero = self.gradient.new_zeros(())
        self._slow = torch.zeros_like(self.gradient)
        self._first_loss, self._recent_loss = (self.gradient.new_ones(()) for _ in range(2))
        self._rates = self.gradient.new_zeros(2, 4)  # As `SoapSchedule` takes them.

        spans, start = {}, 0
        for shape, alike in by_shape.items():
            end = start + sum(parameter.numel() for parameter in alike)
            if shape and min(shape) <= widest:
                spans[shape] = slice(start, end)
            start = end
        self._rotation = Rotation(self._work, spans, widest)
        self._stacks = [
            Stack(*self._rotation.members[shape], self._second[span].view(-1, *shape))
            for shape, span in spans.items()
        ]
        self._schedule: Work | None = None
        is_small = all(max(shape) <= min(widest, LONGEST_SIDE) for shape in spans)
        is_plain = all(p.is_contiguous() and p.dtype == self._work.dtype for p in self.parameters)
        if is_small and is_plain and choose_backend(self._work) == "loops":
            buffers = Buffers(self.gradient, self._work, self._first, self._second, self._slow)
            self._schedule = SoapSchedule(
                self.parameters, self._rotation.blocks, buffers, self._rates, self._momentum
            )
        self._update, self._propose, self._adopt = map(
            capture, (self._update_parameters, self._propose_bases, self._adopt_bases)
        )

    @torch.no_grad()
    def gather(self, gradients: Sequence[Tensor | None]) -> None:
        """Copy in a gradient for each of `parameters`. None stands for zero."""
        pieces = [
            parameter.new_zeros(parameter.numel()) if gradient is None else gradient.reshape(-1)
            for parameter, gradient in zip(self.parameters, gradients, strict=True)
        ]
        torch.cat(pieces, out=self.gradient)

    @torch.no_grad()
    def step(self, rate: float, loss: Tensor | None = None) -> None:
        """Move the parameters along `gradient`, at this learning rate.

        Args:
            loss: [terms] of this step's loss, which limit the slow momentum.
        """
        self.steps += 1
        rate_of_sum = rate / (1 + self._slow_weight) ** 0.5
        stride = rate_of_sum * (1 - MEMORY**self.steps) ** 0.5 / (1 - self._momentum**self.steps)
        rates = [rate * self.weight_decay, stride]
        if self._slow_weight:
            weight = min(self._slow_weight, self.steps / STEPS_PER_WEIGHT)
            rates += [1 / (1 + SLOW_MEMORY * self.steps), weight]
        if self._schedule is None:
            for place in range(0 if self.weight_decay else 1, len(rates)):
                self._rates[1, place].fill_(rates[place])
            self._limit_slow_weight(loss)
            self._update()
        elif not self.halted:
            self._rates.numpy()[:, : len(rates)] = [0.0, *rates[1:]], rates
            self._limit_slow_weight(loss)
            self._schedule()
        if self.steps == REFRESH_EVERY:
            self._adopt_bases(exactly=True)
        elif self.steps % REFRESH_EVERY == 0:
            self._propose()
            # cuSOLVER does not promise that a CUDA graph can hold its work.
            images = [image for stack in self._stacks for image in stack.images.values()]
            images.sort(key=lambda image: -image.numel() * image.shape[-1])
            for_each(_orthonormalize, images, parallel=self._schedule is not None)
            self._adopt()

    def tensors(self) -> dict[str, Tensor]:
        """Return the live state by name. With `steps`, it is all that a checkpoint needs."""
        state = {"first": self._first, "second": self._second}
        if self._slow_weight:
            state["slow"] = self._slow
            state |= {"first_loss": self._first_loss, "recent_loss": self._recent_loss}
        for number, stack in enumerate(self._stacks):
            for side in stack.bases:
                state[f"{number}.{side}.basis"] = stack.bases[side]
                state[f"{number}.{side}.covariance"] = stack.covariances[side]
                state[f"{number}.{side}.whitening"] = stack.whitening[side]
        return state

    def _limit_slow_weight(self, loss: Tensor | None) -> None:
        if loss is None or not self._slow_weight:
            return
        self._recent_loss.lerp_(loss.sum(dtype=self._slow.dtype), 1 / min(self.steps, LOSS_STEPS))
        if self.steps <= LOSS_STEPS:
            self._first_loss.copy_(self._recent_loss)
        # At this weight, a steady gradient moves the parameters as far as it would in plain SOAP.
        least = (1 + self._slow_weight) ** 0.5 - 1
        fall = (self._first_loss / self._recent_loss).nan_to_num_(1.0)
        self._rates[:, 3].clamp_(max=fall.mul_(WEIGHT_PER_FALL).clamp_(min=least))

    def _update_parameters(self) -> None:
        """Do in torch what `SoapSchedule` does."""
        torch.where(self.halted, self._zero, self.gradient, out=self._work)
        self._rotation.apply(Block.rotate, Block.observe)
        self._first.lerp_(self._work, 1 - self._momentum)
        self._second.mul_(MEMORY).addcmul_(self._work, self._work, value=1 - MEMORY)
        torch.sqrt(self._second, out=self._work).add_(EPSILON)
        torch.div(self._first, self._work, out=self._work)
        self._rotation.apply(Block.rotate_back)
        decay, stride, share, weight = self._rates[1].masked_fill_(self.halted, 0)
        if self._slow_weight:
            self._work.addcmul_(self._slow.lerp_(self._work, share), weight)
        if self.weight_decay and self._matrices:
            torch._foreach_mul_(self._matrices, 1 - decay)
        self._work.mul_(stride)
        torch._foreach_sub_(self.parameters, self._updates)

    def _propose_bases(self) -> None:
        for stack in self._stacks:
            stack.propose()

    def _adopt_bases(self, exactly: bool = False) -> None:
        """Move the state into new bases: the eigenvectors at first, and later those proposed."""
        self._work.copy_(self._first)
        self._rotation.apply(Block.rotate_back)
        for stack in self._stacks:
            stack.adopt(exactly)
        self._rotation.apply(Block.rotate)
        self._first.copy_(self._work)
        # Moments of unused weights decay into subnormal numbers, on which a CPU crawls.
        for moment in (self._first, self._second):
            moment.masked_fill_(moment.abs() < 1e-30, 0)


def _orthonormalize(matrices: Tensor) -> None:
    matrices.copy_(torch.linalg.qr(matrices)[0])


def _matrix_shape(parameter: Tensor) -> tuple[int, ...]:
    """Return the parameter's shape as a matrix or a stack of them, or () if it is a vector."""
    sizes = [size for size in parameter.shape if size > 1]
    return tuple(sizes[-2:]) if len(sizes) > 1 else ()
