"""The histogram of any field takes two passes over the data: one to choose bins, one to count."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import torch
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from tensordict import TensorDictBase
from torch import Tensor

from molbatch.checks import check_whole
from molbatch.data.opening import Data, Indexable, chunks_of, open_in_place
from molbatch.errors import MolbatchError
from molbatch.keys import FILLER, Key
from molbatch.ragged import KeyLike, as_key, as_keys, missing_field, show_key
from molbatch.ragged.meta import RESERVED_KEY
from molbatch.ragged.summary import printable_text
from molbatch.viz.data_plots import bin_edges, draw_side_by_side, parts_by_name, require_molecules
from molbatch.viz.figures import COLORS, add_legend, axis_label, label_axes, new_figure
from molbatch.viz.markup import plural

_MOST_COMPONENTS = 6
_MOST_BARS = 20
# Any text that makes up over one part in this many of the values is sure to be a candidate.
_MOST_CANDIDATES = 10_000


@dataclass
class _Field:
    """One field of some molecules, and what the last pass over it found."""

    molecules: Indexable
    key: Key
    level: str | None = None
    unit: str = ""
    absent: int = 0

    def read(self) -> Iterator[np.ndarray]:
        """Yield the present entries as [n, components] numbers, or as [n] text. Filler has none."""
        self.absent = 0
        for chunk in chunks_of(self.molecules, [self.key, FILLER]):
            real = ~chunk.column_or(FILLER, torch.zeros(chunk.size, dtype=torch.bool))
            chunk = (chunk if real.all() else chunk[real]).with_local_indices()
            self.absent += int((~chunk.present(self.key)).sum())
            if self.key not in chunk.fields:
                continue
            self.level, self.unit = chunk.level_of(self.key), chunk.meta.units.get(self.key, "")
            column = chunk.fields[self.key]
            if isinstance(column, Tensor):
                if column.is_complex():
                    raise MolbatchError(
                        f"{show_key(self.key)} is complex. Plot a field of its real part or its "
                        "magnitude."
                    )
                numbers = column.double() if column.is_floating_point() else column
                column = numbers.reshape(len(column), column.shape[1:].numel()).numpy()
            values = column[chunk.present_rows(self.key).numpy()]
            if values.size:
                yield values.astype(object).ravel() if values.dtype == bool else values


def histogram(x: Data | Mapping[str, Data], key: KeyLike, bins: int = 60) -> Figure:
    """Plot how a field's values are spread. Absent ones are left out, and counted in the title.

    Args:
        x: Any layout or a dataset of any size; or a dict of them by name, to compare shares.
        key: A field of the molecules or of a level. Vectors give a curve for each component, and
            text and booleans a bar for each of the commonest values.
        bins: The most bins for numbers. Integers get bins of equally many whole numbers.
    """
    bins = check_whole("bins", bins)
    parts = {name: open_in_place(part) for name, part in parts_by_name(x).items()}
    require_molecules({name: len(part) for name, part in parts.items()})
    path = _find_key(as_key(key), [key for part in parts.values() for key in _keys_of(part)])
    fields = {name: _Field(part, path) for name, part in parts.items()}
    firsts = [
        values for field in fields.values() if (values := next(field.read(), None)) is not None
    ]
    if not firsts:
        raise MolbatchError(
            f"There is nothing to plot: no molecule has values of {show_key(path)}."
        )
    figure = new_figure(6.4, 3.2)
    if any(values.dtype == object for values in firsts):
        notes = _draw_text(figure, fields, path)
    else:
        notes = _draw_numbers(figure, fields, path, bins, firsts[0].shape[1])
    if absent := sum(field.absent for field in fields.values()):
        notes.append(f"absent from {plural(absent, 'molecule')}")
    figure.axes[0].set_title("; ".join(notes), parse_math=False, size=11)
    return figure


def _keys_of(molecules: Indexable) -> list[Key]:
    if not isinstance(molecules, list):
        return as_keys(molecules.keys())
    keys = (key for one in molecules for key in one.keys(True, True, is_leaf=_is_leaf))
    return as_keys(dict.fromkeys(keys))


def _is_leaf(kind: type) -> bool:
    return not issubclass(kind, TensorDictBase)


def _find_key(key: Key, known: list[Key]) -> Key:
    """Return a field's key. A per-atom field may be named without its level."""
    for candidate in (key, ("atoms", *key)):
        if candidate in known:
            return candidate
    raise missing_field(key, [other for other in known if other[0] != RESERVED_KEY])


