"""Train and test a peer for accuracy.py, which runs this with the peer's own interpreter.

The models, batching, losses and optimiser settings are the peers' own. Their trainers have no
schedule in wall time, so one lean loop serves both, with a rate that falls linearly to zero.
"""

import json
import sys
import time
from importlib.metadata import version
from itertools import count
from pathlib import Path

import numpy as np
import torch
from ase import Atoms

CUTOFF, BATCH_SIZE, VALIDATIONS = 5.0, 5, 20


class SchNetPack:
    """This is PaiNN with 64 features, 3 layers, and the rmd17 recipe's loss and optimiser."""

    package, averaging, clip = "schnetpack", 0.995, None

    def __init__(self, training):
        import schnetpack as spk

        self.transforms = [spk.transform.MatScipyNeighborList(CUTOFF), spk.transform.CastTo32()]
        self.loader = spk.data.AtomsLoader
        self.samples = [self.sample(atoms) for atoms in training]
        self.model = spk.model.NeuralNetworkPotential(
            spk.representation.PaiNN(
                64, 3, spk.nn.GaussianRBF(20, CUTOFF), spk.nn.CosineCutoff(CUTOFF)
            ),
            input_modules=[spk.atomistic.PairwiseDistances()],
            output_modules=[
                spk.atomistic.Atomwise(64, output_key="energy"),
                spk.atomistic.Forces(),
            ],
        )
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-3, weight_decay=0.0)

    def sample(self, atoms):
        from schnetpack import properties

        inputs = {
            properties.n_atoms: torch.tensor([len(atoms)]),
            properties.Z: torch.tensor(atoms.numbers),
            properties.R: torch.tensor(atoms.positions),
            properties.cell: torch.tensor(atoms.cell.array[None]),
            properties.pbc: torch.tensor(atoms.pbc),
            "energy": torch.tensor([atoms.info["REF_energy"]]),
            "forces": torch.tensor(atoms.arrays["REF_forces"]),
        }
        for transform in self.transforms:
            inputs = transform(inputs)
        return inputs

    def predict(self, batch):
        return self.model(dict(batch))

    def loss(self, batch, progress):
        out, mse = self.predict(batch), torch.nn.functional.mse_loss
        energy, forces = (mse(out[name], batch[name]) for name in ("energy", "forces"))
        return 0.01 * energy + 0.99 * forces


class Mace:
    """This is MACE with 32 channels, trained with its trainer's defaults and README's options."""

    package, averaging, clip = "mace-torch", 0.99, 10.0

    def __init__(self, training):
        from mace import modules, tools
        from mace.tools.scripts_utils import get_optimizer, get_params_options

        elements = sorted({int(number) for atoms in training for number in atoms.numbers})
        self.table = tools.AtomicNumberTable(elements)
        self.loader = tools.torch_geometric.dataloader.DataLoader
        self.samples = [self.sample(atoms) for atoms in training]
        neighbors = modules.compute_avg_num_neighbors(self.loader(self.samples, 50))
        forces = np.concatenate([atoms.arrays["REF_forces"] for atoms in training])
        self.model = mace_model(elements, neighbors, float(np.sqrt(np.mean(forces**2))))
        defaults = tools.build_default_arg_parser().parse_args(["--name", "peer"])
        self.optimizer = get_optimizer(defaults, get_params_options(defaults, self.model))
        self.stages = (
            modules.WeightedEnergyForcesLoss(defaults.energy_weight, defaults.forces_weight),
            modules.WeightedEnergyForcesLoss(
                defaults.swa_energy_weight, defaults.swa_forces_weight
            ),
        )

    def sample(self, atoms):
        from mace import data

        keys = data.KeySpecification({"energy": "REF_energy"}, {"forces": "REF_forces"})
        return data.AtomicData.from_config(data.config_from_atoms(atoms, keys), self.table, CUTOFF)

    def predict(self, batch):
        return self.model(batch.to_dict(), training=self.model.training)

    def loss(self, batch, progress):
        return self.stages[progress > 0.8](ref=batch, pred=self.predict(batch))


