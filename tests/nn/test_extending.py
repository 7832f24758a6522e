"""One of a kind is one class or one file: a term, a kind of target, an architecture."""

import pytest
import torch
from ase.neighborlist import neighbor_list
from nn_support import ELEMENTS, mixed_atoms, packed, seeded
from torch.testing import assert_close
from training_support import frames, train

import molbatch as mb
from molbatch.nn import architectures, targets, terms


class Attraction(terms.Term):
    """It reaches past the cutoff, weighs atoms by an output of the network, and reads the cell."""

    name, reads = "attraction", ("strength",)

    def energies(self, structures, outputs):
        inputs, strength = structures.inputs, outputs["strength"]
        room = (1 - inputs.vectors.norm(dim=1) / self.cutoff).relu()
        pulls = -self.settings["depth"] * room**3 * strength[inputs.j]
        energies = torch.zeros_like(strength).index_add(0, inputs.i, pulls)
        if structures.cell is None:
            return energies
        a, b, c = structures.cell.unbind(1)
        volume = torch.where(structures.periodic, (a.cross(b, 1) * c).sum(1).abs(), 1)
        return energies + (structures.periodic * structures.counts() / volume)[inputs.batch]


class Counting(mb.nn.Potential):
    def __init__(self, elements=ELEMENTS, depth=0.5):
        super().__init__(elements, cutoff=2.0)
        self.strength = torch.nn.Parameter(torch.tensor([1.0, 2.0, 3.0]))
        self.terms.append(Attraction(4.5, depth=depth))

    def per_atom(self, inputs):
        # This rises again past the cutoff, so a pair that is too long would show.
        bonds = (2.0 - inputs.vectors.norm(dim=1)) ** 2
        strength = self.strength[inputs.species]
        return {"energy": (0 * strength).index_add(0, inputs.i, bonds), "strength": strength}


def test_a_term_has_its_own_cutoff_and_sees_the_cell_and_the_outputs():
    model, expected = Counting().double().eval(), []
    for atoms in mixed_atoms():
        j, r = neighbor_list("jd", atoms, 4.5)
        strength = atoms.numbers[j].clip(0, 6) // 6 + 1 + (atoms.numbers[j] == 8)
        energy = ((2 - r[r < 2]) ** 2).sum() - (0.5 * (1 - r / 4.5) ** 3 * strength).sum()
        expected.append(energy + (len(atoms) ** 2 / atoms.get_volume() if atoms.pbc.any() else 0))
    assert_close(model(packed())["energy"], torch.tensor(expected))
    assert {"forces", "stress"} <= set(mb.nn.check_model(model))

    eager = model(packed()).fields
    atoms = mixed_atoms()[1]
    atoms.calc = mb.Calculator(model)
    assert atoms.get_potential_energy() == pytest.approx(expected[1])
    model.compile(backend="eager")
    assert_close(model(packed()).fields, eager, equal_nan=True)


def test_a_file_keeps_a_terms_settings(tmp_path):
    model, path = Counting(depth=0.7), tmp_path / "model.safetensors"
    model.save(path)
    assert mb.load_model(path, Counting).terms[0].settings == {"depth": 0.7}
    model.terms[0].settings["depth"] = 0.9
    model.save(path)
    with pytest.raises(mb.MolbatchError, match=r"'depth': 0\.9"):
        mb.load_model(path, Counting)


def test_any_module_of_the_inputs_is_a_term():
    class Constant(torch.nn.Module):
        def forward(self, inputs):
            return torch.ones(len(inputs.species))

    model = seeded()
    before = model(packed())["energy"]
    model.terms.append(Constant())
    assert_close(
        model(packed())["energy"] - before, mb.counts(packed()).double(), atol=1e-5, rtol=0
    )


def test_a_kind_of_target_is_one_class(monkeypatch, tmp_path):
    class Norm(targets.Target):
        def pool(self, values, vectors, structures):
            return structures.sum(values.square()).sqrt()

    monkeypatch.setitem(targets.KINDS, "norm", Norm)
    data = mb.stack([molecule | {"width": 2.0} for molecule in frames()])
    weights = {"energy_weight": 0, "forces_weight": 0, "learning_rate": 0.02}
    model = train(data, tmp_path, targets=["width:norm"], steps=60, **weights)
    assert model.targets == {"width": "norm"} and mb.evaluate(model, data)["width"]["mae"] < 0.5
    assert "rotation" in mb.nn.check_model(model, skip="supercell")


ONE_FILE = """
import torch
from molbatch.nn.potential import Potential

class Table(Potential):
    built_in_name = "table"

    def __init__(self, elements, cutoff=2.5, features=9, **common):
        super().__init__(elements, cutoff, **common)
        self.values = torch.nn.Parameter(torch.zeros(len(self.elements), features))

    @classmethod
    def training_defaults(cls, minutes):
        return {"features": 3, "learning_rate": 0.125}

    def per_atom(self, inputs):
        return {"energy": self.values[inputs.species].sum(1)}
"""


def test_a_built_in_architecture_is_one_file(monkeypatch, tmp_path):
    (tmp_path / "table.py").write_text(ONE_FILE)
    known = architectures.ARCHITECTURES
    monkeypatch.setattr(architectures, "__path__", [str(tmp_path)])
    monkeypatch.setitem(known, "table", architectures.find_architectures()["table"])
    monkeypatch.setattr("molbatch.training.train.save_plots", lambda *_: None)
    mb.train(mb.stack(frames()), tmp_path / "run", "table", steps=2, progress=False)
    model = mb.load_model(tmp_path / "run")
    assert (type(model).__name__, model.cutoff, model.values.shape) == ("Table", 2.5, (3, 3))
    assert "learning_rate = 0.125" in (tmp_path / "run/settings.toml").read_text()
