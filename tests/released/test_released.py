"""Files that the release wrote open and resume with its numbers. See released_support.py."""

import gzip
import json
import pickle
import shutil

import pytest
import torch
from released_support import (
    FILES,
    MOMENTA,
    POSITIONS,
    TRAJECTORIES,
    make_history,
    open_datasets,
    push_scaled,
    read_with_pairs,
    resume_loader,
    run_dynamics,
)
from tensordict import LazyStackedTensorDict

import molbatch as mb

ANSWERS = json.loads((FILES / "answers-v1.json").read_text())
STATES = json.loads((FILES / "loaders-v1.json").read_text())


@pytest.fixture
def folder(tmp_path):
    """A copy of the kept files, since resuming writes to them."""
    return shutil.copytree(FILES, tmp_path / "files")


def test_every_kind_of_dataset_keeps_its_fingerprint(folder):
    found = {name: data.fingerprint() for name, data in open_datasets(folder).items()}
    assert found == ANSWERS["fingerprints"]


@pytest.mark.parametrize("name", STATES)
def test_a_loader_resumes_in_the_middle_of_an_epoch(folder, name):
    found = resume_loader(open_datasets(folder)[name], STATES[name])
    expected = ANSWERS["loaders"][name]
    assert found == {**expected, "rotated": pytest.approx(expected["rotated"], abs=1e-12)}


@pytest.mark.filterwarnings("error:.*mixes two models")
@pytest.mark.parametrize("name", TRAJECTORIES)
def test_a_trajectory_resumes_as_the_unbroken_run_went_on(folder, name):
    kept = mb.pack(mb.read(folder / name))
    end = run_dynamics(folder, folder / name, 5, resume=True)
    for key in (POSITIONS, MOMENTA):
        expected = torch.tensor(ANSWERS["trajectories"][name][key[1]], dtype=torch.float64)
        torch.testing.assert_close(end[key], expected, rtol=0, atol=1e-10)
    frames = mb.pack(mb.read(folder / name))
    assert frames["step"].tolist() == [0, 0, 2, 2, 4, 4, 5, 5]
    assert mb.equal(frames[:4], kept)


def test_a_history_goes_on_from_its_state():
    history = make_history()
    history.load_state_dict(torch.load(FILES / "history-v1.pt", weights_only=True))
    result = push_scaled(history, FILES, 5)
    # The second molecule was reset after the fourth frame.
    scales = torch.tensor([[3, 4, 5], [3, 4, 5], [0, 0, 5], [0, 0, 5]])
    expected = result[POSITIONS][:, None] / 5 * scales[..., None]
    assert torch.equal(result["atoms", "positions_history"], expected)
    assert result["history_mask"].tolist() == [[True, True, True], [False, False, True]]


@pytest.mark.parametrize(("name", "kind"), [("packed", mb.Batch), ("lazy", LazyStackedTensorDict)])
def test_a_pickled_batch_opens(name, kind):
    x = pickle.loads((FILES / f"{name}-v1.pickle").read_bytes())
    fresh = read_with_pairs(FILES)
    assert isinstance(x, kind)
    assert mb.equal(x, fresh)
    assert mb.equal(mb.select(x, [2, 0]), fresh[[2, 0]])
    assert mb.pack(x)["energy"][:2].tolist() == [-7.5, -18.0]
    assert mb.present(x, "energy").tolist() == [True, True, False]
    assert mb.counts(x, "pairs").tolist() == [2, 8, 2]
    assert mb.Dataset(x).meta == mb.Dataset(fresh).meta


def test_a_pickled_pyg_graph_opens():
    graph = pickle.loads((FILES / "pyg-v1.pickle").read_bytes())
    assert mb.equal(mb.from_pyg(graph), read_with_pairs(FILES))


def test_models_that_were_saved_whole_give_their_answers(tmp_path):
    with gzip.open(FILES / "models-v1.pt.gz") as file:
        saved = torch.load(file, weights_only=False)
    batch = mb.pack(mb.read(FILES / "frames.xyz"))
    assert [type(model) for model, _ in saved] == [mb.nn.Moments, mb.nn.PaiNN, mb.nn.SchNet]
    for model, forces in saved:
        model.save(tmp_path / "model.safetensors")
        for reopened in (model, mb.load_model(tmp_path / "model.safetensors")):
            torch.testing.assert_close(
                reopened(batch)["atoms", "forces"], forces, atol=1e-4, rtol=1e-5
            )
