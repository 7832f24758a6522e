"""SMILES from lists and tables."""

from pathlib import Path

import pytest
import torch
from rdkit import Chem

import molbatch as mb


def test_a_list_of_smiles_is_a_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a").write_text("CCCC\n")  # As a glob, [Na+] matches this file.
    Path("CO").mkdir()
    smiles = ["[Na+]", "CO", "c1ccccc1"]
    data = mb.Dataset(smiles, format="smiles", conformers=0)
    assert list(data["smiles"]) == smiles
    assert [len(one["atoms", "numbers"]) for one in data] == [1, 6, 12]
    assert data["charge"].tolist() == [1, 0, 0]
    assert ("atoms", "positions") not in data
    embedded = mb.read(["CO", "O"], format="smiles", conformers=2)
    assert [len(one["atoms", "positions"]) for one in embedded] == [6, 6, 3, 3]
    assert mb.convert(smiles, "out.store", format="smiles", conformers=0).molecules == 3


def test_files_are_still_files_and_bad_smiles_are_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("CCCC\n")
    for source in (["a.txt"], "a*"):
        assert mb.read(source, format="smiles", conformers=0)[0]["smiles"] == "CCCC"
    with pytest.raises(mb.MolbatchError, match="no file or folder"):
        mb.read(["b.txt", "a.txt"], format="smiles")
    for bad in ("", "C1CC", "CC O"):
        with pytest.raises(mb.MolbatchError, match=r"list of SMILES.* 2"):
            mb.read(["C", bad], format="smiles", conformers=0)


@pytest.mark.parametrize(
    "smiles", ["N[C@@H](C)/C=C/[2H]", "[H]/N=C/c1cc[nH]c1", "[HH]", "[CH3:4]", "N->[Pt]", "*C#N"]
)
def test_hydrogens_are_added_as_rdkit_adds_them(smiles):
    settings = Chem.SmilesParserParams()
    settings.removeHs = False
    expected = mb.stack([Chem.AddHs(Chem.MolFromSmiles(smiles, settings))])[0]
    found = mb.read([smiles], format="smiles", conformers=0)[0]
    for level in ("atoms", "bonds"):
        for name, column in found[level].items():
            assert torch.equal(column, expected[level, name]), name
