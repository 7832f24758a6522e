"""The counts that docs/gpu.md gives for the default model, by the benchmark's own methods."""

import importlib
from pathlib import Path

import pytest
from stand_in import stand_in


@pytest.fixture
def launches(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("launches")


def test_a_training_step_takes_few_launches_and_no_reads(launches):
    with stand_in() as gpu:
        count, reads = launches.count_training(gpu, 1, 2)
    assert 0 < count <= 400 and reads == 0


def test_a_step_of_dynamics_takes_few_launches_and_a_pair_little_memory(launches):
    with stand_in() as gpu:
        model = launches.train(gpu, 1)[0]
        assert 0 < launches.count_dynamics(gpu, model, 2, 6)[0] <= 200
        assert 0 < launches.measure_memory(gpu, model, training=False) <= 6000
        assert 0 < launches.measure_memory(gpu, model, training=True) <= 12_000
