"""Errors with their units. They are float64 sums over frames, so batching cannot change them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from molbatch.nn.classes import CLASS_MEAN, score_class
from molbatch.nn.targets import Class, Target
from molbatch.ragged import Batch, missing_field
from molbatch.ragged.summary import printable_text
from molbatch.training.distributed import Ranks

# The keys of a quantity's entry, with their headings in a table.
ERRORS = {"mae": "MAE", "rmse": "RMSE"}
SCORES = {"auroc": "AUROC", "average_precision": "average precision", "accuracy": "accuracy"}


@dataclass(frozen=True)
class Metrics:
    """Errors by quantity: `metrics["forces"]["mae"]`. Printing it gives a table.

    Attributes:
        frames: How many frames were evaluated.
        errors: For each quantity its "mae" and "rmse" over components, their "unit", and the
            "frames" that hold the label. A class has "auroc", "average_precision" and "accuracy"
            in place of the errors, and "class_mean" is the mean of several classes.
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
        tables = [self._table(ERRORS | {"unit": "unit"}), self._table(SCORES)]
        return "\n\n".join(filter(None, tables)) or "There are no labels to compare with."

    def _table(self, columns: dict[str, str]) -> str:
        rows = [["", "", *columns.values(), "frames"]]
        for group, metrics in [("all" * bool(self.groups), self), *self.groups.items()]:
            shown = printable_text(group)
            for name, error in metrics.errors.items():
                if columns.keys() <= error.keys():
                    cells = [error[k] if k == "unit" else format_number(error[k]) for k in columns]
                    rows.append([shown, printable_text(name, False), *cells, str(error["frames"])])
                    shown = ""
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        sides = ["<", "<", *("<" if name == "unit" else ">" for name in columns), ">"]
        layout = "  ".join(f"{{:{a}{w or ''}}}" for a, w in zip(sides, widths, strict=True))
        return "\n".join(layout.format(*row) for row in rows) if len(rows) > 1 else ""


def format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.0f}" if abs(value) >= 1000 else f"{value:#.4g}"


class ErrorSums:
    """Keeps running sums of errors, and the scores of classes. Call `join` before `metrics`.

    Attributes:
        sums: [groups, lines + 1, 4] frames, components, absolute and squared errors. The
            last row counts all frames.
        scores: For each class, [rows, 3] labels, logits and groups, in parts until `join`.
    """

    def __init__(
        self, targets: Sequence[Target], groups: Sequence[str], device: torch.device
    ) -> None:
        self.lines = [metric for target in targets for metric in target.metrics()]
        self.groups = list(groups)
        shape = max(len(groups), 1), len(self.lines) + 1, 4
        self.sums = torch.zeros(shape, dtype=torch.float64, device=device)
        self.scores = {t: [self.sums.new_zeros(0, 3)] for t in targets if isinstance(t, Class)}

    def add(
        self, predicted: Batch, batch: Batch, group_ids: Tensor, counted: Mapping[Target, Tensor]
    ) -> None:
        """Count the [rows] of each target that `counted` picks, in the frames' [B] groups."""
        self.sums[:, -1, 0].index_add_(0, group_ids, self.sums.new_ones(batch.size))
        for place, metric in enumerate(self.lines):
            target, sums = metric.target, self.sums[:, place]
            held, groups = target.is_labelled(batch), target.to_rows(batch, group_ids)
            sums[:, 0].index_add_(0, group_ids, held.double())
            if isinstance(target, Class):
                columns = target.rows(batch)[:, 0], predicted.column(target.logit_key), groups
                rows = torch.stack([column.double() for column in columns], 1)
                self.scores[target].append(rows[counted[target]])
                continue
            errors = target.errors(predicted, batch).where(counted[target].unsqueeze(1), 0.0)
            errors = target.intensive(errors, batch) if metric.divided else errors
            components = counted[target].double() * errors.shape[1]
            rows = torch.stack([components, errors.abs().sum(1), errors.square().sum(1)], 1)
            sums[:, 1:].index_add_(0, groups, rows)

    def join(self, ranks: Ranks) -> None:
        """Bring together what all ranks have counted."""
        ranks.sum_(self.sums)
        for parts in self.scores.values():
            parts[:] = [ranks.concatenate(torch.cat(parts)).cpu()]

    def metrics(self) -> Metrics:
        groups = {name: self._metrics(place) for place, name in enumerate(self.groups)}
        whole = self._metrics(None)
        return Metrics(whole.frames, whole.errors, groups)

    def _metrics(self, group: int | None) -> Metrics:
        *rows, everything = (self.sums.sum(0) if group is None else self.sums[group]).tolist()
        errors: dict[str, dict[str, Any]] = {}
        for metric, (frames, count, absolute, squared) in zip(self.lines, rows, strict=True):
            if isinstance(metric.target, Class) and frames:
                (scores,) = self.scores[metric.target]
                labels, logits, _ = (scores if group is None else scores[scores[:, 2] == group]).T
                errors[metric.name] = {**score_class(labels, logits), "frames": int(frames)}
            elif count:
                milli = metric.unit.partition("/")[0] == "eV"
                factor = 1000 if milli else 1
                errors[metric.name] = {
                    "mae": factor * absolute / count,
                    "rmse": factor * (squared / count) ** 0.5,
                    "unit": "m" * milli + metric.unit,
                    "frames": int(frames),
                }
        classes = [error for error in errors.values() if "auroc" in error]
        if len(self.scores) > 1 and classes and CLASS_MEAN not in errors:
            known = {name: [c[name] for c in classes if c[name] is not None] for name in SCORES}
            means = {name: fmean(values) if values else None for name, values in known.items()}
            errors[CLASS_MEAN] = {**means, "frames": int(everything[0])}
        return Metrics(int(everything[0]), errors)
