import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.constraints import FixAtoms, FixBondLengths, FixCartesian
from ase.md.verlet import VelocityVerlet
from simulation_support import dimer, mixed, morse, organics, packed, painn, with_calculator

import molbatch as mb
from molbatch.simulation import integrators, noise, trajectory

POSITIONS, MOMENTA = ("atoms", "positions"), ("atoms", "momenta")
both_formats = pytest.mark.parametrize("name", ["run.store", "run.xyz"])


def frames_in(path):
    return mb.pack(mb.read(path))


def assert_same_state(found, expected):
    for key in (POSITIONS, MOMENTA, "step", "time", "energy", "replica"):
        torch.testing.assert_close(found[key], expected[key], atol=1e-10, rtol=0)


@pytest.mark.parametrize(("model", "structures"), [(morse, mixed), (painn, organics)])
def test_nve_follows_the_verlet_of_ase(model, structures):
    model, structures, rng = model(), structures(), np.random.default_rng(0)
    structures[1].set_masses(2 * structures[1].get_masses())
    for atoms in structures:
        atoms.set_velocities(rng.normal(0, 0.03, (len(atoms), 3)))
    x = packed(structures)
    x["atoms", "fixed"] = torch.arange(x.rows()) == 1
    structures[0].set_constraint(FixAtoms([1]))
    last = mb.dynamics(model, x, 30, ensemble="nve", timestep=0.8)
    assert last["time"].tolist() == pytest.approx([24.0] * len(x))
    for ours, atoms in zip(last, structures, strict=True):
        atoms = with_calculator(atoms, model)
        VelocityVerlet(atoms, 0.8 * units.fs).run(30)
        np.testing.assert_allclose(ours[POSITIONS], atoms.positions, atol=1e-10)
        np.testing.assert_allclose(ours[MOMENTA], atoms.get_momenta(), atol=1e-10)
        assert float(ours["energy"]) == pytest.approx(atoms.get_potential_energy(), abs=1e-10)
        assert float(ours["kinetic_energy"]) == pytest.approx(atoms.get_kinetic_energy())
        assert float(ours["kinetic_temperature"]) == pytest.approx(atoms.get_temperature())


@both_formats
def test_coordinates_that_are_fixed_along_some_axes_stay_as_in_ase(tmp_path, name):
    model, atoms, path = morse(), mixed()[4], tmp_path / name
    atoms.set_velocities(np.random.default_rng(0).normal(0, 0.03, (6, 3)))
    atoms.set_constraint([FixCartesian([0, 3], [True, False, True]), FixAtoms([1])])
    x, atoms = packed([atoms, dimer()]), with_calculator(atoms, model)
    mb.dynamics(model, x, 10, ensemble="nve", trajectory=path)
    ours = mb.dynamics(model, x, 30, trajectory=path, resume=True)[0]
    VelocityVerlet(atoms, 0.5 * units.fs).run(30)
    np.testing.assert_allclose(ours[POSITIONS], atoms.positions, atol=1e-10)
    assert float(ours["kinetic_temperature"]) == pytest.approx(atoms.get_temperature())

    heated = mb.dynamics(model, x.exclude(MOMENTA), 5)
    assert (heated[POSITIONS] == x[POSITIONS]).equal(x["atoms", "fixed_axes"])
    assert (heated[MOMENTA] == 0).equal(x["atoms", "fixed_axes"])
    del x["atoms", "fixed_axes"]
    with pytest.raises(mb.MolbatchError, match="structures that it began with"):
        mb.dynamics(model, x, 31, trajectory=path, resume=True)


def test_a_held_distance_draws_a_warning():
    atoms = dimer()
    atoms.set_constraint(FixBondLengths([(0, 1)]))
    with pytest.warns(mb.MolbatchWarning, match=r"at 1\) hold a distance.* does not obey"):
        mb.dynamics(morse(), [dimer(), atoms], 1)


