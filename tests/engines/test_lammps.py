"""Runs a real LAMMPS against mb.Calculator. A launch takes seconds, so each runs many cases."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from ase.calculators.lj import LennardJones
from ase.calculators.mixing import SumCalculator
from engines_support import Pooling, calculated, example, walled, water

import molbatch as mb

ROOT = Path(__file__).parents[2]
KEPT = Path(__file__).parent / "files"
# .ci/run sets this, so that there a missing LAMMPS is a failure.
LMP = os.environ.get("MOLBATCH_LAMMPS")
pytestmark = [
    pytest.mark.skipif(
        not LMP, reason="set MOLBATCH_LAMMPS to the lmp of LAMMPS 2025, as .ci/run does"
    ),
    pytest.mark.filterwarnings("ignore::molbatch.MolbatchWarning"),
]
# LAMMPS's own constants: the pressure of one unit of energy in an Å³.
PRESSURE = {"metal": 1.6021765e6, "real": 68568.415}
ENERGY = {"metal": 1.0, "real": units.kcal / units.mol}
SCRIPT = """
clear
{before}
units {units}
atom_style {style}
read_data {name}.data
include {include}
{pair}
neighbor 0.4 bin
neigh_modify delay 0 every 1 check yes
compute energies all pe/atom
compute virials all stress/atom NULL virial
compute virial all pressure NULL virial
thermo_style custom step pe c_virial[*]
{after}
run {steps}
dump last all custom 1 {name}.dump id x y z fx fy fz c_energies c_virials[*]
dump_modify last sort id format float %.17g
run 0
print "$(pe:%.17g) {virial} {box}" file {name}.out
"""
MOVE = "velocity all create 3000 1 loop geom\ntimestep 0.001\nfix 1 all "


class Case(NamedTuple):
    model: mb.nn.Potential
    atoms: Atoms
    options: dict | None = None
    order: str = "O H"
    units: str = "metal"
    style: str = "atomic"
    before: str = ""
    pair: str = "pair_coeff * * {order}"
    after: str = ""
    steps: int = 0


def changed(atoms, **attributes):
    for name, value in attributes.items():
        setattr(atoms, name, value)
    return atoms


def charged(atoms, total):
    atoms.set_initial_charges(np.full(len(atoms), total / len(atoms)))
    return atoms


def make_cases():
    model, box = walled(), water((4, 2, 2))
    # Long enough that a rank needs only some of the other's atoms.
    rod, deep = water((16, 1, 2)), walled(mb.nn.PaiNN, layers=3, cutoff=3.5, zbl=True)
    takes_state = walled(charge=True, multiplicity=True)
    salt = bulk("NaCl", "rocksalt", 5.6, cubic=True)
    salt.rattle(0.1)
    drop = changed(water(), cell=[40, 10, 10], pbc=False)
    drop.positions += 2
    overlay = "pair_style hybrid/overlay mliap unified EXISTS 0 lj/cut 3.0\n"
    overlay += "pair_coeff * * mliap O H\npair_coeff * * lj/cut 0.01 0.9\npair_modify shift yes"
    argon = Atoms("Ar2", [[1.5, 1.5, 1.5], [7.7, 1.5, 1.5]])
    hybrid = "pair_style hybrid mliap unified EXISTS 0 zero 2.0\n"
    hybrid += "pair_coeff * * mliap O H NULL\npair_coeff * 3 zero"
    return {
        "box": Case(model, box),
        "float32": Case(walled().float(), box),
        "moments_rod": Case(walled(layers=3), rod),
        "painn_rod": Case(deep, rod, order="H O"),
        "schnet_rod": Case(walled(mb.nn.SchNet, form="padded"), rod),
        "tiny": Case(model, water((1, 1, 1))),
        "tiny_triclinic": Case(walled(cutoff=7.0), water((1, 1, 1), tilt=0.5)),
        "triclinic": Case(deep, water((4, 2, 2), tilt=0.2)),
        "nve": Case(model, box, after=MOVE + "nve", steps=25),
        "npt": Case(model, box, after=MOVE + "npt temp 300 300 0.1 iso 1 1 0.5", steps=5),
        "empty_rank": Case(model, drop, before="boundary f f f\nprocessors * 1 1"),
        "no_pairs": Case(model, Atoms("OH", [[1, 1, 1], [9, 9, 9]], cell=[16] * 3, pbc=True)),
        "real": Case(model, box, units="real"),
        "two_letters": Case(walled(elements=(11, 17, 35)), salt, order="Cl Na"),
        "own": Case(walled(Pooling), rod),
        "state": Case(takes_state, box, {"charge": -1, "multiplicity": 2}),
        "charges": Case(takes_state, charged(water(), 2), style="charge"),
        "local_charges": Case(walled(charge=True, local_charges=True), rod, {"charge": 1}),
        "short_ghosts": Case(deep, box, after="comm_modify cutoff 1.0\npair_modify nofdotr"),
        "ghost_lists": Case(
            model, box, pair="pair_style mliap unified EXISTS 1\npair_coeff * * O H"
        ),
        "overlay": Case(model, box, pair=overlay),
        "hybrid": Case(model, box + argon, order="O H Ar", pair=hybrid),
        "kept": Case(mb.load_model(KEPT / "water-v1.lmp.safetensors"), box),
    }


def write_script(folder, name, case):
    include = f"{name}.lmp"
    if name == "kept":
        shutil.copytree(KEPT, folder, dirs_exist_ok=True)
        include = "water-v1.lmp"
    else:
        # The model is found in a folder whose name has what LAMMPS and Python would interpret.
        odd = folder / '''a "b" $c #d 'é' """ &''' / include
        shutil.copy(mb.engines.lammps(case.model, odd, **case.options or {}), folder)
    ase.io.write(
        folder / f"{name}.data",
        case.atoms,
        "lammps-data",
        specorder=case.order.split(),
        masses=True,
        atom_style=case.style,
    )
    fields = case._asdict() | {"pair": case.pair.format(order=case.order)}
    virial = " ".join(f"$(c_virial[{k}]:%.17g)" for k in range(1, 7))
    box = " ".join(f"$({name}:%.17g)" for name in ("lx", "xy", "ly", "xz", "yz", "lz"))
    return SCRIPT.format(name=name, include=include, virial=virial, box=box, **fields)


def launch(folder, ranks, *command):
    """Run a program of LAMMPS's environment, with this one's packages and only local MPI."""
    programs = Path(shutil.which(LMP) or LMP).absolute().parent
    paths = [ROOT, ROOT / "tests", sysconfig.get_path("purelib")]
    environment = os.environ | {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,sm",
        "OMPI_MCA_mpi_yield_when_idle": "1",
    }
    mpirun = ["mpirun", "-np", str(ranks), "--oversubscribe", "--bind-to", "none"] * (ranks > 1)
    return subprocess.run(
        [*mpirun, *command],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=400,
    )


def expect(name, case, positions, cell):
    """Return the atoms where LAMMPS left them, with the calculator that it should agree with."""
    atoms = changed(case.atoms.copy(), positions=positions, cell=cell)
    atoms.info.update(case.options or {})
    atoms = calculated(atoms[atoms.numbers != 18], case.model)
    if name == "overlay":
        atoms.calc = SumCalculator([atoms.calc, LennardJones(epsilon=0.01, sigma=0.9, rc=3.0)])
    return atoms


def assert_agreement(folder, name, case):
    totals, cell = np.loadtxt(folder / f"{name}.out"), np.zeros((3, 3))
    cell[np.tril_indices(3)] = totals[7:]
    rows = np.loadtxt(folder / f"{name}.dump", skiprows=9)
    atoms = expect(name, case, rows[:, 1:4], cell)
    rows, unit = rows[: len(atoms)], ENERGY[case.units]
    error = 1e-5 if name == "float32" else 1e-9

    assert name == "no_pairs" or np.abs(atoms.get_forces()).max() > 0.01
    np.testing.assert_allclose(rows[:, 4:7] * unit, atoms.get_forces(), 0, error)
    np.testing.assert_allclose(rows[:, 7] * unit, atoms.get_potential_energies(), 0, error)
    np.testing.assert_allclose(totals[0] * unit, atoms.get_potential_energy(), 0, 10 * error)
    if atoms.pbc.all():
        stress, to_ase = atoms.get_stress()[[0, 1, 2, 5, 4, 3]], unit / PRESSURE[case.units]
        np.testing.assert_allclose(-totals[1:7] * to_ase, stress, 0, error / 10)
        by_atom = rows[:, 8:].sum(0) / atoms.get_volume()
        np.testing.assert_allclose(by_atom * to_ase, stress, 0, error / 10)


@pytest.mark.parametrize("ranks", os.environ.get("MOLBATCH_RANKS", "1 2").split())
def test_lammps_agrees_with_the_calculator(ranks, tmp_path):
    cases = make_cases()
    mb.engines.lammps(walled(), tmp_path / "model.lmp")
    ase.io.write(tmp_path / "water.data", water(), "lammps-data", specorder=["O", "H"], masses=True)
    scripts = [example("lammps").replace("run 10000", "run 3")]
    scripts += [write_script(tmp_path, name, case) for name, case in cases.items()]
    # Last, a fault that only one rank can see, and that must stop all.
    broken = water((16, 1, 2))
    broken.positions[19] = broken.positions[18]
    scripts.append(write_script(tmp_path, "broken", Case(walled(), broken)))
    (tmp_path / "in.all").write_text("".join(scripts))

    done = launch(tmp_path, int(ranks), Path(LMP).name, "-in", "in.all")
    said = done.stdout
    assert "energy or a force is not finite" in said, said[-3000:]
    assert done.returncode != 0 and not (tmp_path / "broken.out").exists()
    for name, case in cases.items():
        print("Checking", name)
        assert_agreement(tmp_path, name, case)

    assert f"on {ranks} procs for 3 steps with 24 atoms" in said  # This is the docs' script.
    assert max(map(int, re.findall(r"Neighbor list builds = (\d+)", said))) > 2
    assert re.search(r"IDs \d+ and \d+ are 0.9\d Å apart", said)
    assert "A cell moves under a model that was trained without stress" in said
    assert ("each rank computes the whole system" in said) == (ranks != "1")


DRIVER = """
import sys
from lammps import lammps

for name in sys.argv[1:]:
    print("CASE", name, flush=True)
    try:
        lammps(cmdargs=["-screen", "none", "-log", "none"]).file(f"in.{name}")
    except Exception as error:
        print(error)
    sys.stdout.flush(), sys.stderr.flush()
"""


def test_wrong_settings_are_refused_in_a_lammps_that_python_started(tmp_path):
    model, box = walled(), water()
    bonded = water()
    bonded.arrays["bonds"] = np.array(["1(1),2(1)"] + ["_"] * (len(box) - 1))
    faults = {
        "units": (Case(model, box, units="si"), "'units si'"),
        "order": (Case(model, box, pair="pair_coeff * * H O"), "type 1 H, but its mass of 15.99"),
        "element": (Case(model, box, pair="pair_coeff * * O C"), "Incorrect args for pair coeff"),
        "newton": (Case(model, box, before="newton off"), "requires newton pair on"),
        "ids": (Case(model, box, before="atom_modify id no"), "atom_modify id no"),
        "charge": (Case(model, charged(water(), 1), style="charge"), "takes no charge"),
        "bonds": (Case(model, bonded, style="full"), "special_bonds lj/coul 1 1 1"),
        "replaced": (Case(model, box), "is missing or has changed"),
        "newer": (Case(model, box), "Upgrade molbatch"),
    }
    works = Case(model, bonded, style="full", before="special_bonds lj/coul 1 1 1")
    for name, (case, _) in (faults | {"works": (works, "")}).items():
        script = write_script(tmp_path, name, case)
        if name == "ids":
            made = "region all block 0 9 0 9 0 9\ncreate_box 2 all\nmass * 5\n"
            script = script.replace("read_data ids.data", made + "create_atoms 1 random 9 1 all")
        (tmp_path / f"in.{name}").write_text(script)
    walled(seed=1).save(next(tmp_path.glob("*/replaced.lmp.safetensors")))
    newer = tmp_path / "newer.lmp"
    newer.write_text(newer.read_text().replace("version=1,", "version=99, colour=1,"))

    done = launch(tmp_path, 1, "python", "-c", DRIVER, *faults, "works")
    said = dict(part.split("\n", 1) for part in done.stdout.split("CASE ")[1:])
    for name, (_, message) in faults.items():
        assert message in said[name], said[name]
        assert not (tmp_path / f"{name}.out").exists()
    energy = calculated(bonded, model).get_potential_energy()
    assert np.loadtxt(tmp_path / "works.out")[0] == pytest.approx(energy, abs=1e-8)
