"""Optimizers that minimise many functions at once. A molecule's steps never depend on the others.

They work on the level "rows" of a running batch, and keep their state in fields of that batch, so
that it follows each molecule as others leave and join.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from molbatch.keys import Key
from molbatch.ragged import Batch, History, sum_by_molecule
from molbatch.simulation.surface import max_norm

ROWS = "rows"
# The [rows, 3] variables, and the [B] steps taken so far.
X: Key = (ROWS, "x")
STEPS: Key = ("steps",)
_TINY = 1e-300

# It multiplies a [rows, 3] vector by a rough inverse Hessian, in Å²/eV.
_Inverse = Callable[[Tensor], Tensor]


def _dot(batch: Batch, a: Tensor, b: Tensor) -> Tensor:
    """Return the [B] scalar products of two [rows, 3] vectors."""
    return sum_by_molecule(batch, (a * b).sum(-1), ROWS)


def _per_row(batch: Batch, values: Tensor) -> Tensor:
    """Return per-molecule [B, ...] values as [rows, ..., 1]."""
    return values.index_select(0, batch.batch_ids(ROWS)).unsqueeze(-1)


class Optimizer(ABC):
    """An optimizer changes the variables `X`, and moves no row further than `max_move` Å a step.

    One that builds up an inverse Hessian starts from what `guess` gives for the batch, if anything.
    """

    def __init__(self, max_move: float, guess: Callable[[Batch], _Inverse] | None = None) -> None:
        self.max_move, self.guess = max_move, guess

    @abstractmethod
    def admit(self, batch: Batch) -> Batch:
        """Add the first state of structures that are about to join the running batch's end."""

    @abstractmethod
    def keep(self, positions: Tensor) -> None:
        """Drop any state held outside the batch, except that of the structures at `positions`."""

    @abstractmethod
    def step(self, batch: Batch, value: Tensor, gradient: Tensor) -> Batch:
        """Return the batch with its next `X`, given the [B] value and [rows, 3] gradient there."""


class Fire(Optimizer):
    """FIRE (Bitzek et al., Phys. Rev. Lett. 97, 170201) runs with the constants that ASE uses."""

    FIRST_TIME_STEP, LONGEST_TIME_STEP, FIRST_MIXING, PATIENCE = 0.1, 1.0, 0.1, 5

    def admit(self, batch: Batch) -> Batch:
        ones = batch.column(X).new_ones(batch.size)
        return batch.with_fields(
            {
                (ROWS, "velocity"): torch.zeros_like(batch.column(X)),
                ("time_step",): ones * self.FIRST_TIME_STEP,
                ("mixing",): ones * self.FIRST_MIXING,
                ("downhill_for",): ones * 0,
            }
        )

    def keep(self, positions: Tensor) -> None:
        """Do nothing, since all of FIRE's state is in the batch."""

    def step(self, batch: Batch, value: Tensor, gradient: Tensor) -> Batch:
        force, velocity = -gradient, batch.column((ROWS, "velocity"))
        time_step, mixing, streak = map(batch.column, ("time_step", "mixing", "downhill_for"))
        downhill = _dot(batch, force, velocity) > 0
        uphill = ~downhill & (batch.column(STEPS) > 0)
        ratio = _dot(batch, velocity, velocity) / _dot(batch, force, force).clamp(min=_TINY)
        steered = (
            _per_row(batch, 1 - mixing) * velocity + _per_row(batch, mixing * ratio.sqrt()) * force
        )
        faster = downhill & (streak > self.PATIENCE)
        time_step = torch.where(faster, time_step * 1.1, time_step)
        time_step = torch.where(uphill, time_step / 2, time_step).clamp(max=self.LONGEST_TIME_STEP)
        mixing = torch.where(uphill, self.FIRST_MIXING, torch.where(faster, mixing * 0.99, mixing))
        velocity = steered * _per_row(batch, downhill) + _per_row(batch, time_step) * force
        move = _per_row(batch, time_step) * velocity
        shrink = (self.max_move / _dot(batch, move, move).sqrt()).clamp(max=1)
        return batch.with_fields(
            {
                X: batch.column(X) + move * _per_row(batch, shrink),
                (ROWS, "velocity"): velocity,
                ("time_step",): time_step,
                ("mixing",): mixing,
                ("downhill_for",): (streak + 1) * downhill,
            }
        )


