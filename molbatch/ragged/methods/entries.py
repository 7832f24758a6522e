"""These routes set, rename, list and remove fields."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from molbatch.ragged.layouts import layout_of, unbind
from molbatch.ragged.lazy import _FieldGroup, to_lazy
from molbatch.ragged.matrices import square_mask
from molbatch.ragged.meta import (
    MATRICES,
    RESERVED_KEY,
    as_key,
    is_key,
    is_reserved_in_level,
    missing_field,
    outdates_pairs,
    show_key,
)
from molbatch.ragged.methods.calls import (
    Call,
    UnsupportedError,
    adopt,
    in_layout_of,
    is_batch,
    is_lazy,
    names,
    plain,
    restack,
    run,
    run_whole,
    trees_of,
)
from molbatch.ragged.methods.ledger import Ledger
from molbatch.ragged.padded import masks_of
from molbatch.ragged.tensordicts import (
    LevelView,
    is_group,
    leaves_of,
    meta_of,
    read_extras,
)

UPDATES = names("update update_ copy_ replace")
COPYING_EDITS = names("select exclude replace rename_keys filter_non_tensor_data")
_REMOVALS = names("exclude del_ __delitem__ pop")
_IN_PLACE = names("update_ copy_ set_ set_at_ fill_ update_at_ copy_at_")


def edit(x: Any, call: Call) -> Any:
    """Set, rename or remove fields, and let masks, absence and declarations follow."""
    named = [as_key(value)[0] for value in call.args if is_key(value)]
    if RESERVED_KEY in named and call.name != "select":
        return run(x, call)  # Whoever names the reserved entry keeps the books.
    if MATRICES in named or call.name == "update":
        _check_matrices_land(x, call)
    if call.name == "select" and _is_plain_table(x, named):
        return run(x, call)
    if _needs_no_mending(x, call):
        return adopt(_edit_lazy(x, call)) if is_lazy(x) else call.on(x)
    ledgers = list(map(Ledger, trees_of(x)))
    sources: Sequence[Ledger | None] = [None] * len(ledgers)
    if call.name in UPDATES and call.args and is_batch(call.args[0]):
        call = in_layout_of(x, call)
        other = call.args[0]
        if other.batch_size == x.batch_size and ledgers:
            sources = theirs = list(map(Ledger, trees_of(other)))
            _check_same_molecules(ledgers[0], theirs[0], call)
            call = call._replace(args=(plain(other).exclude(RESERVED_KEY), *call.args[1:]))
    for level in (one for one in call.args if isinstance(one, LevelView) and not is_lazy(x)):
        # As in y["atoms"] = x["atoms"], a level brings along what its batch knows of it.
        if level._owner[0].batch_size == x.batch_size:
            sources = [Ledger(level._owner[0])]
    result = _edit_lazy(x, call) if is_lazy(x) else _edit_dense(x, call)
    edited = result if call.name in COPYING_EDITS and isinstance(result, TensorDictBase) else x
    if edited.batch_size != x.batch_size:
        return adopt(result)
    writes_into = call.name in _IN_PLACE or (
        call.name in ("set", "update") and call.kwargs.get("inplace")
    )
    for ledger, tree, source in zip(ledgers, trees_of(edited), sources, strict=False):
        if call.name in _REMOVALS:
            gone = [(level,) for level in ledger.levels if level not in tree.keys()]
            plain(tree).exclude(*ledger.meta.dependents(gone), inplace=True)
        written = ledger.untracked_keys() if writes_into else ()
        ledger.mend(tree, source, keep_masks=call.name == "select", written=written)
    return adopt(result)


def _check_matrices_land(x: Any, call: Call) -> None:
    """Refuse values for the padded matrices of a molecule that has none, which its mask hides."""
    masks = masks_of(x) if not is_lazy(x) and meta_of(x).square else {}
    if not masks.keys() >= {MATRICES, "atoms"} or not call.args or is_batch(call.args[0]):
        return
    if call.name != "update" and len(call.args) < 2:
        return  # It names a field, but gives no value.
    given = call.args[0] if call.name == "update" else {call.args[0]: call.args[1]}
    hidden = square_mask(masks["atoms"], ~masks[MATRICES].flatten(-2).any(-1))
    for key, value in leaves_of(given).items():
        fits = isinstance(value, Tensor) and value.shape[: hidden.ndim] == hidden.shape
        is_field = key[0] == MATRICES and not is_reserved_in_level(key)
        if is_field and fits and value[hidden].nan_to_num().any():
            raise UnsupportedError(
                f"Some molecules have no matrices, so their entries of {show_key(key)} would be "
                "lost. Set the field on a lazy stack, or make it 0 where the level's mask is false."
            )


def _is_plain_table(x: Any, top_keys: list[str]) -> bool:
    """Return whether these are fields that every molecule holds, and so need no books kept."""
    trees = trees_of(x)
    held = all(
        name in tree.keys() and not is_group(tree.get(name)) for tree in trees for name in top_keys
    )
    partly_held = () if is_lazy(x) else read_extras(x.get(RESERVED_KEY), "present")
    return bool(trees) and held and not any((name,) in partly_held for name in top_keys)


def _needs_no_mending(x: Any, call: Call) -> bool:
    """Return whether this is one of the usual edits that tensordict gets right, and far faster."""
    if is_lazy(x):
        brings_more = "rename" in call.name or any(map(is_batch, call.args))
        metas = map(meta_of, unbind(x))
        return not brings_more and all(m.cutoff is None and not m.needs_version_2 for m in metas)
    if call.name not in ("set", "__setitem__") or len(call.args) != 2 or not is_key(call.args[0]):
        return False
    key, value = as_key(call.args[0]), call.args[1]
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    partly_held = read_extras(x.get(RESERVED_KEY), "present")
    return is_float and not outdates_pairs(key) and key not in partly_held


def _edit_dense(x: Any, call: Call) -> Any:
    if call.name in ("update_", "copy_") and call.args and layout_of(x) == "nested":
        # torch cannot copy many jagged tensors in one call, as these two would have it do.
        keys = [key for key in leaves_of(call.args[0]) if key in x.keys(True)]
        call = Call(
            "update", call.args[:1], {"keys_to_update": keys, **call.kwargs, "inplace": True}
        )
    return call.on(x)


def _edit_lazy(x: Any, call: Call) -> Any:
    """Edit each molecule by itself, where tensordict would stop at the first to lack a field."""
    if call.name == "rename_key_":
        return x._rename(*call.args, **call.kwargs)
    if call.name not in ("select", "exclude", "rename_keys"):
        return call.on(x)
    if not x.batch_size.numel() and x.fields_if_empty is not None and call.name != "rename_keys":
        return to_lazy(getattr(x.fields_if_empty, call.name)(*call.args))
    if call.name != "exclude":
        keys = call.args if call.name == "select" else call.arguments()["mapping"]
        for key in (key for key in keys if call.kwargs.get("strict", True) and key not in x):
            raise missing_field(as_key(key), x._all_keys())
        call = call._replace(kwargs=call.kwargs | {"strict": False})
    if call.name == "select":
        call = call._replace(args=(*call.args, RESERVED_KEY))
    return restack(x, [call.on(one) for one in unbind(x)])


def _check_same_molecules(ledger: Ledger, source: Ledger, call: Call) -> None:
    renewed = {} if call.kwargs.get("keys_to_update") else source.fields
    if not ledger.has_same_rows(source, {key[0] for key in ledger.fields if key not in renewed}):
        raise UnsupportedError(
            f"{call.name} was given molecules of other sizes, which do not fit the fields that "
            "stay. To replace molecules, assign them, as in x[:] = other."
        )


def pop(x: Any, call: Call) -> Any:
    """Remove a field of a lazy stack, which may be uneven or held by only some molecules."""
    given = call.arguments()
    if (key := as_key(given["key"])) not in x:
        if "default" in given:
            return given["default"]
        raise missing_field(key, x._all_keys())
    x._writable_molecules()
    value = x[key] if call.name == "pop" else x
    edit(x, Call("exclude", (key,), {"inplace": True}))
    if isinstance(value, _FieldGroup):
        value._owner = None
    return value


def split_keys(x: Any, call: Call) -> Any:
    """Part the fields as `select` and `exclude` do."""
    if "default" in call.kwargs:
        return run_whole(x, call)
    sets = call.args if call.name == "split_keys" else [call.args]
    parts = [x.select(*keys, strict=call.kwargs.get("strict", True)).copy() for keys in sets]
    in_place = call.name == "separates" or call.kwargs.get("inplace", False)
    rest = (x if in_place else x.copy()).exclude(
        *(key for keys in sets for key in keys), inplace=True
    )
    return (*parts, rest) if call.name == "split_keys" else parts[0]


def flatten_keys(x: Any, call: Call) -> Any:
    """Flatten or restore the keys of each molecule, or of a nested or padded batch."""
    if is_lazy(x) and x.batch_size.numel():
        result = restack(x, [call.on(one) for one in unbind(x)])
    else:
        result = call.on(x)
        result.__class__ = type(x)
    for tree in trees_of(result):
        # tensordict gives a restored level the batch's shape, where its own is longer.
        for level, mask in masks_of(tree).items() if not is_lazy(x) else ():
            tree.get(level).batch_size = mask.shape
    return result


def list_entries(x: Any, call: Call) -> Any:
    """Give a lazy stack's uneven fields as lists, as indexing does."""
    try:
        return list(call.on(x))
    except RuntimeError:
        items = [(key, x[key]) for key in call._replace(name="keys").on(x)]
        return items if call.name == "items" else [value for _, value in items]
