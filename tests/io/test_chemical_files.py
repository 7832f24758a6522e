"""What SDF, MOL2 and PDB files state or imply: elements, charges, spins, cells and labels."""

import pytest
from io_support import embedded, frame, packed, reported, saved, sdf_text, smiles_of
from rdkit import Chem

import molbatch as mb
from molbatch.io.repair import require_complete

WATER, AMMONIA = sdf_text(embedded("O", n=3)), sdf_text(embedded("N", n=4))


def mol2_text(mol, *, sybyl=False, orders=False, total=None):
    """Return MOL2 with single bonds unless `orders`, and partial charges if there is a total."""
    lines = ["@<TRIPOS>MOLECULE", "m", f"{mol.GetNumAtoms()} {mol.GetNumBonds()}", "SMALL"]
    lines += ["NO_CHARGES" if total is None else "USER_CHARGES", "", "@<TRIPOS>ATOM"]
    for n, (atom, (x, y, z)) in enumerate(
        zip(mol.GetAtoms(), mol.GetConformer().GetPositions(), strict=True)
    ):
        symbol = atom.GetSymbol()
        kind = symbol + ".3" * (symbol != "H") if sybyl else symbol.lower() + "a"
        charge = {0: (total or 0) - 0.25, 1: 0.251}.get(n, 0)
        lines.append(f"{n + 1} {symbol}{n} {x:.4f} {y:.4f} {z:.4f} {kind} 1 UNL {charge}")
    lines.append("@<TRIPOS>BOND")
    for n, bond in enumerate(mol.GetBonds(), 1):
        order = "ar" if bond.GetIsAromatic() else int(bond.GetBondTypeAsDouble())
        ends = f"{bond.GetBeginAtomIdx() + 1} {bond.GetEndAtomIdx() + 1}"
        lines.append(f"{n} {ends} {order if orders else 1}")
    return "\n".join([*lines, ""])


def ions_in_mol2(*types):
    atoms = [f"{n} X{n} {5.0 * n} 0 1 {kind}\n" for n, kind in enumerate(types, 1)]
    return f"@<TRIPOS>MOLECULE\nm\n{len(types)} 0\n@<TRIPOS>ATOM\n" + "".join(atoms)


def pdb_text(*atoms):
    return "".join(
        f"ATOM  {n:5} {name} {residue:<4}A{n:4}    {x:8.3f}   0.000   0.000  1.00  0.00\n"
        for n, (name, residue, x) in enumerate(atoms, 1)
    )


@pytest.mark.parametrize(
    "smiles", ["CCC(=O)[O-]", "c1cc[nH+]cc1", "CS(=O)(=O)N", "c1ccccc1[N+](=O)[O-]", "C[NH3+]"]
)
@pytest.mark.parametrize("orders", [False, True])
@pytest.mark.parametrize("has_charges", [False, True])
def test_gaff_molecules_keep_their_charges(tmp_path, smiles, orders, has_charges):
    charge = Chem.GetFormalCharge(mol := embedded(smiles))
    text = mol2_text(mol, orders=orders, total=charge if has_charges else None)
    batch = packed(saved(tmp_path, text, "a.mol2"), repair=True)
    assert batch["charge"].tolist() == [charge] and ("repaired",) not in batch.fields
    assert smiles_of(mb.to_rdkit(batch[0])) == Chem.CanonSmiles(smiles)


@pytest.mark.parametrize("sybyl", [False, True])
def test_mol2_tells_radicals_from_ions_and_from_missing_hydrogens(tmp_path, sybyl):
    ethane = Chem.RWMol(embedded("CC"))
    ethane.RemoveAtom(7)
    molecules = [
        (embedded("[CH3]"), 0),
        (embedded("C[O]"), 0),
        (embedded("C[O-]"), -1),
        (ethane, None),
    ]
    text = "".join(mol2_text(mol, sybyl=sybyl, total=total) for mol, total in molecules)
    batch = packed(saved(tmp_path, text, "a.mol2"))
    assert batch["charge"].tolist() == [0, 0, -1, 0]
    assert batch["multiplicity"][batch.present("multiplicity")].tolist() == [2, 2]
    assert batch["lacks_hydrogens"].tolist() == [False, False, False, True]


