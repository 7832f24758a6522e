"""An ASE calculator in place of a model, against ASE, tblite and RDKit themselves."""

import sys
import warnings
from pathlib import Path

import ase.build
import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.calculators.calculator import Calculator
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.calculators.mixing import LinearCombinationCalculator, SumCalculator
from ase.calculators.orca import ORCA, OrcaProfile
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms
from ase.filters import FrechetCellFilter
from ase.md.verlet import VelocityVerlet
from ase.optimize import BFGS
from labelling_support import Springs, calls, frames
from rdkit import Chem
from rdkit.Chem import AllChem
from typer.testing import CliRunner

import molbatch as mb
from molbatch.cli import app
from molbatch.data.labelling.teachers import describe_teacher

KCAL = units.kcal / units.mol


def molecule(name, **info):
    atoms = ase.build.molecule(name)
    atoms.rattle(0.03, seed=1)
    atoms.arrays.pop("initial_magmoms", None)
    atoms.info = info
    return atoms


def copper():
    atoms = ase.build.bulk("Cu", cubic=True)
    atoms.rattle(0.05, seed=2)
    return atoms


def with_calculator(atoms, calculator):
    atoms = atoms.copy()
    atoms.calc = calculator
    return atoms


def test_predictions_are_ases_and_constraints_zero_no_force():
    structures = [molecule("H2O"), copper(), molecule("CH3OH")]
    expected = [with_calculator(atoms, EMT()) for atoms in structures]
    structures[0].set_constraint(FixAtoms([0]))
    result = mb.predict(EMT(), structures)
    for one, atoms in zip(mb.unbind(result), expected, strict=True):
        assert float(one["predicted_energy"]) == pytest.approx(atoms.get_potential_energy())
        assert np.allclose(one["atoms", "predicted_forces"], atoms.get_forces())
    assert mb.present(result, "predicted_stress").tolist() == [False, True, False]
    assert np.allclose(result[1]["predicted_stress"], expected[1].get_stress(voigt=False))
    assert all(atoms.calc is None for atoms in structures)
    assert ("atoms", "predicted_forces") not in mb.pack(mb.predict(EMT(), structures, forces=False))


def test_the_users_calculator_still_serves_its_atoms():
    atoms = with_calculator(molecule("H2O"), EMT())
    atoms.get_forces()
    mb.predict(atoms.calc, [copper()])
    atoms.rattle(0.02)
    assert np.allclose(atoms.get_forces(), with_calculator(atoms, EMT()).get_forces())


def by_tblite(atoms, charge, unpaired):
    interface = pytest.importorskip("tblite.interface")
    direct = interface.Calculator(
        "GFN2-xTB", atoms.numbers, atoms.positions / units.Bohr, charge, unpaired
    )
    direct.set("verbosity", 0)
    return direct.singlepoint()


def test_xtb_gets_each_charge_and_multiplicity_and_is_quiet(capfd):
    states = [(0, 1), (1, 2), (0, 3), (-2, 1), (0, 1)]
    structures = [molecule("H2CO", charge=q, multiplicity=m) for q, m in states]
    expected = [by_tblite(structures[0], q, m - 1) for q, m in states]
    with warnings.catch_warnings(action="error"):
        result = mb.predict("xtb", structures, prefix="")
    assert len({round(float(energy), 1) for energy in result["energy"]}) == 4
    for one, direct in zip(mb.unbind(result), expected, strict=True):
        assert float(one["energy"]) == pytest.approx(direct["energy"] * units.Hartree, abs=1e-6)
        forces = -direct["gradient"] * units.Hartree / units.Bohr
        assert np.allclose(one["atoms", "forces"], forces, atol=1e-4)
        assert np.allclose(one["dipole"], direct["dipole"] * units.Bohr, atol=1e-4)
    assert capfd.readouterr().out == ""
    relaxed = mb.relax("xtb", structures[1:3], max_steps=0)
    assert np.allclose(relaxed["energy"], result["energy"][1:3])
    through_ase = with_calculator(structures[2], mb.Calculator("xtb"))
    assert through_ase.get_potential_energy() == pytest.approx(float(result["energy"][2]))


def test_a_calculators_own_charge_is_never_overridden_or_changed():
    tblite = pytest.importorskip("tblite.ase")
    own = tblite.TBLite(charge=-1, verbosity=0)
    before, anion = dict(own.parameters), by_tblite(molecule("OH"), -1, 0)["energy"] * units.Hartree
    with pytest.raises(mb.MolbatchError, match="charge is 1, but the calculator is set to -1"):
        mb.predict(own, molecule("OH", charge=1))
    with pytest.warns(mb.MolbatchWarning, match="set to charge -1"):
        assert float(mb.predict(own, molecule("OH"))["predicted_energy"]) == pytest.approx(anion)
    mb.predict(own, molecule("OH", charge=-1, multiplicity=3))
    assert own.parameters == before
    with pytest.raises(mb.MolbatchError, match="multiplicity 2 is impossible with 10 electrons"):
        mb.predict("xtb", molecule("H2O", multiplicity=2))
    # It reaches a calculator inside another too.
    summed = SumCalculator([tblite.TBLite(verbosity=0), LennardJones(epsilon=0.0)])
    energy = mb.predict(summed, molecule("OH", charge=-1))["predicted_energy"]
    assert float(energy) == pytest.approx(anion)


