"""Architectures that require further fields, and molecules that have them."""

import numpy as np
import torch
from torch import nn

import molbatch as mb

SMILES = ["CCO", "c1ccccc1O", "CC(=O)O", "C1CC1C", "O", "C=CC#C"]


class Polar(mb.nn.Potential):
    """Reads bonds, partial charges and an electric field."""

    requires = ("bonds", ("atoms", "charges"), "field")

    def __init__(self, elements=(1, 6, 8), cutoff=3.0, form="packed", **common):
        super().__init__(elements, cutoff, **common)
        self.form = form
        self.embedding = mb.nn.AtomEmbedding(self, 8)
        self.mix = nn.Linear(3, 8)
        self.readout = mb.nn.Readout(self, 8)

    def per_atom(self, inputs, fields):
        charges, order = fields["atoms", "charges"], fields["bonds", "order"]
        weights = mb.nn.cosine_cutoff(inputs.vectors.norm(dim=-1), self.cutoff)
        i, j, zeros = fields["bonds", "i"], fields["bonds", "j"], torch.zeros_like(charges)
        if self.form == "packed":
            along = (inputs.vectors * fields["field"][inputs.batch[inputs.i]]).sum(1)
            pulled = zeros.index_add(0, inputs.i, along * weights)
            bonded = zeros.index_add(0, i, order * charges[j])
        else:
            along = (inputs.vectors * fields["field"][:, None, None]).sum(3)
            pulled = (along * weights * inputs.pair_mask).sum(2)
            bonded = zeros.scatter_add(1, i, order * charges.gather(1, j) * fields["bonds", "mask"])
        features = self.mix(torch.stack([charges, pulled, bonded], -1))
        return self.readout(torch.tanh(features + self.embedding(inputs)))


class BondSums(mb.nn.Potential):
    """Reads nothing but the bonds."""

    requires = ("bonds",)

    def __init__(self, elements=(1, 6, 8), **common):
        super().__init__(elements, None, **common)
        self.embedding = mb.nn.AtomEmbedding(self, 8)
        self.readout = mb.nn.Readout(self, 8)

    def per_atom(self, inputs, fields):
        atoms = self.embedding(inputs)
        sent = atoms[fields["bonds", "j"]] * fields["bonds", "order"].unsqueeze(1)
        return self.readout(atoms.index_add(0, fields["bonds", "i"], sent))


def make(architecture, **settings):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return architecture(**settings).eval()


def polar_molecules(smiles=SMILES):
    """Embedded molecules with bonds, seeded partial charges and a field."""
    batch, rng = mb.pack(mb.read(smiles, format="smiles")), np.random.default_rng(0)
    batch["atoms", "charges"] = torch.tensor(rng.normal(0, 0.3, batch.rows()))
    batch["field"] = torch.tensor(rng.normal(0, 0.5, (len(batch), 3)))
    return batch
