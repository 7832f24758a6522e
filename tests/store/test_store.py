import errno
import json
import os
import pickle
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import psutil
import pyarrow.dataset
import pytest
import torch
from store_support import everything, molecules, plain

import molbatch as mb
from molbatch.paths import replacing
from molbatch.ragged import Batch, Meta, join, text_column
from molbatch.store import Store, is_store, mapped, parts, write_store

VERSION_1 = Path(__file__).parent / "version_1.store"


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 4000)


@pytest.fixture
def store(tmp_path, small_parts):
    write_store(tmp_path / "a.store", [molecules(60)])
    return tmp_path / "a.store"


def part_files(folder):
    return sorted(folder.glob("*.arrow"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "_lock"}


def test_any_molecules_come_back_from_many_parts(store):
    assert len(part_files(store)) > 3
    positions = torch.randint(60, (200,), generator=torch.Generator().manual_seed(0))
    assert mb.equal(mb.Dataset(store).gather(positions), molecules(60).take(positions))
    assert mb.equal(join(list(Store(store).chunks())), molecules(60))


def test_absent_values_read_as_blanks(store):
    data, expected = mb.Dataset(store), molecules(60)
    torch.testing.assert_close(data["atoms", "forces"], expected["atoms", "forces"], equal_nan=True)
    assert data["stress"][0].isnan().all() and data["charge"][0] == 0 and data["tags"][0] is None


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.int8, torch.uint16, torch.int32, torch.bool, torch.complex64]
)
@pytest.mark.parametrize("shape", [(), (2, 3), (0,)])
def test_dtypes_and_shapes_are_kept(tmp_path, dtype, shape):
    values = (torch.rand(5, *shape) * 3).long().to(dtype)
    data = mb.Dataset(plain(range(5), x=values)).save(tmp_path / "a")
    assert data["x"].dtype == dtype and data["x"].tolist() == values.tolist()


def test_declarations_odd_text_and_bare_levels_are_kept(tmp_path):
    batch = plain(range(3), n_atoms=torch.tensor([7, 8, 9]), name=text_column(["a\0b", "", "ü\n"]))
    batch.offsets |= {"modes": torch.tensor([0, 2, 2, 5]), "pairs": torch.tensor([0, 1, 1, 2])}
    batch.fields["pairs", "centre"] = torch.tensor([0, 2])
    batch.meta = Meta(frozenset(["modes"]), frozenset([("pairs", "centre")]), 4.5, {("id",): "K"})
    data = mb.Dataset(batch).save(tmp_path / "a")
    assert data.meta == batch.meta and data.counts("modes").tolist() == [2, 0, 3]
    assert mb.equal(data.gather([2, 0]), batch[[2, 0]])
    assert data.gather([2, 0])["pairs", "centre"].tolist() == [0, 1]


@pytest.mark.parametrize(
    "column",
    [torch.ones(1, dtype=torch.bfloat16), text_column([object()]), text_column(["\udc80"])],
)
def test_what_cannot_be_stored_is_named(tmp_path, column):
    data = mb.Dataset(plain([0], odd=column))
    assert len(data["odd"]) == 1
    with pytest.raises(mb.MolbatchError, match="'odd'"):
        data.save(tmp_path / "a")
    assert not (tmp_path / "a").exists()


def test_an_empty_store_can_be_appended_to(tmp_path):
    data = mb.Dataset(molecules(3))[:0].save(tmp_path / "a")
    assert len(data) == 0 and len(data.gather([])) == 0 and data.counts().tolist() == []
    data.append(molecules(3))
    assert mb.equal(everything(data), molecules(3)) and data.present("energy").all()


def test_other_tools_read_it(store):
    mb.Dataset(store).append(plain([60], late=torch.tensor([2.5])))
    expected = molecules(60)
    frame = pd.concat(map(pd.read_feather, part_files(store)), ignore_index=True)
    assert frame["energy"][:60].tolist() == expected["energy"].tolist()
    assert np.array_equal(np.stack(frame["atoms.positions"][7]), expected[7]["atoms", "positions"])
    assert frame["atoms.forces"][0] is None
    table = pyarrow.dataset.dataset(store, format="arrow")  # noqa: F841
    query = 'select sum(n_atoms), count("atoms.forces"), sum(len("atoms.forces")), max(late)'
    with_forces = int(expected.counts()[expected.present(("atoms", "forces"))].sum())
    row = duckdb.sql(f'{query} from "table"').fetchall()[0]
    assert row == (expected.rows() + 1, 40, with_forces, 2.5)


