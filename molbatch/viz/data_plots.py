"""These plots show what data holds: its sizes, its elements, and what padding would waste."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter
from tensordict import TensorDictBase

from molbatch import ragged
from molbatch.data.dataset import Dataset
from molbatch.data.opening import (
    Data,
    Indexable,
    as_dataset,
    chunks_of,
    gather_molecules,
    open_in_place,
)
from molbatch.errors import MolbatchError
from molbatch.keys import FILLER, NUMBERS
from molbatch.nn.elements import symbol_of
from molbatch.viz.figures import BLUE, COLORS, add_legend, label_axes, new_figure

_MOST_BINS = 60
_PADDING_COLOR = "#f6d5b5"


def size_distribution(x: Data | Mapping[str, Data], level: str = "atoms") -> Figure:
    """Plot a histogram of the rows that molecules have in a level.

    Args:
        x: Any layout or dataset; or a dict of them by name, such as a split, to compare shares.
        level: What to count: "atoms", "pairs", "bonds" or a level of your own.
    """
    sizes, lacking = {}, 0
    for name, part in parts_by_name(x).items():
        part = part if isinstance(part, ragged.Batch | TensorDictBase) else as_dataset(part)
        counts = _level_counts(part, level)
        held = part.present(level) if isinstance(part, Dataset) else ragged.present(part, level)
        sizes[name] = counts[held.numpy(force=True) | (counts > 0)]
        lacking += len(counts) - len(sizes[name])
    require_molecules({name: len(counts) for name, counts in sizes.items()})
    left_out = f"{lacking:,} without {level} left out" if lacking else ""
    figure = new_figure(6.4, 3.0)
    axes = figure.add_subplot()
    edges = bin_edges(np.concatenate(list(sizes.values())), max(_MOST_BINS // len(sizes), 10))
    if len(sizes) == 1:
        [(name, counts)] = sizes.items()
        draw_histogram(axes, counts, edges)
        title = f"{len(counts):,} molecules, mean {counts.mean():.1f} {level}"
        title += f"; {left_out}" if lacking else ""
        label_axes(axes, f"{name}: {title}" if name else title, level, "molecules")
        return figure
    shares = [np.histogram(counts, edges)[0] / len(counts) for counts in sizes.values()]
    draw_side_by_side(axes, edges, shares)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    label_axes(axes, left_out, level, "share of molecules")
    names = [f"{name} ({len(counts):,})" for name, counts in sizes.items()]
    add_legend(figure, [bars[0] for bars in axes.containers], names)
    return figure


def element_distribution(x: Data | Mapping[str, Data]) -> Figure:
    """Plot how many atoms there are of each element, and the share of molecules that hold it.

    Args:
        x: Any layout or dataset; or a dict of them by name, such as a split, to compare them.
    """
    parts = {name: open_in_place(part) for name, part in parts_by_name(x).items()}
    require_molecules({name: len(part) for name, part in parts.items()})
    tallies = {name: _tally_elements(part) for name, part in parts.items()}
    numbers = sorted({number for tally in tallies.values() for number in tally})
    if not numbers:
        raise MolbatchError(f"There is nothing to plot: no molecule has {NUMBERS}.")
    figure = new_figure(min(max(6.4, 1.5 + 0.24 * len(numbers)), 24), 4.0)
    top, bottom = figure.subplots(2, sharex=True)
    found = np.array([[tally.get(z, (0, 0)) for z in numbers] for tally in tallies.values()])
    edges = np.arange(len(numbers) + 1) - 0.5
    draw_side_by_side(top, edges, found[..., 0])
    draw_side_by_side(bottom, edges, found[..., 1] / [[len(part)] for part in parts.values()])
    # The rare elements are the ones to notice, and a linear scale would hide them.
    top.set_yscale("log")
    top.set_ylim(bottom=0.5)
    top.minorticks_off()
    top.yaxis.set_major_formatter(lambda value, _: f"{value:,.0f}")
    bottom.set_xticks(range(len(numbers)), [symbol_of(number) for number in numbers])
    bottom.yaxis.set_major_formatter(PercentFormatter(1))
    label_axes(top, "", "", "atoms")
    label_axes(bottom, "", "", "molecules with it")
    if any(parts):
        add_legend(figure, [bars[0] for bars in top.containers], list(parts))
    return figure


def padding_mask(x: Data, level: str = "atoms") -> Figure:
    """Draw a level's [B, N] mask, and give the share of it that is padding.

    A padded batch is drawn at its own width, and anything else as `mb.pad` would pad it. The
    filler molecules of a loader with fixed shapes count as padding.
    """
    counts = _level_counts(x, level)
    require_molecules({"": len(counts)})
    width = int(counts.max())
    if isinstance(x, ragged.Batch | TensorDictBase):
        width = ragged.mask(x, level).shape[1:].numel()
        filler = gather_molecules(open_in_place(x), range(len(counts)), [FILLER]).get(FILLER)
        if filler is not None:
            counts = np.where(filler.numpy(), 0, counts)
    if width == 0:
        raise MolbatchError(f"There is nothing to plot: no molecule has any {level}.")
    cells = len(counts) * width
    wasted = cells - int(counts.sum())
    figure = new_figure(6.4, min(1.3 + 0.25 * len(counts), 4.2))
    axes = figure.add_subplot()
    # No screen has more pixels than this; the title is exact regardless.
    rows, columns = (_spread_positions(length, 2000) for length in (len(counts), width))
    axes.imshow(
        columns < counts[rows, None], cmap=ListedColormap([_PADDING_COLOR, BLUE]), vmin=0, vmax=1,
        aspect="auto", interpolation="nearest", extent=(-0.5, width - 0.5, len(counts) - 0.5, -0.5),
    )  # fmt: skip
    for axis, length in ((axes.xaxis, width), (axes.yaxis, len(counts))):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if length <= 64:
            axis.set_ticks(np.arange(length - 1) + 0.5, minor=True)
    axes.grid(which="minor", color="white", linewidth=0.8)
    axes.tick_params(which="minor", length=0)
    title = f"{wasted / cells:.0%} padding: {wasted:,} of {len(counts):,} × {width:,} entries"
    label_axes(axes, title, level, "molecule")
    add_legend(figure, [Patch(color=BLUE), Patch(color=_PADDING_COLOR)], ["real", "padding"])
    return figure


def bin_edges(counts: np.ndarray, most: int = _MOST_BINS) -> np.ndarray:
    """Return at most `most` bins' edges, with equally many whole numbers in each bin."""
    low, high = int(counts.min()), int(counts.max())
    step = -(-(high - low + 1) // most)
    return np.arange(low, high + step + 1, step) - 0.5


def draw_histogram(axes: Axes, counts: np.ndarray, edges: np.ndarray) -> None:
    """Draw a bar for each bin of the [N] counts, on axes with whole-number ticks."""
    heights = np.histogram(counts, edges)[0]
    axes.bar((edges[:-1] + edges[1:]) / 2, heights, 0.88 * np.diff(edges), color=BLUE)
    axes.set_xlim(edges[0] - 1, edges[-1] + 1)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))


