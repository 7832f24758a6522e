import warnings

import numpy as np
import pytest
import torch
from ase.build import bulk, molecule
from hypothesis import given, strategies as st

import molbatch as mb
from molbatch.geometry import triplets

NAMES = ("i", "j", "k", "ij", "ik")
LAYOUTS = [mb.stack, mb.densify, mb.pad, mb.pack]


@pytest.fixture(params=["kernel", "torch"], scope="module", autouse=True)
def back_end(request):
    """Run every test with the CPU's kernel, and with the torch form that other devices use."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "torch":
            patch.setattr(triplets, "list_with_kernel", triplets.list_with_torch)
        yield


@st.composite
def graphs(draw):
    """Draw a molecule with any pairs: unsorted, repeated, one-way, of an atom with itself."""
    n = draw(st.integers(0, 5))
    one = {"atoms": {"numbers": torch.ones(n, dtype=torch.long)}}
    if draw(st.integers(0, 4)):
        atom = st.integers(0, max(n - 1, 0))
        pairs = draw(st.lists(st.tuples(atom, atom), max_size=12 if n else 0))
        i, j = torch.tensor(pairs, dtype=torch.long).view(-1, 2).T
        one["pairs"] = {"i": i, "j": j}
    return one


BATCHES = st.lists(graphs(), min_size=1, max_size=4).filter(
    lambda molecules: any("pairs" in one for one in molecules)
)


def check_against_brute_force(x):
    for one in mb.unbind(x):
        assert ("triplets" in one.keys()) == ("pairs" in one.keys())
        if "pairs" in one.keys():
            pairs = list(enumerate(zip(*(one["pairs", n].tolist() for n in "ij"), strict=True)))
            expected = [
                (i, j, k, ij, ik)
                for ij, (i, j) in pairs
                for ik, (centre, k) in pairs
                if centre == i and ij != ik
            ]
            assert list(zip(*(one["triplets", n].tolist() for n in NAMES), strict=True)) == expected
    batch = mb.pack(x)
    if "triplets" in batch:
        i, j, k, ij, ik = (batch["triplets", name] for name in NAMES)
        centres, ends = batch["pairs", "i"], batch["pairs", "j"]
        assert centres[ij].equal(i) and centres[ik].equal(i)
        assert ends[ij].equal(j) and ends[ik].equal(k)


@given(BATCHES, st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS))
def test_every_layout_has_the_triplets_of_brute_force(molecules, before, after):
    x = before(mb.stack(molecules))
    result = mb.triplets(x)
    assert type(result) is type(x) and "triplets" not in x.keys()
    check_against_brute_force(result)
    check_against_brute_force(after(result))


@given(BATCHES, BATCHES, st.sampled_from(LAYOUTS), st.data())
def test_triplets_stay_right_through_selection_and_joining(first, second, layout, data):
    x = mb.cat([mb.triplets(layout(mb.stack(molecules))) for molecules in (first, second)])
    check_against_brute_force(x)
    for level in ("atoms", "pairs"):
        rows = int(mb.counts(x, level).sum())
        keep = data.draw(st.lists(st.booleans(), min_size=rows, max_size=rows))
        check_against_brute_force(mb.select(x, torch.tensor(keep, dtype=torch.bool), level))
    picked = data.draw(st.lists(st.integers(0, len(x) - 1), min_size=1, max_size=5))
    check_against_brute_force(mb.select(x, picked))


@given(st.integers(0, 2**32), st.floats(1.0, 3.0), st.lists(st.booleans(), min_size=3, max_size=3))
def test_the_pairs_of_small_cells_give_the_triplets_of_brute_force(seed, cutoff, pbc):
    rng = np.random.default_rng(seed)
    cells = [
        {"atoms": {"positions": rng.uniform(0, 2, (n, 3))}, "cell": 2.2 * np.eye(3), "pbc": pbc}
        for n in rng.integers(0, 4, 3)
    ]
    check_against_brute_force(mb.triplets(mb.neighbors(mb.pack(cells), cutoff)))


def test_the_angles_of_water_and_of_one_copper_atom_with_its_images():
    water = molecule("H2O")
    for atoms, cutoff, expected in [
        (water, 1.2, {round(water.get_angle(1, 0, 2)): 2}),
        (bulk("Cu"), 3.0, {60: 48, 90: 24, 120: 48, 180: 12}),
    ]:
        x = mb.triplets(mb.neighbors(mb.pack(mb.stack([atoms])), cutoff))
        vectors = mb.pair_vectors(x)
        cosines = torch.cosine_similarity(*(vectors[x["triplets", n]] for n in ("ij", "ik")))
        angles, counts = cosines.clamp(-1, 1).acos().rad2deg().round().unique(return_counts=True)
        assert dict(zip(angles.tolist(), counts.tolist(), strict=True)) == expected


def waters():
    return mb.neighbors(mb.pack(mb.stack([molecule("H2O")] * 2)), 2.0)


def test_one_molecule_a_dataset_and_no_molecules():
    x = waters()
    assert mb.triplets(x[0])["triplets", "i"].tolist() == [0, 0, 1, 1, 2, 2]
    assert mb.equal(mb.triplets(mb.Dataset(x)), mb.triplets(x))
    for layout in LAYOUTS:
        assert len(mb.triplets(layout(x[:0]))) == len(mb.triplets(layout(mb.stack([])))) == 0


def test_filler_molecules_get_no_triplets():
    data = mb.Dataset(mb.stack([molecule("H2O"), molecule("C6H6")]))
    batch = next(iter(mb.Loader(data, 1, cutoff=5.0, fixed_shapes=True)))
    assert mb.counts(batch, "pairs")[-1] > 100
    x = mb.triplets(batch)
    assert mb.counts(x, "triplets").tolist() == [6, 0]
    check_against_brute_force(x[:1])


def test_narrow_indices_give_more_triplets_than_they_could_count():
    star = {"i": torch.zeros(200, dtype=torch.uint8), "j": torch.ones(200, dtype=torch.uint8)}
    x = mb.triplets(mb.pack([{"atoms": {"numbers": [1, 1]}, "pairs": star}] * 2))
    assert x["triplets", "ik"].max() == 399
    assert mb.counts(x, "triplets").tolist() == [200 * 199] * 2


def test_without_whole_pairs_the_error_gives_the_way_out():
    x = waters()
    with pytest.raises(mb.MolbatchError, match=r"mb.triplets\(mb.neighbors"):
        mb.triplets(x.exclude("pairs"))
    lacking = x.exclude(("pairs", "j"))
    for wrong in (lacking, mb.cat([x, lacking])):
        with pytest.raises(mb.MolbatchError, match=r"one atom index in \('pairs', 'j'\)"):
            mb.triplets(wrong)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_new_pairs_and_triplets_name_what_goes_with_the_old(layout):
    x = mb.triplets(waters())
    with warnings.catch_warnings():
        warnings.simplefilter("error", mb.MolbatchWarning)
        assert mb.equal(mb.triplets(layout(x)), layout(x))
        mb.neighbors(layout(waters()), 1.2)
    x["pairs", "length"], x["triplets", "angle"] = torch.ones(12), torch.ones(12)
    with pytest.warns(mb.MolbatchWarning, match=r"leaves out \('triplets', 'angle'\)\."):
        assert ("triplets", "angle") not in mb.pack(mb.triplets(layout(x)))
    with pytest.warns(mb.MolbatchWarning, match=r"out \('pairs', 'length'\), 'triplets'\.") as seen:
        result = mb.neighbors(layout(x), 1.2)
    assert seen[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error", mb.MolbatchWarning)
        bare = layout(x).exclude(("pairs", "length"), "triplets")
        assert mb.equal(result, mb.neighbors(bare, 1.2))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_triplets_are_built_on_the_gpu():
    found = mb.triplets(waters().cuda())
    assert found["triplets", "ik"].is_cuda and mb.equal(found.cpu(), mb.triplets(waters()))
