"""The Coulomb sums, against Madelung constants, direct sums and a textbook Ewald sum."""

import itertools

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from scipy.special import erf, erfc

import molbatch as mb
from molbatch.nn.electrostatics import planning
from molbatch.nn.electrostatics.ewald import find_potentials
from molbatch.nn.electrostatics.planning import WIDTHS, plan_sums

NARROW, BLEND = (1.0, 0.0, 0.0), (0.9, 0.3, -0.2)


def smeared(r):
    return sum(share * erf(r / width) for share, width in zip(BLEND, WIDTHS, strict=True))


def potentials(structures, charges, blend=BLEND):
    batch = mb.pack(mb.stack(structures))
    positions = batch["atoms", "positions"]
    cell = batch["cell"] * batch["pbc"].any(1)[:, None, None] if batch["pbc"].any() else None
    plan = plan_sums(batch, positions, cell, None)
    charges, blend = torch.tensor(np.concatenate(charges)), torch.tensor(np.array(blend))
    return find_potentials(plan, charges, positions, cell, blend).numpy(), plan


def random_structure(seed, pbc, size=9, total=0.0):
    random = np.random.default_rng(seed)
    cell = np.diag(random.uniform(6, 9, 3)) + random.uniform(-1.5, 1.5, (3, 3))
    atoms = Atoms(
        "H" * size, scaled_positions=random.uniform(-0.2, 1.3, (size, 3)), cell=cell, pbc=pbc
    )
    charges = random.normal(size=size)
    return atoms, charges + (total - charges.sum()) / size


def images(atoms, reach):
    ranges = [range(-reach, reach + 1) if periodic else [0] for periodic in atoms.pbc]
    return np.array(list(itertools.product(*ranges)))


def real_space(atoms, kernel, reach=6):
    vectors = atoms.positions[:, None] - atoms.positions
    r = np.linalg.norm(vectors[:, :, None] + images(atoms, reach) @ atoms.cell, axis=3)
    return np.where(r > 0, kernel(r) / np.where(r > 0, r, 1), 0).sum(2)


def textbook(atoms, charges, alpha=0.3):
    """Ewald's sum for crystals and Parry's for slabs, split at another width than the charges'."""
    if not atoms.pbc.any():
        return real_space(atoms, smeared) @ charges
    if atoms.pbc.sum() == 1:  # A long rod, less the logarithm of its length.
        length = atoms.cell.lengths()[atoms.pbc][0]
        rod = real_space(atoms, smeared, 2000) - 2 / length * np.log(4001 * length)
        return rod @ charges
    matrix = real_space(atoms, lambda r: smeared(r) - erf(alpha * r))
    matrix -= np.eye(len(atoms)) * 2 * alpha / np.sqrt(np.pi)
    vectors, periodic = atoms.positions[:, None] - atoms.positions, atoms.cell[atoms.pbc]
    indices = images(atoms, 6)[:, atoms.pbc]
    waves = indices[indices.any(1)] @ (2 * np.pi * np.linalg.pinv(periodic).T)
    k, cosines = np.linalg.norm(waves, axis=1), np.cos(vectors @ waves.T)
    if atoms.pbc.all():
        series = cosines @ (4 * np.pi * np.exp(-((k / alpha) ** 2) / 4) / k**2)
        return (matrix + (series - np.pi / alpha**2) / atoms.get_volume()) @ charges
    normal = np.cross(*periodic)
    area = np.linalg.norm(normal)
    z = (vectors @ normal / area)[..., None]
    decay = sum(np.exp(s * k * z) * erfc(k / (2 * alpha) + s * alpha * z) for s in (1, -1))
    sheet = z * erf(alpha * z) + np.exp(-((alpha * z) ** 2)) / (alpha * np.sqrt(np.pi))
    return (matrix + np.pi / area * ((cosines * decay / k).sum(2) - 2 * sheet[..., 0])) @ charges


@pytest.mark.parametrize("repeat", [1, 4])
@pytest.mark.parametrize(
    ("crystal", "lattice", "a", "constant"),
    [("NaCl", "rocksalt", 14.0, 1.747564595), ("CsCl", "cesiumchloride", 8.1, 1.762674773)],
)
def test_madelung_constants(crystal, lattice, a, constant, repeat):
    # The ions are so far apart that their smearing does not overlap.
    atoms = bulk(crystal, lattice, a=a).repeat(repeat)
    charges = np.where(atoms.numbers == 17, -1.0, 1.0)
    found, plan = potentials([atoms], [charges], NARROW)
    assert bool(plan.groups[0].mesh) == (repeat > 1)
    nearest = atoms.get_distances(0, range(1, len(atoms)), mic=True).min()
    assert -found * charges * nearest == pytest.approx(constant, abs=1e-6 if repeat == 1 else 1e-3)


PBC = [
    False,
    True,
    (True, True, False),
    (True, False, True),
    (False, True, True),
    (False, True, False),
]


@pytest.mark.parametrize("total", [0.0, 2.0])
@pytest.mark.parametrize("route", ["exact", "mesh"])
def test_molecules_crystals_slabs_and_wires_in_one_batch(route, total, monkeypatch):
    monkeypatch.setattr(planning, "_prefers_mesh", lambda exact, _: (exact > 0) & (route == "mesh"))
    cases = [random_structure(seed, pbc, 3 + 4 * seed, total) for seed, pbc in enumerate(PBC * 2)]
    found, plan = potentials(*map(list, zip(*cases, strict=True)))
    assert {bool(group.mesh) for group in plan.groups} == {route == "mesh"}
    expected = np.concatenate([textbook(*case) for case in cases])
    assert found == pytest.approx(expected, abs=1e-6 if route == "exact" else 3e-4)
    alone, _ = potentials([cases[2][0]], [cases[2][1]])
    assert alone == pytest.approx(found[10:21], abs=1e-12)
