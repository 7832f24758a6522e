"""How well scores tell the members of a class from the rest."""

from __future__ import annotations

import torch
from torch import Tensor

# The name of the metrics that are the mean of several classes'.
CLASS_MEAN = "class_mean"


def count_by_threshold(labels: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the true and the false positives as a threshold falls past each distinct score.

    Labels are [rows] of 0 and 1. Both results are float64, and start at 0.
    """
    distinct, places = (-scores).unique(return_inverse=True)
    counts = scores.new_zeros(len(distinct) + 1, 2, dtype=torch.float64)
    counts.index_add_(0, places + 1, torch.stack([labels, 1 - labels], 1).double())
    true, false = counts.cumsum(0).unbind(1)
    return true, false


def score_class(labels: Tensor, logits: Tensor) -> dict[str, float | None]:
    """Return AUROC, average precision, and accuracy at a probability of one half.

    The first two are None unless both labels occur, since there is then nothing to rank.
    """
    true, false = count_by_threshold(labels, logits)
    accuracy = float(((logits > 0) == (labels == 1)).double().mean())
    if not (true[-1] and false[-1]):
        return {"auroc": None, "average_precision": None, "accuracy": accuracy}
    precision = true[1:] / (true + false)[1:]
    return {
        "auroc": float(torch.trapezoid(true / true[-1], false / false[-1])),
        "average_precision": float((true.diff() * precision).sum() / true[-1]),
        "accuracy": accuracy,
    }
