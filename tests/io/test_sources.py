import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zipfile

import pytest
import torch
from io_support import embedded, frame, labelled, packed, reported, saved, sdf_text

import molbatch as mb
from molbatch.io import streams
from molbatch.io.formats import smiles
from molbatch.io.formats.xyz import blocks
from molbatch.io.read import plan_pieces, read_chunks, read_piece
from molbatch.io.report import ReadReport
from molbatch.options import ReadOptions
from molbatch.ragged import join

FILES = {f"set/frame_{n}.xyz": labelled(float(n)) for n in (1, 2, 10)}


def archive(folder, name, files):
    if name.endswith(".zip"):
        with zipfile.ZipFile(folder / name, "w", zipfile.ZIP_DEFLATED) as out:
            for member, text in files.items():
                out.writestr(member, text)
        return folder / name
    with tarfile.open(folder / name, "w:" + name.partition(".tar.")[2]) as out:
        for member, text in files.items():
            info = tarfile.TarInfo(member)
            info.size = len(text)
            out.addfile(info, io.BytesIO(text.encode()))
    return folder / name


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_files_are_whole_or_refused(tmp_path, suffix, module):
    data = module.compress("".join(FILES.values()).encode())
    assert packed(saved(tmp_path, data, f"a.xyz.{suffix}"))["energy"].tolist() == [1, 2, 10]
    with pytest.raises(mb.MolbatchError, match="cut off"):
        mb.read(saved(tmp_path, data[:-6], f"a.xyz.{suffix}"), on_error="skip")


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tar.xz", "a.zip"])
def test_archives(tmp_path, name):
    others = {"README.md": "hello", "set/._frame_1.xyz": "junk", "set/run.log": "x"}
    path = archive(tmp_path, name, FILES | others)
    batch, report = reported(path)
    assert batch["energy"].tolist() == [1, 2, 10]
    assert list(report.left_out) == ["*.log"]
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(mb.MolbatchError, match=r"set/frame_2.xyz, record 2, line 5"):
        mb.read(archive(tmp_path, name, FILES | {"set/frame_2.xyz": frame() + "3\n"}))


@pytest.mark.parametrize("end", [1024, 1100, 1560, 2048])
def test_a_tar_cut_anywhere_is_refused(tmp_path, end):
    data = archive(tmp_path, "a.tar", FILES).read_bytes()
    with pytest.raises(mb.MolbatchError, match="cut off"):
        mb.read(saved(tmp_path, data[:end], "cut.tar"), on_error="skip")


def test_labels_beside_an_sdf_in_an_archive(tmp_path):
    files = {"m.sdf": sdf_text(embedded("C"), embedded("O")), "m.sdf.csv": "gap\n1.5\n2.5\n"}
    assert packed(archive(tmp_path, "a.tar.gz", files))["gap"].tolist() == [1.5, 2.5]


def test_unpacking_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "FREELY_UNPACKED_BYTES", 1000)
    text = frame() * 30_000
    for path in (
        saved(tmp_path, bz2.compress(text.encode()), "a.xyz.bz2"),
        archive(tmp_path, "a.zip", {"a.xyz": text}),
        archive(tmp_path, "a.tar.bz2", {"a.xyz": text}),
    ):
        with pytest.raises(mb.MolbatchError, match="limit"):
            mb.read(path)


def test_folders_globs_and_lists(tmp_path):
    (tmp_path / "set").mkdir()
    paths = [saved(tmp_path, text, name) for name, text in FILES.items()]
    for source in (tmp_path, str(tmp_path / "**" / "*.xyz"), paths):
        assert packed(source)["energy"].tolist() == [1, 2, 10]
    with pytest.raises(mb.MolbatchError, match="no file or folder"):
        mb.read(tmp_path / "*.sdf")


def test_a_damaged_file_among_others_can_be_skipped(tmp_path):
    paths = [saved(tmp_path, "junk", "a.npz"), saved(tmp_path, labelled(1.0))]
    with pytest.raises(mb.MolbatchError, match=r"a\.npz"):
        mb.read(paths)
    batch, report = reported(paths, on_error="skip")
    assert len(batch) == 1 and report.skipped[0]["file"] == str(paths[0])


def drifting(n):
    """Keys whose type, shape or presence changes late in the file."""
    late = n >= 90
    keys = f"x={1.5 if late else n} tag={'abc' if late else '1.50'} energy={n}"
    keys += f' levels="{" ".join(["1"] * (3 if late else 2))}" gap={"N/A" if n < 30 else 2.5}'
    return frame(keys + (" rare=T" if n == 95 else "")) + ("oops\n" if n == 50 else "")


@pytest.mark.filterwarnings("ignore::molbatch.MolbatchWarning")
def test_chunks_and_pieces_change_nothing(tmp_path, monkeypatch):
    path = saved(tmp_path, "".join(map(drifting, range(100))) + "\n" * 70_000)
    whole, report = reported(path, on_error="skip")
    assert whole["tag"][0] == "1.50" and whole["x"].dtype == torch.float64
    assert whole.present("gap").sum() == 70 and whole.counts("levels")[-1] == 3
    assert [(bad["record"], bad["line"]) for bad in report.skipped] == [(52, 205)]
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 700)
    monkeypatch.setattr(blocks, "SPAN_BYTES", 2000)
    options, piecewise = ReadOptions(on_error="skip"), ReadReport()
    pieces = pickle.loads(pickle.dumps(plan_pieces(path, options)))
    assert len(pieces) > 2
    by_piece = [chunk for piece in pieces for chunk in read_piece(piece, options, piecewise)]
    for chunks in (list(read_chunks(path, options)), by_piece):
        assert len(chunks) > 5 and mb.equal(join(chunks), whole)
        for chunk in chunks:
            assert all(v.dtype == whole.fields[key].dtype for key, v in chunk.fields.items())
    assert piecewise.skipped == report.skipped and piecewise.labels == report.labels


def test_the_order_of_files_changes_nothing(tmp_path):
    one = saved(tmp_path, frame("id=1 REF_energy=1 spin=2"), "a.xyz.txt")
    other = saved(tmp_path, gzip.compress(frame("id=x energy=2 spin=0").encode()), "b.xyz.gz")
    assert mb.equal(packed([one, other]), packed([other, one])[[1, 0]])
    assert packed([one, other])["id"] == ["1", "x"]


def test_pieces_of_a_table_give_the_same_conformers(tmp_path, monkeypatch):
    monkeypatch.setattr(smiles, "_SPAN_ROWS", 2)
    path = saved(tmp_path, "smiles,y\nCCO,1\nCC,2\nCCN,3\nCO,4.5\nCF,5\n" + "\n" * 200, "a.csv")
    options = ReadOptions(conformers=2)
    pieces = plan_pieces(path, options)
    assert len(pieces) == 3
    chunks = [chunk for piece in pieces for chunk in read_piece(piece, options)]
    assert mb.equal(join(chunks), packed(path, conformers=2))
    assert chunks[0]["y"].dtype == torch.float64
