"""These routes pick, reshape, join and replace whole molecules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from molbatch.keys import NUMBERS
from molbatch.ragged.batch import Batch, pack_replacement
from molbatch.ragged.columns import text_column
from molbatch.ragged.editing import as_layout, cat, stack
from molbatch.ragged.jagged import on_shared_offsets
from molbatch.ragged.layouts import layout_of, pack, unbind
from molbatch.ragged.lazy import stack_grid
from molbatch.ragged.matrices import as_square
from molbatch.ragged.meta import MATRICES, RESERVED_KEY, is_key, merge_meta
from molbatch.ragged.methods.calls import (
    Call,
    UnsupportedError,
    adopt,
    bare_fields,
    is_batch,
    is_lazy,
    names,
    plain,
    run,
)
from molbatch.ragged.methods.entries import edit
from molbatch.ragged.methods.ledger import Ledger
from molbatch.ragged.molecule import share_structure
from molbatch.ragged.nested import to_nested
from molbatch.ragged.packed import join
from molbatch.ragged.padded import (
    choose_widths,
    masks_of,
    molecule_ids,
    to_padded,
)
from molbatch.ragged.tensordicts import (
    DenseBatch,
    is_group,
    leaves_of,
    meta_of,
    new_node,
    put_entry,
    text_entry,
)

# tensordict does these right on lazy and nested batches too, and keeps them views where it can.
_SOUND_ON_RAGGED = names("__getitem__ unbind split chunk pad new_empty new_full new_ones new_zeros")


def rearrange(x: Any, call: Call) -> Any:
    """Pick, repeat or reshape molecules."""
    if call.name == "expand_as":
        call = Call("expand", ([*call.arguments().values()][1].shape,), {})
    is_sound = call.name in _SOUND_ON_RAGGED or call.kwargs.get("inplace")
    if is_sound or layout_of(x) in ("padded", "molecule"):
        result = run(x, call)
        return x if result is x and not call.kwargs.get("inplace") else renumber(result)
    # The method is run on the molecules' positions, to learn where each one goes.
    places = torch.arange(x.batch_size.numel()).view(x.batch_size)
    on_cpu = call.map(lambda value: value.cpu() if isinstance(value, Tensor) else value)
    moved = on_cpu.on(new_node({"at": places.unsqueeze(-1)}, x.batch_size))

    def take(part: TensorDict) -> Any:
        at = part["at"][..., 0]
        if not is_lazy(x):
            return x[_check_flat(at)]
        # As with tensors, a view has the same molecules, and any other result has copies.
        return _take(unbind(x), at, copy=not np.may_share_memory(at.numpy(), places.numpy()))

    return tuple(map(take, moved)) if isinstance(moved, tuple | list) else take(moved)


def _take(molecules: list[Any], at: Tensor, copy: bool) -> Any:
    """Return a lazy stack of the molecules at some positions, with the shape of those."""
    taken = [molecules[n].clone() if copy else molecules[n] for n in at.flatten().tolist()]
    return stack_grid(text_column(taken).reshape(tuple(at.shape))) if at.ndim else taken[0]


def _check_flat(positions: Tensor) -> Tensor:
    if positions.ndim > 1:
        raise UnsupportedError(
            f"torch's jagged tensors have one batch dimension, so a nested batch cannot take the "
            f"shape {list(positions.shape)}. Use mb.pad(x) or mb.stack(x), or join with torch.cat."
        )
    return positions


def renumber(result: Any) -> Any:
    """Count the batch ids of padded batches from 0, and share the offsets of nested ones."""
    if isinstance(result, tuple | list):
        return type(result)(map(renumber, result))
    if not isinstance(result, DenseBatch):
        return result
    masks = masks_of(result)
    for level, mask in masks.items():
        put_entry(result, (level, "batch"), molecule_ids(mask, result.batch_dims))
    for key, value in () if masks else leaves_of(result).items():
        if isinstance(value, Tensor) and value.is_nested:
            put_entry(result, key, on_shared_offsets(value))
        elif key[0] == MATRICES and not result.batch_dims and meta_of(result).square:
            put_entry(result, key, as_square(value))
    return result


def join_batches(
    function: Callable[..., Any], tensors: Sequence[Any], dim: int = 0, out: Any = None
) -> Any:
    """Do `torch.cat` or `torch.stack` of batches, in the layout of the first."""
    parts, layout = list(tensors), layout_of(tensors[0])
    layout = "nested" if layout == "molecule" else layout  # It is a row of a nested batch.
    is_alike = layout == "padded" and len(set(map(_structure, parts))) == 1
    if is_alike or not all(is_batch(one) or not one.batch_dims for one in parts):
        result = adopt(function([plain(one) for one in parts], dim, out=plain(out)))
        return renumber(result if out is None else out)
    shapes = [torch.Size([len(one)]) if isinstance(one, Batch) else one.shape for one in parts]
    numbers = torch.arange(sum(shape.numel() for shape in shapes))
    pieces = zip(numbers.split([shape.numel() for shape in shapes]), shapes, strict=True)
    at = function([piece.view(shape) for piece, shape in pieces], dim)
    if layout == "lazy" and at.numel():
        molecules = share_structure([one for part in parts for one in unbind(part)])
        result = _take(molecules, at, copy=function is torch.stack)
    elif layout == "padded":
        result = _pad_like(cat(map(pack, parts))[at.flatten()], parts).reshape(at.shape)
    else:
        result = as_layout(cat(map(pack, parts))[_check_flat(at)], layout)
    if out is None:
        return result
    if out.batch_size != result.batch_size:
        raise UnsupportedError(f"`out` must have the batch size {list(result.batch_size)}.")
    if is_lazy(out):
        return stack(result, out=out)
    out[...] = result
    return out


def _structure(x: Any) -> frozenset[Any]:
    """Return the keys, dtypes and shapes that must agree for two batches to mix as they are."""
    if not isinstance(x, TensorDict):
        return frozenset()
    leaves = leaves_of(x) | leaves_of(x.get(RESERVED_KEY, {}), (RESERVED_KEY,))
    return frozenset(
        (key, value.dtype, value.shape[x.batch_dims :]) if isinstance(value, Tensor) else key
        for key, value in leaves.items()
    )


def _pad_like(batch: Batch, parts: Sequence[Any]) -> TensorDict:
    """Pad as widely as any of these batches, with the padding values of the first to have some."""
    widths, fills = choose_widths(batch, {}, 1), {}
    for ledger in (Ledger(one) for one in reversed(parts) if layout_of(one) == "padded"):
        for level in widths.keys() & ledger.masks.keys():
            widths[level] = max(widths[level], ledger.masks[level].shape[-1])
        for key in batch.fields.keys() & ledger.numeric_keys():
            if key[0] in ledger.masks and not batch.meta.is_index(key):
                padding = ledger.fields[key].detach()[~ledger.masks[key[0]]].flatten()
                fills.update({key: padding[0].item()} if len(padding) else {})
    if batch.meta.square and MATRICES in widths:
        widths[MATRICES] = widths["atoms"]
    return to_padded(batch, widths, fills)


def assign(x: Any, call: Call) -> Any:
    """Do `x[index] = value` on a nested or padded batch."""
    given = call.args if call.name == "__setitem__" else [*call.arguments().values()][2:0:-1]
    index, value = given
    if is_key(index):
        return edit(x, call)
    ledger = Ledger(x)
    if not x.batch_dims or "keys_to_update" in call.kwargs or _is_some_fields(ledger, index, value):
        target = x if is_group(value) else plain(x).exclude(RESERVED_KEY)
        call.map(lambda one: bare_fields(one) if is_batch(one) else one).on(target)
        ledger.mend(x, written=leaves_of(value) if is_group(value) else ledger.fields)
        return renumber(x)
    if ledger.masks and _fits_as_it_is(x, index, value):
        # The other places are not looked at, so a buffer may be large, or not yet filled.
        ids = [(level, "batch") for level in ledger.masks]
        plain(x)[index] = plain(value).exclude((RESERVED_KEY, "meta"), *ids).clone()
        return x
    batch = pack(x)
    order = torch.arange(batch.size, device=batch.device)
    places = order.view(x.batch_size)[index].flatten().clone()
    order[places] = batch.size + torch.arange(len(places), device=batch.device)
    if layout_of(value) == "padded" and not value.batch_dims:
        value = unbind(value)[0]
    new = join([batch, pack_replacement(value, len(places), batch).to(batch.device)]).take(order)
    new.presence = {k: v for k, v in new.presence.items() if k in batch.presence or not v.all()}
    result = _pad_like(new, [x]).reshape(x.batch_size) if ledger.masks else to_nested(new)
    if _structure(result) == _structure(x):
        # The tensors are kept, so that views of them see the new molecules.
        tensors = plain(result).exclude((RESERVED_KEY, "meta"))
        for part in [index] if ledger.masks else places.tolist():  # Jagged ones take only these.
            plain(x)[part] = tensors[part]
        if meta_of(x) != meta_of(result):  # A mapped batch takes no new entry.
            put_entry(x, (RESERVED_KEY, "meta"), text_entry(meta_of(result), x.batch_size))
    else:
        plain(x).clear().update(plain(result))
    return x


def _fits_as_it_is(x: Any, index: Any, value: Any) -> bool:
    """Return whether padded molecules have the very keys, widths and shape of their places."""
    ours = meta_of(x)
    if _structure(value) != _structure(x) or merge_meta([ours, meta_of(value)]) != ours:
        return False
    mask = next(iter(masks_of(x).values()))
    return mask.new_zeros(()).expand(x.batch_size)[index].shape == value.batch_size


def _is_some_fields(ledger: Ledger, index: Any, value: Any) -> bool:
    """Return whether an assigned value updates the molecules that are there, not replaces them."""
    if not is_group(value) or is_lazy(value):
        return not (is_batch(value) or isinstance(value, list | tuple))
    given = leaves_of(value).keys()
    if NUMBERS in given or not is_batch(value):
        atoms = {NUMBERS} & ledger.fields.keys() or {k for k in ledger.fields if k[0] == "atoms"}
        return given.isdisjoint(atoms)
    # It is a nested or padded batch with no atomic numbers, such as a result of `select`.
    if not ledger.fields.keys() - ledger.extras["present"].keys() - given:
        return False
    theirs, ours = Ledger(value), Ledger(ledger.tree[index])
    fits = theirs.shape == ours.shape and ours.has_same_rows(theirs, {key[0] for key in given})
    if not fits and NUMBERS in ledger.fields:
        raise UnsupportedError(
            "The value has no atomic numbers, so it writes just its fields, but its molecules "
            "differ in size from those that it is assigned to. Assign whole molecules."
        )
    return fits
