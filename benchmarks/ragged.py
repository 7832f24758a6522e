"""Time layout conversions, selection and vmap on QM9, beside tensordict and PyG."""

import torch
from harness import Report, public_data
from tensordict import LazyStackedTensorDict, TensorDict
from torch_geometric.data import Batch, Data
from torch_geometric.utils import to_dense_batch

import molbatch as mb

NUMBERS, POSITIONS = ("atoms", "numbers"), ("atoms", "positions")


def inertia(molecule):
    weights, positions = molecule[NUMBERS].double(), molecule[POSITIONS]
    r = positions - weights @ positions / weights.sum()
    second_moment = (weights[:, None] * r).T @ r
    return second_moment.diagonal().sum() * torch.eye(3, dtype=r.dtype) - second_moment


def main():
    report = Report(__doc__)
    qm9 = mb.Dataset(public_data() / "sets/qm9/qm9_20k.tar.gz")
    thousand = qm9.gather(torch.arange(1000), [NUMBERS, POSITIONS, "U0"])
    packed = thousand[:128]
    lazy = mb.stack(packed)

    # tensordict pads with a mask only if "atoms" has a batch size, so the level goes on its own.
    levels = LazyStackedTensorDict(*(molecule["atoms"] for molecule in lazy))
    energies = LazyStackedTensorDict(*(TensorDict(U0=molecule["U0"]) for molecule in lazy))
    frames = [TensorDict(atoms=dict(m["atoms"].items()), U0=m["U0"]) for m in lazy]
    their_nested = LazyStackedTensorDict(*frames).densify(layout=torch.jagged)
    their_levels = levels.densify()
    graphs = [Data(z=m[NUMBERS], pos=m[POSITIONS], y=m["U0"]) for m in lazy]

    def with_tensordict():
        return levels.densify().to_padded_tensor(mask_key="mask"), energies["U0"]

    def with_pyg():
        batch = Batch.from_data_list(graphs)
        return to_dense_batch(batch.pos, batch.batch), to_dense_batch(batch.z, batch.batch)

    assert torch.equal(mb.pad(lazy)[POSITIONS], with_pyg()[0][0])
    assert torch.equal(mb.pad(lazy)[POSITIONS], with_tensordict()[0]["positions"])
    rivals = {"molbatch": lambda: mb.pad(lazy), "tensordict": with_tensordict, "PyG": with_pyg}
    report.race("lazy to padded", rivals)

    rivals = {
        "molbatch": lambda: mb.pad(packed),
        "tensordict": lambda: their_levels.to_padded_tensor(mask_key="mask"),
        "tensordict, jagged, no mask": lambda: their_nested.to_padded_tensor(),
    }
    report.race("packed to padded", rivals)

    index = torch.randperm(128, generator=torch.Generator().manual_seed(0))[:64]
    rivals = {"molbatch": lambda: packed[index], "tensordict": lambda: their_nested[index]}
    report.race("select 64 of 128", rivals)

    molecules = mb.unbind(thousand)
    plain = [TensorDict(atoms=dict(m["atoms"].items()), U0=m["U0"]) for m in molecules[:512]]
    many = [Data(z=m[NUMBERS], pos=m[POSITIONS], y=m["U0"]) for m in plain]
    rivals = {
        "molbatch": lambda: mb.pack(mb.stack(plain)),
        "PyG": lambda: Batch.from_data_list(many),
    }
    assert torch.equal(rivals["molbatch"]()[POSITIONS], rivals["PyG"]().pos)
    report.race("stack and pack 512 TensorDicts", rivals)

    rivals = {
        "mb.vmap": lambda: mb.vmap(inertia)(thousand),
        "a loop over the batch": lambda: torch.stack([inertia(one) for one in thousand]),
        "a loop, split beforehand": lambda: torch.stack([inertia(one) for one in molecules]),
    }
    torch.testing.assert_close(rivals["mb.vmap"](), rivals["a loop over the batch"]())
    report.race("1,000 inertia tensors", rivals)


if __name__ == "__main__":
    main()