def test_the_energy_error_of_nve_falls_with_the_square_of_the_step(tmp_path):
    errors = []
    for every in (1, 2, 4):
        path = tmp_path / f"{every}.store"
        options = {"ensemble": "nve", "timestep": 4 / every, "every": every, "trajectory": path}
        last = mb.dynamics(morse(), packed(mixed()), 25 * every, **options)
        frames = frames_in(path)
        total = (frames["energy"] + frames["kinetic_energy"]).view(26, 5)
        errors.append((total - total[0]).abs().amax(0))
        assert mb.reduce(last, MOMENTA).abs().max() < 1e-10
    for coarse, fine in (errors[:2], errors[1:]):
        assert (coarse / fine).tolist() == pytest.approx([4] * 5, rel=0.05)


def test_langevin_reaches_the_temperature_of_each_molecule(tmp_path):
    start = mb.relax(morse(), packed([mixed()[0]]), 1e-4)[[0] * 120]
    start[MOMENTA] = torch.zeros(480, 3).double()
    start["bath"] = torch.tensor([20.0, 60.0]).repeat(60)
    path = tmp_path / "run.store"
    mb.dynamics(morse(), start, 400, temperature="bath", timestep=4, friction=0.02, trajectory=path)
    frames = frames_in(path)
    kinetic = frames["kinetic_temperature"].view(41, 60, 2)
    assert kinetic[0].max() == 0
    assert kinetic[10:].mean((0, 1)).tolist() == pytest.approx([20, 60], rel=0.04)
    # Equipartition: each of a tetrahedron's six vibrations holds kT / 2 of potential energy.
    potential = (frames["energy"] - start["energy"][0]).view(41, 60, 2)[10:].mean((0, 1))
    assert (potential / (3 * units.kB)).tolist() == pytest.approx([20, 60], rel=0.07)


def test_friction_and_first_momenta_have_their_units():
    x = packed([Atoms("Cu")])[[0] * 2000]
    first = mb.dynamics(morse(), x, 0, temperature=500)
    assert float(first["kinetic_temperature"].mean()) == pytest.approx(500, rel=0.05)
    cooled = mb.dynamics(morse(), first, 10, temperature=0, timestep=2, friction=0.05)
    torch.testing.assert_close(cooled[MOMENTA], first[MOMENTA] * np.exp(-1))


def test_noise_is_splitmix64_normal_and_uncorrelated():
    # The generator's published first outputs for the seed 0.
    first = noise._draw(torch.zeros(1, dtype=torch.long), torch.arange(2))
    assert first.numpy().view(np.uint64).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]
    keys = noise.streams(*torch.cartesian_prod(*[torch.arange(2)] * 3).T)
    draws = noise.normal(keys.repeat(20_000, 1), torch.arange(20_000).repeat_interleave(8)[:, None])
    draws = draws.view(20_000, 24)
    lagged = torch.cat([draws[1:], draws[:-1]], 1)
    assert (lagged.T.cov() - torch.eye(48)).abs().max() < 0.045
    assert abs(draws.mean()) < 0.006 and float(draws.pow(4).mean()) == pytest.approx(3, abs=0.06)


def test_a_seed_decides_the_run_whatever_the_batch():
    model, x = morse(), packed(mixed())
    torch_state = torch.get_rng_state()
    whole = mb.dynamics(model, x, 10, seed=3)
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert_same_state(mb.dynamics(model, x, 10, seed=3, max_atoms=7), whole)
    assert_same_state(mb.dynamics(model, x[:2], 10, seed=3), whole[:2])
    assert_same_state(mb.dynamics(model, x, 10, seed=3, ensemble="nvt"), whole)
    assert (mb.dynamics(model, x, 10, seed=4)[POSITIONS] != whole[POSITIONS]).all()
    twins = mb.dynamics(model, whole[[2, 2]], 5)
    assert (twins[0][POSITIONS] != twins[1][POSITIONS]).all()


@pytest.mark.parametrize("settings", [{"ensemble": "nve"}, {"friction": 0.05}])
def test_a_result_goes_on_with_its_own_settings(settings):
    model, x = morse(), packed(mixed())
    settings = {**settings, "seed": 5, "timestep": 2.0, "temperature": [100, 200, 300, 400, 500]}
    whole = mb.dynamics(model, x, 12, **settings)
    half = mb.dynamics(model, x, 5, **settings)
    assert_same_state(mb.dynamics(model, half, 7), whole)
    assert_same_state(mb.dynamics(model, half[[3, 1]], 7), whole[[3, 1]])
    assert not any(key in mb.relax(model, half, max_steps=1) for key in (MOMENTA, "time"))


