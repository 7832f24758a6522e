"""The watch on runs: it makes their frames, and stops those of which the model is uncertain."""

from __future__ import annotations

import torch
from torch import Tensor

from molbatch.data.prefixes import add_prefix
from molbatch.errors import MolbatchError
from molbatch.keys import DATASET_INDEX, Key
from molbatch.nn.uncertainty import UNCERTAINTY
from molbatch.ragged import Batch
from molbatch.simulation.further_outputs import add_further_outputs
from molbatch.simulation.integrators import Integrator
from molbatch.simulation.surface import FAILED, Surface

# Trajectories store these names. Only runs with a limit have the fields.
MAX_UNCERTAINTY: Key = ("md_max_uncertainty",)
UNCERTAIN: Key = ("uncertain",)


class Watch:
    """A watch looks at runs when a frame is due, so that other steps cost no further prediction.

    Args:
        inputs: From `Surface.select_inputs`.
        limits: [B] the uncertainty in eV/Å above which each run stops, or infinity.

    Attributes:
        fields: What a state must gain for the watch. Without a limit that is nothing.
    """

    def __init__(
        self, integrator: Integrator, surface: Surface, inputs: Batch, limits: Tensor
    ) -> None:
        self._integrator, self._surface, self._inputs = integrator, surface, inputs
        self.fields: dict[Key, Tensor] = {}
        if limits.isfinite().any():
            if not surface.has_uncertainty:
                raise MolbatchError(
                    "The run has a max_uncertainty, and the model has no uncertainty. Call "
                    "model.fit_uncertainty first, or pass max_uncertainty=float('inf') "
                    "(--max-uncertainty inf) for no limit."
                )
            self.fields = {MAX_UNCERTAINTY: limits, UNCERTAIN: torch.zeros_like(limits).bool()}

    def make_frames(self, states: Batch, targets: bool = True) -> Batch:
        """Return what a user sees of some states, with or without the further `targets`."""
        frames = self._integrator.frames(states)
        frames = add_further_outputs(self._surface, self._inputs, frames, targets)
        if not self.fields:
            return frames
        limits = states.column(MAX_UNCERTAINTY)
        is_within = frames.column_or(add_prefix(UNCERTAINTY), limits) <= limits
        uncertain = states.column(UNCERTAIN) | ~(is_within | states.column(FAILED))
        return frames.with_fields({MAX_UNCERTAINTY: limits, UNCERTAIN: uncertain})

    def find_uncertain(self, frames: Batch) -> list[int]:
        """Return the "dataset_index" of each frame at which its run must stop."""
        if not self.fields:
            return []
        return frames.column(DATASET_INDEX)[frames.column(UNCERTAIN)].tolist()
