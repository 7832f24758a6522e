"""What counts as a teacher, what identifies one, and how it travels to a worker."""

from __future__ import annotations

import hashlib
import inspect
import io
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import TypeAlias, TypeGuard

import cloudpickle
import numpy as np
from ase import Atoms
from ase.calculators.calculator import BaseCalculator
from ase.calculators.singlepoint import SinglePointCalculator

from molbatch.data.labelling.mmff import MMFF
from molbatch.errors import MolbatchError

Teacher: TypeAlias = BaseCalculator | str
NAMES = ("xtb", "mmff")

# These say where and how a calculator runs, and not what it computes.
_INCIDENTAL = {
    "atoms", "command", "device", "directory", "label", "profile", "restart", "tmp_dir", "txt",
    "use_cache", "verbosity",
}  # fmt: skip
# How many attributes and lists deep the calculators and models inside another are looked for.
_DEPTH = 4


def is_calculator(value: object) -> TypeGuard[BaseCalculator]:
    """Return whether something is an ASE calculator. Some derive from none of ASE's classes."""
    methods = all(hasattr(type(value), name) for name in ("get_potential_energy", "get_forces"))
    return methods and not isinstance(value, Atoms)


def names_teacher(value: object) -> TypeGuard[Teacher]:
    """Return whether a model is a calculator, or the name of one and not that of a saved model."""
    if not isinstance(value, str):
        return is_calculator(value)
    # A folder of that name counts only if it is a run, since it may well hold xTB's own files.
    is_saved = os.path.isfile(value) or os.path.isfile(os.path.join(value, "model.safetensors"))
    return value in NAMES and not is_saved


def open_teacher(teacher: object) -> BaseCalculator:
    """Return a calculator as it is, or make the one that is named."""
    if isinstance(teacher, SinglePointCalculator):
        raise MolbatchError(
            "A SinglePointCalculator only holds the results for one structure, and computes "
            "nothing. Give the calculator that made them."
        )
    if is_calculator(teacher):
        return teacher
    if not isinstance(teacher, str) or teacher not in NAMES:
        raise MolbatchError(
            f"A teacher is 'xtb', 'mmff' or an ASE calculator such as EMT(), not {teacher!r}."
        )
    if teacher == "mmff":
        return MMFF()
    try:
        from tblite.ase import TBLite  # It is optional.
    except ImportError as error:
        raise MolbatchError(
            f"'xtb' needs tblite, which cannot be imported ({error}). Install the extra xtb, or: "
            "pip install tblite"
        ) from error
    return TBLite(method="GFN2-xTB", verbosity=0)


def find_calculators(calculator: BaseCalculator) -> list[BaseCalculator]:
    """Return a calculator and all those inside it, such as the terms of a sum."""
    return [part for part in _find_parts(calculator, _DEPTH, set()) if is_calculator(part)]


def describe_teacher(teacher: Teacher) -> str:
    """Return JSON that is the same in any process for the same method, before and after use.

    For a calculator and those inside it, that is the class, the parameters and the attributes
    that are named like its constructor's arguments. Any torch module adds a digest of its weights.
    """
    described: list[object] = []
    for part in _find_parts(open_teacher(teacher), _DEPTH, set()):
        if is_calculator(part):
            described.append({type(part).__name__: _to_json(_read_settings(part))})
        else:
            weights = part.state_dict()  # type: ignore[attr-defined]
            weights["fidelity"] = getattr(part, "fidelity", None)
            described.append({type(part).__name__: _hash(json.dumps(_to_json(weights)).encode())})
    return json.dumps(described, sort_keys=True, ensure_ascii=False)


def pickle_calculator(calculator: BaseCalculator) -> bytes:
    """Return a calculator as bytes for workers, without what its earlier calculations left."""
    stream = io.BytesIO()
    try:
        _FreshPickler(stream).dump(calculator)
    except Exception as error:
        raise MolbatchError(
            f"The calculator {type(calculator).__name__} cannot be sent to workers ({error}). "
            "Give a new one that has not been used, or leave out workers and scheduler."
        ) from error
    return stream.getvalue()


class _FreshPickler(cloudpickle.Pickler):
    def reducer_override(self, value: object) -> object:
        if not is_calculator(value):
            return super().reducer_override(value)
        reduced = value.__reduce_ex__(self.proto)
        if len(reduced) < 3 or not isinstance(state := reduced[2], dict):
            return reduced
        # A handle on compiled code, such as tblite's, is made again when it is None.
        handles = [name for name in state if getattr(type(value), name, 0) is None]
        cleared = {name: None for name in handles if not _can_pickle(state[name])}
        return (*reduced[:2], state | cleared, *reduced[3:])


def _can_pickle(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


def _find_parts(value: object, depth: int, seen: set[int]) -> Iterator[object]:
    """Yield the calculators and torch modules that something is or holds."""
    if id(value) in seen or inspect.isclass(value) or inspect.ismodule(value):
        return
    if isinstance(value, Atoms | SinglePointCalculator):
        return
    is_module = hasattr(type(value), "state_dict") and not is_calculator(value)
    if is_module or is_calculator(value):
        seen.add(id(value))
        yield value
        depth = 0 if is_module else _DEPTH
    if depth:
        inside = value if isinstance(value, list | tuple) else _attributes_of(value).values()
        for item in inside:
            yield from _find_parts(item, depth - 1, seen)


def _attributes_of(value: object) -> Mapping[str, object]:
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


def _read_settings(value: object) -> dict[str, object]:
    own, settings = _attributes_of(value), dict[str, object]()
    for base in type(value).__mro__:
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            for name in inspect.signature(constructor).parameters:
                if name in own:
                    settings[name] = own[name]
                elif isinstance(private := own.get(f"_{name}"), str | int | float):
                    settings[name] = private  # Anything else may be a cache.
    if "mixer" in own:  # ASE's sums of calculators keep their weights there.
        settings["weights"] = getattr(own["mixer"], "weights", None)
    if isinstance(parameters := getattr(value, "parameters", None), Mapping):
        settings.pop("parameters", None)
        settings |= parameters
    return {name: item for name, item in settings.items() if name not in _INCIDENTAL}


def _to_json(value: object, depth: int = _DEPTH) -> object:
    if hasattr(type(value), "detach") and hasattr(value, "numpy"):  # It is a torch tensor.
        value = value.detach().cpu().double().numpy()  # type: ignore[attr-defined]
    if isinstance(value, Atoms):
        value = value.arrays | {"cell": value.cell.array}
    if isinstance(value, np.ndarray | np.generic):
        is_small = value.size < 16 or value.dtype == object
        value = value.tolist() if is_small else _hash(value.tobytes())
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): _to_json(item, depth) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(item, depth) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(str(_to_json(item, depth)) for item in value)
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    settings = _read_settings(value) if depth and not is_calculator(value) else {}
    return {type(value).__name__: _to_json(settings, depth - 1)}


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
