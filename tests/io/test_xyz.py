import ase.io
import numpy as np
import pytest
import torch
from ase import units
from ase.constraints import FixAtoms
from io_support import CUBE, WITH_FORCES, frame, labelled, packed, reported, saved, structures

import molbatch as mb
from molbatch.io import streams

CLEAN = labelled(-1.5) + labelled(-2.5) + labelled(-3.5)


def test_what_ase_writes_reads_as_ase_reads_it(tmp_path):
    ase.io.write(tmp_path / "a.xyz", structures())
    pairs = zip(
        mb.unbind(mb.read(tmp_path / "a.xyz")), ase.io.read(tmp_path / "a.xyz", ":"), strict=True
    )
    for ours, theirs in pairs:
        assert ours["atoms", "numbers"].tolist() == theirs.numbers.tolist()
        assert np.array_equal(ours["atoms", "positions"], theirs.positions)
        assert np.array_equal(ours["atoms", "forces"], theirs.get_forces())
        assert np.array_equal(ours["atoms", "weights"], theirs.arrays["weights"])
        assert np.array_equal(ours["cell"], theirs.cell)
        assert ours["energy"] == theirs.get_potential_energy()
        assert ours["config_type"] == theirs.info["config_type"]
        assert ("stress" in ours.keys()) == theirs.pbc.all() == ours["pbc"].all()
        if theirs.pbc.all():
            assert np.array_equal(ours["stress"], theirs.get_stress(voigt=False))


UNTIDY = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": "\ufeff" + CLEAN,
    "joined boms": "".join("\ufeff" + labelled(e) for e in (-1.5, -2.5, -3.5)),
    "utf-16": CLEAN.encode("utf-16"),
    "tabs": CLEAN.replace(" ", "\t"),
    "blank lines": "\n" + CLEAN.replace("\n2\n", "\n\n \n2\n") + "\n\n",
    "no last newline": CLEAN.rstrip(),
    "cases": CLEAN.replace("Cl", "CL").replace("H ", "h ").replace("energy", "Energy"),
    "numbers": CLEAN.replace("Cl", "17").replace("H ", "1 "),
    "fortran": CLEAN.replace("1.25", "0.125D+01").replace("-2.5", "-25.0d-1"),
    "mathematica": CLEAN.replace("1.25", "125*^-2"),
    "spaced": CLEAN.replace("energy=", "energy = "),
    "quoted": CLEAN.replace("energy=-1.5", 'energy="-1.5"'),
}


@pytest.mark.parametrize("name", UNTIDY)
def test_untidy_files_read_like_clean_ones(tmp_path, name):
    clean = packed(saved(tmp_path, CLEAN))
    assert clean["energy"].tolist() == [-1.5, -2.5, -3.5]
    assert mb.equal(packed(saved(tmp_path, UNTIDY[name])), clean)


