import io
import pickle
from itertools import islice

import pytest
import torch
from loading_support import dataset, flat, ids, molecules

import molbatch as mb

DATA = dataset()


def loader_of(data=DATA, **options):
    return mb.Loader(data, **{"max_atoms": 23, "shuffle": True, **options})


def test_length_is_that_of_the_coming_pass_and_asking_changes_nothing():
    asked, left_alone = loader_of(), loader_of()
    lengths = []
    for _ in range(12):
        lengths.append(len(asked))
        batches = [batch for batch in asked if len(asked)]
        assert len(batches) == lengths[-1]
        assert ids(batches) == ids(left_alone)
    assert len(set(lengths)) > 1


def test_the_epoch_advances_as_its_last_batch_is_handed_out():
    loader = loader_of(prefetch=2)
    steps, batches = len(loader), iter(loader)
    epochs = [(next(batches), loader.epoch)[1] for _ in range(steps)]
    assert epochs == [0] * (steps - 1) + [1]
    assert next(batches, None) is None
    assert loader.epoch == 1


def test_an_abandoned_pass_is_spent_and_set_epoch_goes_anywhere():
    loader = loader_of()
    epochs = [ids(loader) for _ in range(3)]
    loader.set_epoch(0)
    iter(loader)
    abandoned = iter(loader)
    assert ids([next(abandoned)]) == epochs[0][:1]
    assert len(loader) == len(epochs[1])
    assert ids(loader) == epochs[1]
    assert ids(abandoned) == epochs[0][1:]
    assert ids(loader) == epochs[2]


@pytest.mark.parametrize(
    ("compose", "after"),
    [
        (lambda a, b: a, 25),
        (lambda a, b: a + b, 55),
        (lambda a, b: mb.Dataset.interleave([a, b]), 55),
        (lambda a, b: mb.Dataset.zip(a, other=b), 25),
        (lambda a, b: (a + b).shard(rank=1, world_size=2), 27),
    ],
)
@pytest.mark.filterwarnings("ignore:The zipped")
def test_length_follows_appends_and_shards(compose, after):
    growing = dataset(10)
    loader = mb.Loader(compose(growing, dataset(30, start=100)), 1)
    assert len(loader) < after
    growing.append(mb.pack(molecules(15, start=10)))
    assert len(loader) == len(ids(loader)) == after
    loader.shard(rank=1, world_size=4)
    assert len(loader) == len(ids(loader)) == -(-after // 4)


def test_appending_during_a_pass_does_not_disturb_it():
    growing = dataset(10)
    loader = mb.Loader(growing + dataset(10, start=100), 4, shuffle=True)
    batches = iter(loader)
    seen = ids([next(batches)])
    growing.append(mb.pack(molecules(5, start=10)))
    state = loader.state_dict()
    assert flat(seen + ids(batches)) == [*range(10), *range(100, 110)]
    with pytest.raises(mb.MolbatchError, match="other data"):
        loader.load_state_dict(state)


@pytest.mark.parametrize("options", [{}, {"fixed_shapes": True}, {"steps_per_epoch": 3}])
def test_no_molecules_give_no_batches(options):
    loader = loader_of(DATA[:0], cutoff=3.0, max_pairs=99, **options)
    assert len(loader) == len(list(loader)) == 0


@pytest.mark.parametrize("steps", [7, 45])
def test_a_set_number_of_steps_cuts_up_whole_epochs(steps):
    whole, cut = loader_of(steps_per_epoch="auto"), loader_of(steps_per_epoch=steps)
    sweeps = [ids(whole) for _ in range(8)]
    assert {len(sweep) for sweep in sweeps} == {len(whole)}
    assert len(cut) == steps
    run = [batch for _ in range(5) for batch in ids(cut)]
    assert run == [batch for sweep in sweeps for batch in sweep][: 5 * steps]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prefetch": 3},
        {"rank": 1, "world_size": 2},
        {"layout": "padded"},
        {"steps_per_epoch": 9},
    ],
)
def test_resuming_gives_the_very_batches_of_an_unbroken_run(options):
    options = {"max_atoms": 50, "transforms": mb.RandomRotation(), "cutoff": 3.0, **options}
    unbroken = loader_of(seed=5, **options)
    first, second = list(unbroken), list(unbroken)
    loader, seen = loader_of(seed=5, **options), []
    for steps in (2, 0, 3, len(first) - 6, 1, 1, len(second) - 1):
        seen += islice(loader, steps)
        state = through_a_file(loader.state_dict())
        loader = loader_of(seed=0, **options)
        loader.load_state_dict(state)
        if len(seen) < len(first) and "steps_per_epoch" not in options:
            assert len(loader) == len(first) - len(seen)
    assert loader.epoch == 2
    assert all(mb.equal(*both) for both in zip(seen, first + second, strict=True))


def test_set_epoch_keeps_a_loaded_place_in_the_same_epoch():
    expected, loader = ids(loader_of()), loader_of()
    list(islice(loader, 4))
    loader.load_state_dict(loader.state_dict())
    loader.set_epoch(0)
    assert ids(pickle.loads(pickle.dumps(loader))) == ids(loader) == expected[4:]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"data": dataset(seed=1)}, "other data"),
        ({"data": DATA[::-1]}, "other data"),
        ({"data": DATA[:59]}, "other data"),
        ({"max_atoms": 24}, "max_atoms=23"),
        ({"shuffle": False}, "shuffle"),
        ({"rank": 0, "world_size": 2}, "world_size=1"),
    ],
)
def test_a_state_that_would_give_other_batches_is_refused(other, message):
    loader = loader_of()
    next(iter(loader))
    with pytest.raises(mb.MolbatchError, match=message):
        loader_of(**other).load_state_dict(loader.state_dict())


def test_the_ranks_may_change_between_epochs_but_not_within_one():
    loader, shared = loader_of(), loader_of(rank=0, world_size=2)
    list(loader)
    shared.load_state_dict(loader.state_dict())
    assert shared.epoch == 1
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    steps = len(loader.shard(rank=0, world_size=2))
    with pytest.warns(mb.MolbatchWarning, match="epoch 2 begins"):
        assert len(ids(loader)) == steps


def test_a_state_of_version_1_still_resumes():
    data = mb.Dataset([{"id": n, "atoms": {"numbers": [1] * (1 + n % 3)}} for n in range(10)])
    settings = dict.fromkeys(["batch_size", "max_pairs", "max_padded_atoms", "steps_per_epoch"])
    settings |= {"max_atoms": 5, "shuffle": True, "by_size": False, "cutoff": None}
    settings |= {"pair counts": None, "fixed width": False}
    state = {"version": 1, "epoch": 3, "step": 2, "seed": 7, "molecules": 10, "world_size": 1}
    state |= {"settings": settings, "data": data.fingerprint()}
    loader = loader_of(data, max_atoms=5)
    loader.load_state_dict(state)
    assert ids(loader) == [[1, 7], [2, 3, 0]]
    with pytest.raises(mb.MolbatchError, match="Upgrade"):
        loader.load_state_dict(state | {"version": 2})
    with pytest.raises(mb.MolbatchError, match="not a loader's state"):
        loader.load_state_dict({"epoch": 1})
