"""These plots show how a model does: its learning curves, its errors and its dimer curves."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from numpy.typing import ArrayLike

from molbatch.data.opening import Data, open_molecules
from molbatch.errors import MolbatchError
from molbatch.keys import NUMBERS, POSITIONS
from molbatch.nn import Potential, predict
from molbatch.nn.classes import count_by_threshold, score_class
from molbatch.nn.committee import Committee
from molbatch.nn.elements import as_elements, symbol_of
from molbatch.paths import PathLike, as_path
from molbatch.ragged import Batch
from molbatch.viz.figures import (
    BLUE,
    COLORS,
    GREY,
    ORANGE,
    add_legend,
    axis_label,
    label_axes,
    new_figure,
)

_LINE_STYLES = ("-", "--", ":", "-.")


def learning_curves(run: PathLike | Sequence[Mapping[str, Any]]) -> Figure:
    """Plot the loss and each validation error against the step.

    Args:
        run: A run's folder, its `metrics.jsonl`, or the parsed lines of that file.
    """
    history = _read_history(as_path(run, "A run")) if isinstance(run, str | os.PathLike) else run
    if not history:
        raise MolbatchError("There is nothing to plot: the run has not been validated yet.")
    measured = history[-1]["validation"]
    names = [name for name in measured if f"{name}_per_atom" not in measured]
    # Several classes end with their mean, which stands for them all.
    classes = [name for name in names if "auroc" in measured[name]]
    names = [name for name in names if name not in classes[:-1]]
    figure, (loss_axes, *error_axes) = _new_panels(1 + len(names))
    steps = [line["step"] for line in history]
    style: dict[str, Any] = {"marker": "o", "markersize": 3}
    for part, color in (("training", GREY), ("validation", BLUE)):
        losses = np.array([line[f"{part}_loss"] for line in history], dtype=float)
        loss_axes.plot(steps, losses, color=color, label=part, **style)
    label_axes(loss_axes, "loss", "step", "loss")
    for axes, name in zip(error_axes, names, strict=True):
        errors = [line["validation"][name] for line in history]
        kinds = ("auroc", "average_precision") if name in classes else ("rmse", "mae")
        for kind, color in zip(kinds, (ORANGE, BLUE), strict=True):
            values = np.array([error[kind] for error in errors], dtype=float)
            label = kind.replace("_", " ") if "_" in kind else kind.upper()
            axes.plot(steps, values, color=color, label=label, **style)
        measure = "validation score" if name in classes else "validation error"
        label_axes(
            axes, name.replace("_", " "), "step", axis_label(measure, errors[-1].get("unit", ""))
        )
    for axes in (loss_axes, *error_axes):
        _scale_axes(axes)
        axes.legend(frameon=False)
    return figure


def parity_plot(
    values: Data | dict[str, tuple[ArrayLike, ArrayLike]],
    units: Mapping[str, str] | None = None,
    notes: Mapping[str, str] | None = None,
) -> Figure:
    """Plot predictions against references, with a panel for each quantity.

    Args:
        values: What `mb.predict` gives for labelled molecules. Or a dict that has, for each
            name, the reference values and the predicted ones, of one shape.
        units: The unit of each name's values.
        notes: Text for the corner of each name's panel, such as its errors.
    """
    if not isinstance(values, dict):
        values, own_units, own_notes = _match_predictions(values)
        units, notes = {**own_units, **(units or {})}, {**own_notes, **(notes or {})}
    if not values:
        raise MolbatchError(
            "There is nothing to plot. Give the result of mb.predict for molecules with labels, "
            "or a dict of (references, predictions)."
        )
    figure, panels = _new_panels(len(values))
    for axes, (name, pair) in zip(panels, values.items(), strict=True):
        reference, predicted = (np.asarray(side, dtype=float) for side in pair)
        if reference.shape != predicted.shape or not reference.size:
            raise MolbatchError(
                f"{name!r} needs references and predictions of one shape, and not empty; they "
                f"have {reference.shape} and {predicted.shape}."
            )
        few = reference.size < 500
        axes.plot(
            reference.ravel(), predicted.ravel(), "o", color=BLUE, markeredgewidth=0,
            markersize=4 if few else 2, alpha=0.8 if few else 0.35, rasterized=True,
        )  # fmt: skip
        low, high = min(*axes.get_xlim(), *axes.get_ylim()), max(*axes.get_xlim(), *axes.get_ylim())
        axes.plot([low, high], [low, high], color=GREY, linewidth=0.8, zorder=0)
        axes.set(xlim=(low, high), ylim=(low, high), aspect="equal")
        axes.locator_params(nbins=5)
        axes.ticklabel_format(useOffset=False)
        unit = (units or {}).get(name, "")
        label_axes(axes, name, axis_label("reference", unit), axis_label("predicted", unit))
        note = (notes or {}).get(name, "")
        axes.text(
            0.04, 0.96, note, transform=axes.transAxes, va="top", size=9, parse_math=False,
            bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 2},
        )  # fmt: skip
    return figure


def roc_curves(values: Data | dict[str, tuple[ArrayLike, ArrayLike]]) -> Figure:
    """Plot the true against the false positive rate, with a curve for each class.

    Args:
        values: What `mb.predict` gives for molecules with labels of 0 and 1. Or a dict that has,
            for each name, such labels and the scores of the same rows.
    """
    if not isinstance(values, dict):
        matched = _match_predictions(values)[0].items()
        values = {name: pair for name, pair in matched if np.isin(pair[0], (0, 1)).all()}
    if not values:
        raise MolbatchError(
            "There is nothing to plot. Give the result of mb.predict for molecules with labels of "
            "0 and 1, or a dict of (labels, scores)."
        )
    figure = new_figure(7.0, 4.2)
    axes, names = figure.add_subplot(), []
    for place, (name, pair) in enumerate(values.items()):
        labels, scores = (torch.tensor(np.asarray(side, dtype=float)).flatten() for side in pair)
        if (
            labels.shape != scores.shape
            or not ((labels == 0) | (labels == 1)).all()
            or scores.isnan().any()
        ):
            raise MolbatchError(f"{name!r} needs labels of 0 and 1, and a score for each.")
        true, false = count_by_threshold(labels, scores)
        area = score_class(labels, scores)["auroc"]
        axes.plot(
            false / false[-1], true / true[-1], color=COLORS[place % len(COLORS)],
            linestyle=_LINE_STYLES[place // len(COLORS) % len(_LINE_STYLES)],
        )  # fmt: skip
        names.append(f"{name}: {'one label only' if area is None else f'{area:.3f}'}")
    add_legend(figure, list(axes.lines), names)
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8, zorder=0)
    axes.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.01), aspect="equal")
    label_axes(axes, "ROC curves, with their areas", "false positive rate", "true positive rate")
    return figure


def dimer_curves(
    model: Potential | PathLike,
    pairs: Iterable[Sequence[str | int]] | None = None,
    distances: ArrayLike | None = None,
) -> Figure:
    """Plot the energy and force against the distance between two neutral atoms.

    The energy is relative to the same two atoms far apart, and a positive force pushes them apart.

    Args:
        model: A model, or the path of one.
        pairs: Symbols or atomic numbers, as in `[("H", "H"), (6, 8)]`. By default every pair of
            the model's elements or, if it has more than four, each element with itself.
        distances: In Å. By default from 0.5 to just past the model's cutoff.
    """
    model = Committee(model).members[0]
    if model.cutoff is None:
        raise MolbatchError("Dimer curves are for a model with a cutoff, which this one lacks.")
    chosen = _default_pairs(model) if pairs is None else [_check_pair(pair) for pair in pairs]
    if not chosen:
        raise MolbatchError("There is nothing to plot: give pairs, as in [('H', 'H')].")
    if unknown := sorted({number for pair in chosen for number in pair} - set(model.elements)):
        raise MolbatchError(
            f"The model has no element {symbol_of(unknown[0])}. Choose pairs among "
            f"{', '.join(map(symbol_of, model.elements))}."
        )
    if distances is None:
        distances = np.linspace(min(0.5, model.cutoff / 4), model.cutoff + 0.5, 150)
    r = np.sort(np.asarray(distances, dtype=float).ravel())
    if not r.size or not (np.isfinite(r) & (r > 0)).all():
        raise MolbatchError("`distances` must be one or more positive lengths in Å.")

    figure = new_figure(8.4, 3.3)
    energy_axes, force_axes = figure.subplots(1, 2)
    for place, pair in enumerate(chosen):
        result = predict(model, _make_dimers(pair, np.append(r, 100 * model.cutoff)), forces=True)
        energy = result["predicted_energy"].numpy(force=True)
        force = result["atoms", "predicted_forces"][1::2, 0].numpy(force=True)
        lap, color = divmod(place, len(COLORS))
        style = {"color": COLORS[color], "linestyle": _LINE_STYLES[lap % len(_LINE_STYLES)]}
        energy_axes.plot(r, energy[:-1] - energy[-1], **style)
        force_axes.plot(r, force[:-1], **style)
    names = ["–".join(map(symbol_of, pair)) for pair in chosen]
    add_legend(figure, list(energy_axes.lines), names)
    for axes, quantity in ((energy_axes, "energy (eV)"), (force_axes, "force (eV/Å)")):
        # A steep repulsive wall would flatten the wells, and symlog would add kinks of its own.
        if np.abs(axes.dataLim.intervaly).max() > 100:
            axes.set_yscale("asinh", linear_width=2)
            axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}")
            quantity += ", asinh scale"
        axes.axhline(0, color=GREY, linewidth=0.6, zorder=0)
        if r[0] < model.cutoff <= r[-1]:
            axes.axvline(model.cutoff, color=GREY, linewidth=0.6, linestyle=":")
            place_on_line = {"transform": axes.get_xaxis_transform(), "ha": "right", "va": "top"}
            axes.text(model.cutoff, 1, "cutoff ", color=GREY, size=9, **place_on_line)
        label_axes(axes, "", "distance (Å)", quantity)
    return figure


def _read_history(path: Path) -> list[dict[str, Any]]:
    path = path / "metrics.jsonl" if path.is_dir() else path
    try:
        # What follows the last line break is a line that a live run is still writing.
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    except (OSError, ValueError) as error:
        raise MolbatchError(f"Cannot read a run's metrics from {path}: {error}.") from None


def _match_predictions(x: Data) -> tuple[dict[str, Any], dict[str, str], dict[str, str]]:
    """Return the values, units and errors of each field that has a twin "predicted_..."."""
    batch, _ = open_molecules(x)
    values, units, notes = {}, {}, {}
    for key in batch.fields:
        twin = (*key[:-1], f"predicted_{key[-1]}")
        if twin not in batch.fields or not (batch.present(key) & batch.present(twin)).any():
            continue
        rows = batch.present_rows(key) & batch.present_rows(twin)
        reference, predicted = (
            batch.column(k)[rows].double().numpy(force=True) for k in (key, twin)
        )
        name, errors = key[-1], predicted - reference.reshape(predicted.shape)
        values[name] = reference.ravel(), predicted.ravel()
        units[name] = unit = batch.meta.units.get(twin) or batch.meta.units.get(key, "")
        mae, rmse = np.abs(errors).mean(), np.square(errors).mean() ** 0.5
        notes[name] = f"MAE {mae:.3g} {unit}\nRMSE {rmse:.3g} {unit}"
    return values, units, notes


def _new_panels(count: int) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, 3)
    rows = -(-count // columns)
    figure = new_figure(4.0 * columns, 3.8 * rows)
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def _scale_axes(axes: Axes) -> None:
    """Give the y axis a grid, and a log scale with plain numbers if its values span enough."""
    low, high = axes.dataLim.intervaly
    if low > 0 and high > 4 * low:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1e3 * low else (1,)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="y", color="#e6e6e6")
    axes.locator_params(axis="x", nbins=5, integer=True)


def _default_pairs(model: Potential) -> list[tuple[int, int]]:
    elements = sorted(model.elements)
    if len(elements) > 4:
        return [(number, number) for number in elements]
    return list(combinations_with_replacement(elements, 2))


def _check_pair(pair: object) -> tuple[int, int]:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise MolbatchError(f"{pair!r} is not a pair of elements. Give pairs=[('C', 'O'), ...].")
    return as_elements(pair[:1])[0], as_elements(pair[1:])[0]


def _make_dimers(pair: tuple[int, int], distances: np.ndarray) -> Batch:
    size = len(distances)
    positions = torch.zeros(2 * size, 3, dtype=torch.float64)
    positions[1::2, 0] = torch.from_numpy(distances)
    numbers, offsets = torch.tensor(pair).repeat(size), 2 * torch.arange(size + 1)
    return Batch(size, {NUMBERS: numbers, POSITIONS: positions}, {"atoms": offsets})
