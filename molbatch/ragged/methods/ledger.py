"""A ledger separates a tensordict's fields from its masks, absence and declarations.

tensordict's own methods see only entries. With a ledger taken beforehand, they can be given just
the fields, and the rest can be put right in what they return.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any, TypeAlias

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from molbatch.keys import DATASET_INDEX, FILLER, NUMBERS, PAIR_SHIFT, PBC, Key
from molbatch.ragged.columns import along_rows, as_signed, blank_value, is_inexact, segment_sum
from molbatch.ragged.jagged import as_jagged, jagged_rows
from molbatch.ragged.meta import (
    NO_META,
    RESERVED_KEY,
    STANDARD_LEVELS,
    Meta,
    is_reserved_in_level,
    outdates_pairs,
)
from molbatch.ragged.padded import masks_of, molecule_ids
from molbatch.ragged.tensordicts import (
    build_tree,
    copy_tree,
    is_group,
    leaves_of,
    meta_of,
    new_node,
    put_entry,
    read_extras,
    read_meta,
    reserved_group,
    text_entry,
)

# Like indices, these say what the molecules are, so arithmetic passes over them.
_IDENTITY = (NUMBERS, PAIR_SHIFT, PBC, DATASET_INDEX, FILLER)

_Masks: TypeAlias = Mapping[Key, Tensor]
_Origins: TypeAlias = "dict[Key, tuple[Ledger, Key]]"


class Ledger:
    """This is a snapshot of a nested or padded batch, or of one molecule.

    Attributes:
        fields: The user's fields by key path, without masks and batch ids.
        masks: The mask of each padded level.
        extras: The reserved tensors by kind, each with the shape of the batch.
    """

    def __init__(self, tree: TensorDictBase) -> None:
        reserved = tree.get(RESERVED_KEY, None)
        self.tree, self.shape, self.meta = tree, tree.batch_size, read_meta(reserved)
        self.is_molecule = not self.shape and not is_group(reserved)
        self.masks = {} if self.is_molecule else masks_of(tree)
        self.fields = {
            key: value
            for key, value in leaves_of(tree).items()
            if not (key[0] in self.masks and is_reserved_in_level(key))
        }
        self.extras = {
            kind: {key: one.reshape(self.shape) for key, one in read_extras(reserved, kind).items()}
            for kind in ("present", "counts", "mask_key")
        }
        self.levels = {
            name
            for name, group in tree.items()
            if is_group(group)
            if name in (*STANDARD_LEVELS, *self.meta.levels) or group.batch_dims > len(self.shape)
        }
        self.is_nested = any(map(_is_jagged, self.fields.values()))
        self._versions = {key: _version_of(value) for key, value in self.fields.items()}

    def numeric_keys(self) -> list[Key]:
        """Return the keys of the fields that hold numbers."""
        copies = self.extras["mask_key"]
        return [k for k, v in self.fields.items() if isinstance(v, Tensor) and k not in copies]

    def untracked_keys(self) -> list[Key]:
        """Return the keys of the tensors that torch does not watch for writes."""
        return [key for key in self.numeric_keys() if self._versions[key] is None]

    def is_identity(self, key: Key) -> bool:
        """Return whether a field holds indices, atomic numbers or the like, and no quantity."""
        is_index = key[0] in self.levels and self.meta.is_index(key)
        return (key in _IDENTITY or is_index) and not is_inexact(self.fields[key])

    def bare(self, keys: Iterable[Key], as_rows: bool = False) -> TensorDict:
        """Return a plain tensordict of just these fields, or of their rows with no batch size."""
        fields = {key: self.fields[key] for key in keys}
        if not as_rows:
            return _graft(self.tree, fields)
        fields = {k: jagged_rows(v)[0] if _is_jagged(v) else v for k, v in fields.items()}
        return build_tree(fields, ())

    def like_field(self, key: Key, rows: Any) -> Any:
        """Lay out a result for the rows from `bare` as the field is."""
        old = self.fields.get(key)
        return as_jagged(rows, jagged_rows(old)[1]) if _is_jagged(old) else rows

    def spread(self, values: Tensor, keys: Iterable[Key]) -> TensorDict:
        """Return [B] values as an operand for the rows from `bare`, with an entry for each key."""
        leaves = {}
        for key in keys:
            field = self.fields[key]
            rows, ids = _rows_and_ids(field) if _is_jagged(field) else (field, ...)
            leaves[key] = along_rows(values[ids], rows)
        return build_tree(leaves, ())

    def absent(self, key: Key) -> Tensor | None:
        """Return which molecules lack a field, or None if it is known that none does."""
        if (held := self.extras["present"].get(key)) is None:
            return None
        value = self.fields[key]
        if isinstance(value, Tensor) and is_inexact(value):
            # A mask is out of date where a float has since been written.
            is_blank = torch.isnan if blank_value(key, value) else torch.logical_not
            held = held | self._any_row(key, ~is_blank(value))
        return ~held

    def real_values(self, key: Key) -> Tensor:
        """Return a numeric field as a flat tensor, without padding and absent entries."""
        value, absent = self.fields[key], self.absent(key)
        if value.is_nested:
            rows, ids = _rows_and_ids(value)
            return (rows if absent is None else rows[~absent[ids]]).flatten()
        real = self.masks.get(key[0])
        if absent is not None:
            real = ~absent if real is None else real & along_rows(~absent, real)
        return (value if real is None else value[real]).flatten()

    def fill(self, key: Key, value: Tensor, molecules: Tensor) -> Tensor:
        """Return a field's new value with blanks in the real rows of some molecules."""
        blank, molecules = blank_value(key, value), molecules.to(value.device)
        if value.is_nested:
            rows, ids = _rows_and_ids(value)
            return as_jagged(_fill(rows, molecules[ids], blank), jagged_rows(value)[1])
        if (mask := self.masks.get(key[0])) is not None:
            molecules = mask.to(value.device) & along_rows(molecules, mask)
        return _fill(value, molecules, blank)

    def has_same_rows(self, other: Ledger, levels: Iterable[str]) -> bool:
        """Return whether two batches have their real rows of these levels in the same places."""
        pairs = [(self._rows_of(level), other._rows_of(level)) for level in levels]
        known = [
            (ours, theirs) for ours, theirs in pairs if ours is not None and theirs is not None
        ]
        return all(ours is theirs or ours.equal(theirs.to(ours.device)) for ours, theirs in known)

    def is_cleared(self) -> bool:
        """Return whether this is a padded batch with no real rows, as `zero_` leaves one."""
        return bool(self.masks) and not any(mask.any() for mask in self.masks.values())

    def _rows_of(self, level: str) -> Tensor | None:
        """Return a level's mask or offsets."""
        jagged = (value for key, value in self.fields.items() if key[0] == level)
        first = next(filter(_is_jagged, jagged), None)
        return self.masks.get(level) if first is None else jagged_rows(first)[1]

    def with_results(
        self,
        given: Sequence[Key],
        results: Mapping[Key, Any],
        absent: _Masks,
        zeros: _Masks,
        in_place: bool = False,
        move: Callable[[Tensor], Tensor] | None = None,
    ) -> TensorDictBase:
        """Return the batch with the results of a function of some fields in their places.

        Args:
            given: The fields that the function was given. Those without a result are dropped.
            results: What it made of them.
            absent: For any field, the molecules that lack it.
            zeros: The padding that was 0. It stays so, and goes on adding nothing to a sum.
            in_place: Whether it wrote into the fields, which are then mended in place too.
            move: What it did to the order of molecules, to be done to masks and absence as well.
        """
        device = next((v.device for v in results.values() if isinstance(v, Tensor)), None)
        # A new batch owns its masks and indices, or assigning molecules to it would change this.
        tree = self.tree
        if not in_place:
            tree = copy_tree(tree, lambda key, v: v if key in results else _own_copy(v, device))
        for key in () if in_place else set(given).difference(results):
            del tree[key]
        for key, value in results.items():
            # A field that the function gave back as it was must stay that very tensor.
            is_ready = move or (not in_place and self._is_unchanged(key, results))
            mended = value if is_ready else self._mend_result(key, value, absent, zeros)
            if not in_place or value is not self.fields[key]:
                put_entry(tree, key, mended)
            elif mended is not value:
                value.copy_(mended)
        present = {key: ~lacking.to(device) for key, lacking in absent.items()}
        self.mend(tree, written=results if in_place else (), present=present)
        if move:
            masks = leaves_of(tree.get(RESERVED_KEY), (RESERVED_KEY,))
            masks |= {(level, "mask"): mask for level, mask in masks_of(tree).items()}
            for key, mask in masks.items():
                put_entry(tree, key, move(mask) if isinstance(mask, Tensor) else mask)
        return tree

    def zero_padding(self, keys: Iterable[Key]) -> dict[Key, Tensor]:
        """Return where each padded field has padding that is 0."""
        fields = {key: self.fields[key] for key in keys if key[0] in self.masks}
        return {
            key: along_rows(~self.masks[key[0]], value) & (value == 0)
            for key, value in fields.items()
            if isinstance(value, Tensor)
        }

    def _mend_result(self, key: Key, value: Any, absent: _Masks, zeros: _Masks) -> Any:
        if not isinstance(value, Tensor):
            return value
        if key in zeros and zeros[key].shape == value.shape and value.dtype != torch.bool:
            value = _fill(value, zeros[key].to(value.device), 0)
        return self.fill(key, value, absent[key]) if key in absent else value

    def mend(
        self,
        tree: TensorDictBase,
        source: Ledger | None = None,
        *,
        keep_masks: bool = True,
        written: Container[Key] = (),
        present: _Masks | None = None,
    ) -> None:
        """Put right the masks, absence and declarations of what an edit has made of this batch.

        Args:
            tree: The edited batch, which is changed in place.
            source: The batch that the new values came from.
            keep_masks: Whether lost masks come back, with those of levels that indices point into.
            written: Fields that are known to have been written in place.
            present: Presence masks that are known.
        """
        leaves, masked = leaves_of(tree), {} if self.is_molecule else masks_of(tree)
        fields = {
            k: v for k, v in leaves.items() if not (k[0] in masked and is_reserved_in_level(k))
        }
        kept = {key for key in fields if key not in written and self._is_unchanged(key, fields)}
        origins = self._find_origins(fields, kept, source)
        meta = self._declare(tree, fields, origins)
        if meta.cutoff is not None or (source and source.meta.cutoff is not None):
            meta = replace(meta, cutoff=self._find_cutoff(fields, kept, source))
        if self.is_molecule:
            if meta != meta_of(tree):
                put_entry(tree, (RESERVED_KEY,), text_entry(meta))
            return

        # A level stays if it has fields or a mask, or if it had no entry to lose.
        levels = {key[0] for key in leaves if len(key) > 1}
        levels |= {key[0] for key in self.extras["counts"] if key[0] not in self.levels}
        if keep_masks:
            levels |= {meta.index_level(key) or "" for key in fields if key[0] in self.levels}
            levels |= {"atoms"} if meta.square else set()
        for level in levels:
            origins[level,] = (source if source and level in source.levels else self), (level,)
        extras: dict[str, dict[Key, Tensor]] = {kind: {} for kind in self.extras}
        for kind, (key, (origin, old)) in product(extras, origins.items()):
            if old in origin.extras[kind]:
                extras[kind][key] = origin.extras[kind][old]
        if present is None:
            self._blank_casts(tree, fields, origins)
        else:
            extras["present"].update({key: held for key, held in present.items() if key in fields})
        for level in sorted(levels & self.levels):
            self._keep_rows(tree, level, fields, extras["counts"], keep_masks)
        device = next((v.device for v in fields.values() if isinstance(v, Tensor)), None)
        extras = {kind: {k: v.to(device) for k, v in one.items()} for kind, one in extras.items()}
        is_needed = levels & self.levels or meta != NO_META or any(extras.values())
        if is_needed or RESERVED_KEY in tree.keys():
            put_entry(tree, (RESERVED_KEY,), reserved_group(meta, extras, self.shape))

    def _find_cutoff(
        self, fields: Mapping[Key, Any], kept: set[Key], source: Ledger | None
    ) -> float | None:
        """Return the cutoff of whichever batch all of the geometry and the pairs are from."""
        geometry = set(filter(outdates_pairs, fields))
        if geometry <= kept and geometry == set(filter(outdates_pairs, self.fields)):
            return self.meta.cutoff
        is_theirs = source and geometry == set(filter(outdates_pairs, source.fields))
        return source.meta.cutoff if source and is_theirs and not geometry & kept else None

    def _is_unchanged(self, key: Key, fields: Mapping[Key, Any]) -> bool:
        value = fields[key]
        return value is self.fields.get(key) and _version_of(value) == self._versions[key]

    def _find_origins(
        self, fields: Mapping[Key, Any], kept: set[Key], source: Ledger | None
    ) -> _Origins:
        """Return the batch and the key that each field has come from. A new one has none."""
        renamed = {id(value): key for key, value in self.fields.items()}
        origins = {}
        for key, value in fields.items():
            if (
                source
                and key in source.fields
                and (key not in kept or not isinstance(value, Tensor))
            ):
                origins[key] = source, key
            elif key not in kept and id(value) in renamed and value is not self.fields.get(key):
                origins[key] = self, renamed[id(value)]
            elif key in self.fields:
                origins[key] = self, key
        return origins

    def _declare(self, tree: TensorDictBase, fields: Mapping[Key, Any], origins: _Origins) -> Meta:
        """Return the declarations that the fields bring along from their origins."""
        groups = {name for name, group in tree.items() if is_group(group)}
        meta, units = self.meta.restrict(set(), groups), {}
        for key, (origin, old) in origins.items():
            if old != key and old in fields:
                continue  # A copy under a new name is only numbers.
            for one in dict.fromkeys([self, origin]):
                if old in one.meta.units:
                    units[key] = one.meta.units[old]
                # If its old level is gone, that was renamed with the field in it.
                has_left = len(key) == 1 or (key[0] != old[0] and old[0] in groups)
                if old[0] not in one.levels or has_left:
                    continue
                if one.meta.is_square(old[0]) and key[0] == old[0]:
                    meta = meta.declare_square()
                elif key[0] not in STANDARD_LEVELS and (old[0] in one.meta.levels or key != old):
                    meta = replace(meta, levels=meta.levels | {key[0]})
                target = one.meta.index_level(old)
                if target and (old in one.meta.indices or target != meta.index_level(key)):
                    meta = meta.declare_index(key, target)
        return replace(meta, units=units)

    def _blank_casts(self, tree: Any, fields: Mapping[Key, Any], origins: _Origins) -> None:
        """Turn into NaN the zeros that a cast to floats has made of absent integers."""
        for key, held in self.extras["present"].items():
            old, new = self.fields.get(key), fields.get(key)
            if not isinstance(old, Tensor) or not isinstance(new, Tensor):
                continue
            if is_inexact(new) and not is_inexact(old) and origins[key] == (self, key):
                put_entry(tree, key, self.fill(key, new, ~held & ~self._any_row(key, new != 0)))

    def _keep_rows(
        self,
        tree: TensorDictBase,
        level: str,
        fields: Mapping[Key, Any],
        counts: dict[Key, Tensor],
        keep_masks: bool,
    ) -> None:
        """See that a level's row counts are still known, from a mask, a field or `counts`."""
        held = [value for key, value in fields.items() if key[0] == level]
        if level not in self.masks:
            jagged = [v for k, v in self.fields.items() if k[0] == level and _is_jagged(v)]
            if any(map(_is_jagged, held)):
                counts.pop((level,), None)
            elif jagged:
                counts[level,] = jagged_rows(jagged[0])[1].diff()
        elif (level, "mask") not in tree.keys(True):
            mask = self.masks[level]
            if held and not keep_masks:
                # With the true counts on record, padding that is taken for rows is refused.
                counts[level,] = mask.flatten(len(self.shape)).sum(-1)
                return
            if level not in tree.keys():
                put_entry(tree, (level,), new_node({}, mask.shape))
            put_entry(tree, (level, "mask"), mask)
            put_entry(tree, (level, "batch"), molecule_ids(mask, len(self.shape)))

    def _any_row(self, key: Key, flags: Tensor) -> Tensor:
        """Return whether each molecule has a true flag among a field's real rows."""
        if flags.is_nested:
            rows, ids = _rows_and_ids(flags)
            return segment_sum(rows.unsqueeze(-1).flatten(1).sum(1), ids, self.shape[0]) > 0
        if (mask := self.masks.get(key[0])) is not None:
            flags = flags & along_rows(mask, flags)
        return flags.unsqueeze(-1).flatten(len(self.shape)).any(-1)


def _graft(like: TensorDictBase, leaves: Mapping[Key, Any]) -> TensorDict:
    """Build a plain tensordict from key paths, with the batch sizes of the groups of another."""
    entries = {}
    for name in dict.fromkeys(key[0] for key in leaves):
        below = {key[1:]: value for key, value in leaves.items() if key[0] == name}
        entries[name] = below[()] if () in below else _graft(like.get(name), below)
    return new_node(entries, like.batch_size)


def _own_copy(value: Tensor, device: torch.device | None) -> Tensor:
    return value.clone() if device in (None, value.device) else value.to(device)


def _is_jagged(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_nested


def _version_of(value: object) -> int | None:
    """Return torch's count of the writes to a tensor, or None where it keeps none."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


def _rows_and_ids(jagged: Tensor) -> tuple[Tensor, Tensor]:
    rows, offsets = jagged_rows(jagged)
    return rows, torch.repeat_interleave(offsets.diff(), output_size=len(rows))


def _fill(value: Tensor, where: Tensor, blank: float) -> Tensor:
    filled = as_signed(value).masked_fill(along_rows(where, value), blank)
    return filled if filled.dtype == value.dtype else filled.view(value.dtype)
