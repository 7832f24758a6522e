"""All plots start from these figures, which leave pyplot and the user's backend untouched."""

from __future__ import annotations

import io
from collections.abc import Sequence

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, GREY = "#1f6fb2", "#d9730d", "#777777"
COLORS = (
    BLUE, ORANGE, "#2e9e6b", "#c2384a", "#8560b5", "#8c5a3c", "#d66fb4", GREY, "#a3a323", "#22aebf",
)  # fmt: skip


class Plot(Figure):
    """A Figure that shows itself in Jupyter, as a plain one does only once pyplot has drawn."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi="figure")
        return buffer.getvalue()


def new_figure(width: float, height: float) -> Plot:
    """Return an empty figure, sized in inches."""
    return Plot(figsize=(width, height), dpi=100, layout="constrained")


def axis_label(text: str, unit: str) -> str:
    """Return "forces (eV/Å)", or the text alone if there is no unit."""
    return f"{text} ({unit})" if unit else text


def label_axes(axes: Axes, title: str, x: str, y: str) -> None:
    """Set the title and both labels as plain text, and drop the top and right borders."""
    # Names and units come from users' files, where a dollar sign is no formula.
    axes.set_title(title, parse_math=False)
    axes.set_xlabel(x, parse_math=False)
    axes.set_ylabel(y, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)


def add_legend(figure: Figure, handles: Sequence[Artist], names: Sequence[str]) -> None:
    """Put a legend beside the plot, with names as plain text, even those that start with "_"."""
    box = figure.legend(
        handles, ["name"] * len(names), loc="outside right center", frameon=False,
        ncols=1 + (len(names) - 1) // 14,
    )  # fmt: skip
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)
