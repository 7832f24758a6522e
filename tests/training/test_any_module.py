"""Training, evaluating and predicting with a plain `nn.Module`, a user's loss and a callback."""

import copy
import json

import numpy as np
import pytest
import torch
from nn_support import load_example
from torch import nn
from training_support import REFERENCES, frames, history, same_weights, train

import molbatch as mb


class Springs(nn.Module):
    """An energy for each atom or molecule, from a packed batch's pairs."""

    cutoff = 3.0

    def __init__(self, per_atom=False):
        super().__init__()
        self.per_atom, self.weights = per_atom, nn.Parameter(torch.tensor([0.3, -0.2, 0.1]))

    def forward(self, batch):
        assert "energy" not in batch and ("atoms", "forces") not in batch
        r = mb.pair_vectors(batch).norm(dim=1, keepdim=True)
        pairs = (self.cutoff - r) ** torch.arange(2, 5) @ self.weights
        atoms = r.new_zeros(batch.rows()).index_add(0, batch["pairs", "i"], pairs)
        return {("atoms", "energies"): atoms} if self.per_atom else mb.reduce(batch, atoms, "sum")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place, self.out = nn.Embedding(9, 8), nn.Linear(3, 8), nn.Linear(8, 1)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)

    def forward(self, batch):
        atoms = batch["atoms"]
        tokens = self.embed(atoms["numbers"]) + self.place(atoms["positions"])
        return self.out(self.layer(tokens, src_key_padding_mask=~atoms["mask"]))


class Counts(nn.Module):
    """Columns from a molecule's counts of elements."""

    def __init__(self, columns):
        super().__init__()
        self.linear = nn.Linear(9, columns)

    def forward(self, batch):
        counts = nn.functional.one_hot(batch["atoms", "numbers"], 9).float()
        return self.linear(mb.reduce(batch, counts, "sum"))


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.mark.parametrize("per_atom", [False, True])
def test_forces_and_stress_of_a_module_match_finite_differences(per_atom):
    model = train(frames(8) + frames(4, periodic=True), None, Springs(per_atom))
    assert {"forces", "stress", "company", "layouts", "supercell"} <= set(mb.nn.check_model(model))


def test_a_trained_module_stands_for_its_model_and_loads_again(tmp_path):
    module, data = Springs(), mb.stack(frames(30))
    model = train(data, tmp_path, module, steps=40, learning_rate=0.02, validate_every=40)
    assert model.module is module
    assert model.references() == pytest.approx({z: REFERENCES[z] for z in (1, 6, 8)}, abs=5)
    expected = mb.predict(model, data)["predicted_energy"]
    for other in module, copy.deepcopy(module), mb.load_model(tmp_path, Springs()):
        assert torch.equal(mb.predict(other, data)["predicted_energy"], expected)
    assert mb.evaluate(module, data)["energy_per_atom"]["mae"] < 2000
    with pytest.raises(mb.MolbatchError, match="Springs, whose code is yours"):
        mb.load_model(tmp_path)
    (atoms,) = mb.to_ase(data[:1])
    atoms.calc = mb.Calculator(module)
    assert atoms.get_potential_energy() == pytest.approx(float(expected[0]))
    assert mb.relax(module, data[:2], max_steps=2)["energy"].isfinite().all()


def test_an_untrained_module_is_taken_as_it_is():
    data = mb.pack(frames(5))
    expected = Springs()(
        mb.to(mb.neighbors(data, 3.0), dtype=torch.float32).exclude("energy", ("atoms", "forces"))
    )
    torch.testing.assert_close(mb.predict(Springs(), data)["predicted_energy"].float(), expected)
    error = 1000 * float((expected.detach() - data["energy"]).abs().mean())
    assert mb.evaluate(Springs(), data)["energy"]["mae"] == pytest.approx(error)


def test_a_run_of_a_module_resumes_exactly(tmp_path):
    data, whole = frames(), train(frames(), None, Springs(), steps=6, validate_every=3)
    train(data, tmp_path, Springs(), steps=6, validate_every=3, callback=lambda line: True)
    assert history(tmp_path)[-1]["step"] == 3
    assert same_weights(train(data, tmp_path, Springs(), resume=True), whole)


def test_stock_attention_trains_on_forces():
    model = train(frames(), None, Attention(), layout="padded", steps=30, validate_every=15)
    first, last = (line["training_terms"]["forces"] for line in model.run_summary["history"])
    assert last < first
    with pytest.raises(mb.MolbatchError, match="periodic, but Attention does not read the cell"):
        mb.predict(model, mb.stack(frames(2, periodic=True)))


def test_pygs_schnet_trains_with_its_wrapper():
    module = load_example("pyg_schnet").PygSchNet(3.0, 8, 1)
    model = train(frames(12) + frames(4, periodic=True), None, module, steps=3)
    assert set(model.run_summary["history"][-1]["training_terms"]) == {"energy", "forces", "stress"}
    assert "forces" in mb.nn.check_model(model)


def labelled():
    molecules = frames(40)
    for one in molecules:
        carbons = int((one["atoms"]["numbers"] == 6).sum())
        one |= {"carbons": 100.0 * carbons, "has_carbon": carbons > 0, "few": min(carbons, 2)}
    return mb.pack(molecules)


