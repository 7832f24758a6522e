import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

import ase.build
import pytest
import torch
from hypothesis import given, strategies as st
from store_support import everything, molecules, plain

import molbatch as mb

Dataset = mb.Dataset
FORCES = ("atoms", "forces")


@pytest.fixture(params=["memory", "store"])
def make(request, tmp_path):
    def make(batch):
        data = Dataset(batch)
        return (
            data
            if request.param == "memory"
            else data.save(tmp_path / str(len(list(tmp_path.iterdir()))))
        )

    return make


def ids(data):
    found = data["id"].tolist()
    assert len(data) == len(found)
    return found


def test_indexing(make):
    batch = molecules(20)
    data = make(batch)
    assert mb.equal(data[-1], batch[19]) and mb.equal(list(data), batch)
    for index in ([5, 1, 5], slice(3, 9), slice(4, None, 3), slice(None, None, -1), batch["flag"]):
        assert mb.equal(everything(data[index]), batch[index])
        assert mb.equal(everything(data[index][1:][[1, 0]]), batch[index][1:][[1, 0]])
    assert torch.equal(data["bonds", "i"], batch["bonds", "i"]) and data["name"] == batch["name"]
    assert torch.equal(data["atoms", "batch"], batch["atoms", "batch"])
    assert torch.equal(data["info"]["temperature"], batch["info", "temperature"])
    assert torch.equal(data.counts("bonds"), batch.counts("bonds"))
    for key in (FORCES, "bonds", "energy", "info", "nothing"):
        assert torch.equal(data.present(key), batch.present(key))


def test_mistakes_are_explained(make):
    data = make(molecules(5))
    with pytest.raises(mb.MolbatchError, match=r"Did you mean \('atoms', 'forces'\)"):
        data["forces"]
    for view in (data, data[1:], data[[0]], data + data):
        for position in (-1, len(view)):
            with pytest.raises(IndexError):
                view.gather([0, position])
    for mistake in (
        lambda: data.gather([True, False]),
        lambda: data.counts("pairs"),
        lambda: data.filter(lambda batch: batch["atoms", "numbers"] > 1),
        lambda: data.map(lambda batch: None),
        lambda: data[:2].append(data),
        lambda: data.shard(2, 2),
        lambda: Dataset(data, energy_key="e"),
        lambda: Dataset(mb.Batch(2, {("x",): torch.ones(1)}, {})),
    ):
        with pytest.raises(mb.MolbatchError):
            mistake()


def test_any_positions_give_the_same_fields(make):
    data = make(molecules(6))
    for keys in (None, ["energy", FORCES, "bonds", "cell"]):
        expected = molecules(6) if keys is None else molecules(6).only(keys)
        for positions in ([], [0], [1, 5]):
            batch = data.gather(positions, keys)
            assert batch.fields.keys() == expected.fields.keys()
            assert batch.presence.keys() == expected.presence.keys()
            assert mb.equal(batch, expected[positions])


def test_nothing_that_goes_in_or_comes_out_shares_memory(make):
    batch, index = molecules(4), torch.tensor([1, 2])
    data = make(batch)
    view = data[index]
    for tensor in (batch["energy"], data["energy"], data[1]["atoms", "positions"], index):
        tensor.zero_()
    data["tags"][1].clear()
    batch["tags"][1].clear()
    assert mb.equal(everything(data), molecules(4)) and ids(view) == [1, 2]


