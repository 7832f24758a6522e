"""What a run shows as it goes: a bar on a terminal, plain lines elsewhere, and TensorBoard."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from molbatch.errors import MolbatchError
from molbatch.progress import Progress
from molbatch.training.metrics import format_number


class Monitor:
    """Shows a run's progress and errors on standard error if `shown`, and writes TensorBoard's."""

    def __init__(self, shown: bool, tensorboard: Path | None = None) -> None:
        self._progress = Progress(shown)
        self.say = self._progress.say
        self._events_folder, self._events = tensorboard, None
        self._writer = None if tensorboard is None else _import_summary_writer()

    @contextmanager
    def watch(self, step: int) -> Iterator[None]:
        """Show the bar and write events while the run goes on from this step."""
        with ExitStack() as stack:
            self._progress.start("", 1.0)
            stack.enter_context(self._progress)
            if self._writer is not None:
                events = self._writer(str(self._events_folder), purge_step=step + 1)
                self._events = stack.enter_context(events)
            yield

    def advance(self, progress: float, seconds: float) -> None:
        self._progress.update(progress, seconds=seconds)

    def report_validation(self, line: Mapping[str, Any]) -> None:
        errors = line["validation"]
        shown = [
            f"{name.removesuffix('_per_atom')} {format_number(error['mae'])} {error['unit']}"
            for name, error in errors.items()
            if f"{name}_per_atom" not in errors and "mae" in error
        ]
        notes = ["MAE " + ", ".join(map(str.strip, shown))] * bool(shown)
        # Several classes end with their mean.
        areas = [error["auroc"] for error in errors.values() if "auroc" in error]
        notes += [f"AUROC {format_number(area)}" for area in areas[-1:]]
        note = "; ".join(notes) or f"loss {format_number(line['training_loss'])}"
        self._progress.update(line["progress"], note, line["seconds"])
        if not self._progress.has_bar:
            left = self._progress.time_left() or "starting"
            self.say(f"{line['progress']:4.0%}  step {line['step']}  {left}  {note}")
        if self._events is not None:
            scalars = {k: v for k, v in line.items() if isinstance(v, float)}
            for part in ("training", "validation"):
                scalars |= {f"{part}_terms/{k}": v for k, v in line[f"{part}_terms"].items()}
            for name, error in errors.items():
                unit = f" ({error['unit']})" if "unit" in error else ""
                scalars |= {
                    f"{name}/{k}{unit}": v for k, v in error.items() if isinstance(v, float)
                }
            for name, value in scalars.items():
                self._events.add_scalar(name, value, line["step"])


def _import_summary_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise MolbatchError(
            "TensorBoard is not installed. Run `pip install tensorboard`, or leave it off."
        ) from None
    return SummaryWriter
