"""Every public method of tensordict, on each layout, gives the right answer or a clear refusal.

The oracle is a list of plain dicts, one for each molecule. A method that is in no row of the
tables fails `test_every_method_is_in_the_table`.
"""

import copy
import operator
import pickle

import numpy as np
import pytest
import tensordict
import torch
from ragged_support import LAYOUTS, as_dict, as_plain
from tensordict import LazyStackedTensorDict, TensorDict

import molbatch as mb

pytestmark = [
    pytest.mark.parametrize("layout", ["lazy", "nested", "padded"]),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
]

XYZ, Q, NUMBERS = ("atoms", "positions"), ("atoms", "q"), ("atoms", "numbers")
E, GAP, Y, KIND = ("energy",), ("gap",), ("y",), ("atoms", "kind")
FIRST, HESSIAN, D = ("angles", "first"), ("matrices", "h"), ("pairs", "d")
IDENTITY = (NUMBERS, ("pairs", "i"), ("pairs", "j"), FIRST)


def molecules(seed=0, sizes=(2, 4, 3, 1)):
    """Molecules with text, absent floats and integers, pairs, matrices and indices into pairs."""
    generator = torch.Generator().manual_seed(seed)

    def floats(*shape):
        return 0.1 + 0.8 * torch.rand(shape, generator=generator, dtype=torch.float64)

    found = []
    for position, n in enumerate(sizes):
        one = {
            NUMBERS: torch.arange(n) + 1,
            XYZ: floats(n, 3),
            ("atoms", "label"): [f"a{k}" for k in range(n)],
            ("pairs", "i"): torch.arange(n + 1) % n,
            ("pairs", "j"): torch.arange(1, n + 2) % n,
            D: floats(n + 1),
            FIRST: torch.tensor([n, n - 1]),
            HESSIAN: floats(n, n),
            E: floats(),
            ("name",): f"m{seed}{position}",
        }
        if position % 2 == 0:
            one |= {Q: floats(n), Y: torch.tensor(position + 2), ("note",): "even"}
        if position != 2:
            one |= {GAP: floats(), KIND: torch.arange(n) + 1}
        found.append(one)
    return found


def build(plain, layout):
    dicts = [
        as_dict(one) for one in changed(plain, torch.clone, [XYZ, Q, E, GAP, Y, KIND, HESSIAN, D])
    ]
    for one in dicts:
        one["h"] = one.pop("matrices")["h"]
    return LAYOUTS[layout](mb.stack(dicts, indices={FIRST: "pairs"}, matrices=["h"]))


def only(plain, *keys):
    return [{k: v for k, v in one.items() if any(k[: len(p)] == p for p in keys)} for one in plain]


def without(plain, *keys):
    return [{k: v for k, v in one.items() if k not in only([one], *keys)[0]} for one in plain]


def changed(plain, function, keys=None):
    def applies(key, value):
        return isinstance(value, torch.Tensor) and (key in keys if keys else key not in IDENTITY)

    return [{k: function(v) if applies(k, v) else v for k, v in one.items()} for one in plain]


def renamed(plain, old, new):
    return [{new if k == old else k: v for k, v in one.items()} for one in plain]


def assert_right(x, plain):
    """Check the molecules, and what the layout says about them besides."""
    for found, expected in zip(map(as_plain, mb.unbind(x)), plain, strict=True):
        assert found.keys() == expected.keys()
        for key, value in expected.items():
            if not isinstance(value, torch.Tensor):
                assert found[key] == value, key
                continue
            assert (found[key].dtype, found[key].shape) == (value.dtype, value.shape), key
            if found[key].tolist() != value.tolist():
                torch.testing.assert_close(found[key], value, equal_nan=True)
    if plain and FIRST in plain[0]:
        starts = np.cumsum([0, *(len(one["pairs", "i"]) for one in plain)])
        shifted = [one[FIRST] + start for one, start in zip(plain, starts, strict=False)]
        assert mb.pack(x)[FIRST].tolist() == torch.cat(shifted).tolist()
    if isinstance(x, TensorDict) and ("atoms", "batch") in x.keys(True):
        ids = x["atoms", "batch"][..., 0].flatten()
        assert ids.tolist() == list(range(len(plain)))


COVERED = set()


