"""The kinds of quantity that a model predicts. Each kind is one class, which `KINDS` lists."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.geometry.structures import is_periodic
from molbatch.keys import DIPOLE, ENERGY, FORCES, STRESS, UNITS, Key
from molbatch.nn.inputs import Structures
from molbatch.ragged import Batch, show_key

if TYPE_CHECKING:
    from molbatch.nn.potential import Potential

_TAKEN_NAMES = ("energies", "forces", "stress", "atoms", "pairs", "bonds", "mask", "batch")


@dataclass(frozen=True)
class Target:
    """A predicted field: how it is pooled from atoms, calibrated, penalised and reported.

    Predictions and labels are compared as float64 rows of [rows, components], where a row is an
    atom if `per_atom` is set and a frame otherwise.

    Attributes:
        unit: Its unit, or "" if that is unknown.
        shape: The shape of one row.
        periodic: True or False if only structures that are, or are not, periodic have the field.
        has_references: Whether each element has a reference value, which is fitted before training.
        extensive: Whether it adds up over atoms, so that its errors count per atom.
        growth: The power of the number of atoms by which it would grow, were their values random.
    """

    name: str
    unit: str = ""

    per_atom: ClassVar[bool] = False
    shape: ClassVar[tuple[int, ...]] = ()
    periodic: ClassVar[bool | None] = None
    has_references: ClassVar[bool] = False
    extensive: ClassVar[bool] = False
    growth: ClassVar[float] = 0.0
    default_unit: ClassVar[str] = ""

    @property
    def key(self) -> Key:
        return ("atoms", self.name) if self.per_atom else (self.name,)

    def pool(self, values: Tensor, vectors: Tensor | None, structures: Structures) -> Tensor:
        """Return the field, from the atoms' [n] float64 values and any [n, 3] vectors."""
        raise NotImplementedError

    def penalty(self, errors: Tensor, squared: bool) -> Tensor:
        """Return each row's [rows] part of the loss, from errors of order one."""
        return errors.square().sum(1) if squared else errors.norm(dim=1)

    def metrics(self) -> list[Metric]:
        """Return this target's lines in a table of errors."""
        whole = Metric(self, divided=False)
        return [whole, Metric(self, divided=True)] if self.extensive else [whole]

    def rows(self, batch: Batch) -> Tensor:
        """Return the field of a batch of labels or of predictions, as [rows, components]."""
        column = batch.column(self.key)
        if math.prod(column.shape[1:]) != math.prod(self.shape):
            raise MolbatchError(
                f"The label {show_key(self.key)} must have shape {list(self.shape)} for each "
                f"{'atom' if self.per_atom else 'frame'}, not {list(column.shape[1:])}. Reshape "
                "it, or split it into one field for each number."
            )
        return column.reshape(len(column), math.prod(self.shape)).double()

    def errors(self, predicted: Batch, batch: Batch) -> Tensor:
        """Return the predicted rows less the labels, and zero where there is no label."""
        held = self.to_rows(batch, self.is_labelled(batch)).unsqueeze(1)
        return torch.where(held, self.rows(predicted) - self.rows(batch), 0.0)

    def intensive(self, rows: Tensor, batch: Batch) -> Tensor:
        """Return the rows divided by each frame's number of atoms, if the target is extensive."""
        return rows / batch.counts().clamp(min=1).unsqueeze(1) if self.extensive else rows

    def is_labelled(self, batch: Batch) -> Tensor:
        """Return [B] whether each frame holds a label that can be predicted."""
        held = batch.present(self.key)
        return held if self.periodic is None else held & (is_periodic(batch) == self.periodic)

    def to_rows(self, batch: Batch, per_frame: Tensor) -> Tensor:
        """Return each row's entry of a [B] tensor."""
        return per_frame[batch.batch_ids()] if self.per_atom else per_frame

    def to_frames(self, batch: Batch, picked: Tensor) -> Tensor:
        """Return [B] whether each frame owns one of the rows that a [rows] mask picks."""
        if not self.per_atom:
            return picked
        return torch.bincount(batch.batch_ids()[picked], minlength=batch.size) > 0


