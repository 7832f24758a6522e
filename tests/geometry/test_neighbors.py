import itertools

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from ase.io import read
from ase.neighborlist import neighbor_list
from hypothesis import given, strategies as st

import molbatch as mb
from molbatch import ragged
from molbatch.geometry import neighbors, search_torch
from molbatch.geometry.neighbors import count_pairs


def structure(positions, cell=None, pbc=(False, False, False), **fields):
    positions = torch.tensor(np.array(positions, dtype=float).reshape(-1, 3))
    atoms = {"numbers": torch.ones(len(positions), dtype=torch.long), "positions": positions}
    cell = torch.tensor(np.zeros((3, 3)) if cell is None else np.array(cell, dtype=float))
    return {"atoms": atoms, "cell": cell, "pbc": torch.tensor(list(map(bool, pbc))), **fields}


def of_ase(atoms):
    return structure(atoms.positions, atoms.cell.array, atoms.pbc)


def brute_force(molecule, cutoff):
    """Every (i, j, *shift), by trying each shift that could reach."""
    positions = molecule["atoms"]["positions"].double().numpy()
    cell, pbc = molecule["cell"].double().numpy(), molecule["pbc"].numpy()
    dual = np.linalg.pinv(cell * pbc[:, None])
    gaps = positions[None] - positions[:, None]
    nearest = -np.rint(gaps @ dual) * pbc
    reach = np.ceil(cutoff * np.linalg.norm(dual, axis=0) + 0.5).astype(int) * pbc
    found = []
    for step in itertools.product(*(range(-n, n + 1) for n in reach)):
        shift = nearest + step
        vectors = gaps + sum(shift[..., k, None] * cell[k] for k in range(3))
        for i, j in np.argwhere((vectors**2).sum(2) < cutoff**2):
            if i != j or shift[i, j].any():
                found.append((i, j, *shift[i, j]))
    return sorted(found)


def listed(molecule):
    columns = [molecule["pairs", name].tolist() for name in ("i", "j", "shift")]
    assert columns[0] == sorted(columns[0])
    return sorted((i, j, *shift) for i, j, shift in zip(*columns, strict=True))


def assert_as_brute_force(molecules, cutoff):
    batch = mb.pack(molecules)
    found = mb.neighbors(batch, cutoff)
    expected = [brute_force(molecule, cutoff) for molecule in molecules]
    assert [listed(molecule) for molecule in found] == expected
    assert count_pairs(batch, cutoff).tolist() == [len(one) for one in expected]


