"""An absent integer or boolean reads as 0. This keeps users' functions from making that a label.

A function gets a batch that notes which fields it reads, and of which it asks who holds them.
Whoever asks is trusted to deal with the absent entries.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from molbatch.errors import MolbatchWarning
from molbatch.keys import CHARGE, FIXED, PBC, Key
from molbatch.ragged import Batch, KeyLike, as_key, show_key, sum_by_molecule
from molbatch.ragged.columns import is_inexact
from molbatch.ragged.meta import is_key, keys_under

# Without these a structure is neutral, not periodic and free to move, just as their 0 says.
_ZERO_BY_DEFAULT = (CHARGE, PBC, FIXED)


def false_zeros(batch: Batch) -> list[Key]:
    """Return the fields in which an absent entry reads as a 0 that could pass for a value."""
    return [
        key
        for key, held in batch.presence.items()
        if isinstance(column := batch.fields.get(key), Tensor)
        and not (is_inexact(column) or key in _ZERO_BY_DEFAULT or held.all())
        and not batch.present_rows(key).all()
    ]


def any_by_molecule(batch: Batch, key: Key, flags: Tensor) -> Tensor:
    """Return [B] whether a molecule has a true entry among flags that are shaped like a field."""
    rows = flags.flatten(1).any(1) if flags.ndim > 1 else flags
    level = batch.level_of(key)
    return sum_by_molecule(batch, rows.long(), level) > 0 if level else rows


class _WatchedBatch(Batch):
    """This batch, and those that its methods make, note what is read and what is asked about."""

    # It has no slots of its own, because `Batch._become` copies whatever `__slots__` names.
    read: set[Key]
    asked: set[Key]

    @classmethod
    def of(cls, batch: Batch, read: set[Key], asked: set[Key]) -> _WatchedBatch:
        watched = cls(batch.size, batch.fields, batch.offsets, batch.presence, batch.meta)
        watched.read, watched.asked = read, asked
        return watched

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.read, self.asked = set(), set()

    def __getitem__(self, index: Any) -> Any:
        if is_key(index):
            self.read.add(as_key(index))
        return super().__getitem__(index)

    def present(self, key: KeyLike) -> Tensor:
        self.asked.add(as_key(key))
        return super().present(key)

    def present_rows(self, key: Key) -> Tensor:
        # Assignment calls this, and its question is not the user's.
        asked = set(self.asked)
        rows = super().present_rows(key)
        self.asked &= asked
        return rows

    def take(self, *arguments: Any) -> Batch:
        return self.of(super().take(*arguments), self.read, self.asked)

    def map_tensors(self, *arguments: Any) -> Batch:
        return self.of(super().map_tensors(*arguments), self.read, self.asked)

    def with_fields(self, *arguments: Any, **options: Any) -> Batch:
        return self.of(super().with_fields(*arguments, **options), self.read, self.asked)


class Watch:
    """A watch follows one call of a user's function on a batch.

    Attributes:
        batch: What to give the function.
    """

    def __init__(self, batch: Batch, caller: str, warned: set[Key]) -> None:
        """`caller` names the function in warnings. Fields in `warned` get no further one."""
        self._caller, self._warned = caller, warned
        self._read: set[Key] = set()
        self._asked: set[Key] = set()
        # The function may write into these columns.
        self._zeros = {key: batch.column(key).clone() for key in false_zeros(batch)}
        self._before = batch.with_fields({})
        self.batch = _WatchedBatch.of(batch, self._read, self._asked) if self._zeros else batch

    def check_selection(self, kept: Tensor) -> None:
        """Warn if a [B] mask that may rest on a false zero keeps a molecule that has one."""
        for key in keys_under(self._unasked(), self._read):
            if (kept & ~self._before.present(key)).any():
                self._warn(key)

    def keep_absent(self, result: Batch) -> Batch:
        """Return the function's result with its copies of absent entries absent too.

        A copy is a cast of a field that was read, or NaN wherever some field is absent. Any other
        new value that may rest on a false zero gets a warning.
        """
        before, unasked = self._before, self._unasked()
        if not before.presence:
            return result
        read = keys_under(unasked, self._read)
        result = Batch(
            result.size, {**result.fields}, result.offsets, {**result.presence}, result.meta
        )
        if result.size != before.size:
            for key in read:
                self._warn(key)
            return result
        suspects: dict[Key, list[Key]] = {key: [] for key in unasked}
        for key, column in result.fields.items():
            if not isinstance(column, Tensor) or self._is_unchanged(result, key):
                continue
            equal = [source for source in unasked if self._is_copy(result, key, source)]
            # Assigning an integer field its own zeros is how one fills it in.
            if key in equal and column.dtype == self._zeros[key].dtype:
                suspects[key] += [key] * (key in read)
            elif sources := [key] if key in equal else [one for one in equal if one in read]:
                held = torch.stack([before.present(source) for source in sources])
                if (held == held[0]).all():
                    self._mark_absent(result, key, held[0])
                    continue
                for source in sources:
                    suspects[source].append(key)
            else:
                if key not in before.fields and is_inexact(column):
                    self._mark_nan_absent(result, key)
                # A copy may also have come by way of another layout, which is not watched.
                unseen = [one for one in equal if is_inexact(column) and column.any()]
                for source in (*read, *unseen):
                    if (result.present(key) & ~before.present(source)).any():
                        suspects[source].append(key)
        for source, keys in suspects.items():
            if keys:
                self._warn(source, keys)
        return result

    def _unasked(self) -> list[Key]:
        asked = keys_under(self._zeros, self._asked)
        return [key for key in self._zeros if key not in asked]

    def _is_unchanged(self, result: Batch, key: Key) -> bool:
        """Return whether a field is held by no more molecules than before, with the same values."""
        old, new = self._before.fields.get(key), result.column(key)
        if not isinstance(old, Tensor) or old.shape != new.shape:
            return False
        if key in self._zeros:
            return not (result.present(key) & ~self._before.present(key)).any()
        return old is new or not self._zeros or bool(((old == new) | (old != old)).all())

    def _is_copy(self, result: Batch, key: Key, source: Key) -> bool:
        """Return whether a column is the field `source`, perhaps cast or with a further axis."""
        old, new = self._zeros[source], result.column(key)
        alike = result.level_of(key) == result.level_of(source) and old.numel() == new.numel()
        return alike and bool((old.double().reshape(new.shape) == new).all())

    def _mark_nan_absent(self, result: Batch, key: Key) -> None:
        """Mark a new field absent in the molecules that lack some field, if all those have NaN."""
        valued = any_by_molecule(result, key, ~result.column(key).isnan())
        for held in self._before.presence.values():
            if not (held.all() or (valued & ~held).any()):
                self._mark_absent(result, key, held)

    @staticmethod
    def _mark_absent(result: Batch, key: Key, held: Tensor) -> None:
        result.presence[key] = result.present(key) & held
        column = result.column(key)
        if is_inexact(column):
            absent = ~result.present_rows(key)
            result.fields[key] = column.index_put((absent,), column.new_tensor(torch.nan))

    def _warn(self, key: Key, written: Sequence[Key] = ()) -> None:
        """Warn once that a field's false zeros may have gone into these fields, or a selection."""
        if key in self._warned:
            return
        self._warned.add(key)
        name = show_key(key)
        held = f"mb.present(batch, {name})"
        outcome = f"chose molecules. To leave those out, add `& {held}` to the condition."
        if written:
            outcome = (
                f"gave them {', '.join(map(show_key, written))}. To leave them absent, use "
                f"torch.where({held}, values, torch.nan); to fill them in, put the value to fill "
                "with in place of NaN."
            )
        warnings.warn(
            f"{self._caller} read {name}, which is absent from some molecules and reads as 0 "
            f"there, and {outcome}",
            MolbatchWarning,
            stacklevel=4,
        )