def test_the_columns_of_a_tensor_are_the_targets():
    targets, quick = (
        {"carbons": "mean", "has_carbon": "class"},
        {"learning_rate": 0.1, "validate_every": 60},
    )
    model = train(labelled(), None, Counts(2), targets=targets, steps=60, **quick)
    metrics = mb.evaluate(model, labelled())
    assert metrics["carbons"]["mae"] < 25 and metrics["has_carbon"]["auroc"] > 0.95
    with pytest.raises(mb.MolbatchError, match=r"shape \[\d+, 3\] for the targets"):
        train(labelled(), None, Counts(3), targets=targets)


def test_a_loss_of_ones_own_trains_any_output():
    def loss(predicted, batch):
        return {"entropy": nn.functional.cross_entropy(predicted["output"], batch["few"])}

    data = labelled().exclude("energy", ("atoms", "forces"))
    model = train(
        data, None, Counts(3), loss=loss, steps=60, learning_rate=0.2, validate_every=60, test=data
    )
    found = mb.predict(model, data)["predicted_output"].argmax(1)
    assert (found == data["few"]).double().mean() > 0.9
    line = model.run_summary["history"][-1]
    assert line["validation_terms"] == {"entropy": line["validation_loss"]}


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_an_architecture_takes_a_loss_of_ones_own(layout, tmp_path):
    def loss(predicted, batch):
        assert batch["atoms", "forces"].ndim == (3 if layout == "padded" else 2)
        return (predicted["atoms", "forces"] - batch["atoms", "forces"]).square().sum()

    data, validation = frames(8), mb.pack(frames(3, seed=5))
    model = train(data, tmp_path, loss=loss, layout=layout, validation=validation)
    errors = (
        mb.predict(model, validation)["atoms", "predicted_forces"] - validation["atoms", "forces"]
    )
    assert min(line["validation_loss"] for line in history(tmp_path)) == pytest.approx(
        float(errors.square().sum())
    )
    with pytest.raises(mb.MolbatchError, match="Pass it as loss="):
        train(data, tmp_path, resume=True, validation=validation)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": lambda predicted, batch: predicted["energy"]}, "one number"),
        ({"loss": lambda predicted, batch: predicted["energy"].detach().mean()}, "does not depend"),
        ({"layout": "padded"}, "layout= is for"),
        ({"loss": nn.MSELoss()}, "not two tensors"),
        ({"test": mb.pack(frames(2)).exclude("energy", ("atoms", "forces"))}, "No test frame"),
        ({"callback": 3}, "callback= takes"),
        ({"test": frames(2), "test_size": 2}, "either test data or test_size"),
        ({"resume": True}, "need a folder"),
    ],
)
def test_mistakes_are_explained(settings, message):
    with pytest.raises(mb.MolbatchError, match=message):
        train(frames(8), None, **settings)


def test_an_exception_in_the_callback_leaves_a_run_that_resumes(tmp_path):
    class Pruned(Exception):
        pass

    def prune(line):
        raise Pruned(line["step"], line["validation_loss"])

    with pytest.raises(Pruned) as caught:
        train(frames(), tmp_path, steps=4, validate_every=2, callback=prune)
    assert caught.value.args == (2, history(tmp_path)[0]["validation_loss"])
    assert train(frames(), tmp_path, resume=True).run_summary["steps"] == 4


def test_test_data_terms_and_waiting_are_reported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test = mb.stack(frames(5, seed=3))
    model = train(frames(), None, test=test, steps=3)
    assert not list(tmp_path.iterdir())
    summary = json.loads(json.dumps(model.run_summary))
    expected = mb.evaluate(model, test)["forces"]["mae"]
    assert summary["test"]["errors"]["forces"]["mae"] == pytest.approx(expected)
    for line in summary["history"]:
        for part in ("training", "validation"):
            assert np.sum(list(line[f"{part}_terms"].values())) == pytest.approx(
                line[f"{part}_loss"]
            )
        assert list(line["training_terms"]) == ["energy", "forces"] and line["waiting_seconds"] > 0


def test_gaps_in_whole_numbers_are_never_zeros_and_a_missing_charge_is():
    class Reads(nn.Module):
        def forward(self, batch):
            return batch.set("seen", batch["few"] + batch["charge"])

    data = mb.cat([labelled()[:2], labelled()[2:3].exclude("few")])
    seen = mb.predict(Reads(), data)["predicted_seen"]
    assert seen[:2].tolist() == data["few"][:2].tolist() and seen[2].isnan()

    def loss(predicted, batch):
        return (predicted["has_carbon"] - batch["has_carbon"]).square().mean()

    gaps = mb.cat([labelled()[:8], labelled()[8:].exclude("has_carbon")])
    with pytest.raises(mb.MolbatchError, match=r"not finite.*mb\.present"):
        train(gaps, None, Counts(1), targets="has_carbon:class", loss=loss, validation_size=0)


def test_batch_norm_survives_a_last_batch_of_one_and_an_energy_needs_no_positions():
    module = nn.Sequential(Counts(4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    data = labelled()[:11].exclude(("atoms", "forces"))
    model = train(data, None, module, batch_size=5, epochs=2, validation_size=0)
    assert ("atoms", "predicted_forces") not in mb.predict(model, data)
