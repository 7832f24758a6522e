import collections
import json
import signal

import numpy as np
import pytest
import torch
from training_support import frames, history, partly_labelled, same_weights, tiny_model, train
from typer.testing import CliRunner

import molbatch as mb
from molbatch.cli import app
from molbatch.training import demo
from molbatch.training.checkpoints import Checkpoint
from molbatch.training.soap import Soap


def test_a_run_learns_and_leaves_its_files(tmp_path, drawing):
    data, out = tmp_path / "data.xyz", tmp_path / "run"
    mb.write(data, mb.stack(frames(40)))
    before = torch.get_rng_state(), signal.getsignal(signal.SIGINT)
    model = train(data, out, steps=200, test_size=5, learning_rate=0.02, validate_every=50)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert signal.getsignal(signal.SIGINT) is before[1]
    assert {file.name for file in out.iterdir()} == {
        "model.safetensors", "checkpoint.safetensors", "settings.toml", "split.npz", "summary.json",
        "metrics.jsonl", "learning_curves.png", "parity.png", "parity_test.png",
    }  # fmt: skip
    assert same_weights(model, mb.load_model(out)) and not model.training
    unseen = mb.pack(mb.stack(frames(10, seed=9)))
    zero_force = 1000 * unseen["atoms", "forces"].abs().mean()
    assert mb.evaluate(model, unseen)["forces"]["mae"] < 0.3 * zero_force
    summary = json.loads((out / "summary.json").read_text())
    assert summary["test"] == mb.evaluate(out, data, split=out).to_dict()
    assert summary["test"]["frames"] == 5
    assert [line["step"] for line in history(out)] == [50, 100, 150, 200]


def test_the_saved_settings_repeat_the_run(tmp_path):
    first = train(frames(), tmp_path / "a", steps=5, seed=3)
    again = mb.train(mb.stack(frames()), tmp_path / "b", config=tmp_path / "a/settings.toml")
    assert same_weights(first, again)
    assert not same_weights(first, train(frames(), tmp_path / "c", steps=5, seed=4))


