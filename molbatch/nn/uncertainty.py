"""A model's last features, and the errors that it expects of its own forces."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.keys import NUMBERS, Key
from molbatch.nn.committee import eval_mode
from molbatch.nn.layers import Readout
from molbatch.nn.leverage import leverage_of, measure_weights
from molbatch.nn.outputs import run_architecture
from molbatch.nn.potential import Potential
from molbatch.nn.preparation import prepare
from molbatch.ragged import Batch, Meta, max_by_molecule

UNCERTAINTIES: Key = ("atoms", "uncertainties")
UNCERTAINTY: Key = ("uncertainty",)


def has_uncertainty(models: Sequence[Potential]) -> bool:
    """Return whether every model has had `fit_uncertainty`, and warn if that is out of date."""
    for model in models:
        if (leverage := leverage_of(model)) is None:
            return False
        if not torch.allclose(measure_weights(model), leverage.weight_sizes, rtol=1e-5):
            warnings.warn(
                "The model's weights have changed since its uncertainty was fitted, so that is "
                "left out. Call model.fit_uncertainty again.",
                MolbatchWarning,
                stacklevel=2,
            )
            return False
    return True


def estimate_uncertainty(models: Sequence[Potential], batch: Batch) -> Batch:
    """Return each atom's expected force error and each structure's largest, in eV/Å.

    Several models give their mean.
    """
    errors = torch.stack([_expect_errors(model, batch).to(batch.device) for model in models]).mean(
        0
    )
    fields = {UNCERTAINTIES: errors, UNCERTAINTY: max_by_molecule(batch, errors)}
    offsets, units = {"atoms": batch.level_offsets("atoms")}, dict.fromkeys(fields, "eV/Å")
    return Batch(batch.size, {**fields}, offsets, meta=Meta(units=units))


def find_features(model: Potential, batch: Batch) -> Tensor:
    """Return the [n, F] features that an architecture calls "embedding", or gives its `Readout`."""
    received: dict[str, Tensor] = {}
    with torch.no_grad(), eval_mode(model), ExitStack() as stack:
        for part in model.modules():
            if isinstance(part, Readout):
                hook = part.register_forward_pre_hook(
                    lambda _, given: received.update(embedding=given[0])
                )
                stack.enter_context(hook)
        structures = prepare(model, batch.to(model.device), False, with_sources=False)
        read = run_architecture(model, structures, structures.architecture_inputs(), received)
        return require_features(read("embedding", None))


def require_features(features: object) -> Tensor:
    if not isinstance(features, Tensor):
        raise MolbatchError(
            "The model does not show its atoms' features. Return them as 'embedding', beside its "
            "predictions."
        )
    return features


def find_species(model: Potential, batch: Batch) -> Tensor:
    """Return the [n] place of each atom's element in `model.elements`, on the model's device."""
    return model.species_of_number[batch.column(NUMBERS).long().to(model.device)]


def _expect_errors(model: Potential, batch: Batch) -> Tensor:
    leverage = leverage_of(model)
    assert leverage is not None
    return leverage(find_features(model, batch), find_species(model, batch)).double()
