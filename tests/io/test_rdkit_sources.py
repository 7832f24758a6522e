import numpy as np
import pytest
import torch
from io_support import embedded, packed, reported, saved, sdf_text, smiles_of
from rdkit import Chem
from rdkit.Chem import rdDepictor

import molbatch as mb
from molbatch.io.repair import require_complete

SDF = sdf_text(
    embedded("CC(=O)[O-]", _Name="acetate", pka=4.76, batch_no=7),
    embedded("c1ccncc1", pka="N/A", batch_no="x7"),
)
TABLE = "name,smiles,logp\nethanol,CCO,-0.31\nwater,O,\nethane,CC,1.81\n"


def drawing(smiles):
    mol = Chem.MolFromSmiles(smiles)
    rdDepictor.Compute2DCoords(mol)
    return mol


def test_sdf_gives_bonds_charges_and_typed_properties(tmp_path):
    batch = packed(saved(tmp_path, SDF, "a.sdf"))
    assert batch.counts("bonds").tolist() == [6, 11] and batch["charge"].tolist() == [-1, 0]
    assert batch[1]["bonds", "order"].tolist().count(1.5) == batch["atoms", "aromatic"].sum() == 6
    assert batch["pka"][0] == 4.76 and batch.present("pka").tolist() == [True, False]
    assert batch["batch_no"] == ["7", "x7"] and batch["name"] == ["acetate", None]
    require_complete(batch)
    untidy = "\ufeff" + SDF.replace("$$$$\n", "$$$$\n\n").replace("\n", "\r\n")
    assert mb.equal(packed(saved(tmp_path, untidy, "a.sdf")), batch)


def test_a_bad_sdf_record_leaves_labels_with_their_molecules(tmp_path):
    good = sdf_text(embedded("O"))
    path = saved(tmp_path, good + good.replace(" O ", " Qq") + sdf_text(embedded("N")), "a.sdf")
    saved(tmp_path, "gap\n1\n2\n3\n", "a.sdf.csv")
    with pytest.raises(mb.MolbatchError, match=f"record 2, line {good.count(chr(10)) + 1}"):
        mb.read(path)
    batch = packed(tmp_path, on_error="skip")
    assert batch["gap"].tolist() == [1, 3] and batch.counts().tolist() == [3, 4]
    saved(tmp_path, "gap\n1\n2\n", "a.sdf.csv")
    with pytest.raises(mb.MolbatchError, match=r"3 records.*2 rows"):
        packed(path, on_error="skip")


def test_a_table_of_labels_is_matched_by_name(tmp_path):
    path = saved(tmp_path, sdf_text(embedded("O", _Name="a"), embedded("N", _Name="b")), "a.sdf")
    saved(tmp_path, "Results\nid;gap\nb;2,5\na;1,5\n", "a.sdf.csv")
    assert packed(path)["gap"].tolist() == [1.5, 2.5]


def test_a_cut_off_sdf_is_refused(tmp_path):
    for end in range(SDF.index("$$$$") + 30, len(SDF) - 2, 37):
        with pytest.raises(mb.MolbatchError, match=r"record 2.*cut off"):
            mb.read(saved(tmp_path, SDF[:end], "a.sdf"))


def test_an_sdf_energy_needs_its_unit(tmp_path):
    with pytest.raises(mb.MolbatchError, match="energy_unit"):
        mb.read(saved(tmp_path, sdf_text(embedded("O", Energy=-76.4)), "a.sdf"))


@pytest.mark.parametrize("header", ["3D", "  "])
def test_planar_benzene_is_fine(tmp_path, header):
    mol, angles = embedded("c1ccccc1"), np.arange(6) * np.pi / 3
    ring = np.stack([np.cos(angles), np.sin(angles), 0 * angles], axis=1)
    mol.GetConformer().SetPositions(np.concatenate([ring * 1.39, ring * 2.48]))
    batch = packed(saved(tmp_path, sdf_text(mol).replace("3D", header), "a.sdf"))
    assert not batch["is_2d"].item() and not batch["lacks_hydrogens"].item()


def test_incomplete_structures_are_marked_refused_and_repaired(tmp_path):
    heavy = Chem.RemoveHs(embedded("CCO"))
    flat = Chem.AddHs(drawing("CC"), addCoords=True)
    text = sdf_text(embedded("O"), drawing("C[C@H](N)O"), heavy) + sdf_text(flat).replace(
        "2D", "3D"
    )
    batch = packed(path := saved(tmp_path, text, "a.sdf"))
    assert batch["is_2d"].tolist() == [False, True, False, True]
    assert batch["lacks_hydrogens"].tolist() == [False, True, True, False]
    with pytest.raises(mb.MolbatchError, match=r"Structure 11 is a 2D.*repair=True"):
        require_complete(batch.with_fields({("dataset_index",): torch.arange(10, 14)}))
    mb.write(tmp_path / "marked.xyz", batch)
    for source in (path, tmp_path / "marked.xyz"):
        whole = packed(source, repair=True)
        require_complete(whole)
        assert whole.counts().tolist() == [3, 11, 9, 8]
        assert whole["repaired"].tolist() == [False, True, True, True]
        assert torch.equal(whole[2]["atoms", "positions"][:3], batch[2]["atoms", "positions"])
        chiral = mb.to_rdkit(whole[1])
        Chem.AssignStereochemistryFrom3D(chiral)
        assert smiles_of(chiral) == Chem.CanonSmiles("C[C@H](N)O")


