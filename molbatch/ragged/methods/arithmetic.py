"""These routes compute on the fields, and leave out masks, padding and what is absent."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from molbatch.keys import Key
from molbatch.ragged.columns import Cast, is_inexact
from molbatch.ragged.layouts import layout_of, pad, unbind
from molbatch.ragged.meta import RESERVED_KEY
from molbatch.ragged.methods.arranging import renumber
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
    trees_of,
)
from molbatch.ragged.methods.ledger import Ledger
from molbatch.ragged.tensordicts import (
    build_tree,
    copy_tree,
    inner_stacks,
    is_uneven,
    leaves_of,
    meta_of,
)

TESTS = names(
    "isfinite isnan isneginf isposinf isreal bitwise_and logical_and __eq__ __ne__ __lt__ __le__ "
    "__gt__ __ge__ __and__ __rand__ __or__ __ror__ __xor__ __rxor__ __invert__"
)
DTYPES = {
    name: getattr(torch, name)
    for name in names(
        "float double half bfloat16 float16 float32 float64 bool int int8 int16 int32 int64 uint8 "
        "uint16 uint32 uint64 complex32 complex64 complex128 qint8 qint32 quint8 quint4x2"
    )
}


def compute(x: Any, call: Call) -> Any:
    """Apply arithmetic, a test or a function to the fields alone. What is absent stays so."""
    given = {
        name for name, value in call.kwargs.items() if value is not None and value is not False
    }
    reshapes = "batch_size" in given and torch.Size(call.kwargs["batch_size"]) != x.batch_size
    if reshapes or given & {"call_on_nested", "is_leaf", "out"}:
        return renumber(run(x, call))
    if not trees_of(x):
        return x[:]
    if is_lazy(x) and any(is_uneven(one) for tree in unbind(x) for one in inner_stacks(tree)):
        return run(x, call)
    call = in_layout_of(x, call)
    if not is_lazy(x):
        return adopt(_compute_tree(x, call))
    kwargs = {k: v for k, v in call.kwargs.items() if k not in ("batch_size", "names")}
    pieces = call._replace(kwargs=kwargs).map(functools.partial(_by_molecule, x))
    results = [_compute_tree(one, pieces.map(itemgetter(n))) for n, one in enumerate(unbind(x))]
    # A comparison with something unrelated gives a plain answer.
    return results[0] if isinstance(results[0], bool) else restack(x, results)


def _by_molecule(x: Any, value: Any) -> Sequence[Any]:
    """Return the part of an argument that goes with each molecule of a lazy stack."""
    if isinstance(value, TensorDictBase) and value.batch_dims:
        if value.batch_size != x.batch_size:
            value = value.expand(x.batch_size)
        return unbind(value) if is_lazy(value) else value.reshape(-1).unbind(0)
    if isinstance(value, Tensor) and value.ndim:
        return value.expand(x.batch_size).flatten().unbind()
    return [value] * x.batch_size.numel()


def _compute_tree(tree: Any, call: Call) -> Any:
    has_books = is_batch(tree) or meta_of(tree).cutoff is not None
    if "apply" in call.name and not has_books and not call.operands():
        return call.on(tree)
    ledger, others = Ledger(tree), {id(one): Ledger(one) for one in call.operands()}
    is_function, is_equality = "apply" in call.name, call.name in ("__eq__", "__ne__")
    unlike = [one for one in others.values() if not ledger.has_same_rows(one, ledger.levels)]
    if unlike and is_equality and ledger.masks:
        return call.map(_without_books).on(_without_books(tree))  # The masks will differ.
    # A cleared batch stands for zeros of any size, so a sum that starts from it gains the masks.
    if unlike and ledger.is_cleared():
        return renumber(run(tree, call))
    if not all(one.is_cleared() for one in unlike):
        raise UnsupportedError(
            f"The batches of {call.name} hold molecules of different sizes, so their rows do not "
            "match. Compare batches with mb.equal, and their sizes with mb.counts."
        )

    def keys_of(one: Ledger) -> list[Key]:
        keys = list(one.fields) if is_equality else one.numeric_keys()
        is_arithmetic = not is_function and call.name not in TESTS
        return [key for key in keys if not (is_arithmetic and one.is_identity(key))]

    # torch has few operations for jagged tensors, so all but a user's function get their rows.
    keys, as_rows = (
        keys_of(ledger),
        ledger.is_nested and not is_function and "fill" not in call.name,
    )

    def strip(value: Any) -> Any:
        if (other := others.get(id(value))) is not None:
            return other.bare(keys_of(other), as_rows)
        is_spread = as_rows and isinstance(value, Tensor) and value.ndim
        return ledger.spread(value.expand(ledger.shape), keys) if is_spread else value

    ledgers = (ledger, *others.values())
    absent, alike = {}, [one for one in ledgers if one.shape == ledger.shape and one not in unlike]
    for key in keys:
        masks = [one.absent(key) for one in alike if key in one.fields]
        known = [mask for mask in masks if mask is not None]
        # Where just one of two batches holds a field, they are unequal, and have no sum.
        if known and not is_equality:
            absent[key] = torch.stack(known).any(0)
        elif known:
            absent[key] = torch.stack(known).all(0) & (len(known) == len(masks))
    bare, zeros = ledger.bare(keys, as_rows), ledger.zero_padding(keys)
    result = call.map(strip).on(bare)
    if not isinstance(result, TensorDictBase):
        return result
    results = leaves_of(result)
    if as_rows:
        results = {
            k: ledger.fields[k] if result is bare else ledger.like_field(k, v)
            for k, v in results.items()
        }
    move = _find_move(ledger, call) if is_function and not others else None
    if result is bare:
        return ledger.with_results(keys, results, absent, zeros, True, move)
    result = ledger.with_results(keys, results, absent, zeros, False, move)
    return _keep_names(result, tree, call.kwargs.get("device", tree.device))


def _keep_names(result: Any, source: Any, device: Any) -> Any:
    """Give a new tensordict the dimension names of another, and a device if there is one."""
    if any(source.names):
        result.names = source.names
    return result if device is None else result.to(device)


def _without_books(value: Any) -> Any:
    return plain(value).exclude(RESERVED_KEY) if is_batch(value) else value


def _find_move(ledger: Ledger, call: Call) -> Callable[[Tensor], Tensor] | None:
    """Return the function of an `apply` if it moves padded molecules about, as `t[order]` does."""
    if call.name != "apply" or not call.args or not ledger.masks or not ledger.shape:
        return None
    function, mask = call.args[0], next(iter(ledger.masks.values()))
    places = torch.arange(mask.numel(), device=mask.device).view(mask.shape)
    try:
        moved = function(places.clone())
        if moved.device != places.device or moved.shape != places.shape or moved.equal(places):
            return None
        return function if moved.flatten().sort().values.equal(places.flatten()) else None
    except Exception:  # A function that cannot take these integers does not merely move them.
        return None


def fill(x: Any, call: Call) -> Any:
    """Fill the fields. Zeros also clear a padded batch's masks, which leaves empty places."""
    value = call.arguments().get("value", 0)
    clears = layout_of(x) == "padded" and isinstance(value, int | float) and value == 0
    return renumber(run(x, call)) if clears else compute(x, call)