def mace_model(elements, neighbors, scale):
    """Return the float32 model that `mace_run_train --hidden_irreps 32x0e+32x1o` builds."""
    from mace import modules

    from e3nn import o3  # isort: skip  (mace sets what e3nn needs to load its constants)

    return modules.ScaleShiftMACE(
        r_max=CUTOFF,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=3,
        correlation=3,
        num_interactions=2,
        interaction_cls_first=modules.RealAgnosticInteractionBlock,
        interaction_cls=modules.RealAgnosticResidualInteractionBlock,
        hidden_irreps=o3.Irreps("32x0e+32x1o"),
        MLP_irreps=o3.Irreps("16x0e"),
        radial_MLP=[64, 64, 64],
        gate=torch.nn.functional.silu,
        use_reduced_cg=False,
        num_elements=len(elements),
        atomic_numbers=elements,
        atomic_energies=np.zeros(len(elements)),
        avg_num_neighbors=neighbors,
        atomic_inter_scale=scale,
        atomic_inter_shift=0.0,
    )


def read(path):
    """Return the frames of a file that accuracy.py wrote. Their energies lack the references."""
    arrays = np.load(path)
    bounds = arrays["counts"].cumsum()[:-1]
    rows = [np.split(arrays[name], bounds) for name in ("numbers", "positions", "forces")]
    frames = []
    for numbers, positions, forces, energy in zip(*rows, arrays["energy"], strict=True):
        frames.append(Atoms(numbers, positions, info={"REF_energy": float(energy)}))
        frames[-1].arrays["REF_forces"] = forces
    return frames


def batches_of(peer, path):
    return list(peer.loader([peer.sample(atoms) for atoms in read(path)], 10))


def errors(peer, batches):
    """Return the MAE and RMSE in meV and meV/Å, over frames and force components as in molbatch."""
    peer.model.eval()
    differences = {"energy": [], "forces": []}
    for batch in batches:
        out = peer.predict(batch)
        for name, found in differences.items():
            found.append(1000 * (out[name] - batch[name]).detach().double())
    peer.model.train()
    joined = {name: torch.cat(found) for name, found in differences.items()}
    return {
        name: {"mae": error.abs().mean().item(), "rmse": error.square().mean().sqrt().item()}
        for name, error in joined.items()
    }


def main(library, folder, started, minutes, seed, peak_rate):
    from torch_ema import ExponentialMovingAverage

    torch.manual_seed(seed)
    peer = {"schnetpack": SchNetPack, "mace": Mace}[library](read(folder / "training.npz"))
    validation = batches_of(peer, folder / "validation.npz")
    loader = peer.loader(peer.samples, BATCH_SIZE, shuffle=True)
    weights, groups = list(peer.model.parameters()), peer.optimizer.param_groups
    average = ExponentialMovingAverage(weights, peer.averaging)
    peak_rate, curve = peak_rate or groups[0]["lr"], []
    begun = time.time()
    allowed = max(started + 60 * minutes - begun, 1.0)
    for step, batch in enumerate(batch for _ in count() for batch in loader):
        progress = (time.time() - begun) / allowed
        if progress * VALIDATIONS >= len(curve) + 1 or progress >= 1:
            with average.average_parameters():
                error = errors(peer, validation)["forces"]["rmse"]
            curve.append([time.time() - started, error])
            print(f"{curve[-1][0]:6.0f} s, step {step}: {error:.1f} meV/Å", file=sys.stderr)
        if progress >= 1:
            break
        for group in groups:
            group["lr"] = peak_rate * (1 - progress)
        peer.optimizer.zero_grad()
        peer.loss(batch, progress).backward(inputs=weights)
        if peer.clip:
            torch.nn.utils.clip_grad_norm_(weights, peer.clip)
        peer.optimizer.step()
        average.update()
    average.copy_to()
    tests = {
        path.stem: errors(peer, batches_of(peer, path))
        for path in sorted(folder.glob("tests/*.npz"))
    }
    about = {"version": version(peer.package), "rate": peak_rate, "steps": step}
    print(json.dumps(about | {"curve": curve, "tests": tests}))


if __name__ == "__main__":
    library, folder, started, minutes, seed, rate = sys.argv[1:]
    main(library, Path(folder), float(started), float(minutes), int(seed), float(rate))
