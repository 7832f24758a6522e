"""Each plot here returns a matplotlib Figure, which shows itself in Jupyter."""

from molbatch.viz.data_plots import element_distribution, padding_mask, size_distribution
from molbatch.viz.histograms import histogram
from molbatch.viz.model_plots import dimer_curves, learning_curves, parity_plot, roc_curves

__all__ = [
    "dimer_curves", "element_distribution", "histogram", "learning_curves", "padding_mask",
    "parity_plot", "roc_curves", "size_distribution",
]  # fmt: skip