def table(rows):
    """Parametrize over rows whose name starts with that of the method that they call."""
    COVERED.update(name.split()[0] for name in rows)
    return pytest.mark.parametrize("name", list(rows))


def names(text):
    return dict.fromkeys(text.split())


def attempt(action, refused):
    """Return the result, or None after checking that a call which may be refused is so clearly."""
    if not refused:
        return action()
    with pytest.raises(mb.MolbatchError):
        action()


# Each is applied to the batch, and for the oracle to a tensor of the molecules' positions.
MASK = torch.tensor([True, False, True, True])
ARRANGEMENTS = {
    "__getitem__ slice": lambda x: x[2:],
    "__getitem__ step": lambda x: x[::2],
    "__getitem__ list": lambda x: x[[3, 0, 0]],
    "__getitem__ mask": lambda x: x[MASK],
    "__getitem__ one": lambda x: x[1],
    "__getitem__ none": lambda x: x[:0],
    "__getitems__": lambda x: x.__getitems__([2, 1]) if hasattr(x, "keys") else x[[2, 1]],
    "__iter__": list,
    "atleast_1d": torch.atleast_1d,
    "atleast_2d": torch.atleast_2d,
    "atleast_3d": lambda x: torch.atleast_3d(x).flatten(),
    "broadcast_to": lambda x: x.broadcast_to((2, 4)),
    "cat": lambda x: torch.cat([x, x]),
    "cat uneven": lambda x: torch.cat([narrow(x[:1]), narrow(x[1:2]), narrow(x[2:])]),
    "chunk": lambda x: x.chunk(2),
    "clone": lambda x: x.clone(),
    "expand": lambda x: x.expand(2, 4),
    "expand_as": lambda x: x[:1].expand_as(x),
    "flatten": lambda x: x.view(2, 2).flatten(),
    "flip": lambda x: x.flip((0,)),
    "fliplr": lambda x: x.view(2, 2).fliplr(),
    "flipud": torch.flipud,
    "gather": lambda x: torch.gather(x, 0, torch.tensor([3, 1])),
    "masked_select": lambda x: x.masked_select(MASK),
    "moveaxis": lambda x: x.view(2, 2).moveaxis(0, 1),
    "movedim": lambda x: x.view(2, 2).movedim(0, 1),
    "narrow": lambda x: x.narrow(0, 1, 2),
    "permute": lambda x: x.view(2, 2).permute(1, 0),
    "repeat": lambda x: x.repeat(2),
    "repeat_interleave": lambda x: x.repeat_interleave(2, dim=0),
    "reshape": lambda x: x.reshape(2, 2),
    "reshape flat": lambda x: x.reshape(-1),
    "roll": lambda x: x.roll(1, 0),
    "rot90": lambda x: x.view(2, 2).rot90(),
    "split": lambda x: x.split([1, 3]),
    "squeeze": lambda x: x[1:2].squeeze(0),
    "stack": lambda x: torch.stack([x, x.flip((0,))], 1),
    "stack uneven": lambda x: torch.stack([narrow(x[:2]), narrow(x[2:])]),
    "stack rows": lambda x: torch.stack([x[2], x[1]]) if not is_lazy(x) else x[[2, 1]],
    "swapaxes": lambda x: x.view(2, 2).swapaxes(0, 1),
    "swapdims": lambda x: x.view(2, 2).swapdims(0, 1),
    "tensor_split": lambda x: x.tensor_split(3),
    "tile": lambda x: x.tile((2,)),
    "transpose": lambda x: x.view(2, 2).transpose(0, 1),
    "unbind": lambda x: x.unbind(0),
    "unflatten": lambda x: x.unflatten(0, (2, 2)),
    "unsqueeze": lambda x: x.unsqueeze(0),
    "view": lambda x: x.view(2, 2),
    "where": lambda x: x.where(MASK, x.flip((0,))),
}
NEED_TWO_DIMENSIONS = {
    *names("atleast_2d atleast_3d broadcast_to expand flatten fliplr moveaxis movedim permute"),
    *names("reshape rot90 stack swapaxes swapdims transpose unflatten unsqueeze view"),
    "stack uneven",
}


def is_lazy(x):
    return isinstance(x, LazyStackedTensorDict)


