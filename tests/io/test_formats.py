"""The Format seam, and the names that stored files depend on."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from ase import units
from io_support import frame, saved, structures

import molbatch as mb
from molbatch.io import formats
from molbatch.io.formats.xyz.blocks import Span
from molbatch.io.read import Piece

TOY = '''
"""A line for each molecule: its energy in hartree, then each atom's number and position."""

import numpy as np
from ase.units import Hartree

from molbatch.io.formats import Format
from molbatch.io.records import BadRecord, Dialect, Placed, Record, in_chunks
from molbatch.keys import ENERGY, NUMBERS, POSITIONS


def parse(line):
    energy, *rest = map(float, line.split())
    if len(rest) % 4:
        return BadRecord("an atom needs four numbers")
    atoms = np.reshape(rest, (-1, 4))
    fields = {ENERGY: energy, NUMBERS: atoms[:, 0].astype(int), POSITIONS: atoms[:, 1:]}
    return Record(fields, {"atoms": len(atoms)})


def read(entry, options, span):
    lines = enumerate(entry.lines(), 1)
    return in_chunks(entry.name, (Placed(parse(line), n, n) for n, line in lines))


def render(record, units):
    atoms = np.column_stack([record.fields[NUMBERS], record.fields[POSITIONS]])
    return " ".join(map(str, [record.fields[ENERGY] / Hartree, *atoms.ravel()])) + "\\n"


TOY = Format(
    names=("toy",),
    suffixes=("toy", "gen"),
    read=read,
    units=Dialect(stated=(("energy", "hartree"),)),
    written_as=("toy",),
    render=render,
)
'''


@pytest.fixture
def toy(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("formats")
    (folder / "toy.py").write_text(TOY)
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(folder)])
    yield
    sys.modules.pop(f"{formats.__name__}.toy", None)
    vars(formats).pop("toy", None)


@pytest.mark.parametrize("name", ["a.toy", "a.toy.gz"])
def test_one_new_file_is_a_new_format(toy, tmp_path, name):
    molecules = mb.pack(mb.stack(structures()))
    mb.write(tmp_path / name, molecules)
    for source in (tmp_path / name, tmp_path):
        back = mb.pack(mb.read(source))
        assert back["energy"].tolist() == pytest.approx(molecules["energy"].tolist())
        for key in (("atoms", "numbers"), ("atoms", "positions")):
            assert back[key].equal(molecules[key])


def test_a_new_format_has_its_units_options_and_messages(toy, tmp_path):
    path = saved(tmp_path, "2.0 1 0 0 0\n", "a.dat")
    with pytest.warns(mb.MolbatchWarning, match="energy_unit='eV' was not used"):
        (molecule,) = mb.read(path, format="toy", energy_unit="eV")
    assert molecule["energy"].item() == pytest.approx(2 * units.Hartree)
    # The suffix .gen is ASE's too, which gives way.
    with pytest.raises(mb.MolbatchError, match="record 2, line 2: an atom needs four numbers"):
        mb.read(saved(tmp_path, "2.0 1 0 0 0\n2.0 1\n", "a.gen"))
    with pytest.raises(mb.MolbatchError, match=r"The formats are .*toy"):
        mb.read(path, format="unknown")
    with pytest.raises(mb.MolbatchError, match=r"End its name in .*\.toy"):
        mb.write(tmp_path / "a.unknown", molecule)


def test_no_two_formats_claim_one_name():
    for attribute in ("names", "suffixes", "written_as"):
        own = [format for format in formats.all_formats() if not format.delegates]
        claimed = [name for format in own for name in getattr(format, attribute)]
        assert len(claimed) == len(set(claimed))


def test_a_format_imports_only_its_own_libraries(tmp_path):
    script = f"""
import sys, molbatch as mb
loaded = lambda: {{"h5py", "rdkit", "pyarrow.parquet", "ase.io", "numba"}} & set(sys.modules)
mb.write({str(tmp_path / "b.xyz")!r}, {{"atoms": {{"numbers": [1], "positions": [[0., 0, 0]]}}}})
assert not loaded(), loaded()
mb.read({str(saved(tmp_path, frame()))!r})
assert loaded() == {{"numba"}}, loaded()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_kind_of_input_is_written_and_converted_alike(tmp_path):
    atoms = structures(3)
    lazy = mb.stack(atoms)
    mb.write(tmp_path / "expected.xyz", lazy)
    for x in (atoms, list(lazy), mb.pack(lazy), mb.pad(lazy), mb.Dataset(lazy)):
        mb.write(tmp_path / "a.xyz", x, overwrite=True)
        assert mb.equal(mb.read(tmp_path / "a.xyz"), mb.read(tmp_path / "expected.xyz"))
        assert mb.to_ase(x) == atoms and len(mb.to_rdkit(x)) == 3
    assert mb.to_ase(atoms[0]) == mb.to_ase(lazy[0]) == atoms[0]


@pytest.mark.filterwarnings("ignore::molbatch.MolbatchWarning")
def test_the_names_in_a_manifest_stay_as_released(tmp_path):
    mb.convert(saved(tmp_path, frame() + "3\n"), tmp_path / "a.store", on_error="skip")
    manifest = json.loads((tmp_path / "a.store" / "_manifest.json").read_text())
    report = manifest["history"][0]["report"]
    assert list(manifest["parts"][0]) == ["file", "molecules", "bytes", "xxh128"]
    assert list(report["skipped"][0]) == ["file", "record", "line", "reason"]
    assert " ".join(report) == "molecules labels units skipped left_out renamed cautions notes"


def test_the_text_by_which_a_conversion_resumes_stays_as_released():
    path = Path("a.xyz")
    assert repr(Piece((path,), Span(0, 9, 1, 2), True)) == (
        f"Piece(paths=({path!r},), span=Span(start=0, stop=9, lines=1, records=2), alone=True)"
    )
