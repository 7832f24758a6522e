"""Conversions among the four layouts, and what each tells about its molecules."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged.batch import Batch
from molbatch.ragged.columns import text_column
from molbatch.ragged.lazy import entries_of, from_grid, from_lazy, grid_of
from molbatch.ragged.meta import NO_META, RESERVED_KEY, KeyLike, Meta, as_key
from molbatch.ragged.molecules import as_molecule, collate, split
from molbatch.ragged.nested import from_nested, to_nested
from molbatch.ragged.padded import (
    PadValue,
    choose_widths,
    from_padded,
    level_mask,
    masks_of,
    to_padded,
    widths_of,
)
from molbatch.ragged.refilling import refill
from molbatch.ragged.trees import batch_dims, is_group

Molecules: TypeAlias = Batch | TensorDictBase
"""Molecules in any layout, or a single one."""

SameLayout = TypeVar("SameLayout", bound=Molecules)
"""For a function whose result has the layout of its argument."""

Layout = Literal["lazy", "nested", "padded", "packed", "molecule"]


def layout_of(x: Any) -> Layout:
    """Which layout `x` is in. A list of molecules counts as lazy."""
    if isinstance(x, Batch):
        return "packed"
    if isinstance(x, LazyStackedTensorDict | list | tuple):
        return "lazy"
    if isinstance(x, TensorDictBase):
        # Only a row cut from a padded batch is a single molecule with masks.
        if (x.batch_dims or is_group(x.get(RESERVED_KEY, None))) and masks_of(x):
            return "padded"
        return "nested" if x.batch_dims else "molecule"
    if isinstance(x, Mapping):
        return "molecule"
    raise MolbatchError(
        f"Expected molecules in the lazy, nested, padded or packed layout, not a "
        f"{type(x).__name__}. Use mb.stack for separate molecules, or mb.read for a file."
    )


def pack(x: Any) -> Batch:
    """Any layout as a packed `Batch`: rows end to end, atom indices counted within the batch."""
    layout = layout_of(x)
    if layout == "packed":
        return x
    if layout == "padded":
        return from_padded(x)
    if layout == "nested":
        return from_nested(x)
    return from_lazy(x) if isinstance(x, LazyStackedTensorDict) else collate(own_molecules(x))


def densify(x: Any) -> TensorDict:
    """Any layout as a TensorDict of jagged [B, j, ...] tensors, one `j` for each level."""
    return to_nested(pack(x))


def pad(
    x: Any,
    value: PadValue = 0,
    to: int | Mapping[str, int] | None = None,
    multiple_of: int | Mapping[str, int] = 1,
    out: TensorDict | None = None,
) -> TensorDict:
    """Any layout as a TensorDict of [B, N, ...] tensors. Each level gains "mask" and "batch".

    Args:
        x: Molecules in any layout.
        value: What fills the padding of float fields, or a value for each key. All else gets 0.
        to: Exact widths by level; a bare number is that of "atoms". Too small is an error.
        multiple_of: Rounds up the widths that `to` leaves open: all of them, or by level.
        out: An earlier result with the same fields and B, to refill in place at its widths.
    """
    batch = pack(x)
    if out is None:
        return to_padded(batch, choose_widths(batch, {} if to is None else to, multiple_of), value)
    if layout_of(out) != "padded" and batch.offsets:
        raise MolbatchError(f"`out` must be an earlier result of mb.pad, not {layout_of(out)}.")
    if out.is_locked:
        raise MolbatchError("`out` is locked. Call unlock_() before refilling it.")
    widths = widths_of(out)
    asked = to if isinstance(to, Mapping) else {} if to is None else {"atoms": to}
    if any(widths.get(level) != width for level, width in asked.items()):
        raise MolbatchError(f"`to` asks for {dict(asked)}, but `out` has {widths}. Drop `to`.")
    refill(out, batch, value)
    return out


def unbind(x: Any) -> list[TensorDict]:
    """The molecules of any layout, in row order, each with only the fields that it holds."""
    if isinstance(x, LazyStackedTensorDict):
        return grid_of(x).ravel().tolist()
    return own_molecules(x) if layout_of(x) in ("lazy", "molecule") else split(pack(x))


def own_molecules(x: Any) -> list[TensorDict]:
    """The molecules of any layout or list, as new tensordicts that nothing else refers to."""
    if isinstance(x, list | tuple):
        return [single_molecule(item, position) for position, item in enumerate(x)]
    if layout_of(x) == "molecule":
        return [as_molecule(x, 0)]
    return own_molecules(unbind(x)) if layout_of(x) == "lazy" else unbind(x)


def single_molecule(item: Any, position: int) -> TensorDict:
    if isinstance(item, Batch) or batch_dims(item):
        raise MolbatchError(
            f"Item {position} is a batch, not one molecule. Join batches with mb.cat."
        )
    if isinstance(item, TensorDictBase) and layout_of(item) == "padded":
        return unbind(item)[0]
    return as_molecule(item, position)


def molecules_to_assign(
    value: Any, places: int, meta: Meta, keys: Container[Key]
) -> list[TensorDict]:
    """A molecule for each of `places` positions. A single molecule goes to all of them.

    They take on the levels and indices in `meta`. It and `keys` are those of the batch they join.
    """
    molecules = own_molecules([value] * places if layout_of(value) == "molecule" else value)
    if len(molecules) != places:
        raise MolbatchError(
            f"Cannot assign {len(molecules)} molecules to {places} places. Give one for each."
        )
    for molecule in molecules:
        flat = [] if "atoms" in molecule else [n for n in molecule.keys() if ("atoms", n) in keys]
        if flat:
            raise MolbatchError(
                f"The batch has {flat} in 'atoms', but a new molecule has no such level. Assign "
                f"mb.stack(molecules, per_atom={flat})."
            )
    if (declared := meta.structure()) == NO_META:
        return molecules
    return [as_molecule(one, position, (), declared) for position, one in enumerate(molecules)]


def to_lazy(batch: Batch) -> LazyStackedTensorDict:
    return from_grid(text_column(split(batch)), batch if batch.size == 0 else None)


def as_layout(batch: Batch, layout: Layout) -> Any:
    """A packed batch in the layout of that name."""
    if layout == "molecule":
        return batch[0]
    return {"lazy": to_lazy, "nested": to_nested, "padded": pad, "packed": pack}[layout](batch)  # type: ignore[operator]


def like(batch: Batch, x: Any) -> Any:
    """A packed batch in the layout of `x`, at the widths of `x` wherever its rows fit them."""
    layout = layout_of(x)
    if layout == "padded":
        widths, old = choose_widths(batch, {}, 1), widths_of(x)
        return to_padded(batch, {k: max(v, old.get(k, 0)) for k, v in widths.items()})
    if isinstance(x, LazyStackedTensorDict) and 0 < x.batch_size.numel() == batch.size:
        return from_grid(text_column(split(batch)).reshape(tuple(x.batch_size)))
    return as_layout(batch, layout)


def _skeleton(x: Any, level: str) -> Batch:
    """Just enough of `x` to count a level's rows, so that other fields need not be dense."""
    if not isinstance(x, LazyStackedTensorDict) or level not in _top_names(x):
        return pack(x)
    groups = entries_of(x, (level,))
    if not all(group is None or batch_dims(group) for group in groups):
        return pack(x)
    held = [value for group in groups if group is not None for value in group.values()]
    device = next((value.device for value in held if isinstance(value, Tensor)), None)
    offsets = np.cumsum([0, *(0 if group is None else len(group) for group in groups)])
    return Batch(len(groups), {}, {level: torch.as_tensor(offsets, device=device)})


