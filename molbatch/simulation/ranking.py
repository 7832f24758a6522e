"""Comparing the relaxed conformers of each molecule."""

from __future__ import annotations

from dataclasses import replace

import torch
from ase.data import covalent_radii
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import NUMBERS, PBC, POSITIONS, Key
from molbatch.nn.preparation import DEFAULT_STATE
from molbatch.ragged import Batch, missing_field, show_key
from molbatch.simulation.surface import chosen, sums

INTACT, RANK, RELATIVE_ENERGY = ("intact",), ("rank",), ("relative_energy",)
# A bond has broken at this many times the sum of its atoms' covalent radii.
_BROKEN = 1.5


def with_intact(batch: Batch) -> Batch:
    """Add whether each open structure that lists its bonds still has them all."""
    if ("bonds", "i") not in batch.fields or ("bonds", "j") not in batch.fields:
        return batch
    i, j = batch.column(("bonds", "i")).long(), batch.column(("bonds", "j")).long()
    positions = batch.column(POSITIONS)
    radii = torch.as_tensor(covalent_radii, device=batch.device)[batch.column(NUMBERS).long()]
    broken = ~((positions[i] - positions[j]).norm(dim=1) < _BROKEN * (radii[i] + radii[j]))
    held = batch.present(("bonds", "i"))
    if PBC in batch.fields:
        held = held & ~batch.column(PBC).reshape(batch.size, -1).bool().any(1)
    intact = held & (sums(batch, broken.long(), "bonds") == 0)
    return batch.with_fields({INTACT: intact}, presence={} if held.all() else {INTACT: held})


def groups_of(batch: Batch, key: Key) -> Tensor:
    """[B] the first structure that has the same value of a field, and so the same atoms."""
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
    states = [
        torch.where(batch.present(name), batch.column(name).flatten(), default).round().tolist()
        for name, default in DEFAULT_STATE.items()
        if name in batch
    ]

    def contents(place: int) -> tuple[list[int], list[float]]:
        return sorted(numbers[bounds[place] : bounds[place + 1]]), [s[place] for s in states]

    for place, group in enumerate(groups):
        if contents(place) != contents(group):
            raise MolbatchError(
                f"Structures {group} and {place} share the {show_key(key)} {values[place]!r} but "
                "differ in their atoms, charge or multiplicity, so their energies cannot be "
                "compared. Rank by a field that names the molecule."
            )
    return torch.tensor(groups, dtype=torch.long, device=batch.device)


def with_ranks(batch: Batch, groups: Tensor) -> Batch:
    """Add each converged, intact structure's rank in its group, and its energy above the best."""
    ranked, energy = batch.column("converged"), batch.column("energy")
    if INTACT in batch.fields:
        ranked = ranked & (batch.column(INTACT) | ~batch.present(INTACT))
    order = chosen(ranked)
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


def in_order_of_rank(batch: Batch, key: Key) -> Batch:
    """Groups as they first appear, each with its best first and its unranked last."""
    order = torch.where(batch.present(RANK), batch.column(RANK), batch.size + 1).argsort(
        stable=True
    )
    return batch.take(order[groups_of(batch, key)[order].argsort(stable=True)])
