"""Trained models away from their data: the wall, lone atoms, and the notices."""

import copy
import itertools
import warnings

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule
from training_support import REFERENCES, frames, lone_atom, tiny_model, train

import molbatch as mb
from molbatch.nn.domain import domain_of

ELEMENTS = (1, 6, 8)


def energies(model, structures):
    with torch.no_grad():
        return model(mb.pack(mb.stack(list(structures))), forces=False)["energy"].numpy()


def dimers(numbers, distances):
    return [Atoms(numbers, [[0, 0, 0], [distance, 0, 0]]) for distance in distances]


def shortest_in(molecules, pair):
    found = [np.inf]
    for atoms in mb.to_ase(mb.stack(molecules)):
        distances = atoms.get_all_distances() + np.diag([np.inf] * len(atoms))
        found += distances[atoms.numbers == pair[0]][:, atoms.numbers == pair[1]].flatten().tolist()
    return min(found)


@pytest.fixture(scope="module")
def model():
    lone = [lone_atom(number, REFERENCES[number] + 3.0) for number in ELEMENTS]
    return train(frames(120) + lone, None, validation_size=0, steps=10).double()


@pytest.mark.parametrize("pair", [*itertools.combinations_with_replacement(ELEMENTS, 2)])
def test_below_the_shortest_distance_the_energy_only_rises(model, pair):
    shortest = shortest_in(frames(120), pair)
    assert domain_of(model).shortest[*map(ELEMENTS.index, pair)] == pytest.approx(shortest, 1e-5)
    *curve, apart = energies(model, dimers(pair, [*np.linspace(0.05, 0.75 * shortest, 60), 50]))
    assert (np.diff(curve) < 0).all()
    assert energies(model, dimers(pair, [0.25]))[0] > apart + 5


def test_the_wall_changes_nothing_on_frames_like_those_seen():
    walled, bare = (train(frames(120), None, wall=wall) for wall in (True, False))
    unseen = frames(30, seed=5)
    assert (energies(walled, unseen) == energies(bare, unseen)).all()
    close = dimers((1, 1), [0.25])
    assert energies(walled, close) > energies(bare, close) + 5


def test_a_squeezed_crystal_costs_ever_more_however_wild_the_network():
    model = train(frames(8, elements=(14,), periodic=True), None, layers=2).double()
    with torch.no_grad():
        model.readout.heads[0][2].weight.mul_(5)
    crystals = [bulk("Si", "fcc", a=a) for a in np.linspace(1.7, 0.9, 12)]
    for _ in range(2):  # With either sign.
        model.readout.heads[0][2].weight.data.neg_()
        assert (np.diff(energies(model, crystals)) > 0).all()


def test_a_lone_atom_has_its_reference_and_dimers_go_smoothly_to_that(model):
    lone = energies(model, [Atoms([number]) for number in ELEMENTS])
    assert lone == pytest.approx([REFERENCES[number] + 3.0 for number in ELEMENTS], abs=1e-9)
    tail = energies(model, dimers((6, 8), [2.0, 2.9, 2.99, 3.01])) - lone[1] - lone[2]
    assert abs(tail[0]) > 0.1 > 1e-2 > abs(tail[1]) > 1e-7 > abs(tail[2])
    assert abs(tail[3]) < 1e-11


def test_given_references_hold_for_lone_atoms_but_not_for_lone_ions():
    charged = [molecule | {"charge": place % 2} for place, molecule in enumerate(frames(8))]
    for electrostatics in (True, False):
        model = train(charged, None, reference_energies=REFERENCES, electrostatics=electrostatics)
        atom, ion = energies(model, [Atoms("O", info={"charge": charge}) for charge in (0, 1)])
        assert atom == pytest.approx(REFERENCES[8], abs=1e-9)
        assert abs(ion - atom) > 1e-3


def test_forces_and_stress_stay_exact_in_the_wall():
    squeezed = train(frames(8), None, reference_energies=REFERENCES)
    domain_of(squeezed).starts.fill_(1.5)
    domain_of(squeezed).packing_start.fill_(0.01)
    domain_of(squeezed).loneliest.fill_(0.5)
    assert {"forces", "stress", "cutoff"} <= set(mb.nn.check_model(squeezed))


