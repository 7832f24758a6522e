"""Dynamics at constant pressure, against exact results and plain calls of the model."""

import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.constraints import FixAtoms, FixCartesian
from fields_support import make
from simulation_support import mixed, morse, packed, rattled
from stand_in import stand_in
from typer.testing import CliRunner

import molbatch as mb
from molbatch.cli import app
from molbatch.nn.compile import tracing
from molbatch.nn.domain import set_domain

POSITIONS, MOMENTA, FORCES = (("atoms", name) for name in ("positions", "momenta", "forces"))
both_cells = pytest.mark.parametrize("free_cell", [False, True])
both_formats = pytest.mark.parametrize("name", ["run.store", "run.xyz"])


class IdealGas(mb.nn.Potential):
    def __init__(self):
        super().__init__(["Ar"], 0.5)

    def per_atom(self, inputs):
        return {"energy": inputs.positions.new_zeros(len(inputs.species))}


def crystals():
    return packed([rattled(bulk("Cu", cubic=True), 0), rattled(bulk("Cu") * (2, 1, 1), 1)])


def schnet(**settings):
    model = make(mb.nn.SchNet, elements=[29], cutoff=3.0, features=2, layers=1, **settings)
    model.calibrate(scale=0.05)
    return model.double()


def npt(model, x, steps, **options):
    return mb.dynamics(model, x, steps, ensemble="npt", **options)


def frames_in(path):
    return mb.pack(mb.read(path))


def assert_same_state(found, expected):
    for key in (POSITIONS, MOMENTA, "cell", "md_strain_rate", "step", "energy", "pressure"):
        torch.testing.assert_close(found[key], expected[key], atol=1e-11, rtol=0)


def assert_true_frames(model, frames):
    expected = model(frames)
    for key in ("energy", FORCES, "stress"):
        torch.testing.assert_close(frames[key], expected[key], atol=1e-11, rtol=0)
    torch.testing.assert_close(frames["volume"], frames["cell"].det())


@pytest.mark.filterwarnings("ignore:.*blew up")  # Two atoms may meet.
def test_an_ideal_gas_has_the_exact_distribution_of_volumes(tmp_path):
    # The weight V^N exp(-P V / kT) has the mean and the variance N + 1, in units of kT / P.
    model, unit, path = IdealGas().double(), 3e5, tmp_path / "run.store"
    gas = packed([Atoms("Ar2", [[0, 0, 0], [40, 50, 45]], cell=[96] * 3, pbc=True)])[[0] * 250]
    options, baths = (
        {"timestep": 16, "friction": 0.004, "barostat_time": 700},
        {200: False, 400: True},
    )
    starts = [
        npt(model, gas, 0, temperature=t, pressure=units.kB * t / unit, free_cell=free, **options)
        for t, free in baths.items()
    ]
    last = mb.dynamics(model, mb.cat(starts), 250, trajectory=path, every=25)
    assert last["failed"].sum() < 5
    frames = frames_in(path)
    frames = frames[(frames["step"] >= 100) & ~frames["failed"]]
    for bath, is_free in baths.items():
        own = frames[frames["md_temperature"] == bath]
        assert float(own["volume"].mean() / unit) == pytest.approx(3, rel=0.06)
        assert float(own["volume"].var() / unit**2) == pytest.approx(3, rel=0.2)
        assert float(own["kinetic_temperature"].mean()) == pytest.approx(bath, rel=0.06)
        assert float((own["pressure"] / own["md_pressure"]).mean()) == pytest.approx(1, rel=0.12)
        assert np.allclose(mb.to_ase(own[:1])[0].cell.angles(), 90) != is_free


@both_cells
def test_without_a_bath_the_error_in_the_enthalpy_falls_with_the_square_of_the_step(
    tmp_path, free_cell
):
    errors, x, kt = [], crystals(), 300 * units.kB
    for every in (1, 2):
        options = {"timestep": 2 / every, "every": every, "trajectory": tmp_path / f"{every}.store"}
        npt(morse(), x, 25 * every, pressure=0.05, friction=1e-30, free_cell=free_cell, **options)
        frames = frames_in(options["trajectory"])
        mass = (frames.counts() + 1) * kt * 500**2
        piston = mass * frames["md_strain_rate"].square().sum((1, 2)) / 2
        work = 0.05 * frames["volume"] - kt * frames["volume"].log()
        total = (frames["energy"] + frames["kinetic_energy"] + piston + work).view(26, 2)
        errors.append((total - total[0]).abs().amax(0))
        assert (errors[-1] < piston.view(26, 2).amax(0) / 20).all()
    assert (errors[0] / errors[1]).tolist() == pytest.approx([4, 4], rel=0.05)