def draw_side_by_side(axes: Axes, edges: np.ndarray, series: Iterable[np.ndarray]) -> None:
    """Draw a bar for each series in each bin."""
    series = list(series)
    widths = np.diff(edges)
    for place, heights in enumerate(series):
        at = edges[:-1] + widths * (0.1 + 0.8 * (place + 0.5) / len(series))
        axes.bar(at, heights, 0.8 * widths / len(series), color=COLORS[place % len(COLORS)])


def parts_by_name(x: Any) -> dict[str, Data]:
    """Return a dict of batches or datasets as it is, and anything else under an empty name."""
    named = isinstance(x, Mapping) and not isinstance(x, TensorDictBase) and len(x) > 0
    kinds = Dataset | ragged.Batch | TensorDictBase
    if named and "atoms" not in x and all(isinstance(part, kinds) for part in x.values()):
        return {str(name): part for name, part in x.items()}
    return {"": x}


def _level_counts(x: Data, level: str) -> np.ndarray:
    if isinstance(x, ragged.Batch | TensorDictBase):
        return ragged.counts(x, level).numpy(force=True)
    return as_dataset(x).counts(level).numpy()


def require_molecules(lengths: Mapping[str, int]) -> None:
    for name, length in lengths.items():
        if length == 0:
            subject = f"{name!r} has" if name else "there are"
            raise MolbatchError(f"There is nothing to plot: {subject} no molecules.")


def _tally_elements(molecules: Indexable) -> dict[int, np.ndarray]:
    """Return, for each atomic number, the count of its atoms and of the molecules with it."""
    tally: dict[int, np.ndarray] = {}
    for chunk in chunks_of(molecules, [NUMBERS]):
        if NUMBERS not in chunk.fields:
            continue
        known = chunk.present_rows(NUMBERS)
        numbers, ids = chunk.column(NUMBERS)[known], chunk.batch_ids()[known]
        for number in numbers.unique().tolist():
            holders = ids[numbers == number]
            found = np.array([len(holders), len(torch.unique_consecutive(holders))])
            tally[number] = tally.get(number, 0) + found
    return tally


def _spread_positions(length: int, most: int) -> np.ndarray:
    return np.linspace(0, length - 1, min(length, most)).round().astype(int)
