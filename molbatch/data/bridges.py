"""Bridges take batches to and from PyTorch Geometric, pandas and torch's DataLoader."""

from __future__ import annotations

import dataclasses
import warnings
import zlib
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from molbatch.data.absence import any_by_molecule, false_zeros
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.keys import BOND_I, BOND_J, FORCES, NUMBERS, PAIR_I, PAIR_J, POSITIONS, Key
from molbatch.ragged import (
    Batch,
    Column,
    Meta,
    Molecules,
    blank_rows,
    join,
    offsets_of,
    pack,
    show_key,
    text_column,
)
from molbatch.ragged.collation import split_column
from molbatch.ragged.columns import along_rows, as_value, take_rows
from molbatch.ragged.matrices import entry_atoms
from molbatch.ragged.meta import keys_under, merge_meta
from molbatch.ragged.packed import check_values
from molbatch.ragged.schema import Schema
from molbatch.store.arrow import column_names

if TYPE_CHECKING:
    import pandas
    from torch_geometric.data import Batch as PygBatch, Data as PygData

_ORIGIN = "molbatch"
_ENDS = (PAIR_J, PAIR_I)  # PyG's messages flow from row 0 to row 1.
_NAMES: dict[Key, str] = {NUMBERS: "z", POSITIONS: "pos"}
_KEYS: dict[str, Key] = {
    **{name: key for key, name in _NAMES.items()},
    **{name: ("atoms", name) for name in ("x", "forces")},
    **{name: ("pairs", name) for name in ("edge_attr", "edge_weight", "edge_type", "shift")},
    "force": FORCES,
}
_SHAPES = {"cell": (3, 3), "stress": (3, 3), "pbc": (3,), "dipole": (3,)}
_STRUCTURE = ("edge_index", "batch", "ptr", "num_nodes", "_num_nodes", _ORIGIN)


@dataclasses.dataclass(frozen=True)
class Origin:
    """Each graph carries what PyG has no place for, so that `from_pyg` need not be told."""

    keys: dict[str, Key]
    meta: Meta
    rows: dict[str, int]
    absent: frozenset[Key]
    # If a field points into the pairs, this checksum shows whether they are still the same.
    edges: int | None = None
    # If `edge_index` was made from the bonds: the bonds' attribute that each one of edges repeats.
    from_bonds: dict[str, str] | None = None


