"""Fused kernels: a formula for one pair or atom, compiled, and differentiable to any order.

`symbols` records a formula and `programs` differentiates it. `loops` and `stepwise` are the back
ends that run a program, and `dispatch` picks one and joins it to autograd.
"""

from molbatch.nn.fusion.dispatch import can_fuse, run
from molbatch.nn.fusion.programs import HalfPairs, Operand, Program
from molbatch.nn.fusion.symbols import Symbol

__all__ = ["HalfPairs", "Operand", "Program", "Symbol", "can_fuse", "run"]
