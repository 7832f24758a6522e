"""Matrices and indices into other levels, which stores and Parquet files hold as version 2."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from store_support import assert_holds, declared, declared_frames, everything

import molbatch as mb
from molbatch.store import parquet, parts

FOLDER = Path(__file__).parent


def version_of(path):
    if path.is_dir():
        return json.loads((path / "_manifest.json").read_text())["version"]
    return json.loads(pq.read_schema(path).metadata[b"molbatch"])["version"]


@pytest.mark.parametrize("name", [None, "a.store", "a.parquet"])
def test_any_gather_shifts_each_index_by_its_own_level(tmp_path, monkeypatch, name):
    monkeypatch.setattr(parts, "PART_BYTES", 1500)
    monkeypatch.setattr(parquet, "_CHUNK_MOLECULES", 1)
    frames = declared_frames()
    source = declared(frames)
    if name:
        mb.write(tmp_path / name, source)
        source = tmp_path / name
    data, positions = mb.Dataset(source), [4, 1, 3, 0, 0, 5, 2]
    batch = data.gather(torch.tensor(positions))
    assert_holds(batch, [frames[n] for n in positions])
    assert data["pairs", "i"][data["angles", "first"]].equal(data["angles", "i"])


@pytest.mark.parametrize("suffix", ["store", "parquet"])
def test_only_what_needs_it_is_version_2(tmp_path, suffix):
    batch = mb.pack(declared(declared_frames()))
    cases = [(["angles"], 2), (["matrices"], 2), (["angles", "matrices"], 1)]
    for n, (dropped, version) in enumerate(cases):
        mb.write(tmp_path / f"{n}.{suffix}", batch.exclude(*dropped))
        assert version_of(tmp_path / f"{n}.{suffix}") == version


def test_appending_makes_a_version_1_store_version_2(tmp_path):
    path, frames = shutil.copytree(FOLDER / "version_1.store", tmp_path / "a"), declared_frames()
    data = mb.Dataset(path)
    before = everything(data)
    data.append(declared(frames))
    assert version_of(path) == 2
    after = everything(mb.Dataset(path))
    assert_holds(after[3:], frames)
    assert mb.equal(after[:3].exclude("matrices", "pairs"), before)


def test_appending_cannot_change_what_is_stored(tmp_path):
    atoms = {"numbers": [1, 1]}
    plain = {"atoms": atoms, "matrices": {"x": [1.0]}, "angles": {"k": [1]}}
    data = mb.Dataset(mb.stack([plain], levels=["matrices", "angles"])).save(tmp_path / "a")
    linked = {"atoms": atoms, "bonds": {"i": [0]}, "angles": {"k": [0]}}
    for new in (
        mb.stack([{"atoms": atoms, "x": torch.eye(2)}], matrices=["x"]),
        mb.stack([linked], indices={("angles", "k"): "bonds"}),
    ):
        with pytest.raises(mb.MolbatchError, match="Rename"):
            data.append(new)
    assert len(data) == 1 and version_of(tmp_path / "a") == 1


@pytest.mark.parametrize("name", ["version_2.store", "version_2.parquet"])
def test_a_version_2_file_still_reads(name):
    data = mb.Dataset(FOLDER / name)
    assert version_of(FOLDER / name) == 2
    assert data[1]["matrices", "orders"].tolist() == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    assert data[1]["angles", "first"].tolist() == [1] and data["angles", "first"].tolist() == [0, 2]
