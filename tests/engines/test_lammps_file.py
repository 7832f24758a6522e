"""What needs no LAMMPS: the refusals when its file is written, and the call on pair vectors."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from ase.neighborlist import neighbor_list
from engines_support import Pooling, calculated, walled, water
from nn_support import seeded
from stand_in import stand_in

import molbatch as mb
from molbatch.engines.pair_gradients import count_hops, differentiate_pairs, prepare_elements

pytestmark = pytest.mark.filterwarnings("ignore::molbatch.MolbatchWarning")


class Requiring(Pooling):
    requires = ("bonds",)


class Isolated(Pooling):
    supports_periodic = False


def make_local():
    class Local(Pooling):
        pass

    return Local([1, 8])


def with_hook():
    model = seeded()
    model.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: seeded(electrostatics=True), {}, "has electrostatics"),
        (lambda: seeded(energy=False, targets={"gap": "mean"}), {}, "no forces"),
        (lambda: Requiring([1, 8]), {}, "requires"),
        (lambda: Isolated([1, 8]), {}, "from the positions"),
        (with_hook, {}, "hooks"),
        (make_local, {}, "cannot import the class"),
        (lambda: [seeded(), seeded()], {}, "one model"),
        (seeded, {"charge": 1}, "takes no charge"),
        (seeded, {"multiplicity": 3}, "takes no multiplicity"),
        (seeded, {"charge": "1)"}, "must be finite"),
        (seeded, {"device": "cpu'"}, "not a device"),
        (lambda: seeded(fidelity_key="source", fidelities=["a", "b"]), {}, "fidelity="),
    ],
)
def test_what_lammps_cannot_run_is_refused_before_any_file(make, options, message, tmp_path):
    with pytest.raises(mb.MolbatchError, match=message):
        mb.engines.lammps(make(), tmp_path / "model.lmp", **options)
    assert not list(tmp_path.iterdir())


def test_the_copy_keeps_its_fidelity_and_the_original_is_safe(tmp_path):
    original = tmp_path / "model.safetensors"
    seeded(fidelity_key="source", fidelities=["a", "b"]).save(original)
    mb.engines.lammps(original, tmp_path / "model.lmp", fidelity="b")
    assert mb.load_model(tmp_path / "model.lmp.safetensors").fidelity == "b"
    with pytest.raises(mb.MolbatchError, match="name of a model file"):
        mb.engines.lammps(original, original, fidelity="b")
    assert mb.load_model(original).fidelity is None


def differentiate(model, atoms, weights):
    i, j, vectors = neighbor_list("ijD", atoms, model.cutoff)
    structure = prepare_elements(model, torch.tensor(atoms.numbers), 0, 1)
    given = (torch.from_numpy(array).to(model.device) for array in (i, j, vectors, weights))
    energies, gradients = (x.cpu().numpy() for x in differentiate_pairs(model, structure, *given))
    forces = np.zeros((len(atoms), 3))
    np.add.at(forces, i, gradients)
    np.add.at(forces, j, -gradients)
    return energies, forces


def test_pair_gradients_sum_to_the_forces_on_a_device():
    model = walled(mb.nn.PaiNN)
    atoms = calculated(water(), model)
    expected = atoms.get_potential_energies(), atoms.get_forces()
    with stand_in() as gpu:
        found = differentiate(model.to(gpu.device), atoms, np.ones(len(atoms)))
    np.testing.assert_allclose(found[0], expected[0], 0, 1e-10)
    np.testing.assert_allclose(found[1], expected[1], 0, 1e-10)


@pytest.mark.parametrize("architecture", [mb.nn.Moments, mb.nn.PaiNN, mb.nn.SchNet])
def test_an_energy_looks_as_many_pairs_away_as_is_counted(architecture):
    model = walled(architecture, layers=3, cutoff=2.0, zbl=True)
    chain = water((2, 1, 1))
    chain.set_positions([[1.2 * k, 0.1 * k % 0.3, 0] for k in range(6)])
    chain.pbc = False
    _, forces = differentiate(model, chain, np.eye(6)[0])
    assert np.flatnonzero(forces.any(1)).max() == count_hops(model)


def test_importing_needs_no_engine():
    code = """
import sys
sys.modules.update(openmm=None, lammps=None, mpi4py=None)
import molbatch as mb
try:
    mb.engines.openmm("model.safetensors", None)
except mb.MolbatchError as error:
    print(error)
"""
    assert "pip install" in subprocess.check_output([sys.executable, "-c", code], text=True)
