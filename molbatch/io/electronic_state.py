"""The one rule for a structure's charge and multiplicity, whether it is read or is an `ase.Atoms`.

The charge is the key that states it, or else the rounded sum of ASE's initial charges. The
multiplicity is the key that states it, or else "spin" if that is a whole number from 1 up. A spin
of 0, which fairchem writes where it has none, states nothing. Models read only the fields "charge"
and "multiplicity", and take a structure without them for a neutral singlet.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection
from typing import TypeVar

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.io.field_types import FieldTypes, rename_aside
from molbatch.io.report import ReadReport
from molbatch.keys import CHARGE, DEFAULT_STATE, MULTIPLICITY, NUMBERS, Key
from molbatch.options import spell_option
from molbatch.ragged import Batch, sum_by_molecule

CHARGE_NAMES = frozenset(["charge", "total_charge", "net_charge"])
MULTIPLICITY_NAMES = frozenset(["multiplicity", "spin_multiplicity", "mult"])
SPIN_NAMES = frozenset(["spin", "total_spin"])
_INITIAL_CHARGES: Key = ("atoms", "initial_charges")
_FORMAL_CHARGES: Key = ("atoms", "formal_charges")
_SMILES: Key = ("smiles",)
_ION = re.compile(r"(\++|-+)([0-9]{0,2})(?::[0-9]+)?\]")
_UNUSED_SPIN = (
    "Some structures have a {!r} that cannot be a multiplicity (2S + 1), so models take them for "
    "singlets. State it as 'multiplicity'."
)
_Numbers = TypeVar("_Numbers", np.ndarray, Tensor)


def is_multiplicity(spin: _Numbers) -> _Numbers:
    """Return whether each value of the key "spin" is a multiplicity."""
    return (spin >= 1) & (spin % 1 == 0)


def state_of_atoms(atoms: Atoms) -> dict[str, float]:
    """Return the charge and the multiplicity by name, or whichever of them the atoms give."""
    given = {name: atoms.info.get(name) for (name,) in DEFAULT_STATE} | _implied_state(atoms)
    try:
        return {name: float(value) for name, value in given.items() if value is not None}
    except (TypeError, ValueError):
        raise MolbatchError(
            f"The charge and multiplicity in atoms.info must be single numbers, not {given}."
        ) from None


def state_fields(atoms: Atoms) -> dict[Key, float]:
    """Return the fields that `mb.stack` must add for a model to see an ion or an open shell."""
    implied = _implied_state(atoms)
    return {(name,): value for name, value in implied.items() if value != DEFAULT_STATE[name,]}


def _implied_state(atoms: Atoms) -> dict[str, float]:
    """Return the charge and multiplicity that the atoms give other than under those two names."""

    def look_up(names: Collection[str]) -> float | None:
        keys = sorted(key for key in atoms.info if str(key).lower() in names)
        values = (np.asarray(atoms.info[key]) for key in keys)
        return next((x.item() for x in values if x.size == 1 and x.dtype.kind in "iuf"), None)

    charge, multiplicity = look_up(CHARGE_NAMES), look_up(MULTIPLICITY_NAMES)
    if charge is None and atoms.has("initial_charges"):
        charge = int(np.nan_to_num(atoms.get_initial_charges().sum()).round())
    if multiplicity is None and (spin := look_up(SPIN_NAMES)):
        if is_multiplicity(np.asarray(spin)):
            multiplicity = spin
        else:
            warnings.warn(_UNUSED_SPIN.format("spin"), MolbatchWarning, stacklevel=2)
    found = {"charge": charge, "multiplicity": multiplicity}
    return {k: v for k, v in found.items() if v is not None and atoms.info.get(k) is None}


def settle_charge(
    batch: Batch, chosen: str | None, customary: str | None, types: FieldTypes, report: ReadReport
) -> Batch:
    """Give molecules that are being read their "charge", and report what contradicts it.

    Args:
        batch: The molecules, under the file's own keys.
        chosen: The user's charge_key, which may also name per-atom charges to sum, or be "none".
        customary: A further key that gives the charge in this format.
        types: The fields of the whole source.
        report: Where the keys that were used are counted.
    """
    own = _total_charge(batch, _FORMAL_CHARGES)
    if chosen is None:
        stated = _keys_named(batch, {*CHARGE_NAMES, (customary or "charge").lower()})
        sources = [*sorted(stated, key=lambda key: key != CHARGE), _INITIAL_CHARGES]
    else:
        exact: list[Key] = [(chosen,), ("atoms", chosen)]
        sources = [key for key in exact if key in types.forms][:1]
        sources = sources or _keys_named(batch, [chosen.lower()])
        if CHARGE in batch.fields and CHARGE not in sources:
            column, held = batch.fields[CHARGE], batch.present(CHARGE)
            if own is None or not np.array_equal(column, own):
                aside = rename_aside(CHARGE, types, report)
                batch = batch.with_fields({aside: column}, presence={aside: held})
            batch = batch.without([CHARGE])
            sources.append(_FORMAL_CHARGES)
    first = sources[0][-1] if sources else "charge"
    for key in sources:
        if key == CHARGE or (charge := _total_charge(batch, key)) is None:
            continue
        # Initial charges of zero are ASE's blank, and contradict nothing.
        if key != _FORMAL_CHARGES:
            says = batch.present(key) & ((charge != 0) | (len(key) == 1))
            _report_clash(batch, first, charge, says, repr(key[-1]), report)
        batch = _fill(batch, CHARGE, key, charge, len(key) == 1 and key != _SMILES, report)
    if own is not None:
        held = batch.present(_FORMAL_CHARGES)
        _report_clash(batch, first, own, held, "the sum of their formal charges", report)
    elif chosen is None and _SMILES in batch.fields and not batch.present(CHARGE).all():
        in_smiles = _total_charge(batch, _SMILES)
        if in_smiles is not None and in_smiles[~batch.present(CHARGE)].any():
            report.caution(
                "Some structures have no charge, though their 'smiles' is that of an ion. To "
                'take the charge from it, give charge_key="smiles" (--charge-key smiles).'
            )
    return batch


def settle_multiplicity(batch: Batch, all_from_one: bool, report: ReadReport) -> Batch:
    """Give molecules that are being read their "multiplicity", once they have their charge.

    Unless every spin in the source is a whole number from one up (`all_from_one`), the source may
    count unpaired electrons instead. A spin must then also fit the number of electrons.
    """
    for key in (*_keys_named(batch, MULTIPLICITY_NAMES), *_keys_named(batch, SPIN_NAMES)):
        if key == MULTIPLICITY or (values := _numbers_of(batch, key)) is None:
            continue
        if all_from_one or key[0].lower() not in SPIN_NAMES:
            batch = _fill(batch, MULTIPLICITY, key, values, True, report)
            continue
        electrons = sum_by_molecule(batch, batch.column(NUMBERS))
        if (charge := _numbers_of(batch, CHARGE)) is not None:
            electrons = electrons - charge.where(batch.present(CHARGE), 0)
        fits = is_multiplicity(values) & ((electrons + values) % 2 == 1)
        if (batch.present(key) & ~fits & (values != 0) & ~batch.present(MULTIPLICITY)).any():
            report.caution(_UNUSED_SPIN.format(key[0]))
        batch = _fill(batch, MULTIPLICITY, key, values, False, report, fits)
    return batch


def warn_of_unread_state(batch: Batch) -> None:
    """Name a charge or spin that is given only as ASE keeps them, where no model looks."""
    hints = {}
    if (initial := _numbers_of(batch, _INITIAL_CHARGES)) is not None:
        total = sum_by_molecule(batch, initial.double())
        hints["charge", "the sum of ('atoms', 'initial_charges')", 0] = total.abs() > 0.5
    if (spin := _numbers_of(batch, ("spin",))) is not None:
        hints["multiplicity", "'spin'", 1] = (spin != 0) & (spin != 1) & batch.present("spin")
    for (name, source, default), differs in hints.items():
        if (differs & ~batch.present(name)).any():
            warnings.warn(
                f"Structures without the field {name!r} are computed with {name} {default}, "
                f"though {source} says otherwise for some. Set {name!r} to use it.",
                MolbatchWarning,
                stacklevel=4,
            )


def _keys_named(batch: Batch, names: Collection[str]) -> list[Key]:
    return sorted(key for key in batch.fields if len(key) == 1 and key[0].lower() in names)


def _numbers_of(batch: Batch, key: Key) -> Tensor | None:
    """Return a field that has one number an entry, or else None."""
    column = batch.fields.get(key)
    return column if isinstance(column, Tensor) and column.ndim == 1 else None


def _total_charge(batch: Batch, key: Key) -> Tensor | None:
    """Return the [B] charges that a field of totals, per-atom charges or SMILES gives, or None."""
    if key == _SMILES and isinstance(texts := batch.fields.get(key), np.ndarray):
        charges = {text: _charge_of_smiles(str(text)) for text in set(texts)}
        return torch.tensor([charges[text] for text in texts])
    values = _numbers_of(batch, key)
    if values is None or len(key) == 1:
        return values
    return sum_by_molecule(batch, values.double()).nan_to_num(0, 0, 0).round().long()


def _charge_of_smiles(smiles: str) -> int:
    return sum(int(signs[0] + (size or str(len(signs)))) for signs, size in _ION.findall(smiles))


def _fill(
    batch: Batch,
    target: Key,
    source: Key,
    values: Tensor,
    move: bool,
    report: ReadReport,
    usable: Tensor | bool = True,
) -> Batch:
    """Give [B] values to the molecules that hold the source and lack the target."""
    have = batch.present(target)
    fresh = batch.present(source) & ~have & usable
    old = _numbers_of(batch, target) if target in batch.fields else values
    if old is None or not fresh.any():
        return batch
    report.count_label(target[0], source[-1], int(fresh.sum()))
    for key, column, held in [
        (target, torch.where(fresh, values, old), have | fresh),
        *([(source, values, batch.present(source) & ~fresh)] if move else []),
    ]:
        column = column.where(held, torch.nan if column.is_floating_point() else 0)
        batch = batch.with_fields({key: column}, presence={key: held})
    return batch


def _report_clash(
    batch: Batch, name: str, other: Tensor, held: Tensor, what: str, report: ReadReport
) -> None:
    charge = _numbers_of(batch, CHARGE)
    if charge is not None and (held & batch.present(CHARGE) & ((charge - other).abs() > 0.1)).any():
        report.caution(
            f"In some structures {name!r} differs from {what}, and was taken as the charge. To "
            f'take another, give {spell_option("charge_key")}; with "none", a molecular graph '
            "keeps its own."
        )
