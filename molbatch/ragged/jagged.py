"""Jagged tensors are made and taken apart here, the only place that uses their internals."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import (
    _store_val_in_tensor,
    _tensor_symint_registry,
    nested_view_from_values_offsets,
)

from molbatch.ragged.columns import offsets_of

_Bounds: TypeAlias = tuple[int | None, int | None]
"""The least and the most rows of a molecule, where they are known."""

# torch combines jagged tensors only if they were made on one offsets object, so equal ones share.
_OFFSETS_IN_USE: weakref.WeakValueDictionary[tuple[bytes, bool], Tensor]
_OFFSETS_IN_USE = weakref.WeakValueDictionary()


# torch cannot differentiate a jagged view twice. Each of these two is the other's derivative.
class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, offsets: Tensor, bounds: _Bounds) -> Tensor:
        return _view(values, offsets, bounds).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Unwrap.apply(gradient), None, None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, jagged: Any) -> Tensor:
        ctx.offsets = jagged.offsets()
        ctx.bounds = jagged._maybe_min_seqlen, jagged._maybe_max_seqlen
        return jagged._values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Wrap.apply(gradient.contiguous(), ctx.offsets, ctx.bounds)


def as_jagged(values: Tensor, offsets: Tensor) -> Tensor:
    """View [sum n, ...] rows as [B, j, ...].

    Views on one `offsets` object combine freely, and so on the CPU do those on equal new ones.
    """
    if _is_readable(offsets) and not has_jagged_views(offsets):
        offsets = _shared_offsets(offsets)
    bounds = None, _most_rows(offsets)  # Without the most, torch pads to the total of all rows.
    if values.requires_grad and torch.is_grad_enabled():
        return _Wrap.apply(values, offsets, bounds)
    # A view of a normal tensor cannot be a jagged inference tensor.
    with torch.inference_mode(values.is_inference()):
        return _view(values, offsets, bounds)


def _view(values: Tensor, offsets: Tensor, bounds: _Bounds) -> Tensor:
    return nested_view_from_values_offsets(values.detach(), offsets, 1, *bounds)


def _is_readable(offsets: Tensor) -> bool:
    """Return whether the values can be read without waiting for a device, or breaking a trace."""
    traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    return not traced and offsets.is_cpu and type(offsets) is Tensor


def _shared_offsets(offsets: Tensor) -> Tensor:
    key = offsets.numpy().tobytes(), offsets.is_inference()
    return _OFFSETS_IN_USE.setdefault(key, offsets)


def has_jagged_views(offsets: Tensor) -> bool:
    """Return whether jagged tensors have been made on this very offsets object."""
    return offsets in _tensor_symint_registry


def _most_rows(offsets: Any, wait: bool = False) -> int | None:
    """Return the largest row count, or None if that means waiting for a GPU and `wait` is false."""
    if torch.compiler.is_compiling():
        return None
    waits = wait and not (offsets.is_cpu or offsets.is_meta)
    if not hasattr(offsets, "most_rows") and (_is_readable(offsets) or waits):
        offsets.most_rows = int(offsets.diff().max()) if len(offsets) > 1 else 0
    return getattr(offsets, "most_rows", None)


def move_offsets(offsets: Tensor, move: Callable[[Tensor], Any]) -> Tensor:
    """Apply a function to offsets. If it takes them off the CPU, their largest count goes along."""
    moved = move(offsets)
    if not getattr(moved, "is_cpu", True) and (longest := _most_rows(offsets)) is not None:
        moved.most_rows = longest
    return moved


def note_most_rows(tensor: Any) -> None:
    """Tell a jagged tensor its largest row count, if it was made where that could not be read."""
    # A compiled graph would refuse a gradient that knows more than its output did.
    is_untold = getattr(tensor, "_max_seqlen_tensor", 0) is None and not tensor.requires_grad
    if is_untold and (longest := _most_rows(tensor._offsets, wait=True)) is not None:
        tensor._max_seqlen_tensor = _store_val_in_tensor(longest)


def on_shared_offsets(tensor: Tensor) -> Tensor:
    """Return a jagged tensor that tensordict has cut as one that combines with its like."""
    if tensor.layout != torch.jagged:
        return tensor
    rows, offsets = jagged_rows(tensor)
    return as_jagged(rows, _shared_offsets(offsets)) if _is_readable(offsets) else tensor


def jagged_rows(tensor: Any) -> tuple[Tensor, Tensor]:
    """Return the [sum n, ...] rows and [B + 1] offsets of a jagged or a [B, n, ...] tensor."""
    if not tensor.is_nested:
        offsets = torch.arange(len(tensor) + 1, device=tensor.device) * tensor.shape[1]
        return tensor.flatten(0, 1), offsets
    if tensor.layout == torch.jagged and tensor.lengths() is None and tensor._ragged_idx == 1:
        offsets = tensor.offsets()
        values = _Unwrap.apply(tensor) if tensor.requires_grad else tensor._values
        return values, offsets if offsets.dtype == torch.long else offsets.long()
    pieces = tensor.unbind()
    counts = torch.tensor([len(piece) for piece in pieces], device=tensor.device)
    return torch.cat(pieces), offsets_of(counts)


def jagged_values(jagged: Any) -> Tensor:
    """Return the very tensor that holds a jagged tensor's rows."""
    return jagged._values
