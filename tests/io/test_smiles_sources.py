"""SMILES from lists and tables."""

import csv
import gzip
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import torch
from io_support import frame, packed, reported, saved
from rdkit import Chem

import molbatch as mb
from molbatch.io import tables
from molbatch.io.formats import smiles as smiles_format
from molbatch.io.read import find_pieces
from molbatch.io.repair import require_complete
from molbatch.options import ReadOptions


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


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.smi"])
def test_converting_splits_each_row_a_fixed_number_of_times(tmp_path, monkeypatch, name):
    rows = [f'{"C" * (1 + n % 3)};"row\n{n}";{n},5\n\n' for n in range(40)]
    text = "Title\nsmiles;name;y\n" + "".join(rows).replace('C;"row\n30', 'X;"row\n30')
    if name == "a.smi":
        text = "# Title\n" + "".join(f"{'X' if n == 30 else 'C'} {n}\n\n" for n in range(40))
    path = saved(tmp_path, gzip.compress(text.encode()) if ".gz" in name else text, name)
    whole, report = reported(path, conformers=0, on_error="skip")
    split, seen = tables.Table._split_rows, []
    monkeypatch.setattr(smiles_format, "_SPAN_ROWS", 7)
    monkeypatch.setattr(
        tables.Table, "_split_rows", lambda *args: (seen.append(x) or x for x in split(*args))
    )
    with pytest.warns(mb.MolbatchWarning):
        converted = mb.convert(path, tmp_path / "a.store", conformers=0, on_error="skip")
    assert converted.skipped == report.skipped and report.skipped[0]["record"] == 31
    assert mb.equal(packed(tmp_path / "a.store"), whole) and len(seen) <= 4 * 40
    assert len(find_pieces(path, ReadOptions(), report, cut=True)) == 6


def test_too_many_conformers_are_refused():
    with pytest.raises(mb.MolbatchError, match="limit of 10,000"):
        mb.read(["C"], format="smiles", conformers=10**9)


def test_a_blank_charge_is_that_of_the_smiles(tmp_path):
    path = saved(tmp_path, "smiles,charge\n[OH-],\n[Na+],1\n", "a.csv")
    assert packed(path, conformers=0)["charge"].tolist() == [-1, 1]


def test_a_workbook_reads_as_its_table(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("data")
    for row in (["Solvents"], [], ["name", "SMILES", "y"], ["007", "CO", 1.234], ["é", "O"]):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    batch, report = reported(tmp_path / "a.xlsx", conformers=0)
    table = saved(tmp_path, "name,smiles,y\n007,CO,1.234\né,O,\n", "a.csv")
    assert mb.equal(batch, packed(table, conformers=0)) and "sheet Sheet" in str(report.left_out)
    with pytest.raises(mb.MolbatchError, match="Save it as CSV"):
        mb.read(saved(tmp_path, "smiles\nC\n", "a.xlsx"))


@pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_tables_are_written(tmp_path, suffix, delimiter):
    names = ['a, "b"', "=1+1", "two\nlines", "-1.5"]
    molecules = list(packed(["CO", "[OH-]", "N", "C"], format="smiles", conformers=0))
    for one, name in zip(molecules, names, strict=True):
        one["name"] = name
    molecules[1]["y"] = torch.tensor(0.1, dtype=torch.float64)
    mb.write(path := tmp_path / f"a.{suffix}", molecules)
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file, delimiter=delimiter))
    assert next(iter(rows[0])) == "smiles" and set(rows[0]) == {"smiles", "charge", "name", "y"}
    assert [row["y"] for row in rows] == ["", "0.1", "", ""] and rows[1]["name"][0] != "="
    assert mb.equal(packed(path, conformers=0), mb.pack(molecules))
    with pytest.warns(mb.MolbatchWarning, match="lacks.*numbers.*positions"):
        mb.convert(saved(tmp_path, frame("energy=1.5")), path, overwrite=True)
    assert path.read_text().split() == f"energy{delimiter}energy_unit 1.5{delimiter}eV".split()


def test_disordered_structures_are_no_input_for_a_model(tmp_path):
    require_complete(packed(saved(tmp_path, frame("disordered=slightly"))))
    with pytest.raises(mb.MolbatchError, match=r"partly occupied.*ordered cell"):
        require_complete(packed(saved(tmp_path, frame("disordered=T"))))


def test_a_formula_without_a_saved_value_is_named(tmp_path):
    book = openpyxl.Workbook()
    for row in (["smiles", "y"], ["C", 1.5], ["O", "=2*B2"]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.warns(mb.MolbatchWarning, match="from B3 on, have no saved value"):
        assert "y" not in mb.read(tmp_path / "a.xlsx", conformers=0)[1].keys()


@pytest.mark.parametrize("dtype", [str, object])
def test_an_array_of_smiles_reads_as_a_list_does(tmp_path, dtype):
    column, options = np.array(["CO", "N"], dtype=dtype), {"format": "smiles", "conformers": 0}
    mb.convert(column, tmp_path / "a.store", **options)
    for found in (
        mb.read(column, **options),
        mb.Dataset(column, **options),
        mb.read(tmp_path / "a.store"),
    ):
        assert [molecule["smiles"] for molecule in found] == ["CO", "N"]
    with pytest.raises(mb.MolbatchError, match="Item 1 of the source is nan"):
        mb.read(np.array(["C", np.nan], dtype=object), **options)