def _draw_numbers(
    figure: Figure, fields: Mapping[str, _Field], key: Key, bins: int, components: int
) -> list[str]:
    """Draw the histogram of numbers, and return the parts of its title."""
    bounds, broken = [], 0
    for field in fields.values():
        for values in field.read():
            finite = values[np.isfinite(values)]
            broken += values.size - finite.size
            bounds += [finite.min().item(), finite.max().item()] if finite.size else []
    if not bounds:
        raise MolbatchError(f"There is nothing to plot: no value of {show_key(key)} is finite.")
    low, high = min(bounds), max(bounds)
    whole = all(isinstance(bound, int) and abs(bound) < 2**50 for bound in bounds)
    if whole:
        edges = bin_edges(np.array([low, high]), bins)
    else:
        narrow = high - low <= 1e-12 * abs(high)
        margin = (1e-3 * abs(high) or 0.5) * narrow
        edges = np.linspace(low - margin, high + margin, bins + 1)
    apart = len(fields) == 1 and 1 < components <= _MOST_COMPONENTS
    names = list("xyz" if components == 3 else map(str, range(components))) if apart else [*fields]
    heights = np.zeros((len(names), len(edges) - 1), dtype=np.int64)
    for place, field in enumerate(fields.values()):
        for values in field.read():
            for row, series in enumerate(values.T) if apart else [(place, values)]:
                heights[row] += np.histogram(series[np.isfinite(series)], edges)[0]
    axes = figure.add_subplot()
    shown = _shares(heights) if len(fields) > 1 else heights
    if len(names) == 1 or (whole and len(edges) <= _MOST_BARS):
        draw_side_by_side(axes, edges, shown)
        handles = [bars[0] for bars in axes.containers]
    else:
        handles = [
            axes.stairs(row, edges, color=color, linewidth=1.4)
            for row, color in zip(shown, cycle(COLORS))
        ]
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=whole, min_n_ticks=1))
    axes.ticklabel_format(axis="x", useOffset=False)
    if len(units := {field.unit for field in fields.values()} - {""}) > 1:
        raise MolbatchError(
            f"{show_key(key)} is in {' and in '.join(sorted(units))}. Convert it to one unit."
        )
    counted = _count_label(fields, components > 1 and not apart)
    label_axes(axes, "", axis_label(_name_of(fields, key), "".join(units)), counted)
    _scale_counts(axes.yaxis, len(fields) > 1)
    if len(names) > 1:
        add_legend(figure, handles, names)
    return [plural(int(heights.sum()), "value"), *[f"{broken:,} not finite"] * bool(broken)]


def _draw_text(figure: Figure, fields: Mapping[str, _Field], key: Key) -> list[str]:
    """Draw a bar for each of the commonest values, and return the parts of the title."""
    candidates = Counter[str]()
    for field in fields.values():
        for values in field.read():
            candidates.update(map(str, values.ravel()))
            if len(candidates) > 2 * _MOST_CANDIDATES:
                # This is Misra and Gries's summary. The second pass counts the survivors exactly.
                *kept, (_, floor) = candidates.most_common(_MOST_CANDIDATES + 1)
                candidates = Counter({text: count - floor for text, count in kept})
    tallies, totals = [Counter[str]() for _ in fields], np.zeros(len(fields), dtype=np.int64)
    for place, field in enumerate(fields.values()):
        for values in field.read():
            tallies[place].update(filter(candidates.__contains__, map(str, values.ravel())))
            totals[place] += values.size
    texts = [text for text, _ in sum(tallies, Counter()).most_common(_MOST_BARS)]
    counts = np.array([[tally[text] for text in texts] for tally in tallies])
    lengths = counts / np.maximum(totals, 1)[:, None] if len(fields) > 1 else counts
    figure.set_figheight(1.2 + len(texts) * (0.12 + 0.1 * len(fields)))
    axes, thickness = figure.add_subplot(), 0.8 / len(fields)
    for place, (row, color) in enumerate(zip(lengths, cycle(COLORS))):
        at = np.arange(len(texts)) - 0.4 + thickness * (place + 0.5)
        axes.barh(at, row, thickness, color=color)
    labels = [text if len(text) <= 28 else text[:27] + "…" for text in map(printable_text, texts)]
    axes.set_yticks(range(len(texts)), labels, parse_math=False)
    axes.set_ylim(len(texts) - 0.4, -0.6)
    label_axes(axes, "", _count_label(fields, False), _name_of(fields, key))
    _scale_counts(axes.xaxis, len(fields) > 1)
    if len(fields) > 1:
        add_legend(figure, [bars[0] for bars in axes.containers], list(fields))
    others = int(totals.sum() - counts.sum())
    return [plural(int(totals.sum()), "value"), *[f"{others:,} others not drawn"] * bool(others)]


def _shares(heights: np.ndarray) -> np.ndarray:
    return heights / np.maximum(heights.sum(1, keepdims=True), 1)


def _level_of(fields: Mapping[str, _Field]) -> str | None:
    return next((field.level for field in fields.values() if field.level), None)


def _name_of(fields: Mapping[str, _Field], key: Key) -> str:
    return printable_text(".".join(key[1:] if _level_of(fields) else key))


def _count_label(fields: Mapping[str, _Field], pooled: bool) -> str:
    """Return the label of the axis that counts."""
    what = "components" if pooled else printable_text(_level_of(fields) or "molecules")
    return f"share of {what}" if len(fields) > 1 else what


def _scale_counts(axis: Axis, as_shares: bool) -> None:
    steps = [1, 2, 5, 10]
    axis.set_major_locator(MaxNLocator(5, steps=steps, integer=not as_shares, min_n_ticks=1))
    axis.set_major_formatter("{x:,.0f}" if not as_shares else lambda share, _: f"{100 * share:g}%")