def narrow(x):
    """Give a padded batch its least widths, and leave out the fields that none in it holds."""
    return mb.pad(mb.stack(x)) if isinstance(x, TensorDict) and "mask" in x["atoms"] else x


@table(ARRANGEMENTS)
def test_arranging(name, layout):
    plain, arrange = molecules(), ARRANGEMENTS[name]
    x = build(plain, layout)
    results = attempt(lambda: arrange(x), layout == "nested" and name in NEED_TWO_DIMENSIONS)
    if results is not None:
        places = arrange(torch.arange(4))
        pairs = zip(results, places, strict=True) if isinstance(places, tuple | list) else None
        for result, at in pairs or [(results, places)]:
            assert result.batch_size == at.shape
            assert type(result) is type(x) or not at.ndim
            assert_right(result, [plain[n] for n in at.flatten()])
    assert_right(x, plain)


def of_floats(x):
    return x.exclude("y", KIND)


def other(x):
    """Return molecules of the same sizes in the same layout, with other values."""
    return of_floats(build(molecules(1), layout_of(x)))


def layout_of(x):
    return "lazy" if is_lazy(x) else "nested" if x[XYZ].is_nested else "padded"


UNARY = names(
    "abs acos asin atan ceil cos cosh erf erfc exp expm1 floor frac lgamma log log10 log1p log2 "
    "neg reciprocal round sigmoid sign sin sinh sqrt tan tanh trunc"
)
# The arguments are given for each operand: `b` is a second batch, or for the oracle a tensor.
ARITHMETIC = {
    **dict.fromkeys([*UNARY, "__abs__", "__neg__"], lambda b: ()),
    **dict.fromkeys(names("add sub mul div pow maximum minimum"), lambda b: (b,)),
    **dict.fromkeys(names("clamp_max clamp_min"), lambda b: (0.5,)),
    **dict.fromkeys(names("addcdiv addcmul"), lambda b: (b, b)),
    "lerp": lambda b: (b, 0.25),
}
ARITHMETIC |= {f"{name}_": row for name, row in ARITHMETIC.items() if not name.startswith("_")}
for stem in ("add", "sub", "mul", "truediv", "pow"):
    ARITHMETIC |= {f"__{stem}__": lambda b: (b,), f"__i{stem}__": lambda b: (2.0,)}
    ARITHMETIC |= {f"__r{stem}__": lambda b: (2.0,)} if stem != "pow" else {}
ARITHMETIC |= {"clamp": lambda b: (0.3, 0.6), "__mod__": lambda b: (0.3,), "zero_": lambda b: ()}
ARITHMETIC |= {"mod": lambda b: (0.3,), "rsub": lambda b: (1.0,)}
TORCH_NAMES = {"mod": "remainder", "rsub": "__rsub__", "maximum_": "fmax", "minimum_": "fmin"}


@table(ARITHMETIC)
def test_arithmetic(name, layout):
    plain, second = without(molecules(), Y, KIND), molecules(1)
    x = of_floats(build(molecules(), layout))
    result = getattr(x, name)(*ARITHMETIC[name](other(x)))
    if (name, layout) == ("zero_", "padded"):
        assert not mb.counts(x).any() and not x[XYZ].any()  # It leaves empty places.
        return
    expected = without(molecules(), Y, KIND)
    for one, two in zip(expected, second, strict=True):
        for key in one.keys() & {XYZ, Q, E, GAP, HESSIAN, D}:
            one[key] = getattr(one[key], TORCH_NAMES.get(name, name))(*ARITHMETIC[name](two[key]))
    assert type(result) is type(x)
    assert_right(result, expected)
    in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    assert_right(x, expected if in_place else plain)
    if layout == "padded":
        assert not result[XYZ][~result["atoms", "mask"]].any()


def single(value):
    return value.float() if value.is_floating_point() else value


def in_place(method):
    return lambda x: (method(x), x)[1]


def per_row(x, key, function):
    return [function(rows) for rows in x[key]] if is_lazy(x) else function(x[key])


def assigned(plain, **places):
    return [places.get(f"at{n}", one) for n, one in enumerate(plain)]


def cast(dtype):
    return lambda m: changed(m, lambda v: v.to(dtype), [XYZ, Q, HESSIAN, D])


def with_energies(plain, values):
    return [one | {E: value} for one, value in zip(plain, values, strict=True)]


