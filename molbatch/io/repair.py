"""Structures that are no input for a model: refusing them, or repairing those that can be."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from molbatch.geometry.structures import structure_error
from molbatch.io.records import HYDROGENS, IS_2D, LACKS_HYDROGENS, BadRecord, Record, split_records
from molbatch.io.report import Place, ReadReport, bad_record
from molbatch.keys import BOND_I, POSITIONS, Key
from molbatch.options import ReadOptions
from molbatch.ragged import Batch, join
from molbatch.ragged.meta import MATRICES, keys_under

_DISORDERED = "disordered"
MARKS = {
    IS_2D[0]: "is a 2D drawing",
    LACKS_HYDROGENS[0]: "lacks hydrogens",
    _DISORDERED: "has sites that are partly occupied",
}
_STALE = "repaired structures have other atoms or positions"


def has_mark(batch: Batch, mark: str) -> Tensor:
    """Return [B] whether each molecule carries one of the `MARKS`."""
    column = batch.fields.get((mark,))
    # A user's own field may be called "disordered", and hold text or amounts.
    if not isinstance(column, Tensor) or (mark == _DISORDERED and column.dtype != torch.bool):
        return torch.zeros(batch.size, dtype=torch.bool, device=batch.device)
    return batch.column(mark).bool()


def require_complete(batch: Batch) -> None:
    """Refuse structures that are marked as 2D, as lacking hydrogens or as disordered."""
    for mark in MARKS:
        if (mark,) in batch.fields and (found := has_mark(batch, mark).nonzero()).numel():
            raise structure_error(batch, int(found[0]), describe_mark(mark))


def describe_mark(mark: str) -> str:
    """Return the rest of a sentence about a structure with a mark, and the way out."""
    way_out = (
        "Build an ordered cell from it"
        if mark == _DISORDERED
        else "Read it with repair=True (--repair) to add hydrogens and embed it in 3D"
    )
    fault = f"{MARKS[mark]}, so a model's numbers for it would mean nothing."
    return f"{fault} {way_out}, or leave it out."


def repair_structures(
    batch: Batch, place: Callable[[int], Place], options: ReadOptions, report: ReadReport
) -> Batch:
    """Add hydrogens and a third dimension to the marked structures, and a field "repaired"."""
    needed = has_mark(batch, IS_2D[0]) | has_mark(batch, LACKS_HYDROGENS[0])
    if not needed.any():
        return batch
    for path in batch.meta.dependents([("pairs",)]):
        report.left_out[path[-1]] = "it points into the pairs, which repair drops"
    batch = batch.without(["pairs"]).with_fields({("repaired",): needed})
    order = (~needed).nonzero()[:, 0].tolist()
    parts = [batch.take(torch.tensor(order, dtype=torch.long))]
    for position in needed.nonzero()[:, 0].tolist():
        try:
            parts.append(
                _repair_structure(batch.take(torch.tensor([position])), options.embed_seed, report)
            )
            order.append(position)
        except BadRecord as error:
            reason = f"it cannot be repaired, as {error.args[0]}"
            if options.on_error == "raise":
                raise bad_record(place(position), reason) from error
            report.skip(place(position), reason)
    report.note("Structures that were 2D or lacked hydrogens were repaired; see 'repaired'.")
    return join(parts).take(torch.from_numpy(np.argsort(order)))


def _repair_structure(one: Batch, seed: int, report: ReadReport) -> Batch:
    """Repair a batch of one molecule. Fields that would no longer be true are left out."""
    graph, parents = _complete_graph(next(split_records(one)), seed)
    fields: dict[Key, Tensor | np.ndarray] = {k: torch.from_numpy(v) for k, v in graph.items()}
    # Matrices follow the atoms, and the bonds are listed anew.
    stale = one.meta.dependents([("bonds",)]) + ([(MATRICES,)] if one.meta.square else [])
    for key in keys_under(one.fields, stale):
        if one.present(key).all():
            report.left_out[key[-1]] = _STALE
    one, stale = one.without(stale), []
    for key, column in one.fields.items():
        if key[0] not in ("atoms", "bonds") or key in graph:
            continue
        is_measured = isinstance(column, Tensor) and column.is_floating_point()
        if key[0] == "bonds" or is_measured or not one.present(key).all():
            stale.append(key)
            if one.present(key).all():
                report.left_out[key[-1]] = _STALE
        else:  # A new hydrogen belongs where its neighbour does: same residue, same chain.
            fields[key] = column[parents]
    fields[IS_2D] = fields[LACKS_HYDROGENS] = torch.zeros(1, dtype=torch.bool)
    offsets = {"atoms": len(parents), "bonds": len(graph[BOND_I])}
    return one.without(stale).with_fields(
        fields, offsets={level: torch.tensor([0, rows]) for level, rows in offsets.items()}
    )


def _complete_graph(record: Record, seed: int) -> tuple[dict[Key, np.ndarray], list[int]]:
    """Return the complete graph and positions, and for each atom the old atom that it follows."""
    from rdkit import Chem, rdBase  # RDKit is slow to import, and models need only the marks.

    from molbatch.io.rdkit import embed, graph_of, graph_to_mol

    if HYDROGENS not in record.fields:
        raise BadRecord("its file does not give the bond orders that say where hydrogens belong")
    is_2d, old = bool(record.fields.get(IS_2D, False)), record.counts["atoms"]
    has_positions = POSITIONS in record.fields
    with rdBase.BlockLogs():
        mol = Chem.AddHs(graph_to_mol(record.fields), addCoords=has_positions and not is_2d)
    graph = graph_of(mol)
    if has_positions:
        graph[POSITIONS] = embed(mol, 1, seed)[0] if is_2d else mol.GetConformer().GetPositions()
    added = map(mol.GetAtomWithIdx, range(old, mol.GetNumAtoms()))
    return graph, [*range(old), *(atom.GetNeighbors()[0].GetIdx() for atom in added)]
