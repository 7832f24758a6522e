"""The `molbatch` command. Commands import torch only when they run, so that help is instant."""

import sys
import warnings
from typing import Any

from molbatch.cli.commands import app
from molbatch.errors import MolbatchError, MolbatchWarning

__all__ = ["app", "main"]


def main() -> None:
    """Run a command. A user's mistake prints its message alone and exits with status 1."""
    python_format = warnings.formatwarning

    def plain_format(message: Any, category: type[Warning], *rest: Any, **named: Any) -> str:
        if issubclass(category, MolbatchWarning):
            return f"Note: {message}\n"
        return python_format(message, category, *rest, **named)

    warnings.formatwarning = plain_format
    try:
        app()
    except MolbatchError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
    finally:
        warnings.formatwarning = python_format
