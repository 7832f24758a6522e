"""Time neighbour lists for molecules, small cells and a large box beside vesin, on one thread."""

import numpy as np
import torch
import vesin
from harness import Report, public_data

import molbatch as mb

CUTOFF = 5.0
GEOMETRY = [("atoms", "positions"), "cell", "pbc"]


def race(report, task, batch):
    structures = [
        (
            one["atoms", "positions"].numpy(),
            one.get("cell", torch.zeros(3, 3)).double().numpy(),
            one.get("pbc", torch.zeros(3, dtype=torch.bool)).numpy(),
        )
        for one in batch
    ]
    search = vesin.NeighborList(cutoff=CUTOFF, full_list=True, n_threads=1)

    # vesin is spared the sorting of its pairs and their joining into a batch.
    def with_vesin():
        return [search.compute(*structure, quantities="ijS") for structure in structures]

    pairs = mb.counts(mb.neighbors(batch, CUTOFF), "pairs")
    if [len(i) for i, *_ in with_vesin()] != pairs.tolist():
        raise SystemExit(f"{task}: molbatch and vesin disagree on the number of pairs.")
    report.race(task, {"molbatch": lambda: mb.neighbors(batch, CUTOFF), "vesin": with_vesin})


def main():
    report = Report(__doc__)
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    qm9 = mb.Dataset(public_data() / "sets/qm9/qm9_20k.tar.gz")
    race(report, "128 QM9 molecules", qm9.gather(rng.permutation(len(qm9))[:128], GEOMETRY))
    mad = mb.Dataset(public_data() / "sets/mad/mad_val_1000.xyz")
    race(report, "128 mad cells", mad.gather(rng.permutation(len(mad))[:128], GEOMETRY))
    race(report, "1000 mad cells", mad.gather(range(len(mad)), GEOMETRY))
    # 0.1 atoms per Å³, as in water.
    positions = rng.uniform(0, 100, (100_000, 3))
    box = {"atoms": {"positions": positions}, "cell": np.eye(3) * 100, "pbc": [True] * 3}
    race(report, "a box of 100,000 atoms", mb.pack([box]))


if __name__ == "__main__":
    main()