def test_one_batch_goes_on_from_runs_of_both_ensembles():
    model, x = morse(), packed(mixed())
    nve, bath = ({"ensemble": name} for name in ("nve", "langevin"))
    halves = [mb.dynamics(model, x, 5, **nve)[:2], mb.dynamics(model, x, 5, **bath)[2:]]
    last = mb.dynamics(model, mb.cat(halves), 7)
    assert last["md_friction"].tolist() == [0, 0, 0.01, 0.01, 0.01]
    assert_same_state(last[:2], mb.dynamics(model, x, 12, **nve)[:2])
    assert_same_state(last[2:], mb.dynamics(model, x, 12, **bath)[2:])
    assert mb.dynamics(model, last, 0, **nve)["md_friction"].tolist() == [0] * 5
    assert mb.dynamics(model, last, 0, **bath)["md_friction"].tolist() == [0.01] * 5


@both_formats
def test_a_further_ensemble_is_one_class(tmp_path, name, monkeypatch):
    class Counting(integrators.Langevin):
        defaults: ClassVar = {**integrators.Langevin.defaults, ("md_count",): 100.0}
        state_fields = (*integrators.Langevin.state_fields, ("md_count",))

        def step(self, state, predict):
            return super().step(state.with_fields({("md_count",): state["md_count"] + 1}), predict)

    monkeypatch.setitem(integrators.INTEGRATORS, "counting", Counting)
    model, x, path = morse(), packed([dimer()]), tmp_path / name
    first = mb.dynamics(model, x, 2, ensemble="counting", trajectory=path)
    assert mb.dynamics(model, first, 3)["md_count"].tolist() == [105]
    assert mb.dynamics(model, x, 6, trajectory=path, resume=True)["md_count"].tolist() == [106]
    assert "md_count" not in mb.dynamics(model, first, 1, ensemble="nve")
    assert "md_count" not in mb.relax(model, first, max_steps=1)


@both_formats
def test_an_interrupted_run_resumes_to_the_same_trajectory(tmp_path, name, monkeypatch):
    model, x = morse(), packed(mixed())
    x["name"] = list("abcde")
    settings = {"seed": 2**62 + 1, "timestep": 2.0, "temperature": 400}
    expected = mb.dynamics(model, x, 11, trajectory=tmp_path / f"whole-{name}", every=3, **settings)
    calls, on_disk, path = [], [], tmp_path / name

    def interrupt(*_):
        calls.append(None)
        if len(calls) == 9:
            on_disk.append(len(frames_in(path)))
            raise KeyboardInterrupt

    monkeypatch.setattr(trajectory, "_ATOMS_HELD", 1)
    model.register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        mb.dynamics(model, x, 11, trajectory=path, every=3, resume=True, **settings)
    assert on_disk == [15]
    for _ in range(2):
        last = mb.dynamics(model, x, 11, trajectory=path, every=3, resume=True)
        assert_same_state(last, expected)
        frames = frames_in(path)
        assert_same_state(frames, frames_in(tmp_path / f"whole-{name}"))
    assert frames["step"].tolist() == [step for step in (0, 3, 6, 9, 11) for _ in range(5)]
    assert frames["name"] == list("abcde") * 5
    torch.testing.assert_close(frames["energy"], model(frames)["energy"])
    if name.endswith("xyz"):
        atoms = ase.io.read(path, -1)
        assert atoms.get_kinetic_energy() == pytest.approx(float(last["kinetic_energy"][-1]))


