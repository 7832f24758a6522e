import ase.io
import numpy as np
import pytest
import torch
from ase.build import molecule
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms, FixCartesian, Hookean
from io_support import embedded, frame, packed, saved, smiles_of, structures
from rdkit import Chem

import molbatch as mb

SMILES = [
    "C[C@H](N)C(=O)[O-]",
    "F/C=C/C=C\\Cl",
    "c1cc[nH]c1",
    "[13CH3][O]",
    "[NH3]->[Pt]",
    "[CH3:2]C",
]


def rich():
    """Every kind of field, with values that text formats find awkward."""
    texts = ["007", 'a "b" \\ c', "two\nlines", "1.5", "", "T", " é ", "_JSON 1", "None", "$$$$"]
    molecules = [
        {
            "atoms": {
                "numbers": [1, 8],
                "positions": [[0, 0, 0.5], [0.25, 0, 1.5]],
                "forces": np.random.default_rng(n).normal(size=(2, 3)),
                "tensor": np.arange(18.0).reshape(2, 3, 3),
                "label": ["a b", "c"] if n % 2 else ["a", "c"],
                "flag": [True, False],
            },
            "angles": {"i": [0], "centre": [1], "value": [0.1 + n]},
            "method": {"basis": "def2", "cycles": n},
            "energy": -1 / 3 - n,
            "my note": text,
            "matrix": np.eye(2),
            "one": [n],
            "converged": n > 1,
            "whole": 2.0,
            "cell": np.eye(3) * 4,
            "pbc": [True, True, False],
            **({"gap": float("nan")} if n else {}),
        }
        for n, text in enumerate(texts)
    ]
    return mb.pack(mb.stack(molecules, levels=["angles"], indices=[("angles", "centre")]))


def assert_holds(found, expected):
    """Readers add units and derived fields, so only the expected fields are compared."""
    for key, column in expected.fields.items():
        assert torch.equal(found.present(key), expected.present(key)), key
        if torch.is_tensor(column):
            torch.testing.assert_close(found.fields[key], column, rtol=0, atol=0, equal_nan=True)
        else:
            assert found[key] == expected[key]


@pytest.mark.parametrize("name", ["a.xyz", "a.extxyz.gz", "a.sdf", "a.parquet", "a.store"])
def test_writing_loses_nothing(tmp_path, name):
    mb.write(tmp_path / name, rich())
    assert_holds(packed(tmp_path / name), rich())
    with pytest.raises(mb.MolbatchError, match="overwrite"):
        mb.write(tmp_path / name, rich())
    mb.write(tmp_path / name, rich()[:2], overwrite=True)
    assert len(packed(tmp_path / name)) == 2


def test_ase_reads_what_is_written(tmp_path):
    mb.write(tmp_path / "a.xyz", mb.pad(mb.stack(structures())))
    for found, atoms in zip(ase.io.read(tmp_path / "a.xyz", ":"), structures(), strict=True):
        assert found == atoms and found.info == atoms.info
        assert found.calc.results.keys() == atoms.calc.results.keys()
        assert all(np.array_equal(found.calc.results[k], v) for k, v in atoms.calc.results.items())


def test_a_failed_write_leaves_nothing(tmp_path):
    whole = {"atoms": {"numbers": [1], "positions": [[0.0, 0, 0]]}}
    with pytest.raises(mb.MolbatchError, match=r"molecule 1.*no positions"):
        mb.write(tmp_path / "a.xyz", [whole, {"atoms": {"numbers": [1]}}])
    with pytest.raises(mb.MolbatchError, match=r"\.xyz"):
        mb.write(tmp_path / "a.what", [whole])
    assert not list(tmp_path.iterdir())


def test_the_extra_fields_of_version_1_and_of_a_newer_one(tmp_path):
    saved_fields = (
        '{"version": 1, "levels": {"m": 2}, "indices": [], '
        '"fields": [[["m", "x"], "f", [2], [1, 2]]]}'
    )
    text = frame('molbatch_fields="' + saved_fields.replace('"', '\\"') + '"')
    assert packed(saved(tmp_path, text))["m", "x"].tolist() == [1, 2]
    with pytest.raises(mb.MolbatchError, match="Upgrade"):
        mb.read(saved(tmp_path, text.replace(": 1,", ": 3,")))


