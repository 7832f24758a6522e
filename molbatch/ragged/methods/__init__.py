"""tensordict's own methods, and torch's functions of tensordicts, are made right for molecules.

Each method takes one of a few routes, by the table `_TABLE`. Most run tensordict's code on a
plain alias of the batch and mend what it gives. Importing this package installs them.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torch import Tensor

from molbatch.errors import MissingFieldError, MolbatchError, OutOfRangeError
from molbatch.ragged.jagged import note_most_rows
from molbatch.ragged.layouts import layout_of, pack, unbind
from molbatch.ragged.lazy import LazyStack, _FieldGroup
from molbatch.ragged.meta import RESERVED_KEY, KeyLike, as_key, is_key, missing_field
from molbatch.ragged.methods.arithmetic import (
    DTYPES,
    TESTS,
    cast_floats,
    compute,
    fill,
    float_fields,
    loss,
    reduce_fields,
    run_on_floats,
    where,
)
from molbatch.ragged.methods.arranging import assign, join_batches, rearrange, renumber
from molbatch.ragged.methods.calls import (
    Call,
    UnsupportedError,
    adopt,
    is_batch,
    is_lazy,
    names,
    plain,
    run,
    run_whole,
)
from molbatch.ragged.methods.conversions import (
    convert_layout,
    export,
    keep_text,
    pad_with_masks,
    save,
)
from molbatch.ragged.methods.entries import (
    COPYING_EDITS,
    UPDATES,
    edit,
    flatten_keys,
    list_entries,
    pop,
    split_keys,
)
from molbatch.ragged.methods.ledger import Ledger
from molbatch.ragged.padded import widths_of
from molbatch.ragged.segments import reduce
from molbatch.ragged.summary import describe
from molbatch.ragged.tensordicts import (
    DenseBatch,
    LevelView,
    alias,
    build_tree,
    leaves_of,
)


def _on_level(view: Any, call: Call) -> Any:
    """Run a method of `x["atoms"]` with the masks and absence that `x` knows of."""
    (x, (level, *deeper)), route = view._owner or (None, [""]), _ROUTES.get(call.name)
    writes = route in (edit, assign) and call.name not in COPYING_EDITS
    needs_owner = route in (cast_floats, reduce_fields, pad_with_masks) or (
        writes and not is_lazy(x)
    )
    if x is None or deeper or not needs_owner or level not in x:
        return call.on(view)
    if writes:
        ledger, result = Ledger(x), call.on(view)
        ledger.mend(x, keep_masks=False)
        return result
    alone, given = x.select(level), call.arguments()
    if route is pad_with_masks:
        padded = plain(alone.to_padded_tensor(given.get("padding", 0)))[level]
        return padded.set(given["mask_key"], padded["mask"]) if given.get("mask_key") else padded
    along_rows = given.get("dim") in (1, -1) and len(given) == 2 and x.batch_dims == 1
    if call.name in _BY_MOLECULE and along_rows:
        batch, how = pack(alone), _BY_MOLECULE[call.name]
        keys = [key for key, column in batch.fields.items() if isinstance(column, Tensor)]
        results = {key[1:]: reduce(batch, key, how) for key in keys}
        if how == "sum" and "mask" in view.keys():
            results["mask",] = batch.counts(level)
        return build_tree(results, x.batch_size)
    result = getattr(alone, call.name)(*call.args, **call.kwargs)
    return plain(result).get(level) if isinstance(result, TensorDictBase) else result


_ARITHMETIC = names(
    "abs acos add addcdiv addcmul asin atan ceil clamp clamp_max clamp_min cos cosh div erf erfc "
    "exp expm1 floor frac lerp lgamma log log10 log1p log2 maximum minimum mod mul neg "
    "pow reciprocal round rsub sigmoid sign sin sinh sqrt sub tan tanh trunc"
)
_OPERATORS = names(
    "abs add iadd imul ipow isub itruediv mod mul neg pow radd rmul rpow rsub rtruediv sub truediv"
)
_BY_MOLECULE = {"sum": "sum", "mean": "mean", "amax": "max", "amin": "min"}
_TABLE: dict[Callable[[Any, Call], Any], Iterable[str]] = {
    compute: [
        *_ARITHMETIC,
        *(f"{name}_" for name in _ARITHMETIC),
        *(f"__{name}__" for name in _OPERATORS),
        *TESTS,
        *names("apply apply_ named_apply"),
    ],
    cast_floats: ["to", "type", *DTYPES],
    reduce_fields: names(
        "all any amax amin cummax cummin logsumexp max mean min nanmean nansum norm prod quantile "
        "softmax std sum var"
    ),
    rearrange: names(
        "atleast_1d atleast_2d atleast_3d broadcast_to chunk expand expand_as flatten flip fliplr "
        "flipud gather masked_select moveaxis movedim narrow new_empty new_full new_ones new_zeros "
        "pad permute repeat repeat_interleave reshape roll rot90 split squeeze swapaxes swapdims "
        "tensor_split tile transpose unbind unflatten unsqueeze view"
    ),
    edit: [
        *UPDATES,
        *COPYING_EDITS,
        *names(
            "__delitem__ cat_tensors del_ fill_ pop popitem rename_key_ set set_ set_at_ "
            "setdefault stack_tensors"
        ),
    ],
    assign: names("__setitem__ update_at_ copy_at_"),
    fill: names("masked_fill masked_fill_ zero_"),
    where: ["where"],
    run_on_floats: ["requires_grad_", "backward"],
    keep_text: ["state_dict", "load_state_dict"],
    split_keys: ["split_keys", "separates"],
    flatten_keys: ["flatten_keys", "unflatten_keys"],
    pad_with_masks: ["to_padded_tensor"],
    convert_layout: ["densify", "to_lazystack"],
    save: names("consolidate dumps memmap memmap_ memmap_like save"),
    run_whole: names("contiguous to_tensordict to_h5 to_zarr"),
    export: names(
        "cat_from_tensordict pack stack_from_tensordict to_csv to_json to_namedtuple to_pandas "
        "to_parquet to_struct_array"
    ),
}
_ROUTES = {name: route for route, listed in _TABLE.items() for name in listed}
_LAZY_ROUTES = dict.fromkeys(["pop", "del_", "__delitem__"], pop)
_LAZY_ROUTES |= {"items": list_entries, "values": list_entries}
_LAZY_ROUTES |= {"update_at_": edit, "copy_at_": edit, "state_dict": save, "load_state_dict": run}
# These only look, or need the batch itself and not an alias. Any other method is simply `run`.
_UNTOUCHED = names(
    "dim get is_empty items keys lock_ map map_iter ndimension numel set_non_tensor size unlock_ "
    "values"
)
_ERRORS: dict[type[Exception], type[MolbatchError]] = {
    KeyError: MissingFieldError,
    IndexError: OutOfRangeError,
    **dict.fromkeys([RuntimeError, ValueError, TypeError, AttributeError], UnsupportedError),
}
_NATIVE: dict[Any, Any] = {
    DenseBatch: TensorDict,
    LevelView: TensorDict,
    LazyStack: LazyStackedTensorDict,
    _FieldGroup: LazyStackedTensorDict,
}


def _explain(name: str, action: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run an action, and turn the errors of tensordict and torch into ones with a way out."""
    try:
        return action(*args, **kwargs)
    except tuple(_ERRORS) as error:
        # Ours are clear already, and a caller may be waiting for others, as for lack of memory.
        if type(error).__module__.partition(".")[0] not in ("builtins", "tensordict"):
            raise
        kind = next(ours for theirs, ours in _ERRORS.items() if isinstance(error, theirs))
        reason = str(error.args[0] if error.args else error).rstrip(".")
        advice = (
            "If the arguments are right, select the fields that it should act on, or call it on "
            "mb.pad(x), where every field is an ordinary tensor."
        )
        advice = (
            "Give a key or position that the batch has." if kind is not UnsupportedError else advice
        )
        raise kind(f"tensordict cannot do this {name}: {reason}. {advice}") from error


