"""Fused CPU loops: a formula for one pair or atom, compiled, and differentiable to any order."""

from molbatch.nn.fusion.operation import HalfPairs, can_fuse, run
from molbatch.nn.fusion.programs import Operand, Program
from molbatch.nn.fusion.symbols import Term

__all__ = ["HalfPairs", "Operand", "Program", "Term", "can_fuse", "run"]