def test_appending_widens_fields_and_is_seen_by_open_datasets(store):
    reader, unread = mb.Dataset(store), mb.Dataset(store)
    before = reader.fingerprint()
    assert len(everything(reader)) == 60
    extra = plain([60], charge=torch.tensor([0.5]))
    mb.Dataset(store).append(extra)
    assert unread.gather([1])["id"].tolist() == [1]
    assert len(reader) == 61 and reader.fingerprint() != before
    assert mb.equal(everything(reader), join([molecules(60), extra]))
    assert reader["charge"][0].isnan()


def test_appending_the_same_fields_leaves_old_parts_alone(store):
    before = {path: path.stat().st_ino for path in part_files(store)}
    data = mb.Dataset(store)
    data.append(data)
    assert data["id"].tolist() == 2 * list(range(60))
    assert all(path.stat().st_ino == inode for path, inode in before.items())


@pytest.mark.parametrize("fault", ["shape", "unit"])
def test_an_append_that_does_not_fit_changes_nothing(tmp_path, fault):
    old, new = (
        plain([0], x=torch.ones(1)),
        plain([1], x=torch.ones(1, 2) if fault == "shape" else torch.ones(1)),
    )
    old.meta, new.meta = Meta(units={("x",): "K"}), Meta(units={("x",): "eV"})
    data = mb.Dataset(old).save(tmp_path / "a")
    before = contents(tmp_path / "a")
    with pytest.raises(mb.MolbatchError, match="'x'"):
        data.append(new)
    assert contents(tmp_path / "a") == before


def test_nothing_is_overwritten_unasked(store, tmp_path):
    with pytest.raises(mb.MolbatchError, match="overwrite"):
        write_store(store, [plain([1])])
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(mb.MolbatchError, match="another name"):
            write_store(path, [plain([1])], overwrite=True)
    assert len(Store(store)) == 60 and (tmp_path / "notes.txt").read_text() == "mine"


def test_a_store_can_be_replaced_by_a_view_of_itself(store):
    data, unread = mb.Dataset(store), mb.Dataset(store)
    assert data[::-2].save(store, overwrite=True)["id"].tolist() == list(range(59, 0, -2))
    assert len(part_files(store)) == len(Store(store).manifest.parts)
    assert len(data) == 60 and data[3]["id"] == 3
    for use in (lambda: unread[3], lambda: data.append(plain([0]))):
        with pytest.raises(mb.MolbatchError, match="Open it again"):
            use()


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_full_disk_at_any_step_leaves_the_old_store_or_the_new(tmp_path, monkeypatch, call):
    folder, real = tmp_path / "a", getattr(os, call)
    write_store(folder, [plain([0])])
    before, failures = contents(folder), 0
    while True:
        calls = iter(range(failures))

        def failing(*arguments, calls=calls):
            if next(calls, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, failing)
            try:
                write_store(folder, [plain([1], x=torch.ones(1))], append=True)
                break
            except mb.MolbatchError as error:
                assert "No space left" in str(error)
        assert contents(folder) == before
        failures += 1
    assert failures >= 3 and mb.Dataset(folder)["id"].tolist() == [0, 1]


def test_a_second_writer_is_turned_away(store):
    def chunks():
        with pytest.raises(mb.MolbatchError, match="is writing"):
            write_store(store, [plain([99])], append=True)
        assert len(Store(store)) == 60
        yield molecules(2, start=60)

    write_store(store, chunks(), append=True)
    assert mb.Dataset(store)["id"].tolist() == list(range(62))


