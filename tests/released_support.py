"""What the release and the tests both do with the kept files in tests/released/files.

Run as a script, with the release on PYTHONPATH, this writes those files. Commit 507b40f wrote the
ones that are kept. Never write them again: a new format version gets new files beside them.
"""

import gzip
import json
import pickle
import shutil
import sys
from contextlib import chdir
from itertools import islice
from pathlib import Path

import torch

import molbatch as mb

FILES = Path(__file__).with_name("released") / "files"
POSITIONS, MOMENTA = ("atoms", "positions"), ("atoms", "momenta")
TRAJECTORIES = ["langevin-v1.store", "langevin-v1.xyz", "nve-v1.store", "nve-v1.xyz"]


class Springs(mb.nn.Potential):
    """A pair potential with no weights, whose answers depend on no architecture or seed."""

    def __init__(self):
        super().__init__([1, 6, 8], cutoff=2.5, charge=True)
        self.double()

    def per_atom(self, inputs):
        r = inputs.vectors.norm(dim=1)
        pairs = (r - 1.2).square() * mb.nn.cosine_cutoff(r, self.cutoff)
        return {"energy": r.new_zeros(len(inputs.species)).index_add(0, inputs.i, pairs)}


def open_datasets(folder):
    """Return a dataset of every kind, by name."""
    memory, store = mb.Dataset(folder / "frames.xyz"), mb.Dataset(folder / "frames-v1.store")
    return {
        "memory": memory,
        "store": store,
        "open slice": store[1:],
        "reversed": memory[::-1],
        "list": store[[5, 0, 3, 3, 1]],
        "filter": memory.filter(lambda batch: batch["charge"] >= 0),
        "shard": (memory + store).shard(rank=1, world_size=2),
        "concat": mb.Dataset.concat([memory, store[:2]]),
        "interleave": mb.Dataset.interleave([store, memory[2:]]),
        "zip": mb.Dataset.zip(memory, other=store[::-1]),
    }


def make_loader(data, seed=0):
    return mb.Loader(
        data, max_atoms=4, cutoff=2.5, shuffle=True, seed=seed, with_index=True,
        transforms=mb.RandomRotation(),
    )  # fmt: skip


def resume_loader(data, state):
    """Return the molecules of the remaining batches and of the next epoch's, and one position."""
    loader = make_loader(data)
    loader.load_state_dict(state)
    rest = list(loader)
    return {
        "rest": [batch["dataset_index"].tolist() for batch in rest],
        "next": [batch["dataset_index"].tolist() for batch in loader],
        "rotated": rest[0][POSITIONS][-1].tolist(),
    }


def run_dynamics(folder, trajectory, steps, **options):
    start = mb.Dataset(folder / "frames.xyz").gather([1, 2])
    return mb.dynamics(Springs(), start, steps, trajectory=trajectory, every=2, **options)


def make_history():
    return mb.History(3, [POSITIONS])


def push_scaled(history, folder, scale):
    batch = mb.Dataset(folder / "frames.xyz").gather([1, 2])
    batch[POSITIONS] = scale * batch[POSITIONS]
    return history.push(batch)


def read_with_pairs(folder):
    return mb.neighbors(mb.pack(mb.read(folder / "frames.xyz"))[1:4], 1.6)


def write_whole_models(folder):
    """Save a tiny model of each architecture with torch.save, beside its answers."""
    torch.manual_seed(0)
    batch, saved = mb.pack(mb.read(folder / "frames.xyz")), []
    for architecture in (mb.nn.Moments, mb.nn.PaiNN, mb.nn.SchNet):
        sizes = {"features": 1, "layers": 2, "radial": 2, "charge": True, "multiplicity": True}
        model = architecture(batch["atoms", "numbers"], 3.0, zbl=True, **sizes).eval()
        saved.append((model, model(batch)["atoms", "forces"]))
    with gzip.open(folder / "models-v1.pt.gz", "wb") as file:
        torch.save(saved, file)


def write_files(folder):
    """Write the files, and what this version gets from them, beside the folder's frames.xyz."""
    mb.Dataset(mb.read(folder / "frames.xyz")).save(folder / "frames-v1.store")
    datasets, states = open_datasets(folder), {}
    for name, data in datasets.items():
        loader = make_loader(data, seed=5)
        loader.set_epoch(1)
        list(islice(loader, 1))
        states[name] = loader.state_dict()
    answers = {
        "fingerprints": {name: data.fingerprint() for name, data in datasets.items()},
        "loaders": {name: resume_loader(data, states[name]) for name, data in datasets.items()},
        "trajectories": {},
    }
    for name in TRAJECTORIES:
        settings = {"ensemble": name.split("-")[0], "temperature": 500, "timestep": 0.4, "seed": 7}
        run_dynamics(folder, folder / name, 2, **settings)
        # An unbroken run is what the resumed one must equal.
        end = run_dynamics(folder, None, 5, **settings)
        answers["trajectories"][name] = {key[1]: end[key].tolist() for key in (POSITIONS, MOMENTA)}
    history = make_history()
    for scale in (1, 2, 3, 4):
        push_scaled(history, folder, scale)
    history.reset([1])
    torch.save(history.state_dict(), folder / "history-v1.pt")
    batch = read_with_pairs(folder)
    (folder / "packed-v1.pickle").write_bytes(pickle.dumps(batch))
    (folder / "lazy-v1.pickle").write_bytes(pickle.dumps(mb.stack(batch.clone())))
    write_whole_models(folder)
    (folder / "pyg-v1.pickle").write_bytes(pickle.dumps(mb.to_pyg(batch)))
    for name, tables in {"loaders-v1.json": states, "answers-v1.json": answers}.items():
        (folder / name).write_text(json.dumps(tables) + "\n")
    for lock in folder.glob("*.store/_lock"):
        lock.unlink()


if __name__ == "__main__":
    destination = Path(sys.argv[1])
    destination.mkdir()
    shutil.copy(FILES / "frames.xyz", destination)
    with chdir(destination):  # Manifests then name no folder of this machine.
        write_files(Path())
