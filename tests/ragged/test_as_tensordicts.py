"""The calls that a user of tensordict types first, on plain frames, read files and loaders."""

import copy
import io
import pickle

import pytest
import tensordict
import torch
from ase.build import molecule
from ase.io import write
from hypothesis import given, settings
from ragged_support import LAYOUTS, assert_holds, build, chain, chains, plain_molecules
from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch.nn import functional
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

import molbatch as mb

POSITIONS, NUMBERS = ("atoms", "positions"), ("atoms", "numbers")
dense = pytest.mark.parametrize("layout", ["nested", "padded"])
tensordicts = pytest.mark.parametrize("layout", ["lazy", "nested", "padded"])


def frames(sizes=(6, 8, 10), pairs=(4, 2, 7)):
    return [
        TensorDict({"atoms": {"positions": torch.randn(n, 3)}, "pairs": {"d": torch.rand(p)}})
        for n, p in zip(sizes, pairs, strict=True)
    ]


@pytest.fixture(params=["frames", "read", "loader"])
def make(request, tmp_path):
    """Give a function from a layout to molecules of 6, 8 and 10 atoms."""
    if request.param == "frames":
        lazy = mb.stack(frames())
        return lambda layout: LAYOUTS[layout](lazy)
    write(tmp_path / "a.xyz", [molecule(name) for name in ("C2H4", "C2H6", "isobutene")][:2])
    write(tmp_path / "a.xyz", molecule("C3H6_Cs") + molecule("H"), append=True)
    if request.param == "read":
        return lambda layout: LAYOUTS[layout](mb.read(tmp_path / "a.xyz"))
    options = {"batch_size": 3, "shuffle": False, "cutoff": 0.9}
    return lambda layout: next(iter(mb.Loader(tmp_path / "a.xyz", layout=layout, **options)))


def test_a_jagged_field_pads_to_the_largest_molecule(make):
    nested = make("nested")
    assert nested[POSITIONS].to_padded_tensor(0.0).shape == (3, 10, 3)
    for other in (nested.clone(), nested * 2, nested.float(), pickle.loads(pickle.dumps(nested))):
        assert (other[POSITIONS] + 1).to_padded_tensor(0.0).shape == (3, 10, 3)
    assert nested[:2]["atoms"]["positions"].to_padded_tensor(0.0).shape == (2, 8, 3)
    assert nested[[1, 0]][POSITIONS].to_padded_tensor(0.0).shape == (2, 8, 3)


@tensordicts
def test_a_level_or_the_batch_pads_with_masks(make, layout):
    x, real = make(layout), torch.arange(10) < torch.tensor([[6], [8], [10]])
    atoms, whole = (one.to_padded_tensor(0.0, "atoms_mask") for one in (x["atoms"], x))
    assert atoms.batch_size == (3, 10)
    for mask in (atoms["atoms_mask"], atoms["mask"], whole["atoms_mask"], whole["atoms", "mask"]):
        assert mask.equal(real)
    assert atoms["positions"][real].equal(mb.pack(x)[POSITIONS])
    assert mb.equal(whole, x)
    assert mb.equal(mb.pad(mb.select(x, [2, 1, 0]), out=whole), mb.select(x, [2, 1, 0]))
    assert whole["atoms_mask"].equal(real.flip(0))


def test_padded_batches_are_cut_and_joined(make):
    padded = make("padded")
    assert mb.counts(padded.select(POSITIONS)).tolist() == [6, 8, 10]
    assert padded[2:]["atoms", "batch"].unique().tolist() == [0]
    joined = torch.cat([mb.pad(padded[:1], value=torch.nan, to=7), padded, padded])
    assert joined["atoms", "batch"][:, 0].tolist() == list(range(7))
    assert mb.counts(joined).tolist() == [6, 6, 8, 10, 6, 8, 10]
    assert joined[POSITIONS][0, 6:].isnan().all()


@tensordicts
def test_files_round_trip(make, layout, tmp_path):
    x = make(layout)
    x.save(tmp_path / "saved")
    x.consolidate(tmp_path / "one")
    loaded = tensordict.load(tmp_path / "saved", allow_pickle=False)
    for other in (loaded, TensorDict.from_consolidated(tmp_path / "one"), x.memmap()):
        assert mb.equal(other, x)
        assert mb.pack(other).meta == mb.pack(x).meta


def test_results_of_a_padded_model_combine_with_the_nested_input(make):
    nested = make("nested")
    model = TensorDictModule(torch.nn.Tanh(), [POSITIONS], [("atoms", "out")])
    difference = mb.densify(model(mb.pad(nested)))["atoms", "out"] - nested[POSITIONS]
    rows = mb.pack(nested)[POSITIONS]
    assert difference.values().equal(rows.tanh() - rows)
    assert not (mb.densify(make("lazy"))[POSITIONS] - nested[POSITIONS]).values().any()