@both_formats
def test_a_trajectory_is_never_replaced_or_mixed_by_accident(tmp_path, name):
    model, x, path = morse(), packed(mixed()), tmp_path / name
    mb.write(path, x)
    with pytest.raises(mb.MolbatchError, match="exists already"):
        mb.dynamics(model, x, 1, trajectory=path)
    with pytest.raises(mb.MolbatchError, match="not a trajectory"):
        mb.dynamics(model, x, 1, trajectory=path, resume=True)
    last = mb.dynamics(model, x, 1, trajectory=path, overwrite=True)
    for other in (x[:2], x[[4, 3, 2, 1, 0]], mb.relax(model, x, max_steps=1)):
        with pytest.raises(mb.MolbatchError, match="structures that it began with"):
            mb.dynamics(model, other, 2, trajectory=path, resume=True)
    assert len(frames_in(path)) == 10
    mb.dynamics(model, last, 2, trajectory=path, resume=True)
    assert frames_in(path)["step"].tolist() == [0] * 5 + [1] * 5 + [3] * 5


@both_formats
def test_one_that_blows_up_stops_and_the_others_finish(tmp_path, name):
    colliding, leaping, calm = dimer(2.35, "CuAr"), dimer(), dimer()
    colliding.set_velocities([[0, 0, 0], [-0.1 / units.fs, 0, 0]])
    leaping.set_velocities([[0, 0, 0], [2 / units.fs, 0, 0]])
    x, path = packed([colliding, calm, leaping, dimer(0.0)]), tmp_path / name
    for steps in (8, 10):
        with pytest.warns(mb.MolbatchWarning, match=r"\(at 0, 2, 3\) blew up"):
            last = mb.dynamics(morse(), x, steps, timestep=1, trajectory=path, resume=True)
    assert last["step"].tolist() == [3, 10, 0, 0]
    assert mb.present(last, "energy").tolist() == [False, True, False, False]
    assert last[POSITIONS].isfinite().all() and last[MOMENTA].isfinite().all()
    assert_same_state(last[[1]], mb.dynamics(morse(), packed([calm, calm]), 10, timestep=1)[[1]])
    frames = frames_in(path)
    assert frames["replica"][frames["failed"]].tolist() == [3, 2, 0]


def test_another_programs_step_count_is_replaced_with_a_notice():
    x = packed([dimer()])
    x["step"] = [700]
    with pytest.warns(mb.MolbatchWarning, match="its own 'step' in place of the input's"):
        assert mb.dynamics(morse(), x, 2)["step"].tolist() == [2]


