"""The kinds of quantity that a model predicts. Each kind is one class, which `KINDS` lists."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from molbatch.errors import MolbatchError
from molbatch.geometry.structures import is_periodic
from molbatch.keys import DIPOLE, ENERGY, FORCES, STRESS, UNITS, Key
from molbatch.nn.inputs import Structures
from molbatch.ragged import Batch, show_key

if TYPE_CHECKING:
    from molbatch.nn.potential import Potential

Kinds: TypeAlias = Mapping[str, str] | Mapping[Key, str] | Mapping[str | Key, str]
LOGIT = "_logit"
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
        output_shape: The shape of what an architecture returns for one atom.
        has_references: Whether each element has a reference value, which is fitted before training.
        is_class: Whether the labels are 0 or 1, and the predictions probabilities.
        extensive: Whether it adds up over atoms, so that its errors count per atom.
        growth: The power of the number of atoms by which it would grow, were their values random.
    """

    name: str
    unit: str = ""

    per_atom: ClassVar[bool] = False
    shape: ClassVar[tuple[int, ...]] = ()
    output_shape: ClassVar[tuple[int, ...]] = ()
    periodic: ClassVar[bool | None] = None
    is_class: ClassVar[bool] = False
    has_references: ClassVar[bool] = False
    extensive: ClassVar[bool] = False
    growth: ClassVar[float] = 0.0
    default_unit: ClassVar[str] = ""

    @property
    def key(self) -> Key:
        return ("atoms", self.name) if self.per_atom else (self.name,)

    def pool(self, values: Tensor, vectors: Tensor | None, structures: Structures) -> Tensor:
        """Return the field, from the atoms' [n, ...] float64 values and any [n, 3] vectors."""
        return values.to(structures.positions.dtype) if self.per_atom else structures.sum(values)

    def fields(self, pooled: Tensor) -> dict[Key, Tensor]:
        """Return what a model gives for this target, from the result of `pool`."""
        return {self.key: pooled}

    def from_scalars(self, offsets: Tensor) -> Tensor:
        """Return [n, ...] values for [n] references, which have no direction."""
        return offsets

    def to_scalars(self, rows: Tensor) -> Tensor:
        """Return the [rows] part of [rows, components] values that references can explain."""
        return rows[:, 0]

    def find_fault(self, rows: Tensor) -> tuple[Tensor, str, str]:
        """Return [rows] whether each label is unusable, what is wrong, and the way out."""
        advice = "Remove the label from such frames, or leave them out."
        return ~rows.isfinite().all(1), "is not finite", advice

    def penalty(
        self, predicted: Batch, batch: Batch, spread: float | None, squared: bool
    ) -> Tensor:
        """Return each row's [rows] part of the loss, with errors divided by any `spread`."""
        errors = self.intensive(self.errors(predicted, batch), batch)
        errors = errors if spread is None else errors / spread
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
                "it, split it into one field for each number, or give it the kind vector or tensor."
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


class Mean(Target):
    """A scalar for each molecule that is the mean of its atoms' values."""

    has_references = True

    def pool(self, values: Tensor, vectors: Tensor | None, structures: Structures) -> Tensor:
        return structures.sum(values) / structures.counts()


class PerAtom(Target):
    """A scalar for each atom."""

    per_atom = has_references = True


class Class(Mean):
    """Whether a molecule is in a class. Its logit is the mean of its atoms' values."""

    is_class = True

    @property
    def logit_key(self) -> Key:
        return (*self.key[:-1], self.name + LOGIT)

    def fields(self, pooled: Tensor) -> dict[Key, Tensor]:
        return {self.key: pooled.sigmoid(), self.logit_key: pooled}

    def is_labelled(self, batch: Batch) -> Tensor:
        # Arrays and data frames mark the gaps in a class's labels with NaN.
        held = batch.present(self.key)
        if self.per_atom or self.key not in batch.fields:
            return held
        return held & ~self.rows(batch)[:, 0].isnan()

    def find_fault(self, rows: Tensor) -> tuple[Tensor, str, str]:
        advice = "A class is binary: give each class a field of 0 and 1, and leave gaps blank."
        return ((rows != 0) & (rows != 1))[:, 0], "is neither 0 nor 1", advice

    def penalty(
        self, predicted: Batch, batch: Batch, spread: float | None, squared: bool
    ) -> Tensor:
        held = self.to_rows(batch, self.is_labelled(batch))
        logits = torch.where(held, predicted.column(self.logit_key).double(), 0.0)
        labels = torch.where(held, self.rows(batch)[:, 0], 0.0)
        return binary_cross_entropy_with_logits(logits, labels, reduction="none") * held


class AtomClass(Class):
    """Whether each atom is in a class."""

    per_atom = True
    pool = Target.pool


class Vector(Target):
    """A vector for each molecule, which is the sum of its atoms' vectors."""

    shape = output_shape = (3,)
    extensive, growth = True, 0.5


