"""Labelling on workers and into a store: failures, crashes, kills and resuming."""

import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import ase.build
import numpy as np
import pytest
import torch
from labelling_support import Springs, ThroughFiles, calls, exact_energies, frames

import molbatch as mb
from molbatch.data.labelling.journal import Journal

TESTS = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [TESTS, TESTS.parent])))
    return tmp_path


def check_labels(result, count, failed=()):
    batch = (
        result.gather(torch.arange(count)) if isinstance(result, mb.Dataset) else mb.pack(result)
    )
    good = np.array([number not in failed for number in range(count)])
    assert batch["number"].tolist() == list(range(count))
    for key in "energy", ("atoms", "forces"):
        assert mb.present(batch, key).tolist() == good.tolist()
    assert np.allclose(batch["energy"][good], exact_energies(count)[good])
    assert torch.equal(batch[good]["atoms", "forces"], -batch[good]["atoms", "positions"])
    assert [n for n, text in enumerate(batch.get("error", [])) if text] == list(failed)
    return batch


def test_failures_are_listed_and_the_rest_is_trainable(folder):
    structures, calculator = frames(20, fail=[1], nan=[4]), Springs(folder / "log")
    with pytest.warns(mb.MolbatchWarning, match=r"2 of 20 calculations failed \(at 1, 4\)"):
        data = mb.predict(calculator, structures, out="a.store", prefix="")
    batch = check_labels(data, 20, [1, 4])
    assert "no convergence" in batch["error"][1] and "not finite" in batch["error"][4]
    with pytest.warns(mb.MolbatchWarning, match=r"\(at 1, 4\)"):
        check_labels(mb.predict(calculator, structures, out="a.store", prefix=""), 20, [1, 4])
    assert calls("log") == list(range(20))
    model = mb.nn.SchNet([1], features=4, layers=1)
    assert mb.train("a.store", model=model, epochs=1, progress=False).is_calibrated
    with pytest.raises(mb.MolbatchError, match="exists already"):
        mb.predict(calculator, frames(3), out="a.store")
    with pytest.raises(mb.MolbatchError, match=r"Structure 1 failed: .*no convergence"):
        mb.predict(calculator, structures, on_error="raise")


def test_a_hopeless_job_leaves_no_store_and_a_taken_name_costs_no_calculation(folder):
    calculator = Springs(folder / "log")
    labelled = mb.predict(calculator, frames(1), prefix="")
    with pytest.raises(mb.MolbatchError, match="already has 'energy'"):
        mb.predict(calculator, labelled, out="a.store", prefix="")
    assert calls("log") == [0]
    with pytest.raises(mb.MolbatchError, match="Every calculation failed"):
        mb.predict(calculator, frames(2, fail=[0, 1]), out="a.store")
    assert not Path("a.store").exists()


def test_a_killed_job_resumes_and_repeats_only_what_was_running(folder):
    mb.write("in.xyz", frames(30, kill=[17]))
    script = (
        "import os, molbatch as mb; from labelling_support import Springs; "
        "mb.predict(Springs(os.path.abspath('log')), 'in.xyz', out='a.store', prefix='', workers=2)"
    )
    run = subprocess.run([sys.executable, "-c", script], start_new_session=True)
    assert run.returncode == -signal.SIGKILL
    before = calls("log")
    with pytest.raises(mb.MolbatchError, match="unfinished"):
        mb.Dataset("a.store")
    with open(next(folder.glob("a.store/*/*/labels.jsonl")), "ab") as journal:
        journal.write(b'{"structure": 29, "labels": {"ene')
    check_labels(mb.predict(Springs(folder / "log"), "in.xyz", out="a.store", prefix=""), 30)
    repeated = [number for number, count in Counter(calls("log")).items() if count > 1]
    assert len(before) >= 17 and 17 in repeated and len(repeated) <= 2


