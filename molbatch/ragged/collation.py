"""Separate molecules are collated into packed columns here, and split out of them again."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged.columns import Column, blank_rows, offsets_of, text_column, to_common_dtype
from molbatch.ragged.matrices import as_square
from molbatch.ragged.meta import (
    MATRICES,
    RESERVED_KEY,
    STANDARD_LEVELS,
    Meta,
    is_reserved_in_level,
    merge_meta,
    show_key,
)
from molbatch.ragged.molecule import as_molecule, build_molecule, reserved_name_error
from molbatch.ragged.tensordicts import is_group, is_uneven, plain_text, read_meta

if TYPE_CHECKING:
    from molbatch.ragged.batch import Batch


def collate_columns(
    molecules: Sequence[TensorDict],
) -> tuple[dict[Key, Column], dict[str, Tensor], dict[Key, Tensor], Meta]:
    """Return the fields, offsets, presence masks and declarations of a batch of these molecules.

    Each field takes one concatenation. Atom indices still count within each molecule.
    """
    size = len(molecules)
    top = _entries_by_name(molecules)
    reserved = top.pop(RESERVED_KEY, [None] * size)
    meta = merge_meta(map(read_meta, reserved))
    values: dict[Key, list[Any]] = {}
    counts: dict[str, list[int]] = {}
    absent_levels: dict[Key, list[bool]] = {}
    for name, entries in top.items():
        held = [entry for entry in entries if entry is not None]
        if is_group(held[0]):
            sizes = [
                None if entry is None else getattr(entry, "batch_size", ()) for entry in entries
            ]
            if name in STANDARD_LEVELS or name in meta.levels or any(sizes):
                if () in sizes and all(map(is_group, held)):
                    level = Meta(levels=frozenset([name]))
                    declared = [as_molecule(one, n, (), level) for n, one in enumerate(molecules)]
                    return collate_columns(declared)
                axes = 1 + meta.is_square(name)
                counts[name] = [shape[0] ** axes if shape else 0 for shape in sizes]
                if len(held) < size:
                    absent_levels[name,] = [entry is not None for entry in entries]
        _collect_leaves((name,), entries, values)

    fields, partial = {}, dict(absent_levels)
    for key, entries in values.items():
        if key[0] in counts and is_reserved_in_level(key):
            raise reserved_name_error(key, [entry is not None for entry in entries].index(True))
        if key[0] in counts and meta.is_square(key[0]):
            entries = [None if entry is None else entry.flatten(0, 1) for entry in entries]
        fields[key], held_by = collate_field(key, entries, counts.get(key[0]))
        if held_by is not None:
            partial[key] = held_by
    device = next((v.device for v in fields.values() if isinstance(v, Tensor)), None)
    offsets = {level: offsets_of(torch.tensor(n, device=device)) for level, n in counts.items()}
    presence = {key: torch.tensor(held_by, device=device) for key, held_by in partial.items()}
    return fields, offsets, presence, meta


def _entries_by_name(groups: Sequence[Any]) -> dict[str, list[Any]]:
    """Return, for each name in any group, every group's entry for it or None."""
    columns: dict[str, list[Any]] = {}
    for position, group in enumerate(groups):
        if group is not None:
            for name, value in group.items():
                if name not in columns:
                    columns[name] = [None] * len(groups)
                columns[name][position] = value
    return columns


def _collect_leaves(key: Key, entries: list[Any], values: dict[Key, list[Any]]) -> None:
    """Add to `values` every field at or below `key`, with each molecule's entry or None."""
    samples = {type(entry): entry for entry in entries if entry is not None}.values()
    kinds = {is_group(sample) for sample in samples}
    if kinds == {False}:
        values[key] = entries
        return
    if len(kinds) > 1:
        raise MolbatchError(
            f"{show_key(key)} is a field in some molecules and a group of fields in others. "
            "Rename one of the two."
        )
    if any(type(sample) is not TensorDict for sample in samples) and any(map(is_uneven, entries)):
        raise MolbatchError(
            f"{show_key(key)} is a lazy stack of uneven parts within one molecule, so it cannot "
            "be made dense. Exclude it, or give mb.stack those parts as the molecules."
        )
    for name, children in _entries_by_name(entries).items():
        _collect_leaves((*key, name), children, values)


