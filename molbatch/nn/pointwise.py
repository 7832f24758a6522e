"""Small steps that are fused only on a GPU, where each torch operation costs a kernel launch.

Trained on forces, a plain SiLU alone takes about 20 launches.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from molbatch.nn.fusion import Operand
from molbatch.nn.operations import Operation, Pairs


class _SiLU(Operation):
    has_loops = False

    def plain(self, x: Tensor) -> list[Tensor]:
        return [functional.silu(x)]

    def formula(self, x: Any) -> list[Any]:
        return [[x[0] * x[0].sigmoid()]]


class _Scaled(Operation):
    has_loops = False

    def plain(self, rows: Tensor, factors: Tensor) -> list[Tensor]:
        return [rows * factors]

    def formula(self, row: Any, factor: Any) -> list[Any]:
        return [[row[0] * factor[0]]]


class _PairSum(Operation):
    has_loops = False

    def plain(self, by_atom: Tensor, pairs: Pairs) -> list[Tensor]:
        return [by_atom.index_select(0, pairs.i) + by_atom.index_select(0, pairs.j)]

    def formula(self, ends: Any) -> list[Any]:
        return [[ends[0][0] + ends[1][0]]]


class _PairSiLU(Operation):
    def plain(self, rows: Tensor, by_atom: Tensor, factors: Tensor, pairs: Pairs) -> list[Tensor]:
        ends = by_atom.index_select(0, pairs.i) + by_atom.index_select(0, pairs.j)
        return [functional.silu(rows + ends) * factors]

    def formula(self, row: Any, ends: Any, factor: Any) -> list[Any]:
        x = row[0] + ends[0][0] + ends[1][0]
        return [[x * x.sigmoid() * factor[0]]]


_pair_silu = _PairSiLU([Operand(), Operand(on_atoms=True), Operand(shared=True)], [Operand()])
_silu = _SiLU([Operand()], [Operand()])
_scaled = _Scaled([Operand(), Operand(shared=True)], [Operand()])
_pair_sum = _PairSum([Operand(on_atoms=True)], [Operand()])


def silu(x: Tensor) -> Tensor:
    """Return x times the sigmoid of x, for [rows, C] x."""
    return _silu.forward(x)[0]


def scale_rows(rows: Tensor, factors: Tensor) -> Tensor:
    """Return [rows, C] rows times [rows, 1] factors."""
    return _scaled.forward(rows, factors)[0]


def add_ends(by_atom: Tensor, pairs: Pairs | None) -> Tensor:
    """Return the [P, C] sums of the [n, C] rows of each pair's two atoms."""
    return _pair_sum.forward(by_atom, pairs=pairs)[0]


def pair_silu(rows: Tensor, by_atom: Tensor, factors: Tensor, pairs: Pairs | None) -> Tensor:
    """Return [P, 1] factors times the `silu` of [P, C] rows plus their two atoms' [n, C] rows."""
    return _pair_silu.forward(rows, by_atom, factors, pairs=pairs)[0]


class SiLU(nn.Module):
    """A layer that applies `silu`."""

    def forward(self, x: Tensor) -> Tensor:
        return silu(x)