def test_a_run_is_replaced_only_when_asked_and_only_by_one_that_starts(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    first = train(frames(), tmp_path)
    with pytest.raises(mb.MolbatchError, match=r"--resume.*--overwrite"):
        train(frames(), tmp_path, seed=1)
    with pytest.raises(mb.MolbatchError, match="no field 'gap'"):
        train(frames(), tmp_path, overwrite=True, targets="gap")
    assert same_weights(first, mb.load_model(tmp_path))
    train(frames(), tmp_path, overwrite=True, seed=1)
    assert not same_weights(first, mb.load_model(tmp_path))
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("loss", ["norm", "squared"])
def test_the_loss_is_the_documented_one_with_gaps_and_weights(tmp_path, loss):
    molecules, rng = partly_labelled(), np.random.default_rng(0)
    for molecule in molecules[::2]:
        molecule["weight"] = rng.uniform(0, 2)
        molecule["atoms"]["trust"] = rng.uniform(0, 2, len(molecule["atoms"]["numbers"]))
    data, weights = mb.stack(molecules), {"energy": 2.0, "forces": 3.0, "stress": 5.0}
    model = train(
        data, tmp_path, tiny_model().double(), validation=data, steps=1, learning_rate=1e-14,
        batch_size=len(molecules), frame_weight_key="weight", atom_weight_key="trust", loss=loss,
        group_by="config_type", group_weights={"bulk": 3},
        **{f"{name}_weight": weight for name, weight in weights.items()},
    )  # fmt: skip
    rows = {name: [] for name in weights}
    for m in molecules:
        out, atoms = model(mb.pack(mb.stack([m]))), m["atoms"]
        weight = m.get("weight", 1) * (3 if m["config_type"] == "bulk" else 1)
        if "energy" in m:
            rows["energy"].append((abs(out["energy"].item() - m["energy"]) / out.rows(), weight))
        if "stress" in m:
            rows["stress"].append((np.linalg.norm(out["stress"].numpy() - m["stress"]), weight))
        if "forces" in atoms:
            errors = np.linalg.norm(out["atoms", "forces"].numpy() - atoms["forces"], axis=1)
            rows["forces"] += zip(errors, weight * atoms.get("trust", errors * 0 + 1), strict=True)
    power = 1 if loss == "norm" else 2
    expected = sum(
        weights[name] * np.average([e**power for e, _ in each], weights=[w for _, w in each])
        for name, each in rows.items()
    )
    (line,) = history(tmp_path)
    assert line["training_loss"] == pytest.approx(expected, rel=1e-6)
    assert line["validation_loss"] == pytest.approx(expected, rel=1e-6)


def test_further_targets_train_without_computing_forces(tmp_path, monkeypatch):
    molecules = frames(40)
    for m in molecules:
        positions, numbers = m["atoms"]["positions"], m["atoms"]["numbers"]
        crowding = np.exp(-(np.linalg.norm(positions[:, None] - positions, axis=2) ** 2) / 2).sum(1)
        charges = 0.1 * (numbers - numbers.mean())
        m |= {"heat": 900 * crowding.sum(), "gap": crowding.mean(), "dipole": charges @ positions}
        m["atoms"]["shielding"] = 1e-3 * crowding + numbers
    monkeypatch.setattr("molbatch.nn.outputs._differentiate", None)
    targets = ["heat", "gap:mean", "atoms.shielding", "dipole"]
    options = {"targets": targets, "energy_weight": 0, "forces_weight": 0, "learning_rate": 0.02}
    before = train(molecules, tmp_path / "a", steps=1, **options)
    after = train(molecules, tmp_path / "b", steps=250, validate_every=250, **options)
    assert after.targets == {"heat": "sum", "gap": "mean", "shielding": "atom", "dipole": "dipole"}
    errors = [mb.evaluate(model, mb.stack(molecules)) for model in (before, after)]
    for name in after.targets:
        assert errors[1][name]["mae"] < 0.4 * errors[0][name]["mae"], name


def test_charges_in_the_data_switch_them_on_in_the_model(tmp_path):
    molecules = [{**m, "charge": n % 2} for n, m in enumerate(frames())]
    model = train(molecules, tmp_path / "a")
    assert model.uses_charge and not model.uses_multiplicity
    with pytest.raises(mb.MolbatchError, match="charge that the model cannot use"):
        train(molecules, tmp_path / "b", tiny_model())


def test_early_stopping_keeps_the_best_weights(tmp_path):
    opposed = frames(6)
    for molecule in opposed:
        molecule["atoms"]["forces"] *= -1
    settings = {"validate_every": 5, "patience": 2, "energy_weight": 0, "learning_rate": 0.03}
    model = train(frames(), tmp_path, validation=mb.stack(opposed), steps=400, **settings)
    *_, best, _, last = lines = history(tmp_path)
    assert last["step"] < 400 and best == min(lines, key=lambda line: line["validation_loss"])
    errors = mb.evaluate(model, mb.stack(opposed))["forces"]
    assert errors["mae"] == pytest.approx(best["validation"]["forces"]["mae"])


def test_averaging_and_clipping(tmp_path, monkeypatch):
    seen, norms, step = [], [], Soap.step

    def recording(self, rate, loss):
        seen.extend([] if seen else [self.parameters[0].detach().clone()])
        norms.append(self.gradient.norm().item())
        step(self, rate, loss)
        seen.append(self.parameters[0].detach().clone())

    monkeypatch.setattr(Soap, "step", recording)
    model = train(frames(), tmp_path, steps=12, averaging=0.3, clip=1e-3, validation_size=0)
    average = seen[0]
    for number, weights in enumerate(seen[1:]):
        average = weights.lerp(average, min(0.3, (1 + number) / (10 + number)))
    torch.testing.assert_close(next(model.parameters()), average, atol=1e-6, rtol=0)
    assert (average - seen[-1]).abs().max() > 1e-5
    assert norms == pytest.approx([1e-3] * 12, rel=1e-4)


def test_limits_in_epochs_and_in_minutes(tmp_path, monkeypatch):
    train(frames(22), tmp_path / "a", epochs=3, batch_size=6)
    assert (history(tmp_path / "a")[-1]["step"], history(tmp_path / "a")[-1]["epoch"]) == (12, 3)

    clock, rates, step = [0.0], [], Soap.step

    def taking_two_seconds(self, rate, loss):
        clock[0] += 2
        rates.append(rate)
        step(self, rate, loss)

    for name in ("time.monotonic", "time.thread_time"):
        monkeypatch.setattr(name, lambda: clock[0])
    monkeypatch.setattr(Soap, "step", taking_two_seconds)
    train(frames(), tmp_path / "b", minutes=2, learning_rate=0.01)
    assert 110 < clock[0] <= 120
    assert max(rates) > 0.006 and rates[-1] < 0.0004


def test_a_non_finite_loss_stops_the_run_and_names_the_frame(tmp_path):
    class Fragile(mb.nn.PaiNN):
        def per_atom(self, inputs):
            energies = super().per_atom(inputs)["energy"]
            return {"energy": energies / (inputs.positions[:, 0] < 50)}

    molecules = frames()
    molecules[17]["atoms"]["positions"] += 100
    molecules[17]["name"] = "far away"
    with pytest.raises(mb.MolbatchError, match=r"loss is not finite for frame 17 \('far away'\),"):
        train(molecules, tmp_path, Fragile([1, 6, 8], 3.0, 8, 1), epochs=1, batch_size=4)
    saved = Checkpoint.read(tmp_path / "checkpoint.safetensors")
    assert all(tensor.isfinite().all() for tensor in saved.tensors.values())


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        ({"is_2d": True}, {}, "Structure 20 is a 2D drawing.*--repair"),
        ({"energy": np.float64("inf")}, {}, "'energy' is not finite in frame 20"),
        ({"w": -1.0}, {"frame_weight_key": "w"}, "negative or not finite in frame 20"),
        ({}, {"energy_weight": 0, "forces_weight": 0}, "nothing to learn"),
        ({}, {"validation_size": 24}, "leaves none to train on"),
        ({}, {"group_by": "config_type", "group_weights": {"blk": 1}}, "groups are.*cluster"),
        ({}, {"device": "abacus"}, "must be cpu, cuda"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, fields, settings, message):
    molecules = frames()
    molecules[20] |= fields
    with pytest.raises(mb.MolbatchError, match=message):
        train(molecules, tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_an_element_is_never_left_to_the_held_out_frames_alone(tmp_path):
    molecules = frames(20)
    for number, molecule in enumerate(molecules[:10]):
        molecule["atoms"]["numbers"][0] = 20 + number
    with pytest.warns(mb.MolbatchWarning, match="went to the training part"):
        model = train(molecules, tmp_path / "a", validation_size=0.5)
    assert set(range(20, 30)) <= set(model.elements)
    with pytest.raises(mb.MolbatchError, match="validation frames have Ca"):
        train(frames(), tmp_path / "b", validation=mb.stack(molecules[:1]))


def test_tensorboard_gets_the_metrics(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(frames(), tmp_path, tensorboard=True)
    written = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    expected = [line["validation_loss"] for line in history(tmp_path)]
    assert [event.value for event in written.Scalars("validation_loss")] == pytest.approx(expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_training_picks_the_gpu_and_agrees_with_the_cpu(tmp_path):
    settings = {"steps": 5, "batch_size": 4, "dtype": "float64", "averaging": 0.5}
    assert train(partly_labelled(), tmp_path / "a", **settings).device.type == "cuda"
    train(partly_labelled(), tmp_path / "b", device="cpu", **settings)
    on_gpu, on_cpu = (history(tmp_path / name)[-1]["validation_loss"] for name in "ab")
    assert on_gpu == pytest.approx(on_cpu, rel=1e-5)


def test_the_demos_forces_are_the_gradient_of_its_energies(monkeypatch):
    def shifted(by):
        class Fixed:
            def normal(self, mean, spread, shape):
                return 0.05 * np.sin(np.arange(shape[0] * 3)).reshape(shape) + by * np.eye(*shape)

        monkeypatch.setattr(np.random, "default_rng", lambda seed: Fixed())
        return mb.pack(demo.make_conformers(["CCO"], seed=1, conformers=1))

    slope = (shifted(1e-4)["energy"] - shifted(-1e-4)["energy"]).item() / 2e-4
    assert -shifted(0)["atoms", "forces"].diagonal().sum() == pytest.approx(slope, rel=1e-4)


@pytest.mark.filterwarnings("ignore:Starting up took")
def test_the_demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "SEEN", ["O", "N", "CO"])
    monkeypatch.setattr(demo, "UNSEEN", ["CN"])
    (tmp_path / "molbatch-demo").mkdir()
    shown = CliRunner().invoke(app, ["demo", "--minutes", "0.02"], catch_exceptions=False).stdout
    for words in ("MMFF94", "lazy", "nested", "[1, 1, 1, 0, 0, 0]", "predicting zero force"):
        assert words in shown
    out = tmp_path / "molbatch-demo-2"
    assert mb.evaluate(out, out / demo.UNSEEN_FILE).frames == demo.CONFORMERS
    assert (out / demo.PLOT).exists()


def test_each_frame_is_read_twice_before_the_first_step(tmp_path, monkeypatch):
    read, gather = collections.Counter(), mb.Dataset.gather

    def counting(self, positions, keys=None):
        batch = gather(self, positions, keys)
        if ("atoms", "numbers") in batch or "energy" in batch:
            read["frames"] += len(batch)
        return batch

    def stop(*_):
        raise InterruptedError

    monkeypatch.setattr("molbatch.training.references._SAMPLED_FRAMES", 5)
    monkeypatch.setattr("molbatch.training.coverage._MOST_PAIRS", 1)
    monkeypatch.setattr("molbatch.data.audit.outliers._SAMPLED_FRAMES", 5)
    # A small set is read once more, in place of once in every epoch.
    monkeypatch.setattr("molbatch.training.taped_step.MOST_PAIRS", 1)
    monkeypatch.setattr("molbatch.training.train._run_to_end", stop)
    monkeypatch.setattr(mb.Dataset, "gather", counting)
    with pytest.raises(InterruptedError):
        train(frames(100), tmp_path, test_size=10, group_by="config_type")
    # Besides the search for outliers and the survey, samples give the usual energies and forces,
    # the scale, neighbours, gaps in the energies, the energy's weight and the domain.
    assert 2 * 100 <= read["frames"] <= 2 * 100 + 7 * 5 + 2