def test_force_fields_types_give_their_elements(tmp_path):
    text = ions_in_mol2("IP", "IM", "C0", "Na+", "SOD", "CLA", "MG", "K+", "I-")
    numbers = packed(saved(tmp_path, text, "a.mol2"))["atoms", "numbers"]
    assert numbers.tolist() == [11, 17, 20, 11, 11, 17, 12, 19, 53]
    unbonded = ions_in_mol2("os", "ho").replace("10.0", "6.0")
    assert packed(saved(tmp_path, unbonded, "a.mol2"))["atoms", "numbers"].tolist() == [8, 1]
    for kind in ("Hal", "IB", "LP"):
        with pytest.raises(mb.MolbatchError, match="no element"):
            mb.read(saved(tmp_path, ions_in_mol2(kind), "a.mol2"))


def test_crysin_is_a_cell_only_without_symmetry(tmp_path):
    text = ions_in_mol2("Na", "Cl") + "@<TRIPOS>CRYSIN\n11 12 13 90 90 90 {} 1\n"
    batch = packed(saved(tmp_path, text.format(1) + text.format(14), "a.mol2"))
    assert batch["cell"][0].diagonal().tolist() == [11, 12, 13]
    assert batch["pbc"].all(1).tolist() == [True, False] and batch["space_group"] == [None, "14"]


@pytest.mark.parametrize(
    ("atoms", "numbers"),
    [
        (
            [("NA  ", "NA", 0), ("CL  ", "CL", 5), ("FE  ", "FE", 10), ("CA  ", "CA", 15)],
            [11, 17, 26, 20],
        ),
        (
            [(" NA ", "NA", 0), (" SOD", "SOD", 5), (" CLA", "CLA", 10), (" ZN ", "ZN2", 15)],
            [11, 11, 17, 30],
        ),
        (
            [("CA  ", "ALA", 0), ("HG  ", "SER", 5), ("CD  ", "PRO", 10), ("NE  ", "ARG", 15)],
            [6, 1, 6, 7],
        ),
        ([(" FE ", "HEM", 0), (" NA ", "HEM", 2), (" C1A", "HEM", 3.4)], [26, 7, 6]),
        ([(" CL1", "LIG", 0), ("CD1 ", "LIG", 1.75), (" BR ", "LIG", 3.65)], [17, 6, 35]),
    ],
)
def test_pdb_names_give_their_elements(tmp_path, atoms, numbers):
    batch, report = reported(saved(tmp_path, pdb_text(*atoms), "a.pdb"))
    assert batch["atoms", "numbers"].tolist() == numbers and "no END" in report.cautions[0]


def test_sdf_radicals_give_the_multiplicity(tmp_path):
    methyl, carbene = sdf_text(embedded("[CH3]")), sdf_text(embedded("[CH2]"))
    singlet = carbene.replace("M  RAD  1   1   3", "M  RAD  1   1   1")
    own = sdf_text(embedded("[CH2]", multiplicity=1))
    v3000 = Chem.MolToV3KMolBlock(embedded("C[O]")) + "$$$$\n"
    batch = packed(saved(tmp_path, methyl + carbene + singlet + own + v3000 + WATER, "a.sdf"))
    assert batch["multiplicity"][batch.present("multiplicity")].tolist() == [2, 3, 1, 1, 2]
    batch = packed(["[CH3]", "C", "[Cu+2]"], format="smiles", conformers=0)
    assert batch["multiplicity"][batch.present("multiplicity")].tolist() == [2]


@pytest.mark.filterwarnings("ignore:.*formal charges")
def test_atoms_without_bonds_are_no_radicals(tmp_path):
    text = frame(atoms=("O 0 0 0", "H 0 0 1", "H 0 1 0")) + frame("charge=-1", ("Cl 0 0 0",))
    mb.convert(saved(tmp_path, text), tmp_path / "a.sdf")
    mb.convert(tmp_path / "a.sdf", tmp_path / "b.sdf")
    assert ("multiplicity",) not in packed([tmp_path / "a.sdf", tmp_path / "b.sdf"]).fields


def test_sdf_headers_need_no_name(tmp_path):
    items = "> <a>\n1\n\n> DT12\n2\n\n> 25 (MD-08974)\n3\n\n> <b>\n>100\n\n> <c>\n> <k>\n\n"
    one = packed(saved(tmp_path, WATER.replace("$$$$", items + "$$$$"), "a.sdf"))[0]
    found = [one[name] for name in ("n", "a", "DT12", "field_4", "b", "c")]
    assert found == [3, 1, 2, 3, ">100", "> <k>"]


def test_an_sdf_may_lack_its_last_terminator(tmp_path):
    text = WATER + AMMONIA.removesuffix("\n$$$$\n")
    batch, report = reported(saved(tmp_path, text, "a.sdf"))
    assert batch["n"].tolist() == [3, 4] and "$$$$" in report.cautions[0]
    for end in range(text.rindex("M  END"), len(text)):
        with pytest.raises(mb.MolbatchError, match="cut off"):
            mb.read(saved(tmp_path, text[:end], "a.sdf"))


