"""Atom-by-atom matrices, and indices into any level, against each molecule on its own."""

import pickle

import pytest
import torch
from hypothesis import given, strategies as st
from torch.testing import assert_close

import molbatch as mb

HESSIAN, ORDER = ("matrices", "hessian"), ("matrices", "order")
FIRST, ANGLES = ("angles", "first"), ("dihedrals", "angles")
LAYOUTS = {"lazy": mb.stack, "nested": mb.densify, "padded": mb.pad, "packed": mb.pack}
layouts = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
sizes = st.lists(st.integers(0, 5), min_size=1, max_size=5)


def frame(n, seed):
    """Every row has a tag of its own, so an index can be followed to the row that it means."""
    generator = torch.Generator().manual_seed(seed)

    def pick(rows, *shape):
        return torch.randint(max(rows, 1), shape, generator=generator)

    def tags(rows):
        return 100 * seed + torch.arange(rows)

    return {
        "atoms": {"numbers": 1 + pick(8, n), "tag": tags(n)},
        "pairs": {"i": pick(n, 2 * n), "j": pick(n, 2 * n), "tag": tags(2 * n)},
        "angles": {"first": pick(2 * n, 3 * n), "tag": tags(3 * n)},
        "dihedrals": {"angles": pick(3 * n, n, 2), "tag": tags(n)},
        "hessian": torch.randn(n, n, 3, 3, generator=generator),
        "order": pick(3, n, n),
    }


def stack(frames):
    return mb.stack(
        frames, matrices=["hessian", "order"], indices={FIRST: "pairs", ANGLES: "angles"}
    )


def frames_of(counts):
    return [frame(n, seed) for seed, n in enumerate(counts)]


@layouts
@given(sizes)
def test_every_layout_gives_the_molecules_back(layout, counts):
    frames = frames_of(counts)
    x = pickle.loads(pickle.dumps(mb.pack(layout(stack(frames)))))
    for molecule, original in zip(mb.unbind(layout(x)), frames, strict=True):
        assert torch.equal(molecule[HESSIAN], original["hessian"])
        assert torch.equal(molecule[FIRST], original["angles"]["first"])
        assert torch.equal(molecule[ANGLES], original["dihedrals"]["angles"])


@given(sizes)
def test_packed_indices_point_at_the_same_rows(counts):
    frames = frames_of(counts)
    batch = mb.cat([mb.pack(stack(frames))[[-1]], stack(frames)])
    frames = [frames[-1], *frames]
    expected = torch.cat([f["pairs"]["tag"][f["angles"]["first"]] for f in frames])
    assert torch.equal(batch["pairs", "tag"][batch[FIRST]], expected)
    expected = torch.cat([f["angles"]["tag"][f["dihedrals"]["angles"]] for f in frames])
    assert torch.equal(batch["angles", "tag"][batch[ANGLES]], expected)
    assert torch.equal(batch[HESSIAN], torch.cat([f["hessian"].flatten(0, 1) for f in frames]))


def test_padded_matrices_are_square_with_a_mask():
    frames = frames_of([2, 4, 3])
    del frames[0]["hessian"], frames[2]["hessian"], frames[2]["order"]
    padded = mb.pad(stack(frames), to=5)
    assert padded[HESSIAN].shape == (3, 5, 5, 3, 3) and padded["matrices"].batch_size == (3, 5, 5)
    assert torch.equal(padded[HESSIAN][1, :4, :4], frames[1]["hessian"])
    expected = torch.zeros(3, 5, 5, dtype=torch.bool)
    expected[0, :2, :2] = expected[1, :4, :4] = True
    assert torch.equal(padded["matrices", "mask"], expected)
    assert torch.equal(mb.mask(stack(frames), "matrices"), expected[:, :4, :4])
    assert mb.present(padded, HESSIAN).tolist() == [False, True, False]
    assert [tuple(h.shape[:2]) for h in stack(frames)[HESSIAN]] == [(2, 2), (4, 4), (0, 0)]

    for other in (stack(frames_of([4, 1, 2])), mb.pack(stack(frames)).exclude("matrices")):
        assert mb.equal(mb.pad(other, out=padded), other)


def kept_by_brute_force(f, level, keep):
    """Return each level's mask in one molecule, once rows that point at dropped ones have gone."""
    masks = {name: torch.ones_like(f[name]["tag"], dtype=torch.bool) for name in list(f)[:4]}
    masks[level] = keep
    masks["pairs"] = (
        masks["pairs"] & masks["atoms"][f["pairs"]["i"]] & masks["atoms"][f["pairs"]["j"]]
    )
    masks["angles"] = masks["angles"] & masks["pairs"][f["angles"]["first"]]
    masks["dihedrals"] = masks["angles"][f["dihedrals"]["angles"]].all(1)
    return masks


@layouts
@given(sizes, st.sampled_from(["atoms", "pairs", "angles"]), st.integers(2, 4))
def test_selecting_rows_cuts_both_axes_and_follows_indices(layout, counts, level, step):
    frames = frames_of(counts)
    keep = [f[level]["tag"] % step != 1 for f in frames]
    x = layout(stack(frames))
    results = [mb.select(x, keep, level=level)]
    if layout is mb.pad and all(len(rows) == 0 or rows[-1] for rows in keep):
        x[level, "mask"] &= x[level, "tag"] % step != 1
        results.append(x)
    for result in results:
        for molecule, f, rows in zip(mb.unbind(result), frames, keep, strict=True):
            masks = kept_by_brute_force(f, level, rows)
            assert torch.equal(molecule[HESSIAN], f["hessian"][masks["atoms"]][:, masks["atoms"]])
            for (owner, name), target in ((FIRST, "pairs"), (ANGLES, "angles")):
                expected = f[target]["tag"][f[owner][name][masks[owner]]]
                assert torch.equal(molecule[target, "tag"][molecule[owner, name]], expected)


