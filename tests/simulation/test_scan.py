"""Relaxed scans, and the geometries that they start from."""

import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import add_adsorbate, fcc100, molecule
from ase.calculators.lj import LennardJones
from ase.constraints import FixAtoms, FixInternals
from ase.optimize import BFGS
from rdkit import Chem
from rdkit.Chem import AllChem
from simulation_support import dimer, mixed, morse, packed, painn, with_calculator

import molbatch as mb
from molbatch.ragged import layout_of

POSITIONS = ("atoms", "positions")


def embedded(smiles):
    mol = Chem.AddHs(Chem.MolFromSmiles(smiles))
    AllChem.EmbedMolecule(mol, randomSeed=0)
    AllChem.MMFFOptimizeMolecule(mol)
    return mol


def as_atoms(mol):
    return Atoms([a.GetAtomicNum() for a in mol.GetAtoms()], mol.GetConformer().GetPositions())


def starts(x, atoms, values, model=None):
    """Return the geometries that the points start from."""
    with pytest.warns(mb.MolbatchWarning, match="did not converge"):
        return mb.to_ase(mb.scan(model or painn(), x, atoms, values, 1e-9, max_steps=0))


@pytest.mark.parametrize(
    ("atoms", "values", "kind"),
    [
        ((0, 1), [2.3, 2.9], "bonds"),
        ((0, 1, 2), [50, 70], "angles_deg"),
        ((0, 1, 2, 3), [-60, -85], "dihedrals_deg"),
    ],
)
def test_the_same_points_as_ases_optimisations(atoms, values, kind):
    structures = mixed()[::4]
    structures[1] = structures[1][[0, 1, 2, 3, 4]]
    sign = 1 if len(atoms) < 4 else -np.sign(np.sin(np.radians(structures[0].get_dihedral(*atoms))))
    values = [sign * value for value in values]
    structures = structures if len(atoms) < 4 else structures[:1]
    points = mb.pack(mb.scan(morse(), structures, atoms, values, 1e-3))
    assert points["converged"].all() and points["scan_value"].tolist() == values * len(structures)
    assert points["scan_structure"].tolist() == [0, 0, 1, 1][: len(points)]
    expected = []
    for start in structures:
        for value in values:
            one = with_calculator(start, morse())
            one.set_constraint(FixInternals(**{kind: [[value % 360, list(atoms)]]}))
            one.set_positions(one.positions)
            assert BFGS(one, logfile=None).run(1e-3, 200)
            expected.append(one.get_potential_energy())
    expected = torch.tensor(expected, dtype=torch.float64).view(-1, 2)
    torch.testing.assert_close(points["energy"], expected.flatten(), atol=1e-5, rtol=0)
    relative = (expected - expected.amin(1, keepdim=True)).flatten()
    torch.testing.assert_close(points["relative_energy"], relative, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("atoms", "values", "setter"),
    [
        ((1, 2), [1.2, 2.0], AllChem.SetBondLength),
        ((2, 1, 0), [95, 179.9], AllChem.SetAngleDeg),
        ((0, 1, 2, 3), range(-180, 361, 90), AllChem.SetDihedralDeg),
    ],
)
@pytest.mark.parametrize("form", ["listed", "perceived", "wrapped"])
def test_a_fragment_moves_rigidly_as_in_rdkit(atoms, values, setter, form):
    mol = embedded("CCCO")
    x = mol if form == "listed" else as_atoms(mol)
    if form == "wrapped":
        x.cell, x.pbc = [[13, 0, 0], [2, 13, 0], [0, 0, 13]], True
        x.wrap()
    for point, value in zip(starts(x, atoms, values), values, strict=True):
        setter(mol.GetConformer(), *atoms, float(value))
        expected = as_atoms(mol).get_all_distances()
        assert np.allclose(point.get_all_distances(mic=form == "wrapped"), expected, atol=1e-6)
        if len(atoms) == 4:
            assert (point.get_dihedral(*atoms, mic=True) - value + 1) % 360 == pytest.approx(1)


def test_the_side_without_fixed_atoms_moves():
    atoms = as_atoms(embedded("CCCO"))
    atoms.set_constraint(FixAtoms([3]))
    [point] = starts(atoms, (0, 1, 2, 3), [10])
    moved = np.linalg.norm(point.positions - atoms.positions, axis=1) > 1e-9
    assert moved.nonzero()[0].tolist() == [0, 4, 5, 6, 7, 8]
    assert point.get_dihedral(0, 1, 2, 3) == pytest.approx(10)


