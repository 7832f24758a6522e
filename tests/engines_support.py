"""Periodic water, and small models that have a wall and references as trained ones do."""

import itertools
import re
from pathlib import Path

import numpy as np
import torch
from ase import Atoms
from ase.build import molecule
from nn_support import REVISED, seeded
from scipy.spatial.transform import Rotation

import molbatch as mb
from molbatch.nn.domain import domain_of, set_domain


def water(repeats=(2, 2, 2), tilt=0.0, seed=0):
    """Turned and shaken molecules on a grid, at about the liquid's density."""
    rng, atoms = np.random.default_rng(seed), Atoms(pbc=True)
    cell = 3.1 * np.array([[1, 0, 0], [tilt, 1, 0], [-tilt / 2, tilt / 3, 1]])
    for place in itertools.product(*map(range, repeats)):
        one = molecule("H2O")
        one.positions = Rotation.random(None, rng).apply(one.positions) + np.array(place) @ cell
        atoms += one
    atoms.positions += rng.normal(0, 0.04, atoms.positions.shape)
    atoms.cell = cell * np.array(repeats)[:, None]
    return atoms


def walled(architecture=REVISED, elements=(1, 8), **settings):
    """A float64 model whose wall acts on about half of the bonds in `water`."""
    model = seeded(architecture, elements=elements, **{"features": 8, **settings}).double()
    model.calibrate(references={number: -13.0 * number for number in elements}, shift=-2.0)
    set_domain(model, True)
    domain = domain_of(model)
    domain.starts.fill_(0.97)
    domain.loneliest.fill_(1.1)
    domain.has_wall.fill_(True)
    domain.has_lone_atoms.fill_(True)
    domain.states.copy_(torch.tensor([[-2, 1], [2, 3]]))
    return model


class Pooling(mb.nn.Potential):
    """A user's architecture in which each atom's energy depends on every other atom."""

    def __init__(self, elements, cutoff=3.0, features=8, layers=1):
        super().__init__(elements, cutoff)
        self.weights = torch.nn.Parameter(torch.rand(len(elements)))

    def per_atom(self, inputs):
        near = (1 - inputs.vectors.norm(dim=1) / self.cutoff) ** 3
        near = near * self.weights[inputs.species[inputs.j]]
        density = near.new_zeros(len(inputs.species)).index_add(0, inputs.i, near)
        return {"energy": density * torch.sin(density.sum())}


def example(language):
    """The block of this language in the docs' page on engines."""
    page = (Path(__file__).parent.parent / "docs/engines.md").read_text(encoding="utf-8")
    [block] = re.findall(rf"^```{language}\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    return block


def calculated(atoms, model):
    atoms = atoms.copy()
    atoms.calc = mb.Calculator(model)
    return atoms
