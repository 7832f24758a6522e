import dataclasses
import inspect
import subprocess
import sys
import typing

import pytest
from typer.testing import CliRunner

import molbatch as mb
from molbatch import options
from molbatch.cli import app
from molbatch.learning.settings import LearnOptions

# The name of each command, of its twin in Python, and the options that they share.
TWINS = [
    ("convert", "convert", options.ConvertOptions),
    ("evaluate", "evaluate", options.EvaluateOptions),
    ("inspect", "inspect", options.InspectOptions),
    ("learn", "learn", LearnOptions),
    ("md", "dynamics", options.DynamicsOptions),
    ("predict", "predict", options.PredictOptions),
    ("relax", "relax", options.RelaxOptions),
]
# The parameters that a command sets itself, or does not offer.
PYTHON_ONLY = {"progress", "trajectory", "stress", "layout", "cutoff", "targets", "hold", "out"}
# The flags of `molbatch predict` that are not in its dataclass.
OF_PREDICT = {"fidelity": None, "overwrite": False, "workers": 1, "scheduler": None}


def test_help_imports_nothing_heavy():
    heavy = "{'torch', 'numpy', 'ase', 'rdkit', 'numba', 'matplotlib'}"
    code = f"import sys, molbatch.cli; sys.exit(sorted({heavy} & set(sys.modules)) or 0)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("command", ["predict", "relax", "md"])
@pytest.mark.parametrize("source", ["frames.xyz", "*.xyz"])
def test_a_source_is_never_its_own_destination(command, source, tmp_path):
    frames = tmp_path / "frames.xyz"
    frames.write_text("1\n\nH 0 0 0\n")
    arguments = [command, "model.safetensors", str(tmp_path / source), str(frames), "--overwrite"]
    with pytest.raises(mb.MolbatchError, match="is the source itself"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert frames.read_text() == "1\n\nH 0 0 0\n"


@pytest.mark.parametrize(("command", "name", "declared"), TWINS)
def test_a_command_and_its_twin_share_their_options_and_defaults(command, name, declared):
    parameters = inspect.signature(getattr(mb, name)).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    assert {key: value for key, value in defaults.items() if key not in PYTHON_ONLY} == {
        field.name: None if field.metadata.get("inherited") else field.default
        for field in dataclasses.fields(declared)
    } | (OF_PREDICT if command == "predict" else {})
    words = CliRunner().invoke(app, [command, "--help"]).output.split()
    assert all(
        f"--{field.name.replace('_', '-')}" in words for field in dataclasses.fields(declared)
    )


def test_the_demo_gets_each_of_its_options(monkeypatch):
    from molbatch.training import demo

    signature, calls = inspect.signature(demo.run_demo), []
    monkeypatch.setattr(demo, "run_demo", lambda *a, **k: calls.append(signature.bind(*a, **k)))
    CliRunner().invoke(app, ["demo", "--overwrite"], catch_exceptions=False)
    assert calls[0].arguments.items() >= {"out": None, "minutes": 1.5, "overwrite": True}.items()


@pytest.mark.parametrize("name", ["relax", "dynamics", "vibrations"])
def test_overloads_show_the_keywords_that_the_function_takes(name):
    function = getattr(mb, name)
    hints, parameters = typing.get_type_hints(function), inspect.signature(function).parameters
    keywords = {key: hints[key] for key, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
    assert typing.get_overloads(function)
    for overload in typing.get_overloads(function):
        *positional, rest = inspect.signature(overload).parameters
        assert positional == [key for key in parameters if key not in keywords]
        [shown] = typing.get_args(typing.get_type_hints(overload)[rest])
        assert typing.get_type_hints(shown) == keywords


def test_the_typed_reading_keywords_are_the_reading_options():
    hints = typing.get_type_hints(options.ReadOptions)
    assert typing.get_type_hints(options.ReadKeywords) == {k: v | None for k, v in hints.items()}
