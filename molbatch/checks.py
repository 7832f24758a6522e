"""Checks on plain arguments and on stored files' versions. Each names what is wrong."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from numbers import Real

from molbatch.errors import MolbatchError

# The largest value of each of these arguments of a built-in architecture.
SIZE_LIMITS = {"features": 4096, "layers": 128, "radial": 1024}


def check_whole(name: str, value: object, least: int = 1, below: float = math.inf) -> int:
    """Return a whole number from `least` up as an int. 32.0 and a 0-d tensor count, True not."""
    number = _as_number(value)
    if not (least <= number < below and number == int(number)):
        limit = f", below {below}" if number >= below and below < math.inf else ""
        raise MolbatchError(f"{name} must be a whole number from {least} up{limit}, not {value!r}.")
    return int(number)


def check_sizes(settings: Mapping[str, object]) -> None:
    """Refuse the sizes of a model that are above `SIZE_LIMITS`."""
    for name, limit in SIZE_LIMITS.items():
        if _as_number(settings.get(name)) > limit:
            raise MolbatchError(f"{name} can be at most {limit:,}, not {settings[name]!r}.")


def check_positive(name: str, value: object, zero: bool = False, below: float = math.inf) -> float:
    """Return a finite number above 0 as a float. With `zero`, 0 is allowed too."""
    number = _as_number(value)
    if not (0 < number < below or (zero and number == 0)):
        wanted = "a finite number from 0 up" if zero else "a positive, finite number"
        limit = f", below {below}" if below < math.inf else ""
        raise MolbatchError(f"{name} must be {wanted}{limit}, not {value!r}.")
    return float(number)


def check_finite(name: str, value: object) -> float:
    """Return a finite number of either sign as a float."""
    if not math.isfinite(number := _as_number(value)):
        raise MolbatchError(f"{name} must be finite, and a number, not {value!r}.")
    return float(number)


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value` if it is one of the choices."""
    if not isinstance(value, str) or value not in choices:
        raise MolbatchError(
            f"{name} must be one of {', '.join(choices)}, not {value!r}.{suggest(value, choices)}"
        )
    return value


def check_version(what: str, found: int, newest: int) -> None:
    """Refuse something stored in a later format than `newest`. `what` starts the sentence."""
    if found > newest:
        raise MolbatchError(
            f"{what} has version {found}, and this molbatch reads up to version {newest}: "
            f"format {found} is too new. Upgrade molbatch."
        )


def suggest(typed: object, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the known name nearest to a misspelt one, or else ""."""
    close = get_close_matches(str(typed), list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _as_number(value: object) -> float:
    """Return the real number in `value`, or NaN, which fails every comparison."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()  # type: ignore[attr-defined]
    return value if isinstance(value, Real) and not isinstance(value, bool) else math.nan  # type: ignore[return-value]