def test_a_temperature_that_would_do_nothing_is_named():
    atoms = dimer()
    atoms.set_momenta(np.ones((2, 3)))
    with pytest.warns(mb.MolbatchWarning, match="does not use the temperature"):
        mb.dynamics(morse(), atoms, 1, ensemble="nve", temperature=600)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": -1}, "steps must be"),
        ({"timestep": 0}, "timestep must be"),
        ({"friction": -1}, "friction must be"),
        ({"seed": 0.5}, "seed must be"),
        ({"every": 0}, "every must be"),
        ({"ensemble": "nph"}, "no ensemble 'nph'"),
        ({"ensemble": "npt"}, "Structure 0 is not periodic along all three axes"),
        ({"pressure": 0.0}, "Only NPT takes pressure"),
        ({"ensemble": "nvt", "free_cell": True}, "Only NPT takes free_cell"),
        ({"ensemble": "npt", "free_cell": "yes"}, "free_cell must be"),
        ({"ensemble": "npt", "barostat_time": 0}, "barostat_time must be"),
        ({"ensemble": "npt", "pressure": [0, float("nan")]}, "pressure of structure 1"),
        ({"ensemble": "npt", "pressure": "load"}, "no field 'load'"),
        ({"ensemble": "nve", "friction": 0.1}, "NVE has no friction"),
        ({"max_uncertainty": 0}, "max_uncertainty must be"),
        ({"max_uncertainty": 0.1}, "model has no uncertainty"),
        ({"temperature": [1, 2, 3]}, "each of the 2 structures"),
        ({"temperature": [300, -1]}, "structure 1"),
        ({"temperature": "bath"}, "no field 'bath'"),
        ({"trajectory": "run.sdf"}, "store or as extxyz"),
        ({"resume": True}, "needs the trajectory"),
        ({"trajectory": 3}, "must be a path"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(mb.MolbatchError, match=message):
        mb.dynamics(morse(), packed([dimer(), dimer()]), **options)


def test_a_resume_cuts_off_the_half_frame_that_a_kill_left(tmp_path):
    model, x, path = morse(), packed(mixed()[:3]), tmp_path / "run.xyz"
    expected = mb.dynamics(model, x, 4, trajectory=path, every=2)
    frames, text = frames_in(path), path.read_bytes()
    last_frame = len(text) - sum(map(len, text.splitlines(keepends=True)[-4:]))
    # In the last number, after a line, in a count, in a comment, and in an earlier replica's frame.
    cuts = [-3, text.rindex(b"\n", 0, -1) + 1, last_frame + 1, last_frame + 30, last_frame - 20]
    for cut in cuts:
        path.write_bytes(text[:cut])
        with pytest.raises(mb.MolbatchError, match="structures that it began with"):
            mb.dynamics(model, x[[2, 1, 0]], 4, trajectory=path, resume=True)
        assert path.read_bytes() == text[:cut]
        with pytest.warns(mb.MolbatchWarning, match="half a frame"):
            last = mb.dynamics(model, x, 4, trajectory=path, every=2, resume=True)
        assert_same_state(last, expected)
        assert_same_state(frames_in(path), frames)
    assert list(tmp_path.iterdir()) == [path]


@both_formats
def test_a_resume_notices_other_conditions(tmp_path, name):
    model, x, path = painn(charge=True), packed(organics()), tmp_path / name
    x["cell"], x["pbc"] = 9 * torch.eye(3).double().repeat(3, 1, 1), torch.ones(3, 3).bool()
    x["atoms", "fixed"] = torch.arange(x.rows()) == 0
    mb.dynamics(model, x, 1, trajectory=path)
    changes = {
        "cell": x["cell"] * 1.1,
        "pbc": ~x["pbc"],
        "charge": torch.tensor([0, 1, 0]),
        ("atoms", "masses"): torch.ones(x.rows()),
        ("atoms", "fixed"): ~x["atoms", "fixed"],
    }
    for key, value in changes.items():
        other = x.clone()
        other[key] = value
        with pytest.raises(mb.MolbatchError, match="structures that it began with"):
            mb.dynamics(model, other, 2, trajectory=path, resume=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", mb.MolbatchWarning)
        mb.dynamics(model, x, 2, trajectory=path, resume=True)
    with pytest.warns(mb.MolbatchWarning, match="mixes two models"):
        mb.dynamics(painn(seed=1), x, 3, trajectory=path, resume=True)


def test_a_start_that_cannot_be_used_is_named():
    x = packed([dimer(), dimer()])
    x["atoms", "velocities"] = torch.zeros(4, 3)
    with pytest.warns(mb.MolbatchWarning) as caught:
        mb.dynamics(morse(), x, 0)
    assert any("start from thermal momenta" in str(notice.message) for notice in caught)
    x[MOMENTA] = torch.tensor([0, 0, torch.nan, 0]).unsqueeze(1).repeat(1, 3)
    with pytest.raises(mb.MolbatchError, match=r"Structure 1 has .*momenta.* not finite"):
        mb.dynamics(morse(), x, 0)


@both_formats
def test_a_second_run_on_a_trajectory_is_refused(tmp_path, name):
    model, x, path = morse(), packed(mixed()[:2]), tmp_path / name
    mb.dynamics(model, x, 1, trajectory=path, every=1)
    others = [
        lambda: mb.dynamics(morse(), x, 3, trajectory=path, resume=True),
        lambda: mb.dynamics(morse(), x, 3, trajectory=path, overwrite=True),
        lambda: mb.write(path, x, overwrite=True),
    ]
    per_atom, refusals = model.per_atom, []

    def intrude(inputs):
        with ThreadPoolExecutor(1) as pool:
            refusals.extend(pool.submit(other).exception() for other in others)
        return per_atom(inputs)

    model.per_atom = intrude
    mb.dynamics(model, x, 3, trajectory=path, every=1, resume=True)
    assert refusals and all("Another run is writing" in str(refusal) for refusal in refusals)
    assert frames_in(path)["step"].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert list(tmp_path.iterdir()) == [path]
