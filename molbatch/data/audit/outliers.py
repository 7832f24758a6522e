"""The one rule by which the audit and training find wild labels. docs/datasets.md states it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from molbatch.data.audit.contacts import (
    find_contacts,
    has_numeric_field,
    has_usable_geometry,
    measure_crowding,
)
from molbatch.data.audit.duplicates import species_ids, state_excess
from molbatch.data.audit.yardsticks import Counted, fit_yardstick
from molbatch.data.dataset import Dataset, frame_numbers, numbered_chunks, numbered_view
from molbatch.keys import CHARGE, DEFAULT_STATE, ENERGY, FORCES, GEOMETRY_KEYS, NUMBERS, STRESS, Key
from molbatch.ragged import Batch, show_key

_SAMPLED_FRAMES, _SAMPLED_ATOMS, _COMPARED_ATOMS = 2000, 200_000, 20_000
_ATOMS_A_CHUNK = 50_000
_STRUCTURE_KEYS = (NUMBERS, *GEOMETRY_KEYS, *DEFAULT_STATE)
# How far a true label can deviate, in eV an atom, eV/Å and eV/Å³: if an ordinary frame has the same
# formula and a like geometry, if one has a like geometry only, and if none has.
_POSSIBLE = {ENERGY: (0.5, 2.0, 15.0), FORCES: (20.0, 20.0, 50.0), STRESS: (0.3, 0.3, 1.5)}
_IONISATION = 25.0  # A charge q costs less than this many eV times q².
_LIKE = 0.05  # Geometries are alike if their measures of crowding agree within this share.
# Distances below these multiples of the sum of covalent radii repel steeply, and are bonds.
_SQUEEZED, _BONDED = 0.85, 1.3


class Outliers(NamedTuple):
    """The numbers of the frames whose value of one label stands far apart from all others.

    Attributes:
        wrong: Those that nothing explains.
        extreme: Those that atoms pressed together explain: true, but no measure of the rest.
    """

    wrong: Tensor
    extreme: Tensor


def find_outliers(
    data: Dataset, keys: Iterable[Key], counted: Counted | None = None, needs: Sequence[Key] = ()
) -> dict[Key, Outliers]:
    """Judge those of the fields that hold a float, a vector or a tensor for each frame or atom.

    Args:
        counted: Says which labels count; by default all that are present.
        needs: The further fields that `counted` reads.
    """
    empty = data.gather([])
    if not has_numeric_field(empty, NUMBERS):
        return {}
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
    judges, counted = {}, counted or (lambda key, batch: batch.present_rows(key))
    for key in keys:
        if _is_label(empty, key):
            holders = order[data.present(key)[order]][:_SAMPLED_FRAMES]
            sample = _gather_some(data, holders, [*_STRUCTURE_KEYS, key, *needs], _SAMPLED_ATOMS)
            # Lone atoms are rightly far from all else, so they would only hide wild labels.
            if (sample := sample.take((sample.counts() > 1).nonzero().flatten())).size:
                judges[key] = _Judge(key, sample, counted)
    start = 0
    for batch in (
        numbered_chunks(data, [NUMBERS, *judges, *needs], _ATOMS_A_CHUNK) if judges else ()
    ):
        for judge in judges.values():
            judge.watch(batch, start)
        start += batch.size
    return {key: judge.decide(data) for key, judge in judges.items()}


def describe_outliers(key: Key) -> str:
    """Return a sentence on what is wrong with the outliers of a label."""
    return (
        f"The values of {show_key(key)} lie far from all others, as after a failed job or in "
        "another unit."
    )


class _Judge:
    """Keeps the few frames whose label lies far beyond a sample's bulk, and then judges them."""

    def __init__(self, key: Key, sample: Batch, counted: Counted) -> None:
        self._key, self._counted, self._sample = key, counted, sample
        self._possible = _POSSIBLE.get(key)
        self._zero_is_wrong = False
        if key == ENERGY and has_numeric_field(sample, ENERGY):
            energies = sample.column(ENERGY).double() / sample.counts()
            is_zero, is_other = (counted(key, sample) & m for m in (energies == 0, energies != 0))
            # Relative and formation energies come near zero, and may well be exactly that. Zeros
            # that are not rare are wrong only beside total energies.
            nearest = -_POSSIBLE[ENERGY][0 if 3 * is_zero.sum() < is_other.sum() else -1]
            highest = energies.where(is_other, torch.nan).nanquantile(0.98)
            self._zero_is_wrong = bool(highest < nearest)
        self._yardstick = fit_yardstick(
            key, sample, lambda key, batch: counted(key, batch) & ~self._is_false_zero(batch)
        )
        sizes = self._yardstick.deviations(sample).abs()
        # A fit passes through as many labels as it has parameters.
        free = sizes[sizes.isfinite()].sort().values[self._yardstick.fitted :]
        if self._possible and len(free) < self._yardstick.fitted:
            self._possible = (self._possible[-1],) * 3  # Such a fit is rough.
        if self._possible:
            self._gap, few = 2, max(len(free) // 10, min(len(free) // 3, 3))
        else:  # Physics sets a property no bounds, and many have long tails.
            self._gap, few = 10, max(len(free) // 100, min(len(free) // 10, 3))
        self._bulk = float(free[-1 - few]) if few else torch.inf
        self._ordinary = (sizes <= self._bulk).nonzero().flatten()
        self._largest = self._bulk
        self._suspects: list[Tensor] = []

    def watch(self, batch: Batch, start: int) -> None:
        """Note the suspects of a chunk whose first frame is at the position `start`."""
        deviations, counts = self._yardstick.deviations(batch), batch.counts()
        deviations[self._is_false_zero(batch)] = torch.inf
        sizes = deviations.abs()
        if len(near := sizes[(sizes <= self._gap * self._bulk) & (counts > 1) & sizes.isfinite()]):
            self._largest = max(self._largest, float(near.max()))
        far = ((sizes > self._gap * self._bulk) | sizes.isinf()).nonzero().flatten()
        self._suspects.append(torch.stack([start + far, deviations[far], counts[far]], 1))

    def decide(self, data: Dataset) -> Outliers:
        """Return the suspects that a gap parts from all other frames, and that cannot be true."""
        positions, deviations, counts = torch.cat(self._suspects).T
        sizes, largest = deviations.abs(), self._largest
        for size in sizes[(counts > 1) & sizes.isfinite()].sort().values.tolist():
            if size > self._gap * largest:
                break
            largest = size
        least = self._possible[0] if self._possible else 0.5 * self._yardstick.typical or torch.inf
        apart = (sizes > max(self._gap * largest, least)) | sizes.isinf()
        positions, deviations = positions[apart].long(), deviations[apart]
        numbers = frame_numbers(data, positions.numpy())
        if not self._possible or not len(numbers):
            return Outliers(numbers, numbers[:0])
        allowed, shortest = self._find_allowances(numbered_view(data, positions), self._possible)
        beyond = deviations.abs() > allowed
        explained = (deviations > 0) & (deviations <= allowed * (_SQUEEZED / shortest) ** 12)
        # Among binding energies, that of atoms which are apart is rightly zero.
        is_unbound = (shortest > _BONDED) & (self._yardstick.typical < self._possible[-1])
        wrong = torch.where(deviations.isinf(), ~is_unbound, beyond & ~explained)
        return Outliers(numbers[wrong], numbers[explained & (deviations > self._possible[-1])])

    def _is_false_zero(self, batch: Batch) -> Tensor:
        """Return [rows] whether an energy is exactly 0 among others that are nowhere near."""
        if not self._zero_is_wrong:
            return torch.tensor(False)
        return self._counted(ENERGY, batch) & (batch.column(ENERGY) == 0)

    def _find_allowances(self, frames: Dataset, possible: Sequence[float]) -> tuple[Tensor, Tensor]:
        """Return [len] how far each frame's label can deviate, and its shortest contact."""
        fitting = self._sample.counts()[self._ordinary].cumsum(0) <= _COMPARED_ATOMS
        fitting[:1] = True
        peer_species, peers = _describe_structures(self._sample.take(self._ordinary[fitting]))
        allowances, shortest = [], []
        for batch in numbered_chunks(frames, _STRUCTURE_KEYS, _COMPARED_ATOMS):
            species, crowding = _describe_structures(batch)
            like = ((crowding.unsqueeze(1) - peers).abs() <= _LIKE * peers).all(2)
            like &= batch.counts().unsqueeze(1) > 2  # A dimer's curve is steep and differs by pair.
            same = like & (species.unsqueeze(1) == peer_species)
            allowed = crowding.new_tensor(possible)[2 - like.any(1).long() - same.any(1).long()]
            if self._key == ENERGY:
                charges = state_excess(batch, CHARGE) * ~same.any(1)
                allowed = allowed + _IONISATION * charges.square() / batch.counts()
            allowances.append(allowed)
            shortest.append(crowding[:, 0].nan_to_num(1.0))
        return torch.cat(allowances), torch.cat(shortest)


def _describe_structures(batch: Batch) -> tuple[Tensor, Tensor]:
    """Return [B] ids of formula and charge, and [B, 2] crowding, which is NaN without positions."""
    species = torch.zeros(batch.size, dtype=torch.long)
    crowding = torch.full((batch.size, 2), torch.nan, dtype=torch.float64)
    if (usable := has_usable_geometry(batch)).any():
        contacts = find_contacts(batch, usable)
        species[contacts.kept] = torch.from_numpy(species_ids(contacts.batch))
        crowding[contacts.kept] = measure_crowding(contacts)
    return species, crowding


def _gather_some(data: Dataset, positions: Tensor, keys: Sequence[Key], atoms: int) -> Batch:
    """Return the frames at the first of these positions, until they have that many atoms."""
    counts = data[positions].counts()
    return data.gather(positions[counts.cumsum(0) - counts < atoms], keys)


def _is_label(batch: Batch, key: Key) -> bool:
    column = batch.fields.get(key)
    return (
        isinstance(column, Tensor)
        and column.is_floating_point()
        and column.shape[1:].numel() in (1, 3, 9)
        and batch.level_of(key) in (None, "atoms")
        and key not in _STRUCTURE_KEYS
    )
