"""Runs the Python and the molbatch commands that the README and the docs show."""

import re
import shlex
import shutil
from pathlib import Path

import ase.build
import ase.io
import pytest
from ase.calculators.emt import EMT
from typer.testing import CliRunner

import molbatch as mb
from molbatch.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
NAMES = ["H2O", "NH3", "CH4", "CH3OH", "HCN", "H2CO", "C2H4", "CH3CN", "CO2", "HCOOH"]


def examples(page):
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            yield language, code
        else:
            lines = code.replace("\\\n", " ").splitlines()
            yield from ((language, line) for line in lines if line.startswith("molbatch "))


def labelled(seed):
    atoms = ase.build.molecule(NAMES[seed % len(NAMES)])
    atoms.rattle(0.03, seed=seed)
    atoms.calc = EMT()
    atoms.get_forces()
    del atoms.calc.results["energies"], atoms.calc.results["free_energy"]
    return atoms


@pytest.fixture(scope="module")
def sample_files(tmp_path_factory):
    folder, run = tmp_path_factory.mktemp("samples"), tmp_path_factory.mktemp("run")
    ase.io.write(folder / "train.xyz", [labelled(seed) for seed in range(40)])
    ase.io.write(folder / "test.xyz", [labelled(seed) for seed in range(40, 50)])
    table = "name,smiles,logp\nethanol,CCO,-0.31\nmethylamine,CN,-0.57\nacetone,CC(C)=O,-0.24\n"
    (folder / "molecules.csv").write_text(table)
    model = mb.nn.PaiNN(elements=[1, 6, 7, 8], features=8, layers=1)
    mb.train(folder / "train.xyz", out=run, model=model, epochs=3)
    shutil.copy(run / "model.safetensors", folder)
    return folder


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name
)
def test_examples_run(page, sample_files, tmp_path, monkeypatch):
    shutil.copytree(sample_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, str(page), "exec"), namespace)
        else:
            arguments = shlex.split(code, comments=True)[1:]
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert result.exit_code == 0, f"{code}\n{result.output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_lists_exactly_the_public_names():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"`mb\.((?:nn\.|viz\.|engines\.)?\w+)", text)) - {"NAME"}
    folders = "nn", "viz", "engines"
    inner = {f"{name}.{item}" for name in folders for item in getattr(mb, name).__all__}
    aliases = {*folders, "nn.load_model", "nn.predict", "nn.embed"}
    assert listed == ({*mb.__all__} | inner) - aliases
