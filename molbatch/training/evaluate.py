"""A model's errors on labelled data."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import torch
from torch import Tensor

from molbatch.checks import check_whole
from molbatch.data.dataset import numbered_chunks
from molbatch.data.opening import Data, open_dataset
from molbatch.devices import choose_device
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.keys import NUMBERS
from molbatch.nn import Potential, load_model
from molbatch.nn.committee import eval_mode
from molbatch.nn.targets import Metric, Target, targets_of
from molbatch.options import ReadKeywords
from molbatch.paths import PathLike, as_path, replacing
from molbatch.ragged import Batch, sum_by_molecule
from molbatch.training.distributed import Ranks
from molbatch.training.frames import FRAME_KEYS, group_names, name_frames, predict_targets
from molbatch.training.loss import Loss
from molbatch.training.metrics import ErrorSums, Metrics, format_number
from molbatch.training.split import TEST, load_part, separate_isolated_atoms
from molbatch.training.survey import Survey

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOTTED_ATOMS = 10_000


def evaluate(
    model: Potential | PathLike,
    data: Data,
    *,
    group_by: str | None = None,
    split: PathLike | None = None,
    part: str | None = None,
    plot: PathLike | None = None,
    device: str | torch.device | None = None,
    max_atoms: int | None = None,
    **reading: Unpack[ReadKeywords],
) -> Metrics:
    """Return a model's errors on every label that it predicts and the data holds.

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
        max_atoms = check_whole("max_atoms", max_atoms)
    if not isinstance(group_by, str | None):
        raise MolbatchError(f"group_by must name one field of the molecules, not {group_by!r}.")
    if plot is not None and as_path(plot, "plot").suffix.lower() not in (".png", ".pdf", ".svg"):
        raise MolbatchError(f"The plot's name must end in .png, .pdf or .svg, not {str(plot)!r}.")
    if not isinstance(model, Potential):
        model = load_model(model).to(choose_device(device))
    dataset = open_dataset(data, **reading)
    frames = dataset if split is None else load_part(dataset, split, part or TEST)
    targets = targets_of(model)
    survey = Survey(frames, targets, group_by)
    survey.check_structures()
    survey.check_labels(model)
    if group_by is not None:
        survey.require((group_by,))
    home = model.device
    try:
        model.to(home if device is None else choose_device(device))
        result = Evaluation(model, survey, targets, group_by=group_by, max_atoms=max_atoms)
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
        save_figure(result.parity_plot(), as_path(plot, "plot"))
    return result.metrics


class Evaluation:
    """Measures errors in one pass over a part, in which exactly one rank sees each frame.

    Attributes:
        metrics: The errors, over all ranks.
        loss: The training loss on this part, if a `Loss` was given.
    """

    def __init__(
        self,
        model: Potential,
        part: Survey,
        targets: Sequence[Target],
        *,
        loss: Loss | None = None,
        ranks: Ranks | None = None,
        group_by: str | None = None,
        max_atoms: int | None = None,
    ) -> None:
        ranks = ranks or Ranks(model.device)
        self._model = model
        targets = [target for target in targets if part.holds(target.key)]
        group_by = group_by if group_by and part.holds((group_by,)) else None
        # Numbers sort by their value, and come after any other text.
        groups = sorted(part.groups, key=lambda t: (len(t) * t.isdecimal(), t)) if group_by else []
        numbers = {name: number for number, name in enumerate(groups)}
        sums = ErrorSums(targets, groups, model.device)
        terms = sums.sums.new_zeros(len(targets), 2)
        self._points: dict[Metric, list[Tensor]] = {
            metric: [] for metric in sums.lines if metric.divided or not metric.target.extensive
        }
        keys = [*FRAME_KEYS, *(target.key for target in targets)]
        keys += ([(group_by,)] if group_by else []) + (loss.weights.keys() if loss else [])
        atoms = max_atoms or (400 if model.device.type == "cpu" else 4000)
        chunks = numbered_chunks(part.frames, keys, atoms, slice(ranks.rank, None, ranks.size))
        stride = max(1, part.atoms // (PLOTTED_ATOMS * ranks.size))
        with torch.no_grad(), eval_mode(model):
            for number, batch in enumerate(chunks):
                names = group_names(batch, group_by) if group_by else []
                ids = torch.tensor([numbers[name] for name in names] or [0] * batch.size)
                batch = batch.to(model.device)
                predicted = predict_targets(model, batch, targets)
                _require_finite(predicted, batch, targets)
                sums.add(predicted, batch, ids.to(model.device))
                self._keep_points(predicted, batch, with_atoms=number % stride == 0)
                if loss is not None:
                    for term, target in zip(terms, targets, strict=True):
                        term[0] += loss.rows(target, predicted, batch).sum()
                        term[1] += loss.weights(target, batch).sum()
        ranks.sum_(sums.sums)
        self.metrics = sums.metrics()
        self.loss = 0.0
        for (penalty, total), target in zip(ranks.sum_(terms).tolist(), targets, strict=True):
            if loss and total:
                self.loss += loss.weights.of_target(target) * penalty / total

    def parity_plot(self) -> Figure:
        """Plot predictions against labels, for this rank's frames and a sample of their atoms."""
        from molbatch.viz import parity_plot  # matplotlib is slow to import.

        values, units, notes = {}, {}, {}
        for metric, points in self._points.items():
            if not points:
                continue
            title = metric.target.name
            if metric.divided:
                title += " per atom, less references"
            error = self.metrics[metric.name]
            values[title] = tuple(torch.cat(points, 1).numpy())
            units[title] = metric.unit
            notes[title] = "\n".join(
                f"{kind.upper()} {format_number(error[kind])} {error['unit']}"
                for kind in ("mae", "rmse")
            )
        return parity_plot(values, units, notes)

    def _keep_points(self, predicted: Batch, batch: Batch, with_atoms: bool) -> None:
        model = self._model
        for (target, divided), points in self._points.items():
            if target.per_atom and points and not with_atoms:
                continue
            both = torch.stack([target.rows(batch), target.rows(predicted)])
            if divided:
                # Beside the differences between elements, no error would show.
                references = both.new_tensor(list(model.references(target.name).values()))
                species = model.species_of_number[batch.column(NUMBERS).long()]
                sums = sum_by_molecule(batch, references[species])
                both = target.intensive(both - sums.unsqueeze(1), batch)
            held = target.to_rows(batch, target.is_labelled(batch))
            if held.any():
                points.append(both[:, held].flatten(1).cpu())


def save_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as temporary:
        figure.savefig(temporary)


def _require_finite(predicted: Batch, batch: Batch, targets: Sequence[Target]) -> None:
    for target in targets:
        wrong = target.to_frames(batch, ~target.errors(predicted, batch).isfinite().all(1))
        if wrong.any():
            raise MolbatchError(
                f"The predicted {target.name} is not finite in "
                f"{name_frames(batch, wrong)}. Check those structures for "
                "atoms that overlap, and periodic ones for a cell with no volume. If training "
                "has diverged, lower the learning rate."
            )
