import dataclasses
import subprocess
import sys
import time
from dataclasses import fields
from pathlib import Path

import pytest
from typer.testing import CliRunner

from molbatch import MolbatchError
from molbatch.cli import app
from molbatch.options import ReadOptions
from molbatch.training.learning_rate import RunLimits, rate_factor
from molbatch.training.settings import (
    TrainKeywords,
    TrainSettings,
    as_toml,
    overlay,
    read_config,
    separate,
)

ROOT = Path(__file__).parents[2]
NAMES = [field.name for field in dataclasses.fields(TrainSettings)]


def test_a_misspelt_setting_gets_a_suggestion(tmp_path):
    with pytest.raises(MolbatchError, match="Did you mean 'learning_rate'"):
        separate({"lerning_rate": 1})
    (tmp_path / "a.toml").write_text('energy_ky = "e"')
    with pytest.raises(MolbatchError, match=r"a\.toml.*Did you mean 'energy_key'"):
        read_config(tmp_path / "a.toml")


@pytest.mark.parametrize(
    "values",
    [
        {"minutes": 0}, {"minutes": float("nan")}, {"minutes": float("inf")}, {"steps": 1.5},
        {"steps": True}, {"seed": -1}, {"averaging": 1}, {"zbl": "yes"}, {"loss": "l3"},
        {"epochs": "5"}, {"target_weights": ["gap"]}, {"target_weights": {"gap": -1}},
        {"batch_size": 2, "max_atoms": 9}, {"group_weights": {"a": 1}},
    ],
)  # fmt: skip
def test_bad_values_are_refused_by_name(values):
    with pytest.raises(MolbatchError, match=next(iter(values))):
        TrainSettings.of(values)


def test_toml_and_flags_give_the_same_settings(tmp_path):
    odd = 'a "b" = é\\'
    flags = {"group_by": "kind", "group_weights": [f"{odd}=2"], "targets": ["gap:mean"]}
    settings = TrainSettings.of({**flags, "learning_rate": 1e-5})
    assert settings.group_weights == {odd: 2}
    (tmp_path / "a.toml").write_text(as_toml(vars(settings)), encoding="utf-8")
    assert TrainSettings.of(read_config(tmp_path / "a.toml")) == settings


def test_a_flag_displaces_its_alternative_in_a_file():
    merged = overlay({"batch_size": 4, "seed": 1, "steps": 3}, {"max_atoms": 50, "steps": None})
    assert merged == {"seed": 1, "steps": 3, "max_atoms": 50}


def test_every_setting_has_a_flag_and_is_in_the_manual():
    shown = CliRunner().invoke(app, ["train", "--help"]).output
    manual = (ROOT / "docs/training.md").read_text(encoding="utf-8")
    assert [name for name in NAMES if f"--{name.replace('_', '-')} " not in shown] == []
    assert [name for name in NAMES if f"`{name}`" not in manual] == []


def test_the_recipes_are_valid():
    recipes = list(ROOT.glob("models/*.toml"))
    assert recipes and all(read_config(recipe).get("minutes", 0) <= 10 for recipe in recipes)


def test_settings_import_no_torch():
    code = "import sys, molbatch.training.settings; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_schedule_follows_the_nearest_limit(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 100.0)
    limits = RunLimits(steps=100, epochs=10, deadline=135.0, reserve=5.0)
    assert limits.progress(50, 1, 10) == 0.5
    assert limits.progress(5, 7, 10) == 0.7
    assert limits.progress(5, 1, 10) == 0.25
    assert RunLimits(deadline=99.0).progress(1, 0, 1) == 1
    assert 0 < rate_factor(0, 0) < 0.1
    assert (rate_factor(0.5, 500), rate_factor(1, 1000)) == (0.5, 0)


def test_type_checkers_see_every_setting_and_reading_option():
    declared = {field.name for kind in (TrainSettings, ReadOptions) for field in fields(kind)}
    assert TrainKeywords.__optional_keys__ == declared - {"model"}
