import json

import ase.build
import ase.io
import numpy as np
import pytest
import torch
from ase import units
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from store_support import molecules
from typer.testing import CliRunner

import molbatch as mb
from molbatch.cli import app

FORCES, POSITIONS = ("atoms", "forces"), ("atoms", "positions")


def frames(periodic=False, count=24):
    """Rattled structures, moved about, with EMT's labels."""
    rng, result = np.random.default_rng(0), []
    for _ in range(count):
        atoms = ase.build.bulk("Cu", cubic=True) if periodic else ase.build.molecule("CH3OH")
        atoms.rattle(0.03, rng=rng)
        if periodic:
            atoms.wrap()
        else:
            atoms.rotate(rng.uniform(0, 360), rng.normal(size=3))
            atoms.translate(rng.normal(size=3))
        emt = EMT()
        labels = {"energy": emt.get_potential_energy(atoms), "forces": emt.get_forces(atoms)}
        atoms.calc = SinglePointCalculator(atoms, **labels)
        result.append(atoms)
    return result


@pytest.fixture(scope="module")
def clean():
    return {periodic: mb.pack(mb.stack(frames(periodic))) for periodic in (False, True)}


def faults(data, against=None, **options):
    return {one.check: one.frames for one in mb.inspect(data, against, **options).findings}


def scaled(batch, key, factor, chosen=slice(None)):
    batch, factors = batch.clone(), torch.ones(len(batch), dtype=torch.float64)
    factors[chosen] = factor
    batch[key] *= factors[batch["atoms", "batch"]].unsqueeze(1) if key[0] == "atoms" else factors
    return batch


def test_the_overview_counts_only_what_is_there():
    batch = molecules(30)
    result = mb.inspect(batch)
    fields = {one.key: one for one in result.fields}
    forces = batch[FORCES][~batch[FORCES].isnan()]
    assert (fields[FORCES].min, fields[FORCES].max) == (forces.min(), forces.max())
    assert (fields[FORCES].level, fields[FORCES].present) == ("atoms", 20)
    assert result.elements["C"] == (batch["atoms", "numbers"] == 6).sum()
    assert result.levels["atoms"] == {"total": batch.rows(), "min": 1, "max": 6}
    assert "nan" not in faults(batch) and faults(batch[:0]) == {}


@pytest.mark.parametrize("periodic", [False, True])
def test_signs_and_units_of_forces(clean, periodic):
    batch = clean[periodic]
    assert faults(batch) == {}
    flipped = faults(scaled(batch, FORCES, -1))
    assert flipped.keys() == {"force_sign"} and len(flipped["force_sign"]) > 15
    (finding,) = mb.inspect(scaled(batch, "energy", 1 / units.Hartree)).findings
    assert finding.check == "force_unit" and "energies look like hartree" in finding.message


def test_one_flipped_source_among_good_ones_is_named(clean):
    found = faults(mb.cat([clean[False], scaled(clean[True][:14], FORCES, -1)]))
    assert min(found["force_sign"]) >= 24


@pytest.mark.parametrize(
    ("key", "factor", "check"),
    [
        ("energy", torch.nan, "nan"),
        (POSITIONS, torch.inf, "nan"),
        (FORCES, 100, "huge_forces"),
        (FORCES, 0, "zero_forces"),
        (POSITIONS, 0.3, "overlap"),
        (POSITIONS, 1 / units.Bohr, "length_unit"),
        ("energy", units.mol / units.kJ, "energy_unit"),
    ],
)
def test_the_frames_at_fault_are_named(clean, key, factor, check):
    batch = scaled(clean[False], "energy", 1)
    batch["energy"] -= 3150  # About methanol's total energy.
    assert faults(scaled(batch, key, factor, [3, 17])) == {check: [3, 17]}


def test_all_electron_energies_in_hartree():
    water = ase.build.molecule("H2O")
    for energy, expected in (
        (-76.4, {"energy_unit": [0]}),
        (-76.4 * units.Hartree, {}),
        (-14.2, {}),
    ):
        water.calc = SinglePointCalculator(water, energy=energy)
        assert faults([water]) == expected


def test_cells():
    across = ase.Atoms("Cu2", [[0.1, 0, 0], [4.9, 0, 0]], cell=[5, 5, 5], pbc=True)
    apart = ase.Atoms("Cu2", across.positions, cell=[5, 5, 5], pbc=[False, True, True])
    flat = ase.Atoms("Cu", cell=[3, 3, 0], pbc=True)
    found = faults([apart, across, flat, ase.Atoms("X"), ase.build.bulk("Si")])
    assert found == {"overlap": [1], "cell": [2], "element": [3]}
    silicon, argon = ase.build.bulk("Si", a=5.43 / units.Bohr), ase.build.bulk("Ar")
    assert faults([silicon]) == {"length_unit": [0]} and faults([argon]) == {}


@pytest.mark.parametrize("periodic", [False, True])
def test_duplicates_are_found_however_they_are_placed(periodic):
    originals = frames(periodic, 8)
    copy = originals[5][np.random.default_rng(0).permutation(len(originals[5]))]
    copy.rotate(70, [1, 2, 3], rotate_cell=True)
    copy.translate([1, 5, 2])
    copy.wrap()
    copy.positions = copy.positions.round(5)
    ion, nudged = copy.copy(), copy.copy()
    ion.info["charge"] = 1
    nudged.positions[0] += 0.005
    (finding,) = mb.inspect([*originals, ion, copy, nudged, copy]).findings
    assert (finding.check, finding.frames, finding.same_as) == ("duplicate", [9, 11], [5, 5])
    (finding,) = mb.inspect([nudged, copy], against=originals).findings
    assert (finding.check, finding.frames, finding.same_as) == ("shared", [1], [5])


def test_the_command(tmp_path):
    atoms = frames(count=3)
    atoms[0].info["[red]\x1bnote"] = 1.5
    ase.io.write(path := str(tmp_path / "a.xyz"), [*atoms, atoms[1]])
    text = CliRunner().invoke(app, ["inspect", path])
    assert text.exit_code == 0 and "duplicate: 1 frame (3 = 1)" in text.stdout
    assert "\x1b" not in text.stdout
    result = CliRunner().invoke(app, ["inspect", path, "--against", path, "--json", "--strict"])
    saved = json.loads(result.stdout)
    assert result.exit_code == 3 and saved["elements"] == {"H": 16, "C": 4, "O": 4}
    assert saved["findings"][1]["frames"] == [0, 1, 2, 3]


def test_the_sign_in_s66x8(public_data):
    path = public_data / "sets/s66x8/s66x8_wb97x6-31gd.h5"
    assert faults(path).keys() == {"force_sign"}
    assert faults(path, gradient_key="forces") == {}


def test_no_false_alarm_on_acac(public_data):
    data = mb.Dataset(public_data / "sets/acac")
    assert faults(data) == {}
    hot = mb.Dataset(public_data / "sets/acac/test_MD_600K.xyz")
    assert faults(hot.map(lambda batch: {FORCES: -batch[FORCES]})).keys() == {"force_sign"}


def test_the_zero_forces_of_iso17(public_data):
    assert len(faults(public_data / "formats/ase/schnetpack_iso17.db")["zero_forces"]) > 10