def to_pyg(x: Molecules | Sequence[Mapping[str, object]]) -> PygBatch:
    """Return molecules in any layout as a `torch_geometric.data.Batch`.

    Atomic numbers become `z`, positions `pos`, and pairs `edge_index`, whose rows are j and i.
    Other fields keep their names; those of further levels gain the level's, as in `bonds_order`.
    Without pairs, bond b is the edges 2b (i to j) and 2b + 1, with fields as in `edge_order`.
    Indices count within the batch, whatever level they point into, also after PyG rebatches.
    """
    pyg = _import_pyg()
    batch = pack(x).with_local_indices()
    if batch.size == 0:
        raise MolbatchError("PyG has no batch of no graphs. Skip empty batches before to_pyg.")
    if zeros := false_zeros(batch):
        name = show_key(zeros[0])
        warnings.warn(
            f"PyG has no absent values, so it sees 0 in {', '.join(map(show_key, zeros))} for the "
            f"molecules that lack them. For NaN there, cast first: batch[{name}] = "
            f"batch[{name}].float(). Or keep only the molecules of mb.present(batch, {name}).",
            MolbatchWarning,
            stacklevel=2,
        )
    keys = _attribute_names(batch)
    counts = {
        level: batch.counts(level).tolist() for level in dict.fromkeys(["atoms", *batch.offsets])
    }
    parts: dict[str, Any] = {}
    for name, key in keys.items():
        column = batch.fields[key]
        ones = [1] * batch.size if isinstance(column, Tensor) else None
        parts[name] = split_column(column, counts.get(key[0], ones))
        if key in batch.index_keys():  # PyG joins indices along their last dimension.
            # PyG shifts them in their own dtype, which may be too narrow for a batch.
            dtype = torch.long if batch.meta.index_level(key) != "atoms" else None
            parts[name] = [part.movedim(0, -1).to(dtype=dtype) for part in parts[name]]
    if _ENDS[0] in batch.fields and _ENDS[1] in batch.fields:
        edges = torch.stack([batch.column(key).long() for key in _ENDS])
        parts["edge_index"] = edges.split(counts["pairs"], 1)
    from_bonds = None
    if "pairs" not in counts and BOND_I in batch.fields and BOND_J in batch.fields:
        edges = _both_ways(batch.column(BOND_I), batch.column(BOND_J))
        doubled = [2 * count for count in counts["bonds"]]
        parts["edge_index"], from_bonds = edges.split(doubled, 1), _edge_names(batch, keys)
        twice = torch.arange(edges.shape[1], device=edges.device) // 2
        for name, source in from_bonds.items():
            parts[name] = split_column(take_rows(batch.fields[keys[source]], twice), doubled)
    held = {key: mask.tolist() for key, mask in batch.presence.items()}
    # PyG code may move atoms or drop edges, after which the pairs are complete to no cutoff.
    meta = dataclasses.replace(batch.meta, cutoff=None)
    graphs, graph_class = [], pyg.Data
    if meta.row_indices:
        from molbatch.data.pyg_graph import Graph as graph_class  # It imports PyG.
    followed = "edge_index" in parts and "pairs" in meta.targets_of(batch.fields)
    for n in range(batch.size):
        rows = {level: each[n] for level, each in counts.items()}
        absent = frozenset(key for key in held if not held[key][n])
        checksum = _checksum(parts["edge_index"][n]) if followed else None
        origin = Origin(keys, meta, rows, absent, checksum, from_bonds)
        own = {name: part[n] for name, part in parts.items()}
        graphs.append(graph_class(**own, **{_ORIGIN: origin}, num_nodes=rows["atoms"]))
    return pyg.Batch.from_data_list(graphs)


def from_pyg(
    data: PygData | Iterable[PygData], *, per_atom: Iterable[str] = (), per_pair: Iterable[str] = ()
) -> Batch:
    """Return a PyG `Batch`, a `Data`, or a list or dataset of them, as a packed batch.

    `z`, `pos`, `x` and `force` or `forces` are per atom; `edge_index`, `edge_attr`, `edge_weight`,
    `edge_type` and `shift` are per pair. Any other attribute is per molecule unless it is named in
    `per_atom` or `per_pair`, or came from `to_pyg`.
    """
    pyg = _import_pyg()
    named: dict[str, Key] = {
        name: (level, name)
        for level, names in (("atoms", per_atom), ("pairs", per_pair))
        for name in ([names] if isinstance(names, str) else names)
    }
    if isinstance(data, pyg.Data):
        graphs = data if isinstance(data, pyg.Batch) else pyg.Batch.from_data_list([data])
        return _from_graphs(graphs, named)
    items = list(data) if isinstance(data, list | tuple | pyg.Dataset) else [data]
    for item in items:
        if not isinstance(item, pyg.Data):
            raise MolbatchError(f"from_pyg takes PyG's Data or Batch, not a {type(item).__name__}.")
    parts = [from_pyg(item, per_atom=per_atom, per_pair=per_pair) for item in items]
    return join(parts) if parts else pack([])