def collate_field(
    key: Key, entries: list[Any], counts: list[int] | None
) -> tuple[Column, list[bool] | None]:
    """Join the molecules' entries for a field, and say which molecules hold it unless all do.

    An entry of None is absent, and gets blanks. `counts` has each molecule's rows in the field's
    level, and is None for a per-molecule field.
    """
    in_level = counts is not None
    if all(issubclass(kind, Tensor) for kind in set(map(type, entries))):
        return _concatenate(key, entries, in_level), None
    entries = [plain_text(entry) for entry in entries]
    held_by = [entry is not None for entry in entries]
    partial = None if all(held_by) else held_by
    tensors = [entry for entry in entries if isinstance(entry, Tensor)]
    if not tensors:
        if counts is not None:
            pieces = zip(entries, counts, strict=True)
            entries = [row for rows, n in pieces for row in ([None] * n if rows is None else rows)]
        return text_column(entries), partial
    _check_alike(key, entries, in_level)
    like = to_common_dtype(key, tensors)[0]
    blank = None if in_level else blank_rows(key, like.unsqueeze(0), 1)[0]
    for position, entry in enumerate(entries):
        if isinstance(entry, Tensor):
            continue
        if entry is not None and (counts is None or counts[position]):
            raise MolbatchError(
                f"The field {show_key(key)} holds numbers in some molecules, but {entry!r} in "
                f"molecule {position}. Make it one or the other."
            )
        entries[position] = blank if counts is None else blank_rows(key, like, counts[position])
    return _concatenate(key, entries, in_level), partial


def _concatenate(key: Key, tensors: list[Tensor], in_level: bool) -> Tensor:
    parts = to_common_dtype(key, tensors)
    try:
        return torch.cat(parts) if in_level else torch.stack(parts)
    except RuntimeError:
        _check_alike(key, tensors, in_level)
        raise


def _check_alike(key: Key, entries: list[Any], in_level: bool) -> None:
    name = show_key(key)
    held = [(n, entry) for n, entry in enumerate(entries) if isinstance(entry, Tensor)]
    first, like = held[0]
    for position, tensor in held:
        if tensor.device != like.device:
            raise MolbatchError(
                f"The field {name} is on {like.device} in molecule {first} and on {tensor.device} "
                f"in molecule {position}. Move the molecules to one device with mb.to."
            )
        if tensor.shape[in_level:] != like.shape[in_level:]:
            advice = (
                f"If it has a row for each atom, say so: mb.stack(molecules, per_atom=[{name}]). "
                "If it is atom by atom, name it in matrices=[...]. "
                "For other rows, put it in a top-level group and name that in levels=[...]."
            )
            raise MolbatchError(
                f"The field {name} has shape {list(like.shape)} in molecule {first} and "
                f"{list(tensor.shape)} in molecule {position}, so it cannot be made dense. "
                + ("Within a level only the first dimension may differ." if in_level else advice)
            )


def split_molecules(batch: Batch) -> list[TensorDict]:
    """Return a batch's molecules. Each owns its memory, so pickling one does not pickle all."""
    if batch.size == 0:
        return []
    counts = {level: batch.counts(level).tolist() for level in batch.offsets}
    members: list[dict[Key, Any]] = [{} for _ in range(batch.size)]
    for key, column in batch.with_local_indices().fields.items():
        held_by = batch.presence[key].tolist() if key in batch.presence else [True] * batch.size
        pieces = split_column(column, counts.get(key[0]))
        if key[0] in counts and batch.meta.is_square(key[0]):
            pieces = [as_square(piece) for piece in pieces]
        for member, piece, held in zip(members, pieces, held_by, strict=True):
            if held:
                member[key] = piece
    if batch.meta.square and MATRICES in counts:
        counts[MATRICES] = [math.isqrt(entries) for entries in counts[MATRICES]]
    has_level = {level: batch.present(level).tolist() for level in counts}
    molecules = []
    for position, leaves in enumerate(members):
        rows = {
            level: counts[level][position]
            for level, held_by in has_level.items()
            if held_by[position] or any(key[0] == level for key in leaves)
        }
        molecules.append(build_molecule(leaves, rows, batch.meta))
    return molecules


def split_column(column: Column, counts: list[int] | None) -> Sequence[Any]:
    """Return a copy of each molecule's rows, or of its one entry where `counts` is None."""
    if not isinstance(column, Tensor):
        if counts is None:
            return column.tolist()
        rows = iter(column)
        return [[next(rows) for _ in range(count)] for count in counts]
    if counts is None:
        return torch.ops.aten.unbind_copy(column)
    return torch.ops.aten.split_with_sizes_copy(column, counts) if counts else []
