"""The methods of a packed batch that users know from dicts and tensordicts."""

import re

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch.testing import assert_close

import molbatch as mb

POSITIONS, NUMBERS = ("atoms", "positions"), ("atoms", "numbers")


@pytest.fixture
def batch():
    frames = [
        {
            "atoms": {"numbers": [1] * n, "positions": torch.eye(n, 3)},
            "name": f"H{n}",
            "energy": -n / 2,
        }
        for n in (1, 3, 2)
    ]
    frames[0]["toxic"], frames[2]["toxic"] = 1, 0
    return mb.neighbors(mb.pack(frames), 2.0)


def test_items_values_and_dicts_hold_the_fields(batch):
    assert [key for key, _ in batch.items()] == batch.keys()
    assert batch.keys(include_nested=False, leaves_only=False) == [
        "name",
        "energy",
        "toxic",
        "atoms",
        "pairs",
    ]
    assert dict(batch.items())["name"] == ["H1", "H3", "H2"]
    assert batch.values()[batch.keys().index(POSITIONS)] is batch[POSITIONS]
    with pytest.raises(mb.MolbatchError, match="Molecule 1 does not hold 'toxic'"):
        batch.to_dict()
    batch["toxic"] = batch["toxic"].double()
    tree = batch.to_dict()
    assert tree["atoms"]["batch"].tolist() == [0, 1, 1, 1, 2, 2] and tree["toxic"][1].isnan()
    assert mb.equal(batch.empty().update(tree).exclude("toxic"), batch.exclude("toxic"))


@pytest.mark.parametrize("layout", [mb.pack, mb.stack])
def test_a_cast_keeps_absent_labels_absent_and_an_integer_fills_them(batch, layout):
    x, filled = layout(batch.clone()), layout(batch.clone())
    x["toxic"] = x["toxic"].float()
    assert_close(x["toxic"], torch.tensor([1, torch.nan, 0]), equal_nan=True)
    assert mb.present(x, "toxic").tolist() == [True, False, True]
    filled["toxic"] = torch.tensor([1, 0, 0])
    assert mb.present(filled, "toxic").all()


def test_update_sets_everything_or_nothing(batch):
    with pytest.raises(mb.MolbatchError, match="needs 6 entries"):
        batch.update({"gap": torch.ones(3), "atoms": {"q": torch.ones(5)}})
    assert "gap" not in batch
    assert batch.update({"gap": torch.ones(3), ("atoms", "q"): torch.ones(6)}) is batch
    assert batch["atoms", "q"].sum() == 6 and batch.meta.cutoff == 2.0

    bare = batch.select(NUMBERS).update(batch.select("toxic", "pairs"))
    assert mb.equal(bare, batch.select(NUMBERS, "toxic", "pairs"))
    for other in (batch[[1, 0, 2]], batch[:2], mb.pad(batch)):
        with pytest.raises(mb.MolbatchError, match=r"differ from the batch's|mb\.pack"):
            batch.update(other)


def test_apply_keeps_rows_indices_and_absence(batch):
    result = batch.exclude("pairs").apply(lambda values: values + 1)
    assert result["toxic"].tolist() == [2, 0, 1] and result["name"] == batch["name"]
    assert mb.present(result, "toxic").tolist() == [True, False, True]
    assert mb.equal(batch.apply(torch.clone), batch)
    assert batch.apply(lambda values: values.to("meta")).device.type == "meta"
    for function, message in [
        (lambda values: values[:1], "mb.select"),
        (lambda values: values.float(), "must hold integers"),
        (lambda values: values + 1, "cannot leave their molecule"),
    ]:
        with pytest.raises(mb.MolbatchError, match=message):
            batch.apply(function)


def test_select_and_exclude_take_keys(batch):
    assert batch.select("toxic", POSITIONS).keys() == ["toxic", POSITIONS]
    assert mb.present(batch.select("toxic"), "toxic").tolist() == [True, False, True]
    assert batch.exclude("pairs", "atoms", "toxic", "unknown").keys() == ["name", "energy"]
    assert batch.exclude(POSITIONS).meta.cutoff is None
    with pytest.raises(mb.MolbatchError, match="Did you mean 'energy'"):
        batch.select("enrgy")
    assert batch.select("enrgy", strict=False).keys() == []
    with pytest.raises(mb.MolbatchError, match=r"mb\.select"):
        batch.select(0)