@pytest.mark.parametrize("fault", ["missing", "short", "flipped"])
def test_a_damaged_part_is_named(store, fault):
    path = part_files(store)[2]
    raw = bytearray(path.read_bytes())
    raw[len(raw) // 2] ^= 1
    path.unlink() if fault == "missing" else path.write_bytes(
        raw[: -9 if fault == "short" else None]
    )
    for use in (lambda: mb.Dataset(store)["energy"], lambda: list(Store(store).chunks())):
        with pytest.raises(mb.MolbatchError, match=path.name):
            use()


def test_a_huge_store_is_checked_within_one_pass_whatever_the_damage(store, monkeypatch):
    monkeypatch.setattr(mapped, "CHECKED_AT_ONCE", 0)
    path = part_files(store)[0]
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for place in rng.integers(0, len(whole), 150):
        raw = bytearray(whole)
        raw[place] ^= int(rng.integers(1, 256))
        path.unlink()
        path.write_bytes(raw)
        with pytest.raises(mb.MolbatchError, match=path.name):
            everything(mb.Dataset(store))


def test_a_damaged_lost_or_newer_manifest_is_explained(store):
    path = store / "_manifest.json"
    saved = json.loads(path.read_text())
    cases = {
        "Upgrade molbatch": json.dumps(saved | {"version": 3}),
        "have been changed": json.dumps(saved | {"parts": saved["parts"][:-1]}),
        "is damaged": path.read_text()[:100],
    }
    for message, text in cases.items():
        path.write_text(text)
        with pytest.raises(mb.MolbatchError, match=message):
            mb.Dataset(store)
    path.unlink()
    with pytest.raises(mb.MolbatchError, match="has lost"):
        mb.Dataset(store)
    with pytest.raises(mb.MolbatchError, match="exists already"):
        write_store(store, [plain([0])])
    assert is_store(store) and not is_store(store.parent)


def test_opening_maps_nothing_and_reading_holds_no_handles(store):
    process = psutil.Process()
    handles = process.num_fds()
    data = mb.Dataset(store)
    assert len(data) == 60 and not data._source.store.columns.mapped.any()
    everything(data)
    assert process.num_fds() <= handles
    assert len(pickle.dumps(data)) < 5000
    assert mb.equal(everything(pickle.loads(pickle.dumps(data))), molecules(60))


def test_a_stream_of_single_molecules_with_a_late_field(tmp_path):
    chunks = [plain([n]) for n in range(600)] + [Batch(0, {}, {}), plain([600], x=torch.ones(1))]
    assert write_store(tmp_path / "a", chunks) == 601
    data = mb.Dataset(tmp_path / "a")
    assert data["id"].tolist() == list(range(601)) and data.present("x").sum() == 1


def test_a_version_1_store_and_its_split_still_read(tmp_path):
    data = mb.Dataset(shutil.copytree(VERSION_1, tmp_path / "a"))
    assert data["name"] == ["water", "hydrogen", None]
    assert data["energy"][:2].tolist() == [-14.25, -6.75] and data.meta.units["energy",] == "eV"
    assert data.present("energy").tolist() == [True, True, False]
    assert data["atoms", "numbers"].tolist() == [8, 1, 1, 1, 1, 2]
    assert data[1]["atoms", "positions"].tolist() == [[0, 0, 0], [0, 0, 0.75]]
    assert data["bonds", "j"].tolist() == [1, 2, 4] and data["pbc"][2].tolist() == [1, 0, 1]
    assert data.load_split()["test"]["name"] == ["hydrogen"]


def test_replacing_keeps_the_old_file_until_the_new_one_is_whole(tmp_path):
    path = tmp_path / "out.xyz.gz"
    path.write_text("old")
    with pytest.raises(RuntimeError), replacing(path) as temporary:
        assert temporary.name.endswith(".xyz.gz")
        temporary.write_text("half")
        raise RuntimeError
    with pytest.raises(mb.MolbatchError, match="overwrite"), replacing(path, overwrite=False):
        pass
    assert os.listdir(tmp_path) == [path.name] and path.read_text() == "old"
    with replacing(path) as temporary:
        temporary.write_text("new")
    assert os.listdir(tmp_path) == [path.name] and path.read_text() == "new"
