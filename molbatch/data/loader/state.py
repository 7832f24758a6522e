"""A loader's place in its epochs is saved as a state, from which another loader can resume."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from molbatch.checks import check_version, check_whole
from molbatch.data.dataset import Dataset
from molbatch.errors import MolbatchError

# A change to which molecules a seed puts in which batch needs a new version too.
VERSION = 1
_ENTRIES = {"version", "epoch", "step", "seed", "data", "molecules", "world_size", "settings"}
_START_AFRESH = "To go on regardless, skip the state and call set_epoch."


@dataclass
class Place:
    """A place says how far a loader has come.

    Attributes:
        epoch: The epoch under way.
        step: Its batches handed out so far.
        extent: The molecules and ranks that those steps were planned for.
        resuming: Whether the coming pass continues this epoch, and does not count it as spent.
    """

    epoch: int
    step: int = 0
    extent: tuple[int, int] = (0, 0)
    resuming: bool = False

    def next_start(self, extent: tuple[int, int]) -> tuple[int, int]:
        """Return the epoch and step at which the next pass begins."""
        if self.step == 0 or (self.resuming and extent == self.extent):
            return self.epoch, self.step
        return self.epoch + 1, 0

    def advance(self, last: bool) -> None:
        """Count a batch as handed out. After the `last` of an epoch, the next epoch begins."""
        self.epoch, self.step = (self.epoch + 1, 0) if last else (self.epoch, self.step + 1)
        self.resuming = False


def save_state(place: Place, seed: int, data: Dataset, settings: dict[str, Any]) -> dict[str, Any]:
    """Return a state of plain values. Its keys, and those of `settings`, are a stored format."""
    molecules, world_size = place.extent if place.step else (len(data), 0)
    return {
        "version": VERSION,
        "epoch": place.epoch,
        "step": place.step,
        "seed": seed,
        "data": data.fingerprint(),
        "molecules": molecules,
        "world_size": world_size,
        "settings": settings,
    }


def restore_state(
    state: Mapping[str, Any], data: Dataset, settings: dict[str, Any], extent: tuple[int, int]
) -> tuple[Place, int]:
    """Return a state's place and seed, if this loader would give the same batches from there."""
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int):
        check_version("This loader state", version, VERSION)
    if version != VERSION or not state.keys() >= _ENTRIES:
        raise MolbatchError("This is not a loader's state. Pass the result of loader.state_dict().")
    if state["molecules"] != extent[0] or state["data"] != data.fingerprint():
        raise MolbatchError(
            f"This loader state is from other data: {state['molecules']} molecules that differ in "
            f"content or order from the {extent[0]} here. {_START_AFRESH}"
        )
    epoch, step, seed = (check_whole(name, state[name], 0) for name in ("epoch", "step", "seed"))
    before, now = dict(state["settings"]), dict(settings)
    if step:
        before["world_size"], now["world_size"] = state["world_size"], extent[1]
    for name in now | before:
        if before.get(name) != (value := now.get(name)):
            raise MolbatchError(
                f"This loader state was saved with {name}={before.get(name)!r}, but the loader "
                f"has {value!r}, which gives other batches. Use the same. {_START_AFRESH}"
            )
    return Place(epoch, step, extent, resuming=step > 0), seed
