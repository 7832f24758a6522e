import numpy as np
import pytest
import torch
from ase.build import bulk, molecule
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.io import read, write
from nn_support import mixed_atoms, packed, seeded, shaken

import molbatch as mb
from molbatch.geometry import skin


@pytest.mark.parametrize("atoms", mixed_atoms(), ids=lambda atoms: atoms.get_chemical_formula())
def test_properties_agree_with_ases_finite_differences(atoms):
    model = seeded(zbl=True).double()
    atoms.calc = mb.Calculator(model)
    energy = atoms.get_potential_energy()
    assert energy == pytest.approx(model(packed(atoms))["energy"].item())
    assert atoms.get_potential_energy(force_consistent=True) == energy
    assert atoms.get_potential_energies().sum() == pytest.approx(energy)
    assert atoms.get_forces() == pytest.approx(calculate_numerical_forces(atoms, 1e-5), abs=1e-6)
    if atoms.pbc.any():
        assert atoms.get_stress() == pytest.approx(calculate_numerical_stress(atoms), abs=1e-6)
    else:
        with pytest.raises(PropertyNotImplementedError, match="periodic"):
            atoms.get_stress()


def test_a_changed_charge_or_multiplicity_is_noticed():
    atoms = molecule("H2O", calculator=mb.Calculator(seeded(charge=True, multiplicity=True)))
    energies = []
    for info in ({}, {"charge": 1}, {"charge": 1, "spin": 2}, {"charge": 1, "multiplicity": 2}, {}):
        atoms.info = info
        energies.append(atoms.get_potential_energy())
    assert len(set(energies)) == 3
    assert (energies[2], energies[0]) == (energies[3], energies[4])
    atoms.set_initial_charges([0.2, 0.4, 0.4])
    assert atoms.get_potential_energy() == energies[1]


def test_an_error_leaves_no_old_answer_behind():
    atoms = molecule("H2O", calculator=mb.Calculator(seeded()))
    atoms.get_forces()
    atoms.info["charge"] = -1
    for _ in range(2):
        with pytest.raises(mb.MolbatchError, match="charge -1"):
            atoms.get_forces()


@pytest.mark.parametrize("strain", [0.0, 0.01])
def test_the_skin_saves_searches_and_changes_no_answer(monkeypatch, strain):
    searches = []
    search = skin.neighbors
    monkeypatch.setattr(skin, "neighbors", lambda *a: searches.append(a) or search(*a))
    model, atoms = seeded().double(), shaken(bulk("C", cubic=True))
    atoms.calc = mb.Calculator(model, skin=0.5)
    velocities = np.random.default_rng(0).normal(0, 0.02, (len(atoms), 3))
    for _ in range(25):
        atoms.positions += velocities
        atoms.set_cell(atoms.cell * (1 - strain), scale_atoms=True)
        expected = model(packed(atoms))["atoms", "forces"].numpy()
        assert atoms.get_forces() == pytest.approx(expected, abs=1e-9)
    assert 1 < len(searches) < 12


def test_one_calculator_serves_other_structures_in_turn():
    model, crystal = seeded().double(), shaken(bulk("C"))
    opened, swapped, wrapped = crystal.copy(), crystal.copy(), crystal.copy()
    opened.pbc = False
    swapped.numbers[0] = 8
    wrapped.positions[0] += crystal.cell[1]
    calc = mb.Calculator(model)
    for atoms in (crystal, swapped, wrapped, opened, crystal, *mixed_atoms()):
        expected = model(packed(atoms))["energy"].item()
        assert calc.get_potential_energy(atoms) == pytest.approx(expected)


def test_a_committee_of_files_gives_its_spread(tmp_path):
    paths = [tmp_path / f"{seed}.safetensors" for seed in range(3)]
    for seed, path in enumerate(paths):
        seeded(seed=seed).save(path)
    atoms, committee = shaken(bulk("C")), mb.Calculator(paths)
    for name in ("energy", "forces", "stress"):
        each = [mb.Calculator(path).get_property(name, atoms) for path in paths]
        assert committee.get_property(name, atoms) == pytest.approx(np.mean(each, 0))
        assert committee.get_property(f"{name}_std", atoms) == pytest.approx(np.std(each, 0))
    atoms.calc = committee
    write(tmp_path / "out.traj", atoms)
    assert read(tmp_path / "out.traj").get_potential_energy() == atoms.get_potential_energy()


def test_no_graph_is_held_even_by_a_model_in_train_mode():
    model = seeded(targets={"dipole": "dipole"}).train()
    atoms = molecule("CH3OH", calculator=mb.Calculator(model))
    with torch.inference_mode():
        assert atoms.get_dipole_moment().shape == (3,)
    atoms.positions[0] += 0.01
    atoms.get_forces()
    assert all(isinstance(value, float | np.ndarray) for value in atoms.calc.results.values())
    assert model.training
    assert all(weight.grad is None for weight in model.parameters())
