"""The ASE calculator for a model or a committee."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from ase import Atoms
from ase.calculators import calculator
from ase.stress import full_3x3_to_voigt_6_stress

from molbatch.checks import check_positive
from molbatch.data.labelling.mmff import MMFF
from molbatch.data.sources import pack_molecules
from molbatch.errors import MolbatchError
from molbatch.geometry.skin import NeighborSkin
from molbatch.geometry.structures import periodic_axes
from molbatch.io.electronic_state import state_of_atoms
from molbatch.keys import CELL, GEOMETRY_KEYS, MOMENTA, NUMBERS, PBC, POSITIONS
from molbatch.nn.calculator_model import CalculatorModel
from molbatch.nn.committee import SPREAD, Committee, Models
from molbatch.nn.memory_budget import MemoryBudget
from molbatch.nn.outputs import OF_CHARGES
from molbatch.nn.terms import has_electrostatics
from molbatch.nn.uncertainty import (
    UNCERTAINTIES,
    UNCERTAINTY,
    estimate_uncertainty,
    has_uncertainty,
)
from molbatch.ragged import Batch, equal, show_key
from molbatch.threads import borrow_threads

_OF_UNCERTAINTY = [UNCERTAINTY[-1], UNCERTAINTIES[-1]]


class Calculator(calculator.Calculator):
    """This ASE calculator gives energies, forces, stress and a model's further targets.

    Several models give their mean, and their standard deviation as "energy_std", "forces_std"
    and so on: ask with `calc.get_property("energy_std", atoms)`. A model with an uncertainty gives
    "uncertainty" and the atoms' "uncertainties" in the same way.

    The charge and multiplicity follow the same rule as in reading and `mb.predict`: the charge is
    `atoms.info["charge"]`, or else the rounded sum of the initial charges, and the multiplicity is
    `atoms.info["multiplicity"]`, or else `atoms.info["spin"]` unless that is 0.

    Any further field that the model requires comes from `atoms.info` or `atoms.arrays`.

    Args:
        model: A model or the path of one, or a list of those.
        skin: Neighbours are found this many Å beyond the cutoff, and are reused until atoms have
            moved that far towards each other. It never changes an answer.
        device: Where to load models that are given as paths; the CPU by default.
        fidelity: The source of labels to answer as, for a model trained with `fidelity_key`.
    """

    def __init__(
        self,
        model: Models,
        *,
        skin: float = 0.5,
        device: torch.device | str | None = None,
        fidelity: str | None = None,
    ) -> None:
        super().__init__()
        self._width = check_positive("skin", 0 if skin is False else skin, zero=True)
        self._committee = Committee(model, device, fidelity)
        first = self._committee.members[0]
        if isinstance(first, CalculatorModel) and isinstance(first.calculation.calculator, MMFF):
            raise MolbatchError(
                "'mmff' needs bonds that stay as the atoms move, and ASE's atoms have none. "
                "Use mb.predict, mb.relax or mb.dynamics."
            )
        self._budget = MemoryBudget(self._committee.members)
        self._last_stressed: Atoms | None = None
        # The skin, and the number of atoms, the periodic axes and the device that it is for.
        self._skin: NeighborSkin | None = None
        self._skin_serves: tuple[int, list[bool], torch.device] | None = None
        self._state: dict[str, float] = {}
        self._further: Batch | None = None
        self._reads_further = any(
            m.requires or m._holds_module or (m.fidelities and m.fidelity is None)
            for m in self._committee.members
        )
        names = list(self._committee.targets)
        if self._committee.members[0]._has_forces:
            names += [
                "dipole" if isinstance(first, CalculatorModel) else "energies",
                "forces",
                "stress",
            ]
        if all(map(has_electrostatics, self._committee.members)):
            names += [target.name for target in OF_CHARGES if target.name not in names]
        spreads = [name + SPREAD for name in names] if len(self._committee.members) > 1 else []
        self.implemented_properties = [*names, *spreads]
        if has_uncertainty(self._committee.members):
            self.implemented_properties += _OF_UNCERTAINTY
        if "energy" in names:
            self.implemented_properties.append("free_energy")

    def _get_name(self) -> str:
        return "molbatch"

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        state = state_of_atoms(atoms)
        changed = [
            name for name in {*state, *self._state} if state.get(name) != self._state.get(name)
        ]
        if self._further is not None and not equal(self._read_further(atoms), self._further):
            changed.append("fields")
        return [*super().check_state(atoms, tol), *changed]

    def get_property(
        self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True
    ) -> float | np.ndarray | None:
        # This is not in `calculate`, since a stress may be left from a request for forces.
        value = super().get_property(name, atoms, allow_calculation)
        if name == "stress" and allow_calculation:
            before, self._last_stressed = self._last_stressed, self.atoms
            if before is not None and _is_strained(before, self.atoms):
                for member in self._committee.members:
                    self._committee.lookout.check_moving_cell(member)
        return value

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = calculator.all_changes,
    ) -> None:
        # Cleared first, so that an error cannot leave old results beside new atoms.
        self.results = {}
        super().calculate(atoms, properties, system_changes)
        if self.atoms is None:
            raise MolbatchError("The calculator has no atoms yet. Set atoms.calc = calculator.")
        self._state = state_of_atoms(self.atoms)
        self._further = self._read_further(self.atoms) if self._reads_further else None
        members = self._committee.members
        with borrow_threads(all(member._has_tape for member in members)):
            [predicted] = self._budget.attempt(self._predict, self._to_batch(self.atoms))
            # It would slow every step of dynamics by a third or more, so it waits until asked for.
            if not {*properties}.isdisjoint(_OF_UNCERTAINTY) and has_uncertainty(members):
                predicted.update(estimate_uncertainty(members, pack_molecules([self.atoms.copy()])))
        results: dict[str, float | np.ndarray] = {}
        for key in predicted.fields:
            if key in predicted.presence and not predicted.presence[key][0]:
                continue
            value = predicted.column(key).cpu().double().numpy()
            value = value if key[0] == "atoms" else value[0]
            if key[-1] in ("stress", "stress" + SPREAD):
                value = full_3x3_to_voigt_6_stress(value)
            results[key[-1]] = value if value.ndim else float(value)
        if "energy" in results:
            results["free_energy"] = results["energy"]
        self.results = results
        if "stress" in properties and "stress" not in results:
            raise calculator.PropertyNotImplementedError(
                "Stress needs a periodic axis and a cell with a volume."
            )

    def _to_batch(self, atoms: Atoms) -> Batch:
        fields = {NUMBERS: atoms.numbers, POSITIONS: atoms.positions}
        if atoms.pbc.any():
            fields |= {CELL: atoms.cell.array[None], PBC: atoms.pbc[None]}
        fields |= {(name,): np.array([value]) for name, value in self._state.items()}
        return Batch(
            1,
            {key: torch.from_numpy(value.copy()) for key, value in fields.items()},
            {"atoms": torch.tensor([0, len(atoms)])},
        )

    def _predict(self, batch: Batch) -> Batch:
        if isinstance(self._committee.members[0], CalculatorModel) and self.atoms is not None:
            return self._committee(pack_molecules([self.atoms.copy()]))
        if self._committee.cutoff:
            batch = self._add_pairs(batch)
        if self._further is not None:
            further = self._further.to(batch.device)
            meta = replace(further.meta, cutoff=batch.meta.cutoff)
            batch = further.with_fields(batch.fields, offsets=batch.offsets, meta=meta)
        return self._committee(batch)

    def _add_pairs(self, batch: Batch) -> Batch:
        """Return the batch on the model's device, with at least the pairs within the cutoff."""
        device = self._committee.members[0].device
        serves = batch.rows(), periodic_axes(batch)[0].tolist(), device
        batch = batch if batch.device == device else batch.to(device, non_blocking=True)
        if self._skin is None or serves != self._skin_serves or not self._skin.covers(batch):
            self._skin = NeighborSkin(batch, self._committee.cutoff, self._width)
            self._skin_serves = serves
        return self._skin.add_pairs(batch)

    def _read_further(self, atoms: Atoms) -> Batch:
        """Return the fields of `atoms` that the model reads, besides the structure itself."""
        batch = self._committee.select_inputs(pack_molecules([atoms.copy()]))
        for key in (key for m in self._committee.members for key in m._further_keys(())):
            if key not in batch and key[0] != "bonds":
                place = f"atoms.{'arrays' if key[0] == 'atoms' else 'info'}[{key[-1]!r}]"
                raise MolbatchError(
                    f"The model requires {show_key(key)}. Set {place}. What an earlier calculator "
                    "held, as ASE's reader does with 'charges', went with that calculator."
                )
        return batch.without([*GEOMETRY_KEYS, MOMENTA, "pairs"])


def _is_strained(before: Atoms, now: Atoms) -> bool:
    """Return whether these are the same atoms in another cell."""
    return np.array_equal(before.numbers, now.numbers) and not np.array_equal(before.cell, now.cell)