class AtomVector(Target):
    """A vector for each atom."""

    per_atom = True
    shape = output_shape = (3,)


class AtomTensor(Target):
    """A 3×3 tensor for each atom, such as a Born charge. References give its isotropic part."""

    per_atom = has_references = True
    shape = output_shape = (3, 3)

    def from_scalars(self, offsets: Tensor) -> Tensor:
        return offsets[:, None, None] * torch.eye(3, dtype=offsets.dtype, device=offsets.device)

    def to_scalars(self, rows: Tensor) -> Tensor:
        return rows[:, ::4].mean(1)


class SymmetricTensor(AtomTensor):
    """A symmetric 3×3 tensor for each molecule that adds up over atoms, as polarisability does."""

    per_atom, extensive, growth = False, True, 0.5

    def pool(self, values: Tensor, vectors: Tensor | None, structures: Structures) -> Tensor:
        sums = structures.sum(values)
        return (sums + sums.mT) / 2

    def find_fault(self, rows: Tensor) -> tuple[Tensor, str, str]:
        tensors = rows.view(-1, 3, 3)
        # Finite differences leave a computed tensor slightly asymmetric.
        alike = (tensors - tensors.mT).norm(dim=(1, 2)) <= 0.05 * rows.norm(dim=1) + 1e-6
        advice = "A molecule's tensor is learnt as a symmetric one, so give (T + Tᵀ) / 2."
        return ~alike, "is not symmetric or not finite", advice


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
KINDS: Mapping[str, type[Target]] = {
    "sum": Sum,
    "mean": Mean,
    "atom": PerAtom,
    "dipole": Dipole,
    "class": Class,
    "vector": Vector,
    "tensor": SymmetricTensor,
    "atom_class": AtomClass,
    "atom_vector": AtomVector,
    "atom_tensor": AtomTensor,
}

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
    targets = make_targets(model.targets, model.units)
    return [t for t in targets if model._has_forces or t not in (FORCES_TARGET, STRESS_TARGET)]


def has_element_references(model: Potential, target: Target) -> bool:
    """Return whether a target's references differ by element, and are not just one shift.

    A class has only its prior. So has the mean of a bond graph, where an element that a few
    molecules hold once would get a wild reference, and that of a user's module.
    """
    is_free = model._holds_module or not model._needs_positions
    is_shifted = target.is_class or (isinstance(target, Mean) and is_free)
    return target.has_references and not is_shifted


def parse_target(name: object, kind: object, default: str = "sum") -> tuple[str, str]:
    """Return a target's name and kind. "atoms.born" or ("atoms", "born") is one for each atom."""
    if isinstance(name, tuple) and all(isinstance(part, str) for part in name):
        name = ".".join(name)
    if not isinstance(name, str) or name.removeprefix("atoms.") in (*_TAKEN_NAMES, ""):
        raise MolbatchError(f"A target cannot be named {name!r}. Rename that field.")
    own = kind or ("dipole" if name == "dipole" else default)
    if name.startswith("atoms.") and (not kind or str(kind).startswith("atom")):
        name, own = name.removeprefix("atoms."), kind or "atom"
    elif name.startswith("atoms.") and f"atom_{kind}" in KINDS:
        name, own = name.removeprefix("atoms."), f"atom_{kind}"
    if own not in list(KINDS):
        raise MolbatchError(
            f"The target {name!r} has the kind {own!r}. Use one of {(*KINDS,)}, as in "
            "gap:mean. Write atoms.NAME for a field of the atoms."
        )
    return name, str(own)


def parse_targets(given: Kinds | Iterable[str] | str, default: str = "sum") -> dict[str, str]:
    """Return the kind of each target by name, from a mapping or from text such as "gap:mean"."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        texts = [given] if isinstance(given, str) else given
        pairs = [(*text.rsplit(":", 1), "")[:2] for text in texts]  # type: ignore[misc]
    kinds: dict[str, str] = {}
    for name, kind in (parse_target(*pair, default) for pair in pairs):
        if kinds.setdefault(name, kind) != kind:
            raise MolbatchError(
                f"The target {name!r} is given as both {kinds[name]} and {kind}. Keep one."
            )
    return kinds


def check_kinds(kinds: Kinds, energy: bool) -> dict[str, str]:
    """Return the kind of each of a model's targets by name, with the energy first if it has one."""
    if not isinstance(kinds, Mapping) or not all(kinds.values()):
        raise MolbatchError("Give each target its kind, as in targets={'gap': 'mean'}.")
    named = parse_targets(kinds)
    for name, kind in named.items():
        of_class = name.endswith(LOGIT) and "class" in named.get(name.removesuffix(LOGIT), "")
        if of_class or (name == "energy" and kind != "sum"):
            raise MolbatchError(f"A target cannot be named {name!r}. Rename that field.")
    return {"energy": "sum", **named} if energy else named
