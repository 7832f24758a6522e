"""Molecules in memory: stacking users' objects, and handing molecules back to ASE and RDKit."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, overload

import numpy as np
from ase import Atoms
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase

from molbatch import ragged
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.io.parsing import Spelled
from molbatch.io.records import BadRecord, Record, split_records
from molbatch.ragged import Batch, KeyLike, Molecules, layout_of, pack, unbind
from molbatch.ragged.meta import RESERVED_IN_LEVELS, STANDARD_LEVELS
from molbatch.ragged.molecule import as_molecule

if TYPE_CHECKING:
    from rdkit.Chem import Mol

    from molbatch.data.dataset import Dataset

Stackable: TypeAlias = "Molecules | Atoms | Mol | Mapping[str, object] | Iterable[object]"
"""What `mb.stack` takes: any layout, or one or many dicts, `ase.Atoms` or RDKit molecules."""

MoleculesLike: TypeAlias = "Stackable | Dataset"
# A plain TensorDict may be one molecule or many, so its type cannot tell the result.
_Many: TypeAlias = "Batch | LazyStackedTensorDict | Dataset | Sequence[object]"
_Foreign = TypeVar("_Foreign")

_CHUNK_MOLECULES = 4096


def stack(
    molecules: Stackable,
    dim: int = 0,
    *,
    out: LazyStackedTensorDict | None = None,
    per_atom: Iterable[KeyLike] = (),
    levels: Iterable[str] = (),
    indices: Iterable[KeyLike] | Mapping[Any, str] = (),
    matrices: Iterable[KeyLike] = (),
) -> LazyStackedTensorDict:
    """Stack molecules of any sizes into one lazy stack.

    Args:
        molecules: TensorDicts, dicts, `ase.Atoms` or RDKit molecules; equally long lists or stacks
            of them; or any layout. Atoms bring their `info`, `arrays`, constraints and the results
            that their calculator holds. RDKit molecules bring bonds and properties.
        dim: Where the new dimension goes, when stacking stacks.
        out: A lazy stack of the same batch size to fill.
        per_atom: Top-level fields that have a row for each atom, to move into "atoms".
        levels: Groups of fields that have rows of their own.
        indices: Fields of levels that hold atom indices, besides those named i, j, k and l. A
            mapping, such as `{("angles", "first"): "pairs"}`, names the level of each.
        matrices: Top-level [n, n, ...] fields with an entry for every two atoms, such as a Hessian,
            to move into "matrices".
    """
    if is_foreign(molecules):
        molecules = [molecules]
    converted = _convert_foreign(molecules, None)
    return ragged.stack(
        converted,
        dim,
        out=out,
        per_atom=per_atom,
        levels=levels,
        indices=indices,
        matrices=matrices,
    )


@overload
def to_ase(x: _Many) -> list[Atoms]: ...
@overload
def to_ase(x: MoleculesLike) -> Atoms | list[Atoms]: ...
def to_ase(x: MoleculesLike) -> Atoms | list[Atoms]:
    """Return a list of `ase.Atoms` for any layout or a dataset, or one for a single molecule.

    Labels become the results of a single-point calculator, and other fields `info` and `arrays`.
    """
    from molbatch.io.ase import to_atoms  # ASE's calculators and constraints are slow to import.

    return _convert_records(x, to_atoms)


@overload
def to_rdkit(x: _Many) -> list[Mol]: ...
@overload
def to_rdkit(x: MoleculesLike) -> Mol | list[Mol]: ...
def to_rdkit(x: MoleculesLike) -> Mol | list[Mol]:
    """Return a list of RDKit molecules for any layout or a dataset, or one for a single molecule.

    Other fields become properties. A molecule without the level "bonds" gets none; RDKit's
    `rdDetermineBonds` can work them out.
    """
    from molbatch.io.rdkit import to_mol  # RDKit is slow to import.

    return _convert_records(x, to_mol)


def is_foreign(item: object) -> bool:
    """Return whether something is an `ase.Atoms` or an RDKit molecule, without importing RDKit."""
    chem = sys.modules.get("rdkit.Chem")
    return isinstance(item, Atoms) or (chem is not None and isinstance(item, chem.Mol))


def as_chunks(x: MoleculesLike) -> Iterable[Batch]:
    """Return any layout, a dataset, or whatever `mb.stack` takes, as packed chunks in order."""
    if hasattr(x, "gather") and hasattr(x, "chunks"):  # Dataset lies in a layer above this one.
        return x.chunks(_CHUNK_MOLECULES)
    molecules = x if isinstance(x, Molecules) else stack(x)
    try:
        return [pack(molecules)]
    except MolbatchError:
        if layout_of(molecules) != "lazy":
            raise
        # Some field's shape varies, which only separate chunks can hold.
        return [pack(molecule) for molecule in unbind(molecules)]


def _convert_records(
    x: MoleculesLike, convert: Callable[[Record], _Foreign]
) -> _Foreign | list[_Foreign]:
    results: list[_Foreign] = []
    try:
        for batch in as_chunks(x):
            for record in split_records(batch):
                results.append(convert(record))
    except BadRecord as error:
        raise MolbatchError(f"Molecule {len(results)}: {error.args[0]}.") from error
    is_tree = isinstance(x, TensorDictBase | Mapping)
    return results[0] if is_foreign(x) or (is_tree and layout_of(x) == "molecule") else results


def _convert_foreign(item: Any, position: int | None) -> Any:
    """Replace the `ase.Atoms` and RDKit molecules in nested lists with tensordicts."""
    if type(item) is TensorDict:  # The usual item is spared the slower tests.
        return item
    if is_foreign(item):
        try:
            record = _foreign_to_record(item)
        except BadRecord as error:
            raise MolbatchError(f"Molecule {position}: {error.args[0]}.") from error
        return _record_to_molecule(record, position or 0)
    if item is None and position is not None:
        raise MolbatchError(
            f"Molecule {position} is None, which RDKit gives for a record that it cannot parse. "
            "Remove it, or use mb.read, which says what is wrong."
        )
    whole = isinstance(item, Batch | TensorDictBase | Mapping | str)
    if whole or not isinstance(item, Iterable if position is None else list | tuple):
        return item
    return [_convert_foreign(member, n) for n, member in enumerate(item)]


def _foreign_to_record(item: Atoms | Mol) -> Record:
    # Both modules are slow to import.
    if isinstance(item, Atoms):
        from molbatch.io.ase import from_users_atoms

        return from_users_atoms(item)
    from molbatch.io.rdkit import from_mol

    if item.GetNumConformers() > 1:
        _warn(
            "Only the first conformer of an RDKit molecule is taken. For all of them, stack "
            "[Chem.Mol(mol, confId=c.GetId()) for c in mol.GetConformers()]."
        )
    return from_mol(item)


def _record_to_molecule(record: Record, position: int) -> TensorDict:
    for name in RESERVED_IN_LEVELS:
        if ("atoms", name) in record.fields:
            record.fields["atoms", f"original_{name}"] = record.fields.pop(("atoms", name))
            _warn(f"Renamed {name!r} to 'original_{name}'.")
    atoms = record.counts["atoms"]
    for key, value in record.fields.items():
        if isinstance(value, Spelled):
            value = value.value
        elif isinstance(value, np.ndarray) and value.dtype.kind == "i":
            value = value.astype(np.int64)
        if record.meta.is_square(key[0]):
            value = value.reshape(atoms, atoms, *value.shape[1:])
        record.fields[key] = value
    meta = replace(record.meta, levels=frozenset(record.counts).difference(STANDARD_LEVELS))
    return as_molecule(_nest_fields(record), position, (), meta)


def _nest_fields(record: Record) -> dict[str, Any]:
    """Return a record's fields as the nested dict that `ragged.stack` takes."""
    tree: dict[str, Any] = {level: {} for level in record.counts}
    for key, value in record.fields.items():
        group = tree
        for name in key[:-1]:
            group = group.setdefault(name, {})
        if not isinstance(group, dict) or (len(key) == 1 and key[0] in record.counts):
            raise MolbatchError(f"{key[0]!r} is both a field and a level or group. Rename it.")
        group[key[-1]] = value
    return tree


def _warn(message: str) -> None:
    warnings.warn(message, MolbatchWarning, stacklevel=2)