NEW, FOUR = molecules(2, (5, 1, 2, 2)), torch.arange(4.0, dtype=torch.float64)
SAME = lambda m: m  # noqa: E731
# Each has the call, and what it does to the plain molecules.
EDITS = {
    "__setitem__ molecule": (in_place(lambda x: x.__setitem__(0, x[1])), lambda m: [m[1], *m[1:]]),
    "__setitem__ larger": (
        in_place(lambda x: x.__setitem__(slice(1, 3), build(NEW[:2], layout_of(x)))),
        lambda m: [m[0], *NEW[:2], m[3]],
    ),
    "__setitem__ lazy": (
        in_place(lambda x: x.__setitem__(MASK, build(NEW[:3], "lazy"))),
        lambda m: [NEW[0], m[1], NEW[1], NEW[2]],
    ),
    "__setitem__ cast": (
        in_place(lambda x: x.__setitem__("y", x["y"].double())),
        lambda m: changed(m, torch.Tensor.double, [Y]),
    ),
    "__setitem__ rows cast": (
        in_place(lambda x: x.__setitem__(KIND, per_row(x, KIND, lambda v: v.float()))),
        lambda m: changed(m, torch.Tensor.float, [KIND]),
    ),
    "__setitem__ level": (
        in_place(lambda x: x["atoms"].__setitem__("kind", per_row(x, KIND, lambda v: v.float()))),
        lambda m: changed(m, torch.Tensor.float, [KIND]),
    ),
    "__setitem__ whole level": (
        lambda x: x.exclude("atoms").set("atoms", x["atoms"]) if not is_lazy(x) else x,
        SAME,
    ),
    "__delitem__": (in_place(lambda x: x.__delitem__("y")), lambda m: without(m, Y)),
    "__add__ integers": (lambda x: x + 1, lambda m: changed(m, lambda v: v + 1)),
    "__mul__ by molecule": (
        lambda x: x.select("energy", "gap") * FOUR,
        lambda m: [changed(only([one], E, GAP), n.mul)[0] for one, n in zip(m, FOUR, strict=True)],
    ),
    "apply": (lambda x: x.apply(single), lambda m: changed(m, single)),
    "apply cast": (
        lambda x: x.select("y", KIND).apply(lambda v: v.float() + 1),
        lambda m: changed(only(m, Y, KIND), lambda v: v.float() + 1),
    ),
    "apply filter": (
        lambda x: x.apply(lambda v: None if v.dtype == torch.float64 else v),
        lambda m: without(m, XYZ, Q, E, GAP, HESSIAN, D),
    ),
    "apply_": (
        in_place(lambda x: x.apply_(lambda v: v * 2 if v.is_floating_point() else v)),
        lambda m: changed(m, lambda v: v * 2 if v.is_floating_point() else v),
    ),
    "named_apply": (
        lambda x: x.named_apply(lambda name, v: v + 1 if name == "y" else v),
        lambda m: changed(m, lambda v: v + 1, [Y]),
    ),
    "masked_fill": (
        lambda x: x.select("energy").masked_fill(MASK, 7.0),
        lambda m: [{E: one[E] * 0 + 7 if MASK[n] else one[E]} for n, one in enumerate(m)],
    ),
    "masked_fill_": (
        lambda x: x.select("gap").masked_fill_(torch.ones(4, dtype=torch.bool), 7.0),
        lambda m: changed(only(m, GAP), lambda v: v * 0 + 7),
    ),
    "to": (lambda x: x.to(torch.float32), cast(torch.float32)),
    "to both": (lambda x: x.to("cpu", dtype=torch.float16), cast(torch.float16)),
    "to device": (lambda x: x.to("cpu"), SAME),
    "type": (lambda x: x.type(torch.float32), cast(torch.float32)),
    **{
        name: (operator.methodcaller(name), cast(getattr(torch, name)))
        for name in names("float double half bfloat16 float16 float32 float64")
    },
    **{
        name: (
            lambda x, name=name: getattr(x.select("y", NUMBERS), name)(),
            lambda m, name=name: changed(only(m, Y, NUMBERS), lambda v: v.to(getattr(torch, name))),
        )
        for name in names(
            "bool int int8 int16 int32 int64 uint8 uint16 uint32 uint64 complex64 complex128"
        )
    },
    "select": (lambda x: x.select(XYZ, NUMBERS), lambda m: only(m, XYZ, NUMBERS)),
    "select absent": (lambda x: x.select("y", "gap", Q), lambda m: only(m, Y, GAP, Q)),
    "select text": (
        lambda x: x.select(("atoms", "label"), "note"),
        lambda m: only(m, ("atoms", "label"), ("note",)),
    ),
    "select in place": (
        in_place(lambda x: x.select("atoms", "matrices", inplace=True)),
        lambda m: only(m, ("atoms",), HESSIAN),
    ),
    "exclude": (lambda x: x.exclude("y", Q, "angles"), lambda m: without(m, Y, Q, FIRST)),
    "exclude level": (lambda x: x.exclude("pairs"), lambda m: without(m, ("pairs",), FIRST)),
    "del_": (lambda x: x.del_(Q), lambda m: without(m, Q)),
    "pop": (in_place(lambda x: x.pop(Q)), lambda m: without(m, Q)),
    "rename_key_": (lambda x: x.rename_key_("y", "z"), lambda m: renamed(m, Y, ("z",))),
    "rename_key_ rows": (
        lambda x: x.rename_key_(KIND, ("atoms", "z")),
        lambda m: renamed(m, KIND, ("atoms", "z")),
    ),
    "rename_key_ index": (
        lambda x: x.rename_key_(FIRST, ("angles", "z")).rename_key_(("angles", "z"), FIRST),
        SAME,
    ),
    "rename_keys": (lambda x: x.rename_keys({"y": "z"}), lambda m: renamed(m, Y, ("z",))),
    "flatten_keys": (lambda x: x.flatten_keys().unflatten_keys(), SAME),
    "unflatten_keys": (lambda x: x.flatten_keys("|").unflatten_keys("|"), SAME),
    "split_keys": (lambda x: x.split_keys(["y", Q])[0], lambda m: only(m, Y, Q)),
    "split_keys rest": (lambda x: x.split_keys(["y", Q])[1], lambda m: without(m, Y, Q)),
    "separates": (lambda x: x.separates("y", Q), lambda m: only(m, Y, Q)),
    "filter_non_tensor_data": (
        lambda x: x.filter_non_tensor_data(),
        lambda m: without(m, ("name",), ("note",), ("atoms", "label")),
    ),
    "set": (lambda x: x.set("energy", FOUR), lambda m: with_energies(m, FOUR)),
    "set_": (lambda x: x.set_("energy", FOUR), lambda m: with_energies(m, FOUR)),
    "set_at_": (
        lambda x: x.set_at_("energy", FOUR[1:], slice(1, None)),
        lambda m: with_energies(m, [m[0][E], *FOUR[1:]]),
    ),
    "set_non_tensor": (
        lambda x: x.set_non_tensor("name", "all"),
        lambda m: [one | {("name",): "all"} for one in m],
    ),
    "setdefault": (in_place(lambda x: x.setdefault("y", FOUR)), SAME),
    "fill_": (lambda x: x.fill_("energy", 0), lambda m: with_energies(m, FOUR * 0)),
    "replace": (lambda x: x.replace(energy=FOUR), lambda m: with_energies(m, FOUR)),
    "update": (lambda x: x.update({"energy": FOUR}), lambda m: with_energies(m, FOUR)),
    "update batch": (lambda x: x.select(XYZ).update(x.exclude(XYZ)), SAME),
    "update packed": (lambda x: x.select(XYZ).update(mb.pack(x)), SAME),
    "update_": (lambda x: x.update_(build(molecules(1), layout_of(x))), lambda m: molecules(1)),
    "copy_": (lambda x: x.copy_(build(molecules(1), layout_of(x))), lambda m: molecules(1)),
    "update_at_": (
        lambda x: x.update_at_(build(molecules(1), layout_of(x))[:2], slice(2)),
        lambda m: [*molecules(1)[:2], *m[2:]],
    ),
    "copy_at_": (
        lambda x: x.copy_at_(build(molecules(1), layout_of(x))[:2], slice(2)),
        lambda m: [*molecules(1)[:2], *m[2:]],
    ),
    "load_state_dict": (
        lambda x: mb.pad(x).load_state_dict(build(molecules(1), "padded").state_dict()),
        lambda m: molecules(1),
    ),
    "to_padded_tensor": (lambda x: x.to_padded_tensor(-1.0, "real"), SAME),
    "densify": (lambda x: x.densify(layout=torch.jagged), SAME),
    "to_lazystack": (lambda x: x.to_lazystack(), SAME),
    "__copy__": (copy.copy, SAME),
    "__deepcopy__": (copy.deepcopy, SAME),
    "__reduce__": (lambda x: pickle.loads(pickle.dumps(x)), SAME),
    **{
        name: (operator.methodcaller(name), SAME)
        for name in names(
            "as_tensor auto_device_ clear_device_ clear_refs_for_compile_ consolidate copy cpu "
            "detach detach_ filter_empty_ lock_ memmap share_memory_ unlock_ zero_grad"
        )
    },
    "data": (lambda x: x.data, SAME),
    "refine_names": (lambda x: x.refine_names("molecule"), SAME),
    "rename": (lambda x: x.rename("molecule"), SAME),
    "rename_": (lambda x: x.rename_("molecule"), SAME),
    "requires_grad_": (
        lambda x: x.select(XYZ, "gap").requires_grad_(),
        lambda m: only(m, XYZ, GAP),
    ),
    "lazy_stack": (lambda x: tensordict.lazy_stack([x, x]), lambda m: m + m),
    "maybe_dense_stack": (lambda x: TensorDict.maybe_dense_stack(mb.unbind(x)), SAME),
    "maybe_dense_stack alike": (
        lambda x: TensorDict.maybe_dense_stack(mb.unbind(x)[:1] * 2),
        lambda m: m[:1] * 2,
    ),
}


