"""A model's errors on labelled data."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import torch
from torch import Tensor, nn

from molbatch.checks import check_whole
from molbatch.data.dataset import numbered_chunks
from molbatch.data.labelling.teachers import Teacher, names_teacher
from molbatch.data.opening import Data, open_dataset
from molbatch.devices import choose_device
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.nn import Potential, load_model
from molbatch.nn.calculator_model import CalculatorModel
from molbatch.nn.committee import eval_mode, share_cores
from molbatch.nn.memory_budget import MemoryBudget
from molbatch.nn.prediction import require_as_trained, spare_conformers
from molbatch.nn.preparation import UnseenElementWarning, warn_of_unseen_elements
from molbatch.nn.targets import Kinds, Metric, Target, parse_targets, targets_of
from molbatch.nn.wrapped import linked_model, wrap_module
from molbatch.options import ReadKeywords
from molbatch.paths import PathLike, as_path, replacing
from molbatch.ragged import Batch, as_keys
from molbatch.training.distributed import Ranks
from molbatch.training.frames import (
    frame_keys,
    group_names,
    name_frames,
    predict_targets,
    take_sample,
)
from molbatch.training.loss import Loss, OwnLoss
from molbatch.training.metrics import ErrorSums, Metrics, format_number
from molbatch.training.references import reference_rows
from molbatch.training.split import TEST, load_part, separate_isolated_atoms
from molbatch.training.survey import Survey

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOTTED_ATOMS = 10_000


def evaluate(
    model: nn.Module | PathLike | Teacher,
    data: Data,
    *,
    group_by: str | None = None,
    split: PathLike | None = None,
    part: str | None = None,
    plot: PathLike | None = None,
    device: str | torch.device | None = None,
    max_atoms: int | None = None,
    fidelity: str | None = None,
    layout: str | None = None,
    cutoff: float | None = None,
    targets: Kinds | Sequence[str] | None = None,
    **reading: Unpack[ReadKeywords],
) -> Metrics:
    """Return a model's errors on every label that it predicts and the data holds.

    Args:
        model: A model, any `nn.Module`, a model file, a run's folder or an ASE calculator.
        data: A source as for `mb.read`, a `Dataset`, or any layout.
        group_by: Also give the errors for each value of this field, such as "config_type".
        split: A run's folder or a saved split, to evaluate just one `part` of the data.
        part: "training", "validation" or "test"; by default "test".
        plot: Where to save a parity plot, or ROC curves if all the labels are classes.
        device: By default a model stays where it is, and a file goes to a GPU if there is one.
        max_atoms: About how many atoms go through the model at once.
        fidelity: The source of labels to answer as; by default each frame's own.
        layout: The layout that a module takes, if molbatch has not trained it; by default packed.
        cutoff: Such a module's batch has the pairs within this many Å.
        targets: What such a module returns, if it is not an energy, as for `mb.train`.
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
    if names_teacher(model):
        model = CalculatorModel(model)
    if not isinstance(model, nn.Module):
        model = load_model(as_path(model, "A model file")).to(choose_device(device))
    if (known := linked_model(model)) is None:
        dataset, kinds = open_dataset(data, **reading), parse_targets(targets or {}, "mean")
        known = wrap_module(model, take_sample(dataset), layout, cutoff, kinds)
    else:
        require_as_trained(known, layout, cutoff, targets)
        dataset = open_dataset(data, **spare_conformers(data, reading, known._needs_positions))
    model = known if fidelity is None else known.at_fidelity(fidelity)
    frames = dataset if split is None else load_part(dataset, split, part or TEST)
    survey = Survey(frames, targets_of(model), group_by, positions=model._needs_positions)
    survey.check_inputs(model)
    survey.check_labels(model)
    if model._takes_any_element:
        warn_of_unseen_elements(survey.elements - set(model.elements))
    if group_by is not None:
        survey.require((group_by,))
    home = model.device
    try:
        model.to(home if device is None else choose_device(device))
        result = Evaluation(
            model, survey, targets_of(model), group_by=group_by, max_atoms=max_atoms
        )
    finally:
        model.to(home)
    if not model.targets:
        raise MolbatchError("The module has no targets, only outputs. Score mb.predict's result.")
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
        save_figure(result.parity_plot() or result.roc_curves(), as_path(plot, "plot"))
    return result.metrics