def test_any_text_survives_writing_an_sdf(tmp_path):
    texts = [
        "> <k>",
        "M  END",
        "$$$$",
        "> DT1",
        ">5",
        "a V2000",
        "  1  0 V3000",
        "a\n\nM  END",
        " ",
    ]
    batch = packed(saved(tmp_path, WATER * len(texts), "a.sdf"))
    molecules = list(batch)
    for one, text in zip(molecules, texts, strict=True):
        one["name"], one["note"], one[text.strip() or "z"] = text, text, 1.5
    mb.write(tmp_path / "b.sdf", molecules)
    again = packed(tmp_path / "b.sdf")
    assert again["name"] == again["note"] == texts
    assert all(again[n][text.strip() or "z"] == 1.5 for n, text in enumerate(texts))
    others = Chem.SDMolSupplier(str(tmp_path / "b.sdf"), removeHs=False)
    assert [mol.GetIntProp("n") for mol in others] == [3] * len(texts)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.sdf", WATER.replace("1  2  1  0", "1  2  3  0")),
        ("a.sdf", WATER.replace("1  2  1  0", "1  9  1  0")),
        ("a.mol", Chem.MolToV3KMolBlock(embedded("O")).replace("V30 1 1 1 2", "V30 1 1 1 9")),
        ("a.mol2", mol2_text(embedded("O")).replace("\n1 1 2 1", "\n1 1 9 1")),
        ("a.pdb", Chem.MolToPDBBlock(embedded("O")).replace("HETATM    1", "HETATM*****")),
    ],
    ids=["valence", "v2000", "v3000", "mol2", "pdb"],
)
def test_atoms_can_be_read_without_their_bonds(tmp_path, name, text):
    with pytest.raises(mb.MolbatchError, match="bonds=False"):
        mb.read(path := saved(tmp_path, text, name))
    batch = packed(path, bonds=False)
    assert batch["atoms", "numbers"].tolist() == [8, 1, 1] and "bonds" not in batch.offsets
    expected = embedded("O").GetConformer().GetPositions()
    assert batch["atoms", "positions"].numpy() == pytest.approx(expected, abs=1e-3)
    require_complete(batch)


def test_without_bonds_missing_hydrogens_are_still_marked(tmp_path):
    path = saved(tmp_path, sdf_text(Chem.RemoveHs(embedded("CCO"))), "a.sdf")
    assert packed(path, bonds=False)["lacks_hydrogens"].all()
    assert packed(path, bonds=False, repair=True).counts().tolist() == [9]


def beside(folder, table, titles=("water", "ammonia gas"), suffix=".csv"):
    saved(folder, table, "a.sdf" + suffix)
    return saved(folder, titles[0] + WATER + titles[1] + AMMONIA, "a.sdf")


@pytest.mark.parametrize(
    "table",
    [
        "name,y\nAmmonia_Gas,4\nWATER,3\n",
        "Report,\nname,y\nammonia gas,4\nwater,3\n",
        "sep=;\nname;y\nammonia gas;4,0\nwater;3,0\n",
        "Exported:,2024,\n,,\nname,y,z\nammonia gas,4,0\nwater,3,0\n",
        ",y\n0,3\n1,4\n",
        "y\n3\n4\n",
    ],
)
@pytest.mark.parametrize("suffix", [".csv", ".CSV"])
def test_labels_reach_their_molecules(tmp_path, table, suffix):
    batch, report = reported(beside(tmp_path, table, suffix=suffix))
    assert batch["y"].tolist() == batch.counts().tolist()
    assert ("by order" in str(report.lines())) == ("name" not in table)


def test_names_give_way_to_order_only_with_a_warning(tmp_path):
    with pytest.warns(mb.MolbatchWarning, match="by order.*'name'"):
        mb.read(beside(tmp_path, "name,y\nH2O,3\nNH3,4\n"))
    with pytest.raises(mb.MolbatchError, match="2 different rows have its name 'water'"):
        mb.read(beside(tmp_path, "name,y\nwater,4\nwater,3\n"))
    assert packed(beside(tmp_path, "name,y\nm,3\nm,4\n", ("m", "m")))["y"].tolist() == [3, 4]
    saved(tmp_path, "ID,y\nb,4\na,3\n", "a.sdf.csv")
    path = saved(tmp_path, sdf_text(embedded("O", ID="a"), embedded("N", ID="b")), "a.sdf")
    assert packed(path)["y"].tolist() == [3, 4]