REFUSED_EDITS = [("copy_at_", "lazy"), ("clear_refs_for_compile_", "lazy"), ("detach_", "nested")]


@table(EDITS)
def test_editing(name, layout):
    call, oracle = EDITS[name]
    result = attempt(lambda: call(build(molecules(), layout)), (name, layout) in REFUSED_EDITS)
    if result is not None:
        assert_right(result, oracle(molecules()))


def held(plain, key):
    return torch.cat([one[key].flatten() for one in plain if key in one])


REDUCTIONS = names("amax amin max mean min nanmean nansum norm prod quantile std sum var")


@table(REDUCTIONS)
def test_reductions_count_no_padding_and_nothing_absent(name, layout):
    keys, args = [XYZ, Q, GAP, HESSIAN], [0.3] * (name == "quantile")
    x = build(molecules(), layout).select(*keys)
    result = getattr(x, name)(*args)
    for key in keys:
        expected = getattr(torch, name)(held(molecules(), key), *args)
        torch.testing.assert_close(result[key], expected)
    if name != "norm":
        with pytest.raises(mb.MolbatchError, match=r"mb\.reduce"):
            getattr(x, name)(*args, dim=0)


@table(names("cummax cummin logsumexp softmax"))
def test_scans_run_over_molecules_only_where_all_are_alike(name, layout):
    x = build(molecules(), layout)
    with pytest.raises(mb.MolbatchError, match="padding"):
        getattr(x, name)(0)
    result, expected = getattr(x.select("energy"), name)(0), getattr(held(molecules(), E), name)(0)
    result, expected = (one[0] if name.startswith("cum") else one for one in (result, expected))
    torch.testing.assert_close(result["energy"], expected)


