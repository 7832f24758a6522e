import numpy as np
import pytest
from ase import units
from io_support import CUBE, frame, labelled, packed, reported, saved

import molbatch as mb
from molbatch.io.report import ReadReport
from molbatch.io.units import factor_of

KCAL = units.kcal / units.mol


def with_column(name, more=""):
    return frame(f"Properties=species:S:1:pos:R:3:{name}:R:3 {more}", ["H 0 0 1 1 2 3"])


def test_the_report_counts_each_key(tmp_path):
    text = frame("REF_energy=1.0") * 2 + frame("DFT_Energy=2.0") + frame("a=1")
    batch, report = reported(saved(tmp_path, text))
    assert report.labels == {"energy": {"REF_energy": 2, "DFT_Energy": 1}}
    assert batch.present("energy").tolist() == [True, True, True, False]
    assert batch["energy"][:3].tolist() == [1, 1, 2] and batch["energy"][3].isnan()
    assert ReadReport.from_dict(report.to_dict()).merge(report).labels["energy"]["REF_energy"] == 4


def test_candidates_that_differ_need_a_choice(tmp_path):
    path = saved(
        tmp_path, frame("energy=1.0 REF_energy=1.0") + frame("energy=1.0 REF_energy=1.001")
    )
    with pytest.raises(mb.MolbatchError, match=r"record 2.*'energy' and 'REF_energy'.*energy_key"):
        mb.read(path)
    batch = packed(path, energy_key="REF_energy")
    assert batch["energy"].tolist() == [1, 1.001]
    assert batch["original_energy"].tolist() == [1, 1]


def test_a_wrong_key_lists_those_present(tmp_path):
    path = saved(tmp_path, with_column("f_pbe", "energy_pbe=1"))
    with pytest.raises(mb.MolbatchError, match=r"'energy_pb'.*energy_pbe.*f_pbe"):
        mb.read(path, energy_key="energy_pb")
    batch, report = reported(path)
    assert "energy" not in batch and "'energy_pbe'" in report.notes[0]


@pytest.mark.parametrize(
    ("column", "options"), [("gradients", {}), ("forces", {"gradient_key": "forces"})]
)
def test_gradients_change_sign(tmp_path, column, options):
    batch = packed(saved(tmp_path, with_column(column)), **options)
    assert batch["atoms", "forces"].tolist() == [[-1, -2, -3]]


def test_forces_in_the_comment_line_get_their_level(tmp_path):
    batch = packed(saved(tmp_path, frame('forces="1 2 3 4 5 6"')))
    assert batch["atoms", "forces"].tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ("", {"energy_unit": "Hartree", "length_unit": "bohr"}),
        ("energy_unit=Ha length_unit=Bohr", {}),
        ("energy_unit=Ha length_unit=Bohr", {"energy_unit": "kcal/mol"}),
        (r'units="_JSON {\"energy\": \"hartree\", \"positions\": \"bohr\"}"', {}),
        ("units=au", {}),
    ],
)
def test_units_are_converted_once(tmp_path, keys, options):
    text = with_column("forces", f'{CUBE} energy=2 stress="1e-3 0 0 0 0 0" {keys}')
    batch, report = reported(saved(tmp_path, text), **options)
    assert batch["energy"].item() == pytest.approx(2 * units.Hartree)
    assert batch["atoms", "positions"][0, 2] == pytest.approx(units.Bohr)
    assert batch["cell"][0, 0, 0] == pytest.approx(2 * units.Bohr)
    assert batch["atoms", "forces"][0, 0] == pytest.approx(units.Hartree / units.Bohr)
    assert batch["stress"][0, 0, 0] == pytest.approx(1e-3 * units.Hartree / units.Bohr**3)
    assert batch.meta.units["atoms", "forces"] == "eV/Å"
    assert bool(report.cautions) == (options.get("energy_unit") == "kcal/mol")
    mb.write(tmp_path / "again.xyz", batch)
    assert mb.equal(packed(tmp_path / "again.xyz"), batch)


def test_each_frame_has_its_own_units(tmp_path):
    text = (frame("energy=1 energy_unit=kcal/mol") + labelled(1.0)) * 2
    assert packed(saved(tmp_path, text))["energy"].tolist() == pytest.approx([KCAL, 1, KCAL, 1])


