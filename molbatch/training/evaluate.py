"""A model's errors on labelled data."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from molbatch.data.opening import open_dataset
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.nn import Potential, load_model
from molbatch.nn.committee import evaluating
from molbatch.nn.layers import require_counts
from molbatch.paths import as_path, replacing
from molbatch.ragged import Batch, show_key
from molbatch.training.distributed import Ranks, choose_device
from molbatch.training.labels import STRUCTURE_KEYS, Label, labels_of, name_frames, predict_labels
from molbatch.training.loss import Loss
from molbatch.training.metrics import ErrorSums, Metrics, Quantity, group_names, show_number
from molbatch.training.split import Part, load_part, separate_isolated_atoms, survey

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOTTED_ATOMS = 10_000


def evaluate(
    model: Potential | str | os.PathLike[str],
    data: Any,
    *,
    group_by: str | None = None,
    split: str | os.PathLike[str] | None = None,
    part: str | None = None,
    plot: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    max_atoms: int | None = None,
    **reading: Any,
) -> Metrics:
    """A model's errors on every label that it predicts and the data holds.

    Args:
        model: A model, a model file or a run's folder.
        data: A source as for `mb.read`, a `Dataset`, or any layout.
        group_by: Also give the errors for each value of this field, such as "config_type".
        split: A run's folder or a saved split, to evaluate just one `part` of the data.
        part: "training", "validation" or "test"; by default "test".
        plot: Where to save a parity plot.
        device: By default a model stays where it is, and a file goes to a GPU if there is one.
        max_atoms: About how many atoms go through the model at once.
        **reading: The options of `mb.read`.
    """
    if part is not None and split is None:
        raise MolbatchError("`part` needs `split`, the run that divided the data into parts.")
    if max_atoms is not None:
        require_counts(max_atoms=max_atoms)
    if not isinstance(group_by, str | None):
        raise MolbatchError(f"group_by must name one field of the molecules, not {group_by!r}.")
    if plot is not None and as_path(plot, "plot").suffix.lower() not in (".png", ".pdf", ".svg"):
        raise MolbatchError(f"The plot's name must end in .png, .pdf or .svg, not {str(plot)!r}.")
    if not isinstance(model, Potential):
        model = load_model(model).to(choose_device(device))
    dataset = open_dataset(data, **reading)
    frames = Part.whole(dataset) if split is None else load_part(dataset, split, part or "test")
    survey(frames)
    labels = [label for label in labels_of(model) if frames.holds(label.key)]
    check_labels(model, frames, labels)
    home = model.device
    try:
        model.to(home if device is None else choose_device(device))
        result = Evaluation(model, frames, labels, group_by=group_by, max_atoms=max_atoms)
    finally:
        model.to(home)
    if not result.metrics.errors:
        raise MolbatchError(
            f"The data has no label for what the model predicts: {', '.join(model.targets)}. Its "
            f"fields are {dataset.keys()}. Name the labels with --energy-key and --forces-key."
        )
    if split is None and (lone := len(separate_isolated_atoms(dataset, model.cutoff)[0])):
        warnings.warn(
            f"The errors include isolated atoms ({lone} of {len(frames)} frames), which training "
            "sets aside and which can outweigh all else. See them apart with "
            "--group-by config_type.",
            MolbatchWarning,
            stacklevel=2,
        )
    if plot is not None:
        save_figure(result.parity_plot(), Path(plot))
    return result.metrics


class Evaluation:
    """One pass over a part, in which each frame is seen by exactly one rank.

    Attributes:
        metrics: The errors, over all ranks.
        loss: The training loss on this part, if a `Loss` was given.
    """

    def __init__(
        self,
        model: Potential,
        part: Part,
        labels: Sequence[Label],
        *,
        loss: Loss | None = None,
        ranks: Ranks | None = None,
        group_by: str | None = None,
        max_atoms: int | None = None,
    ) -> None:
        ranks = ranks or Ranks(model.device)
        self._model = model
        labels = [label for label in labels if part.holds(label.key)]
        groups = [] if group_by is None else list_groups(part, group_by)
        numbers = {name: number for number, name in enumerate(groups)}
        sums = ErrorSums(labels, groups, model.device)
        terms = sums.sums.new_zeros(len(labels), 2)
        self._points: dict[Quantity, list[Tensor]] = {
            quantity: []
            for quantity in sums.quantities
            if quantity.divided or quantity.label.kind != "sum"
        }
        keys = [*STRUCTURE_KEYS, *(label.key for label in labels)]
        keys += ([(group_by,)] if group_by else []) + (loss.weight_keys() if loss else [])
        atoms = max_atoms or (400 if model.device.type == "cpu" else 4000)
        stride = max(1, part.atoms() // (PLOTTED_ATOMS * ranks.size))
        with torch.no_grad(), evaluating(model):
            for number, batch in enumerate(part.batches(keys, atoms, ranks.rank, ranks.size)):
                names = group_names(batch, group_by) if group_by else []
                ids = torch.tensor([numbers[name] for name in names] or [0] * batch.size)
                batch = batch.to(model.device)
                predicted = predict_labels(model, batch, labels)
                _require_finite(predicted, batch, labels)
                sums.add(predicted, batch, ids.to(model.device))
                self._keep_points(predicted, batch, with_atoms=number % stride == 0)
                if loss is not None:
                    for term, label in zip(terms, labels, strict=True):
                        term[0] += loss.rows(label, predicted, batch).sum()
                        term[1] += loss.row_weights(label, batch).sum()
        ranks.sum_(sums.sums)
        self.metrics = sums.metrics()
        self.loss = 0.0
        for (penalty, total), label in zip(ranks.sum_(terms).tolist(), labels, strict=True):
            if loss and total:
                self.loss += loss.weights[label] * penalty / total

    def parity_plot(self) -> Figure:
        """Predictions against labels: all of this rank's frames, and a sample of their atoms."""
        from molbatch.viz import parity_plot

        values, units, notes = {}, {}, {}
        for quantity, points in self._points.items():
            if not points:
                continue
            title = quantity.label.name
            if quantity.divided:
                title += " per atom, less references"
            error = self.metrics[quantity.name]
            values[title] = tuple(torch.cat(points, 1).numpy())
            units[title] = quantity.unit
            notes[title] = "\n".join(
                f"{kind.upper()} {show_number(error[kind])} {error['unit']}"
                for kind in ("mae", "rmse")
            )
        return parity_plot(values, units, notes)

    def _keep_points(self, predicted: Batch, batch: Batch, with_atoms: bool) -> None:
        for quantity, points in self._points.items():
            label = quantity.label
            if label.per_atom and points and not with_atoms:
                continue
            both = torch.stack([label.values(batch), label.values(predicted)])
            if quantity.divided:
                # Beside the differences between elements, no error would show.
                model = self._model
                references = both.new_tensor(list(model.references(label.name).values()))
                per_atom = references[
                    model.species_of_number[batch.column(("atoms", "numbers")).long()]
                ]
                sums = both.new_zeros(batch.size).index_add(0, batch.batch_ids(), per_atom)
                both = quantity.of(both - sums.unsqueeze(1), batch)
            held = label.spread(batch, label.frames(batch))
            if held.any():
                points.append(both[:, held].flatten(1).cpu())


