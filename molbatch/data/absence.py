"""An absent entry reads as 0 or NaN. This keeps users' functions from making a label of that.

While a function runs, each torch operation passes on which partly absent fields its result comes
from, and whether their masks went into it too. Whoever uses the mask has dealt with the blanks.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from molbatch.errors import MolbatchWarning
from molbatch.keys import CELL, CHARGE, FIXED, FIXED_AXES, PBC, Key
from molbatch.ragged import Batch, show_key, sum_by_molecule
from molbatch.ragged.columns import is_inexact
from molbatch.ragged.jagged import jagged_values
from molbatch.ragged.packed import blank_absent

# Without these a structure is neutral, not periodic and free to move, just as their 0 says.
_ZERO_BY_DEFAULT = (CHARGE, CELL, PBC, FIXED, FIXED_AXES)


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


class _Origin(NamedTuple):
    """The fields whose values went into a tensor, and those whose absence did."""

    values: frozenset[Key] = frozenset()
    masks: frozenset[Key] = frozenset()

    def __or__(self, other: _Origin) -> _Origin:
        return _Origin(self.values | other.values, self.masks | other.masks)


class Watch(TorchFunctionMode):
    """Enter a watch around one call of a user's function on a batch, and then judge the result."""

    def __init__(self, batch: Batch, caller: str, warned: set[Key]) -> None:
        """`caller` names the function in warnings. Fields in `warned` get no further one."""
        super().__init__()
        self._caller, self._warned, self._before = caller, warned, batch.copy()
        self._origins = WeakTensorKeyDictionary()
        # What has left torch, as by `numpy()`, may have gone into any new field.
        self._escaped = _Origin()
        for key, held in batch.presence.items():
            column = batch.fields.get(key)
            if isinstance(column, Tensor) and key not in _ZERO_BY_DEFAULT and not held.all():
                self._note(column, _Origin(values=frozenset([key])))
                self._note(held, _Origin(masks=frozenset([key])))
        self._is_needed = bool(self._origins)

    def __enter__(self) -> Watch:
        return super().__enter__() if self._is_needed else self

    def __exit__(self, *error: Any) -> None:
        if self._is_needed:
            super().__exit__(*error)

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        result = function(*arguments, **(named or {}))
        origin, name = self._origin_of(arguments, named), getattr(function, "__name__", "")
        if not any(origin) or name.startswith("new_") or name.endswith("_like"):
            return result
        if "nan" in name or name == "isfinite":
            origin |= _Origin(masks=origin.values)
        if name in ("numpy", "__array__"):
            self._escaped |= origin
        elif name in ("tolist", "item"):  # molbatch itself lists masks, for instance to assign.
            self._escaped |= _Origin(values=origin.values - origin.masks)
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        for tensor in _tensors_in(arguments[0] if writes else result):
            self._note(tensor, origin)
            if writes and tensor._base is not None:
                self._note(tensor._base, origin)
        return result

    def check_selection(self, kept: Tensor) -> None:
        """Warn if a [B] mask that rests on a field's blanks keeps a molecule that lacks it."""
        origin = self._origin_of(kept) | self._escaped
        for key in sorted(origin.values - origin.masks):
            if (kept & ~self._before.present(key)).any():
                self._warn(key)

    def keep_absent(self, result: Batch) -> Batch:
        """Return the function's result, with what it made of absent entries absent too.

        That is a cast of a field, or NaN wherever the field is absent. Any other value that comes
        from a blank stands, with a warning.
        """
        if not self._is_needed:
            return result
        given, result = result, result.copy()
        same_size = result.size == self._before.size
        suspects: dict[Key, list[Key]] = {}
        for key, column in given.fields.items():
            if not isinstance(column, Tensor):
                continue
            origin = self._origin_of(column)
            if any(self._escaped) and not _is_same(column, self._before.fields.get(key)):
                origin |= self._escaped
            for source in sorted(origin.values):
                if source == key and given.present(key).sum() <= self._before.present(key).sum():
                    continue
                # The result's own mask still fits if the function has reordered the molecules.
                if source != key and source in given.presence:
                    held = given.presence[source]
                elif same_size:
                    held = self._before.present(source)
                else:
                    held = torch.full((result.size,), source == key)
                if not (result.present(key) & ~held).any():
                    continue
                valued = any_by_molecule(result, key, ~result.column(key).isnan())
                handled = source in origin.masks
                if not (valued & ~held).any() or (
                    not handled and self._is_cast(given, key, source)
                ):
                    _mark_absent(result, key, held)
                elif not handled:
                    suspects.setdefault(source, []).append(key)
        for source, keys in suspects.items():
            self._warn(source, keys if same_size else ())
        return result

    def _origin_of(self, *values: object) -> _Origin:
        origins = (self._origins.get(tensor) for tensor in _tensors_in(values))
        return reduce(or_, filter(None, origins), _Origin())

    def _note(self, tensor: Tensor, origin: _Origin) -> None:
        self._origins[tensor] = origin | self._origins.get(tensor, _Origin())

    def _is_cast(self, result: Batch, key: Key, source: Key) -> bool:
        """Return whether a column comes from `source` alone, and has its values."""
        old, new = self._before.column(source), result.column(key)
        # Assigning an integer field its own zeros is how one fills it in.
        if self._origin_of(new).values != {source} or (key == source and new.dtype == old.dtype):
            return False
        if result.level_of(key) != self._before.level_of(source) or old.numel() != new.numel():
            return False
        same = new.reshape(old.shape) == old.to(new.dtype)
        return bool((same | old.isnan()).all())

    def _warn(self, key: Key, written: Sequence[Key] = ()) -> None:
        """Warn once that a field's blanks may have gone into these fields, or a selection."""
        if key in self._warned:
            return
        self._warned.add(key)
        name, blank = show_key(key), "NaN" if is_inexact(self._before.column(key)) else 0
        held = f"mb.present(batch, {name})"
        outcome = f"chose molecules. To leave those out, add `& {held}` to the condition."
        if written:
            outcome = (
                f"gave them {', '.join(map(show_key, written))}. To leave them absent, use "
                f"torch.where({held}, values, torch.nan); to fill them in, put the value to fill "
                "with in place of NaN."
            )
        warnings.warn(
            f"{self._caller} read {name}, which is absent from some molecules and reads as "
            f"{blank} there, and {outcome}",
            MolbatchWarning,
            stacklevel=4,
        )


def _tensors_in(values: object) -> list[Tensor]:
    """Return the tensors in nested arguments or results. A jagged one stands for its values."""
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
    return [jagged_values(t) if t.layout == torch.jagged else t for t in tensors]


def _is_same(new: Tensor, old: object) -> bool:
    alike = isinstance(old, Tensor) and (old.shape, old.dtype) == (new.shape, new.dtype)
    return alike and bool(((new == old) | new.isnan()).all())


def _mark_absent(batch: Batch, key: Key, held: Tensor) -> None:
    batch.presence[key] = batch.present(key) & held
    blank_absent(batch, key)
