"""Every CPU kernel is compiled with numba and kept on disk through `kernel`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, overload

import numba
from numba.core.caching import FunctionCache

_Function = TypeVar("_Function", bound=Callable[..., object])


@overload
def kernel(function: _Function, /) -> _Function: ...
@overload
def kernel(**options: object) -> Callable[[_Function], _Function]: ...
def kernel(function: Callable[..., object] | None = None, /, **options: object) -> object:
    """Compile a function on its first call, free of the GIL, and keep the result where possible.

    Use it as `@kernel`, or with further options of `numba.njit` as `@kernel(inline="always")`.
    """
    if function is None:
        return functools.partial(kernel, **options)
    compiled = numba.njit(nogil=True, error_model="numpy", **options)(function)  # type: ignore[call-overload]
    with suppress(RuntimeError):  # Neither the install nor the user's cache folder can be written.
        compiled._cache = _Cache(function)
    return compiled


def cache_folder(function: Callable[..., object]) -> Path | None:
    """Return the folder in which numba would keep a function, or None if it can write nowhere."""
    with suppress(RuntimeError):
        return Path(FunctionCache(function).cache_path)
    return None


class _Cache(FunctionCache):
    """This is numba's cache, except that a damaged file or a full disk only costs a compilation."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        # Saving reads the index first, which stays damaged if it could not be flushed.
        with suppress(Exception):
            super().save_overload(sig, data)
