"""Structures and small models for the tests of models and of the calculator."""

import functools
import importlib.util
from pathlib import Path

import numpy as np
import torch
from ase.build import bulk, fcc111, molecule

import molbatch as mb

ELEMENTS = [1, 6, 8]
REVISED = functools.partial(mb.nn.Moments, revision=2)


def seeded(architecture=None, seed=0, elements=ELEMENTS, **settings):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        settings = {"cutoff": 4.0, "features": 16, "layers": 2, **settings}
        return (architecture or mb.nn.PaiNN)(elements, **settings).eval()


def shaken(atoms, seed=0):
    atoms.positions += np.random.default_rng(seed).normal(0, 0.05, atoms.positions.shape)
    return atoms


def mixed_atoms():
    """Two molecules, a crystal and a slab."""
    slab = fcc111("C", (1, 2, 2), a=3.0, vacuum=5.0)
    slab.info.clear()
    return [shaken(a) for a in (molecule("CH3CH2OH"), bulk("C"), molecule("H2O"), slab)]


def as_dict(atoms, **fields):
    rows = {"numbers": torch.tensor(atoms.numbers), "positions": torch.tensor(atoms.positions)}
    geometry = {"cell": torch.tensor(atoms.cell.array), "pbc": torch.tensor(atoms.pbc)}
    return {"atoms": rows, **geometry, **fields}


def packed(*atoms):
    return mb.pack([as_dict(one) for one in atoms or mixed_atoms()])


def load_example(name="dense_attention"):
    path = Path(__file__).parents[1] / "models" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