def list_groups(part: Part, name: str) -> list[str]:
    """The values of a per-molecule field, as sorted text."""
    part.require((name,))
    names = {group for batch in part.batches([(name,)]) for group in group_names(batch, name)}
    return sorted(names, key=lambda text: (len(text) * text.isdecimal(), text))


def check_labels(model: Potential, part: Part, labels: Sequence[Label]) -> None:
    """Refuse labels that are not finite, or in another unit than the model's."""
    for label in labels:
        unit = part.source.meta.units.get(label.key)
        if unit and model.units.get(label.name, unit) != unit:
            raise MolbatchError(
                f"The model predicts {label.name!r} in {model.units[label.name]}, and the data "
                f"has it in {unit}. Convert the data."
            )
    for batch in part.batches([("pbc",), ("name",), *(label.key for label in labels)]):
        for label in labels:
            wrong = label.frames_with(batch, ~label.values(batch).isfinite().all(1))
            if (wrong := wrong & label.frames(batch)).any():
                raise MolbatchError(
                    f"The label {show_key(label.key)} is not finite in "
                    f"{name_frames(batch, wrong)}. Remove the label from "
                    "such frames, or leave them out."
                )


def save_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as temporary:
        figure.savefig(temporary)


def _require_finite(predicted: Batch, batch: Batch, labels: Sequence[Label]) -> None:
    for label in labels:
        wrong = label.frames_with(batch, ~label.errors(predicted, batch).isfinite().all(1))
        if wrong.any():
            raise MolbatchError(
                f"The predicted {label.name} is not finite in "
                f"{name_frames(batch, wrong)}. Check those structures for "
                "atoms that overlap, and periodic ones for a cell with no volume. If training "
                "has diverged, lower the learning rate."
            )
