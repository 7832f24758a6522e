import numpy as np
import pytest
from training_support import REFERENCES, frame, frames, lone_atom, tiny_model, train
from typer.testing import CliRunner

import molbatch as mb
from molbatch.cli import app
from molbatch.viz import learning_curves


def test_a_path_in_the_home_folder_means_the_same_everywhere(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    data = mb.stack(frames())
    train(data, "~/run", test_size=3)
    saved = (tmp_path / "run/model.safetensors").read_bytes()
    with pytest.raises(mb.MolbatchError, match="holds a run's files already"):
        train(data, "~/run", seed=1)
    assert (tmp_path / "run/model.safetensors").read_bytes() == saved
    assert mb.evaluate("~/run", data, split="~/run").frames == 3
    assert learning_curves("~/run").axes[0].lines[0].get_xdata().tolist() == [1, 2]
    train(data, "~/tuned", "~/run/model.safetensors", config="~/run/settings.toml")
    assert (tmp_path / "tuned").is_dir() and not (tmp_path / "~").exists()


def test_elements_that_a_new_model_never_sees_get_a_notice(tmp_path):
    with pytest.warns(mb.MolbatchWarning, match="takes O, which no training frame has"):
        train(frames(elements=(1, 6)), tmp_path, tiny_model())


def test_test_frames_stay_once_validation_has_given_up_their_element(tmp_path):
    molecules, sizes = frames(12, elements=(1, 6)), {"validation_size": 3, "test_size": 3}
    train(molecules, tmp_path / "a", **sizes)
    before = mb.Dataset(mb.stack(molecules)).load_split(tmp_path / "a/split.npz").positions
    for part in ("validation", "test"):
        molecules[int(before[part][0])]["atoms"]["numbers"][0] = 8
    with pytest.warns(mb.MolbatchWarning, match="1 of the 3 validation frames went"):
        train(molecules, tmp_path / "b", **sizes)
    after = mb.Dataset(mb.stack(molecules)).load_split(tmp_path / "b/split.npz").positions
    assert after["test"].tolist() == before["test"].tolist()


def test_a_cutoff_that_reaches_no_atom_gets_a_notice(tmp_path):
    with pytest.warns(mb.MolbatchWarning, match="No two atoms are within the cutoff of 0.5 Å"):
        train(frames(), tmp_path, cutoff=0.5)


def test_errors_that_include_isolated_atoms_get_a_notice():
    data = mb.stack([lone_atom(1, REFERENCES[1]), *frames(4)])
    with pytest.warns(mb.MolbatchWarning, match=r"isolated atoms \(1 of 5 frames\)"):
        assert mb.evaluate(tiny_model(), data).frames == 5


def test_a_resumed_run_leaves_no_summary_of_an_earlier_model(tmp_path, monkeypatch):
    train(frames(), tmp_path)
    assert (tmp_path / "summary.json").exists()
    # As if it were killed.
    monkeypatch.setattr("molbatch.training.train._conclude", lambda trainer: None)
    train(frames(), tmp_path, resume=True, steps=4)
    assert not (tmp_path / "summary.json").exists()


def test_a_frame_over_max_atoms_is_named_by_its_place_in_the_source(tmp_path):
    molecules = [lone_atom(1, REFERENCES[1]), *frames(8), frame(np.random.default_rng(0), 20)]
    with pytest.raises(mb.MolbatchError, match="Frame 9 has 20 atoms"):
        train(molecules, tmp_path, max_atoms=10, validation_size=0)


def test_targets_may_be_given_as_a_model_takes_them(tmp_path):
    molecules = [molecule | {"gap": 0.1 * n} for n, molecule in enumerate(frames())]
    assert train(molecules, tmp_path, targets={"gap": "mean"}).targets["gap"] == "mean"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"patience": 2, "validation_size": 0}, "patience needs frames"),
        ({"targets": ["gap:sum", "gap:mean"]}, "both sum and mean"),
        ({"reference_energies": ["H=-13", "H=-14"]}, "one name twice"),
        ({"reference_energies": {"H": -13, 1: -14}}, "H is given two references"),
        ({"group_by": "atoms"}, "no field 'atoms'"),
        ({"frame_weight_key": "atoms"}, "no field 'atoms'"),
        ({"config": {"steps": 3}}, "config must be given as one path"),
        ({"model": mb.nn.PaiNN}, "not a class"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(tmp_path, settings, message):
    with pytest.raises(mb.MolbatchError, match=message):
        train(frames(), tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model, x: mb.evaluate(x, model), "one path"),
        (lambda model, x: mb.evaluate([model, model], x), "one path, not as a list"),
        (lambda model, x: mb.evaluate(model, x, max_atoms="3"), "whole number"),
        (lambda model, x: mb.evaluate(model, x, group_by=("atoms", "numbers")), "one field"),
        (lambda model, x: mb.evaluate(model, x, plot=True), "one path"),
        (lambda model, x: mb.predict(model, x, prefix=None), "prefix must be text"),
        (lambda model, x: mb.train(x, 3), "one path"),
        (lambda model, x: model.save(None), "one path"),
        (lambda model, x: model.calibrate(references=[1.0, 2.0]), "each element its reference"),
        (lambda model, x: model.calibrate(scale="wide"), "must be finite"),
        (lambda model, x: model.with_elements("CO"), "'CO' is not an element"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_explained(mistake, message):
    with pytest.raises(mb.MolbatchError, match=message):
        mistake(tiny_model(), mb.stack(frames(3)))


def test_predict_refuses_a_device_as_train_does():
    result = CliRunner().invoke(app, ["predict", "model", "a.xyz", "b.xyz", "--device", "meta"])
    assert isinstance(result.exception, mb.MolbatchError)
    assert "must be cpu, cuda" in str(result.exception)


def test_a_subclass_may_use_any_attribute_name_that_the_release_left_free(tmp_path):
    class Mine(mb.nn.Moments):
        training_defaults = "mine"

        def __init__(self, elements):
            super().__init__(elements, 3.0, features=8, layers=1)
            self.basis = "def2-SVP"

    assert train(frames(), tmp_path, Mine([1, 6, 8])).basis == "def2-SVP"


@pytest.mark.parametrize("name", ["numbers", "positions"])
def test_missing_atoms_are_reported_with_the_datas_own_fields(name, tmp_path):
    data = mb.stack(frames()).exclude(("atoms", name))
    model = tiny_model()
    calls = [lambda x: train(x, tmp_path), lambda x: mb.evaluate(model, x)]
    for call in [*calls, lambda x: mb.predict(model, x), lambda x: mb.relax(model, x)]:
        with pytest.raises(mb.MolbatchError, match=f"no field .*{name}.*config_type") as caught:
            call(data)
        assert "dataset_index" not in str(caught.value)


def test_fields_of_odd_shapes_and_types_get_no_raw_error(tmp_path):
    with pytest.raises(mb.MolbatchError, match="must be one number each"):
        train(frames(), tmp_path, atom_weight_key="positions")
    neutral = mb.stack([{**molecule, "charge": False} for molecule in frames(4)])
    assert mb.evaluate(tiny_model(), neutral).frames == 4
    molecules = frames()
    for molecule in molecules:
        molecule["atoms"]["numbers"] = molecule["atoms"]["numbers"][:, None]
    with pytest.raises(mb.MolbatchError, match="one whole number an atom"):
        train(molecules, tmp_path)
