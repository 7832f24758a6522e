import copy

import numpy as np
import pytest
import torch
from training_support import REFERENCES, frame, frames, lone_atom, train

import molbatch as mb
from molbatch.training.element_fit import ElementFit

ISOLATED = {1: -12.0, 6: -1025.0, 8: -2039.0}


def split_of(molecules, out):
    split = mb.Dataset(mb.stack(molecules)).load_split(out / "split.npz")
    return {name: positions.tolist() for name, positions in split.positions.items()}


def test_least_squares_is_numpys_even_when_degenerate():
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 9, (50, 4)).astype(float)
    rows[:, 3] = 2 * rows[:, 2]
    values = rows @ [-13.6, -170_000, -1000, -2000] + rng.normal(0, 0.01, 50)
    fit, numbers = ElementFit(), [8, 1, 53, 6]
    for block in zip(torch.tensor(rows).split(7), torch.tensor(values).split(7), strict=True):
        fit.add(torch.tensor(numbers), *block)
    np.testing.assert_allclose(fit.solve(numbers), np.linalg.lstsq(rows, values)[0], atol=1e-7)


def test_references_come_from_the_training_part_alone(tmp_path):
    molecules = frames()
    for molecule in molecules:
        molecule["energy"] = np.float64(sum(REFERENCES[z] for z in molecule["atoms"]["numbers"]))
    train(molecules, tmp_path, test_size=3)
    split = split_of(molecules, tmp_path)
    for position in split["validation"] + split["test"]:
        molecules[position]["energy"] += 500
    model = train(molecules, tmp_path, test_size=3, overwrite=True)
    assert model.references() == pytest.approx({z: REFERENCES[z] for z in (1, 6, 8)}, abs=1e-8)


def train_past_the_best(out, energies, validation_offset=0.0, **settings):
    """Train on one geometry, and validate on opposite forces, so that early weights are best."""
    molecule = frame(np.random.default_rng(0), 5)
    molecules = [molecule | {"energy": np.float64(e), "source": name} for name, e in energies] * 4
    opposite = molecule["atoms"] | {"forces": -molecule["atoms"]["forces"]}
    held = [m | {"atoms": opposite, "energy": m["energy"] + validation_offset} for m in molecules]
    settings |= {"validation": mb.stack(held), "forces_weight": 100, "validate_every": 10}
    model = train(molecules, out, steps=60, dtype="float64", learning_rate=0.02, **settings)
    summary = model.run_summary
    (best,) = (line for line in summary["history"] if line["step"] == summary["best_step"])
    assert best["step"] < 60 and best["validation"]["energy"]["mae"] > 1
    return mb.pack(mb.stack(molecules)), summary, best


@pytest.mark.parametrize("key", [None, "source"])
def test_early_weights_lose_their_offset_in_energy(tmp_path, key):
    energies = [("low", -4000.0), ("high", -4010.0)][: 2 if key else 1]
    batch, summary, _ = train_past_the_best(tmp_path, energies, fidelity_key=key)
    predicted = mb.load_model(tmp_path)(batch)["energy"]
    torch.testing.assert_close(predicted, batch["energy"], rtol=0, atol=1e-6)
    assert summary["validation"]["errors"]["energy"]["mae"] < 1e-3


def test_a_shift_that_validation_does_not_bear_out_is_left_as_it_was(tmp_path):
    _, summary, best = train_past_the_best(tmp_path, [("low", -4000.0)], validation_offset=5.0)
    assert summary["validation"]["errors"]["energy"] == pytest.approx(best["validation"]["energy"])


def test_conformers_a_millivolt_apart_stay_apart(tmp_path):
    def dimer(distance, energy):
        atoms = {"numbers": [35, 53], "positions": np.array([[0, 0, 0], [distance, 0, 0]])}
        return {"energy": np.float64(energy), "atoms": atoms}

    data = mb.stack([dimer(1.5, -170_000.0), dimer(2.2, -170_000.001)])
    model = train(data, tmp_path, steps=150, validation_size=0, learning_rate=0.02)
    first, second = model(mb.pack(data))["energy"].tolist()
    assert first == pytest.approx(-170_000, abs=1e-4)
    assert first - second == pytest.approx(1e-3, abs=1e-4)