@pytest.mark.parametrize("sizes", [(6, 8, 10), (6, 6, 6)])
@pytest.mark.parametrize("pairs", [(4, 2, 7), (4, 4, 4)])
@pytest.mark.parametrize("variant", ["plain", "batch sizes", "keys differ", "text"])
def test_whatever_tensordict_makes_of_frames_is_taken(sizes, pairs, variant):
    some = frames(sizes, pairs)
    for n, one in enumerate(some):
        if variant == "batch sizes":
            one["atoms"].batch_size = [sizes[n]]
        if variant == "keys differ" and n:
            one["atoms", "q"] = torch.ones(sizes[n])
        one["name" if variant == "text" else "e"] = str(n) if variant == "text" else n
    stacked = TensorDict.maybe_dense_stack(some)
    for convert in LAYOUTS.values():
        assert mb.equal(convert(stacked), some)
    assert mb.equal(mb.select(stacked, [2, 0]), some[::-2])
    assert mb.counts(mb.to(stacked, dtype=torch.float64)).tolist() == list(sizes)


@pytest.mark.parametrize(("shape", "dim"), [((3,), 0), ((3,), 1), ((), 0)])
@pytest.mark.parametrize("kind", ["none", "tensordict's", "lazy"])
def test_stacking_tensordicts_that_hold_uneven_stacks(shape, dim, kind):
    def holder():
        uneven = lazy_stack([TensorDict(v=torch.randn(n)) for n in (6, 8, 10)])
        return TensorDict({"parts": uneven, "e": torch.randn(shape)}, shape)

    a, b = holder(), holder()
    expected, by_item = torch.stack([a, b], dim), torch.stack([holder(), holder()], dim)
    out = {"tensordict's": by_item.clone(), "lazy": lazy_stack([holder(), holder()], dim)}.get(kind)
    result = mb.stack([a, b], dim, out=out)
    assert out is None or result is out
    for n, one in enumerate([a, b]):
        by_item[(slice(None),) * dim + (n,)] = one
    for other in (expected, by_item):
        assert mb.equal(result, other)
        assert (result == other).all()
    assert not mb.equal(result, torch.stack([b, a], dim))
    with pytest.raises(mb.MolbatchError):
        mb.pack(result)


@tensordicts
@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x.__setitem__(POSITIONS, x[POSITIONS] if is_list(x) else x[POSITIONS] * 2),
        lambda x: x["atoms"].__setitem__("positions", x.clone()[POSITIONS]),
        lambda x: x.set("cell", 2 * x["cell"]),
        lambda x: x.update({"pbc": ~x["pbc"]}),
        lambda x: x.update_({"cell": 2 * x["cell"]}),
        lambda x: x.set(("pairs", "j"), x.clone()["pairs", "i"]),
        lambda x: x.pop("cell"),
        lambda x: x.mul_(2),
    ],
)
def test_edits_forget_that_pairs_are_complete(layout, edit):
    crystal = chain(2, cell=3 * torch.eye(3).double(), pbc=[True] * 3)
    x = mb.neighbors(LAYOUTS[layout](mb.stack([crystal] * 2)), 3.0)
    x["energy"] = torch.ones(2)
    for kept in (x, x.exclude("energy"), x.float(), x[:1], torch.cat([x, x]), x.clone().copy_(x)):
        assert mb.pack(kept).meta.cutoff == 3.0
    edit(x)
    assert mb.pack(x).meta.cutoff is None


def is_list(x):
    return isinstance(x[POSITIONS], list)


@tensordicts
def test_losses_and_means_of_a_level_leave_out_padding(layout):
    x, y = chains([2, 4], layout), chains([2, 4], layout, seed=1)
    a, b = (mb.pack(one)[POSITIONS] for one in (x, y))
    torch.testing.assert_close(functional.mse_loss(x, y)[POSITIONS], (a - b).square().mean())
    if layout != "lazy":
        means = torch.stack([a[:2].mean(0), a[2:].mean(0)])
        torch.testing.assert_close(x["atoms"].mean(1)["positions"], means)
        assert x["atoms"].float()["numbers"].dtype == torch.int64
    with pytest.raises(mb.MolbatchError):
        x - chains([4, 2], layout)


def test_a_function_that_reorders_molecules_takes_the_masks_along():
    lazy = mb.stack([chain(2, y=1), chain(3), chain(1, y=2)])
    assert mb.equal(mb.pad(lazy).apply(lambda t: t[[1, 2, 0]]), lazy[[1, 2, 0]])
    assert mb.equal(mb.pad(lazy).apply(lambda t: t[1:], batch_size=[2]), lazy[1:])
    assert mb.counts(mb.pad(lazy).apply(torch.zeros_like)).tolist() == [2, 3, 1]