# Each is true of all real values or of none, where padding or a blank would say otherwise.
TESTS = {
    "isfinite": (lambda x: x.isfinite(), True),
    "isreal": (lambda x: x.isreal(), True),
    "isnan": (lambda x: x.isnan(), False),
    "isneginf": (lambda x: x.log().isneginf(), False),
    "isposinf": (lambda x: x.reciprocal().isposinf(), False),
    "__eq__": (lambda x: x == x.clone(), True),
    "__ne__": (lambda x: x != x.clone(), False),
    "__gt__": (lambda x: x > 0, True),
    "__ge__": (lambda x: x >= 0.1, True),
    "__lt__": (lambda x: x < 0.1, False),
    "__le__": (lambda x: x <= 0, False),
    "__invert__": (lambda x: ~(x > 0), False),
    "__and__": (lambda x: (x > 0) & (x < 9), True),
    "__or__": (lambda x: (x > 9) | (x <= 0), False),
    "__xor__": (lambda x: (x > 0) ^ (x > 9), True),
    "bitwise_and": (lambda x: (x > 0).bitwise_and(x < 9), True),
    "logical_and": (lambda x: (x > 0).logical_and(x < 9), True),
}
COVERED.update(["all", "any"])


@table(TESTS)
def test_tests(name, layout):
    call, truth = TESTS[name]
    result = call(build(molecules(), layout).select(XYZ, Q, "gap", "y", HESSIAN))
    assert bool(result.all()) == bool(result.any()) == truth


