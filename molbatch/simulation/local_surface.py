"""A surface near one batch's geometry, on which a step needs no search and no check."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from molbatch.errors import StructureError
from molbatch.geometry.skin import NeighborSkin
from molbatch.geometry.structures import periodic_axes
from molbatch.keys import (
    CELL,
    DATASET_INDEX,
    ENERGY,
    FORCES,
    GEOMETRY_KEYS,
    PAIR_I,
    PAIR_J,
    PAIR_SHIFT,
    POSITIONS,
    STRESS,
    Key,
)
from molbatch.nn.committee import eval_mode
from molbatch.nn.domain import FUSED
from molbatch.nn.electrostatics.planning import plan_sums
from molbatch.nn.force_tape import ForceTape
from molbatch.nn.inputs import Structures, select_pairs
from molbatch.nn.outputs import compute, compute_on_tape
from molbatch.nn.preparation import input_keys, prepare
from molbatch.nn.terms import reach_of
from molbatch.ragged import Batch, Column
from molbatch.simulation.surface import Prediction, Surface, true_indices

# In Å. The model never gets the skin's pairs, so a wide one costs little where a search stalls.
_SKIN_ON_CPU, _SKIN_ON_GPU = 0.5, 2.0
# A list of fixed length has room for the pairs this many Å further out, and this share more.
_SPARE_LENGTH, _SPARE_SHARE = 0.1, 0.05

# It takes [P] distances and a cutoff, and returns the places of the pairs for a model.
_Select = Callable[[Tensor, float], Tensor]


class Neighborhood(NamedTuple):
    """These tensors are all that a step needs besides the positions, until the next search.

    Attributes:
        i: [P] the first atom of each of the skin's pairs, sorted.
        j: [P] the second atom.
        images: [P, 3] from the second atom to its periodic image in Å, or None if all are zero.
        limits: [P] the distance in Å below which a pair needs a closer look.
        structures: What `prepare` gave for each member of the committee, without the pairs.
        slots: For each cutoff, 0, 1, 2 and so on to the fixed length of its list of pairs.
    """

    i: Tensor
    j: Tensor
    images: Tensor | None
    limits: Tensor
    structures: list[Structures]
    slots: dict[float, Tensor]

    def measure(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pairs' [P, 3] vectors and [P] distances in Å."""
        vectors = positions.index_select(0, self.j) - positions.index_select(0, self.i)
        vectors = vectors if self.images is None else vectors + self.images
        return vectors, vectors.norm(dim=1)


