"""Time one library's force-training step in a process of its own. models.py runs this."""

import json
import resource
import sys

import ase.io
import numpy as np
import torch
from harness import ARCHITECTURES, time_together

CUTOFF, FEATURES, LAYERS, RADIAL = 5.0, 128, 3, 20


def with_molbatch(architecture, frames):
    import molbatch as mb

    batch = mb.pack([{"atoms": {"numbers": a.numbers, "positions": a.positions}} for a in frames])
    batch = mb.neighbors(batch.to(dtype=torch.float32), CUTOFF)
    model = getattr(mb.nn, ARCHITECTURES[architecture])([1, 6, 8], CUTOFF, FEATURES, LAYERS, RADIAL)

    def predict():
        out = model(batch, reuse_pairs=True)
        return out["energy"], out["atoms", "forces"]

    return model, predict, len(batch["pairs", "i"])


def with_schnetpack(architecture, frames):
    import schnetpack as spk

    converter = spk.interfaces.AtomsConverter(spk.transform.ASENeighborList(CUTOFF))
    batch = converter(frames)
    representation = {"painn": spk.representation.PaiNN, "schnet": spk.representation.SchNet}
    model = spk.model.NeuralNetworkPotential(
        representation[architecture](
            FEATURES, LAYERS, spk.nn.GaussianRBF(RADIAL, CUTOFF), spk.nn.CosineCutoff(CUTOFF)
        ),
        input_modules=[spk.atomistic.PairwiseDistances()],
        output_modules=[
            spk.atomistic.Atomwise(FEATURES, output_key="energy"),
            spk.atomistic.Forces(),
        ],
    )

    def predict():
        out = model({key: value.detach() for key, value in batch.items()})
        return out["energy"], out["forces"]

    return model, predict, len(batch["_idx_i"])


def training_step(model, predict, frames):
    """Return a function that takes a step of Adam on energies and forces, with known pairs."""
    labels = torch.tensor(np.concatenate([atoms.arrays["forces_xtb"] for atoms in frames])).float()
    weights = list(model.parameters())
    optimizer = torch.optim.Adam(weights, 1e-5)

    def step():
        optimizer.zero_grad()
        energy, forces = predict()
        (1e-4 * energy.square().mean() + (forces - labels).square().mean()).backward(inputs=weights)
        optimizer.step()

    return step


def peak_megabytes():
    # On Linux, getrusage's peak starts from that of the parent process.
    if sys.platform == "linux":
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if "VmHWM" in line) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024**2


def main(library, architecture, path, threads):
    torch.set_num_threads(int(threads))
    torch.manual_seed(0)
    build = {"molbatch": with_molbatch, "schnetpack": with_schnetpack}[library]
    frames = ase.io.read(path, ":20")
    # A tiny step first, so that the memory of code is not counted as that of the step.
    tiny = [frames[0][:4]]
    training_step(*build(architecture, tiny)[:2], tiny)()
    model, predict, pairs = build(architecture, frames)
    before = peak_megabytes()
    seconds = time_together({"step": training_step(model, predict, frames)}, 3.0)["step"]
    peak = peak_megabytes()
    print(json.dumps({"seconds": seconds, "step": peak - before, "process": peak, "pairs": pairs}))


if __name__ == "__main__":
    main(*sys.argv[1:])
