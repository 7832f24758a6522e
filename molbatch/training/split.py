"""The parts of a run's data: training, validation, test, and the frames that are set aside."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from molbatch.data.dataset import Dataset, frame_numbers, numbered_chunks, numbered_view
from molbatch.data.splits import Splits
from molbatch.errors import MolbatchError, MolbatchWarning
from molbatch.geometry.neighbors import count_pairs
from molbatch.geometry.structures import is_periodic
from molbatch.keys import CHARGE, DATASET_INDEX, NUMBERS
from molbatch.nn.elements import list_symbols
from molbatch.nn.targets import Target
from molbatch.paths import PathLike, as_path
from molbatch.training.frames import FRAME_KEYS, group_names
from molbatch.training.loss import RowWeights
from molbatch.training.run_folder import RunFolder
from molbatch.training.screening import NO_FRAMES, Screen, Screening, SortedFrames, without
from molbatch.training.settings import TrainSettings
from molbatch.training.survey import Survey, has_state

# These names are stored, in this order, in a run's split.
PART_NAMES = ("training", "validation", "test", "isolated_atoms", "zero_weight", "outliers")
TRAINING, VALIDATION, TEST, ISOLATED, WEIGHTLESS, OUTLIERS = PART_NAMES


class Sources(NamedTuple):
    """The data of a run. Only `data` is divided, and `replay` is old data to mix in."""

    data: Dataset
    validation: Dataset | None = None
    test: Dataset | None = None
    replay: Dataset | None = None


@dataclass(frozen=True)
class Parts:
    """The survey of each part, whose frames keep their numbers from the source.

    Frames that are replayed are in the training part, and are numbered after the data's own.
    """

    sources: Sources
    screening: Screening
    training: Survey
    validation: Survey
    test: Survey
    isolated: Survey
    weightless: Survey
    outliers: Survey

    def by_name(self, of_source: bool = False) -> dict[str, Survey]:
        """Return the parts that have frames, or just those of them that were divided."""
        surveys = (
            self.training,
            self.validation,
            self.test,
            self.isolated,
            self.weightless,
            self.outliers,
        )
        apart = [
            n for n in (VALIDATION, TEST) if of_source and getattr(self.sources, n) is not None
        ]
        named = zip(PART_NAMES, surveys, strict=True)
        return {name: part for name, part in named if len(part) and name not in apart}

    def fingerprints(self) -> dict[str, str]:
        """Return the digests by which a checkpoint knows its data."""
        data, validation, _, replay = self.sources
        named = {TRAINING: data, VALIDATION: validation or data, "replay": replay}
        return {name: source.fingerprint() for name, source in named.items() if source is not None}

    def as_splits(self, settings: TrainSettings) -> Splits:
        data = self.sources.data
        parts, owners = self.by_name(of_source=True), np.zeros(len(data), dtype=np.int16)
        for number, part in enumerate(parts.values()):
            numbers = frame_numbers(part.frames).numpy()
            owners[numbers[numbers < len(data)]] = number
        about = {"names": list(parts), "by": settings.split_by, "seed": settings.seed}
        return Splits(data, owners, about)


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
    sources: Sources,
    settings: TrainSettings,
    cutoff: float | None,
    targets: Sequence[Target],
    has_positions: bool = True,
    fidelity_key: str | None = None,
    resumed: Screening | None = None,
) -> Parts:
    """Set aside isolated atoms and frames that must not count, split the rest, and survey all.

    Args:
        fidelity_key: The model's own, which the settings need not repeat.
        resumed: What the run left out, if it has begun already.
    """
    data, replay = sources.data, sources.replay
    apart = {VALIDATION: sources.validation, TEST: sources.test}
    for name, source in apart.items():
        if source is not None and getattr(settings, f"{name}_size"):
            raise MolbatchError(f"Give either {name} data or {name}_size, not both.")
    if replay is None and settings.replay_size is not None:
        raise MolbatchError("replay_size needs replay, the old data to mix in.")

    weights = RowWeights(settings)
    screen = Screen(weights, targets, settings.fidelity_key or fidelity_key, resumed)

    def sort(name: str, source: Dataset) -> SortedFrames:
        return screen.sort(name, source, *separate_isolated_atoms(source, cutoff))

    new, old = sort("data", data), SortedFrames() if replay is None else sort("replay data", replay)
    if len(new.weightless) and not len(new.usable):
        raise MolbatchError("There is nothing to learn: every frame has a weight of zero.")
    both = data if replay is None else Dataset.concat([data, replay])
    unfitted = {
        key: torch.cat([own, len(data) + old.unfitted.get(key, NO_FRAMES)])
        for key, own in new.unfitted.items()
    }

    def survey(name: str, positions: Tensor, source: Dataset = data) -> Survey:
        if name == TRAINING and replay is not None:
            drawn = _draw_replay(old.usable, len(positions), settings)
            source, positions = both, torch.cat([positions, len(data) + drawn])
        frames, fit = numbered_view(source, positions), name == TRAINING
        labels = () if name in (WEIGHTLESS, OUTLIERS) else targets
        return Survey(frames, labels, settings.group_by, weights, fit, has_positions, unfitted)

    rest = new.usable
    positions = {TRAINING: rest, VALIDATION: NO_FRAMES, TEST: NO_FRAMES, ISOLATED: new.isolated}
    if sizes := _held_out_sizes(settings, len(rest), sources.validation is not None):
        split = data[rest].split(training=None, **sizes, by=settings.split_by, seed=settings.seed)
        positions |= {name: rest[places] for name, places in split.positions.items()}
    parts = {name: survey(name, places) for name, places in positions.items()}

    # A bond-graph model gets by without an element, and a table has many rare ones.
    for name in apart if has_positions else ():
        if unseen := parts[name].elements - parts[TRAINING].elements:
            moved = _find_frames_to_move(parts[name], name, unseen, settings)
            positions[TRAINING] = torch.cat([positions[TRAINING], moved]).sort().values
            positions[name] = without(positions[name], moved)
            parts |= {part: survey(part, positions[part]) for part in (TRAINING, name)}
    for name, own, replayed in (
        (WEIGHTLESS, new.weightless, old.weightless),
        (OUTLIERS, new.outliers, old.outliers),
    ):
        parts[name] = survey(name, torch.cat([own, len(data) + replayed]), both)
    if (source := sources.validation) is not None:
        parts[VALIDATION] = survey(VALIDATION, sort("validation data", source).usable, source)
    if (source := sources.test) is not None:  # It is a yardstick, so no frame of it is left out.
        frames = numbered_view(source, separate_isolated_atoms(source, cutoff)[1])
        parts[TEST] = Survey(frames, targets, settings.group_by, positions=has_positions)
    if settings.patience is not None and not len(parts[VALIDATION]):
        raise MolbatchError("patience needs frames to validate on. Give some, or leave it out.")
    if settings.max_atoms is not None:
        _require_room(parts[TRAINING].frames, settings.max_atoms)
    return Parts(sources, screen.record, *(parts[name] for name in PART_NAMES))


def separate_isolated_atoms(data: Dataset, cutoff: float | None) -> tuple[Tensor, Tensor]:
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
        alone = count_pairs(batch, cutoff) == 0 if cutoff else ~is_periodic(batch)
        isolated[batch.column(DATASET_INDEX)] = tagged & alone & ~has_state(batch, CHARGE)
    return isolated.nonzero().flatten(), (~isolated).nonzero().flatten()


def _draw_replay(usable: Tensor, new: int, settings: TrainSettings) -> Tensor:
    """Return the positions of the old frames to train on, by default as many as the `new` ones."""
    size = settings.replay_size
    count = new if size is None else _count_frames(size, len(usable), "replay_size")
    order = torch.randperm(len(usable), generator=torch.Generator().manual_seed(settings.seed))
    return usable[order[:count]].sort().values


def _held_out_sizes(settings: TrainSettings, frames: int, has_validation: bool) -> dict[str, Any]:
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
