"""The setting `compile`: which shapes the steps have, and the graphs that they run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import torch

from molbatch.data.loader import Loader
from molbatch.keys import FILLER
from molbatch.nn.potential import Potential, compile_compute
from molbatch.nn.terms import has_electrostatics
from molbatch.ragged import as_keys

# Filler costs as much as real pairs do, so it must not be nearly all of a batch.
LEAST_REAL_SHARE = 1 / 3
_SAMPLED_BATCHES = 8


class CompiledStep:
    """The graph of the training steps. Validation has other shapes and is too rare to need one.

    Args:
        model: It is compiled only inside `in_use`.
        load: Makes the training loader, given any further options.
        fills: Whether the loss allows for filler molecules.
    """

    def __init__(self, model: Potential, load: Callable[..., Loader], fills: bool = True) -> None:
        self._model = model
        # The padded form's widths follow the batch however it is filled, and so do derived levels.
        has_levels = any(key[0] in ("bonds", "triplets") for key in as_keys(model.requires))
        # The sums of the electrostatics follow the sizes of the molecules and cells.
        fills = fills and not has_electrostatics(model)
        fills = fills and model.form == "packed" and model.cutoff is not None and not has_levels
        self.fixed_shapes = fills and _real_share(load) >= LEAST_REAL_SHARE
        replays = self.fixed_shapes and model.device.type == "cuda"
        options = {"mode": "reduce-overhead"} if replays else {}
        self._compute = compile_compute(not self.fixed_shapes, **options)

    @property
    def notice(self) -> str:
        shapes = "fixed" if self.fixed_shapes else "varying"
        return f"Compiling for {shapes} shapes, which can take minutes."

    @contextmanager
    def in_use(self) -> Iterator[None]:
        own, self._model._compiled = self._model._compiled, self._compute
        try:
            yield
        finally:
            self._model._compiled = own


class Captured:
    """Work on fixed tensors of a GPU. After a first call as it is, it runs as one CUDA graph."""

    def __init__(self, work: Callable[[], None], device: torch.device) -> None:
        self._work, self._gpu = work, torch.get_device_module(device)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._is_warm = False

    def __call__(self) -> None:
        if not self._is_warm:  # Libraries set themselves up at a first call, which no graph holds.
            self._is_warm = True
            return self._work()
        if self._graph is None:
            self._graph, stream = self._gpu.CUDAGraph(), self._gpu.Stream()
            # The loader's thread goes on pinning memory meanwhile.
            with self._gpu.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._work()
        self._graph.replay()


def _real_share(load: Callable[..., Loader]) -> float:
    """Return the share of pairs that are not filler, in the first batches of fixed shapes."""
    batches: Any = iter(load(fixed_shapes=True, device=None, rank=0, world_size=1))
    real = total = 0
    with closing(batches):
        for batch in islice(batches, _SAMPLED_BATCHES):
            real += int(batch.counts("pairs")[~batch.column(FILLER)].sum())
            total += batch.rows("pairs")
    return real / max(total, 1)
