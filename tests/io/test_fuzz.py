"""Every input gives a result or a MolbatchError. MOLBATCH_FUZZ multiplies the rounds."""

import os
import random
import tarfile

import numpy as np
import pytest
from hypothesis import given, strategies as st
from io_support import CUBE, embedded, frame, labelled, packed, reported, saved, sdf_text
from rdkit import Chem

import molbatch as mb
from molbatch.io.formats.xyz import blocks
from molbatch.io.formats.xyz.scanning import read_words

ROUNDS = 120 * int(os.environ.get("MOLBATCH_FUZZ", "1"))
SPLINTERS = [
    *(bytes([byte]) for byte in b"\n\r\t \"'=:,;.-+\\[]{}0919eDTF\x00\xff\x0c\x1f"),
    b"\n\n", b"\n2\n", b"\n0\n", b"nan", b"1e999", b"9" * 30, b"_JSON ", b"\xef\xbb\xbf",
    b" energy=", b" pbc=", b" Lattice=", b" atoms=1 ", b" units=", b" cell=1 ", b" name=",
    b" charge=x ", b' forces="1 2 3" ', b" dipole=", b" spin=", b" Properties",
    b"\xc2\xa0", b"$$$$\n",
]  # fmt: skip
QM9 = (
    frame("gdb 1\t" + "1.5\t" * 15, ["C 0 0 1.5*^-6 0.1", "O 0 0 1.1 -0.1"]) + "1. 2.\nC\tC\nI\tI\n"
)
MOL2 = (
    "@<TRIPOS>MOLECULE\nw\n3 2\nSMALL\nUSER\n\n@<TRIPOS>ATOM\n1 O 0 0 0 O.3 1 W -0.8\n"
    "2 H 1 0 0 H 1 W 0.4\n3 H 0 1 0 H 1 W 0.4\n@<TRIPOS>BOND\n1 1 2 1\n2 1 3 1\n"
)


def sample(folder, name):
    path = folder / name
    if name in ("written.xyz", "written.sdf"):
        mb.write(
            path,
            [
                embedded("C=O", gap=1.5),
                {"atoms": {"numbers": [1], "positions": [[0.0, 0, 1]], "forces": [[0.0, 1, 0]]}},
            ],
        )
    elif name == "a.npz":
        np.savez(path, R=np.ones((2, 2, 3)), z=[1, 1], E=[1.0, 2.0], name="h2")
    elif name == "a.tar":
        with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as out:
            out.add(saved(folder, labelled(1.0)), "a.xyz")
        return path.read_bytes()[:1600]
    else:
        crystal = frame(f'{CUBE} stress="1 2 3 4 5 6" a=[1,2] b="x y" pbc="T T F" dipole="0 0 1"')
        columns = frame("Properties=Z:I:1:pos:R:3:move_mask:L:1:tag:S:2:n:I:1", ["1 0 0 0 T a b 3"])
        cell = "CRYST1   20.000   21.000   22.000  90.00  90.00  90.00 P 1\n"
        return {
            "extended.xyz": labelled(1.5) + crystal + columns,
            "plain.xyz": frame("-1.5") + QM9 * 2 + frame("energy: -1.5 gnorm: 0.1") + frame("7"),
            "a.sdf": sdf_text(embedded("C=O", gap=1.5), embedded("O", _Name="w")),
            "a.mol2": MOL2 * 2,
            "a.pdb": cell + Chem.MolToPDBBlock(embedded("C=O")),
            "a.csv": 'title\nname;smiles;y\n"a;b";CO;1,5\nc;O;\n',
            "a.smi": "CO one\t1.5\nO two\t2\n",
        }[name].encode()
    return path.read_bytes()


def mutated(data, rng):
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        data = rng.choice(
            [
                data[:at] + rng.choice(SPLINTERS) + data[at:],
                data[:at] + rng.choice(SPLINTERS) + data[at + 1 :],
                data[:at] + data[at + rng.choice([1, 2, 9, 40]) :],
                data[:at] + data[other : other + rng.choice([3, 30])] + data[at:],
                data[:at] if rng.random() < 0.3 else data[:at] + rng.randbytes(1) + data[at + 1 :],
            ]
        )
    return data


NAMES = "extended.xyz plain.xyz written.xyz written.sdf a.sdf a.mol2 a.pdb a.csv a.smi a.npz a.tar"


@pytest.mark.parametrize("name", NAMES.split())
def test_damaged_files_give_a_result_or_a_clear_error(tmp_path, name):
    data, rng = sample(tmp_path, name), random.Random(name)
    assert len(packed(saved(tmp_path, data, name), energy_unit="eV"))
    for round in range(ROUNDS):
        path = saved(tmp_path, damaged := mutated(data, rng), name)
        try:
            batch = packed(
                path, on_error=("raise", "skip")[round % 2], energy_unit="eV", conformers=0
            )
            assert len(mb.unbind(batch)) == len(batch)
        except mb.MolbatchError:
            pass
        except Exception as error:
            error.add_note(repr(damaged))
            raise


def test_damaged_xyz_reads_alike_in_blocks_of_any_size(tmp_path, monkeypatch):
    data, rng = sample(tmp_path, "extended.xyz") + sample(tmp_path, "plain.xyz"), random.Random(0)

    def outcome(path, block_bytes):
        monkeypatch.setattr(blocks, "BLOCK_BYTES", block_bytes)
        try:
            return reported(path, on_error="skip", energy_unit="eV")
        except mb.MolbatchError:
            return None, None

    monkeypatch.setattr("molbatch.io.read._SMALL_BYTES", 0)
    for _ in range(ROUNDS // 4):
        path = saved(tmp_path, damaged := mutated(data, rng))
        (whole, report), (cut, cut_report) = outcome(path, 1 << 20), outcome(path, 90)
        assert (whole is None) == (cut is None), damaged
        if whole is not None:
            assert mb.equal(whole, cut) and report.skipped == cut_report.skipped, damaged


def parsed(words):
    text = np.frombuffer(" ".join(words).encode() + b"\n", np.uint8)
    return read_words(text, np.array([0]), np.array([len(text) - 1]))[1]


def test_the_kernel_rounds_as_python_does():
    rng = np.random.default_rng(0)
    values = rng.normal(size=20_000) * 10.0 ** rng.integers(-25, 25, 20_000)
    words = [form % x for x in values.tolist() for form in ("%r", "%.8f", "%.17e", "%.22e")]
    # Halfway between two floats, and a hair to either side.
    words += [f"{2**53 + 2 * n + 1}{tail}" for n in range(50) for tail in (".0", ".0000000001")]
    found, exact = parsed(words), np.array(list(map(float, words)))
    decided = ~np.isnan(found)
    assert np.array_equal(found[decided], exact[decided]) and decided.mean() > 0.95


@given(st.lists(st.floats(allow_nan=False), min_size=3, max_size=3))
def test_any_float_is_read_exactly(tmp_path_factory, xyz):
    path = saved(
        tmp_path_factory.getbasetemp(), frame(f"x={xyz[0]!r}", ["H {} {} {}".format(*xyz)])
    )
    batch = packed(path)
    assert batch["atoms", "positions"].tolist() == [xyz] and batch["x"].item() == xyz[0]
