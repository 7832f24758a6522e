"""Histograms of a field, and atoms coloured by one."""

import json
import re

import numpy as np
import pytest
import torch
from loading_support import HESSIAN, IJ, linked
from matplotlib import colormaps
from matplotlib.colors import to_hex
from viz_support import AWKWARD, Page, named

import molbatch as mb
from molbatch.viz import histograms

layouts = pytest.mark.parametrize("hold", [mb.stack, mb.densify, mb.pad, mb.pack, mb.Dataset])


def bars(figure):
    """Return the height of each bar that is not empty, by its middle."""
    [drawn] = figure.axes[0].containers
    return {round(bar.get_center()[0], 6): bar.get_height() for bar in drawn if bar.get_height()}


def text_bars(figure):
    [axes] = figure.axes
    names = [label.get_text() for label in axes.get_yticklabels()]
    return dict(zip(names, (bar.get_width() for bar in axes.containers[0]), strict=True))


@layouts
def test_absent_labels_are_counted_and_not_drawn(hold):
    lazy = named("H2O", "CH4", "CO", "CO")
    for n, label in ((0, 1), (2, 1), (3, 3)):
        lazy[n]["label"] = torch.tensor(label)
    figure = mb.viz.histogram(hold(lazy), "label")
    assert bars(figure) == {1: 2, 3: 1}
    assert figure.axes[0].get_title() == "3 values; absent from 1 molecule"
    assert bars(mb.viz.histogram(hold(lazy), "numbers")) == {1: 6, 6: 3, 8: 3}


@layouts
def test_matrices_and_indices(hold):
    batch = linked()
    assert sum(bars(mb.viz.histogram(hold(batch), HESSIAN)).values()) == batch[HESSIAN].numel()
    assert max(bars(mb.viz.histogram(hold(batch), IJ))) == batch.counts("pairs").max() - 1
    assert Page(mb.show(hold(batch), "still")).images


def test_vectors_have_a_curve_for_each_component_and_a_unit():
    data = mb.Dataset(named("H2O", "CH4"))
    forces = torch.randn(8, 3, dtype=torch.float64)
    forces[0, 0] = torch.inf
    batch = mb.pack(data).set(("atoms", "forces"), forces)
    batch.meta = type(batch.meta)(units={("atoms", "forces"): "$eV/Å"})
    for x in (batch, mb.stack(batch)):
        figure = mb.viz.histogram(x, ("atoms", "forces"), bins=7)
        [axes] = figure.axes
        for curve, values in zip(axes.patches, forces.T.numpy(), strict=True):
            heights, edges, _ = curve.get_data()
            assert heights.tolist() == np.histogram(values[np.isfinite(values)], edges)[0].tolist()
        assert axes.get_xlabel() == "forces ($eV/Å)" and figure._repr_png_()
        assert axes.get_title() == "23 values; 1 not finite"


def test_a_large_dataset_is_read_in_chunks_and_common_text_is_counted_exactly(monkeypatch):
    names = [f"rare {n}" if n % 3 else AWKWARD[n % 2 + 1] for n in range(30_000)]
    data = mb.Dataset(mb.pack(named("CO"))[[0] * len(names)].set("name", names))
    gather, asked = type(data._source).gather, []
    monkeypatch.setattr(histograms, "_MOST_CANDIDATES", 50)
    monkeypatch.setattr(
        type(data._source), "gather", lambda s, at, k: asked.append(len(at)) or gather(s, at, k)
    )
    figure = mb.viz.histogram(data, "name")
    found = text_bars(figure)
    assert found[AWKWARD[1]] == found[AWKWARD[2]] == 5000 and max(asked) < 10_000
    assert figure.axes[0].get_title() == "30,000 values; 19,982 others not drawn"
    assert figure._repr_png_()


def test_booleans_constants_splits_and_filler():
    batch = mb.pack(named("H2O", "CH4", "CO")).set("ok", [True, False, True])
    batch["energy"] = torch.full((3,), -1e5, dtype=torch.float64)
    assert text_bars(mb.viz.histogram(batch, "ok")) == {"True": 2, "False": 1}
    assert list(bars(mb.viz.histogram(batch, "energy")).values()) == [3]
    [axes] = mb.viz.histogram({"a": batch[:1], "b": batch}, "numbers").axes
    assert [sum(bar.get_height() for bar in one) for one in axes.containers] == pytest.approx(
        [1, 1]
    )
    (filled,) = mb.Loader(batch, 5, fixed_shapes=True)
    assert bars(mb.viz.histogram(filled, "numbers")) == {1: 6, 6: 2, 8: 2}


def test_molecules_without_a_level_are_not_sizes_of_zero():
    figure = mb.viz.size_distribution(linked(), "matrices")
    assert 0 not in bars(figure) and "1 without matrices" in figure.axes[0].get_title()


def charged():
    lazy = named("H2O", "CO", "H2")
    lazy[0]["atoms", "q"] = torch.tensor([-0.8, 0.4, torch.nan])
    lazy[1]["atoms", "q"] = torch.tensor([0.4, 0.0])
    return lazy


def fills(page):
    return [sorted(ball["fill"] for ball in balls) for balls in page.shapes("circle")]


@layouts
def test_one_scale_serves_the_gallery(hold):
    page = Page(mb.show(hold(charged()), "still", color_by="q"))
    low, middle, high = (to_hex(colormaps["coolwarm"](at)) for at in (0.0, 0.5, 0.75))
    assert fills(page) == [sorted([low, high, "#000000"]), sorted([high, middle]), ["#777777"] * 2]
    assert re.search(r"Colour: q +-0.8 +0.8 +not finite +absent", "".join(page.lines))


def test_the_3d_view_has_the_same_colours():
    pytest.importorskip("py3Dmol")
    page = Page(mb.show(charged(), color_by=("atoms", "q")))
    styles = [
        json.loads(f"[{found}]") for found in re.findall(r"setStyle\((.*)\);", page.scripts[1])
    ]
    colors = {n: style["sphere"]["color"] for atoms, style in styles for n in atoms["index"]}
    assert colors == {n: to_hex(colormaps["coolwarm"](at)) for n, at in enumerate([0.75, 0.5])}


def test_classes_stay_text_and_vectors_count_by_length():
    batch = mb.pack(named("CO", "H2")).set(("atoms", AWKWARD[0]), [*AWKWARD[:3], AWKWARD[0]])
    page = Page(mb.show(batch, "still", color_by=AWKWARD[0]))
    assert not page.scripts and all(map(page.says, AWKWARD[:3]))
    assert len(set(fills(page)[0]) & set(fills(page)[1])) == 1
    batch["atoms", "v"] = torch.tensor([[3.0, 4, 0], [0, 0, 5], [1, 0, 0], [0, -1, 0]])
    page = Page(mb.show(batch, "still", color_by="v"))
    assert page.says("length of v") and [len(set(one)) for one in fills(page)] == [1, 1]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: mb.viz.histogram(x, "nam"), "Did you mean 'name'"),
        (lambda x: mb.viz.histogram(x[:0], "name"), "no molecules"),
        (lambda x: mb.viz.histogram(mb.pack(x)[2:], "q"), "no molecule has values"),
        (lambda x: mb.viz.histogram(x, "q", bins=0), "bins"),
        (lambda x: mb.show(x, color_by="name"), "labels="),
        (lambda x: mb.show(x, color_by="qq"), "no field"),
        (lambda x: mb.show(x, color_by=torch.ones(7)), 'color_by="mine"'),
        (lambda x: mb.show(x, "2d", color_by="q"), '"still"'),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(mb.MolbatchError, match=message):
        mistake(charged())
