"""Judging moved structures: whether their bonds held, and how conformers rank by energy."""

from __future__ import annotations

from dataclasses import replace

import torch
from ase.data import covalent_radii
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.geometry.structures import is_periodic
from molbatch.keys import BOND_I, BOND_J, ENERGY, NUMBERS, POSITIONS, Key
from molbatch.ragged import Batch, missing_field, show_key, sum_by_molecule
from molbatch.simulation.carry_over import warn_of_structures
from molbatch.simulation.surface import FAILED, true_indices
from molbatch.simulation.systems import electronic_states

CONVERGED: Key = ("converged",)
INTACT, RANK, RELATIVE_ENERGY = ("intact",), ("rank",), ("relative_energy",)
# A bond has broken at this many times the sum of its atoms' covalent radii.
_BROKEN = 1.5


def add_intact(batch: Batch) -> Batch:
    """Add whether each non-periodic structure that lists its bonds still has them all."""
    if BOND_I not in batch.fields or BOND_J not in batch.fields:
        return batch
    i, j = batch.column(BOND_I).long(), batch.column(BOND_J).long()
    positions = batch.column(POSITIONS)
    radii = torch.as_tensor(covalent_radii, device=batch.device)[batch.column(NUMBERS).long()]
    broken = ~((positions[i] - positions[j]).norm(dim=1) < _BROKEN * (radii[i] + radii[j]))
    held = batch.present(BOND_I) & ~is_periodic(batch)
    intact = held & (sum_by_molecule(batch, broken.long(), "bonds") == 0)
    return batch.with_fields({INTACT: intact}, presence={} if held.all() else {INTACT: held})


def warn_of_broken_bonds(result: Batch) -> None:
    """Name the structures that have not failed and are not intact."""
    if INTACT in result.fields:
        broken = result.present(INTACT) & ~result.column(INTACT) & ~result.column(FAILED)
        warn_of_structures(broken, "broke a bond that they list. Their 'intact' is false.", 4)


def conformer_groups(batch: Batch, key: Key) -> Tensor:
    """Return, for each of the [B] structures, the first that has the same value of a field."""
    if key not in batch.fields:
        raise missing_field(key, batch.fields)
    if batch.level_of(key) or batch.fields[key].ndim != 1 or not batch.present(key).all():
        raise MolbatchError(
            f"To rank by {show_key(key)}, every structure needs one value of it. Choose a field "
            "that names the molecule."
        )
    first: dict[object, int] = {}
    values = batch.fields[key].tolist()
    groups = [first.setdefault(value, place) for place, value in enumerate(values)]
    numbers, bounds = batch.column(NUMBERS).tolist(), batch.offsets["atoms"].tolist()
    states = electronic_states(batch).round().tolist()

    def contents(place: int) -> tuple[list[int], list[float]]:
        return sorted(numbers[bounds[place] : bounds[place + 1]]), states[place]

    for place, group in enumerate(groups):
        if contents(place) != contents(group):
            raise MolbatchError(
                f"Structures {group} and {place} share the {show_key(key)} {values[place]!r} but "
                "differ in their atoms, charge or multiplicity, so their energies cannot be "
                "compared. Rank by a field that names the molecule."
            )
    return torch.tensor(groups, dtype=torch.long, device=batch.device)


def add_ranks(batch: Batch, groups: Tensor) -> Batch:
    """Add each converged, intact structure's rank in its group, and its energy above the best."""
    ranked, energy = batch.column(CONVERGED), batch.column(ENERGY)
    if INTACT in batch.fields:
        ranked = ranked & (batch.column(INTACT) | ~batch.present(INTACT))
    order = true_indices(ranked)
    order = order[energy[order].argsort(stable=True)]
    order = order[groups[order].argsort(stable=True)]
    best = torch.searchsorted(groups[order], groups[order])
    rank, relative = torch.zeros_like(groups), torch.full_like(energy, torch.nan)
    rank[order] = torch.arange(len(order), device=order.device) - best + 1
    relative[order] = energy[order] - energy[order[best]]
    fields: dict[Key, Tensor] = {RANK: rank, RELATIVE_ENERGY: relative}
    meta = replace(batch.meta, units={**batch.meta.units, RELATIVE_ENERGY: "eV"})
    presence = {} if ranked.all() else dict.fromkeys(fields, ranked)
    return batch.with_fields(fields, presence=presence, meta=meta)


def sort_by_rank(batch: Batch, key: Key) -> Batch:
    """Return the groups as they first appear, each with its best first and its unranked last."""
    last = torch.full((batch.size,), batch.size + 1, device=batch.device)
    order = batch.column_or(RANK, last).argsort(stable=True)
    return batch.take(order[conformer_groups(batch, key)[order].argsort(stable=True)])
