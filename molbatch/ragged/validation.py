"""Checks on values that would otherwise turn into plausible wrong numbers."""

from __future__ import annotations

import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged.batch import Batch
from molbatch.ragged.columns import Column, along_rows, is_integer
from molbatch.ragged.meta import show_key

_CAST_ADVICE = (
    "TensorDict.to(dtype) casts every field; mb.to(x, dtype=...) casts only those that may be."
)


def require_integers(key: Key, column: Column) -> None:
    if not is_integer(column):
        raise MolbatchError(
            f"The field {show_key(key)} must hold integers, not {column.dtype}. {_CAST_ADVICE}"
        )


def require_mask(key: Key, column: Column) -> None:
    if column.dtype != torch.bool:
        raise MolbatchError(
            f"The mask {show_key(key)} must be boolean, not {column.dtype}. {_CAST_ADVICE}"
        )


def check_values(local: Batch) -> None:
    """Refuse float atomic numbers, masks and indices, and indices that leave their molecule.

    Args:
        local: A batch whose atom indices still count within each molecule.
    """
    if ("atoms", "numbers") in local.fields:
        require_integers(("atoms", "numbers"), local.fields["atoms", "numbers"])
    for key, held in local.presence.items():
        require_mask(key, held)
    for key in local.index_keys():
        require_integers(key, local.fields[key])
        if "atoms" not in local.offsets:
            raise MolbatchError(
                f"The field {show_key(key)} holds atom indices, but there is no level 'atoms'. "
                "Name the per-atom fields with mb.stack(..., per_atom=[...])."
            )
        _check_range(local, key, local.column(key).long())


def _check_range(local: Batch, key: Key, indices: Tensor) -> None:
    if indices.is_meta:
        return
    ids, atoms = local.batch_ids(key[0]), local.counts("atoms")
    outside = (indices < 0) | (indices >= along_rows(atoms[ids], indices))
    if key in local.presence:
        outside &= along_rows(local.presence[key][ids], indices)
    if outside.any():
        where = tuple(outside.nonzero()[0])
        molecule = int(ids[where[0]])
        raise MolbatchError(
            f"The field {show_key(key)} of molecule {molecule} points at its atom "
            f"{int(indices[where])}, but it has {int(atoms[molecule])} atoms. Atom indices count "
            "from 0, and cannot leave their molecule."
        )