@pytest.fixture(params=["kernel", "torch"], scope="module", autouse=True)
def search(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "torch":
            patch.setattr(neighbors, "find_with_kernel", neighbors.find_with_torch)
            patch.setattr(search_torch, "CANDIDATES", 5000)
        yield


def random_structure(rng):
    pbc = rng.random(3) < rng.choice([0, 0.5, 1])
    cell = np.diag(rng.uniform(2, 7, 3) * rng.choice([-1, 1], 3)) + np.tril(rng.normal(size=3), -1)
    cell = cell @ np.linalg.qr(rng.normal(size=(3, 3)))[0]
    cell[~pbc] *= rng.choice([0, 1e-3, 1])
    positions = rng.normal(size=(rng.choice([0, 1, 2, 7, 30]), 3)) * 2
    positions += (rng.integers(-40, 40, positions.shape) * pbc * rng.integers(2)) @ cell
    return structure(positions, cell, pbc)


@given(st.integers(0, 2**32), st.integers(1, 4), st.floats(0.5, 4.5))
def test_molecules_wires_slabs_and_crystals_in_one_batch(seed, size, cutoff):
    rng = np.random.default_rng(seed)
    assert_as_brute_force([random_structure(rng) for _ in range(size)], cutoff)


@pytest.mark.parametrize("pbc", [(0, 0, 0), (0, 1, 0), (1, 0, 1), (1, 1, 1)])
def test_structures_large_enough_for_bins(pbc):
    rng = np.random.default_rng(0)
    cell = [[17, 0, 0], [6, 15, 0], [-4, 3, -16]]
    large = structure(rng.uniform(-0.2, 1.2, (450, 3)) @ cell, cell, pbc)
    assert_as_brute_force([random_structure(rng), large, random_structure(rng)], 3.0)


@pytest.mark.parametrize("cutoff", [2.7, 2.7 * 2**0.5, 5.4])
def test_shells_exactly_at_the_cutoff_are_symmetric(cutoff):
    crystal = bulk("Po", "sc", a=2.7).repeat(3)
    crystal.rotate(31, (1, 2, 3), rotate_cell=True)
    crystal.positions += 11.3
    assert_as_brute_force([of_ase(crystal)], cutoff)
    found = listed(mb.neighbors(of_ase(crystal), cutoff))
    assert found == sorted((j, i, -a, -b, -c) for i, j, a, b, c in found)


def test_a_very_skewed_cell_gives_the_vectors_of_the_plain_one():
    positions = np.random.default_rng(0).uniform(0, 3, (3, 3))
    skew = np.array([[1, 0, 0], [900, 1, 0], [-700, 800, 1]])
    both = [structure(positions, steps * 3.0, [1, 1, 1]) for steps in (np.eye(3), skew)]
    plain, skewed = (mb.pair_vectors(mb.neighbors(mb.pack([one]), 5.0)) for one in both)
    torch.testing.assert_close(plain.norm(dim=1).sort()[0], skewed.norm(dim=1).sort()[0])


@pytest.mark.parametrize("periodic", [False, True])
def test_memory_follows_the_atoms_and_not_the_box(periodic):
    cluster = np.random.default_rng(0).uniform(0, 12, (250, 3))
    apart = np.concatenate([cluster, cluster + 3e5, cluster - 2e8])
    assert_as_brute_force([structure(apart, np.eye(3) * 1e9, [periodic] * 3)], 2.0)


def test_there_is_no_cap_on_neighbours():
    found = mb.neighbors(structure([0, 0, 0], np.eye(3), [1, 1, 1]), 12.0)
    grid = np.mgrid[-12:13, -12:13, -12:13]
    assert len(found["pairs", "i"]) == ((grid**2).sum(0) < 144).sum() - 1


def test_public_cells_match_ase(public_data):
    frames = read(next((public_data / "sets/mad").glob("*xyz")), "::25")
    found = mb.neighbors(mb.pack([of_ase(atoms) for atoms in frames]), 4.5)
    for atoms, molecule in zip(frames, found, strict=True):
        expected = zip(*neighbor_list("ijS", atoms, 4.5), strict=True)
        assert listed(molecule) == sorted((i, j, *shift) for i, j, shift in expected)


@pytest.mark.parametrize("layout", ["lazy", "nested", "padded", "packed", "molecule"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_layout_and_dtype_are_kept(layout, dtype):
    molecules = [of_ase(bulk("Si")), structure([[0, 0, 0], [1, 0, 0], [9, 0, 0]])]
    x = ragged.as_layout(mb.pack(molecules).to(dtype), layout)
    found = mb.neighbors(x, 3.0)
    assert ragged.layout_of(found) == layout
    assert "pairs" not in mb.pack(x)
    assert mb.counts(found, "pairs").tolist() == [8, 2][: len(mb.pack(x))]
    assert mb.pack(found)["pairs", "shift"].dtype == dtype
    assert mb.pack(found).meta.cutoff == 3.0


def test_old_pairs_and_their_fields_are_replaced():
    wide = mb.neighbors(mb.pack([of_ase(bulk("Si"))]), 5.0)
    wide["pairs", "length"] = mb.pair_vectors(wide).norm(dim=1)
    with pytest.warns(mb.MolbatchWarning, match=r"leaves out \('pairs', 'length'\)"):
        narrow = mb.neighbors(wide, 3.0)
    assert narrow.rows("pairs") == 8
    assert ("pairs", "length") not in narrow


@pytest.mark.parametrize("molecules", [[], [structure([])], [structure([[0, 0, 0], [9, 0, 0]])]])
def test_no_pairs_at_all(molecules):
    found = mb.neighbors(mb.pack(molecules), 3.0)
    vectors = mb.pair_vectors(found, torch.zeros(found.rows(), 3))
    assert found["pairs", "shift"].shape == vectors.shape == (0, 3)
    assert mb.counts(found, "pairs").tolist() == [0] * len(molecules)


@pytest.mark.parametrize(
    ("positions", "cell", "message"),
    [
        ([[0, 0, 0], [np.nan, 0, 0]], np.eye(3), "atom 1 at"),
        ([np.inf, 0, 0], np.eye(3), "finite"),
        ([0, 0, 0], np.full((3, 3), np.nan), "finite"),
        ([0, 0, 0], np.zeros((3, 3)), "collapsed"),
        ([0, 0, 0], np.diag([4, 4, 1e-7]), "collapsed"),
        ([0, 0, 0], [[1, 2, 3], [4, 5, 6], [7, 8, 9]], "collapsed"),
        ([0, 0, 0], [[2, 0, 0], [-1, 3**0.5, 0], [-1, -(3**0.5), 0]], "collapsed"),
        ([0, 0, 0], np.eye(3) * 0.02, "collapsed"),
        ([1e30, 0, 0], np.eye(3) * 4, "too many cells"),
    ],
)
def test_a_broken_structure_is_named(positions, cell, message):
    good, bad = structure([0, 0, 0], name="fine"), structure(positions, cell, [1] * 3, name="odd")
    with pytest.raises(mb.MolbatchError, match=rf"Structure 1 \(odd\).*{message}"):
        mb.neighbors([good, bad], 5.0)


@pytest.mark.parametrize("cutoff", [0, -1.0, float("nan"), float("inf"), "5", None])
def test_a_bad_cutoff_is_refused(cutoff):
    with pytest.raises(mb.MolbatchError, match="cutoff"):
        mb.neighbors(structure([0, 0, 0]), cutoff)


def test_pair_vectors_match_ase_and_differentiate_twice():
    atoms = Atoms(
        "H2", [[0, 0, 0], [4.1, 1, 0.3]], cell=[[2, 0, 0], [1, 3, 0], [0, 0, 3]], pbc=True
    )
    batch = mb.neighbors(mb.pack([of_ase(atoms)]), 2.9)
    ours, theirs = mb.pair_vectors(batch).numpy(), neighbor_list("D", atoms, 2.9)
    assert sorted(ours.round(9).tolist()) == sorted(theirs.round(9).tolist())
    inputs = [batch[key].clone().requires_grad_() for key in (("atoms", "positions"), "cell")]
    assert torch.autograd.gradgradcheck(lambda *x: mb.pair_vectors(batch, *x).norm(dim=1), inputs)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_finds_the_same_pairs():
    rng = np.random.default_rng(0)
    molecules = [random_structure(rng) for _ in range(20)]
    found = mb.neighbors(mb.pack(molecules).to("cuda"), 4.0)
    assert found["pairs", "i"].is_cuda
    assert [listed(one) for one in found] == [brute_force(one, 4.0) for one in molecules]
