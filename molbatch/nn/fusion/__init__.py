"""Fused kernels: a formula for one pair or atom, compiled, and differentiable to any order.

`symbols` records a formula and `programs` differentiates it. A program runs in `loops` on a CPU, or
`stepwise` in torch. For a GPU, `cutting` makes pieces of it, `triton_source` writes each one out
and `kernels` runs that. `backends` picks among the three, and `dispatch` joins them to autograd.

On a CPU, `recording` puts a whole network on one of the `tapes`. `plans` lays that out as one of
the `schedules`, which the `team` runs. `loops`, `matrices` and `machine_code` make its routines.
"""

from molbatch.nn.fusion.backends import backend, choose_backend
from molbatch.nn.fusion.dispatch import run
from molbatch.nn.fusion.programs import HalfPairs, Operand, Program
from molbatch.nn.fusion.symbols import Symbol

__all__ = ["HalfPairs", "Operand", "Program", "Symbol", "backend", "choose_backend", "run"]
