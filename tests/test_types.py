"""A user's type checker sees real types. mypy checks this program, which never runs."""

from pathlib import Path

from mypy import api

PROGRAM = """
from typing import assert_type

import ase
import torch

import molbatch as mb

data = mb.Dataset("train.xyz")
batch = mb.pack(mb.read("train.xyz"))
model = mb.train(data, minutes=5, targets={"gap": "mean"}, dtype=torch.float64, energy_key="E")

assert_type(batch, mb.Batch)
assert_type(model, mb.nn.Potential)
assert_type(model(batch), mb.Batch)
assert_type(mb.nn.Moments([1, 6], zbl=True)(batch, forces=False), mb.Batch)
assert_type(mb.load_model("run", mb.nn.PaiNN), mb.nn.PaiNN)
assert_type(mb.predict(model, batch), mb.Batch)
assert_type(mb.predict(model, data), mb.Dataset)
assert_type(mb.relax(model, batch), mb.Batch)
assert_type(mb.dynamics(model, data, 10), mb.Dataset)
assert_type(mb.vibrations(model, batch), mb.Batch)
assert_type(mb.select(batch, [0, 2]), mb.Batch)
assert_type(mb.cat([batch, batch]), mb.Batch)
assert_type(mb.to(batch, "cpu"), mb.Batch)
assert_type(mb.neighbors(batch, 5.0), mb.Batch)
assert_type(next(iter(mb.Loader(data, 8))), mb.Batch)
assert_type(data[2:], mb.Dataset)
assert_type(mb.to_ase(batch), list[ase.Atoms])
assert_type(mb.evaluate(model, data).frames, int)

# Each of these must be refused, since an ignore that is not needed is an error too.
mb.train(data, minuets=5)  # type: ignore[call-arg]
mb.train(data, epochs="many")  # type: ignore[arg-type]
mb.read("train.xyz", energy_units="eV")  # type: ignore[call-arg]
"""


def test_calls_keep_their_types_and_settings_are_checked(monkeypatch, tmp_path):
    monkeypatch.chdir(Path(__file__).parents[1])
    (tmp_path / "program.py").write_text(PROGRAM)
    report, errors, status = api.run([str(tmp_path / "program.py")])
    assert status == 0, report + errors