def test_padded_assignment_reaches_views_and_takes_single_fields():
    lazy = mb.stack([chain(2, y=1, energy=1.0), chain(3, energy=2.0), chain(3, y=2, energy=3.0)])
    padded = mb.pad(packed := mb.pack(lazy))
    padded[:2][0] = padded[1]
    padded[2] = TensorDict(energy=torch.tensor(7.0).double())
    assert mb.equal(padded, [lazy[1], lazy[1], chain(3, y=2, energy=7.0)])
    assert mb.equal(packed, lazy)


@dense
def test_assigning_selected_fields_leaves_the_others(layout):
    x, y = chains([2, 3], layout), chains([2, 3], layout, seed=1)
    x[0] = y[0].select(POSITIONS)
    expected = chains([2, 3])
    expected[0][POSITIONS] = chains([2, 3], seed=1)[0][POSITIONS]
    assert mb.equal(x, expected)


def test_the_largest_count_goes_along_to_another_device():
    nested = mb.densify(chains([2, 3], "packed").to("meta"))
    assert nested[POSITIONS].to_padded_tensor(0.0).shape == (2, 3, 3)


@dense
def test_what_has_lost_its_mask_or_its_nesting_is_refused(layout):
    with pytest.raises(mb.MolbatchError, match="unflatten_keys"):
        mb.pack(chains([2, 3], layout).flatten_keys())
    with pytest.raises(mb.MolbatchError, match="mask"):
        mb.pack(
            chains([2, 3], "padded")
            .select(POSITIONS)
            .exclude(("atoms", "mask"), ("atoms", "batch"))
        )


@dense
def test_contexts_write_back(layout):
    x = chains([2, 3], layout)
    with x.flatten_keys() as flat:
        flat["atoms.copy"] = flat["atoms.positions"]
    assert mb.pack(x)["atoms", "copy"].equal(mb.pack(x)[POSITIONS])


@dense
def test_they_go_wherever_a_tensordict_goes(layout):
    x = LAYOUTS[layout](mb.stack([chain(2, y=1, name="a"), chain(3, name="b")]))
    assert isinstance(x, TensorDict)
    twice = TensorDictSequential(
        TensorDictModule(lambda r: 2 * r, [POSITIONS], [("atoms", "double")]),
        TensorDictModule(lambda r: r / 2, [("atoms", "double")], [POSITIONS]),
    )
    (from_worker,) = DataLoader([x], batch_size=None, num_workers=1, collate_fn=copy.copy)
    results = [copy.deepcopy(x), pytree.tree_map_only(torch.Tensor, torch.clone, x), from_worker]
    for result in [*results, twice(x.clone()).exclude(("atoms", "double"))]:
        assert type(result) is type(x)
        assert mb.equal(result, x)
    assert pytree.tree_map(torch.clone, x["atoms"]).keys() == x["atoms"].keys()
    buffer = io.BytesIO()
    torch.save(x.state_dict(), buffer)
    assert mb.equal(x.clone().load_state_dict(torch.load(io.BytesIO(buffer.getvalue()))), x)


@dense
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_they_compile_as_one_graph(layout):
    def step(x):
        x["atoms", "out"] = x["atoms"]["positions"].sin() * weight
        return x.to("cpu").select("atoms", "energy")

    weight = torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    x = chains([2, 3], layout)
    mb.reduce(x, compiled(x)["atoms", "out"]).sum().backward()
    torch.testing.assert_close(weight.grad, mb.pack(x)[POSITIONS].sin().sum())


def test_every_layout_and_a_molecule_show_themselves(layout):
    x = chains([2, 3], layout)
    assert "atoms: 5 rows, 2 to 3 each" in repr(x)
    assert "positions" in x._repr_html_()
    assert "positions" in x[0]._repr_html_()
    assert "positions" in mb.Dataset(x)[0]._repr_html_()


def test_a_molecule_that_can_show_itself_is_still_saved_as_weights():
    one, buffer = mb.stack(frames())[0], io.BytesIO()
    torch.save(one, buffer)
    assert mb.equal(torch.load(io.BytesIO(buffer.getvalue())), one)


@tensordicts
@settings(max_examples=15, deadline=None)
@given(molecules=plain_molecules(min_size=1, dtype=torch.int16))
def test_any_molecules_survive_a_chain_of_calls(layout, molecules, tmp_path_factory):
    # tensordict itself takes text with no rows for an empty group, and drops it.
    molecules = [{k: v for k, v in one.items() if type(v) is not list or v} for one in molecules]
    x, path = build(molecules, layout), tmp_path_factory.mktemp("saved")
    x = torch.cat([x[:1], x[1:]]).apply(torch.clone).flatten_keys().unflatten_keys()
    x = x.select(*mb.pack(x).keys()).update(x * 1)
    x[:] = x.clone()
    assert_holds(x, molecules)
    x.save(path)
    assert_holds(tensordict.load(path, allow_pickle=False), molecules)