def _from_graphs(graphs: PygBatch, named: dict[str, Key]) -> Batch:
    values = graphs.to_dict()
    for name in named.keys() - values.keys():
        raise MolbatchError(f"The graphs have no attribute {name!r}; they have {list(values)}.")
    origins: list[Origin] = values.get(_ORIGIN, [])
    keys = {**_KEYS, **{n: k for origin in origins for n, k in origin.keys.items()}, **named}
    meta = merge_meta(origin.meta for origin in origins)
    size, offsets = graphs.num_graphs, {"atoms": graphs.ptr}
    fields: dict[Key, Column] = {}
    order = None
    if origins and origins[0].from_bonds is not None:
        _drop_bond_edges(values, keys, origins[0].from_bonds)
    if "edge_index" in values:
        j, (i, order) = values["edge_index"][0], values["edge_index"][1].sort(stable=True)
        fields[PAIR_I], fields[PAIR_J] = i, j[order]
        offsets["pairs"] = torch.searchsorted(i, graphs.ptr)
    for level in origins[0].rows if origins else ():
        counts = torch.tensor([origin.rows[level] for origin in origins], device=graphs.ptr.device)
        offsets.setdefault(level, offsets_of(counts))
    for name, value in values.items():
        if name in _STRUCTURE:
            continue
        key = keys.get(name, (name,))
        if key in fields:
            raise MolbatchError(f"Two attributes would both be {show_key(key)}. Remove {name!r}.")
        if key[0] in offsets or key[0] == "pairs":
            rows = int(offsets[key[0]][-1]) if key[0] in offsets else 0
            column = _level_column(name, value, key[0], rows, meta.is_index(key))
            fields[key] = (
                take_rows(column, order) if key[0] == "pairs" and order is not None else column
            )
        else:
            fields[key] = _molecule_column(name, value, size, from_molbatch=name in keys)
    presence = {
        key: torch.tensor(
            [key not in origin.absent for origin in origins], device=graphs.ptr.device
        )
        for key in {key for origin in origins for key in origin.absent}
        if key in fields or (len(key) == 1 and key[0] in offsets)
    }
    batch = Batch(size, fields, offsets, presence, meta)
    if order is not None:
        _follow_sorted_pairs(batch, values["edge_index"], order, origins)
    check_values(batch.with_local_indices())
    return _blank_absent(batch)


def _both_ways(i: Tensor, j: Tensor) -> Tensor:
    """Return the [2, 2m] edges of m bonds: each from i to j, and then from j to i."""
    ends = torch.stack([i, j], 1).long()
    return torch.stack([ends.flatten(), ends.flip(1).flatten()])


def _edge_names(batch: Batch, keys: dict[str, Key]) -> dict[str, str]:
    """Return a free name for the edges' copy of each attribute of bonds, other than indices."""
    names: dict[str, str] = {}
    for source, key in keys.items():
        if key[0] == "bonds" and not batch.meta.is_index(key):
            name = "edge" + source.removeprefix("bonds")
            while name in keys or name in names:
                name += "_"
            names[name] = source
    return names


def _drop_bond_edges(values: dict[str, Any], keys: dict[str, Key], copies: dict[str, str]) -> None:
    """Remove what only repeats the bonds. Edges that PyG code changed or added to stay as pairs."""
    for name, source in copies.items():
        copy, original = values.pop(name, None), values.get(source)
        if isinstance(copy, Tensor) and isinstance(original, Tensor):
            twice = original.repeat_interleave(2, 0).to(copy.dtype)
            if twice.shape != copy.shape or not ((twice == copy) | twice.isnan()).all():
                warnings.warn(
                    f"The graphs' {name!r} is left out, though it differs from {source!r}, which "
                    "from_pyg reads. To keep it, give it another name and list that in per_pair=.",
                    MolbatchWarning,
                    stacklevel=4,
                )
    held = {keys.get(name, (name,)): value for name, value in values.items()}
    if "edge_index" not in values or BOND_I not in held or BOND_J not in held:
        return
    unchanged = torch.equal(values["edge_index"], _both_ways(held[BOND_I], held[BOND_J]))
    if unchanged and not any(key[0] == "pairs" for key in held):
        del values["edge_index"]


def _checksum(edges: Tensor) -> int:
    return zlib.crc32(edges.long().numpy(force=True).tobytes())


def _follow_sorted_pairs(batch: Batch, edges: Tensor, order: Tensor, origins: list[Origin]) -> None:
    """Renumber the indices into the pairs, which are PyG's [2, P] `edges` in this [P] order."""
    keys = [key for key in batch.index_keys() if batch.meta.index_level(key) == "pairs"]
    if not keys:
        return
    pieces = zip(
        origins,
        edges.split(batch.counts("pairs").tolist(), 1),
        batch.offsets["atoms"],
        strict=False,
    )
    if any(origin.edges not in (None, _checksum(own - first)) for origin, own, first in pieces):
        raise MolbatchError(
            f"edge_index has changed since to_pyg, so {show_key(keys[0])} no longer points at the "
            "right pairs. Delete that attribute, or change the pairs with mb.select before to_pyg."
        )
    # An absent index may lie just past the last pair.
    new_rows = torch.cat([order.argsort(), order.new_tensor([len(order)])])
    for key in keys:
        old = batch.column(key)
        held = along_rows(batch.present_rows(key), old)
        batch.fields[key] = torch.where(held, new_rows[old.long()].to(old.dtype), old)


