"""Fixed coordinates and held distances, angles and dihedrals, with ASE as the oracle."""

import numpy as np
import pytest
from ase.constraints import FixAtoms, FixCartesian
from ase.optimize import BFGS
from simulation_support import mixed, morse, with_calculator

import molbatch as mb


@pytest.mark.parametrize("optimizer", ["lbfgs", "fire"])
def test_fixed_coordinates_stay_and_the_rest_relax_as_in_ase(optimizer):
    structures = mixed()
    structures[0].set_constraint([FixAtoms([0]), FixCartesian([1, 2, 3], [True, False, True])])
    relaxed = mb.relax(morse(), structures, 1e-4, optimizer=optimizer)
    start, end = structures[0].positions, relaxed[0]["atoms", "positions"].numpy()
    assert relaxed["converged"].all()
    assert np.array_equal(end[:, ::2], start[:, ::2]) and np.array_equal(end[0], start[0])
    atoms = with_calculator(structures[0], morse())
    BFGS(atoms, logfile=None).run(1e-4)
    assert np.abs(atoms.positions - start).max() > 0.02
    assert np.allclose(end, atoms.positions, atol=1e-3)
