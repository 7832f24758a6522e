import json
import re
import sys

import numpy as np
import pytest
import torch
from ase.build import bulk, molecule
from rdkit import Chem
from rdkit.Chem import rdDistGeom
from viz_support import AWKWARD, Page, named

import molbatch as mb
from molbatch.viz.scenes import scene_of


def with_forces(lazy):
    generator = torch.Generator().manual_seed(0)
    sizes = mb.counts(lazy).tolist()
    lazy["atoms", "forces"] = [torch.randn(n, 3, generator=generator).double() for n in sizes]
    return lazy


def calls(script, method):
    return [json.loads(found) for found in re.findall(rf"\.{method}\((.*)\);", script)]


def xyz(points):
    return np.array([[point[axis] for axis in "xyz"] for point in points])


@pytest.mark.parametrize("hold", [mb.densify, lambda x: mb.pad(x, to=9), mb.pack, mb.Dataset])
def test_every_layout_gives_the_same_pictures(hold):
    lazy = with_forces(named("H2O", "CH4", "CO"))
    page = Page(mb.show(hold(lazy), "still"))
    assert page.images == Page(mb.show(lazy, "still")).images
    assert [len(balls) for balls in page.shapes("circle")] == [3, 5, 2]
    assert [len(sticks) for sticks in page.shapes("b")] == [2, 4, 1]
    assert all(page.shapes("a")) and not page.scripts


def test_one_molecule_an_ase_object_and_a_file(tmp_path):
    molecule("CH4").write(tmp_path / "one.xyz")
    for x in (named("CH4")[0], molecule("CH4"), tmp_path / "one.xyz"):
        page = Page(mb.show(x, "still"))
        assert "0: CH4" in page.lines and len(page.shapes("circle")[0]) == 5


def test_the_3d_view_is_a_proper_rotation_of_atoms_and_forces_together():
    pytest.importorskip("py3Dmol")
    lazy = with_forces(named("CH3CH2OH", "CH3CONH2", "C3H7Cl", "isobutane"))
    page = Page(mb.show(lazy, arrow_scale=0.5))
    assert page.says("1 Å for 2 eV/Å") and len(page.images) == 4
    assert len({re.search(r"3dmolviewer_\w+", script)[0] for script in page.scripts}) == 4
    for one, script in zip(lazy, page.scripts, strict=True):
        [atoms], arrows = calls(script, "addAtoms"), calls(script, "addArrow")
        positions = one["atoms", "positions"].numpy()
        turn = np.linalg.lstsq(positions - positions.mean(0), xyz(atoms))[0]
        np.testing.assert_allclose(turn @ turn.T, np.eye(3), atol=5e-3)
        assert np.linalg.det(turn) > 0
        drawn = xyz(a["end"] for a in arrows) - xyz(a["start"] for a in arrows)
        np.testing.assert_allclose(drawn, 0.5 * one["atoms", "forces"].numpy() @ turn, atol=5e-3)


def test_without_py3dmol_the_pictures_are_still_and_a_note_says_why(monkeypatch):
    monkeypatch.setitem(sys.modules, "py3Dmol", None)
    page = Page(mb.show(named("H2O")))
    assert not page.scripts and len(page.images) == 1 and page.says("pip install py3Dmol")


@pytest.mark.parametrize("view", ["3d", "still", "2d"])
def test_names_and_labels_stay_text(view):
    lazy = named(*["H2O"] * len(AWKWARD), names=AWKWARD)
    page = Page(mb.show(lazy, view, labels="name"))
    for position, text in enumerate(AWKWARD):
        assert f"{position}: {text}" in page.lines and f"name {text}" in page.lines
    assert not any("alert" in script for script in page.scripts)
    assert len(page.images) == len(AWKWARD)


def test_inferred_bonds_are_those_that_rdkit_knows():
    mol = Chem.AddHs(Chem.MolFromSmiles("CC(=O)Nc1ccc(Cl)cc1"))
    rdDistGeom.EmbedMolecule(mol, randomSeed=1)
    known = {frozenset((b.GetBeginAtomIdx(), b.GetEndAtomIdx())) for b in mol.GetBonds()}
    batch = mb.pack(mb.stack([mol]))
    for one in (batch, batch.without(["bonds"])):
        assert set(map(frozenset, scene_of(one).bonds.tolist())) == known


def test_structural_formulas_come_from_positions_and_a_crystal_has_none():
    page = Page(mb.show([molecule("C6H6"), bulk("Si")], "2d"))
    assert page.lines.count("no structural formula") == 1 and page.says("inferred")
    assert [len(edges) for edges in page.shapes("e")] == [0, 12]
    bonds = [path["class"] for path in page.shapes("path")[0] if "bond" in path.get("class", "")]
    assert len(set(bonds)) == 6 and len(bonds) == 9  # A ring with three double bonds.


def test_absent_forces_and_labels_are_said_to_be_absent():
    labelled = with_forces(named("H2O"))
    labelled["gap"] = torch.tensor([2.5])
    page = Page(mb.show(mb.cat([labelled, named("CO")]), "still", labels=["gap"]))
    assert {"gap 2.5", "gap absent", "no forces"} <= set(page.lines)
    assert [bool(arrows) for arrows in page.shapes("a")] == [True, False]
    assert not any(Page(mb.show(labelled, "still", arrows=False)).shapes("a"))


def test_the_limit_is_told_and_a_page_can_be_saved(tmp_path):
    gallery = mb.show(named(*["H2O"] * 5), "still", limit=2)
    assert Page(gallery).says("The first 2 of 5") and len(Page(gallery).images) == 2
    gallery.save(tmp_path / "water.html")
    assert gallery._repr_html_() in (tmp_path / "water.html").read_text("utf-8")


def test_a_field_that_cannot_pack_is_no_obstacle():
    lazy = named("H2O", "CO")
    lazy["spectrum"] = [torch.ones(4), torch.ones(9)]
    assert [len(balls) for balls in Page(mb.show(lazy, "still")).shapes("circle")] == [3, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"view": "4d"}, "no view"),
        ({"limit": 0}, "limit"),
        ({"arrows": "force"}, "Did you mean"),
        ({"arrows": "numbers"}, "3 numbers"),
        ({"arrows": torch.ones(3, 3)}, "field's key"),
        ({"arrow_scale": -1}, "positive"),
        ({"labels": "energy"}, "no field 'energy'"),
        ({"labels": [("atoms", "numbers")]}, "mb.reduce"),
    ],
)
def test_mistakes_name_the_way_out(options, message):
    with pytest.raises(mb.MolbatchError, match=message):
        mb.show(with_forces(named("H2O")), **options)
