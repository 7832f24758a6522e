"""From a batch to atoms for a calculator, and from their outcomes to a labelled batch."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import BaseCalculator, InputError

from molbatch.data.labelling.calculation import Outcome, label_shapes
from molbatch.data.labelling.mmff import MMFF, TOPOLOGY, settle_topology
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.geometry.structures import find_real
from molbatch.io.rdkit import graph_to_mol
from molbatch.io.records import BadRecord, Record, split_records
from molbatch.io.repair import MARKS, describe_mark, has_mark
from molbatch.keys import (
    BOND_I,
    CELL,
    CHARGE,
    DEFAULT_STATE,
    DIPOLE,
    ENERGY,
    FORCES,
    NUMBERS,
    PBC,
    POSITIONS,
    STRESS,
    UNITS,
    Key,
)
from molbatch.ragged import Batch, Column, Meta, missing_field, text_column

ERROR: Key = ("error",)
FREE_ENERGY: Key = ("free_energy",)
LABEL_KEYS = (ENERGY, FORCES, STRESS, DIPOLE, FREE_ENERGY)
_UNITS = {**UNITS, FREE_ENERGY: UNITS[ENERGY]}
_INITIAL_CHARGES: Key = ("atoms", "initial_charges")


def to_structures(batch: Batch, calculator: BaseCalculator) -> Iterator[Atoms | str]:
    """Yield each structure as atoms without labels or constraints, or else why it has none."""
    for key in (NUMBERS, POSITIONS) if batch.size else ():
        if key not in batch.fields:
            raise missing_field(key, batch.fields)
    if (real := find_real(batch)) is not None and not real.all():
        raise MolbatchError("The batch has filler molecules. Select the real ones first.")
    marks = {mark: has_mark(batch, mark).tolist() for mark in MARKS}
    levels = [level for level in batch.offsets if level not in ("atoms", "bonds")]
    for n, record in enumerate(split_records(batch.without([*levels, *LABEL_KEYS]))):
        try:
            if found := [mark for mark in marks if marks[mark][n]]:
                raise InputError(f"it {describe_mark(found[0])}")
            atoms = _to_atoms(record)
            if isinstance(calculator, MMFF):
                has_orders = BOND_I in record.fields and ("bonds", "order") in record.fields
                molecule = graph_to_mol(record.fields)
                atoms.info[TOPOLOGY] = settle_topology(atoms, molecule, has_orders)
        except (InputError, BadRecord) as error:
            yield f"{str(error).rstrip('.')}."
        else:
            yield atoms


def to_labels(batch: Batch, outcomes: Sequence[Outcome], forces: bool = True) -> Batch:
    """Return the labels of a batch's structures alone, with "error" if any has failed.

    Forces have the dtype of the positions, and all else is float64.
    """
    fields: dict[Key, Column] = {}
    presence, device, counts = {}, batch.device, batch.counts().tolist()
    for key in LABEL_KEYS:
        found = [outcome.labels.get(key[-1]) for outcome in outcomes]
        held = [values is not None for values in found]
        if any(held) or key == ENERGY or (key == FORCES and forces):
            shape = label_shapes(-1)[key[-1]][key == FORCES :]
            rows = [
                np.full((count if key == FORCES else 1, *shape), np.nan)
                if values is None
                else np.reshape(values, (-1, *shape))
                for values, count in zip(found, counts, strict=True)
            ]
            dtype = batch.column(POSITIONS).dtype if key == FORCES and rows else torch.float64
            column = torch.from_numpy(np.concatenate([np.zeros((0, *shape)), *rows]))
            fields[key] = column.to(device, dtype if dtype.is_floating_point else torch.float64)
            if not all(held):
                presence[key] = torch.tensor(held, device=device)
    meta = Meta(units={key: _UNITS[key] for key in fields})
    if any(failed := [outcome.error is not None for outcome in outcomes]):
        fields[ERROR] = text_column([outcome.error for outcome in outcomes])
        presence[ERROR] = torch.tensor(failed, device=device)
    return Batch(batch.size, fields, {"atoms": batch.level_offsets("atoms")}, presence, meta)


def warn_once(outcomes: Iterable[Outcome], warned: set[str]) -> None:
    """Give the warnings of some outcomes that are not in `warned` yet, and add them to it."""
    for notice in (notice for outcome in outcomes for notice in outcome.notices):
        if notice not in warned:
            warned.add(notice)
            warnings.warn(notice, MolbatchWarning, stacklevel=2)


def _to_atoms(record: Record) -> Atoms:
    fields = dict(record.fields)
    if POSITIONS not in fields or not len(fields[POSITIONS]):
        raise InputError("it has no positions")
    try:
        geometry = {key[-1]: fields.pop(key, None) for key in (NUMBERS, POSITIONS, CELL, PBC)}
        atoms = Atoms(**geometry)
        state = {key[0]: float(fields.pop(key).item()) for key in DEFAULT_STATE if key in fields}
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"its geometry, charge or multiplicity is malformed ({error})") from error
    if not np.isfinite(atoms.positions).all():
        raise InputError("its positions are not all finite")
    if CHARGE[0] not in state and abs(np.sum(fields.get(_INITIAL_CHARGES, 0))) > 0.5:
        del fields[_INITIAL_CHARGES]  # It is neutral, as `warn_of_unread_state` says.
    for key, value in fields.items():
        if key[:-1] == ("atoms",):
            atoms.arrays[key[1]] = value.copy()
        elif len(key) == 1 and key != ("spin",):
            is_array = isinstance(value, np.ndarray)
            atoms.info[key[0]] = (
                (value.copy() if value.ndim else value.item()) if is_array else value
            )
    for name, value in state.items():
        # Programs want whole numbers, and a sum of partial charges is only nearly one.
        is_whole = np.isfinite(value) and abs(value - round(value)) < 1e-3
        atoms.info[name] = round(value) if is_whole else value
    return atoms