def test_the_domain_goes_with_files_state_dicts_and_new_elements(model, tmp_path):
    probes = [*dimers((1, 8), [0.4, 2.5]), Atoms("C")]
    model.save(tmp_path / "model.safetensors")
    fresh = mb.nn.Moments(**model.settings).double()
    blank = {name: tensor.clone() for name, tensor in fresh.state_dict().items()}
    fresh.load_state_dict(model.state_dict())
    for other in mb.load_model(tmp_path), fresh, model.with_elements(["N"]):
        assert energies(other, probes) == pytest.approx(energies(model, probes), abs=1e-9)
    fresh.load_state_dict(blank)
    assert domain_of(fresh) is None


def test_fine_tuning_only_widens_the_domain(model, tmp_path):
    model.save(tmp_path / "model.safetensors")
    data = frames(6, seed=3)
    data[0]["atoms"]["positions"] = data[0]["atoms"]["positions"] * 0.5
    tuned = domain_of(train(data, None, tmp_path / "model.safetensors", validation_size=0))
    assert (tuned.starts <= domain_of(model).starts).all()
    assert tuned.shortest.min() < 0.7 < domain_of(model).shortest.min()


def test_fine_tuning_fits_references_with_the_wall_out_of_the_way(model):
    (close,) = dimers((1, 8), [0.55])
    close.info["energy"] = REFERENCES[1] + REFERENCES[8]
    tuned = train([close], None, copy.deepcopy(model), validation_size=0, learning_rate=1e-9)
    assert energies(model, [close])[0] > close.info["energy"] + 5
    assert energies(tuned, [close]) == pytest.approx(close.info["energy"], abs=1e-3)


@pytest.mark.parametrize("gap", [0.1, 0.33])
def test_a_frame_with_overlapping_atoms_is_named_and_leaves_the_wall_standing(gap):
    data = frames(40)
    positions = data[3]["atoms"]["positions"]
    positions[1] = positions[0] + gap / 3**0.5
    with pytest.warns(mb.MolbatchWarning, match="closer than 0.5 Å in frame 3"):
        spoilt = train(data, None, validation_size=0)
    for pair in itertools.combinations_with_replacement(ELEMENTS, 2):
        close, apart = energies(spoilt, dimers(pair, [0.25, 50]))
        assert close > apart + 5


def test_the_wall_rises_on_from_steep_training_data():
    curve = dimers((8, 8), np.linspace(0.7, 2.0, 14))
    for atoms in curve:
        atoms.info["energy"] = 60 / atoms.get_distance(0, 1) ** 4
    settings = {"steps": 60, "learning_rate": 0.02, "validation_size": 0}
    steep = train(curve, None, reference_energies={8: 0.0}, **settings).double()
    found = energies(steep, dimers((8, 8), np.linspace(0.1, 0.7, 40)))
    assert found[-1] > 100 and found.min() > 0.9 * found[-1]


def test_a_model_of_metal_clusters_has_no_wall_in_the_crystal():
    pairs = [Atoms("Cu2", [[0, 0, 0], [r, 0, 0]], info={"energy": -r}) for r in (2.2, 2.4)]
    cluster = train(pairs, None, validation_size=0)
    with warnings.catch_warnings(action="error", category=mb.MolbatchWarning):
        mb.predict(cluster, [bulk("Cu")])


def test_lone_atoms_are_learnt_if_they_come_in_several_states():
    singlet = lone_atom(8, REFERENCES[8] + 2) | {"config_type": "singlet", "multiplicity": 1}
    data = [*(m | {"multiplicity": 3} for m in frames(4)), singlet]
    model = train(data, None, reference_energies=REFERENCES, validation_size=0)
    states = energies(model, [Atoms("O", info={"multiplicity": m}) for m in (1, 3)])
    assert abs(states[0] - states[1]) > 1e-3