def test_an_unknown_calculator_gets_the_state_in_every_way_with_a_warning():
    seen = []

    class Reader(Calculator):
        implemented_properties = ("energy", "forces")

        def calculate(self, atoms, properties, system_changes):
            super().calculate(atoms, properties, system_changes)
            sums = atoms.get_initial_charges().sum(), atoms.get_initial_magnetic_moments().sum()
            seen.append((*sums, *(atoms.info[k] for k in ("charge", "multiplicity", "spin"))))
            self.results = {"energy": 0.0, "forces": 0 * atoms.positions}

    states = [(-1, 2), (2, 3), (0, 1)]
    with pytest.warns(mb.MolbatchWarning, match="no parameter for the (charge|multiplicity)"):
        mb.predict(Reader(), [molecule("C6H6", charge=q, multiplicity=m) for q, m in states])
    assert seen == [(q, m - 1, q, m, m) for q, m in states]


def test_orcas_input_file_has_the_state(tmp_path):
    orca = ORCA(profile=OrcaProfile("false"), directory=tmp_path)
    with pytest.raises(mb.MolbatchError, match="Structure 0 failed: CalledProcessError"):
        mb.predict(orca, molecule("H2O", charge=1, multiplicity=2))
    assert "*xyz 1 2" in (tmp_path / "orca.inp").read_text()
    assert orca.parameters == {}


def test_a_setting_inside_a_group_of_parameters_clashes_too(tmp_path):
    calculator = Springs(tmp_path / "log", dft={"mult": 3})
    with pytest.raises(mb.MolbatchError, match="multiplicity is 1, but the calculator is set to 3"):
        mb.predict(calculator, molecule("H2O", multiplicity=1))


def embedded(smiles):
    mol = Chem.AddHs(Chem.MolFromSmiles(smiles))
    AllChem.EmbedMolecule(mol, randomSeed=1)
    return mol


def by_rdkit(mol, positions):
    mol = Chem.Mol(mol)
    mol.GetConformer().SetPositions(np.array(positions))
    field = AllChem.MMFFGetMoleculeForceField(
        mol, AllChem.MMFFGetMoleculeProperties(mol), ignoreInterfragInteractions=False
    )
    return field.CalcEnergy() * KCAL, -np.reshape(field.CalcGrad(), (-1, 3)) * KCAL


def without_bonds(mol):
    numbers = [atom.GetAtomicNum() for atom in mol.GetAtoms()]
    charge = Chem.GetFormalCharge(mol)
    return Atoms(numbers, mol.GetConformer().GetPositions(), info={"charge": charge})


@pytest.mark.parametrize("smiles", ["CC(=O)Nc1ccc(O)cc1", "CC(=O)[O-]", "C[NH3+]", "c1cc[nH]c1"])
def test_mmff_is_rdkits_with_given_or_perceived_bonds(smiles):
    mol = embedded(smiles)
    energy, forces = by_rdkit(mol, mol.GetConformer().GetPositions())
    for given in mol, without_bonds(mol):
        result = mb.predict("mmff", [given], prefix="")[0]
        assert float(result["energy"]) == pytest.approx(energy)
        assert np.allclose(result["atoms", "forces"], forces)


def test_mmff_has_forces_between_molecules_and_refuses_what_it_lacks():
    one, other = molecule("H2O"), molecule("H2O")
    other.translate([0, 0, 3])
    single, pair = mb.predict("mmff", [one, one + other])["predicted_energy"].tolist()
    assert abs(pair - 2 * single) > 0.01
    faults = {
        "periodic": copper(),
        "multiplicity 3": molecule("O2", multiplicity=3),
        "bonds|closed shells": molecule("CH3"),
        "no parameters": embedded("B(C)(C)C"),
    }
    for message, structure in faults.items():
        with pytest.raises(mb.MolbatchError, match=message):
            mb.predict("mmff", [structure])


def test_mmff_keeps_its_bonds_along_a_trajectory(tmp_path):
    mol = embedded("CO")
    atoms = without_bonds(mol)
    bond = atoms.positions[1] - atoms.positions[0]
    atoms.set_momenta([-9 * bond, 9 * bond, *np.zeros((4, 3))])
    with warnings.catch_warnings(action="ignore"):
        mb.dynamics("mmff", [atoms], steps=30, timestep=0.2, ensemble="nve", every=10,
                    trajectory=tmp_path / "a.store")  # fmt: skip
    run = mb.unbind(mb.read(tmp_path / "a.store"))
    positions = [frame["atoms", "positions"].numpy() for frame in run]
    assert max(np.linalg.norm(p[1] - p[0]) for p in positions) > 2  # No bond would be perceived.
    expected = [by_rdkit(mol, p)[0] for p in positions]
    assert np.allclose([float(frame["energy"]) for frame in run], expected)


