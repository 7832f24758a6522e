"""From a model file to a model. A file can name one of molbatch's architectures, and no code."""

from __future__ import annotations

from typing import overload

import torch

from molbatch.errors import MolbatchError
from molbatch.nn.architectures import ARCHITECTURES
from molbatch.nn.files import DTYPES, MODEL_FILE, identify_model, read_model_file
from molbatch.nn.potential import Potential
from molbatch.nn.rebuilding import Model, build
from molbatch.paths import PathLike, as_path


@overload
def load_model(path: PathLike, architecture: None = None) -> Potential: ...
@overload
def load_model(path: PathLike, architecture: type[Model]) -> Model: ...
def load_model(path: PathLike, architecture: type[Potential] | None = None) -> Potential:
    """Return the model in a file, on the CPU and in eval mode.

    Args:
        path: A model file, or the folder of a run.
        architecture: The class, if the model is your own. A file never makes molbatch import one.
    """
    path = as_path(path, "A model file")
    if path.is_dir():
        path = path / MODEL_FILE
    description, weights = read_model_file(path)
    try:
        if architecture is None:
            architecture = _find_architecture(
                path, description["architecture"], description["built_in"]
            )
        elif not (isinstance(architecture, type) and issubclass(architecture, Potential)):
            raise MolbatchError("architecture= takes a class derived from mb.nn.Potential.")
        with torch.inference_mode(False):
            model = build(architecture, description["settings"]).to(DTYPES[description["dtype"]])
            model.load_state_dict(weights)
        for name, built in identify_model(model).items():
            if built != description[name]:
                raise ValueError(f"the file has {name} {description[name]}, the class {built}")
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise MolbatchError(
            f"The model in {path} cannot be rebuilt ({error}). Pass the class that it was saved "
            "from as architecture=, unchanged since; or the file is damaged."
        ) from error
    return model.eval()


def _find_architecture(path: PathLike, name: str, built_in: bool) -> type[Potential]:
    if built_in and name in ARCHITECTURES:
        return ARCHITECTURES[name]
    raise MolbatchError(
        f"{path} holds a model of the architecture {name!r}, which is not among molbatch's own. "
        f"{'Upgrade molbatch, or pass' if built_in else 'Pass'} its class in Python: "
        "mb.load_model(path, architecture=YourClass)."
    )
