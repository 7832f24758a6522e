"""From a file's own keys and units to molbatch's: labels found, units converted once."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.io import units
from molbatch.io.field_types import Schema, renamed
from molbatch.io.file_units import POWERS, UNIT_KEY, FileUnits
from molbatch.io.names import LABELS, SPIN_NAMES, USUAL, chosen_key, quantity_of
from molbatch.io.records import Dialect
from molbatch.io.report import Place, ReadReport
from molbatch.keys import NUMBERS, POSITIONS, Key
from molbatch.options import ReadOptions, spelled
from molbatch.ragged import Batch, join
from molbatch.ragged.columns import along_rows

_KEYS = {"energy": ("energy",), "forces": ("atoms", "forces"), "stress": ("stress",)}
_FIRST = (NUMBERS, POSITIONS, *_KEYS.values(), ("cell",), ("pbc",))
# Two keys for one label agree if they differ by no more than rounding: (absolute, relative).
_AGREEMENT = {"energy": (1e-6, 0.0), "forces": (1e-6, 1e-6), "stress": (1e-6, 1e-4)}


def standardised(
    batch: Batch,
    dialects: list[Dialect],
    place: Callable[[int], Place],
    schema: Schema,
    options: ReadOptions,
    report: ReadReport,
) -> Batch:
    """Raw molecules with standard keys and units. `place` names a molecule in messages."""
    unit_keys = [
        key
        for key, column in batch.fields.items()
        if len(key) == 1 and not isinstance(column, Tensor) and UNIT_KEY.fullmatch(key[0])
    ]
    groups: dict[tuple, list[int]] = {}
    texts = [batch.fields[key] for key in unit_keys]
    if not texts and dialects.count(dialects[0]) == batch.size:
        groups[0,] = list(range(batch.size))
    else:
        for frame, traits in enumerate(zip(map(id, dialects), *texts, strict=True)):
            groups.setdefault(traits, []).append(frame)
    results = []
    for (_, *statements), frames in groups.items():
        members = batch if len(groups) == 1 else batch.take(torch.tensor(frames))
        translation = _Translation(
            pruned(members), dialects[frames[0]], frames, place, schema, options, report
        )
        results.append(translation.run(dict(zip(unit_keys, statements, strict=True))))
    if len(results) == 1:
        return results[0]
    return join(results).take(torch.from_numpy(np.argsort(np.concatenate(list(groups.values())))))


def pruned(batch: Batch) -> Batch:
    """Without the fields that no molecule holds, and the masks of those that all hold."""
    batch = batch.without([key for key, held in batch.presence.items() if not held.any()])
    batch.presence = {key: held for key, held in batch.presence.items() if not held.all()}
    return batch


@dataclasses.dataclass
class _Translation:
    """Of molecules that share a dialect and their statements of units."""

    batch: Batch
    dialect: Dialect
    frames: list[int]
    place: Callable[[int], Place]
    schema: Schema
    options: ReadOptions
    report: ReadReport
    result_units: dict[Key, str] = dataclasses.field(default_factory=dict)

    def run(self, statements: dict[Key, str | None]) -> Batch:
        names = {key[-1].lower() for key in self.schema.forms}
        first = self.place(self.frames[0])
        self.units = FileUnits(self.dialect, first, names, self.options, self.report)
        for key, text in statements.items():
            if text and (found := self.units.statement(key[0], text)):
                self.units.stated |= found
                self.batch = self.batch.without([key])
        self._geometry()
        found_labels = {label: self._label(label) for label in LABELS}
        self._other_units()
        self._other_names()
        for label, values in found_labels.items():
            key = _KEYS[label]
            if key in self.batch.fields:
                self._move(key, renamed(key, self.schema, self.report))
            if values is not None:
                self._set(key, *values)
                self.result_units[key] = units.standard_name(POWERS[label])
        kept = {key: unit for key, unit in self.result_units.items() if key in self.batch.fields}
        self.batch.meta = dataclasses.replace(self.batch.meta, units=kept)
        fields = self.batch.fields
        self.batch.fields = {key: fields[key] for key in _FIRST if key in fields} | fields
        return pruned(self.batch)

    def _geometry(self) -> None:
        unit, batch = self.units.of("length"), self.batch
        self.report.add_unit("positions", "Å" if units.factor_of(unit) == 1 else unit)
        has_cell = batch.present("cell")
        cell = torch.zeros(batch.size, 3, 3, dtype=torch.float64)
        pbc = has_cell[:, None].repeat(1, 3)
        if ("cell",) in batch.fields:
            cell = torch.where(has_cell[:, None, None], batch.column("cell"), cell)
        if ("pbc",) in batch.fields:
            pbc = torch.where(batch.present("pbc")[:, None], batch.column("pbc").bool(), pbc)
        factor = units.factor_of(unit)
        cell_unit = self.units.of("length", ("cell",))
        if cell_unit != unit:
            self.report.add_unit("cell", cell_unit)
        cell = cell * units.factor_of(cell_unit)
        self.batch = batch.with_fields({("cell",): cell, ("pbc",): pbc})
        if POSITIONS in batch.fields and factor != 1:
            self.batch.fields[POSITIONS] = batch.column(POSITIONS) * factor
        self.result_units |= {POSITIONS: "Å", ("cell",): "Å"}

    def _candidates(self, label: str) -> list[tuple[Key, str]]:
        choice = chosen_key(label, self.options)
        custom = dict(self.dialect.labels).get(label) if choice is None else None
        found = []
        for key, column in self.batch.fields.items():
            quantity = label if key[-1] == custom else quantity_of(key, self.options)
            entry = {"energy": (), "forces": (3,), "stress": (3, 3)}[label]
            fits = isinstance(column, Tensor) and column.shape[1:] == entry
            if quantity in LABELS[label] and fits and len(key) == len(_KEYS[label]):
                found.append((key, str(quantity)))
        # Where keys differ only in case, the user's spelling decides.
        if choice and (*_KEYS[label][:-1], choice[1]) in self.schema.forms:
            return [(key, quantity) for key, quantity in found if key[-1] == choice[1]]
        return sorted(found, key=lambda item: (item[0][-1] != label, item[1] != label, item[0]))

    def _label(self, label: str) -> tuple[Tensor, Tensor] | None:
        """A label's values and presence. The fields that it came from leave the batch."""
        merged: Tensor | None = None
        have = torch.zeros(self.batch.size, dtype=torch.bool)
        sources: list[tuple[Key, Tensor]] = []
        for key, quantity in self._candidates(label):
            unit = self.units.of(quantity, key)
            values, held = self.batch.column(key), self.batch.present(key)
            factor = units.factor_of(unit) * (1 if quantity == label else -1)
            values = values.double() * factor if factor != 1 else values.double()
            usable = held
            if label == "stress":
                values, usable = self._periodic_stress(key, quantity, values, held)
            if not self.dialect.keeps_labels:
                self._set(key, self.batch.column(key), held & ~usable)
            if merged is not None:
                self._require_agreement(label, sources, key, merged, values, have & usable)
                values = torch.where(self._per_row(key, have, values), merged, values)
            if fresh := int((usable & ~have).sum()):
                self.report.count_label(label, key[-1], fresh)
                self.report.add_unit(label, unit if quantity == label else f"{quantity}s in {unit}")
            merged, have = values, have | usable
            sources.append((key, usable))
        return None if merged is None else (merged, have)

    def _periodic_stress(
        self, key: Key, quantity: str, values: Tensor, held: Tensor
    ) -> tuple[Tensor, Tensor]:
        volume = torch.linalg.det(self.batch.column("cell")).abs()
        usable = held & self.batch.column("pbc").any(1) & (volume > 0)
        if (held & ~usable).any():
            self.report.caution(f"{key[-1]!r} gives no stress in frames without a periodic cell.")
        return values / volume[:, None, None] if quantity == "virial" else values, usable

    def _require_agreement(
        self,
        label: str,
        sources: list[tuple[Key, Tensor]],
        key: Key,
        ours: Tensor,
        theirs: Tensor,
        both: Tensor,
    ) -> None:
        absolute, relative = _AGREEMENT[label]
        differs = ~torch.isclose(ours, theirs, relative, absolute, equal_nan=True)
        rows = (differs & self._per_row(key, both, ours)).nonzero()
        if len(rows):
            frame = int(rows[0, 0] if len(key) == 1 else self.batch.batch_ids()[rows[0, 0]])
            first = next(other for other, held in sources if held[frame])
            ways = " or ".join(spelled(f"{quantity}_key") for quantity in LABELS[label])
            raise MolbatchError(
                f"{self.place(self.frames[frame])}: both {first[-1]!r} and {key[-1]!r} could give "
                f"the {label}, and they differ. Choose one with {ways}."
            )

    def _other_units(self) -> None:
        """Convert the other fields that are known to be energies or forces; record the rest."""
        for key, column in list(self.batch.fields.items()):
            unit = self.units.stated.get(key[-1].lower())
            if key in self.result_units or not isinstance(column, Tensor):
                continue
            is_dipole = len(key) == 1 and key[0].lower() in USUAL["dipole"]
            if is_dipole and column.shape[1:] == (3,):
                unit = self.units.of("dipole", key)
            elif unit and "{energy}" in unit:
                unit = unit.replace("{energy}", self.units.of("energy"))
                unit = unit.replace("{length}", self.units.of("length"))
            if not unit:
                continue
            self.report.add_unit(key[-1], unit)
            parsed = units.parse_unit(unit)
            if parsed and (parsed.powers[0] or is_dipole):
                self.batch.fields[key] = column.double() * parsed.factor
                unit = units.standard_name(parsed.powers)
            self.result_units[key] = unit

    def _other_names(self) -> None:
        """Move the dipole, charge and multiplicity to their standard keys where those are free."""
        for name, entry in (("dipole", (3,)), ("charge", ()), ("multiplicity", ())):
            names = set(USUAL[name])
            if name == "multiplicity" and self.schema.spin_is_multiplicity:
                names.update(SPIN_NAMES)
            for key in sorted(key for key in self.batch.fields if key[0].lower() in names):
                column, held = self.batch.fields[key], self.batch.present(key)
                if key == (name,) or not isinstance(column, Tensor) or column.shape[1:] != entry:
                    continue
                moving = held & ~self.batch.present(name)
                old = self.batch.fields.get((name,), column)
                if len(key) > 1 or not isinstance(old, Tensor) or old.shape != column.shape:
                    continue
                if moving.any():
                    self.report.count_label(name, key[0], int(moving.sum()))
                    merged = torch.where(along_rows(moving, column), column, old)
                    self._set((name,), merged, held | self.batch.present(name))
                    self._set(key, column, held & ~moving)
                    if key in self.result_units:
                        self.result_units[name,] = self.result_units[key]

    def _per_row(self, key: Key, per_molecule: Tensor, like: Tensor) -> Tensor:
        rows = per_molecule if len(key) == 1 else per_molecule[self.batch.batch_ids()]
        return along_rows(rows, like)

    def _set(self, key: Key, values: Tensor, held: Tensor) -> None:
        if not held.any():
            self.batch = self.batch.without([key])
            return
        if not held.all():
            blank = torch.nan if values.is_floating_point() else 0
            values = values.masked_fill(~self._per_row(key, held, values), blank)
        self.batch = self.batch.with_fields({key: values}, presence={key: held})

    def _move(self, old: Key, new: Key) -> None:
        column, held = self.batch.fields[old], self.batch.present(old)
        self.batch = self.batch.without([old]).with_fields({new: column}, presence={new: held})
        if old in self.result_units:
            self.result_units[new] = self.result_units.pop(old)