def numbered(sizes=(6, 8, 10)):
    return mb.stack(
        {
            "atoms": {"positions": torch.randn(n, 3), "numbers": 1 + torch.arange(n)},
            "energy": 1.0 * n,
        }
        for n in sizes
    )


NEW_BATCHES = {
    "zeros_like": torch.zeros_like,
    "ones_like": torch.ones_like,
    "apply": lambda x: x.apply(torch.clone),
    "product": lambda x: x * 2,
    "cast": lambda x: x.double(),
}


@pytest.mark.parametrize("derive", NEW_BATCHES.values(), ids=NEW_BATCHES)
def test_assigning_to_a_result_leaves_its_source_alone(derive):
    padded = mb.pad(numbered())
    before, result = padded.clone(), derive(padded)
    result[0] = derive(padded)[2] if derive is NEW_BATCHES["cast"] else padded[2]
    assert mb.counts(result)[0] == 10
    assert mb.equal(padded, before)


@pytest.mark.parametrize("clear", [torch.zeros_like, lambda x: x.clone().zero_()])
def test_a_cleared_padded_buffer_has_empty_places(clear):
    padded = mb.pad(numbered())
    buffer = clear(padded[0].expand(5))
    buffer[1:4] = padded
    assert mb.counts(buffer).tolist() == [0, 6, 8, 10, 0]
    assert mb.equal(buffer[1:4], padded)
    buffer.masked_fill_(torch.arange(5) == 2, 0)
    assert mb.counts(buffer).tolist() == [0, 6, 0, 10, 0]


def test_a_cleared_batch_counts_as_zeros_in_a_sum():
    padded = mb.pad(numbered())
    total = torch.zeros_like(padded)
    assert mb.equal(padded - total, padded)
    total += padded
    total += padded
    assert mb.equal(total, padded * 2)


def test_some_fields_of_another_size_are_refused_and_erase_nothing():
    padded, other = mb.pad(numbered()), mb.pad(numbered())
    before = padded.clone()
    with pytest.raises(mb.MolbatchError, match="differ in size"):
        padded[0] = other[2].select(POSITIONS)
    assert mb.equal(padded, before)
    padded[:] = other[[2, 2, 2]].select("energy")
    assert padded["energy"].tolist() == [10, 10, 10]
    assert mb.equal(padded.exclude("energy"), before.exclude("energy"))


def test_molecules_are_assigned_into_a_mapped_batch(tmp_path):
    padded = mb.pad(numbered())
    mapped = padded.memmap_like(tmp_path / "like")
    mapped[:] = padded
    mapped[0] = padded[2]
    assert mb.equal(tensordict.load(tmp_path / "like"), padded[[2, 1, 2]])


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_out_may_be_what_torch_stacked_of_plain_frames(dim):
    a, b = (TensorDict.maybe_dense_stack(frames()) for _ in range(2))
    expected = torch.stack([a, b], dim)
    out = expected.clone().zero_()
    mb.stack([a, b], dim, out=out)
    assert mb.equal(out, expected)


def test_a_nested_batch_from_elsewhere_combines_with_what_is_made_from_it():
    ours = mb.densify(numbered())
    copied = pickle.loads(pickle.dumps(ours))
    assert not (mb.densify(mb.pad(copied))[POSITIONS] - copied[POSITIONS]).values().any()


def test_torch_where_takes_whole_molecules():
    first, second = mb.pad(numbered()), mb.pad(numbered((10, 6, 8)))
    chosen = torch.where(torch.tensor([True, False, True]), first, second)
    assert mb.equal(chosen, mb.cat([first[:1], second[1:2], first[2:]]))


@tensordicts
def test_selecting_per_molecule_fields_gives_just_those(layout, tmp_path):
    mb.write(tmp_path / "a.xyz", numbered())
    energies = LAYOUTS[layout](mb.read(tmp_path / "a.xyz")).select("energy")
    assert {key: value.mean() for key, value in energies.items()} == {"energy": 8}


def test_a_buffer_that_is_not_yet_filled_takes_molecules():
    padded = mb.pad(mb.neighbors(numbered(), 3.0))
    buffer = torch.empty_like(padded[0].expand(6))
    buffer["pairs", "i"].fill_(99)
    buffer[1:4] = padded
    buffer[2:5] = buffer[1:4]
    assert mb.equal(buffer[1:5], padded[[0, 0, 1, 2]])
    assert buffer["atoms", "batch"][:, 0].tolist() == list(range(6))
