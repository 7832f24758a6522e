"""These functions stack, select, join, move and compare molecules, and keep their layout."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged.batch import Batch
from molbatch.ragged.collation import split_molecules
from molbatch.ragged.columns import Cast, Device, Indices, is_scalar_index, text_column
from molbatch.ragged.layouts import (
    Gatherable,
    Layout,
    MoleculeList,
    Molecules,
    MoleculesLike,
    SameLayout,
    copy_molecules,
    grid_of,
    layout_of,
    pack,
    pad,
    rows_of,
    unbind,
)
from molbatch.ragged.lazy import LazyStack, move_lazy, replace_members, stack_grid, to_lazy
from molbatch.ragged.meta import (
    MATRICES,
    STANDARD_LEVELS,
    KeyLike,
    Meta,
    as_keys,
    missing_field,
    show_key,
)
from molbatch.ragged.molecule import (
    as_molecule,
    copy_plain_molecules,
    levels_of,
    move_molecule,
    share_structure,
)
from molbatch.ragged.nested import to_nested
from molbatch.ragged.packed import join, select_rows
from molbatch.ragged.padded import choose_widths, move_padded, to_padded, widths_of
from molbatch.ragged.tensordicts import inner_stacks, is_group, leaves_of, meta_of, plain_text


def as_layout(batch: Batch, layout: Layout) -> Any:
    """Return a packed batch in the layout of that name."""
    if layout == "packed":
        return batch
    if layout == "molecule":
        return batch[0]
    if layout == "lazy":
        return to_lazy(batch)
    return to_nested(batch) if layout == "nested" else pad(batch)


def like(batch: Batch, x: SameLayout) -> SameLayout:
    """Return a packed batch in the layout of `x`, at the widths of `x` wherever its rows fit."""
    layout = layout_of(x)
    if layout == "padded":
        widths, old = choose_widths(batch, {}, 1), widths_of(x)
        return to_padded(batch, {k: max(v, old.get(k, 0)) for k, v in widths.items()})
    if isinstance(x, LazyStackedTensorDict) and 0 < x.batch_size.numel() == batch.size:
        return stack_grid(text_column(split_molecules(batch)).reshape(tuple(x.batch_size)))
    return as_layout(batch, layout)


def stack(
    molecules: MoleculesLike | Iterable[MoleculesLike],
    dim: int = 0,
    *,
    out: LazyStackedTensorDict | None = None,
    per_atom: Iterable[KeyLike] = (),
    levels: Iterable[str] = (),
    indices: Iterable[KeyLike] | Mapping[Any, str] = (),
    matrices: Iterable[KeyLike] = (),
) -> LazyStackedTensorDict:
    """Stack molecules, or equally long stacks of them. `mb.stack` describes the arguments."""
    moves = [(key, "atoms") for key in as_keys(per_atom)]
    moves += [(key, MATRICES) for key in as_keys(matrices)]
    targets = indices if isinstance(indices, Mapping) else dict.fromkeys(as_keys(indices), "atoms")
    index_keys, named_levels = as_keys(targets), as_keys(levels)
    declared = Meta(frozenset(key[0] for key in named_levels).difference(STANDARD_LEVELS))
    for key, target in zip(index_keys, targets.values(), strict=True):
        if not isinstance(target, str) or target == MATRICES:
            raise MolbatchError(
                f"{show_key(key)} cannot point into {target!r}. Name a level with rows, as in "
                "indices={('angles', 'first'): 'pairs'}."
            )
        declared = declared.declare_index(key, target)
        named_levels += [key[:1], *([] if target == "atoms" else [(target,)])]
    if any(level == MATRICES for _, level in moves):
        declared = declared.declare_square()
    is_simple = dim == 0 and out is None and not (moves or named_levels)
    if is_simple and isinstance(molecules, list) and (plain := copy_plain_molecules(molecules)):
        return stack_grid(text_column(plain))
    grid = _stack_items(molecules, dim)
    members = [as_molecule(one, n, moves, declared) for n, one in enumerate(grid.flat)]
    if members and (moves or named_levels):
        wanted = [key if key[0] == level else (level, *key) for key, level in moves]
        _check_keys_exist(members, [*wanted, *index_keys, *(key[:1] for key in named_levels)])
        _check_declarations(members, named_levels, index_keys)
    grid = text_column(share_structure(members)).reshape(grid.shape)
    if out is None:
        is_layout = isinstance(molecules, Batch | TensorDictBase)
        return stack_grid(grid, pack(molecules) if is_layout and not members else None)
    if inner_stacks(out) and tuple(out.batch_size) == grid.shape:
        _fill_partly_lazy(out, grid)
        return out
    if not isinstance(out, LazyStackedTensorDict) or tuple(out.batch_size) != grid.shape:
        shape = list(getattr(out, "batch_size", ()))
        raise MolbatchError(
            f"`out` must be a lazy stack of batch size {list(grid.shape)}, not a "
            f"{type(out).__name__} of {shape}."
        )
    replace_members(out, grid)
    return out


def _fill_partly_lazy(out: TensorDictBase, grid: np.ndarray) -> None:
    """Copy molecules into what `torch.stack` made of their like, as its own `out=` does."""
    places = grid_of(out)
    for position, pair in enumerate(zip(places.flat, grid.flat, strict=True)):
        there, new = ({key: value.shape for key, value in leaves_of(one).items()} for one in pair)
        if there != new:
            raise MolbatchError(
                f"Molecule {position} differs from its place in `out` in keys or shapes. Only a "
                "lazy stack, as from mb.stack, can take molecules of any sizes."
            )
    for index in np.ndindex(grid.shape):
        molecule: TensorDictBase = grid.item(index)
        # The levels of plain frames lack the batch size that checked molecules give theirs.
        for level in levels_of(molecule, meta_of(molecule)):
            if isinstance(molecule[level], TensorDict):
                molecule[level].batch_size = out[index].get(level).batch_size
        out[index] = molecule


def _stack_items(molecules: Any, dim: int) -> np.ndarray:
    """Return the molecules of all items as an object array, with the items along `dim`."""
    if isinstance(molecules, Batch | Gatherable | TensorDictBase | Mapping):
        grid = np.atleast_1d(_grid_of_item(molecules))
    elif isinstance(molecules, str) or not isinstance(molecules, Iterable):
        raise MolbatchError(
            f"mb.stack takes a list of molecules, not a {type(molecules).__name__}. "
            "For a file, use mb.read."
        )
    else:
        parts = [_grid_of_item(item) for item in molecules]
        for position, part in enumerate(parts):
            if part.shape != parts[0].shape:
                raise MolbatchError(
                    f"Item 0 has batch size {list(parts[0].shape)} and item {position} has "
                    f"{list(part.shape)}, so they cannot be stacked. mb.cat joins them end to end."
                )
        grid = np.stack(parts) if parts else text_column([])
    if not -grid.ndim <= dim < grid.ndim:
        raise MolbatchError(f"dim={dim} is out of range for a stack with {grid.ndim} dimensions.")
    return np.moveaxis(grid, 0, dim)


def _grid_of_item(item: Any) -> np.ndarray:
    if isinstance(item, list | tuple):
        return _stack_items(item, 0)
    if isinstance(item, Batch | Gatherable):
        return text_column(unbind(item))
    if isinstance(item, TensorDictBase):
        if layout_of(item) != "padded" or item.batch_dims:
            return grid_of(item)
        item = unbind(item)[0]
    return text_column([item]).reshape(())


def _check_keys_exist(molecules: Sequence[TensorDictBase], keys: Sequence[Key]) -> None:
    for key in keys:
        if not any(key in molecule.keys(include_nested=True) for molecule in molecules):
            raise missing_field(key, {k: None for one in molecules for k in leaves_of(one)})


def _check_declarations(molecules: Sequence[Any], levels: list[Key], indices: list[Key]) -> None:
    for key in (*levels, *indices):
        entry = next((one[key] for one in molecules if key in one.keys(True)), None)
        if key in levels and (len(key) > 1 or not is_group(entry)):
            raise MolbatchError(
                f"{show_key(key)} cannot be a level, which is a top-level group of fields. Put "
                "the fields in one, or use per_atom=[...]."
            )
        if key in indices and is_group(entry):
            raise MolbatchError(
                f"{show_key(key)} is a group. Name its fields, as in indices=[('pairs', 'first')]."
            )


@overload
def select(x: MoleculesLike, index: int | np.integer, level: None = None) -> TensorDict: ...
@overload
def select(x: Gatherable, index: Indices, level: str | None = None) -> Batch: ...
@overload
def select(x: MoleculeList, index: Indices, level: str | None = None) -> LazyStack: ...
@overload
def select(x: dict[str, Any], index: Indices, level: str | None = None) -> TensorDictBase: ...
@overload
def select(x: SameLayout, index: Indices, level: str | None = None) -> SameLayout: ...
def select(x: Any, index: Any, level: str | None = None) -> Molecules:
    """Return some molecules, or with `level` some rows, in the layout of `x`.

    Indices are renumbered to match.

    Args:
        x: Molecules in any layout.
        index: An integer (which gives one molecule), slice, list, tensor or boolean mask. With
            `level`, a boolean for each row: [sum n], or laid out like a field of `x`.
        level: The level to select rows from. Rows that point at a dropped row go too.
    """
    if level is not None:
        batch = pack(x)
        keep = rows_of(x, batch, index, level)
        if keep.dtype != torch.bool or keep.ndim != 1:
            raise MolbatchError(
                f"Selecting from {level!r} needs one boolean for each row, such as "
                f'x["atoms", "numbers"] != 1, not {keep.dtype} {list(keep.shape)}.'
            )
        return like(select_rows(batch, {level: keep}), x)
    layout = layout_of(x)
    if layout == "lazy":
        return (x if isinstance(x, LazyStack) else stack(x))[index]
    picked = pack(x)[index]
    if is_scalar_index(index):
        return picked
    return to_lazy(picked) if layout == "molecule" else like(picked, x)


@overload
def cat(parts: Batch | Iterable[Batch | Gatherable]) -> Batch: ...
@overload
def cat(parts: Iterable[MoleculeList | dict[str, Any]]) -> LazyStack: ...
@overload
def cat(parts: Iterable[SameLayout]) -> SameLayout: ...
def cat(parts: Iterable[Any]) -> Molecules:
    """Join batches end to end, in the layout of the first. A single molecule counts as lazy."""
    parts = [parts] if isinstance(parts, Batch | Gatherable | TensorDictBase) else list(parts)
    if not parts:
        raise MolbatchError("mb.cat needs at least one batch. For no molecules, use mb.stack([]).")
    layout = layout_of(parts[0])
    if layout in ("lazy", "molecule"):
        grids = [np.atleast_1d(_grid_of_item(part)) for part in parts]
        if len({grid.shape[1:] for grid in grids}) > 1:
            grids = [grid.ravel() for grid in grids]
        grid = np.concatenate(grids)
        if grid.size == 0:
            return to_lazy(join([pack(part) for part in parts]))
        members = share_structure(copy_molecules(grid.ravel().tolist()))
        return stack_grid(text_column(members).reshape(grid.shape))
    return like(join([pack(part) for part in parts]), parts[0])


@overload
def to(
    x: MoleculeList,
    device: Device | torch.dtype | None = None,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
) -> LazyStack: ...
@overload
def to(
    x: dict[str, Any],
    device: Device | torch.dtype | None = None,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
) -> TensorDict: ...
@overload
def to(
    x: SameLayout,
    device: Device | torch.dtype | None = None,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
) -> SameLayout: ...
def to(
    x: Any,
    device: Device | torch.dtype | None = None,
    dtype: torch.dtype | None = None,
    non_blocking: bool = False,
) -> Molecules:
    """Move every tensor, keeping the layout.

    `dtype` casts only the floats of levels, and the cell. Integers and masks keep their types,
    and energies and other per-molecule floats their precision.
    """
    cast = Cast.of(device, dtype, non_blocking)
    layout = layout_of(x)
    if layout == "molecule":
        return move_molecule(as_molecule(x, 0), cast)
    if layout == "lazy":
        return move_lazy(x if isinstance(x, LazyStackedTensorDict) else stack(x), cast)
    if layout == "padded":
        return move_padded(x, cast)
    return like(pack(x).to(*cast), x)


def equal(x: MoleculesLike, y: MoleculesLike) -> bool:
    """Return whether two batches, in any layouts, hold the same molecules in the same order.

    The keys that each molecule holds must match, with their dtypes, shapes and values. NaN equals
    NaN. Padding, devices and declarations are not compared.
    """
    left, right = unbind(x), unbind(y)
    return len(left) == len(right) and all(map(_same_molecule, left, right))


def _same_molecule(left: TensorDictBase, right: TensorDictBase) -> bool:
    ours, theirs = leaves_of(left), leaves_of(right)
    return ours.keys() == theirs.keys() and all(_same_value(ours[k], theirs[k]) for k in ours)


def _same_value(left: object, right: object) -> bool:
    if not isinstance(left, Tensor) or not isinstance(right, Tensor):
        both_text = not isinstance(left, Tensor) and not isinstance(right, Tensor)
        return both_text and bool(plain_text(left) == plain_text(right))
    if left.dtype != right.dtype or left.shape != right.shape:
        return False
    right = right.to(left.device)
    return torch.equal(left, right) or bool(
        ((left == right) | (left.isnan() & right.isnan())).all()
    )
