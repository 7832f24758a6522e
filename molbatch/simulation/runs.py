"""The runs of one call of `dynamics`, which take turns and share the device's memory."""

from __future__ import annotations

from collections.abc import Iterator

from molbatch.keys import Key
from molbatch.nn.memory_budget import is_out_of_memory
from molbatch.ragged import Batch
from molbatch.simulation.integrators import Integrator
from molbatch.simulation.stepping import Run
from molbatch.simulation.surface import Surface


class Runs:
    """These are all the structures, in groups that fit in the budget and start with a prediction.

    Once memory has run out, a group that does not fit is split, and no group keeps its pairs or
    later steps while it waits for its turn.

    Args:
        every: The steps between frames, or None for no frames.
    """

    def __init__(
        self, integrator: Integrator, surface: Surface, state: Batch, every: int | None
    ) -> None:
        self._integrator, self._surface, self._every = integrator, surface, every
        self._runs: list[Run] = []
        self._is_tight = False
        for group, run in surface.budget.run(self._start, state) if state.size else ():
            if group.size < state.size:
                run.free_memory()
            self._runs.append(run)

    def states(self) -> list[Batch]:
        """Return the state of each group that is still running."""
        return [run.state for run in self._runs]

    def steps_left(self) -> int:
        return max([0, *(int(run.steps_left().max()) for run in self._runs)])

    def drop_finished(self) -> list[Batch]:
        """Take out and return the structures that have finished or failed."""
        finished = [states for run in self._runs if (states := run.drop_finished())]
        self._runs = [run for run in self._runs if run.state.size]
        return finished

    def stop(self, indices: list[int], mark: Key) -> None:
        """Finish the structures with these "dataset_index" where they are, and set a [B] flag."""
        for run in self._runs if indices else ():
            run.stop(indices, mark)

    def step(self) -> Iterator[Batch]:
        """Advance each group by a step, and yield the states that are due as frames."""
        stepped = []
        for whole in self._runs:
            for run in [whole] if self._look_ahead(whole) else self._split(whole):
                due = run.step()
                stepped.append(run)
                if self._is_tight:
                    run.free_memory()
                if due:
                    yield due
        self._runs = stepped

    def _start(self, state: Batch) -> Run:
        run = Run(self._integrator, self._surface, self._integrator.start(state), self._every)
        run.start()
        return run

    def _look_ahead(self, run: Run) -> bool:
        """Compute a run's next state, and return whether there was memory for that."""
        try:
            run.look_ahead()
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _split(self, whole: Run) -> Iterator[Run]:
        """Yield runs that fit in place of one that did not, each with its next state."""
        self._is_tight, self._surface.runs_ahead = True, False
        for run in self._runs:
            run.free_memory()

        def resume(state: Batch) -> Run:
            run = Run(self._integrator, self._surface, state, self._every)
            run.look_ahead()
            return run

        return (run for _, run in self._surface.budget.run(resume, whole.state))
