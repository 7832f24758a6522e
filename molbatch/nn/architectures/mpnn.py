"""Directed message passing on the bond graph, after Yang et al., "Analyzing learned molecular
representations for property prediction", arXiv:1904.01561."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Unpack

import torch
from torch import Tensor, nn

from molbatch.checks import check_whole
from molbatch.errors import MolbatchError
from molbatch.keys import NUMBERS
from molbatch.nn import bond_graph
from molbatch.nn.fields import Fields
from molbatch.nn.inputs import PackedInputs
from molbatch.nn.layers import dense
from molbatch.nn.outputs import correction_name
from molbatch.nn.potential import CommonSettings, Potential
from molbatch.nn.targets import KINDS
from molbatch.ragged import Batch, segment_sum

# About as many heavy atoms as a drug has, by which a molecule's sum is divided.
_TYPICAL_NODES = 25


class MPNN(Potential):
    """Passes messages along directed bonds between heavy atoms. It needs no positions.

    A class or a mean is read from the whole molecule's features, and any other target from each
    atom's own.

    Args:
        elements: Atomic numbers or symbols.
        features: Channels of each bond and atom.
        layers: How many bonds a message travels.
        **common: As for `Potential`. Without `energy=True` there is no energy.
    """

    built_in_name = "mpnn"
    requires = (*bond_graph.BOND_COLUMNS, *bond_graph.ATOM_COLUMNS)
    _reads_any_element = True

    def __init__(
        self,
        elements: Iterable[int | str],
        features: int = 128,
        layers: int = 4,
        **common: Unpack[CommonSettings],
    ) -> None:
        # The formal charges and radical electrons say all that the totals would.
        common |= {"charge": True, "multiplicity": True, "energy": common.get("energy", False)}
        super().__init__(elements, None, **common)
        features, self.layers = check_whole("features", features), check_whole("layers", layers)
        if shaped := [name for name, kind in self.targets.items() if KINDS[kind].shape]:
            raise MolbatchError(
                f"A bond graph has no directions, so MPNN cannot predict {shaped[0]!r}. Use a "
                "model with a cutoff, on data with positions."
            )
        self.of_molecule = [kind in ("mean", "class") for kind in self.targets.values()]
        self.element_features = nn.Parameter(torch.zeros(len(self.elements), features))
        self.from_node = dense(bond_graph.NODE_FEATURES, features, 2.0)
        self.from_bond = dense(bond_graph.BOND_FEATURES, features, bias=False)
        self.message = dense(features, features, 0.7, bias=False)
        self.to_node = dense(2 * features, features)
        self.hydrogen = nn.Parameter(torch.randn(features))
        self.whole = nn.Sequential(dense(2 * features, features), nn.ReLU())
        self.each = nn.Sequential(dense(features, features), nn.ReLU())
        sources = max(len(self.fidelities), 1)
        self.heads = nn.Parameter(torch.zeros(sources, len(self.targets), features))

    @classmethod
    def training_defaults(cls, minutes: float | None) -> dict[str, float]:
        # A label of one bit is learnt by heart sooner than a number is.
        schedule = {"epochs": 30, "class_epochs": 14, "batch_size": 48}
        return {"learning_rate": 2e-3, "averaging": 0.99, **schedule}

    def _derive_fields(self, batch: Batch) -> Batch:
        return bond_graph.featurize(batch)

    def per_atom(self, inputs: PackedInputs, fields: Fields) -> dict[str, Tensor]:
        i, j, reverse = (fields["bonds", name] for name in ("i", "j", "reverse"))
        atoms, count = fields["nodes", "atom"], fields["nodes", "atom"].shape[0]
        species = self.species_of_number[fields[NUMBERS][atoms].clamp(0, 119)]
        # An element that training never saw has only its place in the periodic table.
        elements = self.element_features[species] * (species >= 0).unsqueeze(1)
        nodes = self.from_node(fields["nodes", "features"]) + elements
        first = nodes.index_select(0, j) + self.from_bond(fields["bonds", "features"])
        hidden = first.relu()
        for _ in range(self.layers - 1):
            # All that reached the sender, but for what the receiver itself sent there.
            arrived = segment_sum(hidden, i, count).index_select(0, j)
            messages = arrived - hidden.index_select(0, reverse)
            hidden = torch.addmm(first, messages, self.message.weight.T).relu()
        nodes = self.to_node(torch.cat([nodes, segment_sum(hidden, i, count)], 1)).relu()
        return self._read_out(nodes, inputs, fields)

    def _read_out(self, nodes: Tensor, inputs: PackedInputs, fields: Fields) -> dict[str, Tensor]:
        ids, size = fields["nodes", "batch"], inputs.charge.shape[0]
        heads, node = self.heads.flatten(0, 1), fields["atoms", "node"]
        outputs, values = {}, {}
        if any(self.of_molecule):
            sums = segment_sum(nodes, ids, size)
            counts = segment_sum(torch.ones_like(nodes[:, :1]), ids, size).clamp(min=1)
            whole = self.whole(torch.cat([sums / counts, sums / _TYPICAL_NODES], 1))
            values[True] = (heads @ whole.T).index_select(1, inputs.batch).unbind()
        if not (self.training and all(self.of_molecule)):
            own = fields["nodes", "atom"].index_select(0, node)
            is_hydrogen = own != torch.arange(own.shape[0], device=own.device)
            embedding = nodes.index_select(0, node) + is_hydrogen.unsqueeze(1) * self.hydrogen
            outputs["embedding"] = embedding
        if not all(self.of_molecule):
            values[False] = (heads @ self.each(embedding).T).unbind()
        for source in range(len(self.heads)):
            for place, name in enumerate(self.targets):
                row = values[self.of_molecule[place]][source * len(self.targets) + place]
                outputs[correction_name(name, source) if source else name] = row
        return outputs
