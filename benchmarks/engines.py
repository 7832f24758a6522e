"""Compare LAMMPS and OpenMM with mb.Calculator on periodic water, in their answers and in time.

Run it with OMP_NUM_THREADS=1, and with lmp and mpirun set up as in docs/engines.md.
"""

import argparse
import contextlib
import re
import tempfile
import time

import ase.io
import numpy as np
import openmm
from ase import units
from ase.md.verlet import VelocityVerlet
from harness import Report, output_of, public_data
from openmm import app

import molbatch as mb

STEPS = 20
SCRIPT = f"""
units metal
read_data water.data
include model.lmp
pair_coeff * * O H
timestep 0.0005
fix 1 all nve
dump 1 all custom 1 forces.dump id fx fy fz
dump_modify 1 sort id format float %.17g
run 0
print "$(pe:%.17g) $(press:%.17g)" file totals.txt
undump 1
run 3
run {STEPS}
"""


def seconds_a_step(run):
    run(3)
    start = time.perf_counter()
    run(STEPS)
    return (time.perf_counter() - start) / STEPS


def with_calculator(model, atoms):
    atoms = atoms.copy()
    atoms.calc = mb.Calculator(model)
    answers = atoms.get_potential_energy(), atoms.get_forces(), -atoms.get_stress()[:3].mean()
    return *answers, seconds_a_step(VelocityVerlet(atoms, 0.5 * units.fs).run)


def with_lammps(model, atoms, ranks):
    mb.engines.lammps(model, "model.lmp")
    ase.io.write("water.data", atoms, "lammps-data", specorder=["O", "H"], masses=True)
    with open("in.water", "w") as file:
        file.write(SCRIPT)
    log = output_of(*["mpirun", "-np", ranks] * (ranks > 1), "lmp", "-in", "in.water")
    energy, pressure = np.loadtxt("totals.txt")
    seconds = float(re.findall(r"Loop time of (\S+)", log)[-1]) / STEPS
    # This is LAMMPS's own eV/Å³ in bar.
    return energy, np.loadtxt("forces.dump", skiprows=9)[:, 1:], pressure / 1.6021765e6, seconds


def with_openmm(model, atoms):
    topology = app.Topology()
    residue = topology.addResidue("ALL", topology.addChain())
    for symbol in atoms.symbols:
        topology.addAtom(symbol, app.Element.getBySymbol(symbol), residue)
    topology.setPeriodicBoxVectors([openmm.Vec3(*row) for row in atoms.cell.array / units.nm])
    integrator, platform = openmm.VerletIntegrator(0.0005), openmm.Platform.getPlatform("Reference")
    context = openmm.Context(mb.engines.openmm(model, topology), integrator, platform)
    context.setPositions(atoms.positions / units.nm)
    state, unit = context.getState(energy=True, forces=True), units.kJ / units.mol
    energy, forces = state.getPotentialEnergy()._value, state.getForces(asNumpy=True)._value
    return energy * unit, forces * unit / units.nm, None, seconds_a_step(integrator.step)


def compare(report, task, model, atoms):
    energy, forces, pressure, seconds = with_calculator(model, atoms)
    report.figure(f"{task}: mb.Calculator, a step", seconds * 1e3, "ms")
    engines = {f"LAMMPS on {ranks}": with_lammps(model, atoms, ranks) for ranks in (1, 2)}
    for name, found in (engines | {"OpenMM": with_openmm(model, atoms)}).items():
        report.figure(f"{task}: {name}, a step", found[3] * 1e3, "ms")
        report.figure(f"{task}: {name}, energy error", abs(found[0] - energy), "eV")
        report.figure(f"{task}: {name}, force error", abs(found[1] - forces).max(), "eV/Å")
        if found[2] is not None:
            error = abs(found[2] - pressure) / units.bar
            report.figure(f"{task}: {name}, pressure error", error, "bar")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a model of water; by default one is trained for a minute")
    report, data = Report(__doc__, parser), public_data().resolve() / "sets/water"
    given, atoms = report.options.model, ase.io.read(data / "test.xyz", 0)
    model = mb.load_model(given) if given else mb.train(data / "train.xyz", minutes=1)
    for dtype, repeats in ("float", 1), ("float", 2), ("double", 1):
        box = atoms.repeat(repeats)
        getattr(model, dtype)()
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            compare(report, f"{len(box)} atoms, {dtype}", model, box)


if __name__ == "__main__":
    main()
