"""`History` keeps the last few frames of a running batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, overload

import torch
from tensordict import TensorDict
from torch import Tensor

from molbatch.checks import check_version, check_whole
from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged.batch import Batch
from molbatch.ragged.columns import Column, Indices, along_rows, as_positions
from molbatch.ragged.editing import like
from molbatch.ragged.layouts import MoleculeList, Molecules, MoleculesLike, SameLayout, pack
from molbatch.ragged.lazy import LazyStack
from molbatch.ragged.meta import KeyLike, as_keys, show_key
from molbatch.ragged.packed import join

MASK_KEY = ("history_mask",)
STATE_VERSION = 1


class History(torch.nn.Module):
    """A history keeps the last `length` frames of some fields, for molecules of fixed sizes.

    The buffers are allocated on the first push, and again only by `select` and `extend`. They hold
    values without gradients, follow `.to()` by the rules of `mb.to`, and are in `state_dict()`.

    Args:
        length: The number of frames, L.
        keys: The fields to keep, of any level or per molecule.
        out_keys: Where `push` puts each field's frames, in the field's own level. By default
            ("atoms", "forces") goes to ("atoms", "forces_history").
    """

    def __init__(
        self, length: int, keys: Iterable[KeyLike], out_keys: Iterable[KeyLike] | None = None
    ) -> None:
        super().__init__()
        self.length = check_whole("The length of a History", length)
        self.keys = as_keys(keys)
        default = [(*key[:-1], f"{key[-1]}_history") for key in self.keys]
        self.out_keys = default if out_keys is None else as_keys(out_keys)
        if not self.keys:
            raise MolbatchError("A History needs at least one key, such as ('atoms', 'forces').")
        if not len(self.keys) == len(self.out_keys) == len({*self.out_keys} - {MASK_KEY}):
            raise MolbatchError(
                f"out_keys needs a name of its own for each of the {len(self.keys)} keys, but is "
                f"{self.out_keys}."
            )
        # Each column is a ring along dimension 1, and `_oldest` is the slot written next.
        self._frames: Batch | None = None
        self._oldest = 0

    @overload
    def push(self, x: MoleculeList) -> LazyStack: ...
    @overload
    def push(self, x: dict[str, Any]) -> TensorDict: ...
    @overload
    def push(self, x: SameLayout) -> SameLayout: ...
    def push(self, x: Any) -> Molecules:
        """Record a frame.

        Returns:
            A new batch in the layout of `x`, with its fields and, oldest first, the frames of each
            key: a row of shape [...] becomes [L, ...]. "history_mask" [B, L] is false for the
            frames not yet filled, which are zero. Later pushes do not alter the result.
        """
        batch = pack(x)
        if self._frames is None:
            self._frames = self._allocate(batch)
        frames = self._frames
        self._check_fits(frames, batch)
        for key in self.keys:
            frames.column(key)[:, self._oldest] = batch.column(key).detach()
        frames.column(MASK_KEY)[:, self._oldest] = True
        self._oldest = (self._oldest + 1) % self.length
        names = zip((*self.keys, MASK_KEY), (*self.out_keys, MASK_KEY), strict=True)
        ordered = {out: frames.column(key).roll(-self._oldest, 1) for key, out in names}
        return like(batch.with_fields(ordered), x)

    forward = push

    def reset(self, mask: int | Indices | None = None) -> None:
        """Forget the frames of the molecules that a mask or index picks, or of all."""
        if self._frames is None:
            return
        frames = self._frames
        picked = torch.zeros(frames.size, dtype=torch.bool, device=frames.device)
        picked[as_positions(... if mask is None else mask, frames.size).to(frames.device)] = True
        for key in frames.fields:
            level, column = frames.level_of(key), frames.column(key)
            rows = picked[frames.batch_ids(level)] if level else picked
            column.masked_fill_(along_rows(rows, column), 0)

    @torch.inference_mode(False)
    def select(self, index: int | Indices) -> History:
        """Keep only these molecules, in this order, as `mb.select` does with the batch."""
        if self._frames is not None:
            positions = as_positions(index, self._frames.size)
            self._frames = self._frames.take(positions.to(self._frames.device))
        return self

    @torch.inference_mode(False)
    def extend(self, x: MoleculesLike) -> History:
        """Add the molecules of `x` at the end, with no frames yet, as `mb.cat` does."""
        if self._frames is not None and (joining := pack(x)).size:
            self._frames = join([self._frames, self._allocate(joining, self._frames)])
        return self

    def get_extra_state(self) -> dict[str, Any]:
        """Return the frames, oldest first, for `state_dict`."""
        state = {"version": STATE_VERSION, "length": self.length, "keys": self.keys}
        if self._frames is None:
            return state
        frames = self._frames.clone()
        columns = [frames.column(key).roll(-self._oldest, 1) for key in (*self.keys, MASK_KEY)]
        return {**state, "columns": columns, "offsets": frames.offsets}

    @torch.inference_mode(False)
    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Restore the frames from the result of `get_extra_state`."""
        check_version("This History", state["version"], STATE_VERSION)
        if (state["length"], as_keys(state["keys"])) != (self.length, self.keys):
            raise MolbatchError(
                f"The state is of History({state['length']}, {state['keys']}), but this is "
                f"History({self.length}, {self.keys}). Make one with the same length and keys."
            )
        self._frames, self._oldest = None, 0
        if "columns" in state:
            fields = dict(zip((*self.keys, MASK_KEY), state["columns"], strict=True))
            self._frames = Batch(len(fields[MASK_KEY]), fields, state["offsets"]).clone()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> History:
        if self._frames is not None:
            # `fn` hides its target. It casts if it brings two dtypes to one.
            probe = torch.empty(0, device=self._frames.device)
            single, double = fn(probe.float()), fn(probe.double())
            dtype = single.dtype if single.dtype == double.dtype else None
            self._frames = self._frames.to(single.device, dtype)
        return self

    @torch.inference_mode(False)
    def _allocate(self, batch: Batch, like_frames: Batch | None = None) -> Batch:
        """Return empty buffers for a batch. Joining molecules need not hold the fields yet."""
        source = batch if like_frames is None else like_frames
        device = source.device
        fields: dict[Key, Column] = {
            MASK_KEY: torch.zeros(batch.size, self.length, dtype=torch.bool, device=device)
        }
        offsets = {}
        for key, out in zip(self.keys, self.out_keys, strict=True):
            level, sample = source.level_of(key), source.column(key)
            if like_frames is None:
                _check_key(batch, key, out)
            shape = sample.shape[1 if like_frames is None else 2 :]
            rows = batch.rows(level) if level else batch.size
            fields[key] = torch.zeros(rows, self.length, *shape, dtype=sample.dtype, device=device)
            if level:
                offsets[level] = batch.level_offsets(level).to(device, copy=True)
        return Batch(batch.size, fields, offsets)

    def _check_fits(self, frames: Batch, batch: Batch) -> None:
        if batch.device != frames.device:
            raise MolbatchError(
                f"The History is on {frames.device} and the batch on {batch.device}. "
                "Move one with .to()."
            )
        if batch.size != frames.size or not all(
            torch.equal(offsets, batch.level_offsets(level))
            for level, offsets in frames.offsets.items()
        ):
            raise MolbatchError(
                f"The History holds {frames.size} molecules, and the {batch.size} pushed differ "
                "from them in number or sizes. Call select(index) when molecules leave or move, "
                "and extend(x) when they join."
            )
        for key in self.keys:
            kept, new = frames.column(key), batch.column(key)
            lossless = torch.promote_types(kept.dtype, new.dtype) == kept.dtype
            if kept.shape[2:] != new.shape[1:] or not lossless:
                raise MolbatchError(
                    f"The History keeps {show_key(key)} as {kept.dtype} {list(kept.shape[2:])}, "
                    f"but got {new.dtype} {list(new.shape[1:])}. Cast one of them with .to()."
                )


def _check_key(batch: Batch, key: Key, out: Key) -> None:
    if key in batch.index_keys():
        raise MolbatchError(
            f"{show_key(key)} holds indices, which a History cannot keep. Leave it out."
        )
    if batch.level_of(out) != batch.level_of(key):
        raise MolbatchError(
            f"The frames of {show_key(key)} cannot go to {show_key(out)}, which is in another "
            "level. Choose an out_key in the same one."
        )