@pytest.mark.parametrize(
    "text",
    [
        TABLE.replace(",", "\t"),
        TABLE.replace(",", ";").replace(".", ","),
        TABLE.replace("-0.31", '"-0,31"').replace("1.81", '"1,81"'),
        "\ufeff" + TABLE.replace("\n", "\r\n") + ",,\r\n",
        "SMILES of my solvents\n\n" + TABLE.replace("smiles", "SMILES"),
        TABLE.replace(",", ", ").replace("O, \n", "O, NA\n"),
    ],
)
def test_untidy_tables_read_like_clean_ones(tmp_path, text):
    clean = packed(saved(tmp_path, TABLE, "a.csv"))
    assert clean["logp"][[0, 2]].tolist() == [-0.31, 1.81] and not clean.present("logp")[1]
    assert mb.equal(packed(saved(tmp_path, text, "a.csv")), clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("smiles;mass\nC;1,234\n", "line 2: '1,234'"),
        ("smiles,y\nC,1\nC1CC,2\n", "record 2, line 3.*cannot parse"),
        ("smiles,y\nC,1\nC C,2\n", "record 2"),
        ("smiles,y\nC,1\nC(C)(C)(C)(C)C,2\n", "valence"),
        ("smiles,y\nC,1,5\n", "3 cells"),
        ("smiles,y\nC,1\nCC", "1 cells"),
        ('smiles,y\nC,"a\nCC,2\nCCC,3\n', "quote"),
        ("structure,y\nC,1\n", "smiles_key"),
        ("smiles_a,smiles_b\nC,N\n", "several"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, text, message):
    with pytest.raises(mb.MolbatchError, match=message):
        mb.read(saved(tmp_path, text, "a.csv"))


def test_conformers_follow_the_seed(tmp_path):
    path = saved(tmp_path, "CCCCO butanol\nnonsense x\nCC(=O)[O-].[Na+] sodium acetate\n", "a.smi")
    batch, report = reported(path, conformers=2, on_error="skip")
    assert batch["name"] == ["butanol"] * 2 + ["sodium acetate"] * 2
    assert batch["conformer"].tolist() == [0, 1, 0, 1] and report.skipped[0]["line"] == 2
    assert not torch.allclose(batch[0]["atoms", "positions"], batch[1]["atoms", "positions"])
    assert torch.pdist(batch[2]["atoms", "positions"]).min() > 0.9
    assert mb.equal(packed(path, conformers=2, on_error="skip"), batch)
    assert not mb.equal(packed(path, conformers=2, on_error="skip", embed_seed=1), batch)


MOL2 = """@<TRIPOS>MOLECULE
formate
4 3
SMALL
USER_CHARGES

@<TRIPOS>ATOM
1 C1 0.0 0.0 0.0 {} 1 LIG 0.6
2 O1 1.1 0.6 0.0 {} 1 LIG -0.8
3 O2 -1.1 0.6 0.0 {} 1 LIG -0.8
4 H1 0.0 -1.1 0.0 {} 1 LIG 0.0
@<TRIPOS>BOND
1 1 2 ar
2 1 3 ar
3 1 4 1
"""


@pytest.mark.parametrize("types", [("C.2", "O.co2", "O.co2", "H"), ("ca", "os", "o", "ho")])
def test_mol2(tmp_path, types):
    batch = packed(saved(tmp_path, MOL2.format(*types) * 2, "a.mol2"))
    assert smiles_of(mb.to_rdkit(batch[1])) == "O=C[O-]"
    assert batch[0]["atoms", "partial_charges"].tolist() == [0.6, -0.8, -0.8, 0]
    require_complete(batch)
    with pytest.raises(mb.MolbatchError, match="cut off"):
        mb.read(saved(tmp_path, MOL2.format(*types)[:-8], "a.mol2"))


def test_pdb_models_cells_and_hydrogens(tmp_path):
    def model(mol):
        lines = Chem.MolToPDBBlock(mol).splitlines(keepends=True)
        return "MODEL\n" + "".join(line for line in lines if line.startswith("HETATM")) + "ENDMDL\n"

    cell = "CRYST1   20.000   21.000   22.000  90.00  90.00  90.00 P 1           1\n"
    text = cell + model(embedded("c1ccccc1")) + model(Chem.RemoveHs(embedded("c1ccccc1")))
    batch = packed(path := saved(tmp_path, text, "a.pdb"))
    assert batch["lacks_hydrogens"].tolist() == [False, True] and batch["pbc"].all()
    assert batch["cell"][1].diagonal().tolist() == [20, 21, 22]
    with pytest.raises(mb.MolbatchError, match=r"record 2.*bond orders"):
        mb.read(path, repair=True)
    with pytest.raises(mb.MolbatchError, match=r"record 2.*cut off"):
        mb.read(saved(tmp_path, text[:-88], "a.pdb"))
