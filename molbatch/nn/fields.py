"""The further fields and levels that an architecture asks for in `requires`."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NoReturn

import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.geometry.structures import structure_error
from molbatch.geometry.triplets import TRIPLETS, triplets
from molbatch.keys import BOND_I, BOND_J, CELL, DEFAULT_STATE, FILLER, PAIR_I, PAIR_J, PBC, Key
from molbatch.ragged import Batch, Column, KeyLike, as_keys, offsets_of, show_key
from molbatch.ragged.columns import is_inexact, take_rows
from molbatch.ragged.meta import keys_under
from molbatch.ragged.padded import choose_widths, to_padded

BONDS: Key = ("bonds",)
REVERSE: Key = ("bonds", "reverse")


class Fields(dict[str | Key, Tensor]):
    """Plain tensors under the keys that users type, such as "field" and ("bonds", "i").

    Attributes:
        axes: The names of each tensor's leading axes: "B", or the level whose rows they count.
        faults: Why a field of a required level is not here, for those that some molecule lacks.
    """

    def __init__(self) -> None:
        self.axes: dict[str | Key, tuple[str, ...]] = {}
        self.faults: dict[Key, MolbatchError] = {}

    def __missing__(self, key: KeyLike) -> NoReturn:
        (path,) = as_keys([key])
        raise self.faults.get(path) or MolbatchError(
            f"The architecture reads {show_key(path)}, which is not among its fields: "
            f"{', '.join(map(repr, self))}. Name it in `requires`, and check that the data has it."
        )

    def with_tensors(self, tensors: Iterable[Tensor]) -> Fields:
        """Return the same keys with these tensors in order."""
        fields = Fields()
        fields.update(zip(self, tensors, strict=True))
        fields.axes, fields.faults = self.axes, self.faults
        return fields


def check_requires(requires: object, name: str) -> list[Key]:
    """Return the keys that the architecture of this name lists in `requires`."""
    entries = [requires] if isinstance(requires, str) else requires
    if not isinstance(entries, list | tuple) or not all(
        isinstance(entry, str | list | tuple) and entry and all(isinstance(p, str) for p in entry)
        for entry in entries
    ):
        raise MolbatchError(
            f"{name}.requires must list levels and fields, as in ['bonds', ('atoms', 'charges'), "
            f"'field'], not {requires!r}."
        )
    keys = as_keys(entries)
    for key in keys:
        if len(key) == 1 and key[0].startswith(("atoms.", "bonds.")):
            raise MolbatchError(
                f"In {name}.requires, write {key[0]!r} as {(*key[0].split('.', 1),)}."
            )
        if key[0] == "pairs" or key == CELL:
            raise MolbatchError(
                f"{name} cannot require {show_key(key)}. A model finds its own pairs, and forces "
                "and stress follow only its inputs. Use inputs.i, inputs.j and inputs.vectors."
            )
    return keys


def stored_keys(required: Iterable[Key]) -> list[Key]:
    """Return the fields and levels of the data that these requirements read."""
    keys = [key for key in required if key[0] != TRIPLETS and key != REVERSE]
    return keys + ([BOND_I, BOND_J] if any(key[0] == "bonds" for key in required) else [])


def require_held(batch: Batch, keys: Iterable[Key], real: Tensor | None = None) -> None:
    """Refuse a batch in which some real molecule lacks one of these fields or levels."""
    for key in keys:
        if fault := _find_fault(batch, key, real):
            raise fault


def select_fields(
    batch: Batch, keys: list[Key], real: Tensor | None, dtype: torch.dtype
) -> tuple[Batch, dict[Key, MolbatchError]]:
    """Return the fields under these keys, with floats in `dtype` and zeros for filler molecules.

    A field that is only part of a required level is left out if it is faulty, and its fault is
    returned. It is an error once the architecture reads it.
    """
    require_held(batch, keys, real)
    named = batch.only(keys)
    indices = [key for key in batch.index_keys() if key[0] in named.offsets.keys() - {"atoms"}]
    part, faults, columns = batch.only([*keys, *indices]), {}, dict[Key, Column]()
    for key, column in part.fields.items():
        if key not in keys and (fault := _find_fault(batch, key, real)):
            faults[key] = fault
        elif isinstance(column, Tensor):
            if key in part.presence:
                column = part.column_or(key, column.new_zeros(()))
            columns[key] = column.to(dtype) if column.is_floating_point() else column
            if key in indices:
                columns[key] = column.long()
    return Batch(part.size, columns, part.offsets, meta=part.meta), faults


def _find_fault(batch: Batch, key: Key, real: Tensor | None) -> MolbatchError | None:
    """Return the error for the first real molecule that lacks a key or has no number in it."""
    if not batch.size:
        return None
    column, level = batch.fields.get(key), batch.level_of(key)
    if column is not None and not isinstance(column, Tensor):
        return MolbatchError(f"The model needs numbers in {show_key(key)}, which holds text.")
    wrong, fault = None, f"has no {show_key(key)}"
    if column is None or key in batch.presence:
        wrong = ~batch.present(key)
        if level and len(key) > 1 and (column is not None or keys_under(batch.fields, [key])):
            # A molecule without a level's rows, such as a lone ion, has no values to lack.
            wrong = wrong & ((batch.counts(level) > 0) | ~batch.present(level))
        wrong = wrong if real is None else wrong & real
    if (
        column is not None
        and column.is_floating_point()
        and not (wrong is not None and wrong.any())
    ):
        rows = (~column.isfinite()).unsqueeze(-1).flatten(1).any(1) & batch.present_rows(key)
        wrong = (
            torch.bincount(batch.batch_ids(level)[rows], minlength=batch.size) if level else rows
        )
        fault = f"has a value that is not finite in {show_key(key)}"
    if wrong is None or not wrong.any():
        return None
    return structure_error(
        batch,
        int(wrong.nonzero()[0, 0]),
        f"{fault}, which the model requires. Set it, or leave the structure out.",
    )


def show_gaps(batch: Batch, always: Collection[Key] = ()) -> Batch:
    """Return the batch with NaN where whole numbers are absent, since a 0 would pass for a value.

    Such fields become float64, as do those in `always`. Charge and multiplicity get their defaults.
    """
    fields, presence = {}, dict(batch.presence)
    for key in {*presence, *always} - {PBC, *batch.index_keys()}:
        column = batch.fields.get(key)
        if isinstance(column, Tensor) and key in DEFAULT_STATE:
            fields[key] = batch.column_or(key, column.new_full((), DEFAULT_STATE[key]))
            presence.pop(key, None)
        elif isinstance(column, Tensor) and not is_inexact(column):
            nan = column.new_full((), torch.nan, dtype=torch.float64)
            if key in always or not batch.present_rows(key).all():
                fields[key] = batch.column_or(key, nan)
    return batch.with_fields(fields, presence=presence)


def direct_bonds(batch: Batch) -> Batch:
    """Return the batch with each bond in both directions, sorted by "i" and then by "j".

    A reversed bond has the fields of the stored one, and "reverse" is the row of the other
    direction. Bonds that are stored both ways already stay as they are.
    """
    i, j, atoms = batch.column(BOND_I), batch.column(BOND_J), batch.rows()
    forward, backward = i * atoms + j, j * atoms + i
    lacking = (~torch.isin(backward, forward)).nonzero().squeeze(1)
    codes, order = torch.cat([forward, backward[lacking]]).sort(stable=True)
    rows = torch.cat([torch.arange(len(i), device=i.device), lacking])[order]
    fields = {key: take_rows(batch.fields[key], rows) for key in keys_under(batch.fields, [BONDS])}
    i, j = torch.cat([i, j[lacking]])[order], torch.cat([j, i[lacking]])[order]
    fields |= {BOND_I: i, BOND_J: j, REVERSE: torch.searchsorted(codes, j * atoms + i)}
    for key, level in batch.meta.row_indices:
        if level == "bonds" and key in batch.fields and key != REVERSE:
            column = fields.get(key, batch.fields[key])
            fields[key] = order.argsort()[column]
    offsets = torch.searchsorted(i, batch.level_offsets("atoms"))
    meta = batch.meta.declare_index(REVERSE, "bonds")
    return batch.with_fields(fields, offsets={"bonds": offsets}, meta=meta)


def add_triplets(batch: Batch, i: Tensor, j: Tensor, real: Tensor | None, level: str) -> Batch:
    """Return the batch with the triplets of [P] sorted pairs, which are the rows of `level`."""
    counts = torch.bincount(batch.batch_ids()[i], minlength=batch.size)
    filler = {} if real is None else {FILLER: ~real}
    fields: dict[Key, Column] = {PAIR_I: i, PAIR_J: j, **filler}
    offsets = {"atoms": batch.level_offsets("atoms"), "pairs": offsets_of(counts)}
    found = triplets(Batch(batch.size, fields, offsets))
    meta = batch.meta.declare_index((TRIPLETS, "ij"), level).declare_index((TRIPLETS, "ik"), level)
    return batch.with_fields(
        {key: found.fields[key] for key in keys_under(found.fields, [(TRIPLETS,)])},
        offsets={TRIPLETS: found.offsets[TRIPLETS], level: offsets["pairs"]},
        meta=meta,
    )


def pack_fields(batch: Batch) -> Fields:
    """Return a batch's columns, and the molecule of each row of a level as its "batch"."""
    fields = Fields()
    levels = {key[0] for key in batch.fields if key[0] in batch.offsets}
    ids = {(level, "batch"): batch.batch_ids(level) for level in sorted(levels)}
    for key, tensor in ({key: batch.column(key) for key in batch.fields} | ids).items():
        _put(fields, key, tensor, (batch.level_of(key) or "B",))
    return fields


def pad_fields(batch: Batch, atoms: int, spare: int = 0) -> Fields:
    """Return a batch's columns padded with zeros, and each level's "mask".

    Args:
        atoms: The width N of the atoms.
        spare: How much wider than needed the other levels are, which are at least 1 wide.
    """
    widths = {
        level: atoms if level == "atoms" or batch.meta.is_square(level) else max(width, 1) + spare
        for level, width in choose_widths(batch, {}, 1).items()
    }
    padded, fields = to_padded(batch, widths), Fields()
    levels = {key[0] for key in batch.fields if key[0] in batch.offsets}
    for key in (*batch.fields, *((level, "mask") for level in sorted(levels))):
        level = batch.level_of(key)
        rows = ("N", "N") if batch.meta.is_square(level) else ("N" if level == "atoms" else level,)
        _put(fields, key, padded[key], ("B", *filter(None, rows)))
    return fields


def _put(fields: Fields, key: Key, tensor: Tensor, axes: tuple[str, ...]) -> None:
    typed = key[0] if len(key) == 1 else key
    fields[typed], fields.axes[typed] = tensor, axes
