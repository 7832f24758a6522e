"""Checkpoints: one safetensors file, with the rest of the state as JSON and a checksum of both."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from molbatch.checks import check_version
from molbatch.errors import MolbatchError
from molbatch.nn.files import checksum, serialize
from molbatch.paths import replacing

FORMAT = "molbatch-checkpoint"
VERSION = 1


@dataclass
class Checkpoint:
    """A checkpoint holds named tensors, and a state of plain JSON values."""

    tensors: dict[str, Tensor]
    state: dict[str, Any]

    def write(self, path: Path) -> None:
        tensors = {
            name: tensor.detach().to("cpu", copy=True).contiguous()
            for name, tensor in self.tensors.items()
        }
        state = json.dumps(self.state)
        header = {"format": FORMAT, "version": str(VERSION), "state": state}
        with replacing(path) as temporary:
            temporary.write_bytes(
                serialize(tensors, {**header, "sha256": checksum(tensors, state)})
            )

    @classmethod
    def read(cls, path: Path) -> Checkpoint:
        try:
            with safe_open(path, "pt") as file:
                header = file.metadata() or {}
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}
        except (SafetensorError, OSError) as error:
            raise _damage_error(path, str(error)) from None
        if header.get("format") != FORMAT or not header.get("version", "").isdecimal():
            raise _damage_error(path, "it has no checkpoint's header")
        check_version(f"The checkpoint {path}", int(header["version"]), VERSION)
        if header.get("sha256") != checksum(tensors, header.get("state", "")):
            raise _damage_error(path, "its checksum does not match")
        try:
            return cls(tensors, json.loads(header["state"]))
        except (KeyError, ValueError, RecursionError):
            raise _damage_error(path, "its header cannot be read") from None

    def part(self, prefix: str) -> dict[str, Tensor]:
        """Return the tensors that were named `prefix/...`."""
        named = ((name.partition("/"), tensor) for name, tensor in self.tensors.items())
        return {name: tensor for (part, _, name), tensor in named if part == prefix}

    @torch.no_grad()
    def refill(self, prefix: str, live: Mapping[str, Tensor]) -> None:
        """Copy a part into the tensors of the same names."""
        saved = self.part(prefix)
        for name in sorted({*saved, *live}):
            if name not in saved or name not in live or saved[name].shape != live[name].shape:
                raise MolbatchError(
                    f"The checkpoint was made for another model: {prefix} {name!r} does not fit. "
                    "Resume with the model that the run began with."
                )
            if live[name].isfinite().all() and not saved[name].isfinite().all():
                raise MolbatchError(
                    f"In the checkpoint, {prefix} {name!r} is not finite. Start a new run from the "
                    "run's model file, with a lower learning rate."
                )
            live[name].copy_(saved[name])


def _damage_error(path: Path, reason: str) -> MolbatchError:
    return MolbatchError(
        f"The checkpoint {path} is damaged: {reason}. Restore it from a copy, or start a new run "
        f"elsewhere from the best weights, with --model {path.parent / 'model.safetensors'}."
    )
