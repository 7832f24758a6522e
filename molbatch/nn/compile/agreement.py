"""Checks that a compiled function gives the results and gradients of its original."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Results that symmetry makes zero hold only rounding, so none counts as smaller than this.
_SMALLEST = 0.1


class Sample(NamedTuple):
    """A function's results, and the flat gradient of a fixed random mixture of them."""

    results: list[Tensor]
    gradient: Tensor


def sample(function: Callable[..., Sequence[Tensor]], arguments: Sequence[Tensor]) -> Sample:
    """Call a function, leaving the random numbers and each tensor's `grad` as they were."""
    device = arguments[0].device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        results = function(*arguments)
    generator = torch.Generator().manual_seed(0)
    mixture = sum(
        (result * torch.randn(result.shape, generator=generator, device="cpu").to(device)).nansum()
        for result in results
        if result.is_floating_point()
    )
    weights = [tensor for tensor in arguments if tensor.requires_grad]
    gradients: Sequence[Tensor] = [torch.zeros(0, device=device)]
    if weights and isinstance(mixture, Tensor) and mixture.requires_grad:
        gradients = torch.autograd.grad(mixture, weights, materialize_grads=True)
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    return Sample([result.detach() for result in results], flat)


def require_same(found: Sample, expected: Sample, names: Sequence[str], dtype: torch.dtype) -> None:
    """Raise `ArithmeticError` unless the two agree to about half the digits of `dtype`."""
    if dtype == torch.float32 and expected.gradient.is_cuda and _uses_tf32():
        dtype = torch.float16  # TensorFloat32 has as many digits.
    tolerance = 3 * torch.finfo(dtype).eps ** 0.5
    for name, ours, theirs in zip(
        [*names, "the weights' gradient"],
        [*found.results, found.gradient],
        [*expected.results, expected.gradient],
        strict=True,
    ):
        ours, theirs = ours.double(), theirs.double()
        size = float(theirs.nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0.0
        allowed = tolerance * max(size, _SMALLEST)
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, 0, allowed, True):
            raise ArithmeticError(f"{name} differs from the uncompiled model's")


def _uses_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"
