"""Molecules with every kind of field, for the tests of the store and of datasets."""

import numpy as np
import torch

import molbatch as mb


def molecule(n, rng):
    atoms = int(rng.integers(1, 7))
    one = {
        "id": n,
        "energy": float(rng.normal()),
        "name": f"mol Å {n}" if n % 4 else "",
        "flag": bool(n % 2),
        "info": {"temperature": float(n)},
        "atoms": {
            "numbers": rng.choice([1, 6, 8], atoms),
            "positions": rng.normal(size=(atoms, 3)),
            "fixed": rng.random((atoms, 3)) > 0.5,
        },
    }
    if n % 3:
        one["atoms"]["forces"] = rng.normal(size=(atoms, 3)).astype(np.float32)
        one["stress"] = rng.normal(size=(3, 3))
        one["charge"] = n % 5 - 2
    if n % 2:
        count = int(rng.integers(0, 4))
        one["bonds"] = {"i": rng.integers(0, atoms, count), "j": rng.integers(0, atoms, count)}
        one["atoms"]["label"] = [f"a{k}" for k in range(atoms)]
        one["tags"] = ["x", n]
    return one


def molecules(count, seed=0, start=0):
    rng = np.random.default_rng(seed)
    return mb.pack(mb.stack([molecule(start + n, rng) for n in range(count)]))


def plain(ids, **fields):
    """One-atom molecules that carry their ids."""
    ids = torch.as_tensor(list(ids), dtype=torch.long)
    columns = {("id",): ids, ("atoms", "numbers"): torch.ones_like(ids)}
    columns.update({(key,): value for key, value in fields.items()})
    return mb.Batch(len(ids), columns, {"atoms": torch.arange(len(ids) + 1)})


def everything(data):
    return data.gather(torch.arange(len(data)))


def declared_frames(sizes=(3, 1, 4, 2, 5, 3)):
    """Dicts with a Hessian (but for the fourth) and angles that point into pairs and atoms."""
    rng, frames = torch.Generator().manual_seed(0), []
    for n in sizes:
        i, j = (~torch.eye(n, dtype=torch.bool)).nonzero().T
        first = torch.arange(len(i)).flip(0)[::2].clone()
        frames.append(
            {
                "atoms": {
                    "numbers": torch.arange(1, n + 1),
                    "positions": torch.randint(99, (n, 3), generator=rng).double() / 8,
                },
                "pairs": {"i": i, "j": j},
                "angles": {"first": first, "i": i[first]},
                "hessian": torch.randn(n, n, 3, 3, generator=rng, dtype=torch.float64),
            }
        )
    for frame in frames[3:4]:
        del frame["hessian"]
    return frames


def declared(frames):
    return mb.stack(frames, matrices=["hessian"], indices={("angles", "first"): "pairs"})


def assert_holds(x, frames):
    """Compare molecules with the dicts that they were made from, alone and packed."""
    batch = mb.pack(x)
    assert len(batch) == len(frames)
    for molecule, frame in zip(batch, frames, strict=True):
        assert molecule["angles", "first"].equal(frame["angles"]["first"])
        assert ("matrices" in molecule) == ("hessian" in frame)
        if "hessian" in frame:
            assert molecule["matrices", "hessian"].equal(frame["hessian"])
    assert batch["pairs", "i"][batch["angles", "first"]].equal(batch["angles", "i"])
