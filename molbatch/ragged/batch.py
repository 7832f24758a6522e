"""The packed layout is flat values and offsets. Every other layout converts through it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, Literal, overload

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.utils import _pytree as pytree

from molbatch.devices import check_device
from molbatch.errors import MissingFieldError, MolbatchError
from molbatch.keys import PBC, Key
from molbatch.ragged.collation import split_molecules
from molbatch.ragged.columns import (
    Cast,
    Column,
    Device,
    Indices,
    along_rows,
    as_positions,
    is_inexact,
    is_integer,
    is_scalar_index,
    offsets_of,
    take_rows,
    text_column,
)
from molbatch.ragged.jagged import move_offsets
from molbatch.ragged.meta import (
    NO_META,
    KeyLike,
    Meta,
    as_key,
    as_keys,
    is_key,
    keys_under,
    missing_field,
    outdates_pairs,
    show_key,
)
from molbatch.ragged.packed import merge_batches, replace_columns, replace_molecules, set_field
from molbatch.ragged.summary import describe
from molbatch.ragged.tensordicts import (
    batch_dims,
    build_tree,
    is_group,
    leaves_of,
    nest_leaves,
    show_in_jupyter,
    text_stack,
)


# Users' pickles name this class by its path, and hold the constructor's arguments in order.
class Batch:
    """A batch holds molecules of different sizes, laid end to end. Make one with `mb.pack`.

    `batch["energy"]` is [B], `batch["atoms", "positions"]` is [sum n, 3], and atom indices such as
    `batch["pairs", "i"]` count within the batch. `batch[3]` is a molecule; a slice, list or mask
    gives a batch.

    The constructor and the attributes are for molbatch's own code, and check nothing:
        size: The number of molecules, B.
        fields: A column for each key path. A path that starts with a level has that level's rows;
            any other has B rows. Absent entries hold their blank (NaN, 0 or None).
        offsets: For each level, the [B + 1] int64 bounds of the molecules' rows.
        presence: A [B] mask for each field, or `(level,)`, that some molecules may lack.
        meta: Declarations, the pairs' cutoff and units.
    """

    __slots__ = ("_ids", "fields", "meta", "offsets", "presence", "size")
    # With this, a TensorDictModule reads and sets fields, and does not take a batch for a tensor.
    _is_tensorclass = True

    def __init__(
        self,
        size: int,
        fields: dict[Key, Column],
        offsets: dict[str, Tensor],
        presence: dict[Key, Tensor] | None = None,
        meta: Meta = NO_META,
    ) -> None:
        self.size = size
        self.fields = fields
        self.offsets = offsets
        self.presence = {} if presence is None else presence
        self.meta = meta
        self._ids: dict[str, Tensor] = {}

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[TensorDict]:
        return iter(split_molecules(self))

    def __contains__(self, key: KeyLike) -> bool:
        path = as_key(key)
        return path in self.fields or self._is_batch_ids(path) or bool(self._keys_under(path))

    @overload
    def __getitem__(self, index: Literal["name", "smiles"]) -> list[Any]: ...
    @overload
    def __getitem__(self, index: Literal["atoms", "pairs", "bonds"]) -> TensorDict: ...
    @overload  # Any stands for a user's own text fields and groups.
    def __getitem__(self, index: str | Key) -> Tensor | Any: ...
    @overload
    def __getitem__(self, index: int | np.integer) -> TensorDict: ...
    @overload
    def __getitem__(self, index: Indices) -> Batch: ...
    def __getitem__(self, index: Any) -> object:
        if not is_key(index):
            picked = self.take(as_positions(index, self.size).to(self.device))
            return show_in_jupyter(next(iter(picked))) if is_scalar_index(index) else picked
        key = as_key(index)
        if key in self.fields:
            column = self.fields[key]
            return column if isinstance(column, Tensor) else column.tolist()
        if self._is_batch_ids(key):
            return self.batch_ids(key[0])
        return self._build_group(key)

    def __setitem__(self, index: Any, value: object) -> None:
        if is_key(index):
            self._become(set_field(self, as_key(index), value))
            return
        positions = as_positions(index, self.size)
        new = pack_replacement(value, len(positions), self)
        self._become(replace_molecules(self, positions, new))

    def __delitem__(self, key: KeyLike) -> None:
        if key not in self:
            raise missing_field(as_key(key), self.fields)
        self._become(self.exclude(key))

    def __reduce__(self) -> tuple[Any, ...]:
        return Batch, (self.size, self.fields, self.offsets, self.presence, self.meta)

    def __repr__(self) -> str:
        return describe(self, "Batch")

    def _repr_html_(self) -> str:
        from molbatch.viz.display import batch_html  # Slow, and only Jupyter needs it.

        return batch_html(self)

    def keys(self, include_nested: bool = True, leaves_only: bool = True) -> list[str | Key]:
        """Return every field's key, as you would type it. The arguments are tensordict's."""
        if not (include_nested and leaves_only):
            ends = (range(1, len(key) + 1 if include_nested else 2) for key in self.fields)
            paths = {
                key[:end]: None
                for key, stops in zip(self.fields, ends, strict=True)
                for end in stops
            }
            return [
                p[0] if len(p) == 1 else p for p in paths if p in self.fields or not leaves_only
            ]
        return [key[0] if len(key) == 1 else key for key in self.fields]

    def get(self, key: KeyLike, default: object = None) -> Any:
        """Return `batch[key]`, or `default` if there is no such field or group."""
        return self[as_key(key)] if key in self else default

    def values(self, include_nested: bool = True, leaves_only: bool = True) -> list[Tensor | Any]:
        """Return every field, in the order of `keys`. Text comes as a list."""
        return [self[key] for key in self.keys(include_nested, leaves_only)]

    def items(
        self, include_nested: bool = True, leaves_only: bool = True
    ) -> list[tuple[str | Key, Tensor | Any]]:
        """Return every field with its key."""
        return [(key, self[key]) for key in self.keys(include_nested, leaves_only)]

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as nested dicts, with each level's "batch". Tensors are shared.

        A dict cannot say what is absent, so absent integers and booleans, which would pass for
        real zeros, are an error.
        """
        leaves = {key: self[key] for key in self.fields}
        for key, held in self.presence.items():
            column = self.fields.get(key)
            exact = isinstance(column, Tensor) and not is_inexact(column) and key != PBC
            if exact and not self.present_rows(key).all():
                raise MolbatchError(
                    f"Molecule {int((~held).nonzero()[0])} does not hold {show_key(key)}, which a "
                    "dict would show as 0. Exclude the field, or set it to its .double(), which "
                    "has NaN there."
                )
        return nest_leaves(
            leaves | {(level, "batch"): self.batch_ids(level) for level in self.offsets}
        )

    def set(self, key: KeyLike, value: object) -> Batch:
        """Set a field in place, as `batch[key] = value` does, and return the batch."""
        self[as_key(key)] = value
        return self

    def update(
        self, fields: Mapping[Any, Any] | Batch, keys_to_update: Iterable[KeyLike] | None = None
    ) -> Batch:
        """Set several fields in place, and return the batch. On an error, none is set.

        `fields` is a dict, which may be nested, or a packed batch of molecules of the same sizes,
        such as a model's predictions. That brings its levels, units and absent entries along.
        `keys_to_update` picks some of its fields.
        """
        if isinstance(fields, Batch):
            fields = fields if keys_to_update is None else fields.only(keys_to_update)
            self._become(merge_batches(self, fields))
        elif is_group(fields) and not batch_dims(fields):
            changed, leaves = self, leaves_of(fields)
            for key in keys_under(
                leaves, [()] if keys_to_update is None else as_keys(keys_to_update)
            ):
                if not self._is_batch_ids(key):
                    changed = set_field(changed, key, leaves[key])
            self._become(changed)
        else:
            raise MolbatchError(
                f"update takes a dict of fields or a packed batch, not a {type(fields).__name__}. "
                "Pack any other layout with mb.pack."
            )
        return self

    def apply(self, function: Callable[[Tensor], Tensor]) -> Batch:
        """Return a batch with a function applied to each numeric field. Absent entries stay so.

        It must keep each field's rows, and leave atomic numbers and indices as integers.
        """
        results = {k: function(v) for k, v in self.fields.items() if isinstance(v, Tensor)}
        return replace_columns(self, results)

    def select(self, *keys: KeyLike, strict: bool = True) -> Batch:
        """Return a batch with just these fields, groups and levels. `mb.select` picks molecules.

        With `strict=False`, keys that the batch lacks are passed over.
        """
        for key in as_keys(keys) if strict else ():
            if key not in self and key != (self.level_of(key),):
                raise missing_field(key, self.fields)
        return self.only(keys)

    def exclude(self, *keys: KeyLike) -> Batch:
        """Return a batch without these fields, groups and levels, or what points into them."""
        result = self.without(keys)
        if any(key in self and outdates_pairs(key) for key in as_keys(keys)):
            result.meta = result.meta.without_cutoff()
        return result

    def copy(self) -> Batch:
        """Return a batch with the same tensors, whose fields can be set without changing this."""
        return self.with_fields({})

    def empty(self) -> Batch:
        """Return a batch with the same molecules and levels, and no fields."""
        return self._restrict([], {*self.offsets})

    def cpu(self) -> Batch:
        """Return the batch on the CPU."""
        return self.to("cpu")

    def cuda(self, device: Device | None = None, non_blocking: bool = False) -> Batch:
        """Return the batch on a GPU, by default the current one."""
        return self.to(check_device("cuda" if device is None else device), None, non_blocking)

    @property
    def device(self) -> torch.device:
        """Return the device of the batch's tensors."""
        for values in (self.offsets.values(), self.fields.values()):
            for value in values:
                if isinstance(value, Tensor):
                    return value.device
        return torch.device("cpu")

    def to(
        self,
        device: Device | torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
    ) -> Batch:
        """Move every tensor. `dtype` casts only the floats of levels, and the cell."""
        cast = Cast.of(device, dtype, non_blocking)
        moved = self.map_tensors(cast.move)
        for key, column in moved.fields.items():
            if isinstance(column, Tensor):
                moved.fields[key] = cast.convert(key, column, key[0] in self.offsets)
        return moved

    def pin_memory(self) -> Batch:
        """Return a batch whose tensors are in pinned memory."""
        return self.map_tensors(Tensor.pin_memory)

    def clone(self) -> Batch:
        """Return a batch with copies of the tensors."""
        return self.map_tensors(Tensor.clone)

    def detach(self) -> Batch:
        """Return a batch whose tensors share memory with these and track no gradients."""
        return self.map_tensors(Tensor.detach)

    def level_of(self, key: Key) -> str | None:
        """Return the level that a field sits in, or None for a per-molecule field."""
        return key[0] if key[0] in self.offsets else None

    def index_keys(self) -> list[Key]:
        """Return the keys of the fields that hold indices."""
        return [key for key in self.fields if key[0] in self.offsets and self.meta.is_index(key)]

    def level_offsets(self, level: str) -> Tensor:
        """Return a level's [B + 1] row offsets, or raise an error that lists the levels."""
        if level in self.offsets:
            return self.offsets[level]
        if self.size == 0:
            return torch.zeros(1, dtype=torch.long, device=self.device)
        raise MissingFieldError(
            f"There is no level {level!r}; the levels are {list(self.offsets)}. Make one with "
            "mb.stack(..., per_atom=[...]) or levels=[...], or pairs with mb.neighbors."
        )

    def counts(self, level: str = "atoms") -> Tensor:
        """Return the [B] number of rows that each molecule has in a level."""
        return self.level_offsets(level).diff()

    def rows(self, level: str = "atoms") -> int:
        """Return a level's number of rows, from a shape if possible so that no GPU is awaited."""
        for key, column in self.fields.items():
            if key[0] == level and level in self.offsets:
                return column.shape[0]
        return int(self.level_offsets(level)[-1])

    def batch_ids(self, level: str = "atoms") -> Tensor:
        """Return the [sum n] molecule of each row of a level."""
        if level not in self._ids:
            ids = torch.repeat_interleave(self.counts(level), output_size=self.rows(level))
            if ids.is_inference():
                return ids  # A cached inference tensor would break a later backward pass.
            self._ids[level] = ids
        return self._ids[level]

    def present(self, key: KeyLike) -> Tensor:
        """Return [B] whether each molecule holds a field, a group of fields or a level."""
        path = as_key(key)
        if path in self.presence:
            return self.presence[path]
        whole = path in self.fields or (len(path) == 1 and path[0] in self.offsets)
        held = torch.full((self.size,), whole, dtype=torch.bool, device=self.device)
        for member in [] if whole else self._keys_under(path):
            held = held | self.present(member)
        return held

    def column(self, key: KeyLike) -> Tensor:
        """Return a numeric field's flat values, or raise an error that lists the fields."""
        path = as_key(key)
        if path not in self.fields:
            raise missing_field(path, self.fields)
        column = self.fields[path]
        if not isinstance(column, Tensor):
            raise MolbatchError(f"The field {show_key(path)} holds text; this needs numbers.")
        return column

    def column_or(self, key: Key, default: Tensor) -> Tensor:
        """Return a numeric field in the dtype of `default`, and that wherever it is absent.

        `default` has a row for each molecule, or for each row of the field's level.
        """
        if key not in self.fields:
            return default
        column = self.column(key).to(default.dtype)
        if key not in self.presence:
            return column
        return torch.where(along_rows(self.present_rows(key), column), column, default)

    def present_rows(self, key: Key) -> Tensor:
        """Return whether a field is present, for each row of its level or else each molecule."""
        level = self.level_of(key)
        return self.present(key)[self.batch_ids(level)] if level else self.present(key)

    def take(self, positions: Tensor) -> Batch:
        """Copy the molecules at [n] positions, which are not checked, with one gather a field."""
        offsets, ids, rows, moved_by = {}, {}, {}, {}
        following = positions + 1
        for level, old in self.offsets.items():
            starts = old.index_select(0, positions)
            counts = old.index_select(0, following) - starts
            offsets[level] = offsets_of(counts)
            ids[level] = torch.repeat_interleave(counts)
            moved_by[level] = offsets[level][:-1] - starts
            new_rows = torch.arange(ids[level].shape[0], device=positions.device)
            rows[level] = new_rows - moved_by[level].index_select(0, ids[level])
        fields = {
            key: take_rows(column, rows.get(key[0], positions))
            for key, column in self.fields.items()
        }
        presence = {key: held.index_select(0, positions) for key, held in self.presence.items()}
        taken = Batch(positions.shape[0], fields, offsets, presence, self.meta)
        if not torch.is_inference_mode_enabled():
            taken._ids = ids
        return taken.shift_indices(moved_by)

    def shift_indices(self, by: Tensor | Mapping[str, Tensor]) -> Batch:
        """Add each molecule's [B] shift of a level to the indices into it; by default, of atoms."""
        shifts = by if isinstance(by, Mapping) else {"atoms": by}
        targets = {key: self.meta.index_level(key) or "" for key in self.index_keys()}
        fields: dict[Key, Column] = {}
        per_row: dict[tuple[str, str], Tensor] = {}
        for key, target in targets.items():
            # Indices that are not integers are left for `check_values` to refuse.
            if target in shifts and is_integer(self.fields[key]):
                if (key[0], target) not in per_row:
                    per_row[key[0], target] = shifts[target].index_select(0, self.batch_ids(key[0]))
                old = self.column(key)
                new = old.long() + along_rows(per_row[key[0], target], old)
                # A narrow dtype that counted within a molecule may be too narrow for the batch.
                fits = self.rows(target) - 1 <= torch.iinfo(old.dtype).max
                fields[key] = new.to(old.dtype) if fits else new
        return self.with_fields(fields, presence=self.presence) if fields else self

    def with_local_indices(self) -> Batch:
        """Return the same columns with indices counted within each molecule."""
        return self.shift_indices({level: -first for level, first in self._first_rows().items()})

    def with_batch_indices(self) -> Batch:
        """Return the same columns with local indices counted within the batch again."""
        return self.shift_indices(self._first_rows())

    def with_fields(
        self,
        fields: Mapping[Key, Column],
        *,
        offsets: Mapping[str, Tensor] | None = None,
        presence: Mapping[Key, Tensor] | None = None,
        meta: Meta | None = None,
    ) -> Batch:
        """Return a batch with these columns and levels added or replaced, unchecked and uncopied.

        A column counts as present in every molecule unless `presence` has a mask for it.
        """
        offsets = offsets or {}
        renewed = {*fields, *((level,) for level in offsets)}
        kept = {key: held for key, held in self.presence.items() if key not in renewed}
        result = Batch(
            self.size,
            {**self.fields, **fields},
            {**self.offsets, **offsets},
            {**kept, **(presence or {})},
            meta or self.meta,
        )
        result._ids = {level: ids for level, ids in self._ids.items() if level not in offsets}
        return result

    def only(self, keys: Iterable[KeyLike]) -> Batch:
        """Return a batch with just these fields, groups and levels.

        The counts of atoms always stay, and so do those of any level that a field points into.
        """
        kept = keys_under(self.fields, as_keys(keys))
        return self._restrict(kept, {*self.meta.targets_of(kept), *(key[0] for key in kept)})

    def without(self, keys: Iterable[KeyLike]) -> Batch:
        """Return a batch without these fields, groups and levels, and what points into them.

        The counts of atoms stay for as long as indices or matrices need them.
        """
        paths = as_keys(keys)
        paths += self.meta.dependents(paths)
        kept = [key for key in self.fields if all(key[: len(path)] != path for path in paths)]
        levels = {level for level in self.offsets if (level,) not in paths}
        if "atoms" not in levels:
            pointing = any(key in kept for key in self.index_keys())
            levels |= {"atoms"} if pointing or any(map(self.meta.is_square, levels)) else set()
        return self._restrict(kept, levels)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Batch:
        """Apply a function to every tensor: columns, offsets and presence masks."""
        return Batch(
            self.size,
            {k: function(v) if isinstance(v, Tensor) else v for k, v in self.fields.items()},
            {level: move_offsets(offsets, function) for level, offsets in self.offsets.items()},
            {key: function(held) for key, held in self.presence.items()},
            self.meta,
        )

    def _restrict(self, keys: list[Key], levels: Container[str]) -> Batch:
        offsets = {level: value for level, value in self.offsets.items() if level in levels}
        alive = {*keys, *((level,) for level in offsets)}
        meta = self.meta.restrict(alive, offsets)
        presence = {key: held for key, held in self.presence.items() if key in alive}
        result = Batch(self.size, {key: self.fields[key] for key in keys}, offsets, presence, meta)
        result._ids = {level: ids for level, ids in self._ids.items() if level in offsets}
        return result

    def _first_rows(self) -> dict[str, Tensor]:
        """Return each molecule's [B] first row in every level that some field points into."""
        targets = {self.meta.index_level(key) for key in self.index_keys()}
        return {level: starts[:-1] for level, starts in self.offsets.items() if level in targets}

    def _get_tuple_maybe_non_tensor(self, key: Key, default: object = None) -> Any:
        """Read an input of a TensorDictModule. A missing one is always an error."""
        return self[key]

    def _become(self, other: Batch) -> None:
        for name in self.__slots__:
            setattr(self, name, getattr(other, name))

    def _is_batch_ids(self, key: Key) -> bool:
        return key[1:] == ("batch",) and key[0] in self.offsets

    def _keys_under(self, prefix: Key) -> list[Key]:
        return [key for key in self.fields if key[: len(prefix)] == prefix]

    def _build_group(self, prefix: Key) -> TensorDict:
        level = self.level_of(prefix)
        columns = {key[len(prefix) :]: self.fields[key] for key in self._keys_under(prefix)}
        if prefix == (level,):
            columns["batch",] = self.batch_ids(prefix[0])
        if not columns:
            raise missing_field(prefix, self.fields)
        leaves = {k: v if isinstance(v, Tensor) else text_stack(v) for k, v in columns.items()}
        # It is locked, because a field set on this copy would never reach the batch.
        return build_tree(leaves, [self.rows(level) if level else self.size]).lock_()


