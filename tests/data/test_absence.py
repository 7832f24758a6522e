"""Blank class labels never become zeros in silence."""

import warnings

import pytest
import torch

import molbatch as mb

pytestmark = pytest.mark.filterwarnings("error::molbatch.MolbatchWarning")
A_HELD, B_HELD = [True, False, True], [False, True, True]


@pytest.fixture
def data(tmp_path):
    (tmp_path / "classes.csv").write_text("smiles,a,b\nC,1,\nCC,,1\nCCC,0,0\n")
    return mb.Dataset(tmp_path / "classes.csv", conformers=0)


def by_dict(data, key, compute):
    return data.map(lambda batch: {key: compute(batch)}).gather(range(3))


def by_assignment(data, key, compute):
    return data.map(lambda batch: batch.set(key, compute(batch))).gather(range(3))


def on_a_clone(data, key, compute):
    def function(batch):
        batch = batch.clone()
        return batch.update({key: compute(batch)})

    return data.map(function).gather(range(3))


def in_a_loader(data, key, compute):
    return mb.cat(list(mb.Loader(data, 2, transforms=lambda b: b.set(key, compute(b)))))


ways = pytest.mark.parametrize("run", [by_dict, by_assignment, on_a_clone, in_a_loader])
keys = pytest.mark.parametrize("key", ["a", "new"])


@ways
@keys
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bool, torch.int8])
def test_a_cast_stays_absent(data, run, key, dtype):
    result = run(data, key, lambda batch: batch["a"].to(dtype))
    for x in (result, mb.pack(mb.pad(result))):
        assert mb.present(x, key).tolist() == A_HELD
        assert x[key][A_HELD].tolist() == [1, 0] and x[key].dtype == dtype
        assert x[key][1].isnan() == dtype.is_floating_point


@ways
@pytest.mark.parametrize(
    ("key", "compute"),
    [
        ("a", lambda batch: 2 * batch["a"].float() - 1),
        ("a", lambda batch: batch["a"].long()),
        ("new", lambda batch: batch["a"] + 1),
        ("new", lambda batch: torch.tensor(batch["a"].numpy() * 0.5)),
        ("new", lambda batch: torch.stack([batch["a"], batch["a"]], 1).float()),
        ("new", lambda batch: mb.pad(batch)["a"] + 1),
        ("new", lambda batch: batch.exclude("smiles")["a"] - 0.5),
        ("new", lambda batch: [float(value) for value in batch["a"].tolist()]),
    ],
)
def test_what_cannot_be_known_gets_one_warning(data, run, key, compute):
    with pytest.warns(mb.MolbatchWarning, match=rf"read 'a'.*gave them '{key}'.*where") as caught:
        assert run(data, key, compute).present(key).all()
    assert len(caught) == 1


@ways
@keys
def test_the_ways_out_work_and_are_quiet(data, run, key):
    def signs(batch):
        return torch.where(mb.present(batch, "a"), 2 * batch["a"] - 1, torch.nan)

    assert run(data, key, signs).present(key).tolist() == A_HELD
    filled = run(data, key, lambda batch: torch.where(mb.present(batch, "a"), batch["a"], 0))
    assert filled.present(key).all() and filled[key].tolist() == [1, 0, 0]
    zeros = run(data, key, lambda batch: torch.zeros(len(batch), dtype=torch.long))
    assert zeros.present(key).all()


def test_unrelated_columns_are_left_alone_even_if_they_look_like_a_label(data):
    mapped = data.map(lambda b: {"one": mb.counts(b) == mb.counts(b)[0], "n": mb.counts(b)})
    assert mapped["one"].tolist() == [True, False, False] and mapped.present("one").all()


def test_each_label_keeps_its_own_blanks_in_a_store(data, tmp_path):
    mapped = data.map(lambda b: {"x": b["a"].float(), "y": b["b"].float()}, tmp_path / "s")
    assert mapped.present("x").tolist() == A_HELD and mapped.present("y").tolist() == B_HELD
    assert mapped.map(lambda b: {"z": 2 * b["y"]}).present("z").tolist() == B_HELD


