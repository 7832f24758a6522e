import pytest
import torch
from loading_support import dataset, molecules

import molbatch as mb

DATA = dataset(30, periodic_every=4)
BUDGETS = [{"batch_size": 7}, {"max_atoms": 60}, {"max_pairs": 700}, {"max_padded_atoms": 90}]


def shapes(x):
    if isinstance(x, mb.Batch):
        leaves = {**x.fields, **{("has", *key): held for key, held in x.presence.items()}}
    else:
        leaves = dict(x.items(True, True))
    return frozenset(
        (key, value.shape, value.dtype) for key, value in leaves.items() if torch.is_tensor(value)
    )


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_all_batches_have_one_shape_and_filler_holds_no_label(layout, budget):
    options = {"cutoff": 3.0, "shuffle": True, "with_index": True, "world_size": 2, **budget}
    seen, found = [], set()
    for rank in range(2):
        loader = mb.Loader(DATA, fixed_shapes=True, layout=layout, rank=rank, **options)
        for x in [*loader, *loader]:
            found.add(shapes(x))
            batch = mb.pack(x)
            filler = batch["filler"]
            index = batch["dataset_index"]
            real = batch[~filler].without(["filler", "dataset_index"])
            assert mb.equal(real, mb.neighbors(DATA.gather(index[~filler]), 3.0))
            assert (index[filler] == -1).all()
            for key in ("energy", ("atoms", "forces"), "stress", "name"):
                assert not batch.present(key)[filler].any()
            assert set(batch["atoms", "numbers"].tolist()) == set(real["atoms", "numbers"].tolist())
            assert (mb.pair_vectors(batch[filler]).norm(dim=1) > 3.0).all()
            assert mb.neighbors(batch[filler], 10.0).rows("pairs") == 0
            seen += index[~filler].tolist()
    assert len(found) == 1
    assert sorted(seen) == sorted([*range(30)] * 2)


def test_masked_pairs_of_the_padded_layout_are_beyond_the_cutoff():
    for x in mb.Loader(DATA, 7, cutoff=3.0, fixed_shapes=True, layout="padded"):
        i, j = (x["pairs", end].unsqueeze(2) for end in "ij")
        positions = x["atoms", "positions"]
        vectors = positions.take_along_dim(j, 1) - positions.take_along_dim(i, 1)
        lengths = (vectors + x["pairs", "shift"] @ x["cell"]).norm(dim=2)
        assert torch.equal(lengths < 3.0, x["pairs", "mask"])
        assert (lengths > 0).all()


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_a_spare_rank_and_other_levels_are_filled_too(layout):
    source = molecules(2)
    source[0]["bonds"] = {"i": [0, 1], "j": [1, 2], "order": [1.0, 2.0]}
    options = {
        "cutoff": 3.0,
        "fixed_shapes": True,
        "layout": layout,
        "transforms": mb.RandomRotation(),
    }
    batches = [next(iter(mb.Loader(source, 4, rank=r, world_size=3, **options))) for r in range(3)]
    assert len(set(map(shapes, batches))) == 1
    assert sorted(int((~x["filler"]).sum()) for x in batches) == [0, 1, 1]
    for x in batches:
        assert set(mb.pack(x)["atoms", "numbers"].tolist()) <= {6, 7, 8}
        assert mb.equal(x, mb.densify(mb.unbind(x)))


def test_a_compiled_function_compiles_once():
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward, dynamic=False)
    def energies(positions, i, j, molecule, like):
        terms = (3.0 - (positions[j] - positions[i]).norm(dim=1)).clamp(min=0)
        return torch.zeros_like(like).index_add(0, molecule, terms)

    keys = [("atoms", "positions"), ("pairs", "i"), ("pairs", "j"), ("pairs", "batch"), "energy"]
    loader = mb.Loader(DATA, max_atoms=60, cutoff=3.0, shuffle=True, fixed_shapes=True)
    for batch in [*loader, *loader]:
        assert not energies(*(batch[key] for key in keys))[batch["filler"]].any()
    assert len(graphs) == 1


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_filler_never_reaches_a_models_results(layout):
    model = mb.nn.PaiNN(elements=[6, 7, 8], cutoff=3.0, features=8, layers=2).double().eval()
    options = {"cutoff": 3.0, "layout": layout}
    (plain,), (fixed,) = (
        list(mb.Loader(DATA, 8, fixed_shapes=on, **options))[-1:] for on in (False, True)
    )
    expected, found = mb.pack(model(plain)), mb.pack(model(fixed))
    assert torch.equal(found.present("energy"), ~fixed["filler"])
    for key in ("energy", ("atoms", "forces")):
        torch.testing.assert_close(found[~fixed["filler"]][key], expected[key])
