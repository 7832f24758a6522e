import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from loading_support import dataset

import molbatch as mb


def labelled(atoms):
    """Labels that ASE computes, with the dipole of fixed charges that sum to one."""
    atoms.calc = EMT()
    charges = np.linspace(-1, 1, len(atoms)) + 1 / len(atoms)
    rows = {"numbers": atoms.numbers, "positions": atoms.positions, "forces": atoms.get_forces()}
    made = {"atoms": rows, "cell": atoms.cell.array, "pbc": atoms.pbc, "charge": 1}
    made |= {"energy": atoms.get_potential_energy(), "dipole": charges @ atoms.positions}
    return made | ({"stress": atoms.get_stress(voigt=False)} if atoms.pbc.all() else {})


def test_moved_labels_are_those_of_the_moved_structure():
    crystal = bulk("Cu", cubic=True)
    crystal.rattle(0.2, seed=0)
    cluster = Atoms("Cu3", [[5, 0, 0], [7.4, 0, 0], [6, 2, 0.5]])
    data = mb.Dataset(mb.stack([labelled(crystal), labelled(cluster)]))
    before = data["atoms", "positions"]
    (batch,) = mb.Loader(data, transforms=[mb.Center(), mb.RandomRotation()])
    assert mb.reduce(batch, ("atoms", "positions"), "mean").abs().max() < 1e-12
    assert not torch.allclose(batch["cell"], data["cell"], atol=0.1)
    assert torch.equal(before, data["atoms", "positions"])
    assert mb.present(batch, "stress").tolist() == [True, False]
    for moved in batch:
        rows = moved["atoms"]
        atoms = Atoms(
            rows["numbers"].numpy(),
            rows["positions"].numpy(),
            cell=moved["cell"].numpy(),
            pbc=moved["pbc"].numpy(),
        )
        expected = mb.unbind(mb.stack([labelled(atoms)]))[0]
        for key in ("energy", "dipole", ("atoms", "forces"), *(["stress"] * bool(atoms.pbc.all()))):
            torch.testing.assert_close(moved[key], expected[key])


def test_rotations_are_proper_uniform_and_new_each_epoch():
    one = {"atoms": {"positions": torch.zeros(1, 3)}, "cell": torch.eye(3, dtype=torch.float64)}
    data = mb.Dataset([one])[[0] * 4000]
    loader = mb.Loader(data, 2000, transforms=mb.RandomRotation())
    first, second = (torch.cat([batch["cell"] for batch in loader]) for _ in range(2))
    torch.testing.assert_close(first.det(), torch.ones(4000, dtype=torch.float64))
    assert first.mean(0).abs().max() < 0.04
    assert (first.square().mean(0) - 1 / 3).abs().max() < 0.02
    assert len(torch.cat([first, second])[:, 0, 0].unique()) == 8000


def test_other_fields_turn_only_when_declared():
    batch = mb.neighbors(dataset(4, periodic_every=2).gather(range(4)), 3.0)
    batch["atoms", "spins"], batch["dipole"] = batch["atoms", "forces"], batch["energy"]
    with pytest.warns(mb.MolbatchWarning, match="spins"):
        turned = mb.RandomRotation()(batch)
    for key in (("atoms", "spins"), "dipole", ("pairs", "shift")):
        assert torch.equal(turned[key], batch[key])
    turned = mb.RandomRotation(vectors=[("atoms", "spins")])(batch)
    assert torch.equal(turned["atoms", "spins"], turned["atoms", "forces"])
    batch["stress"] = torch.zeros(4, 6)
    with pytest.raises(mb.MolbatchError, match="Cannot rotate 'stress'"):
        mb.RandomRotation(invariant=[("atoms", "spins")])(batch)


def test_own_transforms_are_seeded_and_come_before_the_pairs():
    def jiggle(batch, generator):
        positions = batch["atoms", "positions"]
        batch["atoms", "positions"] = positions + torch.randn(positions.shape, generator=generator)
        return batch

    data = dataset(8)
    first, again = (next(iter(mb.Loader(data, cutoff=3.0, transforms=jiggle))) for _ in range(2))
    assert mb.equal(first, again)
    assert mb.equal(first, mb.neighbors(first, 3.0))
    assert not mb.equal(first, next(iter(mb.Loader(data, cutoff=3.0))))


@pytest.mark.parametrize("options", [{"max_pairs": 200}, {"fixed_shapes": True}])
def test_a_transform_cannot_break_a_budget_or_a_shape_in_silence(options):
    def squeeze(batch):
        batch["atoms", "positions"] = batch["atoms", "positions"] / 10
        return batch

    with pytest.raises(mb.MolbatchError, match="A transform"):
        list(mb.Loader(dataset(), cutoff=2.0, transforms=squeeze, **options))
