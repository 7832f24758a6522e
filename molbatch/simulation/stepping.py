"""Steps of dynamics for one group of structures, with as few waits for the device as can be."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from molbatch.keys import DATASET_INDEX, ENERGY, FORCES, POSITIONS, Key
from molbatch.ragged import Batch, join
from molbatch.simulation.integrators import LONGEST_MOVE, STEP, Integrator
from molbatch.simulation.local_surface import LocalSurface, Neighborhood
from molbatch.simulation.surface import FAILED, Surface, true_indices

LAST_STEP: Key = ("last_step",)
# The most steps that run ahead of their check, and whose random numbers are drawn at once.
_WINDOW = 50

# It takes a state and whether the next needs its stress, and returns that and whether to doubt it.
_StepAhead = Callable[[Batch, bool], tuple[Batch, Tensor]]


class Run:
    """A run advances a group of structures, until each has finished or failed.

    Where the surface allows, steps run ahead on estimates, and one read checks them all. The first
    that may be wrong is taken again with every check, and those after it are dropped.

    Args:
        state: From `Integrator.start`.
        every: The steps between frames, or None for no frames.

    Attributes:
        state: The structures that are still running.
    """

    state: Batch
    # For each structure, on the host: its step, its last step and whether it has failed.
    _step: np.ndarray
    _last: np.ndarray
    _failed: np.ndarray

    def __init__(
        self, integrator: Integrator, surface: Surface, state: Batch, every: int | None
    ) -> None:
        self._integrator, self._every = integrator, every
        self._surface, self._local = surface, LocalSurface(surface, ordered=True)
        # States that have passed their check, and the random fields of the steps after `state`.
        self._checked: deque[Batch] = deque()
        self._random: list[dict[Key, Tensor]] = []
        # What steps ahead until the next search, and the steps since the last.
        self._step_ahead: _StepAhead | None = None
        self._age, self._window = 0, _WINDOW
        self._regroup(state)

    def start(self) -> None:
        """Add the first prediction to the state."""
        prediction = self._local.predict(self.state, ~self.state.column(FAILED))
        failed = ~prediction.finite | prediction.fused
        self._regroup(self.state.with_fields(prediction.fields() | {FAILED: failed}))

    def look_ahead(self) -> None:
        """Compute the next state, unless that is done."""
        if not self._checked:
            self._checked.extend(self._take_steps())

    def step(self) -> Batch | None:
        """Move on to the state from `look_ahead`, and return what is due as frames, if any is."""
        state, self._random = self._checked.popleft(), self._random[1:]
        if state.offsets["atoms"] is self.state.offsets["atoms"]:
            self.state, self._step = state, self._step + 1
        else:
            self._regroup(state)
        due = self._is_due(0) | self._failed
        return self._select(due) if self._every and due.any() else None

    def drop_finished(self) -> Batch | None:
        """Take out and return the structures that have finished or failed, if any have."""
        leaving = self._failed | (self._step >= self._last)
        if not leaving.any():
            return None
        finished = self._select(leaving)
        self._regroup(self._select(~leaving))
        return finished

    def stop(self, indices: list[int], mark: Key) -> None:
        """Finish the structures with these "dataset_index" where they are, and set a [B] flag."""
        state, index = self.state, self.state.column(DATASET_INDEX)
        if (stopping := torch.isin(index, index.new_tensor(indices))).any():
            last = torch.where(stopping, state.column(STEP), state.column(LAST_STEP))
            self._checked.clear()
            self._regroup(state.with_fields({LAST_STEP: last, mark: stopping}))

    def free_memory(self) -> None:
        """Let go of all but the state. The next step has to search."""
        self._local, self._step_ahead = LocalSurface(self._surface, ordered=True), None
        self._checked.clear()
        self._random = []

    def steps_left(self) -> np.ndarray:
        """Return the [B] steps that each structure has yet to take."""
        return self._last - self._step

    def _regroup(self, state: Batch) -> None:
        """Go on from other structures. The host counts their steps, so that it need not ask."""
        self.state, self._random, self._step_ahead = state, [], None
        clocks = [state.column(key).long() for key in (STEP, LAST_STEP, FAILED)]
        self._step, self._last, failed = torch.stack(clocks).cpu().numpy()
        self._failed = failed > 0

    def _select(self, mask: np.ndarray) -> Batch:
        if mask.all():
            return self.state
        places = torch.from_numpy(np.flatnonzero(mask))
        return self.state.take(places.to(self.state.device, non_blocking=True))

    def _is_due(self, later: int) -> np.ndarray:
        """Return [B] whether a user will see the state that is some steps later, and its stress."""
        step = self._step + later
        return (step >= self._last) | (step % self._every == 0 if self._every else False)

    def _take_steps(self) -> list[Batch]:
        """Return one or more of the next states."""
        left = int(self.steps_left().min())
        # A list of fixed length holds its pairs' images, and so serves only the cells it had.
        has_fixed_cells = not self._integrator.moves_cells
        runs_ahead = self._surface.runs_ahead and has_fixed_cells and self.state.rows() > 0
        count = min(left, self._window if runs_ahead else 1)
        if len(self._random) < count:
            self._random = self._integrator.draw(self.state, min(left, _WINDOW))
        states = self._run_ahead(count) if runs_ahead else []
        if len(states) < count:
            states.append(self._step_with_checks(states[-1] if states else self.state, len(states)))
        return states

    def _step_with_checks(self, state: Batch, done: int) -> Batch:
        """Return the next state, in which a structure that blew up has stayed and has failed."""
        state, verdicts = state.with_fields(self._random[done]), []

        def predict(moved: Batch) -> dict[Key, Tensor]:
            stress = self._integrator.moves_cells or bool(self._is_due(done + 1).any())
            prediction = self._local.predict(moved, self._integrator.is_calm(state, moved), stress)
            verdicts.append(prediction.finite & ~prediction.fused)
            return prediction.fields()

        moved = self._integrator.step(state, predict)
        [sound] = verdicts
        if sound.all():
            return moved
        stopped = state.with_fields({FAILED: ~sound})
        return join([moved.take(true_indices(sound)), stopped.take(true_indices(~sound))])

    def _run_ahead(self, count: int) -> list[Batch]:
        """Take steps on estimates, and return the states before the first that may be wrong."""
        if self._step_ahead is None:
            self._step_ahead, self._age = self._prepare_to_run_ahead(), 0
        states, doubts = [self.state], []
        for done in range(count):
            state, stress = states[-1].with_fields(self._random[done]), self._is_due(done + 1).any()
            state, doubt = self._step_ahead(state, bool(stress))
            states.append(state)
            doubts.append(doubt)

        positions, forces, energy = (
            torch.stack([state.column(key) for state in states])
            for key in (POSITIONS, FORCES, ENERGY)
        )
        skin = self._local.skin
        sound = (forces.sum((1, 2)) + energy.sum(1))[1:].isfinite() & ~torch.stack(doubts)
        sound &= positions.diff(dim=0).norm(dim=2).amax(1) < LONGEST_MOVE
        wears = torch.where(sound, skin.wear(positions[1:]), torch.inf).tolist()
        good = next((done for done, wear in enumerate(wears) if wear > skin.width), count)
        self._age += good
        if good < count:
            self._step_ahead, self._window = None, max(good, 1)
        else:
            self._plan_window(wears[-1] / skin.width)
        return states[1 : good + 1]

    def _prepare_to_run_ahead(self) -> _StepAhead:
        near, owner = self._local.fix_shapes(self.state), self._surface.graph_owner
        if owner is None:
            return functools.partial(self._step_on_estimate, near)
        from molbatch.simulation.capture import CapturedStep  # It relies on torch's private API.

        state, members = self.state.with_fields(self._random[0]), self._surface.committee.members
        kind = type(self._integrator), self._local.is_periodic
        captured = CapturedStep(self._step_on_estimate, near, state, members, owner, kind)
        return lambda state, stress: captured(state)

    def _step_on_estimate(
        self, near: Neighborhood, state: Batch, stress: bool = True
    ) -> tuple[Batch, Tensor]:
        doubts = []

        def predict(moved: Batch) -> dict[Key, Tensor]:
            fields, doubt = self._local.estimate(near, moved, stress)
            doubts.append(doubt)
            return fields

        return self._integrator.step(state, predict), doubts[0]

    def _plan_window(self, worn: float) -> None:
        """Plan to check before the skin wears out, given the share that has, or to search now."""
        life = self._age / max(worn, 1e-9)
        left = life - self._age
        if left < _WINDOW / 3 and worn > 0.5:
            self._step_ahead, left = None, life
        self._window = max(int(min(0.8 * left, 2 * self._window, _WINDOW)), 1)
