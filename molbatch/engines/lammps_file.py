"""The file that a LAMMPS script includes to get a model as its pair style."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from urllib.parse import quote

import torch

from molbatch.checks import check_finite
from molbatch.engines.pair_gradients import prepare_elements, require_pair_model
from molbatch.errors import MolbatchError
from molbatch.nn.architectures import ARCHITECTURES
from molbatch.nn.committee import Committee, Model
from molbatch.nn.elements import symbol_of
from molbatch.nn.loading import load_model
from molbatch.nn.potential import Potential
from molbatch.paths import PathLike, as_path, replacing

VERSION = 1
# Users keep these files, so `connect` must stay where it is and go on taking these arguments.
_TEMPLATE = '''\
# A molbatch model of {symbols}. Include this file, then name each atom type's element, as in
#     pair_coeff * * {symbols}
# The Python inside LAMMPS must be able to import molbatch: install it there, or set PYTHONPATH.
python molbatch_connect input 1 SELF format p here """
def molbatch_connect(pointer):
    from molbatch.engines.lammps_pair import connect
    {architecture}
    connect(
        pointer,
        version={version},
        model='{model}',
        sha256='{sha256}',
        architecture=architecture,
        charge={charge},
        multiplicity={multiplicity},
        device='{device}',
    )
"""
python molbatch_connect invoke
pair_style mliap unified EXISTS 0
'''


def lammps(
    model: Model,
    path: PathLike,
    *,
    charge: float | None = None,
    multiplicity: float = 1,
    fidelity: str | None = None,
    device: torch.device | str = "cpu",
) -> Path:
    """Write a file that makes a model the pair style of a LAMMPS script, and return its path.

    The script has `include PATH`, and then `pair_coeff * *` with the element of each atom type. A
    copy of the model is written too, to `PATH.safetensors`.

    Args:
        model: One model, or the path of one.
        path: The file to write, such as "model.lmp".
        charge: The total charge in e. By default it is the rounded sum of the atoms' charges in
            LAMMPS, or 0 if they have none.
        multiplicity: 2S + 1.
        fidelity: The source of labels to answer as, for a model trained with `fidelity_key`.
        device: Where LAMMPS runs the model.
    """
    path = as_path(path, "The file for LAMMPS")
    if path.suffix == ".safetensors":
        raise MolbatchError(f"{path} is the name of a model file. Give one such as 'model.lmp'.")
    member, *others = Committee(model, fidelity=fidelity).members
    if others or not isinstance(member, Potential):
        raise MolbatchError("LAMMPS takes one model, or the path of one. Pick one.")
    require_pair_model(member)
    charge = None if charge is None else check_finite("charge", charge)
    multiplicity = check_finite("multiplicity", multiplicity)
    prepare_elements(member, torch.tensor(member.elements[:1]), charge or 0, multiplicity)
    try:
        device = torch.device(device)  # It need not exist here.
    except (RuntimeError, TypeError):
        raise MolbatchError(f"{device!r} is not a device. Give 'cpu' or 'cuda'.") from None
    architecture = _import_line(type(member))
    weights = path.with_name(f"{path.name}.safetensors")
    with replacing(path) as temporary, replacing(weights) as saved:
        member.save(saved)
        load_model(saved, type(member))  # What cannot be rebuilt fails here, and not in a queue.
        text = _TEMPLATE.format(
            symbols=" ".join(map(symbol_of, member.elements)),
            architecture=architecture,
            version=VERSION,
            # Percent-encoded, since quotes and dollars mean something to LAMMPS or Python.
            model=quote(os.fsencode(weights.absolute())),
            sha256=hash_file(saved),
            charge=charge,
            multiplicity=multiplicity,
            device=device,
        )
        temporary.write_text(text, encoding="utf-8")
    return path


def hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _import_line(architecture: type[Potential]) -> str:
    """Return the Python that sets `architecture` as `load_model` takes it."""
    if architecture in ARCHITECTURES.values():
        return "architecture = None"
    module, name = architecture.__module__, architecture.__qualname__
    if module == "__main__" or not all(map(str.isidentifier, [*module.split("."), name])):
        raise MolbatchError(
            f"LAMMPS cannot import the class {name} from {module}. Define it at the top level of "
            "a module of its own, and put that on LAMMPS's PYTHONPATH."
        )
    return f"from {module} import {name} as architecture"
