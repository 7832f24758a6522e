"""Jagged tensors are made and taken apart here, the only place that uses their internals."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import nested_view_from_values_offsets

from molbatch.ragged.columns import offsets_of


# torch cannot differentiate a jagged view twice. Each of these two is the other's derivative.
class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, offsets: Tensor) -> Tensor:
        return nested_view_from_values_offsets(values.detach(), offsets).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Unwrap.apply(gradient), None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, jagged: Any) -> Tensor:
        ctx.offsets = jagged.offsets()
        return jagged._values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Wrap.apply(gradient.contiguous(), ctx.offsets)


def as_jagged(values: Tensor, offsets: Tensor) -> Tensor:
    """View [sum n, ...] rows as [B, j, ...]. Views on one `offsets` object combine freely."""
    if values.requires_grad and torch.is_grad_enabled():
        return _Wrap.apply(values, offsets)
    # A view of a normal tensor cannot be a jagged inference tensor.
    with torch.inference_mode(values.is_inference()):
        return nested_view_from_values_offsets(values.detach(), offsets)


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
