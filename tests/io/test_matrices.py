"""Atom-by-atom matrices in files, and indices into other levels through every writer."""

import json
import warnings

import ase.db
import ase.io
import h5py
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.units import Bohr, Hartree
from io_support import embedded, frame, reported, saved
from rdkit import Chem
from store_support import assert_holds, declared, declared_frames
from typer.testing import CliRunner

import molbatch as mb
from molbatch.cli import app
from molbatch.options import ReadOptions

HESSIAN = ("matrices", "hessian")
SIZES = (1, 2, 3, 4)
LAYOUTS = {
    "square": lambda h, n: h,
    "by_axis": lambda h, n: h.reshape(n, 3, n, 3),
    "blocks": lambda h, n: blocks(h),
    "flat": lambda h, n: h.ravel(),
}


def hessian(n):
    values = np.random.default_rng(n).normal(size=(3 * n, 3 * n))
    return values + values.T


def blocks(square):
    starts = range(0, len(square), 3)
    return np.array([[square[a : a + 3, b : b + 3] for b in starts] for a in starts])


def hydrogens(n, **info):
    return Atoms(numbers=[1] * n, positions=np.arange(3.0 * n).reshape(n, 3), info=info)


def save(folder, suffix, values):
    """Save one hydrogen cluster for each size and its "hessian", in eV and Å, without molbatch."""
    path = folder / f"a.{suffix}"
    if suffix == "npz":
        for n, value in values.items():
            arrays = {"positions": hydrogens(n).positions[None], "hessian": value[None]}
            np.savez(folder / f"{n}.npz", numbers=[1] * n, energy_unit="eV", **arrays)
        return folder
    if suffix == "h5":
        with h5py.File(path, "w") as file:
            file.attrs["energy_unit"] = "eV"
            for n, value in values.items():
                file[f"{n}/numbers"], file[f"{n}/hessian"] = [1] * n, value[None]
                file[f"{n}/positions"] = hydrogens(n).positions[None]
    elif suffix == "db":
        for n, value in values.items():
            ase.db.connect(path).write(hydrogens(n), data={"hessian": value})
    else:
        ase.io.write(path, [hydrogens(n, hessian=value) for n, value in values.items()])
    return path


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("suffix", ["npz", "h5", "xyz", "db", "traj"])
def test_every_layout_of_a_hessian_gives_blocks(tmp_path, suffix, layout):
    source = save(tmp_path, suffix, {n: LAYOUTS[layout](hessian(n), n) for n in SIZES})
    for molecule, n in zip(mb.read(source, matrices=["hessian"]), SIZES, strict=True):
        np.testing.assert_allclose(molecule[HESSIAN], blocks(hessian(n)))


def test_plain_matrices_absent_ones_and_ase_arrays(tmp_path):
    frames = [hydrogens(2, orders=np.array([[0, 1], [2, 3]])), hydrogens(1), hydrogens(3)]
    frames[2].arrays["orders"] = np.arange(9).reshape(3, 3)
    ase.io.write(tmp_path / "a.xyz", [*frames, hydrogens(2, orders=np.arange(4))])
    data = mb.Dataset(tmp_path / "a.xyz", matrices="orders")
    assert data.present(("matrices", "orders")).tolist() == [True, False, True, True]
    assert data["matrices", "orders"].tolist() == [*range(4), *range(9), *range(4)]
    assert "orders: from 'orders' in 3 of 4 frames" in data.report.lines()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.arange(81.0).reshape(3, 3, 3, 3), r"could be .* Save it as \[9, 9\]"),
        (np.arange(81.0), r"could be .* Save it as \[9, 9\]"),
        (np.ones((6, 6)), r"has shape \[6, 6\], but for 3 atoms"),
        ("text", "must be an array of numbers"),
    ],
)
def test_a_doubtful_or_wrong_shape_is_a_bad_record(tmp_path, value, message):
    path = save(tmp_path, "xyz", {3: value, 2: hessian(2)})
    with pytest.raises(mb.MolbatchError, match=f"record 1.*'hessian'.*{message}"):
        mb.read(path, matrices=["hessian"])
    batch, _ = reported(path, matrices=["hessian"], on_error="skip")
    np.testing.assert_allclose(batch[0][HESSIAN], blocks(hessian(2)))


