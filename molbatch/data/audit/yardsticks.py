"""What is usual for a label, from a sample in which a few labels may be wild."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from molbatch.keys import ENERGY, FORCES, NUMBERS, Key
from molbatch.ragged import Batch, max_by_molecule

Counted: TypeAlias = Callable[[Key, Batch], Tensor]
"""A function that returns [rows] whether each frame's, or each atom's, label counts."""

_NUMBERS = 128  # This bounds the atomic numbers.
_REWEIGHTINGS = 30


class Yardstick(NamedTuple):
    """A measure of how far labels lie from what is usual.

    Attributes:
        deviations: Returns the [B] deviation of each frame's label, and NaN if it has none that is
            finite and counts. An energy's is in eV an atom, and has a sign.
        fitted: The number of parameters that were fitted to the sample.
        typical: The usual size of the label itself, in the unit of the deviations.
    """

    deviations: Callable[[Batch], Tensor]
    fitted: int
    typical: float


def fit_yardstick(key: Key, sample: Batch, counted: Counted) -> Yardstick:
    """Return the yardstick of a float field of the frames or of the atoms."""

    def read(batch: Batch) -> Tensor:
        column = batch.column(key).double()
        rows = column.reshape(len(column), column.shape[1:].numel())
        return rows.where(counted(key, batch).unsqueeze(1), torch.nan)

    if sample.level_of(key) or sample.column(key).shape[1:].numel() > 1:
        return _fit_components(key, sample, read)
    per_atom = _fit_composition(sample, lambda batch: read(batch)[:, 0] / batch.counts())
    if key == ENERGY:
        return per_atom
    # Whether a property grows with the molecule shows in which form fits it better.
    whole = _fit_composition(sample, lambda batch: read(batch)[:, 0])
    misfits = per_atom.deviations(sample) * sample.counts(), whole.deviations(sample)
    return per_atom if misfits[0].abs().nanmedian() < misfits[1].abs().nanmedian() else whole


def _fit_components(key: Key, sample: Batch, read: Callable[[Batch], Tensor]) -> Yardstick:
    """Measure a frame by its largest component, less the element's median if it is an atom's."""
    level, rows, centres = sample.level_of(key), read(sample), None
    if level and key != FORCES:
        numbers, centres = (
            _read_numbers(sample),
            rows.new_full((_NUMBERS, rows.shape[1]), torch.nan),
        )
        for number in numbers.unique():
            centres[number] = rows[numbers == number].nanmedian(0).values

    def deviations(batch: Batch) -> Tensor:
        rows = read(batch) if centres is None else read(batch) - centres[_read_numbers(batch)]
        sizes = rows.abs().amax(1).nan_to_num(-1, -1)
        sizes = max_by_molecule(batch, sizes) if level else sizes
        return sizes.where(sizes >= 0, torch.nan)

    return Yardstick(deviations, 0, float(rows.abs().amax(1).nanmedian()))


def _fit_composition(sample: Batch, read: Callable[[Batch], Tensor]) -> Yardstick:
    """Measure a frame's value from a fit by least absolute deviations to its elements' shares.

    A deviation counts less the further the frame's composition lies from the sample's, and not at
    all if the sample does not determine it.
    """
    values = read(sample)
    shares = _element_shares(sample, torch.arange(_NUMBERS))
    # Of two frames that alone have an element and disagree, none can say which is wrong.
    is_common = (shares[values.isfinite()] > 0).sum(0) > 2
    # The first column takes all other elements, and stays empty in the fit.
    columns = is_common.cumsum(0) * is_common
    shares = _element_shares(sample, columns)
    held = values.isfinite() & (shares[:, 0] == 0)
    shares, values = shares[held], values[held]
    variances, axes = torch.linalg.eigh(shares.T @ shares / max(len(shares), 1))
    spanned = variances > 1e-12
    rank, whitening = int(spanned.sum()), axes / variances.clamp(min=1e-14).sqrt()

    def remoteness(shares: Tensor) -> Tensor:
        return ((shares @ whitening).square().sum(1) / max(rank, 1)).sqrt().clamp(min=1)

    # Scaled so, a frame that is rich in a rare element cannot outvote the others that have it.
    scales = 1 / remoteness(shares)
    basis, centre = whitening[:, spanned], values.nanmedian()
    references = centre + basis @ _least_deviations(
        shares @ basis * scales.unsqueeze(1), (values - centre) * scales
    )

    def deviations(batch: Batch) -> Tensor:
        shares = _element_shares(batch, columns)
        left = (read(batch) - shares @ references) / remoteness(shares)
        return left.where(left.isfinite(), torch.nan)

    return Yardstick(deviations, rank, float(values.abs().nanmedian()))


def _least_deviations(design: Tensor, values: Tensor) -> Tensor:
    """Return the [k] solution of [m, k] equations that has about the least absolute residuals."""
    solution = design.new_zeros(design.shape[1])
    for _ in range(_REWEIGHTINGS):
        left = values - design @ solution
        # Residuals that are small already weigh alike, which keeps the system well conditioned.
        small = 1e-3 * left.abs().nanmean().clamp(min=1e-12)
        weighted = design * (small / left.abs().clamp(min=small)).unsqueeze(1)
        solution += torch.linalg.solve(weighted.T @ design, weighted.T @ left)
    return solution


def _element_shares(batch: Batch, columns: Tensor) -> Tensor:
    """Return the [B, k] shares of each frame's atoms, given the column of each atomic number."""
    width = int(columns.max()) + 1
    places = batch.batch_ids() * width + columns[_read_numbers(batch)]
    counts = torch.bincount(places, minlength=batch.size * width).view(-1, width)
    return counts.double() / batch.counts().unsqueeze(1)


def _read_numbers(batch: Batch) -> Tensor:
    return batch.column(NUMBERS).long().clamp(0, _NUMBERS - 1)