class LocalSurface:
    """This follows one batch as it moves, and keeps its pairs within a skin and its checked inputs.

    `predict` is always right, and waits for the device to be sure. `estimate` never waits, and
    its answer counts only if it raises no doubt and the skin turns out to have held.

    Args:
        ordered: As for `NeighborSkin`.

    Attributes:
        skin: That of the last search.
        is_periodic: Whether any of its structures is.
    """

    skin: NeighborSkin
    is_periodic: bool

    def __init__(self, surface: Surface, ordered: bool = False) -> None:
        self.surface, self._ordered = surface, ordered
        self._members = surface.committee.members
        # The offsets of the atoms that the skin is for. Any other structures have another tensor.
        self._offsets: Tensor | None = None
        is_eager = surface.is_direct and surface.graph_owner is None
        self._tapes = [
            ForceTape.of(member) if is_eager and not member._compiled else None
            for member in self._members
        ]

    def predict(
        self, batch: Batch, usable: Tensor | None = None, stress: bool = True
    ) -> Prediction:
        """Predict every structure, or those in the [B] mask `usable`.

        The others get NaN, as does any structure that the model refuses.
        """
        usable = None if usable is None or usable.all() else usable.clone()
        while True:
            places = None if usable is None else true_indices(usable)
            try:
                found = self._predict_all(batch if places is None else batch.take(places), stress)
                return found if usable is None else found.spread(batch, usable)
            except StructureError as error:
                if usable is None:
                    usable = torch.ones(batch.size, dtype=torch.bool, device=batch.device)
                usable[error.position if places is None else places[error.position]] = False

    def estimate(
        self, near: Neighborhood, batch: Batch, stress: bool
    ) -> tuple[dict[Key, Tensor], Tensor]:
        """Return the energy, forces and stress, and whether to doubt them, from fixed shapes.

        Args:
            near: From `fix_shapes`. The batch must have the cells that it had then.
        """
        vectors, distances = near.measure(batch.column(POSITIONS))
        doubts = [(distances < near.limits).any()]

        def select(distances: Tensor, cutoff: float) -> Tensor:
            places, overflows = _fill_slots(distances, cutoff, near.slots[cutoff])
            doubts.append(overflows)
            return places

        fields = self._compute(near, batch, vectors, distances, select, stress)
        return fields, torch.stack(doubts).any()

    @torch.inference_mode(False)
    def fix_shapes(self, batch: Batch) -> Neighborhood:
        """Return a fresh neighbourhood, with lengths that seldom change so that graphs replay."""
        positions = batch.column(POSITIONS)
        if not self._serves(batch) or positions is not self.skin.batch.column(POSITIONS):
            self._search(batch)
        near, atoms = self._near, batch.rows()
        distances = near.measure(positions)[1]
        cutoffs = sorted({c for m in self._members for c in (m.cutoff, reach_of(m))})
        counts = torch.stack([(distances < c + _SPARE_LENGTH).sum() for c in cutoffs]).tolist()
        lengths = [_round_up(count * (1 + _SPARE_SHARE) + 16, 16) for count in counts]
        more = _round_up(max(len(near.i), *lengths) + 1, 4) - len(near.i)
        # The filler pairs are out of reach. They are spread, since kernels share work by atom.
        filler = torch.arange(more, device=batch.device) % atoms
        i, order = torch.cat([near.i, filler]).sort(stable=True)
        images = distances.new_zeros(len(i), 3)
        images[len(near.i) :, 0].fill_(2 * cutoffs[-1] + self.skin.width)
        if near.images is not None:
            images[: len(near.i)] = near.images
        slots = [torch.arange(length, device=batch.device) for length in lengths]
        return Neighborhood(
            i,
            torch.cat([near.j, filler])[order],
            images[order],
            torch.constant_pad_nd(near.limits, (0, more))[order],
            near.structures,
            dict(zip(cutoffs, slots, strict=True)),
        )

    def _serves(self, batch: Batch) -> bool:
        return batch.offsets["atoms"] is self._offsets

    def _search(self, batch: Batch) -> None:
        """Find the pairs anew, and prepare the structures for the models."""
        if not self._serves(batch):
            self.is_periodic = bool(periodic_axes(batch).any())
        self._offsets = None
        width = _SKIN_ON_CPU if batch.device.type == "cpu" else _SKIN_ON_GPU
        cutoff = max(self.surface.committee.cutoff, FUSED)
        geometry = batch.only([*GEOMETRY_KEYS, DATASET_INDEX])
        self.skin = NeighborSkin(geometry, cutoff, width, self._ordered)
        i, j = self.skin.batch.column(PAIR_I), self.skin.batch.column(PAIR_J)
        self._near = Neighborhood(i, j, self._images(batch), i.new_zeros(()), [], {})
        self._prepare(batch, self._near.measure(batch.column(POSITIONS))[1], checks=False)
        self._offsets = batch.offsets["atoms"]

    @torch.inference_mode(False)
    def _predict_all(self, batch: Batch, stress: bool) -> Prediction:
        if not batch.size:
            return Prediction.blank(batch)
        if not (self._serves(batch) and self.skin.covers(batch)):
            self._search(batch)
        near, ids = self._near, batch.batch_ids()
        if self.is_periodic and batch.column(CELL) is not self.skin.batch.column(CELL):
            near = self._strain(batch)
        vectors, distances = near.measure(batch.column(POSITIONS))
        fused = torch.zeros(batch.size, dtype=torch.bool, device=batch.device)
        if (distances < near.limits).any():
            self._prepare(batch, distances, checks=True)
            fused.index_fill_(0, ids[near.i[distances < FUSED]], True)
        if self.surface.is_direct:
            fields = self._compute(near, batch, vectors, distances, _select_exactly, stress)
        else:
            paired = self._add_pairs(batch, distances)
            stress = self._needs_stress(stress)
            fields = _read_fields(self.surface.committee(paired, True, stress).fields)
        energy, forces = fields[ENERGY], fields[FORCES]
        finite = energy.index_add(0, ids, forces.sum(1)).isfinite()
        return Prediction(energy, forces, fields[STRESS], finite, fused)

    def _prepare(self, batch: Batch, distances: Tensor, checks: bool) -> None:
        """Renew the structures and the limits. The lookout sees them, with or without `checks`."""
        near, lookout = self._near, self.surface.committee.lookout
        limits, structures = torch.full_like(distances, FUSED), []
        if self.surface.is_direct:
            # Autograd cannot save tensors that were made in inference mode.
            keys = [key for member in self._members for key in input_keys(member, ())]
            paired = self._add_pairs(batch.only(keys).clone(), distances)
            for member in self._members:
                with lookout.watching():
                    whole = prepare(member, paired, trust_pairs=True, checks=checks)
                bare = select_pairs(whole.inputs, whole.inputs.i[:0])
                structures.append(whole._replace(inputs=bare, near=None, padding=None))
                if (table := lookout.limits(member)) is not None:
                    limits = limits.maximum(table[bare.species[near.i], bare.species[near.j]])
        self._near = near._replace(limits=limits, structures=structures)

    def _add_pairs(self, batch: Batch, distances: Tensor) -> Batch:
        if not self.surface.committee.cutoff:
            return batch
        return self.skin.add_pairs(batch, _select_exactly(distances, self.skin.cutoff))

    def _images(self, batch: Batch) -> Tensor | None:
        if not self.is_periodic:
            return None
        pairs = self.skin.batch
        cells = batch.column(CELL).index_select(0, pairs.batch_ids("pairs"))
        return (pairs.column(PAIR_SHIFT).unsqueeze(2) * cells).sum(1)

    def _strain(self, batch: Batch) -> Neighborhood:
        """Return the neighbourhood in the batch's cells."""
        structures = []
        for own in self._near.structures:
            if own.periodic is not None:
                cell = torch.where(own.periodic[:, None, None], batch.column(CELL), 0)
                own = own._replace(cell=cell)
                if own.coulomb is not None:
                    # The waves and the mesh follow the cell, so an old plan is not a new search's.
                    plan = plan_sums(batch, batch.column(POSITIONS), cell, None)
                    own = own._replace(coulomb=plan)
            structures.append(own)
        return self._near._replace(images=self._images(batch), structures=structures)

    def _needs_stress(self, wanted: bool) -> bool:
        # A compiled model would need a second graph to leave it out.
        return self.is_periodic and (wanted or any(member._compiled for member in self._members))

    @torch.inference_mode(False)
    def _compute(
        self,
        near: Neighborhood,
        batch: Batch,
        vectors: Tensor,
        distances: Tensor,
        select: _Select,
        stress: bool,
    ) -> dict[Key, Tensor]:
        """Return the committee's mean energy, forces and stress."""
        positions, results = batch.column(POSITIONS), []
        for member, tape, structures in zip(
            self._members, self._tapes, near.structures, strict=True
        ):
            inputs = structures.inputs._replace(positions=positions.to(member.dtype, copy=True))
            own = None
            if member.cutoff is not None:
                places = select(distances, reach_of(member))
                i, j, chosen = (rows.index_select(0, places) for rows in (near.i, near.j, vectors))
                inputs = inputs._replace(i=i, j=j, vectors=chosen.to(member.dtype))
                if reach_of(member) > member.cutoff:
                    own = select(distances.index_select(0, places), member.cutoff)
            else:
                inputs = inputs._replace(vectors=inputs.vectors.detach())
            structures = structures._replace(inputs=inputs, positions=positions, near=own)
            if tape is not None:
                fields, _ = compute_on_tape(member, tape, structures, self._needs_stress(stress))
            else:
                with eval_mode(member), torch.enable_grad():
                    asked = True, self._needs_stress(stress), False
                    fields, _ = (member._compiled or compute)(member, structures, *asked)
            results.append(_read_fields(fields))
        if len(results) == 1:
            return results[0]
        return {key: torch.stack([one[key] for one in results]).mean(0) for key in results[0]}


