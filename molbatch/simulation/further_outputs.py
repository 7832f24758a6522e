"""What a model predicts besides energy, forces and stress, for the frames that a user sees."""

from __future__ import annotations

import torch

from molbatch.data.prefixes import add_with_prefix
from molbatch.keys import CELL, DATASET_INDEX, POSITIONS
from molbatch.nn.uncertainty import estimate_uncertainty
from molbatch.options import PredictOptions
from molbatch.ragged import Batch, join
from molbatch.simulation.surface import FAILED, Surface, true_indices


def add_further_outputs(
    surface: Surface, inputs: Batch, states: Batch, targets: bool = True
) -> Batch:
    """Return `states` with the model's further targets and uncertainty, if it has any.

    Their names start with "predicted_", which `build_result` takes off. A failed structure has
    none of them.

    Args:
        inputs: From `Surface.select_inputs`.
        states: Structures of `inputs` that have moved, with "dataset_index" and "failed".
        targets: False for the uncertainty alone.
    """
    keys = surface.further_keys if targets else []
    if not (states.size and (keys or surface.has_uncertainty)):
        return states
    committee, failed = surface.committee, states.column(FAILED)
    places = true_indices(~failed)
    if not len(places):
        return states
    sound = states.take(places)
    moved = inputs.take(sound.column(DATASET_INDEX))
    moved = committee.select_inputs(moved.with_fields(sound.only([POSITIONS, CELL]).fields))

    def predict(part: Batch) -> Batch:
        found = committee(part, forces=False, stress=False).only(keys) if keys else part.empty()
        if surface.has_uncertainty:
            found.update(estimate_uncertainty(committee.members, part))
        return found

    outputs = join([found for _, found in surface.budget.run(predict, moved)])
    sound = add_with_prefix(sound, outputs, PredictOptions.prefix)
    if sound.size == states.size:
        return sound
    others = true_indices(failed)
    return join([sound, states.take(others)]).take(torch.cat([places, others]).argsort())
