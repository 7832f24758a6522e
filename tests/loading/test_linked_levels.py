"""Stored pairs' fields, triplets and matrices on their way through datasets and loaders."""

import pickle

import pytest
import torch
from loading_support import HESSIAN, IJ, assert_linked, dataset, hessian_of, linked
from torch.testing import assert_close

import molbatch as mb

pytestmark = pytest.mark.filterwarnings("error::molbatch.MolbatchWarning")
BATCH, CUTOFF, POSITIONS = linked(), 2.5, ("atoms", "positions")


@pytest.fixture(params=["memory", "store"])
def data(request, tmp_path):
    data = mb.Dataset(BATCH)
    return data if request.param == "memory" else data.save(tmp_path / "linked.store")


def test_views_and_map(data):
    order = [5, 2, 0, 6]
    assert BATCH[order].rows("triplets") and BATCH.meta.cutoff == CUTOFF
    for view in (data[order], (data[3:] + data)[[2, 6, 4, 3]], data.map(lambda b: b[order])):
        assert mb.equal(view, BATCH[order])
        assert_linked(view)
    plain = dataset(2)
    assert mb.equal(mb.Dataset.interleave([plain, data])[3], BATCH[1])
    assert_linked(plain + data)
    assert_close(data.map(lambda b: {HESSIAN: -b[HESSIAN]})[3][HESSIAN], -BATCH[3][HESSIAN])


def test_zip(data):
    merged = mb.Dataset.zip(BATCH.exclude("triplets"), data.map(lambda b: b.select("triplets")))
    assert mb.equal(merged.gather([4, 1]), BATCH[[4, 1]])
    assert torch.equal(merged[IJ], BATCH[IJ])
    both = mb.Dataset.zip(data, other=data[::-1]).gather([5, 1])
    assert_linked(both)
    for one, twin in zip(both, BATCH[[1, 5]], strict=True):
        assert torch.equal(one["other_triplets", "local_ij"], twin[IJ])
        assert torch.equal(one["other_matrices", "hessian"], twin[HESSIAN].flatten(0, 1))


def test_chunks_of_matrices_stay_small():
    big = {"atoms": {"numbers": [1] * 300}, "m": torch.zeros(300, 300, dtype=torch.bool)}
    data = mb.Dataset(mb.stack([big], matrices=["m"]))[[0] * 100]
    assert max(chunk.rows("matrices") for chunk in data.chunks()) < 1e6
    assert len(list(data.chunks(keys=["atoms"]))) == 1


@pytest.mark.parametrize("layout", ["packed", "padded", "nested", "lazy"])
@pytest.mark.parametrize("cutoff", [None, CUTOFF])
def test_a_loader_keeps_everything(data, layout, cutoff):
    for x in mb.Loader(data, max_pairs=40, cutoff=cutoff, layout=layout, shuffle=True):
        assert mb.equal(x, BATCH[mb.pack(x)["id"]])
    for x in mb.Loader(data, 3, cutoff=cutoff, layout=layout, fields=["triplets"]):
        assert_linked(x)
        assert ("pairs", "d") not in mb.pack(x) and POSITIONS in mb.pack(x)


def test_rigid_moves_and_casts_keep_pairs_and_turn_the_hessian(data):
    transforms = [mb.Center(), mb.RandomRotation()]
    (batch,) = mb.Loader(data, cutoff=CUTOFF, transforms=transforms, dtype=torch.float32)
    assert_linked(batch)
    assert_close(batch["pairs", "d"], mb.pair_vectors(batch).norm(dim=1))
    assert torch.equal(batch.present(HESSIAN), BATCH.present(HESSIAN))
    for one in batch[batch.present(HESSIAN)]:
        assert_close(one[HESSIAN], hessian_of(one[POSITIONS]), atol=1e-4, rtol=0)


def test_blocks_of_unknown_kind_are_refused_and_a_flat_hessian_is_named():
    batch = BATCH.copy().set(("matrices", "k2"), BATCH[HESSIAN].nan_to_num())
    with pytest.raises(mb.MolbatchError, match=r"\('matrices', 'k2'\).*tensors="):
        mb.RandomRotation()(batch)
    assert mb.RandomRotation(tensors=[("matrices", "k2")])(batch)
    with pytest.warns(mb.MolbatchWarning, match="leaves 'hessian'"):
        mb.RandomRotation()(BATCH.copy().set("hessian", torch.ones(7, 6, 6)))


def moved_in_place(batch):
    batch[POSITIONS].mul_(1.5)
    return batch


@pytest.mark.parametrize(
    ("source", "options", "reason"),
    [
        (BATCH, {"cutoff": 2.0}, "reach 2.5 Å"),
        (BATCH, {"cutoff": CUTOFF, "transforms": moved_in_place}, "transform of your own"),
        (moved_in_place(BATCH.clone()), {"cutoff": CUTOFF}, "do not fit its atoms"),
        (mb.cat([BATCH, linked(cutoff=4.0)]), {"cutoff": CUTOFF}, "do not fit its atoms"),
        (BATCH.copy().set(POSITIONS, 2 * BATCH[POSITIONS]), {"cutoff": CUTOFF}, "no known cutoff"),
    ],
)
def test_what_cannot_be_kept_is_named_once(source, options, reason):
    with pytest.warns(mb.MolbatchWarning, match=rf"{reason}.*'d'.*'ij'.*leave out cutoff=") as seen:
        loader = mb.Loader(source, 2, **options)
        batches = [*loader, *loader]
    assert len(seen) == 1
    for batch in batches:
        assert "triplets" not in batch
        assert mb.equal(batch, mb.neighbors(batch.exclude("pairs"), options["cutoff"]))
    assert list(mb.Loader(source, 2, fields=["energy"], **options))