def test_relaxation_and_dynamics_agree_with_ase():
    reference = with_calculator(copper(), EMT())
    BFGS(FrechetCellFilter(reference), logfile=None).run(fmax=1e-3)
    relaxed = mb.relax(EMT(), [copper()], fmax=1e-3, cell=True)[0]
    assert float(relaxed["energy"]) == pytest.approx(reference.get_potential_energy(), abs=1e-5)
    assert float(relaxed["cell"].det()) == pytest.approx(reference.get_volume(), rel=1e-3)

    start = copper()
    start.set_momenta(np.zeros((4, 3)))
    reference = with_calculator(start, EMT())
    VelocityVerlet(reference, 2 * units.fs).run(10)
    last = mb.dynamics(EMT(), [start], steps=10, timestep=2.0, ensemble="nve")[0]
    assert np.allclose(last["atoms", "positions"], reference.positions, atol=1e-9)


def test_a_failure_ends_one_run_and_no_other_is_computed_twice(tmp_path):
    structures, calculator = frames(3, escape=[1]), Springs(tmp_path / "log")
    for atoms in structures:
        atoms.set_momenta([[0, 0, 0], [0, 0.3, 0]])
    with pytest.warns(mb.MolbatchWarning) as notices:
        last = mb.dynamics(calculator, structures, steps=6, timestep=0.5, ensemble="nve")
    assert "Structure 1 failed: CalculationFailed: no convergence" in str(notices[0].message)
    assert last["failed"].tolist() == [False, True, False]
    assert [calls(tmp_path / "log").count(number) for number in range(3)] == [7, 3, 7]


def test_evaluate_takes_a_calculator():
    labelled = mb.pack(mb.predict("mmff", [embedded("CCO"), embedded("CC=O")], prefix=""))
    labelled["atoms", "forces"] += 0.001
    assert mb.evaluate("mmff", labelled)["forces"]["mae"] == pytest.approx(1.0)


def test_what_a_calculator_cannot_do_is_a_clear_error(tmp_path, monkeypatch):
    water, springs = [molecule("H2O")], Springs(tmp_path / "log")
    held = SinglePointCalculator(water[0], energy=1.0)
    model = mb.nn.SchNet([1, 8], features=4, layers=1)
    for message, call in {
        "no second derivatives": lambda: mb.vibrations(EMT(), water),
        "no features": lambda: mb.embed("mmff", water),
        "no weights": lambda: mb.train(mb.predict(EMT(), water * 9, prefix=""), model=EMT()),
        "no stress to move": lambda: mb.relax(springs, [copper()], cell=True),
        "has no stress": lambda: mb.predict(springs, [copper()], stress=True),
        "one of several": lambda: mb.predict([EMT(), model], water),
        "computes nothing": lambda: mb.predict(held, water),
        "such as EMT": lambda: mb.predict(EMT, water),
        "takes no cutoff": lambda: mb.predict(EMT(), water, cutoff=3.0),
        "are for ASE calculators": lambda: mb.predict(model, water, workers=2),
        "needs bonds that stay": lambda: mb.Calculator("mmff"),
        "lacks hydrogens": lambda: mb.predict(EMT(), [Chem.RemoveHs(embedded("CO"))]),
    }.items():
        with pytest.raises(mb.MolbatchError, match=message):
            call()
    monkeypatch.setitem(sys.modules, "tblite.ase", None)
    with pytest.raises(mb.MolbatchError, match="pip install tblite"):
        mb.predict("xtb", water)


def test_a_description_tells_teachers_apart_and_outlasts_their_use(tmp_path):
    def make():
        torch.manual_seed(0)
        return [
            EMT(), LennardJones(), LennardJones(sigma=2.0),
            Springs(tmp_path / "log"), Springs(tmp_path / "log", stiffness=2.0),
            *(LinearCombinationCalculator([EMT(), LennardJones()], [1, w]) for w in (1, 2)),
            *(mb.Calculator(mb.nn.SchNet([1], features=4, layers=1)) for _ in range(2)),
        ]  # fmt: skip

    used = make()
    for teacher in used:
        mb.predict(teacher, frames(1))
    described = list(map(describe_teacher, used))
    assert described == list(map(describe_teacher, make()))
    assert len(set(described)) == len(described)


def test_commands_take_names_but_a_file_of_that_name_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mb.write("in.sdf", [embedded("CO")])
    expected = mb.predict("mmff", "in.sdf")["predicted_energy"]
    Path("mmff").mkdir()  # A folder that is no run does not count.
    for line in (
        "predict mmff in.sdf labels.xyz",
        "relax mmff in.sdf relaxed.xyz",
        "md mmff in.sdf md.xyz --steps 2 --temperature 300",
    ):
        assert CliRunner().invoke(app, line.split(), catch_exceptions=False).exit_code == 0
    assert np.allclose(mb.read("labels.xyz")["predicted_energy"], expected)
    assert mb.read("relaxed.xyz")["energy"] < expected
    assert not list(tmp_path.glob("*.store"))
    model = mb.nn.SchNet([1, 6, 8], features=4, layers=1)
    model.save("xtb")
    energies = [mb.predict(one, "in.sdf")["predicted_energy"] for one in ("xtb", model)]
    assert torch.equal(*energies)
