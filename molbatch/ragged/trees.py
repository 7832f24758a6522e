"""Between flat key paths and nested tensordicts. tensordict's private calls are all here."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase, is_non_tensor
from torch import Tensor

from molbatch.errors import MolbatchError
from molbatch.keys import Key
from molbatch.ragged.meta import NO_META, RESERVED_KEY, Meta, merge_meta


def new_node(entries: dict[str, Any], batch_size: Sequence[int], cls: Any = TensorDict) -> Any:
    """A tensordict of entries that are known to fit, without the constructor's checks."""
    return cls._new_unsafe(entries, torch.Size(batch_size), nested=False)


def build_tree(leaves: Mapping[Key, Any], batch_size: Sequence[int], cls: Any = TensorDict) -> Any:
    """A tensordict from key paths, with one batch size throughout."""
    entries: dict[str, Any] = {}
    groups: dict[str, dict[Key, Any]] = {}
    for key, value in leaves.items():
        if len(key) == 1:
            entries[key[0]] = value
        else:
            groups.setdefault(key[0], {})[key[1:]] = value
    for name, group in groups.items():
        entries[name] = build_tree(group, batch_size)
    return new_node(entries, batch_size, cls)


def is_group(value: Any) -> bool:
    """Whether an entry holds further fields. tensordict's wrappers for text do not."""
    if isinstance(value, Tensor):
        return False
    return type(value) is TensorDict or (isinstance(value, Mapping) and not is_non_tensor(value))


def batch_dims(group: Any) -> int:
    """A plain dict has none."""
    return getattr(group, "batch_dims", 0)


def leaves_of(tree: Mapping[str, Any] | TensorDictBase, prefix: Key = ()) -> dict[Key, Any]:
    """Every field under its key path. The reserved entry is left out."""
    leaves: dict[Key, Any] = {}
    for name, value in tree.items():
        path = (*prefix, *name) if isinstance(name, tuple) else (*prefix, name)
        if name == RESERVED_KEY:
            continue
        if is_group(value):
            leaves.update(leaves_of(value, path))
        else:
            leaves[path] = value
    return leaves


def text_entry(value: Any, batch_size: Sequence[int] = ()) -> Any:
    return NonTensorData(data=value, batch_size=list(batch_size))


def text_stack(values: Iterable[Any]) -> Any:
    """One entry a value, even when they are equal: tensordict would keep a single one."""
    return NonTensorStack(*(text_entry(value) for value in values))


def plain_text(entry: Any) -> Any:
    """The Python value in one of tensordict's wrappers: a list for each batch dimension."""
    if not is_non_tensor(entry):
        return entry
    return entry.tolist() if entry.batch_dims else entry.data


def flat_text(entry: Any, dims: int) -> list[Any]:
    """The values of a text entry over its first `dims` batch dimensions, in row order."""
    values = [plain_text(entry)]
    for _ in range(dims):
        values = [item for value in values for item in value]
    return values


def reserved_entry(meta: Meta, extras: Mapping[str, Mapping[Key, Tensor]], size: int) -> Any:
    """What a nested or padded batch keeps under the reserved key.

    The extras are [B] tensors such as presence masks, so tensordict's own indexing slices them.
    """
    leaves: dict[Key, Any] = {("meta",): text_entry(meta, [size])}
    for kind, tensors in extras.items():
        # Flat names, since a level and the fields inside it both have masks.
        leaves.update({(kind, _flat_name(key)): value for key, value in tensors.items()})
    return build_tree(leaves, [size])


def read_meta(entry: Any) -> Meta:
    """The declarations in a reserved entry, which may be None."""
    if entry is None:
        return NO_META
    if type(entry) is NonTensorData:
        return entry.data
    if is_group(entry):
        entry = entry.get("meta")
    if isinstance(entry, NonTensorStack):
        return merge_meta(flat_text(entry, entry.batch_dims))
    return entry if isinstance(entry, Meta) else entry.data


def read_extras(entry: Any, kind: str) -> dict[Key, Tensor]:
    """The [B] tensors of one kind in a reserved entry."""
    if entry is None or not is_group(entry) or entry.get(kind, None) is None:
        return {}
    return {_key_of(name): value.reshape(-1) for name, value in entry.get(kind).items()}


def _flat_name(key: Key) -> str:
    return "/".join(quote(part, safe="") for part in key)


def _key_of(name: str) -> Key:
    return tuple(unquote(part) for part in name.split("/"))


class Cast(NamedTuple):
    """A move to a device, and a cast that spares integers, masks and per-molecule floats."""

    device: Any
    dtype: torch.dtype | None
    non_blocking: bool

    @classmethod
    def of(cls, device: Any, dtype: Any, non_blocking: bool) -> Cast:
        if isinstance(device, torch.dtype):
            device, dtype = dtype, device
        if dtype is not None and not getattr(dtype, "is_floating_point", False):
            raise MolbatchError(
                f"Cannot cast molecules to {dtype!r}. Use a float dtype such as torch.float32."
            )
        try:
            device = torch.device(device) if isinstance(device, str) else device
        except RuntimeError:
            raise MolbatchError(f"{device!r} is not a device, such as 'cpu' or 'cuda'.") from None
        return cls(device, dtype, non_blocking)

    def move(self, tensor: Tensor) -> Tensor:
        if self.device is None:
            return tensor
        return tensor.to(self.device, non_blocking=self.non_blocking)

    def convert(self, key: Key, tensor: Tensor, in_level: bool) -> Tensor:
        if self.dtype and tensor.is_floating_point() and (in_level or key == ("cell",)):
            return tensor.to(self.dtype)
        return tensor
