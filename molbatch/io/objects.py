"""Molecules from and to ASE and RDKit."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from ase import Atoms
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase

from molbatch import ragged
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.io.molecules import batches_of, nested, records_of
from molbatch.io.records import BadRecord, Record
from molbatch.io.values import Spelled
from molbatch.keys import POSITIONS
from molbatch.ragged import KeyLike
from molbatch.ragged.meta import RESERVED_IN_LEVELS
from molbatch.ragged.molecules import as_molecule


def stack(
    molecules: Any,
    dim: int = 0,
    *,
    out: LazyStackedTensorDict | None = None,
    per_atom: Iterable[KeyLike] = (),
    levels: Iterable[str] = (),
    indices: Iterable[KeyLike] = (),
) -> LazyStackedTensorDict:
    """Molecules of any sizes as one lazy stack.

    Args:
        molecules: TensorDicts, dicts, `ase.Atoms` or RDKit molecules; equally long lists or stacks
            of them; or any layout. Atoms bring their `info`, `arrays`, fixed atoms and the results
            that their calculator holds. RDKit molecules bring bonds and properties.
        dim: Where the new dimension goes, when stacking stacks.
        out: A lazy stack of the same batch size to fill.
        per_atom: Top-level fields that have a row for each atom, to move into "atoms".
        levels: Groups of fields that have rows of their own.
        indices: Fields of levels that hold atom indices, besides those named i, j, k and l.
    """
    if _is_foreign(molecules):
        molecules = [molecules]
    converted = _converted(molecules, None)
    return ragged.stack(converted, dim, out=out, per_atom=per_atom, levels=levels, indices=indices)


def to_ase(x: Any) -> Any:
    """A list of `ase.Atoms` from any layout, or one from a single molecule.

    Labels become the results of a single-point calculator, and other fields `info` and `arrays`.
    """
    from molbatch.io.ase import to_atoms

    def convert(record: Record) -> Atoms:
        if POSITIONS not in record.fields:
            raise BadRecord("it has no positions")
        return to_atoms(record)

    return _each(x, convert)


def to_rdkit(x: Any) -> Any:
    """A list of RDKit molecules from any layout, or one from a single molecule.

    Other fields become properties. A molecule without the level "bonds" gets none; RDKit's
    `rdDetermineBonds` can work them out.
    """
    from molbatch.io.rdkit import to_mol

    return _each(x, to_mol)


def _each(x: Any, convert: Callable[[Record], Any]) -> Any:
    results: list[Any] = []
    batches = x.chunks(1024) if is_dataset(x) else batches_of(x)
    try:
        for batch in batches:
            for record in records_of(batch):
                results.append(convert(record))
    except BadRecord as error:
        raise MolbatchError(f"Molecule {len(results)}: {error.args[0]}.") from error
    return results[0] if not is_dataset(x) and ragged.layout_of(x) == "molecule" else results


def is_dataset(x: Any) -> bool:
    return hasattr(x, "gather") and hasattr(x, "chunks")


def _is_foreign(item: Any) -> bool:
    chem = sys.modules.get("rdkit.Chem")
    return isinstance(item, Atoms) or (chem is not None and isinstance(item, chem.Mol))


def _converted(item: Any, position: int | None) -> Any:
    if _is_foreign(item):
        try:
            record = _of_atoms(item) if isinstance(item, Atoms) else _of_mol(item)
        except BadRecord as error:
            raise MolbatchError(f"Molecule {position}: {error.args[0]}.") from error
        return _as_molecule(record, position or 0)
    if item is None and position is not None:
        raise MolbatchError(
            f"Molecule {position} is None, which RDKit gives for a record that it cannot parse. "
            "Remove it, or use mb.read, which says what is wrong."
        )
    whole = isinstance(item, ragged.Batch | TensorDictBase | Mapping | str)
    if whole or not isinstance(item, Iterable if position is None else list | tuple):
        return item
    return [_converted(member, n) for n, member in enumerate(item)]


def _of_atoms(atoms: Atoms) -> Record:
    from molbatch.io.ase import from_atoms, full_stress

    record = from_atoms(atoms)
    for *_, name in record.fields:
        if name.startswith("calculator_") and name not in (*atoms.info, *atoms.arrays):
            raise BadRecord(
                f"its calculator and its info or arrays give different values of "
                f"{name.removeprefix('calculator_')!r}. Remove one"
            )
    if ("stress",) in record.fields:
        record.fields["stress",] = full_stress(record.fields["stress",])
        if not atoms.pbc.any():
            del record.fields["stress",]
            _warn("The stress of a structure that is not periodic is left out.")
    return record


def _of_mol(mol: Any) -> Record:
    from molbatch.io.rdkit import from_mol

    if mol.GetNumConformers() > 1:
        _warn(
            "Only the first conformer of an RDKit molecule is taken. For all of them, stack "
            "[Chem.Mol(mol, confId=c.GetId()) for c in mol.GetConformers()]."
        )
    return from_mol(mol)


def _as_molecule(record: Record, position: int) -> TensorDict:
    for name in RESERVED_IN_LEVELS:
        if ("atoms", name) in record.fields:
            record.fields["atoms", f"original_{name}"] = record.fields.pop(("atoms", name))
            _warn(f"Renamed {name!r} to 'original_{name}'.")
    for key, value in record.fields.items():
        if isinstance(value, Spelled):
            record.fields[key] = value.value
        elif isinstance(value, np.ndarray) and value.dtype.kind == "i":
            record.fields[key] = value.astype(np.int64)
    levels = frozenset(record.counts).difference(ragged.meta.STANDARD_LEVELS)
    return as_molecule(nested(record), position, (), ragged.Meta(levels, frozenset(record.indices)))


def _warn(message: str) -> None:
    warnings.warn(message, MolbatchWarning, stacklevel=2)
