"""From a model file to a model. A file can name one of molbatch's architectures, and no code."""

from __future__ import annotations

from typing import overload

import torch
from torch import nn

from molbatch.errors import MolbatchError
from molbatch.nn.architectures import ARCHITECTURES
from molbatch.nn.files import (
    DTYPES,
    MODEL_FILE,
    identify_model,
    read_model_file,
    require_finite,
    restore_choices,
)
from molbatch.nn.potential import Potential
from molbatch.nn.rebuilding import Model, TensorBudget, build
from molbatch.nn.wrapped import Wrapped
from molbatch.paths import PathLike, as_path

# A constructor may make this many numbers beyond twice a file's, for tables that files leave out.
_SPARE_BUILT_IN, _SPARE_OWN = 2**21, 2**28


@overload
def load_model(path: PathLike, architecture: None = None) -> Potential: ...
@overload
def load_model(path: PathLike, architecture: type[Model]) -> Model: ...
@overload
def load_model(path: PathLike, architecture: nn.Module) -> Potential: ...
def load_model(
    path: PathLike, architecture: type[Potential] | nn.Module | None = None
) -> Potential:
    """Return the model in a file, on the CPU and in eval mode.

    Args:
        path: A model file, or the folder of a run.
        architecture: The class, if the model is your own. A file never makes molbatch import one.
            For a module that does not derive from `Potential` it is an instance, which is filled.
    """
    path = as_path(path, "A model file")
    if path.is_dir():
        path = path / MODEL_FILE
    description, weights = read_model_file(path)
    module = None
    try:
        if "module" in description:
            if not isinstance(architecture, nn.Module) or isinstance(architecture, Potential):
                raise MolbatchError(
                    f"{path} holds the weights of a {description['module']}, whose code is yours. "
                    "Pass an instance in Python: mb.load_model(path, architecture=YourModule())."
                )
            module, architecture = architecture, Wrapped
        elif architecture is None:
            architecture = _find_architecture(
                path, description["architecture"], description["built_in"]
            )
        elif not (isinstance(architecture, type) and issubclass(architecture, Potential)):
            raise MolbatchError("architecture= takes a class derived from mb.nn.Potential.")
        with torch.inference_mode(False):
            model = _build_to_hold(path, architecture, description["settings"], weights)
            if module is not None:
                model.hold(module.cpu())  # type: ignore[operator]
            identity = identify_model(model)
            for name in {*identity, "requires", "fidelities"} - {"module"}:
                if (built := identity.get(name)) != (saved := description.get(name)):
                    raise ValueError(f"the file has {name} {saved}, the class {built}")
            model.to(DTYPES[description["dtype"]]).load_state_dict(weights)
        restore_choices(model, description)
    except (KeyError, TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise MolbatchError(
            f"The model in {path} cannot be rebuilt ({error}). Pass the class that it was saved "
            "from as architecture=, unchanged since; or the file is damaged."
        ) from error
    require_finite(model, f"The model in {path} cannot be used", "Restore it, or train it again.")
    return (model.link() if isinstance(model, Wrapped) else model).eval()


def _build_to_hold(
    path: PathLike,
    architecture: type[Model],
    settings: dict[str, object],
    weights: dict[str, torch.Tensor],
) -> Model:
    """Build the model, but stop as soon as it is clear that the file's tensors cannot fill it."""
    held = sum(tensor.numel() for tensor in weights.values())
    spare = _SPARE_BUILT_IN if architecture in ARCHITECTURES.values() else _SPARE_OWN
    fault = f"Its settings describe a far larger model than its {held:,} weights can fill."
    try:
        with TensorBudget(2 * held + spare, fault):
            return build(architecture, settings)
    except MolbatchError as error:
        raise MolbatchError(
            f"The model in {path} cannot be rebuilt: {error} The file is damaged, or was saved "
            "from another class."
        ) from error


def _find_architecture(path: PathLike, name: str, built_in: bool) -> type[Potential]:
    if built_in and name in ARCHITECTURES:
        return ARCHITECTURES[name]
    raise MolbatchError(
        f"{path} holds a model of the architecture {name!r}, which is not among molbatch's own. "
        f"{'Upgrade molbatch, or pass' if built_in else 'Pass'} its class in Python: "
        "mb.load_model(path, architecture=YourClass)."
    )
