"""Time SchNetPack's loader for loading.py, which runs this with the interpreter --schnetpack."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from ase import Atoms
from schnetpack import transform
from schnetpack.data import ASEAtomsData, AtomsLoader


def main(folder, batch_size, cutoff):
    torch.set_num_threads(1)
    sample = np.load(folder / "sample.npz")
    bounds = sample["counts"].cumsum()[:-1]
    rows = (np.split(sample[name], bounds) for name in ("numbers", "positions"))
    data = ASEAtomsData.create(str(folder / "sample.db"), "Ang", {"label": "eV"})
    labels = [{"label": np.array([label])} for label in sample["label"]]
    data.add_systems(labels, [Atoms(*molecule) for molecule in zip(*rows, strict=True)])
    results = {}
    for name in ("MatScipy", "Vesin", "Torch"):
        search = getattr(transform, f"{name}NeighborList")(cutoff)
        data.transforms = [search, transform.CastTo32()]
        loader = AtomsLoader(data, batch_size, shuffle=True)
        next(iter(loader))
        start = time.perf_counter()
        pairs = sum(len(batch["_idx_i"]) for batch in loader)
        results[name] = time.perf_counter() - start, pairs
    print(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
