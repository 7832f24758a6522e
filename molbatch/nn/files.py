"""Model files: one safetensors file, with a JSON description that names no code to run."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from molbatch import __version__
from molbatch.errors import MolbatchError
from molbatch.nn.architectures import ARCHITECTURES
from molbatch.nn.potential import Potential
from molbatch.nn.rebuilding import build
from molbatch.paths import as_path, replacing

VERSION = 1
_HEADER = "molbatch_model"
_DTYPES = {str(d): d for d in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}


def describe_model(model: Potential) -> dict[str, Any]:
    """All that a file holds besides the weights, as plain JSON values."""
    built_in = {cls: name for name, cls in ARCHITECTURES.items()}
    settings = dict(model.settings)
    if "form" in settings:
        settings["form"] = model.form
    return {
        "version": VERSION,
        "molbatch": __version__,
        "architecture": built_in.get(type(model), type(model).__name__),
        "built_in": type(model) in built_in,
        "settings": {name: _plain(model, name, value) for name, value in settings.items()},
        "dtype": str(model.dtype),
        "units": {"energy": "eV", "length": "Å", **model.units},
        **_identity(model),
    }


def save_model(model: Potential, path: str | os.PathLike[str]) -> None:
    header = {_HEADER: json.dumps(describe_model(model))}
    # Copies, since safetensors refuses weights that share memory.
    weights = {key: value.cpu().contiguous().clone() for key, value in model.state_dict().items()}
    with replacing(as_path(path, "A model file")) as temporary:
        Path(temporary).write_bytes(save(weights, header))


def load_model(
    path: str | os.PathLike[str], architecture: type[Potential] | None = None
) -> Potential:
    """The model in a file, on the CPU and in eval mode.

    Args:
        path: A model file, or the folder of a run.
        architecture: The class, if the model is your own. A file never makes molbatch import one.
    """
    path = as_path(path, "A model file")
    if path.is_dir():
        path = path / "model.safetensors"
    description, weights = _read(path)
    try:
        cls = _architecture(path, description, architecture)
        with torch.inference_mode(False):
            model = build(cls, description["settings"]).to(_DTYPES[description["dtype"]])
            model.load_state_dict(weights)
        for name, built in _identity(model).items():
            if built != description[name]:
                raise ValueError(f"the file has {name} {description[name]}, the class {built}")
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise MolbatchError(
            f"The model in {path} cannot be rebuilt ({error}). Pass the class that it was saved "
            "from as architecture=, unchanged since; or the file is damaged."
        ) from error
    return model.eval()


def _identity(model: Potential) -> dict[str, Any]:
    """What decides a model's answers without showing in the shapes of its weights."""
    return {
        "elements": list(model.elements),
        "cutoff": model.cutoff,
        "targets": [[name, kind] for name, kind in model.targets.items()],
        "terms": [type(term).__name__ for term in model.terms],
    }


def _plain(model: Potential, name: str, value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, default=lambda array: array.tolist()))
    except (AttributeError, TypeError, ValueError):
        raise MolbatchError(
            f"{type(model).__name__} cannot be saved, since its argument {name} is {value!r}. A "
            "model file keeps only numbers, text, and lists and dicts of those."
        ) from None


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not path.is_file():
        raise MolbatchError(f"There is no model file {path}. Training leaves model.safetensors.")
    try:
        with safe_open(path, framework="pt") as file:
            header = (file.metadata() or {}).get(_HEADER)
            weights = {key: file.get_tensor(key) for key in file.keys()}
        if header is None:
            raise MolbatchError(
                f"{path} holds tensors but is not a molbatch model. Use the model.safetensors "
                "of a run, or a file from model.save."
            )
        description = json.loads(header)
        newer = description["version"] > VERSION
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise MolbatchError(
            f"{path} is damaged or is not a model file ({error}). Use the model.safetensors of a "
            "run, or a file from model.save."
        ) from error
    if newer:
        raise MolbatchError(
            f"{path} is in model format {description['version']}, newer than format {VERSION}, "
            f"which molbatch {__version__} reads. Upgrade molbatch."
        )
    return description, weights


def _architecture(path: Path, description: dict[str, Any], given: Any) -> type[Potential]:
    if given is not None:
        if not (isinstance(given, type) and issubclass(given, Potential)):
            raise MolbatchError("architecture= takes a class derived from mb.nn.Potential.")
        return given
    name = description["architecture"]
    if description["built_in"] and name in ARCHITECTURES:
        return ARCHITECTURES[name]
    upgrade = "Upgrade molbatch, or pass" if description["built_in"] else "Pass"
    raise MolbatchError(
        f"{path} holds a model of the architecture {name!r}, which is not among molbatch's own. "
        f"{upgrade} its class in Python: mb.load_model(path, architecture=YourClass)."
    )
