import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ase.build import bulk, molecule
from ase.calculators.calculator import CalculationFailed
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from tblite.ase import TBLite
from typer.testing import CliRunner

import molbatch as mb
from molbatch.cli import app
from molbatch.learning import learn as learning, rounds, sampling, teaching

QUICK = {"steps": 30, "features": 8, "cutoff": 3.5, "progress": False}
pytestmark = pytest.mark.filterwarnings("ignore:.*repeat within")
KEPT = Path(__file__).parent / "run-v1"


class Watched(EMT):
    """Lists the positions of each finished calculation. It stops once, and fails when told to."""

    seen, stop_at, fails = None, None, staticmethod(lambda call: False)

    def calculate(self, atoms, *rest):
        if len(Watched.seen) == Watched.stop_at:
            Watched.stop_at = None
            raise KeyboardInterrupt
        Watched.seen.append(atoms.positions.tobytes())
        if Watched.fails(len(Watched.seen)):
            raise CalculationFailed("no convergence")
        super().calculate(atoms, *rest)


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr(Watched, "seen", [])
    return Watched.seen


def copper():
    return bulk("Cu", a=3.6, cubic=True)


def test_a_smiles_and_mmff_give_a_force_field(tmp_path):
    model = mb.learn("CO", "mmff", tmp_path, labels=48, **QUICK | {"steps": 200})
    report, frames = (
        json.loads((tmp_path / "report.json").read_text()),
        mb.Dataset(tmp_path / "labelled.store"),
    )
    assert model.run_summary == report
    assert [line["round"] for line in report["rounds"]] == [1, 2, 3]
    assert len(frames) == report["rounds"][-1]["labels"] == 48

    fresh = frames[frames["held_out"] & (frames["round"] == 3)]
    last = report["rounds"][-1]
    assert last["fresh_frames"] == len(fresh)
    assert last["training_frames"] == int((~frames["held_out"]).sum())
    again = mb.evaluate(tmp_path, fresh)["forces"]["mae"]
    assert last["errors"]["forces"]["mae"] == pytest.approx(again, 1e-4)
    assert last["errors"]["forces"]["mae"] < 200 * fresh["atoms", "forces"].abs().mean()
    assert "predicted_uncertainty" in mb.predict(tmp_path, fresh)


def test_held_out_frames_are_never_trained_on(tmp_path, monkeypatch):
    given, train = [], rounds.train_since

    def watch(started, sources, *rest, **named):
        given.append(sources["data"])
        return train(started, sources, *rest, **named)

    monkeypatch.setattr(rounds, "train_since", watch)
    mb.learn(copper(), EMT(), tmp_path, labels=32, **QUICK)
    assert len(given) == 2
    assert not any(data["held_out"].any() for data in given)


def test_periodic_labels_are_the_calculators_own(tmp_path):
    atoms = copper()
    atoms.set_constraint(FixAtoms([0]))
    with pytest.warns(mb.MolbatchWarning, match="repeat within 5 Å"):
        mb.learn(atoms, EMT(), tmp_path, labels=24, **QUICK)
    frames = mb.to_ase(mb.read(tmp_path / "labelled.store"))
    assert np.std([frame.get_volume() for frame in frames]) > 1
    for frame in frames:
        labels, frame.calc = frame.calc.results, EMT()
        assert not frame.positions[0].any()
        assert labels["stress"] == pytest.approx(frame.get_stress(), abs=1e-10)
        assert labels["forces"] == pytest.approx(frame.get_forces(apply_constraint=False))


def test_an_ion_is_labelled_and_learnt_with_its_charge(tmp_path):
    model = mb.learn("[NH4+]", "xtb", tmp_path, labels=8, **QUICK | {"steps": 2})
    atoms = mb.to_ase(mb.read(tmp_path / "labelled.store"))[-1]
    expected = TBLite(charge=1, verbosity=0).get_potential_energy(atoms)
    assert atoms.get_potential_energy() == pytest.approx(expected, abs=1e-5)
    assert model.uses_charge


@pytest.mark.parametrize("stop_at", [3, 20])
def test_a_resumed_run_computes_no_label_twice(tmp_path, calls, monkeypatch, stop_at):
    monkeypatch.setattr(Watched, "stop_at", stop_at)
    with pytest.raises(KeyboardInterrupt):
        mb.learn(copper(), Watched(), tmp_path / "cut", labels=32, **QUICK)
    assert len(calls) == stop_at
    resumed = mb.learn(copper(), Watched(), tmp_path / "cut", resume=True, progress=False)
    assert len(calls) == len(set(calls)) == 32
    whole = mb.learn(copper(), EMT(), tmp_path / "whole", labels=32, **QUICK)
    for ours, theirs in zip(resumed.parameters(), whole.parameters(), strict=True):
        assert torch.allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("number", [1, 2])
def test_a_run_that_stopped_after_training_neither_labels_nor_trains_again(
    tmp_path, calls, monkeypatch, number
):
    answers = iter([(None, 1.0)] * (number - 1))
    with monkeypatch.context() as patch:
        patch.setattr(rounds, "judge_uncertainty", lambda *_: next(answers))
        with pytest.raises(StopIteration):
            mb.learn(copper(), Watched(), tmp_path, labels=24, **QUICK)
    stopped = mb.load_model(tmp_path)
    mb.learn(copper(), Watched(), tmp_path, resume=True, progress=False)
    assert len(calls) == len(set(calls)) == 24
    assert torch.equal(mb.load_model(tmp_path / f"rounds/{number}").sender, stopped.sender)