@pytest.mark.parametrize("suffix", ["h5", "xyz"])
def test_a_matrix_is_left_out_with_the_way_out_and_a_wrong_name_is_refused(tmp_path, suffix):
    path = save(tmp_path, suffix, {n: hessian(n) for n in (2, 4)})
    with pytest.warns(mb.MolbatchWarning, match=r'matrices=\["hessian"\] \(--matrices hessian\)'):
        mb.read(path)
    with pytest.raises(mb.MolbatchError, match=r"No record .* 'hesian'. Did you mean 'hessian'"):
        mb.read(path, matrices=["hesian"])
    with pytest.raises(mb.MolbatchError, match="takes a list of names"):
        mb.read(path, matrices=[1])


def test_a_name_that_a_parquet_file_lacks_is_refused(tmp_path):
    mb.write(tmp_path / "a.parquet", declared(declared_frames()))
    assert len(mb.read(tmp_path / "a.parquet", matrices=["hessian"])) == 6
    with pytest.raises(mb.MolbatchError, match="Cannot keep 'other'"):
        mb.convert(tmp_path / "a.parquet", tmp_path / "b.store", matrices=["other"])
    assert not (tmp_path / "b.store").exists()


def read_one(folder, info, **options):
    ase.io.write(folder / "a.xyz", hydrogens(2, **info))
    return mb.Dataset(folder / "a.xyz", matrices=[next(iter(info))], **options)


@pytest.mark.parametrize(
    ("stated", "options", "factor", "unit"),
    [
        ({}, {"energy_unit": "hartree", "length_unit": "bohr"}, Hartree / Bohr**2, "eV/Å^2"),
        ({"units": "a.u."}, {}, Hartree / Bohr**2, "eV/Å^2"),
        ({"energy_unit": "hartree"}, {}, Hartree, "eV/Å^2"),
        ({"hessian_unit": "hartree/bohr^2"}, {"length_unit": "nm"}, Hartree / Bohr**2, "eV/Å^2"),
        ({"hessian_unit": "mdyn/angstrom", "units": "a.u."}, {}, 1, "mdyn/angstrom"),
    ],
)
@pytest.mark.filterwarnings("error::molbatch.MolbatchWarning")
def test_a_hessian_is_converted_once_or_keeps_its_unit(tmp_path, stated, options, factor, unit):
    data = read_one(tmp_path, {"hessian": hessian(2), **stated}, **options)
    for name in ("b.xyz", "b.sdf", "b.store"):
        mb.write(tmp_path / name, data)
        data = mb.Dataset(tmp_path / name)
        np.testing.assert_allclose(data[0][HESSIAN], blocks(hessian(2)) * factor)
        assert data.meta.units[HESSIAN] == unit


def test_a_unit_in_doubt_is_never_passed_over(tmp_path):
    mixed = {"hessian": hessian(2), "energy_unit": "hartree", "forces_unit": "hartree/bohr"}
    with pytest.raises(mb.MolbatchError, match=r"in doubt.*hessian_unit"):
        read_one(tmp_path, mixed)
    with pytest.warns(mb.MolbatchWarning, match="'H' keeps the file's numbers"):
        assert ("matrices", "H") not in read_one(tmp_path, {"H": hessian(2)}).meta.units
    np.savez(tmp_path / "a.npz", numbers=[1], positions=np.zeros((1, 3)), hessian=hessian(1))
    with pytest.raises(mb.MolbatchError, match="energy_unit"):
        mb.read(tmp_path / "a.npz", matrices=["hessian"])


def test_the_flag_repeats_and_is_recorded_only_when_given(tmp_path):
    ase.io.write(tmp_path / "a.xyz", hydrogens(2, a=np.eye(2), b=np.eye(2)))
    for name, flags, options in (
        ("with", ["--matrices", "a", "--matrices", "b"], {"matrices": ["a", "b"]}),
        ("without", [], {}),
    ):
        arguments = ["convert", str(tmp_path / "a.xyz"), str(tmp_path / name), *flags]
        assert CliRunner().invoke(app, arguments).exit_code == 0
        manifest = json.loads((tmp_path / name / "_manifest.json").read_text())
        assert manifest["history"][0]["options"] == options
    assert mb.Dataset(tmp_path / "with")[0]["matrices", "b"].tolist() == [[1, 0], [0, 1]]
    assert "matrices" not in ReadOptions().to_dict()