def test_per_atom_labels_and_cells():
    frames = [{"atoms": {"numbers": [1, 1]}} for _ in range(2)]
    frames[0] |= {"cell": torch.eye(3), "atoms": {"numbers": [1, 1], "site": [0, 2]}}
    mapped = mb.Dataset(frames).map(
        lambda b: {("atoms", "y"): b["atoms"]["site"].float(), "cell": 2 * b["cell"]}
    )
    assert mapped.present(("atoms", "y")).tolist() == mapped.present("cell").tolist() == [1, 0]


def test_a_filter_warns_only_if_it_keeps_a_blank(data):
    with pytest.warns(mb.MolbatchWarning, match="& mb.present"):
        assert len(data.filter(lambda batch: batch["a"] == 0)) == 2
    with pytest.warns(mb.MolbatchWarning, match="& mb.present"):
        data.map(lambda batch: batch[batch["a"] == 0])
    assert len(data.filter(lambda batch: batch["a"] == 1)) == 1
    assert len(data.filter(lambda batch: (batch["a"] == 0) & mb.present(batch, "a"))) == 1


def test_pandas_and_collate(data):
    assert data.to_pandas()["a"].notna().tolist() == A_HELD
    assert mb.collate(list(data)).present("b").tolist() == B_HELD


def test_pyg_is_told_of_zeros_and_gives_them_back_absent(data):
    pytest.importorskip("torch_geometric")
    batch = data.gather(range(3))
    with pytest.warns(mb.MolbatchWarning, match=r"0 in 'a', 'b'.*\.float\(\)"):
        graphs = mb.to_pyg(batch)
    graphs.a = graphs.a.float()
    back = mb.pack(mb.pad(mb.from_pyg(graphs)))
    assert back.present("a").tolist() == A_HELD and back["a"][1].isnan()
    graphs.b = graphs.b + 1
    with pytest.warns(mb.MolbatchWarning, match="'b'.*stay absent"):
        assert mb.present(mb.pack(mb.pad(mb.from_pyg(graphs))), "b").tolist() == B_HELD
    for key in "ab":
        batch[key] = batch[key].float()
    with warnings.catch_warnings(action="error", category=mb.MolbatchWarning):
        assert (~mb.to_pyg(batch).a.isnan()).tolist() == A_HELD


def test_rotating_absent_integer_vectors():
    frames = [{"atoms": {"positions": torch.ones(1, 3)}} for _ in range(2)]
    frames[0]["dipole"] = torch.tensor([1, 0, 0])
    turned = mb.RandomRotation()(mb.pad(frames))
    assert mb.present(turned, "dipole").tolist() == [True, False]


def test_a_column_that_only_equals_a_label_keeps_its_values():
    data = mb.Dataset([{"t": 0, "q": 1.0}, {"q": 1.0}, {"t": 0, "q": 1.0}])
    mapped = data.map(lambda b: {"t": b["t"].float(), "big": (b["q"] > 5).float()})
    assert mapped["big"].tolist() == [0, 0, 0] and mapped.present("t").tolist() == A_HELD


def test_an_absent_float_does_not_become_a_class():
    data = mb.Dataset([{"w": 1.0}, {"q": 1.0}, {"w": 0.25}])
    assert data.map(lambda b: {"w": b["w"].long()}).present("w").tolist() == A_HELD
    with pytest.warns(mb.MolbatchWarning, match="read 'w'.*reads as NaN.*gave them 'y'"):
        data.map(lambda b: {"y": (b["w"] > 0.5).float()})
    assert data.map(lambda b: {"w": b["w"].nan_to_num(7)})["w"].tolist() == [1, 7, 0.25]
    assert len(data.filter(lambda b: b["w"].isnan())) == 1


@pytest.mark.parametrize("layout", [mb.pack, mb.pad, mb.densify])
def test_a_warning_names_just_the_fields_that_come_from_the_label(layout):
    atoms = {"numbers": [1, 1], "positions": torch.eye(2, 3)}
    data = mb.Dataset([{"atoms": atoms, "a": 1}, {"atoms": atoms}])

    def function(batch):
        batch = mb.neighbors(batch, 3.0)[[1, 0]]
        return layout(batch.set(("atoms", "y"), mb.broadcast(batch, "a").float()))

    with pytest.warns(mb.MolbatchWarning, match=r"gave them \('atoms', 'y'\)\. To"):
        data.map(function)