class Evaluation:
    """Measures errors in one pass over a part, in which exactly one rank sees each frame.

    Attributes:
        metrics: The errors, over all ranks.
        terms: Each term of the training loss on this part, if a `Loss` was given.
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
        terms = sums.sums.new_zeros(len(loss.names) if loss else 0, 2)
        self._scores = sums.scores
        self._points: dict[Metric, list[Tensor]] = {
            metric: []
            for metric in sums.lines
            if (metric.divided or not metric.target.extensive) and not metric.target.is_class
        }
        available = as_keys(part.frames.keys())
        keys = [*frame_keys(model, part.frames), *(k for t in targets for k in part.label_keys(t))]
        keys += ([(group_by,)] if group_by else []) + (loss.keys(available) if loss else [])
        # All ranks must cut the same chunks. Each then fits its own into the memory that it has.
        on_cpu = 400 if model._needs_positions else 4000
        atoms = max_atoms or (on_cpu if model.device.type == "cpu" else 16_000)
        budget = MemoryBudget([model], max_atoms and 2 * max_atoms)  # A chunk may overshoot.
        chunks = numbered_chunks(part.frames, keys, atoms, slice(ranks.rank, None, ranks.size))
        stride = max(1, part.atoms // (PLOTTED_ATOMS * ranks.size))
        # Whoever made the survey has named any such elements once.
        named_once = warnings.catch_warnings(action="ignore", category=UnseenElementWarning)
        quiet = named_once if part.elements - set(model.elements) else nullcontext()
        # A user's loss may read forces that this part has no labels for.
        computed = loss.targets if isinstance(loss, OwnLoss) else targets

        def predict(batch: Batch) -> tuple[Batch, Batch]:
            moved = batch.to(model.device)
            return moved, predict_targets(model, moved, computed)

        with torch.no_grad(), eval_mode(model), quiet, share_cores([model]):
            for number, chunk in enumerate(chunks):
                for on_host, (batch, predicted) in budget.run(predict, chunk):
                    names = group_names(on_host, group_by) if group_by else []
                    ids = torch.tensor([numbers[name] for name in names] or [0] * batch.size)
                    counted = {target: part.is_counted(target, batch) for target in targets}
                    _require_finite(predicted, batch, counted)
                    sums.add(predicted, batch, ids.to(model.device), counted)
                    self._keep_points(predicted, batch, counted, with_atoms=number % stride == 0)
                    if loss is not None:
                        terms += loss.sums(predicted, batch)
        sums.join(ranks)
        self.metrics = sums.metrics()
        totals = zip(loss.names if loss else (), ranks.sum_(terms).tolist(), strict=True)
        self.terms = {name: penalty / total for name, (penalty, total) in totals if total}

    def roc_curves(self) -> Figure | None:
        """Plot the ROC curve of each class, if there is any."""
        from molbatch.viz import roc_curves  # matplotlib is slow to import.

        values = {t.name: (rows[:, 0], rows[:, 1]) for t, (rows,) in self._scores.items()}
        return roc_curves(values) if values else None

    def parity_plot(self) -> Figure | None:
        """Plot any predictions against labels, for this rank's frames and some of their atoms."""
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
        return parity_plot(values, units, notes) if values else None

    def _keep_points(
        self, predicted: Batch, batch: Batch, counted: Mapping[Target, Tensor], with_atoms: bool
    ) -> None:
        model = self._model
        for (target, divided), points in self._points.items():
            if target.per_atom and points and not with_atoms:
                continue
            both = torch.stack([target.rows(batch), target.rows(predicted)])
            if divided:
                # Beside the differences between elements, no error would show.
                both = target.intensive(both - reference_rows(model, target, batch, False), batch)
            if (held := counted[target]).any():
                points.append(both[:, held].flatten(1).cpu())


def save_figure(figure: Figure | None, path: Path) -> None:
    if figure is not None:
        with replacing(path) as temporary:
            figure.savefig(temporary)


def _require_finite(predicted: Batch, batch: Batch, counted: Mapping[Target, Tensor]) -> None:
    for target, held in counted.items():
        wrong = target.to_frames(batch, held & ~target.errors(predicted, batch).isfinite().all(1))
        if wrong.any():
            raise MolbatchError(
                f"The predicted {target.name} is not finite in "
                f"{name_frames(batch, wrong)}. Check those structures for "
                "atoms that overlap, and periodic ones for a cell with no volume. If training "
                "has diverged, lower the learning rate."
            )
