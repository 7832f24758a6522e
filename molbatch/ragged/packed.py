"""These functions check and edit packed batches. `Batch`'s own assignment is built on them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import CELL, NUMBERS, PBC, Key
from molbatch.ragged.collation import collate_field, split_column
from molbatch.ragged.columns import (
    Column,
    along_rows,
    as_signed,
    as_value,
    blank_rows,
    blank_value,
    common_dtype,
    is_integer,
    offsets_of,
    segment_sum,
    stays_absent,
    take_rows,
    text_column,
)
from molbatch.ragged.jagged import jagged_rows
from molbatch.ragged.matrices import check_square, entry_atoms
from molbatch.ragged.meta import (
    MATRICES,
    RESERVED_KEY,
    STANDARD_LEVELS,
    check_one_structure,
    is_reserved_in_level,
    merge_meta,
    outdates_pairs,
    show_key,
)
from molbatch.ragged.tensordicts import is_group, plain_text

if TYPE_CHECKING:
    from molbatch.ragged.batch import Batch


_CAST_ADVICE = "To cast only the fields that may be cast, use mb.to(x, dtype=...)."


def _check_integers(key: Key, column: Column) -> None:
    if not is_integer(column):
        raise MolbatchError(
            f"The field {show_key(key)} must hold integers, not {column.dtype}. {_CAST_ADVICE}"
        )


def check_mask(key: Key, column: Column) -> None:
    """Refuse a mask that is no longer boolean."""
    if column.dtype != torch.bool:
        raise MolbatchError(
            f"The mask {show_key(key)} must be boolean, not {column.dtype}. {_CAST_ADVICE}"
        )


def check_values(local: Batch) -> None:
    """Refuse float atomic numbers, masks and indices, and indices that leave their molecule.

    Args:
        local: A batch whose indices still count within each molecule.
    """
    if NUMBERS in local.fields:
        _check_integers(NUMBERS, local.fields[NUMBERS])
    for key, held in local.presence.items():
        check_mask(key, held)
    if local.meta.square and MATRICES in local.offsets:
        check_square(local)
    for key in local.index_keys():
        _check_integers(key, local.fields[key])
        if (target := local.meta.index_level(key)) is None or target not in local.offsets:
            advice = (
                "Name the per-atom fields with mb.stack(..., per_atom=[...])."
                if target == "atoms"
                else "Keep that level too, or drop this field."
            )
            raise MolbatchError(
                f"The field {show_key(key)} holds {'atom' if target == 'atoms' else 'row'} "
                f"indices, but there is no level {target!r}. {advice}"
            )
        _check_range(local, key, target)


def _check_range(local: Batch, key: Key, target: str) -> None:
    indices = local.column(key).long()
    if indices.is_meta:
        return
    ids, counts = local.batch_ids(key[0]), local.counts(target)
    outside = (indices < 0) | (indices >= along_rows(counts[ids], indices))
    if key in local.presence:
        outside &= along_rows(local.presence[key][ids], indices)
    if outside.any():
        where = tuple(outside.nonzero()[0])
        molecule = int(ids[where[0]])
        row, rows = ("atom", "atoms") if target == "atoms" else ("row", f"rows in {target!r}")
        raise MolbatchError(
            f"The field {show_key(key)} of molecule {molecule} points at its {row} "
            f"{int(indices[where])}, but it has {int(counts[molecule])} {rows}. Indices count "
            "from 0, and cannot leave their molecule."
        )


def blank_field(batch: Batch, key: Key, like: Column | None, in_level: bool) -> Column:
    """Return the column for a field that a batch lacks. A level that it lacks too has no rows."""
    if not in_level:
        return blank_rows(key, like, batch.size)
    return blank_rows(key, like, batch.rows(key[0]) if key[0] in batch.offsets else 0)


def cast_field(batch: Batch, key: Key, dtype: torch.dtype | None) -> Column:
    """Return a field's column in a dtype. Absent integers were 0, and as floats they become NaN."""
    column = batch.fields[key]
    if not isinstance(column, Tensor) or column.dtype == dtype:
        return column
    column = column.to(dtype)
    if key in batch.presence:
        column[~batch.present_rows(key)] = blank_rows(key, column, 1)
    return column