def test_a_trained_model_goes_on_and_gains_a_target(tmp_path):
    small = {"steps": 3, "progress": False, "targets": {"dipole": "dipole"}}
    model = mb.learn("O", "xtb", tmp_path, labels=8, model=KEPT, **small)
    assert {*model.elements} == {1, 8, 29}
    assert "learning_rate = 0.001\n" in (tmp_path / "rounds/2/settings.toml").read_text()
    assert "dipole" in model.run_summary["rounds"][-1]["errors"]


def test_a_time_limit_cuts_the_labelling_short(tmp_path, calls, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 5.0 * len(calls))  # A calculation takes 5 s.
    for module in (rounds, sampling, teaching, learning):
        monkeypatch.setattr(module, "time", clock)
    train = rounds.train_since
    monkeypatch.setattr(rounds, "train_since", lambda _, *a, **k: train(time.monotonic(), *a, **k))
    report = mb.learn(copper(), Watched(), tmp_path, minutes=2, **QUICK).run_summary
    assert 8 < report["rounds"][-1]["labels"] == len(calls) <= 120 / 5


def test_a_stored_run_of_version_1_goes_on_to_a_higher_limit(tmp_path):
    out = shutil.copytree(KEPT, tmp_path / "run")
    before = mb.pack(mb.read(out / "labelled.store"))
    ended = mb.learn(copper(), EMT(), out, resume=True, progress=False)
    assert len(ended.run_summary["rounds"]) == 2
    longer = mb.learn(copper(), EMT(), out, resume=True, labels=28, progress=False)
    after = mb.pack(mb.read(out / "labelled.store"))
    assert len(after) == longer.run_summary["rounds"][-1]["labels"] == 28
    assert mb.equal(after[: len(before)], before)


def test_failed_calculations_are_listed_and_the_rest_are_learnt(tmp_path, calls, monkeypatch):
    monkeypatch.setattr(Watched, "fails", lambda call: call in (2, 15))
    with pytest.warns(mb.MolbatchWarning, match="failed on 2 of 32"):
        mb.learn(copper(), Watched(), tmp_path, labels=32, **QUICK)
    frames = mb.Dataset(tmp_path / "labelled.store")
    assert (~frames.present("energy")).nonzero().flatten().tolist() == [1, 14]
    assert "no convergence" in frames[14]["error"]


@pytest.mark.parametrize("last_good", [0, 3, 20])
def test_an_outage_stops_the_run_and_costs_none_of_the_budget(
    tmp_path, calls, monkeypatch, last_good
):
    with monkeypatch.context() as patch:
        patch.setattr(Watched, "fails", lambda call: call > last_good)
        with pytest.raises(mb.MolbatchError, match=r"failed on .* no convergence"):
            mb.learn(copper(), Watched(), tmp_path, labels=40, **QUICK)
    assert len(calls) == last_good + 8
    del calls[last_good:]
    report = mb.learn(copper(), Watched(), tmp_path, resume=True, progress=False).run_summary
    assert report["rounds"][-1]["failed"] == 0
    assert len(calls) == len(set(calls)) == 40


def test_a_wrong_setting_does_not_stick_and_a_folder_may_have_the_smiles_name(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mb.MolbatchError, match=r"dipole.*dropped the settings"):
        mb.learn("O", "mmff", "O", labels=8, targets={"dipole": "dipole"}, **QUICK)
    assert list(mb.learn("O", "mmff", "O", resume=True, **QUICK).targets) == ["energy"]


def test_a_run_is_neither_replaced_nor_mixed_with_another_by_accident(tmp_path):
    out = shutil.copytree(KEPT, tmp_path / "run")
    files = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    for source, teacher, options, message in [
        (copper(), EMT(), {}, "holds a run already"),
        (copper(), "xtb", {"resume": True}, "labels must not mix"),
        (bulk("Al", cubic=True), EMT(), {"resume": True}, "other structures"),
        (copper(), "dft", {"overwrite": True}, "A teacher is"),
        (copper(), EMT(), {"overwrite": True, "labels": 3}, "labels must be"),
        (copper(), EMT(), {"overwrite": True, "minutes": 0}, "minutes must be"),
        (copper(), EMT(), {"overwrite": True, "featurs": 3}, "Did you mean"),
        (copper(), EMT(), {"overwrite": True, "model": "mpnn"}, "with forces"),
        (copper(), EMT(), {"resume": True, "temperature": 900}, "raise each one"),
        (copper(), EMT(), {"resume": True, "minutes": 5}, "raise each one"),
        (copper(), EMT(), {"resume": True, "labels": 12}, "raise each one"),
        (copper(), EMT(), {"resume": True, "model": "painn"}, "began with the default"),
        (bulk("Cu"), EMT(), {"overwrite": True}, "no forces to learn from"),
        ("C1CC", "mmff", {"overwrite": True}, "C1CC"),
    ]:
        with pytest.raises(mb.MolbatchError, match=message):
            mb.learn(source, teacher, out, **options)
    assert files == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    with pytest.raises(mb.MolbatchError, match="not from a run of learn"):
        mb.learn(copper(), EMT(), out / "rounds/2", overwrite=True)
    with pytest.raises(mb.MolbatchError, match="no run to resume"):
        mb.learn(copper(), EMT(), tmp_path / "none", resume=True)


def test_the_command_learns_from_a_file_without_bonds(tmp_path):
    molecule("CH3CH2OH").write(tmp_path / "ethanol.xyz")
    (tmp_path / "small.toml").write_text("steps = 20\nfeatures = 8\n")
    words = f"learn {tmp_path}/ethanol.xyz --teacher mmff --out {tmp_path}/run --labels 24"
    words += f" --config {tmp_path}/small.toml"
    result = CliRunner().invoke(app, words.split(), catch_exceptions=False)
    assert "force MAE" in result.output
    frames = mb.Dataset(tmp_path / "run/labelled.store")
    assert frames.present("energy").all()
    assert frames.counts("bonds").tolist() == [8] * 24
