"""All that the readers know about labels: their names, levels and shapes, and how to convert them.

`shape_labels` works on raw records, `LabelSurvey` on a whole source, and `standardize` on a packed
batch, which it brings to molbatch's keys and units. All three recognise labels by `quantity_of`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from molbatch.checks import suggest
from molbatch.errors import MolbatchError
from molbatch.io import units
from molbatch.io.doubts import report_huge_stress, report_lookalikes
from molbatch.io.electronic_state import (
    CHARGE_NAMES,
    SPIN_NAMES,
    is_multiplicity,
    settle_charge,
    settle_multiplicity,
)
from molbatch.io.field_types import FieldTypes, drop_unheld, rename_aside
from molbatch.io.named_cells import move_cell
from molbatch.io.named_matrices import is_hessian
from molbatch.io.records import Dialect, FieldPart, Records
from molbatch.io.report import Place, ReadReport
from molbatch.io.units import POWERS, UNIT_KEY, FileUnits
from molbatch.keys import (
    CELL,
    DIPOLE,
    ENERGY,
    FORCES,
    HELD_LEVELS,
    NAME,
    NUMBERS,
    PBC,
    POSITIONS,
    STRESS,
    Key,
)
from molbatch.options import ReadOptions, spell_option
from molbatch.ragged import Batch, join
from molbatch.ragged.columns import along_rows
from molbatch.ragged.matrices import check_square
from molbatch.ragged.meta import MATRICES


class Label(NamedTuple):
    """A label that is found by name and converted when it is read.

    Attributes:
        key: Where it goes, which also gives its level.
        shape: The shape of one entry.
        quantities: What it can be read from: itself, and perhaps a quantity of the opposite sign.
            Each has a reading option, such as gradient_key.
        rounding: The absolute and relative difference up to which two keys for it agree.
    """

    key: Key
    shape: tuple[int, ...]
    quantities: tuple[str, ...]
    rounding: tuple[float, float]

    @property
    def name(self) -> str:
        return self.key[-1]


LABELS = (
    Label(ENERGY, (), ("energy",), (1e-6, 0.0)),
    Label(FORCES, (3,), ("forces", "gradient"), (1e-6, 1e-6)),
    Label(STRESS, (3, 3), ("stress", "virial"), (1e-6, 1e-4)),
)
_LABEL_OF = {quantity: label for label in LABELS for quantity in label.quantities}


def _with_prefixes(*stems: str) -> frozenset[str]:
    prefixes = ("", "ref_", "dft_", "total_", "dft_total_", "calculator_")
    return frozenset(prefix + stem for prefix in prefixes for stem in stems)


USUAL_NAMES = {
    "energy": _with_prefixes("energy") | {"potential_energy", "totenergy"},
    "forces": _with_prefixes("forces", "force") | {"atomic_forces"},
    "gradient": _with_prefixes("gradient", "gradients"),
    "stress": _with_prefixes("stress", "stresses"),
    "virial": _with_prefixes("virial", "virials"),
    "dipole": _with_prefixes("dipole") | {"scf_dipole"},
    "charge": CHARGE_NAMES,
}

# A file that can only hold them per frame still means one row an atom by these endings.
PER_ATOM_ENDINGS = ("charges", "force", "forces", "gradient", "gradients", "magmoms", "spins")

_GEOMETRY_SHAPES = {CELL: (3, 3), PBC: (3,)}
_VOIGT = [0, 5, 4, 5, 1, 3, 4, 3, 2]
_LEADING_KEYS = (NUMBERS, POSITIONS, *(label.key for label in LABELS), CELL, PBC)
_NO_OPTIONS = ReadOptions()


def quantity_of(key: Key, options: ReadOptions = _NO_OPTIONS) -> str | None:
    """Return the quantity that a field stands for, by the user's choice or else its usual name."""
    if key[:-1] not in ((), ("atoms",)):
        return None
    name = key[-1].lower()
    usual = None
    for label in LABELS:
        if len(key) > len(label.key):
            continue
        choice = _users_choice(label, options)
        if choice is None:
            usual = usual or next((q for q in label.quantities if name in USUAL_NAMES[q]), None)
        elif choice[1].lower() == name:
            return choice[0]
    return usual


def _users_choice(label: Label, options: ReadOptions) -> tuple[str, str] | None:
    """Return the quantity and the key that the user named for a label, if any."""
    for quantity in label.quantities:
        if (name := getattr(options, f"{quantity}_key")) is not None:
            return quantity, name
    return None


