"""Molecules for the loader's tests. Each one's "id" is its position."""

import numpy as np
import torch

import molbatch as mb


def molecule(number, size, rng, periodic=False):
    made = {
        "id": torch.tensor(number),
        "name": f"m{number}",
        "energy": torch.tensor(-1e4 - number - 0.123456789, dtype=torch.float64),
        "atoms": {
            "numbers": torch.tensor(rng.choice([6, 7, 8], size)),
            "positions": torch.tensor(rng.uniform(0, 2 * size ** (1 / 3), (size, 3))),
            "forces": torch.tensor(rng.normal(size=(size, 3))),
        },
    }
    if periodic:
        stress = rng.normal(size=(3, 3))
        made["cell"] = torch.tensor(np.eye(3) * 5 + rng.normal(size=(3, 3)) * 0.3)
        made["pbc"] = torch.ones(3, dtype=torch.bool)
        made["stress"] = torch.tensor(stress + stress.T)
    return made


def molecules(count=60, seed=0, start=0, largest=20, periodic_every=0):
    rng = np.random.default_rng(seed)
    return [
        molecule(
            n, int(rng.integers(1, largest + 1)), rng, periodic_every and n % periodic_every == 0
        )
        for n in range(start, start + count)
    ]


def dataset(*args, **options):
    return mb.Dataset(mb.pack(molecules(*args, **options)))


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def flat(lists):
    return sorted(item for one in lists for item in one)


HESSIAN, IJ, IK = ("matrices", "hessian"), ("triplets", "ij"), ("triplets", "ik")


def springs(positions):
    """An energy that no rotation changes, so its Hessian is an oracle for rotated ones."""
    squares = (positions[:, None] - positions).square().sum(2)
    return (squares + 1).sqrt().sum()


def hessian_of(positions):
    return torch.autograd.functional.hessian(springs, positions).transpose(1, 2)


def linked(count=7, cutoff=2.5):
    """Molecules with pair lengths "d", triplets found by loops, and mostly a Hessian."""
    frames = []
    for one in mb.neighbors(mb.stack(molecules(count, largest=6)), cutoff):
        i, j = one["pairs", "i"], one["pairs", "j"]
        found = [(a, b) for a in range(len(i)) for b in range(len(i)) if a != b and i[a] == i[b]]
        ij, ik = torch.tensor(found, dtype=torch.long).view(-1, 2).T
        positions = one["atoms", "positions"]
        one["pairs", "d"] = (positions[j] - positions[i]).norm(dim=1)
        one["triplets"] = {"i": i[ij], "j": j[ij], "k": j[ik], "ij": ij, "ik": ik}
        if one["id"] != 2:
            one["hessian"] = hessian_of(positions)
        frames.append(one)
    return mb.pack(mb.stack(frames, matrices=["hessian"], indices={IJ: "pairs", IK: "pairs"}))


def assert_linked(x):
    """Each triplet's pairs must be the ones between its atoms."""
    batch = mb.pack(x)
    for pair, end in ((IJ, "j"), (IK, "k")):
        assert torch.equal(batch["pairs", "i"][batch[pair]], batch["triplets", "i"])
        assert torch.equal(batch["pairs", "j"][batch[pair]], batch["triplets", end])