@layouts
def test_reductions_and_vmap_see_square_matrices(layout):
    frames = frames_of([2, 4, 2, 3])
    x = layout(stack(frames))
    sums = torch.stack([f["hessian"].sum((0, 1)) for f in frames])
    assert_close(mb.reduce(x, HESSIAN), sums)
    assert_close(mb.reduce(x, x[HESSIAN], level="matrices"), sums)
    traces = mb.vmap(lambda one: one[ORDER].diagonal().sum())(x)
    assert traces.tolist() == [int(f["order"].trace()) for f in frames]
    x["matrices", "flipped"] = mb.vmap(lambda one: one[ORDER].T, "matrices")(x)
    for molecule, f in zip(mb.unbind(x), frames, strict=True):
        assert torch.equal(molecule["matrices", "flipped"], f["order"].T)


def test_dropping_a_level_drops_what_points_into_it():
    batch = mb.pack(stack(frames_of([2, 3])))
    assert torch.equal(mb.counts(batch.select("angles"), "pairs"), mb.counts(batch, "pairs"))
    assert mb.equal(batch.select("angles")[[1]], batch[[1]].select("angles"))
    del batch["pairs"]
    assert {key[0] for key in batch.keys()} == {"atoms", "matrices"}


def test_a_level_of_ones_own_may_be_called_matrices():
    frames = [{"atoms": {"numbers": [1, 1]}, "matrices": {"m": torch.ones(n, 2)}} for n in (1, 3)]
    assert mb.pad(mb.stack(frames, levels=["matrices"]))["matrices", "m"].shape == (2, 3, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hessian": torch.zeros(9, 9), "order": None}, r"Molecule 1 has 3 atoms.*Reshape"),
        ({"hessian": torch.zeros(3, 2)}, r"'hessian'\) of molecule 1 has shape \[3, 2\]"),
        ({"hessian": "text"}, "is not numeric"),
        ({"angles": {"first": [6] * 9}}, "its row 6, but it has 6 rows in 'pairs'"),
    ],
)
def test_fields_that_do_not_fit_are_refused(change, message):
    with pytest.raises(mb.MolbatchError, match=message):
        mb.pack(stack([frame(2, 0), frame(3, 1) | change]))


def test_mistakes_in_declaring_and_selecting_are_explained():
    frames = frames_of([2, 3])
    x = stack(frames)
    atoms = {"numbers": [1, 1], "parent": [1, 1]}
    tree = mb.stack([{"atoms": atoms}], indices=[("atoms", "parent")])
    for message, mistake in {
        "no field 'pears'": lambda: mb.stack(frames, indices={FIRST: "pears"}),
        "no field.*'hesian'": lambda: mb.stack(frames, matrices=["hesian"]),
        "name it in matrices": lambda: mb.pack(
            mb.stack(frames, indices={FIRST: "pairs", ANGLES: "angles"})
        ),
        "into 'angles'.*into 'pairs'": lambda: mb.stack(x, indices={FIRST: "angles"}),
        "Select atoms": lambda: mb.select(x, [o > 0 for o in x[ORDER]], level="matrices"),
        "as wide as the atoms": lambda: mb.pad(x, to={"matrices": 9}),
        "kept atom at a dropped": lambda: mb.select(tree, [True, False], level="atoms"),
    }.items():
        with pytest.raises(mb.MolbatchError, match=message):
            mistake()


@pytest.mark.parametrize("how", ["assign", "update"])
def test_a_padded_matrix_is_refused_for_a_molecule_without_the_level(how):
    bare = {"atoms": {"numbers": torch.tensor([1, 1]), "tag": torch.arange(2)}}
    padded = mb.pad(mb.cat([stack(frames_of([3])), mb.stack([bare])]))

    def put(value):
        if how == "update":
            padded.update({"matrices": {"bias": value}})
        else:
            padded["matrices", "bias"] = value

    with pytest.raises(mb.MolbatchError, match="would be lost"):
        put(torch.ones(2, 3, 3))
    put(torch.ones(2, 3, 3) * padded["matrices", "mask"])
    assert mb.pack(padded)["matrices", "bias"].tolist() == [1] * 9


def test_a_first_packed_matrix_says_how_to_declare_it():
    batch = mb.pack(stack(frames_of([2, 3]))).exclude("matrices")
    with pytest.raises(mb.MolbatchError, match=r"matrices=\["):
        batch["matrices", "bias"] = torch.ones(13)


def test_excluding_the_atoms_keeps_what_points_at_them_right():
    frames = frames_of([2, 3])
    rest = mb.pack(stack(frames)).exclude("atoms")
    assert ("atoms", "numbers") not in rest
    for molecule, original in zip(mb.unbind(rest), frames, strict=True):
        assert torch.equal(molecule["pairs", "i"], original["pairs"]["i"])
        assert torch.equal(molecule[ORDER], original["order"])


@pytest.mark.parametrize("layout", [mb.pack, mb.pad, mb.stack, mb.Dataset])
def test_an_ordinary_level_named_matrices_does_not_join_square_ones(layout):
    plain = {"atoms": {"numbers": [1, 1]}, "matrices": {"x": torch.arange(4.0)}}
    parts = [layout(stack(frames_of([2]))), layout(mb.stack([plain], levels=["matrices"]))]
    with pytest.raises(mb.MolbatchError, match="matri"):
        mb.pack(mb.cat(parts))