def _means_none(name: str) -> bool:
    return name.lower() in ("", "none")


def shape_labels(chunk: Records, options: ReadOptions) -> None:
    """Give labels their level and shape, in place. A frame where that fails is a bad record."""
    move_cell(chunk, options.cell_key)
    atoms = chunk.counts["atoms"]
    shaped: dict[Key, list[FieldPart]] = {}
    for key, parts in chunk.parts.items():
        quantity = quantity_of(key, options)
        for part in parts:
            moved = [(key, part)]
            if key in _GEOMETRY_SHAPES and (
                part.kind not in "bif" or part.values.shape[1:] != _GEOMETRY_SHAPES[key]
            ):
                moved = [((f"original_{key[0]}",), part)]
                chunk.cautions.append(f"Renamed {key[0]!r} to 'original_{key[0]}'.")
            elif key == NAME:
                moved = [(key, part.as_text())]
            if len(key) == 1 and part.kind in "if" and part.values.ndim > 1:
                vectors = quantity in ("forces", "gradient")
                if vectors or (not quantity and key[0].lower().endswith(PER_ATOM_ENDINGS)):
                    moved = _move_to_atoms(key, part, atoms, vectors)
            for new_key, new_part in moved:
                # A lone number called "force" or "stress" is some other quantity.
                if quantity and (
                    quantity == "energy" or _may_be_tensor(new_key, new_part, options)
                ):
                    if label := _reshape_label(new_key, new_part, quantity, chunk):
                        shaped.setdefault(new_key, []).append(label)
                elif len(new_part.frames):
                    shaped.setdefault(new_key, []).append(new_part)
    chunk.parts = shaped


def _may_be_tensor(key: Key, part: FieldPart, options: ReadOptions) -> bool:
    """Return whether a field with a label's name could be forces or a stress."""
    named = quantity_of(key, options) != quantity_of(key)
    return named or len(key) > 1 or part.values.ndim > 1 or part.kind in "O-"


