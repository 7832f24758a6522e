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
    of just the options that the user gave. `options.option` lists the rules that shape a flag.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        flags = {group: _flags_of(options) for group, options in groups.items()}

        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            for group, parameters in flags.items():
                values = {flag.name: arguments.pop(flag.name) for flag in parameters}
                arguments[group] = {k: v for k, v in values.items() if v is not None}
            command(**arguments)

        # The help lists a group's flags where its parameter stands.
        parameters: list[inspect.Parameter] = []
        for own in inspect.signature(command, eval_str=True).parameters.values():
            parameters += flags.get(own.name, [own.replace(kind=own.KEYWORD_ONLY)])
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
        return wrapper

    return decorate


def _flags_of(options: type) -> list[inspect.Parameter]:
    hints = get_type_hints(options)
    fields = [field for field in dataclasses.fields(options) if "help" in field.metadata]
    return [_make_flag(field, hints[field.name]) for field in fields]


def _make_flag(field: dataclasses.Field[Any], hint: Any) -> inspect.Parameter:
    """Return a parameter for Typer that is None unless the user gives the flag."""
    rules, text, names = field.metadata, field.metadata["help"], []
    if rules.get("switch"):
        names.append("--" + field.name.replace("_", "-"))
    elif field.default not in (None, (), dataclasses.MISSING):
        text += f" [default: {field.default}]"
    flag = typer.Option(*names, help=text, metavar=rules.get("metavar"), show_default=False)
    annotation = Annotated[rules.get("flag_type", hint) | None, flag]  # type: ignore[valid-type]
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
