"""The frames that play no part in a run: those of weight zero, and those with a wild label."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from molbatch.data.audit.outliers import describe_outliers, find_outliers
from molbatch.data.dataset import Dataset, numbered_chunks, numbered_view
from molbatch.data.groups import number_values
from molbatch.errors import MolbatchWarning
from molbatch.keys import CELL, DATASET_INDEX, NAME, PBC, Key
from molbatch.nn.targets import Target
from molbatch.options import spell_option
from molbatch.ragged import Batch
from molbatch.training.frames import group_names, name_frames
from molbatch.training.loss import RowWeights

NO_FRAMES = torch.zeros(0, dtype=torch.long, device="cpu")


class Screening(TypedDict):
    """What a run leaves out, which its checkpoints keep so that it resumes on the same frames.

    Attributes:
        zero_weight: Whether it leaves out the frames of weight zero.
        outliers: Their positions in each source, by its name.
    """

    zero_weight: bool
    outliers: dict[str, list[int]]


class SortedFrames(NamedTuple):
    """The positions of one source's frames, by their use.

    Attributes:
        unfitted: For each label's key, the frames that no fit of its references or scale may use.
    """

    usable: Tensor = NO_FRAMES
    isolated: Tensor = NO_FRAMES
    weightless: Tensor = NO_FRAMES
    outliers: Tensor = NO_FRAMES
    unfitted: Mapping[Key, Tensor] = {}


class Screen:
    """Sorts the frames of each of a run's sources, and keeps a record of that.

    Args:
        fidelity_key: The field that tells apart sources of labels, each of which is judged alone.
        resumed: The record of a run that has begun already, which is followed.
    """

    def __init__(
        self,
        weights: RowWeights,
        targets: Sequence[Target],
        fidelity_key: str | None,
        resumed: Screening | None,
    ) -> None:
        self.record = resumed or Screening(zero_weight=True, outliers={})
        self._weights, self._fidelity_key = weights, fidelity_key
        searches = resumed is None and weights.settings.outliers == "drop"
        self._judged = {t.key: t for t in targets if searches and not t.is_class}

    def sort(self, name: str, data: Dataset, isolated: Tensor, rest: Tensor) -> SortedFrames:
        """Take what must not count from a source's isolated atoms and the rest of its frames."""
        weightless = self._find_weightless(data)
        rest = without(rest, weightless)
        wrong, unfitted = self._judge_labels(numbered_view(data, rest))
        for key, positions in wrong.items():
            _warn_of_outliers(data, positions, name, key)
        found = torch.cat([NO_FRAMES, *wrong.values()]).unique().tolist()
        outliers = NO_FRAMES.new_tensor(self.record["outliers"].setdefault(name, found))
        usable, isolated = without(rest, outliers), without(isolated, weightless)
        return SortedFrames(usable, isolated, weightless, outliers, unfitted)

    def _find_weightless(self, data: Dataset) -> Tensor:
        keys = [key for key in self._weights.keys() if len(key) == 1]
        chunks = numbered_chunks(data, keys) if keys and self.record["zero_weight"] else ()
        found = (b.column(DATASET_INDEX)[self._weights.of_frames(b) == 0] for b in chunks)
        return torch.cat([NO_FRAMES, *found])

    def _judge_labels(self, frames: Dataset) -> tuple[dict[Key, Tensor], dict[Key, Tensor]]:
        """Return, by label, the frames to leave out of the run, and those to leave out of fits."""

        def counted(key: Key, batch: Batch) -> Tensor:
            return self._weights(self._judged[key], batch) > 0

        needs, wrong, unfitted = [*self._weights.keys(), CELL, PBC], {}, {}
        views = _split_by_field(frames, self._fidelity_key) if self._judged else ()
        found = [find_outliers(view, self._judged, counted, needs) for view in views]
        for key, target in self._judged.items():
            own = [of_source[key] for of_source in found if key in of_source]
            wild = torch.cat([NO_FRAMES, *(one.wrong for one in own)]).sort().values
            unfitted[key] = torch.cat([wild, *(one.extreme for one in own)])
            # A label that is not trained on does not cost its frame, whose others may be right.
            if len(wild) and self._weights.of_target(target):
                wrong[key] = wild
        return wrong, unfitted


def without(positions: Tensor, others: Tensor) -> Tensor:
    """Return those of the positions that are not among the others."""
    return positions[~torch.isin(positions, others)] if len(others) else positions


def _split_by_field(frames: Dataset, field: str | None) -> Iterator[Dataset]:
    if field is None:
        yield frames
        return
    chunks = numbered_chunks(frames, [(field,)])
    ids = torch.from_numpy(number_values(n for batch in chunks for n in group_names(batch, field)))
    # A field with very many values names no sources, and is refused when the model is built.
    for source in ids.unique()[:64]:
        yield numbered_view(frames, (ids == source).nonzero().flatten())


def _warn_of_outliers(data: Dataset, positions: Tensor, source: str, key: Key) -> None:
    batch = data.gather(positions, [NAME]).with_fields({DATASET_INDEX: positions})
    frames = name_frames(batch, torch.ones_like(positions, dtype=torch.bool))
    warnings.warn(
        f"Training leaves out {frames} of the {source}. {describe_outliers(key)} If they are "
        f"right, give {spell_option('outliers', 'keep')}, or fidelity_key if they come from "
        "another method.",
        MolbatchWarning,
        stacklevel=2,
    )
