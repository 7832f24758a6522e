"""Energies that look like other units."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from molbatch.data.audit.findings import ONE_EV_IN, Finding, found, per_frame
from molbatch.keys import NUMBERS
from molbatch.ragged import Batch


def all_electron_estimate(batch: Batch) -> Tensor:
    """[B] total energies in eV to a few per cent: Thomas-Fermi atoms with Scott's and Schwinger's
    corrections."""
    z = batch.column(NUMBERS).double()
    hartree = -(0.768745 * z ** (7 / 3) - 0.5 * z**2 + 0.269900 * z ** (5 / 3))
    return per_frame(batch, hartree, "sum") / ONE_EV_IN["hartree"]


def other_units(
    frames: np.ndarray, energies: np.ndarray, estimates: np.ndarray, species: np.ndarray
) -> list[Finding]:
    """Judge finite energies by the all-electron estimate, and by others of the same formula."""
    if not len(frames):
        return []
    with np.errstate(divide="ignore", invalid="ignore"):
        to_estimate = energies / estimates
        typical, peers = _typical(energies, species)
        # Energies that scatter about zero, such as interaction energies, come in every ratio.
        agreeing = np.bincount(peers, weights=_near(energies / typical, 1, 0.02))[peers]
        steady = (agreeing > 1) & (agreeing >= 0.5 * np.bincount(peers)[peers])
        to_peers = np.where(steady, energies / typical, 1)
    findings, named = [], np.zeros(len(frames), dtype=np.bool_)
    in_ev = _near(to_estimate, 1, 0.04)
    for unit, factor in ONE_EV_IN.items():
        matches = _near(to_estimate, factor, 0.04)
        # A pseudopotential's energy can match a small factor by chance, but not a whole set's.
        if factor > 1 or (matches | in_ev).mean() > 0.9:
            named |= matches
            findings += found(
                "energy_unit",
                frames[matches],
                f"The energies, taken as eV, are the size of all-electron energies in {unit}. If "
                f'so, read with energy_unit="{unit}" (--energy-unit).',
            )
    for unit, factor in ONE_EV_IN.items():
        odd = (_near(to_peers, factor, 0.02) | _near(to_peers, 1 / factor, 0.02)) & ~named & ~in_ev
        findings += found(
            "energy_unit",
            frames[odd],
            f"The energies differ from most others of the same formula by the factor between eV "
            f"and {unit}. Read each source with its own energy_unit.",
        )
    return findings


def _near(ratios: np.ndarray, factor: float, tolerance: float) -> np.ndarray:
    return np.abs(ratios / factor - 1) < tolerance


def _typical(energies: np.ndarray, species: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each frame, the median energy of its species, and that species' number."""
    _, peers, sizes = np.unique(species, return_inverse=True, return_counts=True)
    ordered = energies[np.lexsort((energies, peers))]
    return ordered[sizes.cumsum() - sizes + (sizes - 1) // 2][peers], peers
