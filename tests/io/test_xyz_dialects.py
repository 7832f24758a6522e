"""extxyz as its specification allows it, and the xyz files of i-PI, CP2K, LAMMPS and AMS."""

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.geometry import cellpar_to_cell
from io_support import frame, packed, reported, saved

import molbatch as mb

TYPES = ("1 0.0 0.0 0.0", "2 0.0 0.0 1.6")
SMALL = ("O 0.0 0.0 -0.02", "H 0.0 0.01 0.01")
CP2K = " i =        0, time =        0.000, E =       -17.1000000000"


def test_nested_lattice_fortran_exponent_and_integer_mask(tmp_path):
    comment = "Lattice=[[3.,0.,0.], [1.,3.,0.], [0.,0.,3d0]] energy=1d2 "
    text = frame(comment + "Properties=species:S:1:pos:R:3:move_mask:I:1", ["Cu 0 0 2d0 0"])
    (one,) = mb.read(saved(tmp_path, text))
    assert one["cell"].tolist() == [[3, 0, 0], [1, 3, 0], [0, 0, 3]] and one["energy"] == 100
    assert one["atoms", "fixed"].tolist() == [True] and one["atoms", "positions"][0, 2] == 2
    diagonal = packed(saved(tmp_path, frame("Lattice=[3, 4, 5]")))
    assert np.array_equal(diagonal["cell"][0], np.diag([3, 4, 5]))


@pytest.mark.parametrize(
    ("pair", "value"),
    [
        ("x=[[T, F], [F, T]]", [[True, False], [False, True]]),
        ("x={1 2D1}", [1, 20]),
        ("x=[[1, 2], [3]]", "[[1, 2], [3]]"),
        ('x=["a] b", "c"]', '["a] b", "c"]'),
        ("x=1d23", "1d23"),
        (r'x="a\nb \"c\" \\n"', 'a\nb "c" \\n'),
        (r"x=a\ b\=c", "a b=c"),
        ("x=C:\\new\\data\\", "C:\\new\\data\\"),
        (r'smiles="F/C=C\n1cccc1"', r"F/C=C\n1cccc1"),
    ],
)
def test_values_of_the_specification(tmp_path, pair, value):
    batch = packed(saved(tmp_path, frame(f"{pair} energy=1.5")))
    found = batch[pair.partition("=")[0]][0]
    assert (found if isinstance(value, str) else found.tolist()) == value
    assert batch["energy"].item() == 1.5


@pytest.mark.parametrize(
    ("stated", "length", "cell"),
    [
        ("positions{atomic_unit}  cell{atomic_unit}", units.Bohr, units.Bohr),
        ("x_centroid{angstrom}  cell{angstrom}", 1, 1),
        ("Traj: positions{angstrom}", 1, units.Bohr),
    ],
)
def test_ipi_gives_the_cell_and_units(tmp_path, stated, length, cell):
    text = frame(f"# CELL(abcABC):  10.0 11.0 12.0 80.0 85.0 95.0  Step: 0  Bead: 0 {stated}")
    batch, report = reported(saved(tmp_path, text))
    np.testing.assert_allclose(batch["cell"][0], cellpar_to_cell([10, 11, 12, 80, 85, 95]) * cell)
    assert batch["atoms", "positions"][1, 2] == pytest.approx(1.25 * length)
    assert batch["pbc"].all() and not report.cautions


def test_ipi_matrix_has_its_vectors_in_columns(tmp_path):
    batch, report = reported(saved(tmp_path, frame("# CELL{H}: 5 1 0 0 5 0 0 0 5")))
    assert batch["cell"][0, 1].tolist() == [1, 5, 0] and "no unit" in report.cautions[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.xyz", frame("# CELL(abcABC): 9 9 9 90 90 90 forces{atomic_unit} cell{atomic_unit}")),
        ("a.xyz", frame("# CELL(abcABC): 9 9 9 90 90 90 Step: 0 velocities{m/s} cell{angstrom}")),
        ("a.xyz", frame('ipi_comment="forces{ase} cell{ase}"', ["H 0 0 0"] * 2)),
        ("w-frc-1.xyz", frame(CP2K)),
        ("renamed.xyz", frame(CP2K, SMALL)),
    ],
)
def test_forces_and_velocities_are_no_geometries(tmp_path, name, text):
    with pytest.raises(mb.MolbatchError, match="not positions"):
        mb.read(saved(tmp_path, text, name))


@pytest.mark.parametrize("pbc", [(True, True, True), (True, True, False)])
def test_vec_lines_give_the_cell(tmp_path, pbc):
    atoms = Atoms("H2", [[0, 0, 0], [0, 0, 1]], cell=[[4, 0, 0], [1, 4, 0], [0, 0, 5]], pbc=pbc)
    ase.io.write(tmp_path / "a.xyz", [atoms, atoms], vec_cell=True)
    batch, oracle = packed(tmp_path / "a.xyz"), ase.io.read(tmp_path / "a.xyz")
    assert batch["pbc"].tolist() == [list(pbc)] * 2 and batch.counts().tolist() == [2, 2]
    assert np.array_equal(batch["cell"][1], oracle.cell)
    with pytest.raises(mb.MolbatchError, match=r"line 5: .*VEC1"):
        mb.read(saved(tmp_path, frame() + "VEC2 1 2 3\n"))


@pytest.mark.parametrize("comment", ["Atoms. Timestep: 0", "Properties=type:I:1:pos:R:3"])
def test_numbered_types_need_elements(tmp_path, comment):
    path = saved(tmp_path, frame(comment, TYPES))
    with pytest.raises(mb.MolbatchError, match="elements="):
        mb.read(path)
    with pytest.raises(mb.MolbatchError, match="type 2"):
        mb.read(path, elements=["Si"])
    batch, report = reported(path, elements=["Si", "O"])
    assert batch["atoms", "numbers"].tolist() == [14, 8] and not report.cautions


def test_atomic_numbers_still_read(tmp_path):
    batch, report = reported(saved(tmp_path, frame("water", ("8 0 0 0", "1 0 0 1"))))
    assert batch["atoms", "numbers"].tolist() == [8, 1] and not report.cautions
    with pytest.warns(mb.MolbatchWarning, match="may be numbered types"):
        assert mb.read(saved(tmp_path, frame("", TYPES)))[0]["atoms", "numbers"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("comment", "options", "notice"),
    [
        ("", {"elements": ["Si"]}, "elements was not used"),
        ("", {"stress_sign": -1}, "stress_sign was not used"),
        ('box="5 5 5"', {}, "'box' looks like a cell"),
        ("mol_chg=-1", {}, "'mol_chg' looks like a charge"),
        ("energy=1 ener_unit=Ha", {}, "'ener_unit' looks like a unit"),
        ("an anion, charge: -1", {}, "'charge' in free text"),
    ],
)
def test_what_goes_unused_is_named(tmp_path, comment, options, notice):
    with pytest.warns(mb.MolbatchWarning, match=notice):
        mb.read(saved(tmp_path, frame(comment)), **options)


@pytest.mark.parametrize("pair", ['box="5 5 5"', 'cell="5 5 5 90 90 90"', 'h="5 0 0 0 5 0 0 0 5"'])
def test_cell_key(tmp_path, pair):
    path = saved(tmp_path, frame(pair))
    batch, report = reported(path, cell_key=pair.partition("=")[0])
    assert np.allclose(batch["cell"][0], 5 * np.eye(3)) and batch["pbc"].all()
    assert not report.cautions
    with pytest.raises(mb.MolbatchError, match="cell_key 'other'"):
        mb.read(path, cell_key="other")
