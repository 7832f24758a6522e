"""The built-in architectures. Each is one file here, whose class sets `built_in_name`."""

import pkgutil
from importlib import import_module

from molbatch.nn.potential import Potential


def find_architectures() -> dict[str, type[Potential]]:
    """Import each file of this folder, and return the architectures in them by name."""
    return {
        name: value
        for module in pkgutil.iter_modules(__path__)
        for value in vars(import_module(f"{__name__}.{module.name}")).values()
        if isinstance(value, type) and (name := vars(value).get("built_in_name"))
    }


ARCHITECTURES = find_architectures()
