import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import safe_open, save_file
from training_support import frames, history, same_weights, train

import molbatch as mb
from molbatch.training.checkpoints import Checkpoint
from molbatch.training.soap import Soap

VERSION_1 = Path(__file__).with_name("checkpoint_v1.safetensors")


class WithDropout(mb.nn.Potential):
    def __init__(self, elements):
        super().__init__(elements, cutoff=3.0)
        self.weights = torch.nn.Parameter(torch.linspace(-1, 1, 15).view(3, 5))

    def per_atom(self, inputs):
        waves = torch.cos(inputs.vectors.norm(dim=1, keepdim=True) * torch.arange(5))
        waves = torch.nn.functional.dropout(waves, 0.2, self.training)
        pairs = (waves * self.weights[inputs.species[inputs.j]]).sum(1)
        return {"energy": pairs.new_zeros(len(inputs.species)).index_add(0, inputs.i, pairs)}


def after_step(monkeypatch, number, action):
    step = Soap.step

    def wrapped(self, rate, loss):
        step(self, rate, loss)
        if self.steps == number:
            monkeypatch.setattr(Soap, "step", step)
            action()

    monkeypatch.setattr(Soap, "step", wrapped)


def crash():
    raise MemoryError


def assert_same_run(first, second):
    a, b = (Checkpoint.read(out / "checkpoint.safetensors").tensors for out in (first, second))
    assert a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)
    times = {"seconds": 0, "waiting_seconds": 0}
    timeless = [[line | times for line in history(out)] for out in (first, second)]
    assert timeless[0] == timeless[1]


@pytest.mark.parametrize("batches", [{"batch_size": 4}, {"max_atoms": 20, "averaging": 0.9}])
def test_a_run_that_is_stopped_again_and_again_ends_the_same(tmp_path, monkeypatch, batches):
    data, out = mb.stack(frames()), tmp_path / "broken"
    settings = {"steps": 50, "validate_every": 10, "device": "cpu", **batches}
    whole = train(data, tmp_path / "whole", **settings)

    after_step(monkeypatch, 6, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(data, out, **settings)
    assert Checkpoint.read(out / "checkpoint.safetensors").state["loop"]["step"] == 6
    assert mb.load_model(out).elements == (1, 6, 8)
    after_step(monkeypatch, 20, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        train(data, out, resume=True, device="cpu")
    after_step(monkeypatch, 37, crash)
    with pytest.raises(MemoryError):
        train(data, out, resume=True, device="cpu")
    assert same_weights(train(data, out, resume=True, device="cpu"), whole)
    assert_same_run(out, tmp_path / "whole")
    assert same_weights(train(data, out, resume=True, device="cpu"), whole)


def test_a_users_model_with_dropout_resumes_exactly(tmp_path, monkeypatch):
    data, settings = mb.stack(frames()), {"steps": 8, "device": "cpu"}
    train(data, tmp_path / "whole", WithDropout([1, 6, 8]), **settings)
    after_step(monkeypatch, 3, crash)
    with pytest.raises(MemoryError):
        train(data, tmp_path / "broken", WithDropout([1, 6, 8]), **settings)
    with pytest.raises(mb.MolbatchError, match=r"WithDropout.*with an instance"):
        train(data, tmp_path / "broken", resume=True)
    train(data, tmp_path / "broken", WithDropout([1, 6, 8]), resume=True, device="cpu")
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_a_resume_takes_a_new_limit_but_no_other_data_or_settings(tmp_path):
    train(frames(), tmp_path, epochs=1)
    with pytest.raises(mb.MolbatchError, match="began with seed=0"):
        train(frames(), tmp_path, resume=True, seed=1)
    relabelled = frames()
    relabelled[3]["energy"] += 1
    with pytest.raises(mb.MolbatchError, match="training data is not what the run began with"):
        train(relabelled, tmp_path, resume=True)
    train(frames(), tmp_path, resume=True, steps=9)
    assert history(tmp_path)[-1]["step"] == 9


def test_a_missing_damaged_or_newer_checkpoint_is_an_error(tmp_path):
    with pytest.raises(mb.MolbatchError, match="no checkpoint to resume"):
        train(frames(), tmp_path, resume=True)
    train(frames(), tmp_path)
    file = tmp_path / "checkpoint.safetensors"
    whole, model = file.read_bytes(), (tmp_path / "model.safetensors").read_bytes()
    flipped = whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]
    edited = whole.replace(b'seed\\": 0', b'seed\\": 1')
    for damaged in (b"", whole[: len(whole) // 2], flipped, edited, model):
        file.write_bytes(damaged)
        with pytest.raises(mb.MolbatchError, match="is damaged"):
            train(frames(), tmp_path, resume=True)
        assert file.read_bytes() == damaged
    with safe_open(VERSION_1, "pt") as old:
        save_file({}, file, {**old.metadata(), "version": "2"})
    with pytest.raises(mb.MolbatchError, match=r"version 2.*Upgrade"):
        train(frames(), tmp_path, resume=True)


def dimers():
    """Exact in binary, so that the kept checkpoint knows them on any machine."""
    return [
        {
            "energy": np.float64((r - 1.25) ** 2),
            "atoms": {"numbers": [1, z], "positions": np.array([[0, 0, 0], [r, 0, 0]])},
        }
        for z in (6, 8)
        for r in (1.0, 1.25, 1.5, 1.75)
    ]


def test_a_checkpoint_of_version_1_still_resumes(tmp_path):
    """The file is from step 21 of 24, with `validate_every=20` and `validation_size=0`."""
    shutil.copy(VERSION_1, tmp_path / "checkpoint.safetensors")
    saved = Checkpoint.read(VERSION_1)
    model = train(dimers(), tmp_path, WithDropout([1, 6, 8]), resume=True)
    assert [line["step"] for line in history(tmp_path)] == [20, 24]
    assert history(tmp_path)[0] == saved.state["loop"]["history"][0]
    assert 0 < (model.weights.cpu() - saved.tensors["model/weights"]).abs().max() < 0.01
