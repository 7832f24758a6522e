"""A finding is what one of the audit's checks reports."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from molbatch.ragged.summary import count_text


@dataclass(frozen=True)
class Finding:
    """One kind of fault, and the frames that have it.

    Attributes:
        check: The check's name, such as "overlap".
        message: What is wrong, and the way out.
        frames: The positions in the dataset of all frames at fault, in order.
        same_as: For duplicates, the position of what each frame repeats.
    """

    check: str
    message: str
    frames: list[int]
    same_as: list[int] = field(default_factory=list)

    def __str__(self) -> str:
        frames = count_text(len(self.frames), "frame")
        return f"{self.check}: {frames} ({self.list_frames()}). {self.message}"

    def list_frames(self, ellipsis: str = "...") -> str:
        """Return the first ten frames as text, each with the frame that it repeats, if any."""
        shown = [str(frame) for frame in self.frames[:10]]
        if self.same_as:
            shown = [f"{a} = {b}" for a, b in zip(shown, self.same_as, strict=False)]
        return ", ".join(shown + [ellipsis] * (len(self.frames) > len(shown)))


def report_frames(
    check: str, frames: np.ndarray, message: str, same_as: np.ndarray | None = None
) -> list[Finding]:
    """Return a list of one finding, or of none if there are no frames.

    With `same_as`, which has an entry for each frame, the frames must be distinct and in order.
    """
    repeated = [] if same_as is None else same_as.tolist()
    return [Finding(check, message, np.unique(frames).tolist(), repeated)] if len(frames) else []
