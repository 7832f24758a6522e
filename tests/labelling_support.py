"""Calculators and frames for the tests of labelling. Workers import this, so it has no torch."""

import os
import signal
import time
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.calculators.calculator import CalculationFailed, Calculator, all_changes


class Springs(Calculator):
    """Ties each atom to the origin, logs each call, and obeys a frame's field "act".

    The acts "kill" and "stop" happen only the first time.
    """

    implemented_properties = ("energy", "forces")

    def __init__(self, log, stiffness=1.0, **parameters):
        super().__init__(**parameters)
        self.log, self.stiffness = str(log), stiffness

    def calculate(self, atoms=None, properties=("energy",), system_changes=all_changes):
        super().calculate(atoms, properties, system_changes)
        act, number = atoms.info.get("act"), atoms.info.get("number")
        is_first = number not in calls(self.log)
        with open(self.log, "a") as log:
            log.write(f"{number}\n")
        if act == "fail" or (act == "escape" and atoms.positions.max() > 1.02):
            raise CalculationFailed("no convergence")
        if act == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if act == "kill" and is_first:
            os.killpg(0, signal.SIGKILL)
        if act == "stop" and is_first:
            raise KeyboardInterrupt
        energy = np.nan if act == "nan" else self.stiffness * (atoms.positions**2).sum() / 2
        self.results = {"energy": energy, "forces": -self.stiffness * atoms.positions}


class ThroughFiles(Calculator):
    """Passes its input through files of fixed names, and waits in between for others to clash."""

    implemented_properties = ("energy", "forces")

    def calculate(self, atoms=None, properties=("energy",), system_changes=all_changes):
        super().calculate(atoms, properties, system_changes)
        first, second = Path(self.directory, "input.txt"), Path("scratch.txt")
        np.savetxt(first, atoms.positions)
        np.savetxt(second, atoms.positions)
        time.sleep(0.03)
        if atoms.info.get("act") == "fail":
            raise CalculationFailed("see the output")
        energy = (np.loadtxt(first) * np.loadtxt(second)).sum() / 2
        threads = float(os.environ["OMP_NUM_THREADS"])
        self.results = {"energy": energy, "forces": -atoms.positions, "dipole": [threads, 0, 0]}


def frames(count, **acts):
    """Return dimers, of which those at the places `act=[...]` ask the calculator for that act."""
    made = []
    for number in range(count):
        act = next((name for name, places in acts.items() if number in places), "none")
        positions = [[0, 0, 0], [0.125 * number, 1, 0]]
        made.append(Atoms("H2", positions, info={"number": number, "act": act}))
    return made


def exact_energies(count):
    return (1 + (0.125 * np.arange(count)) ** 2) / 2


def calls(log):
    """Return the number of the frame in each calculation so far."""
    return [int(line) for line in Path(log).read_text().split()] if Path(log).exists() else []
