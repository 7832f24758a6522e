"""Classes, vectors and tensors, several sources of labels, and what fine-tuning can add."""

import json

import numpy as np
import pytest
import torch
from fields_support import SMILES, BondSums, Polar, make, polar_molecules
from hypothesis import given, strategies as st
from torchmetrics.functional.classification import binary_auroc, binary_average_precision
from training_support import frames, same_weights, tiny_model, train
from typer.testing import CliRunner

import molbatch as mb
from molbatch.cli import app
from molbatch.nn.classes import score_class

SHAPED = {"mu": "vector", "alpha": "tensor", "field": "atom_vector", ("atoms", "born"): "tensor"}


@given(st.lists(st.tuples(st.booleans(), st.integers(-3, 3)), min_size=1, max_size=30))
def test_scores_of_a_class_are_torchmetrics(rows):
    labels, logits = torch.tensor(rows).T
    found = score_class(labels.double(), logits.double())
    assert found["accuracy"] == pytest.approx(np.mean([a == (b > 0) for a, b in rows]))
    if len(labels.unique()) == 1:
        assert found["auroc"] is None
        return
    probabilities = logits.double().sigmoid()
    assert found["auroc"] == pytest.approx(float(binary_auroc(probabilities, labels)), abs=1e-6)
    expected = float(binary_average_precision(probabilities, labels))
    assert found["average_precision"] == pytest.approx(expected, abs=1e-6)


@pytest.fixture
def table(tmp_path):
    """Substituted rings: whether they have N, whether they have O (with gaps), and their size."""
    rings = ["C1CC1", "C1CCC1", "C1CCCC1", "C1CCCCC1", "c1ccccc1", "C1CC=CC1", "C1CCCCCC1"]
    groups = ["N", "O", "C", "CN", "CO", "CC", "NCO", "F", "OCC", "CCN"]
    texts = [group + ring for ring in rings for group in groups] + ["[Se]=C1CCCCCCC1"]
    rows = [
        f"{s},{int('N' in s)},{'' if k % 3 else int('O' in s)},{len(s)}"
        for k, s in enumerate(texts)
    ]
    (tmp_path / "rings.csv").write_text("\n".join(["smiles,has N,has_o,size", *rows]) + "\n")
    return tmp_path / "rings.csv"


@pytest.mark.filterwarnings("ignore:.*(held-out frames have|molecule had) Se")
def test_one_command_goes_from_a_table_to_test_metrics(table, tmp_path, drawing):
    run, out = tmp_path / "run", tmp_path / "out.csv"
    words = ["train", table, "--out", run, "--model", "mpnn", "--features", 16, "--steps", 60]
    words += ["--targets", "has N:class", "--targets", "has_o:class", "--targets", "size"]
    words += [
        "--split-by",
        "scaffold",
        "--test-size",
        20,
        "--target-weights",
        "size=0.05",
        "--learning-rate",
        0.02,
        "--validate-every",
        30,
    ]
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    errors = json.loads((run / "summary.json").read_text())["test"]["errors"]
    assert errors["has N"]["auroc"] > 0.95 and errors["has_o"]["frames"] < errors["has N"]["frames"]
    assert errors["class_mean"]["auroc"] == pytest.approx(
        np.mean([errors[n]["auroc"] for n in ("has N", "has_o")])
    )
    assert "average precision" in result.output and (run / "roc_test.png").is_file()
    assert mb.load_model(run).targets["size"] == "mean"

    CliRunner().invoke(app, list(map(str, ["predict", run, table, out])), catch_exceptions=False)
    predicted = mb.pack(mb.read(out, conformers=0))
    probabilities, held = predicted["predicted_has_o"], mb.present(predicted, "has_o")
    expected = float(binary_auroc(probabilities[held], predicted["has_o"][held]))
    assert mb.evaluate(run, table)["has_o"]["auroc"] == pytest.approx(expected, abs=1e-5)
    assert 0 < probabilities.min() < probabilities.max() < 1
    assert len(mb.viz.roc_curves(predicted).axes[0].lines) == 3


def test_the_loss_of_a_class_is_the_cross_entropy_of_its_labels(table):
    data = mb.Dataset(table, conformers=0)
    model = mb.train(
        table,
        None,
        targets={"has_o": "class"},
        validation=data,
        steps=2,
        validate_every=2,
        progress=False,
    )
    assert isinstance(model, mb.nn.MPNN)
    x = mb.pack(mb.predict(model, data))
    held = mb.present(x, "has_o")
    expected = torch.nn.functional.binary_cross_entropy(
        x["predicted_has_o"][held], x["has_o"][held].double()
    )
    assert model.run_summary["history"][-1]["validation_loss"] == pytest.approx(float(expected))