BAD = {
    "number": (labelled(-2.5).replace("1.25", "1.2x5"), 8, "not a number"),
    "comma": (labelled(-2.5).replace("1.25", "1,25"), 8, "decimals need a point"),
    "element": (labelled(-2.5).replace("Cl", "Qq"), 8, "not an element"),
    "column": (labelled(-2.5).replace(" 1.25", ""), 8, "6 columns and not 7"),
    "count high": ("3" + labelled(-2.5)[1:], 5, "promises 3 atoms"),
    "count low": ("1" + labelled(-2.5)[1:], 8, "more than the 1 atoms"),
    "count text": ("two" + labelled(-2.5)[1:], 5, "expected the number of atoms"),
    "count huge": (f"{10**12}" + labelled(-2.5)[1:], 5, "limit"),
    "energy": (labelled(-2.5).replace("=-2.5", "=failed"), 5, "must be one number"),
    "quote": (labelled(-2.5).replace("energy", 'note="open energy'), 6, "quote"),
    "twice": (labelled(-2.5).replace("energy", "energy=1 energy"), 6, "two different"),
    "lattice": (labelled(-2.5).replace("energy", 'Lattice="1 2" energy'), 6, "9 numbers"),
    "layout": (labelled(-2.5).replace(":R:3 ", ":R "), 6, "name:type:columns"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_record_is_named_or_skipped(tmp_path, name):
    text, line, reason = BAD[name]
    path = saved(tmp_path, labelled(-1.5) + text + labelled(-3.5))
    with pytest.raises(mb.MolbatchError, match=rf"data.xyz, record 2, line {line}: .*{reason}"):
        mb.read(path)
    with pytest.warns(mb.MolbatchWarning, match="record 2"):
        batch = mb.pack(mb.read(path, on_error="skip"))
    assert batch["energy"].tolist() == batch["atoms", "forces"][1::2, 2].tolist() == [-1.5, -3.5]


def test_a_file_cut_inside_a_frame_is_never_a_short_dataset(tmp_path):
    ase.io.write(tmp_path / "a.xyz", structures(2))
    text = (tmp_path / "a.xyz").read_text()
    for end in [*range(text.index("\n3\n") + 2, len(text) - 20, 5), *range(-20, -1)]:
        with pytest.raises(mb.MolbatchError, match="record 2"):
            mb.read(saved(tmp_path, text[:end]))


def test_an_empty_file_and_an_endless_line_are_refused(tmp_path, monkeypatch):
    with pytest.raises(mb.MolbatchError, match="no molecules"):
        mb.read(saved(tmp_path, "\n"))
    monkeypatch.setattr(streams, "MAX_LINE_BYTES", 1000)
    with pytest.raises(mb.MolbatchError, match="line 1: the line is longer"):
        mb.read(saved(tmp_path, "x" * 100_000))
    with pytest.raises(mb.MolbatchError, match="blank space"):
        mb.read(saved(tmp_path, "\n" * 100_000))


def test_values_of_the_comment_line(tmp_path):
    comment = (
        r'Properties=species:S:1:pos:R:3 a=1 b=1.5 c=T d="x \"y\" z" e="1 2 3" f=[[1,2],[3,4.5]] '
        r'g={1 2} id=007 "my key"=v flag none=None j="_JSON {\"k\": [1]}" big=12345678901234567'
    )
    one = packed(saved(tmp_path, frame(comment)))
    found = {key: one[key][0] for key in one.keys() if isinstance(key, str)}
    found = {k: v.tolist() if torch.is_tensor(v) else v for k, v in found.items()}
    del found["cell"], found["pbc"]
    assert found == {
        "a": 1, "b": 1.5, "c": True, "d": 'x "y" z', "e": [1, 2, 3], "f": [[1, 2], [3, 4.5]],
        "g": [1, 2], "id": "007", "my key": "v", "flag": True, "none": "None",
        "j": '{"k": [1]}', "big": 12345678901234567,
    }  # fmt: skip
    assert [one[key].dtype for key in "abc"] == [torch.int64, torch.float64, torch.bool]


@pytest.mark.parametrize(
    ("comment", "unit"),
    [
        (" energy: -5.25 gnorm: 0.0004 xtb: 6.6.1 (8d0f1dd)", units.Hartree),
        ("Coordinates from ORCA-job water E -5.25", units.Hartree),
        (" i =        3, time =        1.500, E =       -5.25", units.Hartree),
        ("Energy = -5.25 kJ/mol", units.kJ / units.mol),
        ("energy=-5.25", 1),
    ],
)
def test_energies_in_plain_comments(tmp_path, comment, unit):
    assert packed(saved(tmp_path, frame(comment)))["energy"].item() == pytest.approx(-5.25 * unit)


@pytest.mark.parametrize("comment", ["-5.25", "Energy: -5.25"])
def test_a_bare_energy_needs_its_unit(tmp_path, comment):
    path = saved(tmp_path, frame(comment))
    with pytest.raises(mb.MolbatchError, match="energy_unit"):
        mb.read(path)
    assert packed(path, energy_unit="Ry")["energy"].item() == pytest.approx(-5.25 * units.Ry)
    assert "energy" not in packed(path, energy_key="none")


def test_a_whole_number_as_comment_is_neither_a_count_nor_an_energy(tmp_path):
    batch = packed(saved(tmp_path, frame("0") + frame("2") + frame()))
    assert batch["comment"] == ["0", "2", None]
    assert batch.counts().tolist() == [2, 2, 2]


def test_unnamed_columns_are_kept_but_not_taken_for_forces(tmp_path):
    path = saved(tmp_path, frame("velocities", ["H 0 0 0 1 2 3"]))
    with pytest.warns(mb.MolbatchWarning, match="extra_columns"):
        assert ("atoms", "forces") not in mb.pack(mb.read(path))
    batch = packed(path, forces_key="extra_columns", energy_unit="eV")
    assert batch["atoms", "forces"].tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("name", ["a.xyz", "a.traj", "a.db"])
def test_fixed_atoms_keep_their_forces(tmp_path, name):
    atoms = structures(2)[1]
    forces = atoms.get_forces().round(8)
    atoms.calc.results["forces"] = forces
    atoms.set_constraint(FixAtoms([1]))
    mb.write(tmp_path / name, [atoms]) if name == "a.xyz" else ase.io.write(tmp_path / name, atoms)
    batch = packed(tmp_path / name)
    assert batch["atoms", "fixed"].tolist() == [False, True, False]
    assert np.array_equal(batch["atoms", "forces"], forces)
    assert ase.io.read(tmp_path / name).constraints[0].index.tolist() == [1]


def test_reserved_columns_are_renamed_with_notice(tmp_path):
    text = frame(f"{WITH_FORCES}:mask:I:1 {CUBE} bonds=4", ["H 0 0 0 0 0 0 7"])
    batch, report = reported(saved(tmp_path, text))
    assert batch["atoms", "original_mask"].tolist() == [7]
    assert report.renamed == {"mask": "original_mask", "bonds": "original_bonds"}


def test_a_line_that_could_not_be_read_back_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "MAX_LINE_BYTES", 300)
    atoms = {"numbers": [1] * 20, "positions": np.arange(60.0).reshape(20, 3)}
    mb.write(tmp_path / "short.xyz", [{"atoms": atoms}])
    assert len(mb.read(tmp_path / "short.xyz")) == 1
    with pytest.raises(mb.MolbatchError, match=r"could not be read back\. Parquet"):
        mb.write(tmp_path / "long.xyz", [{"atoms": atoms, "note": "x" * 400}])
    assert not (tmp_path / "long.xyz").exists()