def _install(cls: type, name: str, route: Callable[[Any, Call], Any]) -> None:
    native = getattr(_NATIVE[cls], name)

    @functools.wraps(native)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Under torch.vmap, a lazy stack has hooks and poses as one molecule.
        if torch.compiler.is_compiling() or (cls is LazyStack and self._hook_out):
            return native(self, *args, **kwargs)
        call = Call(name, args, kwargs)
        # Without its reserved entry, as after `clear`, it is a tensordict like any other.
        is_bare = cls is DenseBatch and route is not flatten_keys and not is_batch(self)
        return _explain(name, run if is_bare else route, self, call)

    setattr(cls, name, method)


def _get_entry(self: Any, index: Any) -> Any:
    """Do `x[index]` for a nested or padded batch, or for one of its levels."""
    if torch.compiler.is_compiling():
        return TensorDict.__getitem__(self, index)
    if not is_key(index):
        return _explain("indexing", rearrange, self, Call("__getitem__", (index,), {}))
    try:
        entry = TensorDict.__getitem__(self, index)
    except KeyError:
        raise missing_field(as_key(index), leaves_of(self)) from None
    return _hand_out(self, index, entry)


def _get(self: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
    entry = TensorDict.get(self, key, *args, **kwargs)
    return (
        entry if torch.compiler.is_compiling() or not is_key(key) else _hand_out(self, key, entry)
    )


def _hand_out(x: Any, key: KeyLike, entry: Any) -> Any:
    """Return a jagged field that pads to its longest rows, or a level that knows its batch."""
    if isinstance(entry, Tensor):
        if entry.is_nested:
            note_most_rows(entry)
    elif key != RESERVED_KEY and isinstance(entry, TensorDict) and type(x) is DenseBatch:
        entry = alias(entry, LevelView)
        entry._owner = x, as_key(key)
    return entry


def _torch_function(
    cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    name, kwargs = getattr(function, "__name__", ""), kwargs or {}
    native = _NATIVE[cls].__torch_function__
    if torch.compiler.is_compiling() or not args:
        return native(function, types, args, kwargs)
    if function in (torch.cat, torch.stack):
        return _explain(name, join_batches, function, *args, **kwargs)
    if name.endswith("_loss") and is_batch(args[0]):
        return _explain(name, loss, function, *args, **kwargs)
    if function is torch.where and len(args) == 3 and is_batch(args[1]):
        return args[1].where(args[0], args[2], **kwargs)
    if function is torch.zeros_like and is_batch(args[0]) and layout_of(args[0]) == "padded":
        return renumber(adopt(function(plain(args[0]), *args[1:], **kwargs)))
    if name.endswith("_like") and is_batch(args[0]):
        return args[0].apply(lambda value: function(value, *args[1:], **kwargs))
    if function is torch.autograd.grad:
        args = [
            tuple(map(float_fields, one)) if type(one) is tuple else float_fields(one)
            for one in args
        ]
    if function is torch.gather:
        return args[0].gather(*args[1:], **kwargs)
    return _explain(name, native, function, types, args, kwargs)


def _describe(self: DenseBatch) -> str:
    title = "Padded batch" if (widths := widths_of(self)) else "Nested batch"
    title += f" {list(self.batch_size)}" * (self.batch_dims != 1)
    padding = ", ".join(f"{width} {level}" for level, width in widths.items())
    with contextlib.suppress(MolbatchError, RuntimeError):  # Such as on the meta device.
        if is_batch(self):
            return describe(pack(self), title) + f"\n  padded to {padding}" * bool(widths)
    return repr(plain(self))


def _install_all() -> None:
    for cls in _NATIVE:
        routes = _ROUTES | _LAZY_ROUTES if cls is LazyStack else _ROUTES
        is_level = cls in (LevelView, _FieldGroup)
        for name in dir(cls):
            is_method = inspect.isfunction(inspect.getattr_static(cls, name))
            is_wanted = name in routes or not (name.startswith("_") or name in _UNTOUCHED)
            if is_method and is_wanted and name not in vars(cls):
                _install(cls, name, _on_level if is_level else routes.get(name, run))
    DenseBatch.__torch_function__ = LazyStack.__torch_function__ = classmethod(_torch_function)
    DenseBatch.__getitem__ = DenseBatch.__getitems__ = LevelView.__getitem__ = _get_entry
    DenseBatch.get = LevelView.get = _get
    DenseBatch.__repr__ = _describe  # type: ignore[assignment]
    DenseBatch._repr_html_ = LazyStack._repr_html_
    LazyStack.__getitems__ = LazyStack.__getitem__
    LazyStack.unbind = LazyStackedTensorDict.unbind  # It is right as it is, and loops call it.
    LazyStack.requires_grad = property(lambda x: any(one.requires_grad for one in unbind(x)))


_install_all()