def _top_names(stack: LazyStackedTensorDict) -> set[str]:
    return {name for molecule in grid_of(stack).flat for name in molecule.keys()}


def counts(x: Any, level: str = "atoms") -> Tensor:
    """[B] rows that each molecule has in a level."""
    return _skeleton(x, level).counts(level)


def batch_ids(x: Any, level: str = "atoms") -> Tensor:
    """[sum n] molecule of each row of a level, in packed order."""
    return _skeleton(x, level).batch_ids(level)


def mask(x: Any, level: str = "atoms") -> Tensor:
    """[B, N] true for a level's real rows. N is the width if `x` is padded, else the most rows."""
    if layout_of(x) == "padded" and level in (masks := masks_of(x)):
        return masks[level].bool().reshape(x.batch_size.numel(), masks[level].shape[-1])
    skeleton = _skeleton(x, level)
    return level_mask(skeleton, level, int(skeleton.counts(level).max()) if skeleton.size else 0)


def present(x: Any, key: KeyLike) -> Tensor:
    """[B] whether each molecule holds a field."""
    if not isinstance(x, LazyStackedTensorDict):
        return pack(x).present(key)
    entries = entries_of(x, as_key(key))
    device = next((entry.device for entry in entries if isinstance(entry, Tensor)), None)
    return torch.tensor([entry is not None for entry in entries], dtype=torch.bool, device=device)
