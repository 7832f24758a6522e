"""npz, HDF5 and Parquet files in layouts other than those of the best-known sets."""

import datetime

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from ase import units
from io_support import packed, reported

import molbatch as mb

WATER = np.array([[0, 0, 0.12], [0, 0.76, -0.47], [0, -0.76, -0.47]])
METHANE = np.array([[0, 0, 0], [1, 1, 1], [-1, -1, 1], [-1, 1, -1], [1, -1, -1]]) * 0.63
BOTH, NUMBERS = np.concatenate([WATER, METHANE]), [8, 1, 1, 6, 1, 1, 1, 1]
TWO = np.stack([WATER, WATER * 1.02])


def npz(folder, **arrays):
    np.savez(folder / "a.npz", **arrays)
    return folder / "a.npz"


def hdf5(folder, arrays, attributes=None):
    with h5py.File(folder / "a.h5", "w") as file:
        for name, values in arrays.items():
            file[name] = file[values] if isinstance(values, str) and "/" in values else values
        for name, found in (attributes or {}).items():
            file[name].attrs.update(found)
    return folder / "a.h5"


def parquet(folder, **columns):
    pq.write_table(pa.table(columns), folder / "a.parquet")
    return folder / "a.parquet"


def test_padding_is_no_atoms(tmp_path):
    positions, hessians = np.stack([np.pad(WATER, ((0, 2), (0, 0))), METHANE]), np.ones((2, 15, 15))
    numbers = [[8, 1, 1, 0, 0], NUMBERS[3:]]
    path = npz(tmp_path, R=positions, Z=numbers, E=[1.0, 2], F=-positions, Q=[1, 0], h=hessians)
    batch = packed(path, energy_unit="eV", matrices=["h"])
    assert batch["atoms", "numbers"].tolist() == NUMBERS and batch["charge"].tolist() == [1, 0]
    assert np.array_equal(batch["atoms", "forces"], -BOTH)
    assert batch.counts("matrices").tolist() == [9, 25]


@pytest.mark.parametrize("division", [{"N": [3, 5]}, {"ptr": [0, 3, 8]}])
def test_frames_end_to_end(tmp_path, division):
    path = npz(tmp_path, R=BOTH, Z=NUMBERS, F=-BOTH, gap=[1.0, 2.0], **division)
    batch = packed(path, energy_unit="eV")
    assert batch.counts().tolist() == [3, 5] and batch["gap"].tolist() == [1, 2]
    assert np.array_equal(batch["atoms", "forces"], -BOTH)
    with pytest.raises(mb.MolbatchError, match="does not divide"):
        mb.read(npz(tmp_path, R=BOTH, Z=NUMBERS, N=[3, 4]))


@pytest.mark.parametrize(
    ("name", "cell", "options"),
    [
        ("unit_cell", np.eye(3) * 6, {}),
        ("box", np.tile(np.eye(3).ravel() * 6, (2, 1)), {}),
        ("sides", [[6, 6, 6]] * 2, {"cell_key": "sides"}),
    ],
)
def test_cells(tmp_path, name, cell, options):
    batch = packed(npz(tmp_path, positions=TWO, numbers=[8, 1, 1], **{name: cell}), **options)
    assert np.array_equal(batch["cell"], [np.eye(3) * 6] * 2) and batch["pbc"].all()


def test_a_cell_of_zeros_is_not_periodic(tmp_path):
    path = npz(tmp_path, positions=TWO, numbers=[8, 1, 1], cell=[np.eye(3) * 6, np.zeros((3, 3))])
    assert packed(path)["pbc"].all(1).tolist() == [True, False]


