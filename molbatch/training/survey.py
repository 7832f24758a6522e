"""The one pass over some frames, which finds out all that training and evaluation need first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from molbatch.data.dataset import Dataset, numbered_chunks
from molbatch.errors import MolbatchError
from molbatch.io.repair import require_complete
from molbatch.keys import DEFAULT_STATE, POSITIONS, Key
from molbatch.nn import Potential
from molbatch.nn.preparation import STATE_TOLERANCE, read_numbers, require_atoms
from molbatch.nn.targets import Target, targets_of
from molbatch.ragged import Batch, as_keys, missing_field, show_key
from molbatch.training.element_fit import ElementFit
from molbatch.training.frames import FRAME_KEYS, group_names, name_frames
from molbatch.training.loss import RowWeights

ATOMS_A_CHUNK = 50_000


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

    Attributes:
        atoms: The number of atoms in all frames.
        elements: Their atomic numbers.
        states: The keys of charge and multiplicity, if some frame is not a neutral singlet.
        groups: The values of `group_by`, as text.
        totals: Each target's sum of row weights, by its key.
        fits: The fit for each target that has references, by its key.
    """

    def __init__(
        self,
        frames: Dataset,
        targets: Sequence[Target],
        group_by: str | None = None,
        weights: RowWeights | None = None,
        fit: bool = False,
    ) -> None:
        self.frames, self.atoms = frames, 0
        self.elements: set[int] = set()
        self.states: set[Key] = set()
        self.groups: set[str] = set()
        self.totals = {target.key: 0.0 for target in targets}
        self.fits = {
            target.key: ElementFit() for target in targets if fit and target.has_references
        }
        self._fields = as_keys(frames.keys())
        require_atoms(self._fields)
        self._faults: dict[Key | None, MolbatchError] = {}

        further = [*([(group_by,)] if group_by else []), *(weights.keys() if weights else [])]
        wanted = [key for key in (*self.totals, *further) if key in self._fields]
        masks: dict[Key, list[Tensor]] = {key: [] for key in wanted}
        keys = [key for key in FRAME_KEYS if key != POSITIONS] + wanted
        for batch in numbered_chunks(frames, keys, ATOMS_A_CHUNK):
            with self._defer_fault(None):
                require_complete(batch)
            self.atoms += batch.rows()
            self.elements.update(read_numbers(batch).unique().tolist())
            self.states.update(key for key in DEFAULT_STATE if has_state(batch, key).any())
            self.groups.update(group_names(batch, group_by) if group_by else ())
            for key, parts in masks.items():
                parts.append(batch.present(key))
            for target in targets:
                if target.key in masks and masks[target.key][-1].any():
                    with self._defer_fault(target.key):
                        self._read_labels(target, batch, weights)
        self._held = {key: held for key, m in masks.items() if m and (held := torch.cat(m)).any()}

    def __len__(self) -> int:
        return len(self.frames)

    def holds(self, key: Key) -> bool:
        """Return whether some frame holds a label, a weight or the field to group by."""
        return key in self._held

    def holders(self, key: Key) -> Tensor:
        """Return the positions of the frames that hold such a field."""
        return self._held[key].nonzero().flatten()

    def require(self, key: Key) -> None:
        """Raise an error that lists the fields, unless some frame holds this one."""
        if not self.holds(key):
            raise missing_field(key, [other for other in self._fields if other != key])

    def check_structures(self) -> None:
        """Refuse frames that are incomplete, such as 2D drawings."""
        if None in self._faults:
            raise self._faults[None]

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

    def _read_labels(self, target: Target, batch: Batch, weights: RowWeights | None) -> None:
        rows = target.rows(batch)
        wrong = target.to_frames(batch, ~rows.isfinite().all(1)) & target.is_labelled(batch)
        if wrong.any():
            raise MolbatchError(
                f"The label {show_key(target.key)} is not finite in {name_frames(batch, wrong)}. "
                "Remove the label from such frames, or leave them out."
            )
        if target.key in self.fits:
            self.fits[target.key].add_frames(target, batch, rows)
        if weights is not None:
            self.totals[target.key] += weights.total(target, batch)

    @contextmanager
    def _defer_fault(self, key: Key | None) -> Iterator[None]:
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