def _blank_absent(batch: Batch) -> Batch:
    """Put the blanks back in absent entries, which PyG code may have cast or computed with."""
    for key in batch.presence.keys() & batch.fields.keys() - set(batch.index_keys()):
        column = batch.fields[key]
        if isinstance(column, Tensor):
            written = any_by_molecule(batch, key, (column != 0) & ~column.isnan())
            if (written & ~batch.present(key)).any():
                warnings.warn(
                    f"Some graphs have values for {show_key(key)}, which their molecules lacked in "
                    "to_pyg. Those stay absent. To fill them in, assign the field in molbatch.",
                    MolbatchWarning,
                    stacklevel=4,
                )
            held = along_rows(batch.present_rows(key), column)
            batch.fields[key] = torch.where(held, column, blank_rows(key, column, 1))
    return batch


def _level_column(name: str, value: Any, level: str, rows: int, is_index: bool) -> Column:
    if isinstance(value, Tensor):
        column: Column = value.movedim(-1, 0) if is_index or _is_shifted_by_pyg(name) else value
    else:
        flat = [row for graph in value for row in graph]
        numbers = as_value(flat)
        column = numbers if isinstance(numbers, Tensor) and flat else text_column(flat)
    if len(column) != rows:
        raise MolbatchError(
            f"The attribute {name!r} has {len(column)} rows, but the graphs have {rows} {level}. "
            "Give it one for each, or rename it."
        )
    return column


def _molecule_column(name: str, value: Any, size: int, from_molbatch: bool) -> Column:
    column = as_value(value)
    if not isinstance(column, Tensor):
        column = text_column(value if isinstance(value, list | tuple) else [value] * size)
    elif name in _SHAPES and not from_molbatch:
        shape = torch.Size([size, *_SHAPES[name]])
        column = column.reshape(shape) if column.numel() == shape.numel() else column
    if column.shape[:1] != (size,):
        raise MolbatchError(
            f"The attribute {name!r} has shape {list(column.shape)} for {size} graphs. Name it in "
            "per_atom= or per_pair=, or give it a first dimension of 1 in each graph."
        )
    return column


def _is_shifted_by_pyg(name: str) -> bool:
    """Return whether PyG, going by the name, shifts an attribute when it joins graphs."""
    return "index" in name or "batch" in name or name == "face"


def _attribute_names(batch: Batch) -> dict[str, Key]:
    """Return each field's key under a distinct name that PyG will join in the right way."""
    keys: dict[str, Key] = {}
    has_edges = all(key in batch.fields for key in _ENDS)
    for key in batch.fields:
        if has_edges and key in _ENDS:
            continue
        name = _NAMES.get(key, "_".join(key[1:] if key[0] in ("atoms", "pairs") else key))
        if key not in _NAMES and (name in keys or (name,) in batch.fields) and len(key) > 1:
            name = "_".join(key)
        name = name.replace("index", "idx").replace("batch", "group").lstrip("_")
        name += "_index" if key in batch.index_keys() else ""
        taken = {*keys, *_STRUCTURE, "face", *(v for k, v in _NAMES.items() if k != key)}
        while name in taken:
            name += "_"
        keys[name] = key
    return keys


def _import_pyg() -> ModuleType:
    try:
        from torch_geometric import data  # It is optional.
    except ImportError as error:
        raise MolbatchError("This needs PyG: pip install torch-geometric.") from error
    return data


def molecule_table(batch: Batch) -> pandas.DataFrame:
    """Return a table of a batch that has only per-molecule fields, with each level's counts."""
    names = column_names(Schema.of(batch))
    columns = dict(batch.fields)
    columns.update({(level,): batch.counts(level) for level in batch.offsets})
    return _import_pandas().DataFrame(
        {names[key]: _series(column, batch.presence.get(key)) for key, column in columns.items()},
        index=range(batch.size),
    )


