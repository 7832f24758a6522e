"""Sampling weights and drop_last."""

import json
from itertools import islice

import numpy as np
import pytest
import torch
from loading_support import dataset, flat, ids, molecules

import molbatch as mb

DATA = dataset().map(lambda batch: {"weight": batch["id"] % 4})
WEIGHTS = np.arange(60) % 4
PLANS = [
    {"batch_size": 7},
    {"batch_size": 7, "by_size": True},
    {"max_atoms": 50},
    {"max_atoms": 50, "steps_per_epoch": "auto"},
    {"max_padded_atoms": 60, "by_size": True, "steps_per_epoch": 5},
]


def test_molecules_come_in_proportion_to_their_weights():
    loader = mb.Loader(DATA, 16, weights="weight")
    times = np.stack([np.bincount(flat(ids(loader)), minlength=60) for _ in range(100)])
    due = WEIGHTS / WEIGHTS.mean()
    assert (times.sum(1) == 60).all() and (abs(times - due) < 1).all()
    assert times.mean(0) == pytest.approx(due, abs=0.2)
    first = ids(mb.Loader(DATA, 16, weights="weight"))
    for same in (WEIGHTS * 1e307, WEIGHTS.tolist(), torch.tensor(WEIGHTS)[:, None]):
        assert ids(mb.Loader(DATA, 16, weights=same)) == first


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("weights, drop_last", [("weight", False), (None, True), (WEIGHTS, True)])
def test_ranks_agree_and_resume_exactly(plan, weights, drop_last):
    def loader_of(rank):
        options = {"weights": weights, "drop_last": drop_last, "shuffle": True, **plan}
        return mb.Loader(DATA, rank=rank, world_size=3, **options)

    ranks = [loader_of(rank) for rank in range(3)]
    for _ in range(3):
        lengths, passes = [len(loader) for loader in ranks], [ids(loader) for loader in ranks]
        assert {*lengths, *map(len, passes)} == {lengths[0]}
        if not isinstance(plan.get("steps_per_epoch"), int):
            most = 1 if weights is None else np.ceil(WEIGHTS / WEIGHTS.mean())
            assert (np.bincount(flat(map(flat, passes)), minlength=60) <= most).all()
        if drop_last and "batch_size" in plan:
            assert [list(map(len, batches)) for batches in passes] == [[7, 7]] * 3
    next(iter(ranks[0]))
    resumed, whole = loader_of(1), ranks[1]
    resumed.load_state_dict(json.loads(json.dumps(ranks[0].state_dict())))
    assert ids(resumed) + ids(resumed) == ids(whole)[1:] + ids(whole)


def test_drop_last_drops_what_torch_drops_and_never_always_the_largest():
    for size in (7, 10):
        expected = torch.utils.data.BatchSampler(range(60), size, drop_last=True)
        assert ids(mb.Loader(DATA, size, drop_last=True)) == list(expected)
    pairs = mb.Dataset([{"id": n, "atoms": {"numbers": [1, 1]}} for n in range(7)])
    for count in (6, 7):
        assert ids(mb.Loader(pairs[:count], max_atoms=7, drop_last=True)) == [[0, 1, 2], [3, 4, 5]]
    loader = mb.Loader(DATA, 8, shuffle=True, by_size=True, drop_last=True)
    assert {n for _ in range(6) for n in flat(ids(loader))} == set(range(60))


def test_fixed_shapes_have_room_for_repeats_of_the_largest():
    weights = DATA.counts().double() ** 30
    loader = mb.Loader(DATA, 8, weights=weights, cutoff=3.0, fixed_shapes=True)
    assert len({(batch.rows(), batch.rows("pairs")) for batch in islice(loader, 4)}) == 1


def test_a_field_of_weights_follows_appends():
    data = mb.Dataset(DATA.gather(range(4)))
    loader = mb.Loader(data, 8, weights="weight")
    data.append([molecules(1, start=99)[0] | {"weight": torch.tensor(10**6)}])
    assert ids(loader) == [[99] * 5]


def test_a_state_needs_the_same_weights_and_drop_last():
    settings = [{}, {"weights": WEIGHTS}, {"weights": WEIGHTS + 1}, {"drop_last": True}]
    loaders = [mb.Loader(DATA, 8, shuffle=True, **options) for options in settings]
    for first in loaders:
        for second in set(loaders) - {first}:
            with pytest.raises(mb.MolbatchError, match=r"saved with (weights|drop_last)"):
                second.load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": WEIGHTS[1:]}, "59 weights for 60"),
        ({"weights": WEIGHTS - 1}, "Molecule 0 has the weight -1"),
        ({"weights": WEIGHTS * np.nan}, "finite"),
        ({"weights": WEIGHTS * 0}, "All the weights are 0"),
        ({"weights": np.ones((60, 2))}, "one number for each"),
        ({"weights": "name"}, "one number for each"),
        ({"weights": ("atoms", "numbers")}, "not a per-molecule"),
        ({"data": [{"w": 1}, {"q": 1}], "weights": "w"}, "first at 1, have no weight"),
        ({"batch_size": 61, "drop_last": True}, "leaves no batches"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(mb.MolbatchError, match=message):
        mb.Loader(**{"data": DATA, **options})