@pytest.mark.parametrize(
    ("text", "factor"),
    [
        ("kcal mol-1", KCAL),
        ("kcal/mol/Ang", KCAL),
        ("kilojoule_per_mole/nanometer", units.kJ / units.mol / 10),
        ("eV/Å³", 1),
        ("elementary_charge*bohr^2", units.Bohr**2),
    ],
)
def test_spellings_of_units(text, factor):
    assert factor_of(text) == pytest.approx(factor)


STRESS = np.array([[1, 6, 5], [6, 2, 4], [5, 4, 3.0]])


@pytest.mark.parametrize(
    ("keys", "options", "factor"),
    [
        ('stress="1 2 3 4 5 6"', {}, 1),
        ('stress="1 6 5 6 2 4 5 4 3"', {"stress_unit": "GPa"}, units.GPa),
        ('stress="1 2 3 4 5 6" stress_unit=kbar', {}, units.GPa / 10),
        ('virial="1 2 3 4 5 6"', {}, -1 / 8),
        ('w="1 2 3 4 5 6"', {"virial_key": "w", "energy_unit": "meV"}, -1e-3 / 8),
        ('stress="1 2 3 4 5 6" virial="-8 -16 -24 -32 -40 -48"', {}, 1),
    ],
)
def test_stress_and_virials(tmp_path, keys, options, factor):
    batch = packed(saved(tmp_path, frame(f"{CUBE} {keys}")), **options)
    np.testing.assert_allclose(batch["stress"][0], STRESS * factor)


def test_a_virial_that_contradicts_the_stress_needs_a_choice(tmp_path):
    with pytest.raises(mb.MolbatchError, match="virial_key"):
        mb.read(saved(tmp_path, frame(f'{CUBE} stress="1 2 3 4 5 6" virial="8 16 24 32 40 48"')))


def test_stress_exists_only_in_periodic_frames(tmp_path):
    text = frame(f'{CUBE} stress="1 2 3 4 5 6"') + frame(f'{CUBE} pbc="F F F" stress="1 2 3 4 5 6"')
    batch, report = reported(saved(tmp_path, text))
    assert batch.present("stress").tolist() == [True, False]
    assert "periodic" in report.cautions[0]


def test_spin_is_the_multiplicity_unless_some_frame_shows_otherwise(tmp_path):
    assert packed(saved(tmp_path, frame("spin=1") + frame("spin=3")))["multiplicity"].tolist() == [
        1,
        3,
    ]
    assert "multiplicity" not in packed(saved(tmp_path, frame("spin=2") + frame("spin=0")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"energy_keys": "e"}, "Did you mean energy_key"),
        ({"energy_unit": "bohr"}, "must be an energy"),
        ({"on_error": "ignore"}, "raise"),
        ({"format": "nonsense"}, "no format"),
        ({"forces_key": "a", "gradient_key": "b"}, "only one"),
    ],
)
def test_wrong_options(tmp_path, options, message):
    with pytest.raises(mb.MolbatchError, match=message):
        mb.read(saved(tmp_path, frame()), **options)


@pytest.mark.parametrize(
    "keys",
    [
        "energy-unit=kcal/mol force-unit=kcal/(mol*A)",
        'energyUnit="kcal mol^-1" units_forces="kcal/Å/mol"',
        '"Energy Units"=kilocalories_per_mole forces_unit=kcal/mol-Angstrom',
        "e_unit=kcal/mol unit_cell=conventional box_units=lattice",
    ],
)
def test_units_in_other_spellings(tmp_path, keys):
    batch, report = reported(saved(tmp_path, with_column("forces", f"energy=2 {keys}")))
    assert batch["energy"].item() == pytest.approx(2 * units.kcal / units.mol)
    assert batch["atoms", "forces"][0, 0] == pytest.approx(units.kcal / units.mol)
    assert not report.cautions


def test_a_unit_that_ends_the_key(tmp_path):
    batch = packed(saved(tmp_path, frame("E_hartree=2")), energy_key="E_hartree")
    assert batch["energy"].item() == pytest.approx(2 * units.Hartree)


def test_absurd_stress_is_named_until_its_unit_is_given(tmp_path):
    path = saved(tmp_path, frame(f'{CUBE} stress="5000 5000 5000 0 0 0"'))
    with pytest.warns(mb.MolbatchWarning, match="stress_unit"):
        assert "huge_stress" in [finding.check for finding in mb.inspect(path).findings]
    batch, report = reported(path, stress_unit="bar", stress_sign=-1)
    assert batch["stress"][0, 0, 0] == pytest.approx(-5000 * units.bar) and not report.cautions
    with pytest.raises(mb.MolbatchError, match="1 or -1"):
        mb.read(path, stress_sign=2)
