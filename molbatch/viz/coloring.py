"""Atoms are coloured by a field here, on one scale for a whole gallery."""

from __future__ import annotations

import numpy as np
from matplotlib import colormaps
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged import Batch, missing_field, show_key
from molbatch.ragged.columns import is_inexact
from molbatch.viz import markup
from molbatch.viz.figures import COLORS, GREY, axis_label

# No scale and no class has these colours.
_ABSENT, _NOT_FINITE, _OTHER = GREY, "#000000", "#e3d9b8"
_CLASS_COLORS = [color for color in COLORS if color != GREY]
_STEPS = 40


def color_atoms(batch: Batch, key: Key) -> tuple[np.ndarray, str]:
    """Return the [sum n] colours of the atoms by a per-atom field, and the HTML of their legend.

    Text, booleans and a few distinct integers are classes. Vectors count by their length.
    """
    if key not in batch.fields:
        if key[1:] in batch.fields or key[1] in batch.offsets:
            raise MolbatchError(
                f"color_by needs a value for each atom, which {show_key(key[1:])} does not have. "
                "Print a molecule's value with labels=, or make a per-atom field of it."
            )
        raise missing_field(key, batch.fields)
    column, held = batch.with_local_indices().fields[key], batch.present_rows(key).numpy()
    name, colors = ".".join(key[1:]), np.full(len(column), _ABSENT, dtype=object)
    if isinstance(column, Tensor) and column.shape[1:].numel() != 1:
        name = f"length of {name}"
        column = (column.abs() if column.is_complex() else column).double().flatten(1).norm(dim=1)
    elif isinstance(column, Tensor) and column.is_complex():
        name, column = f"magnitude of {name}", column.abs()
    values = column.ravel()[held]
    if not isinstance(values, Tensor):
        colors[held], parts = _color_classes(np.array(list(map(str, values)), dtype=object))
    elif not is_inexact(values) and len(np.unique(values.numpy())) <= len(_CLASS_COLORS):
        colors[held], parts = _color_classes(values.numpy())
    else:
        colors[held], parts = _color_numbers(values.double().numpy())
    for color, meaning in ((_OTHER, "others"), (_NOT_FINITE, "not finite"), (_ABSENT, "absent")):
        if (colors == color).any():
            parts.append(_legend_entry(color, meaning))
    title = markup.text(axis_label(name, batch.meta.units.get(key, "")), 120)
    entries = "".join(f'<span style="margin-left:12px">{part}</span> ' for part in parts)
    return colors, f'<div style="font-size:12px;margin:4px 0">Colour: {title} {entries}</div>'


def hex_colors(rows: np.ndarray) -> list[str]:
    """Return [n, 3 or 4] red, green and blue between 0 and 1 as text such as "#ff0d0d"."""
    return ["#" + bytes(row).hex() for row in (255 * rows[:, :3]).round().astype(np.uint8)]


def _color_classes(values: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return [n] colours and the legend's entries. The commonest classes get a colour each."""
    classes, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    shown = np.sort(np.argsort(-counts, kind="stable")[: len(_CLASS_COLORS)])
    palette = np.full(len(classes), _OTHER, dtype=object)
    palette[shown] = _CLASS_COLORS[: len(shown)]
    return palette[places], [_legend_entry(palette[n], classes[n]) for n in shown]


def _color_numbers(values: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Return [n] colours and the legend's scale, which is centred on 0 if both signs occur."""
    colors, finite = np.full(len(values), _NOT_FINITE, dtype=object), np.isfinite(values)
    if not finite.any():
        return colors, []
    low, high, scale = values[finite].min(), values[finite].max(), colormaps["viridis"]
    if low < 0 < high:
        high, scale = max(high, -low), colormaps["coolwarm"]
        low = -high
    colors[finite] = hex_colors(scale((values[finite] - low) / (high - low or 1)))
    if low == high:
        return colors, [_legend_entry(colors[finite][0], f"{low:.6g}")]
    # The ends need enough digits to tell them apart.
    digits = 3 + max(int(np.log10(max(-low, high) / (high - low))), 0)
    bar = markup.swatches(hex_colors(scale(np.linspace(0, 1, _STEPS))), 4)
    return colors, [f"{low:.{digits}g} {bar} {high:.{digits}g}"]


def _legend_entry(color: str, meaning: object) -> str:
    return f"{markup.swatches([color], 12)} {markup.text(meaning, 40)}"
