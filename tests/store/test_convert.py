import errno
import os
import signal
import subprocess
import sys

import ase.io
import numpy as np
import pytest
from ase.calculators.singlepoint import SinglePointCalculator
from store_support import everything
from typer.testing import CliRunner

import molbatch as mb
from molbatch.cli import app
from molbatch.data import convert as converting, workers
from molbatch.store import Store

FILES, FRAMES = 3, 30


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Files too large to be grouped, so that each is a piece. The last has a field of its own."""
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")
    rng = np.random.default_rng(0)
    for file in range(FILES):
        frames = [ase.Atoms("H50", rng.normal(size=(50, 3))) for _ in range(FRAMES)]
        for n, atoms in enumerate(frames):
            atoms.calc = SinglePointCalculator(atoms, energy=float(file * FRAMES + n))
            atoms.info = {"late": 1} if file == FILES - 1 else {}
        ase.io.write(f"in/{file}.xyz", frames)
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "_lock"}


def watch(monkeypatch, fail_at=None):
    """The names of the files that get converted."""
    read, names = converting.read_piece.__dict__.get("real", converting.read_piece), []

    def watched(piece, *rest):
        if piece.path.name == fail_at:
            raise OSError(errno.ENOSPC, "No space left on device")
        names.append(piece.path.name)
        return read(piece, *rest)

    watched.real = read
    monkeypatch.setattr(converting, "read_piece", watched)
    return names


def test_the_command_records_sources_options_and_units(folder):
    def run(*arguments):
        return CliRunner().invoke(app, ["convert", *arguments])

    assert "Wrote 90 molecules" in run("in", "a.store", "--energy-unit", "meV").stdout
    assert mb.equal(everything(mb.Dataset("a.store")), mb.read("in", energy_unit="meV"))
    assert "--overwrite" in str(run("in", "a.store").exception)
    assert run("in/0.xyz", "in/1.xyz", "a.store", "--append").exit_code == 0
    first, second = Store("a.store").manifest.history
    assert (first["sources"], first["options"]) == (["in"], {"energy_unit": "meV"})
    assert second["sources"] == ["in/0.xyz", "in/1.xyz"]
    data = mb.Dataset("a.store")
    assert data.meta.units["energy",] == "eV" and data.report.units["energy"] == ["meV", "eV"]
    assert data.report.labels["energy"] == {"energy": 150} and len(data) == 150


@pytest.mark.parametrize("name", ["out.xyz", "out.parquet"])
def test_other_formats(folder, name):
    mb.convert("in", "a.store")
    assert mb.convert("a.store", name).molecules == 90
    assert mb.Dataset(name)["energy"].tolist() == list(range(90))
    for options in ({}, {"append": True}):
        with pytest.raises(mb.MolbatchError):
            mb.convert("in", name, **options)


def test_a_destination_among_the_sources_is_not_read(folder):
    for _ in range(2):
        assert mb.convert("in", "in/all.store", overwrite=True).molecules == 90


def test_workers_and_dask_write_the_same_bytes(folder):
    distributed = pytest.importorskip("distributed")
    mb.convert("in", "one.store")
    mb.convert("in", "two.store", workers=2)
    assert contents(folder / "two.store") == contents(folder / "one.store")
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, local_directory=folder / "dask",
    ) as cluster:  # fmt: skip
        address = cluster.scheduler_address
        mb.convert("in", "dask.store", scheduler=address)
        assert contents(folder / "dask.store") == contents(folder / "one.store")
        mb.convert("in", "dask.xyz", scheduler=address)
        mb.convert("in", "one.xyz")
        assert (folder / "dask.xyz").read_text() == (folder / "one.xyz").read_text()
        (folder / "in/1.xyz").write_text("2\n\nH 0 0 0\n")
        with pytest.raises(mb.MolbatchError, match=r"1\.xyz, record 1"):
            mb.convert("in", "bad.store", scheduler=address)
        assert not (folder / "bad.store").exists()


def test_a_scheduler_that_does_not_answer(folder, monkeypatch):
    pytest.importorskip("distributed")
    import socket

    monkeypatch.setattr(workers, "CONNECT_SECONDS", 0.3)
    with socket.socket() as own:  # Bound and not listening, so that the port is ours and refuses.
        own.bind(("127.0.0.1", 0))
        with pytest.raises(mb.MolbatchError, match="Cannot reach"):
            mb.convert("in", "a.store", scheduler=f"tcp://127.0.0.1:{own.getsockname()[1]}")


def test_a_killed_conversion_is_plainly_unfinished_and_resumes(folder, monkeypatch):
    script = """
import os, signal
from molbatch.data import convert as converting
read = converting.read_piece
def dying(piece, *rest):
    if piece.path.name == "2.xyz":
        os.kill(os.getpid(), signal.SIGKILL)
    return read(piece, *rest)
converting.read_piece = dying
converting.convert("in", "a.store")
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    with pytest.raises(mb.MolbatchError, match="unfinished"):
        mb.Dataset("a.store")
    next((folder / "a.store").glob("_unfinished/*/00000000-*.arrow")).write_bytes(b"torn")
    names = watch(monkeypatch)
    mb.convert("in", "a.store")
    assert names == ["0.xyz", "2.xyz"]
    mb.convert("in", "unbroken.store")
    assert contents(folder / "a.store") == contents(folder / "unbroken.store")


@pytest.mark.parametrize("changed", [False, True])
def test_a_full_disk_leaves_the_old_store_whole(folder, monkeypatch, recwarn, changed):
    mb.convert("in/0.xyz", "a.store")
    watch(monkeypatch, fail_at="2.xyz")
    with pytest.raises(mb.MolbatchError, match=r"No space left.*resume"):
        mb.convert("in", "a.store", overwrite=True)
    assert mb.Dataset("a.store")["energy"].tolist() == list(range(30))
    if changed:
        (folder / "in/0.xyz").write_text((folder / "in/1.xyz").read_text())
    names = watch(monkeypatch)
    mb.convert("in", "a.store", overwrite=True)
    assert len(names) == (3 if changed else 1)
    assert any("cannot be resumed" in str(notice.message) for notice in recwarn) == changed
    assert mb.equal(everything(mb.Dataset("a.store")), mb.read("in"))


def test_a_bad_record_leaves_nothing_and_a_skipped_one_is_recorded(folder):
    (folder / "in/3.xyz").write_text("1\nenergy=1\nH 0 0 zero\n")
    with pytest.raises(mb.MolbatchError, match=r"3\.xyz"):
        mb.convert("in", "a.store")
    assert os.listdir(folder) == ["in"]
    with pytest.warns(mb.MolbatchWarning, match=r"3\.xyz"):
        mb.convert("in", "a.store", on_error="skip")
    copied = mb.Dataset("a.store")[:5].save("b.store")
    copied.append(copied[:2])
    assert [bad["record"] for bad in copied.report.skipped] == [1]
    with pytest.warns(mb.MolbatchWarning, match="energy_unit did not apply"):
        assert mb.Dataset("b.store", energy_unit="meV")["energy"][1] == 1
