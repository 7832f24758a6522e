"""Users' files hold these values, which the first release gave. None of them may change."""

import json

import numpy as np
import pytest
import torch

import molbatch as mb


@pytest.fixture
def data():
    def chain(atoms):
        positions = torch.arange(3.0 * atoms, dtype=torch.float64).reshape(atoms, 3) / 2
        return {"atoms": {"numbers": torch.ones(atoms, dtype=torch.long), "positions": positions}}

    return mb.Dataset([chain(2 + n % 5) for n in range(12)])


def test_fingerprints_of_every_kind_of_view(data):
    views = {
        "9227720bd507": data,
        "205b2db9eb69": data[::2],
        "d36fa40a7b41": data[[3, 1]],
        "986f5d575a04": data + data,
        "3ff0604c4f13": mb.Dataset.interleave([data, data]),
        "8a24feb55fae": mb.Dataset.zip(data, other=data),
    }
    assert [view.fingerprint()[:12] for view in views.values()] == list(views)


def test_a_seeded_split_and_its_file(data, tmp_path):
    data.split(a=4, b=None, seed=1).save(tmp_path / "split.npz")
    with np.load(tmp_path / "split.npz") as saved:
        assert np.flatnonzero(saved["owners"] == 0).tolist() == [2, 4, 7, 9]
        assert json.loads(str(saved["about"])) == {
            "names": ["a", "b"],
            "by": None,
            "seed": 1,
            "version": 1,
            "identity": "a3bb4959c0b6aa5736465bdc846290fbe551e313f81f03e8f2cbdf04c53de3ac",
        }


def test_seeded_batches_and_the_loaders_state(data):
    options = {"shuffle": True, "seed": 1, "with_index": True, "transforms": mb.Center()}
    loader = mb.Loader(data, max_pairs=40, cutoff=3.0, **options)
    batches = [batch["dataset_index"].tolist() for batch in loader]
    assert batches == [[6, 9, 1, 4, 5, 0, 7, 10], [8, 11, 3, 2]]
    assert loader.state_dict() == {
        "version": 1,
        "epoch": 1,
        "step": 0,
        "seed": 1,
        "data": data.fingerprint(),
        "molecules": 12,
        "world_size": 0,
        "settings": {
            "batch_size": None,
            "max_atoms": None,
            "max_pairs": 40,
            "max_padded_atoms": None,
            "shuffle": True,
            "by_size": False,
            "steps_per_epoch": None,
            "cutoff": 3.0,
            "pair counts": "pairs-3.0-stored-moved",
            "fixed width": False,
        },
    }
