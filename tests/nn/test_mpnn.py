"""The bond-graph model and its features."""

import numpy as np
import pytest
import torch
from rdkit import Chem

import molbatch as mb
from molbatch.nn import bond_graph

SMILES = [
    "CC(=O)Oc1ccccc1C(=O)[O-].[Na+]", "C1CC2CCC1C2", "[H][H]", "C1CCCCCCCCCCC1CC#N", "[H+]", "C",
    "c1ccc2[nH]ccc2c1C1CO1", "C12C3C4C1C5C2C3C45",
]  # fmt: skip
TARGETS = {"y": "mean", "toxic": "class", "size": "sum", "shift": "atom"}


def graphs(smiles=SMILES):
    return mb.pack(mb.read(smiles, format="smiles", conformers=0))


def model_of(targets, elements=(1, 6, 7, 8, 11)):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = mb.nn.MPNN(elements, features=8, targets=targets).eval()
        torch.nn.init.normal_(model.heads)
    return model


def test_rings_and_hydrogens_are_rdkits():
    found = bond_graph.featurize(graphs())
    for place, mol in enumerate(map(Chem.MolFromSmiles, SMILES)):
        start = int(found.offsets["nodes"][place])
        rows = found["bonds", "batch"] == place
        ends = zip(
            (found["bonds", "i"][rows] - start).tolist(),
            (found["bonds", "j"][rows] - start).tolist(),
            strict=True,
        )
        sizes = [
            mol.GetRingInfo().MinBondRingSize(mol.GetBondBetweenAtoms(*e).GetIdx()) for e in ends
        ]
        assert len(sizes) == 2 * mol.GetNumBonds()
        assert (
            found["bonds", "features"][rows, 6:].argmax(1).tolist()
            == np.clip(np.array(sizes) - 2, 0, 7).tolist()
        )
        hydrogens = found["nodes", "features"][found["nodes", "batch"] == place, 35:40].argmax(1)
        assert hydrogens.tolist() == [atom.GetTotalNumHs() for atom in mol.GetAtoms()]


def test_it_passes_the_checks_that_apply():
    assert {"permutation", "company", "gradients"} <= set(mb.nn.check_model(model_of(TARGETS)))


def test_a_molecule_has_one_answer_however_it_is_written():
    model, text = model_of({"y": "mean", "toxic": "class"}), "N[C@@H](C)C(=O)Oc1ccccc1/C=C/C1CC1"
    mol = Chem.MolFromSmiles(text)
    spellings = Chem.MolToRandomSmilesVect(mol, 5, randomSeed=1)
    values = [mb.predict(model, x)["predicted_y"] for x in (graphs(spellings), mb.stack([mol]))]
    assert torch.cat(values).std() < 1e-6 < values[0][0].abs()


def test_a_sum_refuses_molecules_without_their_hydrogens():
    with pytest.raises(mb.MolbatchError, match="lacks hydrogens"):
        mb.predict(model_of(TARGETS), mb.stack([Chem.MolFromSmiles("CCO")]))


def test_an_unseen_element_is_a_warning_unless_it_needs_a_reference():
    with pytest.warns(mb.MolbatchWarning, match="No training molecule had Se, Br"):
        found = mb.predict(model_of({"y": "mean"}), ["C[Se]C", "CBr"], format="smiles")
    assert found["predicted_y"].isfinite().all() and ("atoms", "positions") not in found.keys(True)
    with pytest.raises(mb.MolbatchError, match="element Br"):
        mb.predict(model_of(TARGETS), graphs(["CBr"]))


def test_it_compiles_and_embeds():
    model, x = model_of(TARGETS), graphs()
    expected = model(x)
    assert mb.embed(model, x)["atoms", "embedding"].shape == (x.rows(), 8)
    model.compile(backend="eager")
    torch.testing.assert_close(model(x)["toxic"], expected["toxic"])
    assert model._compiled._graphs and not model._compiled._failed


def test_data_without_bonds_is_refused_by_name():
    with pytest.raises(mb.MolbatchError, match=r"has no.*bonds"):
        model_of(TARGETS)(graphs().exclude("bonds"))
