"""Stratified splits and folds, against counts made by hand, and split files that are damaged."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from store_support import plain

import molbatch as mb

SIZES = {"train": 0.8, "validation": 0.1, "test": 0.1}
RNG = np.random.default_rng(0)
CLASSES = torch.tensor(RNG.permutation([0] * 900 + [1] * 70 + [2] * 20 + [3] * 10))
TASKS = torch.tensor(RNG.random((1000, 6)) < 0.06).double()
TASKS[torch.tensor(RNG.random((1000, 6)) < 0.2)] = torch.nan
DATA = mb.Dataset(
    plain(
        range(1000),
        kind=CLASSES,
        value=torch.tensor(RNG.lognormal(size=1000)),
        group=torch.tensor(RNG.geometric(0.008, 1000)),
        tasks=TASKS,
    )
)


def assert_shares(splits, members, within):
    """Each part has its share of each column of the [len, k] mask `members`."""
    for places in splits.positions.values():
        due = members.sum(0) * len(places) / len(members)
        assert (members[places].sum(0) - due).abs().max() <= within


@pytest.mark.parametrize("seed", range(3))
def test_each_part_has_its_share_of_each_class(seed):
    splits = DATA.split(**SIZES, stratify="kind", seed=seed)
    assert [len(part) for part in splits.values()] == [800, 100, 100]
    assert Counter(splits["test"]["kind"].tolist()) == {0: 90, 1: 7, 2: 2, 3: 1}
    again = DATA.split(**SIZES, stratify="kind", seed=0)
    assert torch.equal(again["test"]["id"], splits["test"]["id"]) == (seed == 0)


def test_a_continuous_field_is_stratified_by_its_tenths():
    tenths = torch.nn.functional.one_hot(DATA["value"].argsort().argsort() // 100)
    assert_shares(DATA.split(**SIZES, stratify="value"), tenths, 0.01)


def test_several_classes_with_gaps_and_groups():
    members = torch.cat([TASKS == 1, TASKS == 0, TASKS.isnan()], 1)
    assert_shares(DATA.split(**SIZES, stratify="tasks"), members, 2)
    splits = DATA.split(**SIZES, stratify=["tasks", "kind"], by="group")
    assert_shares(splits, torch.cat([TASKS == 1, CLASSES[:, None] == 1], 1), 2)
    assert [len(part) for part in splits.values()] == pytest.approx([800, 100, 100], abs=3)
    groups = [set(part["group"].tolist()) for part in splits.values()]
    assert sum(map(len, groups)) == len(set().union(*groups))


def test_a_blank_is_not_the_class_0_and_text_is_a_class(tmp_path):
    data = mb.Dataset([{"a": 0, "t": "x"}, {"t": "x"}, {"a": 1, "t": "y"}, {"a": 0}] * 10)
    for key in ("a", "t"):
        splits = data.split(train=None, test=0.2, stratify=key, seed=3)
        assert splits["test"].present(key).sum() == 6
    assert splits["test"]["t"].count("y") == 2
    splits.save(tmp_path / "split.npz")
    loaded = data.load_split(tmp_path / "split.npz")
    assert torch.equal(loaded.positions["test"], splits.positions["test"])


@pytest.mark.parametrize("by", [None, "group"])
@pytest.mark.parametrize("stratify", [None, "kind"])
def test_folds_validate_each_molecule_once(by, stratify):
    folds = DATA.folds(7, by=by, stratify=stratify)
    held_out = torch.cat([fold["validation"]["id"] for fold in folds])
    assert sorted(held_out.tolist()) == list(range(1000))
    for fold in folds:
        assert len(fold["validation"]) == pytest.approx(1000 / 7, abs=8 if by else 0.9)
        both = torch.cat([fold["train"]["id"], fold["validation"]["id"]])
        assert sorted(both.tolist()) == list(range(1000))
        if by:
            assert not torch.isin(fold["train"][by], fold["validation"][by]).any()
        if stratify:
            assert_shares(fold, torch.nn.functional.one_hot(CLASSES), 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DATA.split(**SIZES, stratify="kinds"), "kinds"),
        (lambda: DATA.split(**SIZES, stratify=("atoms", "numbers")), "not a per-molecule"),
        (lambda: DATA.split(**SIZES, stratify=CLASSES), "field's name"),
        (lambda: DATA.folds(1), "from 2 up"),
        (lambda: DATA[:3].folds(5), "too few for 5 folds"),
        (lambda: DATA.folds(5, by="kind"), "4 groups, too few for 5 folds"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(mb.MolbatchError, match=message):
        call()


def test_a_damaged_split_file_is_refused_or_gives_the_same_parts(tmp_path):
    data, path = DATA[:40], tmp_path / "split.npz"
    splits = data.split(**SIZES)
    splits.save(path)
    whole = path.read_bytes()
    with np.load(path) as saved:
        owners, about = saved["owners"], json.loads(str(saved["about"]))
    for at in range(0, len(whole), 3):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            assert torch.equal(data.load_split(path).positions["test"], splits.positions["test"])
        except mb.MolbatchError as error:
            assert str(path) in str(error)
    for wrong_owners, text in [
        (owners + 1, json.dumps(about)),
        (owners[0], json.dumps(about)),
        (owners / 2, json.dumps(about)),
        (owners, json.dumps(about | {"names": ["a", "a", "b"]})),
        (owners, "[" * 100_000),
        (np.zeros(2**24, np.int16), json.dumps(about)),
    ]:
        np.savez_compressed(path, owners=wrong_owners, about=text)
        with pytest.raises(mb.MolbatchError, match=r"damaged|other molecules"):
            data.load_split(path)


def test_a_large_group_full_of_one_class_stays_out_of_a_small_part():
    series = torch.tensor([0] * 40 + [1] * 400 + [*range(2, 562)])
    active = series % 25 == 0
    data = mb.Dataset(plain(range(1000), series=series, active=active))
    for seed in range(5):
        splits = data.split(**SIZES, by="series", stratify="active", seed=seed)
        assert_shares(splits, active[:, None], 1)
