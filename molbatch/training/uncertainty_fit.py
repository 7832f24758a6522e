"""Fits a model's uncertainty: its shape to the training frames, and its scale to held-out ones."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from molbatch.data.dataset import Dataset, numbered_chunks
from molbatch.data.opening import Data, open_dataset
from molbatch.errors import MolbatchError
from molbatch.keys import FORCES
from molbatch.nn import Potential
from molbatch.nn.committee import Committee, share_cores
from molbatch.nn.leverage import LEVERAGE, Leverage
from molbatch.nn.memory_budget import MemoryBudget
from molbatch.nn.uncertainty import find_features, find_species
from molbatch.options import ReadKeywords
from molbatch.ragged import Batch
from molbatch.training.frames import frame_keys

# S gains this share of one atom's variance in every direction, so that it has an inverse even for
# an element with fewer atoms than features.
_RIDGE = 0.1
# An element's scale starts from the common one, as if this many of its atoms had shown that.
_PRIOR_ATOMS = 20
# In eV/Å. So small an error is that of a force which symmetry makes zero.
_ROUNDING = 1e-7


def fit_uncertainty(model: Potential, seen: Data, held_out: Data, reading: ReadKeywords) -> None:
    """Do as `Potential.fit_uncertainty` does. An error leaves the model as it was."""
    if not model._has_forces or model._holds_module:
        raise MolbatchError(
            "An uncertainty is an expected force error, so it needs a model with forces, which "
            "derives from mb.nn.Potential. For any other, use the spread of several models."
        )
    training, validation = open_dataset(seen, **reading), open_dataset(held_out, **reading)
    if FORCES not in validation or not validation.present(FORCES).any():
        raise MolbatchError(
            "No validation frame has forces to calibrate the uncertainty on. Give labelled frames "
            "that the model was not trained on."
        )
    with share_cores([model]), torch.inference_mode(False):
        leverage = _fit_shape(model, training)
        _calibrate(model, leverage, validation[validation.present(FORCES)])
    model.add_module(LEVERAGE, leverage.train(model.training))


def _find_all_features(model: Potential, data: Dataset) -> Iterator[tuple[Batch, Tensor, Tensor]]:
    """Yield a few frames at a time, with their atoms' [n, F] features and [n] species."""
    budget, committee = MemoryBudget([model]), Committee(model)
    for chunk in numbered_chunks(data, [*frame_keys(model, data), *[FORCES] * (FORCES in data)]):
        for part, features in budget.run(
            lambda x: find_features(model, committee.select_inputs(x)), chunk
        ):
            yield part, features, find_species(model, part)


def _fit_shape(model: Potential, training: Dataset) -> Leverage:
    sums: Tensor | float = 0.0
    for _, features, species in _find_all_features(model, training):
        # A last feature of 1 puts the counts and the sums beside the products.
        rows = torch.nn.functional.pad(features.double(), (0, 1), value=1.0)
        by_element = (rows[species == place] for place in range(len(model.elements)))
        sums = sums + torch.stack([own.T @ own for own in by_element])
    assert isinstance(sums, Tensor)
    counts, width = sums[:, -1, -1], sums.shape[1] - 1
    means = sums[:, -1, :-1] / counts.clamp(min=1).unsqueeze(1)
    scatter = sums[:, :-1, :-1] - means.unsqueeze(2) * sums[:, -1:, :-1]
    variances, axes = torch.linalg.eigh(scatter)
    ridge = (_RIDGE * variances.sum() / (width * counts.sum())).clamp(min=1e-12)
    leverage = Leverage(model, width).to(model.device, model.dtype)
    leverage.counts.copy_(counts)
    leverage.means.copy_(means)
    leverage.whitening.copy_(axes * (variances.abs() + ridge).rsqrt().unsqueeze(1))
    return leverage


def _calibrate(model: Potential, leverage: Leverage, validation: Dataset) -> None:
    """Fit the power, and then the scales at which each element's mean error is as expected."""
    committee, rows = Committee(model), []
    for part, features, species in _find_all_features(model, validation):
        predicted = committee(committee.select_inputs(part), True, False).column(FORCES)
        errors = (predicted - part.column(FORCES)).norm(dim=1).to(features.device, torch.float64)
        rows.append(torch.stack([errors, leverage(features, species), species], 1))
    table = torch.cat(rows)
    errors, roots, species = table[table.isfinite().all(1) & (table[:, 0] > _ROUNDING)].T
    if not len(errors):
        raise MolbatchError(
            "No validation atom has both a force error and an element that the training frames "
            "have. Give frames like those that the model was trained on."
        )
    members = torch.nn.functional.one_hot(species.long(), len(model.elements)).double()
    atoms = members.sum(0)
    logs = roots.log() - members @ (roots.log() @ members / atoms.clamp(min=1))
    slope = (logs @ errors.log() / (logs @ logs)).nan_to_num(1.0).clamp(1, 2)
    true, expected = errors @ members, roots**slope @ members
    own, common = (true / expected).nan_to_num(), true.sum() / expected.sum()
    leverage.power.mul_(slope)
    leverage.scales.copy_((atoms * own + _PRIOR_ATOMS * common) / (atoms + _PRIOR_ATOMS))
