"""PyTorch Geometric's own SchNet, trained on energies and forces by `mb.train`.

    python models/pyg_schnet.py train.xyz --out run --minutes 2

The wrapper maps a packed batch to energies. molbatch finds the pairs, fits the reference energies,
and derives forces and stress.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch_geometric.nn import SchNet

import molbatch as mb


class PygSchNet(nn.Module):
    def __init__(self, cutoff: float = 5.0, features: int = 64, layers: int = 3) -> None:
        super().__init__()
        self.cutoff = cutoff  # With this attribute, each batch comes with its pairs.
        self.net = SchNet(features, features, layers, cutoff=cutoff)
        del self.net.interaction_graph  # It needs a compiled extension, and knows no crystals.

    def forward(self, batch: mb.Batch) -> Tensor:
        edges = torch.stack([batch["pairs", "j"], batch["pairs", "i"]])
        self.net.interaction_graph = lambda *_: (edges, mb.pair_vectors(batch).norm(dim=1))
        energies = self.net(batch["atoms", "numbers"], None, batch["atoms", "batch"])
        del self.net.interaction_graph  # So that the module holds no batch, and can be copied.
        return energies


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train PyTorch Geometric's SchNet.")
    parser.add_argument("source", help="structures with energies and forces")
    parser.add_argument("--out", type=Path, default=Path("run"))
    parser.add_argument("--minutes", type=float, default=2.0)
    options = parser.parse_args(arguments)

    mb.train(options.source, options.out, PygSchNet(), minutes=options.minutes)
    model = mb.load_model(options.out, architecture=PygSchNet())
    print(mb.evaluate(model, options.source, split=options.out, part="validation"))


if __name__ == "__main__":
    main()