def test_threads_and_pickles_agree(make):
    data, batch = make(molecules(40)), molecules(40)
    orders = [torch.randperm(40) for _ in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for order, gathered in zip(orders, pool.map(data.gather, orders), strict=True):
            assert torch.equal(gathered["atoms", "positions"], batch[order]["atoms", "positions"])
    copied = pickle.loads(pickle.dumps(data[5:] + data[[1]]))
    del data
    assert mb.equal(everything(copied), batch[[*range(5, 40), 1]])


def test_every_layout_and_ase_make_a_dataset():
    batch = molecules(6)
    for layout in (mb.stack, mb.densify, mb.pad, mb.unbind):
        assert mb.equal(everything(Dataset(layout(batch))), batch)
    data = Dataset([ase.build.molecule("H2O")])
    data.append(ase.build.molecule("CH4"))
    assert data.counts().tolist() == [3, 5]


def test_filter_and_map(make, tmp_path):
    data, batch = make(molecules(12)), molecules(12)
    assert ids(data.filter(lambda b: b["energy"] > 0)) == batch["id"][batch["energy"] > 0].tolist()
    for out in (None, tmp_path / "mapped"):
        mapped = data.map(lambda b: {"size": b.counts(), FORCES: -b[FORCES]}, out)
        assert torch.equal(mapped["size"], batch.counts())
        assert torch.equal(mapped[1][FORCES], -batch[1][FORCES])
        assert torch.equal(mapped.present(FORCES), batch.present(FORCES))
    assert ids(data.map(lambda b: mb.pad(b[b["flag"]]))) == list(range(1, 12, 2))


def test_to_pandas(make):
    frame, batch = make(molecules(4)).to_pandas(), molecules(4)
    assert frame["n_atoms"].tolist() == batch.counts().tolist()
    assert frame["info.temperature"].tolist() == [0, 1, 2, 3] and "atoms.numbers" not in frame
    assert frame["charge"].isna().tolist() == [True, False, False, True]
    assert frame["stress"][0] is None and frame["stress"][1].shape == (3, 3)


@given(st.lists(st.lists(st.integers(0, 6), min_size=2, max_size=2), min_size=1, max_size=4))
def test_composed_views_follow_appends(sizes):
    lists = [list(range(100 * n, 100 * n + size)) for n, (size, _) in enumerate(sizes)]
    sources = [Dataset(plain(own)) for own in lists]
    joined, mixed = Dataset.concat(sources), Dataset.interleave(sources)
    shard, chosen, fixed = mixed.shard(1, 3), joined[::-1], mixed[1:][: len(mixed)]
    were = ids(chosen), ids(fixed)
    for _ in range(2):
        turns = [n for turn in zip_longest(*lists) for n in turn if n is not None]
        assert ids(joined) == [n for own in lists for n in own]
        assert (ids(mixed), ids(shard)) == (turns, turns[1::3])
        assert (ids(chosen), ids(fixed)) == were
        for own, source, (_, more) in zip(lists, sources, sizes, strict=True):
            own += [-len(own) - n for n in range(more)]
            source.append(plain(own[len(own) - more :]))


def test_a_mixture_has_the_fields_of_all_its_sources(make):
    other = plain([7, 8], charge=torch.tensor([0.5, 1.5]))
    both, expected = make(molecules(6)) + make(other), mb.cat([molecules(6), other])
    for positions in ([7, 1, 6, 3, 5], [6], [1]):
        assert mb.equal(both.gather(positions), expected[positions])
        assert both.gather(positions).presence.keys() == both.gather([]).presence.keys()
    with pytest.raises(mb.MolbatchError, match="'energy'"):
        both + Dataset(plain([0], energy=torch.ones(1, 2)))


def test_zip_merges_the_same_molecules_and_keeps_named_ones_apart(make):
    batch, other = molecules(6), molecules(8, seed=1)
    left, right = make(batch.without([FORCES, "bonds"])), make(batch.without(["energy"]))
    assert mb.equal(Dataset.zip(left, right).gather([5, 2]), batch[[5, 2]])
    with pytest.warns(mb.MolbatchWarning, match="ends at 6"):
        pairs = Dataset.zip(left, b=make(other))
    one = pairs[3]
    assert one["energy"] == batch[3]["energy"] and one["b", "energy"] == other[3]["energy"]
    assert torch.equal(one["b_atoms", "positions"], other[3]["atoms", "positions"])
    assert torch.equal(pairs["b_bonds", "local_i"], other[:6].with_local_indices()["bonds", "i"])
    left.append(molecules(5))
    assert len(pairs) == len(pairs.counts("b_atoms")) == 8
    for wrong in (batch.with_fields({("energy",): other[:6]["energy"]}), other[:6]):
        with pytest.raises(mb.MolbatchError, match="Give one of them a name"):
            everything(Dataset.zip(right.map(lambda b: batch), wrong))


def test_fingerprints_follow_content_and_order(make):
    data = make(molecules(6))
    assert data.fingerprint() == make(molecules(6)).fingerprint()
    renamed = molecules(6)
    renamed["name"] = ["x"] * 6
    others = [data, data[::-1], data[1:], data[[0, 1]], data[[1, 0]], data + data, make(renamed)]
    others += [make(molecules(6, seed=1)), Dataset.interleave([data, data])]
    assert len({other.fingerprint() for other in others}) == len(others)


def test_cached_values_are_computed_once_for_each_molecule(make):
    seen = []

    def compute(batch):
        seen.extend(batch["id"].tolist())
        return batch["id"] * 2

    def cached(data):
        return data.per_molecule_cache("double", compute, ["id"]).tolist()

    data = make(plain(range(5)))
    assert cached(data[[3, 1]]) == [6, 2] and seen == [1, 3]
    assert cached(Dataset.interleave([data, data[:1]])) == [0, 0, 2, 4, 6, 8]
    assert cached(Dataset(data.path or data)) == [0, 2, 4, 6, 8] and len(seen) == 5
    data.append(plain([9]))
    assert cached(data) == [0, 2, 4, 6, 8, 18]
    if data.path:
        for file in (data.path / "_cache").iterdir():
            file.write_bytes(file.read_bytes()[:40])
        assert cached(Dataset(data.path)) == [0, 2, 4, 6, 8, 18]
