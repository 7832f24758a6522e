"""Time force training and forces on a GPU, eager and compiled, beside PyTorch Geometric's SchNet.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --device cpu --batch-size 4 --features 8 --layers 1 --backend aot_eager

The molecules are shaken copies of ASE's S22 set, so no data is needed. Both libraries get the same
batches with the same pairs, found beforehand and already on the device.
"""

import argparse
import sys
import time
import warnings

import numpy as np
import torch
from ase.collections import s22
from harness import ARCHITECTURES, Report, time_together
from torch_geometric.nn import SchNet

import molbatch as mb

CUTOFF, GAUSSIANS, BATCHES = 5.0, 25, 8


def load(options, fixed_shapes):
    rng, molecules, originals = np.random.default_rng(0), [], list(s22)
    for choice in rng.integers(len(originals), size=BATCHES * options.batch_size):
        atoms = originals[choice]
        positions = atoms.positions + rng.normal(0, 0.03, atoms.positions.shape)
        molecules.append({"atoms": {"numbers": atoms.numbers, "positions": positions}})
    loader = mb.Loader(
        mb.pack(molecules), options.batch_size, cutoff=CUTOFF, dtype=torch.float32,
        fixed_shapes=fixed_shapes,
    )  # fmt: skip
    return [batch.to(options.device) for batch in loader]


def with_molbatch(options, training, **compiling):
    sizes = {"radial": GAUSSIANS} if options.model == "schnet" else {}
    model = getattr(mb.nn, ARCHITECTURES[options.model])(
        [1, 6, 7, 8], CUTOFF, features=options.features, layers=options.layers, **sizes
    )
    model.to(options.device).train(training)
    if compiling:
        model.compile(backend=options.backend, **compiling)

    def predict(batch):
        out = model(batch, reuse_pairs=True)
        return out["energy"], out["atoms", "forces"]

    return model, predict, load(options, fixed_shapes=compiling.get("dynamic") is False)


def with_pyg(options, training, compiled=False):
    edges = None

    def known_pairs(positions, _):
        return edges, (positions[edges[0]] - positions[edges[1]]).norm(dim=1)

    model = SchNet(
        options.features, options.features, options.layers, GAUSSIANS, CUTOFF, known_pairs
    )
    model.to(options.device).train(training)
    forward = torch.compile(model, dynamic=True, backend=options.backend) if compiled else model

    def predict(graph):
        nonlocal edges
        numbers, positions, ids, edges = graph
        positions = positions.detach().requires_grad_()
        energy = forward(numbers, positions, ids)
        (gradient,) = torch.autograd.grad(energy.sum(), positions, create_graph=training)
        return energy, -gradient

    graphs = [
        (
            batch["atoms", "numbers"].long(),
            batch["atoms", "positions"],
            batch["atoms", "batch"],
            torch.stack([batch["pairs", "j"], batch["pairs", "i"]]).long(),
        )
        for batch in load(options, fixed_shapes=False)
    ]
    return model, predict, graphs


def one_pass(model, predict, batches):
    """Return a function that takes every batch, and then waits for the device."""
    weights = list(model.parameters())
    optimizer = torch.optim.Adam(weights, 1e-5)

    def call():
        for batch in batches:
            energy, forces = predict(batch)
            if model.training:
                optimizer.zero_grad()
                # Filler's predictions are NaN.
                loss = (
                    1e-4 * energy.nan_to_num().square().sum() + forces.nan_to_num().square().sum()
                )
                loss.backward(inputs=weights)
                optimizer.step()
        if weights[0].is_cuda:
            torch.cuda.synchronize(weights[0].device)

    return call


def race(report, task, training):
    options = report.options
    on_gpu = options.device.type == "cuda"
    replay = {"mode": "reduce-overhead"} if on_gpu and options.backend == "inductor" else {}
    rivals = {
        "molbatch": with_molbatch(options, training),
        "molbatch compiled": with_molbatch(options, training, dynamic=True),
        "molbatch compiled, fixed shapes": with_molbatch(
            options, training, dynamic=False, **replay
        ),
        "PyG": with_pyg(options, training),
    }
    # Under torch.compile, PyG's model cannot be differentiated twice, as training on forces needs.
    if not training:
        rivals["PyG compiled"] = with_pyg(options, training, compiled=True)
    calls = {name: one_pass(*rival) for name, rival in rivals.items()}
    for name, call in calls.items():
        start = time.perf_counter()
        call()
        report.figure(f"{task}: {name}, first pass", time.perf_counter() - start, "s")
    times = time_together(calls, options.seconds)
    for name, seconds in times.items():
        report.figure(f"{task}: {name}", seconds / BATCHES * 1e3, "ms a batch")
    fastest_peer = min(seconds for name, seconds in times.items() if name.startswith("PyG"))
    for name, seconds in times.items():
        if name.startswith("molbatch"):
            report.figure(f"{task}: {name}, speed-up over PyG", fastest_peer / seconds, "×")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--model", choices=list(ARCHITECTURES), default="schnet")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--features", type=int, default=128)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--backend", default="inductor", help="as for torch.compile")
    parser.add_argument("--seconds", type=float, default=10.0, help="to time each task for")
    report = Report(__doc__, parser)
    options = report.options
    on_gpu = options.device.type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("Torch sees no GPU. To try the script without one, pass --device cpu.")
    # A model that fell back must not be timed as compiled.
    warnings.simplefilter("error", mb.MolbatchWarning)
    torch.manual_seed(0)
    pairs = [np.mean([len(b["pairs", "i"]) for b in load(options, fix)]) for fix in (False, True)]
    print(
        f"{torch.cuda.get_device_name(options.device) if on_gpu else 'CPU'}, torch "
        f"{torch.__version__}; molbatch's {options.model}, {options.features} features, "
        f"{options.layers} layers; {options.batch_size} molecules and {pairs[0]:.0f} pairs a batch "
        f"({pairs[1]:.0f} with filler)"
    )
    race(report, "training", training=True)
    race(report, "forces", training=False)


if __name__ == "__main__":
    main()
