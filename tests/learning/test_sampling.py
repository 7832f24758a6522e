import numpy as np
import torch
from ase.build import bulk, fcc111
from rdkit import Chem
from rdkit.Chem import rdMolTransforms

import molbatch as mb
from molbatch.learning.picking import pick_greedily
from molbatch.learning.sampling import distort
from molbatch.learning.starts import open_starts, strain, twist


def test_twisting_turns_single_bonds_and_keeps_all_else():
    starts = open_starts("C/C=C/[C@H](O)C1CC1", {"conformers": 1})
    [before] = mb.to_rdkit(starts)
    after = mb.to_rdkit(twist(starts[[0] * 100], np.random.default_rng(0)))
    near = Chem.GetDistanceMatrix(before) <= 2

    def dihedrals(*atoms):
        return np.array([rdMolTransforms.GetDihedralDeg(m.GetConformer(), *atoms) for m in after])

    for one in after:
        distances = Chem.Get3DDistanceMatrix(one)
        assert np.allclose(distances[near], Chem.Get3DDistanceMatrix(before)[near])
        assert distances[~near].min() > 1.5
        Chem.AssignStereochemistryFrom3D(one)
        assert Chem.MolToSmiles(one) == Chem.MolToSmiles(before)
    assert np.ptp(dihedrals(0, 1, 2, 3)) < 1e-6
    assert np.histogram(dihedrals(1, 2, 3, 4), 6, (-180, 180))[0].min() > 0


def test_a_stretched_double_bond_is_not_turned():
    starts = open_starts("C=C", {"conformers": 1})[[0] * 20]
    starts["atoms", "positions"] = positions = 1.1 * starts["atoms", "positions"]
    assert torch.equal(twist(starts, np.random.default_rng(0))["atoms", "positions"], positions)


def test_only_bulk_cells_are_strained_and_atoms_follow_them():
    slab = fcc111("Cu", (1, 1, 2), vacuum=5.0)
    slab.info.clear()
    batch = mb.pack(mb.stack([bulk("Cu", cubic=True), slab]))
    crystal, same = mb.to_ase(strain(batch, np.random.default_rng(0)))
    assert np.allclose(
        crystal.get_scaled_positions(), bulk("Cu", cubic=True).get_scaled_positions()
    )
    assert abs(crystal.cell - bulk("Cu", cubic=True).cell).max() > 0.01
    assert np.array_equal(same.cell, slab.cell)


def test_the_first_frames_have_every_element_and_charge():
    starts = open_starts(["C", "CC", "CCC", "CO", "CCl", "C[NH3+]", "CCCC"], {})
    first = distort(starts, 20, 300, np.random.default_rng(0))[:3]
    assert {*first["atoms", "numbers"].tolist()} == {1, 6, 7, 8, 17}
    assert {*first["charge"].tolist()} == {0, 1}


def test_picking_matches_a_linear_model_that_is_fitted_anew_for_each_candidate():
    rng = np.random.default_rng(0)
    frames = np.arange(20).repeat(rng.integers(1, 6, 20))
    points, species = rng.normal(size=(len(frames), 3)), 2 * rng.integers(2, size=len(frames))
    is_ordinary, expected = rng.random(20) < 0.5, []

    def gain(atom):
        own = species == species[atom]
        known, targets = points[own & np.isin(frames, expected)], points[own & is_ordinary[frames]]
        before, after = (
            (targets @ np.linalg.inv(np.eye(3) + rows.T @ rows) * targets).sum(1)
            for rows in (known, np.vstack([known, points[atom]]))
        )
        return ((before - after) / np.sqrt(before)).sum()

    for _ in range(20):
        left = [frame for frame in range(20) if frame not in expected]
        expected.append(max(left, key=lambda f: np.mean([*map(gain, np.flatnonzero(frames == f))])))
    given = map(torch.from_numpy, (points, species, frames, is_ordinary))
    assert pick_greedily(*given, 20).tolist() == expected


def test_a_copy_of_an_uncertain_frame_comes_after_a_less_uncertain_one():
    points, places = torch.tensor([[9.0, 0], [8.0, 0.1], [0, 3.0], [0.01, 0]]), torch.arange(4)
    assert pick_greedily(points, places * 0, places, places >= 0, 2).tolist() == [0, 2]
