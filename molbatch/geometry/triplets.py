"""A triplet is two different pairs that share their centre, and so spans an angle."""

from __future__ import annotations

from typing import Any, NamedTuple, overload

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.geometry.neighbors import clear_level
from molbatch.geometry.structures import find_real
from molbatch.jit import kernel
from molbatch.keys import PAIR_I, PAIR_J, Key
from molbatch.ragged import (
    Batch,
    LazyStack,
    MoleculeList,
    Molecules,
    SameLayout,
    like,
    offsets_of,
    pack,
)
from molbatch.ragged.layouts import Gatherable

TRIPLETS = "triplets"
_KEYS: list[Key] = [(TRIPLETS, name) for name in ("i", "j", "k", "ij", "ik")]
_IJ, _IK = _KEYS[3:]


class _Groups(NamedTuple):
    """The P pairs are grouped by their centres. Each makes a triplet with the rest of its group.

    Attributes:
        centres: [P] each pair's atom i.
        ends: [P] each pair's atom j.
        order: [P] the pairs' rows, one group after another and ascending within each.
        starts: [P] where each pair's group starts in `order`.
        bounds: [P + 1] the bounds of the triplets that have each pair as their ij.
    """

    centres: Tensor
    ends: Tensor
    order: Tensor
    starts: Tensor
    bounds: Tensor


@overload
def triplets(x: Gatherable) -> Batch: ...
@overload
def triplets(x: MoleculeList) -> LazyStack: ...
@overload
def triplets(x: dict[str, Any]) -> TensorDict: ...
@overload
def triplets(x: SameLayout) -> SameLayout: ...
def triplets(x: Any) -> Molecules:
    """Return `x` in its layout with the level "triplets": every two pairs with one centre.

    Triplets hold the atoms "i" (the centre), "j" and "k", and the rows "ij" and "ik" of the two
    pairs, sorted by "ij" and then by "ik". Both orders are listed, so an atom with d pairs has
    d (d - 1) triplets. In a crystal, j may equal k or i, as different images of one atom.

    A molecule that lacks pairs lacks triplets too, and a loader's filler molecules get none.
    Triplets that `x` already has are replaced, and a warning names whatever else goes with them.
    `x` is unchanged.
    """
    batch = pack(x)
    groups = _group_pairs(batch)
    list_triplets = list_with_kernel if groups.order.is_cpu else list_with_torch
    fields = dict(zip(_KEYS, list_triplets(groups), strict=True))
    batch = clear_level(batch, TRIPLETS, fields)
    presence = dict(batch.presence)
    if ("pairs",) in presence:
        presence |= dict.fromkeys([(TRIPLETS,), *fields], presence["pairs",])
    offsets = {level: batch.level_offsets(level) for level in ("atoms", "pairs")}
    result = batch.with_fields(
        fields,
        offsets=offsets | {TRIPLETS: groups.bounds[offsets["pairs"]]},
        presence=presence,
        meta=batch.meta.declare_index(_IJ, "pairs").declare_index(_IK, "pairs"),
    )
    return like(result, x)


def _read_pairs(batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the [P] int64 centre and other end of each pair."""
    if batch.size == 0:
        none = torch.zeros(0, dtype=torch.long, device=batch.device)
        return none, none
    if "pairs" not in batch.offsets:
        raise MolbatchError(
            "Triplets are made from pairs, and these molecules have none. Find them first, as in "
            "mb.triplets(mb.neighbors(x, 4.0))."
        )
    for key in (PAIR_I, PAIR_J):
        is_whole = key in batch.fields and (
            key not in batch.presence or bool(batch.present_rows(key).all())
        )
        if not is_whole or batch.column(key).ndim != 1 or batch.meta.index_level(key) != "atoms":
            raise MolbatchError(
                f"To make triplets, every pair needs one atom index in {key}. Set that field, or "
                "find the pairs with mb.neighbors."
            )
    return batch.column(PAIR_I).long(), batch.column(PAIR_J).long()


def _group_pairs(batch: Batch) -> _Groups:
    centres, ends = _read_pairs(batch)
    order, degrees = centres.argsort(stable=True), torch.bincount(centres)
    starts = offsets_of(degrees).index_select(0, centres)
    partners = degrees.index_select(0, centres) - 1
    if batch.size and (real := find_real(batch)) is not None:
        # Thousands of filler pairs may share one atom, and would make millions of triplets.
        partners = partners * real[batch.batch_ids("pairs")]
    return _Groups(centres.contiguous(), ends.contiguous(), order, starts, offsets_of(partners))


def list_with_torch(groups: _Groups) -> list[Tensor]:
    """Return the [T] columns i, j, k, ij and ik, made on the device of the pairs."""
    centres, ends, order, starts, bounds = groups
    ij = torch.repeat_interleave(bounds.diff())
    place = torch.arange(len(ij), device=ij.device) + (starts - bounds[:-1])[ij]
    # A group's rows ascend, so this steps over the pair itself.
    ik = order[place + (order[place] >= ij)]
    return [centres[ij], ends[ij], ends[ik], ij, ik]


def list_with_kernel(groups: _Groups) -> list[Tensor]:
    """Return the same as `list_with_torch`, written in one pass on the CPU."""
    columns = tuple(np.empty(int(groups.bounds[-1]), np.int64) for _ in _KEYS)
    centres, ends, order, starts, bounds = (part.numpy() for part in groups)
    _write_triplets(centres, ends, order, starts, bounds, columns)
    return [torch.from_numpy(column) for column in columns]


@kernel
def _write_triplets(
    centres: np.ndarray,
    ends: np.ndarray,
    order: np.ndarray,
    starts: np.ndarray,
    bounds: np.ndarray,
    columns: tuple[np.ndarray, ...],
) -> None:
    i, j, k, ij, ik = columns
    for first in range(len(centres)):
        place = starts[first]
        for row in range(bounds[first], bounds[first + 1]):
            if order[place] == first:
                place += 1
            second = order[place]
            i[row], j[row], k[row] = centres[first], ends[first], ends[second]
            ij[row], ik[row] = first, second
            place += 1
