"""Flags made from dataclasses, so that an option's type, default and help are written once."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

import typer


def with_options(**groups: type) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each dataclass field that has `metadata={"help": ...}`.

    Under `@with_options(reading=ReadOptions)`, the command's parameter `reading` receives a dict
    of just the options that the user gave. A field that Typer cannot parse names the type to parse
    in `metadata["flag_type"]`.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        flags = {group: _flags(options) for group, options in groups.items()}

        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            for group, parameters in flags.items():
                values = {flag.name: arguments.pop(flag.name) for flag in parameters}
                arguments[group] = {k: v for k, v in values.items() if v is not None}
            command(**arguments)

        own = inspect.signature(command, eval_str=True).parameters.values()
        parameters = [parameter for parameter in own if parameter.name not in groups]
        parameters += [flag for group in flags.values() for flag in group]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
        return wrapper

    return decorate


def _flags(options: type) -> list[inspect.Parameter]:
    hints = get_type_hints(options)
    flags = []
    for field in dataclasses.fields(options):
        if "help" not in field.metadata:
            continue
        text = field.metadata["help"]
        if field.default not in (None, (), dataclasses.MISSING):
            text += f" [default: {field.default}]"
        kind = field.metadata.get("flag_type", hints[field.name]) | None
        flags.append(
            inspect.Parameter(
                field.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[kind, typer.Option(help=text, show_default=False)],
            )
        )
    return flags
