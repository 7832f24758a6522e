import json
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from store_support import everything, molecules, plain

import molbatch as mb
from molbatch.ragged import Meta, join
from molbatch.store import parts
from molbatch.store.parquet import write_parquet


@pytest.fixture
def path(tmp_path):
    mb.write(tmp_path / "a.parquet", molecules(30))
    return tmp_path / "a.parquet"


def test_round_trip_with_a_field_that_comes_late(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 4000)
    late = plain([40], wave=torch.tensor([[1 + 2j, 3j]]), none=torch.ones(1, 0, 3))
    late.meta = Meta(units={("wave",): "K"})
    assert write_parquet(tmp_path / "a.parquet", [molecules(40), late]) == 41
    back = everything(mb.Dataset(tmp_path / "a.parquet"))
    assert mb.equal(back, join([molecules(40), late])) and back.meta == late.meta
    assert [path.name for path in tmp_path.iterdir()] == ["a.parquet"]


def test_what_duckdb_and_pandas_write_back_is_read(path, tmp_path):
    out, odd = tmp_path / "b.parquet", molecules(30)[1::2].without(["tags"])
    duckdb.sql(f"copy (select * exclude tags from '{path}' where flag) to '{out}'")
    assert mb.equal(everything(mb.Dataset(out)), odd)
    pd.read_parquet(path).query("flag").assign(double=lambda f: 2 * f["id"]).to_parquet(out)
    assert mb.Dataset(out)["double"].tolist() == (2 * odd["id"]).tolist()


def test_bad_files_are_named(path, tmp_path):
    def refused(message):
        with pytest.raises(mb.MolbatchError, match=f"bad.parquet.*{message}"):
            mb.read(bad)

    bad, table = tmp_path / "bad.parquet", pq.read_table(path)
    bad.write_bytes(path.read_bytes()[:-50])
    refused("")
    pq.write_table(table.replace_schema_metadata({"molbatch": json.dumps({"version": 3})}), bad)
    refused("Upgrade")
    pd.DataFrame({"smiles": ["C"]}).to_parquet(bad)
    refused("atoms.numbers")
    pd.DataFrame({"atoms.numbers": [[1, 1]], "atoms.charges": [[0.5]]}).to_parquet(bad)
    refused("differs in length")
    pd.DataFrame({"atoms.numbers": [[1]], "bonds.i": [[0]], "bonds.j": [[1]]}).to_parquet(bad)
    refused("points at its atom 1")


def test_a_version_1_file_still_reads():
    folder = Path(__file__).parent
    batch = everything(mb.Dataset(folder / "version_1.parquet"))
    assert mb.equal(batch, everything(mb.Dataset(folder / "version_1.store")))
    assert batch.meta.units == {("energy",): "eV"}
