"""A model of your own that reads triplets: each atom's energy from its distances and angles.

    python models/angles.py train.xyz --out run --minutes 2

`requires` asks for the level "triplets", which molbatch builds from the model's own pairs.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import molbatch as mb


class Angles(mb.nn.Potential):
    """Sums a learnt function of each pair, and the product of two such with one of their angle."""

    requires = ("triplets",)

    def __init__(
        self, elements: Iterable[int | str], cutoff: float = 4.0, features: int = 32, **common: Any
    ) -> None:
        super().__init__(elements, cutoff, **common)
        self.embedding = mb.nn.AtomEmbedding(self, features)
        self.radial = nn.Sequential(
            nn.Linear(8, features), nn.SiLU(), nn.Linear(features, features)
        )
        self.angular = nn.Linear(4, features)
        self.mix = nn.Sequential(nn.Linear(3 * features, 2 * features), nn.SiLU())
        self.readout = mb.nn.Readout(self, 2 * features)

    def per_atom(
        self, inputs: mb.nn.PackedInputs, fields: Mapping[Any, Tensor]
    ) -> dict[str, Tensor]:
        atoms = self.embedding(inputs)  # [n, F]
        r = inputs.vectors.norm(dim=1, keepdim=True)  # [P, 1]
        waves = torch.cos(torch.arange(1, 9, device=r.device) * r * (torch.pi / self.cutoff))
        pairs = self.radial(waves) * atoms[inputs.j] * mb.nn.cosine_cutoff(r, self.cutoff)

        ij, ik = fields["triplets", "ij"], fields["triplets", "ik"]  # [T] rows of the pairs
        directions = inputs.vectors / r
        cosine = (directions[ij] * directions[ik]).sum(1, keepdim=True)
        powers = torch.cat([cosine, cosine**2, cosine**3, cosine**4], 1)
        triplets = self.angular(powers) * pairs[ij] * pairs[ik]  # [T, F]

        two = torch.zeros_like(atoms).index_add(0, inputs.i, pairs)
        three = torch.zeros_like(atoms).index_add(0, fields["triplets", "i"], triplets)
        return self.readout(self.mix(torch.cat([atoms, two, three], 1)))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train the model of distances and angles.")
    parser.add_argument("source", help="structures with energies and forces")
    parser.add_argument("--out", type=Path, default=Path("run"))
    parser.add_argument("--minutes", type=float, default=2.0)
    options = parser.parse_args(arguments)

    data = mb.Dataset(options.source)
    model = Angles(elements=data["atoms", "numbers"].unique())
    print("Passed:", ", ".join(mb.nn.check_model(model)))
    mb.train(data, out=options.out, model=model, minutes=options.minutes)


if __name__ == "__main__":
    main()
