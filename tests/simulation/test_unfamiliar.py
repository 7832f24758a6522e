"""The notices for structures and cells that a model's training did not cover."""

import warnings

import pytest
from ase import Atoms, units
from ase.build import bulk
from ase.filters import FrechetCellFilter
from ase.optimize import FIRE
from fields_support import make
from simulation_support import dimer, packed
from stand_in import stand_in

import molbatch as mb
from molbatch.nn.domain import domain_of, set_domain
from molbatch.nn.preparation import prepare


@pytest.fixture
def model():
    """It knows carbon atoms down to 0.9 Å apart, and has weak forces and no wall."""
    model = make(mb.nn.SchNet, elements=[6], cutoff=3.0, features=2, layers=1).double()
    model.calibrate(scale=0.01)
    set_domain(model, True)
    domain_of(model).starts.fill_(0.9)
    return model


def notices(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", mb.MolbatchWarning)
        run()
    return [str(notice.message) for notice in caught if notice.category is mb.MolbatchWarning]


def ask_twice(model, x):
    calculator = mb.Calculator(model)
    return [calculator.get_forces(atoms) for atoms in mb.to_ase(x)]


@pytest.mark.parametrize(
    "run",
    [
        lambda model, x: mb.relax(model, x, 1e-9, max_steps=2, max_atoms=2),
        lambda model, x: mb.dynamics(model, x, 2, max_atoms=2),
        lambda model, x: mb.vibrations(model, x, max_atoms=2),
        ask_twice,
    ],
)
def test_a_structure_outside_the_training_is_named_once(model, run):
    x = packed([dimer(distance, "C2") for distance in (1.4, 0.6, 0.7)])
    assert notices(lambda: run(model, x[:1])) == []
    [notice] = notices(lambda: run(model, x))
    assert "atoms 0 and 1 at 0.60 Å" in notice
    set_domain(model, False)
    assert notices(lambda: run(model, x)) == []


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_run_that_is_there_for_one_step_between_searches_is_named(model, on_gpu):
    atoms = Atoms("C2", [[0, 0, 0], [0.2, 0.897, 0]])
    atoms.set_velocities([[0, 0, 0], [-0.1 / units.fs, 0, 0]])
    with stand_in() as gpu:
        model.to(gpu.device if on_gpu else "cpu")
        [notice] = notices(lambda: mb.dynamics(model, atoms, 4, ensemble="nve", timestep=1))
    assert "at 0.90 Å" in notice


def test_a_cell_that_ends_too_dense_is_named(model):
    crystal, domain = bulk("C", a=3.8), domain_of(model)
    domain.saw_stress.fill_(True)
    packing = domain.surroundings(prepare(model, packed([crystal]), False).inputs).packing
    domain.packing_start.fill_(1.01 * packing.max())
    assert notices(lambda: mb.relax(model, crystal, max_steps=0, cell=True)) == []
    [notice] = notices(
        lambda: mb.relax(model, crystal, max_steps=1, max_move=0.05, cell=True, pressure=9)
    )
    assert "packed more densely" in notice


def test_a_cell_that_moves_without_training_on_stress_is_named_once(model):
    crystal = bulk("C", a=3.8)

    def relax_in_ase():
        atoms = crystal.copy()
        atoms.calc = mb.Calculator(model)
        FIRE(FrechetCellFilter(atoms), logfile=None).run(1e-9, 3)

    def ask_of_two_crystals():
        calculator = mb.Calculator(model)
        return [calculator.get_stress(atoms) for atoms in (crystal, crystal, crystal * (2, 1, 1))]

    movers = [relax_in_ase, lambda: mb.relax([model, model], crystal, max_steps=1, cell=True)]
    for run in movers:
        [notice] = notices(run)
        assert "trained without stress" in notice
    assert notices(ask_of_two_crystals) == []
    assert notices(lambda: mb.relax(model, crystal, max_steps=1)) == []
    domain_of(model).saw_stress.fill_(True)
    assert [notices(run) for run in movers] == [[], []]
