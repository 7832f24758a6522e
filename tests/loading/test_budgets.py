import numpy as np
import pytest
import torch
from ase.build import bulk
from hypothesis import given, strategies as st
from loading_support import dataset, flat, ids, molecules

import molbatch as mb
from molbatch import ragged
from molbatch.data.loader import builder, schedule

DATA = dataset(periodic_every=4)
MOST_PAIRS = int(mb.neighbors(DATA.gather(range(60)), 3.0).counts("pairs").max())


def maybe(low, high):
    return st.none() | st.integers(low, high)


@given(
    st.fixed_dictionaries(
        {
            "batch_size": maybe(1, 70),
            "max_atoms": maybe(20, 200),
            "max_pairs": maybe(MOST_PAIRS, 4 * MOST_PAIRS),
            "max_padded_atoms": maybe(20, 200),
            "shuffle": st.booleans(),
            "by_size": st.booleans(),
            "steps_per_epoch": st.sampled_from([None, "auto"]),
            "world_size": st.integers(1, 4),
            "seed": st.integers(0, 99),
        }
    )
)
def test_any_budgets_hold_and_each_molecule_comes_once(options):
    ranks = [mb.Loader(DATA, cutoff=3.0, rank=r, **options) for r in range(options["world_size"])]
    for _ in range(2):
        lengths = [len(loader) for loader in ranks]
        passes = [list(loader) for loader in ranks]
        assert lengths == [len(one) for one in passes] == [lengths[0]] * len(ranks)
        batches = [batch for one in passes for batch in one]
        assert flat(ids(batches)) == list(range(60))
        for batch in batches:
            held = {
                "batch_size": len(batch),
                "max_atoms": batch.rows(),
                "max_pairs": batch.rows("pairs"),
                "max_padded_atoms": len(batch) * max(batch.counts().tolist(), default=0),
            }
            assert all(amount <= (options[name] or amount) for name, amount in held.items())


@pytest.mark.parametrize("layout", ["packed", "padded", "nested", "lazy"])
@pytest.mark.parametrize("on_disk", [False, True])
def test_batches_hold_the_molecules_in_any_layout(layout, on_disk, tmp_path):
    source = molecules(9, periodic_every=4)
    data = mb.Dataset(mb.pack(source))
    data = data.save(tmp_path / "data.store") if on_disk else data
    batches = list(mb.Loader(data, 4, cutoff=3.0, layout=layout))
    assert {ragged.layout_of(batch) for batch in batches} == {layout}
    for start, batch in zip(range(0, 9, 4), batches, strict=True):
        assert mb.equal(batch, mb.neighbors(source[start : start + 4], 3.0))


def test_fields_and_dtype():
    fields = ["energy", ("atoms", "numbers")]
    batch = next(iter(mb.Loader(DATA, 5, fields=fields, with_index=True)))
    assert set(batch.keys()) == {*fields, "dataset_index"}
    batch = next(iter(mb.Loader(DATA, 5, fields=fields, cutoff=3.0, dtype=torch.float32)))
    assert "stress" not in batch
    assert torch.equal(batch["energy"], DATA["energy"][:5])
    for key in ("cell", ("atoms", "positions"), ("pairs", "shift")):
        assert batch[key].dtype == torch.float32
    assert batch["pairs", "shift"].any()


@pytest.mark.parametrize(
    "options", [{"batch_size": 8}, {"max_atoms": 60}, {"batch_size": 8, "layout": "padded"}]
)
def test_each_epoch_is_packed_anew_and_seeds_repeat(options):
    state = torch.get_rng_state(), np.random.get_state()[1].copy()
    loader, twin, other = (mb.Loader(DATA, shuffle=True, seed=s, **options) for s in (1, 1, 2))
    first, second = ids(loader), ids(loader)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 2
    assert [ids(twin), ids(twin)] == [first, second]
    assert ids(other) != first
    assert torch.equal(state[0], torch.get_rng_state())
    assert (state[1] == np.random.get_state()[1]).all()


def test_without_shuffle_the_order_is_kept():
    for layout in ("packed", "padded"):
        batches = ids(mb.Loader(DATA, max_atoms=50, layout=layout))
        assert [n for batch in batches for n in batch] == list(range(60))


def test_padding_is_small_and_budgets_are_filled(public_data):
    path = public_data / "sets/solvent/solvent_xtb_test.xyz"
    data = mb.Dataset(path, energy_key="energy_xtb", forces_key="forces_xtb")
    for view, size in ((data[:200], 128), (data[:200], 32), (data, 128), (data, 32)):
        loader = mb.Loader(view, size, layout="padded", shuffle=True)
        steps, masks = len(loader), [mb.mask(x) for x in loader]
        assert steps == len(masks) <= len(view) / size + 10
        assert sum(map(len, masks)) == len(view)
        assert sum(m.sum() for m in masks) / sum(m.numel() for m in masks) > 0.9
    widths = [m.shape[1] for m in masks]
    assert abs(np.corrcoef(widths, range(len(widths)))[0, 1]) < 0.6
    rows = [batch.rows() for batch in mb.Loader(data, max_atoms=256, shuffle=True)]
    assert np.mean(rows) / 256 > 0.95


