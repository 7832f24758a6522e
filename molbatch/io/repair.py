"""Adding hydrogens and a third dimension to marked structures, when the user asks for it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from rdkit import Chem, rdBase
from torch import Tensor

from molbatch.io.completeness import marked
from molbatch.io.embedding import embed
from molbatch.io.molecules import records_of
from molbatch.io.rdkit import HYDROGENS, graph_of, graph_to_mol
from molbatch.io.records import BadRecord, Record
from molbatch.io.report import Place, ReadReport, bad_record
from molbatch.keys import POSITIONS, Key
from molbatch.options import ReadOptions
from molbatch.ragged import Batch, join


def repaired(
    batch: Batch,
    place: Callable[[int], Place],
    options: ReadOptions,
    report: ReadReport,
) -> Batch:
    """The batch with its marked structures made whole. They gain the field "repaired"."""
    needed = marked(batch, "is_2d") | marked(batch, "lacks_hydrogens")
    if not needed.any():
        return batch
    batch = batch.without(["pairs"]).with_fields({("repaired",): needed})
    order = (~needed).nonzero()[:, 0].tolist()
    parts = [batch.take(torch.tensor(order, dtype=torch.long))]
    for position in needed.nonzero()[:, 0].tolist():
        try:
            parts.append(_whole(batch.take(torch.tensor([position])), options.embed_seed, report))
            order.append(position)
        except BadRecord as error:
            reason = f"it cannot be repaired, as {error.args[0]}"
            if options.on_error == "raise":
                raise bad_record(place(position), reason) from error
            report.skip(place(position), reason)
    report.note("Structures that were 2D or lacked hydrogens were repaired; see 'repaired'.")
    return join(parts).take(torch.from_numpy(np.argsort(order)))


def _whole(one: Batch, seed: int, report: ReadReport) -> Batch:
    graph, parents = _completed_graph(next(records_of(one)), seed)
    fields: dict[Key, Tensor | np.ndarray] = {k: torch.from_numpy(v) for k, v in graph.items()}
    stale = []
    for key, column in one.fields.items():
        if key[0] not in ("atoms", "bonds") or key in graph:
            continue
        is_measured = isinstance(column, Tensor) and column.is_floating_point()
        if key[0] == "bonds" or is_measured or not one.present(key).all():
            stale.append(key)
            if one.present(key).all():
                report.left_out[key[-1]] = "repaired structures have other atoms or positions"
        else:  # A new hydrogen belongs where its neighbour does: same residue, same chain.
            fields[key] = column[parents]
    fields["is_2d",] = fields["lacks_hydrogens",] = torch.zeros(1, dtype=torch.bool)
    offsets = {"atoms": len(parents), "bonds": len(graph["bonds", "i"])}
    return one.without(stale).with_fields(
        fields, offsets={level: torch.tensor([0, rows]) for level, rows in offsets.items()}
    )


def _completed_graph(record: Record, seed: int) -> tuple[dict[Key, np.ndarray], list[int]]:
    """The whole structure's graph and positions, and for each atom the old one that it follows."""
    if HYDROGENS not in record.fields:
        raise BadRecord("its file does not give the bond orders that say where hydrogens belong")
    is_2d, old = bool(record.fields.get(("is_2d",), False)), record.counts["atoms"]
    has_positions = POSITIONS in record.fields
    with rdBase.BlockLogs():
        mol = Chem.AddHs(graph_to_mol(record.fields), addCoords=has_positions and not is_2d)
    graph = graph_of(mol)
    if has_positions:
        graph[POSITIONS] = embed(mol, 1, seed)[0] if is_2d else mol.GetConformer().GetPositions()
    added = map(mol.GetAtomWithIdx, range(old, mol.GetNumAtoms()))
    return graph, [*range(old), *(atom.GetNeighbors()[0].GetIdx() for atom in added)]