def test_a_model_with_no_record_of_its_training_gets_a_wall_only_if_asked():
    def old():
        model = tiny_model()
        model.calibrate(references={number: REFERENCES[number] for number in ELEMENTS})
        return model

    assert domain_of(train(frames(8), None, old())) is None
    assert domain_of(train(frames(8), None, old(), wall=True)).has_wall
    assert not domain_of(train(frames(8), None, zbl=True)).has_wall


def test_prediction_names_the_first_unfamiliar_structure_once(model):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mb.predict(model, mb.stack(frames(30, seed=5)))
        assert not caught
        mb.predict(model, dimers((1, 8), [1.3, 0.4, 0.3, 0.2]), max_atoms=2)
    (notice,) = caught
    assert "Structure 1 has atoms 0 and 1 at 0.40 Å" in str(notice.message)
    assert f"no closer than {shortest_in(frames(120), (1, 8)):.2f} Å" in str(notice.message)


@pytest.mark.parametrize(
    ("state", "notice"),
    [
        ({}, "total charge of 0, and training saw only 1 to 2"),
        ({"charge": 3}, "total charge of 3, and training saw only 1 to 2"),
        ({"charge": 1, "multiplicity": 4}, "multiplicity of 4, and training saw only 2"),
    ],
)
def test_prediction_names_a_charge_or_multiplicity_that_training_never_saw(state, notice):
    ions = [m | {"charge": 1 + k % 2, "multiplicity": 2} for k, m in enumerate(frames(20))]
    model = train(ions, None, validation_size=0, electrostatics=False)
    with pytest.warns(mb.MolbatchWarning, match=f"Structure 20 has a {notice}") as caught:
        mb.predict(model, mb.stack([*ions, frames(1)[0] | {"multiplicity": 2} | state]))
    assert len(caught) == 1


def test_a_new_element_with_its_isolated_atom_leaves_the_old_energies(model):
    nitrogen = [Atoms("N2", [[0, 0, 0], [r, 0, 0]], info={"energy": -210.0}) for r in (1.1, 1.2)]
    data = [*nitrogen, Atoms("N", info={"energy": -100.0, "config_type": "IsolatedAtom"})]
    tuned = train(data, None, copy.deepcopy(model), validation_size=0, steps=1, learning_rate=1e-12)
    assert tuned.references()[7] == -100
    assert energies(tuned, frames(5)) == pytest.approx(energies(model, frames(5)), abs=1e-6)


def test_lone_atoms_are_exact_for_the_one_source_that_has_them():
    lone = [lone_atom(number, REFERENCES[number] + 3.0) for number in ELEMENTS]
    data = [m | {"source": "a"} for m in frames(20) + lone]
    data += [m | {"source": "b", "energy": m["energy"] - 50} for m in frames(20)]
    model = train(data, None, validation_size=0, fidelity_key="source").at_fidelity("a")
    assert energies(model, [Atoms("C")]) == pytest.approx(REFERENCES[6] + 3.0, abs=1e-6)


def test_a_crystal_and_its_melt_are_not_taken_for_two_methods():
    crystals = [bulk("Si", a=5.4 + 0.01 * k) for k in range(12)]
    for k, atoms in enumerate(crystals):
        atoms.info["energy"] = 2 * (-5.4 + 0.7 * (k % 2))
    with warnings.catch_warnings(action="error", category=mb.MolbatchWarning):
        assert train(crystals, None, validation_size=0).is_calibrated


def test_a_model_without_lone_atoms_says_when_one_comes_loose():
    shaken = [molecule("H2O") for _ in range(6)]
    for seed, atoms in enumerate(shaken):
        atoms.rattle(0.02, seed=seed)
        atoms.info["energy"] = -14.0 + 0.01 * seed
    torn = molecule("H2O")
    torn.positions[2] *= 3.5
    with pytest.warns(mb.MolbatchWarning, match="Structure 6 has atom 2 far from all others"):
        mb.predict(train(shaken, None, validation_size=0), [*shaken, torn])
    knowing = train(shaken, None, validation_size=0, reference_energies={1: -1, 8: -2})
    with warnings.catch_warnings(action="error", category=mb.MolbatchWarning):
        mb.predict(knowing, [torn])
