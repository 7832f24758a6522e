"""Model files: one safetensors file, with a JSON description that names no code to run."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from molbatch import __version__
from molbatch.checks import check_version
from molbatch.errors import MolbatchError
from molbatch.nn.charges import charges_of
from molbatch.nn.domain import domain_of, set_domain
from molbatch.nn.leverage import leverage_of
from molbatch.nn.terms import Term
from molbatch.paths import PathLike, as_path, replacing
from molbatch.ragged import as_keys

if TYPE_CHECKING:
    from molbatch.nn.potential import Potential

VERSION = 2
_KINDS_OF_VERSION_1 = {"sum", "mean", "atom", "dipole"}
MODEL_FILE = "model.safetensors"
_HEADER, _CHECKSUM = "molbatch_model", "sha256"
DTYPES = {str(d): d for d in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}


def describe_model(model: Potential) -> dict[str, Any]:
    """Return all that a file holds besides the weights, as plain JSON values."""
    built_in = vars(type(model)).get("built_in_name")  # A user's subclass does not inherit it.
    settings = dict(model.settings)
    if "form" in settings:
        settings["form"] = model.form
    # A file that the first release can read is written as it wrote it.
    for name in ("fidelity_key", "fidelities", "electrostatics", "local_charges"):
        if name in settings and not settings[name]:
            del settings[name]
    is_ours = type(model).__init__.__module__.startswith("molbatch.")
    if is_ours and settings.get("revision") == 1:
        del settings["revision"]
    identity = identify_model(model)
    is_plain = set(model.targets.values()) <= _KINDS_OF_VERSION_1 and model.cutoff is not None
    is_plain = is_plain and not (model.requires or model.fidelities or "module" in identity)
    is_plain = is_plain and not (is_ours and "revision" in settings) and not leverage_of(model)
    has_domain = domain_of(model) is not None
    return {
        "version": 1 if is_plain and not (has_domain or charges_of(model)) else VERSION,
        "molbatch": __version__,
        "architecture": built_in or type(model).__name__,
        "built_in": built_in is not None,
        "settings": {name: _as_json(model, name, value) for name, value in settings.items()},
        "dtype": str(model.dtype),
        "units": {"energy": "eV", "length": "Å", **model.units},
        **identity,
        **({"positions": True} if model.cutoff is None and model._needs_positions else {}),
        **({"shapes": list(map(list, model._field_shapes.items()))} if model._field_shapes else {}),
        **({"domain": True} if has_domain else {}),
        **({} if model.fidelity is None else {"fidelity": model.fidelity}),
    }


def restore_choices(model: Potential, description: Mapping[str, Any]) -> None:
    """Give a rebuilt model what `describe_model` holds besides its settings."""
    picked = description.get("fidelity")
    model.fidelity = None if picked is None else model.fidelities[model.fidelities.index(picked)]
    model._field_shapes = {tuple(key): shape for key, shape in description.get("shapes", ())}
    set_domain(model, description.get("domain", False))


def save_model(model: Potential, path: PathLike) -> None:
    require_finite(model, f"The model is not saved to {path}", "Train it with a lower rate.")
    header = json.dumps(describe_model(model))
    # Copies, since safetensors refuses weights that share memory.
    weights = {key: value.cpu().contiguous().clone() for key, value in model.state_dict().items()}
    with replacing(as_path(path, "A model file")) as temporary:
        Path(temporary).write_bytes(
            serialize(weights, {_HEADER: header, _CHECKSUM: checksum(weights, header)})
        )


def serialize(tensors: dict[str, Tensor], metadata: dict[str, str]) -> bytes:
    """Return a safetensors file. The library alone would put `metadata` in a random order."""
    content = save(tensors, metadata)
    size = int.from_bytes(content[:8], "little")
    table = json.loads(content[8 : 8 + size]) | {"__metadata__": metadata}
    ordered = json.dumps(table, ensure_ascii=False, separators=(",", ":")).encode()
    return content[:8] + ordered.ljust(size) + content[8 + size :]


def checksum(tensors: Mapping[str, Tensor], header: str) -> str:
    """Return the SHA-256 of a header and of CPU tensors' names, dtypes, shapes and bytes."""
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def require_finite(model: nn.Module, refusal: str, way_out: str) -> None:
    """Refuse a model with NaN or infinity among its weights, scales or reference energies.

    Other buffers may hold them on purpose, as an attention mask does.
    """
    scaling = [
        (name, value) for name, value in model.named_buffers() if name.startswith("scaling.")
    ]
    for name, value in (*model.named_parameters(), *scaling):
        if not value.isfinite().all():
            raise MolbatchError(f"{refusal}: its weights {name!r} are not finite. {way_out}")


def identify_model(model: Potential) -> dict[str, Any]:
    """Return what decides a model's answers without showing in the shapes of its weights."""
    module = model._modules.get("module") if model._holds_module else None
    further = {
        "requires": [list(key) for key in as_keys(model.requires)],
        "fidelities": [model.fidelity_key, *model.fidelities] if model.fidelities else None,
        "module": None if module is None else type(module).__name__,
    }
    return {name: value for name, value in further.items() if value} | {
        "elements": list(model.elements),
        "cutoff": model.cutoff,
        "targets": [[name, kind] for name, kind in model.targets.items()],
        "terms": [_identify_term(model, term) for term in model.terms],
    }


def _identify_term(model: Potential, term: nn.Module) -> object:
    if not isinstance(term, Term):
        return type(term).__name__
    return [term.name, _as_json(model, term.name, term.settings)] if term.settings else term.name


def _as_json(model: Potential, name: str, value: object) -> object:
    try:
        return json.loads(json.dumps(value, default=lambda array: array.tolist()))
    except (AttributeError, TypeError, ValueError):
        raise MolbatchError(
            f"{type(model).__name__} cannot be saved, since its argument {name} is {value!r}. A "
            "model file keeps only numbers, text, and lists and dicts of those."
        ) from None


def read_model_file(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the description and the weights in a file."""
    if not path.is_file():
        raise MolbatchError(f"There is no model file {path}. Training leaves model.safetensors.")
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            weights = {key: file.get_tensor(key) for key in file.keys()}
        if (header := metadata.get(_HEADER)) is None:
            raise MolbatchError(
                f"{path} holds tensors but is not a molbatch model. Use the model.safetensors "
                "of a run, or a file from model.save."
            )
        description = json.loads(header)
        check_version(f"The model file {path}", description["version"], VERSION)
        # The first release wrote no checksum.
        if _CHECKSUM in metadata and metadata[_CHECKSUM] != checksum(weights, header):
            raise MolbatchError(
                f"{path} is damaged: its checksum does not match. Restore it from a copy, or "
                "resume its run, which writes it again from the checkpoint."
            )
    except (SafetensorError, OSError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise MolbatchError(
            f"{path} is damaged or is not a model file ({error}). Use the model.safetensors of a "
            "run, or a file from model.save."
        ) from error
    return description, weights
