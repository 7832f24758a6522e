"""Charge and multiplicity are the same in a file, in a stack of Atoms and in the calculator."""

from functools import partial

import ase.io
import pytest
import torch
from ase.build import molecule
from io_support import frame, packed, reported, saved

import molbatch as mb

near = partial(pytest.approx, abs=1e-5)


@pytest.mark.parametrize(
    ("info", "initial", "state"),
    [
        ({"charge": 0, "spin": 0}, None, (0, 1)),
        ({"spin": 3}, None, (0, 3)),
        ({"total_charge": -1, "mult": 2}, None, (-1, 2)),
        ({"spin": 2}, [0.2, 0.4, 0.4], (1, 2)),
        ({"charge": 0}, [1, 0, 0], (0, 1)),
    ],
)
def test_one_answer_everywhere(tmp_path, info, initial, state):
    torch.manual_seed(0)
    model = mb.nn.SchNet([1, 8], features=8, layers=1, charge=True, multiplicity=True)
    for weights in model.parameters():
        torch.nn.init.normal_(weights, std=0.3)
    atoms, stated, unstated = molecule("H2O"), molecule("H2O"), molecule("H2O")
    atoms.info, unstated.info = dict(info), {"spin": 0}
    stated.info = dict(zip(("charge", "multiplicity"), state, strict=True))
    atoms.set_initial_charges(initial)
    ase.io.write(tmp_path / "a.xyz", [atoms, unstated])
    wanted, neutral = mb.predict(model, [stated, molecule("H2O")])["predicted_energy"].tolist()
    assert (wanted == near(neutral)) == (state == (0, 1))
    for source in ([atoms, unstated], packed(tmp_path / "a.xyz")):
        assert mb.predict(model, source)["predicted_energy"].tolist() == near([wanted, neutral])
    atoms.calc = mb.Calculator(model)
    assert atoms.get_potential_energy() == near(wanted)


def test_a_spin_that_counts_unpaired_electrons_is_named(tmp_path):
    with pytest.warns(mb.MolbatchWarning, match="cannot be a multiplicity"):
        data = mb.Dataset(saved(tmp_path, frame("spin=0") + frame("spin=2")))
    assert "multiplicity" not in data


def test_a_column_that_clashes_with_the_structure_is_named(tmp_path):
    path = saved(tmp_path, "smiles,charge,z\nCC(=O)[O-],0,-1\n", "a.csv")
    with pytest.warns(mb.MolbatchWarning, match="'charge' differs from the sum of their formal"):
        mb.read(path, conformers=0)
    for key in ("none", "z"):
        batch, report = reported(path, conformers=0, charge_key=key)
        assert (batch["charge"].item(), batch["original_charge"].item()) == (-1, 0)
        assert not report.cautions
    with pytest.raises(mb.MolbatchError, match="charge_key 'q'"):
        mb.read(path, conformers=0, charge_key="q")


def test_the_smiles_of_an_ion_is_named_or_taken(tmp_path):
    path = saved(tmp_path, frame('smiles="[ClH+]"'))
    assert "that of an ion" in reported(path)[1].cautions[0]
    assert packed(path, charge_key="smiles")["charge"].item() == 1