def test_other_work_never_resumes_or_discards_the_labels(folder):
    structures, calculator = frames(6, stop=[4], fail=[1]), Springs(folder / "log")
    with pytest.raises(KeyboardInterrupt):
        mb.predict(calculator, structures, out="a.store", prefix="")
    shutil.copytree("a.store", "b.store")
    stiffer = Springs(folder / "log", stiffness=2.0)
    for message, call in {
        "other structures": lambda: mb.predict(calculator, frames(3), out="a.store"),
        "another calculator": lambda: mb.predict(stiffer, structures, out="a.store"),
        "other options": lambda: mb.predict(calculator, structures, out="a.store", forces=False),
        "labels so far are kept": lambda: mb.predict(
            calculator, structures, out="a.store", on_error="raise"
        ),
        "unfinished labelling": lambda: mb.write("a.store", structures),
    }.items():
        with pytest.raises(mb.MolbatchError, match=message):
            call()
    with pytest.warns(mb.MolbatchWarning, match="1 of 6"):
        check_labels(mb.predict(calculator, structures, out="a.store", prefix=""), 6, [1])
    assert calls("log") == [0, 1, 2, 3, 4, 1, 1, 4, 5]
    replaced = mb.predict(stiffer, frames(2), out="b.store", overwrite=True)
    assert np.allclose(replaced.gather([0, 1])["predicted_energy"], 2 * exact_energies(2))


def test_a_journal_of_version_1_is_read_and_a_newer_one_refused(folder):
    text = (Path(__file__).parent / "files/labels-v1.jsonl").read_text()
    Path("old").write_text(text)
    with open("old", "a+b") as file:
        journal = Journal(file, 3)
        assert journal.job["asked"] == [True, True]
        assert [number in journal for number in range(3)] == [True, True, False]
        assert journal[1].labels["energy"] == exact_energies(2)[1]
    Path("new").write_text(text.replace('"version": 1', '"version": 2'))
    with open("new", "a+b") as file, pytest.raises(mb.MolbatchError, match="too new"):
        Journal(file, 3)


def test_a_crash_costs_one_frame(folder):
    with pytest.warns(mb.MolbatchWarning, match="2 of 8 calculations failed"):
        result = mb.predict(
            Springs(folder / "log"), frames(8, crash=[2], fail=[5]), workers=2, prefix=""
        )
    assert "crashed" in check_labels(result, 8, [2, 5])["error"][2]
    assert sorted(calls("log")) == [0, 1, 2, 2, 3, 4, 5, 6, 7]


def test_workers_have_one_thread_and_a_folder_each(folder, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    calculator = ThroughFiles(directory="work")
    with pytest.warns(mb.MolbatchWarning, match="Its files are in"):
        result = mb.predict(calculator, frames(12, fail=[3]), workers=2, prefix="")
    assert check_labels(result, 12, [3])["dipole"][0, 0] == 1
    [kept] = Path("work").iterdir()
    assert np.loadtxt(kept / "input.txt")[1, 0] == 0.375
    assert calculator.directory == "work" and not Path("scratch.txt").exists()


def test_workers_import_no_torch():
    code = "import sys, molbatch.data.labelling.pool; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_used_tblite_goes_to_workers():
    calculator = pytest.importorskip("tblite.ase").TBLite(verbosity=0)
    structures = [ase.build.molecule(name) for name in ("H2O", "NH3", "CH4")]
    here, there = (mb.predict(calculator, structures, workers=n) for n in (1, 2))
    assert torch.allclose(here["predicted_energy"], there["predicted_energy"], rtol=0, atol=1e-9)


def test_dask_labels_and_outlives_a_crash(folder):
    distributed = pytest.importorskip("distributed")
    options = {"dashboard_address": "127.0.0.1:0", "allowed_failures": 0}
    with (
        distributed.LocalCluster(
            n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None,
            scheduler_kwargs=options, local_directory=folder / "dask",
        ) as cluster,
        pytest.warns(mb.MolbatchWarning, match="2 of 8"),
    ):  # fmt: skip
        data = mb.predict(
            Springs(folder / "log"), frames(8, crash=[2], fail=[5]), out="a.store", prefix="",
            scheduler=cluster.scheduler_address,
        )  # fmt: skip
    assert "crashed" in check_labels(data, 8, [2, 5])["error"][2]


def test_a_model_streams_to_a_store_too():
    model = mb.nn.SchNet([1], features=4, layers=1)
    stored = mb.predict(model, frames(3), out="a.store").gather([0, 1, 2])
    assert torch.equal(stored["predicted_energy"], mb.predict(model, frames(3))["predicted_energy"])
    with pytest.raises(mb.MolbatchError, match="must name a store"):
        mb.predict(model, frames(3), out="a.xyz")
    with pytest.raises(mb.MolbatchError, match="the source itself"):
        mb.predict("mmff", "a.store", out="a.store", overwrite=True)
