"""The lazy layout is a stack of separate molecules, which may differ in sizes and in keys."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase
from torch import Tensor

from molbatch.errors import MolbatchError, OutOfRangeError
from molbatch.keys import Key
from molbatch.ragged.batch import Batch
from molbatch.ragged.collation import collate_field, split_molecules
from molbatch.ragged.columns import (
    Cast,
    Device,
    as_positions,
    as_value,
    blank_rows,
    is_scalar_index,
    stays_absent,
    text_column,
)
from molbatch.ragged.layouts import entries_of, grid_of, molecules_to_assign, pack
from molbatch.ragged.matrices import as_square
from molbatch.ragged.meta import (
    RESERVED_KEY,
    STANDARD_LEVELS,
    KeyLike,
    as_key,
    is_key,
    missing_field,
    outdates_pairs,
    show_key,
)
from molbatch.ragged.molecule import as_molecule, levels_of, move_molecule
from molbatch.ragged.summary import describe
from molbatch.ragged.tensordicts import (
    batch_dims,
    copy_tree,
    is_group,
    leaves_of,
    meta_of,
    new_node,
    plain_text,
    show_in_jupyter,
)


# Users' pickles name this class and `_FieldGroup` by their paths, and hold their attributes.
class LazyStack(LazyStackedTensorDict):
    """This tensordict holds separate molecules. Make one with `mb.stack` or `mb.read`.

    A field of a level reads as a list with a tensor for each molecule. A per-molecule field reads
    as one tensor, or as a list if it is text or its shape varies. Assigning to `x[index]` replaces
    molecules whole.
    """

    # With no members to show them, an empty stack remembers its fields here.
    fields_if_empty: Batch | None = None

    def __getitem__(self, index: Any) -> Any:
        if is_key(index):
            return self._get_field(as_key(index))
        if is_scalar_index(index) and self.stack_dim == 0:
            return show_in_jupyter(self.tensordicts[int(as_positions(index, len(self)))])
        grid = grid_of(self)
        picked = _index_grid(grid, index)
        if not isinstance(picked, np.ndarray):
            return show_in_jupyter(picked)
        if not np.may_share_memory(picked, grid):
            # As with tensors, a slice gives the same molecules and a list or mask new ones.
            picked = _map_grid(copy_tree, picked)
        return stack_grid(picked, self._empty_batch() if picked.size == 0 else None)

    def __setitem__(self, index: Any, value: Any) -> None:
        if is_key(index):
            self._set_field(as_key(index), value)
            return
        grid = grid_of(self)
        places = _index_grid(np.arange(grid.size).reshape(grid.shape), index)
        if min(places.ndim, batch_dims(value)) > 1 and places.shape != tuple(value.batch_size):
            raise MolbatchError(
                f"Cannot assign {list(value.batch_size)} molecules to {list(places.shape)} "
                "places. Give them the same batch size."
            )
        flat = grid.flatten()
        sample = flat[places.flat[0]] if places.size else {}
        new = molecules_to_assign(value, places.size, meta_of(sample), leaves_of(sample))
        flat[places.ravel()] = text_column(new)
        replace_members(self, flat.reshape(grid.shape))

    def __contains__(self, key: Any) -> bool:
        if not is_key(key):
            return super().__contains__(key)
        return any(entry is not None for entry in entries_of(self, as_key(key)))

    def __repr__(self) -> str:
        title = "LazyStack" if self.batch_dims == 1 else f"LazyStack {list(self.batch_size)}"
        try:
            return describe(pack(self), title)
        except MolbatchError:
            fields = ", ".join(map(show_key, self._all_keys()))
            return f"{title} of {self.batch_size.numel()} molecules with the fields {fields}"

    def _repr_html_(self) -> str:
        from molbatch.viz.display import batch_html  # Slow, and only Jupyter needs it.

        return batch_html(self)

    def get(self, key: Any, *args: Any, **kwargs: Any) -> Any:
        plain = is_key(key) and not kwargs.keys() - {"default"}
        if plain and any(isinstance(entry, Tensor) for entry in entries_of(self, as_key(key))):
            return self._get_field(as_key(key))
        entry = super().get(key, *args, **kwargs)
        if plain and entry is (args[0] if args else kwargs.get("default")) and key in self:
            return self._get_field(as_key(key))  # tensordict sees only what all molecules hold.
        return entry

    def set(self, key: Any, item: Any, inplace: bool = False, **kwargs: Any) -> LazyStack:
        if inplace or not is_key(key) or not isinstance(item, Tensor | list):
            return super().set(key, item, inplace, **kwargs)
        self._set_field(as_key(key), item)
        return self

    def setdefault(self, key: Any, default: Any, inplace: bool = False) -> Any:
        # tensordict would overwrite a field that only some molecules hold.
        return self[key] if key in self else super().setdefault(key, default, inplace)

    def _rename(self, old_key: KeyLike, new_key: KeyLike, safe: bool = False) -> LazyStack:
        # tensordict would stop halfway, at the first molecule that lacks the field.
        if old_key not in self:
            raise missing_field(as_key(old_key), self._all_keys())
        if safe and new_key in self:
            raise MolbatchError(f"{show_key(as_key(new_key))} exists. Choose another name.")
        for molecule in self._writable_molecules():
            if old_key in molecule:
                molecule.rename_key_(old_key, new_key)
        return self

    def masked_select(self, mask: Tensor) -> LazyStack:
        return self[mask]

    def to(
        self,
        device: Device | torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
    ) -> LazyStack:
        """Move every tensor. `dtype` casts only the floats of levels, and the cell."""
        return move_lazy(self, Cast.of(device, dtype, non_blocking))

    def _all_keys(self) -> list[Key]:
        return list(dict.fromkeys(key for one in grid_of(self).flat for key in leaves_of(one)))

    def _writable_molecules(self) -> list[Any]:
        molecules = list(grid_of(self).flat)
        if self.is_locked or any(molecule.is_locked for molecule in molecules):
            raise MolbatchError("These molecules are locked. Call unlock_() before changing them.")
        return molecules

    def _empty_batch(self) -> Batch | None:
        """Return a batch with these fields and no molecules, or None if they cannot be packed."""
        try:
            return pack(self)[:0].detach()
        except MolbatchError:
            return None

    def _get_field(self, key: Key) -> Any:
        if self.batch_size.numel() == 0 and key in (empty := pack(self)):
            return [] if empty.level_of(key) else empty[key]
        molecules, entries = list(grid_of(self).flat), entries_of(self, key)
        holders = [(m, e) for m, e in zip(molecules, entries, strict=True) if e is not None]
        if not holders:
            raise missing_field(key, self._all_keys())
        holder, like = holders[0]
        if is_group(like):
            return _FieldGroup.of(self, key, entries, like)
        in_level = key[0] in levels_of(holder, meta_of(holder))
        tensors = all(isinstance(entry, Tensor) for _, entry in holders)
        if tensors and not in_level and all(entry.shape == like.shape for _, entry in holders):
            return collate_field(key, entries, None)[0].reshape(*self.batch_size, *like.shape)
        values = [plain_text(entry) for entry in entries]
        for position, molecule in enumerate(molecules):
            if in_level and values[position] is None:
                rows = len(molecule[key[0]]) if key[0] in molecule.keys() else 0
                if meta_of(holder).is_square(key[0]):
                    values[position] = as_square(blank_rows(key, like.flatten(0, 1), rows**2))
                else:
                    values[position] = blank_rows(key, like, rows) if tensors else [None] * rows
        return text_column(values).reshape(tuple(self.batch_size)).tolist()

    def _set_field(self, key: Key, value: Any) -> None:
        molecules = self._writable_molecules()
        values = value.unbind() if getattr(value, "is_nested", False) else plain_text(value)
        values = [values if isinstance(values, list | tuple) else as_value(values)]
        for length in self.batch_size:
            if not all(_has_entries(part, length) for part in values):
                raise MolbatchError(
                    f"The field {show_key(key)} needs a list or tensor with one entry for each of "
                    f"the {list(self.batch_size)} molecules."
                )
            values = [entry for part in values for entry in part]
        # Check every molecule before changing any.
        entries = entries_of(self, key)
        before = next((entry for entry in entries if entry is not None), None)
        changed = [
            (molecule, _copy_with_field(molecule, position, key, entry))
            for position, (molecule, entry) in enumerate(zip(molecules, values, strict=True))
            if before is None
            or entries[position] is not None
            or not stays_absent(key, entry, before)
        ]
        for molecule, new in changed:
            for name in (key[0], RESERVED_KEY):
                molecule.pop(name, None)
                if name in new.keys():
                    molecule.set(name, new.get(name))


class _FieldGroup(LazyStackedTensorDict):
    """`x["atoms"]` gives this view, so that `x["atoms"]["q"]` reads and sets `x["atoms", "q"]`."""

    _owner: tuple[LazyStack, Key] | None = None

    @classmethod
    def of(cls, owner: LazyStack, key: Key, entries: list[Any], like: Any) -> _FieldGroup:
        groups = [new_node({}, [0] * like.batch_dims) if e is None else e for e in entries]
        if owner.batch_dims > 1:
            groups = stack_grid(text_column(groups).reshape(tuple(owner.batch_size))).tensordicts
        group = cls(*groups, stack_dim=0)
        group._owner = owner, key
        return group

    def __getitem__(self, index: Any) -> Any:
        if self._owner and is_key(index):
            return self._owner[0][*self._owner[1], *as_key(index)]
        return super().__getitem__(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        if self._owner and is_key(index):
            self._owner[0][*self._owner[1], *as_key(index)] = value
        else:
            super().__setitem__(index, value)


def _has_entries(value: Any, length: int) -> bool:
    if isinstance(value, Tensor | TensorDictBase):
        return value.shape[:1] == (length,)
    return isinstance(value, list | tuple) and len(value) == length


def _copy_with_field(
    molecule: TensorDictBase, position: int, key: Key, value: Any
) -> TensorDictBase:
    """Return a checked molecule with just the top-level entry of `key`, and that field set."""
    meta = meta_of(molecule)
    if outdates_pairs(key):
        meta = meta.without_cutoff()
    source = {
        k: v for k, v in leaves_of(molecule).items() if k[0] == key[0] and k[: len(key)] != key
    }
    levels = frozenset(levels_of(molecule, meta)).difference(STANDARD_LEVELS)
    source[key] = value
    if key[0] in levels:
        meta = dataclasses.replace(meta, levels=meta.levels | {key[0]})
    flat: dict[Any, Any] = {path[0] if len(path) == 1 else path: v for path, v in source.items()}
    return as_molecule({**flat, RESERVED_KEY: meta}, position)


def to_lazy(batch: Batch) -> LazyStack:
    """Return a packed batch in the lazy layout."""
    return stack_grid(text_column(split_molecules(batch)), batch if batch.size == 0 else None)


def stack_grid(grid: np.ndarray, fields_if_empty: Batch | None = None) -> LazyStack:
    """Return a lazy stack over the very molecules in an object array, with its shape."""
    if len(grid) == 0:
        stack = LazyStack(stack_dim=0, batch_size=grid.shape[1:])
    else:
        members = grid if grid.ndim == 1 else [stack_grid(part, fields_if_empty) for part in grid]
        stack = LazyStack(*members, stack_dim=0)
    stack.fields_if_empty = fields_if_empty
    return stack


def replace_members(
    stack: LazyStackedTensorDict, grid: np.ndarray, filled: set[int] | None = None
) -> None:
    """Make a stack hold other molecules, of the same batch shape, in place."""
    filled = set() if filled is None else filled
    if stack.is_locked:
        raise MolbatchError("This lazy stack is locked. Call unlock_() before changing it.")
    for position, part in enumerate(np.moveaxis(grid, stack.stack_dim, 0)):
        member = stack.tensordicts[position]
        # One inner stack may sit in several places, as in lazy_stack([x] * 3).
        if grid.ndim > 1 and isinstance(member, LazyStackedTensorDict) and id(member) not in filled:
            filled.add(id(member))
            replace_members(member, part, filled)
        else:
            stack.tensordicts[position] = stack_grid(part) if grid.ndim > 1 else part


def _map_grid(function: Callable[[Any], Any], grid: np.ndarray) -> np.ndarray:
    return text_column([function(molecule) for molecule in grid.flat]).reshape(grid.shape)


def _index_grid(grid: np.ndarray, index: Any) -> Any:
    if isinstance(index, slice):
        as_positions(index, 0)  # Refuses a bad slice.
        return grid[index]
    if not isinstance(index, tuple) and getattr(index, "ndim", 1) <= 1:
        positions = as_positions(index, len(grid)).cpu().numpy()
        return grid[positions[0] if is_scalar_index(index) else positions]
    parts = index if isinstance(index, tuple) else (index,)
    try:
        return grid[tuple(p.cpu().numpy() if isinstance(p, Tensor) else p for p in parts)]
    except IndexError as error:
        raise OutOfRangeError(f"Cannot index {list(grid.shape)} molecules: {error}.") from error


def move_lazy(stack: LazyStackedTensorDict, cast: Cast) -> LazyStack:
    """Return a new lazy stack with its tensors moved and cast."""
    fields = getattr(stack, "fields_if_empty", None)
    grid = _map_grid(lambda molecule: move_molecule(molecule, cast), grid_of(stack))
    return stack_grid(grid, None if fields is None else fields.to(*cast))
