"""The one pass over some frames, which finds out all that training and evaluation need first."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from molbatch.data.dataset import Dataset, numbered_chunks, numbered_view
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.io.doubts import HUGE_STRESS_ADVICE, has_huge_stress
from molbatch.io.repair import require_complete
from molbatch.keys import DATASET_INDEX, DEFAULT_STATE, NAME, POSITIONS, Key
from molbatch.nn import Potential
from molbatch.nn.fields import require_held
from molbatch.nn.preparation import (
    STATE_TOLERANCE,
    STRUCTURE_KEYS,
    find_sources,
    ignored_marks,
    read_numbers,
    require_atoms,
)
from molbatch.nn.targets import Target, targets_of
from molbatch.ragged import Batch, as_keys, missing_field, show_key
from molbatch.training.element_fit import ElementFit
from molbatch.training.frames import FRAME_KEYS, frame_keys, group_names, name_frames
from molbatch.training.loss import RowWeights

ATOMS_A_CHUNK = 50_000
_MARKS = [key for key in FRAME_KEYS if key not in STRUCTURE_KEYS]


class Survey:
    """A survey records the elements, labels, groups and weights that some frames hold.

    A survey comes before the model, and so before it is known which labels count. It therefore
    keeps the faults that it finds, and its checks raise those that matter.

    Args:
        frames: A dataset, or a view whose frames keep their numbers.
        targets: The labels to look for.
        group_by: A field whose values to list.
        weights: How much each frame or atom counts, if the totals of that are needed.
        fit: Whether to prepare the fit of each target's references.
        positions: Whether the frames must have positions.
        unfitted: For each label's key, the numbers of the frames that no fit of it should use.

    Attributes:
        atoms: The number of atoms in all frames.
        elements: Their atomic numbers.
        states: The keys of charge and multiplicity, if some frame is not a neutral singlet.
        groups: The values of `group_by`, as text.
        totals: Each target's sum of row weights, by its key.
        fits: The fit for each target that has references, by its key.
        binary: The keys of the targets whose labels are all 0 or 1.
    """

    def __init__(
        self,
        frames: Dataset,
        targets: Sequence[Target],
        group_by: str | None = None,
        weights: RowWeights | None = None,
        fit: bool = False,
        positions: bool = True,
        unfitted: Mapping[Key, Tensor] | None = None,
    ) -> None:
        self.frames, self.atoms = frames, 0
        self._targets, self._weights, self._unfitted = targets, weights, unfitted or {}
        self.elements: set[int] = set()
        self.states: set[Key] = set()
        self.groups: set[str] = set()
        self.totals = {target.key: 0.0 for target in targets}
        self.fits = {
            target.key: ElementFit() for target in targets if fit and target.has_references
        }
        self._fields = as_keys(frames.keys())
        require_atoms(self._fields, positions)
        self._faults: dict[Key, MolbatchError] = {}
        self.binary = set(self.totals)

        further = [*([(group_by,)] if group_by else []), *(weights.keys() if weights else [])]
        wanted = [key for key in (*self.totals, *further) if key in self._fields]
        masks: dict[Key, list[Tensor]] = {key: [] for key in wanted}
        keys = [key for key in FRAME_KEYS if key != POSITIONS] + wanted
        # Only a file that was read has had a warning, and not a store or molecules in memory.
        unwarned = fit and (bool(frames.path) or HUGE_STRESS_ADVICE not in frames.report.cautions)
        for batch in numbered_chunks(frames, keys, ATOMS_A_CHUNK):
            for mark in _MARKS:
                with self._defer_fault(mark):
                    require_complete(batch.only([mark, NAME, DATASET_INDEX]))
            if unwarned and (huge := has_huge_stress(batch)) is not None and huge.any():
                warnings.warn(HUGE_STRESS_ADVICE, MolbatchWarning, stacklevel=2)
            self.atoms += batch.rows()
            self.elements.update(read_numbers(batch).unique().tolist())
            self.states.update(key for key in DEFAULT_STATE if has_state(batch, key).any())
            self.groups.update(group_names(batch, group_by) if group_by else ())
            for key, parts in masks.items():
                parts.append(batch.present(key))
            for target in targets:
                if target.key in masks and masks[target.key][-1].any():
                    with self._defer_fault(target.key):
                        self._read_labels(target, batch)
        self._held = {key: held for key, m in masks.items() if m and (held := torch.cat(m)).any()}

    def __len__(self) -> int:
        return len(self.frames)

    def holds(self, key: Key) -> bool:
        """Return whether some frame holds a label, a weight or the field to group by."""
        return key in self._held

    def holders(self, key: Key) -> Tensor:
        """Return the positions of the frames that hold such a field."""
        return self._held[key].nonzero().flatten()

    def subset(self, positions: Tensor) -> Survey:
        """Return the survey, with fits, of the frames at these positions."""
        frames = numbered_view(self.frames, positions)
        return Survey(frames, self._targets, None, self._weights, True, False, self._unfitted)

    def label_keys(self, target: Target) -> list[Key]:
        """Return the fields that `is_counted` and `is_fitted` read, besides `FRAME_KEYS`."""
        return [target.key, *(self._weights.keys() if self._weights else [])]

    def is_counted(self, target: Target, batch: Batch) -> Tensor:
        """Return [rows] whether each frame or atom has a label whose weight is not zero."""
        labelled = target.to_rows(batch, target.is_labelled(batch))
        if self._weights and self._weights.keys():
            return labelled & (self._weights(target, batch) != 0)
        return labelled

    def is_fitted(self, target: Target, batch: Batch) -> Tensor:
        """Return [rows] whether each label has a say in the references and scales."""
        counted = self.is_counted(target, batch)
        if len(unfitted := self._unfitted.get(target.key, torch.zeros(0))):
            counted = counted & ~target.to_rows(
                batch, torch.isin(batch.column(DATASET_INDEX), unfitted)
            )
        return counted

    def require(self, key: Key) -> None:
        """Raise an error that lists the fields, unless some frame holds this one."""
        if not self.holds(key):
            raise missing_field(key, [other for other in self._fields if other != key])

    def check_inputs(self, model: Potential) -> None:
        """Refuse frames that are incomplete, such as 2D drawings, or lack what a model requires."""
        for mark in _MARKS:
            if mark in self._faults and mark not in ignored_marks(model):
                raise self._faults[mark]
        if model.requires or len(model.fidelities) > 1:
            for batch in numbered_chunks(self.frames, frame_keys(model, self.frames)):
                require_held(batch, model._further_keys(()))
                find_sources(model, batch)

    def check_labels(self, model: Potential) -> None:
        """Refuse labels of the model's targets that are faulty, or are in another unit."""
        for target in targets_of(model):
            unit = self.frames.meta.units.get(target.key) if self.holds(target.key) else None
            if unit and model.units.get(target.name, unit) != unit:
                raise MolbatchError(
                    f"The model predicts {target.name!r} in {model.units[target.name]}, and the "
                    f"data has it in {unit}. Convert the data."
                )
            if target.key in self._faults:
                raise self._faults[target.key]

    def _read_labels(self, target: Target, batch: Batch) -> None:
        rows, counted = target.rows(batch), self.is_counted(target, batch)
        faulty, fault, advice = target.find_fault(rows)
        if (wrong := target.to_frames(batch, faulty & counted)).any():
            raise MolbatchError(
                f"The label {show_key(target.key)} {fault} in {name_frames(batch, wrong)}. {advice}"
            )
        if target.key in self.binary:
            held = rows[counted]
            self.binary -= set() if ((held == 0) | (held == 1)).all() else {target.key}
        if target.key in self.fits:
            self.fits[target.key].add_frames(target, batch, rows, self.is_fitted(target, batch))
        if self._weights is not None:
            self.totals[target.key] += self._weights.total(target, batch)

    @contextmanager
    def _defer_fault(self, key: Key) -> Iterator[None]:
        try:
            yield
        except MolbatchError as error:
            self._faults.setdefault(key, error)


def has_state(batch: Batch, key: Key) -> Tensor:
    """Return [B] whether each frame has a charge, or a multiplicity, other than the default."""
    if key not in batch.fields:
        return torch.zeros(batch.size, dtype=torch.bool)
    excess = batch.column(key).reshape(batch.size, -1).double() - DEFAULT_STATE[key]
    return batch.present(key) & (excess.abs() >= STATE_TOLERANCE).any(1)
