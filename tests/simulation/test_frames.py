"""What frames hold besides a run's state, and how that gets on with a user's own fields."""

import copy
import warnings

import numpy as np
import pytest
import torch
from ase import units
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from fields_support import make
from simulation_support import dimer, mixed, morse, organics, packed, rattled
from stand_in import stand_in

import molbatch as mb
from molbatch.nn.uncertainty import estimate_uncertainty

POSITIONS = ("atoms", "positions")
OF_CELLS = ("volume", "density", "pressure")
both_formats = pytest.mark.parametrize("name", ["run.store", "run.xyz"])


def frames_in(path):
    return mb.pack(mb.read(path))


def schnet(**settings):
    model = make(mb.nn.SchNet, elements=[1, 6, 7, 8], cutoff=3.0, features=2, layers=1, **settings)
    model.calibrate(scale=0.05)
    return model.double()


def quietly(*arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", mb.MolbatchWarning)
        return mb.dynamics(*arguments, **options)


@both_formats
def test_volume_density_and_pressure_are_ases(tmp_path, name):
    path = tmp_path / name
    last = mb.dynamics(morse(), packed(mixed()), 4, temperature=2000, trajectory=path, every=3)
    frames = frames_in(path)
    for key in OF_CELLS:
        assert mb.present(frames, key).tolist() == [False, True, False, True, False] * 3
        torch.testing.assert_close(last[key], frames[key][-5:], equal_nan=True)
    frames = frames[mb.present(frames, "volume")]
    for frame, atoms in zip(frames, mb.to_ase(frames), strict=True):
        atoms.calc = mb.Calculator(morse())
        grams, volume = atoms.get_masses().sum() / units.mol, atoms.get_volume()
        pressure = -atoms.get_stress(include_ideal_gas=True)[:3].mean()
        found = [float(frame[key]) for key in OF_CELLS]
        assert found == pytest.approx([volume, grams / (volume * 1e-24), pressure])
    assert not any(key in quietly(morse(), last[[2]], 1) for key in OF_CELLS)


def test_a_calculator_without_stress_gives_a_volume_and_no_pressure():
    class Stressless(EMT):
        implemented_properties = ("energy", "forces")

    x = packed([bulk("Cu")])
    last = quietly(Stressless(), quietly(Stressless(), x, 1), 1)
    assert last["volume"].allclose(x["cell"].det()) and "pressure" not in last
    with pytest.raises(mb.MolbatchError, match="no stress"):
        mb.dynamics(Stressless(), x, 1, ensemble="npt")


@both_formats
def test_a_trajectory_without_those_fields_resumes(tmp_path, name):
    x, path = packed(mixed()), tmp_path / name
    mb.dynamics(morse(), x, 2, trajectory=path)
    mb.write(path, frames_in(path).exclude(*OF_CELLS), overwrite=True)
    last = quietly(morse(), x, 4, trajectory=path, resume=True)
    torch.testing.assert_close(last[POSITIONS], mb.dynamics(morse(), x, 4)[POSITIONS])
    assert mb.present(frames_in(path), "volume").nonzero().flatten().tolist() == [11, 13]


@pytest.mark.filterwarnings("ignore:The result keeps")
def test_a_users_own_volume_density_and_pressure_are_kept_at_a_fixed_cell():
    x = packed([bulk("Cu")])
    plain = mb.dynamics(morse(), x, 2)
    x["volume"], x["density"], x["pressure"] = ["IV"], [8.96], [2]
    last = x
    for _ in range(2):
        with pytest.warns(mb.MolbatchWarning, match="its own 'volume', 'density', 'pressure'"):
            last = mb.dynamics(morse(), last, 1)
        assert mb.equal(last.select(*OF_CELLS), x.select(*OF_CELLS))
    assert all(last[f"frame_{key}"].allclose(plain[key]) for key in OF_CELLS)
    relaxed = mb.relax(morse(), last, max_steps=0)
    assert relaxed["volume"] == ["IV"] and "frame_volume" not in relaxed

    molecules = packed([dimer()]).update(x.select(*OF_CELLS).fields | {("volume",): ["IV"]})
    twice = mb.dynamics(morse(), mb.dynamics(morse(), molecules, 1), 1)
    assert twice["volume"] == ["IV"] and "frame_volume" not in twice


def test_npt_replaces_them_with_a_notice_unless_they_set_up_the_run():
    x = packed([bulk("Cu")])
    x["volume"], x["pressure"] = [1.0], [0.5]
    with pytest.warns(mb.MolbatchWarning) as caught:
        last = mb.dynamics(morse(), x, 2, ensemble="npt", pressure="pressure")
    assert "its own 'volume' in place of the input's" in str(caught[0].message)
    torch.testing.assert_close(last["volume"], last["cell"].det())
    assert last["pressure"] == last["md_pressure"] == 0.5 != last["frame_pressure"]


@pytest.mark.filterwarnings("ignore::molbatch.MolbatchWarning")
@both_formats
@pytest.mark.parametrize(
    ("begun", "resumed", "own"),
    [
        ({"ensemble": "npt", "pressure": "pressure"}, {}, ["pressure"]),
        ({"ensemble": "npt"}, {"pressure": "pressure"}, []),
        ({"ensemble": "npt"}, {"ensemble": "nve"}, []),
        ({}, {"ensemble": "npt"}, ["volume", "pressure"]),
    ],
)
def test_a_name_means_one_thing_throughout_a_trajectory(tmp_path, name, begun, resumed, own):
    x, path = packed([bulk("Cu")]), tmp_path / name
    x["volume"], x["pressure"] = [1.0], [0.5]
    for steps, options in enumerate([begun, resumed, {}, {}], 1):
        mb.dynamics(morse(), x, steps, trajectory=path, resume=True, **options)
    frames = frames_in(path)
    for key in ("volume", "pressure"):
        assert (frames[key] == x[key]).tolist() == [key in own] * 5
        assert (f"frame_{key}" in frames) == (key in own)


def test_a_pressure_that_looks_like_bars_is_pointed_out():
    x = packed([bulk("Cu")] * 2)
    with pytest.warns(mb.MolbatchWarning, match=r"\(at 1\) are at 160 GPa"):
        mb.dynamics(morse(), x, 0, ensemble="npt", pressure=[0.5, 1])
    with pytest.raises(mb.MolbatchError, match="plain number of eV/Å³, not '1bar'"):
        mb.dynamics(morse(), x, 0, ensemble="npt", pressure="1bar")


@both_formats
@pytest.mark.parametrize(
    ("settings", "keys"),
    [
        ({"electrostatics": True}, ["dipole", ("atoms", "charges")]),
        (
            {"targets": {"energy": "sum", "gap": "mean", "shift": "atom", "dipole": "dipole"}},
            ["gap", ("atoms", "shift"), "dipole"],
        ),
    ],
)
def test_frames_hold_the_further_targets_of_their_own_geometry(tmp_path, name, settings, keys):
    boxed = molecule("H2O", cell=[4, 4, 4], pbc=True)
    model, path = schnet(**settings), tmp_path / name
    x = packed([*organics(), boxed])
    x.update(model(x).select(*keys).detach())
    half = quietly(model, x, 2, trajectory=path, every=2)
    quietly(model, x, 4, trajectory=path, every=2, resume=True)
    for frames in frames_in(path), quietly(model, half, 2):
        expected = model(frames)
        for key in keys:
            torch.testing.assert_close(frames[key], expected[key], equal_nan=True)
            assert mb.present(frames, key).equal(mb.present(expected, key))
    assert half.meta.units["dipole",] == "e·Å"


def test_further_targets_are_computed_only_for_frames_and_never_for_a_failure(tmp_path):
    model, calls = schnet(targets={"energy": "sum", "gap": "mean"}), []
    model.register_forward_pre_hook(lambda _, x, k: calls.append(k["forces"]), with_kwargs=True)
    x, path = packed([dimer(0.0, "CO"), dimer(1.2, "CO")]), tmp_path / "run.store"
    with pytest.warns(mb.MolbatchWarning, match="blew up"):
        last = mb.dynamics(model, x, 20, trajectory=path, every=10)
    assert calls.count(False) <= 4
    assert mb.present(last, "gap").tolist() == [False, True]
    assert mb.present(frames_in(path), "gap").tolist() == [False, True, True, True]


def test_a_label_that_is_kept_is_not_replaced_by_a_prediction():
    model, x = schnet(targets={"energy": "sum", "toxic": "class"}), packed(organics())
    x["toxic"] = [True, False, False]
    last = quietly(model, quietly(model, x, 1), 1)
    assert last["toxic"].equal(x["toxic"])
    torch.testing.assert_close(last["predicted_toxic"], model(last)["toxic"])


def test_a_committee_on_a_gpu_gives_its_mean():
    models = [schnet(targets={"energy": "sum", "gap": "mean"}, zbl=zbl) for zbl in (False, True)]
    models[1].calibrate("gap", scale=3.0)
    with stand_in() as gpu:
        models = [model.to(gpu.device) for model in models]
        last = mb.dynamics(models, packed(organics()), 3, max_atoms=7)
        np.testing.assert_allclose(last["gap"], mb.predict(models, last)["predicted_gap"])


@pytest.fixture(scope="module")
def unsure():
    """A model that knows water near one geometry, and three runs, of which one flies apart."""
    known = packed([rattled(molecule("H2O"), seed, 0.03) for seed in range(30)])
    model = schnet()
    known["atoms", "forces"] = 2 * model(known)["atoms", "forces"].detach()
    model.fit_uncertainty(known[:20], known[20:])
    x = packed([molecule("H2O")] * 3)
    x["atoms", "momenta"] = torch.zeros(9, 3).double()
    x["atoms", "momenta"][4] = 0.4 * (x[POSITIONS][4] - x[POSITIONS][3])
    return model, x


@both_formats
def test_a_run_stops_at_its_first_uncertain_frame_and_the_others_go_on(tmp_path, name, unsure):
    (model, x), options, path = unsure, {"temperature": 0, "every": 3}, tmp_path / name
    free = quietly(model, x, 14, trajectory=path, **options)
    frames = frames_in(path)
    expected = estimate_uncertainty([model], frames)
    for key in ("uncertainty", ("atoms", "uncertainties")):
        torch.testing.assert_close(frames[key], expected[key])
    assert "uncertain" not in frames
    table = frames["uncertainty"].view(6, 3)
    limit = float(table[2:4, 1].mean())
    assert (table > limit).nonzero().tolist() == [[3, 1], [4, 1], [5, 1]]

    def limited(*arguments, **more):
        with pytest.warns(mb.MolbatchWarning, match=r"\(at 1\) went above") as caught:
            last = mb.dynamics(*arguments, **options, **more)
        assert len(caught) == 1 and last["uncertain"].tolist() == [False, True, False]
        assert last["step"].tolist() == [14, 9, 14] and not last["failed"].any()
        torch.testing.assert_close(last[POSITIONS], frames[[15, 10, 17]][POSITIONS])
        return last

    last = limited(model, x, 14, max_uncertainty=limit, max_atoms=6)
    with stand_in() as gpu:
        limited(copy.deepcopy(model).to(gpu.device), x, 14, max_uncertainty=limit)
    mb.dynamics(model, x, 3, trajectory=path, overwrite=True, max_uncertainty=limit, **options)
    for _ in range(2):
        limited(model, x, 14, trajectory=path, resume=True)
        assert frames_in(path)["uncertain"].tolist() == [place == 10 for place in range(16)]
    lifted = quietly(model, last[[1]], 5, max_uncertainty=float("inf"))
    torch.testing.assert_close(lifted[POSITIONS], free[[1]][POSITIONS])
    assert "uncertain" not in lifted and "uncertainty" not in quietly(schnet(), free, 1)


@pytest.mark.filterwarnings("ignore:The result keeps")
def test_a_users_own_uncertainty_is_kept(unsure):
    model, x = unsure[0], unsure[1].clone()
    x["uncertainty"] = [9.0] * 3
    last = mb.dynamics(model, mb.dynamics(model, x, 1), 1, max_uncertainty=8.0)
    assert last["uncertainty"].tolist() == [9] * 3 and not last["uncertain"].any()
    expected = estimate_uncertainty([model], last)["uncertainty"]
    torch.testing.assert_close(last["predicted_uncertainty"], expected)