@pytest.mark.parametrize("budget", ["max_atoms", "max_pairs", "max_padded_atoms"])
def test_a_molecule_over_a_budget_is_named_before_the_first_batch(budget):
    data = dataset(20, largest=3)
    loader = mb.Loader(data, cutoff=3.0, **{budget: 10})
    data.append(
        mb.pack([max(molecules(), key=lambda m: len(m["atoms"]["numbers"])) | {"name": "big"}])
    )
    for attempt in (
        lambda: next(iter(loader)),
        lambda: mb.Loader(data, cutoff=3.0, **{budget: 10}),
    ):
        with pytest.raises(mb.MolbatchError, match=rf"Molecule 20 \(big\).*{budget}=10"):
            attempt()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16])
@pytest.mark.parametrize(
    "transforms", [None, [mb.RandomRotation()], [mb.Center(), mb.RandomRotation()]]
)
def test_max_pairs_holds_when_rounding_moves_a_shell_across_the_cutoff(dtype, transforms):
    crystal = bulk("Po", "sc", a=2.7).repeat(2)
    crystal.positions += 30.1
    data = mb.Dataset(mb.stack([crystal] * 12))
    options = {"cutoff": 2.7, "dtype": dtype, "transforms": transforms}
    counts = [b.rows("pairs") for b in mb.Loader(data, max_pairs=96, shuffle=True, **options)]
    assert max(counts) <= 96
    assert len(counts) <= 6


def test_max_pairs_counts_stored_pairs():
    data = mb.Dataset(mb.neighbors(mb.pack(molecules()), 3.0))
    assert max(b.rows("pairs") for b in mb.Loader(data, max_pairs=300)) in range(250, 301)


def test_pair_counts_are_kept_with_the_store_until_data_or_cutoff_change(tmp_path, monkeypatch):
    path = DATA.save(tmp_path / "data.store").path
    counted, count_pairs = [], builder.count_pairs
    monkeypatch.setattr(
        builder, "count_pairs", lambda b, *rest: counted.append(len(b)) or count_pairs(b, *rest)
    )

    def counts_anew(cutoff):
        counted.clear()
        assert max(b.rows("pairs") for b in mb.Loader(path, max_pairs=900, cutoff=cutoff)) <= 900
        return bool(counted)

    assert [counts_anew(cutoff) for cutoff in (3.0, 3.0, 3.2, 3.0)] == [True, False, True, False]
    mb.Dataset(path).append(mb.pack(molecules(5)))
    assert counts_anew(3.0)


@pytest.mark.parametrize("options", [{"batch_size": 4, "shuffle": True}, {"max_pairs": 900}])
def test_a_broken_structure_is_named_by_its_place_in_the_data(options):
    source = molecules(20)
    source[13]["atoms"]["positions"][0, 0] = torch.nan
    data = mb.Dataset(mb.pack(source))
    with pytest.raises(mb.MolbatchError, match=r"Structure 13 \(m13\)"):
        list(mb.Loader(data, cutoff=3.0, **options))
    assert flat(ids(mb.Loader(data[:13], cutoff=3.0, **options))) == list(range(13))


def test_constant_steps_survive_shuffles_that_never_fit(monkeypatch):
    monkeypatch.setattr(schedule, "ATTEMPTS", 0)
    loader = mb.Loader(DATA, max_atoms=25, shuffle=True, steps_per_epoch="auto")
    passes = [ids(loader) for _ in range(3)]
    assert {len(one) for one in passes} == {len(loader)}
    assert all(flat(one) == list(range(60)) for one in passes)
    assert passes[0] != passes[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"max_atoms": 20.5}, "max_atoms"),
        ({"max_pairs": 100}, "cutoff"),
        ({"cutoff": -1}, "cutoff"),
        ({"layout": "dense"}, "Choose packed"),
        ({"layout": "lazy", "fixed_shapes": True}, "fixed_shapes"),
        ({"fields": ["forces"]}, r"Did you mean \('atoms', 'forces'\)"),
        ({"dtype": torch.int32}, "float dtype"),
        ({"transforms": "rotate"}, "not a transform"),
        ({"transforms": [mb.Center]}, r"Center\(\)"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"world_size": 2}, "needs a rank"),
        ({"device": "gpu"}, "not a device"),
        ({"device": "cuda:99"}, "GPUs"),
        ({"steps_per_epoch": "always"}, "steps_per_epoch"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(mb.MolbatchError, match=message):
        mb.Loader(DATA, **options)