@functools.singledispatch
def pack_replacement(value: object, places: int, batch: Batch) -> Batch:
    """Pack the value of `batch[index] = value` as one molecule for each of `places` positions.

    The other layouts are built on `Batch`, so `layouts.py` registers how their types are packed.
    """
    raise layout_error(value)


def layout_error(value: object) -> MolbatchError:
    """Make the error for a value that is in none of the layouts."""
    return MolbatchError(
        f"Expected molecules in the lazy, nested, padded or packed layout, not a "
        f"{type(value).__name__}. Use mb.stack for separate molecules, or mb.read for a file."
    )


def _flatten(batch: Batch) -> tuple[list[Any], Any]:
    tensors = {key: value for key, value in batch.fields.items() if isinstance(value, Tensor)}
    text = tuple(
        (key, None if key in tensors else tuple(value)) for key, value in batch.fields.items()
    )
    return [tensors, batch.offsets, batch.presence], (batch.size, text, batch.meta)


def _unflatten(children: Iterable[Any], context: Any) -> Batch:
    tensors, offsets, presence = children
    size, text, meta = context
    fields = {key: tensors[key] if value is None else text_column(value) for key, value in text}
    return Batch(size, fields, offsets, presence, meta)


def _flatten_with_keys(batch: Batch) -> tuple[list[Any], Any]:
    children, context = _flatten(batch)
    names = map(pytree.GetAttrKey, ("fields", "offsets", "presence"))
    return list(zip(names, children, strict=True)), context


pytree.register_pytree_node(Batch, _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys)
