"""One structure's calculation, which depends on none before it and whose failure is a result."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from ase import Atoms
from ase.calculators.calculator import (
    BaseCalculator,
    Calculator,
    InputError,
    PropertyNotImplementedError,
)

from molbatch.data.labelling.charge_and_spin import pass_state
from molbatch.data.labelling.teachers import find_calculators

_LONGEST_ERROR = 500


class Outcome(NamedTuple):
    """An outcome holds one structure's labels by name in eV and Å, or why there are none."""

    labels: dict[str, np.ndarray]
    error: str | None = None
    notices: tuple[str, ...] = ()


class Calculation:
    """Call this with atoms to get their `Outcome`. The calculator keeps its settings.

    Args:
        home: If other copies of the calculator run at the same time, the user's working directory.
            Each calculation then has a folder of its own.
        may_chdir: Whether that folder may become the working directory of this process.
    """

    def __init__(
        self, calculator: BaseCalculator, home: str | None = None, may_chdir: bool = False
    ) -> None:
        self.calculator, self._parts = calculator, find_calculators(calculator)
        self._home, self._may_chdir = home, may_chdir

    def __call__(self, atoms: Atoms, forces: bool = True, stress: bool = True) -> Outcome:
        atoms, folder = atoms.copy(), None
        try:
            with ExitStack() as stack:
                stack.callback(self._forget)
                self._forget()
                notices = stack.enter_context(pass_state(self._parts, atoms))
                if self._home is not None:
                    folder = stack.enter_context(self._work_apart(self._home))
                labels = self._compute(atoms, forces, stress)
        except Exception as error:
            reason = " ".join(str(error).split())[:_LONGEST_ERROR].rstrip(".")
            if not isinstance(error, InputError):
                reason = f"{type(error).__name__}: {reason}"
            if folder is not None and folder.exists():
                reason += f". Its files are in {folder}"
            return Outcome({}, reason + ".")
        return Outcome(labels, None, tuple(notices))

    def _compute(self, atoms: Atoms, forces: bool, stress: bool) -> dict[str, np.ndarray]:
        atoms.calc, found = self.calculator, {}
        # The dearest comes first, since its calculation gives the others too.
        if stress and atoms.pbc.any() and atoms.cell.rank == 3:
            with suppress(PropertyNotImplementedError):
                found["stress"] = atoms.get_stress(voigt=False) if has_stress(atoms.calc) else None
        if forces:
            found["forces"] = atoms.get_forces()
        found["energy"] = atoms.get_potential_energy()
        held = getattr(self.calculator, "results", None) or {}
        if held.get("free_energy") != found["energy"]:
            found["free_energy"] = held.get("free_energy")
        if not atoms.pbc.any():  # In a crystal it would depend on where the cell is cut.
            found["dipole"] = held.get("dipole")
        shapes = label_shapes(len(atoms))
        labels = {
            k: np.array(v, float).reshape(shapes[k]) for k, v in found.items() if v is not None
        }
        for name, values in labels.items():
            if not np.isfinite(values).all():
                raise InputError(f"the calculator gave a value of {name!r} that is not finite")
        return labels

    def _forget(self) -> None:
        """Make the next calculation start afresh: ASE's caches do not see a change of charge."""
        for part in self._parts:
            if hasattr(part, "reset"):
                part.reset()
            elif isinstance(part, BaseCalculator):
                part.atoms, part.results = None, {}

    @contextmanager
    def _work_apart(self, home: str) -> Iterator[Path]:
        """Give the calculators a new folder, which stays only if a failure leaves files in it."""
        parts = [cast(Calculator, p) for p in self._parts if getattr(p, "directory", None)]
        before = [part.directory for part in parts]
        base = next((Path(home, part.directory) for part in parts if _writes_files(part)), None)
        if base is not None:
            base.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="molbatch-calculation-", dir=base))
        try:
            _move(parts, [folder] * len(parts))
            with chdir(folder) if self._may_chdir else nullcontext():
                yield folder
            shutil.rmtree(folder, ignore_errors=True)
        finally:
            _move(parts, before)
            with suppress(OSError):
                folder.rmdir()


def label_shapes(atoms: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of each label that an `Outcome` may have."""
    return {"energy": (), "forces": (atoms, 3), "stress": (3, 3), "dipole": (3,), "free_energy": ()}


def has_stress(calculator: BaseCalculator) -> bool:
    """Return whether a calculator can give a stress."""
    if listed := getattr(calculator, "implemented_properties", None):
        return "stress" in listed
    return hasattr(calculator, "get_stress")


def _writes_files(calculator: Calculator) -> bool:
    runs_program = not {"command", "profile"}.isdisjoint(vars(calculator))
    return runs_program or Path(calculator.directory) != Path()


def _move(calculators: Sequence[Calculator], folders: Sequence[Path | str]) -> None:
    for calculator, folder in zip(calculators, folders, strict=True):
        calculator.directory = folder
