"""Records a model's arguments, to build it again from a file or with more elements."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from molbatch.errors import MolbatchError

if TYPE_CHECKING:
    from molbatch.nn.potential import Potential

Model = TypeVar("Model", bound="Potential")
_Init = TypeVar("_Init", bound=Callable[..., None])


def record_settings(init: _Init) -> _Init:
    """Make a constructor keep its arguments, defaults included, so that a file can rebuild it."""
    signature = inspect.signature(init)

    @functools.wraps(init)
    def construct(self: Potential, *arguments: Any, **named: Any) -> None:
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

    return cast(_Init, construct)


def build(architecture: type[Model], settings: dict[str, object]) -> Model:
    """Return a model with seeded weights, and leave the caller's random numbers as they were."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        return architecture(**settings)  # type: ignore[arg-type]


def grow(model: Model, elements: Sequence[int]) -> Model:
    """Return a copy for `elements`, which start with the model's own and keep their weights."""
    name = type(model).__name__
    if "elements" not in model.settings:
        raise MolbatchError(f"{name} cannot take new elements: give it an `elements` argument.")
    grown = build(type(model), {**model.settings, "elements": list(elements)})
    grown.to(model.device, model.dtype).train(model.training)
    grown.form = model.form
    old, new = model.state_dict(), grown.state_dict()
    growth = (len(model.elements), len(elements))
    for key in old.keys() | new.keys():
        fits = key in old and key in new
        sizes = zip(old[key].shape, new[key].shape, strict=True) if fits else ()
        if not fits or any(
            before != after and (before, after) != growth for before, after in sizes
        ):
            raise MolbatchError(
                f"{name} cannot take new elements, since it is not clear which part of {key!r} "
                "belongs to which. Give such weights an axis with one entry for each element."
            )
        new[key][tuple(map(slice, old[key].shape))] = old[key]
    for key, parameter in grown.named_parameters():
        parameter.requires_grad_(model.get_parameter(key).requires_grad)
    return grown