def where(x: Any, call: Call) -> Any:
    """Take each molecule from one of two batches."""
    given = call.arguments()
    if not is_batch(given["other"]) or given.keys() - {"self", "condition", "other"}:
        return compute(x, call)
    others = ~given["condition"].expand(x.batch_size)
    result = x.clone()
    result[others] = given["other"][others].clone()
    return result


def cast_floats(x: Any, call: Call) -> Any:
    """Cast to a float dtype as `mb.to` does, and to any other as arithmetic does."""
    given = (*call.args, *call.kwargs.values())
    dtypes = [one.dtype if isinstance(one, Tensor) else one for one in given]
    dtypes = [one for one in dtypes if isinstance(one, torch.dtype)]
    dtype = DTYPES.get(call.name) or next(iter(dtypes), None)
    if dtype is None and call.name == "to":
        return run(x, call)
    if dtype is None or not dtype.is_floating_point or call.kwargs.get("cast_filter"):
        return compute(x, call)
    if is_lazy(x):
        return x.to(dtype)
    cast, levels = Cast(None, dtype, False), Ledger(x).levels
    if call.name == "to":  # tensordict moves the tensors, and this filter stops it from casting.
        x = call._replace(kwargs=call.kwargs | {"cast_filter": lambda *_: False}).on(x)
    result = copy_tree(x, lambda key, value: cast.convert(key, value, key[0] in levels))
    if call.kwargs.get("inplace"):
        plain(x).update(result)
        return x
    # It shares all tensors with `x` or none, so that assigning to it cannot half change `x`.
    old, new = leaves_of(x), leaves_of(result)
    made = {key for key in old if isinstance(old[key], Tensor) and new[key] is not old[key]}
    if made:
        result = copy_tree(result, lambda key, value: value if key in made else value.clone())
    return adopt(_keep_names(result, x, x.device))


def reduce_fields(x: Any, call: Call) -> Any:
    """Reduce over real rows and held values only."""
    dim = call.arguments().get("dim")
    if dim is None and call.name != "logsumexp":  # That one runs over the batch dimensions.
        return call.on(_real_values(x))
    if dim == "feature" and not call.kwargs.get("reduce") and layout_of(x) == "padded":
        return compute(x, call)
    ledger = Ledger(x if layout_of(x) == "padded" else pad(x).reshape(x.batch_size))
    keys = ledger.numeric_keys()
    if any(ledger.real_values(key).numel() < ledger.fields[key].numel() for key in keys):
        raise UnsupportedError(
            f"{call.name} along a dimension would count padding or absent values. Use "
            "mb.reduce(x, key) for a result for each molecule, or select fields that all "
            "molecules hold in one shape."
        )
    return call.on(ledger.bare(keys))


def _real_values(x: Any) -> TensorDict:
    """Return each numeric field as one flat tensor of its real values."""
    parts: dict[Key, list[Tensor]] = {}
    for ledger in map(Ledger, trees_of(x)):
        for key in ledger.numeric_keys():
            parts.setdefault(key, []).append(ledger.real_values(key))
    return build_tree({key: torch.cat(values) for key, values in parts.items()}, ())


def loss(function: Callable[..., Any], x: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    """Take one of torch's losses of each float field, over the real values that both hold."""
    errors = (
        x - target if kwargs.get("reduction") == "none" else float_fields(_real_values(x - target))
    )
    return errors.apply(
        lambda one: (
            function(one, torch.zeros_like(one), *args, **kwargs) if is_inexact(one) else one
        )
    )


def run_on_floats(x: Any, call: Call) -> Any:
    """Run a method of autograd, which can take only the float fields."""
    floats = float_fields(x)
    result = call.map(float_fields).on(floats)
    return x if result is floats else result


def float_fields(x: Any) -> Any:
    if is_lazy(x):
        return plain(restack(x, list(map(float_fields, unbind(x)))))
    if not isinstance(x, TensorDict):
        return x
    ledger = Ledger(x)
    return ledger.bare(key for key in ledger.numeric_keys() if is_inexact(ledger.fields[key]))
