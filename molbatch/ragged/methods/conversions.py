"""These routes give a batch in another layout, as a table or as a file."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from tensordict import NonTensorStack
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.ragged.columns import is_inexact, is_integer
from molbatch.ragged.editing import stack
from molbatch.ragged.layouts import densify, layout_of, pack, pad, unbind
from molbatch.ragged.meta import RESERVED_KEY, as_key
from molbatch.ragged.methods.calls import (
    Call,
    UnsupportedError,
    adopt,
    bare_fields,
    is_lazy,
    is_partly_held,
    plain,
    restack,
    run,
    run_whole,
    trees_of,
)
from molbatch.ragged.methods.ledger import Ledger
from molbatch.ragged.padded import (
    can_hold,
    masks_of,
)
from molbatch.ragged.tensordicts import (
    is_group,
    leaves_of,
    meta_of,
    nested_text,
    plain_text,
    put_entry,
    reserved_group,
    text_entry,
)

_TEXT = f"{RESERVED_KEY}.text"


def pad_with_masks(x: Any, call: Call) -> Any:
    """Pad as `mb.pad` does. `mask_key` names a further copy of the atoms' mask."""
    given, batch = call.arguments(), pack(x)
    fill, mask_key = given.get("padding", 0), given.get("mask_key")
    fills = {
        key: fill
        for key, column in batch.fields.items()
        if batch.level_of(key) and isinstance(column, Tensor) and not batch.meta.is_index(key)
        if is_inexact(column) or (is_integer(column) and can_hold(column.dtype, fill))
    }
    padded = x.clone() if layout_of(x) == "padded" else pad(batch, fills).reshape(x.batch_size)
    if mask_key is not None and (masks := masks_of(padded)):
        if mask_key in batch:
            raise UnsupportedError(f"There is a field {mask_key!r}. Choose another mask_key.")
        mask, ledger = masks.get("atoms", next(iter(masks.values()))), Ledger(padded)
        plain(padded).set(mask_key, mask)
        ledger.extras["mask_key"][as_key(mask_key)] = mask.new_ones(ledger.shape)
        put_entry(padded, (RESERVED_KEY,), reserved_group(ledger.meta, ledger.extras, ledger.shape))
    return padded


def convert_layout(x: Any, call: Call) -> Any:
    """Go between the lazy and nested layouts as `mb.stack` and `mb.densify` do."""
    if call.name == "to_lazystack":
        return stack(x) if x.batch_dims == 1 and not is_lazy(x) else run(x, call)
    # tensordict's default is strided nested tensors, which have no way to record absence.
    is_jagged = call.arguments().get("layout") == torch.jagged
    if is_lazy(x) and x.batch_dims == 1 and (is_jagged or is_partly_held(x)):
        with contextlib.suppress(MolbatchError):  # Uneven fields in no level are tensordict's.
            return densify(x)
    return run_whole(x, call)


def export(x: Any, call: Call) -> Any:
    """Run a method whose result has no place for declarations or absence."""
    if is_lazy(x):
        return run_whole(plain(x).exclude(RESERVED_KEY), call)
    fields = bare_fields(x)
    return call.on(plain(x).exclude(RESERVED_KEY) if call.name.startswith("to_") else fields)


def save(x: Any, call: Call) -> Any:
    """Write a plain tensordict with the declarations as JSON, which loads without unpickling."""
    in_place = call.name.endswith("_") or call.kwargs.get("inplace")
    if layout_of(x) == "nested" and call.name not in ("consolidate", "state_dict"):
        if in_place:
            raise UnsupportedError("Jagged tensors cannot be mapped. x.memmap() pads them first.")
        x = pad(x)
    if not (in_place or x.is_consolidated() or x.is_memmap() or not trees_of(x)):
        x = restack(x, [one.copy() for one in unbind(x)]) if is_lazy(x) else x.copy()
    for tree in trees_of(x):
        if (entry := tree.get(RESERVED_KEY, None)) is not None:
            key = (RESERVED_KEY, "meta") if is_group(entry) else (RESERVED_KEY,)
            if not isinstance(plain_text(tree.get(key, None)), str):
                put_entry(tree, key, text_entry(meta_of(tree).to_json(), tree.batch_size))
    return adopt(call.on(x))


def keep_text(x: Any, call: Call) -> Any:
    """Make or load a state dict with the text too, which tensordict leaves out and then misses."""
    text = {k: v for k, v in leaves_of(x).items() if isinstance(v, NonTensorStack)}
    numbers = adopt(plain(x).exclude(*text))
    if call.name == "state_dict":
        state = save(numbers, call)
        state._metadata[_TEXT] = {key: value.tolist() for key, value in text.items()}
        return state
    call.on(numbers)
    for key, value in (
        getattr(call.arguments()["state_dict"], "_metadata", {}).get(_TEXT, {}).items()
    ):
        text[key] = nested_text(value, text[key].batch_dims if key in text else x.batch_dims)
    plain(x).update(plain(numbers))
    for key, value in text.items():
        put_entry(x, key, value)
    return x
