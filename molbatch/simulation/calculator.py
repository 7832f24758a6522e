"""A model, or a committee, as an ASE calculator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.calculators import calculator
from ase.stress import full_3x3_to_voigt_6_stress

from molbatch.errors import MolbatchError
from molbatch.geometry.neighbors import neighbors
from molbatch.keys import NUMBERS, POSITIONS
from molbatch.nn.committee import SPREAD, Committee, Models
from molbatch.ragged import Batch


class Calculator(calculator.Calculator):
    """Energy, free energy, per-atom energies, forces, stress and a model's further targets.

    Several models give their mean, and their standard deviation as "energy_std", "forces_std"
    and so on: ask with `calc.get_property("energy_std", atoms)`.

    The charge is `atoms.info["charge"]`, or else the rounded sum of the initial charges. The
    multiplicity is `atoms.info["multiplicity"]`, or else `atoms.info["spin"]`.

    Args:
        model: A model or the path of one, or a list of those.
        skin: Neighbours are found this many Å beyond the cutoff, and are reused until atoms have
            moved that far towards each other. It never changes an answer.
        device: Where to load models that are given as paths; the CPU by default.
    """

    def __init__(
        self, model: Models, *, skin: float = 0.5, device: torch.device | str | None = None
    ) -> None:
        super().__init__()
        if not isinstance(skin, int | float | np.floating) or not 0 <= skin < math.inf:
            raise MolbatchError(f"The skin must be a distance in Å from 0 up, not {skin!r}.")
        self._committee = Committee(model, device)
        self._skin = skin
        self._paired: Batch | None = None
        self._paired_atoms = Atoms()
        self._state: dict[str, float] = {}
        names = list(self._committee.targets)
        if "energy" in names:
            names += ["energies", "forces", "stress"]
        spreads = [name + SPREAD for name in names] if len(self._committee.members) > 1 else []
        self.implemented_properties = [*names, *spreads]
        if "energy" in names:
            self.implemented_properties.append("free_energy")

    def _get_name(self) -> str:
        return "molbatch"

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        state = _state_of(atoms)
        changed = [
            name for name in {*state, *self._state} if state.get(name) != self._state.get(name)
        ]
        return [*super().check_state(atoms, tol), *changed]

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
        self._state = _state_of(self.atoms)
        predicted = self._committee(self._batch(self.atoms))
        results: dict[str, Any] = {}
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

    def _batch(self, atoms: Atoms) -> Batch:
        fields = {NUMBERS: atoms.numbers, POSITIONS: atoms.positions}
        if atoms.pbc.any():
            fields |= {("cell",): atoms.cell.array[None], ("pbc",): atoms.pbc[None]}
        fields |= {(name,): np.array([value]) for name, value in self._state.items()}
        device = self._committee.members[0].device
        batch = Batch(
            1,
            {key: torch.from_numpy(value.copy()).to(device) for key, value in fields.items()},
            {"atoms": torch.tensor([0, len(atoms)], device=device)},
        )
        if self._paired is None or not self._pairs_hold(atoms):
            self._paired = neighbors(batch, self._committee.cutoff + self._skin).only(["pairs"])
            self._paired_atoms = atoms.copy()
        # Any cutoff above the model's makes it drop the pairs that are now too long.
        complete_to = math.nextafter(self._committee.cutoff, math.inf)
        meta = replace(self._paired.meta, cutoff=complete_to)
        return self._paired.with_fields(batch.fields, offsets=batch.offsets, meta=meta)

    def _pairs_hold(self, atoms: Atoms) -> bool:
        """Whether every pair within the cutoff was within cutoff + skin at the last search."""
        then = self._paired_atoms
        if len(atoms) != len(then) or (atoms.pbc != then.pbc).any() or len(atoms) == 0:
            return False
        reach, expected = self._committee.cutoff + self._skin, then.positions
        if atoms.pbc.any() and (atoms.cell.array != then.cell.array).any():
            if (
                then.cell.rank < 3
                or not np.isfinite(atoms.cell.array).all()
                or not then.cell.volume
            ):
                return False
            # A strained cell carries the atoms along, and shortens no pair by more than this.
            deformation = np.linalg.solve(then.cell.array, atoms.cell.array)
            reach *= np.linalg.svd(deformation, compute_uv=False).min()
            expected = expected @ deformation
        moved = math.sqrt(np.square(atoms.positions - expected).sum(1).max())
        return 2 * moved <= reach - self._committee.cutoff


def _state_of(atoms: Atoms) -> dict[str, float]:
    given = {
        "charge": atoms.info.get("charge"),
        "multiplicity": atoms.info.get("multiplicity", atoms.info.get("spin")),
    }
    if given["charge"] is None and atoms.has("initial_charges"):
        given["charge"] = atoms.get_initial_charges().sum().round()
    try:
        return {name: float(value) for name, value in given.items() if value is not None}
    except (TypeError, ValueError):
        raise MolbatchError(
            f"The charge and multiplicity in atoms.info must be single numbers, not {given}."
        ) from None
