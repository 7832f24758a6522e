"""How many structures go through a model at once, and what happens when they do not fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from molbatch.checks import check_whole
from molbatch.errors import StructureError
from molbatch.geometry.structures import is_periodic, structure_error
from molbatch.keys import CELL, DATASET_INDEX
from molbatch.nn.potential import Potential
from molbatch.nn.terms import reach_of
from molbatch.ragged import Batch, offsets_of

Result = TypeVar("Result")

# A CPU is fastest on what fits its cache; a bond graph needs more to keep it busy.
_ATOMS_ON_CPU, _GRAPH_ATOMS_ON_CPU = 1000, 10_000
# The pairs that make a load of one. A CPU's budget yields only to very dense structures.
_PAIRS_ON_CPU, _PAIRS_ON_GPU = 100, 10
# Forces take about this many floats a pair in the default model, without its fused kernels.
_FLOATS_A_PAIR = 8000
# Atoms in an Å³ of water, which stands for whatever fills a molecule or a part of a cell.
_LIQUID_DENSITY = 0.1


class MemoryBudget:
    """Cuts batches into parts that suit some models' device, and learns from running out.

    A structure's load is its number of atoms, or more if it has many pairs.

    Args:
        models: Those that will run, one after another.
        max_atoms: A user's limit, which replaces the one by pairs and free memory.

    Attributes:
        room: The largest load of a part. A larger structure goes alone.
    """

    def __init__(self, models: Sequence[Potential], max_atoms: int | None = None) -> None:
        self._device, self._reach = models[0].device, max(map(reach_of, models))
        if max_atoms is not None:
            self.room, self._pairs_a_load = check_whole("max_atoms", max_atoms), math.inf
        elif self._device.type == "cpu":
            is_graph = not any(model._needs_positions for model in models)
            self.room = _GRAPH_ATOMS_ON_CPU if is_graph else _ATOMS_ON_CPU
            self._pairs_a_load = _PAIRS_ON_CPU
        else:
            bytes_a_load = _PAIRS_ON_GPU * _FLOATS_A_PAIR * models[0].dtype.itemsize
            self.room = max(_free_bytes(self._device) // 2 // bytes_a_load, 1)
            self._pairs_a_load = _PAIRS_ON_GPU

    def loads(self, batch: Batch) -> Tensor:
        """Return the [B] load of each structure, on the CPU."""
        by_pairs = estimate_pairs(batch, self._reach) / self._pairs_a_load
        return torch.maximum(batch.counts().cpu(), by_pairs.long())

    def split(self, batch: Batch) -> Iterator[Batch]:
        """Yield consecutive structures, as many at a time as there is room for."""
        return (part for part, _ in self.run(lambda _: None, batch) if part.size)

    def run(
        self,
        compute: Callable[[Batch], Result],
        batch: Batch,
        faults: list[StructureError] | None = None,
    ) -> Iterator[tuple[Batch, Result]]:
        """Yield consecutive parts of a batch, each with what `compute` gives for it.

        If memory runs out, `room` becomes half of that part for good, and `compute` is called
        again; so it must change nothing until it has succeeded. A structure that does not fit on
        its own is a `StructureError`. An empty batch is one part.

        Args:
            faults: If given, it collects each `StructureError`, and the parts go on without that
                structure. The batch then needs a "dataset_index".
        """
        # One structure goes alone whatever its load, and a calculator has no time to find that.
        loads = self.loads(batch) if batch.size > 1 else torch.ones(batch.size, dtype=torch.long)
        offsets, start, left_out = offsets_of(loads), 0, list[int]()
        while True:
            stop = min(max(end_of_fit(offsets, start, self.room), start + 1), batch.size)
            part = batch
            if stop - start < batch.size:
                part = batch.take(torch.arange(start, stop, device=batch.device))
            if left_out:
                numbers = part.column(DATASET_INDEX)
                is_kept = torch.isin(numbers, numbers.new_tensor(left_out), invert=True)
                part = part.take(is_kept.nonzero()[:, 0])
            try:
                results = self.attempt(compute, part)
            except StructureError as error:
                if faults is None or error.number in left_out:
                    raise
                faults.append(error.with_traceback(None))
                left_out.append(error.number)
                continue
            if not results:
                continue
            yield part, results.pop()
            if (start := stop) == batch.size:
                return

    def attempt(self, compute: Callable[[Batch], Result], part: Batch) -> list[Result]:
        """Return a list of the result; or halve `room` and return [], if a part might fit."""
        try:
            return [compute(part)]
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error) or not part.rows():
                raise
        # Only out here has the traceback let go of the tensors.
        if part.size > 1:
            self.room = max(min(self.room, int(self.loads(part).sum())) // 2, 1)
            return []
        way_out = "a machine with more" if self._device.type == "cpu" else "the CPU (--device cpu)"
        pairs = int(estimate_pairs(part, self._reach))
        raise structure_error(
            part,
            0,
            f"is too large for the free memory of {self._device} even on its own, with "
            f"{part.rows():,} atoms and about {pairs:,} pairs. Use {way_out}, a smaller model or "
            "a smaller structure.",
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error says that a device or the host had too little memory."""
    # Torch has no class for it on a CPU, or where cuBLAS or a kernel's loading is what fails.
    signs = "DefaultCPUAllocator", "ALLOC_FAILED", "out of memory"
    is_own = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_own or (isinstance(error, RuntimeError) and any(s in str(error) for s in signs))


def estimate_pairs(batch: Batch, cutoff: float) -> Tensor:
    """Return about how many pairs each structure has, as [B] on the CPU, without a search."""
    atoms, sphere = batch.counts().cpu().double(), 4 / 3 * math.pi * cutoff**3
    neighbors = (atoms - 1).clamp(0, _LIQUID_DENSITY * sphere)
    cell = batch.fields.get(CELL)
    if isinstance(cell, Tensor) and cell.shape[1:] == (3, 3):
        # A slab may have no third vector, and so no volume.
        density = (atoms / cell.detach().cpu().double().det().abs()).nan_to_num(0, 0)
        in_crystal = sphere * density.clamp(_LIQUID_DENSITY, 1e3)
        neighbors = torch.where(is_periodic(batch).cpu(), in_crystal, neighbors)
    return atoms * neighbors


def end_of_fit(offsets: Tensor, start: int, room: int) -> int:
    """Return where the structures from `start` on that fit in `room` end, by [B + 1] offsets."""
    return max(int(torch.searchsorted(offsets, offsets[start] + room, right=True)) - 1, start)


def _free_bytes(device: torch.device) -> int:
    """Return a GPU's free memory, with what torch holds for reuse."""
    gpu = torch.get_device_module(device)
    return gpu.mem_get_info(device)[0] + gpu.memory_reserved(device) - gpu.memory_allocated(device)
