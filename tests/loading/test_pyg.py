import pytest
import torch
from loading_support import molecules
from rdkit import Chem

import molbatch as mb

pyg = pytest.importorskip("torch_geometric")
pytestmark = pytest.mark.filterwarnings("ignore:PyG has no absent values")


def rich_batch():
    source = molecules(5, periodic_every=2)
    source[1]["bonds"] = {"i": [0, 1], "j": [1, 2], "order": [1.0, 2.0]}
    source[2]["atoms"]["label"] = ["a"] * len(source[2]["atoms"]["numbers"])
    source[3] |= {"charge": 1, "notes": {"batch_number": 4}}
    for molecule in source:
        molecule["atoms"]["energy"] = molecule["atoms"]["forces"][:, 0]
    (batch,) = mb.Loader(mb.stack(source), cutoff=3.0, with_index=True)
    return batch


def test_a_round_trip_loses_nothing_even_when_pyg_rebatches():
    batch = rich_batch()
    graphs = mb.to_pyg(mb.pad(batch))
    assert mb.equal(mb.from_pyg(graphs), batch)
    assert mb.equal(mb.from_pyg(graphs[1]), batch[1])
    assert mb.equal(mb.from_pyg(graphs.to_data_list()), batch)
    (rebatched,) = pyg.loader.DataLoader(graphs.to_data_list()[::-1], batch_size=5)
    assert mb.equal(mb.from_pyg(rebatched), batch[::-1])


def test_pygs_messages_flow_to_the_receiver():
    batch = rich_batch()
    graphs = mb.to_pyg(batch)
    assert graphs.validate()
    assert torch.equal(graphs.z, batch["atoms", "numbers"])
    assert torch.equal(graphs.batch, batch["atoms", "batch"])
    source, target = graphs.edge_index
    shifts = (graphs.shift.unsqueeze(1) @ graphs.cell[graphs.batch[target]]).squeeze(1)
    torch.testing.assert_close(
        graphs.pos[source] - graphs.pos[target] + shifts, mb.pair_vectors(batch)
    )


def test_graphs_made_by_pyg():
    def graph(n):
        ring = torch.stack([torch.arange(n), torch.arange(n).roll(-1)])
        return pyg.data.Data(
            z=torch.full((n,), 6), pos=torch.rand(n, 3), q=torch.rand(n), y=torch.rand(1, 2),
            edge_index=ring, edge_attr=ring[0] * 10, cell=torch.eye(3) * n, name=f"ring {n}",
        )  # fmt: skip

    graphs = [graph(3), graph(5)]
    together = pyg.data.Batch.from_data_list(graphs)
    with pytest.raises(mb.MolbatchError, match=r"'q'.*per_atom"):
        mb.from_pyg(together)
    batch = mb.from_pyg(together, per_atom=["q"])
    assert mb.equal(batch, mb.from_pyg(graphs, per_atom=["q"]))
    assert batch["name"] == ["ring 3", "ring 5"]
    assert batch["y"].shape == (2, 2)
    assert torch.equal(batch["cell"][1], graphs[1].cell)
    assert torch.equal(batch[1]["atoms", "q"], graphs[1].q)
    pairs = batch[1]["pairs"]
    assert pairs["i"].tolist() == [0, 1, 2, 3, 4]
    assert pairs["j"].tolist() == [4, 0, 1, 2, 3]
    assert torch.equal(pairs["edge_attr"], pairs["j"] * 10)
    with pytest.raises(mb.MolbatchError, match="not a dict"):
        mb.from_pyg({})


def bond_graphs():
    rdkit_molecules = [Chem.MolFromSmiles(smiles) for smiles in ("CC=O", "[Na+]", "c1ccccc1C#N")]
    batch = mb.Dataset(rdkit_molecules).gather(range(3))
    batch["bonds", "note"] = [f"bond {n}" for n in range(batch.rows("bonds"))]
    return rdkit_molecules, batch


def test_a_bond_graph_has_its_edges_in_both_directions():
    rdkit_molecules, batch = bond_graphs()
    graphs = mb.to_pyg(batch)
    assert graphs.validate() and graphs.is_undirected()
    for molecule, graph in zip(rdkit_molecules, graphs.to_data_list(), strict=True):
        orders = torch.zeros(graph.num_nodes, graph.num_nodes, dtype=torch.float64)
        orders.index_put_(tuple(graph.edge_index), graph.edge_order, accumulate=True)
        assert orders.tolist() == Chem.GetAdjacencyMatrix(molecule, useBO=True).tolist()
    assert graphs[0].edge_note == ["bond 0", "bond 0", "bond 1", "bond 1"]
    assert torch.equal(graphs.bonds_order, batch["bonds", "order"])
    (rebatched,) = pyg.loader.DataLoader(graphs.to_data_list()[::-1], batch_size=3)
    assert mb.equal(mb.from_pyg(rebatched), batch[::-1])


def test_what_pyg_code_does_to_the_edges_of_bonds_is_not_lost():
    batch = bond_graphs()[1]
    graph = mb.to_pyg(batch)[0]
    graph.edge_attr = graph.edge_order * 10
    assert mb.from_pyg(graph)["pairs", "edge_attr"].tolist() == [10, 10, 20, 20]
    graph = mb.to_pyg(batch)[0]
    graph.edge_index = graph.edge_index[:, :1]
    assert mb.from_pyg(graph).rows("pairs") == 1
    graph.edge_order = graph.edge_order + 1
    with pytest.warns(mb.MolbatchWarning, match="'edge_order' is left out"):
        mb.from_pyg(graph)
