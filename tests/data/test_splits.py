import json
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from rdkit import Chem
from rdkit.Chem import AllChem
from rdkit.Chem.Scaffolds import MurckoScaffold
from store_support import molecules, plain

import molbatch as mb
from molbatch.data.groups import group_ids


def sizes(splits):
    return [len(view) for view in splits.values()]


def test_random_splits_are_seeded_exact_and_complete():
    data = mb.Dataset(plain(range(103)))
    splits = data.split(train=0.7, validation=0.2, test=0.1, seed=1)
    assert sizes(splits) == [72, 21, 10]
    assert sorted(torch.cat([view["id"] for view in splits.values()]).tolist()) == list(range(103))
    assert torch.equal(splits["test"]["id"], splits.positions["test"])
    for seed in (1, 2):
        again = data.split(train=0.7, validation=0.2, test=0.1, seed=seed)
        assert torch.equal(again["test"]["id"], splits["test"]["id"]) == (seed == 1)
    assert sizes(data.split(train=None, test=0.001)) == [102, 1]
    given = data.split(train=None, test=[5, 7], validation=1)
    assert sizes(given) == [100, 2, 1] and given["test"]["id"].tolist() == [5, 7]


@pytest.mark.parametrize(
    "asked",
    [
        {}, {"a": 0.5, "b": 0.4}, {"a": 0.8, "b": 0.3, "c": None}, {"a": None, "b": None},
        {"a": 11}, {"a": -1, "b": None}, {"a": "half", "b": None},
        {"a": [0], "b": [0], "c": None}, {"a": [0, 1]}, {"a": 1.0, "seed": -1},
        {"a": 0.5, "b": 0.5, "by": "formula"}, {"a": 1.0, "by": "nothing"},
    ],
)  # fmt: skip
def test_sizes_that_would_lose_molecules_are_refused(asked):
    with pytest.raises(mb.MolbatchError):
        mb.Dataset(plain(range(10))).split(**asked)


@given(st.lists(st.integers(1, 30), min_size=3, max_size=60), st.integers(0, 9))
def test_groups_stay_whole_and_no_part_is_empty(members, seed):
    groups = torch.repeat_interleave(torch.tensor(members))
    data = mb.Dataset(plain(range(len(groups)), family=groups))
    counts = [len(data) - 2 * max(len(data) // 10, 1), *[max(len(data) // 10, 1)] * 2]
    splits = data.split(**dict(zip("abc", counts, strict=True)), by="family", seed=seed)
    for one, other in combinations(splits.values(), 2):
        assert not set(one["family"].tolist()) & set(other["family"].tolist())
    assert sum(sizes(splits)) == len(data) and min(sizes(splits)) > 0
    assert np.abs(np.subtract(sizes(splits), counts)).max() <= 2 * max(members)


def test_formulas_ignore_the_order_of_atoms():
    data = mb.Dataset(molecules(80))
    formulas = [tuple(sorted(one["atoms", "numbers"].tolist())) for one in data]
    distinct = list(dict.fromkeys(formulas))
    assert group_ids(data, "formula").tolist() == [distinct.index(one) for one in formulas]
    with pytest.raises(mb.MolbatchError, match="have no 'charge'"):
        data.split(a=0.5, b=0.5, by="charge")


@pytest.mark.parametrize("with_bonds", [True, False])
def test_scaffolds_agree_with_rdkit(with_bonds):
    smiles = ["c1ccccc1C", "Oc1ccccc1", "CCO", "CC", "c1ccncc1", "C1CC1CC1CC1", "C1CC1CC1CC1F"]
    smiles += ["C1CC1C1CC1", "c1ccc2ccccc2c1", "Cc1ccncc1N"]
    mols = [Chem.AddHs(Chem.MolFromSmiles(text)) for text in smiles]
    assert all(AllChem.EmbedMolecule(mol, randomSeed=1) == 0 for mol in mols)
    data = mb.Dataset(mols)
    data = data if with_bonds else data.map(lambda batch: batch.without(["bonds"]))
    scaffolds = [MurckoScaffold.MurckoScaffoldSmiles(text) for text in smiles]
    distinct = list(dict.fromkeys(scaffolds))
    assert group_ids(data, "scaffold").tolist() == [distinct.index(one) for one in scaffolds]


def test_saved_splits_load_for_the_same_molecules_alone(tmp_path):
    data, path = mb.Dataset(molecules(20)), tmp_path / "split.npz"
    splits = data.split(train=0.75, test=0.25)
    splits.save(path)
    store = data.save(tmp_path / "a")
    store.load_split(path).save()
    store.append(molecules(3))
    assert torch.equal(mb.Dataset(store.path).load_split()["test"]["id"], splits["test"]["id"])
    for other in (data[::-1], data[:10], mb.Dataset(molecules(20, seed=1))):
        with pytest.raises(mb.MolbatchError, match="other molecules"):
            other.load_split(path)
    with pytest.raises(mb.MolbatchError, match="overwrite"):
        splits.save(path)
    np.savez(path, about=json.dumps({"version": 2}))
    with pytest.raises(mb.MolbatchError, match="Upgrade"):
        data.load_split(path)
    path.write_text("0,1,2")
    with pytest.raises(mb.MolbatchError, match="not a saved split"):
        data.load_split(path)
