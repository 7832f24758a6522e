"""Learnt charges, and the sums of their Coulomb potential over molecules, slabs and crystals."""
