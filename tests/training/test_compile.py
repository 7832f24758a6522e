import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from training_support import frame, frames, history, partly_labelled, tiny_model, train

import molbatch as mb
from molbatch.training import soap
from molbatch.training.compiled_step import CompiledStep

pytestmark = pytest.mark.filterwarnings("error::molbatch.MolbatchWarning")
SETTINGS = {"steps": 6, "batch_size": 4, "dtype": "float64", "validate_every": 3}


@pytest.fixture
def graphs(monkeypatch):
    """Each compiled graph's input shapes. The graphs run as they are, without generated code."""
    shapes, compile_ = [], torch.compile

    def backend(graph, inputs):
        shapes.append([getattr(tensor, "shape", None) for tensor in inputs])
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda f, **options: compile_(f, backend=backend, **options)
    )
    return shapes


def test_a_compiled_run_compiles_once_and_resumes_uncompiled(tmp_path, graphs, monkeypatch):
    data = partly_labelled()[8:]
    settings = {
        **SETTINGS,
        "group_by": "config_type",
        "group_weights": {"bulk": 2},
        "device": "cpu",
    }
    expected = train(data, tmp_path / "eager", **settings)
    assert graphs == []

    step = soap.Soap.step

    def interrupted(self, rate, loss):
        step(self, rate, loss)
        if self.steps == 5:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(soap.Soap, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "compiled", compile=True, **settings)
    found = train(data, tmp_path / "compiled", resume=True, compile=False, device="cpu")
    assert len(graphs) == 1
    assert None not in graphs[0]  # A size that may vary would be an input of its own.
    torch.testing.assert_close(found.state_dict(), expected.state_dict())
    saved = [load_file(tmp_path / run / "checkpoint.safetensors") for run in ("compiled", "eager")]
    torch.testing.assert_close(*saved)


def test_a_run_that_cannot_compile_goes_on_with_the_same_results(tmp_path, monkeypatch):
    def refuse(*_):
        raise RuntimeError("no compiler here")

    monkeypatch.setattr("molbatch.nn.compile.tracing.Graph", refuse)
    settings = {**SETTINGS, "model": "moments", "features": 4, "layers": 1, "cutoff": 3.0}
    expected = train(frames(), tmp_path / "eager", **settings)
    with pytest.warns(mb.MolbatchWarning, match="no compiler here") as notices:
        found = train(frames(), tmp_path / "compiled", compile=True, **settings)
    assert [notice.category for notice in notices].count(mb.MolbatchWarning) == 1
    torch.testing.assert_close(found.state_dict(), expected.state_dict())
    found.train()(mb.pack(frames(2)))  # It would warn again if it were still compiled.


def test_shapes_are_fixed_unless_they_would_be_mostly_filler():
    def fixed(molecules):
        data = mb.Dataset(mb.stack(molecules))
        step = CompiledStep(tiny_model(), lambda **more: mb.Loader(data, 2, cutoff=3.0, **more))
        return step.fixed_shapes

    assert fixed(frames())
    assert not fixed([*frames(), frame(np.random.default_rng(0), 64)])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_compiled_training_on_a_gpu_agrees_with_eager(tmp_path):
    for name, compile_ in (("eager", False), ("compiled", True)):
        train(partly_labelled(), tmp_path / name, compile=compile_, device="cuda", **SETTINGS)
    eager, compiled = (history(tmp_path / n)[-1]["validation_loss"] for n in ("eager", "compiled"))
    assert compiled == pytest.approx(eager, rel=1e-5)
