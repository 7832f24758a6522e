"""How far a run is through its limits, and the learning rate that follows from it."""

from __future__ import annotations

import time
from dataclasses import dataclass

WARM_UP = 0.02
FEWEST_WARM_UP_STEPS = 20


def rate_factor(progress: float, step: int) -> float:
    """Return the share of the peak learning rate: a short rise, then a straight fall to zero."""
    rise = min(1.0, (step + 1) / FEWEST_WARM_UP_STEPS, 0.05 + progress / WARM_UP)
    return rise * max(0.0, 1.0 - progress)


@dataclass
class RunLimits:
    """A run is limited in steps, epochs and time. The limit that is nearest sets the progress.

    Attributes:
        deadline: The `time.monotonic()` by which everything must be done.
        reserve: Seconds kept back from the deadline for the last validation and the plots.
    """

    steps: int | None = None
    epochs: int | None = None
    deadline: float | None = None
    reserve: float = 0.0

    def progress(self, step: int, epochs_done: float, seconds_trained: float) -> float:
        """Return a share from 0 to 1. Time counts as trained / (trained + left) across resumes."""
        shares = [0.0]
        if self.steps is not None:
            shares.append(step / self.steps)
        if self.epochs is not None:
            shares.append(epochs_done / self.epochs)
        if self.deadline is not None:
            left = self.deadline - self.reserve - time.monotonic()
            shares.append(seconds_trained / (seconds_trained + left) if left > 0 else 1.0)
        return min(1.0, max(shares))
