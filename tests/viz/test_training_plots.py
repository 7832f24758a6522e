import io
import json

import numpy as np
import pytest
from training_support import partly_labelled, tiny_model

import molbatch as mb


def test_parity_plot_draws_the_values_and_keeps_text_as_text():
    name = r"cost $\nonsense{$"
    figure = mb.viz.parity_plot({name: ([1, 2], [1.5, 4])}, {name: "$^$"}, {name: "$_$"})
    figure.savefig(io.BytesIO())  # As mathtext, each of these would fail to parse.
    (axes,) = figure.axes
    np.testing.assert_array_equal(axes.lines[0].get_xydata(), [[1, 1.5], [2, 4]])
    assert axes.get_xlim() == axes.get_ylim()
    assert axes.get_title() == name
    assert figure.canvas.manager is None


def test_parity_plot_of_predictions_shows_the_labelled_rows():
    molecules = partly_labelled()
    predicted = mb.predict(tiny_model(), mb.stack(molecules))
    panels = {axes.get_title(): axes for axes in mb.viz.parity_plot(predicted).axes}
    assert set(panels) == {"energy", "forces", "stress"}
    held = mb.present(predicted, "energy")
    x, y = panels["energy"].lines[0].get_data()
    assert list(x) == [m["energy"] for m in molecules if "energy" in m]
    np.testing.assert_array_equal(y, mb.pack(predicted)["predicted_energy"][held])
    forces = [m["atoms"]["forces"].ravel() for m in molecules if "forces" in m["atoms"]]
    np.testing.assert_array_equal(panels["forces"].lines[0].get_xdata(), np.concatenate(forces))
    assert panels["forces"].get_xlabel() == "reference (eV/Å)"


def test_learning_curves_have_a_panel_for_each_error(tmp_path):
    history = [
        {
            "step": step,
            "training_loss": 1 / step,
            "validation_loss": 2 / step,
            "validation": {"forces": {"mae": 100 / step, "rmse": 150 / step, "unit": "meV/Å"}},
        }
        for step in (1, 10)
    ]
    text = "".join(json.dumps(line) + "\n" for line in history)
    (tmp_path / "metrics.jsonl").write_text(text + '{"step": 2')
    figure = mb.viz.learning_curves(tmp_path)
    figure.savefig(io.BytesIO())
    loss, forces = figure.axes
    assert [list(line.get_ydata()) for line in loss.lines] == [[1, 0.1], [2, 0.2]]
    assert [list(line.get_ydata()) for line in forces.lines] == [[150, 15], [100, 10]]
    assert "meV/Å" in forces.get_ylabel()


def test_bad_input_is_refused():
    with pytest.raises(mb.MolbatchError, match="one shape"):
        mb.viz.parity_plot({"energy": ([1, 2], [1])})
    with pytest.raises(mb.MolbatchError, match="nothing to plot"):
        mb.viz.learning_curves([])
