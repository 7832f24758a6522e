"""Runs the docs' client against a real i-PI, on a Unix socket."""

import os
import subprocess
import sys
import time
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import units
from ase.calculators.socketio import actualunixsocketname
from engines_support import calculated, example, walled, water

INPUT = """
<simulation verbosity="quiet" floatformat="%24.16e">
  <output prefix="run">
    <properties filename="out" stride="1">[potential, virial_md, cell_h]</properties>
    <properties filename="atoms" stride="1">[BY_ATOM]</properties>
  </output>
  <total_steps>3</total_steps>
  <ffsocket name="model" mode="unix"><address>ADDRESS</address></ffsocket>
  <system>
    <initialize nbeads="1">
      <file mode="ase">water.xyz</file>
      <velocities mode="thermal" units="kelvin">300</velocities>
    </initialize>
    <forces><force forcefield="model"/></forces>
    <ensemble><temperature units="kelvin">300</temperature></ensemble>
    <motion mode="dynamics">
      <dynamics mode="nve"><timestep units="femtosecond">0.5</timestep></dynamics>
    </motion>
  </system>
</simulation>
"""


@pytest.mark.filterwarnings("ignore::molbatch.MolbatchWarning")
def test_the_recipe_agrees_with_the_calculator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, atoms, address = walled(), water(tilt=0.2), f"molbatch-{os.urandom(6).hex()}"
    model.save("model.safetensors")
    ase.io.write("water.xyz", atoms)
    # Its trajectories have too few digits.
    by_atom = ", ".join(f"atom_{name}({k})" for name in "xf" for k in range(len(atoms)))
    Path("input.xml").write_text(INPUT.replace("ADDRESS", address).replace("BY_ATOM", by_atom))
    socket = Path(actualunixsocketname(address))
    server = subprocess.Popen([sys.executable, Path(sys.executable).with_name("i-pi"), "input.xml"])
    try:
        while not socket.exists():
            assert server.poll() is None
            time.sleep(0.1)
        time.sleep(0.1)  # It listens just after it has made the socket.
        exec(example("py").replace('unixsocket="molbatch"', f'unixsocket="{address}"'), {})
        assert server.wait(60) == 0
    finally:
        server.kill()
        socket.unlink(missing_ok=True)

    # All is in atomic units. i-PI's tensors are xx, yy, zz, xy, xz, yz.
    frames = np.loadtxt("run.atoms").reshape(4, 2, len(atoms), 3)
    assert np.abs(frames[-1, 0] - frames[0, 0]).max() > 0.01
    for (positions, forces), totals in zip(frames, np.loadtxt("run.out"), strict=True):
        atoms = calculated(atoms, model)
        atoms.positions = positions * units.Bohr
        atoms.cell[[0, 1, 2, 1, 2, 2], [0, 1, 2, 0, 0, 1]] = totals[7:] * units.Bohr
        np.testing.assert_allclose(forces * units.Ha / units.Bohr, atoms.get_forces(), 0, 1e-8)
        np.testing.assert_allclose(totals[0] * units.Ha, atoms.get_potential_energy(), 0, 1e-8)
        stress = atoms.get_stress()[[0, 1, 2, 5, 4, 3]]
        np.testing.assert_allclose(-totals[1:7] * units.Ha / units.Bohr**3, stress, 0, 1e-9)
