import warnings

import numpy as np
import pytest
import torch
from ase.build import molecule
from ase.calculators.emt import EMT
from scipy import stats

import molbatch as mb

pytestmark = pytest.mark.filterwarnings("ignore:.*(closer|densely|unlike)")


def frames(count, seed, spreads=(0.02, 0.06)):
    rng, made = np.random.default_rng(seed), []
    for place in range(count):
        atoms = molecule(("CH3OH", "H2O")[place % 2])
        atoms.positions += rng.normal(0, rng.uniform(*spreads), atoms.positions.shape)
        atoms.calc = EMT()
        atoms.get_forces()
        made.append(atoms)
    return mb.pack(mb.stack(made))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, training = tmp_path_factory.mktemp("model") / "model.safetensors", frames(80, 0)
    model = mb.train(training, None, steps=300, features=8, validation_size=0, progress=False)
    model.fit_uncertainty(training, frames(40, 1)).save(path)
    return path


def errors_and_uncertainties(model, data):
    out = mb.predict(model, data)
    errors = (out["atoms", "predicted_forces"] - data["atoms", "forces"]).norm(dim=1)
    return errors, out["atoms", "predicted_uncertainties"]


def test_it_is_a_power_of_the_leverage_in_a_linear_fit(saved):
    model, training, other = mb.load_model(saved).double(), frames(80, 0), frames(10, 2)
    found = errors_and_uncertainties(model, other)[1]
    design, asked = (
        np.pad(mb.embed(model, x)["atoms", "embedding"], [(0, 0), (0, 1)], constant_values=1)
        for x in (training, other)
    )
    seen, hydrogens = training["atoms", "numbers"] == 1, other["atoms", "numbers"] == 1
    leverage = (asked[hydrogens] @ np.linalg.pinv(design[seen], rcond=1e-4)) ** 2
    assert stats.spearmanr(leverage.sum(1), found[hydrogens]).statistic > 0.9


def test_it_is_calibrated_and_ranks_errors_on_other_frames(saved):
    errors, expected = errors_and_uncertainties(saved, frames(100, 3))
    assert 0.7 < errors.mean() / expected.mean() < 1.4
    errors, wider = errors_and_uncertainties(saved, frames(100, 4, (0.02, 0.15)))
    assert stats.spearmanr(errors, wider).statistic > 0.5
    assert wider.mean() > 2 * expected.mean()


def test_predict_the_calculator_and_frames_agree(saved):
    data = frames(3, 5)
    out = mb.predict(saved, data)
    largest = mb.reduce(out, ("atoms", "predicted_uncertainties"), "max")
    assert torch.equal(out["predicted_uncertainty"], largest)
    assert out.meta.units["predicted_uncertainty",] == "eV/Å"
    unmoved = mb.dynamics(saved, data.select("atoms").exclude(("atoms", "energies")), steps=0)
    assert torch.allclose(unmoved["uncertainty"], largest, rtol=1e-2)
    calculator = mb.Calculator(saved)
    for place, atoms in enumerate(mb.to_ase(data)):
        atoms.calc = calculator
        atoms.get_forces()
        assert "uncertainty" not in calculator.results
        assert calculator.get_property("uncertainty", atoms) == pytest.approx(
            float(largest[place]), 1e-2
        )
        assert calculator.get_property("uncertainties", atoms).shape == (len(atoms),)


def test_an_element_without_training_atoms_is_infinitely_uncertain(saved):
    model, water = mb.load_model(saved), frames(40, 0)[1::2]
    out = mb.predict(model.fit_uncertainty(water, frames(10, 1)), frames(2, 2))
    assert out["predicted_uncertainty"].isinf().tolist() == [True, False]


def test_it_never_outlives_the_weights_that_it_was_fitted_to(saved, tmp_path):
    data = frames(10, 6)
    tuned = mb.train(data, tmp_path, model=saved, steps=2, progress=False)
    for model in (tuned, tmp_path, mb.load_model(saved).with_elements(["N"])):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*uncertainty")
            assert "predicted_uncertainty" not in mb.predict(model, data)
    model = mb.load_model(saved)
    model.sender.data *= 1.001
    with pytest.warns(mb.MolbatchWarning, match="weights have changed"):
        assert "predicted_uncertainty" not in mb.predict(model, data)


def test_a_state_dict_carries_it(saved):
    model = mb.load_model(saved)
    other = mb.nn.Moments(**model.settings)
    other.load_state_dict(model.state_dict())
    data = frames(2, 7)
    assert torch.equal(*(mb.predict(m, data)["predicted_uncertainty"] for m in (model, other)))


def test_what_cannot_be_calibrated_is_refused(saved):
    data = frames(4, 8)
    with pytest.raises(mb.MolbatchError, match="No validation frame has forces"):
        mb.load_model(saved).fit_uncertainty(data, data.exclude(("atoms", "forces")))
    with pytest.raises(mb.MolbatchError, match="needs a model with forces"):
        mb.nn.PaiNN([1, 6, 8], energy=False, targets={"gap": "mean"}).fit_uncertainty(data, data)