def _move_to_atoms(
    key: Key, part: FieldPart, atoms: np.ndarray, vectors: bool
) -> list[tuple[Key, FieldPart]]:
    """Split a per-frame part into the frames with a row an atom, which move, and the others."""
    values = part.values
    if values.ndim == 2 and values.shape[1] % 3 == 0 and (vectors or "force" in key[0].lower()):
        values = values.reshape(len(values), values.shape[1] // 3, 3)
    fits = atoms[part.frames] == values.shape[1]
    rows = values[fits].reshape(int(fits.sum()) * values.shape[1], *values.shape[2:])
    return [
        (("atoms", *key), FieldPart(part.frames[fits], rows)),
        (key, FieldPart(part.frames[~fits], part.values[~fits])),
    ]


def _reshape_label(key: Key, part: FieldPart, quantity: str, chunk: Records) -> FieldPart | None:
    """Return the values as float64 in their label's shape, or else reject their frames."""
    values, shape = part.values, _LABEL_OF[quantity].shape
    if part.missing or not len(part.frames):
        return None
    size = int(np.prod(values.shape[1:]))
    if part.kind in "if" and (len(key) == 2) == (shape == (3,)):
        if shape == (3, 3) and size == 6:
            values, size = values.reshape(-1, 6)[:, _VOIGT], 9
        if size == np.prod(shape):
            return FieldPart(part.frames, values.reshape(-1, *shape).astype(np.float64, copy=False))
    wanted = {(): "one number", (3,): "3 numbers an atom", (3, 3): "6 or 9 numbers"}[shape]
    for position, frame in enumerate(part.frames):
        found = f"{size} values"
        if len(key) == 1 and values.ndim == 1:
            found = f"{values[position : position + 1].tolist()[0]!r:.60}"
        reason = f"the {quantity} {key[-1]!r} must be {wanted}, not {found}"
        chunk.reject(frame, f'{reason} ({quantity}_key="none" takes no {quantity})')
    return None


@dataclasses.dataclass
class LabelSurvey(FieldTypes):
    """The fields of a whole source, with the facts about its labels that no one chunk can settle.

    Attributes:
        customary: The labels for which some dialect has a customary key.
        spin_is_multiplicity: Whether every "spin" is a whole number from 1 up.
        left_out: The names that the readers left out, for messages.
        used_options: The options that some reader applied; see `Records`.
        notes: What the readers have to tell, short of a warning.
    """

    customary: set[str] = dataclasses.field(default_factory=set)
    spin_is_multiplicity: bool = True
    left_out: set[str] = dataclasses.field(default_factory=set)
    used_options: set[str] = dataclasses.field(default_factory=set)
    notes: set[str] = dataclasses.field(default_factory=set)

    def add(self, chunk: Records) -> None:
        super().add(chunk)
        self.left_out.update(chunk.left_out)
        self.used_options |= chunk.used_options
        self.notes |= chunk.notes
        for dialect in dict(zip(map(id, chunk.dialects), chunk.dialects, strict=True)).values():
            self.customary |= dict(dialect.labels).keys()
        for key, parts in chunk.parts.items():
            for part in parts if len(key) == 1 and key[0].lower() in SPIN_NAMES else ():
                if part.kind in "if":
                    spins = part.values[chunk.good_frames()[part.frames]]
                    self.spin_is_multiplicity &= bool(is_multiplicity(spins).all())

    def merge(self, other: Self) -> None:
        super().merge(other)
        self.customary |= other.customary
        self.left_out |= other.left_out
        self.used_options |= other.used_options
        self.notes |= other.notes
        self.spin_is_multiplicity &= other.spin_is_multiplicity

    def check_keys(self, options: ReadOptions, source: str, report: ReadReport) -> None:
        """Refuse a key that no record has, and point out labels that may hide under other names."""
        for note in sorted(self.notes):
            report.note(note)
        if not self.forms:
            return
        per_frame = [key[0] for key in self.forms if len(key) == 1]
        per_atom = [key[1] for key in self.forms if key[:-1] == ("atoms",)]
        for name in options.matrices:
            if (MATRICES, name) not in self.forms:
                known = sorted({key[-1] for key in self.forms} | self.left_out)
                raise MolbatchError(
                    f"No record of {source} has the matrix {name!r}.{suggest(name, known)} Its "
                    f"keys are: {', '.join(known)}."
                )

        def missing(option: str) -> MolbatchError:
            return MolbatchError(
                f"No record of {source} has the {option} {getattr(options, option)!r}. The keys of "
                f"its frames are: {', '.join(per_frame) or 'none'}; of its atoms: "
                f"{', '.join(per_atom) or 'none'}."
            )

        if options.cell_key and "cell_key" not in self.used_options:
            raise missing("cell_key")
        if options.charge_key and not _means_none(options.charge_key):
            self._check_charge_key(options.charge_key, missing("charge_key"))
        for option in ("elements", "positions_key", "numbers_key"):
            if getattr(options, option) and option not in self.used_options:
                report.caution(f"{option} was not used, as nothing in {source} needs it.")
        found = {quantity_of(key, options) for key in self.forms}
        for label in LABELS:
            choice = _users_choice(label, options)
            if choice and not _means_none(choice[1]) and choice[0] not in found:
                raise missing(f"{choice[0]}_key")
            if choice or not found.isdisjoint(label.quantities) or label.name in self.customary:
                continue
            stems = [quantity.removesuffix("s").removesuffix("y") for quantity in label.quantities]
            names = per_frame if len(label.key) == 1 else per_atom
            names = [name for name in names if not UNIT_KEY.fullmatch(name)]
            if similar := [name for name in names if any(stem in name.lower() for stem in stems)]:
                report.note(
                    f"No key has a usual name for the {label.name}. To take one of "
                    f"{', '.join(map(repr, similar))}, give {spell_option(f'{label.name}_key')}."
                )

    def _check_charge_key(self, name: str, missing: MolbatchError) -> None:
        keys: list[Key] = [
            key for key in self.forms if len(key) == 1 and key[0].lower() == name.lower()
        ]
        forms = {form for key in keys or [("atoms", name)] for form in self.forms.get(key, ())}
        if not forms:
            raise missing
        if name != "smiles" and any(kind not in "if-" or shape for kind, shape in forms):
            raise MolbatchError(
                f"The charge_key {name!r} must be one number a molecule, or one an atom to sum."
            )


def standardize(
    batch: Batch,
    dialects: list[Dialect],
    place: Callable[[int], Place],
    survey: LabelSurvey,
    options: ReadOptions,
    report: ReadReport,
) -> Batch:
    """Give a batch of raw records molbatch's keys and units. `place` locates a molecule."""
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
        conversion = _Conversion(
            drop_unheld(members), dialects[frames[0]], frames, place, survey, options, report
        )
        results.append(conversion.run(dict(zip(unit_keys, statements, strict=True))))
    if len(results) == 1:
        return results[0]
    return join(results).take(torch.from_numpy(np.argsort(np.concatenate(list(groups.values())))))


@dataclasses.dataclass
class _Conversion:
    """The conversion of some molecules that share a dialect and their statements of units."""

    batch: Batch
    dialect: Dialect
    frames: list[int]
    place: Callable[[int], Place]
    survey: LabelSurvey
    options: ReadOptions
    report: ReadReport
    result_units: dict[Key, str] = dataclasses.field(default_factory=dict)

    def run(self, statements: dict[Key, str | None]) -> Batch:
        names = {key[-1].lower() for key in self.survey.forms}
        first = self.place(self.frames[0])
        self.units = FileUnits(self.dialect, first, names, self.options, self.report)
        for key, text in statements.items():
            if text and (found := self.units.parse_statement(key[0], text)):
                self.units.stated |= found
                self.batch = self.batch.without([key])
        self._convert_geometry()
        found_labels = {label: self._take_label(label) for label in LABELS}
        self._convert_other_fields()
        self._move_dipole()
        self._settle_state()
        for label, values in found_labels.items():
            key = label.key
            if key in self.batch.fields:
                self._move(key, rename_aside(key, self.survey, self.report))
            if values is not None:
                self._set(key, *values)
                self.result_units[key] = units.standard_name(POWERS[label.name])
        kept = {key: unit for key, unit in self.result_units.items() if key in self.batch.fields}
        self.batch.meta = dataclasses.replace(self.batch.meta, units=kept)
        fields = self.batch.fields
        self.batch.fields = {key: fields[key] for key in _LEADING_KEYS if key in fields} | fields
        batch = drop_unheld(self.batch)
        report_lookalikes(batch, self.options, self.report)
        report_huge_stress(batch, self.report)
        return batch

    def _convert_geometry(self) -> None:
        unit, batch = self.units.unit_of("length"), self.batch
        factor = units.factor_of(unit)
        self.report.add_unit("positions", "Å" if factor == 1 else unit)
        cell = batch.column_or(CELL, torch.zeros(batch.size, 3, 3, dtype=torch.float64))
        # A cell that comes without pbc is periodic.
        pbc = batch.column_or(PBC, batch.present(CELL)[:, None].repeat(1, 3))
        cell_unit = self.units.unit_of("length", CELL)
        if cell_unit != unit:
            self.report.add_unit("cell", cell_unit)
        cell = cell.double() * units.factor_of(cell_unit)
        self.batch = batch.with_fields({CELL: cell, PBC: pbc.bool()})
        for key in (POSITIONS, (HELD_LEVELS[2], "value")):
            if key in batch.fields and factor != 1:
                self.batch.fields[key] = batch.column(key) * factor
        self.result_units |= {POSITIONS: "Å", CELL: "Å"}

    def _find_sources(self, label: Label) -> list[tuple[Key, str]]:
        """List the key and quantity of each field that could give a label, the best first."""
        choice = _users_choice(label, self.options)
        custom = dict(self.dialect.labels).get(label.name) if choice is None else None
        found = []
        for key, column in self.batch.fields.items():
            fits = len(key) == len(label.key) and isinstance(column, Tensor)
            if not (fits and column.shape[1:] == label.shape):
                continue
            quantity = label.name if key[-1] == custom else quantity_of(key, self.options)
            if quantity in label.quantities:
                found.append((key, str(quantity)))
        # Where keys differ only in case, the user's spelling decides.
        if choice and (*label.key[:-1], choice[1]) in self.survey.forms:
            return [(key, quantity) for key, quantity in found if key[-1] == choice[1]]
        return sorted(
            found, key=lambda item: (item[0][-1] != label.name, item[1] != label.name, item[0])
        )

    def _take_label(self, label: Label) -> tuple[Tensor, Tensor] | None:
        """Return a label's values and [B] presence. The fields that gave it leave the batch."""
        merged: Tensor | None = None
        have = torch.zeros(self.batch.size, dtype=torch.bool)
        sources: list[tuple[Key, Tensor]] = []
        for key, quantity in self._find_sources(label):
            unit = self.units.unit_of(quantity, key)
            values, held = self.batch.column(key), self.batch.present(key)
            factor = units.factor_of(unit) * (1 if quantity == label.name else -1)
            values = values.double() * factor if factor != 1 else values.double()
            usable = held
            if label.key == STRESS:
                values, usable = self._periodic_stress(key, quantity, values, held)
            if not self.dialect.keeps_labels:
                self._set(key, self.batch.column(key), held & ~usable)
            if merged is not None:
                self._require_agreement(label, sources, key, merged, values, have & usable)
                values = torch.where(self._per_row(key, have, values), merged, values)
            if fresh := int((usable & ~have).sum()):
                self.report.count_label(label.name, key[-1], fresh)
                self.report.add_unit(
                    label.name, unit if quantity == label.name else f"{quantity}s in {unit}"
                )
            merged, have = values, have | usable
            sources.append((key, usable))
        return None if merged is None else (merged, have)

    def _periodic_stress(
        self, key: Key, quantity: str, values: Tensor, held: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the [B, 3, 3] stress from a stress or virial, and [B] where a cell allows one."""
        volume = torch.linalg.det(self.batch.column(CELL)).abs()
        usable = held & self.batch.column(PBC).any(1) & (volume > 0)
        if (held & ~usable).any():
            self.report.caution(f"{key[-1]!r} gives no stress in frames without a periodic cell.")
        is_settled = self.dialect.knows_stress_sign or self.dialect.converted
        if self.options.stress_sign < 0 and is_settled:
            self.report.caution(
                "The format fixes the sign of its stress, which is converted already, so "
                "stress_sign was not used there."
            )
        elif self.options.stress_sign < 0:
            self.report.note(f"The sign of {key[-1]!r} was reversed, as stress_sign is -1.")
            values = -values
        return values / volume[:, None, None] if quantity == "virial" else values, usable

    def _require_agreement(
        self,
        label: Label,
        sources: list[tuple[Key, Tensor]],
        key: Key,
        ours: Tensor,
        theirs: Tensor,
        both: Tensor,
    ) -> None:
        absolute, relative = label.rounding
        differs = ~torch.isclose(ours, theirs, relative, absolute, equal_nan=True)
        rows = (differs & self._per_row(key, both, ours)).nonzero()
        if len(rows):
            frame = int(rows[0, 0] if len(key) == 1 else self.batch.batch_ids()[rows[0, 0]])
            first = next(other for other, held in sources if held[frame])
            ways = " or ".join(spell_option(f"{quantity}_key") for quantity in label.quantities)
            raise MolbatchError(
                f"{self.place(self.frames[frame])}: both {first[-1]!r} and {key[-1]!r} could give "
                f"the {label.name}, and they differ. Choose one with {ways}."
            )

    def _convert_other_fields(self) -> None:
        """Convert the other fields that are known to be energies or forces; record the rest."""
        for key, column in list(self.batch.fields.items()):
            unit = self.units.stated.get(key[-1].lower())
            if key in self.result_units or not isinstance(column, Tensor):
                continue
            is_dipole = len(key) == 1 and key[0].lower() in USUAL_NAMES["dipole"]
            if is_dipole and column.shape[1:] == (3,):
                unit = self.units.unit_of("dipole", key)
            elif unit and "{energy}" in unit:
                unit = unit.replace("{energy}", self.units.unit_of("energy"))
                unit = unit.replace("{length}", self.units.unit_of("length"))
            elif not unit and self.batch.meta.is_square(key[0]):
                unit = self._unit_of_matrix(key, column)
            if not unit:
                continue
            self.report.add_unit(key[-1], unit)
            parsed = units.parse_unit(unit)
            if parsed and (parsed.powers[0] or is_dipole):
                self.batch.fields[key] = column.double() * parsed.factor
                unit = units.standard_name(parsed.powers)
            self.result_units[key] = unit

    def _unit_of_matrix(self, key: Key, column: Tensor) -> str | None:
        """Return the unit of a matrix that states none. Only a Hessian's follows from others."""
        name = key[-1]
        way_out = f"with a key {name}_unit, or in HDF5 an attribute units"
        if not is_hessian(key, self.batch.meta):
            if name in self.options.matrices and column.shape[1:] == (3, 3):
                self.report.caution(
                    f"The matrix {name!r} keeps the file's numbers, as nothing gives its unit. If "
                    f"it is a Hessian, name it so, or state its unit {way_out}."
                )
            return None
        for other, stated in self.units.stated.items():
            quantity = quantity_of((other,), self.options)
            if quantity in ("energy", "forces", "gradient") and "{" not in stated:
                stated = units.check_unit(stated, POWERS[quantity], f"The unit of {other!r}")
                expected = self.units.energy_per_length(-POWERS[quantity][1])
                if not np.isclose(units.factor_of(stated), units.factor_of(expected)):
                    raise MolbatchError(
                        f"{self.units.place}: {other!r} is in {stated} and not {expected}, so the "
                        f"unit of the matrix {name!r} is in doubt. State it {way_out}."
                    )
        return self.units.energy_per_length(2)

    def _move_dipole(self) -> None:
        """Move a dipole under a usual name to its standard key, where that is free."""
        names = USUAL_NAMES["dipole"]
        for key in sorted(key for key in self.batch.fields if key[0].lower() in names):
            column, held = self.batch.fields[key], self.batch.present(key)
            if key == DIPOLE or not isinstance(column, Tensor) or column.shape[1:] != (3,):
                continue
            moving = held & ~self.batch.present(DIPOLE)
            old = self.batch.fields.get(DIPOLE, column)
            if len(key) > 1 or not isinstance(old, Tensor) or old.shape != column.shape:
                continue
            if moving.any():
                self.report.count_label("dipole", key[0], int(moving.sum()))
                merged = torch.where(along_rows(moving, column), column, old)
                self._set(DIPOLE, merged, held | self.batch.present(DIPOLE))
                self._set(key, column, held & ~moving)
                if key in self.result_units:
                    self.result_units[DIPOLE] = self.result_units[key]

    def _settle_state(self) -> None:
        chosen, customary = self.options.charge_key, dict(self.dialect.labels).get("charge")
        batch = settle_charge(self.batch, chosen, customary, self.survey, self.report)
        self.batch = settle_multiplicity(batch, self.survey.spin_is_multiplicity, self.report)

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


def report_stored_labels(batch: Batch, options: ReadOptions, report: ReadReport) -> None:
    """Report the labels of a store or Parquet file, whose keys and units were settled before."""
    given = [
        option.name
        for option in dataclasses.fields(options)
        if option.name.endswith(("_key", "_unit", "_sign", "elements"))
        and getattr(options, option.name) not in (option.default, "")
    ]
    if given:
        report.caution(
            f"Stores and molbatch's Parquet files are in its own keys and units, so "
            f"{' and '.join(given)} did not apply to them."
        )
    report_huge_stress(batch, report)
    for label in LABELS:
        if label.key in batch.fields:
            report.count_label(label.name, label.name, int(batch.present(label.key).sum()))


def count_matrices(batch: Batch, options: ReadOptions, report: ReadReport) -> None:
    """Check the sizes of a batch's matrices, and count the frames that hold those named."""
    if batch.meta.square and MATRICES in batch.offsets:
        check_square(batch)
        for name in options.matrices:
            report.count_label(name, name, int(batch.present((MATRICES, name)).sum()))


def report_missing_labels(options: ReadOptions, report: ReadReport) -> None:
    """At the end of a read, report frames that lack a chosen label, and units that went unused."""
    for name in options.matrices:
        if report.molecules and not report.labels.get(name, {}).get(name):
            cause = report.left_out.get(name, "no record has it as an atom-by-atom matrix")
            raise MolbatchError(f"Cannot keep {name!r}: {cause}. Leave it out of matrices.")
    for label in LABELS:
        choice = _users_choice(label, options)
        lacking = report.molecules - sum(report.labels.get(label.name, {}).values())
        if choice and not _means_none(choice[1]) and lacking > 0:
            report.note(f"{lacking} frames lack the {label.name} {choice[1]!r}.")
    if "positions" not in report.units:  # Nothing was parsed, and stores have their own notice.
        return
    # A matrix has a unit in the report if it may have followed the energy's.
    for_energy = [*(label.name for label in LABELS), *report.units.keys() & options.matrices]
    for option, given, users in (
        ("energy_unit", options.energy_unit, for_energy),
        ("stress_unit", options.stress_unit, ["stress"]),
        ("stress_sign", options.stress_sign < 0, ["stress"]),
    ):
        name = option.partition("_")[0]
        wanted = given and not _users_choice(_LABEL_OF[name], options)
        if wanted and not any(report.labels.get(user) for user in users):
            report.caution(
                f"{option} was not used, as no {name} was found. If it has an unusual "
                f"name, give {spell_option(f'{name}_key')}."
            )