def test_labels_that_do_not_suit_their_kind_are_named(table):
    with pytest.warns(mb.MolbatchWarning, match=r"'has N' are all 0 or 1.*has N:class"):
        mb.train(
            table, None, conformers=0, targets="has N", steps=1, validation_size=0, progress=False
        )
    with pytest.raises(mb.MolbatchError, match="'size' is neither 0 nor 1 in frames 0"):
        mb.train(table, None, "mpnn", targets="size:class", validation_size=0)


def test_a_graph_model_of_ones_own_trains_on_a_table_with_rare_elements(table):
    data = mb.Dataset(table, conformers=0)
    model = BondSums([1, 6, 7, 8, 9], targets={"has N": "class"}, energy=False)
    with pytest.warns(mb.MolbatchWarning, match="held-out frames have Se"):
        model = train(data[:70], None, model, test=data[70:])
    assert model.run_summary["test"]["errors"]["has N"]["auroc"] is None


def test_required_fields_reach_training_and_an_absent_one_is_named_first(tmp_path):
    data = polar_molecules(SMILES)
    truth = make(Polar)(data)
    data.update({"energy": truth["energy"], ("atoms", "forces"): truth["atoms", "forces"]})
    model = train(data, tmp_path, make(Polar, form="padded"))
    assert mb.evaluate(model, data)["forces"]["frames"] == len(SMILES)
    with pytest.raises(mb.MolbatchError, match=r"'field' of shape \[3\], and the data has \[1\]"):
        mb.load_model(tmp_path, Polar)(data.copy().set("field", data["field"][:, :1]))
    with pytest.raises(mb.MolbatchError, match=r"Structure 5 .*has no 'field'"):
        train(mb.cat([data[:5], data[5:].exclude("field")]), None, make(Polar))


def test_vectors_and_tensors_are_equivariant_in_moments():
    model = make(
        mb.nn.Moments, elements=[1, 6], cutoff=3.0, features=8, energy=False, targets=SHAPED
    )
    assert {"rotation", "reflection", "translation", "supercell"} <= set(mb.nn.check_model(model))
    out = model(mb.pack(frames(3, elements=(1, 6))))
    assert torch.equal(out["alpha"], out["alpha"].mT)
    assert (out["atoms", "born"] - out["atoms", "born"].mT).abs().max() > 1e-4
    with pytest.raises(mb.MolbatchError, match="only Moments"):
        tiny_model(targets={"mu": "vector"})(mb.pack(frames(2)))


def with_tensors(molecules):
    """Each close pair adds a dyad to its atom's Born charge. The polarisability is their sum."""
    for one in molecules:
        vectors = one["atoms"]["positions"][None] - one["atoms"]["positions"][:, None]
        weights = np.exp(-np.square(vectors).sum(2) / 2)
        dyads = np.einsum("ij,ija,ijb->iab", weights, vectors, vectors)
        one["atoms"]["born"] = dyads + one["atoms"]["numbers"][:, None, None] * np.eye(3)
        one["alpha"] = one["atoms"]["born"].sum(0).flatten()
    return molecules


def test_tensors_are_learnt_beyond_their_isotropic_part():
    data, test = with_tensors(frames(30)), mb.pack(with_tensors(frames(6, seed=9)))
    only = {"energy_weight": 0, "forces_weight": 0, "learning_rate": 0.02, "validate_every": 80}
    model = train(data, None, targets=["alpha:tensor", "atoms.born:tensor"], steps=80, **only)
    born = test["atoms", "born"]
    isotropic = torch.diag_embed(born.diagonal(0, 1, 2).mean(1, keepdim=True).expand(-1, 3))
    assert mb.evaluate(model, test)["born"]["rmse"] < 0.5 * float(
        (born - isotropic).square().mean().sqrt()
    )
    data[3]["alpha"][1] += 30
    with pytest.raises(mb.MolbatchError, match=r"not symmetric.* frame 3"):
        train(data, None, targets="alpha:tensor")


def two_sources():
    low, high = frames(20), frames(20)
    for first, second in zip(low, high, strict=True):
        first["source"], second["source"] = "low", "high"
        second["energy"] += 2 * len(second["atoms"]["numbers"])
    return low + high


def test_each_source_has_its_own_references_and_the_user_picks_one(tmp_path):
    model = train(two_sources(), tmp_path, fidelity_key="source", validation_size=0, steps=5)
    low, high = (np.array(list(model.references(fidelity=n).values())) for n in ("low", "high"))
    np.testing.assert_allclose(high - low, 2.0, atol=1e-6)
    data = mb.pack(two_sources())
    one = mb.evaluate(train(frames(20), None, validation_size=0, steps=5), data[:20])
    assert (
        mb.evaluate(tmp_path, data)["energy_per_atom"]["mae"]
        < 1.5 * one["energy_per_atom"]["mae"] + 50
    )
    bare, expected = data[20:].exclude("source"), mb.predict(model, data[20:])["predicted_energy"]
    with pytest.raises(mb.MolbatchError, match=r"no field 'source'.*\['high', 'low'\]"):
        mb.predict(model, bare)
    model.at_fidelity("high").save(tmp_path / "high.safetensors")
    for found in (
        mb.predict(model, bare, fidelity="high"),
        mb.predict(tmp_path / "high.safetensors", data[:20]),
    ):
        torch.testing.assert_close(found["predicted_energy"], expected)
    (atoms,) = mb.to_ase(bare[:1])
    atoms.calc = mb.Calculator(model, fidelity="high")
    assert atoms.get_potential_energy() == pytest.approx(float(expected[0]))
    forces = [
        mb.predict(model, bare, fidelity=n)["atoms", "predicted_forces"] for n in ("low", "high")
    ]
    assert not torch.equal(*forces)


