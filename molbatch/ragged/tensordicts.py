"""These helpers read and build nested tensordicts by key path, and hold tensordict's private calls.

A tensordict keeps what its tensors cannot say under the reserved key "_molbatch". For one molecule
that entry is a `Meta`. For a nested or padded batch it is a group of the `Meta` and [B] tensors,
such as presence masks, which tensordict's own indexing slices along with the fields.
"""

from __future__ import annotations

import copyreg
import dataclasses
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TensorDictBase,
    is_non_tensor,
)
from tensordict._pytree import _register_td_node
from torch import Tensor

from molbatch.keys import Key
from molbatch.ragged.meta import NO_META, RESERVED_KEY, STANDARD_LEVELS, Meta, merge_meta

if TYPE_CHECKING:
    from molbatch.ragged.batch import Batch


# Users' pickles name this class by its path.
class DenseBatch(TensorDict):
    """This tensordict is a nested or padded batch. Make one with `mb.densify` or `mb.pad`.

    It has tensordict's methods, which `methods/` makes keep masks, batch ids and absence right.
    """

    # For a subclass, tensordict would ask torch this in code that torch.compile cannot trace.
    _has_mps = torch.backends.mps.is_available()


class LevelView(TensorDict):
    """`x["atoms"]` of a nested or padded batch gives this alias of the level, which knows `x`."""

    __slots__ = ("_owner",)

    @classmethod
    def _new_unsafe(cls, *args: Any, **kwargs: Any) -> TensorDict:
        return TensorDict._new_unsafe(*args, **kwargs)  # What is made from it has no owner.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copyreg.dispatch_table[TensorDict](alias(self, TensorDict))


_register_td_node(DenseBatch)
_register_td_node(LevelView)


class _HtmlHook:
    """Jupyter calls this to show a molecule, which so stays an exact TensorDict."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.entries = entries

    def __call__(self) -> str:
        from molbatch.viz.display import batch_html  # Slow, and only Jupyter needs it.

        return batch_html(new_node(self.entries, ()))

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # A pickle gets an inert value that torch.load allows.


def show_in_jupyter(molecule: Any) -> Any:
    """Give a single molecule the hook that Jupyter looks for, and return it."""
    if type(molecule) is TensorDict and not molecule.batch_size:
        molecule._repr_html_ = _HtmlHook(molecule._tensordict)
    return molecule


def alias(tree: TensorDictBase, kind: type[TensorDictBase]) -> Any:
    """Return the very same tensordict, with all its state shared, as an object of another class."""
    other = object.__new__(kind)
    other.__dict__ = tree.__dict__
    return other


def redirect_exit(result: TensorDictBase, source: TensorDictBase) -> None:
    """Make `with source.method() as result` write back to `source`, and not to an alias of it."""
    if last := result.__dict__.get("_last_op"):
        result._last_op = last[0], (*last[1][:2], weakref.ref(source))


def put_entry(tree: TensorDictBase, key: Key, value: object) -> None:
    """Set an entry that is known to fit, even in a locked tensordict."""
    node = tree._get_tuple(key[:-1], None) if key[:-1] else tree
    node._set_str(key[-1], value, inplace=False, validated=True, ignore_lock=True)
    if tree.is_locked:
        tree._erase_cache()


def new_node(entries: dict[str, Any], batch_size: Sequence[int]) -> TensorDict:
    """Build a tensordict of entries that are known to fit, without the constructor's checks."""
    return TensorDict._new_unsafe(entries, torch.Size(batch_size), nested=False)


def new_dense(entries: Mapping[Any, Any], batch_size: Sequence[int]) -> DenseBatch:
    """Build a nested or padded batch from its entries by key path."""
    return alias(build_tree(entries, batch_size), DenseBatch)


def build_tree(leaves: Mapping[Key, Any], batch_size: Sequence[int]) -> TensorDict:
    """Build a nested tensordict from key paths, with one batch size throughout."""
    entries: dict[str, Any] = {}
    groups: dict[str, dict[Key, Any]] = {}
    for key, value in leaves.items():
        if len(key) == 1:
            entries[key[0]] = value
        else:
            groups.setdefault(key[0], {})[key[1:]] = value
    for name, group in groups.items():
        entries[name] = build_tree(group, batch_size)
    return new_node(entries, batch_size)


def nest_leaves(leaves: Mapping[Key, Any]) -> dict[str, Any]:
    """Build nested dicts from key paths."""
    tree: dict[str, Any] = {}
    for (*groups, name), value in leaves.items():
        reduce(lambda group, part: group.setdefault(part, {}), groups, tree)[name] = value
    return tree


def is_group(value: object) -> bool:
    """Return whether an entry holds further fields. tensordict's wrappers for text do not."""
    if isinstance(value, Tensor):
        return False
    return type(value) is TensorDict or (isinstance(value, Mapping) and not is_non_tensor(value))


def inner_stacks(tree: Any) -> list[LazyStackedTensorDict]:
    """Return the lazy stacks among a tensordict's groups, such as `maybe_dense_stack` makes."""
    groups = filter(is_group, tree.values()) if isinstance(tree, TensorDict) else ()
    return [
        stack
        for group in groups
        for stack in ([group] if isinstance(group, LazyStackedTensorDict) else inner_stacks(group))
    ]


