"""One molecule is a TensorDict with no batch dimension, and a group of n rows for each level."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import NonTensorData, TensorDict, TensorDictBase
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import NUMBERS, Key
from molbatch.ragged.columns import Cast, as_value
from molbatch.ragged.matrices import matrix_size_error
from molbatch.ragged.meta import (
    MATRICES,
    NO_META,
    RESERVED_IN_LEVELS,
    RESERVED_KEY,
    STANDARD_LEVELS,
    Meta,
    is_reserved_in_level,
    merge_meta,
    show_key,
)
from molbatch.ragged.tensordicts import (
    batch_dims,
    build_tree,
    copy_tree,
    inner_stacks,
    is_group,
    is_uneven,
    leaves_of,
    meta_of,
    new_node,
    plain_text,
    read_extras,
    read_meta,
    text_entry,
    text_stack,
)


def levels_of(molecule: Mapping[str, Any] | TensorDictBase, meta: Meta) -> list[str]:
    """Return the names of a molecule's groups that are levels."""
    return [
        name
        for name, value in molecule.items()
        if is_group(value)
        and (name in STANDARD_LEVELS or name in meta.levels or batch_dims(value) > 0)
    ]


def build_molecule(leaves: Mapping[Key, Any], counts: Mapping[str, int], meta: Meta) -> TensorDict:
    """Build a molecule from tensors and plain text, given each level's length."""
    top: dict[Key, Any] = {}
    levels: dict[str, dict[Key, Any]] = {level: {} for level in counts}
    for key, value in leaves.items():
        if key[0] in levels:
            levels[key[0]][key[1:]] = value if isinstance(value, Tensor) else text_stack(value)
        else:
            top[key] = value if isinstance(value, Tensor) else text_entry(value)
    for level, fields in levels.items():
        top[level,] = build_tree(fields, [counts[level]] * (1 + meta.is_square(level)))
    if meta != NO_META:
        top[RESERVED_KEY,] = text_entry(meta)
    return build_tree(top, ())


def as_molecule(
    source: Any, position: int, moves: Sequence[tuple[Key, str]] = (), declared: Meta = NO_META
) -> TensorDict:
    """Check a mapping and return it as a new molecule that shares its tensors.

    Args:
        source: A TensorDict or dict of fields and groups.
        position: The number that errors give the molecule.
        moves: Top-level fields, each with the level to move it into.
        declared: Levels and index fields to add to the molecule's own.
    """
    if not is_group(source):
        raise MolbatchError(
            f"Molecule {position} is a {type(source).__name__}. Give mb.stack TensorDicts, dicts, "
            "ase.Atoms or RDKit molecules; for a file, use mb.read."
        )
    if any(map(is_uneven, inner_stacks(source))):
        return copy_tree(source)  # It can be stacked, though it has no packed form.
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
        if level := next(
            (to for path, to in moves if key[: len(path)] == path and key[0] != to), None
        ):
            key = (level, *key)
            if key in found:
                raise MolbatchError(
                    f"Molecule {position} holds both {show_key(key[1:])} and {show_key(key)}. "
                    f"Remove one, or leave it out of {'per_atom' if level == 'atoms' else level}."
                )
        in_level = len(key) > 1 and key[0] in (*counts, *STANDARD_LEVELS, *meta.levels)
        if in_level and isinstance(value, list | tuple) and not value:
            # With no rows it has no kind yet. The other molecules will tell whether it is text.
            integers = meta.is_index(key) or key == NUMBERS
            value = torch.zeros(0, dtype=torch.long) if integers else []
        else:
            value = plain_text(as_value(value))
        if value is None or key in absent:
            continue
        leaves[key] = value
        if in_level and meta.is_square(key[0]):
            _check_matrix(key, value, position)
        if in_level:
            counts[key[0]] = _count_rows(key, value, position, counts.get(key[0]))
    width, atoms = counts.get(MATRICES), counts.get("atoms")
    if meta.square and width is not None and atoms is not None and width != atoms:
        raise matrix_size_error(position, atoms, width**2)
    return build_molecule(leaves, {level: rows or 0 for level, rows in counts.items()}, meta)


def copy_plain_molecules(items: Sequence[object]) -> list[TensorDict] | None:
    """Return what `as_molecule` gives for each item, or None unless all are of the usual kind.

    That is a TensorDict of tensors, strings and standard levels of tensors, with no declarations.
    Knowing so makes this several times faster. Whatever is wrong is left for `as_molecule` to name.
    """
    molecules = []
    for item in items:
        if not isinstance(item, TensorDict) or item.batch_size:
            return None
        entries, levels = {}, {}
        for name, value in item.items():
            if name in STANDARD_LEVELS and (level := _copy_plain_level(value)) is not None:
                levels[name] = level
            elif isinstance(value, Tensor) or (
                type(value) is NonTensorData and type(value.data) is str
            ):
                entries[name] = value if isinstance(value, Tensor) else text_entry(value.data)
            else:
                return None
        molecules.append(new_node(entries | levels, ()))
    return molecules


def _copy_plain_level(level: object) -> TensorDict | None:
    if not isinstance(level, TensorDict):
        return None
    fields, rows = dict(level.items()), level.batch_size
    for name, value in fields.items():
        if type(value) is not Tensor or name in RESERVED_IN_LEVELS or not (shape := value.shape):
            return None
        rows = rows or shape[:1]
        if rows[0] != shape[0]:
            return None
    return new_node(fields, rows) if len(rows) == 1 else None


def share_structure(molecules: list[TensorDict]) -> list[TensorDict]:
    """Give every molecule the levels and indices that any declared, so that slices keep them."""
    metas = [meta_of(molecule) for molecule in molecules]
    structures = {meta.structure() for meta in {id(meta): meta for meta in metas}.values()}
    if len(structures) <= 1:
        return molecules
    declared = merge_meta(structures)
    return [as_molecule(one, position, (), declared) for position, one in enumerate(molecules)]


def reserved_name_error(key: Key, position: int) -> MolbatchError:
    """Make the error for a molecule with a level's field that is named "mask" or "batch"."""
    return MolbatchError(
        f"Molecule {position} has a field {show_key(key)}, but in a level the names 'mask' "
        "and 'batch' are reserved. Rename it."
    )


def _check_matrix(key: Key, value: object, position: int) -> None:
    if not isinstance(value, Tensor) or value.ndim < 2 or value.shape[0] != value.shape[1]:
        found = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else "is not numeric"
        raise MolbatchError(
            f"The field {show_key(key)} of molecule {position} {found}, but a matrix is "
            "[n, n, ...] numbers for n atoms. Reshape it, or leave it out of matrices."
        )


def _count_rows(key: Key, value: Any, position: int, expected: int | None) -> int:
    if is_reserved_in_level(key):
        raise reserved_name_error(key, position)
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


def move_molecule(molecule: TensorDictBase, cast: Cast) -> TensorDict:
    """Return a new molecule with its tensors moved and cast."""
    levels = levels_of(molecule, meta_of(molecule))
    return copy_tree(molecule, lambda k, v: cast.convert(k, cast.move(v), k[0] in levels))