def test_a_cold_free_cell_settles_where_a_relaxation_does():
    atoms = bulk("Cu", a=3.55)
    atoms.set_cell(atoms.cell @ [[1.02, 0.02, 0], [0.02, 1, 0], [0, 0, 0.98]])
    x, options = packed([atoms]), {"temperature": 0, "friction": 0.05, "timestep": 4}
    last = npt(morse(), x, 140, pressure=0.03, free_cell=True, barostat_time=220, **options)
    torch.testing.assert_close(last["stress"][0], -0.03 * torch.eye(3).double(), atol=1e-5, rtol=0)
    relaxed = mb.relax(morse(), x, 1e-5, cell=True, pressure=0.03)
    torch.testing.assert_close(last["cell"], relaxed["cell"], atol=1e-3, rtol=0)


@both_formats
def test_a_run_goes_on_and_resumes_exactly_in_any_batch(tmp_path, name):
    model, x, path = morse(), crystals(), tmp_path / name
    options = {"pressure": [0.0, 0.1], "free_cell": True, "barostat_time": 300, "timestep": 2}
    whole = npt(model, x, 12, **options)
    assert_same_state(npt(model, x, 12, max_atoms=2, **options), whole)
    half = npt(model, x, 5, trajectory=path, every=2, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error", mb.MolbatchWarning)
        assert_same_state(mb.dynamics(model, half[[1]], 7), whole[[1]])
        assert_same_state(mb.dynamics(model, frames_in(path)[-2:], 7), whole)
        assert_same_state(mb.dynamics(model, x, 12, trajectory=path, resume=True), whole)
        relaxed = mb.relax(model, half, max_steps=1)
    assert not any(key in relaxed for key in ("volume", "pressure", "md_pressure"))
    assert_true_frames(model, frames_in(path))


def test_a_kept_trajectory_resumes_as_the_unbroken_run_goes_on(tmp_path):
    path = shutil.copy(Path(__file__).parent / "files/npt-v1.xyz", tmp_path)
    x, options = packed([bulk("Cu")]), {"pressure": 0.1, "free_cell": True, "timestep": 4}
    resumed = mb.dynamics(morse(), x, 6, trajectory=path, resume=True)
    assert_same_state(resumed, npt(morse(), x, 6, **options))
    assert frames_in(path)["step"].tolist() == [0, 3, 6]


@pytest.mark.parametrize("layout", [mb.stack, mb.densify, mb.pad, mb.Dataset, mb.to_ase])
def test_a_run_goes_on_from_any_layout(layout):
    half = npt(morse(), crystals(), 2, free_cell=True)
    expected = mb.dynamics(morse(), half, 2)
    assert_same_state(mb.pack(mb.dynamics(morse(), layout(half), 2)), expected)
    assert len(npt(morse(), half[:0], 2)) == 0


@both_formats
def test_a_trajectory_may_change_its_ensemble(tmp_path, name):
    model, x = morse(), crystals()
    state, options = x, {"trajectory": tmp_path / name, "resume": True}
    for done, ensemble in enumerate(["nvt", "npt", None, "nve", None]):
        before, state = state, mb.dynamics(model, state, 2, ensemble=ensemble)
        resumed = mb.dynamics(model, x, 2 * done + 2, ensemble=ensemble, **options)
        for key in (POSITIONS, "cell", "volume"):
            torch.testing.assert_close(resumed[key], state[key], atol=1e-11, rtol=0)
        assert ("md_pressure" in resumed) == (done in (1, 2)) != state["cell"].equal(before["cell"])
    both = mb.cat([state[:1], npt(model, x, 1)[1:]])
    with pytest.raises(mb.MolbatchError, match=r"Structure 1 goes on .* 'npt', and structure 0"):
        mb.dynamics(model, both, 1)


def test_the_pairs_follow_a_cell_that_shrinks(tmp_path):
    x, path = packed([rattled(bulk("Cu", a=4.4, cubic=True), 0)]), tmp_path / "run.store"
    last = npt(morse(), x, 14, pressure=0.3, timestep=2, trajectory=path, every=1)
    assert last["volume"] < 0.7 * 4.4**3
    assert_true_frames(morse(), frames_in(path))


def test_the_sum_of_charges_follows_a_cell_that_grows_within_one_skin(tmp_path):
    model = make(
        mb.nn.SchNet, elements=[1, 8], cutoff=3.0, features=4, layers=1, electrostatics=True
    ).double()
    # At 4.23 Å the sum gains a wave along each axis.
    water, path = molecule("H2O", cell=[4.2] * 3, pbc=True), tmp_path / "run.store"
    last = npt(model, water, 8, pressure=-0.2, timestep=1, trajectory=path, every=1)
    assert 4.25 < last["cell"][0, 0] < 4.5
    frames = frames_in(path)
    torch.testing.assert_close(frames[FORCES], model(frames)[FORCES], atol=1e-12, rtol=0)


@pytest.mark.filterwarnings("error::molbatch.MolbatchWarning")
def test_a_gpu_and_a_compiled_model_take_the_same_steps(monkeypatch):
    x, options = crystals(), {"pressure": 0.1, "free_cell": True, "timestep": 2}
    expected = npt(schnet(), x, 4, **options)
    with stand_in() as gpu:
        assert_same_state(npt(schnet().to(gpu.device), x, 4, **options), expected)
    graphs, build = [], tracing.Graph.__init__
    monkeypatch.setattr(tracing.Graph, "__init__", lambda *a: graphs.append(a) or build(*a))
    with torch.compiler.set_stance("force_eager"):
        assert_same_state(npt(schnet(), x, 4, compile=True, **options), expected)
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore:.* are at 160 GPa")
def test_a_cell_that_collapses_or_explodes_fails_alone():
    x = packed([Atoms("Ar", cell=[length] * 3, pbc=True) for length in (1.2, 10, 10, 21, 40)])
    model, options = IdealGas().double(), {"barostat_time": 200, "timestep": 2}
    with pytest.warns(mb.MolbatchWarning, match=r"\(at 0, 2, 3\) blew up.*1 bar is"):
        last = npt(model, x, 60, pressure=[1, 5e-5, 100, 0, 1e-6], **options)
    assert last["step"][2] == 0 and (last["step"][[0, 3]] > 5).all()
    assert 1 < last["volume"][0] < 1.1 and 9800 < last["volume"][3] < 1e4
    assert mb.present(last, "pressure").tolist() == [False, True, False, False, True]
    assert_same_state(last[[1]], npt(model, x[:2], 60, pressure=5e-5, **options)[[1]])


def test_atoms_far_from_the_origin_move_with_the_cell_and_do_not_fail():
    near, far = crystals()[:1], crystals()[:1]
    far[POSITIONS] = far[POSITIONS] + 3000 * far["cell"][0, 0]
    ends = [npt(morse(), x, 8, pressure=0.2, timestep=2) for x in (near, far)]
    torch.testing.assert_close(ends[1]["cell"], ends[0]["cell"])


def test_fixed_atoms_keep_their_fractional_coordinates():
    atoms = rattled(bulk("Cu", cubic=True), 0)
    atoms.set_constraint([FixAtoms([1]), FixCartesian([2], [False, True, False])])
    with pytest.warns(mb.MolbatchWarning, match="move with the cell"):
        [last] = mb.to_ase(npt(morse(), packed([atoms]), 10, pressure=0.1))
    moves = last.get_scaled_positions(wrap=False) - atoms.get_scaled_positions(wrap=False)
    assert np.flatnonzero(abs(moves) < 1e-13).tolist() == [3, 4, 5, 7]
    with pytest.raises(mb.MolbatchError, match="fixed along only some axes"):
        npt(morse(), atoms, 1, free_cell=True)


def test_a_slab_is_refused_and_a_cell_of_whole_numbers_is_not_rounded():
    with pytest.raises(mb.MolbatchError, match="Structure 1 is not periodic along all"):
        npt(morse(), packed(mixed())[[1, 3]], 1)
    x = packed([bulk("Cu", a=4, cubic=True)])
    whole = x.with_fields({("cell",): x["cell"].long()})
    assert_same_state(npt(morse(), whole, 3), npt(morse(), x, 3))


def test_a_model_that_saw_no_stress_is_named():
    model = schnet()
    set_domain(model, True)
    with pytest.warns(mb.MolbatchWarning, match="trained without stress"):
        npt(model, crystals(), 0)


def test_the_command_takes_a_pressure_or_a_field(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = crystals()
    x["load"] = torch.tensor([0.25, -0.125])
    mb.write("in.xyz", x)
    schnet().save("model.safetensors")
    for options in (
        "--steps 2 --ensemble npt --pressure load --free-cell",
        "--steps 3",
        "--steps 4 --pressure -1e-3",
    ):
        line = f"md model.safetensors in.xyz md.xyz --resume {options}"
        assert CliRunner().invoke(app, line.split(), catch_exceptions=False).exit_code == 0
    frames = frames_in("md.xyz")
    assert frames["md_pressure"].tolist() == [0.25, -0.125] * 3 + [-1e-3] * 2
    assert frames["md_free_cell"].all()
