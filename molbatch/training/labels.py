"""The quantities that a model is compared on, and where a batch holds their labels."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from molbatch.errors import MolbatchError, StructureError
from molbatch.keys import DATASET_INDEX, NUMBERS, Key
from molbatch.nn import Potential
from molbatch.ragged import Batch, show_key

# All that a model reads, and what names a frame in a message or marks it as incomplete.
STRUCTURE_KEYS: tuple[Key, ...] = (
    NUMBERS, ("atoms", "positions"), ("cell",), ("pbc",), ("charge",), ("multiplicity",),
    ("name",), ("is_2d",), ("lacks_hydrogens",),
)  # fmt: skip
_SHAPES = {"forces": (3,), "stress": (3, 3), "dipole": (3,)}


@dataclass(frozen=True)
class Label:
    """A predicted field.

    Attributes:
        kind: "forces", "stress", or a kind of target: "sum", "mean", "atom" or "dipole".
        unit: Empty if unknown.
    """

    name: str
    kind: str
    unit: str = ""

    @property
    def per_atom(self) -> bool:
        return self.kind in ("forces", "atom")

    @property
    def key(self) -> Key:
        return ("atoms", self.name) if self.per_atom else (self.name,)

    def values(self, batch: Batch) -> Tensor:
        """[rows, components] in float64, with a row for each atom or for each frame."""
        column, shape = batch.column(self.key), _SHAPES.get(self.kind, ())
        if math.prod(column.shape[1:]) != math.prod(shape):
            raise MolbatchError(
                f"The label {show_key(self.key)} must have shape {list(shape)} for each "
                f"{'atom' if self.per_atom else 'frame'}, not {list(column.shape[1:])}. Reshape "
                "it, or split it into one field for each number."
            )
        return column.reshape(len(column), math.prod(shape)).double()

    def frames(self, batch: Batch) -> Tensor:
        """[B] which frames hold the label and can be predicted."""
        held = batch.present(self.key)
        if self.kind not in ("stress", "dipole"):
            return held
        periodic = periodic_frames(batch)
        return held & (periodic if self.kind == "stress" else ~periodic)

    def spread(self, batch: Batch, per_frame: Tensor) -> Tensor:
        """[rows] each row's entry of a [B] tensor."""
        return per_frame[batch.batch_ids()] if self.per_atom else per_frame

    def frames_with(self, batch: Batch, rows: Tensor) -> Tensor:
        """[B] which frames own one of the rows that a [rows] mask picks."""
        if not self.per_atom:
            return rows
        return torch.bincount(batch.batch_ids()[rows], minlength=batch.size) > 0

    def errors(self, predicted: Batch, batch: Batch) -> Tensor:
        """[rows, components] prediction less label, and zero where there is no label."""
        held = self.spread(batch, self.frames(batch)).unsqueeze(1)
        return torch.where(held, self.values(predicted) - self.values(batch), 0.0)


def periodic_frames(batch: Batch) -> Tensor:
    if ("pbc",) in batch.fields:
        return batch.column("pbc").any(1)
    return torch.zeros(batch.size, dtype=torch.bool, device=batch.device)


def labels_of(model: Potential) -> list[Label]:
    """Everything that a model can predict."""
    labels = []
    for name, kind in model.targets.items():
        if name == "energy":
            labels += [Label(name, kind, "eV"), Label("forces", "forces", "eV/Å")]
            labels += [Label("stress", "stress", "eV/Å³")]
        else:
            labels.append(Label(name, kind, model.units.get(name, "e·Å" * (kind == "dipole"))))
    return labels


def predict_labels(model: Potential, batch: Batch, labels: Iterable[Label]) -> Batch:
    """Predictions, with forces and stress only if they are among the labels."""
    kinds = {label.kind for label in labels}
    with numbered_by(batch.column(DATASET_INDEX)):
        # The only pairs here are those that the training loader has just found.
        return model(
            batch.without([DATASET_INDEX]), forces="forces" in kinds, stress="stress" in kinds,
            reuse_pairs=True,
        )  # fmt: skip


@contextmanager
def numbered_by(positions: Tensor) -> Iterator[None]:
    """Make an error in a structure's geometry name it by its place in the source."""
    try:
        yield
    except StructureError as error:
        raise error.at(int(positions[error.position])) from None


def parse_targets(texts: Iterable[str]) -> dict[str, str]:
    """The kind of each target, by name."""
    targets: dict[str, str] = {}
    for name, kind in map(_parse_target, texts):
        if targets.setdefault(name, kind) != kind:
            raise MolbatchError(
                f"The target {name!r} is given as both {targets[name]} and {kind}. Keep one."
            )
    return targets


def _parse_target(text: str) -> tuple[str, str]:
    """The name and kind in "gap:mean", "atoms.charges", "dipole" or "heat"."""
    name, _, kind = text.rpartition(":") if ":" in text else (text, "", "")
    if name.startswith("atoms.") and kind in ("", "atom"):
        return name.removeprefix("atoms."), "atom"
    if kind not in ("", "sum", "mean", "atom", "dipole"):
        raise MolbatchError(
            f"The target {text!r} has the kind {kind!r}. Write NAME:sum or NAME:mean for a scalar "
            "of a molecule, atoms.NAME for one of an atom, or NAME:dipole."
        )
    return name, kind or ("dipole" if name == "dipole" else "sum")


def name_frames(batch: Batch, chosen: Tensor) -> str:
    """The frames that a [B] mask picks, by their places in the source and by their names."""
    names, positions = batch.fields.get(("name",)), batch.column(DATASET_INDEX)
    rows = chosen.nonzero().flatten().tolist()
    shown = []
    for row in rows[:10]:
        name = None if names is None else names[row]
        shown.append(f"{int(positions[row])}" + (f" ({name!r})" if isinstance(name, str) else ""))
    more = f" and {len(rows) - 10} more" if len(rows) > 10 else ""
    return f"{'frame' if len(rows) == 1 else 'frames'} {', '.join(shown)}{more}"
