"""Fixed coordinates and held distances, angles and dihedrals, with ASE as the oracle."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from ase.constraints import FixAtoms, FixBondLengths, FixCartesian, FixCom, FixInternals
from ase.optimize import BFGS
from scipy.optimize import minimize
from simulation_support import dimer, mixed, morse, packed, painn, rattled, with_calculator
from stand_in import stand_in

import molbatch as mb
from molbatch.geometry.internal_coordinates import measure_chains


def measure(atoms, chain):
    method = (atoms.get_distance, atoms.get_angle, atoms.get_dihedral)[len(chain) - 2]
    return method(*chain, mic=True)


def as_atoms(one):
    return mb.to_ase(one.select(("atoms", "numbers"), ("atoms", "positions"), "cell", "pbc"))


def relaxed_by_ase(atoms):
    atoms = with_calculator(atoms, morse())
    assert BFGS(atoms, logfile=None).run(1e-3, 150)
    return atoms


@pytest.mark.parametrize("optimizer", ["lbfgs", "fire"])
def test_fixed_coordinates_stay_and_the_rest_relax_as_in_ase(optimizer):
    structures = mixed()[:3]
    structures[0].set_constraint([FixAtoms([0]), FixCartesian([1, 2, 3], [True, False, True])])
    relaxed = mb.relax(morse(), structures, 1e-3, optimizer=optimizer)
    start, end = structures[0].positions, relaxed[0]["atoms", "positions"].numpy()
    assert relaxed["converged"].all()
    assert np.array_equal(end[:, ::2], start[:, ::2]) and np.array_equal(end[0], start[0])
    expected = relaxed_by_ase(structures[0]).positions
    assert np.abs(expected - start).max() > 0.02
    assert np.allclose(end, expected, atol=2e-3)


def test_values_and_gradients_agree_with_ase_and_finite_differences():
    links, sizes = np.random.default_rng(0).normal(size=(12, 3, 3)), np.arange(12) % 3 + 2
    values, gradients = measure_chains(links, sizes)
    for value, own, size in zip(values, links, sizes, strict=True):
        atoms = Atoms("H4", np.concatenate([np.zeros((1, 3)), own.cumsum(0)]))
        value = value if size == 2 else np.degrees(value) % 360
        assert value == pytest.approx(measure(atoms, range(size)))
    for shift in 1e-6 * np.eye(9).reshape(9, 3, 3):
        change = measure_chains(links + shift, sizes)[0] - measure_chains(links - shift, sizes)[0]
        assert np.allclose(change / 2, (gradients * shift).sum((1, 2)), atol=1e-12)


@pytest.mark.parametrize(("optimizer", "max_atoms"), [("lbfgs", 10), ("fire", None)])
def test_each_structure_holds_its_own_coordinates_as_in_ase(optimizer, max_atoms):
    tetrahedron, _, pair, _, octahedron = mixed()
    wrapped, anchored = octahedron.copy(), octahedron.copy()
    structures = [tetrahedron, wrapped, pair, anchored, octahedron]
    internals = FixInternals(
        [[2.7, [0, 1]]], angles_deg=[[55, [1, 2, 3]]], dihedrals_deg=[[None, [0, 1, 2, 3]]]
    )
    tetrahedron.set_constraint(internals)
    wrapped.cell, wrapped.pbc = [[7, 0, 0], [1, 7, 0], [0, 1, 7]], True
    wrapped.wrap()
    wrapped.positions[1] += 2 * wrapped.cell[0]
    wrapped.set_constraint(FixBondLengths([(0, 1), (0, 4)], tolerance=1e-9))
    anchored.set_constraint([FixAtoms([0, 1]), FixBondLengths([(4, 5)])])
    octahedron.set_constraint(FixInternals(angles_deg=[[80, [0, 1, 3]]]))
    relaxed = mb.relax(morse(), structures, 1e-3, optimizer=optimizer, max_atoms=max_atoms)
    assert relaxed["converged"].all()
    held = [[(0, 1), (1, 2, 3), (0, 1, 2, 3)], [(0, 1), (0, 4)], [], [(4, 5)], [(0, 1, 3)]]
    free = mb.relax(
        morse(), [Atoms(s.numbers, s.positions, cell=s.cell, pbc=s.pbc) for s in structures], 1e-3
    )
    for one, start, chains, lowest in zip(relaxed, structures, held, free["energy"], strict=True):
        expected = relaxed_by_ase(start)
        assert one["energy"].item() == pytest.approx(expected.get_potential_energy(), abs=1e-5)
        assert start is pair or one["energy"] > lowest + 1e-3
        for chain in chains:
            assert measure(as_atoms(one), chain) == pytest.approx(
                measure(expected, chain), abs=1e-4
            )
    assert measure(as_atoms(relaxed[4]), (0, 1, 3)) == pytest.approx(80, abs=1e-7)
    assert np.array_equal(relaxed[3]["atoms", "positions"][:2], anchored.positions[:2])
    assert mb.to_ase(relaxed[0]).constraints[0].bonds == [[2.7, [0, 1]]]


def test_held_and_fixed_coordinates_relax_with_a_cell_as_scipy_finds():
    start = rattled(bulk("Cu", a=3.6, cubic=True), 0, 0.03)
    atoms = with_calculator(start, morse())
    start.set_constraint([FixAtoms([0]), FixCartesian(1, [True, False, False])])
    free = np.arange(12) > 3

    def at(x):
        strain = np.zeros((3, 3))
        strain[np.triu_indices(3)] = x[:6] / 4
        deformation = np.eye(3) + strain + strain.T
        unstrained = start.positions.copy()
        unstrained.ravel()[free] += x[6:]
        atoms.positions, atoms.cell = unstrained @ deformation, start.cell @ deformation
        return atoms

    shift = start.get_distance(1, 2, mic=True, vector=True) - start.get_distance(1, 2, vector=True)
    shift = start.cell.scaled_positions(shift)

    def error(x):
        return np.linalg.norm(at(x).get_distance(1, 2, vector=True) + shift @ atoms.cell) - 2.3

    best = minimize(
        lambda x: at(x).get_potential_energy(),
        np.zeros(14),
        constraints={"type": "eq", "fun": error},
        tol=1e-9,
    )
    one = mb.relax(morse(), start, 1e-4, cell=True, hold={(1, 2): 2.3})
    assert one["converged"] and one["energy"].item() == pytest.approx(best.fun, abs=1e-6)
    assert np.allclose(one["cell"], at(best.x).cell, atol=2e-3)
    assert np.allclose(one["atoms", "positions"], atoms.positions, atol=2e-3)
    assert np.allclose(one["stress"], with_calculator(as_atoms(one), morse()).get_stress(False))


def test_without_mic_the_atoms_are_held_where_they_are():
    atoms = dimer(5.0)
    atoms.cell, atoms.pbc = [7.6, 9, 9], True
    for mic, expected in (True, 7.6 - 2.8), (False, 2.8):
        atoms.set_constraint(FixInternals([[2.8, [0, 1]]], mic=mic))
        assert as_atoms(mb.relax(morse(), atoms)).get_distance(0, 1) == pytest.approx(expected)


def test_the_keyword_holds_present_or_given_values_and_overrides_the_structures():
    structures = [mixed()[0], mixed()[4]]
    structures[0].set_constraint(FixBondLengths([(1, 0)]))
    relaxed = mb.relax(morse(), structures, hold={(0, 1): [2.7, 2.4], (-1, 1, 2): None})
    for one, start, length in zip(relaxed, structures, [2.7, 2.4], strict=True):
        assert measure(as_atoms(one), (0, 1)) == pytest.approx(length, abs=1e-9)
        assert measure(as_atoms(one), (-1, 1, 2)) == pytest.approx(measure(start, (-1, 1, 2)))
    # The angle follows from the three distances.
    triangle = [(0, 1), (1, 2), (0, 2), (0, 1, 2)]
    one = mb.relax(morse(), structures[1], hold=triangle)
    assert one["converged"] and one["steps"] > 2
    assert all(
        measure(as_atoms(one), c) == pytest.approx(measure(structures[1], c)) for c in triangle
    )


def test_holding_gives_the_same_on_another_device():
    x, hold = packed(mixed()[::4]), {(0, 1): 3.0, (1, 2, 3): None}
    expected = mb.relax(morse(), x, hold=hold, max_steps=2)
    with stand_in() as gpu:
        found = mb.relax(morse().to(gpu.device), x.to(gpu.device), hold=hold, max_steps=2).cpu()
    assert torch.allclose(found["atoms", "positions"], expected["atoms", "positions"])


@pytest.mark.parametrize(
    ("hold", "message"),
    [
        ({(0, 1): 1, (1, 2): 1, (0, 2): 3}, "Structure 0 cannot have the distance .* other constr"),
        ({(0, 1, 2): 180}, r"angle of the atoms \[0, 1, 2\] at 180°. An angle must be"),
        ({(0, 1): 0}, "above 0"),
        ({(0, 1): 3.5}, "Structure 1 cannot .* another periodic image"),
        ({(0, 1): [1, 2, 3]}, "one for each of the 2 structures"),
        ({(0, 1): float("nan")}, "cannot be held at nan"),
        ([(0, 4)], "Structure 0 has 4 atoms"),
        ([(0, 0)], "different atoms"),
        ([(0, -4)], "above 0"),
        ((0, 1), "different atoms"),
        (3, "hold must be like"),
    ],
)
def test_what_cannot_be_held_is_refused(hold, message):
    with pytest.raises(mb.MolbatchError, match=message):
        mb.relax(morse(), mixed()[:2], hold=hold)


def test_fixed_or_collinear_atoms_are_not_held_at_a_guess():
    atoms = dimer()
    atoms.set_constraint(FixAtoms([0, 1]))
    assert mb.relax(morse(), atoms, hold=[(0, 1)])["converged"]
    with pytest.raises(mb.MolbatchError, match="Free an atom"):
        mb.relax(morse(), atoms, hold={(0, 1): 2.5})
    with pytest.raises(mb.MolbatchError, match="atoms in a line"):
        mb.relax(painn(), molecule("C2H2"), hold={(2, 1, 0, 3): 60})


def test_no_call_passes_over_a_constraint_in_silence():
    calls = [
        lambda x: mb.relax(morse(), x, max_steps=1),
        lambda x: mb.scan(morse(), x, (0, 1), [2.5]),
        lambda x: mb.dynamics(morse(), x, steps=1),
        lambda x: mb.vibrations(morse(), x),
    ]
    atoms = dimer()
    atoms.set_constraint(FixCom())
    for call in calls:
        with pytest.warns(mb.MolbatchWarning, match="FixCom is left out"):
            call(atoms)
    atoms.set_constraint(FixBondLengths([(0, 1)]))
    for call in calls[2:]:
        with pytest.warns(mb.MolbatchWarning, match="at 1.* hold a distance"):
            call([dimer(), atoms])