def restore_presence(local: Batch, masks: Mapping[Key, Tensor]) -> Batch:
    """Finish a batch that was read from a nested or padded one, and check its values.

    Args:
        local: Its columns, with atom indices that count within each molecule.
        masks: The [B] presence masks that the tensordict kept. They may be out of date.
    """
    local.presence.update((key, held) for key, held in masks.items() if _has(local, key))
    check_values(local)
    for key, held in local.presence.items():
        if key in local.fields:
            local.presence[key] = held | _find_written(local, key, held)
    for key, column in local.fields.items():
        if not isinstance(column, Tensor) and not local.level_of(key):
            named = [entry is not None for entry in column]
            if not all(named):
                local.presence[key] = torch.tensor(named, device=local.device)
    return local.with_batch_indices()


def _find_written(local: Batch, key: Key, held: Tensor) -> Tensor:
    """Return [B] whether each molecule has more than blanks, which shows writes to absent ones."""
    column = local.fields[key]
    if not isinstance(column, Tensor):
        written = torch.tensor(
            [v is not None for v in column], dtype=torch.bool, device=held.device
        )
    else:
        written = column != 0 if blank_value(key, column) == 0 else ~column.isnan()
        written = written.flatten(1).any(1) if written.ndim > 1 else written
    if level := local.level_of(key):
        written = segment_sum(written.long(), local.batch_ids(level), local.size) > 0
    # NaN survives arithmetic, but the 0 of an absent integer does not: 0 + 1 is no label.
    ambiguous = isinstance(column, Tensor) and blank_value(key, column) == 0
    if ambiguous and key not in (CELL, PBC) and (written & ~held).any():
        raise MolbatchError(
            f"Molecule {int((written & ~held).nonzero()[0])} does not hold {show_key(key)}, but "
            "its placeholder was changed. Set the field on a lazy or packed batch, which keeps "
            "track of who holds it, or store the result under a new key."
        )
    return written


def join(batches: Sequence[Batch]) -> Batch:
    """Join packed batches in new memory. A field that only some hold is absent in the rest."""
    batches = [batch.with_local_indices() for batch in batches]
    nonempty = [batch for batch in batches if batch.size] or batches
    holders = [batch for batch in nonempty if batch.fields or batch.offsets] or nonempty
    device = holders[0].device
    if other := next((batch.device for batch in holders if batch.device != device), None):
        raise MolbatchError(f"Cannot join batches on {device} and {other}. Move them with mb.to.")
    levels = dict.fromkeys(level for batch in nonempty for level in batch.offsets)
    keys = dict.fromkeys(key for batch in nonempty for key in batch.fields)
    check_one_structure(keys, levels, [(b.fields, b.offsets, b.meta) for b in nonempty])
    offsets = {}
    for level in levels:
        counts = [
            batch.counts(level)
            if level in batch.offsets
            else torch.zeros(batch.size, dtype=torch.long, device=device)
            for batch in nonempty
        ]
        offsets[level] = offsets_of(torch.cat(counts))
    fields = {key: _join_field(nonempty, key, key[0] in offsets) for key in keys}
    presence = {
        key: torch.cat([batch.present(key).to(device) for batch in nonempty])
        for key in (*keys, *((level,) for level in levels))
        if any(key in batch.presence or not _has(batch, key) for batch in nonempty)
    }
    meta = merge_meta(batch.meta for batch in nonempty)
    size = sum(batch.size for batch in nonempty)
    # Indices that one batch declared and another did not are still local in both.
    return type(batches[0])(size, fields, offsets, presence, meta).with_batch_indices()


def _has(batch: Batch, key: Key) -> bool:
    return key in batch.fields or (len(key) == 1 and key[0] in batch.offsets)