def test_unbonded_molecules_move_whole():
    one, other = molecule("H2O"), molecule("NH3")
    other.translate([3, 0.3, 0.2])
    for atoms, value in ((1, 4), 5.0), ((1, 0, 3), 140.0), ((1, 0, 3, 4), 200.0):
        [point] = starts(one + other, atoms, [value])
        measure = (point.get_distance, point.get_angle, point.get_dihedral)[len(atoms) - 2]
        assert measure(*atoms) == pytest.approx(value)
        assert np.allclose(point[:3].get_all_distances(), one.get_all_distances())
        assert np.allclose(point[3:].get_all_distances(), other.get_all_distances())


def test_an_adatom_is_drawn_off_a_slab_which_stays_whole():
    slab = fcc100("Cu", (3, 3, 2), a=3.55, vacuum=7.0)
    add_adsorbate(slab, "Cu", 1.7, "hollow")
    slab = Atoms(slab.numbers, slab.positions, cell=slab.cell, pbc=slab.pbc)
    slab.set_constraint(FixAtoms(range(9)))
    below = int(slab.get_distances(18, range(9), mic=True).argmin())
    points = mb.scan(morse(), slab, (below, 18), [3.5, 8.0])
    far = mb.to_ase(points)[1]
    assert points["converged"].all() and far.get_distance(below, 18, mic=True) == pytest.approx(8)
    assert np.abs(far.positions - slab.positions)[:18].max() < 0.2


@pytest.mark.parametrize("layout", ["lazy", "padded", "packed", "molecule", "atoms", "dataset"])
def test_the_result_has_the_layout_of_the_input_and_can_be_used_again(layout, tmp_path):
    lazy = mb.stack([dimer()])
    x = {"lazy": lazy, "padded": mb.pad(lazy), "packed": mb.pack(lazy), "molecule": lazy[0]}
    x = (x | {"atoms": dimer(), "dataset": mb.Dataset(lazy)})[layout]
    points = mb.scan(morse(), x, (0, 1), np.array([2.2, 2.5, 3]))
    if layout == "dataset":
        assert isinstance(points, mb.Dataset)
    else:
        assert layout_of(points) == (layout if layout in ("padded", "packed") else "lazy")
    assert len(points) == 3 and points["relative_energy"][1] == 0


@pytest.mark.filterwarnings("error")
def test_points_are_written_scanned_again_and_set_free(tmp_path):
    points = mb.scan(morse(), packed(mixed()[:1]), (0, 1), [2.3, 2.8], hold={(2, 3): 2.6})
    mb.write(tmp_path / "scan.xyz", points)
    assert mb.read(tmp_path / "scan.xyz")["scan_value"].tolist() == [2.3, 2.8]
    assert mb.to_ase(points)[1].get_distance(2, 3) == pytest.approx(2.6)
    grid = mb.scan(morse(), points, (2, 3), [2.4, 2.7], hold=[(0, 1)])
    found = [[one.get_distance(0, 1), one.get_distance(2, 3)] for one in mb.to_ase(grid)]
    assert np.allclose(found, [[2.3, 2.4], [2.3, 2.7], [2.8, 2.4], [2.8, 2.7]])
    free = mb.relax(morse(), points, 1e-3)
    assert free["energy"].std() < 1e-5 and "scan_value" not in free
    assert len(mb.scan(morse(), points[:0], (0, 1), [2.3])) == 0


def test_a_failed_point_has_no_energy_and_spoils_no_other():
    with pytest.warns(mb.MolbatchWarning, match=r"1 of 3 structures \(at 0\) blew up"):
        points = mb.scan(morse(), packed([dimer(symbols="Ar2")]), (0, 1), [1.9, 2.5, 3])
    assert mb.present(points, "relative_energy").tolist() == [False, True, True]
    assert points["relative_energy"][1] == 0 and points["relative_energy"][2] > 0


