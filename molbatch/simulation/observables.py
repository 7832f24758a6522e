"""What a frame of dynamics shows besides its state: temperature, volume, density and pressure."""

from __future__ import annotations

import torch
from ase import units

from molbatch.geometry.structures import cell_volumes, is_periodic
from molbatch.keys import CELL, FIXED_AXES, MASSES, MOMENTA, STRESS, Key
from molbatch.ragged import Batch, sum_by_molecule
from molbatch.simulation.surface import FAILED

# Trajectories store these names.
KINETIC_ENERGY, KINETIC_TEMPERATURE = ("kinetic_energy",), ("kinetic_temperature",)
# A result has these without their prefix, unless the user has a field of that name.
FRAME_PREFIX = "frame_"
CELL_UNITS: dict[Key, str] = {
    ("frame_volume",): "Å³",
    ("frame_density",): "g/cm³",
    ("frame_pressure",): "eV/Å³",
}
# 1 u/Å³ in g/cm³.
_DENSITY_UNIT = 1e27 / units.kg


def add_observables(frames: Batch, state: Batch) -> Batch:
    """Return `frames` with what follows from the momenta, the cells and the stress of `state`.

    As in ASE, each free coordinate is one degree of freedom, and the volume of a slab is that of
    its cell. A structure that is not periodic has no volume, density or pressure.
    """
    masses = state.column(MASSES)
    kinetic = sum_by_molecule(state, state.column(MOMENTA).square().sum(1) / masses) / 2
    degrees = sum_by_molecule(state, (~state.column(FIXED_AXES)).sum(1).double()).clamp(min=1)
    temperature = 2 * kinetic / (degrees * units.kB)
    frames = frames.with_fields({KINETIC_ENERGY: kinetic, KINETIC_TEMPERATURE: temperature})
    if CELL not in state.fields:
        return frames
    volume = cell_volumes(state)
    has_volume = is_periodic(state) & (volume > 1e-9)
    volume = torch.where(has_volume, volume, torch.nan)
    density = sum_by_molecule(state, masses) / volume * _DENSITY_UNIT
    pressure = (2 * kinetic / volume - state.column(STRESS).diagonal(0, 1, 2).sum(1)) / 3
    pressure = torch.where(state.column(FAILED), torch.nan, pressure)
    fields = dict(zip(CELL_UNITS, (volume, density, pressure), strict=True))
    return frames.with_fields(fields, presence={key: fields[key].isfinite() for key in fields})