class Lbfgs(Optimizer):
    """L-BFGS (Nocedal and Wright, Numerical Optimization, 7.2) steps within a trust radius.

    A line search would hold up the batch. Instead, a step that raises the energy is taken back,
    and still teaches its curvature to the next, shorter one.
    """

    MEMORY = 30
    FIRST_CURVATURE, LEAST_CURVATURE = 70.0, 1e-3  # eV/Å²
    NOISE = 1e-5  # eV an atom: a smaller rise may be float32's rounding.

    def __init__(self, max_move: float, guess: Callable[[Batch], _Inverse] | None = None) -> None:
        super().__init__(max_move, guess)
        self.history = History(self.MEMORY, [(ROWS, "s"), (ROWS, "y")])

    def admit(self, batch: Batch) -> Batch:
        self.history.extend(batch)
        x = batch.column(X)
        return batch.with_fields(
            {
                (ROWS, "best"): x,
                (ROWS, "best_gradient"): torch.zeros_like(x),
                ("best_value",): x.new_full((batch.size,), torch.inf),
                ("radius",): x.new_full((batch.size,), self.max_move),
                ("products",): x.new_zeros(batch.size, self.MEMORY, self.MEMORY),
            }
        )

    def keep(self, positions: Tensor) -> None:
        self.history.select(positions)

    def step(self, batch: Batch, value: Tensor, gradient: Tensor) -> Batch:
        x, best, best_gradient = (batch.column((ROWS, k)) for k in ("x", "best", "best_gradient"))
        s = x - best
        ss = _dot(batch, s, s)
        y = (gradient - best_gradient) * _per_row(batch, ss > 0)
        # Curving down counts as curving up as much, which keeps every step pointing downhill.
        sy = _dot(batch, s, y)
        curved = sy.abs().maximum(self.LEAST_CURVATURE * ss)
        y = y + _per_row(batch, (curved - sy) / ss.clamp(min=_TINY)) * s
        inverse = self.guess(batch) if self.guess else _unchanged
        first = 1.0 if self.guess else 1 / self.FIRST_CURVATURE
        scale = torch.where(ss > 0, curved / _dot(batch, y, inverse(y)), first)

        better = value <= batch.column("best_value") + self.NOISE * batch.counts()
        wider = (batch.column("radius") * 1.5).clamp(max=self.max_move)
        radius = torch.where(better, wider, max_norm(batch, s, ROWS) / 2)
        best = torch.where(_per_row(batch, better), x, best)
        best_gradient = torch.where(_per_row(batch, better), gradient, best_gradient)

        frames = self.history.push(batch.with_fields({(ROWS, "s"): s, (ROWS, "y"): y}))
        steps, changes = frames.column((ROWS, "s_history")), frames.column((ROWS, "y_history"))
        # The upper triangle of s_i · y_j, oldest first: one pair leaves and one joins.
        products = torch.constant_pad_nd(batch.column("products")[:, 1:, 1:], (0, 1, 0, 1))
        products[:, :, -1] = _overlaps(batch, steps, y)
        move = -_inverse_hessian_times(
            batch, best_gradient, steps, changes, products, scale, inverse
        )
        shrink = (radius / max_norm(batch, move, ROWS).clamp(min=_TINY)).clamp(max=1)
        return batch.with_fields(
            {
                X: best + move * _per_row(batch, shrink),
                (ROWS, "best"): best,
                (ROWS, "best_gradient"): best_gradient,
                ("best_value",): torch.where(better, value, batch.column("best_value")),
                ("radius",): radius,
                ("products",): products,
            }
        )


def _unchanged(vector: Tensor) -> Tensor:
    return vector


def _overlaps(batch: Batch, frames: Tensor, vector: Tensor) -> Tensor:
    """Return the [B, m] products of [rows, m, 3] frames with a [rows, 3] vector."""
    return sum_by_molecule(batch, (frames @ vector.unsqueeze(2)).squeeze(2), ROWS)


def _weighted_sum(batch: Batch, frames: Tensor, weights: Tensor) -> Tensor:
    """Return the [rows, 3] sum of [rows, m, 3] frames with [B, m] weights."""
    return (_per_row(batch, weights).mT @ frames).squeeze(1)


def _inverse_hessian_times(
    batch: Batch,
    vector: Tensor,
    steps: Tensor,
    changes: Tensor,
    products: Tensor,
    scale: Tensor,
    inverse: _Inverse = _unchanged,
) -> Tensor:
    """Run the two-loop recursion. Each loop is a triangular solve, so neither runs in Python."""
    diagonal = products.diagonal(dim1=1, dim2=2)
    triangle = products + torch.diag_embed(diagonal == 0)  # Empty frames get a weight of zero.

    def solve(matrix: Tensor, right: Tensor, upper: bool) -> Tensor:
        return torch.linalg.solve_triangular(matrix, right.unsqueeze(2), upper=upper).squeeze(2)

    first = solve(triangle, _overlaps(batch, steps, vector), True)
    middle = inverse(vector - _weighted_sum(batch, changes, first)) * _per_row(batch, scale)
    second = solve(triangle.mT, diagonal * first - _overlaps(batch, changes, middle), False)
    return middle + _weighted_sum(batch, steps, second)


OPTIMIZERS: dict[str, type[Optimizer]] = {"lbfgs": Lbfgs, "fire": Fire}