def load_into(x, path):
    return x.clone().load_(x.save(path).saved_path)


FILES = {
    "save": lambda x, path: (x.save(path), tensordict.load(path, allow_pickle=False)),
    "dumps": lambda x, path: (x.dumps(path), TensorDict.load(path, allow_pickle=False)),
    "memmap": lambda x, path: (x.memmap(path), tensordict.load(path, allow_pickle=False)),
    "memmap_": lambda x, path: (x.memmap_(path), tensordict.load(path, allow_pickle=False)),
    "load_memmap": lambda x, path: (x.save(path), type(x).load_memmap(path, allow_pickle=False)),
    "load archive": lambda x, path: (
        x.save(path := path.with_suffix(".tdz")),
        tensordict.load(path, allow_pickle=False),
    ),
    "from_consolidated": lambda x, path: (x.consolidate(path), TensorDict.from_consolidated(path)),
    "state_dict": lambda x, path: [x.clone().zero_().load_state_dict(x.state_dict())],
    "to_dict": lambda x, path: [TensorDict(x.to_dict(), [4])],
    "to_tensordict": lambda x, path: [x.to_tensordict()],
    "contiguous": lambda x, path: [x.contiguous()],
}
NOT_WHOLE = names("state_dict to_dict to_tensordict contiguous")


@table(FILES)
def test_round_trips(name, layout, tmp_path):
    x = build(molecules(), layout)
    refused = (name, layout) == ("memmap_", "nested") or (layout == "lazy" and name in NOT_WHOLE)
    for result in attempt(lambda: FILES[name](x, tmp_path / "x"), refused) or ():
        assert_right(result, molecules())
    assert_right(x, molecules())
    assert not list(tmp_path.rglob("*.p*k*l*"))


EXPORTS = {
    "cat_from_tensordict": lambda x, path: x.cat_from_tensordict(),
    "stack_from_tensordict": lambda x, path: x.stack_from_tensordict(),
    "to_namedtuple": lambda x, path: x.to_namedtuple(),
    "to_struct_array": lambda x, path: x.to_struct_array().tolist(),
    "to_pandas": lambda x, path: x.to_pandas().to_numpy(),
    "to_csv": lambda x, path: x.to_csv(path) or np.loadtxt(path, skiprows=1),
    "to_json": lambda x, path: x.to_json(path) or TensorDict.from_json(path)["energy"],
    "to_parquet": lambda x, path: x.to_parquet(path) or TensorDict.from_parquet(path)["energy"],
}


@table(EXPORTS)
def test_tables_hold_just_the_fields_and_no_absent_integer(name, layout, tmp_path):
    x = build(molecules(), layout)
    result = EXPORTS[name](x.select("energy"), tmp_path / "x")
    assert np.allclose(np.ravel(result), held(molecules(), E))
    with pytest.raises(mb.MolbatchError):
        EXPORTS[name](x.select("y"), tmp_path / "y")


QUESTIONS = {
    "get": (lambda x: x.get("y").tolist(), [2, 0, 4, 0]),
    "get_at": (lambda x: x.get_at("energy", 1).item(), molecules()[1][E].item()),
    "get_non_tensor": (lambda x: list(x.get_non_tensor("name")), ["m00", "m01", "m02", "m03"]),
    "is_non_tensor": (lambda x: x.is_non_tensor("name"), True),
    "entry_class": (lambda x: x.entry_class("energy"), torch.Tensor),
    "keys": (lambda x: {XYZ, "energy"} <= set(x.keys(True, True)), True),
    "items": (lambda x: len(dict(x.items(True, True))[XYZ]), 4),
    "values": (lambda x: {len(value) for value in x.values(True, True)}, {4}),
    "__contains__": (lambda x: ("y" in x, "z" in x), (True, False)),
    "__len__": (len, 4),
    "__repr__": (lambda x: "y int64 (in 2 of 4)" in repr(x), True),
    "size": (lambda x: x.size(0), 4),
    "numel": (lambda x: x.numel(), 4),
    **dict.fromkeys(["batch_size", "shape"], (lambda x: (x.batch_size, x.shape), ((4,), (4,)))),
    **dict.fromkeys(
        ["dim", "ndim", "ndimension", "batch_dims"],
        (lambda x: {x.dim(), x.ndim, x.ndimension(), x.batch_dims}, {1}),
    ),
    "clear": (lambda x: x.clear().is_empty(), True),
    "empty": (lambda x: x.empty().batch_size, (4,)),
}


