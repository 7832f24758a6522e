"""Files that could give a plausible wrong number give the right one, or say why they cannot."""

import pytest
from ase import units
from io_support import saved

import molbatch as mb
from molbatch.io.parsing import parse_extxyz_value

ATOMS = "H 0 0 0\nH 0 0 0.74\n"
CELL = 'Lattice="5 0 0 0 5 0 0 0 5"'


def commented(tmp_path, *comments, **options):
    return mb.Dataset(saved(tmp_path, "".join(f"2\n{c}\n{ATOMS}" for c in comments)), **options)


def table(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    return mb.Dataset(tmp_path / "a.csv", conformers=0)


def test_a_unit_after_an_extxyz_value_is_its_unit(tmp_path):
    data = commented(
        tmp_path,
        f'{CELL} energy=-2.0 Hartree stress="1 2 3 4 5 6" GPa relaxed',
        f"{CELL} energy=-2.0 relaxed name=foo bar",
        f"{CELL} REF_energy=-2.0 kcal/mol",
    )
    energies = [-2 * units.Hartree, -2, -2 * units.kcal / units.mol]
    assert data["energy"].tolist() == pytest.approx(energies)
    assert data["stress"][0, 1, 1].item() == pytest.approx(2 * units.GPa)
    assert data["relaxed"].tolist() == [True, True, False]
    assert data["bar"].tolist() == [False, True, False]


@pytest.mark.parametrize("statement", ["bohr", "lattice_unit=bohr", "cell_units=bohr"])
def test_the_cell_may_have_a_unit_of_its_own(tmp_path, statement):
    data = commented(tmp_path, f"{CELL} {statement}")
    assert data["cell"][0, 0, 0].item() == pytest.approx(5 * units.Bohr)
    assert data["atoms", "positions"][1, 2] == 0.74


@pytest.mark.parametrize("name", ["box.sdf", "box.xyz", "box.parquet"])
def test_a_box_does_not_become_periodic_by_being_written(tmp_path, name):
    data = commented(tmp_path, f'{CELL} pbc="F F F"', f'{CELL} pbc="T T F"', "")
    mb.write(tmp_path / name, data)
    again = mb.Dataset(tmp_path / name)
    assert again["pbc"].tolist() == [[False] * 3, [True, True, False], [False] * 3]
    assert again["cell"][:, 0, 0].tolist() == [5, 5, 0]


def test_a_store_cannot_be_compressed(tmp_path):
    with pytest.raises(mb.MolbatchError, match="can be compressed"):
        mb.convert(saved(tmp_path, f"2\n\n{ATOMS}"), tmp_path / "out.store.gz")


def test_other_energies_in_a_comment_are_not_the_energy(tmp_path):
    data = commented(
        tmp_path,
        "relative energy = 1.2 kcal/mol, total energy = -2.0 Eh",
        "kinetic energy: 1.2 eV, potential energy: -7.4 eV",
    )
    assert data["energy"].tolist() == pytest.approx([-2 * units.Hartree, -7.4])
    for comment in ("HF energy: -1.1 Eh, MP2 energy: -1.2 Eh", "Binding energy: -0.2 eV"):
        with pytest.warns(mb.MolbatchWarning, match="have no energy"):
            assert "energy" not in commented(tmp_path, comment)


def test_a_unit_that_finds_no_label_is_reported(tmp_path):
    with pytest.warns(mb.MolbatchWarning, match="energy_unit was not used.*energy_key"):
        commented(tmp_path, "Etot=-1.0", energy_unit="hartree")
    data = commented(tmp_path, "Etot=-1.0", energy_unit="hartree", energy_key="Etot")
    assert data["energy"].item() == -units.Hartree and not data.report.cautions


@pytest.mark.filterwarnings("ignore:.*may be cut off")
@pytest.mark.parametrize("column", [["0.125", "1.375"], ["12.5e-3"], ["0.1234567", "1.25"], ["12"]])
def test_no_cut_inside_the_last_number_is_silent(tmp_path, column):
    text = f"{len(column)}\n\n" + "".join(f"H {n} 0 {z}\n" for n, z in enumerate(column))
    for lost in range(1, len(column[-1])):
        try:
            cautions = mb.Dataset(saved(tmp_path, text[: -1 - lost])).report.cautions
        except mb.MolbatchError:
            continue
        assert any("may be cut off" in caution for caution in cautions)


def test_a_last_number_that_fills_its_column_needs_no_newline(tmp_path):
    assert not mb.Dataset(saved(tmp_path, "2\n\nH 0 0 0.000000\nH 0 0 0.740000")).report.cautions


def test_a_decimal_never_becomes_thousands_in_silence(tmp_path):
    for text in ("smiles;y\nC;1.234\nN;2,5\n", "smiles;y\nC;1,234\nN;2.5\n"):
        with pytest.raises(mb.MolbatchError, match=r"line 2.*thousands"):
            table(tmp_path, text)
    with pytest.warns(mb.MolbatchWarning, match="thousands"):
        assert table(tmp_path, "smiles;y;z\nC;1.234;2,5\n")["y"].item() == 1234
    assert table(tmp_path, "smiles;y\nC;1.234\nN;2.000,5\n")["y"].tolist() == [1234, 2000.5]


def test_an_indented_pdb_atom_is_not_dropped(tmp_path):
    atom = "HETATM    {0}  O   UNK A   1       {0}.000   0.000   0.000  1.00  0.00           O\n"
    (tmp_path / "a.pdb").write_text(f"{atom.format(1)} {atom.format(2)}END\n")
    with pytest.raises(mb.MolbatchError, match=r"line 2.*column 1"):
        mb.read(tmp_path / "a.pdb")


def test_a_file_named_twice_is_reported(tmp_path):
    path = saved(tmp_path, f"2\n\n{ATOMS}")
    with pytest.warns(mb.MolbatchWarning, match="more than once"):
        assert len(mb.Dataset([path, tmp_path])) == 2


def test_names_stay_text_and_special_words_do_not():
    for text in ("frame_1", "12_a", "[NH4+]", "NCC", "nano", "info", "Fe", "1abc"):
        assert parse_extxyz_value(text).value == text
    for text in ("T", "false", "T F", "[T,F]", "[true]", "NaN", "inf", "N/A", "None", "1.5d3"):
        assert not isinstance(parse_extxyz_value(text).value, str)
