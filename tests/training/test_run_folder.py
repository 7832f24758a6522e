"""A run's folder under a second run, a full disk and a sudden end."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from training_support import frames, history, same_weights, train

import molbatch as mb
from molbatch.training.checkpoints import Checkpoint
from molbatch.training.soap import Soap


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def fill_disk_after(patch, files):
    """Let only so many more files reach the disk."""
    left = iter(range(files))

    def sync(_):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    patch.setattr(os, "fsync", sync)


def test_a_second_run_in_a_folder_is_refused(tmp_path, monkeypatch):
    model, step, refusals = train(frames(), tmp_path), Soap.step, []
    others = [
        lambda: train(frames(), tmp_path, resume=True),
        lambda: train(frames(), tmp_path, overwrite=True),
        lambda: train(frames(), tmp_path),
        lambda: model.save(tmp_path / "model.safetensors"),
    ]

    def intrude(self, rate, loss):
        monkeypatch.setattr(Soap, "step", step)
        step(self, rate, loss)
        with ThreadPoolExecutor(1) as pool:
            refusals.extend(pool.submit(other).exception() for other in others)

    monkeypatch.setattr(Soap, "step", intrude)
    train(frames(), tmp_path, resume=True, steps=4)
    assert ["Another run is writing" in str(refusal) for refusal in refusals] == [True] * 4
    assert [line["step"] for line in history(tmp_path)] == [1, 2, 3, 4]


@pytest.mark.parametrize("files", range(3))
def test_a_run_that_ends_early_left_nothing_or_can_be_resumed(tmp_path, monkeypatch, files):
    out = tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(mb.MolbatchError, match="No space"):
        fill_disk_after(patch, files)
        train(frames(), out)
    assert out.exists() == bool(files)
    model = train(frames(), out, **({"resume": True} if files else {}))
    assert same_weights(model, train(frames(), tmp_path / "whole"))
    assert contents(out).keys() == contents(tmp_path / "whole").keys()


def test_files_without_a_checkpoint_get_advice_that_works(tmp_path):
    (tmp_path / "settings.toml").write_text("steps = 2")
    for settings in ({}, {"resume": True}):
        with pytest.raises(mb.MolbatchError, match=r"no checkpoint.*--overwrite"):
            train(frames(), tmp_path, **settings)
    assert same_weights(train(frames(), tmp_path, overwrite=True), mb.load_model(tmp_path))


def test_overwriting_keeps_the_model_and_its_split_until_the_new_is_whole(tmp_path, monkeypatch):
    train(frames(), tmp_path)
    before = contents(tmp_path)
    for files in range(4):
        with monkeypatch.context() as patch, pytest.raises(mb.MolbatchError, match="No space"):
            fill_disk_after(patch, files)
            train(frames(), tmp_path, overwrite=True, seed=1)
        kept = ["model.safetensors", "split.npz"] if files else before
        assert all(contents(tmp_path)[name] == before[name] for name in kept)
    train(frames(), tmp_path, resume=True)
    train(frames(), tmp_path / "whole", seed=1)
    assert same_weights(mb.load_model(tmp_path), mb.load_model(tmp_path / "whole"))
    data = mb.Dataset(mb.stack(frames()))
    found, wanted = (data.load_split(out / "split.npz") for out in (tmp_path, tmp_path / "whole"))
    assert torch.equal(found.positions["validation"], wanted.positions["validation"])


def test_a_checkpoint_with_nan_weights_is_refused(tmp_path):
    train(frames(), tmp_path)
    saved = Checkpoint.read(tmp_path / "checkpoint.safetensors")
    saved.tensors["model/scaling.scale"][0] = torch.nan
    saved.write(tmp_path / "checkpoint.safetensors")
    with pytest.raises(mb.MolbatchError, match=r"scaling\.scale' is not finite"):
        train(frames(), tmp_path, resume=True)


@pytest.mark.parametrize(
    "text",
    ["targets = " + "[" * 5000 + "]" * 5000, "a = " + "{a=" * 5000, "a." * 100_000 + "a = 1"],
    ids=["lists", "tables", "key"],
)
def test_deeply_nested_settings_are_refused(tmp_path, text):
    (tmp_path / "deep.toml").write_text(text)
    with pytest.raises(mb.MolbatchError, match=r"deep\.toml is nested too deeply"):
        train(frames(), tmp_path / "run", config=tmp_path / "deep.toml")


def test_a_huge_model_is_refused_before_the_data_is_read(tmp_path):
    with pytest.raises(mb.MolbatchError, match="features can be at most 4,096"):
        mb.train(tmp_path / "missing.xyz", tmp_path / "run", features=100_000)
    assert not (tmp_path / "run").exists()