@table(QUESTIONS)
def test_questions(name, layout):
    call, answer = QUESTIONS[name]
    assert call(build(molecules(), layout)) == answer


# These give no molecules, or describe the tensordict as a container. They must raise no raw error.
OTHERS = {
    **dict.fromkeys(
        names(
            "attrs bytes data_ptr depth device dtype grad is_consolidated is_contiguous is_cpu "
            "is_cuda is_empty is_floating_point is_locked is_memmap is_meta is_shared names "
            "non_tensor_items numpy param_count requires_grad saved_path sorted_keys tolist "
            "to_pytree auto_batch_size_ backward memmap_like memmap_refresh_ pack popitem "
            "complex32 qint8 qint32 quint8 quint4x2"
        ),
        (),
    ),
    **dict.fromkeys(names("new_empty new_ones new_zeros"), (2,)),
    "new_full": ((2,), 1),
    "new_tensor": ({"a": 1},),
    "pad": ([0, 1],),
    "create_nested": ("group",),
    "get_item_shape": (XYZ,),
    "get_nestedtensor": (XYZ,),
    "from_dict_instance": ({"a": 1},),
    "make_memmap": ("a", (4,)),
    "make_memmap_from_tensor": ("a", FOUR),
    "make_memmap_from_storage": ("a", FOUR.untyped_storage(), (4,)),
    "to_module": (torch.nn.Identity(),),
    "__rpow__": (2,),
}


@table(OTHERS)
@pytest.mark.filterwarnings("ignore")
def test_no_raw_error(name, layout):
    x = build(molecules(), layout)
    try:
        found = getattr(x, name, None)
        found(*OTHERS[name]) if callable(found) else None
    except mb.MolbatchError:
        pass


@table(names("cat_tensors stack_tensors"))
def test_joining_fields(name, layout):
    x = build(molecules(), layout)
    x["a"], x["b"] = FOUR[:, None], -FOUR[:, None]
    getattr(x, name)("a", "b", out_key="c", dim=1)
    assert mb.pack(x)["c"].view(4, 2).tolist() == [[n, -n] for n in range(4)]
    assert_right(x.exclude("c"), molecules())


@table(names("load_ load_memmap_"))
def test_loading_in_place(name, layout, tmp_path):
    build(molecules(1), layout).save(tmp_path)
    x = build(molecules(), layout)
    getattr(x, name)(tmp_path)
    assert_right(x, molecules(1))


@table(names("append extend insert"))
def test_a_lazy_stack_grows(name, layout):
    x, new = build(molecules(), layout), build(NEW, "lazy")
    if layout == "lazy":
        getattr(x, name)(*{"append": [new[0]], "extend": [new[:1]], "insert": [4, new[0]]}[name])
        assert_right(x, [*molecules(), NEW[0]])


# These need a GPU, other processes, a server or a library that the tests lack, or make a new
# tensordict out of something else. They treat all entries alike, masks included.
NOT_RUN = names(
    "cuda pin_memory pin_memory_ record_stream map map_iter all_gather all_reduce arecv asend "
    "broadcast gather_and_stack init_remote irecv isend recv reduce scatter send to_store to_h5 "
    "to_mds to_zarr fromkeys hook_in hook_out valid_keys"
)


def test_every_method_is_in_the_table(layout):
    public = {name for name in dir(build(molecules(), layout)) if not name.startswith("_")}
    ours = {"fields_if_empty", "stack_dim", "tensordicts"}
    constructors = {name for name in public if name.startswith("from_")}
    assert not public - COVERED - NOT_RUN.keys() - constructors - ours
