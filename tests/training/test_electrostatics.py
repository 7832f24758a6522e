"""Models with learnt charges: what they are trained to, and how far-apart molecules behave."""

import copy
import json
import tomllib
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.singlepoint import SinglePointCalculator
from stand_in import stand_in
from training_support import TINY, frames, same_weights, train

import molbatch as mb
from molbatch.nn.electrostatics import planning
from molbatch.training import charge_fit

COULOMB = units.Hartree * units.Bohr
HYDRONIUM = [[0, 0, 0.1], [0.94, 0, -0.2], [-0.47, 0.81, -0.2], [-0.47, -0.81, -0.2]]
PARTS = {
    "water": (molecule("H2O"), 0),
    "methanol": (molecule("CH3OH"), 0),
    "hydronium": (Atoms("OH3", HYDRONIUM), 1),
    "hydroxide": (molecule("OH"), -1),
    "sodium": (Atoms("Na"), 1),
    "chloride": (Atoms("Cl"), -1),
}


def joined(*names, gap=20.0, seed=0):
    """Molecules in a row, labelled with the energy of point charges at their first atoms."""
    rng, atoms = np.random.default_rng(seed), Atoms()
    for place, name in enumerate(names):
        part = PARTS[name][0].copy()
        part.positions += [place * gap, 0, 0] - part.positions[0]
        atoms += part
    atoms.rattle(0.02 * bool(seed), rng=rng)
    charges = [PARTS[name][1] for name in names]
    atoms.info["charge"] = sum(charges)
    energy = COULOMB * np.prod(charges) / gap if len(names) == 2 else 0.0
    atoms.calc = SinglePointCalculator(atoms, energy=energy, dipole=rng.normal(0, 0.3, 3))
    return atoms


def ask(model, *structures):
    with torch.no_grad():
        return model(mb.pack(mb.stack(list(structures))))


@pytest.fixture(scope="module")
def ionic():
    """It has seen each molecule alone, apart from sodium and chloride, which were together."""
    alone = [joined(name, seed=seed) for name in list(PARTS)[:4] for seed in (1, 2)]
    data = [*alone, joined("sodium", "chloride", gap=8.0)]
    return train(data, None, validation_size=0, steps=5).double()