@pytest.mark.parametrize("way", ["a.xyz", "a.sdf", mb.to_ase, mb.to_rdkit])
def test_matrices_and_indices_survive_every_writer(tmp_path, way):
    frames = declared_frames()
    if callable(way):
        back = mb.stack(way(declared(frames)))
    else:
        mb.write(tmp_path / way, declared(frames))
        back = mb.read(tmp_path / way)
    assert_holds(back, frames)


def linked(**bonds):
    atoms = {"numbers": [8, 1, 1], "positions": torch.eye(3), "bond": [0, 0, 1]}
    molecules = [{"atoms": atoms, "bonds": bonds}] * 2
    return mb.stack(molecules, indices={("atoms", "bond"): "bonds"})


def test_atoms_can_point_into_bonds_unless_rdkit_would_merge_them(tmp_path):
    x = linked(i=[0, 0], j=[1, 2])
    mb.write(tmp_path / "a.sdf", x)
    mb.write(tmp_path / "a.xyz", x)
    ways = [*map(mb.read, tmp_path.iterdir()), mb.stack(mb.to_ase(x)), mb.stack(mb.to_rdkit(x))]
    for back in ways:
        assert mb.pack(back)["atoms", "bond"].tolist() == [0, 0, 1, 2, 2, 3]
    with pytest.raises(mb.MolbatchError, match="listed twice"):
        mb.to_rdkit(linked(i=[0, 1], j=[1, 0]))


def test_what_points_into_dropped_pairs_is_named():
    batch = mb.pack(declared(declared_frames()))
    batch.meta = type(batch.meta)(**vars(batch.meta) | {"cutoff": 50.0})
    with pytest.warns(mb.MolbatchWarning, match="left out too: 'angles'"):
        assert "angles" not in mb.pack(mb.stack(mb.to_ase(batch)))


def test_the_extras_are_version_2_only_where_needed_and_are_checked(tmp_path):
    batch = mb.pack(declared(declared_frames([2])))
    for dropped, version in ((["angles", "matrices"], 1), ([], 2)):
        (atoms,) = mb.to_ase(batch.exclude(*dropped))
        assert json.loads(atoms.info["molbatch_fields"])["version"] == version
    with pytest.warns(mb.MolbatchWarning, match="reordered, added, removed"):
        assert "matrices" not in mb.pack(mb.stack(atoms[:1]))
    extras = {
        "version": 2,
        "levels": {"matrices": 4, "a": 1, "b": 3},
        "indices": [],
        "fields": [[["matrices", "m"], "i", [4], [0, 1, 2, 3]], [["a", "row"], "i", [1], [2]]],
        "index_of": [[["a", "row"], "b"]],
        "square": True,
    }
    text = frame(f"molbatch_fields={json.dumps(json.dumps(extras))}")
    data = mb.Dataset(saved(tmp_path, text * 2))
    assert data[1]["matrices", "m"].tolist() == [[0, 1], [2, 3]]
    assert data["a", "row"].tolist() == [2, 5]
    with pytest.raises(mb.MolbatchError, match="points outside"):
        mb.read(saved(tmp_path, text.replace("[1], [2]", "[1], [3]")))


def test_repair_leaves_out_the_matrices_of_changed_structures(tmp_path):
    mols = [embedded("O"), Chem.RemoveHs(embedded("CO"))]
    batch = mb.pack(mb.stack(mols))
    frames = [{**one.to_dict(), "orders": torch.eye(len(one["atoms"]))} for one in batch]
    mb.write(tmp_path / "a.sdf", mb.stack(frames, matrices=["orders"]))
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        data = mb.Dataset(tmp_path / "a.sdf", repair=True)
    assert any("Left out 'orders'" in str(notice.message) for notice in notices)
    assert data.present("matrices").tolist() == [True, False]
    assert data[0]["matrices", "orders"].shape == (3, 3)
