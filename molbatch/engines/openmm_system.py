"""An OpenMM system in which a model gives the energy of all atoms, or of some."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch
from ase import Atoms, units

from molbatch.checks import check_finite, check_whole
from molbatch.data.sources import pack_molecules
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.nn.committee import Committee, Models
from molbatch.simulation.calculator import Calculator
from molbatch.simulation.surface import Surface

if TYPE_CHECKING:
    from openmm import State, System
    from openmm.app import Topology

_KJ_PER_MOL = units.kJ / units.mol


def openmm(
    model: Models,
    topology: Topology,
    system: System | None = None,
    *,
    atoms: Iterable[int] | None = None,
    charge: float | None = None,
    multiplicity: float = 1,
    fidelity: str | None = None,
    device: torch.device | str | None = None,
) -> System:
    """Return a new OpenMM system in which a model gives the energy of all atoms, or of some.

    Args:
        model: A model or the path of one, or a list of those, which are averaged.
        topology: It gives the elements and, without `system`, the masses and any periodic box.
        system: A force field's system, which is left unchanged. The model takes the place of its
            terms and constraints among `atoms`. All that involves other atoms stays.
        atoms: The indices of the whole molecules that the model computes; all by default.
        charge: Their total charge in e. By default it is the rounded sum of their charges in
            `system`, or else of their formal charges in `topology`.
        multiplicity: Their 2S + 1.
        fidelity: The source of labels to answer as, for a model trained with `fidelity_key`.
        device: Where to load models that are given as paths; the CPU by default.
    """
    try:
        import openmm as mm
        from openmm.app import Topology
    except ImportError:
        raise MolbatchError("This needs OpenMM: pip install 'openmm>=8.6'.") from None
    from molbatch.engines import openmm_terms

    if not hasattr(getattr(mm, "PythonForce", None), "setParticles"):
        raise MolbatchError(f"This needs OpenMM 8.6 or later, not {mm.__version__}. Upgrade it.")
    if not isinstance(topology, Topology) or not isinstance(system, mm.System | None):
        raise MolbatchError("Give a model, an openmm.app.Topology and, if any, an openmm.System.")
    particles = list(topology.atoms())
    chosen = set(range(len(particles)) if atoms is None else _check_indices(atoms, len(particles)))
    if system is None and len(chosen) < len(particles):
        raise MolbatchError("Nothing would act on the other atoms. Give a force field's system.")
    system = openmm_terms.build_bare_system(topology) if system is None else system
    box = openmm_terms.find_box(system, topology)
    if system.getNumParticles() != len(particles):
        raise MolbatchError(
            f"The topology has {len(particles)} atoms and the system {system.getNumParticles()} "
            "particles. Give the topology that the system was made from."
        )
    real = [index for index in sorted(chosen) if not system.isVirtualSite(index)]
    if not real:
        raise MolbatchError("There are no atoms for the model. Choose some that have an element.")
    if nameless := [index for index in real if particles[index].element is None]:
        raise MolbatchError(
            f"Atom {nameless[0]} ({particles[nameless[0]].name}) has no element, and is no virtual "
            "site of the system. Set its element, or give the system that defines the site."
        )
    inside = openmm_terms.add_virtual_sites(system, real)
    if charge is None:
        charge = round(openmm_terms.sum_charges(system, topology, inside))

    structure = Atoms([particles[index].element.atomic_number for index in real])
    structure.info["charge"] = check_finite("charge", charge)
    structure.info["multiplicity"] = check_finite("multiplicity", multiplicity)
    if box is not None:
        structure.pbc, structure.cell = True, np.eye(3)  # Each call brings the real one.
    members = Committee(model, device, fidelity).members
    # Inside OpenMM, the same refusal would come only with the first step.
    Surface(members, None).select_inputs(pack_molecules([structure]))
    structure.calc = Calculator(members)
    knows_hydrogen = any(1 in getattr(member, "elements", ()) for member in members)
    if knows_hydrogen and 6 in structure.numbers and 1 not in structure.numbers:
        warnings.warn(
            "The model's atoms include carbon and no hydrogen. If the topology lacks its "
            "hydrogens, the results are wrong: add them first, as with Modeller.addHydrogens.",
            MolbatchWarning,
            stacklevel=2,
        )

    mixed = openmm_terms.remove_terms(system, topology, inside)
    if box is not None:
        mixed.setDefaultPeriodicBoxVectors(*box)
    force = mm.PythonForce(_Computation(structure))
    force.setParticles(real)
    force.setUsesPeriodicBoundaryConditions(box is not None)
    force.setName("molbatch")
    mixed.addForce(force)
    return mixed


class _Computation:
    """It gives the energy in kJ/mol and the [n, 3] forces in kJ/mol/nm for a state of OpenMM's."""

    def __init__(self, structure: Atoms) -> None:
        self._structure = structure

    def __call__(self, state: State) -> tuple[float, np.ndarray]:
        from openmm.unit import angstrom

        structure = self._structure
        structure.positions = state.getPositions(asNumpy=True).value_in_unit(angstrom)
        if structure.pbc.any():
            structure.cell = state.getPeriodicBoxVectors(asNumpy=True).value_in_unit(angstrom)
        forces = structure.get_forces() * (units.nm / _KJ_PER_MOL)
        results = structure.calc.results
        # An ASE calculator notices a moving cell only when it is asked for the stress.
        if "stress" in results:
            structure.get_stress()
        return results["energy"] / _KJ_PER_MOL, forces


def _check_indices(atoms: Iterable[int], count: int) -> list[int]:
    if not isinstance(atoms, Iterable):
        raise MolbatchError(f"atoms must be a list of indices, not {atoms!r}.")
    return [check_whole("An index in atoms", index, 0, count) for index in atoms]