def test_isolated_atoms_give_references_and_a_one_atom_crystal_stays_data(tmp_path):
    crystal = lone_atom(6, -1031.0, cell=2.0 * np.eye(3), pbc=np.ones(3, bool))
    boxed = lone_atom(8, ISOLATED[8], cell=20.0 * np.eye(3), pbc=np.ones(3, bool))
    untagged = lone_atom(1, -20.0, config_type="gas")
    molecules = [lone_atom(1, ISOLATED[1]), lone_atom(6, ISOLATED[6]), boxed, crystal, untagged]
    molecules += frames()
    model = train(molecules, tmp_path)
    assert model.references() == ISOLATED
    assert split_of(molecules, tmp_path)["isolated_atoms"] == [0, 1, 2]
    # A shift takes up the binding energy, which is 2 eV an atom here.
    assert mb.evaluate(model, mb.stack(molecules[5:]))["energy_per_atom"]["mae"] < 1200


def test_given_references_are_kept_and_must_be_complete(tmp_path):
    given = {"H": -12.0, "C": -1025.0, 8: -2039.0}
    assert train(frames(), tmp_path / "a", reference_energies=given).references() == ISOLATED
    with pytest.raises(mb.MolbatchError, match="no reference energy for C, O"):
        train(frames(), tmp_path / "b", reference_energies=["H=-1"])
    with pytest.raises(mb.MolbatchError, match="no reference energy for C, O"):
        train([lone_atom(1, -12), *frames()], tmp_path / "b", references="isolated")
    with pytest.raises(mb.MolbatchError, match="isolated H atoms have the energies"):
        train([lone_atom(1, -12), lone_atom(1, -13), *frames()], tmp_path / "b")


def test_training_on_forces_alone_says_that_energies_are_unknown(tmp_path):
    molecules = [{"atoms": molecule["atoms"]} for molecule in frames()]
    with pytest.warns(mb.MolbatchWarning, match="off by an unknown amount"):
        train(molecules, tmp_path)


def test_fine_tuning_adds_elements_and_moves_the_references(tmp_path):
    base = train(frames(), tmp_path / "base", steps=60)
    molecules = frames(30, seed=3, elements=(1, 6, 14))
    for molecule in molecules:
        molecule["energy"] += 100.0 * (molecule["atoms"]["numbers"] == 6).sum()
    file = tmp_path / "base/model.safetensors"
    tuned = train(molecules, tmp_path / "tuned", file, steps=1, learning_rate=1e-9)
    assert tuned.elements == (1, 6, 8, 14)
    expected = {**base.references(), 6: base.references()[6] + 100, 14: REFERENCES[14]}
    assert tuned.references() == pytest.approx(expected, abs=1.5)
    old = mb.pack(mb.stack(frames(3)))
    torch.testing.assert_close(
        tuned(old)["atoms", "forces"], base(old)["atoms", "forces"], atol=1e-5, rtol=0
    )
    with pytest.raises(mb.MolbatchError, match="no reference energy for Si"):
        train(molecules, tmp_path / "kept", file, references="keep")
    with pytest.raises(mb.MolbatchError, match="cutoff cannot change"):
        train(molecules, tmp_path / "kept", file, cutoff=4.0)


@pytest.mark.filterwarnings("error::molbatch.MolbatchWarning")
def test_references_far_from_the_data_get_a_notice():
    train(frames(), None, reference_energies={z: e + 8.5 for z, e in REFERENCES.items()})
    with pytest.warns(mb.MolbatchWarning, match="with H, C, O lie up to .* below the given"):
        train(frames(), None, reference_energies={z: e / 27.2 for z, e in REFERENCES.items()})
    atoms = [lone_atom(z, energy - 5) for z, energy in REFERENCES.items()]
    with pytest.warns(mb.MolbatchWarning, match="above the isolated reference energies"):
        train([*atoms, *frames()], None)


@pytest.mark.filterwarnings("error::molbatch.MolbatchWarning")
def test_one_formula_leaves_the_references_open(capsys):
    def shaken(numbers, count):
        molecules = [frame(np.random.default_rng(n), len(numbers)) for n in range(count)]
        for n, molecule in enumerate(molecules):
            molecule["atoms"]["numbers"], molecule["energy"] = np.array(numbers), -50 + 0.01 * n
        return mb.stack(molecules)

    train(frames(), None, progress=True)
    assert "fix only" not in capsys.readouterr().err
    model = train(shaken([8, 1, 1], 12), None, progress=True, wall=False)
    assert "fix only 1 of the 2 reference energies" in capsys.readouterr().err
    tuned = train(shaken([8, 1, 1], 12), None, copy.deepcopy(model))
    mb.predict(model, shaken([8, 1, 1], 1))
    for open_model in (model, tuned):
        with pytest.warns(mb.MolbatchWarning, match="off by an unknown constant"):
            mb.predict(open_model, shaken([8, 1], 1))
    mb.predict(train(shaken([8, 1], 12), None, tuned), shaken([8, 1], 1))
