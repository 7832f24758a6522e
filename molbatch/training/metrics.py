"""Errors with their units. They are float64 sums over frames, so batching cannot change them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from molbatch.nn.targets import Target
from molbatch.ragged import Batch, missing_field
from molbatch.ragged.summary import printable_text


@dataclass(frozen=True)
class Metrics:
    """Errors by quantity: `metrics["forces"]["mae"]`. Printing it gives a table.

    Attributes:
        frames: How many frames were evaluated.
        errors: For each quantity its "mae" and "rmse" over components, their "unit", and the
            "frames" that hold the label.
        groups: The same for each value of the field that the frames were grouped by.
    """

    frames: int
    errors: dict[str, dict[str, Any]]
    groups: dict[str, Metrics] = field(default_factory=dict)

    def __getitem__(self, name: str) -> dict[str, Any]:
        if name not in self.errors:
            raise missing_field((name,), [(known,) for known in self.errors])
        return self.errors[name]

    def __contains__(self, name: str) -> bool:
        return name in self.errors

    def to_dict(self) -> dict[str, Any]:
        groups = {name: group.to_dict() for name, group in self.groups.items()}
        return {"frames": self.frames, "errors": self.errors} | (
            {"groups": groups} if groups else {}
        )

    def __str__(self) -> str:
        rows = [["", "", "MAE", "RMSE", "unit", "frames"]]
        for group, metrics in [("all" * bool(self.groups), self), *self.groups.items()]:
            shown = printable_text(group)
            for name, error in metrics.errors.items():
                numbers = [format_number(error["mae"]), format_number(error["rmse"])]
                rows.append([shown, name, *numbers, error["unit"], str(error["frames"])])
                shown = ""
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        layout = "  ".join(f"{{:{a}{w or ''}}}" for a, w in zip("<<>><>", widths, strict=True))
        return "\n".join(layout.format(*row) for row in rows)


def format_number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:#.4g}"


class ErrorSums:
    """Keeps running sums of errors. Add `sums` over the ranks before asking for `metrics`.

    Attributes:
        sums: [groups, lines + 1, 4] frames, components, absolute and squared errors. The
            last row counts all frames.
    """

    def __init__(
        self, targets: Sequence[Target], groups: Sequence[str], device: torch.device
    ) -> None:
        self.lines = [metric for target in targets for metric in target.metrics()]
        self.groups = list(groups)
        shape = max(len(groups), 1), len(self.lines) + 1, 4
        self.sums = torch.zeros(shape, dtype=torch.float64, device=device)

    def add(self, predicted: Batch, batch: Batch, group_ids: Tensor) -> None:
        """Count a batch whose frames are in the [B] groups of these numbers."""
        self.sums[:, -1, 0].index_add_(0, group_ids, self.sums.new_ones(batch.size))
        for place, metric in enumerate(self.lines):
            target, sums = metric.target, self.sums[:, place]
            errors = target.errors(predicted, batch)
            errors = target.intensive(errors, batch) if metric.divided else errors
            held = target.is_labelled(batch).double()
            components = target.to_rows(batch, held) * errors.shape[1]
            rows = torch.stack([components, errors.abs().sum(1), errors.square().sum(1)], 1)
            sums[:, 0].index_add_(0, group_ids, held)
            sums[:, 1:].index_add_(0, target.to_rows(batch, group_ids), rows)

    def metrics(self) -> Metrics:
        groups = {name: self._metrics(self.sums[place]) for place, name in enumerate(self.groups)}
        whole = self._metrics(self.sums.sum(0))
        return Metrics(whole.frames, whole.errors, groups)

    def _metrics(self, sums: Tensor) -> Metrics:
        *rows, everything = sums.tolist()
        errors = {}
        for metric, (frames, count, absolute, squared) in zip(self.lines, rows, strict=True):
            if count:
                milli = metric.unit.partition("/")[0] == "eV"
                factor = 1000 if milli else 1
                errors[metric.name] = {
                    "mae": factor * absolute / count,
                    "rmse": factor * (squared / count) ** 0.5,
                    "unit": "m" * milli + metric.unit,
                    "frames": int(frames),
                }
        return Metrics(int(everything[0]), errors)
