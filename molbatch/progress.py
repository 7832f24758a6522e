"""Progress on standard error: a bar in a terminal or notebook, and plain lines in a log."""

from __future__ import annotations

import time
from typing import Self

from rich import progress as bars
from rich.console import Console

_SECONDS_BETWEEN_FRAMES = 0.25
_SECONDS_BETWEEN_LINES = 30


class Progress:
    """This is one bar, which each stage of a task reuses. Text is never read as markup.

    Args:
        shown: Whether to write anything at all.
        transient: Whether the bar disappears when the task ends.
        logged: Whether a log, which has no bar, gets a line now and then instead.
        counted: Whether the bar shows its count, as in "30 of 1,000".

    Attributes:
        has_bar: Whether a bar is drawn while this is entered.
        done: How much of the current stage is done.
    """

    def __init__(
        self, shown: bool, *, transient: bool = False, logged: bool = False, counted: bool = False
    ) -> None:
        self._console = Console(
            stderr=True, quiet=not shown, markup=False, highlight=False, emoji=False
        )
        self.has_bar = shown and (self._console.is_terminal or self._console.is_jupyter)
        self._shows_count = counted
        self._logs = shown and logged and not self.has_bar
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=20),
            bars.TaskProgressColumn(),
            bars.TextColumn("{task.fields[note]}", markup=False),
            console=self._console,
            auto_refresh=False,
            transient=transient,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=None, note="")
        self._note = ""
        self.start("", None)

    def __enter__(self) -> Self:
        if self.has_bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.has_bar:
            self._draw()
            self._bar.stop()

    def say(self, text: str) -> None:
        """Write a line above the bar."""
        self._console.print(text, soft_wrap=True)

    def start(self, stage: str, total: float | None) -> None:
        """Begin a stage of `total` steps, or of an unknown number."""
        self._stage, self._total, self.done = stage, total, 0.0
        self._started = self._shown_at = time.monotonic()
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(stage, total=total, note=self._note)

    def advance(self, steps: float = 1, note: str | None = None) -> None:
        """Count further steps of the stage. A `note` replaces the text beside the bar."""
        self.update(self.done + steps, note)

    def update(self, done: float, note: str | None = None, seconds: float | None = None) -> None:
        """Set how much of the stage is done, in `seconds` if it did not begin at `start`."""
        now = time.monotonic()
        self.done, self._note = done, self._note if note is None else note
        if seconds is not None:
            self._started = now - seconds
        if self.has_bar and now - self._shown_at > _SECONDS_BETWEEN_FRAMES:
            self._shown_at = now
            self._draw()
        elif self._logs and (done == self._total or now - self._shown_at > _SECONDS_BETWEEN_LINES):
            self._shown_at = now
            self.say(f"{self._stage}: {self._count()} in {now - self._started:.0f} s")

    def time_left(self) -> str:
        """Estimate the rest of the stage, as in "0:01:30 left". It is "" while that is unknown."""
        if not self._total or self.done <= 0:
            return ""
        seconds = (time.monotonic() - self._started) * max(self._total / self.done - 1, 0)
        return f"{_format_seconds(seconds)} left"

    def _count(self) -> str:
        return f"{self.done:,.0f}" + ("" if self._total is None else f" of {self._total:,.0f}")

    def _draw(self) -> None:
        """Show the time left, or the time taken if the stage has ended or its end is unknown."""
        clock = self.time_left() if self.done < (self._total or 0) else ""
        clock = clock or _format_seconds(time.monotonic() - self._started)
        note = f"{self._count() if self._shows_count else ''}  {clock}  {self._note}".strip()
        self._bar.update(self._task, completed=self.done, note=note, refresh=True)


def _format_seconds(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
