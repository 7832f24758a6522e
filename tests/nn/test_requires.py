"""What an architecture names in `requires` reaches it, wherever the model is used."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from fields_support import SMILES, BondSums, Polar, make, polar_molecules
from nn_support import load_example, packed
from rdkit import Chem

import molbatch as mb

FORMS = pytest.mark.parametrize("form", ["packed", "padded"])


@pytest.fixture(scope="module")
def molecules():
    return polar_molecules()


def received(batch, requires, form="packed", cutoff=3.0):
    """Return the inputs and the fields that an architecture with these requirements gets."""
    seen = []

    class Spy(mb.nn.Potential):
        def per_atom(self, inputs, fields):
            seen.extend([inputs, fields])
            return {"energy": torch.zeros(inputs.species.shape)}

    Spy.requires, Spy.form = requires, form
    Spy([1, 6, 8], cutoff)(batch)
    return seen


def test_bonds_come_in_both_directions_as_rdkit_has_them(molecules):
    _, fields = received(molecules, ["bonds"])
    i, j, order, reverse = (fields["bonds", name] for name in ("i", "j", "order", "reverse"))
    expected, start = set(), 0
    for mol in (Chem.AddHs(Chem.MolFromSmiles(text)) for text in SMILES):
        for bond in mol.GetBonds():
            a, b = start + bond.GetBeginAtomIdx(), start + bond.GetEndAtomIdx()
            expected |= {(a, b, bond.GetBondTypeAsDouble()), (b, a, bond.GetBondTypeAsDouble())}
        start += mol.GetNumAtoms()
    assert list(zip(i.tolist(), j.tolist(), order.tolist(), strict=True)) == sorted(expected)
    assert torch.equal(i[reverse], j) and torch.equal(j[reverse], i)
    assert order.dtype == torch.float32
    assert torch.equal(fields["bonds", "batch"], molecules["atoms", "batch"][i])


def test_bonds_that_are_stored_both_ways_are_not_doubled():
    atoms = {"numbers": torch.tensor([8, 1, 1]), "positions": torch.eye(3)}
    bonds = {"i": torch.tensor([0, 1, 0]), "j": torch.tensor([1, 0, 2]), "w": torch.arange(3.0)}
    _, fields = received(mb.pack([{"atoms": atoms, "bonds": bonds}]), ["bonds"])
    assert fields["bonds", "i"].tolist() == [0, 0, 1, 2]
    assert fields["bonds", "w"].tolist() == [0, 2, 1, 2]


@FORMS
def test_triplets_are_every_two_pairs_of_an_atom(form):
    inputs, fields = received(packed(), ["triplets"], form, 2.0)
    ij, ik, vectors = fields["triplets", "ij"], fields["triplets", "ik"], inputs.vectors
    if form == "padded":
        rows, real = torch.arange(len(ij)).unsqueeze(1), fields["triplets", "mask"]
        first, second = (vectors.flatten(1, 2)[rows, index][real] for index in (ij, ik))
    else:
        first, second = vectors[ij], vectors[ik]
    pairs = mb.neighbors(packed(), 2.0)
    expected = [
        float(a @ b)
        for atom in range(pairs.rows())
        for a, b in itertools.permutations(mb.pair_vectors(pairs)[pairs["pairs", "i"] == atom], 2)
    ]
    found = (first * second).sum(1).detach().numpy()
    np.testing.assert_allclose(np.sort(found), np.sort(expected), atol=1e-5)


def test_without_a_cutoff_triplets_are_the_angles_between_bonds():
    _, fields = received(
        mb.read(["CO"], format="smiles", conformers=0), ["bonds", "triplets"], cutoff=None
    )
    assert len(fields["triplets", "i"]) == 4 * 3 + 2 * 1
    assert torch.equal(fields["bonds", "j"][fields["triplets", "ik"]], fields["triplets", "k"])


def test_both_forms_and_all_layouts_agree(molecules):
    expected = make(Polar)(molecules)
    filled = next(iter(mb.Loader(molecules, 8, cutoff=3.0, fixed_shapes=True)))
    for form, x in itertools.product(
        ["packed", "padded"], [mb.pad(molecules), mb.stack(molecules), filled]
    ):
        found = mb.pack(make(Polar, form=form)(x))[: len(molecules)]
        for key in "energy", ("atoms", "forces"):
            torch.testing.assert_close(found[key], expected[key], atol=1e-5, rtol=0)


@FORMS
def test_check_model_makes_up_the_fields(form, molecules):
    model = make(Polar, form=form)
    assert len(mb.nn.check_model(model)) == 13
    assert len(mb.nn.check_model(model, data=molecules)) == 13


def test_check_model_finds_a_model_that_reads_a_field_wrongly():
    class Sideways(Polar):
        def per_atom(self, inputs, fields):
            energies = super().per_atom(inputs, fields)["energy"]
            return {"energy": energies * fields["field"][inputs.batch, 0]}

    class Unmasked(Polar):
        def per_atom(self, inputs, fields):
            fields["bonds", "mask"] = torch.ones_like(fields["bonds", "mask"])
            return super().per_atom(inputs, fields)

    with pytest.raises(mb.MolbatchError, match="rotation"):
        mb.nn.check_model(make(Sideways))
    with pytest.raises(mb.MolbatchError, match="padding"):
        mb.nn.check_model(make(Unmasked, form="padded"))


def test_the_triplet_example_passes_every_check():
    assert (
        len(mb.nn.check_model(make(load_example("angles").Angles, elements=[1, 6], features=4)))
        == 13
    )


@pytest.mark.parametrize("key", ["field", ("atoms", "charges"), "bonds", ("bonds", "order")])
def test_what_is_missing_or_absent_is_named_with_its_frame(molecules, key):
    model, name = make(Polar), key if isinstance(key, str) else key[-1]
    with pytest.raises(mb.MolbatchError, match=f"{name}"):
        model(molecules.exclude(key))
    some = mb.cat([molecules[:4], molecules[4:].exclude(key)])
    with pytest.raises(mb.MolbatchError, match=f"Structure 4 .*has no .*{name}"):
        mb.predict(model, some, max_atoms=20)


def test_a_value_that_is_not_finite_is_named(molecules):
    spoilt = molecules.clone()
    spoilt["field"][2, 1] = torch.nan
    with pytest.raises(mb.MolbatchError, match=r"Structure 2 .*not finite in 'field'"):
        make(Polar)(spoilt)


def test_an_unknown_form_or_requirement_is_an_error():
    with pytest.raises(mb.MolbatchError, match=r"form.*'nested'"):
        Polar(form="nested")
    for requires, message in ([("pairs", "i")], "own pairs"), ([3], "must list"):
        with pytest.raises(mb.MolbatchError, match=message):
            type("Odd", (Polar,), {"requires": requires})()


def test_the_energy_is_differentiable_in_a_field(molecules):
    model, x = make(Polar).double(), molecules.clone()
    x["field"].requires_grad_()
    (slope,) = torch.autograd.grad(model(x)["energy"].sum(), x["field"])
    moved = [molecules.copy().set("field", molecules["field"] + h) for h in (1e-5, -1e-5)]
    expected = (model(moved[0])["energy"] - model(moved[1])["energy"]) / 2e-5
    torch.testing.assert_close(slope.sum(1), expected)


def test_a_file_holds_the_requirements(tmp_path, molecules):
    model = make(Polar)
    model.save(tmp_path / "polar.safetensors")
    loaded = mb.load_model(tmp_path / "polar.safetensors", Polar)
    assert mb.equal(loaded(molecules), model(molecules))
    other = type("Polar", (Polar,), {"requires": ("bonds", "field")})
    with pytest.raises(mb.MolbatchError, match="requires"):
        mb.load_model(tmp_path / "polar.safetensors", other)


def test_the_calculator_reads_the_fields_and_sees_them_change(molecules):
    model = make(Polar).double()
    (atoms,) = mb.to_ase(molecules[:1])
    atoms.arrays["charges"] = atoms.get_charges()
    atoms.calc = mb.Calculator(model)
    assert atoms.get_potential_energy() == pytest.approx(float(model(molecules)["energy"][0]))
    atoms.info["field"] = -atoms.info["field"]
    turned = molecules[:1].set("field", -molecules["field"][:1])
    np.testing.assert_allclose(atoms.get_forces(), model(turned)["atoms", "forces"], atol=1e-12)
    del atoms.info["field"]
    with pytest.raises(mb.MolbatchError, match="'field'"):
        atoms.get_forces()


@pytest.mark.filterwarnings("ignore:.*(broke a bond|stationary|imaginary)")
def test_simulations_use_the_fields_and_keep_them(molecules, tmp_path):
    model, x = make(Polar).double(), molecules[:2]
    moved = mb.dynamics(model, x, 3, trajectory=tmp_path / "md.store", every=1)
    for result in (mb.relax(model, x, max_steps=2), moved, mb.pack(mb.read(tmp_path / "md.store"))):
        torch.testing.assert_close(result["energy"], model(result)["energy"])
    assert mb.vibrations(model, x[:1])["modes", "frequencies"].isfinite().all()


@FORMS
def test_a_compiled_model_gets_the_fields(form, molecules):
    model = make(Polar, form=form)
    expected = [model(x) for x in (molecules, molecules[:1])]
    model.compile(backend="eager")
    for x, answer in zip((molecules, molecules[:1]), expected, strict=True):
        torch.testing.assert_close(model(x)["atoms", "forces"], answer["atoms", "forces"])
    assert model._compiled._graphs and not model._compiled._failed


def test_a_model_without_a_cutoff_needs_no_positions_and_has_no_forces():
    graphs, model = (
        mb.read([*SMILES, "C[O-]"], format="smiles", conformers=0),
        make(BondSums, energy=False, targets={"y": "mean"}),
    )
    assert mb.predict(model, graphs)["predicted_y"].shape == (7,)
    assert {"permutation", "company"} <= set(mb.nn.check_model(model))
    with pytest.raises(mb.MolbatchError, match="no positions"):
        make(BondSums)(graphs[:2], forces=True)
    with pytest.raises(mb.MolbatchError, match="no positions"):
        mb.relax(make(BondSums), polar_molecules(["O"]))


def test_embeddings_are_what_the_readout_receives(molecules):
    for form in ("packed", "padded"):
        model = make(Polar, form=form)
        features = mb.embed(model, molecules, max_atoms=20)["atoms", "embedding"]
        expected = model(molecules)["atoms", "energies"].float()
        torch.testing.assert_close(model.readout(features)["energy"], expected)


def test_a_file_of_version_2_gives_its_answers():
    model = mb.load_model(Path(__file__).parent / "files" / "mpnn-v2.safetensors")
    x = mb.read(["CC(=O)Oc1ccccc1C(=O)[O-]", "C[C@H](N)C1CC1"], format="smiles", conformers=0)
    found = mb.predict(model, x, fidelity="b")
    assert found["predicted_y"].tolist() == pytest.approx([1.546307, 2.604953], abs=1e-5)
    assert found["predicted_toxic"].tolist() == pytest.approx([0.470742, 0.09352], abs=1e-5)
