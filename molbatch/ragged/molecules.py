"""Between separate molecules and one packed batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged.batch import Batch
from molbatch.ragged.columns import (
    Column,
    as_value,
    blank_value,
    in_common_dtype,
    offsets_of,
    text_column,
)
from molbatch.ragged.meta import (
    NO_META,
    RESERVED_IN_LEVELS,
    RESERVED_KEY,
    STANDARD_LEVELS,
    Meta,
    merge_meta,
    show_key,
)
from molbatch.ragged.trees import (
    batch_dims,
    build_tree,
    is_group,
    leaves_of,
    plain_text,
    read_extras,
    read_meta,
    text_entry,
    text_stack,
)
from molbatch.ragged.validation import check_values


def levels_of(molecule: Mapping[str, Any] | TensorDictBase, meta: Meta) -> list[str]:
    return [
        name
        for name, value in molecule.items()
        if is_group(value)
        and (name in STANDARD_LEVELS or name in meta.levels or batch_dims(value) > 0)
    ]


def build_molecule(leaves: Mapping[Key, Any], counts: Mapping[str, int], meta: Meta) -> TensorDict:
    """A molecule from tensors and plain text values, and the row count of each of its levels."""
    top: dict[Key, Any] = {}
    levels: dict[str, dict[Key, Any]] = {level: {} for level in counts}
    for key, value in leaves.items():
        if key[0] in levels:
            levels[key[0]][key[1:]] = value if isinstance(value, Tensor) else text_stack(value)
        else:
            top[key] = value if isinstance(value, Tensor) else text_entry(value)
    for level, fields in levels.items():
        top[level,] = build_tree(fields, [counts[level]])
    if meta != NO_META:
        top[RESERVED_KEY,] = text_entry(meta)
    return build_tree(top, ())


def as_molecule(
    source: Any, position: int, per_atom: Sequence[Key] = (), declared: Meta = NO_META
) -> TensorDict:
    """A mapping as a molecule of its own, whose levels have batch sizes. Tensors are shared."""
    if not is_group(source):
        raise MolbatchError(
            f"Molecule {position} is a {type(source).__name__}. Give mb.stack TensorDicts, dicts, "
            "ase.Atoms or RDKit molecules; for a file, use mb.read."
        )
    reserved = source.get(RESERVED_KEY, None)
    meta = read_meta(reserved)
    if declared != NO_META:
        meta = merge_meta([meta, dataclasses.replace(declared, cutoff=meta.cutoff)])
    absent = {key for key, held in read_extras(reserved, "present").items() if not held}
    counts = {
        level: source[level].batch_size[0] if batch_dims(source[level]) else None
        for level in levels_of(source, meta)
        if (level,) not in absent
    }
    found = leaves_of(source)
    leaves = {}
    for key, value in found.items():
        if not all(isinstance(part, str) for part in key):
            raise MolbatchError(f"Molecule {position} has the key {key}. Keys must be text.")
        if key[0] != "atoms" and any(key[: len(path)] == path for path in per_atom):
            key = ("atoms", *key)
            if key in found:
                raise MolbatchError(
                    f"Molecule {position} holds both {show_key(key[1:])} and {show_key(key)}. "
                    "Remove one, or leave it out of per_atom."
                )
        in_level = len(key) > 1 and key[0] in (*counts, *STANDARD_LEVELS, *meta.levels)
        if in_level and isinstance(value, list | tuple) and not value:
            # No rows, so no kind yet: the other molecules will tell whether it is text.
            integers = meta.is_index(key) or key == ("atoms", "numbers")
            value = torch.zeros(0, dtype=torch.long) if integers else []
        else:
            value = plain_text(as_value(value))
        if value is None or key in absent:
            continue
        leaves[key] = value
        if in_level:
            counts[key[0]] = _checked_rows(key, value, position, counts.get(key[0]))
    return build_molecule(leaves, {level: rows or 0 for level, rows in counts.items()}, meta)


def sharing_structure(molecules: list[TensorDict]) -> list[TensorDict]:
    """Molecules that each carry the levels and indices that any declared, so that slices do too."""
    metas = [read_meta(molecule.get(RESERVED_KEY, None)) for molecule in molecules]
    structures = {(meta.levels, meta.indices) for meta in metas}
    if len(structures) <= 1:
        return molecules
    declared = merge_meta([Meta(*structure) for structure in structures])
    return [as_molecule(one, position, (), declared) for position, one in enumerate(molecules)]


def _checked_rows(key: Key, value: Any, position: int, expected: int | None) -> int:
    if len(key) == 2 and key[1] in RESERVED_IN_LEVELS:
        raise MolbatchError(
            f"Molecule {position} has a field {show_key(key)}, but in a level the names 'mask' "
            "and 'batch' are reserved. Rename it."
        )
    has_rows = value.ndim > 0 if isinstance(value, Tensor) else isinstance(value, list | tuple)
    if not has_rows:
        raise MolbatchError(
            f"The field {show_key(key)} of molecule {position} is a single value, but a level has "
            f"one for each row. Move it out of {key[0]!r}."
        )
    if expected is not None and len(value) != expected:
        raise MolbatchError(
            f"The field {show_key(key)} of molecule {position} has {len(value)} rows, but the "
            f"level {key[0]!r} has {expected}. Give all its fields the same first dimension."
        )
    return len(value)


def collate(molecules: Sequence[Any]) -> Batch:
    """Pack molecules: one concatenation a field."""
    size = len(molecules)
    top = _transposed(molecules)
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
                    return collate([as_molecule(m, n, (), level) for n, m in enumerate(molecules)])
                counts[name] = [shape[0] if shape else 0 for shape in sizes]
                if len(held) < size:
                    absent_levels[name,] = [entry is not None for entry in entries]
        _collect((name,), entries, values)

    fields, partial = {}, dict(absent_levels)
    for key, entries in values.items():
        if key[0] in counts and len(key) == 2 and key[1] in RESERVED_IN_LEVELS:
            _checked_rows(key, None, [entry is not None for entry in entries].index(True), None)
        fields[key], held_by = column_of(key, entries, counts.get(key[0]))
        if held_by is not None:
            partial[key] = held_by
    device = next((v.device for v in fields.values() if isinstance(v, Tensor)), None)
    offsets = {level: offsets_of(torch.tensor(n, device=device)) for level, n in counts.items()}
    presence = {key: torch.tensor(held_by, device=device) for key, held_by in partial.items()}
    local = Batch(size, fields, offsets, presence, meta)
    check_values(local)
    return local.with_batch_indices()


def _transposed(groups: Sequence[Any]) -> dict[str, list[Any]]:
    """For each name in any group, its entry in every group, or None."""
    columns: dict[str, list[Any]] = {}
    for position, group in enumerate(groups):
        if group is not None:
            for name, value in group.items():
                if name not in columns:
                    columns[name] = [None] * len(groups)
                columns[name][position] = value
    return columns


def _collect(key: Key, entries: list[Any], values: dict[Key, list[Any]]) -> None:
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
    for name, children in _transposed(entries).items():
        _collect((*key, name), children, values)


def column_of(
    key: Key, entries: list[Any], counts: list[int] | None
) -> tuple[Column, list[bool] | None]:
    """One field of all molecules, and who holds it unless all do."""
    in_level = counts is not None
    if all(issubclass(kind, Tensor) for kind in set(map(type, entries))):
        return _joined(key, entries, in_level), None
    entries = [plain_text(entry) for entry in entries]
    held_by = [entry is not None for entry in entries]
    partial = None if all(held_by) else held_by
    tensors = [entry for entry in entries if isinstance(entry, Tensor)]
    if not tensors:
        if counts is not None:
            pieces = zip(entries, counts, strict=True)
            entries = [row for rows, n in pieces for row in ([None] * n if rows is None else rows)]
        return text_column(entries), partial
    _require_alike(key, entries, in_level)
    like = in_common_dtype(key, tensors)[0]
    for position, entry in enumerate(entries):
        if isinstance(entry, Tensor):
            continue
        if entry is not None and (counts is None or counts[position]):
            raise MolbatchError(
                f"The field {show_key(key)} holds numbers in some molecules, but {entry!r} in "
                f"molecule {position}. Make it one or the other."
            )
        shape = like.shape if counts is None else (counts[position], *like.shape[1:])
        entries[position] = like.new_full(shape, blank_value(key, like))
    return _joined(key, entries, in_level), partial


def _joined(key: Key, tensors: list[Tensor], in_level: bool) -> Tensor:
    parts = list(in_common_dtype(key, tensors))
    try:
        return torch.cat(parts) if in_level else torch.stack(parts)
    except RuntimeError:
        _require_alike(key, tensors, in_level)
        raise


def _require_alike(key: Key, entries: list[Any], in_level: bool) -> None:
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
                "For other rows, put it in a top-level group and name that in levels=[...]."
            )
            raise MolbatchError(
                f"The field {name} has shape {list(like.shape)} in molecule {first} and "
                f"{list(tensor.shape)} in molecule {position}, so it cannot be made dense. "
                + ("Within a level only the first dimension may differ." if in_level else advice)
            )


def split(batch: Batch) -> list[TensorDict]:
    """A batch's molecules. Each owns its memory, so that pickling one does not pickle all."""
    if batch.size == 0:
        return []
    counts = {level: batch.counts(level).tolist() for level in batch.offsets}
    members: list[dict[Key, Any]] = [{} for _ in range(batch.size)]
    for key, column in batch.with_local_indices().fields.items():
        held_by = batch.presence[key].tolist() if key in batch.presence else [True] * batch.size
        pieces = split_column(column, counts.get(key[0]))
        for member, piece, held in zip(members, pieces, held_by, strict=True):
            if held:
                member[key] = piece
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
    """A copy of each molecule's rows, or of its one entry where `counts` is None."""
    if not isinstance(column, Tensor):
        if counts is None:
            return column.tolist()
        rows = iter(column)
        return [[next(rows) for _ in range(count)] for count in counts]
    if counts is None:
        return torch.ops.aten.unbind_copy(column)
    return torch.ops.aten.split_with_sizes_copy(column, counts) if counts else []
