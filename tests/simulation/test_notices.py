import warnings

import pytest
import torch
from simulation_support import dimer, mixed, morse, packed

import molbatch as mb

RUNS = {
    "relax": lambda x: mb.relax(morse(), x, max_steps=1),
    "dynamics": lambda x: mb.dynamics(morse(), x, 1),
    "vibrations": lambda x: mb.vibrations(morse(), x),
    "predict": lambda x: mb.predict(morse(), x),
}


@pytest.mark.parametrize("run", ["relax", "dynamics"])
def test_floats_that_are_carried_over_are_named(run):
    x = packed([dimer()])
    x["homo"], x["atoms", "shielding"] = [-6.5], torch.ones(2)
    x["charge"], x["atoms", "masses"], x["id"] = [0.0], torch.ones(2), [7]
    with pytest.warns(mb.MolbatchWarning, match=r"keeps 'homo', \('atoms', 'shielding'\) from"):
        assert RUNS[run](x)["homo"].tolist() == [-6.5]


def test_a_field_that_sets_up_the_run_needs_no_notice():
    x = packed([dimer()])
    x["bath"] = [20.0]
    with warnings.catch_warnings():
        warnings.simplefilter("error", mb.MolbatchWarning)
        assert mb.dynamics(morse(), x, 1, temperature="bath")["md_temperature"].tolist() == [20]


def test_a_users_field_named_like_a_result_is_not_lost_in_silence():
    x = packed([dimer()])
    x["rank"] = [5]
    assert RUNS["relax"](RUNS["relax"](x))["rank"].tolist() == [5]
    x["hessian"] = torch.ones(1, 6, 6)
    with pytest.warns(mb.MolbatchWarning, match="its own 'hessian'"):
        once = RUNS["vibrations"](x)
    with warnings.catch_warnings():
        warnings.simplefilter("error", mb.MolbatchWarning)
        assert mb.equal(RUNS["vibrations"](once), once)


@pytest.mark.parametrize("run", RUNS)
def test_a_charge_or_spin_in_ases_spelling_is_never_ignored_in_silence(run):
    ion, triplet = dimer(), dimer()
    ion.set_initial_charges([0.5, 0.5])
    triplet.info["spin"] = 3
    for atoms, name, default in ((ion, "charge", 0), (triplet, "multiplicity", 1)):
        with pytest.raises(mb.MolbatchError, match=name):
            RUNS[run]([dimer(), atoms])
        with pytest.warns(mb.MolbatchWarning, match=f"computed with {name} {default}"):
            RUNS[run](packed([atoms]).without([(name,)]))
    ion.info["charge"] = 0
    with warnings.catch_warnings():
        warnings.simplefilter("error", mb.MolbatchWarning)
        RUNS[run](ion)


@pytest.mark.parametrize("run", ["relax", "dynamics", "vibrations"])
def test_a_users_own_numbering_comes_back_unchanged(run):
    x = packed([dimer(), dimer(2.6)])
    x["dataset_index"], x["index"] = [70, 30], [9, 8]
    result = RUNS[run](x)
    assert result["dataset_index"].tolist() == [70, 30] and result["index"].tolist() == [9, 8]


@pytest.mark.parametrize("run", RUNS)
def test_errors_count_structures_within_the_input_whatever_its_dataset_index(run):
    x = packed([dimer(), dimer()])
    x["dataset_index"], x["is_2d"] = [70, 80], [False, True]
    with pytest.raises(mb.MolbatchError, match="Structure 1 is a 2D drawing"):
        RUNS[run](x)


def test_bad_momenta_are_reported_by_the_structures_place():
    x = packed([dimer(), dimer()])
    x["dataset_index"], x["atoms", "momenta"] = [70, 80], torch.full((4, 3), torch.nan)
    with pytest.raises(mb.MolbatchError, match=r"Structure 0 has .*momenta"):
        RUNS["dynamics"](x)


def test_a_structure_without_a_dataset_index_is_not_called_number_zero():
    numbered, fused = mb.unbind(mb.stack([dimer(), dimer(0.0)]))
    numbered["dataset_index"] = torch.tensor(70)
    with pytest.raises(mb.MolbatchError, match="Structure 1 has atoms 0 and 1 at the same place"):
        morse()([numbered, fused])


@pytest.mark.parametrize("value", [0, 0.5, "silica"])
def test_a_field_filler_that_means_something_else_is_named(value):
    x = packed([dimer()])
    x["filler"] = [value]
    with pytest.raises(mb.MolbatchError, match=r"'filler' marks .* rename it"):
        RUNS["predict"](x)


def with_triplets_and_matrices():
    molecules = [dict(molecule) for molecule in packed(mixed()[:3])]
    for molecule in molecules:
        positions = molecule["atoms"]["positions"]
        molecule["contact"] = torch.cdist(positions, positions) < 3
        molecule["gradient"] = torch.ones(len(positions), len(positions))
    x = mb.pack(mb.stack(molecules, matrices=["contact", "gradient"]))
    x = mb.triplets(mb.neighbors(x, 3.0))
    x["pairs", "length"] = mb.pair_vectors(x).norm(dim=1)
    return x


@pytest.mark.parametrize("layout", [mb.stack, mb.densify, mb.pad, mb.pack, mb.Dataset])
@pytest.mark.parametrize("run", ["relax", "dynamics"])
def test_triplets_and_matrices_of_the_old_geometry_are_named(run, layout):
    x = with_triplets_and_matrices()
    with pytest.warns(mb.MolbatchWarning) as caught:
        result = mb.pack(RUNS[run](layout(x)))
    dropped, kept = (str(notice.message) for notice in caught)
    assert "leaves out ('pairs', 'length'), 'triplets', ('matrices', 'gradient')," in dropped
    assert "keeps ('matrices', 'contact') from" in kept
    assert result["matrices", "contact"].equal(x["matrices", "contact"])
    plain = RUNS[run](x.exclude("pairs", "matrices"))
    assert mb.equal(result.exclude("matrices"), plain)


def test_triplets_that_point_into_no_pairs_are_named_when_they_are_kept():
    x = with_triplets_and_matrices().exclude(("triplets", "ij"), ("triplets", "ik"), "matrices")
    with pytest.warns(mb.MolbatchWarning, match=r"keeps \('triplets', 'i'\)"):
        RUNS["relax"](x.exclude("pairs"))


@pytest.mark.filterwarnings("error::molbatch.MolbatchWarning")
@pytest.mark.parametrize("layout", [mb.stack, mb.densify, mb.pad, mb.pack])
def test_what_moves_no_atom_keeps_triplets_and_matrices_and_gives_no_notice(layout):
    x = with_triplets_and_matrices()
    expected = morse()(x.exclude("pairs", "matrices"))
    for reuse in (False, True):
        assert mb.equal(mb.pack(morse()(layout(x), reuse_pairs=reuse)), expected)
    for run in ("predict", "vibrations"):
        result = mb.pack(RUNS[run](layout(x)))
        assert mb.equal(result.select(*x.keys()), x)


@pytest.mark.filterwarnings("error::molbatch.MolbatchWarning")
@pytest.mark.parametrize("run", ["relax", "dynamics"])
def test_plain_pairs_go_without_a_notice(run):
    assert "pairs" not in RUNS[run](mb.neighbors(packed([dimer()]), 3.0))
