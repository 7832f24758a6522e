"""Runs a real OpenMM against mb.Calculator, and against its own force fields."""

import copy
from pathlib import Path

import numpy as np
import openmm as mm
import pytest
from ase import Atoms, units
from engines_support import calculated, walled, water
from openmm import app, unit

import molbatch as mb

pytestmark = pytest.mark.filterwarnings("ignore::molbatch.MolbatchWarning")
KJ_PER_MOL = units.kJ / units.mol


def topology_of(atoms):
    topology = app.Topology()
    chain = topology.addChain()
    for _ in range(len(atoms) // 3):
        residue = topology.addResidue("HOH", chain)
        oxygen = topology.addAtom("O", app.element.oxygen, residue)
        for name in ("H1", "H2"):
            topology.addBond(oxygen, topology.addAtom(name, app.element.hydrogen, residue))
    if atoms.pbc.all():
        topology.setPeriodicBoxVectors([mm.Vec3(*row) for row in atoms.cell.array / 10])
    return topology


def start(system, positions, platform="Reference"):
    integrator = mm.LangevinMiddleIntegrator(300, 1.0, 0.0002)
    context = mm.Context(system, integrator, mm.Platform.getPlatformByName(platform))
    context.setPositions(np.asarray(positions) / 10)
    return context


def measure(context, groups=-1):
    """Return the energy in eV and the forces in eV/Å."""
    state = context.getState(energy=True, forces=True, groups=groups)
    forces = state.getForces(asNumpy=True).value_in_unit(unit.kilojoule_per_mole / unit.angstrom)
    return state.getPotentialEnergy()._value * KJ_PER_MOL, forces * KJ_PER_MOL


def assert_same(found, energy, forces, error=1e-8):
    np.testing.assert_allclose(found[0], energy, 0, error)
    np.testing.assert_allclose(found[1], forces, 0, error)


def predict(atoms, model):
    atoms = calculated(atoms, model)
    return atoms.get_potential_energy(), atoms.get_forces()


def isolated(atoms):
    return Atoms(atoms.numbers, atoms.positions)


@pytest.mark.parametrize("platform", ["Reference", "CPU"])
@pytest.mark.parametrize("atoms", [water(), water(tilt=0.3), water((1, 1, 1)), isolated(water())])
def test_a_whole_system_agrees_with_the_calculator(atoms, platform):
    system = mb.engines.openmm(walled(), topology_of(atoms))
    assert_same(measure(start(system, atoms.positions, platform)), *predict(atoms, walled()))
    masses = [system.getParticleMass(k)._value for k in range(len(atoms))]
    np.testing.assert_allclose(masses, atoms.get_masses(), 1e-3)


def test_a_system_without_a_force_field_is_as_periodic_as_its_topology():
    atoms, bare = water(), mm.System()
    for _ in atoms:
        bare.addParticle(4.0)
    system = mb.engines.openmm(walled(), topology_of(atoms), bare)
    assert_same(measure(start(system, atoms.positions)), *predict(atoms, walled()))
    assert system.getParticleMass(0)._value == 4.0


def test_a_committee_with_electrostatics_and_a_state_survives_a_copy():
    models = [walled(seed=k, electrostatics=True, charge=True, multiplicity=True) for k in (0, 1)]
    atoms = water()
    system = mb.engines.openmm(models, topology_of(atoms), charge=1, multiplicity=2)
    atoms.info.update(charge=1, multiplicity=2)
    assert_same(measure(start(copy.deepcopy(system), atoms.positions)), *predict(atoms, models))


def test_the_barostat_has_the_calculators_pressure_and_moves_the_box():
    atoms, model = water(tilt=0.2), walled()
    system, barostat = (
        mb.engines.openmm(model, topology_of(atoms)),
        mm.MonteCarloBarostat(1, 300, 1),
    )
    barostat.setRandomNumberSeed(1)
    system.addForce(barostat)
    context = start(system, atoms.positions)
    expected = -calculated(atoms, model).get_stress()[:3].mean()
    with pytest.warns(mb.MolbatchWarning, match="A cell moves"):
        pressure = barostat.computeCurrentPressure(context)  # It is a finite difference.
    assert pressure.value_in_unit(unit.bar) * units.bar == pytest.approx(expected, rel=1e-3)

    context.getIntegrator().step(20)
    state, volume = context.getState(positions=True), atoms.get_volume()
    atoms.positions = state.getPositions(asNumpy=True).value_in_unit(unit.angstrom)
    atoms.cell = state.getPeriodicBoxVectors(asNumpy=True).value_in_unit(unit.angstrom)
    assert abs(atoms.get_volume() / volume - 1) > 1e-4
    assert_same(measure(context), *predict(atoms, model))


def solvate(name, atoms, **options):
    """Return a topology, positions in Å and a system for water with any virtual sites."""
    forcefield = app.ForceField(name)
    box = app.Modeller(topology_of(atoms), atoms.positions * unit.angstrom)
    box.addExtraParticles(forcefield)
    system = forcefield.createSystem(box.topology, **options)
    context = start(system, box.positions.value_in_unit(unit.angstrom))
    context.computeVirtualSites()
    positions = context.getState(positions=True).getPositions(asNumpy=True)
    return box.topology, positions.value_in_unit(unit.angstrom), system


def embed_by_subtraction(model, topology, positions, system, part, size):
    """Return the classical whole, less the classical first `size` particles, plus the model's."""
    energy, forces = measure(start(system, positions))
    inner = measure(start(part, positions[:size]))
    real = [atom for atom in topology.atoms() if atom.index < size and atom.element]
    places = [atom.index for atom in real]
    learnt = predict(Atoms([atom.element.symbol for atom in real], positions[places]), model)
    forces[:size] -= inner[1]
    forces[places] += learnt[1]
    return energy - inner[0] + learnt[0], forces


@pytest.mark.parametrize("name", ["tip3p.xml", "tip4pew.xml", "charmm36/water.xml"])
def test_the_model_takes_the_place_of_the_terms_among_its_atoms(name):
    atoms, model = isolated(water()), walled()
    topology, positions, classical = solvate(name, atoms, rigidWater=False)
    part = solvate(name, atoms[:9], rigidWater=False)[2]
    size, before = part.getNumParticles(), mm.XmlSerializer.serialize(classical)
    chosen = [atom.index for atom in topology.atoms() if atom.index < size and atom.element]
    system = mb.engines.openmm(model, topology, classical, atoms=chosen[::-1])
    expected = embed_by_subtraction(model, topology, positions, classical, part, size)
    assert_same(measure(start(system, positions)), *expected)
    assert mm.XmlSerializer.serialize(classical) == before


@pytest.mark.parametrize("name", ["amber14-all.xml", "amber19-all.xml"])
def test_a_peptide_loses_its_torsions_and_keeps_its_charge(name):
    pdb = app.PDBFile(str(Path(app.__file__).parent / "data/test.pdb"))
    box, forcefield = app.Modeller(pdb.topology, pdb.positions), app.ForceField(name)
    box.delete([r for r in box.topology.residues() if r.name in ("HOH", "Cl", "CL")])
    classical = forcefield.createSystem(box.topology, constraints=app.HBonds)
    model = walled(mb.nn.SchNet, (1, 6, 7, 8, 16), cutoff=2.0, charge=True)
    system = mb.engines.openmm(model, box.topology, classical)
    positions = box.positions.value_in_unit(unit.angstrom)
    atoms = Atoms([atom.element.symbol for atom in box.topology.atoms()], positions)
    atoms.info["charge"] = 2
    assert_same(measure(start(system, positions)), *predict(atoms, model))
    assert system.getNumConstraints() == 0 < classical.getNumConstraints()


def test_a_subset_in_a_box_with_pme_and_a_barostat():
    atoms, model = water((4, 4, 4), tilt=0.1), walled()
    options = {"nonbondedMethod": app.PME, "nonbondedCutoff": 0.5}
    topology, positions, classical = solvate("tip4pew.xml", atoms, **options)
    classical.addForce(mm.MonteCarloBarostat(1, 300, 1))
    # These two molecules are neighbours through the boundary.
    chosen = [0, 1, 2, 12, 13, 14]
    system = mb.engines.openmm(model, topology, classical, atoms=chosen)
    assert system.getNumConstraints() == classical.getNumConstraints() - 6
    system.getForces()[-1].setForceGroup(1)
    context = start(system, positions)
    assert len(context.getMolecules()) == 64

    before = measure(context)
    positions[12:16] += atoms.cell[2]
    context.setPositions(positions / 10)
    assert_same(measure(context), *before, 1e-6)

    context.getIntegrator().step(15)
    state = context.getState(positions=True)
    cell = state.getPeriodicBoxVectors(asNumpy=True).value_in_unit(unit.angstrom)
    positions = state.getPositions(asNumpy=True).value_in_unit(unit.angstrom)
    assert not np.allclose(cell, atoms.cell)
    energy, forces = measure(context, {1})
    solute = Atoms("OH2OH2", positions[chosen], cell=cell, pbc=True)
    assert_same((energy, forces[chosen]), *predict(solute, model))
    assert not np.delete(forces, chosen, 0).any()


def test_bad_input_is_refused_at_once():
    atoms, model = isolated(water()), walled()
    topology, _, classical = solvate("tip3p.xml", atoms)
    with_sites = solvate("tip4pew.xml", atoms)[0]
    unknown = copy.deepcopy(classical)
    unknown.addForce(mm.CustomHbondForce("0"))
    for arguments, options, message in [
        ((model, atoms), {}, "openmm.app.Topology"),
        ((model, topology), {"atoms": range(3)}, "Nothing would act on the other atoms"),
        ((model, topology, classical), {"atoms": [0, 1]}, "cuts the bond between atoms 0 and 2"),
        ((model, topology, classical), {"atoms": [24]}, "below 24"),
        ((model, topology, classical), {"atoms": [True]}, "whole number"),
        ((model, topology, classical), {"atoms": []}, "no atoms"),
        ((model, topology, unknown), {}, "CustomHbondForce"),
        ((model, with_sites, classical), {}, "32 atoms and the system 24"),
        ((model, with_sites), {}, "has no element"),
        ((model, topology), {"charge": 1}, "takes no charge"),
        ((walled(elements=(1, 6)), topology), {}, "the element O"),
    ]:
        with pytest.raises(mb.MolbatchError, match=message):
            mb.engines.openmm(*arguments, **options)


def test_the_placeholder_of_a_pdb_file_is_no_box():
    atoms, model = isolated(water()[:6]), walled()
    topology = topology_of(atoms)
    topology.setUnitCellDimensions(mm.Vec3(1, 1, 1) * unit.angstrom)
    system = mb.engines.openmm(model, topology)
    assert not system.usesPeriodicBoundaryConditions()
    assert_same(measure(start(system, atoms.positions)), *predict(atoms, model))


@pytest.mark.filterwarnings("error::molbatch.MolbatchWarning")
def test_carbon_without_hydrogen_is_pointed_out_unless_the_model_knows_none():
    topology = app.Topology()
    residue = topology.addResidue("UNL", topology.addChain())
    for element in app.element.carbon, app.element.oxygen:
        topology.addAtom(element.symbol, element, residue)
    with pytest.warns(mb.MolbatchWarning, match="carbon and no hydrogen"):
        mb.engines.openmm(walled(elements=(1, 6, 8)), topology)
    mb.engines.openmm(walled(elements=(6, 8)), topology)