def _join_field(batches: Sequence[Batch], key: Key, in_level: bool) -> Column:
    held = {n: batch.fields[key] for n, batch in enumerate(batches) if key in batch.fields}
    if len({(isinstance(column, Tensor), column.shape[1:]) for column in held.values()}) > 1:
        # A column with no values in it has no say in the result.
        held = {
            n: column for n, column in held.items() if batches[n].present(key).any() and len(column)
        } or dict([held.popitem()])
        kinds = {
            str(list(column.shape[1:])) if isinstance(column, Tensor) else "text"
            for column in held.values()
        }
        if len(kinds) > 1:
            raise MolbatchError(
                f"The field {show_key(key)} has entries of different kinds or shapes "
                f"({', '.join(sorted(kinds))}), so the batches cannot be joined. Rename or drop "
                "it in some, or give it a level."
            )
    tensors = [column for column in held.values() if isinstance(column, Tensor)]
    like = tensors[0] if tensors else None
    if like is not None and any(tensor.dtype != like.dtype for tensor in tensors):
        like = like[:0].to(common_dtype(key, tensors))
    dtype = None if like is None else like.dtype
    parts: list[Any] = [
        cast_field(batch, key, dtype) if n in held else blank_field(batch, key, like, in_level)
        for n, batch in enumerate(batches)
    ]
    return torch.cat(parts) if tensors else np.concatenate(parts)


def select_rows(batch: Batch, masks: Mapping[str, Tensor]) -> Batch:
    """Keep the rows of each level where its [sum n] mask is true, and renumber all indices.

    Rows that point at a dropped row go with it, and matrices lose a dropped atom on both axes.
    """
    if any(map(batch.meta.is_square, masks)):
        raise MolbatchError("Matrices keep an entry for every two atoms. Select atoms instead.")
    keep = _follow_indices(batch, masks)
    if batch.meta.square and MATRICES in batch.offsets and "atoms" in keep:
        first = batch.offsets["atoms"][batch.batch_ids(MATRICES)]
        row, column = (keep["atoms"][first + atom] for atom in entry_atoms(batch))
        keep[MATRICES] = row & column
    result = batch.with_fields({})
    for key in batch.index_keys():
        if (target := batch.meta.index_level(key)) in keep:
            old = batch.column(key)
            result.fields[key] = offsets_of(keep[target].long())[old.long()].to(old.dtype)
    for level, rows in keep.items():
        result = _keep_rows(result, level, rows)
    # Pairs stay complete only if they went with their atoms.
    if "pairs" in keep and masks.keys() != {"atoms"}:
        result.meta = batch.meta.without_cutoff()
    return result


