"""Models in other programs for dynamics. Importing this needs none of those programs."""

from molbatch.engines.lammps_file import lammps
from molbatch.engines.openmm_system import openmm

__all__ = ["lammps", "openmm"]
