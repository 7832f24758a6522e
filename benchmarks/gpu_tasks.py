"""What `gpu.py` times. A task warms up, calls `wait_for_turn`, and returns seconds a step.

The structures are made from ASE's collections and labelled by its EMT, so no data is needed.
"""

import time
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.collections import s22
from harness import time_together

import molbatch as mb

CUTOFF, GAUSSIANS, BATCHES = 5.0, 25, 8


class Sizes(NamedTuple):
    """The sizes of all tasks. `steps` scales their lengths, and `cells` hold 4 atoms each."""

    device: str
    molecules: int
    features: int
    layers: int
    steps: int
    cluster: int
    cells: tuple[int, int, int]


ON_GPU = Sizes("cuda", 64, 128, 3, 100, 138, (25, 25, 40))
DRY_RUN = Sizes("cpu", 2, 8, 1, 1, 13, (2, 2, 2))


def label(atoms, seed):
    atoms = atoms.copy()
    atoms.info.clear()
    atoms.rattle(0.06, seed=seed)
    atoms.calc = EMT()
    atoms.get_forces()
    del atoms.calc.results["energies"], atoms.calc.results["free_energy"]
    return atoms


def shaken_molecules(count):
    originals = list(s22)
    choices = np.random.default_rng(0).integers(len(originals), size=count)
    return mb.pack(mb.stack([label(originals[k], seed) for seed, k in enumerate(choices)]))


def copper_cluster(size):
    crystal = bulk("Cu", cubic=True) * 5
    distances = np.linalg.norm(crystal.positions - crystal.positions.mean(0), axis=1)
    cluster = crystal[distances.argsort()[:size]]
    cluster.pbc, cluster.cell = False, None
    return cluster


def synchronize(sizes):
    torch.get_device_module(sizes.device).synchronize()


def time_training(sizes, wait_for_turn, plain=False, compile=False):
    """Time `mb.train` with the default model and batch size, loading included."""
    times = []

    def note_time(line):  # The trainer has just waited for the device, to read its losses.
        if not times:
            wait_for_turn()
        times.append(time.perf_counter())

    with mb.nn.backend("torch") if plain else nullcontext():
        mb.train(
            shaken_molecules(2 * BATCHES * sizes.molecules), None, steps=3 * sizes.steps,
            validate_every=sizes.steps, validation_size=0, callback=note_time, compile=compile,
            device=sizes.device, progress=False,
        )  # fmt: skip
    return (times[-1] - times[0]) / (2 * sizes.steps)


def time_schnet(sizes, wait_for_turn, library, training, compiled):
    """Time forces, or a step of Adam on them, for batches that have their pairs on the device."""
    loader = mb.Loader(
        shaken_molecules(BATCHES * sizes.molecules), sizes.molecules, cutoff=CUTOFF,
        dtype=torch.float32, fixed_shapes=library is own_schnet and compiled,
    )  # fmt: skip
    model, calls = library(sizes, [batch.to(sizes.device) for batch in loader], compiled)
    weights = list(model.train(training).parameters())
    optimizer = torch.optim.Adam(weights, 1e-5, fused=True)

    def take_all():
        for predict in calls:
            # Filler's predictions are NaN.
            energy, forces = (values.nan_to_num() for values in predict())
            if training:
                optimizer.zero_grad()
                (1e-4 * energy.square().sum() + forces.square().sum()).backward(inputs=weights)
                optimizer.step()
        synchronize(sizes)

    take_all()
    wait_for_turn()
    return time_together({"all": take_all}, sizes.steps / 50)["all"] / len(calls)


def own_schnet(sizes, batches, compiled):
    shape = {"features": sizes.features, "layers": sizes.layers, "radial": GAUSSIANS}
    model = mb.nn.SchNet([1, 6, 7, 8], CUTOFF, **shape).to(sizes.device)
    if compiled:
        model.compile(dynamic=False, mode="reduce-overhead")

    def predict(batch):
        out = model(batch, reuse_pairs=True)
        return out["energy"], out["atoms", "forces"]

    return model, [partial(predict, batch) for batch in batches]


def pyg_schnet(sizes, batches, compiled):
    from torch_geometric.nn import SchNet

    edges = None

    def known_pairs(positions, _):
        return edges, (positions[edges[0]] - positions[edges[1]]).norm(dim=1)

    model = SchNet(sizes.features, sizes.features, sizes.layers, GAUSSIANS, CUTOFF, known_pairs)
    model.to(sizes.device)
    forward = torch.compile(model, dynamic=True) if compiled else model

    def predict(numbers, positions, ids, own_edges):
        nonlocal edges
        positions, edges = positions.detach().requires_grad_(), own_edges
        energy = forward(numbers, positions, ids)
        (gradient,) = torch.autograd.grad(energy.sum(), positions, create_graph=model.training)
        return energy, -gradient

    calls = []
    for batch in batches:
        numbers, positions, ids = (batch["atoms", k] for k in ("numbers", "positions", "batch"))
        pairs = torch.stack([batch["pairs", "j"], batch["pairs", "i"]]).long()
        calls.append(partial(predict, numbers.long(), positions, ids, pairs))
    return model, calls


def time_dynamics(sizes, wait_for_turn, crystal, compile):
    """Time Langevin dynamics of copper at 300 K, under a default model that holds it together."""
    examples = [bulk("Cu", cubic=True) * 2, copper_cluster(min(sizes.cluster, 43))]
    frames = [label(examples[seed % 2], seed) for seed in range(4 + sizes.steps // 2)]
    model = mb.train(
        mb.stack(frames), None, steps=3 * sizes.steps, validation_size=0, device=sizes.device,
        progress=False,
    )  # fmt: skip
    atoms = bulk("Cu", cubic=True) * sizes.cells if crystal else copper_cluster(sizes.cluster)

    def run(atoms, steps):
        start = time.perf_counter()
        result = mb.dynamics(model, atoms, steps, temperature=300, compile=compile)
        if result["failed"].any():
            raise RuntimeError("The run blew up, so its time means nothing.")
        return time.perf_counter() - start

    # The crystal may take most of the memory, so it waits until the tasks before it have ended.
    run(examples[0] if crystal else atoms, 5)
    wait_for_turn()
    steps = max(sizes.steps // 5 if crystal else 5 * sizes.steps, 4)
    _, short, long = (run(atoms, count) for count in (2, steps // 4, steps // 4 + steps))
    return (long - short) / steps / (len(atoms) if crystal else 1)


def _schnet_task(library, training, compiled):
    return partial(time_schnet, library=library, training=training, compiled=compiled)


TASKS = {
    "training step, fused": time_training,
    "training step, plain": partial(time_training, plain=True),
    "training step, compiled": partial(time_training, compile=True),
    "SchNet training, compiled": _schnet_task(own_schnet, True, True),
    # Under torch.compile, PyG's model cannot be differentiated twice, as training on forces needs.
    "SchNet training, PyG": _schnet_task(pyg_schnet, True, False),
    "SchNet forces, compiled": _schnet_task(own_schnet, False, True),
    "SchNet forces, PyG": _schnet_task(pyg_schnet, False, False),
    "SchNet forces, PyG compiled": _schnet_task(pyg_schnet, False, True),
    "MD step of the cluster": partial(time_dynamics, crystal=False, compile=False),
    "MD step of the cluster, compiled": partial(time_dynamics, crystal=False, compile=True),
    "MD step of the crystal, for each atom": partial(time_dynamics, crystal=True, compile=False),
}