def _follow_indices(batch: Batch, masks: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the masks without the rows that point at a dropped row, directly or through others."""
    keep, changed = dict(masks), list(masks)
    while changed:
        target = changed.pop()
        for key in (key for key in batch.index_keys() if batch.meta.index_level(key) == target):
            indices, level = batch.column(key).long(), key[0]
            # An absent field holds its molecule's first place, which may be past the last row.
            alive = torch.cat([keep[target], keep[target].new_ones(1)])[indices]
            alive |= ~along_rows(batch.present_rows(key), indices)
            alive = alive.flatten(1).all(1) if alive.ndim > 1 else alive
            before = keep.setdefault(level, torch.ones_like(alive))
            if (before & ~alive).any():
                if level == target == "atoms":
                    raise MolbatchError(
                        f"{show_key(key)} points from a kept atom at a dropped one. Keep that "
                        "atom too, or drop the field first."
                    )
                keep[level] = before & alive
                changed.append(level)
    return keep


def _keep_rows(batch: Batch, level: str, keep: Tensor) -> Batch:
    rows = keep.nonzero().squeeze(1)
    fields = {key: take_rows(value, rows) for key, value in batch.fields.items() if key[0] == level}
    offsets = offsets_of(keep.long())[batch.level_offsets(level)]
    return batch.with_fields(fields, offsets={level: offsets}, presence=batch.presence)


def replace_molecules(batch: Batch, positions: Tensor, new: Batch) -> Batch:
    """Return a batch in which those of `new` replace the molecules at [n] positions."""
    # The last of repeated positions wins, as in a Python loop.
    order = np.arange(batch.size)
    order[positions.cpu().numpy()] = batch.size + np.arange(new.size)
    staying = np.flatnonzero(order < batch.size)
    order[order >= batch.size] -= batch.size - len(staying)
    order[staying] = np.arange(len(staying))
    kept = batch.take(torch.as_tensor(staying, device=batch.device))
    joined = join([kept, new.to(batch.device)])
    result = joined.take(torch.as_tensor(order, device=batch.device))
    return result.without([key for key, held in result.presence.items() if not held.any()])


def set_field(batch: Batch, key: Key, value: object) -> Batch:
    """Return a new batch with a field set to a value from a user, after every check."""
    _check_key(batch, key, value)
    column, held_by = _as_column(batch, key, plain_text(value))
    if key in batch.presence:
        level = batch.level_of(key)
        pieces = split_column(column, batch.counts(level).tolist() if level else None)
        before = zip(batch.presence[key].tolist(), pieces, strict=True)
        filled = [held or not stays_absent(key, piece, batch.fields[key]) for held, piece in before]
        held_by = [a and b for a, b in zip(filled, held_by or filled, strict=True)]
    presence = {}
    if held_by and not all(held_by):
        presence[key] = torch.tensor(held_by, device=batch.device)
    changed = batch.with_fields({key: column}, presence=presence)
    blank_absent(changed, key)
    check_values(changed.only([key]).with_local_indices())
    if outdates_pairs(key):
        changed.meta = batch.meta.without_cutoff()
    return changed


def replace_columns(batch: Batch, columns: Mapping[Key, object]) -> Batch:
    """Return a batch with new values for some numeric fields, held by the same molecules."""
    tensors = {key: column for key, column in columns.items() if isinstance(column, Tensor)}
    for key in columns:
        if key not in tensors or tensors[key].shape[:1] != batch.fields[key].shape[:1]:
            raise MolbatchError(
                f"The function must give a tensor with the {len(batch.fields[key])} rows of "
                f"{show_key(key)}. To pick molecules or rows, use mb.select."
            )
    device = next((column.device for column in tensors.values()), batch.device)
    moved = batch.without(tensors).to(device)
    presence = {key: held.to(device) for key, held in batch.presence.items()}
    result = type(batch)(batch.size, batch.fields | tensors, moved.offsets, presence, batch.meta)
    for key, column in tensors.items():
        blank_absent(result, key)
        if outdates_pairs(key) and column is not batch.fields[key]:
            result.meta = result.meta.without_cutoff()
    check_values(result.with_local_indices())
    return result


def merge_batches(batch: Batch, other: Batch) -> Batch:
    """Return a batch with the fields and levels of another one of the same molecules added."""
    other = other.to(batch.device)
    shared = batch.offsets.keys() & other.offsets.keys()
    if other.size != batch.size or not all(
        batch.offsets[n].equal(other.offsets[n]) for n in shared
    ):
        raise MolbatchError(
            f"These {other.size} molecules differ from the batch's {batch.size} in number, or in "
            f"the rows of {sorted(shared)}. Exclude that level from one of the two."
        )
    parts = [(part.fields, part.offsets, part.meta) for part in (batch, other)]
    check_one_structure(batch.fields | other.fields, batch.offsets | other.offsets, parts)
    units = {key: unit for key, unit in batch.meta.units.items() if key not in other.fields}
    meta = merge_meta([replace(batch.meta, units=units), other.meta])
    renewed = [key for key, column in other.fields.items() if column is not batch.fields.get(key)]
    meta = replace(meta, cutoff=None if any(map(outdates_pairs, renewed)) else batch.meta.cutoff)
    return batch.with_fields(
        other.fields, offsets=other.offsets, presence=other.presence, meta=meta
    )


def blank_absent(batch: Batch, key: Key) -> None:
    """Give a numeric field its blank wherever it is absent, in a new column."""
    column = batch.fields[key]
    # An absent index holds its molecule's first place, and torch cannot fill wide unsigned dtypes.
    if key in batch.presence and isinstance(column, Tensor) and not batch.meta.is_index(key):
        absent = ~along_rows(batch.present_rows(key), column)
        blanked = as_signed(column).masked_fill(absent, blank_value(key, column))
        batch.fields[key] = blanked if blanked.dtype == column.dtype else blanked.view(column.dtype)


def _check_key(batch: Batch, key: Key, value: object) -> None:
    level = batch.level_of(key)
    if key[0] == RESERVED_KEY or (level and is_reserved_in_level(key)):
        raise MolbatchError(f"The key {show_key(key)} is reserved. Choose another name.")
    clashes = key == (level,) or any(key[:end] in batch.fields for end in range(1, len(key)))
    if clashes or is_group(value) or (key not in batch.fields and key in batch):
        raise MolbatchError(
            f"{show_key(key)} cannot be both a field and a group of fields. Set one field at "
            'a time, as in batch["atoms", "charges"] = values.'
        )
    if len(key) > 1 and key[0] in STANDARD_LEVELS:
        batch.level_offsets(key[0])


def _as_column(batch: Batch, key: Key, value: Any) -> tuple[Column, list[bool] | None]:
    """Return the value as a column, and which molecules hold it unless all do."""
    level, held_by = batch.level_of(key), None
    jagged = getattr(value, "is_nested", False)
    column = as_value(value.unbind() if jagged and not level else value)
    if jagged and level:
        column = as_rows(batch, value, level)
    elif isinstance(column, list | tuple) and not level:
        # An empty list may be one of text.
        entries = [e if isinstance(e, list) and not e else as_value(e) for e in column]
        column, held_by = collate_field(key, entries, None)
    elif isinstance(column, list | tuple) and level:
        pieces = any(isinstance(entry, Tensor) for entry in column)
        column = as_rows(batch, column, level) if pieces else text_column(column)
    rows = batch.rows(level) if level else batch.size
    found = list(getattr(column, "shape", ()))
    if found[:1] != [rows]:
        unit = f"row of {level!r}" if level else "molecule"
        is_first_matrix = key[0] == MATRICES and not level
        advice = " Declare matrices with mb.stack(..., matrices=[...])." * is_first_matrix
        raise MolbatchError(
            f"The field {show_key(key)} needs {rows} entries, one for each {unit}, but the "
            f"value has shape {found}.{advice}"
        )
    return column.to(batch.device) if isinstance(column, Tensor) else column, held_by


def as_rows(
    batch: Batch, value: Any, level: str, dims: int = 1, real: Tensor | None = None
) -> Tensor:
    """Return a level's [sum n, ...] rows from a list of [n, ...], or a jagged or flat tensor.

    A list is nested `dims` deep. Given a padded batch's mask as `real`, [B, N, ...] is taken too.
    """
    counts, found = batch.counts(level), None
    if isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        pieces = value
        for _ in range(dims - 1):
            pieces = [piece for part in pieces for piece in part]
        pieces = [as_value(piece) for piece in pieces]
        axes = 1 + batch.meta.is_square(level)
        if all(isinstance(piece, Tensor) and piece.ndim >= axes for piece in pieces):
            pieces = [piece.flatten(0, axes - 1) for piece in pieces]
            found = [len(piece) for piece in pieces]
            value = torch.cat([piece for piece in pieces if len(piece)] or pieces)
    elif isinstance(value, list | tuple) and not value:
        value = torch.zeros(0, dtype=torch.bool)
    value = as_value(value)
    if not isinstance(value, Tensor):
        raise MolbatchError(
            f"Expected a tensor with rows for {level!r}, not {type(value).__name__}."
        )
    if value.is_nested:
        value, offsets = jagged_rows(value)
        found = offsets.diff().tolist()
    elif found is None and real is not None and value.shape[: real.ndim] == real.shape:
        cells = value.to(real.device).flatten(0, real.ndim - 1)
        value = take_rows(cells, real.flatten().nonzero().squeeze(1))
    if value.shape[:1] != (batch.rows(level),) or found not in (None, counts.tolist()):
        raise MolbatchError(
            f"The value has {found or list(value.shape)} rows, but {level!r} has "
            f"{batch.rows(level)} rows in {batch.size} molecules. Lay it out like a field of that "
            "level."
        )
    return value.to(batch.device)