def test_cpu_and_cuda(batch):
    assert mb.equal(batch.cpu(), batch)
    if torch.cuda.is_available():
        assert batch.cuda().device.type == "cuda" and mb.equal(batch.cuda().cpu(), batch)
    else:
        with pytest.raises(mb.MolbatchError, match="no GPU"):
            batch.cuda()


def test_it_goes_through_tensordict_modules(batch):
    def pool(values, ids):
        return torch.zeros(3).index_add(0, ids, values)

    length = TensorDictModule(lambda r: r.norm(dim=1), [POSITIONS], [("atoms", "r")])
    total = TensorDictModule(pool, [("atoms", "r"), ("atoms", "batch")], ["total"])
    before = batch.copy()
    assert TensorDictSequential(length, total)(batch)["total"].tolist() == [1, 3, 2]
    assert isinstance(batch, mb.Batch) and batch["atoms", "r"].shape == (6,)

    apart = TensorDictModule(torch.neg, ["energy"], ["gain"], inplace="empty")(before)
    assert apart.keys() == ["gain"] and "gain" not in before
    chosen = TensorDictSequential(length, total, selected_out_keys=["total"])(before)
    assert "total" in chosen and ("atoms", "r") not in chosen
    with pytest.raises(mb.MolbatchError, match="no field 'charge'"):
        TensorDictModule(torch.neg, ["charge"], ["gain"])(before)


def test_a_tensordict_can_hold_a_batch(batch):
    assert mb.equal(TensorDict({"molecules": batch})["molecules"], batch)


def test_the_functions_take_a_dataset(batch):
    data = mb.Dataset(batch)
    for layout in (mb.pack, mb.stack, mb.densify, mb.pad, mb.unbind, mb.cat, mb.to):
        assert mb.equal(layout(data), batch)
    assert mb.equal(mb.select(data, [2, 0]), batch[[2, 0]])
    assert mb.equal(mb.cat([data, data[:1]]), batch[[0, 1, 2, 0]])
    assert mb.counts(data).tolist() == mb.mask(data).sum(1).tolist() == [1, 3, 2]
    assert mb.present(data, "toxic").tolist() == [True, False, True]
    assert_close(mb.reduce(data, POSITIONS), mb.vmap(lambda one: one[POSITIONS].sum(0))(data))


@pytest.mark.parametrize("batch_size", [[], [2]])
@pytest.mark.parametrize(
    "extra",
    [
        {},
        {"name": "water", "tags": ["a", "b"]},
        {"name": "water"},
        {"about": {"source": torch.ones(())}},
        {"pairs": {}},
        {"pairs": {"i": torch.tensor([0, 1]), "j": torch.tensor([1])}},
        {"pairs": {"mask": torch.tensor([True])}},
        {"pairs": {"count": torch.tensor(2)}},
    ],
)
def test_tensordicts_stack_as_dicts_do(batch_size, extra):
    """Plain TensorDicts take a faster way than dicts, which must lead to the same."""
    atoms = {"numbers": torch.tensor([1, 8]), "positions": torch.eye(2, 3)}
    rest = {"energy": torch.tensor(1.0), **extra}
    molecule = TensorDict({"atoms": TensorDict(atoms, batch_size), **rest})
    try:
        expected = mb.stack([{"atoms": atoms, **rest}])
    except mb.MolbatchError as error:
        with pytest.raises(mb.MolbatchError, match=re.escape(str(error))):
            mb.stack([molecule])
        return
    found = mb.stack([molecule, molecule])
    assert mb.equal(found[1:], expected) and mb.pack(found).keys() == mb.pack(expected).keys()
    found[0]["atoms", "q"] = torch.ones(2)
    assert ("atoms", "q") not in molecule and ("atoms", "q") not in found[1]
