"""Records a model's arguments, to build it again from a file or with more to it."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch.overrides import TorchFunctionMode

from molbatch.checks import check_sizes
from molbatch.errors import MolbatchError
from molbatch.nn.domain import domain_of, set_domain
from molbatch.nn.leverage import LEVERAGE

if TYPE_CHECKING:
    from molbatch.nn.potential import Potential

Model = TypeVar("Model", bound="Potential")
_Init = TypeVar("_Init", bound=Callable[..., None])


def record_settings(init: _Init) -> _Init:
    """Make a constructor keep its arguments, defaults included, so that a file can rebuild it."""
    signature = inspect.signature(init)

    @functools.wraps(init)
    def construct(self: Potential, *arguments: Any, **named: Any) -> None:
        if "built_in_name" in vars(type(self)):
            check_sizes(dict(zip(list(signature.parameters)[1:], arguments, strict=False)) | named)
        with torch.inference_mode(False):
            init(self, *arguments, **named)
        bound = signature.bind(self, *arguments, **named)
        bound.apply_defaults()
        inherited, self.settings = list(getattr(self, "settings", {}).items()), {}
        for name, value in list(bound.arguments.items())[1:]:
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                self.settings.update(value)
            elif kind is inspect.Parameter.VAR_POSITIONAL:
                self.settings.update(inherited[: len(value)])  # Passed on, and named by the parent.
            else:
                self.settings[name] = value
        if "elements" in self.settings:
            self.settings["elements"] = list(self.elements)
        if isinstance(kinds := self.settings.get("targets"), Mapping):
            # JSON has no key such as ("atoms", "charges").
            self.settings["targets"] = {
                ".".join(key) if isinstance(key, tuple) else key: kind
                for key, kind in kinds.items()
            }
        if type(self).__init__ is construct:  # The last constructor to finish.
            self._check_declarations()

    return cast(_Init, construct)


def build(architecture: type[Model], settings: dict[str, object]) -> Model:
    """Return a model with seeded weights, and leave the caller's random numbers as they were."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        return architecture(**settings)  # type: ignore[arg-type]


class TensorBudget(TorchFunctionMode):
    """Raises `fault` before the new tensors in its block come to more than `numbers` entries.

    Layers get their weights from a few torch functions, so this stops any constructor before it
    takes the memory, whatever its arguments are called. It watches the calling thread alone.
    """

    _MAKERS = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)

    def __init__(self, numbers: int, fault: str) -> None:
        super().__init__()
        self._left, self._fault = numbers, fault

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in self._MAKERS:
            shape = args[0] if args and isinstance(args[0], Sequence) else kwargs.get("size", args)
            # A tensor costs time however small it is, so endless tiny layers are stopped too.
            self._left -= max(math.prod(map(int, shape)), 256)
            if self._left < 0:
                raise MolbatchError(self._fault)
        return func(*args, **kwargs)


def grow(model: Model, **changes: object) -> Model:
    """Return a copy with other settings, whose weights start with the model's own.

    New elements, targets and sources of labels must come after the old ones. An uncertainty is left
    behind, since the copy has yet to be trained.
    """
    name, only_elements = type(model).__name__, list(changes) == ["elements"]
    what = "new elements" if only_elements else f"other {' and '.join(changes)}"
    parameters = inspect.signature(type(model)).parameters
    takes_any = any(p.kind is inspect.Parameter.VAR_KEYWORD for p in parameters.values())
    for key in changes:
        if key not in model.settings and (key == "elements" or not takes_any):
            hint = "an `elements` argument" if key == "elements" else "`**common` to pass on"
            raise MolbatchError(f"{name} cannot take {what}: give it {hint}.")
    grown = model._rebuild({**model.settings, **changes})
    grown.to(model.device, model.dtype).train(model.training)
    grown.form, grown.fidelity = model.form, model.fidelity
    grown._field_shapes = dict(model._field_shapes)
    set_domain(grown, domain_of(model) is not None)
    old = {key: value for key, value in model.state_dict().items() if not key.startswith(LEVERAGE)}
    new = grown.state_dict()
    growth = (len(model.elements), len(grown.elements))
    for key in (old.keys() | new.keys()) if only_elements else old:
        fits = key in old and key in new and old[key].ndim == new[key].ndim
        sizes = zip(old[key].shape, new[key].shape, strict=True) if fits else ()
        if not fits or any(
            before != after and ((before, after) != growth if only_elements else before > after)
            for before, after in sizes
        ):
            raise MolbatchError(
                f"{name} cannot take {what}, since it is not clear which part of {key!r} "
                "belongs to which. Give such weights an axis with one entry for each."
            )
        new[key][tuple(map(slice, old[key].shape))] = old[key]
    for source in range(max(len(model.fidelities), 1), len(grown.fidelities)):
        for own, first in zip(*map(grown.scaling.of_source, (source, 0)), strict=True):
            own.copy_(first)
    trainable = {key: parameter.requires_grad for key, parameter in model.named_parameters()}
    for key, parameter in grown.named_parameters():
        parameter.requires_grad_(trainable.get(key, parameter.requires_grad))
    return grown
