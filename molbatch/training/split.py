"""The parts of a run's data: training, validation, test, and the isolated atoms."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from molbatch.data.dataset import Dataset, frame_numbers, numbered_chunks, numbered_view
from molbatch.data.splits import Splits
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.geometry.neighbors import count_pairs
from molbatch.keys import CHARGE, DATASET_INDEX, NUMBERS
from molbatch.nn.elements import list_symbols
from molbatch.nn.targets import Target
from molbatch.paths import PathLike, as_path
from molbatch.training.frames import FRAME_KEYS, group_names
from molbatch.training.loss import RowWeights
from molbatch.training.run_folder import RunFolder
from molbatch.training.settings import TrainSettings
from molbatch.training.survey import Survey, has_state

# These names are stored, in this order, in a run's split.
PART_NAMES = ("training", "validation", "test", "isolated_atoms")
TRAINING, VALIDATION, TEST, ISOLATED = PART_NAMES


@dataclass(frozen=True)
class Parts:
    """The survey of each part, whose frames keep their numbers from the source.

    Attributes:
        source: The data that was divided.
        validation_source: The data that the validation part is from, if that is other data.
    """

    source: Dataset
    validation_source: Dataset | None
    training: Survey
    validation: Survey
    test: Survey
    isolated: Survey

    def by_name(self, of_source: bool = False) -> dict[str, Survey]:
        """Return the parts that have frames, or just those of them that are from `source`."""
        surveys = self.training, self.validation, self.test, self.isolated
        apart = self.validation if of_source and self.validation_source is not None else None
        named = zip(PART_NAMES, surveys, strict=True)
        return {name: part for name, part in named if len(part) and part is not apart}

    def fingerprints(self) -> dict[str, str]:
        """Return the digests by which a checkpoint knows its data."""
        validation = self.source if self.validation_source is None else self.validation_source
        return {TRAINING: self.source.fingerprint(), VALIDATION: validation.fingerprint()}

    def as_splits(self, settings: TrainSettings) -> Splits:
        parts, owners = self.by_name(of_source=True), np.zeros(len(self.source), dtype=np.int16)
        for number, part in enumerate(parts.values()):
            owners[frame_numbers(part.frames).numpy()] = number
        about = {"names": list(parts), "by": settings.split_by, "seed": settings.seed}
        return Splits(self.source, owners, about)


def load_part(data: Dataset, path: PathLike, name: str) -> Dataset:
    """Return a part of `data`, from a saved split or the folder of a run."""
    path = as_path(path, "split")
    positions = data.load_split(RunFolder(path).split if path.is_dir() else path).positions
    if not len(positions.get(name, ())):
        raise MolbatchError(
            f"The split in {path} has no {name!r} frames. Choose a part among {list(positions)}."
        )
    return numbered_view(data, positions[name])


def divide(
    data: Dataset,
    validation: Dataset | None,
    settings: TrainSettings,
    cutoff: float,
    targets: Sequence[Target],
) -> Parts:
    """Set the isolated atoms aside, split the rest at random, and survey each part."""
    if validation is not None and settings.validation_size:
        raise MolbatchError("Give either validation data or validation_size, not both.")

    def survey(name: str, positions: Tensor, source: Dataset = data) -> Survey:
        weights = RowWeights(settings) if name in (TRAINING, VALIDATION) else None
        frames = numbered_view(source, positions)
        part = Survey(frames, targets, settings.group_by, weights, fit=name == TRAINING)
        if name != ISOLATED:
            part.check_structures()
        return part

    isolated, rest = separate_isolated_atoms(data, cutoff)
    positions = {TRAINING: rest, VALIDATION: rest[:0], TEST: rest[:0], ISOLATED: isolated}
    if sizes := _held_out_sizes(settings, len(rest), validation is not None):
        split = data[rest].split(training=None, **sizes, by=settings.split_by, seed=settings.seed)
        positions |= {name: rest[places] for name, places in split.positions.items()}
    parts = {name: survey(name, places) for name, places in positions.items()}

    for name in (VALIDATION, TEST):
        if unseen := parts[name].elements - parts[TRAINING].elements:
            moved = _find_frames_to_move(parts[name], name, unseen, settings)
            positions[TRAINING] = torch.cat([positions[TRAINING], moved]).sort().values
            positions[name] = positions[name][~torch.isin(positions[name], moved)]
            parts |= {part: survey(part, positions[part]) for part in (TRAINING, name)}
    if validation is not None:
        kept = separate_isolated_atoms(validation, cutoff)[1]
        parts[VALIDATION] = survey(VALIDATION, kept, validation)
    if settings.patience is not None and not len(parts[VALIDATION]):
        raise MolbatchError("patience needs frames to validate on. Give some, or leave it out.")
    if settings.max_atoms is not None:
        _require_room(parts[TRAINING].frames, settings.max_atoms)
    return Parts(data, validation, *(parts[name] for name in PART_NAMES))


def separate_isolated_atoms(data: Dataset, cutoff: float) -> tuple[Tensor, Tensor]:
    """Return the positions of the isolated atoms, and those of all other frames.

    An isolated atom is neutral, has `config_type=IsolatedAtom`, and sees no image of itself.
    """
    isolated = torch.zeros(len(data), dtype=torch.bool)
    lone = numbered_view(data, (data.counts() == 1).nonzero().flatten())
    for batch in numbered_chunks(lone, [*FRAME_KEYS, ("config_type",)]):
        tags = [
            "".join(filter(str.isalpha, tag)).lower() for tag in group_names(batch, "config_type")
        ]
        tagged = torch.tensor([tag in ("isolatedatom", "isolatedatoms") for tag in tags])
        alone = count_pairs(batch, cutoff) == 0
        isolated[batch.column(DATASET_INDEX)] = tagged & alone & ~has_state(batch, CHARGE)
    return isolated.nonzero().flatten(), (~isolated).nonzero().flatten()


def _held_out_sizes(settings: TrainSettings, frames: int, has_validation: bool) -> dict[str, int]:
    """Return the number of frames in the test and validation parts, leaving out any of zero."""
    sizes = {TEST: _count_frames(settings.test_size, frames, "test_size")}
    if settings.validation_size is not None:
        sizes[VALIDATION] = _count_frames(settings.validation_size, frames, "validation_size")
    elif not has_validation:
        rest = frames - sizes[TEST]
        sizes[VALIDATION] = min(max(rest // 10, int(rest > 1)), max(50, rest // 20), 1000)
    if sum(sizes.values()) >= frames:
        raise MolbatchError(
            f"Holding out {sum(sizes.values())} of {frames} frames leaves none to train on. Give "
            "more data, or lower validation_size or test_size."
        )
    return {name: size for name, size in sizes.items() if size}


def _count_frames(size: float, frames: int, name: str) -> int:
    if size >= 1 and size != int(size):
        raise MolbatchError(f"The setting {name} must be a whole number or below 1, not {size}.")
    return max(1, round(size * frames)) if 0 < size < 1 else int(size)


def _find_frames_to_move(
    part: Survey, name: str, unseen: set[int], settings: TrainSettings
) -> Tensor:
    """Return the numbers of the held-out frames with an element that the training part lacks."""
    if settings.split_by not in (None, "formula"):
        raise MolbatchError(
            f"Splitting by {settings.split_by} leaves {list_symbols(unseen)} in the {name} part "
            "alone, where a model cannot learn it. Try another seed, or another split_by."
        )
    found = []
    for batch in numbered_chunks(part.frames, [NUMBERS]):
        strangers = torch.isin(batch.column(NUMBERS), torch.tensor(sorted(unseen)))
        found.append(batch.column(DATASET_INDEX)[batch.batch_ids()[strangers].unique()])
    moved = torch.cat(found)
    warnings.warn(
        f"{len(moved)} of the {len(part)} {name} frames went to the training part, which would "
        f"otherwise lack {list_symbols(unseen)}.",
        MolbatchWarning,
        stacklevel=2,
    )
    return moved


def _require_room(frames: Dataset, max_atoms: int) -> None:
    atoms, largest = map(int, frames.counts().max(0))
    if atoms > max_atoms:
        raise MolbatchError(
            f"Frame {int(frame_numbers(frames)[largest])} has {atoms} atoms, which is over "
            f"max_atoms={max_atoms}. Raise that to at least {atoms}, or leave such frames out."
        )
