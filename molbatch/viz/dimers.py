"""A model's energy and force for two lone atoms, where holes and jumps are easy to see."""

from __future__ import annotations

import os
from collections.abc import Iterable
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from molbatch.errors import MolbatchError
from molbatch.keys import NUMBERS, POSITIONS
from molbatch.nn import Potential, load_model
from molbatch.nn.prediction import predict
from molbatch.nn.preparation import as_elements, symbol_of
from molbatch.ragged import Batch
from molbatch.viz.figures import COLORS, GREY, label, legend, new_figure

_LINE_STYLES = ("-", "--", ":", "-.")


def dimer_curves(
    model: Potential | str | os.PathLike[str],
    pairs: Iterable[Any] | None = None,
    distances: ArrayLike | None = None,
) -> Figure:
    """Energy and force against the distance between two neutral atoms.

    The energy is relative to the same two atoms far apart, and a positive force pushes them apart.

    Args:
        model: A model, or the path of one.
        pairs: Symbols or atomic numbers, as in `[("H", "H"), (6, 8)]`. By default every pair of
            the model's elements or, if it has more than four, each element with itself.
        distances: In Å. By default from 0.5 to just past the model's cutoff.
    """
    model = model if isinstance(model, Potential) else load_model(model)
    chosen = _default_pairs(model) if pairs is None else [_checked_pair(pair) for pair in pairs]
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
        result = predict(model, _dimers(pair, np.append(r, 100 * model.cutoff)), forces=True)
        energy = result["predicted_energy"].numpy(force=True)
        force = result["atoms", "predicted_forces"][1::2, 0].numpy(force=True)
        lap, color = divmod(place, len(COLORS))
        style = {"color": COLORS[color], "linestyle": _LINE_STYLES[lap % len(_LINE_STYLES)]}
        energy_axes.plot(r, energy[:-1] - energy[-1], **style)
        force_axes.plot(r, force[:-1], **style)
    names = ["–".join(map(symbol_of, pair)) for pair in chosen]
    legend(figure, list(energy_axes.lines), names)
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
        label(axes, "", "distance (Å)", quantity)
    return figure


def _default_pairs(model: Potential) -> list[tuple[int, int]]:
    elements = sorted(model.elements)
    if len(elements) > 4:
        return [(number, number) for number in elements]
    return list(combinations_with_replacement(elements, 2))


def _checked_pair(pair: Any) -> tuple[int, int]:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise MolbatchError(f"{pair!r} is not a pair of elements. Give pairs=[('C', 'O'), ...].")
    return as_elements(pair[:1])[0], as_elements(pair[1:])[0]


def _dimers(pair: tuple[int, int], distances: np.ndarray) -> Batch:
    size = len(distances)
    positions = torch.zeros(2 * size, 3, dtype=torch.float64)
    positions[1::2, 0] = torch.from_numpy(distances)
    fields: dict[Any, Any] = {NUMBERS: torch.tensor(pair).repeat(size), POSITIONS: positions}
    return Batch(size, fields, {"atoms": 2 * torch.arange(size + 1)})
