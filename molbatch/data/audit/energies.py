"""This check finds energies whose size suggests a unit other than eV."""

from __future__ import annotations

import numpy as np
from ase import units
from torch import Tensor

from molbatch.data.audit.finding import Finding, report_frames
from molbatch.keys import NUMBERS
from molbatch.ragged import Batch, sum_by_molecule

# What one eV reads as in each unit.
ONE_EV_IN = {
    "hartree": 1 / units.Hartree,
    "rydberg": 1 / units.Rydberg,
    "kcal/mol": units.mol / units.kcal,
    "kJ/mol": units.mol / units.kJ,
    "meV": 1000.0,
}


def all_electron_estimate(batch: Batch) -> Tensor:
    """Return [B] total energies in eV, good to a few per cent.

    They are sums of Thomas-Fermi atoms with Scott's and Schwinger's corrections.
    """
    z = batch.column(NUMBERS).double()
    hartree = -(0.768745 * z ** (7 / 3) - 0.5 * z**2 + 0.269900 * z ** (5 / 3))
    return sum_by_molecule(batch, hartree) / ONE_EV_IN["hartree"]


def find_other_units(
    frames: np.ndarray, energies: np.ndarray, estimates: np.ndarray, species: np.ndarray
) -> list[Finding]:
    """Judge finite energies by the all-electron estimate, and by others of the same formula."""
    if not len(frames):
        return []
    with np.errstate(divide="ignore", invalid="ignore"):
        to_estimate = energies / estimates
        typical, peers = _species_medians(energies, species)
        # Energies that scatter about zero, such as interaction energies, come in every ratio.
        agreeing = np.bincount(peers, weights=_is_near(energies / typical, 1, 0.02))[peers]
        steady = (agreeing > 1) & (agreeing >= 0.5 * np.bincount(peers)[peers])
        to_peers = np.where(steady, energies / typical, 1)
    findings, named = [], np.zeros(len(frames), dtype=np.bool_)
    in_ev = _is_near(to_estimate, 1, 0.04)
    for unit, factor in ONE_EV_IN.items():
        matches = _is_near(to_estimate, factor, 0.04)
        # A pseudopotential's energy can match a small factor by chance, but not a whole set's.
        if factor > 1 or (matches | in_ev).mean() > 0.9:
            named |= matches
            findings += report_frames(
                "energy_unit",
                frames[matches],
                f"The energies, taken as eV, are the size of all-electron energies in {unit}. If "
                f'so, read with energy_unit="{unit}" (--energy-unit).',
            )
    for unit, factor in ONE_EV_IN.items():
        odd = (
            (_is_near(to_peers, factor, 0.02) | _is_near(to_peers, 1 / factor, 0.02))
            & ~named
            & ~in_ev
        )
        findings += report_frames(
            "energy_unit",
            frames[odd],
            f"The energies differ from most others of the same formula by the factor between eV "
            f"and {unit}. Read each source with its own energy_unit.",
        )
    return findings


def _is_near(ratios: np.ndarray, factor: float, tolerance: float) -> np.ndarray:
    return np.abs(ratios / factor - 1) < tolerance


def _species_medians(energies: np.ndarray, species: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each frame, the median energy of its species and the number of that species."""
    _, peers, sizes = np.unique(species, return_inverse=True, return_counts=True)
    ordered = energies[np.lexsort((energies, peers))]
    return ordered[sizes.cumsum() - sizes + (sizes - 1) // 2][peers], peers
