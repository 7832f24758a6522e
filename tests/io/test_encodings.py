"""Text in the encodings that people save it in."""

import codecs
import gzip

import pytest
from io_support import embedded, frame, packed, reported, saved, sdf_text

import molbatch as mb
from molbatch.io.streams import Entry

NAME = "café 5 µM ±2 °C"
TEXTS = {
    "a.csv": f"name,smiles\n{NAME},CCO\n",
    "a.xyz": frame(f'name="{NAME}" energy=1.5'),
    "a.sdf": sdf_text(embedded("O", _Name=NAME)),
}


@pytest.mark.parametrize("file", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_usual_encodings_need_no_option(tmp_path, file, encoding):
    batch, report = reported(saved(tmp_path, TEXTS[file].encode(encoding), file), conformers=0)
    assert batch["name"] == [NAME]
    assert (f"{file} is not UTF-8" in str(report.lines())) == (not encoding.startswith("utf-8"))
    assert bool(report.cautions) == (encoding == "cp1252")


@pytest.mark.parametrize(
    ("name", "encoding"), [("этанол", "cp1251"), ("エタノール", "shift_jis"), ("é", "utf-16-be")]
)
def test_the_option_settles_the_encoding(tmp_path, name, encoding):
    text = f"name,smiles\n{name},CCO\n"
    path = saved(tmp_path, gzip.compress(text.encode(encoding)), "a.csv.gz")
    marked = saved(tmp_path, text.encode("utf-8-sig"), "b.csv")
    batch, report = reported([path, marked], encoding=encoding, conformers=0)
    assert batch["name"] == [name, name] and not report.cautions
    if encoding != "utf-16-be":
        with pytest.warns(mb.MolbatchWarning, match=r"a\.csv\.gz is not UTF-8.*encoding="):
            mb.read(path, conformers=0)


def test_a_wrong_or_needless_encoding_is_named(tmp_path):
    path = saved(tmp_path, TEXTS["a.csv"].encode("cp1252"), "a.csv")
    for encoding, message in (("utf-8", "not utf-8 text"), ("cp99", "no enc"), ("zip", "no enc")):
        with pytest.raises(mb.MolbatchError, match=message):
            mb.read(path, encoding=encoding)
    mb.write(tmp_path / "a.parquet", packed(path, conformers=0))
    assert "encoding=" in reported(tmp_path / "a.parquet", encoding="cp1251")[1].cautions[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "gb18030"])
def test_no_block_ends_inside_a_character(tmp_path, encoding):
    text = "".join(f"{'x' * n}é水🧪\n" for n in range(70))
    mark = {"utf-16-le": codecs.BOM_UTF16_LE, "utf-16-be": codecs.BOM_UTF16_BE}.get(encoding, b"")
    entry = Entry.of(saved(tmp_path, mark + text.encode(encoding)))
    entry.encoding = "gb18030" if encoding == "gb18030" else None
    for size in range(5, 60, 4):
        assert b"".join(entry.blocks(size)).decode() == text


def test_an_accent_may_come_late_in_a_large_file(tmp_path):
    text = "name,smiles,pad\n" + f"a,C,{'x' * 100_000}\n" * 11 + "é,O,x\n"
    batch, report = reported(saved(tmp_path, text.encode("cp1252"), "a.csv"), conformers=0)
    assert batch["name"][-1] == "é" and "cp1252" in report.cautions[0]


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("file", TEXTS)
def test_each_line_keeps_its_own_encoding(tmp_path, file, mark):
    again = TEXTS[file].removeprefix("name,smiles\n").replace("café", "Á€")
    data = mark + TEXTS[file].encode() + again.encode("cp1252") + again.encode()
    batch, report = reported(saved(tmp_path, data, file), conformers=0)
    assert batch["name"] == [NAME, *[NAME.replace("café", "Á€")] * 2]
    assert "is not UTF-8" in report.cautions[0]