def level_table(batch: Batch, level: str) -> pandas.DataFrame:
    """Return a table of a level's rows, with a column for each component and local indices."""
    ids, local = batch.batch_ids(level), batch.with_local_indices()
    rows = torch.arange(len(ids)) - batch.offsets[level][ids]
    places = entry_atoms(batch) if batch.meta.is_square(level) else [rows]
    numbers = zip(("molecule", "row", "column"), (ids, *places), strict=False)
    columns = [(name, False, values.numpy()) for name, values in numbers]
    for key in keys_under(batch.fields, [(level,)]):
        column, held = local.fields[key], batch.present_rows(key) if key in batch.presence else None
        for place in np.ndindex(*column.shape[1:]):
            name = "_".join([".".join(key[1:]), *map(str, place)])
            columns.append((name, not place, _series(column[:, *place], held)))
    # A field keeps its own name, and a name that is made up here gives way.
    reserved = {name for name, is_field, _ in columns if is_field}
    table: dict[str, Any] = {}
    for name, is_field, values in columns:
        while name in table or (name in reserved and not is_field):
            name += "_"
        table[name] = values
    return _import_pandas().DataFrame(table)


def _series(column: Column, held: Tensor | None) -> Any:
    """Return a column as pandas takes it, with NA where the mask `held` is false."""
    if isinstance(column, Tensor):
        values = (column.float() if column.dtype == torch.bfloat16 else column).numpy()
    else:
        values = column
    if values.ndim > 1:
        values = text_column(list(values))
    elif held is not None and values.dtype.kind in "iub":
        values = _import_pandas().array(values)  # A nullable dtype: an absent integer is not 0.
    if held is not None:
        values[~held.numpy()] = np.nan if values.dtype.kind in "fc" else None
    return values


def _import_pandas() -> ModuleType:
    try:
        import pandas  # It is optional.
    except ImportError as error:
        raise MolbatchError("to_pandas needs pandas: pip install pandas.") from error
    return pandas


def collate(items: Molecules | Sequence[Molecules | Mapping[str, object]]) -> Batch:
    """Return molecules as a packed batch. This is the `collate_fn` for torch's `DataLoader`."""
    if isinstance(items, list | tuple) and any(isinstance(item, Batch) for item in items):
        items = join([pack(item) for item in items])
    batch = pack(items)
    return batch if get_worker_info() is None else for_other_process(batch)


def for_other_process(batch: Batch) -> Batch:
    """Return a batch on the CPU in a form that is pickled as plain bytes."""
    return _WorkerBatch(batch.size, batch.fields, batch.offsets, batch.presence, batch.meta)


class _WorkerBatch(Batch):
    """This batch leaves its process as plain bytes, and arrives as a `Batch`.

    torch would send each tensor as shared memory, which is slow for small ones and holds a file
    handle for as long as the tensor is kept.
    """

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        groups = (self.fields, self.offsets, self.presence)
        sent = [{key: _as_bytes(value) for key, value in group.items()} for group in groups]
        return _rebuild_batch, (self.size, sent, self.meta)


class _Bytes(NamedTuple):
    content: np.ndarray
    dtype: torch.dtype
    shape: tuple[int, ...]


def _as_bytes(column: Column) -> _Bytes | np.ndarray:
    if not isinstance(column, Tensor):
        return column
    flat = column.detach().flatten().clone(memory_format=torch.contiguous_format)
    return _Bytes(flat.view(torch.uint8).numpy(), column.dtype, tuple(column.shape))


def _from_bytes(sent: _Bytes | np.ndarray) -> Any:
    if not isinstance(sent, _Bytes):
        return sent
    column = torch.empty(sent.shape, dtype=sent.dtype)
    column.view(-1).view(torch.uint8).numpy()[:] = sent.content
    return column


def _rebuild_batch(size: int, sent: list[dict[Any, Any]], meta: Meta) -> Batch:
    fields, offsets, presence = ({k: _from_bytes(v) for k, v in group.items()} for group in sent)
    return Batch(size, fields, offsets, presence, meta)
