"""What a run says when its reference energies do not suit the data, or the data cannot fix them."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from molbatch.data.audit.duplicates import species_ids
from molbatch.errors import MolbatchWarning
from molbatch.geometry.structures import is_periodic
from molbatch.keys import CHARGE, ENERGY, NUMBERS
from molbatch.nn.elements import list_symbols
from molbatch.nn.targets import Target
from molbatch.ragged import Batch
from molbatch.training.survey import Survey, has_state

# In eV an atom. A crystal and its melt may well differ by more than the first.
_GAP_BETWEEN_METHODS, _GAP_BETWEEN_PHASES = 0.3, 1.0
# Matter lies this many eV an atom above its separate atoms. Diamond and tungsten bind by 8 or 9.
_BINDING_RANGE = -10.0, 2.0


def warn_of_unlabelled(elements: set[int], target: Target, fidelity: str | None) -> None:
    """Warn of elements whose references no label fixes."""
    if elements:
        _warn(
            f"No training frame{_name_source(fidelity)} with {list_symbols(elements)} has a label "
            f"for {target.name!r}, so the model's values of it are off by an unknown amount for "
            "each such atom."
        )


def warn_of_two_levels(batch: Batch, binding: Tensor) -> None:
    """Warn if frames of one formula fall into two groups of [B] binding energies an atom."""
    energies, order = binding.sort()
    # Each group must be a tenth of the frames, or it is only a few outliers.
    margin = max(len(order) // 10, 2)
    gaps = energies[margin - 1 : len(order) - margin + 1].diff()
    least = _GAP_BETWEEN_PHASES if is_periodic(batch).any() else _GAP_BETWEEN_METHODS
    if not len(gaps) or gaps.max() < least:
        return
    low, high = order.tensor_split([margin + int(gaps.argmax())])
    # An ion has its own id, since its energy differs from the neutral molecule's for a good reason.
    species = torch.from_numpy(species_ids(batch))
    if torch.isin(species[low], species[high]).double().mean() > 0.5:
        _warn(
            f"Frames of the same formulas fall into two groups, whose energies lie at least "
            f"{gaps.max():.2g} eV an atom apart. If they come from different methods or settings, "
            "name the field that tells them apart with fidelity_key (--fidelity-key)."
        )


def warn_of_far_references(
    batch: Batch, binding: Tensor, origin: str, fidelity: str | None
) -> None:
    """Warn if the frames with some element have [B] binding energies an atom that cannot be."""
    numbers, counts = batch.column(NUMBERS).long(), batch.counts()
    # Ions and squeezed dimers may lie anywhere.
    ordinary = ((counts > 2) | is_periodic(batch)) & ~has_state(batch, CHARGE)
    binding = binding.where(ordinary, torch.nan)
    medians = {
        number: float(binding[batch.batch_ids()[numbers == number].unique()].nanmedian())
        for number in numbers.unique().tolist()
    }
    low, high = _BINDING_RANGE
    if far := {number: e for number, e in medians.items() if e < low or e > high}:
        worst, whose = max(far.values(), key=abs), "model's own" if origin == "keep" else origin
        _warn(
            f"The training frames{_name_source(fidelity)} with {list_symbols(far)} lie up to "
            f"{abs(worst):.4g} eV an atom {'above' if worst > 0 else 'below'} the {whose} "
            "reference energies, which binding cannot explain. Check that both are in eV and from "
            "one level of theory, or use references=fit."
        )


def describe_open_fit(part: Survey) -> list[str]:
    """Return a line that says so if the compositions leave fitted reference energies open."""
    elements = sorted(part.fits[ENERGY].elements)
    fixed = len(elements) - round(float(part.fits[ENERGY].open_directions(elements).trace()))
    line = (
        f"The frames' compositions fix only {fixed} of the {len(elements)} reference energies, so "
        "the energy of another composition may be off by a constant."
    )
    return [line] if fixed < len(elements) else []


def _name_source(fidelity: str | None) -> str:
    return "" if fidelity is None else f" of the source {fidelity!r}"


def _warn(message: str) -> None:
    warnings.warn(message, MolbatchWarning, stacklevel=3)
