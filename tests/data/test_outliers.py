import ase
import ase.build
import numpy as np
import pytest
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

import molbatch as mb
from molbatch.data.audit.outliers import find_outliers
from molbatch.ragged import as_keys

ATOMS = {1: -13.6, 6: -1029.0, 7: -1484.0, 8: -2041.0}
NAMES = ["CH3OH", "CH3CH2OH", "H2O", "CH4", "C2H6", "H2CO", "CH3CHO", "NH3", "H3CNH2", "CH3CN"]


def label(atoms, change=0.0):
    """EMT's labels, on top of all-electron energies."""
    energy = EMT().get_potential_energy(atoms) + sum(ATOMS[z] for z in atoms.numbers) + change
    atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=EMT().get_forces(atoms))
    return atoms


def shaken(name, seed, change=0.0):
    atoms = ase.build.molecule(name)
    atoms.rattle(0.02, seed=seed)
    return label(atoms, change)


@pytest.fixture(scope="module")
def clean():
    return [shaken(name, seed) for seed in range(6) for name in NAMES]


def outliers(data, **options):
    findings = mb.inspect(data, **options).findings
    return [finding.frames for finding in findings if finding.check == "outlier"]


def test_a_failed_job_that_is_the_only_one_of_its_formula_is_named(clean):
    failed, shifted = shaken("C6H6", 0), shaken("CH3CH2OH", 9, change=20.0)
    assert outliers([*clean, failed]) == []
    failed.calc.results["energy"] = 0.0
    assert outliers([shifted, *clean, failed]) == [[0, 61]]


def test_zeros_are_named_however_many_there_are_unless_energies_are_relative(clean):
    batch = mb.pack(mb.stack(clean))
    relative = batch[::10].clone()
    relative["energy"] -= relative["energy"].min()
    batch["energy"][::2] = 0
    assert outliers(batch) == [list(range(0, 60, 2))] and outliers(relative) == []


def test_true_labels_of_unusual_structures_are_not_outliers(clean):
    torn, squeezed, ion = shaken("CH3OH", 7), shaken("CH3OH", 8), shaken("H2O", 7, change=12.6)
    torn.positions *= 4
    squeezed.set_distance(0, 1, 0.4)
    ion.info["charge"] = 1
    dimers = [label(ase.Atoms("CO", [[0, 0, 0], [r, 0, 0]])) for r in (0.4, 0.7, 6.0)]
    for unusual in ([label(torn)], [label(squeezed)], [ion], dimers, [label(ase.Atoms("O"))]):
        assert outliers([*clean, *unusual]) == []


def test_a_long_tail_of_a_property_is_not_wild_and_a_slip_is(clean):
    batch, rng = mb.pack(mb.stack(clean)), np.random.default_rng(0)
    batch["potency"] = rng.lognormal(0, 1.5, len(batch))
    batch["atoms", "shift"] = batch["atoms", "numbers"].numpy() * 100.0 + rng.normal(
        size=batch.rows()
    )
    assert outliers(batch) == []
    batch["potency"][4] = 1e5
    batch["atoms", "shift"][batch["atoms", "batch"] == 9] = 0
    assert sorted(outliers(batch)) == [[4], [9]]


def test_frames_outside_the_sample_are_judged_too(clean, monkeypatch):
    monkeypatch.setattr("molbatch.data.audit.outliers._SAMPLED_FRAMES", 25)
    monkeypatch.setattr("molbatch.data.audit.outliers._ATOMS_A_CHUNK", 50)
    batch = mb.pack(mb.stack(clean))
    batch["energy"][[3, 31, 58]] += 500
    assert outliers(batch) == [[3, 31, 58]]


@pytest.mark.parametrize("name", ["ethanol_methanol", "silicon", "mad", "ions", "ion_pairs"])
def test_no_false_alarm_on_public_data(public_data, name):
    data = mb.Dataset(public_data / "sets" / name)
    found = find_outliers(data, as_keys(data.keys())).values()
    assert found and not any(len(one.wrong) + len(one.extreme) for one in found)