def test_three_atoms_decide_no_level(tmp_path):
    batch, report = reported(npz(tmp_path, positions=TWO, numbers=[8, 1, 1], field=TWO[:, 0]))
    assert batch["field"].shape == (2, 3) and "'field'" in report.cautions[0]
    arrays = {}
    for group, positions in {"a": TWO, "b": np.stack([METHANE] * 2)}.items():
        arrays[f"{group}/positions"], arrays[f"{group}/z"] = positions, [1] * positions.shape[1]
        arrays[f"{group}/field"], arrays[f"{group}/weight"] = positions[:, 0], positions[..., 0]
    batch, report = reported(hdf5(tmp_path, arrays))
    assert batch["field"].shape == (4, 3) and batch["atoms", "weight"].shape == (16,)
    assert not report.cautions


@pytest.mark.parametrize("save", ["npz", "hdf5", "parquet"])
def test_any_names_are_listed_and_can_be_given(tmp_path, save):
    arrays = {"xyz": TWO.reshape(2, 9), "kinds": [[2, 1, 1]] * 2, "e": [1.0, 2.0], "net": [0, -1]}
    arrays["f"] = -arrays["xyz"]
    if save == "parquet":
        path = parquet(tmp_path, **{k: np.asarray(v).tolist() for k, v in arrays.items()})
    else:
        path = npz(tmp_path, **arrays) if save == "npz" else hdf5(tmp_path, arrays)
    with pytest.raises(mb.MolbatchError, match=r"positions_key.*numbers_key.*xyz"):
        mb.read(path)
    keys = {"positions_key": "xyz", "numbers_key": "kinds", "energy_key": "e", "forces_key": "f"}
    batch = packed(path, elements=["H", "O"], charge_key="net", energy_unit="hartree", **keys)
    assert batch["atoms", "numbers"].tolist() == [8, 1, 1] * 2 and batch["charge"].tolist() == [
        0,
        -1,
    ]
    np.testing.assert_allclose(batch["atoms", "positions"], TWO.reshape(6, 3))
    np.testing.assert_allclose(batch["atoms", "forces"], -TWO.reshape(6, 3) * units.Hartree)


@pytest.mark.parametrize("start", ["", "/"])
def test_hdf5_paths_and_unit_attributes(tmp_path, start):
    arrays = {"all/position/value": TWO / 10, "all/species": [8, 1, 1], "seen/e/value": [1.0, 2.0]}
    attributes = {"all/position/value": {"u": "nanometer"}, "/": {"Energy-Unit": "kJ mol-1"}}
    keys = dict(zip(("positions_key", "numbers_key", "energy_key"), arrays, strict=True))
    batch, report = reported(
        hdf5(tmp_path, arrays, attributes), **{k: start + v for k, v in keys.items()}
    )
    np.testing.assert_allclose(batch["atoms", "positions"], TWO.reshape(6, 3))
    np.testing.assert_allclose(batch["energy"], np.array([1, 2]) * units.kJ / units.mol)
    assert not report.left_out


def test_a_parent_group_gives_elements_and_charge(tmp_path):
    arrays = {"m/numbers": [8, 1, 1], "m/0/positions": TWO[0], "m/1/positions": TWO[1]}
    batch = packed(hdf5(tmp_path, arrays, {"m": {"charge": 1}, "m/1": {"mult": 2}}))
    assert batch["charge"].tolist() == [1, 1] and batch["multiplicity"][1] == 2


def test_linked_and_repeated_groups_are_read_once(tmp_path):
    arrays = {}
    for group, frames in {"data/r": slice(2), "data/r/product": slice(1, 2)}.items():
        arrays[f"{group}/positions"], arrays[f"{group}/atomic_numbers"] = TWO[frames], [8, 1, 1]
        arrays[f"{group}/wB97x_6-31G(d).energy"] = [-14.2, -14.1][frames]
    arrays |= {"train/r": "data/r", "test": h5py.SoftLink("/data"), "data/r/loop": "/data"}
    assert packed(hdf5(tmp_path, arrays))["energy"].tolist() == [-14.2, -14.1]


