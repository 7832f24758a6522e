"""ASE's constraints on their way in and out."""

import ase.io
import numpy as np
import pytest
from ase.build import fcc111, molecule
from ase.constraints import (
    FixAtoms,
    FixBondLength,
    FixBondLengths,
    FixCom,
    FixedLine,
    FixedPlane,
    FixInternals,
    FixScaled,
)

import molbatch as mb


def constrained():
    ethanol, water = molecule("CH3CH2OH"), molecule("H2O")
    internals = FixInternals(
        [[1.6, [0, 1]]], angles_deg=[[None, [0, 1, 2]]], dihedrals_deg=[[75.0, [0, 1, 2, 3]]]
    )
    ethanol.set_constraint([FixAtoms([8]), internals])
    water.set_constraint(FixBondLengths([(0, 1), (0, -1)]))
    return [molecule("NH3"), ethanol, water]


@pytest.mark.parametrize(
    "road", ["stack", "x.traj", "x.db", "x.xyz", "x.sdf", "x.store", "x.parquet"]
)
def test_held_coordinates_survive(tmp_path, road):
    frames, path = constrained(), tmp_path / road
    if road.endswith(("traj", "db")):
        ase.io.write(path, frames)
    elif road != "stack":
        mb.write(path, frames)
    x = mb.stack(frames) if road == "stack" else mb.read(path)
    ammonia, ethanol, water = mb.to_ase(x)
    assert x[1]["held_dihedrals", "value"].tolist() == [75.0]
    assert not ammonia.constraints
    fixed, internals = ethanol.constraints
    assert fixed.index.tolist() == [8] and not internals.mic
    assert internals.bonds == [[1.6, [0, 1]]] and internals.dihedrals == [[75.0, [0, 1, 2, 3]]]
    assert internals.angles == [[pytest.approx(frames[1].get_angle(0, 1, 2)), [0, 1, 2]]]
    again = mb.stack([water])[0]["held_distances"]
    assert again["j"].tolist() == [1, 2]
    assert again["value"].tolist() == pytest.approx([frames[2].get_distance(0, 1)] * 2)


def test_a_constraint_keeps_the_value_that_it_took_earlier():
    for constraint in FixBondLength(0, 1), FixInternals([[None, [0, 1]]]):
        atoms = molecule("H2O")
        length = atoms.get_distance(0, 1)
        atoms.set_constraint(constraint)
        atoms.set_positions(atoms.positions)
        atoms.positions *= 1.1
        assert mb.stack([atoms])[0]["held_distances", "value"].item() == pytest.approx(length)


def test_selective_dynamics_fixes_what_ase_fixes(tmp_path):
    slab = fcc111("Cu", (1, 1, 6), vacuum=5.0)
    masks = [(1, 1, 1), (1, 1, 0), (0, 0, 1)]
    slab.set_constraint([FixScaled(n, mask) for n, mask in enumerate(masks)])
    ase.io.write(tmp_path / "POSCAR", slab)
    read = mb.read(tmp_path / "POSCAR")
    slab.constraints += [FixedLine(3, [0, 2, 0]), FixedPlane(4, [-1, 0, 0])]
    stacked = mb.stack([slab])
    before = slab.positions.copy()
    slab.set_positions(before + 0.1)
    stayed = np.isclose(slab.positions, before)
    assert np.array_equal(stacked[0]["atoms", "fixed_axes"], stayed)
    assert np.array_equal(read[0]["atoms", "fixed_axes"][:3], stayed[:3])


@pytest.mark.parametrize(
    "constraint",
    [FixCom(), FixScaled(0, (1, 0, 0)), FixInternals(bondcombos=[[1.0, [[0, 1, 1.0]]]])],
)
def test_any_other_constraint_is_a_warning_on_every_road(tmp_path, constraint):
    slab = fcc111("Cu", (1, 1, 2), vacuum=5.0)
    slab.info.clear()
    slab.set_constraint(constraint)
    ase.io.write(tmp_path / "x.traj", slab)
    roads = [
        lambda: mb.stack([slab]),
        lambda: mb.Dataset([slab]),
        lambda: mb.read(tmp_path / "x.traj"),
        lambda: mb.convert(tmp_path / "x.traj", tmp_path / "x.store"),
    ]
    for road in roads:
        with pytest.warns(mb.MolbatchWarning, match=f"{type(constraint).__name__}.* is left out"):
            road()


def test_both_fields_of_fixed_atoms_count_when_written(tmp_path):
    atoms = molecule("H2O")
    atoms.set_constraint(FixedPlane(1, [0, 0, 1]))
    x = mb.pack(mb.stack([atoms]))
    x["atoms", "fixed"][0] = True
    mb.write(tmp_path / "x.xyz", x)
    for back in mb.read(tmp_path / "x.xyz"), mb.stack(mb.to_ase(x)):
        assert back[0]["atoms", "fixed_axes"].tolist() == [[1, 1, 1], [0, 0, 1], [0, 0, 0]]


@pytest.mark.parametrize("constraint", [FixBondLength(0, 3), FixBondLength(1, 1), FixAtoms([5])])
def test_a_constraint_on_impossible_atoms_is_refused(constraint):
    atoms = molecule("H2O")
    atoms.set_constraint(constraint)
    with pytest.raises(mb.MolbatchError, match="Molecule 0: a constraint"):
        mb.stack([atoms])
