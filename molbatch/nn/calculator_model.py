"""An ASE calculator in the shape of a model, for simulation and evaluation."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator
from typing import NoReturn

import torch
from ase import Atoms
from ase.data import chemical_symbols

from molbatch.data.labelling.calculation import Calculation, Outcome, has_stress
from molbatch.data.labelling.frames import (
    FREE_ENERGY,
    LABEL_KEYS,
    to_labels,
    to_structures,
    warn_once,
)
from molbatch.data.labelling.teachers import Teacher, open_teacher
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.geometry.structures import structure_error
from molbatch.keys import CELL, POSITIONS, Key
from molbatch.nn.potential import Potential
from molbatch.nn.preparation import INPUT_KEYS
from molbatch.ragged import Batch, Molecules, like, pack

# A structure's place among those that the model remembers.
_REMEMBERED: Key = ("calculator_input",)


class CalculatorModel(Potential):
    """This model has a calculator compute one structure after another. It has no gradients."""

    def __init__(self, teacher: Teacher) -> None:
        super().__init__(range(1, len(chemical_symbols)), None, charge=True, multiplicity=True)
        self.calculation = Calculation(open_teacher(teacher))
        self.lacks_stress = not has_stress(self.calculation.calculator)
        self._remembered: list[Atoms | str] = []
        # A caller tries a batch again without a structure that failed. These serve that call.
        self._spare: dict[tuple[int, bool, bool, bytes], Outcome] = {}
        self._warned: set[str] = set()
        self.eval()

    def remember(self, batch: Batch) -> Batch:
        """Return the inputs of a simulation. Bonds and other fields stay as they are now."""
        first = len(self._remembered)
        self._remembered += to_structures(batch, self.calculation.calculator)
        places = torch.arange(first, first + batch.size, device=batch.device)
        return batch.only(INPUT_KEYS).with_fields({_REMEMBERED: places})

    def forward(  # type: ignore[override]
        self,
        x: Molecules,
        *,
        forces: bool | None = None,
        stress: bool | None = None,
        reuse_pairs: bool = False,
    ) -> Molecules:
        batch, forces = pack(x), forces is None or forces
        if batch.size and torch.is_grad_enabled() and batch.column(POSITIONS).requires_grad:
            self.refuse("second derivatives", "Use ase.vibrations, or a trained model.")
        asked, spare, outcomes = (forces, forces if stress is None else stress), self._spare, []
        for position, (place, atoms) in enumerate(self._move_structures(batch)):
            if isinstance(atoms, str):
                outcome = Outcome({}, atoms)
            elif place is None:
                outcome = self.calculation(atoms, *asked)
            else:
                key = place, *asked, atoms.positions.tobytes() + atoms.cell.array.tobytes()
                outcome = spare[key] = spare.get(key) or self.calculation(atoms, *asked)
            if outcome.error is not None:
                error = structure_error(batch, position, f"failed: {outcome.error}")
                if place is not None:  # A simulation goes on, and keeps only that it failed.
                    warnings.warn(str(error), MolbatchWarning, stacklevel=2)
                raise error
            outcomes.append(outcome)
        spare.clear()
        warn_once(outcomes, self._warned)
        return like(to_labels(batch, outcomes, forces).without([FREE_ENERGY]), x)

    def refuse(self, what: str, way_out: str = "Use a trained model.") -> NoReturn:
        """Raise the error that a calculator does not have something that a model has."""
        name = type(self.calculation.calculator).__name__
        raise MolbatchError(f"{name} is an ASE calculator, which has no {what}. {way_out}")

    def per_atom(self, *inputs: object, **named: object) -> NoReturn:
        self.refuse("network")

    def compile(self, **options: object) -> None:
        """Do nothing, since a calculator has no graph."""

    @property
    def _needs_positions(self) -> bool:
        return True

    def _further_keys(self, available: Collection[Key]) -> list[Key]:
        return [key for key in available if key not in LABEL_KEYS]

    def _check_declarations(self) -> None:
        """Do nothing. It sees periodic images though it has no cutoff."""

    def _move_structures(self, batch: Batch) -> Iterator[tuple[int | None, Atoms | str]]:
        """Yield each structure in its present geometry, after its place if it is remembered."""
        if _REMEMBERED not in batch.fields:
            yield from ((None, one) for one in to_structures(batch, self.calculation.calculator))
            return
        positions = batch.column(POSITIONS).detach().cpu().split(batch.counts().tolist())
        for n, place in enumerate(batch.column(_REMEMBERED).tolist()):
            if isinstance(atoms := self._remembered[place], Atoms):
                atoms.positions = positions[n].numpy()
                if atoms.pbc.any():
                    atoms.cell = batch.column(CELL)[n].detach().cpu().numpy()
            yield place, atoms