def test_two_sources_without_a_key_get_a_notice():
    with pytest.warns(mb.MolbatchWarning, match=r"two groups.*fidelity_key"):
        train(two_sources(), None, steps=1)


def test_fine_tuning_adds_a_target_a_charge_and_a_term(tmp_path):
    old, data = train(frames(), None), with_tensors(frames(12, seed=2))
    for place, one in enumerate(data):
        one["charge"] = place % 2
    settings = {"targets": "alpha:tensor", "references": "keep", "learning_rate": 1e-12}
    grown = train(data, tmp_path, old, **settings)
    x = mb.pack(frames(4))
    torch.testing.assert_close(grown(x)["energy"], old(x)["energy"], atol=1e-5, rtol=0)
    assert grown.uses_charge and mb.load_model(tmp_path)(x)["alpha"].shape == (4, 3, 3)
    assert same_weights(train(data, tmp_path, old, resume=True), grown)
    assert [term.name for term in train(frames(), None, old, zbl=True).terms] == ["ZBL"]


def test_replay_keeps_what_the_old_data_taught(tmp_path):
    old, new = frames(24, elements=(1, 6)), frames(24, seed=1, elements=(8,))
    for one in new:
        one["atoms"]["forces"] *= -1
    quick = {"steps": 60, "validation_size": 0, "learning_rate": 0.02, "validate_every": 60}
    first = train(old, None, **quick)
    alone = train(new, None, first, **quick)
    mixed = train(new, tmp_path, first, replay=mb.stack(old), **quick)
    errors = [mb.evaluate(model, mb.stack(old))["forces"]["mae"] for model in (alone, mixed)]
    assert errors[1] < 0.6 * errors[0]
    with pytest.raises(mb.MolbatchError, match="replay data is not"):
        train(new, tmp_path, resume=True)


def test_fit_references_does_what_training_does_first():
    data = mb.stack(frames())
    model, trained = (
        tiny_model().fit_references(data),
        train(data, None, tiny_model(), validation_size=0),
    )
    assert same_weights(model.scaling, trained.scaling) and model.is_calibrated
    assert mb.evaluate(model, data)["energy_per_atom"]["mae"] < 1000
    with pytest.raises(mb.MolbatchError, match="has Si, which the model does not take"):
        model.fit_references(mb.stack(frames(3, elements=(14,))))


@pytest.mark.parametrize("argument", [mb.Dataset(mb.stack(frames(2))), "train.xyz"])
def test_calibrate_refuses_data(argument):
    model = tiny_model()
    with pytest.raises(mb.MolbatchError, match="fit_references"):
        model.calibrate(argument)
    assert not model.is_calibrated


def test_a_source_refuses_an_element_that_it_never_saw():
    data = [one | {"source": "a"} for one in frames(8)]
    data += [one | {"source": "b"} for one in frames(8, elements=(1, 6))]
    with pytest.warns(mb.MolbatchWarning, match="source 'b' has O"):
        model = train(data, None, fidelity_key="source", validation_size=0)
    with pytest.raises(mb.MolbatchError, match="has O, which no training frame of the source 'b'"):
        mb.predict(model, mb.stack(frames(2, elements=(8,))), fidelity="b")
    tuned = train(frames(8), None, model.at_fidelity("b"), validation_size=0)
    assert mb.evaluate(tuned, mb.stack(frames(8)))["energy_per_atom"]["mae"] < 2000


@pytest.mark.filterwarnings("error::molbatch.MolbatchWarning")
def test_a_new_element_or_charge_leaves_the_old_energies_alone():
    old, x = train(frames(), None), mb.pack(frames(4))
    silane = frames(1, elements=(1, 1, 14), seed=3) * 3
    ions = [one | {"charge": 1, "energy": one["energy"] + 10} for one in frames(8)]
    assert set(silane[0]["atoms"]["numbers"]) == {1, 14}
    for data in silane, ions:
        tuned = train(data, None, old, learning_rate=1e-12, validation_size=0)
        torch.testing.assert_close(tuned(x)["energy"], old(x)["energy"], atol=1e-4, rtol=0)
    train(frames(8) + ions, None, steps=1)
