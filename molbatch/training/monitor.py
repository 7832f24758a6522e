"""What a run shows as it goes: a bar on a terminal, plain lines elsewhere, and TensorBoard."""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from molbatch.errors import MolbatchError
from molbatch.training.metrics import show_number


class Display:
    """Writes to standard error, and only if `shown`. Text is never read as markup."""

    def __init__(self, shown: bool, tensorboard: Path | None = None) -> None:
        self._console = Console(
            stderr=True, quiet=not shown, markup=False, highlight=False, emoji=False
        )
        self._bar = Progress(
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            auto_refresh=False,
            redirect_stdout=False,
            disable=not (shown and (self._console.is_terminal or self._console.is_jupyter)),
        )
        self._task = self._bar.add_task("", total=1.0)
        self._errors, self._drawn = "", 0.0
        self._events_folder, self._events = tensorboard, None
        self._writer = None if tensorboard is None else _summary_writer()

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def start(self, step: int) -> None:
        self._bar.start()
        if self._writer is not None:
            self._events = self._writer(str(self._events_folder), purge_step=step + 1)

    def stop(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if self._events is not None:
            self._events.close()

    def advance(self, progress: float, seconds: float, force: bool = False) -> None:
        if force or time.monotonic() - self._drawn > 0.25:
            self._drawn = time.monotonic()
            text = f"{_time_left(progress, seconds)}  {self._errors}"
            self._bar.update(self._task, completed=progress, description=text, refresh=True)

    def validated(self, line: Mapping[str, Any]) -> None:
        errors = line["validation"]
        shown = [
            f"{name.removesuffix('_per_atom')} {show_number(error['mae'])} {error['unit']}".strip()
            for name, error in errors.items()
            if f"{name}_per_atom" not in errors
        ]
        loss = f"loss {show_number(line['training_loss'])}"
        self._errors = "MAE " + ", ".join(shown) if shown else loss
        self.advance(line["progress"], line["seconds"], force=True)
        if self._bar.disable:
            left = _time_left(line["progress"], line["seconds"])
            self.say(f"{line['progress']:4.0%}  step {line['step']}  {left}  {self._errors}")
        if self._events is not None:
            scalars = {k: v for k, v in line.items() if isinstance(v, float)}
            for name, error in errors.items():
                scalars |= {
                    f"{name}/{kind} ({error['unit']})": error[kind] for kind in ("mae", "rmse")
                }
            for name, value in scalars.items():
                self._events.add_scalar(name, value, line["step"])


def _time_left(progress: float, seconds: float) -> str:
    if progress <= 0:
        return "starting"
    minutes, rest = divmod(round(seconds * (1 - progress) / progress), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02} left"


def _summary_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise MolbatchError(
            "TensorBoard is not installed. Run `pip install tensorboard`, or leave it off."
        ) from None
    return SummaryWriter