def _read_fields(fields: Mapping[Key, Column]) -> dict[Key, Tensor]:
    """Return a model's energy, forces and stress in float64. A stress that it left out is NaN."""
    keys = [key for key in (ENERGY, FORCES, STRESS) if key in fields]
    found = {key: torch.as_tensor(fields[key]).detach().double() for key in keys}
    if STRESS not in found:
        found[STRESS] = found[ENERGY].new_full((found[ENERGY].shape[0], 3, 3), torch.nan)
    return found


def _select_exactly(distances: Tensor, cutoff: float) -> Tensor:
    return true_indices(distances < cutoff)


def _fill_slots(distances: Tensor, cutoff: float, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Return an ascending place for each slot, and whether the slots were too few.

    The places are those of all pairs within the cutoff, and of as many others as fill the slots.
    """
    far = (distances >= cutoff).cumsum(0)
    spare = far[-1] + (slots.shape[0] - far.shape[0])
    slot_of_pair = torch.arange(far.shape[0], device=far.device) - (far - spare).clamp(min=0)
    return torch.searchsorted(slot_of_pair, slots), spare < 0


def _round_up(length: float, per_doubling: int) -> int:
    """Return the next of some lengths that rise geometrically."""
    return math.ceil(2 ** (math.ceil(per_doubling * math.log2(length)) / per_doubling))
