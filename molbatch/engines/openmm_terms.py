"""The classical part of an OpenMM system, less the terms that a model stands in for."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import combinations
from xml.etree import ElementTree

import openmm as mm
from openmm.app import Topology
from openmm.unit import Quantity, angstrom, elementary_charge

from molbatch.errors import MolbatchError

_BONDED = (
    mm.HarmonicBondForce,
    mm.HarmonicAngleForce,
    mm.PeriodicTorsionForce,
    mm.RBTorsionForce,
    mm.CMAPTorsionForce,
    mm.CustomBondForce,
    mm.CustomAngleForce,
    mm.CustomTorsionForce,
    mm.CustomCompoundBondForce,
)
_NONBONDED = mm.NonbondedForce, mm.CustomNonbondedForce
# These are no interactions among the atoms, or are those with an implicit solvent.
_KEPT = (
    mm.CMMotionRemover,
    mm.AndersenThermostat,
    mm.MonteCarloBarostat,
    mm.MonteCarloAnisotropicBarostat,
    mm.MonteCarloFlexibleBarostat,
    mm.MonteCarloMembraneBarostat,
    mm.CustomExternalForce,
    mm.GBSAOBCForce,
    mm.CustomGBForce,
)
# In OpenMM's XML, the attributes of a term that name its particles. CMAP has a1 to b4.
_PARTICLE = re.compile(r"[pab]\d+")


def build_bare_system(topology: Topology) -> mm.System:
    """Return a system with a topology's masses and no forces."""
    system = mm.System()
    for atom in topology.atoms():
        system.addParticle(0 if atom.element is None else atom.element.mass)
    return system


def find_box(system: mm.System, topology: Topology) -> Sequence[Quantity] | None:
    """Return the periodic box, if any. A force field decides, and without one the topology."""
    box, sizes = topology.getPeriodicBoxVectors(), topology.getUnitCellDimensions()
    if box is not None and max(sizes.value_in_unit(angstrom)) < 1.001:
        box = None  # A PDB file's placeholder for a structure that has no cell.
    if box is not None and not any(isinstance(f, _NONBONDED) for f in system.getForces()):
        return box
    is_periodic = system.usesPeriodicBoundaryConditions()
    return system.getDefaultPeriodicBoxVectors() if is_periodic else None


def add_virtual_sites(system: mm.System, atoms: Iterable[int]) -> set[int]:
    """Return some atoms, and the virtual sites that only they define."""
    inside, size = set(atoms), 0
    particles = range(system.getNumParticles())
    sites = {k: system.getVirtualSite(k) for k in particles if system.isVirtualSite(k)}
    while size < (size := len(inside)):  # A site may rest on other sites.
        for index, site in sites.items():
            if inside.issuperset(map(site.getParticle, range(site.getNumParticles()))):
                inside.add(index)
    return inside


def sum_charges(system: mm.System, topology: Topology, inside: Collection[int]) -> float:
    """Return the charge of some particles in e, by the force field or else by the topology."""
    forces = [force for force in system.getForces() if isinstance(force, mm.NonbondedForce)]
    if not forces:
        return sum(atom.formalCharge or 0 for atom in topology.atoms() if atom.index in inside)
    charges = (force.getParticleParameters(index)[0] for force in forces for index in inside)
    return sum(charge.value_in_unit(elementary_charge) for charge in charges)


def remove_terms(system: mm.System, topology: Topology, inside: set[int]) -> mm.System:
    """Return a copy of a system without the terms and constraints among some particles."""
    for force in system.getForces():
        has_offsets = isinstance(force, mm.NonbondedForce) and (
            force.getNumExceptionParameterOffsets()
        )
        if has_offsets or not isinstance(force, (*_BONDED, *_NONBONDED, *_KEPT)):
            raise MolbatchError(
                f"molbatch cannot take the model's atoms out of this {type(force).__name__}. If "
                "it should act on them as it is, add it to the system that this call returns."
            )
    for first, second in topology.bonds():
        if (first.index in inside) != (second.index in inside):
            raise MolbatchError(
                f"atoms= cuts the bond between atoms {first.index} and {second.index}, which "
                "would leave the model a radical. Choose whole molecules."
            )
    # The XML has one form for all kinds of terms, and no class has a method that removes any.
    root, links = ElementTree.fromstring(mm.XmlSerializer.serialize(system)), []
    for tag in "Constraints", "Bonds", "Angles", "Torsions":
        for terms in root.iter(tag):
            kept = []
            for term in terms:
                members = [int(index) for key, index in term.items() if _PARTICLE.fullmatch(key)]
                if not inside.issuperset(members):
                    kept.append(term)
                elif len(members) == 2:
                    links.append(members)
            terms[:] = kept
    mixed = mm.XmlSerializer.deserialize(ElementTree.tostring(root, "unicode"))
    for place, force in reversed(list(enumerate(mixed.getForces()))):
        if isinstance(force, _NONBONDED) and len(inside) == mixed.getNumParticles():
            mixed.removeForce(place)
        elif isinstance(force, _NONBONDED):
            _exclude_pairs(force, inside)
    if links:
        # OpenMM wraps and scales whole molecules, which it knows only by their bonds.
        bonds = mm.HarmonicBondForce()
        for first, second in links:
            bonds.addBond(first, second, 0.1, 0.0)
        mixed.addForce(bonds)
    return mixed


def _exclude_pairs(force: mm.NonbondedForce | mm.CustomNonbondedForce, inside: set[int]) -> None:
    pairs = combinations(sorted(inside), 2)
    if isinstance(force, mm.NonbondedForce):
        # Two molecules may drift into different images of the box.
        force.setExceptionsUsePeriodicBoundaryConditions(True)
        for pair in pairs:
            force.addException(*pair, 0.0, 1.0, 0.0, True)
        return
    excluded = map(force.getExclusionParticles, range(force.getNumExclusions()))
    for pair in sorted(set(pairs) - {tuple(sorted(pair)) for pair in excluded}):
        force.addExclusion(*pair)
