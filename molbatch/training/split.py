"""The parts of a run's data: training, validation, test, and the isolated atoms."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from ase.data import chemical_symbols
from torch import Tensor

from molbatch.data.dataset import Dataset
from molbatch.data.splits import Splits
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.geometry.neighbors import neighbors
from molbatch.io.completeness import require_complete
from molbatch.keys import DATASET_INDEX, NUMBERS, Key
from molbatch.paths import as_path
from molbatch.ragged import Batch, as_key, missing_field
from molbatch.training.labels import STRUCTURE_KEYS, numbered_by
from molbatch.training.metrics import group_names
from molbatch.training.settings import TrainSettings

SPLIT = "split.npz"
ATOMS_A_PASS = 50_000


@dataclass(frozen=True)
class Part:
    """The frames at [n] `positions` of a dataset. Messages name frames by these positions."""

    source: Dataset
    positions: Tensor

    @classmethod
    def whole(cls, source: Dataset) -> Part:
        return cls(source, torch.arange(len(source)))

    def __len__(self) -> int:
        return len(self.positions)

    @cached_property
    def counts(self) -> Tensor:
        return self.source.counts()[self.positions]

    def atoms(self) -> int:
        return int(self.counts.sum())

    def holds(self, key: Key) -> bool:
        return key in self.source and bool(self.source.present(key)[self.positions].any())

    def require(self, key: Key) -> None:
        known = [as_key(other) for other in self.source.keys()]
        if key not in known or not self.holds(key):
            raise missing_field(key, [other for other in known if other != key])

    def sample(self, frames: int) -> Part:
        """At most this many frames, evenly spaced."""
        return Part(self.source, self.positions[:: max(1, -(-len(self) // frames))])

    def batches(
        self, keys: Sequence[Key], atoms: int = ATOMS_A_PASS, rank: int = 0, ranks: int = 1
    ) -> Iterator[Batch]:
        """Consecutive frames, about `atoms` atoms at a time. Each batch goes to just one rank."""
        if not len(self):
            return
        counts = self.counts
        sizes = ((counts.cumsum(0) - counts) // atoms).unique_consecutive(return_counts=True)[1]
        for positions in self.positions.split(sizes.tolist())[rank::ranks]:
            yield self.source.gather(positions, keys).with_fields({DATASET_INDEX: positions})


@dataclass(frozen=True)
class Parts:
    training: Part
    validation: Part
    test: Part
    isolated_atoms: Part

    def as_splits(self, settings: TrainSettings) -> Splits:
        """The parts by position in the source. Validation frames from elsewhere are left out."""
        data = self.training.source
        parts = {name: p for name, p in vars(self).items() if p.source is data and len(p)}
        owners = np.zeros(len(data), dtype=np.int16)
        for number, part in enumerate(parts.values()):
            owners[part.positions.numpy()] = number
        about = {"names": list(parts), "by": settings.split_by, "seed": settings.seed}
        return Splits(data, owners, about)


def load_part(data: Dataset, path: str | os.PathLike[str], name: str) -> Part:
    """A part of `data`, from a saved split or the folder of a run."""
    path = as_path(path, "split")
    positions = data.load_split(path / SPLIT if path.is_dir() else path).positions
    if not len(positions.get(name, ())):
        raise MolbatchError(
            f"The split in {path} has no {name!r} frames. Choose a part among {list(positions)}."
        )
    return Part(data, positions[name])


@dataclass
class Survey:
    """What a model must be able to take in order to see some frames."""

    elements: set[int]
    charge: bool = False
    multiplicity: bool = False


def survey(part: Part) -> Survey:
    """Look at every structure, and refuse those that are incomplete."""
    found = Survey(set())
    for batch in part.batches([key for key in STRUCTURE_KEYS if key != ("atoms", "positions")]):
        require_complete(batch)
        found.elements.update(batch.column(NUMBERS).unique().tolist())
        found.charge |= bool(_differs(batch, "charge", 0).any())
        found.multiplicity |= bool(_differs(batch, "multiplicity", 1).any())
    return found


def divide(
    data: Dataset, validation: Dataset | None, settings: TrainSettings, cutoff: float
) -> Parts:
    """Set the isolated atoms aside, and split the rest at random."""
    if validation is not None and settings.validation_size:
        raise MolbatchError("Give either validation data or validation_size, not both.")
    isolated, rest = separate_isolated_atoms(data, cutoff)
    frames = len(rest)
    sizes = {"test": _frames(settings.test_size, frames, "test_size")}
    if settings.validation_size is not None:
        sizes["validation"] = _frames(settings.validation_size, frames, "validation_size")
    elif validation is None:
        sizes["validation"] = _default_validation(frames - sizes["test"])
    if sum(sizes.values()) >= frames:
        raise MolbatchError(
            f"Holding out {sum(sizes.values())} of {frames} frames leaves none to train on. Give "
            "more data, or lower validation_size or test_size."
        )
    sizes = {name: size for name, size in sizes.items() if size}
    positions = {
        "training": rest.positions,
        "validation": rest.positions[:0],
        "test": rest.positions[:0],
    }
    if sizes:
        by: Any = settings.split_by
        split = data[rest.positions].split(training=None, **sizes, by=by, seed=settings.seed)
        for name, chosen in split.positions.items():
            positions[name] = rest.positions[chosen]
    parts = {name: Part(data, chosen) for name, chosen in positions.items()}
    _train_on_every_element(parts, settings)
    if validation is not None:
        # A second handle, so that the parts stay apart even if both sources are one object.
        parts["validation"] = separate_isolated_atoms(Dataset(validation), cutoff)[1]
    if settings.patience is not None and not len(parts["validation"]):
        raise MolbatchError("patience needs frames to validate on. Give some, or leave it out.")
    _require_room(parts["training"], settings.max_atoms)
    return Parts(**parts, isolated_atoms=isolated)


def symbols(numbers: set[int]) -> str:
    return ", ".join(chemical_symbols[number] for number in sorted(numbers))


def _require_room(part: Part, max_atoms: int | None) -> None:
    """The loader refuses this too, but would count frames within the part and not the source."""
    largest = int(part.counts.argmax())
    if max_atoms is not None and (atoms := int(part.counts[largest])) > max_atoms:
        raise MolbatchError(
            f"Frame {int(part.positions[largest])} has {atoms} atoms, which is over "
            f"max_atoms={max_atoms}. Raise that to at least {atoms}, or leave such frames out."
        )


def _default_validation(frames: int) -> int:
    return min(max(frames // 10, int(frames > 1)), max(50, frames // 20), 1000)


def _frames(size: float, frames: int, name: str) -> int:
    if size >= 1 and size != int(size):
        raise MolbatchError(f"The setting {name} must be a whole number or below 1, not {size}.")
    return max(1, round(size * frames)) if 0 < size < 1 else int(size)


def _differs(batch: Batch, name: str, default: int) -> Tensor:
    """[B] whether each frame has a charge or multiplicity other than the default."""
    if (name,) not in batch.fields:
        return torch.zeros(batch.size, dtype=torch.bool)
    values = batch.column(name).reshape(batch.size, -1)
    return batch.present(name) & ((values - default).abs() >= 1e-3).any(1)


def separate_isolated_atoms(data: Dataset, cutoff: float) -> tuple[Part, Part]:
    """Neutral lone atoms with `config_type=IsolatedAtom` that see no image; and the rest."""
    isolated = torch.zeros(len(data), dtype=torch.bool)
    lone = Part(data, (data.counts() == 1).nonzero().flatten())
    for batch in lone.batches([*STRUCTURE_KEYS, ("config_type",)]):
        tags = [
            "".join(filter(str.isalpha, tag)).lower() for tag in group_names(batch, "config_type")
        ]
        tagged = torch.tensor([tag in ("isolatedatom", "isolatedatoms") for tag in tags])
        with numbered_by(batch.column(DATASET_INDEX)):
            alone = neighbors(batch, cutoff).counts("pairs") == 0
        isolated[batch.column(DATASET_INDEX)] = tagged & alone & ~_differs(batch, "charge", 0)
    return Part(data, isolated.nonzero().flatten()), Part(data, (~isolated).nonzero().flatten())


def _train_on_every_element(parts: dict[str, Part], settings: TrainSettings) -> None:
    """Move held-out frames to the training part if they have an element that it lacks."""
    training = parts["training"]
    known = torch.tensor(sorted(survey(training).elements))
    for name in ("validation", "test"):
        part, moved, unseen = parts[name], [], set()
        for batch in part.batches([NUMBERS]):
            strangers = ~torch.isin(batch.column(NUMBERS), known)
            unseen.update(batch.column(NUMBERS)[strangers].tolist())
            moved.append(batch.column(DATASET_INDEX)[batch.batch_ids()[strangers].unique()])
        if not unseen:
            continue
        if settings.split_by not in (None, "formula"):
            raise MolbatchError(
                f"Splitting by {settings.split_by} leaves {symbols(unseen)} in the {name} part "
                "alone, where a model cannot learn it. Try another seed, or another split_by."
            )
        positions = torch.cat(moved)
        warnings.warn(
            f"{len(positions)} of the {len(part)} {name} frames went to the training part, which "
            f"would otherwise lack {symbols(unseen)}.",
            MolbatchWarning,
            stacklevel=2,
        )
        parts[name] = Part(part.source, part.positions[~torch.isin(part.positions, positions)])
        training = Part(part.source, torch.cat([training.positions, positions]).sort().values)
        known = torch.cat([known, torch.tensor(sorted(unseen))])
    parts["training"] = training