@pytest.mark.parametrize(
    ("atoms", "values", "options", "message"),
    [
        ((0,), [1], {}, "2, 3 or 4 different atoms"),
        ((0.0, 1.5), [1], {}, "2, 3 or 4 different atoms"),
        ((0, 2), [2, 3, 4], {}, "Structure 1 has 2 atoms"),
        ((0, 1), [], {}, "values must be some numbers"),
        ((0, 1), 2.0, {}, "values must be some numbers"),
        ((0, 1), [2, float("nan")], {}, "Each of values"),
        ((0, 1), [2, -1], {}, "Structure 0 cannot have the distance .* at -1 Å"),
        ((0, 1), [2], {"rank_by": "name"}, "Leave out rank_by"),
    ],
)
def test_mistakes_are_named(atoms, values, options, message):
    with pytest.raises(mb.MolbatchError, match=message):
        mb.scan(morse(), [mixed()[0], dimer()], atoms, values, **options)


def restrained_by_rdkit(mol, atoms, value):
    """Return MMFF's energy in eV at its minimum near `mol`, under a stiff restraint."""
    mol = Chem.Mol(mol)
    properties = AllChem.MMFFGetMoleculeProperties(mol)
    field = AllChem.MMFFGetMoleculeForceField(mol, properties)
    field.MMFFAddTorsionConstraint(*atoms, False, value, value, 100.0)
    assert field.Minimize(5000, 1e-6, 1e-10) == 0
    return AllChem.MMFFGetMoleculeForceField(mol, properties).CalcEnergy() * units.kcal / units.mol


@pytest.mark.parametrize(
    ("smiles", "atoms", "values"),
    [("CC(=O)Nc1ccc(O)cc1", (1, 3, 4, 5), [60, 90, 120]), ("CCCCOCC", (0, 1, 2, 3), [10, 50])],
)
def test_soft_torsions_reach_rdkits_minima_in_few_steps(smiles, atoms, values):
    mol = embedded(smiles)
    points = mb.scan("mmff", mol, atoms, values)
    assert points["converged"].all() and points["intact"].all()
    assert points["steps"].double().mean() < 70  # Without the springs it is 100 to 150.
    for point, value in zip(points, values, strict=True):
        AllChem.SetDihedralDeg(mol.GetConformer(), *atoms, value)
        expected = restrained_by_rdkit(mol, atoms, value)
        assert point["energy"].item() == pytest.approx(expected, abs=2e-4)


def test_a_ring_is_driven_to_its_values_and_stays_whole():
    mol, atoms, values = embedded("C1CCCCC1"), (0, 1, 2, 3), [-60, -20, 60]
    points = mb.scan("mmff", mol, atoms, values)
    assert points["converged"].all() and points["intact"].all()
    for point, value in zip(points, values, strict=True):
        end = mb.to_rdkit(point)
        assert AllChem.GetDihedralDeg(end.GetConformer(), *atoms) == pytest.approx(value)
        mol.GetConformer().SetPositions(end.GetConformer().GetPositions())
        expected = restrained_by_rdkit(mol, atoms, value)
        assert point["energy"].item() == pytest.approx(expected, abs=2e-4)
    assert points["relative_energy"].max() < 0.4  # A twisted boat is 0.26 eV above the chair.


def test_groups_that_would_clash_are_not_turned_into_each_other():
    mol, atoms = embedded("Cc1ccccc1-c1ccccc1C"), (1, 6, 7, 12)
    seen = []

    class Watching(LennardJones):
        def calculate(self, atoms, *rest):
            seen.append(atoms.get_distance(0, 13))
            super().calculate(atoms, *rest)

    starts(as_atoms(mol), atoms, [0], Watching())
    start = as_atoms(mol).get_distance(0, 13)
    AllChem.SetDihedralDeg(mol.GetConformer(), *atoms, 0)
    assert as_atoms(mol).get_distance(0, 13) < 1.7 and seen[0] == pytest.approx(start, abs=0.3)


def test_a_structure_takes_the_same_steps_alone_as_in_a_batch():
    held, free = as_atoms(embedded("CCCO")), molecule("CH3OH")
    held.set_constraint(FixInternals(dihedrals_deg=[[30, [0, 1, 2, 3]]]))
    together = mb.relax(painn(), [free, held], max_steps=4)
    for one, atoms in zip(together, [free, held], strict=True):
        assert torch.allclose(one[POSITIONS], mb.relax(painn(), atoms, max_steps=4)[POSITIONS])
