"""Time mb.triplets beside PyG's algorithm, on one thread.

PyG's own builder, `torch_geometric.nn.models.dimenet.triplets`, needs torch_sparse, and runs here
only if that is installed. The baseline that always runs takes the same steps on scipy.sparse.
"""

from importlib.util import find_spec

import numpy as np
import torch
from harness import Report, public_data
from scipy.sparse import csr_array

import molbatch as mb

GEOMETRY = [("atoms", "positions"), "cell", "pbc"]


def triplets_on_scipy(i, j, atoms):
    """Take each pair's centre's row of a sparse adjacency matrix, and mask out the pair itself."""
    # Built from sorted rows, since the constructor for coordinates would add up periodic images.
    order = np.argsort(i, kind="stable")
    starts = np.concatenate([[0], np.bincount(i, minlength=atoms).cumsum()])
    rows = csr_array((order, j[order], starts), shape=(atoms, atoms))[i]
    counts = np.diff(rows.indptr)
    ij = np.arange(len(i)).repeat(counts)
    keep = ij != rows.data
    columns = i.repeat(counts), j.repeat(counts), rows.indices, ij, rows.data
    return [column[keep] for column in columns]


def race(report, task, structures, cutoff):
    batch = mb.neighbors(structures, cutoff)
    i, j, atoms = batch["pairs", "i"], batch["pairs", "j"], len(batch["atoms", "positions"])
    # The rivals are spared the offsets of each molecule's triplets.
    rivals = {
        "molbatch": lambda: mb.triplets(batch),
        "scipy": lambda: triplets_on_scipy(i.numpy(), j.numpy(), atoms),
    }
    ours = mb.triplets(batch)
    for name, column in zip(("i", "j", "k", "ij", "ik"), rivals["scipy"](), strict=True):
        if not np.array_equal(ours["triplets", name], column):
            raise SystemExit(f"{task}: molbatch and the baseline disagree on {name}.")
    report.figure(f"{task}: triplets", len(ours["triplets", "i"]))

    # PyG leaves out the triplets whose ends are two images of one atom, so only molecules compare.
    if find_spec("torch_sparse") and not batch["pairs", "shift"].any():
        from torch_geometric.nn.models.dimenet import triplets

        edges = torch.stack([j, i])
        rivals["PyG"] = lambda: triplets(edges, atoms)
        if len(rivals["PyG"]()[2]) != len(ours["triplets", "i"]):
            raise SystemExit(f"{task}: molbatch and PyG disagree on the number of triplets.")
    report.race(task, rivals)


def main():
    report = Report(__doc__)
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    qm9 = mb.Dataset(public_data() / "sets/qm9/qm9_20k.tar.gz")
    for size in (1, 32, 128):
        molecules = qm9.gather(rng.permutation(len(qm9))[:size], GEOMETRY)
        race(report, f"{size} of QM9 at 5 Å", molecules, 5.0)
    mad = mb.Dataset(public_data() / "sets/mad/mad_val_1000.xyz")
    cells = mad.gather(rng.permutation(len(mad))[:128], GEOMETRY)
    race(report, "128 mad cells at 4 Å", cells, 4.0)


if __name__ == "__main__":
    main()
