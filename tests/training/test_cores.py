"""Training on a CPU's tape and threads, and the defaults that follow from time, data and cores."""

import signal
import tomllib

import pytest
import torch
from training_support import frames, history, partly_labelled, same_weights, train

import molbatch as mb
from molbatch.nn.fusion import plans
from molbatch.training.taped_step import TapedStep


@pytest.fixture
def set_threads(monkeypatch):
    before = torch.get_num_threads()
    monkeypatch.setattr(plans, "WORK_PER_SHARD", 1)
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("loss", ["norm", "squared"])
def test_a_taped_step_is_the_step_of_autograd(tmp_path, monkeypatch, set_threads, loss):
    set_threads(2)
    molecules, steps, find = partly_labelled(), [], TapedStep.find_gradient
    for number, molecule in enumerate(molecules):
        molecule["weight"] = 1.0 + number % 3
    monkeypatch.setattr(TapedStep, "find_gradient", lambda *a: steps.append(1) or find(*a))
    settings = {"steps": 6, "batch_size": 5, "layers": 2, "dtype": "float64", "loss": loss}
    settings |= {"frame_weight_key": "weight", "weight_decay": 0.1, "device": "cpu"}
    taped = train(molecules, tmp_path / "taped", **settings)
    with mb.nn.backend("torch"):
        plain = train(molecules, tmp_path / "plain", **settings)
    assert len(steps) == 6
    torch.testing.assert_close(taped.state_dict(), plain.state_dict(), rtol=0, atol=1e-6)
    for ours, theirs in zip(history(tmp_path / "taped"), history(tmp_path / "plain"), strict=True):
        assert ours["training_terms"] == pytest.approx(theirs["training_terms"], rel=1e-5)
        assert ours["gradient_norm"] == pytest.approx(theirs["gradient_norm"], rel=1e-5)


@pytest.mark.parametrize("model", ["moments", "schnet"])
def test_a_run_on_threads_resumes_exactly_and_gives_them_back(tmp_path, set_threads, model):
    def interrupt(line):
        if line["step"] == 35:
            signal.raise_signal(signal.SIGINT)

    set_threads(2)
    settings = {"steps": 70, "validate_every": 35, "features": 8, "layers": 1, "device": "cpu"}
    whole = train(frames(), tmp_path / "whole", model, **settings)
    with pytest.raises(KeyboardInterrupt):
        train(frames(), tmp_path / "broken", model, callback=interrupt, **settings)
    assert torch.get_num_threads() == 2
    assert same_weights(train(frames(), tmp_path / "broken", resume=True, device="cpu"), whole)
    mb.dynamics(whole, mb.stack(frames(2)), 2)
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize(("cutoff", "radial"), [(3, 8), (10, 16)])
def test_a_long_cutoff_gets_more_radial_functions(cutoff, radial):
    with mb.nn.backend("torch"):
        assert train(frames(6), None, cutoff=cutoff).radial == radial


@pytest.mark.parametrize(
    ("count", "cores", "given", "expected"),
    [
        (24, 1, {"minutes": 0.5}, (32, 2, 14, 25)),
        (24, 1, {"minutes": 3}, (32, 3, 14, 25)),
        (24, 1, {"minutes": 60}, (32, 4, 14, 25)),  # So few labels need no more channels.
        (800, 1, {"minutes": 60}, (48, 4, 14, 25)),
        (800, 1, {"minutes": 60, "layers": 1, "optimizer": "adam"}, (48, 1, 14, 0)),
        (800, 1, {"minutes": 60, "epochs": 2}, (32, 2, 14, 25)),
        (800, 4, {"minutes": 0.5}, (32, 3, 28, 25)),
        (800, 4, {"epochs": 2}, (32, 2, 14, 25)),
    ],
)
def test_the_size_follows_the_time_data_and_cores(
    tmp_path, set_threads, count, cores, given, expected
):
    set_threads(cores)
    data = mb.stack(frames(24) * (count // 24))
    settings = {"validation_size": 0, "validate_every": 1, "device": "cpu", **given}
    with mb.nn.backend("torch"):  # Each size would compile loops of its own.
        mb.train(data, tmp_path, callback=lambda _: True, progress=False, **settings)
    used = tomllib.loads((tmp_path / "settings.toml").read_text())
    names = "features", "layers", "batch_size", "slow_momentum"
    assert tuple(used[name] for name in names) == pytest.approx(expected, rel=0.1)
    decay = 10 * used["learning_rate"] if used["slow_momentum"] else 0
    assert used["weight_decay"] == pytest.approx(decay)
    assert (used["learning_rate"] < 5e-3) == ("epochs" not in given)