class Metric(NamedTuple):
    """One line of a table of errors: a target, whole or divided by each frame's atoms."""

    target: Target
    divided: bool

    @property
    def name(self) -> str:
        return self.target.name + "_per_atom" * self.divided

    @property
    def unit(self) -> str:
        return self.target.unit + "/atom" * (self.divided and bool(self.target.unit))


class Sum(Target):
    """A scalar for each molecule that is the sum of its atoms' values, as the energy is."""

    has_references = extensive = True
    growth = 0.5

    def pool(self, values: Tensor, vectors: Tensor | None, structures: Structures) -> Tensor:
        return structures.sum(values)


class Mean(Target):
    """A scalar for each molecule that is the mean of its atoms' values."""

    has_references = True

    def pool(self, values: Tensor, vectors: Tensor | None, structures: Structures) -> Tensor:
        return structures.sum(values) / structures.counts()


class PerAtom(Target):
    """A scalar for each atom."""

    per_atom = has_references = True

    def pool(self, values: Tensor, vectors: Tensor | None, structures: Structures) -> Tensor:
        return values.to(structures.positions.dtype)


class Dipole(Target):
    """A dipole about the origin, from point charges that are made to sum to the total charge."""

    shape, periodic, growth, default_unit = (3,), False, 0.5, UNITS[DIPOLE]

    def pool(self, values: Tensor, vectors: Tensor | None, structures: Structures) -> Tensor:
        inputs = structures.inputs
        excess = (structures.sum(values) - inputs.charge) / structures.counts()
        moments = (values - excess[inputs.batch]).unsqueeze(1) * structures.positions
        return structures.sum(moments if vectors is None else moments + vectors)


class Forces(Target):
    """Minus the energy's gradient. It is derived, and never pooled."""

    per_atom, shape = True, (3,)


class Stress(Target):
    """The energy's derivative by the strain, over the volume. It is derived, and never pooled."""

    shape, periodic = (3, 3), True


# These names are stored in model files.
KINDS: Mapping[str, type[Target]] = {"sum": Sum, "mean": Mean, "atom": PerAtom, "dipole": Dipole}

ENERGY_TARGET = Sum("energy", UNITS[ENERGY])
FORCES_TARGET = Forces("forces", UNITS[FORCES])
STRESS_TARGET = Stress("stress", UNITS[STRESS])
ENERGY_AND_DERIVATIVES = (ENERGY_TARGET, FORCES_TARGET, STRESS_TARGET)


def make_targets(kinds: Mapping[str, str], units: Mapping[str, str]) -> list[Target]:
    """Return the target of each name and kind. An energy brings forces and stress with it."""
    targets: list[Target] = []
    for name, kind in kinds.items():
        if name == "energy":
            targets += ENERGY_AND_DERIVATIVES
        else:
            targets.append(KINDS[kind](name, units.get(name, KINDS[kind].default_unit)))
    return targets


def targets_of(model: Potential) -> list[Target]:
    """Return all that a model can predict."""
    return make_targets(model.targets, model.units)


def check_kinds(kinds: Mapping[str, str], energy: bool) -> dict[str, str]:
    """Return the kind of each of a model's targets by name, with the energy first if it has one."""
    if not isinstance(kinds, Mapping):
        raise MolbatchError("Give each target its kind, as in targets={'gap': 'mean'}.")
    for name, kind in kinds.items():
        if kind not in list(KINDS):
            raise MolbatchError(f"The target {name!r} has kind {kind!r}. Use one of {(*KINDS,)}.")
        if (
            not isinstance(name, str)
            or name in _TAKEN_NAMES
            or (name == "energy" and kind != "sum")
        ):
            raise MolbatchError(f"A target cannot be named {name!r}. Rename that field.")
    if not (kinds or energy):
        raise MolbatchError("With energy=False, a model needs targets, as in {'gap': 'mean'}.")
    return {"energy": "sum", **kinds} if energy else dict(kinds)