def test_atoms_go_there_and_back():
    frames = structures()
    frames[0].set_constraint([FixAtoms([0]), FixCartesian(1, [False, False, True])])
    frames[0].set_momenta(np.ones((2, 3)), apply_constraint=False)
    lazy = mb.stack(frames)
    assert np.array_equal(lazy[0]["atoms", "forces"], frames[0].calc.results["forces"])
    assert np.array_equal(lazy[1]["stress"], frames[1].get_stress(voigt=False))
    for back, atoms in zip(mb.to_ase(lazy), frames, strict=True):
        assert back == atoms and back.info == atoms.info
        assert all(np.array_equal(back.arrays[k], v) for k, v in atoms.arrays.items())
        assert np.array_equal(back.get_forces(), atoms.get_forces())
    assert mb.equal(mb.stack(mb.to_ase(lazy)), lazy)
    assert_holds(mb.pack(mb.stack(mb.to_ase(rich()))), rich())
    assert mb.to_ase(lazy[2]) == frames[2]


def test_stack_shares_no_memory_with_atoms():
    atoms = molecule("H2O")
    lazy = mb.stack([atoms])
    atoms.positions += 1
    mb.to_ase(lazy)[0].positions += 1
    assert np.array_equal(lazy[0]["atoms", "positions"], molecule("H2O").positions)


def test_results_of_a_shared_calculator_are_not_given_to_other_structures():
    frames, calculator = [molecule("H2O"), molecule("NH3")], EMT()
    for atoms in frames:
        atoms.calc = calculator
        atoms.get_forces()
    with pytest.warns(mb.MolbatchWarning, match="another geometry"):
        assert mb.present(mb.stack(frames), "energy").tolist() == [False, True]


def test_what_cannot_be_stacked_is_named():
    atoms = structures(1)[0]
    atoms.set_constraint(Hookean(0, 1, 1.0, 1.0))
    with pytest.warns(mb.MolbatchWarning, match="Hookean"):
        mb.stack([atoms])
    atoms.set_constraint()
    atoms.info["energy"] = 1.0
    with pytest.raises(mb.MolbatchError, match="different values of 'energy'"):
        mb.stack([atoms])
    with pytest.raises(mb.MolbatchError, match="Molecule 1 is None"):
        mb.stack([embedded("O"), None])


@pytest.mark.parametrize("hydrogens", [False, True])
def test_rdkit_molecules_go_there_and_back(hydrogens):
    mols = [embedded(text) if hydrogens else Chem.MolFromSmiles(text) for text in SMILES]
    for n, mol in enumerate(mols):
        mol.SetProp("_Name", f"m{n}")
        mol.SetDoubleProp("logp", n / 3)
        mol.GetAtomWithIdx(0).SetDoubleProp("shift", 1.5)
    lazy = mb.stack(mols)
    assert mb.pack(lazy)["lacks_hydrogens"].tolist() == [not hydrogens] * len(mols)
    for back, mol in zip(mb.to_rdkit(mb.pad(lazy)), mols, strict=True):
        assert smiles_of(back) == smiles_of(mol)
        assert Chem.MolToSmiles(back) == Chem.MolToSmiles(mol)
        assert back.GetPropsAsDict() == mol.GetPropsAsDict()
        assert back.GetProp("_Name") == mol.GetProp("_Name")
    assert mb.equal(mb.stack(mb.to_rdkit(lazy)), lazy)
    assert_holds(mb.pack(mb.stack(mb.to_rdkit(rich()))), rich())


@pytest.mark.parametrize("name", ["a.sdf", "a.xyz"])
def test_graphs_survive_files(tmp_path, name):
    mols = [embedded(text) for text in SMILES]
    mb.write(tmp_path / name, mols)
    expected = list(map(smiles_of, mols))
    assert list(map(smiles_of, mb.to_rdkit(mb.read(tmp_path / name)))) == expected
    if name == "a.sdf":
        assert list(map(smiles_of, Chem.SDMolSupplier(str(tmp_path / name)))) == expected


def test_bonds_are_left_out_for_atoms_that_were_reordered_or_joined():
    (atoms,) = mb.to_ase(mb.read(["CC=O"], format="smiles"))
    for changed in (atoms[::-1], atoms + atoms, atoms[:3]):
        with pytest.warns(mb.MolbatchWarning, match=r"reordered, added.*bonds"):
            assert "bonds" not in mb.stack([changed])[0].keys()
    atoms.translate([1, 0, 0])
    assert len(mb.stack([atoms])[0]["bonds", "i"]) == 6
