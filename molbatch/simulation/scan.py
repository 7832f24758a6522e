"""Relaxed scans of a distance, an angle or a dihedral, with all points in one batch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack, overload

import torch
from ase import Atoms
from tensordict import LazyStackedTensorDict, TensorDict
from torch import Tensor

from molbatch.checks import check_finite
from molbatch.data.dataset import Dataset
from molbatch.data.opening import Data
from molbatch.errors import MolbatchError, StructureError
from molbatch.geometry.structures import structure_error
from molbatch.io.objects import is_foreign
from molbatch.keys import DATASET_INDEX, ENERGY, Key
from molbatch.nn.committee import Models
from molbatch.paths import PathLike
from molbatch.ragged import Batch, Molecules, SameLayout, as_layout, layout_of
from molbatch.simulation.carry_over import make_room, warn_of_structures
from molbatch.simulation.held import as_mapping, check_chain
from molbatch.simulation.ranking import CONVERGED, RELATIVE_ENERGY
from molbatch.simulation.relax import ScanKeywords, relax
from molbatch.simulation.surface import FAILED
from molbatch.simulation.systems import open_systems

SCAN_VALUE, SCAN_STRUCTURE = ("scan_value",), ("scan_structure",)
# In eV/Å. Even at 0.01, a methyl group can stop near the top of its barrier.
_FMAX = 0.001


@overload
def scan(
    model: Models,
    x: Dataset,
    atoms: Sequence[int],
    values: Iterable[float],
    fmax: float = ...,
    **options: Unpack[ScanKeywords],
) -> Dataset: ...
@overload
def scan(
    model: Models,
    x: PathLike | Sequence[object] | Atoms | dict[str, Any],
    atoms: Sequence[int],
    values: Iterable[float],
    fmax: float = ...,
    **options: Unpack[ScanKeywords],
) -> LazyStackedTensorDict: ...
@overload
def scan(
    model: Models,
    x: SameLayout,
    atoms: Sequence[int],
    values: Iterable[float],
    fmax: float = ...,
    **options: Unpack[ScanKeywords],
) -> SameLayout: ...
def scan(
    model: Models,
    x: Data,
    atoms: Sequence[int],
    values: Iterable[float],
    fmax: float = _FMAX,
    **options: Unpack[ScanKeywords],
) -> Molecules | Dataset:
    """Return each structure of `x` relaxed at each value of a distance, an angle or a dihedral.

    The points of the first structure come first, in the order of `values`. They are in the layout
    of `x`, or in a lazy stack for a single molecule. Each has the fields that `relax` gives, and:

    - "scan_value" in Å or degrees, as it was given.
    - "scan_structure", the place in `x` of the structure that it came from.
    - "relative_energy" in eV above that structure's lowest point. A failed point has none.

    Args:
        model: As for `relax`.
        x: Any layout, a `Dataset`, `ase.Atoms` or a file. It is left unchanged, and its own
            constraints are obeyed.
        atoms: Two atoms for a distance, three for an angle or four for a dihedral, counted from 0.
        values: In Å or degrees.
        fmax: A point has converged when no free atom has this force, in eV/Å.
        options: The keywords of `relax`, except `rank_by`.
    """
    chain = check_chain(atoms)
    if "rank_by" in options:
        raise MolbatchError("A scan compares the points of each structure. Leave out rank_by.")
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
    if not listed:
        raise MolbatchError(f"values must be some numbers, such as range(0, 360, 15): {values!r}.")
    grid = torch.tensor([check_finite("Each of values", v) for v in listed], dtype=torch.float64)
    source, give_back = open_systems(x)
    added = [SCAN_VALUE, SCAN_STRUCTURE, RELATIVE_ENERGY]
    origins = torch.arange(source.size, device=source.device).repeat_interleave(len(grid))
    hold = {
        held: None if value is None else value.repeat_interleave(len(grid))
        for held, value in as_mapping(options.get("hold"), source.size).items()
        if held != chain[::-1]
    }
    options["hold"] = hold | {chain: (targets := grid.repeat(source.size))}
    points = source.take(origins)
    try:
        result = make_room(relax(model, points, fmax, **options), added)
    except StructureError as error:
        place = int(origins[error.number])
        raise structure_error(source.without([DATASET_INDEX]), place, error.fault) from None
    warn_of_structures(
        ~result.column(CONVERGED) & ~result.column(FAILED),
        "in the scan did not converge, so their energies are too high. Raise max_steps or fmax.",
    )
    result = _add_profile(result, targets.to(source.device), origins, len(grid), len(chain))
    is_single = is_foreign(x) or (
        isinstance(x, Mapping | TensorDict) and layout_of(x) == "molecule"
    )
    return as_layout(result, "lazy") if is_single else give_back(result)


def _add_profile(result: Batch, values: Tensor, origins: Tensor, points: int, size: int) -> Batch:
    """Add the fields of a scan that has `points` values of a coordinate of `size` atoms."""
    energy, valid = result.column(ENERGY), ~result.column(FAILED)
    lowest = torch.where(valid, energy, torch.inf).view(-1, points).amin(1)
    fields: dict[Key, Tensor] = {SCAN_VALUE: values, SCAN_STRUCTURE: origins}
    fields[RELATIVE_ENERGY] = energy - lowest[origins]
    units = {**result.meta.units, RELATIVE_ENERGY: "eV", SCAN_VALUE: "Å" if size == 2 else "deg"}
    presence: dict[Key, Tensor] = {} if valid.all() else {RELATIVE_ENERGY: valid}
    return result.with_fields(fields, presence=presence, meta=replace(result.meta, units=units))