def test_pair_fields_from_a_transform_are_named_once():
    def measure(batch):
        batch = mb.neighbors(batch, CUTOFF)
        return batch.set(("pairs", "d"), mb.pair_vectors(batch).norm(dim=1))

    with pytest.warns(mb.MolbatchWarning, match="drops \\('pairs', 'd'\\)") as seen:
        list(mb.Loader(dataset(6), 2, cutoff=CUTOFF, transforms=measure))
    assert len(seen) == 1


@pytest.mark.parametrize("layout", ["packed", "padded"])
@pytest.mark.parametrize("budget", [{"batch_size": 1}, {"batch_size": 3}, {"max_pairs": 40}])
def test_filler_keeps_every_index_valid(layout, budget):
    frames = mb.unbind(BATCH[BATCH.counts("pairs") > 0])
    for one in frames:
        n = len(one["atoms"])
        one["atoms"].update({"partner": torch.arange(n).flip(0), "pair": torch.zeros(n).long()})
    source = mb.stack(frames, indices={("atoms", "partner"): "atoms", ("atoms", "pair"): "pairs"})
    source = mb.pack(source) if layout == "padded" else mb.pack(source).exclude("matrices")
    found, shapes = [], set()
    for x in mb.Loader(source, cutoff=CUTOFF, fixed_shapes=True, layout=layout, **budget):
        shapes.add(tuple(x[key].shape for key in source.keys() if key != "name"))
        batch = mb.pack(mb.unbind(x))  # Packing checks every index and matrix.
        assert_linked(x)
        found.append(mb.pack(x)[~batch["filler"]].exclude("filler"))
    assert len(shapes) == 1 and mb.equal(mb.cat(found), source)


def test_packed_fixed_shapes_refuse_matrices():
    with pytest.raises(mb.MolbatchError, match=r'layout="padded".*fields='):
        mb.Loader(BATCH, 2, fixed_shapes=True)
    assert list(mb.Loader(BATCH, 2, fixed_shapes=True, fields=["triplets"]))


def test_pyg_shifts_each_index_by_its_own_level():
    pyg = pytest.importorskip("torch_geometric")
    graphs = pickle.loads(pickle.dumps(mb.to_pyg(BATCH).to_data_list()))
    (graphs,) = pyg.loader.DataLoader(graphs[::-1], batch_size=7)
    assert torch.equal(graphs.edge_index[0, graphs.triplets_ik_index], graphs.triplets_k_index)
    assert mb.equal(mb.from_pyg(graphs), BATCH[::-1])
    assert mb.equal(mb.from_pyg(graphs[1]), BATCH[5])
    graphs.edge_index = graphs.edge_index.flip(0)
    with pytest.raises(mb.MolbatchError, match="edge_index has changed"):
        mb.from_pyg(graphs)


def test_indices_follow_the_pairs_when_from_pyg_sorts_them():
    pytest.importorskip("torch_geometric")
    one = {
        "atoms": {"numbers": [1, 1, 1]},
        "pairs": {"i": [2, 0, 1], "j": [0, 1, 2], "tag": [7, 8, 9]},
        "angles": {"first": [0, 2]},
    }
    back = mb.from_pyg(mb.to_pyg(mb.stack([one] * 2, indices={("angles", "first"): "pairs"})))
    assert back["pairs", "tag"][back["angles", "first"]].tolist() == [7, 9, 7, 9]


def test_a_table_of_a_level(data):
    atoms = data[1:].to_pandas("atoms")
    assert list(atoms)[:4] == ["molecule", "row", "numbers", "positions_0"]
    own = atoms[atoms["molecule"] == 3]
    assert own["forces_2"].tolist() == BATCH[4]["atoms", "forces"][:, 2].tolist()
    assert own["row"].tolist() == list(range(len(own)))
    assert data.to_pandas("triplets").query("molecule == 6")["ij"].tolist() == BATCH[6][IJ].tolist()
    entry = data.to_pandas("matrices").query("molecule == 6 and row == 1 and column == 0")
    assert entry["hessian_0_2"].item() == BATCH[6][HESSIAN][1, 0, 0, 2]
    assert data[:0].to_pandas("atoms").shape == (0, 9)
    with pytest.raises(mb.MolbatchError, match=r"no level 'atom'.*'atoms'"):
        data.to_pandas("atom")


def test_a_table_of_a_level_has_na_and_keeps_users_names():
    frames = [{"atoms": {"molecule": [5], "v": [[0, 1]], "t": ["x"]}}, {"atoms": {"molecule": [6]}}]
    table = mb.Dataset(frames).to_pandas("atoms")
    assert table["molecule"].tolist() == [5, 6] and table["molecule_"].tolist() == [0, 1]
    assert table[["v_0", "v_1", "t"]].isna().values.tolist() == [[False] * 3, [True] * 3]


def test_summaries_say_what_points_where(data):
    for text in (repr(BATCH), repr(data), data._repr_html_(), mb.inspect(data)._repr_html_()):
        assert "rows of pairs" in text and "atom by atom" in text
