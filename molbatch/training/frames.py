"""How training reads frames, runs a model on them, and names them in messages."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch import Tensor

from molbatch.data.dataset import Dataset, frame_numbers
from molbatch.errors import MolbatchError
from molbatch.geometry.structures import identify
from molbatch.io.repair import MARKS
from molbatch.keys import DATASET_INDEX, FILLER, Key
from molbatch.nn import Potential
from molbatch.nn.preparation import STRUCTURE_KEYS, input_keys
from molbatch.nn.targets import FORCES_TARGET, STRESS_TARGET, Target
from molbatch.ragged import Batch, as_keys
from molbatch.ragged.meta import keys_under

# These are the fields that any model reads, and those that mark a frame as incomplete.
FRAME_KEYS: tuple[Key, ...] = (*STRUCTURE_KEYS, *((mark,) for mark in MARKS))
NO_GROUP = "(none)"
_MOST_NAMED = 10


def frame_keys(model: Potential, frames: Dataset) -> list[Key]:
    """Return the fields and levels of some frames that a model reads, or that mark them."""
    available = as_keys(frames.keys())
    keys = dict.fromkeys([*FRAME_KEYS, *input_keys(model, available)])
    return [k for k in keys if k not in (FILLER, DATASET_INDEX) and keys_under(available, [k])]


def take_sample(frames: Dataset) -> Batch:
    """Return the first few frames with all their fields, to try a user's function on."""
    places = torch.arange(min(len(frames), 2))
    return frames.gather(places).with_fields({DATASET_INDEX: frame_numbers(frames, places.numpy())})


def predict_targets(model: Potential, batch: Batch, targets: Collection[Target]) -> Batch:
    """Return predictions, with forces and stress only if they are among the targets."""
    forces, stress = FORCES_TARGET in targets, STRESS_TARGET in targets
    # The only pairs here are those that the training loader has just found.
    return model(batch, forces=forces, stress=stress, reuse_pairs=True)


def group_names(batch: Batch, name: str) -> list[str]:
    """Return each frame's value of a field, as text."""
    if (name,) not in batch.fields:
        return [NO_GROUP] * batch.size
    column = batch.fields[name,]
    if column.ndim != 1:
        raise MolbatchError(f"To group by {name!r}, it must be one value a frame. Choose another.")
    values = zip(column.tolist(), batch.present(name).tolist(), strict=True)
    return [str(value) if held else NO_GROUP for value, held in values]


def name_frames(batch: Batch, picked: Tensor) -> str:
    """Return the frames that a [B] mask picks as text, such as "frames 3 ('water'), 8"."""
    rows = picked.nonzero().flatten().tolist()
    shown = [
        f"{number} ({name!r})" if isinstance(name, str) else str(number)
        for number, name in (identify(batch, row) for row in rows[:_MOST_NAMED])
    ]
    more = f" and {len(rows) - _MOST_NAMED} more" if len(rows) > _MOST_NAMED else ""
    return f"{'frame' if len(rows) == 1 else 'frames'} {', '.join(shown)}{more}"