def test_no_link_leads_to_another_file(tmp_path):
    other = hdf5(tmp_path, {"secret": [1.0, 2.0]}).rename(tmp_path / "other.h5")
    links = {"out": h5py.ExternalLink(other, "/"), "m/via": h5py.SoftLink("/out/secret")}
    batch, report = reported(hdf5(tmp_path, {"m/positions": TWO, "m/z": [8, 1, 1]} | links))
    assert "via" not in batch and report.left_out.keys() == {"out", "via"}


def test_spice_charges_come_from_smiles(tmp_path):
    smiles = {"a": "[H:1][O:2][H:3]", "b": "[Ca+2:1].[Cl-:2].[Na+:3]", "c": "[O--].[F-].[He]"}
    arrays = {}
    for group, text in smiles.items():
        arrays |= {f"{group}/conformations": TWO, f"{group}/atomic_numbers": [8, 1, 1]}
        arrays[f"{group}/smiles"] = [text]
    assert packed(hdf5(tmp_path, arrays))["charge"].tolist() == [0, 0, 2, 2, -3, -3]


def test_ani_2x_with_the_parts_of_its_energy(tmp_path):
    arrays = {"coordinates": TWO, "species": [[8, 1, 1]] * 2, "energies": [1.0, 2.0]}
    arrays |= {"dipoles": TWO[:, 0], "wB97M_def2-TZVPP.scf-energies": [3.0, 4.0]}
    batch = packed(hdf5(tmp_path, {f"003/{name}": values for name, values in arrays.items()}))
    np.testing.assert_allclose(batch["energy"], np.array([1, 2]) * units.Hartree)
    assert batch["dipoles"].shape == (2, 3)


def test_parquet_with_a_structure_a_row(tmp_path):
    path = parquet(
        tmp_path,
        atomic_numbers=[NUMBERS[:3], NUMBERS[3:], [1]],
        positions=[WATER.tolist(), METHANE.tolist(), None],
        atomic_forces=[(-WATER).tolist(), [], None],
        cell=[(np.eye(3) * 6).tolist(), None, None],
        energy=[None, 2.0, 3.0],
        cauchy_stress=[np.eye(3).tolist(), None, None],
        cauchy_stress_volume_normalized=[True, None, None],
        vector=[[1.0, 2, 3]] * 3,
        elements=[["H", "O"], ["C", "H"], ["H"]],
        about=[{"method": "PBE", "on": datetime.date(2020, 1, 2)}] * 3,
    )
    with pytest.raises(mb.MolbatchError, match="record 3"):
        mb.read(path)
    batch, report = reported(path, on_error="skip", stress_key="cauchy_stress")
    assert "volume-normalized" in report.cautions[0]
    assert np.array_equal(batch["atoms", "positions"], BOTH) and batch["vector"].shape == (2, 3)
    assert batch.present("energy").tolist() == [False, True]
    assert (
        batch.present(("atoms", "forces")).tolist() == batch["pbc"].all(1).tolist() == [True, False]
    )
    assert batch["about.on"] == ["2020-01-02"] * 2


def test_the_elements_of_one_atom_are_no_matrix(tmp_path):
    pq.write_table(pa.table({"numbers": [[1]], "positions": [[[0.0] * 3]]}), tmp_path / "a.parquet")
    with pytest.raises(mb.MolbatchError, match="numbers"):
        mb.read(tmp_path / "a.parquet", matrices=["numbers"])


def test_an_energy_that_colabfit_marks_as_per_atom_becomes_a_total(tmp_path):
    rows = {"numbers": [[1, 1]] * 3, "positions": [[[0, 0, 0], [0, 0, 0.7]]] * 3}
    rows |= {"potential_energy": [-1.5] * 3, "potential_energy_per_atom": [True, False, None]}
    pq.write_table(pa.table(rows), tmp_path / "a.parquet")
    found = mb.read(tmp_path / "a.parquet", energy_unit="eV")
    assert [molecule["energy"] for molecule in found] == [-3, -1.5, -1.5]
