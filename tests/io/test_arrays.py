import sqlite3
import zipfile

import ase.db
import ase.io
import h5py
import numpy as np
import pytest
from ase import units
from io_support import packed, reported, saved, structures

import molbatch as mb

R = np.arange(27.0).reshape(3, 3, 3)
MD17 = {"R": R, "z": [8, 1, 1], "E": np.array([[1.0], [2.0], [3.0]]), "F": R + 1}


def hdf5(folder, **groups):
    with h5py.File(folder / "a.h5", "w") as file:
        for group, arrays in groups.items():
            for name, values in arrays.items():
                file[f"{group}/{name}"] = values
    return folder / "a.h5"


@pytest.mark.parametrize(
    ("more", "options", "factor"),
    [
        ({"theory": "PBE", "name": "water"}, {}, units.kcal / units.mol),
        ({"e_unit": "eV", "r_unit": "Ang"}, {}, 1),
        ({}, {"energy_unit": "hartree"}, units.Hartree),
    ],
)
def test_md17(tmp_path, more, options, factor):
    np.savez(tmp_path / "a.npz", **MD17, **more)
    batch, report = reported(tmp_path / "a.npz", **options)
    np.testing.assert_allclose(batch["energy"], np.array([1, 2, 3]) * factor)
    np.testing.assert_allclose(batch["atoms", "forces"], (R + 1).reshape(9, 3) * factor)
    assert batch["atoms", "numbers"].tolist() == [8, 1, 1] * 3
    assert report.labels == {"energy": {"E": 3}, "forces": {"F": 3}} and not report.cautions


def test_npz_units_are_never_guessed_in_silence(tmp_path):
    np.savez(tmp_path / "a.npz", **MD17)
    with pytest.warns(mb.MolbatchWarning, match="kcal/mol"):
        mb.read(tmp_path / "a.npz")
    np.savez(tmp_path / "a.npz", positions=R, numbers=[8, 1, 1], energy=[1.0, 2.0, 3.0])
    with pytest.raises(mb.MolbatchError, match="energy_unit"):
        mb.read(tmp_path / "a.npz")


def test_labels_must_match_the_frames(tmp_path):
    np.savez(tmp_path / "a.npz", **MD17 | {"E": [1.0, 2.0]})
    with pytest.raises(mb.MolbatchError, match=r"'E' has shape .* 3 frames"):
        mb.read(tmp_path / "a.npz")


def test_npz_is_not_unpickled_and_its_claims_are_checked(tmp_path):
    np.savez(tmp_path / "a.npz", **MD17, notes=np.array([{"a": 1}], dtype=object))
    assert "pickled" in reported(tmp_path / "a.npz")[1].left_out["notes"]
    with zipfile.ZipFile(tmp_path / "b.npz", "w") as out, out.open("R.npy", "w") as member:
        header = {"descr": "<f8", "fortran_order": False, "shape": (1, 10**12, 3)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(mb.MolbatchError, match="claims"):
        mb.read(tmp_path / "b.npz")


def test_three_atoms_do_not_mislead_about_levels(tmp_path):
    arrays = {
        "conformations": R,
        "atomic_numbers": [8, 1, 1],
        "scf_dipole": R[0],
        "scf_quadrupole": R,
    }
    batch, report = reported(hdf5(tmp_path, water=arrays | {"mayer_indices": R, "mbis_dipoles": R}))
    assert batch["scf_quadrupole"].shape == (3, 3, 3)
    assert batch["atoms", "mbis_dipoles"].shape == (9, 3)
    np.testing.assert_allclose(batch["dipole"], R[0] * units.Bohr)
    assert list(report.left_out) == ["mayer_indices"]


def test_ani_1_and_a_bad_group(tmp_path):
    good = {
        "coordinates": R, "species": [b"O", b"H", b"H"], "energies": [1.0, 2.0, 3.0],
        "smiles": np.array(list("[H]O[H]"), dtype="S1"), "coordinatesHE": R[:1],
        "energiesHE": [9.0],
    }  # fmt: skip
    path = hdf5(tmp_path, a=good | {"energies": [1.0]}, b=good)
    with pytest.raises(mb.MolbatchError, match="group a"):
        mb.read(path)
    batch, report = reported(path, on_error="skip")
    np.testing.assert_allclose(batch["energy"], np.array([1, 2, 3]) * units.Hartree)
    assert batch["smiles"] == ["[H]O[H]"] * 3 and "energiesHE" in report.left_out


@pytest.mark.parametrize("name", ["a.traj", "a.db", "a.aselmdb", "a.json"])
def test_ase_formats(tmp_path, name):
    frames = structures()
    if name == "a.traj":
        ase.io.write(tmp_path / name, frames)
    else:
        with ase.db.connect(tmp_path / name) as database:
            for atoms in frames:
                database.write(atoms, step=atoms.info["step"])
    batch = packed(tmp_path / name)
    assert batch["energy"].tolist() == [atoms.get_potential_energy() for atoms in frames]
    assert np.array_equal(batch["stress"][1], frames[1].get_stress(voigt=False))
    assert name == "a.json" or batch["step"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("name", ["a.traj", "a.db", "a.npz", "a.h5"])
def test_cut_off_binary_files(tmp_path, name):
    ase.io.write(tmp_path / "a.traj", structures(9))
    ase.io.write(tmp_path / "a.db", structures(9))
    np.savez(tmp_path / "a.npz", **MD17)
    hdf5(tmp_path, a={"coordinates": R, "species": [8, 1, 1]})
    data = (tmp_path / name).read_bytes()
    for share in (0.05, 0.5, 0.9):
        with pytest.raises(mb.MolbatchError, match=name):
            mb.read(saved(tmp_path, data[: int(len(data) * share)], name))


def test_a_foreign_database_is_not_touched(tmp_path):
    connection = sqlite3.connect(tmp_path / "a.db")
    connection.execute("CREATE TABLE mine (x)")
    connection.close()
    before = (tmp_path / "a.db").read_bytes()
    with pytest.raises(mb.MolbatchError, match=r"a\.db"):
        mb.read(tmp_path / "a.db")
    assert (tmp_path / "a.db").read_bytes() == before


def test_other_formats_go_through_ase(tmp_path):
    crystal = structures(2)[1]
    ase.io.write(tmp_path / "POSCAR", crystal)
    np.testing.assert_allclose(packed(tmp_path / "POSCAR")["cell"][0], crystal.cell)
    with pytest.raises(mb.MolbatchError, match="format"):
        mb.read(saved(tmp_path, "what is this", "a.unknown"))