def is_uneven(group: object) -> bool:
    """Return whether a group is a lazy stack whose members differ in their keys or shapes."""
    if type(group) is TensorDict or not isinstance(group, LazyStackedTensorDict):
        return False
    members = map(leaves_of, group.tensordicts)
    return len({frozenset((k, v.shape) for k, v in one.items()) for one in members}) > 1


def batch_dims(group: object) -> int:
    """Return a tensordict's number of batch dimensions, and 0 for anything else."""
    return getattr(group, "batch_dims", 0)


def leaves_of(tree: Mapping[str, Any] | TensorDictBase, prefix: Key = ()) -> dict[Key, Any]:
    """Return every field under its key path, leaving out the reserved entry."""
    leaves: dict[Key, Any] = {}
    if prefix and is_uneven(tree):
        tree = {str(n): member for n, member in enumerate(getattr(tree, "tensordicts", ()))}
    for name, value in tree.items():
        path = (*prefix, *name) if isinstance(name, tuple) else (*prefix, name)
        if name == RESERVED_KEY:
            continue
        if is_group(value):
            leaves.update(leaves_of(value, path))
        else:
            leaves[path] = value
    return leaves


def copy_tree(
    tree: Any, change: Callable[[Key, Tensor], Tensor] | None = None, prefix: Key = ()
) -> Any:
    """Return new tensordicts around the same tensors, or around `change(key, tensor)` of each."""
    if is_group(tree):
        if is_uneven(tree):
            members = (copy_tree(member, change, prefix) for member in tree.tensordicts)
            return LazyStackedTensorDict(*members, stack_dim=tree.stack_dim)
        entries = {name: copy_tree(value, change, (*prefix, name)) for name, value in tree.items()}
        return new_node(entries, tree.batch_size)
    return change(prefix, tree) if change and isinstance(tree, Tensor) else tree


def text_entry(value: object, batch_size: Sequence[int] = ()) -> NonTensorData:
    """Wrap one Python value so that a tensordict can hold it."""
    return NonTensorData(data=value, batch_size=list(batch_size))


def text_stack(values: Iterable[object]) -> NonTensorStack:
    """Wrap each value on its own. Given equal values, tensordict would keep a single one."""
    return NonTensorStack(*(text_entry(value) for value in values))


def nested_text(values: Any, dims: int) -> NonTensorStack:
    """Wrap lists that are nested `dims` deep as a text entry with that many batch dimensions."""
    return NonTensorStack(
        *(nested_text(v, dims - 1) if dims > 1 else text_entry(v) for v in values)
    )


def plain_text(entry: Any) -> Any:
    """Return the Python value in a tensordict's wrapper, with a list for each batch dimension."""
    if not is_non_tensor(entry):
        return entry
    return entry.tolist() if entry.batch_dims else entry.data


def flat_text(entry: Any, dims: int) -> list[Any]:
    """Return the values of a text entry over its first `dims` batch dimensions, in row order."""
    values = [plain_text(entry)]
    for _ in range(dims):
        values = [item for value in values for item in value]
    return values


def reserved_entry(batch: Batch, **extras: Mapping[Key, Tensor]) -> TensorDict:
    """Build the reserved entry of a nested or padded batch, with further [B] tensors by kind."""
    # The batch's own levels are declared, because the new layout's shapes may not show them.
    meta, levels = batch.meta, frozenset(batch.offsets).difference(STANDARD_LEVELS)
    if levels != meta.levels:
        meta = dataclasses.replace(meta, levels=levels)
    return reserved_group(meta, {"present": batch.presence, **extras}, [batch.size])


def reserved_group(
    meta: Meta, extras: Mapping[str, Mapping[Key, Tensor]], batch_size: Sequence[int]
) -> TensorDict:
    """Build a reserved entry from declarations, and tensors of the batch's shape by kind."""
    leaves: dict[Key, Any] = {("meta",): text_entry(meta, batch_size)}
    for kind, tensors in extras.items():
        # The names are flat, since a level and the fields inside it both have masks.
        leaves.update({(kind, _flat_name(key)): value for key, value in tensors.items()})
    return build_tree(leaves, batch_size)


def meta_of(tree: Mapping[str, Any] | TensorDictBase) -> Meta:
    """Return the declarations of a molecule, or of a nested or padded batch."""
    return read_meta(tree.get(RESERVED_KEY, None))


def read_meta(entry: Any) -> Meta:
    """Return the declarations in a reserved entry, which may be None."""
    if entry is None:
        return NO_META
    if type(entry) is NonTensorData:
        entry = entry.data
    if isinstance(entry, Meta):
        return entry
    if isinstance(entry, str):
        return Meta.from_json(entry)
    if isinstance(entry, NonTensorStack):
        return merge_meta(map(read_meta, flat_text(entry, entry.batch_dims)))
    return read_meta(entry.get("meta", None))


def read_extras(entry: Any, kind: str) -> dict[Key, Tensor]:
    """Return the [B] tensors of one kind, such as "present", in a reserved entry."""
    if entry is None or not is_group(entry) or entry.get(kind, None) is None:
        return {}
    return {_key_of(name): value.reshape(-1) for name, value in entry.get(kind).items()}


def _flat_name(key: Key) -> str:
    return "/".join(quote(part, safe="") for part in key)


def _key_of(name: str) -> Key:
    return tuple(unquote(part) for part in name.split("/"))