@pytest.fixture
def quick_fit(monkeypatch):
    """Cut the fit of the formal charges short, for tests that do not look at those."""
    monkeypatch.setattr(charge_fit, "_STEPS", 20)
    monkeypatch.setattr(charge_fit, "_BATCHES", 1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The model gives .* in place of")
        yield


@pytest.mark.usefixtures("quick_fit")
def test_charged_frames_turn_it_on_and_the_setting_decides_otherwise(ionic, tmp_path):
    assert ("atoms", "charges") in ask(ionic, joined("water"))
    assert ("atoms", "charges") not in ask(train(frames(6), None), joined("water"))
    charged = [joined("water"), joined("hydronium")]
    off = train(charged, None, validation_size=0, electrostatics=False)
    assert ("atoms", "charges") not in ask(off, joined("water"))
    off.save(tmp_path / "off.safetensors")
    grown = train(
        charged, None, tmp_path / "off.safetensors", validation_size=0, electrostatics=True
    )
    assert float(ask(grown, joined("hydronium"))["atoms", "charges"].sum()) == pytest.approx(1)
    repelling = train(charged, None, grown, validation_size=0, zbl=True)
    assert [type(term).__name__ for term in repelling.terms] == ["Coulomb", "ZBL"]


@pytest.mark.usefixtures("quick_fit")
def test_ions_that_are_seen_apart_get_a_longer_cutoff_unless_one_is_given():
    def cutoff(gaps, **settings):
        data = mb.stack([joined("hydronium", "water", gap=gap) for gap in gaps])
        sizes = {"features": 2, "layers": 1, "steps": 1, "validation_size": 0}
        return mb.train(data, None, progress=False, **sizes, **settings).cutoff

    assert cutoff([3, 4, 7.5, 12]) == 7 and cutoff([3, 7.5, 10.5]) == 10
    assert (
        cutoff([3, 4, 12]) == cutoff([3, 7], cutoff=5) == cutoff([3, 7], electrostatics=False) == 5
    )


def test_each_far_molecule_keeps_its_own_charge(ionic):
    out = ask(ionic, joined("hydronium", "water", "chloride", "sodium", "hydroxide", "methanol"))
    parts = out["atoms", "charges"].split([4, 3, 1, 1, 2, 6])
    assert [float(part.sum()) for part in parts] == pytest.approx([1, 0, -1, 1, -1, 0], abs=0.005)
    assert abs(parts[1].sum()) < 1e-4
    assert parts[1][0] < -0.3  # Oxygen is the negative end.


def far_charges(model, *parts):
    """Return the charge of each of some structures, when they lie about 100 Å apart."""
    atoms = Atoms(info={"charge": sum(part.info.get("charge", 0) for part in parts)})
    for place, part in enumerate(parts):
        atoms += Atoms(part.numbers, part.positions + 60 * place)
    charges = mb.pack(mb.predict(model, [atoms]))["atoms", "predicted_charges"]
    return [float(rows.sum()) for rows in charges.split([len(part) for part in parts])]


@pytest.mark.parametrize("name", ["CH3COOH", "CH3OCH3", "CO2", "H2CO", "C6H6", "H2O2", "CH3Cl"])
def test_a_neutral_molecule_that_training_never_saw_takes_no_charge_from_an_ion(ionic, name):
    found = far_charges(ionic, molecule(name), joined("hydroxide"))
    assert found == pytest.approx([0, -1], abs=0.01)


def test_a_short_hydrogen_bond_moves_no_charge_to_a_distant_ion(ionic):
    hydrated = molecule("H2O")
    bond = hydrated.positions[1] - hydrated.positions[0]
    hydrated += Atoms("Cl", [hydrated.positions[1] + 1.8 * bond / np.linalg.norm(bond)])
    hydrated.info["charge"] = -1
    assert far_charges(ionic, hydrated, joined("sodium")) == pytest.approx([-1, 1], abs=0.03)


def test_prediction_says_when_far_parts_share_a_charge_that_it_cannot_place(ionic):
    methyl = Atoms("CH3", molecule("CH3").positions, info={"charge": 1})
    with pytest.warns(mb.MolbatchWarning, match="the one with atom 0 gets a charge of"):
        far_charges(ionic, methyl, joined("water"))
    with warnings.catch_warnings(record=True, action="always") as caught:
        far_charges(ionic, joined("hydronium"), joined("water"), joined("chloride"))
    assert not any("gets a charge" in str(notice.message) for notice in caught)


def test_a_bond_that_breaks_into_radicals_ends_at_the_isolated_atoms():
    def dimer(distance):
        energy = 4 * (1 - np.exp(-2 * (distance - 1.3))) ** 2 - 4
        return Atoms("HCl", [[0, 0, 0], [distance, 0, 0]], info={"energy": energy})

    settings = {"electrostatics": True, "reference_energies": {1: 0, 17: 0}, "validation_size": 0}
    model = train([*map(dimer, np.linspace(1, 4.9, 20))], None, **settings)
    assert ask(model, dimer(10), dimer(1000))["energy"].tolist() == pytest.approx([0, 0], abs=1e-6)


def test_a_trained_model_gains_electrostatics_gently_and_cannot_lose_it():
    data = frames(12)
    plain = train(data, None, validation_size=0)
    settings = {"validation_size": 0, "steps": 1, "learning_rate": 1e-12}
    grown = train(data, None, copy.deepcopy(plain), electrostatics=True, **settings)
    before, after = (ask(model, *data)["atoms", "forces"] for model in (plain, grown))
    assert 0 < (after - before).abs().max() < 0.1
    with pytest.raises(mb.MolbatchError, match="cannot lose its electrostatics"):
        train(data, None, grown, electrostatics=False, **settings)


def test_ions_that_were_never_seen_together_have_the_energy_of_their_field(ionic):
    names = "hydronium", "hydroxide"
    pair, *alone = ask(ionic, joined(*names, gap=50), *map(joined, names))["energy"].tolist()
    assert pair - sum(alone) == pytest.approx(-COULOMB / 50, abs=0.02)


def test_fine_tuning_keeps_the_ions_that_the_new_frames_lack(ionic):
    def totals(data, *names):
        model = train(data, None, copy.deepcopy(ionic), validation_size=0, steps=1)
        far = ask(model, joined(*names))["atoms", "charges"]
        return [float(part.sum()) for part in far.split([len(PARTS[name][0]) for name in names])]

    found = totals([joined("water", seed=1)], "sodium", "chloride", "hydronium", "hydroxide")
    assert found == pytest.approx([1, -1, 1, -1], abs=0.02)
    methoxide = joined("methanol")[[0, 1, 2, 4, 5]]
    methoxide.info = {"charge": -1, "energy": 0.0}
    with pytest.warns(mb.MolbatchWarning, match="may forget"):
        assert totals([methoxide], "sodium", "chloride") == pytest.approx([1, -1], abs=0.02)


def test_a_distant_ion_acts_through_its_field_alone(ionic):
    pair = joined("water", "hydronium")
    both, alone = ask(ionic, pair), ask(ionic, joined("water"))
    charges = both["atoms", "charges"].numpy()
    vectors = pair.positions[:3, None] - pair.positions[3:]
    field = (charges[3:, None] * vectors / np.linalg.norm(vectors, axis=2)[..., None] ** 3).sum(1)
    change = (both["atoms", "forces"][:3] - alone["atoms", "forces"]).numpy()
    assert np.abs(change).max() < 0.05
    # The charges' own slopes add forces within the molecule, which cancel.
    assert change.sum(0) == pytest.approx(COULOMB * charges[:3] @ field, abs=1e-7)


def test_two_ions_attract_as_coulomb_says_beyond_their_training(ionic):
    energies = ask(ionic, *(joined("sodium", "chloride", gap=gap) for gap in (12.0, 24.0)))[
        "energy"
    ]
    assert float(energies.diff()) == pytest.approx(COULOMB / 24, rel=0.02)


@pytest.mark.parametrize("electrostatics", [False, True])
@pytest.mark.parametrize("name", ["moments", "schnet"])
def test_far_neutral_molecules_keep_the_sum_of_their_dipoles(name, electrostatics):
    data = mb.stack([joined(part, seed=seed) for part in ("water", "methanol") for seed in (1, 2)])
    settings = {"targets": "dipole", "electrostatics": electrostatics, "validation_size": 0}
    model = mb.train(data, None, name, steps=3, **TINY, **settings)
    dipoles = ask(model, joined("water"), joined("methanol"), joined("water", "methanol", gap=100))
    first, second, both = dipoles["dipole"]
    assert first.norm() > 0.002
    assert both.tolist() == pytest.approx((first + second).tolist(), abs=1e-4)


def test_the_dipole_is_that_of_the_charges_and_the_calculator_gives_both(ionic):
    atoms = joined("hydronium", "water", gap=3.0)
    atoms.calc = mb.Calculator(ionic)
    assert atoms.get_charges().sum() == pytest.approx(1, abs=1e-12)
    assert atoms.get_dipole_moment() == pytest.approx(atoms.get_charges() @ atoms.positions)
    predicted = mb.pack(mb.predict(ionic, [atoms, bulk("NaCl", "rocksalt", a=5.6)]))
    assert mb.present(predicted, "predicted_dipole").tolist() == [True, False]
    assert predicted.meta.units["atoms", "predicted_charges"] == "e"


def test_symmetries_forces_and_stress_of_molecules_crystals_and_slabs(ionic):
    assert {"forces", "stress", "supercell", "rotation"} <= set(mb.nn.check_model(ionic))


def test_the_padded_form_gives_the_same(ionic):
    model = mb.nn.SchNet([1, 8], 3.0, features=4, layers=1, charge=True, electrostatics=True)
    structures = joined("hydronium", "water", gap=2.7), joined("hydroxide")
    packed, model.form = ask(model, *structures), "padded"
    padded = ask(model, *structures)["atoms", "forces"]
    torch.testing.assert_close(padded, packed["atoms", "forces"], atol=1e-5, rtol=1e-5)


def mixed_batch():
    crystal = bulk("NaCl", "rocksalt", a=5.6, cubic=True)
    crystal.rattle(0.1, seed=1)
    slab = crystal.copy()
    slab.pbc, crystal.info["charge"] = (True, False, True), 1
    return crystal, slab, joined("hydronium", "water", gap=3.0)


def test_a_mesh_gives_the_same_forces_and_stress(ionic, monkeypatch):
    exact = ask(ionic, *mixed_batch())
    monkeypatch.setattr(planning, "_prefers_mesh", lambda exact, _: exact > 0)
    meshed = ask(ionic, *mixed_batch())
    for key, tolerance in (("energy", 2e-3), (("atoms", "forces"), 2e-3), ("stress", 5e-5)):
        assert not torch.equal(meshed[key], exact[key])
        torch.testing.assert_close(meshed[key], exact[key], atol=tolerance, rtol=0, equal_nan=True)


@pytest.mark.filterwarnings("error::molbatch.MolbatchWarning")
def test_it_traces_into_one_graph(ionic, monkeypatch):
    monkeypatch.setattr(planning, "_prefers_mesh", lambda exact, _: exact > 2500)
    model, graphs = mb.nn.SchNet([1, 8, 11, 17], 3.0, 2, 1, charge=True, electrostatics=True), []
    expected = ask(model, *mixed_batch())["energy"]
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    torch.testing.assert_close(ask(model, *mixed_batch())["energy"], expected, atol=1e-4, rtol=0)
    assert len(graphs) == 1


@pytest.mark.usefixtures("quick_fit")
def test_it_trains_and_moves_atoms_on_a_device():
    with stand_in() as gpu:
        data = [joined("water"), joined("hydronium"), joined("sodium", "chloride", gap=4.0)]
        model = train(data, None, validation_size=0, device=gpu.device)
        there = mb.pack(mb.dynamics(model, mb.stack(mixed_batch()), 3))["atoms", "positions"].cpu()
        here = mb.pack(mb.dynamics(model.cpu(), mb.stack(mixed_batch()), 3))["atoms", "positions"]
    torch.testing.assert_close(there, here, atol=1e-5, rtol=0)


@pytest.mark.usefixtures("quick_fit")
def test_a_run_resumes_exactly(tmp_path):
    data = [joined(name, seed=seed) for name in ("water", "hydronium") for seed in (1, 2, 3)]
    settings = {"steps": 4, "validate_every": 2, "validation_size": 0}
    whole = train(data, None, **settings)

    def interrupt(_):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        train(data, tmp_path, callback=interrupt, **settings)
    assert same_weights(train(data, tmp_path, resume=True), whole)


def test_a_cell_too_large_to_sum_is_refused(ionic):
    atoms = Atoms("OH3", HYDRONIUM, cell=[5000] * 3, pbc=True)
    with pytest.raises(mb.MolbatchError, match=r"Structure 1 .*too much space"):
        ask(ionic, joined("water"), atoms)


def test_the_stress_of_a_long_wire_is_the_slope_of_its_energy(ionic):
    def stretched(strain):
        atoms = Atoms("NaCl", [[0, 0, 0], [1, 2, 9]], cell=[9, 9, 60], pbc=(False, False, True))
        atoms.set_cell(atoms.cell * [1, 1, 1 + strain], scale_atoms=True)
        return atoms

    out = ask(ionic, *map(stretched, (-1e-4, 0, 1e-4)))
    slope = float(out["energy"][2] - out["energy"][0]) / 2e-4
    assert float(out["stress"][1, 2, 2]) * 9 * 9 * 60 == pytest.approx(slope, rel=1e-5)


@pytest.mark.usefixtures("quick_fit")
def test_the_weight_of_the_energy_follows_the_data(tmp_path):
    def chosen(step, **settings):
        data = frames(12)
        data = [
            m | {"charge": k % 2, "energy": m["energy"] + step * (k % 2)}
            for k, m in enumerate(data)
        ]
        train(data, tmp_path, validation_size=0, overwrite=True, **settings)
        return tomllib.loads((tmp_path / "settings.toml").read_text())["energy_weight"]

    assert chosen(0.0) < chosen(30.0) <= 30
    assert chosen(30.0, energy_weight=1) == 1


def test_a_kept_file_gives_the_answers_that_it_always_did():
    kept = Path(__file__).parents[1] / "nn/files"
    squeezed = joined("water", "water", gap=0.8)
    structures = *mixed_batch(), squeezed, Atoms("H2", [[0, 0, 0], [2.0, 0, 0]])
    out = ask(mb.load_model(kept / "charges-v2.safetensors"), *structures)
    expected = json.loads((kept / "answers-charges-v2.json").read_text())
    assert out["energy"].tolist() == pytest.approx(expected, rel=1e-5, abs=1e-4)


def test_training_says_when_it_cannot_give_an_ion_its_charge(monkeypatch):
    monkeypatch.setattr(charge_fit, "_STEPS", 1)
    with pytest.warns(mb.MolbatchWarning, match=r"gives H3O a charge of 0.00 e in place of 1"):
        train([joined("water"), joined("hydronium")], None, validation_size=0)
